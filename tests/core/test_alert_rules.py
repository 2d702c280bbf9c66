import pytest

from trapd.core.alert_rules import (
    DEBOUNCE_POLICIES,
    DebounceState,
    PestRules,
    check_model,
    check_runtime,
    check_sweep,
    check_tick,
    evaluate_pest_rules,
    is_major_revision,
    update_debounce_state,
)
from trapd.core.clock import Boot
from trapd.core.faults import Component, Fault, FaultCode
from trapd.core.geometry import Geometry
from trapd.core.night_counts import Counts
from trapd.core.records import ModelMetadata, SweepRecord, SweepRun, Tick

RULES = PestRules(thresholds={"brown": 100}, surge_factor=3, surge_min_count=20)
STOP_COUNT = 10


def make_counts(brown_count):
    return Counts(labels={"brown": brown_count}, groups={"planthopper": brown_count})


def make_sweep(fault=None, stops_observed=STOP_COUNT, is_occluded=False):
    run = SweepRun("boot", 0, 0, "network", duration_s=60, fault=fault, lamp_s=None, rain_s=None)
    return SweepRecord(
        id="sweep",
        run=run,
        stops_planned=STOP_COUNT,
        stops_observed=stops_observed,
        coverage=stops_observed / STOP_COUNT,
        is_occluded=is_occluded,
        model=ModelMetadata("model", {}, None),
        runtime="onnxruntime-int8",
        geometry=Geometry(782, 576, 10),
    )


def make_tick(clock_source="network", temperature_c=None, is_awaiting_clock=False):
    return Tick(Boot("boot", 0, 0, clock_source), False, None, temperature_c, is_awaiting_clock)


def get_status(results, component):
    if component not in results:
        return "unchecked"
    return "faulty" if results[component] else "healthy"


def simulate_debouncing(component, checks):
    """Apply `checks` (F: failure, S: success), and return the state after each (R: raised, -: not raised)."""
    state = DebounceState()
    history = ""
    for check in checks:
        state = update_debounce_state(component, state, is_faulty=check == "F")
        history += "R" if state.is_raised else "-"
    return history


@pytest.mark.parametrize(
    ("count", "is_confirmed", "recent_counts", "expected_codes"),
    [
        (0, False, [], []),
        (2, False, [], []),
        (1, True, [], ["first_arrival"]),
        (100, True, [], ["first_arrival"]),
        (101, True, [], ["first_arrival", "above_threshold"]),
        (101, False, [0, 0, 0], ["above_threshold"]),
        (30, True, [10, 10, 10], ["first_arrival", "surge"]),
        (29, True, [10, 10, 10], ["first_arrival"]),
        (30, True, [10, 10], ["first_arrival"]),
        (30, True, [10, 10, 900], ["first_arrival", "surge"]),
        (19, True, [0, 0, 0], ["first_arrival"]),
        (20, True, [0, 0, 0], ["first_arrival", "surge"]),
        (101, True, [0, 0, 0], ["first_arrival", "surge", "above_threshold"]),
    ],
)
def test_pest_rules(count, is_confirmed, recent_counts, expected_codes):
    confirmed_labels = ["brown"] if is_confirmed else []
    alerts = evaluate_pest_rules(
        RULES, make_counts(count), confirmed_labels, list(map(make_counts, recent_counts))
    )
    assert [alert.code for alert in alerts] == expected_codes
    for alert in alerts:
        assert alert.subject == "brown"
        assert alert.count == count
        assert alert.is_uncertain is not is_confirmed


def test_pest_rules_apply_to_groups():
    rules = PestRules(thresholds={"planthopper": 5}, surge_factor=3, surge_min_count=20)
    alerts = evaluate_pest_rules(rules, make_counts(6), ["planthopper"], [])
    assert [alert.severity for alert in alerts] == ["notice", "critical"]
    assert {alert.subject for alert in alerts} == {"planthopper"}


@pytest.mark.parametrize(
    ("code", "stops_observed", "expected_alert_codes"),
    [
        (FaultCode.STALLED, 4, ["rig"]),
        (FaultCode.PLC_LINK, 0, ["rig"]),
        (FaultCode.MAINTENANCE, 0, ["rig"]),
        (FaultCode.MAINTENANCE, 4, []),
        (FaultCode.RAIN, 0, []),
        (FaultCode.STOPPED, 4, []),
        (FaultCode.LAMP, 0, ["lamp"]),
        (FaultCode.DARK_FRAME, 0, ["lamp"]),
        (FaultCode.CAMERA_HUNG, 4, ["camera"]),
        (FaultCode.DUPLICATE_FRAME, 4, ["camera"]),
        (FaultCode.LOW_CONTRAST, STOP_COUNT, ["camera"]),
    ],
)
def test_incomplete_sweep_checks_only_faulty_component(code, stops_observed, expected_alert_codes):
    results = check_sweep(make_sweep(Fault(code, "Cause."), stops_observed))
    assert list(results) == expected_alert_codes
    assert [alert.code for alert in results.values() if alert] == expected_alert_codes


