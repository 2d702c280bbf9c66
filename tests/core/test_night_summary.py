from dataclasses import replace
from datetime import date

import pytest

from trapd.core.estimation import estimate_night
from trapd.core.faults import Fault, FaultCode
from trapd.core.geometry import Geometry
from trapd.core.night_counts import NightAccumulator, NightStart
from trapd.core.night_coverage import Effort, NightPlan, compute_effort, find_incomplete_reasons
from trapd.core.night_summary import NightEvidence, summarize_night, widen_intervals
from trapd.core.records import ModelMetadata, Observation, SweepRecord, SweepRun
from trapd.core.tracking import TrackerState

MODEL = ModelMetadata("model", {"brown": "planthopper", "other_insect": "other"}, None)
# One window of 120 minutes. Each sweep covers 15 minutes on each side, with a tolerance of 7.5 minutes.
PLAN = NightPlan("retaining", spans_s=((0, 7200),), interval_s=1800)
SCHEDULED_MINUTES = (0, 30, 60, 90, 120)
STALL = Fault(FaultCode.STALLED, "X stalled.")


def make_sweep(minute, fault=None, lamp_s=1440, rain_s=None, insect_count=0, **changes):
    """Return a sweep of 60 s. By default, five of them have the lamp on for the whole window."""
    run = SweepRun("boot", minute * 60, minute * 60, "network", 60, fault, lamp_s, rain_s)
    observations = tuple(
        Observation(10.0 * index, 5.0, "brown", 0.9, 0, 0, 0, 0, 0) for index in range(insect_count)
    )
    sweep = SweepRecord(str(minute), run, 4, 4, 1.0, False, MODEL, "cpu", Geometry(64, 64, 10), observations)
    return replace(sweep, **changes)


def make_sweeps(minutes=SCHEDULED_MINUTES, **options):
    return [make_sweep(minute, **options) for minute in minutes]


def replace_middle_sweep(**options):
    return [*make_sweeps((0, 30)), make_sweep(60, **options), *make_sweeps((90, 120))]


def build_summary(sweeps, is_over=True, previous_status="complete"):
    accumulator = NightAccumulator(TrackerState(), PLAN.kind)
    for number, sweep in enumerate(sweeps, 1):
        accumulator.add_sweep(number, sweep)
    tracks = accumulator.build_tracks({}, {}, NightStart(PLAN.lamp_on_s, follows_gap=False))
    estimate = estimate_night(tracks, replace(MODEL, groups=tracks.groups), None, [])
    evidence = NightEvidence(accumulator, MODEL, tracks, estimate, is_site_audited=False)
    return summarize_night(
        date(2027, 7, 1),
        PLAN,
        evidence,
        is_over=is_over,
        previous_status=previous_status,
        may_have_undated_sweeps=False,
    )


INCOMPLETE_REASON_CASES = {
    "complete": (make_sweeps(), []),
    "no sweeps": ([], ["not_running"]),
    "skipped sweep": (make_sweeps((0, 30, 90, 120)), ["not_running"]),
    "first sweep 22 min late": (make_sweeps((22, 50, 80, 100, 120)), []),
    "first sweep 23 min late": (make_sweeps((23, 50, 80, 100, 120)), ["not_running"]),
    "38 min between sweeps": (make_sweeps((0, 38, 60, 90, 120)), []),
    "39 min between sweeps": (make_sweeps((0, 39, 60, 90, 120)), ["not_running"]),
    "last sweep ends 7 min early": (make_sweeps((0, 30, 60, 90, 112)), []),
    "last sweep ends 8 min early": (make_sweeps((0, 30, 60, 90, 111)), ["not_running"]),
    "sweep long after window": (make_sweeps((*SCHEDULED_MINUTES, 300)), []),
    "partial sweep": (replace_middle_sweep(fault=STALL, stops_observed=2), ["stalled"]),
    "partial sweep that was repeated": (
        [*make_sweeps((0, 30)), make_sweep(58, STALL, stops_observed=2), *make_sweeps((60, 90, 120))],
        [],
    ),
    "same fault in every sweep": (make_sweeps(fault=STALL, stops_observed=0), ["stalled"]),
    "fault, then no sweeps": ([make_sweep(0, STALL, stops_observed=2)], ["stalled", "not_running"]),
    "unreliable frames": (replace_middle_sweep(fault=Fault(FaultCode.BLURRED_FRAME, "")), ["blurred_frame"]),
    "obscured sweep with fault": (replace_middle_sweep(fault=STALL, is_obscured=True), ["obscured"]),
    "occluded sweep": (replace_middle_sweep(is_occluded=True), ["piled_up"]),
    "lamp on for 85%": (make_sweeps(lamp_s=102 * 12), []),
    "lamp on for 84%": (make_sweeps(lamp_s=101 * 12), ["lamp"]),
    "lamp off in rain": (make_sweeps(lamp_s=600, rain_s=840), ["rain"]),
    "lamp not measured": (make_sweeps(lamp_s=None), []),
    "lamp time explained by downtime": (make_sweeps((0, 30), lamp_s=60), ["not_running"]),
    "fault, lamp and occlusion": (
        make_sweeps(fault=STALL, stops_observed=2, lamp_s=0, is_occluded=True),
        ["stalled", "lamp", "piled_up"],
    ),
}


