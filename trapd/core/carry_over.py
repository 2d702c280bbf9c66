"""Estimates how many of a night's tracks are insects of earlier nights that have moved.

The tracker recognizes an insect that stays in place or drifts. One that walks or is blown far begins a new
track, and can only be accounted for by number: as many may have appeared as have vanished.
"""

from typing import NamedTuple

import numpy as np

from trapd.core.track_history import MIN_WALKING_LOSS_RATE, TrackHistory
from trapd.utils.arrays import Floats, Indices, Mask

# The prior on the fraction of the living insects that stay from one sweep to the next, and its weight.
PRIOR_SURVIVAL_RATE = 0.95
PRIOR_SURVIVAL_WEIGHT = 20
# The bounds scale the fraction that leave by this factor.
DEPARTURE_RATE_UNCERTAINTY = 2.0


class DisplacedCounts(NamedTuple):
    """By sweep and label: how many tracks that began after the baseline are insects of earlier nights."""

    expected: Floats
    lower: Floats
    upper: Floats


def find_displaced_at_start(history: TrackHistory) -> Mask:
    """Select as many tracks of the start sweep as insects have vanished, evenly over the labels.

    A group has no more than the previous night left of it.
    """
    is_early = history.is_detected & (history.first_sweep <= history.start_sweep)
    # Tracks that only a sweep by day showed are selected apart, since the same insects may have moved again.
    is_left = history.last_sweep >= history.start_sweep
    return _select_displaced(history, is_early & is_left) | _select_displaced(history, is_early & ~is_left)


def _select_displaced(history: TrackHistory, is_early: Mask) -> Mask:
    track_groups = history.group_indices[history.label_indices]
    is_possible = np.zeros_like(is_early)
    for group_index, count in enumerate(history.previous_group_counts):
        is_possible |= _select_evenly(history, is_early & (track_groups == group_index), int(count))
    return _select_evenly(history, is_possible, history.vanished_count)


def _select_evenly(history: TrackHistory, candidates: Mask, max_count: int) -> Mask:
    """Return a systematic sample of up to `max_count` of `candidates`, in order of label."""
    rows = np.flatnonzero(candidates)
    rows = rows[history.label_indices[rows].argsort(kind="stable")]
    count = min(len(rows), max_count)
    selected = np.zeros_like(candidates)
    selected[rows[((np.arange(count) + 0.5) * len(rows) / max(count, 1)).astype(int)]] = True
    return selected


def estimate_displaced(history: TrackHistory, is_inherited: Mask) -> DisplacedCounts:
    """Follow the earlier nights' insects that lose their track during the night, by number.

    `is_inherited` selects the rows that the baseline sweep showed to be such insects.
    """
    earlier = history.earlier
    is_new = history.is_detected & ~is_inherited
    is_alive = ~earlier.is_dead
    living_losses = history.tabulate_tracks(
        np.append(earlier.last_sweep[is_alive], history.last_sweep[is_inherited]),
        np.append(earlier.label_indices[is_alive], history.label_indices[is_inherited]),
    )
    dead_losses = history.tabulate_tracks(earlier.last_sweep[~is_alive], earlier.label_indices[~is_alive])
    present_counts = history.count_present(is_new)
    arrivals = history.tabulate_tracks(history.first_sweep[is_new], history.label_indices[is_new])

    def propagate(losses: Indices, departure_rate: float) -> Floats:
        counts = np.zeros(present_counts.shape)
        pending = np.zeros(present_counts.shape[1])
        for index in range(1, history.sweep_count):
            pending += losses[index - 1]
            counts[index] = (counts[index - 1] + np.minimum(pending, arrivals[index])) * (1 - departure_rate)
            # Only a full view proves that the others have left.
            pending = np.maximum(pending - arrivals[index], 0)
            if history.is_full_view[index]:
                counts[index] = np.minimum(counts[index], present_counts[index])
                pending[:] = 0
        return np.minimum(counts, present_counts)

    living_counts = present_counts.sum(axis=1) + living_losses.sum(axis=1)[::-1].cumsum()[::-1]
    departure_rate = 1 - _estimate_survival_rate(living_counts[history.is_full_view])
    upper = propagate(living_losses + dead_losses, departure_rate / DEPARTURE_RATE_UNCERTAINTY)
    if _are_new_insects_resting(history, is_new):
        # Then the earlier insects did not walk either: they left.
        return DisplacedCounts(np.zeros_like(upper), np.zeros_like(upper), upper)
    lower = propagate(living_losses, min(departure_rate * DEPARTURE_RATE_UNCERTAINTY, 1))
    return DisplacedCounts(propagate(living_losses, departure_rate), lower, upper)


def _estimate_survival_rate(living_counts: Indices) -> float:
    """Return the rate at which `living_counts` decay after their maximum, when few insects still arrive."""
    tail = living_counts[int(living_counts.argmax()) :] if len(living_counts) else living_counts
    survivor_count = tail[1:].sum() + PRIOR_SURVIVAL_RATE * PRIOR_SURVIVAL_WEIGHT
    return float(survivor_count / (tail[:-1].sum() + PRIOR_SURVIVAL_WEIGHT))


def _are_new_insects_resting(history: TrackHistory, is_new: Mask) -> bool:
    turnover = history.measure_turnover(is_new)
    return bool(turnover.lost_counts.sum() < MIN_WALKING_LOSS_RATE * turnover.present_counts.sum())
