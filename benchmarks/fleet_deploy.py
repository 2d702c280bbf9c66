"""Times `trapd fleet deploy` to 1,000 scripted stations through one Mosquitto, and measures its traffic.

python benchmarks/fleet_deploy.py [--stations N]

The office is the real `trapd collect`. Each station has its own connection, verifies the signature and each
file's digest, and paces its requests as a real one does. It writes no file, and compares no models.
"""

import argparse
import hashlib
import logging
import resource
import selectors
import subprocess
import sys
import tempfile
import time
from collections import Counter
from datetime import datetime, timezone
from pathlib import Path
from typing import NamedTuple

from paho.mqtt.client import Client, MQTTMessage
from paho.mqtt.enums import CallbackAPIVersion, MQTTProtocolVersion

from configs import build_loopback_mqtt_config
from processes import TRAPD_EXECUTABLE, UNLIMITED_QUEUE, start_mosquitto, start_process
from trapd.bundles.archive import read_bundle_files
from trapd.bundles.bundle import open_bundle, serialize_manifest
from trapd.bundles.manifest import MANIFEST_FILE
from trapd.config.common import MqttConfig
from trapd.config.loader import write_config
from trapd.config.office import OfficeConfig
from trapd.mqtt.chunks import ChunkRequest, describe_files, parse_chunk
from trapd.mqtt.deployment import CountComparison, DeploymentMessage, DeploymentState, DeploymentStatus
from trapd.mqtt.desired_state import (
    BundleFile,
    ModelTarget,
    build_fleet_topic,
    format_public_key,
    verify_state,
)
from trapd.mqtt.messages import StatusMessage
from trapd.office.db import initialize_database, open_database
from trapd.office.fleet.keys import create_key
from trapd.station.fleet.pacing import RequestPacer
from trapd.station.fleet.reporter import PROGRESS_INTERVAL_S

POLL_INTERVAL_S = 0.2
TIMEOUT_S = 3600
KEEPALIVE_S = 2 * TIMEOUT_S
DOWNLOAD_KINDS = ("desired", "chunk")
EQUAL_COUNTS = CountComparison(frame_count=8, before={"planthopper": 40}, after={"planthopper": 40})


class Scenario(NamedTuple):
    name: str
    # The starter's files that change.
    file_pattern: str
    # The `[deploy]` table.
    settings: dict[str, int]


SCENARIOS = (
    Scenario("refitted heads, at the default rate limit", "*.npz", {}),
    Scenario("a retrained detector, at 20 MB/s", "finder.onnx", {"max_kb_per_s": 20_000}),
)


