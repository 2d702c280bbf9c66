"""When each of a night's tracks was on the plate, and what that shows about how its insects behave."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from trapd.core.tracking import PlateKind
from trapd.utils.arrays import Floats, Indices, Mask

# Insects walk or leave if most intervals between full sweeps lose this fraction and this number of tracks.
MIN_WALKING_LOSS_RATE = 0.04
MIN_WALKING_LOSS_COUNT = 2
MIN_WALKING_INTERVALS = 2
# An interval that loses this fraction and this number of resting tracks is a cleaning.
MIN_CLEANING_LOSS_RATE = 0.5
MIN_CLEANING_LOSS_COUNT = 5
# Apart from cleanings, insects are stuck if few are lost in this many trials. False positives add to the
# losses of all tracks, but hardly to those of resting ones.
MIN_STUCK_TRIALS = 30
MAX_STUCK_LOSS_RATE = 0.1
MAX_STUCK_RESTING_LOSS_RATE = 0.02
# A larger loss of stable tracks is due to rain or brushing, not to false negatives.
WASH_OFF_FRACTION = 0.15


class Turnover(NamedTuple):
    """For each interval between two full sweeps: the tracks at its start, and those never seen after it."""

    present_counts: Indices
    lost_counts: Indices

    def find_losses(self, min_rate: float, min_count: int) -> Mask:
        """Return which intervals lose at least that fraction and that number of their tracks."""
        return self.lost_counts >= np.maximum(min_rate * self.present_counts, min_count)


@dataclass(frozen=True)
class EarlierTracks:
    """The tracks of earlier nights that were still there at this night's start, one entry each."""

    last_sweep: Indices
    label_indices: Indices
    # Whether it has rested for so long that it is not expected to walk.
    is_dead: Mask


