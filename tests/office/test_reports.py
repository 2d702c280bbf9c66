import csv
import io
from datetime import date, datetime, timedelta

import openpyxl
import pytest

from support.count_matrices import get_night
from support.office import make_night_payload, make_payload, open_office_harness
from support.stations import run_trapd
from trapd.config.loader import write_config
from trapd.core.effective_counts import ManualCount
from trapd.errors import TrapdError
from trapd.i18n import Translator
from trapd.office.reports import build_office_period_report, build_office_report

LOWER_BOUND_FORMAT = '"≥"0'
parse_date = datetime.fromisoformat


@pytest.fixture(scope="module")
def office_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("office")
    with open_office_harness(directory) as office:
        write_config(directory / "office.toml", office.config, "test")
        office.ingest_payloads(
            make_night_payload("-a", "2024-07-02", 3),
            make_night_payload("-a", "2025-07-05", 5),
            make_night_payload("-a", "2025-07-09", 50),
            make_night_payload("-a", "2026-07-01", 2),
            make_night_payload("-a", "2026-07-02", None, status="missed"),
            make_night_payload("-a", "2026-07-03", 30, status="partial"),
            make_night_payload("-a", "2026-07-05", 8),
            make_night_payload("late", "2026-07-04", 0, label="=SUM(A1)/[x]"),
            # From a clock that is ahead.
            make_night_payload("late", "2126-07-01", None, status="missed"),
            make_payload("status", "new", state="online"),
        )
        office.ingest_payloads(make_night_payload("decommissioned", "2023-07-01", 1), now_s=0)
    return directory


@pytest.fixture(scope="module")
def workbook(office_directory):
    run_trapd("report", "report.xlsx", cwd=office_directory, check=True)
    return openpyxl.load_workbook(office_directory / "report.xlsx")


@pytest.fixture
def rows_by_station(workbook):
    return {row[0]: row[1:] for row in workbook["All planthoppers"].values}


def test_workbook_has_sheet_for_each_subject(workbook):
    assert workbook.sheetnames == [
        "All planthoppers",
        "Brown planthopper",
        "=SUM(A1)__x_",
        "Seasons",
        "Peaks",
    ]


def test_subject_sheet_omits_decommissioned_station(rows_by_station):
    assert list(rows_by_station) == ["Station", "-a", "late", "new"]


def test_subject_sheet_compares_same_dates_of_earlier_seasons(rows_by_station):
    assert rows_by_station["-a"][:4] == (40, parse_date("2026-07-03"), parse_date("2026-07-03"), 30)
    assert rows_by_station["-a"][4:8] == (5, parse_date("2025-07-09"), parse_date("2025-07-09"), 4)
    assert rows_by_station["late"][:7] == (0, None, None, 0, None, None, None)


def test_subject_sheet_lists_latest_night_first_with_placeholders(rows_by_station):
    assert rows_by_station["Station"][8] == parse_date("2026-07-05")
    assert rows_by_station["-a"][8:] == (8, "no data", 30, "missed", 2)
    assert rows_by_station["late"][8:] == ("no data", 0, None, None, None)
    assert set(rows_by_station["new"]) == {None, "no data"}


@pytest.mark.parametrize(
    ("cell_name", "expected_format"),
    [
        pytest.param("B2", LOWER_BOUND_FORMAT, id="total_with_partial_night"),
        pytest.param("B3", LOWER_BOUND_FORMAT, id="total_with_absent_night"),
        pytest.param("E2", LOWER_BOUND_FORMAT, id="partial_peak"),
        pytest.param("L2", LOWER_BOUND_FORMAT, id="partial_night"),
        pytest.param("J2", "General", id="complete_night"),
    ],
)
def test_subject_sheet_marks_lower_bounds(workbook, cell_name, expected_format):
    assert workbook["All planthoppers"][cell_name].number_format == expected_format


def test_workbook_contains_no_formula(workbook):
    assert {cell.data_type for sheet in workbook for row in sheet for cell in row} == {"s", "n", "d"}


def test_csv_escapes_formula_prefixes(office_directory):
    run_trapd("report", "report.csv", cwd=office_directory, check=True)
    rows = list(csv.reader((office_directory / "report.csv").read_text("utf-8-sig").splitlines()))
    assert rows[1][:2] == ["'-a", "2026-07-01"]
    assert not any(cell.startswith("=") for row in rows for cell in row)


def read_csv(content):
    return list(csv.DictReader(content.decode("utf-8-sig").splitlines()))


