"""Connections to the station's SQLite database, and its migration."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from threading import RLock

from trapd.errors import TrapdError
from trapd.station.db import state
from trapd.station.db.checksums import ChecksumConnection, rebuild_checksums
from trapd.station.db.integrity import (
    SCHEMA_VERSION_NOTE,
    check_header,
    check_integrity,
    check_schema_version,
)
from trapd.station.db.migrations import (
    FIRST_CHECKSUM_VERSION,
    FIRST_SCHEMA_VERSION,
    MIGRATIONS,
    SCHEMA_VERSION,
)
from trapd.utils.filesystem import lock_state_directory
from trapd.utils.sqlite import (
    CORRUPTION_MESSAGE,
    connect,
    get_schema_version,
    is_corruption_error,
    is_disk_error,
    migrate,
    write_state,
)

DATABASE_FILE = "trapd.sqlite"
# What a snapshot verifies: the results. A page makes too many queries to verify every table for each.
_RESULT_TABLES = ("nights", "alerts")


class Database:
    """Opens one connection per operation, so that a restored file or a repaired disk is used at once."""

    def __init__(self, state_dir: Path) -> None:
        self.state_dir = state_dir
        self.path = state_dir / DATABASE_FILE
        self.lock = RLock()
        # The error that any thread met, by the file's inode, since a recovery replaces the file.
        self._corruption_errors: dict[int, str] = {}

    @contextmanager
    def connect(self, is_writable: bool = True) -> Iterator[sqlite3.Connection]:
        """Yield a connection, and hold `lock` meanwhile. The caller commits.

        A writable one takes far longer to open, since it creates the checksum triggers.
        Once any connection has met corruption, this raises that error, so that the writer recovers.
        """
        with self.lock:
            inode = self.require_file()
            if inode in self._corruption_errors:
                raise sqlite3.DatabaseError(self._corruption_errors[inode])
            self._corruption_errors.clear()
            with (
                self._record_corruption(inode),
                closing(open_connection(self.path, is_writable)) as connection,
            ):
                yield connection
                connection.verify_read_tables()

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        """Yield a writable connection, which commits unless the block raises."""
        with self.connect() as connection, connection:
            yield connection

    @contextmanager
    def read_snapshot(self) -> Iterator[sqlite3.Connection]:
        """Yield a read-only connection to one consistent snapshot. It never blocks a writer."""
        with (
            self._record_corruption(self.require_file()),
            closing(open_connection(self.path, is_writable=False)) as connection,
        ):
            connection.execute("BEGIN")
            try:
                yield connection
            except Exception:
                # A corrupt value can raise any type of exception in the code that decodes it.
                connection.verify_read_tables()
                raise
            connection.verify_read_tables(_RESULT_TABLES)

    @contextmanager
    def detect_corruption(self) -> Iterator[None]:
        """Replace an error in the block with a corruption error, if the integrity check fails."""
        try:
            yield
        except Exception as error:
            if isinstance(error, sqlite3.OperationalError) and "readonly" in str(error):
                check_header(self.path)
            if not is_disk_error(error) and not is_corruption_error(error):
                self.require_file()
                with self.lock, closing(connect(self.path)) as connection:
                    check_integrity(connection)
            raise

    def require_file(self) -> int:
        """Return the file's inode.

        Raise a corruption error if the file is missing or empty, which SQLite treats as a new database.
        """
        try:
            status = self.path.stat()
        except FileNotFoundError:
            status = None
        except OSError as error:
            raise sqlite3.OperationalError(error.strerror) from error
        if not status or not status.st_size:
            raise sqlite3.DatabaseError("the file is missing or empty")
        return status.st_ino

    @contextmanager
    def _record_corruption(self, inode: int) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            # Python reports invalid UTF-8 as an OperationalError, like a failing disk.
            if str(error).startswith("Could not decode"):
                self._corruption_errors[inode] = CORRUPTION_MESSAGE
                raise sqlite3.DatabaseError(CORRUPTION_MESSAGE) from error
            if is_corruption_error(error):
                self._corruption_errors[inode] = str(error)
            raise


def open_connection(path: Path, is_writable: bool = True) -> ChecksumConnection:
    """Open a station database. At the current schema version, its checksums are verified and updated."""
    connection = connect(path, factory=ChecksumConnection)
    assert isinstance(connection, ChecksumConnection)
    try:
        check_schema_version(connection)
        if get_schema_version(connection) == SCHEMA_VERSION:
            if is_writable:
                connection.enable_updates()
            connection.enable_verification()
        connection.execute(f"PRAGMA query_only = {not is_writable}")
    except BaseException:
        connection.close()
        raise
    return connection


def migrate_database(path: Path) -> None:
    """Create the database, or upgrade it to `SCHEMA_VERSION`. The caller holds the state directory's lock."""
    with closing(connect(path, create=True)) as connection:
        version = get_schema_version(connection)
        if version != SCHEMA_VERSION:
            # Otherwise a corrupt row would get a valid checksum.
            check_integrity(connection)
    migrate(path, MIGRATIONS, FIRST_SCHEMA_VERSION, partial(_finish_migration, previous_version=version))


def find_database(state_dir: Path) -> Database:
    """Return the database in `state_dir` without opening it. Raise TrapdError if there is none."""
    database = Database(state_dir)
    if not database.path.exists():
        raise TrapdError(f"{state_dir} contains no {DATABASE_FILE} yet. Check [station] state_dir.")
    return database


def open_database(state_dir: Path) -> Database:
    """Return the existing database at the current schema version, whether or not the daemon is running."""
    database = find_database(state_dir)
    with database.read_snapshot() as connection:
        version = get_schema_version(connection)
    if version != SCHEMA_VERSION:
        with lock_state_directory(state_dir):
            migrate_database(database.path)
    return database


def _finish_migration(connection: sqlite3.Connection, previous_version: int) -> None:
    if previous_version < FIRST_CHECKSUM_VERSION:
        state.renew_database_identity(connection, "upgraded" if previous_version else "new", parent_id=None)
    write_state(connection, SCHEMA_VERSION_NOTE, SCHEMA_VERSION)
    rebuild_checksums(connection)
