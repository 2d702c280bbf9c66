"""Forecasts the development of a migration peak's offspring by degree-days."""

import math
from collections.abc import Sequence
from datetime import date, timedelta
from itertools import compress
from typing import NamedTuple

import numpy as np

from trapd.core.peaks import Peak
from trapd.core.temperature_sources import TEMPERATURE_SOURCES, TemperatureMatrix, TemperatureSource
from trapd.utils.arrays import Floats, Indices, Mask

# Young nymphs are the first three of five instars, which are taken to be equally long.
YOUNG_NYMPH_FRACTION = 0.6
# A stage that is not reached within this time after laying has no date.
MAX_DEVELOPMENT_DAYS = 120
# Eggs are taken to be laid at noon.
_LAYING_TIME_OF_DAY = 0.5


class StageConstants(NamedTuple):
    threshold_c: float
    upper_limit_c: float
    degree_days: float


class DevelopmentModel(NamedTuple):
    min_preoviposition_days: int
    max_preoviposition_days: int
    egg: StageConstants
    nymph: StageConstants
    # The citation for these constants.
    source: str


class StageDates(NamedTuple):
    """The dates for the start, peak night and end of the main flight. None if one cannot be forecast."""

    first: date | None
    peak: date | None
    last: date | None


class Forecast(NamedTuple):
    laying: StageDates
    hatching: StageDates
    young_nymphs: StageDates
    adults: StageDates
    # The durations for the peak night's offspring.
    egg_days: float | None
    nymph_days: float | None
    temperature_sources: tuple[TemperatureSource, ...]
    # The first day whose temperature was needed and unknown.
    missing_date: date | None


def compute_degree_days(min_c: Floats, max_c: Floats, stage: StageConstants) -> Floats:
    """Return each day's degree-days by the single sine method, with a horizontal cutoff."""
    above_threshold = _integrate_sine(min_c, max_c, stage.threshold_c)
    return above_threshold - _integrate_sine(min_c, max_c, stage.upper_limit_c)


def get_forecast_horizon(model: DevelopmentModel) -> timedelta:
    """Return how long after a peak's end its forecast may need temperatures."""
    return timedelta(days=model.max_preoviposition_days + MAX_DEVELOPMENT_DAYS)


def forecast_development(
    peaks: Sequence[Peak], rows: Sequence[int], model: DevelopmentModel, temperatures: TemperatureMatrix
) -> list[Forecast]:
    """Return the dates on which the offspring of each peak's main flight reach each stage.

    `rows` has each peak's row of `temperatures`, which must run from the peak to the forecast's horizon.
    """
    # A time counts the days through all rows of `temperatures`, so that one search serves every station.
    # Each array of times has a row for each peak, and a column for each field of StageDates.
    day_count = temperatures.min_c.shape[1]
    laying_days = _compute_laying_days(peaks, model, temperatures.first) + day_count * np.array(rows)[:, None]
    source_indices = temperatures.source_indices.ravel()
    unknown_days = _find_next_days(source_indices < 0, laying_days)
    limits = np.minimum(unknown_days, laying_days + MAX_DEVELOPMENT_DAYS)

    egg = _DegreeDayCurve(temperatures, model.egg, limits)
    nymph = _DegreeDayCurve(temperatures, model.nymph, limits)
    laying = laying_days + _LAYING_TIME_OF_DAY
    hatching = egg.find_end_times(laying)
    # From the first hatching, until the last nymphs to hatch leave their third instar.
    young_nymphs = nymph.find_end_times(hatching, np.linspace(0, YOUNG_NYMPH_FRACTION, 3))
    adults = nymph.find_end_times(hatching)

    missing_days = np.where(np.isnan(adults) & (unknown_days == limits), unknown_days, np.nan)
    dates = [temperatures.first + timedelta(days=index) for index in range(day_count)]
    columns = (
        *(_convert_to_stages(times, dates) for times in (laying, hatching, young_nymphs, adults)),
        _list_durations(laying, hatching),
        _list_durations(hatching, adults),
        _list_sources(source_indices, laying_days[:, 0], np.fmin(adults, limits).max(axis=1)),
        _convert_to_dates(np.fmin.reduce(missing_days, axis=1), dates),
    )
    return list(map(Forecast._make, zip(*columns, strict=True)))


