"""Checks the office's database, and replaces a lost one with its latest daily backup."""

import logging
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from trapd.utils.database_backups import get_backup_paths, list_database_files, move_to_new_directory
from trapd.utils.filesystem import replace_atomically
from trapd.utils.sqlite import (
    CORRUPTION_MESSAGE,
    connect,
    get_schema_version,
    is_corruption_error,
    write_state,
)

log = logging.getLogger(__name__)
# The state key for the time of the backup that replaced the database, until that is reported.
RECOVERED_BACKUP_KEY = "recovered_backup_s"
_CHECK_REQUEST_SUFFIX = ".check"


def check_integrity(connection: sqlite3.Connection) -> None:
    """Raise the error that SQLite raises for corruption, unless this is an intact office database."""
    query = "SELECT 1 FROM sqlite_master WHERE name = 'night_messages'"
    try:
        is_office = get_schema_version(connection) > 0 and connection.execute(query).fetchone()
        is_valid = is_office and connection.execute("PRAGMA integrity_check(1)").fetchone() == ("ok",)
    except UnicodeDecodeError:
        is_valid = False
    if not is_valid:
        raise sqlite3.DatabaseError(CORRUPTION_MESSAGE)


@contextmanager
def request_check_on_corruption(path: Path) -> Iterator[None]:
    """Leave a marker file if the block meets a corrupt page, which opening the database would not find."""
    try:
        yield
    except sqlite3.DatabaseError as error:
        if is_corruption_error(error):
            path.with_suffix(_CHECK_REQUEST_SUFFIX).touch()
        raise


def check_if_requested(path: Path) -> None:
    """Run `check_integrity` if there is a marker file. It reads the whole database."""
    marker_path = path.with_suffix(_CHECK_REQUEST_SUFFIX)
    if marker_path.exists():
        with closing(connect(path)) as connection:
            check_integrity(connection)
        marker_path.unlink()


def find_valid_backup(state_dir: Path) -> Path | None:
    """Return the latest daily backup that passes the integrity check."""
    for path in get_backup_paths(state_dir):
        try:
            if path.exists():
                with closing(connect(path)) as connection:
                    check_integrity(connection)
                return path
        except sqlite3.DatabaseError as error:
            if not is_corruption_error(error):
                raise
    return None


def recover_database(path: Path) -> bool:
    """Replace the missing or corrupt database at `path` with a backup, and return whether there is one."""
    backup_path = find_valid_backup(path.parent)
    if backup_path is None:
        return False
    with replace_atomically(path) as temp_path:
        shutil.copyfile(backup_path, temp_path)
        with closing(connect(temp_path)) as connection, connection:
            write_state(connection, RECOVERED_BACKUP_KEY, backup_path.stat().st_mtime)
        names = [name for name in list_database_files(path.name) if path.with_name(name).exists()]
        if names:
            log.error(
                "Moved the corrupt database to %s", move_to_new_directory(path.parent, "damaged", names)
            )
    log.error(
        "Recovered %s from %s. The stations resend their nights; repeat later manual counts, reviews, "
        "imports and changes of logins.",
        path,
        backup_path,
    )
    return True
