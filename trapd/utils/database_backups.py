"""Copies of a SQLite database, for both station and office."""

import itertools
import sqlite3
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

from trapd.utils.filesystem import replace_atomically

BACKUP_DIRECTORY = "backups"

# Raises sqlite3.DatabaseError if the database is corrupt.
IntegrityCheck = Callable[[sqlite3.Connection], None]


class BackupPaths(NamedTuple):
    latest: Path
    previous: Path


def get_backup_paths(state_dir: Path) -> BackupPaths:
    directory = state_dir / BACKUP_DIRECTORY
    return BackupPaths(directory / "latest.sqlite", directory / "previous.sqlite")


def list_database_files(name: str) -> tuple[str, ...]:
    """Return the files that must move together. A leftover WAL would corrupt the database's replacement."""
    return f"{name}-wal", f"{name}-shm", name


def copy_database(connection: sqlite3.Connection, path: Path, check_integrity: IntegrityCheck) -> None:
    """Write a consistent single-file copy to `path`, and check it. Another process may write meanwhile."""
    with closing(sqlite3.connect(path)) as target:
        target.execute("PRAGMA journal_mode = OFF")
        connection.backup(target)
        target.execute("PRAGMA journal_mode = DELETE")
        check_integrity(target)


def write_rotating_backup(
    connection: sqlite3.Connection, state_dir: Path, check_integrity: IntegrityCheck
) -> None:
    """Write the latest backup. The one before it becomes the previous, unless the check fails."""
    paths = get_backup_paths(state_dir)
    with replace_atomically(paths.latest) as temp_path:
        copy_database(connection, temp_path, check_integrity)
        if paths.latest.exists():
            paths.latest.replace(paths.previous)


def move_to_new_directory(state_dir: Path, prefix: str, names: Iterable[str]) -> Path:
    """Move those of `names` that exist to the first unused `<prefix>-N` directory, and return it."""
    candidates = (state_dir / f"{prefix}-{number}" for number in itertools.count(1))
    directory = next(path for path in candidates if not path.exists())
    directory.mkdir()
    for name in names:
        with suppress(FileNotFoundError):
            (state_dir / name).rename(directory / name)
    return directory
