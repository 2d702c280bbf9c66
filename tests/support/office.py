"""Offices for tests, with and without a broker; a webhook; and payloads in the wire format."""

import json
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from datetime import datetime, timezone
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Event, Thread
from uuid import uuid4

from support.waiting import wait_until
from trapd.config.common import MqttConfig
from trapd.config.office import OfficeConfig
from trapd.mqtt.connection import BlockingClient
from trapd.mqtt.validation import parse_message
from trapd.office.alerts import OfficeAlertService
from trapd.office.app import run_office
from trapd.office.db import initialize_database, open_database
from trapd.office.ingest import MessageIngester
from trapd.office.monitoring import StationMonitor


class Webhook(HTTPServer):
    """Records Apprise's JSON notifications on loopback. It rejects the next `failure_count` requests."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _WebhookHandler)
        self.url = f"json://127.0.0.1:{self.server_port}"
        self.notifications = []
        self.failure_count = 0

    def __enter__(self):
        Thread(target=self.serve_forever, args=[0.05]).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def get_lines(self, path="/"):
        bodies = [
            notification["message"] for notification in self.notifications if notification["path"] == path
        ]
        return [line for body in bodies for line in body.splitlines()]


class _WebhookHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        notification = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.server.failure_count:
            self.server.failure_count -= 1
            self.send_response(HTTPStatus.INTERNAL_SERVER_ERROR)
        else:
            self.server.notifications.append(notification | {"path": self.path})
            self.send_response(HTTPStatus.OK)
        self.end_headers()

    def log_message(self, *_):
        pass


def build_office_config(state_dir, mqtt=None, notify=None, **office_keys):
    tables = {
        "office": {"state_dir": state_dir, "timezone": "UTC"} | office_keys,
        "mqtt": mqtt or MqttConfig(),
        "notify": notify or {},
    }
    return OfficeConfig.model_validate(tables)


def query_office(config, query):
    """Return the rows of `query`, or none if the office has not created its tables yet."""
    path = config.office.state_dir / "office.sqlite"
    if not path.exists():
        return []
    with closing(sqlite3.connect(path)) as connection:
        (schema_version,) = connection.execute("PRAGMA user_version").fetchone()
        return connection.execute(query).fetchall() if schema_version else []


def get_payload_topic(payload):
    return f"trapd/{payload['station']}/{payload['schema'].split('/')[1]}"


class OfficeHarness:
    """The office's services on a real database, without a broker or threads."""

    def __init__(self, config, database):
        self.config = config
        self.database = database
        alert_service = OfficeAlertService(database, config.notify)
        self._ingester = MessageIngester(database, alert_service)
        self._monitor = StationMonitor(database, alert_service, config.office.offline_timeout_s)

    def ingest_payloads(self, *payloads, is_retained=False, now_s=None):
        with self.database.transaction():
            for payload in payloads:
                now_s = time.time() if now_s is None else now_s
                self._ingester.ingest_message(parse_payload(payload), json.dumps(payload), is_retained, now_s)

    def check_stations(self, now_s):
        with self.database.transaction():
            self._monitor.check_stations(is_broker_unreachable=False, now_s=now_s)

    def reconcile_station(self, health_payload, now_s=None):
        self.ingest_payloads(health_payload, now_s=now_s)
        with self.database.transaction():
            return self._monitor.reconcile_station(parse_payload(health_payload), now_s or time.time())

    def run_query(self, query):
        return query_office(self.config, query)


@contextmanager
def open_office_harness(state_dir, notify=None, **office_keys):
    initialize_database(state_dir)
    with open_database(state_dir) as database:
        yield OfficeHarness(build_office_config(state_dir, notify=notify, **office_keys), database)


class RunningOffice:
    """Publishes to an office daemon through the broker."""

    def __init__(self, config, client, daemon_future):
        self._config = config
        self._client = client
        self._daemon_future = daemon_future

    def publish_payload(self, payload, topic=None, retain=False):
        text = json.dumps(payload) if isinstance(payload, dict) else payload
        self._client.publish(topic or get_payload_topic(payload), text, retain=retain)

    def wait_until_stored(self):
        """Wait until the daemon has processed everything that was published before."""
        marker = make_payload("status", "marker", state="online", run=uuid4().hex)

        def is_marker_stored():
            if self._daemon_future.done():
                return True
            # Repeated, because the daemon may not have subscribed yet.
            self.publish_payload(marker)
            return (marker["run"],) in query_office(self._config, "SELECT run FROM runs")

        wait_until(is_marker_stored)


@contextmanager
def run_office_in_background(config):
    """Run the daemon on a thread, and yield a RunningOffice once it receives messages."""
    stop_event = Event()
    with ThreadPoolExecutor() as executor, BlockingClient(config.mqtt) as client:
        daemon_future = executor.submit(run_office, config, stop_event)
        try:
            office = RunningOffice(config, client, daemon_future)
            office.wait_until_stored()
            yield office
        finally:
            stop_event.set()
        daemon_future.result()


def parse_payload(payload):
    return parse_message(get_payload_topic(payload), json.dumps(payload).encode())


def make_payload(kind, station_id, **fields):
    envelope = {
        "schema": f"trapd/{kind}/1",
        "id": str(uuid4()),
        "station": station_id,
        "time": datetime.now(timezone.utc).isoformat(),
    }
    return envelope | fields


def make_night_payload(station_id, night, count, revision=1, status="complete", label="brown"):
    """Return a night with `count` insects of `label`. A count above 5 is confirmed."""
    return make_payload(
        "night",
        station_id,
        night=night,
        revision=revision,
        status=status,
        method="live",
        counts={label: count},
        groups={"planthopper": count},
        at_least=status != "complete",
        ranges={},
        group_ranges={},
        ranges_from="bundle",
        site_audited=False,
        reviewed=0,
        model_counts=None,
        beyond_doubt=[label, "planthopper"] if (count or 0) > 5 else [],
        carried_over={},
        lacks=[],
        plate_changed=False,
        effort={
            "planned_minutes": 240,
            "lamp_minutes": 240,
            "rain_minutes": 0,
            "sweeps": 9,
            "complete_sweeps": 9,
            "imaged_share": 1,
            "clock_trusted": True,
        },
        model="test-model",
        runtime="onnxruntime-fp32",
    )


def make_alert_payload(station_id, code="lamp", severity="critical", **overrides):
    payload = make_payload(
        "alert",
        station_id,
        state="raised",
        code=code,
        severity=severity,
        cause="The cause.",
        action="The action.",
        night=None,
        subject=None,
        count=None,
        doubtful=False,
    )
    return payload | {"alert": payload["id"]} | overrides


def make_clearing_payload(alert_payload):
    return alert_payload | {"id": str(uuid4()), "state": "cleared", "severity": "notice"}


def make_health_payload(station_id, alert_payloads=(), **overrides):
    payload = make_payload(
        "health",
        station_id,
        version="0.1.0",
        uptime_s=0,
        clock="network",
        next_sweep=None,
        free_mb=0,
        temperature_c=0,
        waiting_messages=0,
        open_alerts=[],
        model="test-model",
        runtime="onnxruntime-fp32",
        alerts=[
            {"id": alert["id"], "code": alert["code"], "subject": alert["subject"], "acknowledged": False}
            for alert in alert_payloads
        ],
    )
    return payload | overrides
