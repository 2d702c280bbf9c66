"""A real station's messages, applied to a real office without a broker."""

import json

import pytest

from support.office import open_office_harness
from support.station_harness import (
    StationHarness,
    get_timestamp,
    make_correction,
    make_insects,
    overwrite_bytes,
)
from trapd.core.faults import Fault, FaultCode
from trapd.station.backup import restore_backup, write_backup
from trapd.station.db import alerts, outbox

STALL = Fault(FaultCode.STALLED, "X did not reach its position.", "Look for an obstruction.")
EMERGENCY_STOP = Fault(FaultCode.EMERGENCY_STOP, "The emergency stop was pressed.", "Release it.")


@pytest.fixture
def office(tmp_path):
    (tmp_path / "office").mkdir()
    with open_office_harness(tmp_path / "office", {"staff": {"url": "unused"}}) as harness:
        yield harness


@pytest.fixture
def station(tmp_path):
    return create_station(tmp_path / "station")


def create_station(state_dir):
    state_dir.mkdir()
    return StationHarness(state_dir)


def deliver_messages(station, office, hour):
    """Move the outbox to the office, and then send health. Return the office's resend command, if any."""
    now_s = get_timestamp(0, hour)
    with station.database.connect() as connection:
        messages = outbox.fetch_pending_messages(connection, 1000, [], [])
        outbox.delete_messages(connection, [message.id for message in messages])
    payloads = [json.loads(message.payload) for message in messages if not message.topic.endswith("/sweep")]
    office.ingest_payloads(*payloads, now_s=now_s)
    return office.reconcile_station(station.health.report_health(now_s).to_dict(), now_s)


def get_office_result(office):
    ((status, counts),) = office.run_query("SELECT status, counts FROM nights WHERE night = '2027-07-01'")
    return status, json.loads(counts)["planthopper"]


def list_notifications(office, code):
    messages = [json.loads(row[0]) for row in office.run_query("SELECT message FROM notices ORDER BY number")]
    return [message for message in messages if message["code"] == code]


def get_open_alerts(station, office, code):
    """Return the open alert with `code` at the station, and at the office."""
    with station.database.connect() as connection:
        (stored,) = alerts.list_open_alerts_with_code(connection, code)
    (received,) = office.database.list_open_alerts("test", code)
    return stored.message, received


def record_sweeps(station, first_hour, sweep_count, insects):
    return [station.record_sweep(0, first_hour + index / 2, insects) for index in range(sweep_count)]


def back_up_station(station):
    config_path = station.state_dir.parent / "trapd.toml"
    config_path.touch()
    path = station.state_dir.parent / "backup.zip"
    write_backup(path, station.config, config_path, include_images=False)
    return path


def restore_station(station, backup_path):
    restore_backup(backup_path, station.config, replace=True)
    station.restart()


def test_restored_old_backup_leaves_complete_night_and_its_alert(station, office):
    record_sweeps(station, 18, 2, make_insects(50))
    backup_path = back_up_station(station)
    record_sweeps(station, 19, 7, make_insects(400))
    station.record_tick(0, 22.2)
    deliver_messages(station, office, 22.3)

    restore_station(station, backup_path)
    station.record_tick(0, 23)
    assert station.get_night_message(0)["groups"]["planthopper"] == 50
    assert deliver_messages(station, office, 23) is None
    assert get_office_result(office) == ("complete", 400)
    assert [alert["count"] for alert in list_notifications(office, "night_conflict")] == [400]
    assert [alert["state"] for alert in list_notifications(office, "above_threshold")] == ["raised"]


def test_correction_after_restore_lowers_count(station, office):
    sweeps = record_sweeps(station, 18, 9, make_insects(50))
    station.record_tick(0, 22.2)
    deliver_messages(station, office, 22.3)

    restore_station(station, back_up_station(station))
    station.record_tick(0, 23)
    labels = dict.fromkeys(range(20), "other_insect")
    station.writer.write_event(make_correction(get_timestamp(0, 23), sweeps[-1], labels))
    assert deliver_messages(station, office, 23) is None
    assert get_office_result(office) == ("complete", 30)
    assert list_notifications(office, "night_conflict") == []


