"""The integrity check of a whole database: its pages, its schema, and its values."""

import json
import sqlite3
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from trapd.core.tracking import TrackerState
from trapd.mqtt.messages import AlertMessage, NightMessage
from trapd.station.db import checksums
from trapd.station.db.migrations import FIRST_CHECKSUM_VERSION, FIRST_SCHEMA_VERSION, SCHEMA_VERSION
from trapd.station.db.schema import get_expected_schema, read_schema
from trapd.station.db.serialization import decode_geometry, decode_model
from trapd.utils.sqlite import CORRUPTION_MESSAGE, get_schema_version, is_disk_error, read_state

# The note that repeats `user_version`, which is in the file's header and has no checksum.
SCHEMA_VERSION_NOTE = "schema_version"
# SQLite treats a file as read-only if this byte of its header exceeds the maximum.
_WRITE_VERSION_OFFSET = 18
_MAX_WRITE_VERSION = 2


def _decode_plan(text: str) -> object:
    plan = json.loads(text)
    return plan["kind"], plan["spans_s"], plan["interval_s"]


# A decoder for each structured column of release 0.1.0, which stored no checksums.
_UNCHECKSUMMED_DECODERS: dict[tuple[str, str], Callable[[Any], object]] = {
    ("nights", "plan"): _decode_plan,
    ("nights", "message"): NightMessage.from_json,
    ("nights", "plate"): TrackerState.from_bytes,
    ("alerts", "message"): AlertMessage.from_json,
    ("notes", "value"): json.loads,
    ("models", "facts"): lambda text: decode_model(json.loads(text)),
    ("sweeps", "geometry"): lambda text: decode_geometry(json.loads(text)),
    ("audits", "strata"): json.loads,
    ("audits", "drawn"): json.loads,
    ("audits", "confusion"): json.loads,
}
_SELECT_UNKNOWN_LABEL = """
    SELECT 1 FROM insects WHERE NOT marked AND coalesce(recounted_label, label)
        NOT IN (SELECT key FROM models, json_each(facts, '$.groups'))
"""


def check_integrity(connection: sqlite3.Connection, include_partitioned: bool = True) -> None:
    """Raise the error that SQLite raises for corruption, if any page, column or value is invalid.

    Without `include_partitioned`, the large tables, which are verified as they are read, are skipped.
    """
    try:
        version = get_schema_version(connection)
        check_schema_version(connection)
        if not FIRST_SCHEMA_VERSION <= version <= SCHEMA_VERSION:
            return
        _require(read_schema(connection).contains(get_expected_schema(version)))
        if version < FIRST_CHECKSUM_VERSION:
            _check_pages(connection)
            _validate_values(connection, version)
        else:
            _verify_tables(connection, version, include_partitioned)
    except (sqlite3.OperationalError, sqlite3.DataError, UnicodeDecodeError) as error:
        if is_disk_error(error):
            raise
        raise sqlite3.DatabaseError(CORRUPTION_MESSAGE) from error


def check_schema_version(connection: sqlite3.Connection) -> None:
    """Raise a corruption error if a flipped bit, and not another release, has changed the schema version."""
    changed_bits = (get_schema_version(connection) ^ SCHEMA_VERSION) & 0xFFFFFFFF
    if changed_bits.bit_count() == 1:
        # A new file has no tables yet.
        with suppress(sqlite3.OperationalError, ValueError):
            _require(read_state(connection, SCHEMA_VERSION_NOTE) != SCHEMA_VERSION)


def check_header(path: Path) -> None:
    """Raise a corruption error if the header makes the file read-only, which no other check reports."""
    with path.open("rb") as file:
        file.seek(_WRITE_VERSION_OFFSET)
        _require(int.from_bytes(file.read(1), "big") <= _MAX_WRITE_VERSION)


def _verify_tables(connection: sqlite3.Connection, version: int, include_partitioned: bool) -> None:
    if include_partitioned:
        _check_pages(connection)
    for table in checksums.list_tables(version):
        if not include_partitioned:
            if table in checksums.PARTITION_COLUMNS:
                continue
            _check_pages(connection, table)
        checksums.verify_table(connection, table, version)


def _check_pages(connection: sqlite3.Connection, table: str | None = None) -> None:
    """Check `table` and its indexes, or else the whole file up to its first error."""
    _require(connection.execute(f"PRAGMA main.integrity_check({table or 1})").fetchone() == ("ok",))


def _validate_values(connection: sqlite3.Connection, version: int) -> None:
    """Decode every value. A changed digit passes this check."""
    _require(not connection.execute(_SELECT_UNKNOWN_LABEL).fetchone())
    for column in get_expected_schema(version).columns:
        decode = _UNCHECKSUMMED_DECODERS.get((column.table, column.name))
        if not decode and column.type != "TEXT":
            continue
        selection = f'"{column.name}"' if decode else f'DISTINCT "{column.name}"'
        query = f'SELECT {selection} FROM {column.table} WHERE "{column.name}" NOT NULL'
        for (value,) in connection.execute(query):
            _require(column.type != "TEXT" or isinstance(value, str))
            try:
                if decode:
                    decode(value)
            except MemoryError:
                raise
            except Exception as error:
                raise sqlite3.DatabaseError(f"invalid value in {column.table}.{column.name}") from error


def _require(is_valid: bool) -> None:
    if not is_valid:
        raise sqlite3.DatabaseError(CORRUPTION_MESSAGE)
