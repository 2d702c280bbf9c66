"""The state directory and the backup zip of a 0.1.0 station."""

import json
import sqlite3
from collections import Counter
from contextlib import closing
from datetime import datetime

import pytest

from compatibility.release import (
    ADAPTED_BUNDLE_ID,
    BUNDLE_ID,
    FIXTURES,
    SITE_LABEL,
    assert_contains,
    copy_station,
    load_station,
    query_station,
    read_csv,
    read_json,
    run_trapd,
    start_station,
)
from support.station_harness import FakePublisher, WritePath
from trapd.core.faults import Component
from trapd.errors import TrapdError
from trapd.station.db import nights, state
from trapd.station.db.database import Database, open_database
from trapd.station.db.serialization import decode_entry, encode_entry

JOURNAL_PATHS = sorted(FIXTURES.glob("station/state/journal/*.json"))
INBOX_PATHS = sorted(FIXTURES.glob("station/state/inbox/*.json"))
AUDIT_ID = "a186dd7d-4ddd-4881-b6a9-bc89b5efd1ac"
RUNTIME_ALERT_ID = "a98107b9-11a0-582e-b75e-437cef4179dd"
# Row counts after the last journal entry.
ROW_COUNTS = {
    "sweeps": 7,
    "insects": 231,
    "frames": 26,
    "models": 2,
    "corrections": 39,
    "crops": 38,
    "labels": 1,
    "audits": 1,
}
SCHEMA_QUERIES = {
    "version": "PRAGMA user_version",
    "tables": """
        SELECT name, sql LIKE '%WITHOUT ROWID', sql LIKE '%AUTOINCREMENT%' FROM sqlite_master
        WHERE type != 'index' ORDER BY name
    """,
    "columns": """
        SELECT tables.name, info.* FROM sqlite_master AS tables JOIN pragma_table_info(tables.name) AS info
        ORDER BY tables.name, info.cid
    """,
    "foreign keys": """
        SELECT tables.name, info.* FROM sqlite_master AS tables
        JOIN pragma_foreign_key_list(tables.name) AS info
        ORDER BY tables.name, info.id
    """,
    "indexes": """
        SELECT tables.name, indexes.name, indexes."unique", info.* FROM sqlite_master AS tables
        JOIN pragma_index_list(tables.name) AS indexes JOIN pragma_index_xinfo(indexes.name) AS info
        ORDER BY indexes.name, info.seqno
    """,
}


def read_night_message(directory, night):
    ((message,),) = query_station(directory, f"SELECT message FROM nights WHERE night = '{night}'")
    return json.loads(message)


def decode_json_column(value):
    return json.loads(value) if isinstance(value, str) and value.startswith(("{", "[")) else value


def list_model_ids():
    return [word for word in run_trapd("model", "history").split() if word.startswith("fixture-")]


@pytest.fixture(scope="module")
def replayed_directory(tmp_path_factory):
    """A station whose database was rebuilt from the journal alone."""
    directory = copy_station(tmp_path_factory.mktemp("replayed") / "station")
    (directory / "state/trapd.sqlite").unlink()
    start_station(directory)
    return directory


def test_database_report_matches_release(station_directory):
    run_trapd("report", "report.csv")
    rows = read_csv(station_directory / "report.csv")
    assert [(row["Night"], row["Status"], row["All planthoppers"]) for row in rows] == [
        ("2025-07-01", "complete", "26"),
        ("2025-07-02", "missed", ""),
        ("2025-07-03", "partial", "25"),
    ]
    assert_contains(rows, read_csv(FIXTURES / "expected/station_report.csv"))


def test_database_export_has_frames_and_crops(station_directory):
    run_trapd("export", "coco")
    coco = read_json(station_directory / "coco/annotations.json")
    crop_counts = Counter(path.parent.name for path in station_directory.glob("coco/crops/*/*"))
    assert [(image["night"], image["px_per_mm"]) for image in coco["images"]] == [("2025-07-03", 10)]
    assert len(coco["annotations"]) == 10
    assert crop_counts == {
        "brown": 9,
        "white_backed": 11,
        "small_brown": 4,
        "other_planthopper": 2,
        SITE_LABEL: 10,
    }


