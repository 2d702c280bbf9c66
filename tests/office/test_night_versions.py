"""Which version of a night the office keeps, when a station's database is restored or replaced."""

import itertools
import json
import time
from datetime import date, datetime, timedelta, timezone

import pytest

from support.office import (
    make_alert_payload,
    make_clearing_payload,
    make_health_payload,
    make_night_payload,
    open_office_harness,
)
from trapd.office.monitoring import MIN_RESEND_INTERVAL_S

TODAY = datetime.now(timezone.utc).date()
NIGHT = TODAY - timedelta(days=1)


@pytest.fixture
def office(tmp_path):
    with open_office_harness(tmp_path, {"staff": {"url": "unused"}}) as harness:
        yield harness


def make_version(database, revision, status, count, sweeps=9, hour=22, night=NIGHT, **overrides):
    payload = make_night_payload("a", night.isoformat(), count, revision, status)
    payload["effort"] |= {"sweeps": sweeps, "complete_sweeps": sweeps}
    payload["time"] = f"{night}T{hour}:00:00Z"
    return payload | ({"database": database} if database else {}) | overrides


def make_reviewed_version(database, revision, count, model_count, reviewed=5, **overrides):
    review = {"reviewed": reviewed, "model_counts": {"brown": model_count}}
    return make_version(database, revision, "complete", count, **review, **overrides)


def make_holdings(*versions):
    nights = sorted(version["night"] for version in versions)
    revision_sum = sum(version["revision"] for version in versions)
    return {"first": nights[0], "last": nights[-1], "nights": len(nights), "revisions": revision_sum}


def get_stored_result(office):
    message = office.database.get_night_message("a", NIGHT)
    return message.status, message.groups["planthopper"]


def list_notifications(office):
    messages = [json.loads(row[0]) for row in office.run_query("SELECT message FROM notices ORDER BY number")]
    return [(message["code"], message["state"]) for message in messages]


COMPLETE = make_version("A", 10, "complete", 400)
CONFLICTS = {
    "restored_backup": (
        COMPLETE,
        make_version("B", 1001, "partial", 50, sweeps=2, inherits={"A": 2}),
        ("complete", 400),
    ),
    "missed_after_restore": (COMPLETE, make_version("B", 1, "missed", None, sweeps=0), ("complete", 400)),
    "recovered_from_nothing": (
        make_version("A", 10, "complete", 60),
        make_version("B", 1010, "complete", 240),
        ("complete", 60),
    ),
    "inflated_count_with_one_review": (
        make_version("A", 10, "complete", 60),
        make_reviewed_version("B", 1011, 239, 240, reviewed=1),
        ("complete", 60),
    ),
    "reviews_lost_in_restore": (
        make_reviewed_version("A", 12, 300, 400, reviewed=100),
        make_reviewed_version("B", 1001, 399, 400, reviewed=1, inherits={"A": 10}),
        ("complete", 300),
    ),
    "correction_of_slightly_higher_count": (
        make_version("A", 10, "complete", 120),
        make_reviewed_version("B", 1011, 0, 123, reviewed=123, counts={"brown": 0, "other_insect": 123}),
        ("complete", 0),
    ),
    "correction_after_lost_confirmations": (
        make_reviewed_version("A", 12, 120, 120, reviewed=100),
        make_reviewed_version("B", 1001, 60, 120, reviewed=60, hour=23, inherits={"A": 10}),
        ("complete", 60),
    ),
    "recount_lost_in_restore": (
        make_reviewed_version("A", 12, 60, 70, reviewed=60, model="adapted"),
        make_reviewed_version("B", 1001, 120, 121, reviewed=1, hour=23, inherits={"A": 10}),
        ("complete", 60),
    ),
    "new_board_with_more_sweeps": (
        make_version("A", 3, "running", 45, sweeps=3, hour=19),
        make_version("B", 2, "partial", 800, sweeps=6),
        ("partial", 800),
    ),
    "new_board_with_fewer_later_sweeps": (
        make_version("A", 7, "running", 45, sweeps=7, hour=21),
        make_version("B", 2, "partial", 800, sweeps=2),
        ("partial", 800),
    ),
    "fewer_sweeps_with_higher_count": (
        make_version("A", 9, "partial", 400, sweeps=8),
        make_version("B", 1002, "partial", 900, sweeps=1, hour=23),
        ("partial", 400),
    ),
    "legacy_restored_backup": (
        make_version(None, 10, "complete", 400),
        make_version(None, 1001, "partial", 50, sweeps=2, hour=23),
        ("complete", 400),
    ),
    "legacy_new_board": (
        make_version(None, 3, "running", 45, sweeps=3, hour=19),
        make_version(None, 2, "partial", 800, sweeps=6),
        ("partial", 800),
    ),
}
UPDATES = {
    "same_database_obscured": (COMPLETE, make_version("A", 11, "partial", 400, sweeps=7)),
    "correction_after_restore": (COMPLETE, make_reviewed_version("B", 1001, 120, 400, inherits={"A": 10})),
    "recount_after_restore": (COMPLETE, make_version("B", 1001, "complete", 450, inherits={"A": 10})),
    "correction_after_replay": (COMPLETE, make_reviewed_version("B", 1011, 120, 400)),
    "replay_with_same_result": (COMPLETE, make_version("B", 1010, "complete", 400)),
    "observed_after_missed": (
        make_version("A", 1, "missed", None, sweeps=0),
        make_version("B", 1, "partial", 5),
    ),
    "upgrade": (
        make_version(None, 10, "complete", 400),
        make_version("B", 11, "partial", 9, inherits={"": 10}),
    ),
    "legacy_correction": (make_version(None, 10, "complete", 400), make_reviewed_version(None, 11, 120, 400)),
    "legacy_correction_after_restore": (
        make_version(None, 10, "complete", 400),
        make_reviewed_version(None, 1001, 120, 400),
    ),
}


