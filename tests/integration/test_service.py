"""The daemon as a systemd service."""

import configparser
import os
import signal
import socket
import subprocess
import time
from datetime import datetime, timezone
from pathlib import Path
from threading import Event

import pytest

from support.rigs import get_true_position
from support.stations import (
    PLATE,
    TRAPD_EXECUTABLE,
    build_idle_schedule,
    build_station_config,
    read_outbox_messages,
    run_station_in_background,
    run_trapd,
    start_process,
)
from support.waiting import wait_until
from trapd.config.loader import write_config
from trapd.sim.station import simulate_station
from trapd.utils.systemd import Watchdog
from trapd_bridge.rig import Rig

UNIT_DIRECTORY = Path(__file__).parents[2] / "systemd"
# A healthy daemon pings on every first or second health check.
STALLED_CHECK_COUNT = 6
POWER_STATE_DURATION_S = 0.2


@pytest.fixture
def receive_notification(monkeypatch):
    """Stand in for systemd, and return a function that blocks until the next notification."""
    socket_name = f"trapd-test-{os.getpid()}"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notify_socket:
        notify_socket.bind(f"\0{socket_name}")
        notify_socket.settimeout(60)
        monkeypatch.setenv("NOTIFY_SOCKET", f"@{socket_name}")
        yield lambda: notify_socket.recv(100).decode()


@pytest.fixture
def watchdog_events(monkeypatch):
    """Return a list that records "check" for each health check, and each notification that follows one."""
    events = []
    ping_if_healthy = Watchdog.ping_if_healthy

    def record_check(watchdog):
        events.append("check")
        ping_if_healthy(watchdog)

    monkeypatch.setattr(Watchdog, "ping_if_healthy", record_check)
    monkeypatch.setattr("trapd.utils.systemd.notify_systemd", events.append)
    return events


@pytest.mark.parametrize("unit_name", ["trapd.service", "trapd-collect.service"])
def test_systemd_accepts_unit(tmp_path, unit_name):
    unit_text = (UNIT_DIRECTORY / unit_name).read_text()
    unit_path = tmp_path / unit_name
    unit_path.write_text(unit_text.replace("/opt/trapd/bin/trapd", TRAPD_EXECUTABLE))
    process = subprocess.run(["systemd-analyze", "verify", unit_path], capture_output=True, text=True)
    assert process.returncode == 0
    assert [line for line in process.stderr.splitlines() if "trapd" in line] == []


def test_station_unit_hides_no_device():
    parser = configparser.ConfigParser()
    parser.read(UNIT_DIRECTORY / "trapd.service")
    assert not parser["Service"].keys() & {"privatedevices", "devicepolicy", "deviceallow", "protectclock"}


def test_process_notifies_systemd_and_stops_rig_on_sigterm(tmp_path, receive_notification):
    slow_axes = {"x": {"travel_mm": 160, "speed_mm_s": 5, "homing_speed_mm_s": 100, "ramp_s": 0.03}}
    config_path = tmp_path / "trapd.toml"
    with simulate_station(PLATE, build_station_config(tmp_path, axes=slow_axes)) as station:
        write_config(config_path, station.config, "test")
        with start_process(TRAPD_EXECUTABLE, "run", "--config", config_path) as process:
            assert receive_notification() == "READY=1"
            assert receive_notification() == "WATCHDOG=1"
            second_process = run_trapd("run", "--config", config_path)
            assert second_process.returncode == 1
            assert str(tmp_path) in second_process.stderr
            wait_until(lambda: 35 < get_true_position(station.runner)["x"] < 60, 60)
            process.send_signal(signal.SIGTERM)
            wait_until(lambda: receive_notification() == "STOPPING=1")
            assert process.wait(30) == 0
        with station.runner.lock_machine() as machine:
            stopped_mm = machine.axes["x"].carriage_mm
            machine.run_for(0.5)
            assert machine.axes["x"].carriage_mm == stopped_mm
    assert stopped_mm < 75
    assert [message["cause"]["code"] for message in read_outbox_messages(tmp_path)] == ["stopped"]


@pytest.mark.parametrize("blocked_step", ["analysis", "scheduler", "polling-loop"])
def test_watchdog_notifications_stop_while_sweep_is_blocked(
    tmp_path, watchdog_events, monkeypatch, blocked_step
):
    unblocked_event = Event()
    wait_for_dwell = Rig.wait_for_dwell

    def block_dwell(rig, dwell_s):
        if blocked_step == "scheduler":
            unblocked_event.wait()
        # This one keeps up its heartbeats, so that only the frame timeout can detect it.
        while blocked_step == "polling-loop" and not unblocked_event.is_set():
            rig.wait(0.1)
        wait_for_dwell(rig, dwell_s)

    def block_analysis(_frame):
        if blocked_step == "analysis":
            unblocked_event.wait()

    monkeypatch.setattr(Rig, "wait_for_dwell", block_dwell)
    monkeypatch.setattr("trapd.acquisition.rig_source.compute_max_frame_interval_s", lambda *_: 4)
    unblocked_event.set()
    with (
        simulate_station(PLATE, build_station_config(tmp_path, sweep={"interval_s": 0})) as station,
        run_station_in_background(station.config, on_frame=block_analysis),
    ):
        wait_until(lambda: "WATCHDOG=1" in watchdog_events, 60)
        unblocked_event.clear()
        try:
            wait_until(lambda: watchdog_events[-STALLED_CHECK_COUNT:] == ["check"] * STALLED_CHECK_COUNT, 45)
            watchdog_events.clear()
        finally:
            unblocked_event.set()
        wait_until(lambda: "WATCHDOG=1" in watchdog_events, 60)


def test_daemon_outside_window_leaves_lamp_off_and_sets_rtc(tmp_path):
    with simulate_station(PLATE, build_station_config(tmp_path, schedule=build_idle_schedule())) as station:
        rig_config = station.config.build_rig_config()

        def is_rtc_set():
            with station.runner.lock_machine() as machine:
                assert not machine.lamp_intensity
                return abs(machine.plc.memory.rtc_time - datetime.now(timezone.utc)).total_seconds() < 3

        with Rig(rig_config) as rig:
            assert rig.read_clock() is None
        with run_station_in_background(station.config):
            wait_until(is_rtc_set)
        for is_powered in (False, True):
            with station.runner.lock_machine() as machine:
                machine.plc.powered = is_powered
            time.sleep(POWER_STATE_DURATION_S)
        with Rig(rig_config) as rig:
            assert abs(rig.read_clock() - datetime.now(timezone.utc)).total_seconds() < 4
    assert read_outbox_messages(tmp_path) == []