@pytest.mark.parametrize(("is_occluded", "expected_plate_status"), [(False, "healthy"), (True, "faulty")])
def test_complete_sweep_checks_all_hardware(is_occluded, expected_plate_status):
    results = check_sweep(make_sweep(is_occluded=is_occluded))
    assert get_status(results, Component.PLATE) == expected_plate_status
    for component in (Component.RIG, Component.LAMP, Component.CAMERA):
        assert get_status(results, component) == "healthy"


def test_fault_alert_preserves_cause_with_several_sentences():
    fault = Fault(FaultCode.STALLED, "First. Second.", "Action.")
    alert = check_sweep(make_sweep(fault, stops_observed=0))[Component.RIG]
    assert alert.cause == fault.cause
    assert alert.action == fault.action


def test_fault_alert_without_action_suggests_doctor():
    alert = check_sweep(make_sweep(Fault(FaultCode.STALLED, "Cause."), stops_observed=0))[Component.RIG]
    assert "trapd doctor" in alert.action


@pytest.mark.parametrize(
    ("tick", "free_mb", "component", "expected"),
    [
        (make_tick("plc"), 1000, Component.CLOCK, "healthy"),
        (make_tick("none"), 1000, Component.CLOCK, "faulty"),
        (make_tick("none", is_awaiting_clock=True), 1000, Component.CLOCK, "unchecked"),
        (make_tick(temperature_c=None), 1000, Component.TEMPERATURE, "unchecked"),
        (make_tick(temperature_c=75), 1000, Component.TEMPERATURE, "healthy"),
        (make_tick(temperature_c=80), 1000, Component.TEMPERATURE, "unchecked"),
        (make_tick(temperature_c=85), 1000, Component.TEMPERATURE, "faulty"),
        (make_tick(), 900, Component.DISK, "healthy"),
        (make_tick(), 899, Component.DISK, "unchecked"),
        (make_tick(), 500, Component.DISK, "unchecked"),
        (make_tick(), 499, Component.DISK, "faulty"),
    ],
)
def test_tick_checks_with_hysteresis(tick, free_mb, component, expected):
    assert get_status(check_tick(tick, free_mb, min_free_mb=1000), component) == expected


@pytest.mark.parametrize(
    ("check", "component"), [(check_runtime, Component.RUNTIME), (check_model, Component.MODEL)]
)
def test_software_check_alerts_with_error_text(check, component):
    assert check(None) == {component: None}
    assert "Error 42." in check("Error 42.")[component].cause


def test_every_component_has_debounce_policy():
    assert DEBOUNCE_POLICIES.keys() == set(Component)


@pytest.mark.parametrize(
    ("component", "checks", "expected"),
    [
        pytest.param(Component.CLOCK, "SFS", "-R-", id="immediate"),
        pytest.param(Component.RIG, "FFSSS", "-RRR-", id="raise and clear"),
        pytest.param(Component.RIG, "FSSF", "---R", id="intermittent failures accumulate"),
        pytest.param(Component.RIG, "FSSSF", "-----", id="success streak resets failures"),
        pytest.param(Component.RIG, "FFSSFSSS", "-RRRRRR-", id="failure resets success streak"),
        pytest.param(Component.TEMPERATURE, "FFF" + "S" * 15, "--" + "R" * 15 + "-", id="slow to clear"),
        pytest.param(
            Component.CLOCK, "FS" + "FSS" + "FSSSS", "R-" + "RR-" + "RRRR-", id="recurrence backoff"
        ),
        pytest.param(Component.CLOCK, "F" + "S" * 15 + "FS", "R" + "-" * 15 + "RR", id="backoff retained"),
        pytest.param(Component.CLOCK, "F" + "S" * 16 + "FS", "R" + "-" * 16 + "R-", id="backoff reset"),
    ],
)
def test_debouncing(component, checks, expected):
    assert simulate_debouncing(component, checks) == expected


def test_debounce_backoff_is_capped():
    streak_lengths = [1, 2, 4, 8, 16, 16, 16]
    checks = "".join("F" + "S" * length for length in streak_lengths)
    assert simulate_debouncing(Component.CLOCK, checks) == "".join(
        "R" * length + "-" for length in streak_lengths
    )


@pytest.mark.parametrize(("carried_count", "expected"), [(0, None), (49, None), (50, 50)])
def test_threshold_alert_names_carry_over_only_if_it_depends_on_it(carried_count, expected):
    (alert,) = evaluate_pest_rules(RULES, make_counts(150), [], [], make_counts(carried_count))
    assert alert.carried_over == expected


@pytest.mark.parametrize(
    ("old_count", "new_count", "expected"),
    [
        (379, 577, True),
        (400, 600, True),
        (400, 599, False),
        (400, 200, True),
        (400, 201, False),
        (2, 4, False),
    ],
)
def test_major_revision_moves_count_by_half_and_by_ten(old_count, new_count, expected):
    assert is_major_revision(old_count, new_count) == expected