@pytest.mark.parametrize(("stored", "received", "expected"), CONFLICTS.values(), ids=CONFLICTS)
def test_diverged_night_keeps_more_complete_version_and_reports_once(office, stored, received, expected):
    office.ingest_payloads(stored, received, stored, received)
    assert get_stored_result(office) == expected
    assert list_notifications(office) == [("night_conflict", "raised")]
    (alert,) = office.database.list_open_night_alerts("a", NIGHT)
    assert alert.count == expected[1]


@pytest.mark.parametrize(("stored", "received"), UPDATES.values(), ids=UPDATES)
def test_later_version_replaces_night_without_conflict(office, stored, received):
    office.ingest_payloads(stored, received, stored)
    assert office.database.get_night_message("a", NIGHT).id == received["id"]
    assert list_notifications(office) == []


def test_complete_version_is_kept_in_every_order_of_delivery(tmp_path):
    versions = [
        make_version("A", 2, "running", 50, sweeps=2, hour=18),
        COMPLETE,
        make_version("B", 1001, "partial", 50, sweeps=2, hour=23, inherits={"A": 2}),
        make_version("C", 1, "partial", 900, sweeps=1, hour=23),
    ]
    with open_office_harness(tmp_path) as office:
        for index, ordered in enumerate(itertools.permutations(versions)):
            office.ingest_payloads(*(version | {"station": f"s{index}"} for version in ordered))
            assert office.database.get_night_message(f"s{index}", NIGHT).id == COMPLETE["id"]


def test_conflict_is_cleared_when_replay_catches_up(office):
    office.ingest_payloads(
        make_reviewed_version("A", 12, 300, 400, reviewed=100),
        make_version("B", 1001, "running", 50, sweeps=2, hour=18),
        make_reviewed_version("B", 1002, 350, 400, reviewed=50),
        make_reviewed_version("B", 1003, 300, 400, reviewed=100),
    )
    assert list_notifications(office) == [("night_conflict", "raised"), ("night_conflict", "cleared")]


