"""Decides how many new insects of each group a night had, and which tracks stand for them."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from trapd.core.carry_over import DisplacedCounts, estimate_displaced
from trapd.core.smoothing import Peak, estimate_peak
from trapd.core.track_history import TrackHistory
from trapd.utils.arrays import Floats, Indices, Mask

# Margins in standard errors, calibrated on simulated seasons. Counts are too low more often than too high,
# since the model misses insects and the baseline takes the first arrivals.
LOWER_BOUND_Z = 1.0
UPPER_BOUND_Z = 2.0
# The insects that arrive during the baseline sweep, as a fraction of those in the following interval.
BASELINE_ARRIVAL_FRACTION = 0.25
# The variance of the number of earlier insects that walk, for each of them.
DISPLACED_VARIANCE = 0.4
# A running night is judged after each sweep, so its alerts allow for more standard errors.
UNSETTLED_Z = 2.5
# Two sweeps show different insects if a label's counts differ by this many Poisson standard deviations.
LABEL_MIX_Z = 3.0
# If earlier insects that walk exceed this fraction of the count, its upper bound allows for all having left.
LARGE_DISPLACED_FRACTION = 0.3
# Rows fill a count by tier: 0 is corrected, and 1 is confirmed.
_UNREVIEWED_TIER = 2


class Margin(NamedTuple):
    """How far the true count may lie below and above the count, apart from the model's errors."""

    below: float
    above: float


@dataclass(frozen=True)
class GroupCensus:
    """The model's count of one group on a live plate."""

    count: int
    margin: Margin
    # The part of the count that the next sweeps may still refute.
    unsettled_count: float
    # The sweep that gives the group's labels, and the new insects in it by label index.
    reference_sweep: int
    label_weights: Floats


@dataclass(frozen=True)
class LiveCensus:
    history: TrackHistory
    # The detected rows, without those that the baseline showed to be from earlier nights.
    is_new: Mask
    # By group index.
    groups: list[GroupCensus]
    # By label index: each label's own peak, which may be in another sweep than its group's.
    label_peaks: list[Peak]

    def select_counted(self, is_corrected: Mask, is_confirmed: Mask) -> Mask:
        """Return the rows that stand for each group's count: those of its reference sweep.

        An insect that walks has another row in each sweep. So if another sweep has more corrections, or more
        confirmations, those replace rows of the reference sweep. Corrections take precedence.
        """
        history = self.history
        is_counted = np.zeros(len(self.is_new), bool)
        for group_index, group in enumerate(self.groups):
            is_member = self.is_new & (history.group_indices[history.label_indices] == group_index)
            # Annotations of a further sweep may be of the same insects, so they are replaced first.
            tiers = np.where(is_corrected | is_confirmed, _UNREVIEWED_TIER + 1, _UNREVIEWED_TIER)
            tiers[_select_fullest_sweep(history, is_member & is_confirmed, group)] = 1
            tiers[_select_fullest_sweep(history, is_member & is_corrected, group)] = 0
            is_candidate = (tiers < _UNREVIEWED_TIER) | history.find_present(group.reference_sweep)
            rows = np.flatnonzero(is_member & is_candidate)
            is_counted[_apportion_rows(history, rows, tiers[rows], group)] = True
        return is_counted


def take_live_census(history: TrackHistory, is_inherited: Mask) -> LiveCensus:
    """Count each group at the smoothed peak of its new insects."""
    is_new = history.is_detected & ~is_inherited
    present_counts = history.count_present(is_new)
    walker_counts = history.count_present(is_new & (history.first_sweep == history.last_sweep))
    displaced = estimate_displaced(history, is_inherited)
    inherited_counts = history.count_by_label(is_inherited)
    new_counts = present_counts - displaced.expected

    groups = []
    for group_index in range(history.group_count):
        is_member = history.group_indices == group_index
        series = new_counts[:, is_member].sum(axis=1)
        walkers = walker_counts[:, is_member].sum(axis=1)
        peak = _estimate_full_view_peak(history, series, walkers)
        reference_sweep = _select_reference_sweep(series, peak, new_counts.sum(axis=1))
        group_displaced = DisplacedCounts(*(counts[:, is_member].sum(axis=1) for counts in displaced))
        margin = _compute_margin(series, peak, group_displaced, int(inherited_counts[is_member].sum()))
        noise = UNSETTLED_Z * np.sqrt(walkers[reference_sweep] / len(peak.plateau))
        # A partial view can only lower a count, and may be the last that the night gets.
        unsettled_count = max(margin.below, noise) if history.is_full_view[reference_sweep] else 0
        groups.append(
            GroupCensus(
                round(peak.level), margin, unsettled_count, reference_sweep, new_counts[reference_sweep]
            )
        )
    label_peaks = [
        _estimate_full_view_peak(history, series, walkers)
        for series, walkers in zip(new_counts.T, walker_counts.T, strict=True)
    ]
    return LiveCensus(history, is_new, groups, label_peaks)


