"""Finds migration peaks in nightly counts. The rule is trapd's own, and follows no survey standard."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from datetime import date
from itertools import accumulate
from operator import mul
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from trapd.core.effective_counts import CountMatrix
from trapd.core.interpolation import interpolate_gaps
from trapd.core.schedule import DAY
from trapd.utils.arrays import Floats, Mask

MIGRANT_LABELS = ("brown", "white_backed", "small_brown")
DEFAULT_MIN_COUNT = 20
# A longer run of missed nights is not interpolated, and so ends a peak.
MAX_GAP_NIGHTS = 4
# The background is this quantile of the observed nights within BACKGROUND_RADIUS_NIGHTS.
BACKGROUND_QUANTILE = 1 / 3
BACKGROUND_RADIUS_NIGHTS = 20
# A peak's smoothed count is at least this multiple of the background.
MIN_BACKGROUND_FACTOR = 4.5
# Two maxima are separate peaks if the smoothed count between them falls to this fraction of the lower one.
MAX_VALLEY_FRACTION = 0.5
# A peak's nights exceed this multiple of the background, and this fraction of its highest count.
EDGE_BACKGROUND_FACTOR = 2.0
EDGE_HEIGHT_FRACTION = 0.02
# The centroid weights each night by its squared excess over this fraction of the smoothed maximum.
CENTROID_HEIGHT_FRACTION = 0.2
MIN_CENTROID_FRACTION = 0.6
# The main flight lies between these fractions of a peak's total.
MAIN_START_FRACTION = 0.2
MAIN_END_FRACTION = 0.8


class Peak(NamedTuple):
    start: date
    peak_night: date
    end: date
    # The sum of the observed counts from `start` through `end`.
    total: int
    # None if `peak_night` was missed, and is inferred from its neighbours.
    peak_count: int | None
    main_start: date
    main_end: date
    # Whether a night in the peak, or next to it, is missed or partial.
    is_lower_bound: bool
    # Whether the counts had not fallen by the latest night, so that all of these values may change.
    is_ongoing: bool

    @property
    def status(self) -> str:
        """One of a night's statuses."""
        if self.is_ongoing:
            return "running"
        return "partial" if self.is_lower_bound else "complete"


class StationPeak(NamedTuple):
    station_id: str
    subject: str
    peak: Peak


class _Series(NamedTuple):
    """One station's nights. A night that has no value is 0."""

    nights: list[date]
    is_missed: Mask
    is_incomplete: list[bool]
    observed: list[float]
    interpolated: list[float]
    smoothed: list[float]


class _Maximum(NamedTuple):
    night_index: int
    background: float


def find_peaks(matrix: CountMatrix, min_count: int = DEFAULT_MIN_COUNT) -> dict[str, list[Peak]]:
    """Return each station's peaks in ascending order. A peak has a night of at least `min_count`."""
    peaks: dict[str, list[Peak]] = {station_id: [] for station_id in matrix.station_ids}
    if not matrix.counts.size:
        return peaks
    is_missed = np.isnan(matrix.counts)
    is_incomplete = is_missed | matrix.is_lower_bound
    interpolated = _interpolate_counts(matrix.counts, is_incomplete)
    smoothed = _smooth_counts(interpolated)
    nights = [matrix.first + index * DAY for index in range(matrix.counts.shape[1])]
    arrays = (is_incomplete, np.fmax(matrix.counts, 0), np.fmax(interpolated, 0), np.fmax(smoothed, 0))
    for row, maxima in _find_maxima(matrix.counts, smoothed, min_count).items():
        series = _Series(nights, is_missed[row], *[array[row].tolist() for array in arrays])
        peaks[matrix.station_ids[row]] = list(_build_peaks(series, maxima))
    return peaks


def sort_peaks(peaks_by_subject: Mapping[str, Mapping[str, Sequence[Peak]]]) -> list[StationPeak]:
    """Merge the results of `find_peaks` for several subjects, the latest peak first."""
    merged = [
        StationPeak(station_id, subject, peak)
        for subject, peaks_by_station in peaks_by_subject.items()
        for station_id, peaks in peaks_by_station.items()
        for peak in peaks
    ]
    return sorted(merged, key=lambda item: item.peak.peak_night, reverse=True)


def compute_quantiles(windows: Floats, quantile: float) -> Floats:
    """Return a quantile along the last axis, ignoring NaN. `np.nanquantile` would loop in Python."""
    value_counts = (~np.isnan(windows)).sum(axis=-1, keepdims=True)
    ranks = (quantile * np.maximum(value_counts - 1, 0)).astype(int)
    quantiles: Floats = np.take_along_axis(np.sort(windows), ranks, axis=-1)[..., 0]
    return quantiles


def _interpolate_counts(counts: Floats, is_incomplete: Mask) -> Floats:
    """Fill short gaps geometrically between complete nights. A partial night keeps at least its count."""
    logs = interpolate_gaps(np.log1p(np.where(is_incomplete, np.nan, counts)), MAX_GAP_NIGHTS)
    return np.where(is_incomplete, np.fmax(counts, np.expm1(logs)), counts)


def _get_windows(values: Floats, radius: int) -> Floats:
    """Return a view with the nights within `radius` of each night as its last axis, padded with NaN."""
    padded = np.pad(values, ((0, 0), (radius, radius)), constant_values=np.nan)
    return sliding_window_view(padded, 2 * radius + 1, axis=1)


def _smooth_counts(counts: Floats) -> Floats:
    """Apply the binomial filter 1-2-1. A night stands in for a neighbour that has no value."""
    windows = _get_windows(counts, 1)
    before = np.where(np.isnan(windows[..., 0]), counts, windows[..., 0])
    after = np.where(np.isnan(windows[..., 2]), counts, windows[..., 2])
    smoothed: Floats = (before + 2 * counts + after) / 4
    return smoothed


