"""Sums of nightly counts by period, and their comparison with the same dates of earlier years."""

from calendar import isleap, monthrange
from collections.abc import Callable, Sequence
from datetime import date, timedelta
from functools import partial
from typing import Literal, NamedTuple, get_args

import numpy as np

from trapd.core.effective_counts import CountMatrix
from trapd.core.schedule import DAY, Season
from trapd.utils.arrays import Floats, Mask

PeriodKind = Literal["night", "pentad", "week", "dekad", "month"]
PERIOD_KINDS: tuple[PeriodKind, ...] = get_args(PeriodKind)
# The multi-year mean covers at most this many earlier years.
MAX_MEAN_YEAR_COUNT = 10
# A year enters a period's mean if it has this fraction of the observed nights of the best-observed year.
MIN_MEAN_COVERAGE = 0.5
# Two sums have a ratio only if each has this fraction of the other's observed nights.
MIN_RATIO_COVERAGE = 0.8
# The days of the month on which a period ends. The month's last period runs to its last day.
_END_DAYS: dict[PeriodKind, tuple[int, ...]] = {"pentad": (5, 10, 15, 20, 25), "dekad": (10, 20), "month": ()}


class Period(NamedTuple):
    """The nights from `first` through `last`."""

    first: date
    last: date

    @property
    def night_count(self) -> int:
        return (self.last - self.first).days + 1

    def subtract_years(self, year_count: int) -> "Period":
        """Return the same dates `year_count` years earlier. It is empty for a lone 29 February."""
        first = subtract_years(self.first, year_count)
        if first.day != self.first.day:
            first += DAY
        return Period(first, subtract_years(self.last, year_count))


class PeriodSum(NamedTuple):
    """A sum of counts. For the county, the numbers of nights are summed over its stations."""

    # None if no night was observed.
    total: int | None
    # Observed and missed nights. An unobserved night outside the season is neither.
    night_count: int
    missed_count: int
    partial_count: int

    @property
    def is_lower_bound(self) -> bool:
        return bool(self.missed_count or self.partial_count)


class PeriodComparison(NamedTuple):
    """A period's sum, and the sums of the same dates in earlier years."""

    current: PeriodSum
    last_year: PeriodSum
    mean: float | None
    mean_year_count: int
    is_mean_lower_bound: bool
    # None without an earlier sum above 0. Ratios use only the stations that have two comparable sums.
    last_year_ratio: float | None
    mean_ratio: float | None


class _Sums(NamedTuple):
    """One year's values, by station and period. `totals` is NaN where no night was observed."""

    totals: Floats
    observed_counts: Floats
    missed_counts: Floats
    partial_counts: Floats


class _Means(NamedTuple):
    """The multi-year means, by station and period. `totals` is NaN where no year was observed."""

    totals: Floats
    observed_counts: Floats
    year_counts: Floats
    is_lower_bound: Mask


class PeriodTable:
    """The comparisons of one subject, for each station and period."""

    def __init__(
        self, station_ids: Sequence[str], periods: Sequence[Period], current: _Sums, earlier: Sequence[_Sums]
    ) -> None:
        self.station_ids = station_ids
        self.periods = periods
        self._row_indices = {station_id: index for index, station_id in enumerate(station_ids)}
        self._current = current
        self._last_year = earlier[0]
        self._means = _compute_means(earlier)

    def get_station_row(self, station_id: str) -> list[PeriodComparison]:
        index = self._row_indices[station_id]
        return self._combine_stations(slice(index, index + 1))

    def get_county_row(self) -> list[PeriodComparison]:
        return self._combine_stations(slice(None))

    def _combine_stations(self, rows: slice) -> list[PeriodComparison]:
        columns = (
            _combine_sums(self._current, rows),
            _combine_sums(self._last_year, rows),
            _sum_stations(self._means.totals[rows]),
            self._means.year_counts[rows].max(axis=0, initial=0).astype(int).tolist(),
            self._means.is_lower_bound[rows].any(axis=0).tolist(),
            _compute_ratios(self._current, self._last_year, rows),
            _compute_ratios(self._current, self._means, rows),
        )
        return list(map(PeriodComparison._make, zip(*columns, strict=True)))


def subtract_years(day: date, year_count: int) -> date:
    """Return the same date `year_count` years earlier, or 28 February if that year has no 29th."""
    year = day.year - year_count
    if (day.month, day.day) == (2, 29) and not isleap(year):
        return date(year, 2, 28)
    return day.replace(year=year)


def get_season_year(season: Season, year: int) -> Period:
    """Return the nights from the start of the season in `year` until the next season starts."""
    month, day = season.first
    # In a common year, 02-29 becomes 03-01.
    first, following = (date(start_year, month, 1) + (day - 1) * DAY for start_year in (year, year + 1))
    return Period(first, following - DAY)


def get_period_end(kind: PeriodKind, night: date) -> date:
    """Return the last night of the period that contains `night`. Weeks run from Monday to Sunday."""
    if kind == "night":
        return night
    if kind == "week":
        return night + timedelta(days=7 - night.isoweekday())
    month_length = monthrange(night.year, night.month)[1]
    return night.replace(day=next((day for day in _END_DAYS[kind] if day >= night.day), month_length))


def list_periods(kind: PeriodKind, first: date, last: date) -> list[Period]:
    """Return the calendar periods from `first` through `last`, clipped to those nights."""
    periods = []
    while first <= last:
        periods.append(Period(first, min(get_period_end(kind, first), last)))
        first = periods[-1].last + DAY
    return periods


