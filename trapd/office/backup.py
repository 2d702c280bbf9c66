"""The office's daily backups, and its `trapd backup` and `trapd restore`."""

import logging
import re
import shutil
import sqlite3
import time
import zipfile
from contextlib import closing
from pathlib import Path
from threading import Event

import tomlkit

from trapd.bundles.bundle import get_max_file_bytes
from trapd.config.loader import MAX_CONFIG_BYTES
from trapd.config.office import OfficeConfig
from trapd.errors import TrapdError
from trapd.office.database_alerts import report_backup_result
from trapd.office.db import OfficeDatabase, open_database
from trapd.office.db.database import DATABASE_FILE, find_database, migrate_database
from trapd.office.db.recovery import check_integrity
from trapd.office.fleet.keys import KEY_FILE, KEY_FILE_MODE, load_public_key, require_public_key
from trapd.office.fleet.model_store import MODELS_DIRECTORY, ModelStore
from trapd.utils.backup_archive import (
    DATABASE_SIGNATURE,
    ArchiveFormat,
    RestoreResult,
    create_archive,
    extract_members,
    list_replaced_names,
    open_archive,
    report_corrupt_backup,
)
from trapd.utils.database_backups import (
    BACKUP_DIRECTORY,
    copy_database,
    get_backup_paths,
    list_database_files,
    move_to_new_directory,
    write_rotating_backup,
)
from trapd.utils.diagnostics import MIN_FREE_MB
from trapd.utils.filesystem import create_temp_directory, lock_state_directory, rename_durably
from trapd.utils.redaction import PLACEHOLDER, redact_toml
from trapd.utils.sqlite import connect

log = logging.getLogger(__name__)
BACKUP_INTERVAL_S = 86_400
# A restart's backlog of messages comes first.
STARTUP_DELAY_S = 60.0
POLL_INTERVAL_S = 600.0
# SQLite instructions between two checks for a stop request.
_PROGRESS_INTERVAL = 100_000
_BACKUP_ERRORS = (sqlite3.Error, OSError, TrapdError)
_REPLACED_NAMES = (*list_database_files(DATABASE_FILE), BACKUP_DIRECTORY)
_URL_BODY_PATTERN = re.compile(r'(?<=://)[^"\r]+')


def _get_max_member_bytes(name: str) -> int:
    return get_max_file_bytes(name) if name.startswith(f"{MODELS_DIRECTORY}/") else MAX_CONFIG_BYTES


ARCHIVE_FORMAT = ArchiveFormat(DATABASE_FILE, "office.toml", _get_max_member_bytes, check_integrity)


def run_backup_writer(config: OfficeConfig, stop_event: Event) -> None:
    """Write a backup each day, until `stop_event` is set."""
    delay_s = STARTUP_DELAY_S
    while not stop_event.wait(delay_s):
        delay_s = POLL_INTERVAL_S
        try:
            write_and_report_backup(config, time.time(), stop_event)
        except _BACKUP_ERRORS as error:
            # A failed backup must not stop the collection of messages.
            log.error("Cannot record the daily backup's result (%s). Run `trapd doctor`.", error)


def write_and_report_backup(config: OfficeConfig, now_s: float, stop_event: Event) -> None:
    """Write the backup if it is due, and raise or clear the alert of its failure."""
    failure = None
    try:
        write_backup_if_due(config.office.state_dir, now_s, stop_event)
    except _BACKUP_ERRORS as error:
        if stop_event.is_set():
            return
        log.error("Cannot write the daily backup (%s). Run `trapd doctor`.", error)
        failure = error
    with open_database(config.office.state_dir) as database:
        report_backup_result(database, config, failure, now_s)


def write_backup_if_due(state_dir: Path, now_s: float, stop_event: Event) -> None:
    age_s = get_backup_age_s(state_dir, now_s)
    if age_s is not None and age_s < BACKUP_INTERVAL_S:
        return
    path = find_database(state_dir)
    required_bytes = path.stat().st_size + MIN_FREE_MB * 10**6
    if shutil.disk_usage(state_dir).free < required_bytes:
        raise TrapdError(f"it needs {required_bytes:,} bytes free in {state_dir}")

    def check_until_stopped(copy: sqlite3.Connection) -> None:
        copy.set_progress_handler(stop_event.is_set, _PROGRESS_INTERVAL)
        check_integrity(copy)

    with closing(connect(path)) as connection:
        write_rotating_backup(connection, state_dir, check_until_stopped)


def get_backup_age_s(state_dir: Path, now_s: float) -> float | None:
    """Return the age of the latest daily backup, if any. A clock that was ahead makes it old too."""
    path = get_backup_paths(state_dir).latest
    return abs(now_s - path.stat().st_mtime) if path.exists() else None


