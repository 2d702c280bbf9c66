import pytest

from support.dashboard import find_text, get_page, list_attribute_values
from support.fleet import OLD_MODEL_ID
from support.office import make_health_payload
from support.web import create_dashboard_client
from trapd.office.fleet.keys import KEY_FILE


@pytest.fixture
def client(fleet, bundle):
    fleet.add_stations(*(f"s{index}" for index in range(60)))
    fleet.office.ingest_payloads(make_health_payload("old"))
    fleet.run("set", "s1", "surge_least=5")
    fleet.run("deploy", bundle.directory, "--canary", "s1,s59")
    fleet.advance()
    fleet.install_model("s1", before=40, after=44)
    fleet.report_progress("s59", "rejected", code="wrong_labels", reason="<script>worse</script>")
    fleet.advance()
    return create_dashboard_client(fleet.office.config)


def test_page_lists_rejections_first_and_escapes_their_reasons(client, fleet, bundle):
    page = get_page(client, "/fleet")
    assert list_attribute_values(page, "data-stage") == ["stopped"]
    station_ids = list_attribute_values(page, "data-station")
    assert (station_ids[0], len(station_ids)) == ("s59", 50)
    assert find_text(page, 'data-station="s59"', 'data-field="model"') == OLD_MODEL_ID
    assert bundle.id in find_text(page, 'data-station="s59"', 'data-field="desired"')
    assert find_text(page, 'data-station="s59"', 'data-field="note"') == "<script>worse</script>"
    assert "<script>worse" not in page
    assert any(link.startswith("/stations/s59/") for link in list_attribute_values(page, "href"))
    assert (fleet.office.config.office.state_dir / KEY_FILE).read_text().splitlines()[1] not in page


def test_page_filters_by_state_and_model_in_chinese(client, bundle):
    assert list_attribute_values(get_page(client, "/fleet?state=unmanaged"), "data-station") == ["old"]
    page = get_page(client, f"/fleet?search={bundle.id}&lang=zh")
    assert list_attribute_values(page, "data-station") == ["s1"]
    assert find_text(page, 'data-field="counts"').endswith("40 → 44")
    assert find_text(page, 'data-field="setting"') == "surge_least=5"
    assert not find_text(page, "<h1").isascii()


def test_page_opens_with_a_corrupt_key(client, fleet):
    (fleet.office.config.office.state_dir / KEY_FILE).write_text("corrupt")
    assert 'id="no-key"' in get_page(client, "/fleet")