class ScriptedReceiver:
    """A station's side of the protocol. `traffic` collects the bytes of topics and payloads, by kind."""

    def __init__(
        self, station_id: str, public_key: str, model_id: str, digests: set[str], traffic: Counter[str]
    ) -> None:
        self._report = DeploymentMessage(
            station=station_id,
            time=datetime.now(timezone.utc),
            public_key=public_key,
            nonce=station_id,
            sequence=0,
            settings={"thresholds": {"planthopper": 100}, "windows": ["18:00 to 22:00"]},
            model=model_id,
            models=[model_id],
        )
        self._digests = digests
        self._traffic = traffic
        self._pacer = RequestPacer()
        self._target: ModelTarget | None = None
        self._missing_files: list[BundleFile] = []
        self._hash = hashlib.sha256()
        self._offset = 0
        self._received_bytes = 0
        self._total_bytes = 0
        self._reported_s = 0.0
        self.client = Client(CallbackAPIVersion.VERSION2, protocol=MQTTProtocolVersion.MQTTv5)
        self.client.on_message = lambda _client, _data, message: self._handle_message(message)

    def connect(self, mqtt: MqttConfig) -> None:
        station_id = self._report.station
        self.client.connect(mqtt.host, mqtt.port, KEEPALIVE_S)
        self.client.subscribe(build_fleet_topic(station_id, "desired"), qos=1)
        self.client.subscribe(build_fleet_topic(station_id, "chunk"))
        status = StatusMessage(station=station_id, time=self._report.time, state="online")
        self.client.publish(status.topic, status.to_json(), qos=1, retain=True)
        self._publish(self._report.topic, self._report.to_json(), is_report=True)

    def request_if_due(self) -> None:
        now_s = time.monotonic()
        if self._missing_files and self._pacer.is_request_due(now_s):
            file = self._missing_files[0]
            length_bytes = min(self._pacer.length_bytes, file.size_bytes - self._offset)
            request = ChunkRequest(sha256=file.sha256, offset=self._offset, length_bytes=length_bytes)
            self._publish(build_fleet_topic(self._report.station, "fetch"), request.to_json())
            self._pacer.record_request(now_s)

    def _handle_message(self, message: MQTTMessage) -> None:
        kind = message.topic.rpartition("/")[2]
        self._traffic[kind] += len(message.topic) + len(message.payload)
        if kind == "desired":
            self._accept_state(bytes(message.payload))
        else:
            self._add_chunk(bytes(message.payload))
        self.request_if_due()

    def _accept_state(self, payload: bytes) -> None:
        report = self._report
        state = verify_state(payload, report.public_key, report.station, report.nonce)
        if state.sequence > report.sequence and state.model:
            self._report = report.model_copy(update={"sequence": state.sequence, "receipt": state.receipt})
            self._target = state.model
            files = state.model.files.values()
            self._missing_files = [file for file in files if file.sha256 not in self._digests]
            self._total_bytes = sum(file.size_bytes for file in self._missing_files)
            self._publish_report("downloading")

    def _add_chunk(self, payload: bytes) -> None:
        chunk = parse_chunk(payload)
        file = next(iter(self._missing_files), None)
        if file is None or (chunk.sha256, chunk.offset) != (file.sha256, self._offset):
            return
        self._pacer.record_response(len(chunk.data), time.monotonic())
        self._hash.update(chunk.data)
        self._offset += len(chunk.data)
        self._received_bytes += len(chunk.data)
        if self._offset == file.size_bytes:
            if self._hash.hexdigest() != file.sha256:
                sys.exit(f"{self._report.station} received a corrupt file.")
            self._missing_files.pop(0)
            self._hash = hashlib.sha256()
            self._offset = 0
        if not self._missing_files:
            self._publish_report("comparing")
            self._publish_report("installed")
        elif time.monotonic() >= self._reported_s + PROGRESS_INTERVAL_S:
            self._publish_report("downloading")

    def _publish_report(self, state: DeploymentState) -> None:
        assert self._target is not None
        status = DeploymentStatus(
            deployment_id=self._target.deployment_id,
            model=self._target.id,
            state=state,
            received_bytes=self._received_bytes,
            total_bytes=self._total_bytes,
            counts=EQUAL_COUNTS if state == "installed" else None,
        )
        changes: dict[str, object] = {"deployment": status}
        if state == "installed":
            changes |= {"model": status.model, "models": [status.model, *self._report.models]}
        self._report = self._report.model_copy(update=changes)
        self._publish(self._report.topic, self._report.to_json(), is_report=True)
        self._reported_s = time.monotonic()

    def _publish(self, topic: str, payload: str, is_report: bool = False) -> None:
        self._traffic[topic.rpartition("/")[2]] += len(topic) + len(payload)
        self.client.publish(topic, payload, qos=int(is_report), retain=is_report)


class ScriptedFleet:
    """Polls all stations in one loop. `MqttConnection` would start a thread for each."""

    def __init__(self, mqtt: MqttConfig, public_key: str, station_count: int, temp_directory: Path) -> None:
        starter = open_bundle()
        files = describe_files(read_bundle_files(starter.directory, temp_directory))
        digests = {file.sha256 for file in files.values()}
        self.traffic: Counter[str] = Counter()
        self._selector = selectors.DefaultSelector()
        self._stations = []
        for index in range(station_count):
            station = ScriptedReceiver(f"s{index:04d}", public_key, starter.id, digests, self.traffic)
            station.connect(mqtt)
            self._selector.register(station.client.socket(), selectors.EVENT_READ, station.client)  # type: ignore[arg-type]
            self._stations.append(station)

    def poll_stations(self) -> None:
        """Run the stations for `POLL_INTERVAL_S`."""
        deadline_s = time.monotonic() + POLL_INTERVAL_S
        while (timeout_s := deadline_s - time.monotonic()) > 0:
            for key, _ in self._selector.select(timeout_s):
                key.data.loop_read()
                key.data.loop_write()
        for station in self._stations:
            station.request_if_due()
            if station.client.want_write():
                station.client.loop_write()


