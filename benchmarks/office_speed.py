"""Times `trapd collect` while 1,000 scripted stations send a 30-night backlog through one Mosquitto.

python benchmarks/office_speed.py [DIRECTORY]

Each station has its own connection. Then the database is filled to whole seasons, and `trapd report` is
timed. The files are kept if DIRECTORY is given.
"""

import json
import logging
import resource
import sys
import tempfile
import time
from contextlib import closing
from datetime import date, timedelta
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple
from uuid import uuid4

import numpy as np
from numpy.random import Generator
from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion, MQTTProtocolVersion

from configs import STATION_ID, build_loopback_mqtt_config, build_scripted_config
from processes import TRAPD_EXECUTABLE, UNLIMITED_QUEUE, run_command, start_mosquitto, start_process
from scripted_station import NIGHTS_PER_SEASON, SEASON_YEAR, ScriptedStation
from timing import measure_duration_s
from trapd.config.common import MqttConfig
from trapd.config.loader import write_config
from trapd.config.office import OfficeConfig
from trapd.i18n import format_count
from trapd.mqtt.messages import NightMessage, build_topic
from trapd.office.alerts import OfficeAlertService
from trapd.office.db import DATABASE_FILE, open_database
from trapd.office.ingest import MessageIngester
from trapd.station.db.database import Database
from trapd.station.publisher import MAX_IN_FLIGHT
from trapd.utils.sqlite import connect

STATION_COUNT = 1000
BACKLOG_NIGHT_COUNT = 30
SEASON_COUNT = 5
PARTIAL_NIGHT_PROBABILITY = 0.1
OFFICE_STARTUP_S = 5
INGESTION_TIMEOUT_S = 900
CONFIG_FILE = "office.toml"


class BacklogMessage(NamedTuple):
    topic: str
    payload: str


class OfficeTotals(NamedTuple):
    night_count: int
    # Of each night's highest revision.
    revision_sum: int
    alert_message_count: int


def list_station_ids() -> list[str]:
    return [f"s{index:04d}" for index in range(STATION_COUNT)]


def generate_backlog(state_dir: Path, mqtt: MqttConfig) -> list[BacklogMessage]:
    """Return the outbox of one station that was offline: every sweep, night revision and alert."""
    state_dir.mkdir()
    station = ScriptedStation(build_scripted_config(state_dir, mqtt))
    for index in range(BACKLOG_NIGHT_COUNT):
        station.record_night(date(SEASON_YEAR, 6, 1) + timedelta(index), insect_count=60 + 10 * (index % 10))
    with Database(state_dir).read_snapshot() as connection:
        rows = connection.execute("SELECT topic, payload FROM outbox ORDER BY number")
        return [BacklogMessage(*row) for row in rows]


def select_payloads(backlog: list[BacklogMessage], kind: str) -> list[str]:
    return [payload for topic, payload in backlog if topic == build_topic(STATION_ID, kind)]


def publish_backlog(mqtt: MqttConfig, backlog: list[BacklogMessage]) -> None:
    """Publish `backlog` as each station, with a real publisher's limit on messages in flight."""
    acknowledged_count = 0

    def count_acknowledgment(*_: object) -> None:
        nonlocal acknowledged_count
        acknowledged_count += 1

    # One loop polls all clients. `MqttConnection` would start a thread for each.
    clients = {}
    for station_id in list_station_ids():
        client = Client(CallbackAPIVersion.VERSION2, protocol=MQTTProtocolVersion.MQTTv5)
        client.on_publish = count_acknowledgment
        client.connect(mqtt.host, mqtt.port, keepalive=3600)
        client.loop_read()
        clients[station_id] = client

    published_count = 0
    for start in range(0, len(backlog), MAX_IN_FLIGHT):
        for station_id, client in clients.items():
            for topic, payload in backlog[start : start + MAX_IN_FLIGHT]:
                station_payload = payload.replace(f'"{STATION_ID}"', f'"{station_id}"')
                client.publish(topic.replace(STATION_ID, station_id), station_payload, qos=1)
                published_count += 1
        while acknowledged_count < published_count:
            for client in clients.values():
                client.loop_write()
                client.loop_read()


