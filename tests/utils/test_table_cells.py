from datetime import date

import pytest

from trapd.utils.table_cells import (
    AmbiguousDateError,
    MissingYearError,
    is_total_label,
    parse_dates,
    parse_number,
)
from trapd.utils.table_reader import TableError


@pytest.mark.parametrize(
    "cell",
    [
        *(
            "2025-07-03",
            "2025/7/3",
            "2025.7.3",
            "2025年7月3日",
            "2025 年 07 月 03 号",
            "25年7月3日",
            "20250703",
        ),
        *("2025-07-03 00:00:00", "2025-07-03T20:00:00+08:00", "2025/7/3 8:00 PM", "2025年7月3日(周四)"),
        *("3 Jul 2025", "03-Jul-25", "July 3rd, 2025", "Thursday, July 3, 2025", "2025-Jul-03", "45841"),
        *(45841.0, 45841.75, 20250703.0, date(2025, 7, 3)),
    ],
)
def test_parse_dates_reads_spelling(cell):
    assert parse_dates([cell]) == [date(2025, 7, 3)]


@pytest.mark.parametrize("cell", [None, "note", "2025-02-30", "2025-07", "Jul 2025", 2025.0, 7.1, "7月3-5日"])
def test_parse_dates_returns_none_for_other_cells(cell):
    assert parse_dates([cell], 2025) == [None]


def test_parse_dates_takes_order_from_whole_column():
    assert parse_dates(["03/07/2025", "note", "13/07/2025"]) == [date(2025, 7, 3), None, date(2025, 7, 13)]
    assert parse_dates(["03/07/2025", "03/13/2025"])[0] == date(2025, 3, 7)
    assert parse_dates(["7/3", "7/13"], 2024)[0] == date(2024, 7, 3)


@pytest.mark.parametrize("cell", ["03/07/2025", "3.7.2025", "13/07/25", "7/3"])
def test_parse_dates_needs_order_for_ambiguous_column(cell):
    with pytest.raises(AmbiguousDateError):
        parse_dates([cell], 2025)
    assert parse_dates([cell], 2025, "dmy")[0].year == 2025


def test_parse_dates_rejects_mixed_orders():
    with pytest.raises(TableError, match="07/14/2025"):
        parse_dates(["13/07/2025", "15/07/2025", "07/14/2025"])


def test_parse_dates_detects_dates_that_spreadsheet_swapped():
    with pytest.raises(TableError, match="swapped"):
        parse_dates([date(2025, 12, 7), "13/07/2025"])
    assert parse_dates([date(2025, 7, 14), "13/07/2025"])[1] == date(2025, 7, 13)


def test_parse_dates_never_assumes_year():
    with pytest.raises(MissingYearError):
        parse_dates(["7月3日"])
    with pytest.raises(TableError, match="1月1日"):
        parse_dates(["12月31日", "1月1日"], 2024)


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        *[(cell, 85000) for cell in ("85000", "85,000", "85 000", "85000.0", "8.5万", "85000头", "85.000,0")],
        *[(cell, None) for cell in (None, "-", "\u2014\u2014", "/", "N/A", "缺测")],
        ("25,5", 25.5),
        ("\u22123.5 °C", -3.5),
        ("0", 0),
    ],
)
def test_parse_number_reads_spelling(cell, expected):
    assert parse_number(cell) == expected


@pytest.mark.parametrize("cell", ["1.000", "无", ">100", "10-20", "inf", "#DIV/0!", date(2025, 7, 3)])
def test_parse_number_rejects_uncertain_value(cell):
    with pytest.raises(ValueError, match=r"number|thousands"):
        parse_number(cell)


def test_is_total_label_excludes_names():
    assert all(map(is_total_label, ["合 计", "7月小计", "上旬平均", "Grand Total", "全县"]))
    assert not any(map(is_total_label, ["Summit", "County Farm", "合水", 3.0]))