@pytest.mark.parametrize("case", INCOMPLETE_REASON_CASES)
def test_incomplete_reasons_match_table(case):
    sweeps, expected_codes = INCOMPLETE_REASON_CASES[case]
    assert [fault.code.value for fault in find_incomplete_reasons(PLAN, sweeps)] == expected_codes


@pytest.mark.parametrize(
    ("spans_s", "sweeps", "may_have_undated_sweeps", "expected_codes"),
    [
        ((), make_sweeps(), False, ["unscheduled"]),
        (((0, 3600), (18_000, 21_600)), make_sweeps((0, 30, 60)), False, ["not_running"]),
        (((0, 3600), (18_000, 21_600)), make_sweeps((0, 30, 60, 300, 330, 360)), False, []),
        (PLAN.spans_s, [], True, ["clock"]),
        (PLAN.spans_s, make_sweeps(), True, []),
    ],
)
def test_incomplete_reasons_depend_on_windows_and_undated_sweeps(
    spans_s, sweeps, may_have_undated_sweeps, expected_codes
):
    reasons = find_incomplete_reasons(replace(PLAN, spans_s=spans_s), sweeps, may_have_undated_sweeps)
    assert [fault.code.value for fault in reasons] == expected_codes


def test_effort_sums_measured_durations():
    sweeps = [
        make_sweep(0, lamp_s=600, coverage=0.5, stops_observed=2),
        make_sweep(30, lamp_s=None),
        make_sweep(60, lamp_s=1200),
    ]
    assert compute_effort(PLAN, sweeps) == Effort(
        planned_minutes=120,
        lamp_minutes=30,
        rain_minutes=None,
        sweep_count=3,
        complete_sweep_count=2,
        coverage=1.0,
        is_clock_trusted=True,
    )


@pytest.mark.parametrize(
    ("sweeps", "is_over", "expected_status", "expected_count"),
    [
        (make_sweeps(insect_count=3), True, "complete", 3),
        (make_sweeps(), True, "complete", 0),
        (make_sweeps((0,), insect_count=3), False, "running", 3),
        (make_sweeps((0,), insect_count=3), True, "partial", 3),
        (make_sweeps(fault=STALL, stops_observed=0), False, "running", None),
        (make_sweeps(fault=STALL, stops_observed=0), True, "missed", None),
        (make_sweeps(is_obscured=True), True, "missed", None),
        ([], True, "missed", None),
    ],
)
def test_summary_status_and_count_match_table(sweeps, is_over, expected_status, expected_count):
    summary = build_summary(sweeps, is_over)
    assert summary.status == expected_status
    assert summary.label_counts["brown"] == expected_count
    assert summary.group_counts["planthopper"] == expected_count
    assert summary.is_lower_bound == (expected_status != "complete")


@pytest.mark.parametrize(
    ("previous_status", "expected_count"), [("complete", 0), ("partial", 2), ("missed", 2), (None, 2)]
)
def test_first_sweep_is_carried_over_unless_previous_night_is_complete(previous_status, expected_count):
    sweeps = [make_sweep(0, insect_count=2), *make_sweeps(SCHEDULED_MINUTES[1:], insect_count=5)]
    summary = build_summary(sweeps, previous_status=previous_status)
    assert summary.group_counts["planthopper"] == 5
    assert summary.carried_over["planthopper"] == expected_count


@pytest.mark.parametrize(
    ("intervals", "carried_over", "is_lower_bound", "expected"),
    [
        ({"brown": (8, 12)}, 0, False, (8, 12)),
        ({"brown": (8, 12)}, 3, False, (5, 12)),
        ({"brown": (80, 120)}, 50, False, (25, 120)),
        ({"brown": (8, 12)}, 10, False, (0, 12)),
        ({"brown": (8, 12)}, 0, True, (8, None)),
        ({}, 0, False, None),
    ],
)
def test_widened_interval_matches_table(intervals, carried_over, is_lower_bound, expected):
    assert widen_intervals(intervals, {"brown": carried_over}, is_lower_bound) == {"brown": expected}
