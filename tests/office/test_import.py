from datetime import date, timedelta
from textwrap import dedent

import pytest
from openpyxl import Workbook

from support.office import make_health_payload, make_night_payload, open_office_harness
from support.stations import run_trapd
from trapd.office.imports.parser import ImportOptions
from trapd.office.imports.service import read_counts, store_counts
from trapd.utils.table_reader import TableError

TODAY = date(2026, 1, 1)
JULY_3 = date(2025, 7, 3)
JULY_13 = date(2025, 7, 13)
EAST_COUNTS = {JULY_3: {"brown": 12, "white_backed": 1500}, JULY_13: {"white_backed": 0}}
HEADING = "station,date,brown,white_backed\n"
# Each has EAST_COUNTS.
LAYOUTS = {
    "english": """
        No.,Station name,Survey date,Brown planthopper (count),WBPH,Total,Remarks
        1,EAST-1,13/07/2025,,0,0,total power failure
        2,east-1,03/07/2025,12,"1,500",1512,
        ,Total,,12,1500,1512,
    """,
    "title_and_notes": """
        某县2025年稻飞虱灯诱记录表,,,
        单位:头,,制表日期:2026年1月5日,
        测报点,日 期,褐飞虱(头),白背飞虱(头)
        东村,7月3日,\uff11\uff12,1500
        ,7月13日,\u2014,0
        合 计,,12,1500
        注:1. 空白为缺测,,,
        填表人:张三,,审核人:李四,
    """,
    "sexes": """
        站点,日期,褐飞虱,,,白背飞虱,,,天气
        ,,雌,雄,合计,雌,雄,累计,
        东村,2025.7.3,5,7,12,700,800,1500,晴
        同上,2025.7.13,,,,0,0,1500,雨
    """,
    "cumulative_first": """
        站点,日期,褐飞虱,,白背飞虱,,天气
        ,,累计,当日,累计,当日,
        东村,3 Jul 2025,40,12,2000,1500,night
        东村,13 Jul 2025,,,2000,0,day
    """,
    "species_above_heading": """
        ,,褐飞虱,,白背飞虱,
        站点,日期,♀,♂,♀,♂
        东村,20250703,5,7,700,800
        东村,20250713,,,0,0
    """,
    "split_date": """
        站名:东村  年份:2025
        月,日,褐飞虱,白背飞虱
        7,3,12,1500
        ,13,/,0
    """,
    "year_column": """
        年份,站点编号,站点名称,日期,褐飞虱,白背飞虱
        2025,1,东村,7月3日,12,1500
        2025,1,东村,7-13,,0
    """,
    "row_for_each_species": """
        station,date,species,count
        east-1,2025-07-03,brown,12
        east-1,2025-07-03,白背飞虱,1500
        east-1,2025-07-03,稻纵卷叶螟,9
        east-1,2025-07-13,Sogatella furcifera,0
    """,
    "second_table_reordered": """
        station,date,brown,white_backed
        east-1,45841,12,1500

        date,white_backed,brown,station
        13 Jul 2025,0,,east-1
    """,
    "dotted_dates": """
        年份,站点,日期,褐飞虱,白背飞虱
        2025,东村,7.3,12,1500
        2025,东村,7.13,,0
    """,
    "column_for_each_station": """
        2025年褐飞虱灯诱记录
        日期,东村,合计,气温
        7月3日,12,12,25
        7月13日,,,26
        2025年白背飞虱灯诱记录
        日期,东村,合计,气温
        7月3日,1500,1500,25
        7月13日,0,0,26
    """,
    "species_below_stations": """
        日期,东村,,,全县,
        ,褐飞虱,白背飞虱,合计,褐飞虱,白背飞虱
        2025-07-03,12,1500,1512,99,9999
        2025-07-13,,0,0,99,9999
    """,
    "column_for_each_date": """
        2025年
        序号,站点,虫种,7.3,7.13,合计
        1,东村,褐飞虱,12,,12
        2,,白背飞虱,1500,0,1500
        ,,合计,1512,0,1512
        注:空白为缺测
    """,
    "dates_of_one_station": """
        站名:东村
        日期,2025-07-03,2025-07-13
        褐飞虱,12,-
        白背飞虱,1500,0
    """,
    "species_below_dates": """
        站点/日期,2025-07-03,,2025-07-13,
        ,褐飞虱,白背飞虱,褐飞虱,白背飞虱
        东村,12,1500,,0
    """,
}


@pytest.fixture
def office(tmp_path):
    with open_office_harness(tmp_path) as harness:
        harness.ingest_payloads(make_health_payload("east-1", name="东村"))
        yield harness


def read_text(office, text, **options):
    path = office.config.office.state_dir / "counts.csv"
    path.write_bytes(dedent(text).lstrip("\n").encode("gb18030"))
    return read_counts(office.database, path, ImportOptions(TODAY, **options))


