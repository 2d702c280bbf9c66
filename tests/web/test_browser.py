"""The night, season and login pages in Chromium, at a phone's width and in both languages."""

from contextlib import ExitStack
from dataclasses import replace
from datetime import date, timedelta

import pytest
from playwright.sync_api import expect

from support.browser import PHONE, open_page
from support.review_harness import ReviewHarness
from support.station_harness import make_insects
from support.web import serve_harness
from trapd.core.faults import Fault, FaultCode
from trapd.i18n import Translator
from trapd.i18n.fault_texts import explain_fault
from trapd.sim.station import find_free_port
from trapd.station.db import reviews
from trapd.web.tls import generate_certificate_pem

PHONE_WIDTH_PX = PHONE["viewport"]["width"]
MIN_TAP_SIZE_PX = 36
FIRST_NIGHT = date(2027, 7, 1)
NIGHT_URL = f"/nights/{FIRST_NIGHT}"
PASSWORD = "稻飞虱 password"
# The tonight page's refresh interval during a sweep.
REFRESH_INTERVAL_MS = 3000


@pytest.fixture(params=["en", "zh"])
def translator(request):
    return Translator(request.param)


@pytest.fixture
def harness(tmp_path):
    return ReviewHarness(tmp_path, web={"port": find_free_port()})


@pytest.fixture
def server(harness):
    """An ExitStack that holds the running server."""
    with ExitStack() as stack:
        stack.enter_context(serve_harness(harness))
        yield stack


@pytest.fixture
def page(harness, server, browser, translator):
    options = PHONE | {"locale": translator.language, "ignore_https_errors": True}
    with open_page(browser, harness.config.web.url, **options) as page:
        page.clock.install()
        yield page


def assert_page_fits(page):
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE_WIDTH_PX, page.url


def trigger_refresh(page):
    page.clock.fast_forward(REFRESH_INTERVAL_MS)


