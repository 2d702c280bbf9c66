"""Daily backups of the database, and recovery from corruption."""

import shutil
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

from trapd.station.db import state
from trapd.station.db.database import DATABASE_FILE, Database, migrate_database, open_connection
from trapd.station.db.integrity import check_header, check_integrity
from trapd.station.db.journal import Journal
from trapd.station.db.migrations import FIRST_CHECKSUM_VERSION, FIRST_SCHEMA_VERSION, SCHEMA_VERSION
from trapd.utils.database_backups import (
    get_backup_paths,
    list_database_files,
    move_to_new_directory,
    write_rotating_backup,
)
from trapd.utils.filesystem import delete_stale_temp_directories, replace_atomically
from trapd.utils.sqlite import connect, get_schema_version, is_corruption_error

DATABASE_FILES = list_database_files(DATABASE_FILE)
# In a larger file, the startup check skips the large tables. They are verified when read, and at each backup.
MAX_FULL_STARTUP_CHECK_BYTES = 20_000_000


def rotate_backups(database: Database) -> None:
    """Write a new backup, and delete the journal entries that both backups contain."""
    paths = get_backup_paths(database.state_dir)
    with database.connect() as connection:
        write_rotating_backup(connection, database.state_dir, check_integrity)
    with suppress(sqlite3.Error), closing(connect(paths.previous)) as connection:
        # A corrupt position could delete entries that the new backup needs.
        check_integrity(connection, include_partitioned=False)
        Journal(database.state_dir).delete_through(state.load_journal_position(connection))


def initialize_database(database: Database) -> None:
    """Create or migrate the database, and check it.

    A missing or empty file counts as corruption if a backup or a pruned journal shows that it is not new.
    """
    # A killed restore leaves one.
    delete_stale_temp_directories(database.state_dir)
    with database.lock:
        has_backup = any(path.exists() for path in get_backup_paths(database.state_dir))
        if has_backup or min(Journal(database.state_dir).list_positions(), default=1) > 1:
            database.require_file()
        migrate_database(database.path)
        is_small = database.path.stat().st_size <= MAX_FULL_STARTUP_CHECK_BYTES
        with closing(connect(database.path)) as connection:
            check_integrity(connection, include_partitioned=is_small)


def recover_database(database: Database) -> Path:
    """Replace the database with the latest valid backup, if any. Return the corrupt file's new directory."""
    with database.lock:
        directory = move_to_new_directory(database.state_dir, "damaged", DATABASE_FILES)
        backup_path = next(filter(_is_valid_backup, get_backup_paths(database.state_dir)), None)
        is_history_lost = not backup_path and Journal(database.state_dir).list_positions()[:1] != [1]
        with replace_atomically(database.path) as temp_path:
            if backup_path:
                shutil.copyfile(backup_path, temp_path)
            branch_database(temp_path, "recovered", is_history_lost)
    return directory


def branch_database(path: Path, origin: state.DatabaseOrigin, is_history_lost: bool = False) -> None:
    """Migrate the copy of a backup at `path`, or create a database there, and give it a new identity."""
    # An interrupted attempt may have left these.
    for suffix in ("-wal", "-shm", "-journal"):
        path.with_name(path.name + suffix).unlink(missing_ok=True)
    with closing(connect(path, create=True)) as connection:
        has_identity = get_schema_version(connection) >= FIRST_CHECKSUM_VERSION
    migrate_database(path)
    with closing(open_connection(path)) as connection:
        with connection:
            parent_id = state.load_database_identity(connection).id if has_identity else None
            state.renew_database_identity(connection, origin, parent_id)
            if is_history_lost:
                state.mark_history_lost(connection)
        # The caller renames the file without its WAL. Unlike closing, this reports a full disk.
        connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")


def _is_valid_backup(path: Path) -> bool:
    if not path.exists():
        return False
    try:
        check_header(path)
        with closing(connect(path)) as connection:
            check_integrity(connection)
            return FIRST_SCHEMA_VERSION <= get_schema_version(connection) <= SCHEMA_VERSION
    except sqlite3.DatabaseError as error:
        if is_corruption_error(error):
            return False
        raise
