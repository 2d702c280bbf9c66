"""Configs, daemons and subprocesses for tests on simulated stations."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import datetime, timedelta, timezone
from pathlib import Path
from threading import Event
from typing import NamedTuple

from trapd.config.common import MqttConfig
from trapd.config.station import StationConfig
from trapd.core.sweep_result import SweepResult
from trapd.mqtt.messages import SweepMessage
from trapd.sim.station import LOOPBACK_HOST, build_sim_config, find_free_port
from trapd.sim.synthetic_plate import generate_plate
from trapd.station.app import StationApp
from trapd.station.db.database import Database

TRAPD_EXECUTABLE = str(Path(sys.executable).with_name("trapd"))
# A sweep of it has 3 × 2 stops.
PLATE = generate_plate(seed=1, size_mm=(150, 100))


class FinishedSweep(NamedTuple):
    result: SweepResult
    message: SweepMessage


def build_station_config(state_dir, plate=PLATE, protocol="tcp", mqtt=None, **overrides):
    """Return a config for `plate`. Each override updates one TOML table. By default there is no broker."""
    mqtt = mqtt or MqttConfig(host=LOOPBACK_HOST, port=find_free_port())
    tables = build_sim_config(plate, "test", state_dir, mqtt, protocol).model_dump(mode="json")
    tables["plc"] |= {"baud": 115200, "reply_timeout_s": 0.2}
    # The second stage would add seconds to each of many sweeps. `model={"mode": "accurate"}` restores it.
    tables["model"]["mode"] = "fast"
    for table_name, values in overrides.items():
        tables[table_name] |= values
    return StationConfig.model_validate(tables)


def build_idle_schedule():
    """Return a [schedule] table whose only window is hours away."""
    later = datetime.now(timezone.utc) + timedelta(hours=3)
    return {"windows": [f"{later:%H}:10 to {later:%H}:20"], "timezone": "UTC"}


def run_single_sweep(config, on_frame=None):
    """Return a list of finished sweeps. It has more than one only if maintenance forced a repeat."""
    sweeps = []

    def record_sweep(result, message):
        sweeps.append(FinishedSweep(result, message))

    StationApp(config, Event(), once=True, on_frame=on_frame, on_sweep=record_sweep).run()
    return sweeps


@contextmanager
def run_station_in_background(config, **app_options):
    stop_event = Event()
    with ThreadPoolExecutor(1) as executor:
        task = executor.submit(StationApp(config, stop_event, **app_options).run)
        try:
            yield
        finally:
            stop_event.set()
            task.result()


def read_outbox_messages(state_dir, kind="sweep"):
    """Return the outbox's payloads in order. `kind` is an SQL LIKE pattern."""
    with Database(state_dir).connect() as connection:
        rows = connection.execute(
            "SELECT payload FROM outbox WHERE topic LIKE ? ORDER BY number", [f"%/{kind}"]
        )
        return [json.loads(payload) for (payload,) in rows]


@contextmanager
def start_process(*command, **options):
    """Start a subprocess, and kill it when the block ends."""
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def run_trapd(*arguments, **options):
    """Run the CLI to its end, and assert that it reported no unexpected exception."""
    process = subprocess.run(
        [TRAPD_EXECUTABLE, *map(str, arguments)], capture_output=True, text=True, **options
    )
    assert "Traceback" not in process.stderr
    assert "TRAPD_DEBUG" not in process.stderr
    return process
