"""The zip file of `trapd backup`: a database, a config without its secrets, and any other files."""

import shutil
import sqlite3
import struct
import sys
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from trapd.errors import TrapdError
from trapd.utils.database_backups import IntegrityCheck, copy_database
from trapd.utils.filesystem import create_temp_directory, rename_durably
from trapd.utils.size_limits import check_member_sizes
from trapd.utils.sqlite import is_disk_error

DATABASE_SIGNATURE = b"SQLite format 3\0"
# The start of a SQLite file: its signature, its page size (1 for 65,536) and its page count.
_DATABASE_HEADER = struct.Struct(">16sH10xI")


class ArchiveFormat(NamedTuple):
    """What distinguishes a station's backup from an office's."""

    database_member: str
    config_member: str
    # Returns the size limit of a member other than the database.
    get_max_bytes: Callable[[str], int]
    check_integrity: IntegrityCheck


class RestoreResult(NamedTuple):
    # The sweeps of a station, or the stations of an office.
    record_count: int
    # The directory to which the previous state was moved, if there was any.
    replaced_directory: Path | None


@contextmanager
def create_archive(
    path: Path,
    archive_format: ArchiveFormat,
    source: AbstractContextManager[sqlite3.Connection],
    config_text: str,
) -> Iterator[tuple[zipfile.ZipFile, sqlite3.Connection]]:
    """Yield the archive, for further members, and the database's copy. `path` appears only on success."""
    with create_temp_directory(path.parent) as temp_directory:
        copy_path = temp_directory / archive_format.database_member
        temp_path = temp_directory / "backup.zip"
        with source as connection:
            copy_database(connection, copy_path, archive_format.check_integrity)
        temp_path.touch(0o600)
        with (
            zipfile.ZipFile(
                temp_path, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False
            ) as archive,
            closing(sqlite3.connect(copy_path)) as copy,
        ):
            archive.write(copy_path, archive_format.database_member)
            archive.writestr(archive_format.config_member, config_text)
            yield archive, copy
        rename_durably(temp_path, path)


@contextmanager
def open_archive(path: Path, archive_format: ArchiveFormat) -> Iterator[zipfile.ZipFile]:
    def get_max_bytes(name: str) -> int:
        # The database's own header and the free space limit it.
        return sys.maxsize if name == archive_format.database_member else archive_format.get_max_bytes(name)

    with report_corrupt_backup(path), zipfile.ZipFile(path) as archive:
        check_member_sizes(path, archive.infolist(), get_max_bytes)
        _check_database_header(archive, archive_format.database_member)
        yield archive


@contextmanager
def report_corrupt_backup(path: Path) -> Iterator[None]:
    """Convert the errors that reading the backup at `path` raises to TrapdError."""
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, struct.error, EOFError, KeyError, sqlite3.DatabaseError) as error:
        if is_disk_error(error):
            raise TrapdError(f"Cannot restore {path}: {error}. Nothing was changed.") from None
        raise TrapdError(
            f"{path} is corrupt, or was not written by `trapd backup`. Nothing was changed."
        ) from None


def has_format(path: Path, archive_format: ArchiveFormat) -> bool:
    """Return whether `path` is a zip file with the format's database."""
    if not zipfile.is_zipfile(path):
        return False
    with report_corrupt_backup(path), zipfile.ZipFile(path) as archive:
        return archive_format.database_member in archive.namelist()


def read_archived_config(path: Path, archive_format: ArchiveFormat) -> bytes:
    with open_archive(path, archive_format) as archive:
        return archive.read(archive_format.config_member)


def extract_members(archive: zipfile.ZipFile, directory: Path, top_level_names: Collection[str]) -> None:
    required_bytes = sum(member.file_size for member in archive.infolist())
    free_bytes = shutil.disk_usage(directory).free
    if required_bytes > free_bytes:
        raise TrapdError(
            f"{archive.filename} needs {required_bytes:,} bytes, but {directory.parent} has {free_bytes:,} "
            "bytes free. Free some space."
        )
    names = [name for name in archive.namelist() if name.partition("/")[0] in top_level_names]
    archive.extractall(directory, names)


def list_replaced_names(state_dir: Path, names: Iterable[str], replace: bool) -> list[str]:
    """Return those of `names` that exist in `state_dir`. Unless `replace` is set, any is an error."""
    existing_names = [name for name in names if (state_dir / name).exists()]
    if existing_names and not replace:
        raise TrapdError(
            f"{state_dir} already contains results. With --replace, they are moved to a subdirectory."
        )
    return existing_names


def _check_database_header(archive: zipfile.ZipFile, member: str) -> None:
    """Raise a corruption error, before anything is extracted, unless the database has its header's size."""
    with archive.open(member) as file:
        signature, page_bytes, page_count = _DATABASE_HEADER.unpack(file.read(_DATABASE_HEADER.size))
    expected_bytes = (65_536 if page_bytes == 1 else page_bytes) * page_count
    if signature != DATABASE_SIGNATURE or archive.getinfo(member).file_size != expected_bytes:
        raise sqlite3.DatabaseError("the header does not match the file")
