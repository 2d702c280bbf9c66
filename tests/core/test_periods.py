from datetime import date

import pytest

from support.count_matrices import build_matrix
from trapd.core.periods import Period, PeriodSum, compare_periods, get_season_year, list_periods
from trapd.core.schedule import Season

PENTAD = Period(date(2026, 7, 1), date(2026, 7, 5))


def compare_pentad(*stations, season=None):
    """Each of `stations` maps a year to its counts from 1 July."""
    first = date(2022, 1, 1)
    rows = [[None] * (date(2027, 1, 1) - first).days for _ in stations]
    for row, counts_by_year in zip(rows, stations, strict=True):
        for year, counts in counts_by_year.items():
            offset = (date(year, 7, 1) - first).days
            row[offset : offset + len(counts)] = counts
    return compare_periods(build_matrix(*rows, first=first), [PENTAD], season)


@pytest.mark.parametrize(
    ("kind", "first", "last", "expected_days"),
    [
        ("pentad", date(2026, 7, 18), date(2026, 8, 2), [(18, 20), (21, 25), (26, 31), (1, 2)]),
        ("pentad", date(2028, 2, 26), date(2028, 3, 5), [(26, 29), (1, 5)]),
        ("dekad", date(2026, 7, 1), date(2026, 7, 31), [(1, 10), (11, 20), (21, 31)]),
        ("week", date(2026, 12, 26), date(2027, 1, 4), [(26, 27), (28, 3), (4, 4)]),
        ("month", date(2026, 12, 15), date(2027, 2, 28), [(15, 31), (1, 31), (1, 28)]),
        ("night", date(2026, 7, 31), date(2026, 8, 1), [(31, 31), (1, 1)]),
    ],
)
def test_periods_follow_calendar(kind, first, last, expected_days):
    assert [
        (period.first.day, period.last.day) for period in list_periods(kind, first, last)
    ] == expected_days


def test_comparison_uses_same_dates_of_earlier_years():
    table = compare_pentad({2026: [6] * 5, 2025: [2] * 5 + [9000], 2024: [4] * 5})
    (row,) = table.get_station_row("s0")
    assert (row.current, row.last_year) == (PeriodSum(30, 5, 0, 0), PeriodSum(10, 5, 0, 0))
    assert (row.mean, row.mean_year_count, row.is_mean_lower_bound) == (15, 2, False)
    assert (row.last_year_ratio, row.mean_ratio) == (3, 2)


def test_sum_distinguishes_zero_from_unobserved():
    (row,) = compare_pentad({2026: [0, None, 0]}).get_station_row("s0")
    assert (row.current, row.last_year) == (PeriodSum(0, 5, 3, 0), PeriodSum(None, 5, 5, 0))
    assert (row.mean, row.last_year_ratio) == (None, None)


def test_sum_with_partial_night_is_lower_bound():
    table = compare_periods(build_matrix([1] * 5, partial_indices=[2], first=PENTAD.first), [PENTAD])
    assert table.get_county_row()[0].current == PeriodSum(5, 5, 0, 1)


def test_nights_outside_season_are_not_missed():
    table = compare_pentad({2026: [1, 1, 1]}, season=Season.from_string("05-01 to 07-03"))
    assert table.get_county_row()[0].current == PeriodSum(3, 3, 0, 0)


def test_mean_omits_barely_observed_year():
    (row,) = compare_pentad({2025: [10] * 5, 2024: [10], 2023: [10] * 4}).get_station_row("s0")
    assert (row.mean, row.mean_year_count, row.is_mean_lower_bound) == (45, 2, True)


def test_county_ratio_ignores_new_station():
    (row,) = compare_pentad({2026: [2] * 5, 2025: [1] * 5}, {2026: [100] * 5}).get_county_row()
    assert (row.current, row.last_year) == (PeriodSum(510, 10, 0, 0), PeriodSum(5, 10, 5, 0))
    assert (row.last_year_ratio, row.mean_ratio) == (2, 2)


def test_ratio_needs_similar_number_of_observed_nights():
    table = compare_pentad({2026: [2] * 5, 2025: [1] * 4}, {2026: [100] * 5, 2025: [100] * 2})
    assert table.get_station_row("s1")[0][-2:] == (None, None)
    (row,) = table.get_county_row()
    assert (row.last_year_ratio, row.mean_ratio) == (2.5, 2.5)


def test_leap_day_has_no_same_date_in_last_year():
    matrix = build_matrix([1] * 500, first=date(2027, 1, 1))
    table = compare_periods(matrix, list_periods("night", date(2028, 2, 28), date(2028, 3, 1)))
    assert [row.last_year.total for row in table.get_county_row()] == [1, None, 1]


def test_season_year_starts_after_absent_leap_day():
    season = Season.from_string("02-29 to 10-31")
    assert get_season_year(season, 2027) == Period(date(2027, 3, 1), date(2028, 2, 28))
