"""Simulated insects, rig and host on a virtual clock, which drive the real scheduler and write path."""

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import date, datetime, time, timedelta, timezone
from threading import Event
from typing import NamedTuple
from zoneinfo import ZoneInfo

import numpy as np

from support.observed_population import ObservedPopulation
from support.station_harness import (
    MODEL,
    STOP_COUNT,
    FakePublisher,
    WritePath,
    build_scripted_config,
    make_sweep,
)
from trapd.acquisition.source import SHUTDOWN_FAULT, AcquisitionError, LampUsage
from trapd.core.faults import Fault, FaultCode
from trapd.core.records import Tick
from trapd.station.clock import StationClock
from trapd.station.scheduler import SchedulerState, SweepScheduler
from trapd.utils.systemd import Watchdog

# Rice grows in the Ebro delta, where daylight saving time ends on 31 October, within the season.
ZONE = ZoneInfo("Europe/Madrid")
FIRST_NIGHT = date(2027, 6, 10)
NIGHT_COUNT = 150
SWEEP_DURATION_S = 420
RAIN_FAULT = Fault(FaultCode.RAIN, "The lamp is out because of rain.")


class Step(NamedTuple):
    time_s: float
    # Called with the SimulatedEnvironment.
    action: Callable


def get_season_timestamp(night_index, hour):
    midnight = datetime.combine(FIRST_NIGHT + timedelta(days=night_index), time(), ZONE)
    return (midnight + timedelta(hours=hour)).timestamp()


def get_night_index(night):
    return (date.fromisoformat(night) - FIRST_NIGHT).days


def build_script(steps):
    """Convert `(night_index, hour, action)` tuples to steps."""
    return [Step(get_season_timestamp(night_index, hour), action) for night_index, hour, action in steps]


def set_attributes(**values):
    """Return an action that sets attributes of the environment."""
    return lambda environment: vars(environment).update(values)


def remove_insects(probability):
    return lambda environment: environment.population.remove_insects(probability)


def move_plate(translation_mm, rotation_deg):
    return lambda environment: environment.population.move_plate(translation_mm, rotation_deg)


