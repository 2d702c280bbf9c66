"""Recovery from a corrupt database, invalid entries and disk errors. See also db/test_disk.py."""

import json
import logging
import sqlite3
from contextlib import closing

import pytest

from support.station_harness import (
    StationHarness,
    fail_journal_writes,
    get_timestamp,
    make_correction,
    make_insects,
    overwrite_bytes,
    query_rows,
    read_observation_tables,
)
from trapd.core.records import AuditSample, NewLabel
from trapd.i18n import LocalizedError
from trapd.station.db.database import DATABASE_FILE
from trapd.station.db.journal import Inbox, Journal
from trapd.station.db.serialization import encode_entry
from trapd.station.results import writer
from trapd.station.results.offline import submit_review

# It decodes, but cannot be applied.
EMPTY_AUDIT = AuditSample("id", 0, "model", 1, {}, ())


def truncate_night_column(path, column):
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute(f"UPDATE nights SET {column} = substr({column}, 1, 40)")


def corrupt_database_and_backup(path):
    overwrite_bytes(path)
    overwrite_bytes(path.parent / "backups/latest.sqlite")


CORRUPTIONS = {
    "tracker state": lambda path: truncate_night_column(path, "plate"),
    "message": lambda path: truncate_night_column(path, "message"),
    "middle": lambda path: overwrite_bytes(path, path.stat().st_size // 8192 * 4096),
    "header": overwrite_bytes,
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:30_000]),
    "empty": lambda path: path.write_bytes(b""),
    "deleted": lambda path: path.unlink(),
    "latest backup too": corrupt_database_and_backup,
}
# A running station may still write to the file before it detects one of these.
LATENT_CORRUPTIONS = {"tracker state", "message", "middle"}


def list_database_alerts(station):
    return [message for message in station.list_messages("alert") if message["code"] == "database"]


@pytest.mark.parametrize("is_restarted", [True, False])
@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupt_database_is_recovered_without_losing_observations(tmp_path, corruption, is_restarted):
    station = StationHarness(tmp_path)
    for night_index in range(3):
        station.record_night(night_index, make_insects(8, z_mm=10 + 20 * night_index))
    sweep = station.record_sweep(3, 18, make_insects(4, z_mm=200))
    station.writer.write_event(make_correction(get_timestamp(3, 19), sweep, {0: None}))
    expected_tables = read_observation_tables(tmp_path)
    published = station.get_night_message(3)

    path = tmp_path / DATABASE_FILE
    CORRUPTIONS[corruption](path)
    corrupt_content = path.read_bytes() if path.exists() else None
    if is_restarted:
        station.restart()
    station.record_tick(3, 19)
    # The next day's backup detects corruption that no query reads.
    station.record_tick(4, 13)

    assert read_observation_tables(tmp_path) == expected_tables
    assert station.get_night_message(3)["counts"] == published["counts"]
    assert station.get_night_message(3)["revision"] > published["revision"]
    assert station.list_alert_states().count(("database", "raised")) == 1
    if corrupt_content and (is_restarted or corruption not in LATENT_CORRUPTIONS):
        assert (tmp_path / "damaged-1" / DATABASE_FILE).read_bytes() == corrupt_content
    station.record_tick(4, 14)
    station.record_tick(5, 13)
    assert station.list_alert_states()[-1] == ("database", "cleared")


@pytest.mark.parametrize(
    ("original", "corrupt", "is_restarted"),
    [
        (b"REFERENCES sweeps (id)", b"REFERENCES sweepr (id)", False),
        (b"imaged_share REAL", b"imaged_shard REAL", True),
        (b"(night, started_s)", b"(night, st\xe1rted_s)", True),
        (b"trapd/test/sweep", b"trapd/test/sw\xe5ep", True),
        (b"\0\0\0\4\0\0\0\0\0\0\0\0\0\0\0\1", b"\0\0\0\5\0\0\0\0\0\0\0\0\0\0\0\1", True),
    ],
    ids=["reference", "column", "index", "outbox", "format"],
)
def test_bit_flip_that_sqlite_does_not_report_is_recovered(tmp_path, original, corrupt, is_restarted):
    station = StationHarness(tmp_path)
    station.record_sweep(0, 18, make_insects(2))
    path = tmp_path / DATABASE_FILE
    path.write_bytes(path.read_bytes().replace(original, corrupt))
    if is_restarted:
        station.restart()
    station.record_sweep(0, 19, make_insects(3))
    assert (tmp_path / "damaged-1").exists()
    assert query_rows(tmp_path, "SELECT count(*) FROM insects") == [(5,)]


