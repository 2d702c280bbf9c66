"""Nights and pest alerts while the disk fails, as the office resolves them. See also db/test_disk.py."""

import json
from contextlib import nullcontext

import pytest

from support.station_harness import (
    StationHarness,
    fail_journal_writes,
    make_correction,
    make_insects,
    overwrite_bytes,
    query_rows,
)
from trapd.mqtt.messages import NightMessage
from trapd.office.night_versions import resolve_versions
from trapd.station.db import memory_copy, nights
from trapd.station.results import writer

HOURS = [18 + index / 2 for index in range(9)]
INSECTS = make_insects(40)


@pytest.fixture
def station(tmp_path):
    station = StationHarness(tmp_path, alerts={"thresholds": {"planthopper": 10}})
    station.record_tick(0, 17)
    return station


def record_sweeps(station, night_index, hours, insects=INSECTS):
    sweeps = [station.record_sweep(night_index, hour, insects if hour > 18 else []) for hour in hours]
    if hours[-1] == HOURS[-1]:
        station.record_tick(night_index, 22.2)
    return sweeps


def acknowledge_unsaved(station):
    station.publisher.acknowledged_ids |= {message["id"] for message in station.publisher.unsaved}


def resolve_nights(messages):
    """Return the version of each night that an office keeps, by night index, and its conflict count."""
    kept = {}
    conflict_count = 0
    for message in messages:
        if "status" in message:
            received = NightMessage.from_json(json.dumps(message))
            resolution = resolve_versions(kept.get(received.night.day - 1), received)
            conflict_count += resolution.is_conflict
            if resolution.is_accepted:
                kept[received.night.day - 1] = received
    return kept, conflict_count


def load_stored_nights(station):
    with station.database.connect() as connection:
        return {message.night.day - 1: message for message in nights.list_night_messages(connection)}


def list_pest_alerts(messages):
    return [(message["code"], message["id"]) for message in messages if message.get("subject")]


def test_night_and_pest_alert_are_published_from_memory(station):
    with fail_journal_writes():
        record_sweeps(station, 0, HOURS)
    kept, _ = resolve_nights(station.publisher.unsaved)
    assert (kept[0].status, kept[0].groups["planthopper"]) == ("complete", 40)
    assert "above_threshold" in dict(list_pest_alerts(station.publisher.unsaved))
    assert station.publisher.retained[-1]["latest_night"]["groups"]["planthopper"] == 40


def test_replica_inherits_plate_and_running_night(station):
    record_sweeps(station, 0, HOURS)
    station.record_sweep(1, 18, INSECTS)
    with fail_journal_writes():
        record_sweeps(station, 1, HOURS[1:], INSECTS + make_insects(5, z_mm=200))
    kept, _ = resolve_nights(station.publisher.unsaved)
    assert (kept[1].status, kept[1].groups["planthopper"]) == ("complete", 5)
    assert list_pest_alerts(station.publisher.unsaved) == []


@pytest.mark.parametrize("is_online", [True, False])
def test_stored_nights_equal_published_ones_after_recovery(station, is_online):
    record_sweeps(station, 0, HOURS[:2])
    with fail_journal_writes():
        sweeps = record_sweeps(station, 0, HOURS[2:])
    sent = station.publisher.unsaved if is_online else []
    if is_online:
        acknowledge_unsaved(station)
    station.record_tick(0, 23)
    kept, conflict_count = resolve_nights(sent + station.list_messages("night"))
    assert kept == load_stored_nights(station)
    assert conflict_count == 0
    codes = [code for code, _ in list_pest_alerts(sent + station.list_messages("alert"))]
    assert codes.count("above_threshold") == 1

    sweep = sweeps[-1]
    station.writer.write_review(make_correction(sweep.run.started_s, sweep, {0: None}))
    kept, conflict_count = resolve_nights(sent + station.list_messages("night"))
    assert (kept[0].groups["planthopper"], conflict_count) == (39, 0)


@pytest.mark.parametrize("is_disk_repaired", [True, False])
@pytest.mark.parametrize("sweep_count_before_restart", [4, 9])
def test_restart_keeps_night_and_repeats_no_alert(station, is_disk_repaired, sweep_count_before_restart):
    record_sweeps(station, 0, HOURS[:1])
    with fail_journal_writes():
        record_sweeps(station, 0, HOURS[1:sweep_count_before_restart])
    station.restart()
    with nullcontext() if is_disk_repaired else fail_journal_writes():
        if remaining_hours := HOURS[sweep_count_before_restart:]:
            record_sweeps(station, 0, remaining_hours)
        station.record_tick(0, 23)
    messages = station.publisher.unsaved + station.list_messages("night") + station.list_messages("alert")
    kept, _ = resolve_nights(messages)
    assert kept[0].groups["planthopper"] == 40
    assert kept[0].status == ("partial" if remaining_hours else "complete")
    alerts = set(list_pest_alerts(messages))
    assert len(alerts) == len(dict(alerts)) > 0


def test_memory_limits_lose_no_night(station, monkeypatch):
    monkeypatch.setattr(memory_copy, "MAX_COPIED_OBSERVATIONS", 100)
    monkeypatch.setattr(writer, "MAX_BUFFERED_OBSERVATIONS", 500)
    with fail_journal_writes():
        for night_index in range(4):
            record_sweeps(station, night_index, HOURS, make_insects(12, z_mm=10 + 90 * night_index))
        with station.writer.connect_to_results() as connection:
            assert connection.execute("SELECT count(*) FROM insects").fetchone() == (2 * 8 * 12,)
    station.record_tick(3, 23)
    stored = load_stored_nights(station)
    assert [(night.status, night.groups["planthopper"]) for night in stored.values()] == [
        ("complete", 12)
    ] * 4
    assert resolve_nights(station.publisher.unsaved + station.list_messages("night")) == (stored, 0)
    assert query_rows(station.state_dir, "SELECT count(*) FROM sweeps")[0][0] < 9


def test_event_on_which_disk_recovers_is_kept(station):
    with fail_journal_writes():
        record_sweeps(station, 0, HOURS[:-1], make_insects(5))
    station.record_sweep(0, 22, make_insects(200))
    assert load_stored_nights(station)[0].groups["planthopper"] == 200
    assert query_rows(station.state_dir, "SELECT count(*) FROM alerts WHERE code = 'above_threshold'") == [
        (1,)
    ]
    with fail_journal_writes():
        station.record_sweep(0, 22, make_insects(200))
    station.record_tick(0, 22.2)
    assert load_stored_nights(station)[0].status == "complete"


def test_review_does_not_recompute_night_that_lost_sweeps(station, monkeypatch):
    monkeypatch.setattr(writer, "MAX_BUFFERED_OBSERVATIONS", 200)
    with fail_journal_writes():
        *_, sweep = record_sweeps(station, 0, HOURS)
    station.record_tick(0, 23)
    expected = load_stored_nights(station)
    station.writer.write_review(make_correction(sweep.run.started_s, sweep, {0: "brown"}))
    assert load_stored_nights(station) == expected
    assert expected[0].status == "complete"


def test_unreadable_database_gives_empty_copy(station):
    record_sweeps(station, 0, HOURS[:2])
    overwrite_bytes(station.database.path)
    copy = memory_copy.copy_to_memory(station.database)
    assert not copy.is_current
    assert nights.list_night_names(copy.connection) == []
    copy.connection.close()
