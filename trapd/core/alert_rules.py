"""Alert rules for pests and equipment, and the debouncing of equipment alerts."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import median
from typing import NamedTuple

from trapd.core.alerts import Alert, Severity
from trapd.core.faults import Component, Fault, FaultCode
from trapd.core.night_counts import Counts
from trapd.core.records import SweepRecord, Tick

ABOVE_THRESHOLD = "above_threshold"
SURGE = "surge"
FIRST_ARRIVAL = "first_arrival"
PEST_CODES = {ABOVE_THRESHOLD, SURGE, FIRST_ARRIVAL}
MIN_BASELINE_NIGHTS = 3
_SCOUT_ACTION = "Check the pictures, then scout the field before deciding on spraying."
_UNCERTAIN_NOTE = " They may be other insects that the model misnames."
# A revision is major if it moves the count by this fraction, and by at least this many insects.
MAJOR_REVISION_FRACTION = 0.5
MIN_MAJOR_REVISION = 10

# Hysteresis: a reading between the level that raises an alert and the one that clears it gives no result.
TEMPERATURE_RAISE_C = 85
TEMPERATURE_CLEAR_C = 75
# As fractions of `min_free_mb`.
DISK_RAISE_FRACTION = 0.5
DISK_CLEAR_FRACTION = 0.9

MAX_BACKOFF_DOUBLINGS = 4
# The recurrence count is reset after this many times the successes that clear the alert.
RECURRENCE_RESET_FACTOR = 16

# Each component that was checked -> its alert, or None if it is healthy.
CheckResults = dict[Component, Alert | None]


@dataclass(frozen=True)
class PestRules:
    # Monitored label or group -> the count above which it alerts.
    thresholds: Mapping[str, int]
    surge_factor: float
    surge_min_count: int


def evaluate_pest_rules(
    rules: PestRules,
    counts: Counts,
    confirmed_labels: Collection[str],
    recent_counts: Sequence[Counts],
    carried_over: Counts | None = None,
) -> list[Alert]:
    """Return every pest alert whose condition holds for a night, including those already raised.

    `recent_counts`, from the latest well-observed nights, are the baseline for a surge. `carried_over` is
    the part of `counts` that may have arrived in an earlier night.
    """
    alerts = []
    for name, threshold in rules.thresholds.items():
        count = counts.get_count(name)
        carried_count = carried_over.get_count(name) if carried_over else 0
        is_confirmed = name in confirmed_labels
        if is_confirmed:
            alerts.append(_build_first_arrival_alert(name, count))
        # A night whose model lacked `name` did not observe it, so it is no part of the baseline.
        baseline_counts = [night.get_count(name) for night in recent_counts if night.has_count(name)]
        if is_confirmed and len(baseline_counts) >= MIN_BASELINE_NIGHTS:
            baseline = median(baseline_counts)
            min_count = max(rules.surge_min_count, rules.surge_factor * baseline)
            if count >= min_count:
                alert = _build_surge_alert(name, count, baseline)
                alerts.append(_note_carry_over(alert, carried_count, count - carried_count < min_count))
        if count > threshold:
            alert = _build_threshold_alert(name, count, threshold, is_uncertain=not is_confirmed)
            alerts.append(_note_carry_over(alert, carried_count, count - carried_count <= threshold))
    return alerts


def is_major_revision(old_count: int, new_count: int) -> bool:
    """Return whether the recipients of an alert for `old_count` must be told of `new_count`."""
    return abs(new_count - old_count) >= max(MAJOR_REVISION_FRACTION * old_count, MIN_MAJOR_REVISION)


def restate_pest_cause(cause: str, count: int, is_uncertain: bool, carried_count: int | None) -> str:
    """Return a pest alert's `cause` for another count, where the rule's parameters are not known."""
    cause = re.sub(r": \d+ this night", f": {count} this night", cause).replace(_UNCERTAIN_NOTE, "")
    cause = re.sub(r"Up to \d+ of them", f"Up to {carried_count} of them", cause)
    return cause + _UNCERTAIN_NOTE if is_uncertain else cause


def _note_carry_over(alert: Alert, carried_count: int, is_decisive: bool) -> Alert:
    if not is_decisive:
        return alert
    cause = f"{alert.cause} Up to {carried_count} of them may have come in an earlier night."
    return replace(alert, cause=cause, carried_over=carried_count)


def _build_first_arrival_alert(name: str, count: int) -> Alert:
    cause = f"{_format_count(name, count)}, the first of the season."
    action = "Check the pictures, and begin scouting the field."
    return Alert(FIRST_ARRIVAL, "notice", cause, action, name, count)


def _build_surge_alert(name: str, count: int, baseline: float) -> Alert:
    cause = f"{_format_count(name, count)}, against about {baseline:.0f} in recent nights."
    return Alert(SURGE, "warning", cause, _SCOUT_ACTION, name, count)


def _build_threshold_alert(name: str, count: int, threshold: int, is_uncertain: bool) -> Alert:
    cause = f"{_format_count(name, count)}, above this station's threshold of {threshold}."
    if is_uncertain:
        cause += _UNCERTAIN_NOTE
    return Alert(ABOVE_THRESHOLD, "critical", cause, _SCOUT_ACTION, name, count, is_uncertain)


def _format_count(name: str, count: int) -> str:
    return f"{name.replace('_', ' ').capitalize()}: {count} this night"


def check_sweep(sweep: SweepRecord) -> CheckResults:
    """Check the rig, lamp, camera and plate. An incomplete sweep gives a result only for the faulty one."""
    if sweep.is_complete:
        results: CheckResults = {Component.RIG: None, Component.LAMP: None, Component.CAMERA: None}
        cause = "Insects lie in piles, so the counts are too low."
        return results | _build_warning(Component.PLATE, sweep.is_occluded, cause, "Clean the plate.")
    fault = sweep.run.fault
    if fault is None or fault.code.component is None:
        return {}
    # Maintenance during a sweep is normal. It is a fault if the switch was left on, and blocks every stop.
    if fault.code is FaultCode.MAINTENANCE and sweep.stops_observed > 0:
        return {}
    return {fault.code.component: _build_fault_alert(fault.code.component, fault)}


def check_faults(faults: Mapping[Component, Fault | None]) -> CheckResults:
    """Convert each component's fault, or None if it is healthy, to a result."""
    return {
        component: _build_fault_alert(component, fault) if fault else None
        for component, fault in faults.items()
    }