@dataclass
class SimulatedEnvironment:
    """Implements the scheduler's host, source, lamp, RTC and work queue. `script` changes its attributes."""

    population: ObservedPopulation
    # Each returns the expected number of arrivals for a night index.
    get_pest_mean: Callable
    get_bycatch_mean: Callable
    script: list[Step]
    publisher: FakePublisher = field(default_factory=FakePublisher)

    is_powered: bool = True
    is_online: bool = True
    is_restart_requested: bool = False
    system_clock_error_s: float = 0
    # None if the RTC has lost its time.
    rtc_error_s: float | None = None
    temperature_c: float = 55
    fault: Fault | None = None
    is_raining: bool = False
    is_lamp_dead: bool = False
    is_fogged: bool = False
    is_occluded: bool = False

    def __post_init__(self):
        self.lamp = self
        self.rtc = self
        self.max_frame_interval_s = SWEEP_DURATION_S
        self._now_s = get_season_timestamp(0, 12.5)
        self._booted_s = get_season_timestamp(0, 12)
        self._boot_count = 0

    def run(self, state_dir):
        """Run the station, boot after boot, until the script ends."""
        dawns = build_script(
            (night_index, 30, lambda _: self.population.advance_day()) for night_index in range(NIGHT_COUNT)
        )
        end_s = max(step.time_s for step in self.script)
        dawns = [dawn for dawn in dawns if dawn.time_s < end_s]
        self.script = sorted([*self.script, *dawns], key=lambda step: step.time_s)
        config = build_scripted_config(
            state_dir,
            plate={"kind": self.population.kind},
            lamp={"rain_sensor": True},
            schedule={"timezone": ZONE.key, "season": "06-10 to 11-06"},
        )
        while self.script:
            if self.is_powered:
                self._run_daemon(config)
            else:
                self._run_next_step()

    def power_on(self):
        """Start a new boot. The host has no battery, so its clock starts in 1970."""
        self.is_powered = True
        self.is_restart_requested = True
        self._boot_count += 1
        self._booted_s = self._now_s - 30
        self.system_clock_error_s = -self._booted_s

    # Host

    def get_boot_id(self):
        return f"boot-{self._boot_count}"

    def get_uptime_s(self):
        return self._now_s - self._booted_s

    def get_system_time_s(self):
        if self.is_online:
            self.system_clock_error_s = 0
        return self._now_s + self.system_clock_error_s

    def is_synchronized(self):
        return self.is_online

    def get_temperature_c(self):
        return self.temperature_c

    # RealTimeClock

    is_battery_low = None

    def read_time(self):
        if self.rtc_error_s is None:
            return None
        return datetime.fromtimestamp(int(self._now_s + self.rtc_error_s), timezone.utc)

    def set_time(self, get_time):
        self.rtc_error_s = get_time().timestamp() - self._now_s

    # LampControl

    def request_state(self, on):
        self._is_lamp_requested = on

    def consume_usage(self):
        usage = LampUsage(self._lamp_s, self._rain_s)
        self._lamp_s = 0
        self._rain_s = 0
        return usage

    # AcquisitionSource

    def acquire_frames(self):
        """Yield no frame: `put` adds this sweep's detections to its run."""
        night_index, _ = self._get_night_index_and_hour()
        self.population.advance_interval(night_index)
        fault = RAIN_FAULT if self.is_raining else self.fault
        self._detections = [] if fault or self.is_fogged else self.population.detect_insects()
        self.wait(SWEEP_DURATION_S)
        if self._stop_event.is_set():
            raise AcquisitionError(SHUTDOWN_FAULT)
        if fault:
            raise AcquisitionError(fault)
        return iter(())

    def wait(self, duration_s):
        end_s = self._now_s + duration_s + 0.01
        while self.script and self.script[0].time_s < end_s:
            self._run_next_step()
            if self.is_restart_requested or not self.is_powered or not self.script:
                self._stop_event.set()
                return
        self._advance_to(end_s)

    # WorkQueue

    def full(self):
        return False

    def put(self, item):
        if isinstance(item, Tick):
            self._write_path.health.record_tick(item)
        else:
            stops_observed = 0 if item.fault else STOP_COUNT
            sweep = make_sweep(item, self._detections, stops_observed, self.is_occluded)
            self._write_path.writer.write_event(sweep)

    def _run_daemon(self, config):
        self.is_restart_requested = False
        self._is_lamp_requested = False
        self._lamp_s = 0
        self._rain_s = 0
        self._stop_event = Event()
        self._write_path = WritePath(config, MODEL, self.publisher)
        clock = StationClock(self, rtc=self)
        clock.restore_boots(self._write_path.boots)
        SweepScheduler(
            source=self,
            clock=clock,
            host=self,
            schedule=config.build_schedule(),
            work_queue=self,
            watchdog=Watchdog([]),
            state=SchedulerState(),
            stop_event=self._stop_event,
            poll_interval_s=3600,
        ).run()

    def _run_next_step(self):
        step = self.script.pop(0)
        self._advance_to(step.time_s)
        step.action(self)

    def _advance_to(self, time_s):
        duration_s = max(time_s - self._now_s, 0)
        if self.is_powered and self._is_lamp_requested:
            if self.is_raining:
                self._rain_s += duration_s
            else:
                self._lamp_s += duration_s
            if not self.is_raining and not self.is_lamp_dead:
                night_index, hour = self._get_night_index_and_hour()
                self._add_arrivals(night_index, hour, hour + duration_s / 3600)
        self._now_s += duration_s

    def _add_arrivals(self, night_index, start_hour, end_hour):
        """Add the insects of a period with the lamp on. Most arrive soon after dusk."""
        progress = np.clip((np.array([start_hour, end_hour]) - 18.2) / 3.2, 0, 1)
        fraction = np.diff((1 - np.cos(np.pi * progress)) / 2)[0]
        pest_mean = fraction * self.get_pest_mean(night_index)
        self.population.add_arrivals(night_index, pest_mean, fraction * self.get_bycatch_mean(night_index))

    def _get_night_index_and_hour(self):
        local_time = datetime.fromtimestamp(self._now_s, ZONE)
        day_index = (local_time.date() - FIRST_NIGHT).days
        hour = local_time.hour + local_time.minute / 60 + local_time.second / 3600
        if hour < 12:
            return day_index - 1, hour + 24
        return day_index, hour