def test_alert_raised_after_backup_is_cleared_after_recovery(tmp_path):
    station = StationHarness(tmp_path)
    for minute in range(6):
        station.record_tick(0, 14 + minute / 60, temperature_c=90 if minute < 5 else 50)
    (raised,) = station.list_messages("alert")
    overwrite_bytes(tmp_path / DATABASE_FILE)
    for minute in range(6, 40):
        station.record_tick(0, 14 + minute / 60)
    alerts = [message for message in station.list_messages("alert") if message["code"] == "temperature"]
    assert [alert["state"] for alert in alerts] == ["raised", "cleared"]
    assert {alert["alert"] for alert in alerts} == {raised["id"]}


def test_journal_keeps_only_entries_missing_from_previous_backup(tmp_path):
    station = StationHarness(tmp_path)
    for night_index in range(5):
        station.record_night(night_index, [])
    assert len(list(tmp_path.glob("journal/*"))) == 2 * 9


@pytest.mark.parametrize(
    "content",
    [
        b'{"type": "label", "vers',
        b'{"type": "label", "version": 2, "event": {"name": "moth", "group": "other"}}',
        encode_entry(EMPTY_AUDIT),
    ],
    ids=["truncated", "newer version", "cannot be applied"],
)
def test_invalid_journal_entry_is_quarantined_and_reported(tmp_path, caplog, content):
    station = StationHarness(tmp_path)
    station.record_sweep(0, 18, make_insects(2))
    journal = Journal(tmp_path)
    position = journal.list_positions()[-1] + 1
    journal.get_path(position).write_bytes(content)
    journal.write_event(position + 1, NewLabel("midge", "other"))

    station.restart()
    (copy_path,) = tmp_path.glob("quarantine/*")
    (record,) = [record for record in caplog.records if record.levelno == logging.ERROR]
    assert journal.get_path(position).name in record.getMessage()
    assert query_rows(tmp_path, "SELECT name FROM labels") == [("midge",)]

    # The alert needs a tick, and is not lost if the daemon restarts first.
    station.restart()
    station.record_tick(0, 19)
    (alert,) = list_database_alerts(station)
    assert copy_path.name in alert["action"]

    for night_index in (1, 2, 3):
        station.record_tick(night_index, 13)
    assert [alert["state"] for alert in list_database_alerts(station)] == ["raised", "cleared"]
    assert not journal.get_path(position).exists()
    assert copy_path.read_bytes() == content


def test_recovery_reports_corruption_and_lost_sweep_in_one_alert(tmp_path):
    station = StationHarness(tmp_path)
    station.record_sweep(0, 18, make_insects(2))
    journal = Journal(tmp_path)
    journal.get_path(journal.list_positions()[-1]).write_bytes(b"")
    overwrite_bytes(tmp_path / DATABASE_FILE)
    station.record_sweep(0, 19, make_insects(3))
    (alert,) = list_database_alerts(station)
    (copy_path,) = tmp_path.glob("quarantine/*")
    assert "damaged-1" in alert["action"]
    assert copy_path.name in alert["action"]
    assert query_rows(tmp_path, "SELECT count(*) FROM insects") == [(3,)]


@pytest.mark.parametrize(
    "content", [b"\xff", encode_entry(EMPTY_AUDIT)], ids=["corrupt", "cannot be applied"]
)
def test_invalid_inbox_entry_is_quarantined_and_reported(tmp_path, content):
    station = StationHarness(tmp_path)
    Inbox(tmp_path).add_review(NewLabel("midge", "other"))
    (tmp_path / "inbox/0.json").write_bytes(content)
    station.writer.drain_inbox()
    station.record_tick(0, 13)
    (copy_path,) = tmp_path.glob("quarantine/*")
    assert copy_path.read_bytes() == content
    assert not list(tmp_path.glob("inbox/*"))
    assert query_rows(tmp_path, "SELECT name FROM labels") == [("midge",)]
    assert station.list_alert_states() == [("database", "raised")]


