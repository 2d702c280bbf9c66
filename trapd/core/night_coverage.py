"""A night's plan, its survey effort, and the reasons why its sweeps do not cover the plan."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from trapd.core.faults import Fault, FaultCode
from trapd.core.file_nights import (
    FileEvidence,
    check_downscaled_images,
    check_image_coverage,
    check_skipped_images,
    check_unreadable_files,
    estimate_image_count,
    is_scheduled_time,
)
from trapd.core.records import SweepRecord
from trapd.core.tracking import PlateKind

MIN_LAMP_FRACTION = 0.85
MIN_GAP_TOLERANCE_S = 120.0
# Version 1, of release 0.1.0, took each label's maximum over the sweeps.
METHOD_VERSION = 2

NOT_RUNNING_FAULT = Fault(FaultCode.NOT_RUNNING, "The station was off, or trapd was not running.")
UNDATED_FAULT = Fault(
    FaultCode.CLOCK, "The station swept with no good clock, and those sweeps cannot be dated."
)
OCCLUDED_FAULT = Fault(FaultCode.OCCLUDED, "Insects lay in piles, which hide some of them.")
OBSCURED_FAULT = Fault(FaultCode.OBSCURED, "The plate was missing, or hidden by mist or dirt on the lens.")
UNSCHEDULED_FAULT = Fault(FaultCode.UNSCHEDULED, "The schedule has no window in this night.")


@dataclass(frozen=True)
class NightPlan:
    """The schedule for one night. It is stored, so that a config change does not re-evaluate past nights."""

    kind: PlateKind
    spans_s: tuple[tuple[float, float], ...]
    interval_s: float
    # A night of an earlier version keeps its result until it is reviewed.
    method_version: int = METHOD_VERSION
    # Whether another trap took the images.
    is_directory: bool = False
    # Whether `kind` is only the default.
    is_kind_assumed: bool = False

    @property
    def lamp_on_s(self) -> float | None:
        """None if unknown. Another trap's first image may hold a catch already, so it is no baseline."""
        return self.spans_s[0][0] if self.spans_s and not self.is_directory else None


@dataclass(frozen=True)
class Effort:
    planned_minutes: int
    # None if no sweep measured it.
    lamp_minutes: int | None
    rain_minutes: int | None
    sweep_count: int
    complete_sweep_count: int
    coverage: float
    is_clock_trusted: bool


def compute_effort(plan: NightPlan, sweeps: Sequence[SweepRecord]) -> Effort:
    return Effort(
        planned_minutes=round(sum(end_s - start_s for start_s, end_s in plan.spans_s) / 60),
        lamp_minutes=_sum_minutes(sweep.run.lamp_s for sweep in sweeps),
        rain_minutes=_sum_minutes(sweep.run.rain_s for sweep in sweeps),
        sweep_count=len(sweeps),
        complete_sweep_count=sum(sweep.is_complete for sweep in sweeps),
        coverage=round(max((sweep.coverage for sweep in sweeps), default=0), 4),
        is_clock_trusted=all(sweep.run.clock_source != "none" for sweep in sweeps),
    )


def find_incomplete_reasons(
    plan: NightPlan, sweeps: Sequence[SweepRecord], may_have_undated_sweeps: bool = False
) -> list[Fault]:
    """Return why an ended night's counts are only lower bounds: one fault per code, with its latest text."""
    reasons = [] if plan.spans_s else [UNSCHEDULED_FAULT]
    has_period_without_sweeps = False
    # No later sweep shows what a faulty one missed on an emptied plate.
    if plan.kind == "emptied" or _has_gap(plan, [sweep for sweep in sweeps if sweep.is_complete]):
        reasons += _list_sweep_faults(sweeps)
        has_period_without_sweeps = _has_gap(plan, sweeps)
    if has_period_without_sweeps:
        # This also explains any missing lamp time.
        reasons.append(UNDATED_FAULT if may_have_undated_sweeps else NOT_RUNNING_FAULT)
    elif lamp_fault := _check_lamp_time(compute_effort(plan, sweeps)):
        reasons.append(lamp_fault)
    return _merge_reasons(reasons, sweeps)


