"""Estimates the peak of a series of counts without the upward bias of its maximum.

An insect that walks during a sweep may be imaged twice or not at all, so each sweep's count is noisy.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from trapd.utils.arrays import Floats, Indices

# A window is a plateau while its chi-squared statistic is within this many standard deviations.
PLATEAU_TOLERANCE = 2.0
# The same, for the slope of its regression line.
MAX_TREND_Z = 2.0
# A unimodal fit absorbs the extremes of the noise, so its residual variance is too low by about this factor.
RESIDUAL_VARIANCE_FACTOR = 3.0
# A few residuals can understate the noise. So a long window of a series with any noise is tested with at
# least this fraction of the largest possible variance.
LONG_PLATEAU_LENGTH = 8
LONG_VARIANCE_FRACTION = 0.4
# A steep peak hides its noise, so its error assumes at least this fraction of the largest possible variance.
MIN_VARIANCE_FRACTION = 0.13
# The candidates for each edge of a plateau. Every pair is tested, so this bounds the time and memory.
MAX_EDGE_COUNT = 300


class Peak(NamedTuple):
    level: float
    standard_error: float
    # The indices of the counts that were averaged.
    plateau: range


def estimate_peak(counts: Floats, max_variance: float) -> Peak:
    """Return the mean of the longest plateau around the maximum of `counts`.

    The noise is measured as the residual of a unimodal fit, up to `max_variance`. A series that only rises
    and then falls therefore keeps its maximum.
    """
    mode = int(counts.argmax())
    variance = min(RESIDUAL_VARIANCE_FACTOR * _estimate_noise_variance(counts, mode), max_variance)
    starts = mode - _list_offsets(mode + 1)[::-1, None]
    ends = mode + 1 + _list_offsets(len(counts) - mode)
    lengths = ends - starts
    sums = np.append(0, counts.cumsum())
    squares = np.append(0, np.square(counts).cumsum())
    means = (sums[ends] - sums[starts]) / lengths
    squared_errors = squares[ends] - squares[starts] - lengths * means**2
    long_variance = max(variance, LONG_VARIANCE_FRACTION * max_variance) if variance else 0
    variances = np.where(lengths >= LONG_PLATEAU_LENGTH, long_variance, variance)
    limits = variances * (lengths - 1 + PLATEAU_TOLERANCE * np.sqrt(2 * (lengths - 1))) + 1e-3
    moments = np.append(0, (np.arange(len(counts)) * counts).cumsum())
    covariances = moments[ends] - moments[starts] - (starts + ends - 1) / 2 * lengths * means
    has_no_trend = covariances**2 <= MAX_TREND_Z**2 * variances * lengths * (lengths**2 - 1) / 12 + 1e-3
    is_plateau = (squared_errors <= limits) & has_no_trend
    # Among the longest plateaus, the highest.
    scores = np.where(is_plateau, lengths + means / (abs(counts[mode]) + 1), -np.inf)
    start_index, end_index = divmod(int(scores.argmax()), len(ends))
    plateau = range(starts[start_index, 0], ends[end_index])
    standard_error = math.sqrt(max(variance, MIN_VARIANCE_FRACTION * max_variance) / len(plateau))
    return Peak(float(means[start_index, end_index]), standard_error, plateau)


def _list_offsets(count: int) -> Indices:
    """Return the integers below `count`, or `MAX_EDGE_COUNT` of them that are densest near 0."""
    if count <= MAX_EDGE_COUNT:
        return np.arange(count)
    return np.unique(np.geomspace(1, count, MAX_EDGE_COUNT).round().astype(np.intp)) - 1


def _estimate_noise_variance(counts: Floats, mode: int) -> float:
    """Return the residual variance of isotonic regressions that rise toward `mode` from both ends."""
    blocks = _pool_adjacent_violators(counts[:mode].tolist()) + _pool_adjacent_violators(
        counts[:mode:-1].tolist()
    )
    degrees_of_freedom = sum(len(block) - 1 for block in blocks)
    squared_error = sum(len(block) * float(np.var(block)) for block in blocks if len(block) > 1)
    return squared_error / max(degrees_of_freedom, 1)


def _pool_adjacent_violators(values: Iterable[float]) -> list[list[float]]:
    """Split `values` into the blocks whose means are their non-decreasing least-squares fit."""
    blocks: list[list[float]] = []
    for value in values:
        block = [value]
        while blocks and sum(blocks[-1]) / len(blocks[-1]) > sum(block) / len(block):
            block = blocks.pop() + block
        blocks.append(block)
    return blocks
