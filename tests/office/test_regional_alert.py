import json
from datetime import datetime, time, timedelta, timezone

import numpy as np
import pytest

from support.count_matrices import FIRST_NIGHT, build_matrix, get_night
from support.office import (
    Webhook,
    build_office_config,
    make_night_payload,
    open_office_harness,
    run_office_in_background,
)
from support.waiting import wait_until
from trapd.core.regional_rise import find_regional_rises
from trapd.office.alerts import OfficeAlertService
from trapd.office.regional_alert import RegionalRiseMonitor, list_regional_alerts

STATION_IDS = ["east-1", "east-2", "east-3"]
QUIET_COUNTS = [3] * 10
RECIPIENTS = {
    "all": {"url": "json://127.0.0.1"},
    "east": {"url": "json://127.0.0.1", "stations": "east-2"},
    "west": {"url": "json://127.0.0.1", "stations": "west-*"},
}


@pytest.fixture
def office(tmp_path):
    with open_office_harness(tmp_path, notify=RECIPIENTS) as harness:
        yield harness


def send_counts(office, counts, station_ids=STATION_IDS, first_index=0, revision=1):
    office.ingest_payloads(
        *(
            make_night_payload(station_id, get_night(index).isoformat(), count, revision)
            for station_id in station_ids
            for index, count in enumerate(counts, first_index)
        )
    )


def check_rises(office, night_index):
    """Check on the morning after the night, and return the open alerts."""
    now = datetime.combine(get_night(night_index + 1), time(7), timezone.utc)
    alert_service = OfficeAlertService(office.database, office.config.notify)
    RegionalRiseMonitor(office.database, alert_service, office.config).check_if_due(now.timestamp())
    return list_regional_alerts(office.database, now.date())


def list_notifications(office):
    rows = office.run_query("SELECT recipient, message FROM notices ORDER BY number")
    return [(recipient, json.loads(message)["state"]) for recipient, message in rows]


def test_rise_notifies_recipients_of_its_stations_once(office):
    send_counts(office, QUIET_COUNTS, [*STATION_IDS, "east-4", "west-1"])
    for index, count in enumerate([80, 600, 900, 300, 40], 10):
        send_counts(office, [count], first_index=index)
        if index == 12:
            send_counts(office, [5000], ["east-4"], index)
        (alert,) = check_rises(office, index)
    assert (alert.code, alert.subject, alert.night, alert.count) == (
        "regional_rise",
        "brown",
        get_night(10),
        4,
    )
    assert alert.station_ids == ("east-4", *STATION_IDS)
    assert list_notifications(office) == [("all", "raised"), ("east", "raised")]


def test_second_wave_raises_second_alert(office):
    send_counts(office, [*QUIET_COUNTS, 300, *QUIET_COUNTS])
    check_rises(office, 10)
    send_counts(office, [400], first_index=21)
    assert [alert.night for alert in check_rises(office, 21)] == [get_night(21)]
    assert len(list_notifications(office)) == 4


def test_rise_at_two_stations_raises_no_alert(office):
    send_counts(office, [*QUIET_COUNTS, 300], STATION_IDS[:2])
    assert check_rises(office, 10) == []


@pytest.mark.parametrize("age_days", [8, 40, 365])
def test_old_rise_raises_no_alert(office, age_days):
    send_counts(office, [*QUIET_COUNTS, *[300] * 9])
    check_rises(office, 10 + age_days)
    assert office.run_query("SELECT * FROM alerts") == []


def test_imported_counts_are_only_baseline(office):
    nights = {get_night(index): {"brown": count} for index, count in enumerate([*QUIET_COUNTS, 300])}
    with office.database.transaction():
        for station_id in STATION_IDS:
            office.database.counts.save_imported_counts(station_id, nights)
    assert check_rises(office, 10) == []
    send_counts(office, [300], first_index=11)
    assert len(check_rises(office, 11)) == 1


def test_review_that_removes_rise_withdraws_alert(office):
    send_counts(office, [*QUIET_COUNTS, 300])
    check_rises(office, 10)
    send_counts(office, [4], ["east-1"], first_index=10, revision=2)
    assert check_rises(office, 11) == []
    assert list_notifications(office)[2:] == [("all", "cleared"), ("east", "cleared")]


def test_stations_rise_together_within_three_nights():
    rows = [[*QUIET_COUNTS, *[3] * delay, 300, *[3] * (4 - delay)] for delay in range(4)]
    (rise,) = find_regional_rises(build_matrix(*rows[:3]), 20, 3)
    assert rise.first - FIRST_NIGHT == timedelta(days=12)
    assert find_regional_rises(build_matrix(rows[0], rows[1], rows[3]), 20, 3) == []


@pytest.mark.parametrize("station_count", [12, 1000])
def test_noise_causes_no_rise(station_count):
    generator = np.random.default_rng(7)
    counts = generator.poisson(15 * generator.lognormal(0, 0.4, (station_count, 150)))
    assert find_regional_rises(build_matrix(*counts), 20, 3) == []


def test_daemon_sends_rise_to_webhook(tmp_path, mosquitto):
    today = datetime.now(timezone.utc).date()
    with Webhook() as webhook:
        config = build_office_config(
            tmp_path, mosquitto.config, {"staff": {"url": webhook.url, "gather_s": 0}}
        )
        with run_office_in_background(config) as running_office:
            for age_days, count in enumerate([300, 3, 3, 3], 1):
                night = (today - timedelta(days=age_days)).isoformat()
                for station_id in STATION_IDS:
                    running_office.publish_payload(make_night_payload(station_id, night, count))
            wait_until(lambda: any(", ".join(STATION_IDS) in line for line in webhook.get_lines()))
