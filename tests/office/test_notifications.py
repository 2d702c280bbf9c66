from datetime import datetime, timedelta, timezone
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.office import (
    Webhook,
    make_alert_payload,
    make_clearing_payload,
    make_night_payload,
    make_payload,
    open_office_harness,
    parse_payload,
)
from support.waiting import wait_until
from trapd.config.office import RecipientConfig
from trapd.errors import TrapdError
from trapd.i18n import Translator
from trapd.i18n.fault_texts import explain_fault
from trapd.office.notifications.dispatcher import NotificationChannel, RecipientSender
from trapd.office.notifications.formatting import format_alerts
from trapd.office.reports import write_report_if_due

UTC = ZoneInfo("UTC")


@pytest.fixture
def webhook():
    with Webhook() as server:
        yield server


def create_senders(office):
    return [
        RecipientSender(name, recipient, office.config.office)
        for name, recipient in office.config.notify.items()
    ]


def drain_queue(office):
    """Poll new senders, as a restarted daemon would, until the queue is empty."""
    senders = create_senders(office)

    def poll_senders():
        for sender in senders:
            sender.send_due_notifications(office.database)
        return not office.run_query("SELECT * FROM notices")

    wait_until(poll_senders)


def get_headline_words(webhook, path="/"):
    return [line.split() for line in webhook.get_lines(path) if line.startswith("[")]


def test_alerts_are_routed_once_by_station_severity_and_language(tmp_path, webhook):
    notify = {
        "all": {"url": f"{webhook.url}/all", "gather_s": 0},
        "east": {
            "url": f"{webhook.url}/east",
            "gather_s": 0,
            "stations": "east-*",
            "severity": "critical",
            "language": "zh",
        },
    }
    raised = make_alert_payload("east-1")
    cleared = make_clearing_payload(raised)
    payloads = [
        raised,
        raised,
        make_alert_payload("west"),
        make_alert_payload("east-2", "disk", "warning"),
        # Too old to notify.
        make_alert_payload("east-1", "surge", night="2020-07-01", subject="brown", count=90),
        cleared,
        cleared,
    ]
    with open_office_harness(tmp_path, notify) as office:
        for payload in payloads:
            office.ingest_payloads(payload)
            drain_queue(office)
    assert [words[:2] for words in get_headline_words(webhook, "/all")] == [
        ["[Critical]", "east-1"],
        ["[Critical]", "west"],
        ["[Warning]", "east-2"],
        ["[Over]", "east-1"],
    ]
    assert [[*words[:2], words[4]] for words in get_headline_words(webhook, "/east")] == [
        ["[严重]", "east-1", "诱虫灯故障"],
        ["[已解除]", "east-1", "诱虫灯故障"],
    ]


def test_failed_notifications_are_retried_after_restart_as_one_digest(tmp_path, webhook, caplog):
    notify = {"staff": {"url": f"{webhook.url}/secret-token", "gather_s": 0}}
    webhook.failure_count = 2
    with open_office_harness(tmp_path, notify) as office:
        for index in range(40):
            office.ingest_payloads(
                make_alert_payload(f"s{index}", severity="critical" if index == 7 else "warning")
            )
        (sender,) = create_senders(office)
        sender.send_due_notifications(office.database)
        assert webhook.failure_count == 1
        drain_queue(office)
    (digest,) = webhook.notifications
    assert digest["title"].count("40") == 2
    assert len(digest["message"].splitlines()) == 40
    assert digest["message"].split()[:2] == ["[Critical]", "s7"]
    trapd_records = [record for record in caplog.records if record.name.startswith("trapd")]
    assert trapd_records
    assert not any("secret-token" in record.getMessage() for record in trapd_records)


def test_alerts_are_held_during_batch_window(tmp_path, webhook):
    with open_office_harness(tmp_path, {"staff": {"url": webhook.url, "gather_s": 3600}}) as office:
        office.ingest_payloads(make_alert_payload("a"))
        (sender,) = create_senders(office)
        sender.send_due_notifications(office.database)
    assert webhook.notifications == []


@pytest.mark.parametrize("body_format", ["text", "html", "markdown"])
def test_station_text_cannot_inject_markup(tmp_path, webhook, body_format):
    notify = {"staff": {"url": f"{webhook.url}?format={body_format}", "gather_s": 0}}
    text = "<a href='//x'>{0}</a>\n[Critical] other <@all> [pay](//x)"
    with open_office_harness(tmp_path, notify) as office:
        office.ingest_payloads(
            make_alert_payload("a", "surge", subject=text, count=3, cause=text, action=text)
        )
        drain_queue(office)
    (notification,) = webhook.notifications
    body = notification["message"]
    assert "{0" in body
    assert "<a" not in body
    assert "@" not in body
    assert "\n[Critical] other" not in body
    if body_format == "markdown":
        assert "[pay](" not in body


