"""An in-memory copy of the database, with only the latest nights' observations."""

import logging
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from sqlite3 import Connection
from typing import NamedTuple

from trapd.mqtt.messages import Message
from trapd.station.db import outbox, state, sweeps
from trapd.station.db.checksums import PARTITION_COLUMNS, ChecksumConnection, list_tables, verify_partition
from trapd.station.db.database import Database
from trapd.station.db.migrations import FIRST_SCHEMA_VERSION, MIGRATIONS, SCHEMA_VERSION
from trapd.utils.sqlite import get_schema_version, read_state, write_state

log = logging.getLogger(__name__)
# About 15 MB.
MAX_COPIED_OBSERVATIONS = 200_000
# The running night, and the one before it, which a sweep may revise.
MIN_COPIED_NIGHTS = 2
_TRUNCATED_NIGHTS_KEY = "truncated_nights"


class MemoryCopy(NamedTuple):
    connection: Connection
    # Whether it has every transaction that the file has.
    is_current: bool
    # The nights whose observations were left out.
    evicted_nights: set[str]


def copy_to_memory(database: Database) -> MemoryCopy:
    """Return a copy with its own identity, without writing to the disk. An unreadable file's is empty."""
    wal_size = _get_file_size(database.path.with_name(f"{database.path.name}-wal"))
    # A full or read-only disk cannot create the WAL's index. An immutable file needs none, but lacks the WAL.
    for parameters, is_current in (("mode=ro", True), ("immutable=1", not wal_size)):
        connection = _create_database()
        uri = f"{database.path.absolute().as_uri()}?{parameters}"
        try:
            with database.lock, closing(sqlite3.connect(uri, factory=ChecksumConnection, uri=True)) as source:
                return MemoryCopy(connection, is_current, _copy_tables(source, connection))
        except (sqlite3.Error, ValueError) as error:
            log.debug("Cannot read %s: %s", uri, error)
            connection.close()
    connection = _create_database()
    with connection:
        state.renew_database_identity(connection, "recovered", parent_id=None)
        if _get_file_size(database.path):
            state.mark_history_lost(connection)
    return MemoryCopy(connection, is_current=False, evicted_nights=set())


def evict_old_nights(connection: Connection) -> set[str]:
    """Delete the observations beyond `MAX_COPIED_OBSERVATIONS`, and all frames. Return their nights."""
    evicted_nights = _list_evictable_nights(connection)
    query = "DELETE FROM insects WHERE sweep IN (SELECT number FROM sweeps WHERE night = ?)"
    with connection:
        connection.executemany(query, [(night,) for night in evicted_nights])
        connection.execute("DELETE FROM frames")
    return evicted_nights


def merge_results(copy: Connection, target: Connection) -> None:
    """Give `target`, in the caller's transaction, the alerts of `copy` and the nights that `copy` revised."""
    select_nights = (
        "SELECT night, status, plan, message FROM nights WHERE json_extract(message, '$.database') = ?"
    )
    upsert_night = """
        INSERT INTO nights (night, status, plan, message) VALUES (?, ?, ?, ?) ON CONFLICT (night)
        DO UPDATE SET (status, plan, message) = (excluded.status, excluded.plan, excluded.message)
    """
    rows = copy.execute(select_nights, (state.load_database_identity(copy).id,)).fetchall()
    target.executemany(upsert_night, rows)
    truncated_nights = {
        night
        for night, status, *_ in rows
        if status != "running"
        and len(sweeps.list_night_sweeps(target, night)) < len(sweeps.list_night_sweeps(copy, night))
    }
    if truncated_nights:
        write_state(target, _TRUNCATED_NIGHTS_KEY, sorted(truncated_nights | load_truncated_nights(target)))

    select_alerts = "SELECT id, code, subject, night, sweep_id, open, message FROM alerts ORDER BY rowid"
    insert_alert = """
        INSERT INTO alerts (id, code, subject, night, sweep_id, open, message)
        VALUES (?, ?, ?, ?, (SELECT id FROM sweeps WHERE id = ?), ?, ?)
    """
    target.execute("DELETE FROM alerts")
    target.executemany(insert_alert, copy.execute(select_alerts))


def load_truncated_nights(connection: Connection) -> set[str]:
    """Return the merged nights that lack sweeps. Recomputing one would give a poorer result."""
    return set(read_state(connection, _TRUNCATED_NIGHTS_KEY, []))


@contextmanager
def replace_messages(connection: Connection, messages: Iterable[Message]) -> Iterator[None]:
    """Enqueue `messages`, which a copy computed, instead of those that the block enqueues."""
    (last_number,) = connection.execute("SELECT coalesce(max(number), 0) FROM outbox").fetchone()
    yield
    connection.execute("DELETE FROM outbox WHERE number > ?", (last_number,))
    for message in messages:
        outbox.enqueue_message(connection, message)


def _create_database() -> Connection:
    connection = sqlite3.connect(":memory:", check_same_thread=False)
    connection.executescript(f"PRAGMA temp_store = MEMORY; {''.join(MIGRATIONS)}")
    return connection


def _copy_tables(source: ChecksumConnection, target: Connection) -> set[str]:
    """Copy and verify what nights and alerts are computed from. Return the nights that were left out."""
    source.executescript("PRAGMA temp_store = MEMORY; BEGIN")
    version = get_schema_version(source)
    if version == SCHEMA_VERSION:
        source.enable_verification()
    elif version and not FIRST_SCHEMA_VERSION <= version < SCHEMA_VERSION:
        raise ValueError(f"the schema version is {version}; expected {SCHEMA_VERSION}")
    evicted_nights: set[str] = set()
    with target:
        if version:
            for table in set(list_tables(version)) - PARTITION_COLUMNS.keys():
                _copy_rows(source.execute(f"SELECT * FROM {table} ORDER BY rowid"), target, table)
            source.verify_read_tables()
            evicted_nights = _list_evictable_nights(source)
        for number, night in target.execute("SELECT number, night FROM sweeps").fetchall():
            if night not in evicted_nights:
                verify_partition(source, "insects", number)
                _copy_rows(
                    source.execute("SELECT * FROM insects WHERE sweep = ?", (number,)), target, "insects"
                )
        parent_id = state.load_database_identity(source).id if version == SCHEMA_VERSION else None
        state.renew_database_identity(target, "recovered", parent_id)
    return evicted_nights


def _copy_rows(cursor: sqlite3.Cursor, target: Connection, table: str) -> None:
    columns = ", ".join(f'"{column[0]}"' for column in cursor.description)
    placeholders = ", ".join("?" * len(cursor.description))
    target.executemany(f"INSERT INTO {table} ({columns}) VALUES ({placeholders})", cursor)


def _list_evictable_nights(connection: Connection) -> set[str]:
    """Return the nights before the latest ones that fit in `MAX_COPIED_OBSERVATIONS`."""
    query = "SELECT night FROM sweeps GROUP BY night ORDER BY max(number) DESC"
    nights = [night for (night,) in connection.execute(query)]
    query = "SELECT count(*) FROM insects WHERE sweep IN (SELECT number FROM sweeps WHERE night = ?)"
    observation_count = 0
    for index, night in enumerate(nights):
        observation_count += connection.execute(query, (night,)).fetchone()[0]
        if observation_count > MAX_COPIED_OBSERVATIONS and index >= MIN_COPIED_NIGHTS:
            return set(nights[index:])
    return set()


def _get_file_size(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:
        return 0
