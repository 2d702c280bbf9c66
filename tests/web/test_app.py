"""The station's web UI, through Flask's test client."""

import re
from dataclasses import replace
from typing import NamedTuple

import pytest
from pydantic import ValidationError

from support.review_harness import ReviewHarness
from support.station_harness import make_insects
from support.web import create_web_client, format_insect_key
from trapd.config.common import WebConfig
from trapd.core.faults import Fault, FaultCode
from trapd.core.records import KEYS_PER_SWEEP
from trapd.core.schedule import Season

NIGHT_URL = "/nights/2027-07-01"
PASSWORD = "稻飞虱 password"


class Route(NamedTuple):
    method: str
    url: str
    # The response to a request with no body, before any sweep and after one.
    empty_status: int
    swept_status: int


ROUTES = [
    Route("GET", "/", 200, 200),
    Route("GET", "/login", 302, 302),
    Route("GET", "/season", 200, 200),
    Route("GET", "/report.csv", 200, 200),
    Route("GET", "/report.xlsx", 200, 200),
    Route("GET", "/review", 302, 302),
    Route("GET", "/audit", 302, 302),
    Route("GET", "/model", 200, 200),
    Route("GET", "/model/label", 404, 404),
    Route("GET", NIGHT_URL, 404, 200),
    Route("GET", f"{NIGHT_URL}/review", 404, 200),
    Route("GET", f"{NIGHT_URL}/audit", 404, 200),
    Route("GET", "/sweeps/{sweep_id}", 404, 200),
    Route("GET", "/sweeps/{sweep_id}/0.jpg", 404, 200),
    Route("GET", "/sweeps/{sweep_id}/0.jpg?small", 404, 200),
    Route("GET", "/crops/{key}.jpg", 404, 200),
    Route("POST", "/login", 302, 302),
    Route("POST", "/logout", 302, 302),
    Route("POST", f"{NIGHT_URL}/audit", 400, 303),
    Route("POST", "/corrections", 400, 400),
    Route("POST", "/sweeps/{sweep_id}/missed", 400, 400),
    Route("POST", "/model/labels", 400, 400),
    Route("POST", "/model/labels/edit", 400, 400),
    Route("POST", "/model/labels/remove", 400, 400),
    Route("POST", "/model/recount", 400, 400),
    Route("POST", "/model/adapt", 303, 303),
    Route("POST", "/model/rollback", 303, 303),
]


@pytest.fixture
def harness(tmp_path):
    return ReviewHarness(tmp_path)


@pytest.fixture
def sweep(harness):
    return harness.record_imaged_sweep(0, 18)


@pytest.fixture
def key(harness, sweep):
    return format_insect_key(harness, sweep, 0)


@pytest.fixture
def client(harness):
    return create_web_client(harness)


def list_urls(method, sweep, key):
    return [route.url.format(sweep_id=sweep.id, key=key) for route in ROUTES if route.method == method]


def request_all_routes(client, monkeypatch, **url_values):
    # A job would outlive its request, and block the next one.
    monkeypatch.setattr("trapd.web.jobs.JobRunner.start_job", lambda *_: None)
    return {
        route: client.open(route.url.format(**url_values), method=route.method).status_code
        for route in ROUTES
    }


def test_route_table_covers_every_endpoint(client):
    url_map = client.application.url_map
    adapter = url_map.bind("localhost")
    covered = {
        (adapter.match(route.url.partition("?")[0], route.method)[0], route.method) for route in ROUTES
    }
    expected = {
        (rule.endpoint, method)
        for rule in url_map.iter_rules()
        for method in rule.methods - {"HEAD", "OPTIONS"}
        if rule.endpoint != "static"
    }
    assert covered == expected


@pytest.mark.parametrize("language", ["en", "zh"])
def test_routes_return_expected_status_on_new_station(harness, client, monkeypatch, language):
    client.environ_base["HTTP_ACCEPT_LANGUAGE"] = language
    statuses = request_all_routes(client, monkeypatch, sweep_id="x", key=f"{harness.config.station.id}:x:0")
    assert statuses == {route: route.empty_status for route in ROUTES}


