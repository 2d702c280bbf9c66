"""The review, audit, sweep and model pages in Chromium."""

import csv
import json

import numpy as np
import openpyxl
import pytest
from playwright.sync_api import expect

from support.browser import DESKTOP, PHONE, open_page
from support.bundle_variants import write_bundle
from support.mosquitto import RecordingSubscriber
from support.review_harness import ReviewHarness
from support.stations import TRAPD_EXECUTABLE, build_station_config, run_trapd, start_process
from support.waiting import wait_until
from support.web import serve_harness
from trapd.config.loader import write_config
from trapd.sim.station import find_free_port, simulate_station
from trapd.sim.synthetic_plate import generate_plate
from trapd.station.db import sweeps
from trapd.station.db.database import Database
from trapd.web.backend import InsectKey

LEAFHOPPER = "叶蝉"


@pytest.fixture
def harness(tmp_path):
    """A harness whose web UI is being served."""
    harness = ReviewHarness(tmp_path, web={"port": find_free_port()})
    with serve_harness(harness):
        yield harness


def load_true_labels(plate, config):
    """Return the true label of each insect in the first sweep, by key. White-backed ones are leafhoppers."""
    labels = [
        label.replace("white_backed", LEAFHOPPER)
        for label, count in plate.true_counts.items()
        for _ in range(count)
    ]
    with Database(config.station.state_dir).read_snapshot() as connection:
        sweep = sweeps.load_sweep(connection, 1)
    labels_by_key = {}
    for index, insect in enumerate(sweep.observations):
        distances_mm = np.linalg.norm(plate.positions_mm - (insect.x_mm, insect.z_mm), axis=1)
        labels_by_key[str(InsectKey(config.station.id, sweep.id, index))] = labels[distances_mm.argmin()]
    return labels_by_key


def annotate_review_page(page, labels_by_key):
    """Confirm or correct each crop on the page that is in `labels_by_key`."""
    expect(page.locator("#grid .label-name").first).not_to_be_empty()
    cells = page.locator("#grid button").evaluate_all("cells => cells.map((cell) => ({ ...cell.dataset }))")
    keys_by_button = {}
    for cell in cells:
        if cell["insect"] in labels_by_key:
            label = labels_by_key[cell["insect"]]
            button = "[data-confirm]" if label == cell["label"] else f"[data-annotation='{label}']"
            keys_by_button.setdefault(button, []).append(cell["insect"])
    for button, keys in keys_by_button.items():
        for key in keys:
            page.tap(f"[data-insect='{key}']")
        page.tap(button)


def press_keys(page, *keys):
    for key in keys:
        page.keyboard.press(key)