def read_workbook(office, rows_by_sheet, merged_ranges=(), sheet_name=None, **options):
    workbook = Workbook()
    for name, rows in rows_by_sheet.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
        for cell_range in merged_ranges:
            sheet.merge_cells(cell_range)
    path = office.config.office.state_dir / "counts.xlsx"
    workbook.save(path)
    return read_counts(office.database, path, ImportOptions(TODAY, **options), sheet_name)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_import_reads_layout(office, layout):
    assert read_text(office, LAYOUTS[layout]).counts == {"east-1": EAST_COUNTS}


def test_import_reads_merged_cells(office):
    rows = [
        ["2025年灯下虫量"],
        ["站点", "日期", "稻飞虱"],
        [None, None, "褐飞虱", "白背飞虱"],
        ["东村", JULY_3, 12, 1500],
        [None, 45851, None, 0],
        ["1. 注释"],
    ]
    parsed = read_workbook(office, {"a": rows}, ["A1:D1", "A2:A3", "B2:B3", "C2:D2", "A4:A5", "A6:D6"])
    assert parsed.counts == {"east-1": EAST_COUNTS}


def test_import_rejects_count_merged_across_nights(office):
    rows = [["站点", "日期", "褐飞虱"], ["东村", JULY_3, 12], ["东村", JULY_13]]
    with pytest.raises(TableError, match=r"Row 3.*merged"):
        read_workbook(office, {"a": rows}, ["C2:C3"])


def test_import_takes_year_and_station_from_sheet_names(office):
    rows = [["日期", "褐飞虱"], ["2025-07-03", 12]]
    sheets = {
        "说明": [["text"]],
        "东村": rows,
        "汇总": rows,
        "2024年": [["站点", "日期", "褐飞虱"], [7, "7月3日", 1]],
    }
    parsed = read_workbook(office, sheets)
    assert parsed.counts == {"east-1": {JULY_3: {"brown": 12}}, "7": {date(2024, 7, 3): {"brown": 1}}}
    assert len(parsed.ignored) == 2
    assert list(read_workbook(office, sheets, sheet_name="汇总", station="b").counts) == ["b"]


def test_import_reads_site_label_and_reports_unknown_column(office):
    office.ingest_payloads(make_night_payload("east-1", "2025-06-01", 1, label="黑肩绿盲蝽"))
    parsed = read_text(office, "站点,日期,黑肩绿盲蝽,气温\n东村,2025-07-03,4,25.5")
    assert parsed.counts == {"east-1": {JULY_3: {"黑肩绿盲蝽": 4}}}
    assert "气温" in parsed.ignored[0]


def test_import_keeps_station_named_like_total(office):
    office.ingest_payloads(make_health_payload("mean-creek"))
    parsed = read_text(office, HEADING + "mean-creek,2025-07-03,1,\nMean,2025-07-03,1,")
    assert list(parsed.counts) == ["mean-creek"]


def test_import_keeps_station_named_like_heading(office):
    parsed = read_text(office, HEADING + "测报站,2025-07-03,45000,")
    assert parsed.counts == {"测报站": {JULY_3: {"brown": 45_000}}}


