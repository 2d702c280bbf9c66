import zipfile
from datetime import date

import pytest
from openpyxl import Workbook

from trapd.utils import table_reader
from trapd.utils.table_reader import TableError, read_sheets


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "gbk"])
@pytest.mark.parametrize("delimiter", [",", ";", "\t", "\uff0c"])
def test_read_sheets_decodes_csv(tmp_path, encoding, delimiter):
    text = "灯诱记录, 2025\r\n站点|日期|褐飞虱\r\n 东村\u3000|2025-07-03|\uff11\uff12\r\n西村|2025-07-03|\r\n"
    (tmp_path / "a.csv").write_bytes(text.replace("|", delimiter).encode(encoding))
    (sheet,) = read_sheets(tmp_path / "a.csv")
    assert sheet.rows[2:] == [["东村", "2025-07-03", "12"], ["西村", "2025-07-03", None]]


@pytest.mark.parametrize("text", ["Mië Tîtâ-Vaçmänâ", "µm ° ±", "é"])
def test_read_sheets_prefers_utf8_to_gbk(tmp_path, text):
    (tmp_path / "a.csv").write_text(text, encoding="utf-8")
    assert read_sheets(tmp_path / "a.csv", str.strip)[0].rows == [[text]]


def test_read_sheets_keeps_footnote_out_of_number(tmp_path):
    (tmp_path / "a.csv").write_text("12²,12①", encoding="utf-8")
    assert read_sheets(tmp_path / "a.csv")[0].rows == [["12(2)", "12(1)"]]


def test_read_sheets_fills_merged_cells_and_skips_hidden_sheets(tmp_path):
    workbook = Workbook()
    workbook.active.append(["东村", date(2025, 7, 3), 0])
    workbook.active.append([None, None, 4])
    workbook.active.merge_cells("A1:A2")
    workbook.create_sheet("old").sheet_state = "hidden"
    workbook.save(tmp_path / "a.xlsx")
    (sheet,) = read_sheets(tmp_path / "a.xlsx")
    assert sheet.rows == [["东村", date(2025, 7, 3), 0], ["东村", None, 4]]
    assert sheet.merged_cells == {(1, 0)}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\xd0\xcf\x11\xe0", "XLS"),
        (b"PK\x03\x04", "intact"),
        (b"\x89PNG\0\xff", "GBK"),
        (b'a,b\n"c,d\ne', "row 2"),
    ],
)
def test_read_sheets_names_cause(tmp_path, content, cause):
    (tmp_path / "a").write_bytes(content)
    with pytest.raises(TableError, match=cause):
        read_sheets(tmp_path / "a")


def test_read_sheets_refuses_oversized_input(tmp_path, monkeypatch):
    monkeypatch.setattr(table_reader, "MAX_UNCOMPRESSED_BYTES", 10_000)
    with zipfile.ZipFile(tmp_path / "a.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/workbook.xml", " " * 10_001)
    (tmp_path / "a.csv").write_text("1,2\n" * 51)
    for name, max_bytes, limit in (
        ("a.xlsx", 500, "10,000 bytes"),
        ("a.csv", 500, "100 cells"),
        ("a.csv", 200, "200 bytes"),
    ):
        with pytest.raises(TableError, match=limit):
            read_sheets(tmp_path / name, max_bytes=max_bytes)


@pytest.mark.parametrize(
    ("delimiter", "cell"), [("\t", "10,20,30,50"), (",", "褐飞虱\uff0c雌\uff0c长翅"), (",", "a;b;c")]
)
def test_read_sheets_ignores_other_delimiter_in_cells(tmp_path, delimiter, cell):
    rows = [["file", "value"], *[["a.jpg", cell]] * 9]
    (tmp_path / "a.csv").write_text("\n".join(map(delimiter.join, rows)), "utf-8")
    assert read_sheets(tmp_path / "a.csv", str.strip)[0].rows == rows


def test_read_sheets_ignores_commas_in_quoted_cell_of_any_length(tmp_path):
    cell = ",".join(['""x""'] * 50_000)
    (tmp_path / "a.csv").write_text(f'a;b\n1;"""x"",""y"",""z"",""w"""\n2;"{cell[:59]}"\n')
    assert list(map(len, read_sheets(tmp_path / "a.csv")[0].rows)) == [2, 2, 2]
    (tmp_path / "a.csv").write_text(f'a,b\n1,"{cell}"\n')
    assert list(map(len, read_sheets(tmp_path / "a.csv")[0].rows)) == [2, 2]