def test_blank_board_replaces_running_night(tmp_path, station, office):
    for index in range(5):
        station.record_sweep(0, 18 + index / 2, make_insects(9 * (index + 1)))
    deliver_messages(station, office, 20.2)

    new_station = create_station(tmp_path / "new")
    record_sweeps(new_station, 21, 3, make_insects(800))
    new_station.record_tick(0, 22.2)
    assert deliver_messages(new_station, office, 22.3) is None
    assert get_office_result(office) == ("partial", 800)
    assert len(list_notifications(office, "night_conflict")) == 1


def test_recovery_without_backup_leaves_complete_night(station, office):
    station.record_sweep(-1, 22, make_insects(180))
    lost_entries = list((station.state_dir / "journal").iterdir())
    station.record_night(0, make_insects(200), make_insects(240))
    deliver_messages(station, office, 22.3)
    assert get_office_result(office) == ("complete", 60)

    for path in lost_entries:
        path.unlink(missing_ok=True)
    for path in station.state_dir.rglob("*.sqlite*"):
        overwrite_bytes(path)
    station.restart()
    station.record_tick(0, 23)
    assert station.get_night_message(0)["revision"] > 1000
    assert deliver_messages(station, office, 23) is None
    assert get_office_result(office) == ("complete", 60)
    assert len(list_notifications(office, "night_conflict")) == 1


def test_pest_alert_count_follows_night_without_more_messages(station, office):
    station.record_night(0, [], make_insects(150), make_insects(250), make_insects(379))
    assert station.list_alert_states() == [("first_arrival", "raised"), ("above_threshold", "raised")]
    deliver_messages(station, office, 22.3)
    stored, received = get_open_alerts(station, office, "above_threshold")
    assert stored.count == 379
    assert "379" in stored.cause
    assert received == stored
    assert [alert["count"] for alert in list_notifications(office, "above_threshold")] == [150]


@pytest.mark.parametrize(
    ("label", "indices", "expected"),
    [
        ("brown", [range(379, 577)], [(None, 379), (379, 577)]),
        ("brown", [range(379, 450), range(450, 570), range(570, 577)], [(None, 379), (379, 570)]),
        ("brown", [range(379, 500)], [(None, 379)]),
        ("other_insect", [range(200)], [(None, 379), (379, 179)]),
    ],
    ids=["one_review", "three_reviews", "under_half", "lower"],
)
def test_review_that_moves_alerted_count_by_half_notifies_once(station, office, label, indices, expected):
    insects = make_insects(379) + make_insects(198, "other_insect", z_mm=200)
    sweeps = record_sweeps(station, 18, 2, insects)
    station.record_tick(0, 22.2)
    for index_range in indices:
        labels = dict.fromkeys(index_range, label)
        station.writer.write_event(make_correction(get_timestamp(0, 23), sweeps[-1], labels))
    published = station.list_messages("alert")
    deliver_messages(station, office, 23)
    office.ingest_payloads(*published, now_s=get_timestamp(0, 23))

    notifications = list_notifications(office, "above_threshold")
    assert [(alert.get("previous_count"), alert["count"]) for alert in notifications] == expected
    assert len(list_notifications(office, "first_arrival")) == 1
    assert len({alert["alert"] for alert in notifications}) == 1
    assert len({alert["id"] for alert in published}) == len(published)
    stored, received = get_open_alerts(station, office, "above_threshold")
    assert stored.count == received.count == get_office_result(office)[1]


def test_equipment_alert_cause_follows_latest_fault_without_more_messages(station, office):
    for index, fault in enumerate([STALL, STALL, EMERGENCY_STOP]):
        station.record_sweep(0, 18 + index / 2, [], fault, stops_observed=0)
    assert [alert["fault"] for alert in station.list_messages("alert")] == ["stalled"]
    deliver_messages(station, office, 19.2)
    stored, received = get_open_alerts(station, office, "rig")
    assert (stored.fault_code, stored.cause) == ("emergency_stop", EMERGENCY_STOP.cause)
    assert received == stored
    assert len(list_notifications(office, "rig")) == 1


def test_changing_reading_in_cause_adds_no_health_message(station):
    for minute in range(3):
        station.record_tick(0, 13 + minute / 60, temperature_c=90)
    health_count = len(station.publisher.retained)
    for minute in range(3, 10):
        station.record_tick(0, 13 + minute / 60, temperature_c=90 + minute)
    assert len(station.publisher.retained) == health_count
    assert "99" in station.health.latest_message.alerts[0].detail.cause
