"""Daily air temperatures, summarized from a sensor's readings."""

from collections.abc import Mapping, Sequence
from datetime import date
from statistics import fmean
from typing import NamedTuple

# A day with fewer hours is not reported: a station that is on only at night would understate its mean.
MIN_OBSERVED_HOURS = 20


class DailyTemperature(NamedTuple):
    # The station's local calendar date.
    day: date
    min_c: float
    mean_c: float
    max_c: float


def summarize_day(day: date, readings_by_hour: Mapping[int, Sequence[float]]) -> DailyTemperature | None:
    """Return the day's extremes and the mean of its hourly means, or None if too few hours were observed."""
    hours = list(readings_by_hour.values())
    if len(hours) < MIN_OBSERVED_HOURS:
        return None
    mean_c = fmean(map(fmean, hours))
    return DailyTemperature(day, min(map(min, hours)), round(mean_c, 1), max(map(max, hours)))
