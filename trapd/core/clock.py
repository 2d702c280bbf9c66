"""Selects the clock to trust. All times are derived from uptime, which clock steps do not affect.

An *epoch* is the POSIX time at which a boot began, according to some clock.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from typing import Literal, NamedTuple

# A board with no RTC battery boots with a much earlier date, and so does a PLC with a flat battery.
MIN_PLAUSIBLE_TIME_S = datetime(2027, 1, 1, tzinfo=timezone.utc).timestamp()
# The PLC stores the year as two digits.
MAX_PLAUSIBLE_TIME_S = datetime(2100, 1, 1, tzinfo=timezone.utc).timestamp()
CLOCK_STEP_THRESHOLD_S = 30.0
# If the system clock shows less downtime than this, it may only have resumed from the time of shutdown.
MAX_RESUME_GAP_S = 3600.0
MAX_CLOCK_DRIFT_S = 600.0
SECONDS_PER_DAY = 86_400
YEAR_S = 365.25 * SECONDS_PER_DAY
# A clock that is set in the wrong time zone makes boots overlap by less than this.
MAX_OVERLAP_S = SECONDS_PER_DAY
MIN_YEAR_ERROR_S = 300 * SECONDS_PER_DAY
# Covers the leap day, and the downtime before a repair.
YEAR_TOLERANCE_S = 7 * SECONDS_PER_DAY
# The longest pause that a command can set. One that ends later was set while the clock was ahead.
MAX_PAUSE_S = 30 * SECONDS_PER_DAY

ClockSource = Literal["none", "system", "plc", "set", "network"]


@dataclass(frozen=True)
class Boot:
    """What is known about the time in one boot, as of `uptime_s`."""

    id: str
    uptime_s: float
    system_epoch_s: float
    source: ClockSource = "none"
    # Only an estimate while `source` is "none".
    epoch_s: float = 0.0

    @property
    def now_s(self) -> float:
        return self.epoch_s + self.uptime_s


@dataclass(frozen=True)
class ClockReadings:
    uptime_s: float
    system_s: float
    # Whether the system clock is synchronized with a time server.
    is_synchronized: bool
    plc_s: float | None


class EpochBounds(NamedTuple):
    earliest_s: float
    latest_s: float


def is_plausible_time(time_s: float) -> bool:
    return MIN_PLAUSIBLE_TIME_S <= time_s < MAX_PLAUSIBLE_TIME_S


def is_whole_years(duration_s: float) -> bool:
    """Return whether a jump of `duration_s`, in either direction, looks like a change of the year alone."""
    years = round(duration_s / YEAR_S)
    return years != 0 and abs(duration_s - years * YEAR_S) <= YEAR_TOLERANCE_S


def is_pause_stale(paused_until_s: float, now_s: float) -> bool:
    return paused_until_s - now_s > MAX_PAUSE_S + MAX_OVERLAP_S


def select_clock_source(boot: Boot, earlier_boots: Sequence[Boot], readings: ClockReadings) -> Boot:
    """Return `boot` updated with `readings`, and with the most trusted clock as its source.

    The order of trust is network, set, plc, system, none. A plausible system time proves little, because
    Linux without an RTC battery resumes from the time of its last shutdown.
    """
    system_epoch_s = readings.system_s - readings.uptime_s
    updated = replace(boot, uptime_s=readings.uptime_s, system_epoch_s=system_epoch_s)
    is_system_plausible = is_plausible_time(readings.system_s)

    if readings.is_synchronized and is_system_plausible:
        return replace(updated, source="network", epoch_s=system_epoch_s)
    if boot.source == "network":
        return updated

    last_trusted_s = _get_last_trusted_time_s(earlier_boots)
    plc_s = _validate_plc_time(readings.plc_s, last_trusted_s)
    downtime_s = system_epoch_s - _get_system_shutdown_time_s(earlier_boots)
    has_stepped = abs(system_epoch_s - boot.system_epoch_s) > CLOCK_STEP_THRESHOLD_S
    # A step to the shutdown time is a delayed resume, not a manual setting, and must not override the PLC.
    is_delayed_resume = abs(downtime_s) < MAX_RESUME_GAP_S and (plc_s is not None or boot.source == "plc")
    # The year may also have been changed before the daemon started.
    has_year_changed = boot.source == "none" and bool(earlier_boots) and is_whole_years(downtime_s)
    is_manual_setting = has_year_changed or (has_stepped and not is_delayed_resume)
    is_after_confirmed_time = readings.system_s > _get_last_confirmed_time_s(earlier_boots) - MAX_OVERLAP_S
    if is_manual_setting and is_system_plausible and is_after_confirmed_time:
        return replace(updated, source="set", epoch_s=system_epoch_s)
    if boot.source in ("set", "plc"):
        return updated

    if plc_s is not None and (boot.source == "none" or abs(plc_s - updated.now_s) > CLOCK_STEP_THRESHOLD_S):
        return replace(updated, source="plc", epoch_s=plc_s - readings.uptime_s)
    if boot.source == "system":
        return updated

    if is_system_plausible and downtime_s > MAX_RESUME_GAP_S and system_epoch_s > last_trusted_s:
        return replace(updated, source="system", epoch_s=system_epoch_s)
    return replace(updated, epoch_s=max(system_epoch_s, last_trusted_s))


def compute_epoch_bounds(boots: Sequence[Boot]) -> dict[str, EpochBounds]:
    """Return, by boot id, the bounds on the epoch of each undated boot that lies between two dated ones."""
    bounds: dict[str, EpochBounds] = {}
    previous_dated_boot = None
    undated_boots: list[Boot] = []
    for boot in boots:
        if boot.source == "none":
            undated_boots.append(boot)
            continue
        if previous_dated_boot is not None:
            bounds |= _bound_epochs_between(undated_boots, previous_dated_boot.now_s, boot.epoch_s)
        previous_dated_boot = boot
        undated_boots = []
    return bounds


def _bound_epochs_between(boots: Sequence[Boot], start_s: float, end_s: float) -> dict[str, EpochBounds]:
    """Return the epoch bounds of consecutive `boots`, or none if their uptimes do not fit in the period."""
    downtime_s = end_s - start_s - sum(boot.uptime_s for boot in boots)
    if downtime_s <= -MAX_CLOCK_DRIFT_S:
        return {}
    bounds = {}
    earliest_s = start_s
    for boot in boots:
        bounds[boot.id] = EpochBounds(earliest_s, earliest_s + max(downtime_s, 0))
        earliest_s += boot.uptime_s
    return bounds


def _get_last_trusted_time_s(boots: Sequence[Boot]) -> float:
    return next((boot.now_s for boot in reversed(boots) if boot.source != "none"), 0.0)


def _get_last_confirmed_time_s(boots: Sequence[Boot]) -> float:
    return next((boot.now_s for boot in reversed(boots) if boot.source == "network"), 0.0)


def _get_system_shutdown_time_s(boots: Sequence[Boot]) -> float:
    return boots[-1].system_epoch_s + boots[-1].uptime_s if boots else 0.0


def _validate_plc_time(plc_s: float | None, last_trusted_s: float) -> float | None:
    """Return `plc_s`, or None if it is implausible or precedes `last_trusted_s` by more than clock drift."""
    if plc_s is not None and is_plausible_time(plc_s) and plc_s > last_trusted_s - MAX_CLOCK_DRIFT_S:
        return plc_s
    return None
