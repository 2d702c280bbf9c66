"""The dashboard in Chromium."""

import pytest
from playwright.sync_api import expect

from support.browser import DESKTOP, PHONE, open_page
from support.dashboard import LAST_NIGHT, NOW_S, PASSWORD, add_station, add_user
from support.office import open_office_harness
from support.web import serve_dashboard_in_background

NIGHT_PATH = f"/stations/a/nights/{LAST_NIGHT}"


@pytest.fixture
def base_url(tmp_path):
    with open_office_harness(tmp_path) as office:
        counts = [2] * 20 + [400, 85_000, 900, None, 2, 30]
        add_station(office, "a", counts, name="W" * 100, latitude=28.0, longitude=113.0)
        add_user(office, "李明", "reviewer")
        with serve_dashboard_in_background(office.config, get_time_s=lambda: NOW_S) as url:
            yield url


def log_in(page):
    page.goto("/")
    page.fill("[name=name]", "李明")
    page.fill("[name=password]", PASSWORD)
    page.click("#login-form button")
    expect(page.locator("#stations")).to_be_visible()


def test_pages_fit_phone_width(browser, base_url):
    with open_page(browser, base_url, **PHONE) as page:
        log_in(page)
        for path in ("/", "/stations/a", NIGHT_PATH, "/periods", "/forecast", "/bulletin"):
            assert page.goto(path).status == 200
            assert page.evaluate("document.documentElement.scrollWidth") == PHONE["viewport"]["width"], path


def test_reviewer_enters_count_from_chart_and_copies_bulletin(browser, base_url):
    permissions = ["clipboard-read", "clipboard-write"]
    with open_page(browser, base_url, permissions=permissions, **DESKTOP) as page:
        log_in(page)
        page.click(".map circle")
        bar = page.locator("[data-tooltip^='07-20']")
        bar.hover()
        expect(page.locator(".tooltip")).to_have_text("07-20: 30")
        bar.click()
        page.click("#manual-count summary")
        page.fill("[name='count:brown']", "77,777")
        page.keyboard.press("Enter")
        expect(page.locator("[data-subject=brown] .count")).to_have_text("77,777")

        page.goto("/bulletin")
        page.click("[data-copy]")
        expect(page.locator("[data-copy]")).to_have_text("Copied")
        assert "164,081" in page.evaluate("navigator.clipboard.readText()")