def write_changed_bundle(directory: Path, file_pattern: str) -> int:
    """Write the starter with a byte appended to the matching files. Return the size of all that differ."""
    starter = open_bundle()
    files = read_bundle_files(starter.directory, directory.parent)
    changed = {name: content + b"\0" for name, content in files.items() if Path(name).match(file_pattern)}
    changed[MANIFEST_FILE] = serialize_manifest(starter.manifest, files | changed)
    directory.mkdir()
    for name, content in (files | changed).items():
        (directory / name).write_bytes(content)
    return sum(map(len, changed.values()))


def wait_for_reports(fleet: ScriptedFleet, state_dir: Path, station_count: int) -> None:
    with open_database(state_dir) as database:
        while len(database.list_stations()) < station_count or not all(
            station.report for station in database.fleet.load_stations().values()
        ):
            fleet.poll_stations()


def time_deployment(fleet: ScriptedFleet, config_path: Path, bundle_directory: Path) -> float:
    command: list[str | Path] = [
        TRAPD_EXECUTABLE,
        "fleet",
        "deploy",
        bundle_directory,
        "--wait",
        "--config",
        config_path,
    ]
    started_s = time.perf_counter()
    with tempfile.TemporaryFile("w+") as output, subprocess.Popen(command, stdout=output) as process:
        while process.poll() is None:
            fleet.poll_stations()
            if time.perf_counter() > started_s + TIMEOUT_S:
                process.kill()
        duration_s = time.perf_counter() - started_s
        output.seek(0)
        print(f"  {''.join(output.readlines()[-1:]).strip()}")
    if process.returncode:
        sys.exit(f"`trapd fleet deploy` exited with status {process.returncode}.")
    return duration_s


def get_children_cpu_s() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def run_scenario(scenario: Scenario, station_count: int, directory: Path) -> None:
    mqtt = build_loopback_mqtt_config()
    state_dir = directory / "office"
    tables = {"office": {"state_dir": state_dir}, "mqtt": mqtt, "web": {"enabled": False}}
    config_path = directory / "office.toml"
    write_config(
        config_path, OfficeConfig.model_validate(tables | {"deploy": scenario.settings}), "benchmark"
    )
    public_key = format_public_key(create_key(state_dir))
    initialize_database(state_dir)
    changed_bytes = write_changed_bundle(directory / "bundle", scenario.file_pattern)
    print(f"{scenario.name}: {changed_bytes / 1000:,.0f} kB differ", flush=True)
    started_cpu_s = get_children_cpu_s()
    with (
        start_mosquitto(mqtt, directory, [UNLIMITED_QUEUE]),
        start_process(TRAPD_EXECUTABLE, "collect", "--config", config_path),
    ):
        fleet = ScriptedFleet(mqtt, public_key, station_count, directory)
        wait_for_reports(fleet, state_dir, station_count)
        fleet.traffic.clear()
        duration_s = time_deployment(fleet, config_path, directory / "bundle")
    down_bytes = sum(fleet.traffic[kind] for kind in DOWNLOAD_KINDS)
    up_bytes = fleet.traffic.total() - down_bytes
    print(f"  {duration_s:.0f} s; {down_bytes / 1e6:,.1f} MB to the stations, {up_bytes / 1e6:,.1f} MB back")
    print(
        f"  CPU time of the office, the broker and the command: {get_children_cpu_s() - started_cpu_s:.0f} s"
    )
    sizes = (f"{kind} {size / station_count / 1000:,.1f} kB" for kind, size in fleet.traffic.items())
    print(f"  for each station: {', '.join(sizes)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--stations", type=int, default=1000, help="the number of stations")
    station_count = parser.parse_args().stations
    logging.disable()
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    for scenario in SCENARIOS:
        with tempfile.TemporaryDirectory() as directory:
            run_scenario(scenario, station_count, Path(directory))


if __name__ == "__main__":
    main()
