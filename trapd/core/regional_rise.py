"""Finds the nights in which the counts of several stations rise together."""

from datetime import date
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from trapd.core.alert_rules import MIN_BASELINE_NIGHTS
from trapd.core.effective_counts import ORIGINS, CountMatrix
from trapd.core.peaks import compute_quantiles
from trapd.core.schedule import DAY
from trapd.utils.arrays import Indices, Mask

# A station rises at this multiple of its median over the preceding BASELINE_NIGHTS.
RISE_FACTOR = 4
BASELINE_NIGHTS = 14
# Stations rise together if they do so within this many consecutive nights.
WINDOW_NIGHTS = 3
# Among many stations, a few rise by chance.
MIN_STATION_FRACTION = 0.1
_IMPORTED_CODE = 1 + ORIGINS.index("imported")


class RegionalRise(NamedTuple):
    # The consecutive nights in which enough stations had risen.
    first: date
    last: date
    # The highest count first.
    station_ids: tuple[str, ...]


def find_regional_rises(matrix: CountMatrix, min_count: int, min_station_count: int) -> list[RegionalRise]:
    """Return the rises in ascending order. An imported count can be a baseline, but never a rise."""
    is_measured = (matrix.origins != 0) & (matrix.origins != _IMPORTED_CODE)
    is_rising = is_measured & _find_high_nights(matrix, min_count)
    required_counts = np.maximum(min_station_count, MIN_STATION_FRACTION * _count_stations(is_measured))
    is_regional = (_count_stations(is_rising) >= required_counts).tolist()
    rises = []
    for is_rise, run in groupby(range(len(is_regional)), key=is_regional.__getitem__):
        if is_rise:
            indices = list(run)
            columns = slice(max(indices[0] - WINDOW_NIGHTS + 1, 0), indices[-1] + 1)
            heights = np.where(is_rising[:, columns], matrix.counts[:, columns], 0).max(axis=1)
            rows = np.argsort(-heights, kind="stable")[: np.count_nonzero(heights)]
            station_ids = tuple(matrix.station_ids[row] for row in rows)
            rises.append(
                RegionalRise(matrix.first + indices[0] * DAY, matrix.first + indices[-1] * DAY, station_ids)
            )
    return rises


def _find_high_nights(matrix: CountMatrix, min_count: int) -> Mask:
    # A partial night would lower the baseline.
    complete_counts = np.where(matrix.is_lower_bound, np.nan, matrix.counts)
    padded = np.pad(complete_counts, ((0, 0), (BASELINE_NIGHTS, 0)), constant_values=np.nan)
    windows = sliding_window_view(padded[:, :-1], BASELINE_NIGHTS, axis=1)
    has_baseline = np.isfinite(windows).sum(axis=-1) >= MIN_BASELINE_NIGHTS
    thresholds = np.maximum(min_count, RISE_FACTOR * compute_quantiles(windows, 0.5))
    is_high: Mask = has_baseline & (matrix.counts >= thresholds)
    return is_high


def _count_stations(flags: Mask) -> Indices:
    """Return, for each night, the number of stations with a flag in the window that ends with it."""
    padded = np.pad(flags, ((0, 0), (WINDOW_NIGHTS - 1, 0)))
    station_counts: Indices = sliding_window_view(padded, WINDOW_NIGHTS, axis=1).any(axis=-1).sum(axis=0)
    return station_counts