def compute_expected_totals(backlog: list[BacklogMessage]) -> OfficeTotals:
    nights = map(json.loads, select_payloads(backlog, "night"))
    latest_revisions = {night["night"]: night["revision"] for night in nights}
    return OfficeTotals(
        night_count=STATION_COUNT * len(latest_revisions),
        revision_sum=STATION_COUNT * sum(latest_revisions.values()),
        alert_message_count=STATION_COUNT * len(select_payloads(backlog, "alert")),
    )


def wait_for_totals(state_dir: Path, expected: OfficeTotals, deadline_s: float) -> bool:
    """Return whether the office's database reaches `expected` before `deadline_s`."""
    query = """
        SELECT count(*), total(revision), (SELECT count(raised) + count(cleared) FROM alerts) FROM nights
    """
    with closing(connect(state_dir / DATABASE_FILE)) as connection:
        while connection.execute(query).fetchone() != expected:
            if time.perf_counter() >= deadline_s:
                return False
            time.sleep(0.5)
    return True


def time_ingestion(config: OfficeConfig, config_path: Path, backlog: list[BacklogMessage]) -> None:
    expected = compute_expected_totals(backlog)
    with start_process(TRAPD_EXECUTABLE, "collect", "--config", config_path):
        time.sleep(OFFICE_STARTUP_S)
        started_s = time.perf_counter()
        publish_backlog(config.mqtt, backlog)
        is_complete = wait_for_totals(config.office.state_dir, expected, started_s + INGESTION_TIMEOUT_S)
    duration_s = time.perf_counter() - started_s
    message_count = STATION_COUNT * len(backlog)
    stored_count = message_count - STATION_COUNT * len(select_payloads(backlog, "sweep"))
    print(f"{message_count} messages, of which {stored_count} are nights and alerts, in {duration_s:.0f} s")
    losses = "none" if is_complete else "SOME"
    print(f"{stored_count / duration_s:.0f} stored per second; {losses} lost", flush=True)


def insert_season(state_dir: Path, year: int, templates: list[NightMessage], rng: Generator) -> None:
    """Store a copy of a random template for each station and each night of the season."""
    with open_database(state_dir) as database, database.transaction():
        ingester = MessageIngester(database, OfficeAlertService(database, {}))
        for station_id, night_index in product(list_station_ids(), range(NIGHTS_PER_SEASON)):
            changes = {
                "id": str(uuid4()),
                "station": station_id,
                "night": date(year, 6, 1) + timedelta(night_index),
                "status": "partial" if rng.random() < PARTIAL_NIGHT_PROBABILITY else "complete",
            }
            message = templates[rng.integers(len(templates))].model_copy(update=changes)
            ingester.ingest_message(message, message.to_json(), is_retained=False, now_s=time.time())


def time_reports(config: OfficeConfig, directory: Path, backlog: list[BacklogMessage]) -> None:
    """Time each report format with one season stored, and with all of them."""
    rng = np.random.default_rng(0)
    nights = map(NightMessage.from_json, select_payloads(backlog, "night"))
    templates = [night for night in nights if night.status == "complete"]
    for season_count in range(1, SEASON_COUNT + 1):
        insert_season(config.office.state_dir, SEASON_YEAR + 1 - season_count, templates, rng)
        if season_count not in (1, SEASON_COUNT):
            continue
        for report_file in ("season.xlsx", "season.csv"):
            command_line = f"trapd report {report_file} --config {CONFIG_FILE}"
            duration_s = measure_duration_s(partial(run_command, command_line, directory))
            seasons = format_count(season_count, "season")
            print(f"{report_file} with {seasons} stored: {duration_s:.1f} s", flush=True)


def main() -> None:
    logging.disable()
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(sys.argv[1] if len(sys.argv) > 1 else temporary_directory).absolute()
        mqtt = build_loopback_mqtt_config()
        config = OfficeConfig.model_validate({"office": {"state_dir": directory / "office"}, "mqtt": mqtt})
        write_config(directory / CONFIG_FILE, config, "benchmark")
        backlog = generate_backlog(directory / "station", mqtt)
        with start_mosquitto(mqtt, directory, [UNLIMITED_QUEUE]):
            time_ingestion(config, directory / CONFIG_FILE, backlog)
        time_reports(config, directory, backlog)


if __name__ == "__main__":
    main()
