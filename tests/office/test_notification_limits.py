import json
import re
from contextlib import contextmanager
from datetime import datetime, timedelta, timezone
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest
from apprise.plugins.dingtalk import NotifyDingTalk
from apprise.plugins.feishu import NotifyFeishu

from support.office import make_alert_payload, make_night_payload, open_office_harness
from support.waiting import wait_until
from trapd.office.notifications.dispatcher import RecipientSender
from trapd.office.reports import write_report_if_due
from trapd.utils.backoff import Backoff

STATION_IDS = [f"稻田监测站点{index:03}" for index in range(300)]


class LimitedHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        is_accepted = (
            len(body) <= self.server.max_bytes and self.server.rejected_count >= self.server.outage_count
        )
        if is_accepted:
            self.server.texts.append(json.dumps(json.loads(body), ensure_ascii=False))
        else:
            self.server.rejected_count += 1
        response = b'{"errcode": 0, "code": 0}'
        self.send_response(HTTPStatus.OK if is_accepted else HTTPStatus.BAD_REQUEST)
        self.send_header("Content-Length", str(len(response)))
        self.end_headers()
        self.wfile.write(response)

    def log_message(self, *_):
        pass


@contextmanager
def run_service(max_bytes, outage_count=0):
    """Serve a webhook that rejects its first `outage_count` requests, and any above `max_bytes`."""
    with HTTPServer(("127.0.0.1", 0), LimitedHandler) as server:
        server.max_bytes = max_bytes
        server.outage_count = outage_count
        server.rejected_count = 0
        server.texts = []
        Thread(target=server.serve_forever, args=[0.05]).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture(autouse=True)
def disable_delays(monkeypatch):
    monkeypatch.setattr(Backoff, "is_due", True)
    monkeypatch.setattr("apprise.url.URLBase.throttle", lambda *_, **__: None)


def send_until(office, is_done):
    sender = RecipientSender("staff", office.config.notify["staff"], office.config.office)

    def poll_sender():
        sender.send_due_notifications(office.database)
        return is_done()

    wait_until(poll_sender)


def send_alerts(tmp_path, url, severity):
    with open_office_harness(tmp_path, {"staff": {"url": url, "gather_s": 0, "language": "zh"}}) as office:
        office.ingest_payloads(
            *(make_alert_payload(name, "rig", severity, fault="stalled") for name in STATION_IDS)
        )
        send_until(office, lambda: not office.run_query("SELECT * FROM notices"))


def list_named_stations(*texts):
    return sorted(re.findall(r"稻田监测站点\d+", " ".join(texts)))


@pytest.mark.parametrize(
    ("plugin", "url"),
    [
        (NotifyDingTalk, "dingtalk://token"),
        (NotifyDingTalk, "dingtalk://token?format=markdown"),
        (NotifyFeishu, "feishu://token"),
    ],
)
def test_chinese_digest_fits_byte_limit(tmp_path, monkeypatch, plugin, url):
    with run_service(20_000) as service:
        monkeypatch.setattr(plugin, "notify_url", f"http://127.0.0.1:{service.server_port}/")
        send_alerts(tmp_path, url, "critical")
    assert service.rejected_count == 0
    assert list_named_stations(*service.texts) == STATION_IDS


@pytest.mark.parametrize(("max_bytes", "outage_count"), [(8000, 0), (10**6, 12)], ids=["limit", "outage"])
def test_repeated_rejection_loses_no_alert(tmp_path, max_bytes, outage_count):
    with run_service(max_bytes, outage_count) as service:
        send_alerts(tmp_path, f"json://127.0.0.1:{service.server_port}", "warning")
    assert list_named_stations(*service.texts) == STATION_IDS


@pytest.mark.parametrize(("max_bytes", "outage_count"), [(8000, 0), (10**6, 12)], ids=["limit", "outage"])
def test_morning_report_is_as_complete_as_service_allows(tmp_path, max_bytes, outage_count):
    now = datetime.now(timezone.utc)
    yesterday = (now - timedelta(days=1)).date().isoformat()
    with run_service(max_bytes, outage_count) as service:
        notify = {"staff": {"url": f"json://127.0.0.1:{service.server_port}", "morning_report": True}}
        with open_office_harness(tmp_path, notify, report_at="00:00") as office:
            office.ingest_payloads(*(make_night_payload(name, yesterday, 3) for name in STATION_IDS))
            write_report_if_due(office.database, office.config.office, now)
            send_until(office, lambda: office.database.get_report_sent_date("staff"))
    listed_ids = list_named_stations(service.texts[-1])
    assert listed_ids == STATION_IDS if outage_count else len(listed_ids) > 50
