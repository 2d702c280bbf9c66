"""The office daemon with a real broker."""

import json
import logging
import random
from contextlib import closing
from datetime import datetime, timedelta, timezone
from threading import Event

import pytest

from support.office import (
    Webhook,
    build_office_config,
    make_night_payload,
    make_payload,
    query_office,
    run_office_in_background,
)
from support.waiting import wait_until
from trapd.mqtt.connection import BlockingClient
from trapd.office import app
from trapd.office.db import DATABASE_FILE, OfficeDatabase, initialize_database
from trapd.office.subscriber import Subscriber
from trapd.utils.filesystem import LockHeldError
from trapd.utils.sqlite import connect

NIGHTS_QUERY = "SELECT station, night, revision FROM nights"


def create_persistent_session(config):
    with run_office_in_background(config):
        pass


@pytest.mark.parametrize("protocol", ["5", "3.1.1"])
def test_office_keeps_highest_revision_of_messages_queued_while_stopped(tmp_path, mosquitto, protocol):
    config = build_office_config(tmp_path, mosquitto.config.model_copy(update={"protocol": protocol}))
    payloads = 2 * [
        make_night_payload("a", night, count=revision, revision=revision)
        for night in ("2026-07-01", "2026-07-02")
        for revision in range(1, 6)
    ]
    random.Random(0).shuffle(payloads)
    create_persistent_session(config)
    with BlockingClient(mosquitto.config) as client:
        for payload in payloads:
            client.publish("trapd/a/night", json.dumps(payload))
    with run_office_in_background(config):
        assert query_office(config, NIGHTS_QUERY) == [("a", "2026-07-01", 5), ("a", "2026-07-02", 5)]


def test_message_is_redelivered_if_database_write_failed(tmp_path, mosquitto):
    config = build_office_config(tmp_path, mosquitto.config)
    create_persistent_session(config)
    with BlockingClient(mosquitto.config) as client:
        client.publish("trapd/a/night", json.dumps(make_night_payload("a", "2026-07-01", 1)))

    retry_delays_s = []
    with (
        Subscriber(config.mqtt, initialize_database(tmp_path)) as subscriber,
        closing(connect(tmp_path / DATABASE_FILE)) as connection,
    ):
        connection.execute("PRAGMA query_only = ON")
        collector = app.Collector(config, OfficeDatabase(connection), subscriber, Event())
        wait_until(lambda: subscriber.is_connected)
        # A marker from the earlier run may be queued first, so take the whole backlog in one batch.
        receive_batch = subscriber.receive_batch
        batch = []

        def has_received_night():
            batch.extend(receive_batch(0.1))
            return any(message.topic == "trapd/a/night" for message in batch)

        wait_until(has_received_night)
        subscriber.receive_batch = lambda timeout_s: batch
        collector.run_iteration(retry_delays_s.append)
    assert retry_delays_s == [app.DATABASE_RETRY_DELAY_S]
    assert query_office(config, NIGHTS_QUERY) == []

    with run_office_in_background(config):
        assert query_office(config, NIGHTS_QUERY) == [("a", "2026-07-01", 1)]


def test_second_office_on_same_directory_is_rejected(tmp_path, mosquitto):
    config = build_office_config(tmp_path, mosquitto.config)
    with run_office_in_background(config), pytest.raises(LockHeldError):
        app.run_office(config, Event())


def test_invalid_messages_are_logged_and_skipped(tmp_path, mosquitto, caplog):
    config = build_office_config(tmp_path, mosquitto.config)
    valid_payload = make_night_payload("good", "2026-07-01", 7)
    invalid_payloads = [b"\xff\xfe", b"x" * 20_000_000, valid_payload | {"revision": 9}]
    with run_office_in_background(config) as office:
        office.publish_payload(valid_payload)
        for payload in invalid_payloads:
            office.publish_payload(payload, "trapd/bad/night")
        office.publish_payload(make_night_payload("good", "2026-07-02", 8))
        office.wait_until_stored()
    assert query_office(config, NIGHTS_QUERY) == [("good", "2026-07-01", 1), ("good", "2026-07-02", 1)]
    logged_topics = [record.args[0] for record in caplog.records if record.levelno == logging.WARNING]
    assert logged_topics == ["trapd/bad/night"] * len(invalid_payloads)


def test_retained_message_does_not_update_last_seen_after_restart(tmp_path, mosquitto):
    config = build_office_config(tmp_path, mosquitto.config)
    query = "SELECT heard_s FROM stations WHERE station = 'a'"
    with run_office_in_background(config) as office:
        office.publish_payload(make_payload("status", "a", state="online"), retain=True)
        office.wait_until_stored()
    expected_rows = query_office(config, query)
    assert len(expected_rows) == 1
    with run_office_in_background(config):
        assert query_office(config, query) == expected_rows


def test_offline_alert_mentions_unreachable_broker(tmp_path, mosquitto):
    with Webhook() as webhook:
        notify = {"staff": {"url": webhook.url, "gather_s": 0}}
        config = build_office_config(tmp_path, mosquitto.config, notify, silent_after_min=0.05)
        with run_office_in_background(config):
            mosquitto.stop()
            wait_until(lambda: any("broker" in line for line in webhook.get_lines()))
    assert query_office(config, "SELECT station, code FROM alerts") == [("marker", "silent")]


def test_morning_report_waits_for_grace_period(tmp_path, mosquitto, monkeypatch):
    yesterday = (datetime.now(timezone.utc) - timedelta(days=1)).date().isoformat()
    with Webhook() as webhook:
        notify = {"staff": {"url": webhook.url, "morning_report": True}}
        config = build_office_config(tmp_path, mosquitto.config, notify, report_at="00:00")
        with run_office_in_background(config) as office:
            office.publish_payload(make_night_payload("a", yesterday, 3))
            office.wait_until_stored()
        assert not (tmp_path / "reports").exists()

        monkeypatch.setattr(app, "GRACE_PERIOD_S", 0)
        with run_office_in_background(config):
            wait_until(lambda: webhook.notifications)
    assert yesterday in webhook.notifications[0]["title"]
    assert (tmp_path / "reports/season.xlsx").exists()