def build_night_message(template, night_index, count, status="complete", is_confirmed=False):
    """Return a copy of `template` for a night of `count` brown planthoppers."""
    interval = (count * 8 // 10, count * 12 // 10 if status == "complete" else None)
    return template.model_copy(
        update={
            "night": FIRST_NIGHT + timedelta(days=night_index),
            "status": status,
            "is_lower_bound": status != "complete",
            "counts": {"brown": count, "white_backed": 0},
            "intervals": {"brown": interval, "white_backed": (0, 0)},
            "groups": {"planthopper": count},
            "group_intervals": {"planthopper": interval},
            "confirmed_labels": ["planthopper"] if is_confirmed else [],
        }
    )


@pytest.fixture
def season(harness, monkeypatch):
    """120 nights with a partial peak of 412. Only the group is confirmed, and only after the peak."""
    harness.record_sweep(0, 18, make_insects(3))
    template = harness.result_queries.get_latest_night_message()
    messages = [build_night_message(template, index, 0) for index in range(2)]
    messages += [build_night_message(template, 2, 3), build_night_message(template, 3, 412, "partial")]
    messages += [
        build_night_message(template, index, 2 * index, is_confirmed=True) for index in range(5, 120)
    ]
    monkeypatch.setattr(harness.result_queries, "list_season_messages", lambda year: messages)


def test_pages_fit_phone_width(harness, page):
    sweep = harness.record_imaged_sweep(0, 18)
    for url in ("/", NIGHT_URL, "/season", "/review", f"{NIGHT_URL}/audit", "/model", f"/sweeps/{sweep.id}"):
        page.goto(url)
        assert_page_fits(page)


def test_night_with_failed_first_sweep_shows_no_count_until_plate_is_seen(harness, page):
    harness.record_sweep(0, 18, [], Fault(FaultCode.RAIN, "It is raining."), stops_observed=0)
    for url in ("/season", NIGHT_URL, "/"):
        page.goto(url)
        assert "None" not in page.inner_text("main")
        assert "≥" not in page.inner_text("main")
    expect(page.locator("[data-field=no-count]")).to_be_visible()
    harness.record_sweep(0, 18.5, make_insects(7))
    trigger_refresh(page)
    expect(page.locator("[data-subject=brown] .count")).to_have_text("≥7")


def test_alert_shows_current_cause_and_clears_after_tap(harness, page, translator):
    hours = iter(18 + index / 2 for index in range(9))
    alert = page.locator("[data-alert=rig]")
    page.goto("/")
    for code in (FaultCode.STALLED, FaultCode.PLC_LINK):
        fault = Fault(code, f"Cause of {code.value}. Action for {code.value}.")
        for _ in range(3):
            harness.record_sweep(0, next(hours), [], fault, stops_observed=0)
        trigger_refresh(page)
        text = explain_fault(code, translator)
        expected_cause = text.cause if translator.language == "zh" else f"Cause of {code.value}."
        expect(alert.get_by_text(expected_cause)).to_be_visible()
        expect(page.locator(f"[data-fault={code.value}]")).to_have_text(f"{text.cause} {text.action}")
        assert_page_fits(page)
        alert.tap()
    for hour in hours:
        harness.record_sweep(0, hour, make_insects(3))
    trigger_refresh(page)
    expect(alert).to_have_count(0)


def test_pest_alert_shows_current_count(harness, page):
    page.goto("/")
    for hour, count in ((18, 150), (18.5, 190)):
        harness.record_sweep(0, hour, make_insects(count))
        trigger_refresh(page)
        expect(page.locator("[data-alert=first_arrival] b").first).to_contain_text(str(count))


def test_counts_table_fits_large_counts_and_long_label(harness, page, monkeypatch):
    harness.record_sweep(0, 18, make_insects(3))
    night = harness.result_queries.get_night(str(FIRST_NIGHT))
    counts = dict.fromkeys(["white_backed", "W" * 40], 123_456)
    message = build_night_message(night.message, 0, 246_912).model_copy(
        update={
            "counts": counts | {"brown": None},
            "model_counts": counts | {"brown": None},
            "intervals": dict.fromkeys(counts, (110_000, 140_000)) | {"brown": None},
        }
    )
    monkeypatch.setattr(harness.result_queries, "get_night", lambda _: replace(night, message=message))
    page.goto(NIGHT_URL)
    assert page.locator(".counts .count").all_inner_texts() == ["246912", "123456", "123456", "–"]
    assert "None" not in page.inner_text("main")
    assert page.locator(".counts").evaluate("table => table.parentElement.scrollWidth") <= PHONE_WIDTH_PX - 24
    assert_page_fits(page)


def test_counts_are_called_estimates_while_audit_is_valid(harness, page, translator):
    harness.record_imaged_sweep(0, 18)
    page.goto(NIGHT_URL)
    count_heading = page.locator(".counts th").nth(1)
    expect(count_heading).to_have_text(translator("Count"))
    harness.review_service.start_audit(str(FIRST_NIGHT))
    view = harness.load_night_view()
    harness.review_service.submit_annotations(
        {view.get_item(track.row).key: "brown" for track in view.audit.sample}
    )
    page.reload()
    expect(count_heading).to_have_text(translator("Estimate"))
    assert_page_fits(page)
    with harness.database.transaction() as connection:
        reviews.invalidate_audit(connection, reviews.load_audit(connection, str(FIRST_NIGHT)).id)
    harness.review_service.submit_annotations({view.get_item(0).key: None})
    page.reload()
    expect(count_heading).to_have_text(translator("Count"))
    expect(page.locator("[data-field=stale-audit]")).to_be_visible()


@pytest.mark.usefixtures("season")
def test_season_summary_shows_first_counted_first_confirmed_and_partial_peak(page):
    page.goto("/season")
    group_values = page.locator("[data-subject=planthopper] dd").all_inner_texts()
    assert group_values[1:] == ["07-03", "07-06", "07-04 (≥412)"]
    assert page.locator("[data-subject=white_backed] dd").all_inner_texts() == ["≥0"]
    expect(page.locator("[data-subject=brown] [data-field=first-counted]")).to_have_text("07-03")
    review_link = page.locator("[data-subject=brown] [data-field=first-confirmed] a")
    expect(review_link).to_have_attribute("href", "/nights/2027-07-03/review?label=brown")


@pytest.mark.usefixtures("season")
def test_season_bars_are_tappable_and_distinct_from_whiskers(page):
    page.goto("/season")
    assert_page_fits(page)
    chart = page.locator("[data-subject=planthopper]")
    latest_night = chart.locator(".chart a").last
    expect(latest_night).to_be_in_viewport()
    assert latest_night.bounding_box()["width"] >= MIN_TAP_SIZE_PX
    whisker = latest_night.locator(".whisker")
    expect(whisker).to_have_css("fill", "none")
    assert 2 * whisker.bounding_box()["width"] < latest_night.locator(".bar").bounding_box()["width"]
    chart.locator(".overview").tap(position={"x": 2, "y": 20})
    first_night = chart.locator(".chart a").first
    expect(first_night).to_be_in_viewport()
    first_night.tap()
    expect(page.locator("h2").first).to_contain_text(str(FIRST_NIGHT))


def test_server_error_during_refresh_is_not_reported_as_no_answer(harness, page, monkeypatch):
    def raise_disk_error():
        raise OSError("EIO")

    page.goto("/")
    monkeypatch.setattr(harness.result_queries, "list_night_names", raise_disk_error)
    trigger_refresh(page)
    expect(page.locator("#stale-warning")).to_contain_text("EIO")


class TestLoginOverTls:
    @pytest.fixture
    def harness(self, tmp_path):
        (tmp_path / "web.pem").write_bytes(generate_certificate_pem("127.0.0.1"))
        (tmp_path / "password").write_text(PASSWORD, encoding="utf-8")
        paths = {"cert_file": str(tmp_path / "web.pem"), "password_file": str(tmp_path / "password")}
        return ReviewHarness(tmp_path, web=paths | {"port": find_free_port()})

    def submit_password(self, page):
        page.fill("[name=password]", PASSWORD)
        page.tap("#login-form button")
        expect(page.locator("#content")).to_be_visible()
        page.wait_for_load_state()

    def test_page_asks_for_login_after_restart(self, harness, server, page, translator):
        page.goto("/")
        self.submit_password(page)
        server.close()
        trigger_refresh(page)
        expect(page.locator("#stale-warning")).to_be_visible()
        server.enter_context(serve_harness(harness))
        trigger_refresh(page)
        expect(page.locator("h1")).to_have_text(translator("Log in"))
        self.submit_password(page)
        expect(page.locator("#stale-warning")).to_be_hidden()

    def test_plain_http_address_leads_to_login_page(self, harness, server, browser, translator):
        with browser.new_context(**PHONE, locale=translator.language, ignore_https_errors=True) as context:
            page = context.new_page()
            page.goto(harness.config.web.url.replace("https", "http"))
            assert page.url == f"{harness.config.web.url}/login"
            expect(page.locator("h1")).to_have_text(translator("Log in"))

    def test_logout_revokes_copied_cookie(self, page, translator):
        page.goto("/")
        assert_page_fits(page)
        self.submit_password(page)
        (cookie,) = page.context.cookies()
        assert cookie["secure"]
        page.get_by_role("button", name=translator("Log out")).tap()
        expect(page.locator("#login-form")).to_be_visible()
        assert page.context.cookies() == []
        page.context.add_cookies([cookie])
        page.goto("/")
        expect(page.locator("#login-form")).to_be_visible()
