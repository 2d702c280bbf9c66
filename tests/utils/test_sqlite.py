import sqlite3
from contextlib import closing

import pytest

from trapd.errors import TrapdError
from trapd.utils.sqlite import (
    connect,
    get_schema_version,
    is_corruption_error,
    migrate,
    read_state,
    write_state,
)

MIGRATIONS = ["CREATE TABLE notes (name TEXT PRIMARY KEY, value TEXT NOT NULL);", "CREATE TABLE extra (id);"]


@pytest.fixture
def database_path(tmp_path):
    """A database at schema version 3, which the first of `MIGRATIONS` creates."""
    path = tmp_path / "test.sqlite"
    migrate(path, MIGRATIONS[:1], first_version=3)
    return path


def test_migrate_applies_only_pending_scripts(database_path):
    migrate(database_path, MIGRATIONS, first_version=3)
    with closing(connect(database_path)) as connection:
        assert get_schema_version(connection) == 4
        assert connection.execute("SELECT * FROM extra").fetchall() == []


def test_migrate_rolls_back_failed_script(database_path):
    with pytest.raises(sqlite3.OperationalError):
        migrate(database_path, [MIGRATIONS[0], MIGRATIONS[1] + " INVALID;"], first_version=3)
    migrate(database_path, MIGRATIONS, first_version=3)


@pytest.mark.parametrize("first_version", [1, 4], ids=["database too new", "database too old"])
def test_migrate_rejects_unsupported_version(database_path, first_version):
    with pytest.raises(TrapdError, match=r"version (is )?3\b"):
        migrate(database_path, MIGRATIONS, first_version)


def test_connect_does_not_create_missing_file(tmp_path):
    with pytest.raises(sqlite3.OperationalError) as error:
        connect(tmp_path / "missing.sqlite")
    assert not is_corruption_error(error.value)


def test_connect_reports_invalid_file_as_corruption(tmp_path):
    (tmp_path / "invalid.sqlite").write_bytes(b"x" * 4096)
    with pytest.raises(sqlite3.DatabaseError) as error:
        connect(tmp_path / "invalid.sqlite")
    assert is_corruption_error(error.value)


def test_state_round_trip_and_default(database_path):
    with closing(connect(database_path)) as connection:
        assert read_state(connection, "key", default=0) == 0
        write_state(connection, "key", {"values": [1, None]})
        assert read_state(connection, "key") == {"values": [1, None]}


def test_state_write_skips_unchanged_value(database_path):
    with closing(connect(database_path)) as connection:
        write_state(connection, "key", 1)
        write_state(connection, "key", 1)
        assert connection.total_changes == 1