def test_import_options_resolve_open_questions(office):
    options = {"station": "东村", "year": 2025, "date_order": "dmy", "has_morning_dates": True}
    assert read_text(office, "date,brown\n4/7,12", **options).counts == {"east-1": {JULY_3: {"brown": 12}}}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (HEADING + "a,03/07/2025,1,2", "--date-order"),
        (HEADING + "a,7月3日,1,2", "--year"),
        ("2024-2025\n" + HEADING + "a,7月3日,1,2", "--year"),
        ("date,brown\n2025-07-03,1", "--station"),
        (HEADING + "a,2025-07-32,1,2", "Row 2.*2025-07-32"),
        (HEADING + "a,2052-07-03,1,2", "Row 2.*future"),
        (HEADING + "a,2025-07-03,-1,2", "Row 2.*-1"),
        (HEADING + "a,2025-07-03,1.5,2", "Row 2.*1.5"),
        (HEADING + "a,2025-07-03,many,", "Row 2.*many"),
        (HEADING + "a,2025-07-03,1,234,2", "Row 2.*more cells"),
        (HEADING + "a,2025-07-02,1,2\na,2025-07-03,1,234,", "Row 3.*more cells"),
        (HEADING + "a,2025-07-03,1,2\na,2025-07-03,1,3", "Row 3.*earlier row"),
        (HEADING + "a,2025-07-03,1,2\n,,1,2", "Row 3.*blank"),
        (HEADING + "a,2025-07-01,1,2\na,2025-07-02,1,2\n,2025-07-03,1,2", "Row 4.*blank"),
        (HEADING + "a,2025-07-02,1,2\na\uff0c2025-07-03\uff0c1\uff0c2", "Row 3.*one cell"),
        ("站点,日期,褐飞虱累计,白背飞虱\na,2025-07-03,1,2", "褐飞虱累计"),
        ("站点,日期,褐飞虱,\n,,长翅,短翅\na,2025-07-03,1,2", "长翅"),
        ("站点,日期,褐飞虱,,白背飞虱\na,2025-07-03,1,2,3", "Row 2.*no heading"),
        ("站点,日期,褐飞虱,brown\na,2025-07-03,1,2", "Two columns"),
        ("站点,日期,褐飞虱(雌)\na,2025-07-03,1", "one sex"),
        ("站点,日期,褐飞虱雌,褐飞虱雄\na,2025-07-03,1,", "Row 2.*one sex"),
        ("日期,东村,西村\n2025-07-03,1,2", "--species"),
        ("褐飞虱\n日期,南村,西村\n2025-07-03,1,2", "--station-columns"),
        ("褐飞虱累计\n日期,东村\n2025-07-03,1", "--species"),
        ("褐飞虱\n日期,东村,\n2025-07-03,1,2", "Row 3.*no heading"),
        ("褐飞虱2025\n站点,7月30日,7月31日,7月32日\na,1,2,3", "7月32日"),
        ("褐飞虱\n站点,7月30日,7月31日\na,1,2", "--year"),
        ("2025\n" + HEADING + "a,6.25,1,2\na,7.1,1,2\na,7.15,1,2", "day 1 or 10"),
        ("2025\n" + HEADING + "a,4.7,1,2\na,5.7,1,2", "--date-order"),
    ],
)
def test_import_names_cause_of_uncertain_table(office, text, cause):
    with pytest.raises(TableError, match=cause):
        read_text(office, text)


def test_import_reads_new_stations_from_headings(office):
    rows = [["序号", "日期", "南村", "风岭", "合计", "气温"], [1, JULY_3, 4, 5, 9, 25]]
    parsed = read_workbook(office, {"a": rows}, has_station_columns=True, species="BPH")
    assert parsed.counts == {"南村": {JULY_3: {"brown": 4}}, "风岭": {JULY_3: {"brown": 5}}}
    with pytest.raises(TableError, match="--sheet"):
        read_workbook(office, {"白背飞虱": rows}, has_station_columns=True, species="BPH")


@pytest.mark.parametrize("is_transposed", [False, True])
def test_import_restores_zero_of_dotted_dates_from_order(office, is_transposed):
    counts = {date(2025, 6, 1) + timedelta(index): {"brown": index} for index in range(62)}
    dates = [float(f"{night.month}.{night.day}") for night in counts]
    if is_transposed:
        rows = [["站点", *dates], *([name, *range(62)] for name in "ab")]
    else:
        rows = [
            ["站点", "日期", "虫量"],
            *([name, *item[::-1]] for item in enumerate(dates) for name in "ab"),
        ]
    assert read_workbook(office, {"2025褐飞虱": rows}).counts == {"a": counts, "b": counts}


def test_import_rejects_name_of_two_stations(office):
    office.ingest_payloads(make_health_payload("east-2", name="东村"))
    with pytest.raises(TableError, match="east-1 or east-2"):
        read_text(office, HEADING + "东村,2025-07-03,1,2")


def test_import_is_idempotent_and_reversible(office):
    parsed = read_text(office, HEADING + "东村,2025-07-03,1,2\nnew,2025-07-03,3,")
    assert store_counts(office.database, parsed, is_removal=False) == {"added": 2}
    assert store_counts(office.database, parsed, is_removal=False) == {"unchanged": 2}
    assert store_counts(office.database, parsed, is_removal=True) == {"removed": 2}
    assert [profile.station_id for profile in office.database.profiles.list_all()] == ["east-1"]
    assert office.run_query("SELECT * FROM count_series") == []


def test_import_command_creates_database_and_stores_all_or_nothing(tmp_path):
    (tmp_path / "office.toml").write_text('[office]\ntimezone = "UTC"\n')
    (tmp_path / "invalid.csv").write_text(HEADING + "b,2025-07-03,1,2\nb,2025-07-04,x1,2")
    (tmp_path / "counts.csv").write_text(HEADING + "a,2025-07-03,12,")
    assert run_trapd("import", "invalid.csv", cwd=tmp_path).returncode == 1
    run_trapd("import", "counts.csv", "--config", "office.toml", cwd=tmp_path, check=True)
    with open_office_harness(tmp_path / "office") as office:
        assert office.run_query("SELECT * FROM imported_counts") == [("a", "2025-07-03", '{"brown": 12}')]