def check_runtime(gpu_error: str | None) -> CheckResults:
    cause = f"{gpu_error} The station counts on its CPU, which is slower but as right."
    action = "Run `trapd model optimize` at the station, then restart it."
    return _build_warning(Component.RUNTIME, bool(gpu_error), cause, action)


def check_model(model_error: str | None) -> CheckResults:
    cause = f"The chosen model cannot be used, so the station counts with an earlier one. {model_error}"
    action = "Install it again, or run `trapd model rollback`."
    return _build_warning(Component.MODEL, bool(model_error), cause, action)


def check_tick(tick: Tick, free_mb: float, min_free_mb: float) -> CheckResults:
    """Check the clock and its battery, the lamp's relay, the temperature and the free disk space."""
    return (
        _check_clock(tick)
        | _check_battery(tick.is_battery_low)
        | _check_lamp_relay(tick.has_lamp_off_failed)
        | _check_temperature(tick.temperature_c)
        | _check_disk(free_mb, min_free_mb)
    )


def _check_battery(is_battery_low: bool | None) -> CheckResults:
    if is_battery_low is None:
        return {}
    cause = "The PLC's battery is low, so a power cut may erase its clock and its program."
    action = "Replace the battery, with the PLC powered."
    return _build_warning(Component.PLC_BATTERY, is_battery_low, cause, action)


def _check_lamp_relay(has_lamp_off_failed: bool | None) -> CheckResults:
    if has_lamp_off_failed is None:
        return {}
    cause = "[lamp] off_command fails, so the lamp may be on outside its windows."
    action = "Check the command and the lamp's relay. The station's log has the error."
    return _build_warning(Component.LAMP_RELAY, has_lamp_off_failed, cause, action)


def _check_clock(tick: Tick) -> CheckResults:
    is_undated = tick.boot.source == "none"
    if is_undated and tick.is_awaiting_clock:
        return {}
    cause = "The station does not know the time. It sweeps day and night, and keeps its counts undated."
    action = "Restore its network, or use `timedatectl set-time`. Then check the PLC's battery."
    return _build_warning(Component.CLOCK, is_undated, cause, action)


