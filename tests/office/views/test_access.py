"""Logins, roles, and stations' text."""

import re
import sqlite3
from contextlib import closing

import pytest

from support.dashboard import LAST_NIGHT, NOW_S, PASSWORD, add_station, add_user, create_client, get_page
from support.office import make_alert_payload, make_night_payload
from trapd.office.db import DATABASE_FILE
from trapd.office.logins import hash_password
from trapd.web.auth import MAX_FAILED_LOGINS_PER_MINUTE

NIGHT_PATH = f"/stations/a/nights/{LAST_NIGHT}"
URL_VALUES = {
    "station_id": "a",
    "night": LAST_NIGHT,
    "report_format": "csv",
    "key": "a:sweep:0",
    "sweep_id": "sweep",
    "frame_index": 0,
}


def list_routes(client):
    """Return the method and a path of every route that is not public, so that a new route is tested too."""
    url_map = client.application.url_map
    return [
        (method, url_map.bind("").build(rule.endpoint, {name: URL_VALUES[name] for name in rule.arguments}))
        for rule in url_map.iter_rules()
        if rule.endpoint not in ("login", "logout", "static")
        for method in rule.methods
    ]


def dump_database(office):
    with closing(sqlite3.connect(office.config.office.state_dir / DATABASE_FILE)) as connection:
        return list(connection.iterdump())


@pytest.mark.parametrize(
    ("web_keys", "has_user"),
    [({"host": "0.0.0.0"}, False), ({"host": "0.0.0.0"}, True), ({"tls_proxy": True}, False), ({}, True)],
)
def test_no_route_answers_without_login(office, web_keys, has_user):
    add_station(office, "a", [4321], name="Secret paddy")
    if has_user:
        add_user(office, "li", "reviewer")
    client = create_client(office, **web_keys)
    for method, path in [*list_routes(client), ("GET", "/stations/unknown")]:
        response = client.open(path, method=method)
        expected = (302, "/login") if method == "GET" else (401, None)
        assert (response.status_code, response.location) == expected, (method, path)
        assert "Secret" not in response.text


def test_dashboard_without_logins_answers_only_as_localhost(office):
    client = create_client(office)
    assert client.get("/").status_code == 200
    assert client.get("/", headers={"Host": "office.example"}).status_code == 403


def test_viewer_changes_nothing(office):
    add_station(office, "a", [4])
    add_user(office, "wang", "viewer")
    client = create_client(office, "wang")
    before = dump_database(office)
    statuses_by_method = {"GET": set(), "POST": set()}
    for method, path in list_routes(client):
        if method in statuses_by_method:
            response = client.open(path, method=method, data={"count:brown": "1"})
            statuses_by_method[method].add(response.status_code)
    assert statuses_by_method["POST"] == {403}
    assert {200} <= statuses_by_method["GET"] <= {200, 302, 404}
    assert dump_database(office) == before
    assert re.findall(r'<form method="post"[^>]*', get_page(client, NIGHT_PATH)) == [
        '<form method="post" action="/logout"'
    ]


def test_change_from_another_origin_is_rejected(office):
    add_station(office, "a", [4])
    headers = {"Origin": "http://other.example"}
    assert (
        create_client(office).post(NIGHT_PATH, data={"count:brown": "1"}, headers=headers).status_code == 403
    )


def test_changes_to_login_apply_to_open_session(office):
    add_station(office, "a", [4])
    add_user(office, "li", "reviewer")
    add_user(office, "wang", "viewer")
    client = create_client(office, " LI ")
    other_client = create_client(office, "wang")
    users = office.database.users
    with office.database.transaction():
        users.update_user("li", "viewer", None)
    assert client.post(NIGHT_PATH, data={"count:brown": "1"}).status_code == 403
    with office.database.transaction():
        users.update_user("li", None, hash_password("another password"))
    assert (client.get("/").status_code, other_client.get("/").status_code) == (302, 200)
    with office.database.transaction():
        users.delete_user("wang")
    assert other_client.get("/").status_code == 302


def test_failed_logins_lock_out_only_that_name(office):
    add_user(office, "li", "reviewer")
    add_user(office, "wang", "viewer")
    client = create_client(office)

    def log_in(name, password):
        return client.post("/login", data={"name": name, "password": password}).status_code

    assert log_in("nobody", PASSWORD) == 401
    assert {log_in("li", "wrong") for _ in range(MAX_FAILED_LOGINS_PER_MINUTE)} == {401}
    assert (log_in("Li", PASSWORD), log_in("wang", PASSWORD)) == (429, 302)


@pytest.mark.parametrize("language", ["en", "zh"])
def test_station_text_stays_text(office, language):
    text = "\"'><x-tag>{0}{{7*7}}"
    health_fields = dict.fromkeys(("name", "model", "version", "runtime"), text)
    add_station(office, "a", [2] * 20 + [50, 400, 50, 2, 2], latitude=28.0, longitude=113.0, **health_fields)
    night = make_night_payload("a", str(LAST_NIGHT), 9, revision=2, status="partial", label=text)
    alert_fields = {"cause": text, "action": text}
    office.ingest_payloads(
        night | {"lacks": [{"code": text, "text": text}]},
        make_alert_payload("a", text, **alert_fields),
        make_alert_payload("a", "surge", night=str(LAST_NIGHT), subject=text, count=9, **alert_fields),
        now_s=NOW_S,
    )
    client = create_client(office)
    assert client.post(NIGHT_PATH, data={f"count:{text}": "3", "note": text}).status_code == 303
    paths = ("/", "/stations/a", NIGHT_PATH, f"{NIGHT_PATH}/review", "/periods", "/forecast", "/bulletin")
    for path in paths:
        page = client.get(path, query_string={"lang": language, "subject": text}).text
        assert "&#34;&#39;&gt;&lt;x-tag&gt;{0}{{7*7}}" in page, path
        assert "<x-tag" not in page, path
