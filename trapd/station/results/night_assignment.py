"""Assigns sweeps to nights, and reassigns them when the time of their boot is learned or corrected."""

from collections.abc import Collection, Sequence
from datetime import date
from sqlite3 import Connection
from typing import NamedTuple

from trapd.core.clock import MAX_CLOCK_DRIFT_S, MIN_YEAR_ERROR_S, SECONDS_PER_DAY, Boot, compute_epoch_bounds
from trapd.core.clock_correction import correct_boots, find_continuous_start_s
from trapd.core.records import SweepRun
from trapd.core.schedule import DAY, Schedule, Span
from trapd.station.db import alerts, nights, state, sweeps
from trapd.station.db.nights import UNDATED_PREFIX
from trapd.station.db.sweeps import SweepTiming


class _UndatedSweep(NamedTuple):
    """An undated sweep whose start time is bounded by the dated boots before and after it."""

    timing: SweepTiming
    earliest_s: float
    latest_s: float


def assign_night(connection: Connection, run: SweepRun, schedule: Schedule) -> str:
    """Return the name of the sweep's night. Without a clock, each day of uptime is one undated night."""
    if run.clock_source != "none":
        return schedule.get_night(run.started_s).isoformat()
    return _get_undated_night(connection, run.boot_id, run.started_uptime_s)


def reassign_nights(connection: Connection, boot: Boot, schedule: Schedule) -> set[str]:
    """Move sweeps after the time of `boot` became known or changed. Return the affected dated nights."""
    # None for a sweep whose time is unknown.
    start_times_s = _find_corrected_start_times(connection, boot)
    # A sweep that a time server dated is not moved here: one wrong response could scatter a whole season.
    for timing in sweeps.list_unsynchronized_sweeps(connection, boot.id):
        started_s = boot.epoch_s + timing.started_uptime_s
        if timing.night.startswith(UNDATED_PREFIX) or abs(started_s - timing.started_s) > MAX_CLOCK_DRIFT_S:
            start_times_s[timing] = started_s
    undated_timings = {timing for timing, started_s in start_times_s.items() if started_s is None}
    for sweep in _bound_sweeps(connection, undated_timings.union(sweeps.list_undated_sweeps(connection))):
        if schedule.get_night(sweep.earliest_s) == schedule.get_night(sweep.latest_s):
            start_times_s[sweep.timing] = (sweep.earliest_s + sweep.latest_s) / 2

    affected_nights = set()
    for timing, new_started_s in start_times_s.items():
        affected_nights |= _move_sweep(connection, timing, new_started_s, schedule)
    if affected_nights:
        alerts.reassign_alert_nights(connection)
    nights.delete_undated_nights(connection)
    return {night for night in affected_nights if not night.startswith(UNDATED_PREFIX)}


def reset_night_range(connection: Connection, last_ended_night: date, schedule: Schedule) -> set[str]:
    """Delete the empty nights before the first boot or in the future, and return them.

    Call this after a change of the year. It also moves the first night,
    so that no `missed` nights are reported for a year that was skipped.
    """
    boots = correct_boots(state.list_boots(connection))
    earliest_night = schedule.get_night(min(boot.epoch_s for boot in boots if boot.source != "none"))
    previous_nights = set(nights.list_night_names(connection))
    deleted_count = nights.delete_empty_nights_before(connection, earliest_night.isoformat())
    deleted_count += nights.delete_empty_nights_after(connection, last_ended_night.isoformat())
    if deleted_count:
        state.increase_min_revision(connection)

    start_night = schedule.get_night(find_continuous_start_s(boots))
    tonight = last_ended_night + DAY
    if not start_night <= (state.load_first_night(connection) or date.min) <= tonight:
        while start_night < tonight and not sweeps.list_night_sweeps(connection, start_night.isoformat()):
            start_night += DAY
        state.save_first_night(connection, min(start_night, tonight))
    return previous_nights.difference(nights.list_night_names(connection))


def may_have_undated_sweeps(connection: Connection, spans_s: Sequence[Span]) -> bool:
    """Return whether any undated sweep may have started within `spans_s`."""
    return any(
        sweep.earliest_s <= end_s and start_s <= sweep.latest_s
        for sweep in _bound_sweeps(connection, sweeps.list_undated_sweeps(connection))
        for start_s, end_s in spans_s
    )


def _get_undated_night(connection: Connection, boot_id: str, uptime_s: float) -> str:
    boot_number = state.get_boot_number(connection, boot_id)
    return f"{UNDATED_PREFIX}{boot_number:06d}-{int(uptime_s // SECONDS_PER_DAY):04d}"


def _find_corrected_start_times(
    connection: Connection, current_boot: Boot
) -> dict[SweepTiming, float | None]:
    """Return the true start time of each earlier boot's sweep in a wrong year, or None if it is unknown."""
    recorded_boots = state.list_boots(connection)
    start_times_s: dict[SweepTiming, float | None] = {}
    for recorded, boot in zip(recorded_boots, correct_boots(recorded_boots), strict=True):
        if recorded.source == "none" or boot.id == current_boot.id:
            continue
        for timing in sweeps.list_boot_sweeps(connection, boot.id):
            started_s = boot.epoch_s + timing.started_uptime_s
            if boot.source == "none":
                start_times_s[timing] = None
            elif (
                timing.night.startswith(UNDATED_PREFIX)
                or abs(started_s - timing.started_s) > MIN_YEAR_ERROR_S
            ):
                start_times_s[timing] = started_s
    return start_times_s


def _move_sweep(
    connection: Connection, timing: SweepTiming, started_s: float | None, schedule: Schedule
) -> set[str]:
    """Give a sweep the time `started_s`, or undate it if that is None. Return the nights that change."""
    if started_s is None:
        night = _get_undated_night(connection, timing.boot_id, timing.started_uptime_s)
        started_s = timing.started_s
    else:
        night = schedule.get_night(started_s).isoformat()
    if (night, started_s) == (timing.night, timing.started_s):
        return set()
    sweeps.move_sweep(connection, timing.id, night, started_s)
    return {timing.night, night}


def _bound_sweeps(connection: Connection, timings: Collection[SweepTiming]) -> list[_UndatedSweep]:
    """Return those of the undated `timings` whose boots lie between two dated boots."""
    if not timings:
        return []
    bounds_by_boot = compute_epoch_bounds(correct_boots(state.list_boots(connection)))
    result = []
    for timing in timings:
        if bounds := bounds_by_boot.get(timing.boot_id):
            uptime_s = timing.started_uptime_s
            result.append(_UndatedSweep(timing, bounds.earliest_s + uptime_s, bounds.latest_s + uptime_s))
    return result