def compare_periods(
    matrix: CountMatrix, periods: Sequence[Period], season: Season | None = None
) -> PeriodTable:
    """Sum `matrix` over `periods`, of which there is at least one, and over their dates in earlier years.

    A night that `matrix` lacks counts as missed, unless it is outside `season`.
    """
    return compare_years(partial(_select_nights, matrix), matrix.first.year, periods, season)


def compare_years(
    get_matrix: Callable[[date, date], CountMatrix],
    first_year: int,
    periods: Sequence[Period],
    season: Season | None = None,
) -> PeriodTable:
    """Like `compare_periods`, but call `get_matrix` with the first and last night needed from each year.

    It must always return the same stations. No year before `first_year` has counts.
    """
    span = Period(min(period.first for period in periods), max(period.last for period in periods))
    earlier_year_count = min(max(span.last.year - first_year, 1), MAX_MEAN_YEAR_COUNT)
    years = []
    for year_count in range(earlier_year_count + 1):
        matrix = get_matrix(*span.subtract_years(year_count))
        years.append(_sum_periods(matrix, [period.subtract_years(year_count) for period in periods], season))
    return PeriodTable(matrix.station_ids, periods, years[0], years[1:])


def _sum_periods(matrix: CountMatrix, periods: Sequence[Period], season: Season | None) -> _Sums:
    is_observed = ~np.isnan(matrix.counts)
    nights = (matrix.first + index * DAY for index in range(matrix.counts.shape[1]))
    is_in_season = np.array([season is None or season.contains_night(night) for night in nights], bool)
    flags = np.stack([is_observed, ~is_observed & is_in_season, is_observed & matrix.is_lower_bound])
    counts = np.fmax(matrix.counts, 0)
    totals = np.empty((len(counts), len(periods)))
    flag_sums = np.empty((len(flags), *totals.shape))
    for index, period in enumerate(periods):
        start = (period.first - matrix.first).days
        columns = slice(start, start + period.night_count)
        totals[:, index] = counts[:, columns].sum(axis=-1)
        flag_sums[..., index] = flags[..., columns].sum(axis=-1, dtype=np.uint16)
    observed_counts, missed_counts, partial_counts = flag_sums
    totals[observed_counts == 0] = np.nan
    return _Sums(totals, observed_counts, missed_counts, partial_counts)


def _select_nights(matrix: CountMatrix, first: date, last: date) -> CountMatrix:
    """Return the nights from `first` through `last`. Those outside `matrix` are unobserved."""
    columns = np.arange((first - matrix.first).days, (last - matrix.first).days + 1)
    # Index -1 selects the column of padding.
    columns[(columns < 0) | (columns >= matrix.counts.shape[1])] = -1
    padding = ((0, 0), (0, 1))
    return matrix._replace(
        first=first,
        counts=np.pad(matrix.counts, padding, constant_values=np.nan)[:, columns],
        is_lower_bound=np.pad(matrix.is_lower_bound, padding)[:, columns],
        origins=np.pad(matrix.origins, padding)[:, columns],
    )


def _compute_means(years: Sequence[_Sums]) -> _Means:
    min_observed_counts = MIN_MEAN_COVERAGE * np.max([year.observed_counts for year in years], axis=0)
    totals = np.zeros(min_observed_counts.shape)
    observed_counts = np.zeros(totals.shape)
    year_counts = np.zeros(totals.shape)
    has_gaps = np.zeros(totals.shape, bool)
    for year in years:
        is_included = (year.observed_counts > 0) & (year.observed_counts >= min_observed_counts)
        totals += np.where(is_included, year.totals, 0)
        observed_counts += np.where(is_included, year.observed_counts, 0)
        year_counts += is_included
        has_gaps |= is_included & (year.missed_counts + year.partial_counts > 0)
    means = np.where(year_counts > 0, totals / np.maximum(year_counts, 1), np.nan)
    # A station with no mean makes the county's a lower bound.
    return _Means(
        means, observed_counts / np.maximum(year_counts, 1), year_counts, has_gaps | (year_counts == 0)
    )


def _combine_sums(sums: _Sums, rows: slice) -> list[PeriodSum]:
    missed_counts = sums.missed_counts[rows].sum(axis=0)
    columns = (
        [None if total is None else int(total) for total in _sum_stations(sums.totals[rows])],
        (sums.observed_counts[rows].sum(axis=0) + missed_counts).astype(int).tolist(),
        missed_counts.astype(int).tolist(),
        sums.partial_counts[rows].sum(axis=0).astype(int).tolist(),
    )
    return list(map(PeriodSum._make, zip(*columns, strict=True)))


def _sum_stations(values: Floats) -> list[float | None]:
    """Return each period's sum, or None if no station has a value."""
    is_unobserved = np.isnan(values).all(axis=0).tolist()
    sums = np.nansum(values, axis=0).tolist()
    return [None if is_none else total for total, is_none in zip(sums, is_unobserved, strict=True)]


def _compute_ratios(current: _Sums, reference: _Sums | _Means, rows: slice) -> list[float | None]:
    night_counts = (current.observed_counts[rows], reference.observed_counts[rows])
    smaller = np.minimum(*night_counts)
    is_comparable = (smaller > 0) & (smaller >= MIN_RATIO_COVERAGE * np.maximum(*night_counts))
    numerators = current.totals[rows].sum(axis=0, where=is_comparable).tolist()
    denominators = reference.totals[rows].sum(axis=0, where=is_comparable).tolist()
    return [
        numerator / denominator if denominator else None
        for numerator, denominator in zip(numerators, denominators, strict=True)
    ]