def test_startup_keeps_outbox_and_command_ids(station_directory):
    start_station(station_directory)
    assert not list(station_directory.glob("state/damaged-*"))
    rows = query_station(station_directory, "SELECT payload FROM outbox ORDER BY number LIMIT 3")
    messages = [json.loads(payload) for (payload,) in rows]
    assert [(message["code"], message["state"]) for message in messages] == [
        ("temperature", "raised"),
        ("temperature", "cleared"),
        ("runtime", "raised"),
    ]
    assert dict(query_station(station_directory, "SELECT id, expires_s FROM commands")) == {
        command["id"]: datetime.fromisoformat(command["expires"]).timestamp()
        for command in map(read_json, FIXTURES.glob("mqtt/commands/*.json"))
    }


def test_health_reports_stored_pause_and_acknowledgement(station_directory):
    expected = read_json(FIXTURES / "mqtt/messages/health.json")
    for path in JOURNAL_PATHS[-2:]:
        (station_directory / "state/journal" / path.name).unlink()
    tick = read_json(JOURNAL_PATHS[0])
    tick["boot"]["uptime_s"] = expected["uptime_s"]
    tick["night_over"] = True
    publisher = FakePublisher()
    station = WritePath(*load_station(station_directory), publisher)
    station.health.record_tick(decode_entry(json.dumps(tick).encode()))
    (health,) = publisher.retained
    assert health["paused_until"] == "2025-07-03T21:30:00+08:00"
    assert [alert["id"] for alert in health["alerts"] if alert["acknowledged"]] == [RUNTIME_ALERT_ID]
    assert_contains(health, {key: expected[key] for key in ("alerts", "open_alerts", "latest_night")})


def test_stored_tracks_prevent_double_counting(station_directory):
    """The last journal entry is a sweep of the same 36 insects that the previous night counted."""
    start_station(station_directory)
    message = read_night_message(station_directory, "2025-07-04")
    expected = read_json(FIXTURES / "expected/night_after_recovery.json")
    assert message["groups"] == {"planthopper": 0, "other": 0}
    assert_contains(message, {key: expected[key] for key in ("status", "revision", "counts", "effort")})


@pytest.mark.parametrize("path", JOURNAL_PATHS + INBOX_PATHS, ids=lambda path: path.stem)
def test_entry_round_trip_keeps_every_field(path):
    """Version 1 has the keys of 0.1.0, except that a fault's text is split into cause and action."""
    event = json.loads(encode_entry(decode_entry(path.read_bytes())))["event"]
    if "run" in event:
        fault = event["run"].pop("fault")
        event["run"]["cause"] = fault and {
            "code": fault["code"],
            "text": f"{fault['cause']} {fault['action']}",
        }
    assert_contains(event, read_json(path))


@pytest.mark.parametrize("query", SCHEMA_QUERIES.values(), ids=SCHEMA_QUERIES)
def test_migrated_database_has_schema_of_new_one(station_directory, replayed_directory, query):
    open_database(station_directory / "state")
    assert query_station(replayed_directory, query) == query_station(station_directory, query)


def test_journal_replay_quarantines_no_entry(replayed_directory):
    assert not (replayed_directory / "state/quarantine").exists()


def test_journal_replay_reproduces_alert_ids(station_directory, replayed_directory):
    query = "SELECT id FROM alerts WHERE night IS NULL ORDER BY id"
    assert query_station(replayed_directory, query) == query_station(station_directory, query)


def test_stored_debounce_states_and_plans_are_rewritten_unchanged(station_directory):
    queries = [
        "SELECT * FROM notes WHERE name LIKE 'condition of %' ORDER BY name",
        "SELECT plan FROM nights ORDER BY night",
    ]
    expected = [query_station(station_directory, query) for query in queries]
    with Database(station_directory / "state").transaction() as connection:
        for name, _ in expected[0]:
            component = Component(name.removeprefix("condition of "))
            debounce_state = state.load_debounce_state(connection, component)
            connection.execute("DELETE FROM notes WHERE name = ?", (name,))
            state.save_debounce_state(connection, component, debounce_state)
        for night in nights.list_night_names(connection):
            nights.save_night(connection, nights.load_night(connection, night), None)
    assert all(expected)
    assert [query_station(station_directory, query) for query in queries] == expected


@pytest.mark.parametrize(("table", "row_count"), ROW_COUNTS.items())
def test_journal_replay_reproduces_table(station_directory, replayed_directory, table, row_count):
    start_station(station_directory)
    actual, expected = (
        [list(map(decode_json_column, row)) for row in query_station(directory, f"SELECT * FROM {table}")]
        for directory in (replayed_directory, station_directory)
    )
    assert len(actual) == row_count
    assert_contains(actual, expected)