@dataclass(frozen=True)
class TrackHistory:
    """The detector's view of one night, without any annotation. Arrays are by row unless stated."""

    # By label index.
    group_indices: Indices
    # By sweep index: whether it showed the entire plate, and whether rain fell before it.
    is_full_view: Mask
    is_rainy: Mask
    # By sweep index: the fraction of the tracker's stable tracks that it lacked.
    lost_fractions: Floats
    first_sweep: Indices
    last_sweep: Indices
    label_indices: Indices
    is_detected: Mask
    earlier: EarlierTracks
    # The insects at the end of the previous night that no sweep of this night has matched.
    vanished_count: int
    # By group index: the most that can be left from the previous night's last sweep.
    previous_group_counts: Indices
    # The sweep that shows what was there at the start, and whether it preceded this night's arrivals.
    start_sweep: int
    has_baseline: bool
    # Whether a recovery lost the earlier nights, so that no insect can be matched to them.
    is_initial_state_lost: bool = False
    # The sweeps in which a new model first sees a part of the plate.
    model_switch_sweeps: tuple[int, ...] = ()

    @property
    def sweep_count(self) -> int:
        return len(self.is_full_view)

    @property
    def group_count(self) -> int:
        return int(self.group_indices.max(initial=-1)) + 1

    def find_present(self, sweep_index: int) -> Mask:
        return (self.first_sweep <= sweep_index) & (sweep_index <= self.last_sweep)

    def find_revealed(self) -> Mask:
        """Return the tracks that begin with a new model, and are not known to have moved since."""
        is_resting = (self.last_sweep > self.first_sweep) | (self.last_sweep == self.sweep_count - 1)
        return np.isin(self.first_sweep, self.model_switch_sweeps) & is_resting

    def find_refuted(self) -> Mask:
        """Return the false positives of a retaining plate, which insects leave only by being washed off.

        These are the tracks observed once, and missed by the next two full sweeps with no wash-off between.
        """
        full_sweeps = np.flatnonzero(self.is_full_view)
        is_washed_off = self.is_rainy | (self.lost_fractions > WASH_OFF_FRACTION)
        is_washed_off[full_sweeps[1:]] |= self.is_cleaning
        wash_off_counts = np.cumsum(is_washed_off)
        second_next = np.searchsorted(full_sweeps, self.first_sweep, side="right") + 1
        is_refuted: Mask = (self.first_sweep == self.last_sweep) & (second_next < len(full_sweeps))
        wash_offs_before = wash_off_counts[self.first_sweep[is_refuted]]
        wash_offs_after = wash_off_counts[full_sweeps[second_next[is_refuted]]]
        is_refuted[is_refuted] = wash_offs_after == wash_offs_before
        return is_refuted

    def select_earliest(self, candidates: Mask, label_counts: Indices) -> Mask:
        """Return the earliest `candidates` of each label, up to its entry in `label_counts`."""
        selected = np.zeros_like(candidates)
        for label_index, count in enumerate(label_counts):
            selected[np.flatnonzero(candidates & (self.label_indices == label_index))[:count]] = True
        return selected

    def count_by_label(self, selected: Mask) -> Indices:
        return np.bincount(self.label_indices[selected], minlength=len(self.group_indices))

    def count_by_group(self, selected: Mask) -> Indices:
        return np.bincount(self.group_indices[self.label_indices[selected]], minlength=self.group_count)

    def count_present(self, selected: Mask) -> Indices:
        """Return the number of `selected` tracks that span each sweep, by sweep and label."""
        labels = self.label_indices[selected]
        arrivals = self.tabulate_tracks(self.first_sweep[selected], labels)
        departures = self.tabulate_tracks(self.last_sweep[selected], labels)
        return np.asarray((arrivals - departures).cumsum(axis=0) + departures)

    def tabulate_tracks(self, sweep_indices: Indices, label_indices: Indices) -> Indices:
        """Return the number of entries by sweep and label."""
        shape = (self.sweep_count, len(self.group_indices))
        cells = sweep_indices * shape[1] + label_indices
        return np.bincount(cells, minlength=shape[0] * shape[1]).reshape(shape)

    def measure_turnover(self, selected: Mask) -> Turnover:
        full_sweeps = np.flatnonzero(self.is_full_view)
        first = np.searchsorted(full_sweeps, self.first_sweep[selected])
        end = np.searchsorted(full_sweeps, self.last_sweep[selected], side="right")
        arrivals = np.bincount(first[first < end], minlength=len(full_sweeps))
        departures = np.bincount(end[first < end] - 1, minlength=len(full_sweeps))
        present_counts = (arrivals - departures).cumsum() + departures
        return Turnover(present_counts[:-1], departures[:-1])

    @cached_property
    def observed_kind(self) -> PlateKind | None:
        """The kind of plate that the tracks behave like, or None if they do not tell."""
        turnover = self._turnover
        is_dry = ~self.is_rainy[self.is_full_view][1:]
        is_tested = is_dry & (turnover.present_counts >= MIN_WALKING_LOSS_COUNT)
        has_losses = turnover.find_losses(MIN_WALKING_LOSS_RATE, MIN_WALKING_LOSS_COUNT)
        loss_interval_count = int((is_tested & has_losses).sum())
        if loss_interval_count >= MIN_WALKING_INTERVALS and 2 * loss_interval_count > is_tested.sum():
            return "live"
        return "retaining" if self._are_insects_stuck(is_tested & ~self.is_cleaning) else None

    @cached_property
    def is_cleaning(self) -> Mask:
        """For each interval between two full sweeps, whether most of the resting insects were removed."""
        return self._resting_turnover.find_losses(MIN_CLEANING_LOSS_RATE, MIN_CLEANING_LOSS_COUNT)

    @cached_property
    def _turnover(self) -> Turnover:
        return self.measure_turnover(self.is_detected)

    @cached_property
    def _resting_turnover(self) -> Turnover:
        return self.measure_turnover(self.is_detected & (self.last_sweep > self.first_sweep))

    def _are_insects_stuck(self, is_tested: Mask) -> bool:
        # In the last interval, a false negative cannot be told from a loss.
        is_settled = is_tested & (np.arange(len(is_tested)) < len(is_tested) - 1)
        trial_count = self._turnover.present_counts[is_settled].sum()
        return bool(
            trial_count >= MIN_STUCK_TRIALS
            and self._turnover.lost_counts[is_tested].sum() <= MAX_STUCK_LOSS_RATE * trial_count
            and self._resting_turnover.lost_counts[is_settled].sum()
            <= MAX_STUCK_RESTING_LOSS_RATE * trial_count
        )


def find_model_switch_sweeps(
    previous_model_id: str | None, model_ids: Sequence[str], is_full_view: Sequence[bool]
) -> tuple[int, ...]:
    """Return the indices of the sweeps whose model is not that of the last full sweep before them."""
    indices = []
    for index, model_id in enumerate(model_ids):
        if previous_model_id not in (None, model_id):
            indices.append(index)
        if is_full_view[index]:
            previous_model_id = model_id
    return tuple(indices)
