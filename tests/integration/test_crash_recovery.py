"""Kills the daemon repeatedly while its broker and network fail. TRAPD_KILLS sets the number of kills."""

import json
import os
import random
import sqlite3
import subprocess
import time
from collections import defaultdict
from contextlib import contextmanager, suppress
from dataclasses import replace
from threading import Event, Thread

import pytest

from support.mosquitto import RecordingSubscriber, TcpProxy
from support.stations import (
    PLATE,
    TRAPD_EXECUTABLE,
    build_station_config,
    read_outbox_messages,
    start_process,
)
from support.waiting import wait_until
from trapd.config.loader import write_config
from trapd.sim.station import simulate_station
from trapd.station.db.database import Database, migrate_database
from trapd.station.db.integrity import check_integrity

KILL_COUNT = int(os.environ.get("TRAPD_KILLS", 12))
SINGLE_STOP_PLATE = replace(PLATE, image=PLATE.image[:500, :700])
RESULT_KINDS = ("sweep", "night", "alert")
# Records the id of every message that a transaction commits, since the publisher deletes from the outbox.
COMMIT_LOG_SCHEMA = """
    CREATE TABLE committed (id TEXT);
    CREATE TRIGGER log_commit AFTER INSERT ON outbox BEGIN INSERT INTO committed VALUES (new.id); END;
"""


def read_ids(database, table_name):
    with suppress(sqlite3.OperationalError), database.connect() as connection:
        return {row_id for (row_id,) in connection.execute(f"SELECT id FROM {table_name}")}
    return set()


def start_daemon(config_path):
    return start_process(TRAPD_EXECUTABLE, "run", "--config", config_path, stderr=subprocess.DEVNULL)


@contextmanager
def inject_network_faults(mosquitto, proxy, broker_config):
    """Drop packets and restart the broker at random, for the duration of the block."""
    rng = random.Random(1)
    stop_event = Event()

    def run():
        while not stop_event.wait(rng.uniform(1, 4)):
            dropped_directions = rng.choice([None, {"up"}, {"down"}, {"up", "down"}, None])
            if dropped_directions:
                proxy.dropped_directions = dropped_directions
                stop_event.wait(rng.uniform(0.5, 4))
                proxy.dropped_directions = set()
            else:
                mosquitto.stop_gracefully()
                stop_event.wait(rng.uniform(0, 3))
                mosquitto.start(extra_config=broker_config)

    thread = Thread(target=run)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()


def run_and_kill_daemon(config_path, state_dir, rng):
    """Kill the daemon while it starts, while it commits, or at any other time, with equal probability."""

    def count_journal_entries():
        return len(list(state_dir.glob("journal/*.json")))

    phase, max_delay_s = rng.choice([("startup", 1.5), ("commit", 0.01), ("running", 2)])
    initial_entry_count = count_journal_entries()
    with start_daemon(config_path) as daemon:
        if phase != "startup":
            wait_until(lambda: count_journal_entries() > initial_entry_count + 1, 60)
        time.sleep(rng.uniform(0, max_delay_s))
        assert daemon.poll() is None


def run_daemon_until_drained(config_path, database):
    with start_daemon(config_path) as daemon:
        initial_sweep_count = len(read_ids(database, "sweeps"))

        def has_swept_and_drained():
            has_swept = len(read_ids(database, "sweeps")) > initial_sweep_count
            return has_swept and not read_outbox_messages(database.state_dir, "%")

        wait_until(has_swept_and_drained, 90)
        daemon.terminate()
        assert daemon.wait(30) == 0


def assert_duplicates_are_identical(messages):
    """Assert that each id has one payload, and that each night revision and alert state has one id."""
    payloads_by_id = defaultdict(set)
    ids_by_identity = defaultdict(set)
    for message in messages:
        payloads_by_id[message["id"]].add(json.dumps(message))
        if message["schema"] != "trapd/sweep/1":
            identity = tuple(message.get(key) for key in ("night", "revision", "code", "state"))
            ids_by_identity[identity].add(message["id"])
    assert all(len(payloads) == 1 for payloads in payloads_by_id.values())
    assert all(len(ids) == 1 for ids in ids_by_identity.values())


@pytest.mark.timeout(200 + 20 * KILL_COUNT)
def test_subscriber_receives_every_committed_message_despite_kills(tmp_path, mosquitto):
    broker_config = f"persistence true\npersistence_location {mosquitto.directory}/"
    mosquitto.restart(extra_config=broker_config)
    database = Database(tmp_path)
    migrate_database(database.path)
    with database.connect() as connection:
        connection.executescript(COMMIT_LOG_SCHEMA)
    config_path = tmp_path / "trapd.toml"
    rng = random.Random(0)

    with TcpProxy(mosquitto.config.port) as proxy, RecordingSubscriber(mosquitto.config.port) as subscriber:
        config = build_station_config(
            tmp_path,
            SINGLE_STOP_PLATE,
            mqtt=mosquitto.config.model_copy(update={"port": proxy.port, "keepalive_s": 1}),
            sweep={"interval_s": 0, "dwell_s": 0},
            alerts={"thresholds": {"planthopper": 3}},
        )
        with simulate_station(SINGLE_STOP_PLATE, config) as station:
            write_config(config_path, station.config, "test")
            with inject_network_faults(mosquitto, proxy, broker_config):
                for _ in range(KILL_COUNT):
                    run_and_kill_daemon(config_path, tmp_path, rng)
            run_daemon_until_drained(config_path, database)
        committed_ids = read_ids(database, "committed")
        wait_until(lambda: committed_ids <= {message["id"] for message in subscriber.messages})

    with database.connect() as connection:
        check_integrity(connection)
    received = [message for kind in RESULT_KINDS for message in subscriber.get_messages(kind)]
    print(f"{KILL_COUNT} kills, {len(committed_ids)} messages committed, {len(received)} received")
    assert {message["id"] for message in subscriber.get_messages("sweep")} == read_ids(database, "sweeps")
    assert {message["id"] for message in received} == committed_ids
    assert_duplicates_are_identical(received)
    assert len(committed_ids) > KILL_COUNT / 2