def test_entry_quarantined_during_open_alert_is_reported_after_it_clears(tmp_path):
    station = StationHarness(tmp_path)
    (tmp_path / "inbox").mkdir()
    for index in range(2):
        (tmp_path / f"inbox/{index}.json").write_bytes(b"")
        station.writer.drain_inbox()
        station.record_tick(0, 13 + index)
    station.record_tick(1, 13)
    station.record_tick(1, 14)
    alerts = list_database_alerts(station)
    assert [alert["state"] for alert in alerts] == ["raised", "cleared", "raised"]
    assert "inbox-1-" in alerts[2]["action"]


def test_review_that_cannot_be_applied_does_not_block_sweeps(tmp_path):
    station = StationHarness(tmp_path)
    with pytest.raises(IndexError):
        station.writer.write_review(EMPTY_AUDIT)
    assert station.record_night(0, make_insects(3))["counts"]["brown"] == 3


def test_offline_review_is_applied_without_daemon(tmp_path):
    station = StationHarness(tmp_path)
    sweep = station.record_sweep(0, 18, make_insects(3))
    submit_review(station.config, station.model, make_correction(get_timestamp(0, 19), sweep, {0: None}))
    assert station.get_night_message(0)["counts"]["brown"] == 2
    assert not list(tmp_path.glob("inbox/*"))


def test_disk_failure_publishes_from_memory_and_stores_after_recovery(tmp_path):
    station = StationHarness(tmp_path)
    station.record_tick(0, 17)
    with fail_journal_writes():
        sweep_ids = [station.record_sweep(0, hour, make_insects(2)).id for hour in (18, 18.5)]
        assert station.writer.is_disk_failing
        assert station.publisher.retained[-1]["open_alerts"] == ["disk"]
    station.record_tick(0, 19)
    alert = station.publisher.unsaved[0]
    sweeps = [message for message in station.publisher.unsaved if "started" in message]
    assert alert["code"] == "disk"
    assert [sweep["id"] for sweep in sweeps] == sweep_ids
    assert not station.writer.is_disk_failing
    assert [sweep["id"] for sweep in station.list_messages("sweep")] == sweep_ids
    assert [message["id"] for message in station.list_messages("alert")] == [alert["id"]]


@pytest.mark.parametrize(("healthy_tick_count", "alert_count"), [(2, 1), (12, 2)])
def test_second_disk_failure_is_reported_only_after_alert_cleared(tmp_path, healthy_tick_count, alert_count):
    station = StationHarness(tmp_path)
    station.record_tick(0, 17)
    for hour in (18, 19):
        with fail_journal_writes():
            station.record_sweep(0, hour, [])
        for minute in range(healthy_tick_count):
            station.record_tick(0, hour + 0.5 + minute / 60)
    alert_ids = [message["id"] for message in station.publisher.unsaved if message.get("code") == "disk"]
    assert len(alert_ids) == alert_count
    assert len(set(alert_ids)) == alert_count


def test_disk_failure_rejects_reviews_and_keeps_inbox(tmp_path):
    station = StationHarness(tmp_path)
    Inbox(tmp_path).add_review(NewLabel("midge", "other"))
    with fail_journal_writes():
        station.record_sweep(0, 18, [])
        with pytest.raises(LocalizedError):
            station.writer.write_review(NewLabel("moth", "other"))
        station.writer.drain_inbox()
    (path,) = tmp_path.glob("inbox/*")
    assert json.loads(path.read_bytes())["event"]["name"] == "midge"
    assert not (tmp_path / "quarantine").exists()


def test_buffer_overflow_drops_oldest_sweeps(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "MAX_BUFFERED_OBSERVATIONS", 2 * writer.SWEEP_OVERHEAD_OBSERVATIONS)
    station = StationHarness(tmp_path)
    with fail_journal_writes():
        sweep_ids = [station.record_sweep(0, hour, []).id for hour in (18, 19, 20)]
    station.record_tick(0, 21)
    assert [sweep["id"] for sweep in station.list_messages("sweep")] == sweep_ids[1:]
