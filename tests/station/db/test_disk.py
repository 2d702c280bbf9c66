"""The real daemon on a file system that fills up or becomes read-only: a tmpfs in its own namespace."""

import json
import subprocess
import sys
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

from support.mosquitto import RecordingSubscriber
from support.stations import PLATE, TRAPD_EXECUTABLE, build_station_config, start_process
from support.waiting import wait_until
from trapd.config.loader import write_config
from trapd.sim.station import simulate_station

SINGLE_STOP_PLATE = replace(PLATE, image=PLATE.image[:500, :700])
PRINT_SWEEP_IDS = """import sqlite3, sys
print(*(row[0] for row in sqlite3.connect(sys.argv[1]).execute("SELECT id FROM sweeps")))"""

# Restarts in the state directory argv[1], records night argv[2], and prints what was published from memory.
RECORD_NIGHT = """import json, sys
sys.path.insert(0, sys.argv[3])
from support.station_harness import StationHarness, make_insects
station = StationHarness(sys.argv[1], alerts={"thresholds": {"planthopper": 10}})
night_index = int(sys.argv[2])
for index in range(9):
    station.record_sweep(night_index, 18 + index / 2, make_insects(5 + 30 * (night_index if index else 0)))
station.record_tick(night_index, 22.2)
print(json.dumps(station.publisher.unsaved))"""


class Tmpfs:
    def __init__(self, directory, pid):
        """`pid` is the process that holds the mount namespace."""
        self.directory = directory
        self.command_prefix = ["nsenter", "--target", pid, "--user", "--mount", "--preserve-credentials"]
        # As seen from outside the namespace.
        self.filler_path = Path(f"/proc/{pid}/root{directory}") / "filler"

    def run_command(self, *command):
        arguments = list(map(str, [*self.command_prefix, *command]))
        return subprocess.run(arguments, capture_output=True, text=True)

    def set_mount_mode(self, mode):
        # The mount is busy while a file is open for writing.
        wait_until(lambda: self.run_command("mount", "-o", f"remount,{mode}", self.directory).returncode == 0)

    def fill_space(self):
        with suppress(OSError), self.filler_path.open("ab", buffering=0) as file:
            while True:
                file.write(bytes(4096))

    def read_sweep_ids(self):
        result = self.run_command(sys.executable, "-c", PRINT_SWEEP_IDS, self.directory / "trapd.sqlite")
        return set(result.stdout.split())


@pytest.fixture
def tmpfs(tmp_path):
    directory = tmp_path / "disk"
    directory.mkdir()
    script = f"mount -t tmpfs -o size=6m tmpfs '{directory}' && echo mounted && exec sleep 600"
    with start_process("unshare", "--map-root-user", "--mount", "sh", "-c", script) as process:
        assert process.stdout.readline() == "mounted\n", "this test requires user namespaces"
        yield Tmpfs(directory, process.pid)


@contextmanager
def prepare_station(tmpfs, mosquitto):
    """Yield a subscriber, and a function that starts the daemon with its state on `tmpfs`."""
    overrides = {"sweep": {"interval_s": 0}, "storage": {"keep_free_mb": 2}}
    config = build_station_config(tmpfs.directory, SINGLE_STOP_PLATE, mqtt=mosquitto.config, **overrides)
    config_path = tmpfs.directory.with_name("trapd.toml")
    with (
        simulate_station(SINGLE_STOP_PLATE, config) as station,
        RecordingSubscriber(mosquitto.config.port) as subscriber,
    ):
        write_config(config_path, station.config, "test")
        command = [*tmpfs.command_prefix, TRAPD_EXECUTABLE, "run", "--config", config_path]
        yield subscriber, partial(start_process, *command)


def wait_for_sweeps(subscriber, sweep_count):
    expected_count = len(subscriber.get_messages("sweep")) + sweep_count
    wait_until(lambda: len(subscriber.get_messages("sweep")) >= expected_count, 90)


def list_disk_alerts(subscriber):
    alerts = {message["id"]: message for message in subscriber.get_messages("alert")}
    return [alert for alert in alerts.values() if alert["code"] == "disk"]


@pytest.mark.parametrize("failure", ["full", "read-only", "read-only at start"])
def test_sweeps_are_published_during_disk_failure_and_stored_afterward(tmpfs, mosquitto, failure):
    with prepare_station(tmpfs, mosquitto) as (subscriber, start_daemon):

        def refill_and_list_alerts():
            # The daemon frees space by evicting images.
            tmpfs.fill_space()
            return list_disk_alerts(subscriber)

        if failure == "read-only at start":
            with start_daemon():
                wait_for_sweeps(subscriber, 1)
            tmpfs.set_mount_mode("ro")
        with start_daemon() as process:
            wait_for_sweeps(subscriber, 2)
            if failure == "full":
                wait_until(refill_and_list_alerts, 90)
            else:
                tmpfs.set_mount_mode("ro")
            wait_for_sweeps(subscriber, 2)
            (alert,) = wait_until(lambda: list_disk_alerts(subscriber))
            assert alert["state"] == "raised"
            # Low space alone is only a warning.
            assert alert["severity"] == "critical"

            if failure == "full":
                tmpfs.filler_path.unlink()
            else:
                tmpfs.set_mount_mode("rw")
            wait_for_sweeps(subscriber, 2)
            process.terminate()
            assert process.wait(30) == 0
        assert {message["id"] for message in subscriber.get_messages("sweep")} == tmpfs.read_sweep_ids()
        assert list_disk_alerts(subscriber) == [alert]


@pytest.mark.parametrize("failure", ["full", "read-only"])
def test_night_is_computed_from_stored_plate_after_start_on_failing_disk(tmpfs, failure):
    def record_night(night_index):
        arguments = (tmpfs.directory, night_index, Path(__file__).parents[2])
        result = tmpfs.run_command(sys.executable, "-c", RECORD_NIGHT, *arguments)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    assert record_night(0) == []
    if failure == "full":
        tmpfs.fill_space()
    else:
        tmpfs.set_mount_mode("ro")
    messages = record_night(1)
    night = [message for message in messages if "status" in message][-1]
    assert (night["status"], night["groups"]["planthopper"]) == ("complete", 30)
    assert [message["count"] for message in messages if message.get("code") == "above_threshold"] == [30]