@pytest.mark.timeout(900)
def test_new_label_flows_through_review_adaptation_recount_and_exports(tmp_path, mosquitto, browser):
    """Runs a real daemon. At this site, the plate's white-backed planthoppers are labeled as leafhoppers."""
    plate = generate_plate(size_mm=(200, 150))
    model = {"folder": str(write_bundle(tmp_path / "starter"))}
    config = build_station_config(
        tmp_path, plate, mqtt=mosquitto.config, sweep={"interval_s": 86_400}, model=model
    )
    config_path = tmp_path / "trapd.toml"
    with simulate_station(plate, config) as station, RecordingSubscriber(mosquitto.config.port) as subscriber:

        def get_latest_night():
            return max(subscriber.get_messages("night"), key=lambda message: message["revision"])

        write_config(config_path, station.config, "test")
        with (
            start_process(TRAPD_EXECUTABLE, "run", "--config", config_path),
            open_page(browser, config.web.url, **PHONE, locale="zh-CN") as page,
        ):
            initial_counts = wait_until(lambda: subscriber.get_messages("night"), 90)[0]["counts"]
            page.goto("/")
            count_cell = page.locator("[data-subject=white_backed] .count")
            expect(count_cell).to_have_text(f"≥{initial_counts['white_backed']}")
            page.get_by_role("link", name="模型").tap()
            page.get_by_label("新种类").fill(LEAFHOPPER)
            page.get_by_role("button", name="添加").tap()

            # Every tenth insect is left unreviewed, for the adapted model to classify.
            true_labels = load_true_labels(plate, config)
            annotations = {key: label for index, (key, label) in enumerate(true_labels.items()) if index % 10}
            page.get_by_role("link", name="复核").tap()
            annotate_review_page(page, annotations)
            assert page.evaluate("document.images[0].naturalWidth") >= 80
            with page.expect_navigation():
                page.get_by_text("下一页").tap()
            annotate_review_page(page, annotations)
            wait_until(lambda: get_latest_night()["reviewed"] == len(annotations))
            reviewed_night = get_latest_night()
            assert reviewed_night["counts"][LEAFHOPPER] == list(annotations.values()).count(LEAFHOPPER)
            assert reviewed_night["counts"]["white_backed"] > 0
            assert reviewed_night["model_counts"] == initial_counts | {LEAFHOPPER: 0}

            page.goto("/model")
            page.get_by_text("开始学习").tap()
            expect(page.locator("#job-status")).to_contain_text("从下一轮扫描起使用新模型", timeout=300_000)
            expect(page.get_by_text("当前模型：starter-site-")).to_be_visible()
            page.get_by_role("button", name="重新计数").tap()
            expect(page.locator("#job-status")).to_contain_text("已重新计数 1 夜")
            wait_until(lambda: get_latest_night()["model"].startswith("starter-site-"))
            recounted_night = get_latest_night()
            assert recounted_night["counts"]["white_backed"] == 0
            assert recounted_night["counts"][LEAFHOPPER] == plate.true_counts["white_backed"]

            page.get_by_role("link", name="本季").tap()
            for report_format in ("CSV", "XLSX"):
                with page.expect_download() as download:
                    page.get_by_text(f"下载 {report_format}").tap()
                download.value.save_as(tmp_path / f"report.{report_format.lower()}")
            run_trapd("export", tmp_path / "dataset", "--config", config_path, check=True)

    (csv_row,) = csv.DictReader((tmp_path / "report.csv").read_text("utf-8-sig").splitlines())
    assert int(csv_row[LEAFHOPPER]) == recounted_night["counts"][LEAFHOPPER]
    xlsx_row = dict(zip(*openpyxl.load_workbook(tmp_path / "report.xlsx")["逐夜记录"].values, strict=True))
    assert xlsx_row[LEAFHOPPER] == recounted_night["counts"][LEAFHOPPER]
    assert xlsx_row["修订号"] == get_latest_night()["revision"]
    categories = json.loads((tmp_path / "dataset/annotations.json").read_text())["categories"]
    assert LEAFHOPPER in [category["name"] for category in categories]


def test_review_page_is_operable_by_keyboard(harness, browser):
    harness.record_imaged_sweep(0, 18)
    with open_page(browser, harness.config.web.url, **DESKTOP) as page:
        page.goto("/review")
        confidences = [int(text.removesuffix("%")) for text in page.locator("#grid small").all_inner_texts()]
        assert confidences == sorted(confidences)
        press_keys(page, "ArrowRight", "3", "x", "Enter", "u", "Space", "Shift+ArrowRight", "5")
        expect(page.locator("#grid [data-state=reviewed]")).to_have_count(4)
    view = harness.load_night_view()
    items = [view.get_item(row) for row in view.get_review_order()[:7]]
    expected_states = ["reviewed", "rejected", "reviewed", "uncertain", "reviewed", "reviewed", "unreviewed"]
    assert [item.state for item in items] == expected_states
    assert items[0].label == "small_brown"
    assert items[2].label == items[2].model_label
    assert items[4].label == "other_insect"
    assert items[5].label == "other_insect"


