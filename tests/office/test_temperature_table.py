from datetime import date

import openpyxl
import pytest

from trapd.office.temperature_table import read_temperature_table
from trapd.utils.table_reader import TableError

DAY = date(2026, 7, 1)


def read_text(tmp_path, text, encoding="utf-8"):
    path = tmp_path / "temperatures.csv"
    path.write_text(text, encoding)
    return read_temperature_table(path)


@pytest.mark.parametrize(
    ("text", "encoding", "expected"),
    [
        ("date,mean_c\n2026-07-01,25.5\n2026-07-02,\n", "utf-8", (25.5, 25.5)),
        ("date,mean_c\n2026-07-01,25.125\n", "utf-8", (25.125, 25.125)),
        ("Date;Tmax (°C);Tmin (°C)\n2026/7/1;31,5;22\n", "utf-8-sig", (22, 31.5)),
        ("date,min_c,max_c,mean_c\n2026-07-01,,30,26\n", "utf-8", (26, 26)),
        ("气象站逐日气温\n日期,最低气温(℃),最高气温(℃)\n2026年7月1日,22,31\n平均,22,31\n", "gbk", (22, 31)),
    ],
    ids=["blank_day", "three_decimals", "semicolons", "mean_without_min", "chinese_with_title"],
)
def test_table_is_read(tmp_path, text, encoding, expected):
    assert read_text(tmp_path, text, encoding) == {DAY: expected}


def test_workbook_is_read(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes"])
    sheet = workbook.create_sheet()
    sheet.append(["date", "mean_c"])
    sheet.append([DAY, 25])
    workbook.save(tmp_path / "temperatures.xlsx")
    assert read_temperature_table(tmp_path / "temperatures.xlsx") == {DAY: (25, 25)}


@pytest.mark.parametrize(
    ("text", "expected_pattern"),
    [
        ("date,max_c\n2026-07-01,30\n", "mean_c"),
        ("date,mean_c\n", "no temperatures"),
        ("date,mean_c\n2026-07-01,77\n", "Row 2.*77"),
        ("date,mean_c\n2026-07-01,warm\n", "Row 2.*warm"),
        ("date,mean_c\n2026-07-01,25\n2026-07-32,25\n", "Row 3.*2026-07-32"),
        ("date,mean_c\n2026-07-01,25\n2026-07-01,26\n", "2026-07-01"),
        ("date,min_c,max_c\n2026-07-01,30,20\n", "Row 2.*min_c"),
        ("date,mean_c,mean_c\n2026-07-01,30,20\n", "2 columns"),
        ("date,mean_c\n2026-07-01,25,5\n2026-07-02,26\n", "Row 2"),
    ],
)
def test_invalid_table_is_rejected_with_location(tmp_path, text, expected_pattern):
    with pytest.raises(TableError, match=expected_pattern):
        read_text(tmp_path, text)