def test_routes_return_expected_status_after_sweep(client, sweep, key, monkeypatch):
    statuses = request_all_routes(client, monkeypatch, sweep_id=sweep.id, key=key)
    assert statuses == {route: route.swept_status for route in ROUTES}


@pytest.mark.parametrize(("language", "html_language"), [("en", "en"), ("zh", "zh-Hans")])
def test_pages_render_for_failed_missed_and_imageless_nights(harness, client, language, html_language):
    client.environ_base["HTTP_ACCEPT_LANGUAGE"] = f"fr, {language}-XX;q=0.8"
    failed_sweep = harness.record_sweep(0, 18, [], Fault(FaultCode.STALLED, "X is jammed."), stops_observed=0)
    imageless_sweep = harness.record_sweep(2, 18, make_insects(3))
    urls = ["/", "/season", "/model", f"/sweeps/{failed_sweep.id}", f"/sweeps/{imageless_sweep.id}"]
    urls += [f"/nights/2027-07-0{day}{page}" for day in "123" for page in ("", "/review", "/audit")]
    for url in urls:
        response = client.get(url)
        assert response.status_code == 200, url
        assert f'<html lang="{html_language}">' in response.text, url
        assert ("今夜" in response.text) == (language == "zh"), url


@pytest.mark.parametrize(
    "origin", ["", "null", "http://example.org", "http://localhost:81", "http://localhost.example.org"]
)
def test_cross_origin_post_is_forbidden(harness, client, sweep, key, origin):
    message_before = harness.get_night_message(0)
    client.environ_base["HTTP_ORIGIN"] = origin
    for url in list_urls("POST", sweep, key):
        assert client.post(url, json={"annotations": {key: None}}).status_code == 403, url
    assert harness.get_night_message(0) == message_before


@pytest.mark.parametrize(
    ("host", "expected_status"),
    [
        ("localhost:8750", 200),
        ("127.0.0.1", 200),
        ("[::1]:8750", 200),
        ("rebound.example.org", 403),
        ("127.0.0.1.example.org", 403),
    ],
)
def test_host_header_must_be_loopback_without_password(client, host, expected_status):
    assert client.get("/", headers={"Host": host}).status_code == expected_status


def test_config_requires_password_for_non_loopback_host():
    with pytest.raises(ValidationError, match="password_file"):
        WebConfig(host="0.0.0.0")


def test_password_protects_every_route(harness, sweep, key):
    client = create_web_client(harness, PASSWORD)
    for url in list_urls("GET", sweep, key):
        if url != "/login":
            assert client.get(url).location == "/login", url
    for url in list_urls("POST", sweep, key):
        expected_status = 302 if url == "/logout" else 401
        assert client.post(url, json={"annotations": {key: None}}).status_code == expected_status, url


def test_login_grants_access_until_logout(harness, key):
    client = create_web_client(harness, PASSWORD)
    client.post("/login", data={"password": f"{PASSWORD} "})
    assert client.post("/corrections", json={"annotations": {key: None}}).status_code == 200
    assert harness.get_night_message(0)["reviewed"] == 1
    client.post("/logout")
    assert client.get("/").location == "/login"


def test_failed_logins_are_rate_limited(harness):
    client = create_web_client(harness, PASSWORD)
    statuses = [client.post("/login", data={"password": str(attempt)}).status_code for attempt in range(11)]
    assert statuses == [401] * 10 + [429]


