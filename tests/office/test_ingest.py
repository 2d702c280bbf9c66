import pytest

from support.office import make_payload, open_office_harness
from trapd.office.ingest import MAX_INSTANCES_PER_STATION
from trapd.office.monitoring import DUPLICATE_ID_EXPIRY_S

DUPLICATE_ID_QUERY = "SELECT station FROM alerts WHERE code = 'shared_id' AND cleared IS NULL"


@pytest.fixture
def office(tmp_path):
    with open_office_harness(tmp_path) as harness:
        yield harness


def make_status_payload(instance_id, second, state="online"):
    return make_payload("status", "a", state=state, run=instance_id, time=f"2026-07-01T00:00:{second:02d}Z")


def test_alternating_instances_raise_one_duplicate_id_alert_until_expiry(office):
    office.ingest_payloads(*map(make_status_payload, "xyxy", range(4)), now_s=0)
    office.check_stations(DUPLICATE_ID_EXPIRY_S - 1)
    assert office.run_query(DUPLICATE_ID_QUERY) == [("a",)]
    office.check_stations(DUPLICATE_ID_EXPIRY_S + 1)
    assert office.run_query(DUPLICATE_ID_QUERY) == []


@pytest.mark.parametrize(
    "late_payload",
    [make_status_payload("x", 0), make_status_payload("x", 2, state="offline")],
    ids=["redelivery", "last_will"],
)
def test_restart_is_not_duplicate_id(office, late_payload):
    office.ingest_payloads(make_status_payload("x", 0), make_status_payload("y", 1), late_payload)
    assert office.run_query(DUPLICATE_ID_QUERY) == []


def test_old_instances_are_pruned(office):
    office.ingest_payloads(*(make_status_payload(f"run-{index}", index) for index in range(30)))
    assert office.run_query("SELECT count(*) FROM runs") == [(MAX_INSTANCES_PER_STATION,)]