class _DegreeDayCurve:
    """A stage's cumulative degree-days over time. A time after its entry in `limits` is unknown."""

    def __init__(self, temperatures: TemperatureMatrix, stage: StageConstants, limits: Indices) -> None:
        rates = np.fmax(compute_degree_days(temperatures.min_c, temperatures.max_c, stage), 0)
        self._sums = np.concatenate([[0], rates.cumsum()])
        self._times = np.arange(len(self._sums), dtype=float)
        self._degree_days = stage.degree_days
        self._limits = limits

    def find_end_times(self, start_times: Floats, fractions: Floats | float = 1.0) -> Floats:
        """Return when `fractions` of the stage are complete, or NaN if that is unknown."""
        targets = np.interp(start_times, self._times, self._sums) + fractions * self._degree_days
        end_times: Floats = np.maximum(np.interp(targets, self._sums, self._times), start_times)
        end_times[end_times >= self._limits] = np.nan
        return end_times


def _integrate_sine(min_c: Floats, max_c: Floats, level_c: float) -> Floats:
    """Return the daily mean excess over `level_c` of a sine wave from `min_c` to `max_c`."""
    mean_excess = (min_c + max_c) / 2 - level_c
    integrals: Floats = np.maximum(mean_excess, 0)
    is_crossing = (min_c < level_c) & (max_c > level_c)
    excess = mean_excess[is_crossing]
    amplitude = (max_c - min_c)[is_crossing] / 2
    angle = np.arcsin(np.clip(-excess / amplitude, -1, 1))
    integrals[is_crossing] = (excess * (np.pi / 2 - angle) + amplitude * np.cos(angle)) / np.pi
    return integrals


def _compute_laying_days(peaks: Sequence[Peak], model: DevelopmentModel, first: date) -> Indices:
    flight_days = [
        [(night - first).days for night in (peak.main_start, peak.peak_night, peak.main_end)]
        for peak in peaks
    ]
    delays = np.linspace(model.min_preoviposition_days, model.max_preoviposition_days, 3).astype(np.intp)
    laying_days: Indices = np.array(flight_days) + delays
    return laying_days


def _find_next_days(flags: Mask, start_days: Indices) -> Indices:
    """Return the first flagged day from each of `start_days`, or the number of days if there is none."""
    flagged_days = np.append(np.flatnonzero(flags), len(flags))
    next_days: Indices = flagged_days[np.searchsorted(flagged_days, start_days)]
    return next_days


def _list_sources(
    source_indices: Indices, start_days: Indices, end_times: Floats
) -> list[tuple[TemperatureSource, ...]]:
    is_used = [
        (_find_next_days(source_indices == index, start_days) < end_times).tolist()
        for index in range(len(TEMPERATURE_SOURCES))
    ]
    return [tuple(compress(TEMPERATURE_SOURCES, flags)) for flags in zip(*is_used, strict=True)]


def _list_durations(start_times: Floats, end_times: Floats) -> list[float | None]:
    """Return the durations for the peak nights."""
    return [None if math.isnan(days) else days for days in (end_times - start_times)[:, 1].tolist()]


def _convert_to_dates(times: Floats, dates: Sequence[date]) -> list[date | None]:
    return [None if day < 0 else dates[day % len(dates)] for day in np.fmax(times, -1).astype(int).tolist()]


def _convert_to_stages(times: Floats, dates: Sequence[date]) -> list[StageDates]:
    return list(map(StageDates, *(_convert_to_dates(column, dates) for column in times.T)))