def test_period_csv_has_county_row_and_marks_gaps(office_directory):
    arguments = ["--period", "pentad", "--from", "2026-07-01", "--to", "2026/07/07"]
    run_trapd("report", "periods.csv", *arguments, cwd=office_directory, check=True)
    rows = read_csv((office_directory / "periods.csv").read_bytes())
    headings = ("Station", "To", "Total", "Status", "Missed nights", "Last year", "Multi-year mean")
    assert [tuple(map(row.get, headings)) for row in rows if row["Species"] == "All planthoppers"] == [
        ("County", "2026-07-05", "40", "partial", "6", "5", "4.0"),
        ("County", "2026-07-07", "", "no data", "4", "", ""),
        ("'-a", "2026-07-05", "40", "partial", "2", "5", "4.0"),
        ("'-a", "2026-07-07", "", "no data", "2", "", ""),
        ("late", "2026-07-05", "0", "partial", "4", "", ""),
        ("late", "2026-07-07", "", "no data", "2", "", ""),
    ]


@pytest.fixture
def office(tmp_path):
    """An imported June 2025, and three waves from a station until 20 July 2026."""
    counts = [2] * 50
    counts[10:12] = (300, 100)
    counts[25:27] = (900, 50)
    counts[40] = 80
    with open_office_harness(tmp_path) as harness:
        harness.ingest_payloads(
            *(
                make_night_payload("a", get_night(index).isoformat(), count)
                for index, count in enumerate(counts)
            )
        )
        history = {date(2025, 6, 1) + timedelta(days=index): {"brown": 10} for index in range(100)}
        with harness.database.transaction():
            harness.database.counts.save_imported_counts("a", history)
        yield harness


def build_report(office, report_format, **options):
    today = date(2026, 7, 21)
    return build_office_report(
        office.database, office.config.office, report_format, Translator(), today, **options
    )


def build_period_report(office, report_format, first=None, last=None):
    arguments = ("month", first, last, report_format, Translator(), date(2026, 7, 21))
    return build_office_period_report(office.database, office.config.office, *arguments)


def test_workbook_lists_each_peak_and_totals_to_same_date(office):
    workbook = openpyxl.load_workbook(io.BytesIO(build_report(office, "xlsx")))
    assert [row[5] for row in workbook["Peaks"].values] == ["Total", 80, 950, 400]
    seasons = [
        (row[2], row[3], row[-1]) for row in workbook["Seasons"].values if row[1] == "Brown planthopper"
    ]
    assert seasons == [(2026, 1520, 1520), (2025, 1000, 500)]


def test_csv_shows_imported_and_manual_counts(office):
    with office.database.transaction():
        office.database.counts.save_manual_count("a", get_night(0), ManualCount({"brown": 80_000}, "li", 0))
    manual = read_csv(build_report(office, "csv"))[0]
    imported = read_csv(build_report(office, "csv", year=2025))[0]
    assert (manual["Brown planthopper"], manual["Method"], manual["Sweeps"]) == ("80000", "manual count", "9")
    assert (imported["Brown planthopper"], imported["Method"], imported["Sweeps"]) == ("10", "imported", "")


def test_unfinished_period_is_compared_with_same_dates(office):
    rows = read_csv(build_period_report(office, "csv", date(2026, 7, 1), date(2026, 12, 31)))
    row = next(row for row in rows if row["Species"] == "Brown planthopper")
    assert (row["To"], row["Status"], row["Last year"]) == ("2026-07-20", "complete", "200")


def test_range_without_end_runs_to_latest_night(office):
    rows = read_csv(build_period_report(office, "csv", date(2025, 6, 1)))
    assert max(row["To"] for row in rows) == "2026-07-20"


def test_period_workbook_includes_station_that_missed_every_night(office):
    office.ingest_payloads(make_night_payload("b", "2026-07-01", None, status="missed"))
    sheet = openpyxl.load_workbook(io.BytesIO(build_period_report(office, "xlsx")))["Brown planthopper"]
    assert list(sheet.values)[1:] == [
        ("County", 1402, 118),
        ("Last year", 300, 200),
        ("Multi-year mean", 300, 200),
        ("a", 1402, 118),
        ("b", "no data", "no data"),
    ]
    assert sheet["B2"].number_format == LOWER_BOUND_FORMAT


@pytest.mark.parametrize(
    ("first", "last"),
    [
        (date(2026, 8, 1), date(2026, 8, 31)),
        (date(1990, 1, 1), date(2026, 7, 1)),
        (date(2020, 1, 1), date(2020, 2, 1)),
    ],
    ids=["future", "too_long", "no_nights"],
)
def test_period_report_rejects_range(office, first, last):
    with pytest.raises(TrapdError):
        build_period_report(office, "csv", first, last)