def _estimate_full_view_peak(history: TrackHistory, series: Floats, walker_counts: Indices) -> Peak:
    """Smooth the full sweeps, unless a partial one has more. The plateau holds sweep indices."""
    mode = int(series.argmax())
    full_sweeps = np.flatnonzero(history.is_full_view)
    if series[mode] <= 0:
        return Peak(0, 0, range(len(series)))
    is_mode_full = series[full_sweeps].max(initial=0) >= series[mode]
    sweeps = full_sweeps if is_mode_full else np.arange(len(series))
    # Each walking insect is imaged about a Poisson number of times, which bounds the variance.
    peak = estimate_peak(series[sweeps], max_variance=float(walker_counts[mode]))
    return peak._replace(plateau=range(sweeps[peak.plateau[0]], sweeps[peak.plateau[-1]] + 1))


def _select_reference_sweep(series: Floats, peak: Peak, total_counts: Floats) -> int:
    """Return the plateau's sweep with the fewest insects that reach its level. Ties go to the fullest."""
    candidates = [index for index in peak.plateau if series[index] >= peak.level - 1e-3]
    return min(candidates, key=lambda index: (series[index], -total_counts[index]))


def _compute_margin(series: Floats, peak: Peak, displaced: DisplacedCounts, inherited_count: int) -> Margin:
    """Combine the walking noise with the uncertainty about the insects of earlier nights."""
    displaced_count = displaced.expected[peak.plateau].max()
    standard_error = np.sqrt(peak.standard_error**2 + DISPLACED_VARIANCE * displaced_count)
    below = series.max() - (series + displaced.expected - displaced.upper).max()
    above = (series + displaced.expected - displaced.lower).max() - series.max()
    if displaced_count > LARGE_DISPLACED_FRACTION * peak.level:
        above = max(above, (series + displaced.expected).max() - series.max())
    # What was smoothed away may have been a true peak, of which noise hid as much again.
    above += 2 * (series.max() - peak.level)
    if inherited_count > peak.level:
        # The baseline decides most of the count, and it is wrong if insects came before the lamp was on.
        above += inherited_count
    elif len(series) > 1:
        above += min(inherited_count, BASELINE_ARRIVAL_FRACTION * max(series[1] - series[0], 0))
    return Margin(
        float(np.hypot(LOWER_BOUND_Z * peak.standard_error, below)),
        float(np.hypot(UPPER_BOUND_Z * standard_error, above)),
    )


def _select_fullest_sweep(history: TrackHistory, annotated: Mask, group: GroupCensus) -> Mask:
    """Return the `annotated` rows of the sweep with the most of them. Ties go to the reference sweep.

    If they have another label mix than the reference sweep, only what both have in common is returned.
    """
    counts = history.count_present(annotated).sum(axis=1)
    is_reference_fullest = counts[group.reference_sweep] == counts.max()
    selected = annotated & history.find_present(
        group.reference_sweep if is_reference_fullest else int(counts.argmax())
    )
    weights = group.label_weights
    if (history.count_by_label(selected) <= weights + LABEL_MIX_Z * np.sqrt(weights + 1)).all():
        return selected
    return history.select_earliest(selected, np.round(weights).astype(int))


def _apportion_rows(history: TrackHistory, rows: Indices, tiers: Indices, group: GroupCensus) -> Indices:
    """Select `group.count` of `rows`: reviewed tiers first, then by the Sainte-Laguë method."""
    durations = (history.last_sweep - history.first_sweep)[rows]
    order = np.lexsort((-durations, tiers, history.label_indices[rows]))
    labels = history.label_indices[rows[order]]
    ranks = np.arange(len(rows)) - np.searchsorted(labels, labels)
    quotients = (ranks + 0.5) / np.maximum(group.label_weights[labels], 1e-6)
    return rows[order][np.lexsort((quotients, np.minimum(tiers[order], _UNREVIEWED_TIER)))[: group.count]]
