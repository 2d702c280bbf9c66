"""Corrupt values, which SQLite does not detect, and the recovery from them."""

import csv
import random
import shutil
import sqlite3
import struct
import zlib
from contextlib import closing

import pytest

from support.station_harness import (
    StationHarness,
    get_timestamp,
    make_correction,
    make_insects,
    overwrite_bytes,
    query_rows,
    read_observation_tables,
)
from trapd.core.records import NewLabel
from trapd.i18n import Translator
from trapd.mqtt.messages import NightMessage
from trapd.reports.station_report import build_station_report
from trapd.station.db import outbox, recovery, state, sweeps
from trapd.station.db.checksums import compute_row_checksum
from trapd.station.db.database import DATABASE_FILE, Database, migrate_database, open_database
from trapd.station.db.integrity import check_integrity
from trapd.station.results.queries import ResultQueries
from trapd.utils.database_backups import BACKUP_DIRECTORY, get_backup_paths

NIGHT_COUNT = 3
USER_VERSION_LAST_BYTE = 63
WRITE_VERSION_BYTE = 18


def make_plate(night_index):
    """Return the insects that have arrived up to this night: 20 in each, of two species."""
    labels = ["brown", "white_backed"] * 2
    rows = [make_insects(20, labels[index], z_mm=10 + 20 * index) for index in range(night_index + 1)]
    return [insect for row in rows for insect in row]


@pytest.fixture(scope="module")
def template_dir(tmp_path_factory):
    """A state directory with both backups, a correction, and a night that is still running."""
    state_dir = tmp_path_factory.mktemp("template")
    station = StationHarness(state_dir)
    for night_index in range(NIGHT_COUNT):
        station.record_sweep(night_index, 18, make_plate(night_index - 1))
        sweep = station.record_sweep(night_index, 18.5, make_plate(night_index))
        if night_index == 1:
            station.writer.write_event(make_correction(get_timestamp(1, 19), sweep, {25: "brown", 26: None}))
    return state_dir


@pytest.fixture
def state_dir(template_dir, tmp_path):
    return shutil.copytree(template_dir, tmp_path / "state")


def flip_bit(path, offset, bit_index):
    content = bytearray(path.read_bytes())
    content[offset] ^= 1 << bit_index
    path.write_bytes(content)


def execute_unchecked(state_dir, statement):
    with closing(sqlite3.connect(state_dir / DATABASE_FILE)) as connection, connection:
        assert connection.execute(statement).rowcount


def load_identity(state_dir):
    with Database(state_dir).read_snapshot() as connection:
        return state.load_database_identity(connection)


def finish_last_night(station):
    """Return the report, and the counts in each night's last message that the publisher would send."""
    last_index = NIGHT_COUNT - 1
    station.record_sweep(last_index, 19, make_plate(last_index))
    station.record_tick(last_index, 22.2)
    messages = ResultQueries(open_database(station.state_dir), station.schedule).list_season_messages(None)
    report = build_station_report(messages, station.schedule.season, "csv", Translator("en"))
    # A recovery increases the revision.
    rows = [row | {"Revision": None} for row in csv.DictReader(report.decode().splitlines())]
    try:
        pending = fetch_outbox(station)
    except sqlite3.DatabaseError:
        station.record_tick(last_index, 22.3)
        pending = fetch_outbox(station)
    published = [NightMessage.from_json(entry.payload) for entry in pending if "night" in entry.topic]
    return rows, {message.night: (message.counts, message.groups) for message in published}


def fetch_outbox(station):
    with station.database.connect() as connection:
        return outbox.fetch_pending_messages(connection, 1000, [], [])


def count_recovered_flips(template_dir, work_dir, offsets, generator):
    """Flip a bit at each offset, in a stopped and a running station by turns, and assert the results."""
    expected = finish_last_night(StationHarness(shutil.copytree(template_dir, work_dir)))
    recovered_count = 0
    for index, offset in enumerate(offsets):
        shutil.rmtree(work_dir)
        shutil.copytree(template_dir, work_dir)
        running_station = StationHarness(work_dir) if index % 2 else None
        bit_index = generator.randrange(8)
        flip_bit(work_dir / DATABASE_FILE, offset, bit_index)
        assert finish_last_night(running_station or StationHarness(work_dir)) == expected, (offset, bit_index)
        recovered_count += (work_dir / "damaged-1").exists()
    return recovered_count


def test_bit_flips_in_used_bytes_change_no_count(template_dir, tmp_path):
    generator = random.Random(0)
    content = (template_dir / DATABASE_FILE).read_bytes()
    offsets = generator.sample([offset for offset, byte in enumerate(content) if byte], 16)
    assert count_recovered_flips(template_dir, tmp_path / "state", offsets, generator) >= 6


