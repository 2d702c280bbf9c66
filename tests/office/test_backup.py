import sqlite3
import time
import zipfile
from contextlib import closing
from datetime import date
from threading import Event

import pytest

from support.office import (
    build_office_config,
    make_night_payload,
    open_office_harness,
    query_office,
    run_office_in_background,
)
from support.stations import run_trapd
from support.waiting import wait_until
from trapd.core.effective_counts import ManualCount
from trapd.errors import TrapdError
from trapd.office import backup
from trapd.office.database_alerts import list_database_alerts, report_recovery
from trapd.office.db import DATABASE_FILE, initialize_database, open_database
from trapd.office.db.recovery import request_check_on_corruption
from trapd.office.diagnostics import check_database
from trapd.office.regional_alert import list_regional_alerts
from trapd.utils.database_backups import get_backup_paths
from trapd.utils.filesystem import LockHeldError, lock_state_directory

NIGHT = date(2025, 7, 3)
MANUAL_COUNT = ManualCount({"brown": 80_000}, "li", 1000.0)
RECIPIENTS = {"east": {"url": "json://127.0.0.1", "stations": ["east-*"]}}
CONFIG_TEXT = """[office]
timezone = "UTC"
[notify.county]
# url = "dingtalk://old-secret"
url = "wecombot://new-secret"
language = "zh"
"""


@pytest.fixture
def state_dir(tmp_path):
    path = tmp_path / "office"
    path.mkdir()
    (tmp_path / "office.toml").write_text(CONFIG_TEXT)
    with open_office_harness(path) as office:
        office.ingest_payloads(make_night_payload("a", NIGHT.isoformat(), 900))
        with office.database.transaction():
            office.database.counts.save_manual_count("a", NIGHT, MANUAL_COUNT)
    return path


def get_manual_count(state_dir):
    with open_database(state_dir) as database:
        return database.counts.get_night("a", NIGHT).manual


def write_daily_backup(state_dir, days_ahead=0):
    backup.write_backup_if_due(state_dir, time.time() + days_ahead * 86_400, Event())


def corrupt_table(path, table):
    with closing(sqlite3.connect(path)) as connection:
        (page,) = connection.execute("SELECT rootpage FROM sqlite_master WHERE name = ?", (table,)).fetchone()
        (page_bytes,) = connection.execute("PRAGMA page_size").fetchone()
    with path.open("r+b") as file:
        file.seek((page - 1) * page_bytes)
        file.write(b"\xff" * 100)


def test_backup_moves_running_office_to_new_computer_without_secrets(state_dir, tmp_path):
    with lock_state_directory(state_dir, "office"):
        run_trapd("backup", "backup.zip", cwd=tmp_path, check=True)
    directory = tmp_path / "new"
    directory.mkdir()
    process = run_trapd("restore", "../backup.zip", cwd=directory, check=True)
    assert get_manual_count(directory / "office") == MANUAL_COUNT
    assert initialize_database(directory / "office") == initialize_database(state_dir)
    config_text = (directory / "office.toml").read_text()
    assert 'language = "zh"' in config_text
    assert "secret" not in config_text
    assert "[notify] county" in process.stdout


def test_restore_needs_replace_and_stopped_office(state_dir):
    write_daily_backup(state_dir)
    path = get_backup_paths(state_dir).latest
    with pytest.raises(TrapdError, match="--replace"):
        backup.restore_office_backup(path, state_dir, replace=False)
    with lock_state_directory(state_dir, "office"), pytest.raises(LockHeldError):
        backup.restore_office_backup(path, state_dir, replace=True)
    result = backup.restore_office_backup(path, state_dir, replace=True)
    assert get_manual_count(state_dir) == get_manual_count(result.replaced_directory) == MANUAL_COUNT


@pytest.mark.parametrize("defect", ["truncated", "page", "foreign"])
def test_restore_of_invalid_backup_changes_nothing(state_dir, tmp_path, defect):
    path = tmp_path / "backup"
    if defect == "foreign":
        with closing(sqlite3.connect(path)) as connection:
            connection.executescript("CREATE TABLE sweeps (id); PRAGMA user_version = 1;")
    elif defect == "truncated":
        backup.write_office_backup(path, state_dir, tmp_path / "office.toml")
        path.write_bytes(path.read_bytes()[:-100])
    else:
        write_daily_backup(state_dir)
        corrupt_table(get_backup_paths(state_dir).latest, "manual_counts")
        with zipfile.ZipFile(path, "w") as archive:
            archive.write(get_backup_paths(state_dir).latest, DATABASE_FILE)
    with pytest.raises(TrapdError, match="corrupt"):
        backup.restore_office_backup(path, state_dir, replace=True)
    assert get_manual_count(state_dir) == MANUAL_COUNT
    assert list(state_dir.glob("replaced-*")) == []