def _find_maxima(counts: Floats, smoothed: Floats, min_count: int) -> dict[int, list[_Maximum]]:
    """Return, by row, the local maxima of `smoothed` that stand out from the background."""
    neighbours = _get_windows(smoothed, 1)
    is_maximum = ~(neighbours[..., 0] >= smoothed) & ~(neighbours[..., 2] > smoothed) & ~np.isnan(smoothed)
    is_large = (_get_windows(counts, 1) >= min_count).any(axis=-1)
    rows, columns = np.nonzero(is_maximum & is_large)
    windows = _get_windows(counts, BACKGROUND_RADIUS_NIGHTS)[rows, columns]
    backgrounds = compute_quantiles(windows, BACKGROUND_QUANTILE)
    is_peak = smoothed[rows, columns] >= MIN_BACKGROUND_FACTOR * backgrounds
    maxima: dict[int, list[_Maximum]] = {}
    for row, column, background in zip(
        rows[is_peak].tolist(), columns[is_peak].tolist(), backgrounds[is_peak].tolist(), strict=True
    ):
        maxima.setdefault(row, []).append(_Maximum(column, background))
    return maxima


def _is_prominent(smoothed: Sequence[float], night_index: int) -> bool:
    """Return whether a deep valley or a gap separates the maximum from any higher night."""
    height = smoothed[night_index]
    for step, stop in ((-1, -1), (1, len(smoothed))):
        for index in range(night_index + step, stop, step):
            if smoothed[index] <= MAX_VALLEY_FRACTION * height:
                break
            # Of two equal maxima, the earlier is the peak.
            if smoothed[index] > height or (smoothed[index] == height and step < 0):
                return False
    return True


def _find_valley(smoothed: list[float], left: int, right: int) -> int:
    """Return the index of the lowest night between two maxima."""
    return smoothed.index(min(smoothed[left + 1 : right]), left + 1)


def _build_peaks(series: _Series, maxima: Sequence[_Maximum]) -> Iterator[Peak]:
    maxima = [maximum for maximum in maxima if _is_prominent(series.smoothed, maximum.night_index)]
    first_index = 0
    for maximum, following in zip(maxima, [*maxima[1:], None], strict=False):
        last_index = len(series.smoothed) - 1
        if following:
            last_index = _find_valley(series.smoothed, maximum.night_index, following.night_index)
        peak_index = _select_peak_night(series, maximum.night_index, first_index, last_index)
        floor = max(
            EDGE_BACKGROUND_FACTOR * maximum.background,
            EDGE_HEIGHT_FRACTION * series.interpolated[peak_index],
        )
        start = _find_edge(series, range(peak_index, first_index - 1, -1), floor)
        end = _find_edge(series, range(peak_index, last_index + 1), floor)
        yield _summarize_peak(series, start, peak_index, end)
        first_index = end + 1


def _select_peak_night(series: _Series, maximum_index: int, first_index: int, last_index: int) -> int:
    """Return the highest night of a regular peak, and otherwise the centroid, which resists noise."""
    height = series.smoothed[maximum_index]
    level = CENTROID_HEIGHT_FRACTION * height
    start = maximum_index
    while start > first_index and series.smoothed[start - 1] > level:
        start -= 1
    stop = maximum_index + 1
    while stop <= last_index and series.smoothed[stop] > level:
        stop += 1
    counts = series.interpolated[start:stop]
    if not any(series.is_incomplete[start:stop]) and _is_unimodal(counts):
        return start + counts.index(max(counts))
    weights = [(count - level) ** 2 if count > level else 0 for count in counts]
    centroid = round(sum(map(mul, range(start, stop), weights)) / sum(weights))
    # The centroid of a peak with two maxima may lie between them.
    return centroid if series.smoothed[centroid] >= MIN_CENTROID_FRACTION * height else maximum_index


def _is_unimodal(counts: list[float]) -> bool:
    mode_index = counts.index(max(counts))
    rising = counts[:mode_index]
    falling = counts[mode_index:]
    return rising == sorted(rising) and falling == sorted(falling, reverse=True)


def _find_edge(series: _Series, indices: range, floor: float) -> int:
    """Return the last of `indices` whose count is above `floor`, before the smoothed count falls to it."""
    edge = indices[0]
    for index in indices[1:]:
        if series.interpolated[index] > floor:
            edge = index
        elif series.smoothed[index] <= floor:
            break
    return edge


def _summarize_peak(series: _Series, start: int, peak_index: int, end: int) -> Peak:
    cumulative_counts = list(accumulate(series.interpolated[start : end + 1]))
    main_start = start + bisect_left(cumulative_counts, MAIN_START_FRACTION * cumulative_counts[-1])
    main_end = start + bisect_left(cumulative_counts, MAIN_END_FRACTION * cumulative_counts[-1])
    nights = series.nights
    later_flags = series.is_incomplete[end + 1 : end + MAX_GAP_NIGHTS + 2]
    return Peak(
        start=nights[start],
        peak_night=nights[peak_index],
        end=nights[end],
        total=int(sum(series.observed[start : end + 1])),
        peak_count=None if series.is_missed[peak_index] else int(series.observed[peak_index]),
        main_start=nights[min(main_start, peak_index)],
        main_end=nights[max(main_end, peak_index)],
        is_lower_bound=any(series.is_incomplete[max(start - 1, 0) : end + 2]),
        is_ongoing=len(later_flags) <= MAX_GAP_NIGHTS and all(later_flags),
    )