def _check_temperature(temperature_c: float | None) -> CheckResults:
    if temperature_c is None or TEMPERATURE_CLEAR_C < temperature_c < TEMPERATURE_RAISE_C:
        return {}
    cause = f"The computer is at {temperature_c:.0f} °C."
    action = "Check its fan, vents and shade."
    return _build_warning(Component.TEMPERATURE, temperature_c >= TEMPERATURE_RAISE_C, cause, action)


def _check_disk(free_mb: float, min_free_mb: float) -> CheckResults:
    raise_below_mb = DISK_RAISE_FRACTION * min_free_mb
    if raise_below_mb <= free_mb < DISK_CLEAR_FRACTION * min_free_mb:
        return {}
    cause = f"Only {free_mb:.0f} MB of disk are free, and no pictures are being kept."
    action = "Remove other files from the disk, or fit a larger one."
    return _build_warning(Component.DISK, free_mb < raise_below_mb, cause, action)


def _build_warning(component: Component, is_faulty: bool, cause: str, action: str) -> CheckResults:
    return {component: Alert(component.value, "warning", cause, action) if is_faulty else None}


def _build_fault_alert(component: Component, fault: Fault) -> Alert:
    action = fault.action or "Run `trapd doctor` at the station."
    severity: Severity = "warning" if component is Component.FILES else "critical"
    return Alert(component.value, severity, fault.cause, action, fault_code=fault.code.value)


class DebouncePolicy(NamedTuple):
    # These need not be consecutive.
    failures_to_raise: int
    # These must be consecutive.
    successes_to_clear: int


DEBOUNCE_POLICIES = {
    # Checked after each sweep.
    Component.RIG: DebouncePolicy(2, 3),
    Component.LAMP: DebouncePolicy(2, 3),
    Component.CAMERA: DebouncePolicy(2, 3),
    Component.PLATE: DebouncePolicy(2, 2),
    # Checked when a night ends.
    Component.PLATE_KIND: DebouncePolicy(1, 1),
    # Checked about once a minute.
    Component.DISK: DebouncePolicy(1, 10),
    Component.TEMPERATURE: DebouncePolicy(3, 15),
    Component.CLOCK: DebouncePolicy(1, 1),
    Component.LAMP_RELAY: DebouncePolicy(2, 1),
    Component.FILES: DebouncePolicy(1, 1),
    Component.UPLOADS: DebouncePolicy(1, 1),
    Component.PLC_BATTERY: DebouncePolicy(1, 1),
    Component.DATABASE: DebouncePolicy(1, 1),
    Component.RUNTIME: DebouncePolicy(1, 1),
    Component.MODEL: DebouncePolicy(1, 1),
}


@dataclass(frozen=True)
class DebounceState:
    is_raised: bool = False
    failure_count: int = 0
    success_streak: int = 0
    # How often the alert was raised recently. Each time after the first doubles `successes_to_clear`.
    recurrence_count: int = 0


def update_debounce_state(component: Component, state: DebounceState, is_faulty: bool) -> DebounceState:
    """Return `state` after one more check of `component`."""
    policy = DEBOUNCE_POLICIES[component]
    return _apply_failure(policy, state) if is_faulty else _apply_success(policy, state)


def _apply_failure(policy: DebouncePolicy, state: DebounceState) -> DebounceState:
    failure_count = min(state.failure_count + 1, policy.failures_to_raise)
    state = replace(state, failure_count=failure_count, success_streak=0)
    if state.is_raised or failure_count < policy.failures_to_raise:
        return state
    recurrence_count = min(state.recurrence_count + 1, MAX_BACKOFF_DOUBLINGS + 1)
    return replace(state, is_raised=True, recurrence_count=recurrence_count)


def _apply_success(policy: DebouncePolicy, state: DebounceState) -> DebounceState:
    successes_to_clear = policy.successes_to_clear * 2 ** max(state.recurrence_count - 1, 0)
    state = replace(state, success_streak=state.success_streak + 1)
    if state.success_streak < successes_to_clear:
        return state
    if state.recurrence_count and state.success_streak < RECURRENCE_RESET_FACTOR * successes_to_clear:
        return replace(state, is_raised=False, failure_count=0)
    return DebounceState()
