"""Times each page, MQTT command and CLI command of a real `trapd run`, with small and large databases.

python benchmarks/station_speed.py [WORKLOAD...]

The insects are scripted. The last night has frames of a synthetic plate. Each operation is timed once.
"""

import logging
import re
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from datetime import date
from functools import partial
from pathlib import Path
from typing import NamedTuple

from configs import STATION_ID, build_loopback_mqtt_config, build_scripted_config
from processes import UNLIMITED_QUEUE, run_command, start_mosquitto, start_warm_daemon
from scripted_station import STOP_COUNT, WORKLOADS, Workload, populate_database
from timing import measure_duration_s
from trapd.bundles.bundle import open_bundle
from trapd.config.common import MqttConfig
from trapd.core.records import KEYS_PER_SWEEP
from trapd.i18n import format_count
from trapd.office.command_client import send_command
from trapd.station.db.database import Database
from trapd.station.db.sweeps import count_observations, list_night_sweeps
from web_client import WebClient, list_image_paths, list_page_paths

MAX_ANNOTATIONS = 2000
REPLY_TIMEOUT_S = 300


class Operation(NamedTuple):
    name: str
    function: Callable[[], object]


class Timing(NamedTuple):
    name: str
    duration_s: float


def generate_web_operations(client: WebClient, night: date) -> Iterator[Operation]:
    """Links are looked up between operations, so that no page is cached before it is timed."""
    for path in list_page_paths(night):
        name = path.replace(str(night), "NIGHT").partition("?")[0]
        yield Operation(name, partial(client.send_request, path))

    sweep_path = client.find_sweep_path(night)
    yield Operation("/sweeps/ID", partial(client.send_request, sweep_path))
    insect_keys = client.list_insect_keys(night)
    image_paths = list_image_paths(insect_keys, sweep_path, STOP_COUNT)
    yield Operation(
        f"{len(insect_keys)} crops and {STOP_COUNT} frame thumbnails",
        lambda: [client.send_request(path) for path in image_paths],
    )

    for keys in (insect_keys[:1], insect_keys):
        correction = {"annotations": dict.fromkeys(keys, "brown")}
        name = f"submitting {format_count(len(keys), 'annotation')}"
        yield Operation(name, partial(client.send_request, "/corrections", correction))
    insect = {"frame_index": 0, "position_mm": [20, 20], "label": "brown"}
    yield Operation("adding a missed insect", partial(client.send_request, f"{sweep_path}/missed", insect))
    yield Operation("starting an audit", partial(client.send_request, f"/nights/{night}/audit", {}))


def generate_mqtt_operations(mqtt: MqttConfig, database: Database, night: date) -> Iterator[Operation]:
    def execute_command(name: str, **fields: object) -> None:
        reply = send_command(mqtt, STATION_ID, {"command": name, **fields}, REPLY_TIMEOUT_S)
        assert reply.outcome == "done", reply

    yield Operation("MQTT status", partial(execute_command, "status"))
    yield Operation("MQTT thumbnail", partial(execute_command, "thumbnail"))
    yield Operation("MQTT audit", partial(execute_command, "audit", night=night))

    labels = open_bundle().manifest.label_names
    all_keys = list_last_sweep_keys(database, night)[:MAX_ANNOTATIONS]
    for number, keys in enumerate((all_keys[::2], all_keys[1::2]), 1):
        annotations = {key: labels[key % len(labels)] for key in keys}
        name = f"MQTT corrections, half {number} of up to {MAX_ANNOTATIONS}"
        yield Operation(name, partial(execute_command, "corrections", verdicts=annotations))

    yield Operation("MQTT pause", partial(execute_command, "pause", hours=1))
    yield Operation("MQTT resume", partial(execute_command, "resume"))
    resend_season = partial(execute_command, "resend", first=night.replace(month=1), last=night)
    yield Operation("MQTT resend, a season", resend_season)


def list_last_sweep_keys(database: Database, night: date) -> list[int]:
    """Return the key of each observation in the night's last sweep."""
    with database.read_snapshot() as connection:
        sweep_number = max(sweep.number for sweep in list_night_sweeps(connection, str(night)))
        observation_count = count_observations(connection, sweep_number)
    return [sweep_number * KEYS_PER_SWEEP + index for index in range(observation_count)]


def list_command_lines(night: date) -> list[str]:
    """Return the commands that are timed while the daemon runs."""
    return [
        "trapd --version",
        "trapd init --config new.toml",
        "trapd rig program",
        f"trapd send --config trapd.toml {STATION_ID} status",
        "trapd watch --config trapd.toml --once",
        "trapd report all.csv",
        "trapd report all.xlsx",
        "trapd export set",
        "trapd backup all.zip",
        "trapd model adapt",
        f"trapd model install {open_bundle().directory}",
        "trapd model history",
        f"trapd model recount --from {night}",
        "trapd model rollback",
    ]


def generate_cli_operations(command_lines: Iterable[str], working_directory: Path) -> Iterator[Operation]:
    for command_line in command_lines:
        name = re.sub(r" --config \S+| --from.*| /.*", "", command_line)
        yield Operation(name, partial(run_command, command_line, working_directory))


def time_operations(operations: Iterable[Operation]) -> Iterator[Timing]:
    for name, function in operations:
        yield Timing(name, measure_duration_s(function))


def time_workload(workload: Workload, state_dir: Path) -> Iterator[Timing]:
    config = build_scripted_config(state_dir, build_loopback_mqtt_config())
    night = populate_database(config, workload)
    database = Database(state_dir)
    # Otherwise the daemon would publish the backlog while it is timed.
    with database.transaction() as connection:
        connection.execute("DELETE FROM outbox")
    with start_mosquitto(config.mqtt, state_dir, [UNLIMITED_QUEUE]), start_warm_daemon(config) as startup_s:
        yield Timing("trapd run, until it serves", startup_s)
        yield from time_operations(generate_web_operations(WebClient(config.web.url), night))
        yield from time_operations(generate_mqtt_operations(config.mqtt, database, night))
        yield from time_operations(generate_cli_operations(list_command_lines(night), state_dir))
    yield from time_operations(generate_cli_operations(["trapd restore all.zip --replace"], state_dir))


def main() -> None:
    logging.disable()
    for workload_name in sys.argv[1:] or WORKLOADS:
        with tempfile.TemporaryDirectory() as state_dir:
            for name, duration_s in time_workload(WORKLOADS[workload_name], Path(state_dir)):
                print(f"{workload_name:<9}{name:<46}{duration_s:7.3f} s", flush=True)


if __name__ == "__main__":
    main()
