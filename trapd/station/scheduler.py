"""The scheduler thread: updates the clock, switches the lamp, and runs each sweep when it is due."""

import logging
import math
from dataclasses import dataclass
from threading import Event
from typing import NamedTuple, Protocol

from trapd.acquisition.source import (
    PLATE_DISTURBED_FAULT,
    SHUTDOWN_FAULT,
    AcquisitionError,
    AcquisitionSource,
    Frame,
)
from trapd.core.clock import CLOCK_STEP_THRESHOLD_S, Boot, is_pause_stale
from trapd.core.faults import Fault
from trapd.core.records import SweepRun, Tick
from trapd.core.schedule import Schedule, ScheduledSweep
from trapd.i18n import format_count
from trapd.station.clock import Host, StationClock
from trapd.utils.systemd import Watchdog

log = logging.getLogger(__name__)
TICK_INTERVAL_S = 60.0
# For this long after boot, a time server may still respond, which avoids a needless daytime sweep.
CLOCK_GRACE_PERIOD_S = 120.0
# Keeps a station whose sweeps fail immediately from flooding its outbox, however short `interval_s` is.
MIN_DELAY_AFTER_FAULT_S = 1.0
FULL_QUEUE_POLL_INTERVAL_S = 0.05

# A sweep is its frames followed by one SweepRun. Ticks come only between sweeps.
WorkItem = Frame | SweepRun | Tick


class WorkQueue(Protocol):
    """The part of `queue.Queue` that the scheduler uses."""

    def full(self) -> bool: ...
    def put(self, item: WorkItem, /) -> None: ...


class SweepProgress(NamedTuple):
    stops_done: int
    stops_planned: int


@dataclass
class SchedulerState:
    """State that the scheduler shares with the command and web threads."""

    stops_planned: int = 0
    # None between sweeps.
    stops_done: int | None = None
    # Commands set these two.
    sweep_requested: bool = False
    paused_until_s: float = 0
    # Set when the schedule changes, since a tick holds the time of the next sweep.
    tick_requested: bool = False

    def get_progress(self) -> SweepProgress | None:
        # Read once, since the scheduler's thread may change it.
        stops_done = self.stops_done
        return None if stops_done is None else SweepProgress(stops_done, self.stops_planned)