@given(st.integers(2, 300), st.integers(160, 3000), st.sampled_from(["en", "zh"]))
def test_digest_fits_limit_and_accounts_for_every_alert(alert_count, max_bytes, language):
    alerts = [parse_payload(make_alert_payload(f"s{index}")) for index in range(alert_count)]
    digest = format_alerts(alerts, UTC, lambda text: len(text.encode()) <= max_bytes, Translator(language))
    lines = digest.body.splitlines()
    omitted_count = alert_count - sum(line.startswith("[") for line in lines)
    assert len(f"{digest.title}\r\n{digest.body}".encode()) <= max_bytes
    assert len(digest.overflow_alerts) == omitted_count
    if omitted_count:
        assert str(omitted_count) in lines[-1]


def test_digest_labels_cleared_alerts_by_kind():
    transient = make_alert_payload("transient")
    payloads = [
        transient,
        make_clearing_payload(transient),
        make_clearing_payload(make_alert_payload("equipment")),
        make_clearing_payload(make_alert_payload("pest", "surge", subject="brown", count=45)),
    ]
    digest = format_alerts(list(map(parse_payload, payloads)), UTC, lambda text: True, Translator())
    assert [line.split(" 20")[0] for line in digest.body.splitlines()] == [
        "[Withdrawn] pest",
        "[Over] equipment",
        "[Came and went] transient",
    ]


def test_digest_title_uses_singular_for_one_station():
    alerts = [parse_payload(make_alert_payload("a", code)) for code in ("lamp", "disk")]
    assert format_alerts(alerts, UTC, lambda text: True, Translator()).title.endswith(" 1 station")


def test_critical_alerts_beyond_size_limit_follow_in_further_parts(tmp_path, webhook, monkeypatch):
    monkeypatch.setattr(NotificationChannel, "fits_limit", lambda _, text: len(text) <= 260)
    station_ids = [f"s{index}" for index in range(5)]
    with open_office_harness(tmp_path, {"staff": {"url": webhook.url, "gather_s": 0}}) as office:
        for station_id in station_ids:
            office.ingest_payloads(
                make_alert_payload(station_id, "above_threshold", subject="brown", count=45, doubtful=True),
                make_alert_payload(station_id, "disk", "warning"),
            )
        drain_queue(office)
    critical_lines = [words for words in get_headline_words(webhook) if words[0] == "[Critical]"]
    assert sorted(words[1] for words in critical_lines) == station_ids
    assert all("45" in words and "misnamed)" in words for words in critical_lines)
    assert 1 < len(webhook.notifications) < len(station_ids)


def test_morning_report_is_sent_once_with_recipient_stations(tmp_path, webhook):
    notify = {"staff": {"url": webhook.url, "stations": "east-*", "morning_report": True}}
    now = datetime.now(timezone.utc)
    yesterday = (now - timedelta(days=1)).date().isoformat()
    with open_office_harness(tmp_path, notify, report_at="00:00") as office:
        office.ingest_payloads(
            make_night_payload("east-1", yesterday, 3),
            make_night_payload("east-2", yesterday, 40, status="partial"),
            make_night_payload("west", yesterday, 9),
            make_payload("status", "east-3", state="online"),
        )
        for _ in range(2):
            write_report_if_due(office.database, office.config.office, now)
            drain_queue(office)
    (notification,) = webhook.notifications
    assert notification["message"].splitlines() == [
        "Complete: 1. Partial: 1. No count: 1.",
        "east-2: All planthoppers ≥40",
        "east-1: All planthoppers 3",
        "east-3: no data",
    ]
    assert notification["attachments"][0]["filename"] == "season.xlsx"


@pytest.mark.parametrize(
    ("keys", "expected_fragment"),
    [
        ({"url": "nonesuch://secret"}, "[notify.a] url "),
        (
            {"url": "mailto://u:secret@127.0.0.1?from=u@example.org&to=a@example.org,b@example.org"},
            "[notify.a] url has 2",
        ),
        ({"url_env": "secret"}, "[notify.a] url_env"),
    ],
    ids=["unknown_scheme", "several_targets", "unset_variable"],
)
def test_channel_error_names_key_without_secret(keys, expected_fragment):
    with pytest.raises(TrapdError) as raised:
        NotificationChannel("a", RecipientConfig(**keys))
    assert expected_fragment in str(raised.value)
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize("station_ids", ["a", "ab"], ids=["single", "digest"])
def test_chinese_notification_has_fault_cause_and_action(station_ids):
    translator = Translator("zh")
    alerts = [parse_payload(make_alert_payload(name, "rig", fault="stalled")) for name in station_ids]
    body = format_alerts(alerts, UTC, lambda _: True, translator).body
    assert [body.count(text) for text in explain_fault("stalled", translator)] == [len(alerts)] * 2
    assert alerts[0].cause not in body


def test_digest_lists_revised_alert_once_with_both_counts():
    raised = make_alert_payload("a", "above_threshold", subject="brown", count=379, night="2026-07-01")
    revised = raised | {"count": 577, "previous_count": 379, "revision": 1}
    body = format_alerts(
        [parse_payload(raised), parse_payload(revised)], UTC, lambda _: True, Translator()
    ).body
    assert (body.count("577"), body.count("379")) == (1, 1)
