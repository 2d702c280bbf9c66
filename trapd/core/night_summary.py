"""A night's result: its status, counts and intervals."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from typing import Literal

from trapd.core.estimation import CalibrationSource, NightEstimate
from trapd.core.faults import Fault, FaultCode
from trapd.core.file_nights import (
    FileEvidence,
)
from trapd.core.intervals import Interval
from trapd.core.labels import Taxonomy, build_taxonomy, list_pest_groups, sort_by_group
from trapd.core.night_counts import REJECTED, Counts, NightAccumulator, NightTracks
from trapd.core.night_coverage import (
    Effort,
    NightPlan,
    compute_effort,
    find_incomplete_file_reasons,
    find_incomplete_reasons,
)
from trapd.core.records import ModelMetadata, SweepRecord
from trapd.core.tracking import CountMethod, PlateKind

NightStatus = Literal["running", "complete", "partial", "missed"]
# An interval whose upper bound is None if the count is only a lower bound.
OpenInterval = tuple[int, int | None]

# The first sweep misses a few insects, so lower bounds allow for this many times its carry-over.
MAX_CARRY_OVER_FACTOR = 1.1
# An assumed plate kind is questioned if an emptied plate would have this many more insects.
MIN_UNCOUNTED_TRACKS = 3

RECORDS_LOST_FAULT = Fault(
    FaultCode.RECORDS_LOST, "Earlier records were lost, so the insects of the first sweep cannot be dated."
)
MODEL_CHANGED_FAULT = Fault(
    FaultCode.MODEL_CHANGED, "The model changed, so a pest group was counted for only part of the night."
)
ASSUMED_KIND_FAULT = Fault(
    FaultCode.WRONG_PLATE_KIND,
    'Most insects are gone by the next image, and [plate] kind is not set. The night was counted as "live".',
    'Set [plate] kind to "emptied" if the plate is cleared after each image, and otherwise to "live".',
)
# By the kind that the sweeps show.
WRONG_KIND_FAULTS: dict[PlateKind, Fault] = {
    "live": Fault(
        FaultCode.WRONG_PLATE_KIND,
        'Insects walk on the plate, but [plate] kind is "retaining". The night was counted as "live".',
        'Replace the sticky plate, or set [plate] kind to "live", or to "emptied" if each sweep clears it.',
    ),
    "retaining": Fault(
        FaultCode.WRONG_PLATE_KIND,
        'Insects stick to the plate, but [plate] kind is "live". The night was counted as "retaining".',
        'Set [plate] kind to "retaining".',
    ),
}


@dataclass(frozen=True)
class NightEvidence:
    """What was observed and reviewed in one night."""

    accumulator: NightAccumulator
    # The night's latest model, or the active model if the night has no sweep.
    model: ModelMetadata
    tracks: NightTracks
    estimate: NightEstimate
    is_site_audited: bool
    # Only for a directory station.
    files: FileEvidence | None = None
    # Supplies the names of the night's labels and groups.
    taxonomy: Taxonomy = field(default_factory=dict)


@dataclass(frozen=True)
class NightSummary:
    """Counts and intervals are None if nothing was observed."""

    night: date
    status: NightStatus
    plate_kind: CountMethod
    label_counts: dict[str, int | None]
    group_counts: dict[str, int | None]
    label_intervals: dict[str, OpenInterval | None]
    group_intervals: dict[str, OpenInterval | None]
    calibration_source: CalibrationSource
    is_site_audited: bool
    reviewed_count: int
    # The label counts without any review. None if the night has no review.
    model_counts: dict[str, int | None] | None
    confirmed_labels: list[str]
    # By group: how many of the counted insects may have arrived in an earlier night.
    carried_over: dict[str, int]
    incomplete_reasons: list[Fault]
    plate_changed: bool
    effort: Effort
    model_id: str | None
    runtime: str | None
    taxonomy: Taxonomy

    @property
    def is_lower_bound(self) -> bool:
        return self.status != "complete"


def summarize_night(
    night: date,
    plan: NightPlan,
    evidence: NightEvidence,
    *,
    is_over: bool,
    previous_status: NightStatus | None,
    may_have_undated_sweeps: bool,
) -> NightSummary:
    """Return the result of `night`. `previous_status` is that of the night before, or None if it has none."""
    accumulator = evidence.accumulator
    sweeps = accumulator.sweeps
    tracks = evidence.tracks
    estimate = evidence.estimate

    is_observed = accumulator.is_observed
    wrong_kind_fault = check_configured_kind(tracks, plan.is_kind_assumed)
    reasons = []
    if is_over and evidence.files:
        reasons = find_incomplete_file_reasons(plan, sweeps, evidence.files)
    elif is_over:
        reasons = find_incomplete_reasons(plan, sweeps, may_have_undated_sweeps)
    if is_over and wrong_kind_fault:
        reasons.append(wrong_kind_fault)
    if is_over and accumulator.is_initial_state_lost and tracks.selection.is_inherited.any():
        reasons.append(RECORDS_LOST_FAULT)
    if is_over and _have_pest_groups_changed(sweeps):
        reasons.append(MODEL_CHANGED_FAULT)
    status = _select_status(is_over, is_observed, reasons)
    is_lower_bound = status != "complete"

    groups = tracks.groups or evidence.model.groups
    zero_counts = Counts(dict.fromkeys(groups, 0), dict.fromkeys(groups.values(), 0))
    counts = estimate.counts if is_observed else zero_counts
    carried_over = count_carried_over(evidence, previous_status) if is_observed else zero_counts

    label_intervals = estimate.intervals if is_observed else {}
    group_intervals = estimate.group_intervals if is_observed else {}
    # A model finds none of a pest group that it lacks, so the few that were reviewed are not its total.
    unlearned_groups = dict.fromkeys(
        group for group in list_pest_groups(counts.groups) if group not in evidence.model.groups.values()
    )
    reviewed_count = int(((tracks.annotations >= 0) | (tracks.annotations == REJECTED)).sum())
    plate_kind = tracks.plate_kind if wrong_kind_fault else plan.kind
    return NightSummary(
        night=night,
        status=status,
        plate_kind="live" if plate_kind == "live" else "retaining",
        label_counts=mask_unobserved(counts.labels, is_observed),
        group_counts=sort_by_group(mask_unobserved(counts.groups, is_observed) | unlearned_groups),
        label_intervals=widen_intervals(label_intervals, carried_over.labels, is_lower_bound),
        group_intervals=widen_intervals(group_intervals, carried_over.groups, is_lower_bound)
        | unlearned_groups,
        calibration_source=estimate.calibration_source,
        is_site_audited=evidence.is_site_audited,
        reviewed_count=reviewed_count,
        model_counts=mask_unobserved(tracks.get_model_counts().labels, is_observed)
        if reviewed_count
        else None,
        confirmed_labels=estimate.confirmed_labels if is_observed else [],
        carried_over=carried_over.groups,
        incomplete_reasons=reasons,
        plate_changed=accumulator.plate_changed,
        effort=compute_effort(plan, sweeps),
        model_id=evidence.model.id if sweeps else None,
        runtime=sweeps[-1].runtime if sweeps else None,
        taxonomy=build_taxonomy(groups, evidence.taxonomy),
    )


def check_configured_kind(tracks: NightTracks, is_kind_assumed: bool) -> Fault | None:
    """Return a fault if the sweeps contradict `[plate] kind`, and that matters to the counts."""
    if tracks.selection.is_configured_kind_wrong:
        return WRONG_KIND_FAULTS[tracks.plate_kind]
    return ASSUMED_KIND_FAULT if is_kind_assumed and _may_be_emptied(tracks) else None


def count_carried_over(evidence: NightEvidence, previous_status: NightStatus | None) -> Counts:
    """Count the counted insects that may have arrived in an earlier night."""
    tracks = evidence.tracks
    is_start_known = previous_status == "complete" and not evidence.accumulator.plate_changed_at_start
    selection = tracks.selection
    counts = tracks.count_tracks(selection.may_be_earlier if is_start_known else selection.in_first_sweep)
    if evidence.estimate.calibration_source == "night":
        return _apportion_by_audit(counts, tracks, evidence.estimate.counts)
    return counts


def mask_unobserved(counts: Mapping[str, int], is_observed: bool) -> dict[str, int | None]:
    """Return `counts`, with None for every value if nothing was observed."""
    return {name: count if is_observed else None for name, count in counts.items()}


def widen_intervals(
    intervals: Mapping[str, Interval], carried_over: Mapping[str, int], is_lower_bound: bool
) -> dict[str, OpenInterval | None]:
    """Subtract `carried_over` from each lower bound, and drop the upper bounds if `is_lower_bound`.

    The result has the keys of `carried_over`, with None for each that has no interval.
    """
    widened: dict[str, OpenInterval | None] = dict.fromkeys(carried_over)
    for name, count in carried_over.items():
        if name in intervals:
            lower, upper = intervals[name]
            widened[name] = (
                max(lower - round(MAX_CARRY_OVER_FACTOR * count), 0),
                None if is_lower_bound else upper,
            )
    return widened


def _have_pest_groups_changed(sweeps: Sequence[SweepRecord]) -> bool:
    observed_sweeps = (sweep for sweep in sweeps if sweep.stops_observed)
    return len({frozenset(list_pest_groups(sweep.model.groups.values())) for sweep in observed_sweeps}) > 1


def _may_be_emptied(tracks: NightTracks) -> bool:
    """Return whether the count omits tracks, and at least as many vanish between sweeps as stay in place.

    The sweeps cannot tell this from a live plate on which most insects walk.
    """
    if tracks.is_detected.sum() - tracks.selection.in_model_set.sum() < MIN_UNCOUNTED_TRACKS:
        return False
    first_sweep = tracks.first_sweep[tracks.is_detected]
    last_sweep = tracks.last_sweep[tracks.is_detected]
    return bool((last_sweep < last_sweep.max()).sum() >= (last_sweep - first_sweep).sum())


def _select_status(is_over: bool, is_observed: bool, reasons: Sequence[Fault]) -> NightStatus:
    if not is_over:
        return "running"
    if not is_observed:
        return "missed"
    return "partial" if reasons else "complete"


def _apportion_by_audit(subset: Counts, tracks: NightTracks, audited: Counts) -> Counts:
    """Return the counts of `subset`, assuming that each group has the audit's label proportions."""
    totals = tracks.get_counts().groups
    fractions = {group: min(count / max(totals[group], 1), 1) for group, count in subset.groups.items()}
    return Counts(
        {label: round(count * fractions[tracks.groups[label]]) for label, count in audited.labels.items()},
        {group: round(count * fractions[group]) for group, count in audited.groups.items()},
    )
