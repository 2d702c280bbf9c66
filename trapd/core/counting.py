"""Selects the tracks that a night counts, by the kind of plate that its sweeps show."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from trapd.core.carry_over import find_displaced_at_start
from trapd.core.census import LABEL_MIX_Z, UPPER_BOUND_Z, LiveCensus, Margin, take_live_census
from trapd.core.track_history import TrackHistory
from trapd.core.tracking import PlateKind
from trapd.utils.arrays import Indices, Mask

# The configured kind is reported as wrong if it would change a group's count by both of these.
WRONG_KIND_FRACTION = 0.05
WRONG_KIND_COUNT = 10
# More new insects in one sweep than both of these cannot all have arrived during that sweep.
UNEXPLAINED_START_FRACTION = 0.2
UNEXPLAINED_START_COUNT = 10


class CountUncertainty(NamedTuple):
    """What the sweeps leave open about the model's count of one label or group."""

    margin: Margin = Margin(0, 0)
    # The part of the count that the next sweeps may still refute.
    unsettled_count: float = 0
    # For a label: how many more it had at its own peak, if that was clearly in another sweep.
    peak_excess: float = 0

    def scale(self, factor: float) -> "CountUncertainty":
        margin = Margin(factor * self.margin.below, factor * self.margin.above)
        return CountUncertainty(margin, factor * self.unsettled_count, factor * self.peak_excess)


@dataclass(frozen=True)
class Selection:
    """The outcome of counting. Masks are by row."""

    plate_kind: PlateKind
    # None if the sweeps do not tell.
    observed_kind: PlateKind | None
    is_configured_kind_wrong: bool
    has_baseline: bool
    reference_sweep: int
    # The detections that may be this night's insects, and those that the baseline showed to be older.
    is_new: Mask
    is_inherited: Mask
    # The detections that stand for the count, with and without regard to annotations.
    in_counted_set: Mask
    in_model_set: Mask
    # The counted rows that stand for the first full sweep's insects, and for the doubtful ones among them.
    in_first_sweep: Mask
    may_be_earlier: Mask
    # By group index, and by label index.
    group_uncertainties: list[CountUncertainty]
    label_uncertainties: list[CountUncertainty]


def select_tracks(
    history: TrackHistory, configured_kind: PlateKind, is_corrected: Mask, is_confirmed: Mask
) -> Selection:
    """`is_corrected` and `is_confirmed` select the rows whose annotation differs from their label, or not."""
    if configured_kind == "emptied":
        return _select_all_tracks(history)
    is_displaced = find_displaced_at_start(history)
    # Stuck insects cannot move, so unknown ones at lamp-on are on a new sheet, and are counted.
    can_insects_move = "live" in (configured_kind, history.observed_kind)
    is_inherited = is_displaced & (
        history.has_baseline and (can_insects_move or history.is_initial_state_lost)
    )
    census = take_live_census(history, is_inherited)
    is_retained = census.is_new & ~history.find_refuted()
    plate_kind = _select_plate_kind(history, configured_kind)

    live_counts = np.array([group.count for group in census.groups], int)
    retained_counts = history.count_by_group(is_retained)
    is_material = abs(retained_counts - live_counts) >= np.maximum(
        WRONG_KIND_FRACTION * live_counts, WRONG_KIND_COUNT
    )
    if plate_kind == "live":
        is_new = census.is_new
        no_rows = np.zeros_like(is_new)
        in_model_set = census.select_counted(no_rows, no_rows)
        in_counted_set = census.select_counted(is_corrected, is_confirmed)
        group_uncertainties = [
            CountUncertainty(group.margin, group.unsettled_count) for group in census.groups
        ]
    else:
        is_new = is_retained
        in_model_set = is_retained
        in_counted_set = is_retained
        group_uncertainties = _list_retaining_uncertainties(
            census, is_retained, is_inherited, configured_kind
        )

    is_early = is_new & (history.first_sweep <= history.start_sweep)
    is_start_unexplained = history.has_baseline and _is_gain_unexplained(history, is_early, in_model_set)
    is_doubtful = is_early if is_start_unexplained else is_early & is_displaced
    # A new model may detect insects of earlier nights that the previous one missed.
    is_revealed = is_new & history.find_revealed()
    if _is_gain_unexplained(history, is_revealed, in_model_set):
        is_early = is_early | is_revealed
        is_doubtful = is_doubtful | is_revealed
    return Selection(
        plate_kind=plate_kind,
        observed_kind=history.observed_kind,
        is_configured_kind_wrong=plate_kind != configured_kind and bool(is_material.any()),
        has_baseline=history.has_baseline,
        reference_sweep=next((group.reference_sweep for group in census.groups if group.count), 0),
        is_new=is_new,
        is_inherited=is_inherited,
        in_counted_set=in_counted_set,
        in_model_set=in_model_set,
        in_first_sweep=history.select_earliest(in_counted_set, history.count_by_label(is_early)),
        may_be_earlier=history.select_earliest(in_counted_set, history.count_by_label(is_doubtful)),
        group_uncertainties=group_uncertainties,
        label_uncertainties=_list_label_uncertainties(census, plate_kind, in_model_set, group_uncertainties),
    )


