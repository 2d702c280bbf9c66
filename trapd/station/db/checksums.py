"""Checksums of the stored rows. SQLite checks the structure of its file, but not the values in it.

The `checksums` table holds the sum of the CRC-32 of each table's rows. Triggers add the CRC of each new
row, and subtract that of each old row as it was read. So a mismatch outlasts any update or deletion of the
corrupt row, and a lost row causes one too. The triggers are temporary: plain SQLite can open the file.
"""

import marshal
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from itertools import groupby, repeat
from operator import itemgetter
from types import TracebackType
from typing import Any, Literal, NamedTuple
from zlib import crc32

from trapd.station.db.migrations import SCHEMA_VERSION
from trapd.station.db.schema import Column, get_expected_schema

# These tables are too large to verify whole at each use. Each has a sum for each value of this column, and
# the code that reads it calls `verify_partition`.
PARTITION_COLUMNS = {
    "insects": "sweep",
    "frames": "sweep_id",
    "crops": "key",
    "outbox": "number",
    "office_reviews": "id",
    "source_files": "night",
}
# The key of a table that has one sum.
_WHOLE_TABLE_KEY = 0
_UNCHECKED_TABLES = ("checksums", "sqlite_sequence")
# This format has exact floats and distinct types, and unlike later ones is independent of object identity.
_MARSHAL_VERSION = 2


class _Table(NamedTuple):
    name: str
    columns: list[Column]

    def format_key(self, prefix: str = "") -> str:
        column = PARTITION_COLUMNS.get(self.name)
        return f'{prefix}"{column}"' if column else str(_WHOLE_TABLE_KEY)

    def format_values(self, prefix: str = "") -> str:
        # SQLite stores -0.0 as 0, but a trigger may see the sign. Adding 0.0 removes it.
        return ", ".join(
            f'{prefix}"{column.name}"' + (" + 0.0" if column.type == "REAL" else "")
            for column in self.columns
        )


class ChecksumConnection(sqlite3.Connection):
    """Verifies the tables that were read before it commits, so that nothing is derived from a corrupt row."""

    has_checksums = False
    _read_tables: set[str]

    def enable_verification(self) -> None:
        """Start to record the tables that are read. The database must have the current schema."""
        self.has_checksums = True
        self._read_tables = set()
        # This also expires the cached statements, which would otherwise not be recorded again.
        self.set_authorizer(self._record_read)

    def enable_updates(self) -> None:
        """Create the triggers that update the checksums. Without them, a write counts as corruption."""
        self.create_function("row_checksum", -1, compute_row_checksum, deterministic=True)
        self.executescript(_build_trigger_script())

    def verify_read_tables(self, among: Iterable[str] | None = None) -> None:
        """Raise a corruption error if a table that was read since the last call has a wrong checksum."""
        if not self.has_checksums:
            return
        tables = _get_tables(SCHEMA_VERSION)
        names = self._read_tables.intersection(among or tables) - PARTITION_COLUMNS.keys()
        for name in sorted(names):
            # A corrupt index can hide a valid row from a query.
            if self.execute(f"PRAGMA main.integrity_check({name})").fetchone() != ("ok",):
                raise sqlite3.DatabaseError(f"table {name} or one of its indexes is malformed")
            _verify_table(self, tables[name])
        self.enable_verification()

    def commit(self) -> None:
        if self.in_transaction:
            try:
                self.verify_read_tables()
            except BaseException:
                self.rollback()
                raise
        super().commit()

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> Literal[False]:
        # The base class would commit without calling `commit`.
        try:
            if error_type is None:
                self.commit()
        finally:
            self.rollback()
        return False

    def _record_read(self, action: int, table: str | None, *_: str | None) -> int:
        if action == sqlite3.SQLITE_READ and table:
            self._read_tables.add(table)
        return sqlite3.SQLITE_OK


def compute_row_checksum(*values: int | float | str | bytes | None) -> int:
    return crc32(marshal.dumps(values, _MARSHAL_VERSION))


def verify_reads(connection: sqlite3.Connection) -> None:
    """Verify the tables that were read, before a value is used for something that no rollback undoes."""
    if isinstance(connection, ChecksumConnection):
        connection.verify_read_tables()


