import codecs
import csv
from datetime import date, datetime

import openpyxl
import pytest

from support.station_harness import StationHarness, make_insects
from support.stations import build_station_config, run_trapd
from trapd.config.loader import write_config


@pytest.fixture(scope="module")
def station_directory(tmp_path_factory):
    """A 2027 season of an empty, a complete, a missed and a partial night; and one night in 2028."""
    directory = tmp_path_factory.mktemp("station")
    station = StationHarness(directory, schedule={"season": "07-01 to 07-04"})
    station.record_night(0, [])
    station.record_night(1, make_insects(30))
    station.record_sweep(3, 18, [])
    station.record_sweep(3, 18.5, make_insects(7, z_mm=100))
    station.record_night(366, make_insects(5, z_mm=200))
    write_config(directory / "trapd.toml", station.config, "test")
    return directory


@pytest.fixture(scope="module")
def chinese_csv(station_directory):
    run_trapd("report", "虫情.CSV", "--lang", "zh", "--year", 2027, cwd=station_directory, check=True)
    return (station_directory / "虫情.CSV").read_bytes()


@pytest.fixture(scope="module")
def workbook(station_directory):
    run_trapd("report", "report.xlsx", cwd=station_directory, check=True)
    return openpyxl.load_workbook(station_directory / "report.xlsx")


def test_csv_has_byte_order_mark_and_crlf(chinese_csv):
    assert chinese_csv.startswith(codecs.BOM_UTF8)
    assert chinese_csv.count(b"\r\n") == 5


def test_csv_is_localized_and_leaves_missed_night_empty(chinese_csv):
    rows = list(csv.DictReader(chinese_csv.decode("utf-8-sig").splitlines()))
    assert [(row["夜次"], row["状态"], row["褐飞虱"], row["扫描轮次"]) for row in rows] == [
        ("2027-07-01", "完整", "0", "9"),
        ("2027-07-02", "完整", "30", "9"),
        ("2027-07-03", "缺测", "", "0"),
        ("2027-07-04", "不完整", "7", "2"),
    ]
    assert rows[1]["计数方法"] == "同时在板最大虫量"
    assert rows[1]["亮灯时长（分钟）"] == "248"
    assert rows[3]["缺测原因"] == "测报站未运行"


def test_nights_sheet_stores_typed_date_and_lower_bound(workbook):
    _, night_cell, _, count_cell, *_ = workbook["Nights"][5]
    assert night_cell.value.date() == date(2027, 7, 4)
    assert count_cell.value == 7
    assert count_cell.number_format == '"≥"0'


def test_seasons_sheet_summarizes_each_year(workbook):
    headings, *rows = workbook["Seasons"].values
    seasons = [dict(zip(headings[2:], row[2:], strict=True)) for row in rows if row[1] == "All planthoppers"]
    assert [season["Year"] for season in seasons] == [2028, 2027]
    assert seasons[1] == {
        "Year": 2027,
        "Total": 37,
        "First arrival": datetime.fromisoformat("2027-07-02"),
        "Peak night": datetime.fromisoformat("2027-07-02"),
        "Peak": 30,
        "Complete nights": 2,
        "Partial nights": 1,
        "Missed nights": 1,
        "First counted": datetime.fromisoformat("2027-07-02"),
        "Total to the same date": 0,
    }


def test_period_report_sums_and_compares_nights(station_directory):
    arguments = ["--period", "dekad", "--from", "2027-07-01", "--to", "2028-07-01"]
    run_trapd("report", "periods.csv", *arguments, cwd=station_directory, check=True)
    rows = csv.DictReader((station_directory / "periods.csv").read_text("utf-8-sig").splitlines())
    first, *_, last = (row for row in rows if row["Species"] == "Brown planthopper")
    assert (first["Total"], first["Missed nights"], first["Partial nights"]) == ("37", "1", "1")
    assert (last["To"], last["Status"], last["Last year"]) == ("2028-07-01", "complete", "0")


@pytest.mark.parametrize(
    ("arguments", "expected_fragment"),
    [
        (["report.xls"], ".xlsx"),
        (["report.csv", "--year", 2020], "no nights"),
        (["report.csv", "--from", "2027-07-02", "--to", "2027-07-01"], "--from"),
    ],
    ids=["unknown_extension", "year_without_nights", "reversed_range"],
)
def test_report_fails_without_writing_file(station_directory, arguments, expected_fragment):
    result = run_trapd("report", *arguments, cwd=station_directory)
    assert result.returncode == 1
    assert expected_fragment in result.stderr
    assert not (station_directory / arguments[0]).exists()


def test_report_on_corrupt_database_names_recovery_command(tmp_path):
    write_config(tmp_path / "trapd.toml", build_station_config(tmp_path), "test")
    (tmp_path / "trapd.sqlite").write_bytes(b"invalid" * 1000)
    result = run_trapd("report", "report.csv", cwd=tmp_path)
    assert result.returncode == 1
    assert "`trapd run`" in result.stderr