@pytest.mark.long
@pytest.mark.timeout(3600)
def test_thousand_random_bit_flips_change_no_count(template_dir, tmp_path):
    generator = random.Random(1)
    offsets = generator.sample(range((template_dir / DATABASE_FILE).stat().st_size), 1000)
    recovered_count = count_recovered_flips(template_dir, tmp_path / "state", offsets, generator)
    print(f"{recovered_count} of 1000 flips caused a recovery")
    assert recovered_count


@pytest.mark.parametrize("is_restarted", [True, False])
@pytest.mark.parametrize(
    "statement",
    [
        "UPDATE insects SET label = 'brovn' WHERE sweep = 6 AND number = 50",
        "DELETE FROM insects WHERE sweep = 6 AND number = 50",
        """UPDATE nights SET message = replace(message, '"brown":20', '"brown":28')""",
        "UPDATE sweeps SET night = '2027-07-02' WHERE number = 6",
    ],
    ids=["label", "lost row", "digit", "night"],
)
def test_changed_value_is_recovered_before_use(template_dir, state_dir, tmp_path, statement, is_restarted):
    expected = finish_last_night(StationHarness(shutil.copytree(template_dir, tmp_path / "intact")))
    station = StationHarness(state_dir)
    execute_unchecked(state_dir, statement)
    if is_restarted:
        station.restart()
    assert finish_last_night(station) == expected
    assert station.list_alert_states().count(("database", "raised")) == 1


@pytest.mark.parametrize(
    ("offset", "bit_index"),
    [(USER_VERSION_LAST_BYTE, 0), (USER_VERSION_LAST_BYTE, 2), (60, 7), (WRITE_VERSION_BYTE, 0)],
    ids=["newer version", "version 0", "negative version", "read-only"],
)
def test_header_bit_flip_is_recovered(state_dir, offset, bit_index):
    flip_bit(state_dir / DATABASE_FILE, offset, bit_index)
    station = StationHarness(state_dir)
    station.record_sweep(2, 19, [])
    assert not station.writer.is_disk_failing
    assert query_rows(state_dir, "SELECT count(*) FROM sweeps") == [(7,)]
    assert load_identity(state_dir).origin == "recovered"


@pytest.mark.parametrize(
    "statement", ["UPDATE insects SET recounted_score = 0.5", "DELETE FROM insects WHERE sweep = 2"]
)
def test_write_to_corrupt_row_keeps_mismatch(state_dir, statement):
    execute_unchecked(state_dir, "UPDATE insects SET x_mm = x_mm + 1 WHERE sweep = 2 AND number = 0")
    with Database(state_dir).transaction() as connection:
        connection.execute(statement)
    with pytest.raises(sqlite3.DatabaseError, match="insects"), Database(state_dir).connect() as connection:
        check_integrity(connection)


def test_commit_after_reading_corrupt_table_is_rolled_back(state_dir):
    execute_unchecked(state_dir, "UPDATE corrections SET label = 'small_brown'")
    database = Database(state_dir)
    with pytest.raises(sqlite3.DatabaseError, match="corrections"), database.transaction() as connection:
        connection.execute("INSERT INTO labels SELECT DISTINCT label, 'other' FROM corrections")
    assert query_rows(state_dir, "SELECT * FROM labels") == []


def test_every_kind_of_write_keeps_checksums_valid(tmp_path):
    migrate_database(tmp_path / DATABASE_FILE)
    database = Database(tmp_path)
    values = [-0.0, 3, 2**53 + 1, 1e300, float("inf"), "7", 0.1]
    with database.transaction() as connection:
        for verb in ("INSERT", "REPLACE", "INSERT OR IGNORE"):
            for key, value in enumerate(values):
                connection.execute(f"{verb} INTO crops VALUES (?, ?, ?)", (key, value, verb.encode()))
                connection.execute(f"{verb} INTO labels VALUES (?, ?)", (value, "螟\0蛾"))
        connection.execute("UPDATE crops SET key = key + 100 WHERE key < 3")
        connection.execute("UPDATE OR REPLACE crops SET key = 4 WHERE key = 5")
        connection.execute("INSERT INTO outbox (topic, payload) VALUES ('topic', 'payload')")
        connection.execute("DELETE FROM outbox")
    with database.connect() as connection:
        connection.execute("DELETE FROM labels")
        connection.rollback()
        check_integrity(connection)
    assert query_rows(tmp_path, "SELECT * FROM checksums WHERE table_name = 'outbox'") == []


def test_row_checksum_is_stable_across_python_versions():
    encoded = (
        b"(\5\0\0\0" + b"i\1\0\0\0" + b"g" + struct.pack("<d", 2.5) + b"u\1\0\0\0a" + b"s\1\0\0\0b" + b"N"
    )
    assert compute_row_checksum(1, 2.5, "a", b"b", None) == zlib.crc32(encoded)