def test_enter_confirms_instead_of_repeating_last_clicked_button(harness, browser):
    harness.record_imaged_sweep(0, 18)
    with open_page(browser, harness.config.web.url, **DESKTOP) as page:
        page.goto("/review")
        page.locator("#grid button").nth(0).click()
        page.click("[data-reject]")
        page.click("[data-reject]")
        page.locator("#grid button").nth(1).press("Space")
        page.click("#select-none")
        press_keys(page, "2", "ArrowLeft", "Enter")
        expect(page.locator("#status-message")).to_have_text("Saved.")
    view = harness.load_night_view()
    items = [view.get_item(row) for row in view.get_review_order()[:3]]
    assert [item.state for item in items] == ["rejected", "reviewed", "unreviewed"]
    assert items[1].label == "white_backed"


def test_audit_hides_predictions_and_calibrates_night(harness, browser):
    harness.record_imaged_sweep(0, 18)
    origin_keys = harness.load_night_view().tracks.origin_keys.tolist()
    harness.review_service.submit_annotations({origin_keys[0]: "brown", origin_keys[1]: None})
    with open_page(browser, harness.config.web.url, **DESKTOP) as page:
        page.goto("/nights/2027-07-01/audit")
        page.get_by_role("button", name="Draw").press("Enter")
        expect(page.locator("#pending-count")).to_have_text(str(len(origin_keys) - 2))
        assert (
            "".join(page.locator("#grid [data-state=unreviewed] .label-name").all_inner_texts()).strip() == ""
        )
        page.keyboard.press("a")
        expect(page.locator("#selected-count")).not_to_have_text("0")
        page.keyboard.press("1")
        expect(page.locator("#audit-complete")).to_be_visible()
    assert harness.get_night_message(0)["ranges_from"] == "night"


def test_failed_annotation_is_not_shown_as_saved(harness, browser):
    harness.record_imaged_sweep(0, 18)
    with open_page(browser, harness.config.web.url, **DESKTOP) as page:
        page.goto("/review")
        page.context.set_offline(True)
        page.locator("#grid button").first.press("x")
        expect(page.locator("#status-message")).to_have_class("error")
        expect(page.locator("#grid [data-state=rejected]")).to_have_count(0)


def test_tap_on_zoomed_plate_adds_missed_insect(harness, browser):
    insects = harness.record_imaged_sweep(0, 18).observations
    missed_insect = min(insects, key=lambda insect: abs(insect.x_mm - 100) + abs(insect.z_mm - 75))
    sweep = harness.record_imaged_sweep(0, 18.5, missed_indices=[insects.index(missed_insect)])
    with open_page(browser, harness.config.web.url, **PHONE) as page:
        page.goto(f"/sweeps/{sweep.id}")
        expect(page.locator("#plate circle")).to_have_count(len(sweep.observations))
        page.get_by_label("Zoom in").click(click_count=2)
        expect(page.locator("#plate image:not([href$=small])").first).to_be_attached()
        page.tap("#add-insect")
        convert_to_screen = "([x, y]) => new DOMPoint(x, y).matrixTransform(plate.getScreenCTM()).toJSON()"
        point = page.evaluate(convert_to_screen, [missed_insect.x_mm, missed_insect.z_mm])
        page.touchscreen.tap(point["x"], point["y"])
        page.tap("[data-annotation=small_brown]")
        expect(page.locator("#plate [data-state=reviewed]")).to_have_count(1)
    night = harness.get_night_message(0)
    assert sum(night["groups"].values()) == len(insects)
    assert night["reviewed"] == 1


def test_tap_on_marker_annotates_its_insect(harness, browser):
    sweep = harness.record_imaged_sweep(0, 18)
    with open_page(browser, harness.config.web.url, **DESKTOP) as page:
        page.goto(f"/sweeps/{sweep.id}")
        page.locator("#plate circle").nth(5).click(force=True)
        page.click("[data-reject]")
        expect(page.locator("#plate [data-state=rejected]")).to_have_count(1)
    items = harness.review_queries.load_sweep_view(sweep.id).items
    assert [index for index, item in enumerate(items) if item.review.state == "rejected"] == [5]