def select_marks(history: TrackHistory, rows: Indices, labels: Indices, sweep_indices: Indices) -> Indices:
    """Return the manually added `rows` that are different insects, given their labels and sweeps.

    Where insects walk, marks in different sweeps may be of the same one, so each label keeps one sweep's.
    """
    if history.observed_kind != "live":
        return rows
    is_kept = np.zeros(len(rows), bool)
    for label in np.unique(labels):
        fullest_sweep = np.bincount(sweep_indices[labels == label]).argmax()
        is_kept |= (labels == label) & (sweep_indices == fullest_sweep)
    return rows[is_kept]


def _select_all_tracks(history: TrackHistory) -> Selection:
    """Count every detection, since an emptied plate shows each insect in exactly one sweep."""
    no_rows = np.zeros_like(history.is_detected)
    return Selection(
        plate_kind="emptied",
        observed_kind="emptied",
        is_configured_kind_wrong=False,
        has_baseline=False,
        reference_sweep=0,
        is_new=history.is_detected,
        is_inherited=no_rows,
        in_counted_set=history.is_detected,
        in_model_set=history.is_detected,
        in_first_sweep=no_rows,
        may_be_earlier=no_rows,
        group_uncertainties=[CountUncertainty()] * history.group_count,
        label_uncertainties=[CountUncertainty()] * len(history.group_indices),
    )


def _select_plate_kind(history: TrackHistory, configured_kind: PlateKind) -> PlateKind:
    """Without a cleaning, both kinds give stuck insects the same count, so a live plate stays one."""
    if history.observed_kind == "retaining" and not history.is_cleaning.any():
        return configured_kind
    return history.observed_kind or configured_kind


def _is_gain_unexplained(history: TrackHistory, is_gained: Mask, in_model_set: Mask) -> bool:
    """Return whether a used plate gained many insects at once, as when unnoticed haze lifts."""
    is_plate_used = len(history.earlier.last_sweep) + history.vanished_count > 0
    min_count = max(UNEXPLAINED_START_FRACTION * in_model_set.sum(), UNEXPLAINED_START_COUNT)
    return bool(is_plate_used and is_gained.sum() >= min_count)


def _list_retaining_uncertainties(
    census: LiveCensus, is_retained: Mask, is_inherited: Mask, configured_kind: PlateKind
) -> list[CountUncertainty]:
    history = census.history
    uncertainties = []
    for group, retained_count, inherited_count in zip(
        census.groups, history.count_by_group(is_retained), history.count_by_group(is_inherited), strict=True
    ):
        excess = float(max(retained_count - group.count, 0))
        # If the plate is live as configured, the excess over the live count is not there.
        margin = Margin(excess if configured_kind == "live" else 0, float(inherited_count))
        is_kind_open = history.observed_kind is None
        uncertainties.append(CountUncertainty(margin, excess + group.unsettled_count if is_kind_open else 0))
    return uncertainties


def _list_label_uncertainties(
    census: LiveCensus, plate_kind: PlateKind, in_model_set: Mask, group_uncertainties: list[CountUncertainty]
) -> list[CountUncertainty]:
    """Share each group's uncertainty among its labels, and add that of a live plate's label mix."""
    history = census.history
    track_counts = history.count_by_label(history.is_detected)
    group_track_counts = history.count_by_group(history.is_detected)
    counts = history.count_by_label(in_model_set)
    uncertainties = []
    for index, (group_index, peak) in enumerate(
        zip(history.group_indices.tolist(), census.label_peaks, strict=True)
    ):
        group = group_uncertainties[group_index]
        share = track_counts[index] / max(group_track_counts[group_index], 1)
        noise = UPPER_BOUND_Z * peak.standard_error if plate_kind == "live" else 0
        excess = peak.level - counts[index] if plate_kind == "live" else 0
        margin = Margin(
            below=max(share * group.margin.below, noise - excess),
            above=max(share * group.margin.above, noise + excess),
        )
        has_separate_peak = excess > LABEL_MIX_Z * np.sqrt(peak.level)
        unsettled_count = np.sqrt(share) * group.unsettled_count
        uncertainties.append(CountUncertainty(margin, unsettled_count, excess if has_separate_peak else 0))
    return uncertainties
