"""Reads the structure of a database, and the structure that each schema version must have."""

import sqlite3
from contextlib import closing
from functools import cache
from typing import NamedTuple

from trapd.station.db.migrations import FIRST_SCHEMA_VERSION, MIGRATIONS

_SELECT_COLUMNS = """
    SELECT tables.name, columns.name, columns.type, columns."notnull", columns.dflt_value, columns.pk,
        parents."table", parents."to"
    FROM sqlite_master AS tables JOIN pragma_table_info(tables.name) AS columns
    LEFT JOIN pragma_foreign_key_list(tables.name) AS parents ON parents."from" = columns.name
    WHERE tables.type = 'table' ORDER BY tables.name, columns.cid
"""
_SELECT_INDEXES = """
    SELECT tables.name, indexes."unique", columns.seqno, columns.name
    FROM sqlite_master AS tables JOIN pragma_index_list(tables.name) AS indexes
    JOIN pragma_index_info(indexes.name) AS columns WHERE tables.type = 'table'
"""


class Column(NamedTuple):
    table: str
    name: str
    type: str
    is_required: bool
    default: str | None
    primary_key_index: int
    parent_table: str | None
    parent_column: str | None


class Schema(NamedTuple):
    # By table, and within a table in order of definition.
    columns: tuple[Column, ...]
    indexed_columns: frozenset[tuple[object, ...]]

    def contains(self, other: "Schema") -> bool:
        return set(self.columns) >= set(other.columns) and self.indexed_columns >= other.indexed_columns


def read_schema(connection: sqlite3.Connection) -> Schema:
    columns = tuple(map(Column._make, connection.execute(_SELECT_COLUMNS)))
    return Schema(columns, frozenset(connection.execute(_SELECT_INDEXES)))


@cache
def get_expected_schema(version: int) -> Schema:
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.executescript("".join(MIGRATIONS[: version - FIRST_SCHEMA_VERSION + 1]))
        return read_schema(connection)