def test_database_stays_valid_after_vacuum_in_plain_sqlite(state_dir):
    with closing(sqlite3.connect(state_dir / DATABASE_FILE)) as connection:
        connection.execute("VACUUM")
        assert connection.execute("SELECT count(*) FROM sweeps").fetchone() == (6,)
    StationHarness(state_dir)
    assert load_identity(state_dir).origin == "new"


def test_large_database_verifies_insects_when_read(state_dir, monkeypatch):
    monkeypatch.setattr(recovery, "MAX_FULL_STARTUP_CHECK_BYTES", 0)
    expected_tables = read_observation_tables(state_dir)
    execute_unchecked(state_dir, "UPDATE insects SET label = 'small_brown' WHERE sweep = 2")
    station = StationHarness(state_dir)
    with pytest.raises(sqlite3.DatabaseError), station.database.read_snapshot() as connection:
        sweeps.load_sweep(connection, 2)
    station.record_tick(2, 19)
    assert read_observation_tables(state_dir) == expected_tables


def test_corrupt_journal_position_overwrites_no_entry(state_dir):
    station = StationHarness(state_dir)
    execute_unchecked(state_dir, "UPDATE notes SET value = value - 1 WHERE name = 'journal_position'")
    station.writer.write_event(NewLabel("moth", "other"))
    assert query_rows(state_dir, "SELECT count(*) FROM sweeps") == [(6,)]
    assert query_rows(state_dir, "SELECT name FROM labels") == [("moth",)]


def test_corrupt_row_reaches_no_backup(state_dir):
    expected_tables = read_observation_tables(state_dir)
    station = StationHarness(state_dir)
    execute_unchecked(state_dir, "UPDATE insects SET score = 0.8 WHERE sweep = 2")
    for hour in (13, 13.1, 13.2):
        station.record_tick(3, hour)
    for path in get_backup_paths(state_dir):
        with closing(sqlite3.connect(path)) as connection:
            assert connection.execute("SELECT DISTINCT score FROM insects").fetchall() == [(0.9,)]
    assert read_observation_tables(state_dir) == expected_tables


def test_backup_with_changed_value_is_skipped(state_dir):
    expected_tables = read_observation_tables(state_dir)
    with closing(sqlite3.connect(get_backup_paths(state_dir).latest)) as connection, connection:
        connection.execute("UPDATE insects SET label = 'small_brown'")
    overwrite_bytes(state_dir / DATABASE_FILE)
    StationHarness(state_dir)
    assert read_observation_tables(state_dir) == expected_tables


def test_identity_survives_restart_and_changes_at_recovery(state_dir):
    original = load_identity(state_dir)
    StationHarness(state_dir)
    assert load_identity(state_dir) == original
    overwrite_bytes(state_dir / DATABASE_FILE)
    StationHarness(state_dir)
    recovered = load_identity(state_dir)
    assert (recovered.origin, recovered.parent_id) == ("recovered", original.id)
    assert recovered.id != original.id


def test_recovery_from_whole_journal_loses_no_history(tmp_path):
    station = StationHarness(tmp_path)
    station.record_sweep(0, 18, make_insects(3))
    shutil.rmtree(tmp_path / BACKUP_DIRECTORY)
    overwrite_bytes(tmp_path / DATABASE_FILE)
    station.restart()
    with station.database.read_snapshot() as connection:
        assert not state.is_history_lost(connection)
    assert station.get_night_message(0)["counts"]["brown"] == 3


def test_new_database_with_pruned_journal_has_lost_history(state_dir):
    shutil.rmtree(state_dir / BACKUP_DIRECTORY)
    (state_dir / DATABASE_FILE).unlink()
    with StationHarness(state_dir).database.read_snapshot() as connection:
        assert state.is_history_lost(connection)


def test_recovery_without_backups_does_not_count_earlier_insects(tmp_path):
    station = StationHarness(tmp_path, plate={"kind": "retaining"})
    for night_index in range(5):
        station.record_sweep(night_index, 18, make_insects(60 * night_index))
        for hour in (18.5, 19):
            station.record_sweep(night_index, hour, make_insects(60 * (night_index + 1)))
    for path in (tmp_path / DATABASE_FILE, *get_backup_paths(tmp_path)):
        overwrite_bytes(path)
    station.restart()
    station.record_tick(4, 23)
    assert load_identity(tmp_path).parent_id is None
    assert [station.get_night_message(index)["counts"]["brown"] for index in (3, 4)] == [60, 60]
    assert ("threshold", "raised") not in station.list_alert_states()