def test_daily_backup_rotates_once_a_day(state_dir):
    paths = get_backup_paths(state_dir)
    write_daily_backup(state_dir)
    write_daily_backup(state_dir)
    assert [path.exists() for path in paths] == [True, False]
    write_daily_backup(state_dir, days_ahead=1.1)
    assert [path.exists() for path in paths] == [True, True]


def test_corrupt_database_keeps_backup_that_doctor_names(state_dir):
    write_daily_backup(state_dir)
    path = get_backup_paths(state_dir).latest
    content = path.read_bytes()
    corrupt_table(state_dir / DATABASE_FILE, "manual_counts")
    with pytest.raises(sqlite3.DatabaseError):
        write_daily_backup(state_dir, days_ahead=2)
    assert path.read_bytes() == content
    with pytest.raises(TrapdError, match=f"trapd restore {path}"):
        check_database(build_office_config(state_dir))


@pytest.mark.parametrize("content", [None, b"", b"invalid" * 1000], ids=["missing", "empty", "overwritten"])
def test_lost_database_is_recovered_from_valid_backup(state_dir, content):
    write_daily_backup(state_dir)
    write_daily_backup(state_dir, days_ahead=2)
    corrupt_table(get_backup_paths(state_dir).latest, "nights")
    (state_dir / DATABASE_FILE).unlink()
    if content is not None:
        (state_dir / DATABASE_FILE).write_bytes(content)
    initialize_database(state_dir)
    assert get_manual_count(state_dir) == MANUAL_COUNT


def list_notices(config):
    query = "SELECT json_extract(message, '$.code'), json_extract(message, '$.state') FROM notices"
    return query_office(config, query)


def test_backup_of_corrupt_database_raises_one_alert(state_dir):
    config = build_office_config(state_dir, notify=RECIPIENTS)
    corrupt_table(state_dir / DATABASE_FILE, "manual_counts")
    for _ in range(2):
        backup.write_and_report_backup(config, time.time(), Event())
    assert list_notices(config) == [("office_backup", "raised")]


def test_backup_alert_clears_after_success(state_dir, monkeypatch):
    config = build_office_config(state_dir, notify=RECIPIENTS)
    for min_free_mb in (10**12, 0):
        monkeypatch.setattr(backup, "MIN_FREE_MB", min_free_mb)
        backup.write_and_report_backup(config, time.time(), Event())
    assert list_notices(config) == [("office_backup", "raised"), ("office_backup", "cleared")]


def test_corrupt_page_is_recovered_at_next_start_and_reported_once(state_dir):
    config = build_office_config(state_dir, notify=RECIPIENTS)
    write_daily_backup(state_dir)
    path = state_dir / DATABASE_FILE
    corrupt_table(path, "manual_counts")
    with pytest.raises(sqlite3.DatabaseError), request_check_on_corruption(path):
        get_manual_count(state_dir)
    now_s = time.time() + 4.5 * 3600
    for _ in range(2):
        initialize_database(state_dir)
        with open_database(state_dir) as database:
            report_recovery(database, config, now_s)
            assert [alert.count for alert in list_database_alerts(database, NIGHT)] == [5]
            assert list_regional_alerts(database, NIGHT) == []
    assert get_manual_count(state_dir) == MANUAL_COUNT
    assert list_notices(config) == [("office_recovered", "raised")]


def test_daemon_writes_backup_and_passes_doctor(state_dir, tmp_path, mosquitto, monkeypatch):
    monkeypatch.setattr(backup, "STARTUP_DELAY_S", 0)
    mqtt_table = f'[mqtt]\nhost = "{mosquitto.config.host}"\nport = {mosquitto.config.port}\n'
    (tmp_path / "office.toml").write_text(
        CONFIG_TEXT.replace("wecombot://new-secret", "json://127.0.0.1") + mqtt_table
    )
    with run_office_in_background(build_office_config(state_dir, mosquitto.config)):
        wait_until(get_backup_paths(state_dir).latest.exists)
        process = run_trapd("doctor", "--config", "office.toml", cwd=tmp_path, check=True)
    statuses = {line.split()[1]: line.split()[0] for line in process.stdout.splitlines()}
    components = ("disk", "database", "backups", "broker", "stations", "fleet", "notify", "page", "clock")
    assert statuses == dict.fromkeys(components, "ok")
