"""Combines daily air temperatures from several sources, and fills the days that none of them has."""

from collections.abc import Mapping, Sequence
from datetime import date
from typing import Literal, NamedTuple, get_args

import numpy as np

from trapd.core.interpolation import interpolate_gaps
from trapd.core.periods import Period
from trapd.utils.arrays import Floats, Indices

MIN_AIR_TEMPERATURE_C = -50.0
MAX_AIR_TEMPERATURE_C = 55.0
# A longer run of unknown days is not interpolated.
MAX_GAP_DAYS = 3
# A monthly normal applies to this day of its month. Other days are interpolated.
_NORMAL_DAY = 15

# In order of precedence.
TemperatureSource = Literal["table", "station", "county", "interpolated", "normals"]
TEMPERATURE_SOURCES: tuple[TemperatureSource, ...] = get_args(TemperatureSource)


class TemperatureRange(NamedTuple):
    """One day's air temperature. If only its mean is known, both bounds are that mean."""

    min_c: float
    max_c: float


# Each day's minimum and maximum.
TemperaturesByDay = Mapping[date, tuple[float, float]]


class TemperatureMatrix(NamedTuple):
    """Each array has a row for each station and a column for each day."""

    # The day of column 0.
    first: date
    # NaN if unknown.
    min_c: Floats
    max_c: Floats
    # The index in TEMPERATURE_SOURCES, or -1 if unknown.
    source_indices: Indices


def combine_temperatures(
    days: Period,
    table: TemperaturesByDay,
    stations: Sequence[TemperaturesByDay],
    county: TemperaturesByDay,
    normals_c: Sequence[float],
) -> TemperatureMatrix:
    """Return a row for each of `stations`, in which each day has its value from the first source with one."""
    bounds_c = np.full((2, len(stations), days.night_count), np.nan)
    source_indices = np.full(bounds_c.shape[1:], -1, np.intp)

    def fill_unknown_days(source: TemperatureSource, values_c: Floats) -> None:
        is_filled = (source_indices < 0) & ~np.isnan(values_c[0])
        np.copyto(bounds_c, values_c, where=is_filled)
        source_indices[is_filled] = TEMPERATURE_SOURCES.index(source)

    fill_unknown_days("table", _convert_to_array([table], days))
    fill_unknown_days("station", _convert_to_array(stations, days))
    fill_unknown_days("county", _convert_to_array([county], days))
    fill_unknown_days("interpolated", np.stack([interpolate_gaps(bound, MAX_GAP_DAYS) for bound in bounds_c]))
    if normals_c:
        fill_unknown_days("normals", _interpolate_normals(normals_c, days).reshape(1, 1, -1))
    return TemperatureMatrix(days.first, bounds_c[0], bounds_c[1], source_indices)


def _convert_to_array(rows: Sequence[TemperaturesByDay], days: Period) -> Floats:
    """Return the minima and the maxima, each by row and day."""
    bounds_c = np.full((2, len(rows), days.night_count), np.nan)
    row_indices = np.repeat(np.arange(len(rows)), [len(row) for row in rows])
    columns = np.array([day.toordinal() for row in rows for day in row], int) - days.first.toordinal()
    values_c = np.array([value for row in rows for pair in row.values() for value in pair]).reshape(-1, 2)
    is_inside = (columns >= 0) & (columns < days.night_count)
    bounds_c[:, row_indices[is_inside], columns[is_inside]] = values_c[is_inside].T
    return bounds_c


def _interpolate_normals(normals_c: Sequence[float], days: Period) -> Floats:
    years = range(days.first.year - 1, days.last.year + 2)
    midmonths = [date(year, month, _NORMAL_DAY).toordinal() for year in years for month in range(1, 13)]
    ordinals = days.first.toordinal() + np.arange(days.night_count)
    means_c: Floats = np.interp(ordinals, midmonths, np.tile(normals_c, len(years)))
    return means_c