def verify_partition(connection: sqlite3.Connection, table_name: str, key: int | str) -> None:
    """Raise a corruption error if the rows with `key` in their partition column have a wrong checksum."""
    if not isinstance(connection, ChecksumConnection) or not connection.has_checksums:
        return
    table = _get_tables(SCHEMA_VERSION)[table_name]
    with _hold_snapshot(connection):
        query = f"SELECT {table.format_values()} FROM {table.name} WHERE {table.format_key()} = ?"
        actual = _sum_checksums(connection.execute(query, (key,)))
        query = "SELECT total FROM checksums WHERE table_name = ? AND key = ?"
        (expected,) = connection.execute(query, (table.name, key)).fetchone() or (0,)
    if actual != expected:
        raise sqlite3.DatabaseError(f"wrong checksum in table {table.name}, at {key}")


def list_tables(version: int) -> list[str]:
    """Return the names of the tables that have checksums in schema `version`."""
    return list(_get_tables(version))


def verify_table(connection: sqlite3.Connection, table_name: str, version: int) -> None:
    _verify_table(connection, _get_tables(version)[table_name])


def rebuild_checksums(connection: sqlite3.Connection) -> None:
    """Compute every checksum in the caller's transaction. Only a migration of a checked database may."""
    connection.execute("DELETE FROM checksums")
    for table in _get_tables(SCHEMA_VERSION).values():
        rows = [(table.name, key, total) for key, total in _compute_totals(connection, table).items()]
        connection.executemany("INSERT INTO checksums (table_name, key, total) VALUES (?, ?, ?)", rows)


def _verify_table(connection: sqlite3.Connection, table: _Table) -> None:
    with _hold_snapshot(connection):
        query = "SELECT key, total FROM checksums WHERE table_name = ?"
        is_valid = dict(connection.execute(query, (table.name,))) == _compute_totals(connection, table)
    if not is_valid:
        raise sqlite3.DatabaseError(f"wrong checksum in table {table.name}")


def _compute_totals(connection: sqlite3.Connection, table: _Table) -> dict[object, int]:
    """Return the sums by key. As in the `checksums` table, a sum of 0 is left out."""
    query = f"SELECT {table.format_values()} FROM {table.name}"
    groups: Iterable[tuple[object, Iterable[Any]]]
    if key_column := PARTITION_COLUMNS.get(table.name):
        key_index = [column.name for column in table.columns].index(key_column)
        groups = groupby(connection.execute(f"{query} ORDER BY {table.format_key()}"), itemgetter(key_index))
    else:
        groups = [(_WHOLE_TABLE_KEY, connection.execute(query))]
    return {key: total for key, rows in groups if (total := _sum_checksums(rows))}


def _sum_checksums(rows: Iterable[Any]) -> int:
    """Return the sum of `compute_row_checksum` over `rows`, without a Python call for each."""
    return sum(map(crc32, map(marshal.dumps, rows, repeat(_MARSHAL_VERSION))))


@contextmanager
def _hold_snapshot(connection: sqlite3.Connection) -> Iterator[None]:
    """Hide other connections' commits from the block, inside or outside a transaction."""
    if connection.in_transaction:
        yield
        return
    connection.execute("BEGIN")
    try:
        yield
    finally:
        # In Python 3.10, `rollback` would reset the caller's cursors.
        if connection.in_transaction:
            connection.execute("END")


@cache
def _get_tables(version: int) -> dict[str, _Table]:
    groups = groupby(get_expected_schema(version).columns, lambda column: column.table)
    return {name: _Table(name, list(columns)) for name, columns in groups if name not in _UNCHECKED_TABLES}


@cache
def _build_trigger_script() -> str:
    # A REPLACE fires the delete trigger only with `recursive_triggers`. A full disk has no temporary files.
    statements = ["PRAGMA recursive_triggers = ON; PRAGMA temp_store = MEMORY; BEGIN;"]
    for table in _get_tables(SCHEMA_VERSION).values():
        add = _format_update(table, "+", "new.")
        subtract = _format_update(table, "-", "old.") + (
            f"DELETE FROM checksums WHERE table_name = '{table.name}' "
            f"AND key = +{table.format_key('old.')} AND total = 0;"
        )
        for event, body in (("INSERT", add), ("UPDATE", subtract + add), ("DELETE", subtract)):
            statements.append(
                f"CREATE TEMP TRIGGER {table.name}_{event} AFTER {event} ON {table.name} BEGIN {body} END;"
            )
    return "\n".join([*statements, "COMMIT;"])


def _format_update(table: _Table, sign: str, row_prefix: str) -> str:
    checksum = f"{sign}row_checksum({table.format_values(row_prefix)})"
    return (
        f"INSERT INTO checksums VALUES ('{table.name}', {table.format_key(row_prefix)}, {checksum}) "
        "ON CONFLICT (table_name, key) DO UPDATE SET total = total + excluded.total;"
    )