@pytest.mark.parametrize(
    ("body", "expected_status"),
    [
        pytest.param("", 400, id="empty"),
        pytest.param("[" * 5000, 400, id="deeply_nested"),
        pytest.param('{"annotations": {"x": "brown"}}', 400, id="malformed_key"),
        pytest.param(
            '{"annotations": {"PREFIX0": "brown", "PREFIX999999": "brown"}}', 400, id="unknown_index"
        ),
        pytest.param('{"annotations": {"PREFIX0": "bown"}}', 400, id="unknown_label"),
        pytest.param('{"annotations": {"PREFIX0": 3}}', 400, id="numeric_label"),
        pytest.param('{"annotations": {"PREFIX-1": null}}', 400, id="negative_index"),
        pytest.param(f'{{"annotations": {{"PREFIX{10**30}": null}}}}', 400, id="huge_index"),
        pytest.param('{"annotations": {"other-PREFIX0": null}}', 400, id="other_station"),
        pytest.param(" " * 300_000, 413, id="oversized"),
    ],
)
def test_invalid_correction_is_rejected_and_changes_nothing(harness, client, key, body, expected_status):
    message_before = harness.get_night_message(0)
    body = body.replace("PREFIX", key.removesuffix("0"))
    response = client.post("/corrections", data=body, content_type="application/json")
    assert response.status_code == expected_status
    assert response.json["error"]
    assert harness.get_night_message(0) == message_before
    assert client.post("/corrections", json={"annotations": {key: None}}).status_code == 200


def test_index_beyond_key_range_does_not_alias_next_sweep(harness, client, sweep):
    harness.record_imaged_sweep(0, 18.5)
    key = format_insect_key(harness, sweep, KEYS_PER_SWEEP)
    assert client.get(f"/crops/{key}.jpg").status_code == 404
    assert client.post("/corrections", json={"annotations": {key: None}}).status_code == 400


def test_review_page_keys_name_sweep_of_first_observation(harness, client):
    first_sweep = harness.record_sweep(0, 18, make_insects(2))
    second_sweep = harness.record_sweep(0, 18.5, make_insects(3))
    keys = re.findall(r'data-insect="(.*?)"', client.get(f"{NIGHT_URL}/review").text)
    assert set(keys) == {
        format_insect_key(harness, first_sweep, 0),
        format_insect_key(harness, first_sweep, 1),
        format_insect_key(harness, second_sweep, 2),
    }


def test_label_is_escaped_on_every_page(client, sweep, key):
    label = '"><script>{0}</script>'
    client.post("/model/labels", data={"name": label, "group": "other"})
    client.post("/corrections", json={"annotations": {key: label}})
    client.post(f"{NIGHT_URL}/audit")
    night_urls = [NIGHT_URL, f"{NIGHT_URL}/review?done=1", f"{NIGHT_URL}/audit"]
    for url in ("/", "/season", "/model", f"/sweeps/{sweep.id}", *night_urls):
        html = client.get(url).text
        assert "&lt;script&gt;{0}" in html, url
        assert "<script>" not in html, url


def test_season_page_follows_a_season_that_the_office_changes(harness, client):
    for night_index in (0, 1):
        harness.record_night(night_index, [])
    assert "2027-07-01: 0<" in client.get("/season").text
    harness.schedule.copy_from(replace(harness.schedule, season=Season.from_string("07-02 to 07-01")))
    assert "2027-07-01: 0<" not in client.get("/season").text
    assert "2027-07-01: 0<" in client.get("/season?year=2026").text
    assert "year=2026" in client.get("/season").text


def test_season_chart_distinguishes_missed_night_from_zero_count(harness, client):
    for night_index, count in ((0, 0), (1, 1), (3, 12), (4, 30), (5, 9)):
        harness.record_night(night_index, make_insects(count, z_mm=40 * night_index))
    chart_html = client.get("/season").text.split("<section")[1]
    assert "2027-07-01: 0<" in chart_html
    assert "2027-07-03: not observed" in chart_html
    assert chart_html.count('<rect class="gap"') == 1
    assert '"first-confirmed"><a href="/nights/2027-07-04"' in chart_html
    assert '"peak"><a href="/nights/2027-07-05"' in chart_html