class SweepScheduler:
    """Drives `source` by `schedule`, and puts its output on `work_queue`.

    It always waits through `source`, so that a rig keeps its heartbeat. `poll_interval_s` bounds how late a
    clock step or a command is noticed.
    """

    def __init__(
        self,
        source: AcquisitionSource,
        clock: StationClock,
        host: Host,
        schedule: Schedule,
        work_queue: WorkQueue,
        watchdog: Watchdog,
        state: SchedulerState,
        stop_event: Event,
        poll_interval_s: float = 1.0,
    ) -> None:
        self._source = source
        self._lamp = source.lamp
        self._clock = clock
        self._host = host
        self._schedule = schedule
        self._work_queue = work_queue
        self._watchdog = watchdog
        self._state = state
        self._stop_event = stop_event
        self._poll_interval_s = poll_interval_s
        self._last_run: SweepRun | None = None
        self._last_tick: Tick | None = None
        self._has_lamp_off_failed: bool | None = None

    def run(self, once: bool = False) -> None:
        """Run until the stop event is set. With `once`, run one sweep now, regardless of the schedule."""
        while not self._stop_event.is_set():
            if self._state.tick_requested:
                self._state.tick_requested = False
                self._last_tick = None
            boot = self._clock.update_boot()
            next_sweep = _schedule_now(boot) if once else self._find_next_sweep(boot)
            self._submit_tick_if_due(boot, next_sweep)
            if not once:
                next_sweep = self._apply_commands(boot, next_sweep)
            self._request_lamp_state(next_sweep is not None and next_sweep.window_start_s <= boot.now_s)
            delay_s = next_sweep.start_s - boot.now_s if next_sweep else math.inf
            if delay_s > 0:
                self._source.wait(min(delay_s, self._poll_interval_s))
                continue
            fault = self._run_sweep(boot)
            if fault == SHUTDOWN_FAULT or (once and fault != PLATE_DISTURBED_FAULT):
                return
            self._source.wait(MIN_DELAY_AFTER_FAULT_S if fault else 0)

    def _request_lamp_state(self, on: bool) -> None:
        """A failure to switch on is reported by the sweep, and a failure to switch off by the ticks."""
        if self._lamp:
            fault = self._lamp.request_state(on)
            if not on:
                self._has_lamp_off_failed = fault is not None

    def _find_next_sweep(self, boot: Boot) -> ScheduledSweep | None:
        """Return the next sweep of the current night, or None if the night is over."""
        last_started_s = None
        if self._last_run and self._last_run.fault != PLATE_DISTURBED_FAULT:
            last_started_s = boot.epoch_s + self._last_run.started_uptime_s
        if boot.source != "none":
            return self._schedule.find_next_sweep(boot.now_s, last_started_s)
        # With the time unknown, any hour may be inside a window, so sweep around the clock.
        window_start_s = boot.epoch_s + CLOCK_GRACE_PERIOD_S
        start_s = window_start_s if last_started_s is None else last_started_s + self._schedule.interval_s
        return ScheduledSweep(start_s, window_start_s)

    def _apply_commands(self, boot: Boot, next_sweep: ScheduledSweep | None) -> ScheduledSweep | None:
        """Return `next_sweep`, unless a pause or a sweep command overrides it."""
        if boot.source != "none" and is_pause_stale(self._state.paused_until_s, boot.now_s):
            self._state.paused_until_s = 0
        if boot.now_s < self._state.paused_until_s:
            return None
        if self._state.sweep_requested:
            self._state.sweep_requested = False
            return _schedule_now(boot)
        return next_sweep

    def _submit_tick_if_due(self, boot: Boot, next_sweep: ScheduledSweep | None) -> None:
        is_night_over = next_sweep is None
        if self._last_tick and not is_tick_due(self._last_tick, boot, is_night_over):
            return
        self._last_tick = Tick(
            boot=boot,
            is_night_over=is_night_over,
            next_sweep_s=next_sweep.start_s if next_sweep else None,
            temperature_c=self._host.get_temperature_c(),
            is_awaiting_clock=is_awaiting_clock(boot),
            is_battery_low=self._source.rtc.is_battery_low if self._source.rtc else None,
            has_lamp_off_failed=self._has_lamp_off_failed,
        )
        self._submit_work(self._last_tick)

    def _run_sweep(self, boot: Boot) -> Fault | None:
        """Submit the frames and the run of one sweep, and return the fault that ended it early, if any."""
        log.info("Starting a sweep of %s", format_count(self._state.stops_planned, "stop"))
        fault = None
        frame_count = 0
        self._state.stops_done = 0
        self._watchdog.set_frame_timeout(self._source.max_frame_interval_s)
        try:
            for frame in self._source.acquire_frames():
                self._watchdog.set_frame_timeout(self._source.max_frame_interval_s)
                self._submit_work(frame)
                frame_count += 1
                self._state.stops_done = frame_count
        except AcquisitionError as error:
            fault = error.fault
        self._watchdog.set_frame_timeout(math.inf)
        # A shutdown before the first frame leaves nothing to report.
        if frame_count > 0 or fault != SHUTDOWN_FAULT:
            self._last_run = self._build_sweep_run(boot, fault)
            self._submit_work(self._last_run)
        self._state.stops_done = None
        return fault

    def _build_sweep_run(self, boot: Boot, fault: Fault | None) -> SweepRun:
        lamp_usage = self._lamp.consume_usage() if self._lamp else None
        return SweepRun(
            boot_id=boot.id,
            started_uptime_s=boot.uptime_s,
            started_s=boot.now_s,
            clock_source=boot.source,
            duration_s=self._host.get_uptime_s() - boot.uptime_s,
            fault=fault,
            lamp_s=lamp_usage.lamp_s if lamp_usage else None,
            rain_s=lamp_usage.rain_s if lamp_usage else None,
        )

    def _submit_work(self, item: WorkItem) -> None:
        """Enqueue `item`, waiting through the source while the queue is full. A shutdown does not drop it."""
        while self._work_queue.full() and not self._stop_event.is_set():
            self._source.wait(FULL_QUEUE_POLL_INTERVAL_S)
        self._work_queue.put(item)


def _schedule_now(boot: Boot) -> ScheduledSweep:
    return ScheduledSweep(start_s=boot.now_s, window_start_s=boot.now_s)


def is_awaiting_clock(boot: Boot) -> bool:
    return boot.source == "none" and boot.uptime_s < CLOCK_GRACE_PERIOD_S


def is_tick_due(last_tick: Tick, boot: Boot, is_night_over: bool) -> bool:
    last_boot = last_tick.boot
    return (
        boot.uptime_s >= last_boot.uptime_s + TICK_INTERVAL_S
        or is_night_over != last_tick.is_night_over
        or boot.source != last_boot.source
        or abs(boot.epoch_s - last_boot.epoch_s) > CLOCK_STEP_THRESHOLD_S
    )
