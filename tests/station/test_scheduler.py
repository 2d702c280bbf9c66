"""The scheduler on a minimal source, with no real-time clock."""

from queue import Queue
from threading import Event

import numpy as np
import pytest

from support.stations import build_station_config
from trapd.acquisition import command_lamp
from trapd.acquisition.source import PLATE_DISTURBED_FAULT, SHUTDOWN_FAULT, AcquisitionError, Frame
from trapd.config.station import StationLampConfig
from trapd.core.alert_rules import check_tick
from trapd.core.faults import Component, Fault, FaultCode
from trapd.core.records import SweepRun, Tick
from trapd.station import scheduler as scheduler_module
from trapd.station.clock import Host, StationClock
from trapd.station.scheduler import SchedulerState, SweepScheduler
from trapd.utils.systemd import Watchdog

FRAME = Frame((0, 0), np.zeros((8, 8, 3), np.uint8), captured_at_s=0)
CAMERA_FAULT = Fault(FaultCode.CAMERA_LOST, "No response.")


class ScriptedSource:
    """Each sweep is a list of frames, which may end in a fault."""

    lamp = None
    rtc = None
    max_frame_interval_s = 10.0

    def __init__(self, sweeps, on_wait=lambda: None):
        self._sweeps = iter(sweeps)
        self._on_wait = on_wait

    def acquire_frames(self):
        for item in next(self._sweeps):
            if isinstance(item, Fault):
                raise AcquisitionError(item)
            yield item

    def wait(self, duration_s):
        self._on_wait()


def run_scheduler_once(state_dir, source, work_queue):
    host = Host()
    schedule = build_station_config(state_dir).build_schedule()
    clock = StationClock(host, source.rtc)
    scheduler = SweepScheduler(
        source, clock, host, schedule, work_queue, Watchdog([]), SchedulerState(), Event()
    )
    scheduler.run(once=True)


def test_sweep_submits_tick_then_frames_then_run(tmp_path):
    work_queue = Queue()
    run_scheduler_once(tmp_path, ScriptedSource([[FRAME, FRAME]]), work_queue)
    assert [type(item) for item in work_queue.queue] == [Tick, Frame, Frame, SweepRun]
    run = work_queue.queue[-1]
    assert run.lamp_s is None
    assert run.rain_s is None


@pytest.mark.parametrize(
    ("sweeps", "expected_faults"),
    [
        ([[FRAME]], [None]),
        ([[CAMERA_FAULT]], [CAMERA_FAULT]),
        ([[SHUTDOWN_FAULT]], []),
        ([[FRAME, SHUTDOWN_FAULT]], [SHUTDOWN_FAULT]),
        ([[FRAME, PLATE_DISTURBED_FAULT], [FRAME]], [PLATE_DISTURBED_FAULT, None]),
    ],
    ids=["complete", "failed", "shutdown-before-frame", "shutdown-after-frame", "repeated"],
)
def test_sweep_run_records_fault(tmp_path, sweeps, expected_faults):
    work_queue = Queue()
    run_scheduler_once(tmp_path, ScriptedSource(sweeps), work_queue)
    assert [item.fault for item in work_queue.queue if isinstance(item, SweepRun)] == expected_faults


def test_full_work_queue_is_awaited_through_source(tmp_path):
    work_queue = Queue(1)
    consumed_items = []
    source = ScriptedSource([[FRAME]], on_wait=lambda: consumed_items.append(work_queue.get_nowait()))
    run_scheduler_once(tmp_path, source, work_queue)
    assert [type(item) for item in consumed_items] == [Tick, Frame]


def test_failing_off_command_is_reported_by_ticks_until_it_succeeds(tmp_path, monkeypatch):
    monkeypatch.setattr(scheduler_module, "TICK_INTERVAL_S", 0)
    monkeypatch.setattr(command_lamp, "RETRY_INTERVAL_S", 0)
    relay_path = tmp_path / "relay"
    work_queue = Queue()
    stop_event = Event()
    actions = iter([lambda: None, relay_path.touch, lambda: None, stop_event.set])
    source = ScriptedSource([], on_wait=lambda: next(actions)())
    source.lamp = command_lamp.CommandLamp(
        StationLampConfig(on_command=["true"], off_command=["test", "-e", str(relay_path)])
    )
    host = Host()
    clock = StationClock(host, rtc=None)
    # A pause keeps the lamp off at any hour.
    state = SchedulerState(paused_until_s=clock.update_boot().now_s + 3600)
    schedule = build_station_config(tmp_path).build_schedule()
    SweepScheduler(source, clock, host, schedule, work_queue, Watchdog([]), state, stop_event).run()
    first_checks, *later_checks = [check_tick(tick, free_mb=1, min_free_mb=1) for tick in work_queue.queue]
    assert Component.LAMP_RELAY not in first_checks
    assert [bool(checks[Component.LAMP_RELAY]) for checks in later_checks] == [True, True, False]
