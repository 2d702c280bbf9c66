"""An audit in the dashboard, with Chromium, a station daemon, the office daemon and Mosquitto."""

import logging
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import datetime, timedelta, timezone
from threading import Event

from playwright.sync_api import expect

from support.browser import DESKTOP, open_page
from support.mosquitto import ExampleBroker
from support.office import build_office_config, query_office
from support.stations import run_station_in_background
from support.waiting import wait_until
from support.web import is_listening, serve_dashboard_in_background
from trapd.config.station import StationConfig
from trapd.core.users import User
from trapd.office.app import run_office
from trapd.office.db import open_database
from trapd.office.logins import hash_password
from trapd.sim.station import find_free_port
from trapd.sim.synthetic_plate import generate_plate
from trapd.vision.image_io import write_image

PASSWORD = "rice paddy lantern"
TIMEOUT_S = 180
BROWN_COUNT = "[data-subject=brown] .count"


@contextmanager
def run_office_daemon(config):
    stop_event = Event()
    with ThreadPoolExecutor() as executor:
        task = executor.submit(run_office, config, stop_event)
        try:
            yield
        finally:
            stop_event.set()
        task.result()


def build_directory_config(directory, mqtt, night):
    """Return the config of a station whose directory has one image of `night`."""
    image_directory = directory / "images"
    image_directory.mkdir(parents=True)
    write_image(image_directory / f"{night:%Y%m%d}_213000.jpg", generate_plate(1, (110, 80)).image)
    tables = {
        "station": {"id": "paddy-7", "state_dir": directory / "state"},
        "camera": {"kind": "directory", "source": str(image_directory), "px_per_mm": 10.0},
        "plate": {"kind": "emptied"},
        "schedule": {"timezone": "UTC"},
        "storage": {"keep_free_mb": 1},
        "model": {"mode": "fast"},
        "mqtt": mqtt,
        "web": {"port": find_free_port()},
        "commands": {"corrections": True},
    }
    return StationConfig.model_validate(tables)


def test_audit_while_the_station_is_down_revises_both_counts(tmp_path, browser, caplog):
    caplog.set_level(logging.INFO, "trapd.office.subscriber")
    night = datetime.now(timezone.utc).date() - timedelta(days=2)
    with ExampleBroker("office", "paddy-7") as broker:
        office = build_office_config(tmp_path / "office", broker.make_login_config("office"))
        station = build_directory_config(tmp_path / "station", broker.make_login_config("paddy-7"), night)
        with run_office_daemon(office):
            # One subscription for counts, and one for samples.
            wait_until(lambda: sum(record.levelname == "INFO" for record in caplog.records) >= 2)
            with run_station_in_background(station):
                wait_until(lambda: query_office(office, "SELECT night FROM samples"), TIMEOUT_S)
            wait_until(lambda: query_office(office, "SELECT online FROM stations") == [(0,)])
            with open_database(office.office.state_dir) as database, database.transaction():
                database.users.save_user(User("李四", "reviewer"), hash_password(PASSWORD))

            with serve_dashboard_in_background(office) as url, open_page(browser, url, **DESKTOP) as page:
                night_url = f"/stations/paddy-7/nights/{night}"
                page.goto("/login")
                page.fill("[name=name]", "李四")
                page.fill("[name=password]", PASSWORD)
                page.keyboard.press("Enter")
                page.wait_for_url("/")
                page.goto(night_url)
                expect(page.locator("#plate-sample img")).to_have_js_property("naturalWidth", 1000)
                page.click("#open-audit")
                page.click("form.card button")
                cells = page.locator("#grid button")
                expect(cells.first.locator(".scale-text")).to_have_text("2 mm")
                assert cells.first.bounding_box()["width"] > 170
                insect_count = cells.count()
                for index in range(3):
                    cells.nth(index).click()
                page.click("[data-reject]")
                page.keyboard.press("a")
                expect(page.locator("#selected-count")).to_have_text(str(insect_count - 3))
                page.click("[data-annotation=brown]")
                expect(page.locator("#audit-complete")).to_be_visible()
                expect(page.locator("#reviews-waiting")).to_contain_text(str(insect_count))
                expected_count = str(insect_count - 3)
                page.goto(night_url)
                expect(page.locator(BROWN_COUNT)).not_to_have_text(expected_count)

                with run_station_in_background(station):
                    query = "SELECT json_extract(message, '$.ranges_from') FROM night_messages ORDER BY night"
                    wait_until(lambda: query_office(office, query)[0] == ("night",), TIMEOUT_S)
                    wait_until(
                        lambda: query_office(office, "SELECT DISTINCT outcome FROM reviews") == [("applied",)]
                    )
                    page.reload()
                    expect(page.locator(BROWN_COUNT)).to_have_text(expected_count)
                    expect(page.locator("#reviewers")).to_contain_text("李四")
                    expect(page.locator("#reviews-waiting")).to_have_count(0)
                    wait_until(lambda: is_listening(station.web.port))
                    with open_page(browser, station.web.url, **DESKTOP) as station_page:
                        station_page.goto(f"/nights/{night}")
                        expect(station_page.locator(BROWN_COUNT)).to_have_text(expected_count)