@pytest.mark.parametrize(("stored", "received", "_expected"), CONFLICTS.values(), ids=CONFLICTS)
def test_reconciliation_does_not_request_rejected_version_again(office, stored, received, _expected):
    office.ingest_payloads(stored, received)
    health = make_health_payload("a", holdings=make_holdings(received), database=received.get("database"))
    assert office.reconcile_station(health) is None


def test_reconciliation_requests_lower_revision_of_new_database(office):
    old = make_version("A", 7, "running", 45, sweeps=3, hour=19)
    lost = make_version("B", 2, "partial", 800, sweeps=6)
    office.ingest_payloads(old)
    health = make_health_payload("a", holdings=make_holdings(lost), database="B")
    assert office.reconcile_station(health).known_revisions == {}
    office.ingest_payloads(lost)
    assert get_stored_result(office) == ("partial", 800)

    # Two boards that run at once under one id.
    old_health = make_health_payload("a", holdings=make_holdings(old), database="A")
    commands = [
        office.reconcile_station(payload, time.time() + index * 2 * MIN_RESEND_INTERVAL_S)
        for index, payload in enumerate([old_health, health] * 3)
    ]
    assert commands == [None] * 6


@pytest.mark.parametrize("name", ["restored_backup", "legacy_restored_backup"])
def test_restored_database_does_not_withdraw_alert_that_it_lacks(office, name):
    stored, received, _ = CONFLICTS[name]
    alert = make_alert_payload("a", "above_threshold", subject="brown", count=400, night=NIGHT.isoformat())
    office.ingest_payloads(alert, stored, received)
    office.reconcile_station(make_health_payload("a", database=received.get("database")))
    assert list_notifications(office) == [("above_threshold", "raised"), ("night_conflict", "raised")]


def test_future_nights_are_never_latest_and_are_deleted_after_clock_repair(office):
    future = [make_version("A", 1, "missed", None, 0, night=TODAY + timedelta(days)) for days in (2, 366)]
    office.ingest_payloads(COMPLETE, *future)
    assert office.database.get_latest_night_row("a", TODAY).night == NIGHT
    # While the station still holds them, deleting them would make the office request them again.
    health = make_health_payload("a", holdings=make_holdings(COMPLETE, *future), database="A")
    assert office.reconcile_station(health) is None
    assert office.reconcile_station(health | {"holdings": make_holdings(COMPLETE)}) is None
    assert office.database.get_latest_night_row("a", date.max).night == NIGHT


@pytest.mark.parametrize(("database", "expected_count"), [("A", 1), ("B", 2), (None, 2)])
def test_night_before_inventory_is_deleted_only_by_its_own_database(office, database, expected_count):
    office.ingest_payloads(make_version("A", 9, "complete", 7, night=NIGHT - timedelta(365)), COMPLETE)
    office.reconcile_station(make_health_payload("a", holdings=make_holdings(COMPLETE), database=database))
    assert office.run_query("SELECT count(*) FROM nights") == [(expected_count,)]


def test_withdrawn_alert_is_notified_when_new_database_raises_its_id_again(office):
    raised = make_alert_payload("a", "surge", subject="brown", count=40, time=f"{NIGHT}T19:00:00Z")
    cleared = make_clearing_payload(raised) | {"time": f"{NIGHT}T20:00:00Z"}
    raised_again = raised | {"count": 800, "time": f"{NIGHT}T21:00:00Z"}
    office.ingest_payloads(raised, cleared, raised, raised_again, raised_again)
    assert [state for _, state in list_notifications(office)] == ["raised", "cleared", "raised"]


def test_station_clock_in_past_deletes_no_night(office):
    office.ingest_payloads(COMPLETE)
    office.reconcile_station(make_health_payload("a", time="2001-01-01T00:00:00Z", database="B"))
    assert get_stored_result(office) == ("complete", 400)
