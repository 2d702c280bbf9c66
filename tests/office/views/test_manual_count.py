"""The night page's manual count."""

import pytest

from support.dashboard import (
    LAST_NIGHT,
    add_station,
    add_user,
    create_client,
    find_text,
    get_page,
    list_attribute_values,
)

NIGHT_PATH = f"/stations/a/nights/{LAST_NIGHT}"


@pytest.fixture
def client(office):
    add_station(office, "a", [412])
    return create_client(office)


def get_manual_count(office):
    return office.database.counts.get_night("a", LAST_NIGHT).manual


def get_form_version(client):
    form = get_page(client, NIGHT_PATH).partition('name="version"')[2]
    return list_attribute_values(form, "value")[0]


def test_manual_count_replaces_total_and_keeps_model_count(office):
    add_station(office, "a", [412])
    add_user(office, "李明", "reviewer")
    client = create_client(office, "李明")
    response = client.post(NIGHT_PATH, data={"count:brown": "80000", "note": "a quarter"})
    assert response.status_code == 303
    page = get_page(client, NIGHT_PATH)
    assert find_text(page, '<tr data-subject="brown"', "number count") == "80,000"
    assert find_text(page, '<tr data-subject="brown"', 'data-field="model"') == "412"
    assert find_text(get_page(client, "/"), 'data-field="night"') == "80,000"
    manual = get_manual_count(office)
    assert (manual.counts, manual.author, manual.note) == ({"brown": 80_000}, "李明", "a quarter")


@pytest.mark.parametrize("text", ["80,000", " 80 000 ", "\uff180000", "80\uff0c000", "8万"])
def test_count_is_read_as_people_type_it(office, client, text):
    client.post(NIGHT_PATH, data={"count:brown": text, "count:white_backed": "0", "count:small_brown": " "})
    assert get_manual_count(office).counts == {"brown": 80_000, "white_backed": 0}


@pytest.mark.parametrize("text", ["", "-5", "1.5", "80.000", "many", "nan", "1e400", "9" * 400, "100000001"])
def test_invalid_count_is_rejected_and_form_keeps_its_text(office, client, text):
    response = client.post(NIGHT_PATH, data={"count:brown": text, "note": "kept"})
    assert response.status_code == 400
    assert {text, "kept"} <= set(list_attribute_values(response.text, "value"))
    assert get_manual_count(office) is None


def test_manual_count_fills_unreported_night(client):
    client.post("/stations/a/nights/2026-07-19", data={"count:brown": "8"})
    assert find_text(get_page(client, "/stations/a"), 'data-field="total"') == "420"


def test_deleting_manual_count_restores_station_count(client):
    client.post(NIGHT_PATH, data={"count:brown": "9"})
    assert (
        client.post(NIGHT_PATH, data={"delete": "", "version": get_form_version(client)}).status_code == 303
    )
    assert find_text(get_page(client, "/"), 'data-field="night"') == "412"


@pytest.mark.parametrize("fields", [{"count:brown": "7"}, {"delete": ""}])
def test_stale_form_does_not_overwrite_newer_count(office, client, fields):
    stale_version = get_form_version(client)
    client.post(NIGHT_PATH, data={"count:brown": "9", "version": stale_version})
    assert client.post(NIGHT_PATH, data=fields | {"version": stale_version}).status_code == 409
    assert get_manual_count(office).counts == {"brown": 9}
