import json
import time
from datetime import date, datetime, timezone

import pytest

from support.office import (
    make_alert_payload,
    make_health_payload,
    make_night_payload,
    make_payload,
    open_office_harness,
)
from trapd.office.monitoring import MIN_RESEND_INTERVAL_S

TIMEOUT_S = 3600
OPEN_ALERTS_QUERY = "SELECT code FROM alerts WHERE cleared IS NULL"
INVENTORY = {"first": "2026-07-01", "last": "2026-07-02", "nights": 2, "revisions": 5}


@pytest.fixture
def office(tmp_path):
    with open_office_harness(tmp_path, silent_after_min=TIMEOUT_S / 60) as harness:
        yield harness


def test_offline_alert_is_raised_once_after_timeout(office):
    office.ingest_payloads(make_payload("status", "a", state="online"), now_s=0)
    office.check_stations(TIMEOUT_S)
    assert office.run_query(OPEN_ALERTS_QUERY) == []
    office.check_stations(TIMEOUT_S + 1)
    office.check_stations(TIMEOUT_S + 2)
    assert office.run_query(OPEN_ALERTS_QUERY) == [("silent",)]


@pytest.mark.parametrize(
    ("payload", "is_retained", "expected_rows"),
    [
        (make_payload("status", "a", state="online"), True, [("silent",)]),
        (make_payload("status", "a", state="offline"), False, [("silent",)]),
        (make_night_payload("a", "2026-07-01", 1), False, []),
    ],
    ids=["retained", "last_will", "live"],
)
def test_offline_alert_is_cleared_only_by_live_message(office, payload, is_retained, expected_rows):
    office.ingest_payloads(make_payload("status", "a", state="online"), now_s=0)
    office.check_stations(2 * TIMEOUT_S)
    office.ingest_payloads(payload, is_retained=is_retained, now_s=2 * TIMEOUT_S)
    office.check_stations(2 * TIMEOUT_S + 1)
    assert office.run_query(OPEN_ALERTS_QUERY) == expected_rows


def test_pest_alert_missing_from_health_is_withdrawn(tmp_path):
    tonight = datetime.now(timezone.utc).date().isoformat()
    withdrawn = make_alert_payload("a", "surge", subject="brown", count=45, night=tonight)
    listed = make_alert_payload("a", "first_arrival", subject="brown", count=45, night=tonight)
    with open_office_harness(tmp_path, {"staff": {"url": "unused"}}) as office:
        office.ingest_payloads(withdrawn, listed)
        assert office.reconcile_station(make_health_payload("a", [listed])) is None
        assert office.run_query(OPEN_ALERTS_QUERY) == [("first_arrival",)]
        (last_queued,) = office.run_query("SELECT message FROM notices ORDER BY number")[-1]
    assert json.loads(last_queued)["alert"] == withdrawn["id"]
    assert json.loads(last_queued)["state"] == "cleared"


def test_missing_revision_is_requested_once_per_interval(office):
    office.ingest_payloads(make_night_payload("a", "2026-07-01", 1, revision=2))
    health = make_health_payload("a", holdings=INVENTORY)
    now_s = time.time()
    command = office.reconcile_station(health, now_s)
    assert (command.first, command.last) == (date(2026, 7, 1), date(2026, 7, 2))
    assert json.loads(command.to_json())["have"] == {"2026-07-01": 2}
    assert office.reconcile_station(health, now_s + 1) is None
    assert office.reconcile_station(health, now_s + MIN_RESEND_INTERVAL_S + 1) is not None


def test_matching_inventory_requests_nothing(office):
    office.ingest_payloads(
        make_night_payload("a", "2026-07-01", 1, revision=2),
        make_night_payload("a", "2026-07-02", 1, revision=3),
    )
    assert office.reconcile_station(make_health_payload("a", holdings=INVENTORY)) is None


def test_unknown_alert_is_requested_only_when_outbox_is_empty(office):
    alerts = [make_alert_payload("a")]
    assert office.reconcile_station(make_health_payload("a", alerts, waiting_messages=1)) is None
    assert office.reconcile_station(make_health_payload("a", alerts)) is not None


def make_sleeping_payload(wake_s):
    wake_time = datetime.fromtimestamp(wake_s, timezone.utc).isoformat()
    return make_payload("status", "a", state="offline", reason="sleeping", sleeping_until=wake_time)


def list_open_faults(office):
    return [alert.fault_code for alert in office.database.list_open_alerts("a", "silent")]


def test_sleeping_station_is_reported_only_if_it_fails_to_wake(office):
    wake_s = 11 * TIMEOUT_S
    office.ingest_payloads(
        make_payload("status", "a", state="online"), make_sleeping_payload(wake_s), now_s=0
    )
    office.check_stations(wake_s + TIMEOUT_S)
    assert list_open_faults(office) == []
    office.check_stations(wake_s + TIMEOUT_S + 1)
    assert list_open_faults(office) == ["offline_sleeping"]
    office.ingest_payloads(make_payload("status", "a", state="online"), now_s=wake_s + 2 * TIMEOUT_S)
    office.check_stations(wake_s + 2 * TIMEOUT_S)
    assert list_open_faults(office) == []


@pytest.mark.parametrize(
    ("reason", "expected_fault"),
    [("stopped", "offline_stopped"), ("connection_lost", "offline_connection_lost"), (None, None)],
)
def test_station_that_woke_early_is_monitored_again(office, reason, expected_fault):
    office.ingest_payloads(
        make_sleeping_payload(11 * TIMEOUT_S),
        make_payload("status", "a", state="online"),
        make_payload("status", "a", state="offline", reason=reason),
        now_s=0,
    )
    office.check_stations(TIMEOUT_S + 1)
    assert list_open_faults(office) == [expected_fault]
