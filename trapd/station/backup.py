"""Writes a whole station to one zip file, and restores it on another computer."""

import shutil
import sqlite3
import zipfile
from contextlib import closing
from pathlib import Path

from trapd.bundles.archive import ALLOWED_SUFFIXES
from trapd.bundles.bundle import get_max_file_bytes
from trapd.bundles.registry import MODELS_DIRECTORY
from trapd.config.loader import MAX_CONFIG_BYTES
from trapd.config.overrides import SETTINGS_FILE
from trapd.config.station import StationConfig
from trapd.errors import TrapdError
from trapd.station.db import recovery, state, sweeps
from trapd.station.db.database import DATABASE_FILE, find_database, open_connection
from trapd.station.db.image_store import IMAGE_DIRECTORY
from trapd.station.db.integrity import check_header, check_integrity
from trapd.station.db.journal import INBOX_DIRECTORY, JOURNAL_DIRECTORY
from trapd.station.fleet.state import FLEET_DIRECTORY
from trapd.utils.backup_archive import (
    ArchiveFormat,
    RestoreResult,
    create_archive,
    extract_members,
    list_replaced_names,
    open_archive,
)
from trapd.utils.database_backups import BACKUP_DIRECTORY, move_to_new_directory
from trapd.utils.filesystem import create_temp_directory, lock_state_directory, rename_durably
from trapd.utils.redaction import redact_toml
from trapd.utils.sqlite import connect

CONFIG_MEMBER = "trapd.toml"
# The bundle that `[model] folder` names. Installed bundles are in MODELS_DIRECTORY.
CONFIGURED_BUNDLE_MEMBER = "model"
MAX_IMAGE_BYTES = 500 * 10**6
_EXTRACTED_NAMES = (DATABASE_FILE, IMAGE_DIRECTORY, CONFIGURED_BUNDLE_MEMBER, MODELS_DIRECTORY, SETTINGS_FILE)
_REPLACED_NAMES = (
    *recovery.DATABASE_FILES,
    BACKUP_DIRECTORY,
    JOURNAL_DIRECTORY,
    IMAGE_DIRECTORY,
    MODELS_DIRECTORY,
    INBOX_DIRECTORY,
    SETTINGS_FILE,
    FLEET_DIRECTORY,
)


def _get_max_member_bytes(name: str) -> int:
    if name == CONFIG_MEMBER:
        return MAX_CONFIG_BYTES
    return MAX_IMAGE_BYTES if name.startswith(f"{IMAGE_DIRECTORY}/") else get_max_file_bytes(name)


ARCHIVE_FORMAT = ArchiveFormat(DATABASE_FILE, CONFIG_MEMBER, _get_max_member_bytes, check_integrity)


def write_backup(path: Path, config: StationConfig, config_path: Path, include_images: bool) -> int:
    """Write the backup to `path`, and return its sweep count. The daemon may be running."""
    database = find_database(config.station.state_dir)
    config_text = redact_toml(config_path.read_text(encoding="utf-8-sig"))
    try:
        with create_archive(path, ARCHIVE_FORMAT, database.connect(), config_text) as (archive, copy):
            _add_models(archive, config.station.state_dir, config.model.bundle_directory)
            if (settings_path := config.station.state_dir / SETTINGS_FILE).is_file():
                archive.write(settings_path, SETTINGS_FILE)
            if include_images:
                _add_images(archive, config.station.state_dir)
            return sweeps.count_sweeps(copy)
    except sqlite3.Error as error:
        raise TrapdError(
            f"Cannot copy {database.path}: {error}. If it is corrupt, `trapd run` recovers it."
        ) from None


def restore_backup(path: Path, config: StationConfig, replace: bool) -> RestoreResult:
    """Restore the backup at `path`. With `replace`, existing state is moved to a `replaced-N` directory."""
    state_dir = config.station.state_dir
    with (
        lock_state_directory(state_dir),
        open_archive(path, ARCHIVE_FORMAT) as archive,
        create_temp_directory(state_dir) as temp_directory,
    ):
        existing_names = list_replaced_names(state_dir, _REPLACED_NAMES, replace)
        extract_members(archive, temp_directory, _EXTRACTED_NAMES)
        sweep_count = _prepare_database(temp_directory / DATABASE_FILE)
        _restore_configured_bundle(temp_directory / CONFIGURED_BUNDLE_MEMBER, config.model.bundle_directory)

        replaced_directory = None
        if existing_names:
            replaced_directory = move_to_new_directory(state_dir, "replaced", existing_names)
        for name in (IMAGE_DIRECTORY, MODELS_DIRECTORY, SETTINGS_FILE):
            if (temp_directory / name).exists():
                (temp_directory / name).rename(state_dir / name)
        rename_durably(temp_directory / DATABASE_FILE, state_dir / DATABASE_FILE)
    return RestoreResult(sweep_count, replaced_directory)


def _add_models(archive: zipfile.ZipFile, state_dir: Path, configured_directory: Path | None) -> None:
    if configured_directory:
        for path in configured_directory.iterdir():
            # The directory may also hold a config or a password file.
            if path.suffix.lower() in ALLOWED_SUFFIXES and _is_within_limit(path):
                archive.write(path, f"{CONFIGURED_BUNDLE_MEMBER}/{path.name}")
    for path in state_dir.glob(f"{MODELS_DIRECTORY}/**/*"):
        name = path.relative_to(state_dir)
        # A hidden directory is an unfinished installation.
        if not name.parts[1].startswith(".") and _is_within_limit(path):
            archive.write(path, name)


def _is_within_limit(path: Path) -> bool:
    """Return whether a bundle can use the file. A larger one would make the backup unrestorable."""
    return path.stat().st_size <= get_max_file_bytes(path.name)


def _add_images(archive: zipfile.ZipFile, state_dir: Path) -> None:
    for path in sorted(state_dir.glob(f"{IMAGE_DIRECTORY}/*/*.jpg")):
        archive.write(path, path.relative_to(state_dir), zipfile.ZIP_STORED)


def _prepare_database(path: Path) -> int:
    """Check and migrate an extracted database. Return its sweep count."""
    check_header(path)
    with closing(connect(path)) as connection:
        check_integrity(connection)
        sweep_count = sweeps.count_sweeps(connection)
    recovery.branch_database(path, "restored")
    with closing(open_connection(path)) as connection, connection:
        # The office may have revisions that were published after the backup.
        state.increase_min_revision(connection)
    return sweep_count


def _restore_configured_bundle(source: Path, target: Path | None) -> None:
    if target and source.exists() and not target.exists():
        # A partial copy at `target` would make the next attempt skip it.
        with create_temp_directory(target.parent) as temp_directory:
            shutil.copytree(source, temp_directory / source.name).rename(target)