def test_journal_replay_applies_ticks(replayed_directory):
    assert query_station(replayed_directory, "SELECT id, source, epoch_s FROM boots ORDER BY number") == [
        ("boot-1", "network", 1751338800),
        ("boot-2", "network", 1751619600),
    ]


def test_journal_replay_applies_equipment_changes(replayed_directory):
    query = "SELECT code, open FROM alerts WHERE night IS NULL ORDER BY code"
    assert query_station(replayed_directory, query) == [("runtime", 1), ("temperature", 0)]


def test_journal_replay_applies_reviews(replayed_directory):
    query = "SELECT number, label FROM corrections WHERE sweep = 4 ORDER BY number"
    assert query_station(replayed_directory, query) == [(0, None), (1, "?"), (2, "")]
    assert query_station(replayed_directory, "SELECT id FROM audits WHERE confusion NOT NULL") == [
        (AUDIT_ID,)
    ]
    assert_contains(
        read_night_message(replayed_directory, "2025-07-01"),
        {"counts": {"brown": 9, "white_backed": 11, SITE_LABEL: 10}, "reviewed": 36, "ranges_from": "night"},
    )


def test_journal_replay_applies_recount(replayed_directory):
    assert_contains(
        read_night_message(replayed_directory, "2025-07-03"),
        {"model": ADAPTED_BUNDLE_ID, "counts": {"other_insect": 0, SITE_LABEL: 10}},
    )
    query = "SELECT recounted_label, count(*) FROM insects WHERE sweep = 4 AND label = 'other_insect'"
    assert query_station(replayed_directory, query) == [(SITE_LABEL, 10)]


def test_inbox_correction_is_applied(station_directory):
    start_station(station_directory).drain_inbox()
    query = "SELECT label FROM corrections WHERE sweep = 4 AND number = 3"
    assert query_station(station_directory, query) == [("other_planthopper",)]
    assert read_night_message(station_directory, "2025-07-03")["reviewed"] == 2
    assert not list(station_directory.glob("state/inbox/*"))


@pytest.mark.usefixtures("station_directory")
def test_model_history_rolls_back():
    assert list_model_ids() == [ADAPTED_BUNDLE_ID, BUNDLE_ID]
    run_trapd("model", "rollback")
    assert list_model_ids() == [BUNDLE_ID]


@pytest.mark.usefixtures("station_directory")
def test_adapt_rejects_crops_listed_in_learned_file():
    with pytest.raises(TrapdError, match=r"\b0\b"):
        run_trapd("model", "adapt")


def test_adapt_learns_site_label_from_stored_crops(station_directory):
    run_trapd("model", "rollback")
    run_trapd("model", "adapt")
    (manifest_path,) = station_directory.glob("state/models/3-*/manifest.json")
    assert_contains(read_json(manifest_path)["labels"][-1], {"name": SITE_LABEL, "group": "other"})
    assert len(read_json(manifest_path.with_name("learned.json"))) == 37


def test_backup_restores_results_models_and_frames(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_trapd("restore", FIXTURES / "backup.zip")
    run_trapd("report", "report.csv")
    assert_contains(read_csv(tmp_path / "report.csv"), read_csv(FIXTURES / "expected/backup_report.csv"))
    assert list_model_ids() == [BUNDLE_ID]
    assert read_json(tmp_path / "configured/manifest.json")["name"] == "constant"
    run_trapd("export", "coco")
    assert len(read_json(tmp_path / "coco/annotations.json")["images"]) == 4


@pytest.mark.parametrize(
    "statement",
    [
        "UPDATE insects SET label = 'brovn' WHERE sweep = 1 AND number = 0",
        """UPDATE nights SET message = replace(message, '"counts"', '"coumts"')""",
        "UPDATE nights SET plan = replace(plan, 'kind', 'kine')",
        "UPDATE models SET facts = replace(facts, 'errors', 'errgrs')",
    ],
)
def test_invalid_record_is_recovered_and_not_migrated(station_directory, statement):
    with closing(sqlite3.connect(station_directory / "state/trapd.sqlite")) as connection, connection:
        connection.execute(statement)
    start_station(station_directory)
    assert (station_directory / "state/damaged-1").exists()
    assert query_station(station_directory, "SELECT count(*) FROM insects") == [(ROW_COUNTS["insects"],)]


def test_migration_assigns_identity(station_directory):
    with open_database(station_directory / "state").read_snapshot() as connection:
        assert state.load_database_identity(connection).origin == "upgraded"