def write_office_backup(path: Path, state_dir: Path, config_path: Path, include_key: bool = False) -> int:
    """Write the backup to `path`, and return its station count. The daemon may be running."""
    config_text = _redact_config(config_path.read_text(encoding="utf-8-sig"))
    database_path = find_database(state_dir)
    if include_key:
        require_public_key(state_dir)
    try:
        with open_database(state_dir) as database:
            station_count = len(database.profiles.list_all())
            model_ids = database.fleet.list_referenced_model_ids()
            model_ids.update(health.model_id for health in database.fleet.load_health_models().values())
        source = closing(connect(database_path))
        with create_archive(path, ARCHIVE_FORMAT, source, config_text) as (archive, _):
            _add_models(archive, state_dir, model_ids)
            if include_key:
                archive.write(state_dir / KEY_FILE, KEY_FILE)
            return station_count
    except sqlite3.Error as error:
        raise TrapdError(f"Cannot copy {database_path}: {error}. Run `trapd doctor`.") from None


def restore_office_backup(path: Path, state_dir: Path, replace: bool) -> RestoreResult:
    """Restore a zip file, or a daily backup. With `replace`, existing state is moved to `replaced-N`."""
    with lock_state_directory(state_dir, "office"), create_temp_directory(state_dir) as temp_directory:
        existing_names = list_replaced_names(state_dir, _REPLACED_NAMES, replace)
        temp_path = temp_directory / DATABASE_FILE
        with report_corrupt_backup(path):
            _extract_database(path, temp_path)
            station_count = _prepare_database(temp_path)
        has_other_key = _has_other_key(temp_directory, state_dir)
        if has_other_key:
            existing_names += list_replaced_names(state_dir, [KEY_FILE], replace)
        replaced_directory = None
        if existing_names:
            replaced_directory = move_to_new_directory(state_dir, "replaced", existing_names)
        if has_other_key:
            (temp_directory / KEY_FILE).chmod(KEY_FILE_MODE)
            rename_durably(temp_directory / KEY_FILE, state_dir / KEY_FILE)
        _restore_models(temp_directory, state_dir)
        rename_durably(temp_path, state_dir / DATABASE_FILE)
    return RestoreResult(station_count, replaced_directory)


def _add_models(archive: zipfile.ZipFile, state_dir: Path, used_ids: set[str]) -> None:
    """Add the recommended model, and the stored ones in `used_ids`."""
    store = ModelStore(state_dir)
    recommended = store.find_recommended_record()
    for record in store.list_records():
        if record.id not in used_ids and record != recommended:
            continue
        try:
            bundle = store.resolve_bundle(record.id, record.created_s)
        except TrapdError as error:
            log.warning("The backup omits a corrupt model. %s", error)
            continue
        for path in bundle.directory.iterdir():
            archive.write(path, path.relative_to(state_dir))


def _restore_models(extracted_directory: Path, state_dir: Path) -> None:
    """Add the models that the office lacks. An id names one content, so none is replaced."""
    for directory in extracted_directory.glob(f"{MODELS_DIRECTORY}/*"):
        target = state_dir / MODELS_DIRECTORY / directory.name
        if not target.exists():
            target.parent.mkdir(exist_ok=True)
            directory.rename(target)


def _has_other_key(extracted_directory: Path, state_dir: Path) -> bool:
    """Return whether the backup has a key, and the office has none or a different one."""
    if load_public_key(extracted_directory) is None:
        return False
    path = state_dir / KEY_FILE
    return not path.exists() or path.read_bytes() != (extracted_directory / KEY_FILE).read_bytes()


def _extract_database(path: Path, target: Path) -> None:
    with path.open("rb") as file:
        is_database = file.read(len(DATABASE_SIGNATURE)) == DATABASE_SIGNATURE
    if is_database:
        # Unlike a copy of the file, this includes the commits in a WAL beside it.
        with closing(connect(path)) as connection:
            copy_database(connection, target, check_integrity)
        return
    with open_archive(path, ARCHIVE_FORMAT) as archive:
        extract_members(archive, target.parent, [DATABASE_FILE, MODELS_DIRECTORY, KEY_FILE])
    with closing(connect(target)) as connection:
        check_integrity(connection)


def _prepare_database(path: Path) -> int:
    """Migrate an extracted database, and return its station count."""
    migrate_database(path)
    with closing(connect(path)) as connection:
        # The caller renames the file without its WAL. Unlike closing, this reports a full disk.
        connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        return len(OfficeDatabase(connection).profiles.list_all())


def _redact_config(text: str) -> str:
    """Redact notification URLs whole, because any part of one may be a service's token."""
    document = tomlkit.parse(text)
    for recipient in document.get("notify", {}).values():
        if recipient.get("url"):
            recipient["url"] = PLACEHOLDER
    redacted = redact_toml(document.as_string())
    return re.sub("#.*", lambda comment: _URL_BODY_PATTERN.sub(PLACEHOLDER, comment[0]), redacted)
