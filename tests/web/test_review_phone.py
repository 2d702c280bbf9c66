"""The review, audit, sweep and label pages in Chromium, at 360 px and in both languages."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from playwright.sync_api import expect
from werkzeug.serving import make_server

from support.browser import PHONE, open_page
from support.review_harness import ReviewHarness
from support.station_harness import make_insects, make_random_insects
from support.web import build_station_context, format_insect_key
from trapd.core.records import KEYS_PER_SWEEP, WITHDRAWN
from trapd.i18n import LANGUAGES, Translator
from trapd.i18n.display_names import get_label_name
from trapd.station.views import create_station_app
from trapd.web.review_views import PAGE_SIZE

NIGHT_URL = "/nights/2027-07-01"
INSECTS = make_insects(6)
CONFLICT_TEXT = "Not saved: someone else has changed {count} of these. The page now shows their change."


@pytest.fixture(scope="module")
def server():
    """One server for all tests, each of which sets its `app`."""
    with make_server("127.0.0.1", 0, None, threaded=True) as server, ThreadPoolExecutor() as executor:
        executor.submit(server.serve_forever)
        yield server
        server.shutdown()


@pytest.fixture
def harness(tmp_path, server):
    harness = ReviewHarness(tmp_path)
    server.app = create_station_app(build_station_context(harness), None)
    return harness


@pytest.fixture(params=LANGUAGES)
def translate(request):
    return Translator(request.param)


@pytest.fixture
def page(browser, server, harness, translate):
    with open_page(browser, f"http://127.0.0.1:{server.port}", **PHONE, locale=translate.language) as page:
        yield page
        assert_fits_viewport(page)


def assert_fits_viewport(page):
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["viewport"]["width"]


def tap_plate(page, position_mm):
    convert_to_screen = "([x, y]) => new DOMPoint(x, y).matrixTransform(plate.getScreenCTM()).toJSON()"
    point = page.evaluate(convert_to_screen, list(position_mm))
    page.touchscreen.tap(point["x"], point["y"])


def open_plate(page, sweep):
    page.goto(f"/sweeps/{sweep.id}")
    expect(page.locator("#plate image")).to_have_count(1)


def annotate_unreviewed(page, button_selector):
    page.tap("#select-unreviewed")
    expect(page.locator("#selected-count")).not_to_have_text("0")
    page.tap(button_selector)


def test_mark_counts_once_and_is_gone_when_taken_back(harness, page, translate):
    sweep = harness.record_framed_sweep(0, 18, INSECTS)
    night_before = harness.get_night_content()
    markers = page.locator("#plate [data-insect]")
    open_plate(page, sweep)
    page.tap("#add-insect")
    tap_plate(page, (40, 30))
    page.tap("[data-annotation=white_backed]")
    expect(markers).to_have_count(7)

    for index, position_mm in [(2, (INSECTS[2][0] + 2, INSECTS[2][1])), (6, (41.5, 31))]:
        if page.get_attribute("#add-insect", "aria-pressed") == "false":
            page.tap("#add-insect")
        tap_plate(page, position_mm)
        page.tap("[data-annotation=brown]")
        expect(page.locator("#plate [aria-pressed=true]")).to_have_attribute(
            "data-insect", format_insect_key(harness, sweep, index)
        )
        expect(page.locator("#status-message")).to_have_text(
            translate("An insect is marked there already. Select it to change its label.")
        )
    assert harness.get_night_content()["groups"]["planthopper"] == 7

    page.tap("[data-annotation='']")
    expect(markers).to_have_count(6)
    page.reload()
    expect(markers).to_have_count(6)
    assert harness.get_night_content() == night_before


def test_failed_mark_keeps_its_position(harness, page):
    open_plate(page, harness.record_framed_sweep(0, 18, INSECTS))
    page.tap("#add-insect")
    tap_plate(page, (40, 30))
    page.route("**/missed", lambda route: route.abort(), times=1)
    page.tap("[data-annotation=brown]")
    expect(page.locator("#status-message")).to_have_class("error")
    page.tap("[data-annotation=brown]")
    expect(page.locator("#plate [data-state=reviewed]")).to_have_count(1)
    assert harness.get_night_content()["counts"]["brown"] == 7


def test_confirm_on_stale_page_shows_colleagues_changes(harness, page, translate):
    sweep = harness.record_framed_sweep(0, 18, INSECTS)
    page.goto(f"{NIGHT_URL}/review")
    harness.review_service.submit_annotations({KEYS_PER_SWEEP: "white_backed", KEYS_PER_SWEEP + 1: None})
    annotate_unreviewed(page, "[data-confirm]")
    expect(page.locator("#status-message")).to_contain_text(translate(CONFLICT_TEXT, count=2))
    expect(page.locator("#grid [data-conflict] .label-name")).to_have_text(
        [get_label_name("white_backed", translate), translate("Not an insect")]
    )
    expect(page.locator("#selected-count")).to_have_text("4")
    assert harness.get_night_content()["reviewed"] == 2

    page.tap("[data-confirm]")
    expect(page.locator("#status-message")).to_have_text(translate("Saved."))
    counts = harness.get_night_content()["counts"]
    assert (counts["brown"], counts["white_backed"]) == (4, 1)

    page.tap(f"[data-insect='{format_insect_key(harness, sweep, 0)}']")
    page.tap("[data-annotation=small_brown]")
    expect(page.locator("#grid [data-label=small_brown]")).to_have_count(1)


def test_confirm_on_mark_that_colleague_took_back_removes_it(harness, page, translate):
    sweep = harness.record_framed_sweep(0, 18, INSECTS)
    key = harness.review_service.add_missed_insect(sweep.id, 0, (40, 30), "brown")
    page.goto(f"{NIGHT_URL}/review?done=1")
    harness.review_service.submit_annotations({key: WITHDRAWN})
    page.tap("#grid button")
    page.tap("[data-confirm]")
    expect(page.locator("#status-message")).to_have_text(translate(CONFLICT_TEXT, count=1))
    expect(page.locator("#grid button")).to_have_count(0)
    assert harness.get_night_content()["counts"]["brown"] == 6


def test_failed_save_keeps_selection_and_next_page(harness, page):
    harness.record_sweep(0, 18, make_insects(PAGE_SIZE + 3))
    page.route("**/crops/*", lambda route: route.abort())
    page.goto(f"{NIGHT_URL}/review")
    page.locator("#grid button").nth(0).tap()
    page.locator("#grid button").nth(1).tap()
    page.route("**/corrections", lambda route: route.abort())
    page.tap("[data-reject]")
    expect(page.locator("#status-message")).to_have_class("error")
    expect(page.locator("#grid [aria-pressed=true][data-state=unreviewed]")).to_have_count(2)
    page.tap("#next-page")
    expect(page.locator("#grid button")).to_have_count(3)


def test_audit_voided_by_recount_offers_new_audit_and_then_estimates(harness, page, translate):
    sweep = harness.record_framed_sweep(0, 18, INSECTS)
    harness.review_service.start_audit("2027-07-01")
    page.goto(f"{NIGHT_URL}/audit")
    harness.model = replace(harness.model, id="new")
    harness.record_recount([sweep], harness.model, "white_backed")
    annotate_unreviewed(page, "[data-annotation=brown]")
    expect(page.locator("#audit-stale")).to_contain_text(
        translate("This audit no longer counts: a recount or a new model has named the insects anew.")
    )
    expect(page.locator("#audit-complete")).to_have_count(0)

    page.tap("main form button")
    expect(page.locator("#audit-complete")).to_be_visible()
    expect(page.locator("#audit-complete")).to_contain_text(
        {"en": "estimates", "zh": "估计"}[translate.language]
    )
    assert harness.get_night_content()["ranges_from"] == "night"

    harness.model = replace(harness.model, id="newer")
    page.reload()
    expect(page.locator("#audit-old-model")).to_be_visible()
    harness.record_framed_sweep(0, 18.5, INSECTS)
    page.tap("#audit-old-model a")
    expect(page.locator("#audit-stale")).to_be_visible()


def test_label_is_renamed_regrouped_and_removed(harness, page, translate):
    harness.record_framed_sweep(0, 18, INSECTS)
    harness.label_service.add_label("a/b & c?", "other")
    harness.review_service.submit_annotations({KEYS_PER_SWEEP: "a/b & c?"})
    change_link = page.get_by_role("link", name=translate("Change"), exact=True)
    long_name = "W" * 40
    page.goto("/model")
    change_link.tap()
    page.fill("[name=new_name]", long_name)
    page.select_option("[name=group]", "planthopper")
    page.tap("#edit-label button")
    expect(page.locator("table")).to_contain_text(long_name)
    assert_fits_viewport(page)
    assert harness.get_night_content()["counts"][long_name] == 1
    assert harness.get_night_content()["groups"] == {"planthopper": 6, "other": 0}

    page.goto(f"{NIGHT_URL}/review")
    assert_fits_viewport(page)
    page.go_back()
    change_link.tap()
    page.tap("#remove-label button")
    expect(page.locator("[name=replacement]:invalid")).to_be_focused()
    page.select_option("[name=replacement]", "small_brown")
    page.tap("#remove-label button")
    expect(page.locator("table")).not_to_contain_text(long_name)
    assert harness.get_night_content()["counts"]["small_brown"] == 1


def test_reference_sweep_is_offered_first_and_corrects_night(harness, page):
    sweeps = [
        harness.record_sweep(0, 18 + index / 2, make_random_insects(count, seed=index))
        for index, count in enumerate([0, 11, 12, 12, 10])
    ]
    count = harness.get_night_content()["counts"]["brown"]
    reference_sweep = sweeps[harness.load_night_view().tracks.reference_sweep]
    page.route("**/crops/*", lambda route: route.abort())
    page.goto(f"{NIGHT_URL}/review")
    expect(page.locator("#reference-sweep")).to_have_attribute("href", f"/sweeps/{reference_sweep.id}")
    counted_cells = page.locator("#grid button:has(~ #uncounted-note)")
    expect(counted_cells).to_have_count(count)
    for cell in counted_cells.all():
        assert reference_sweep.id in cell.get_attribute("data-insect")
        cell.dispatch_event("click")
    page.tap("[data-annotation=other_insect]")
    expect(page.locator("#grid [data-state=reviewed]")).to_have_count(count)
    assert harness.get_night_content()["groups"] == {"planthopper": 0, "other": count}
