"""SQLite connections, schema migrations and key-value state, for both station and office."""

import json
import re
import sqlite3
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from trapd.errors import TrapdError

BUSY_TIMEOUT_S = 60
# SQLite's own message for SQLITE_CORRUPT.
CORRUPTION_MESSAGE = "database disk image is malformed"
# Other OperationalErrors may be caused by a corrupt value or schema.
_DISK_ERROR_PATTERN = re.compile("disk is full|disk I/O|readonly|unable to open|locked|locking protocol")


def connect(
    path: Path, create: bool = False, factory: type[sqlite3.Connection] = sqlite3.Connection
) -> sqlite3.Connection:
    """Open a connection with durable commits and enforced foreign keys."""
    mode = "rwc" if create else "rw"
    uri = f"{path.absolute().as_uri()}?mode={mode}"
    connection = sqlite3.connect(uri, timeout=BUSY_TIMEOUT_S, factory=factory, uri=True)
    try:
        # With NORMAL, a power loss could roll back the last commits.
        connection.execute("PRAGMA synchronous = FULL")
        connection.execute("PRAGMA foreign_keys = ON")
    except (sqlite3.Error, UnicodeDecodeError) as error:
        connection.close()
        # SQLite's error message quotes the corrupt schema, which Python may fail to decode.
        if isinstance(error, UnicodeDecodeError) or "unsupported file format" in str(error):
            raise sqlite3.DatabaseError(CORRUPTION_MESSAGE) from error
        raise
    return connection


def migrate(
    path: Path,
    migrations: Sequence[str],
    first_version: int = 1,
    finish: Callable[[sqlite3.Connection], None] | None = None,
) -> None:
    """Create the database or upgrade its schema. The caller must hold the lock on the state directory.

    `migrations[0]` creates schema `first_version` in an empty database, and each later script adds 1.
    If any script is run, `finish` is called after the last one. All is one transaction.
    """
    latest_version = first_version + len(migrations) - 1
    with closing(connect(path, create=True)) as connection:
        current_version = get_schema_version(connection)
        if current_version > latest_version:
            raise TrapdError(
                f"{path} was written by a newer trapd: its schema version is {current_version}, "
                f"and the latest supported is {latest_version}. Upgrade trapd."
            )
        if 0 < current_version < first_version:
            raise TrapdError(
                f"{path} has schema version {current_version}, and the oldest supported is {first_version}. "
                "Move the state directory aside."
            )
        connection.execute("PRAGMA journal_mode = WAL")
        if scripts := migrations[max(current_version - first_version + 1, 0) :]:
            connection.executescript(f"BEGIN; {''.join(scripts)} PRAGMA user_version = {latest_version};")
            if finish:
                finish(connection)
            connection.commit()


def get_schema_version(connection: sqlite3.Connection) -> int:
    return int(connection.execute("PRAGMA user_version").fetchone()[0])


def is_corruption_error(error: BaseException) -> bool:
    """Return whether `error` reports a corrupt file.

    A full, read-only or failing disk raises a subclass of `DatabaseError`, and leaves the file intact.
    """
    return type(error) is sqlite3.DatabaseError


def is_disk_error(error: BaseException) -> bool:
    """Return whether `error` is one that a full, read-only, busy or failing disk causes."""
    if isinstance(error, sqlite3.OperationalError):
        return bool(_DISK_ERROR_PATTERN.search(str(error)))
    return isinstance(error, OSError)


def read_state(connection: sqlite3.Connection, key: str, default: Any = None) -> Any:
    """Return the JSON value of `key` in the key-value table, or `default` if it has none."""
    row = connection.execute("SELECT value FROM notes WHERE name = ?", (key,)).fetchone()
    return json.loads(row[0]) if row else default


def write_state(connection: sqlite3.Connection, key: str, value: object) -> None:
    """Store `value` as JSON under `key`. An unchanged value is not written, to limit flash wear."""
    if read_state(connection, key) != value:
        connection.execute("REPLACE INTO notes (name, value) VALUES (?, ?)", (key, json.dumps(value)))