def find_incomplete_file_reasons(
    plan: NightPlan, sweeps: Sequence[SweepRecord], files: FileEvidence
) -> list[Fault]:
    """Like `find_incomplete_reasons`, for a directory station."""
    observed_sweeps = [sweep for sweep in sweeps if sweep.stops_observed]
    complete_sweeps = [sweep for sweep in sweeps if sweep.is_complete]
    usual_count = estimate_image_count(files)
    expected_count = max(usual_count, len(observed_sweeps))
    reasons = []
    if plan.kind == "emptied" or check_image_coverage(
        complete_sweeps, plan.spans_s, plan.interval_s, expected_count
    ):
        # An image by day, with the lamp off, may be dark.
        reasons = _list_sweep_faults(
            [
                sweep
                for sweep in sweeps
                if sweep.stops_observed
                or is_scheduled_time(sweep.run.started_s, plan.spans_s, plan.interval_s)
            ]
        )
    times_s = [
        sweep.run.started_s
        for sweep in sweeps
        if is_scheduled_time(sweep.run.started_s, plan.spans_s, plan.interval_s)
    ]
    # On an emptied plate, a single missing image takes its insects with it.
    may_lack_image = plan.kind == "emptied" and len(sweeps) < usual_count
    file_faults = (
        check_unreadable_files(files),
        check_downscaled_images(sweeps, files),
        check_skipped_images(times_s) if may_lack_image else None,
        check_image_coverage(sweeps, plan.spans_s, plan.interval_s, usual_count),
    )
    return _merge_reasons([*reasons, *filter(None, file_faults)], sweeps)


def _merge_reasons(reasons: list[Fault], sweeps: Sequence[SweepRecord]) -> list[Fault]:
    """Add any occlusion to `reasons`, and keep the last of each code."""
    if any(sweep.is_occluded for sweep in sweeps):
        reasons = [*reasons, OCCLUDED_FAULT]
    return list({fault.code: fault for fault in reasons}.values())


def _list_sweep_faults(sweeps: Sequence[SweepRecord]) -> list[Fault]:
    faults = []
    for sweep in sweeps:
        if sweep.is_obscured:
            faults.append(OBSCURED_FAULT)
        elif sweep.run.fault and not sweep.is_complete:
            faults.append(sweep.run.fault)
    return faults


def _check_lamp_time(effort: Effort) -> Fault | None:
    if effort.lamp_minutes is None or effort.lamp_minutes >= MIN_LAMP_FRACTION * effort.planned_minutes:
        return None
    cause = f"The lamp was seen to burn for {effort.lamp_minutes} of {effort.planned_minutes} minutes."
    if effort.rain_minutes:
        return Fault(FaultCode.RAIN, f"{cause} It rained.")
    return Fault(FaultCode.LAMP, cause)


def _has_gap(plan: NightPlan, sweeps: Sequence[SweepRecord]) -> bool:
    """Return whether `sweeps` leave part of a window uncovered. Each covers half an interval on each side."""
    margin_s = plan.interval_s / 2
    tolerance_s = max(plan.interval_s / 4, MIN_GAP_TOLERANCE_S)
    for start_s, end_s in plan.spans_s:
        covered_until_s = start_s
        last_end_s = -math.inf
        for sweep in sweeps:
            run = sweep.run
            if run.started_s >= end_s + margin_s + tolerance_s:
                continue
            if run.started_s - margin_s > covered_until_s + tolerance_s:
                return True
            last_end_s = run.started_s + run.duration_s
            covered_until_s = max(covered_until_s, last_end_s + margin_s)
        # Only a sweep at the end of the window observes every insect that arrived in it.
        if last_end_s < max(start_s, end_s - tolerance_s):
            return True
    return False


def _sum_minutes(durations_s: Iterable[float | None]) -> int | None:
    measured_s = [duration_s for duration_s in durations_s if duration_s is not None]
    return round(sum(measured_s) / 60) if measured_s else None
