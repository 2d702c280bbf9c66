"""The values on the county, station, period, forecast and bulletin pages."""

import io
import zipfile
from datetime import date, datetime, timedelta, timezone

import pytest

from support.dashboard import (
    LAST_NIGHT,
    NOW_S,
    add_station,
    create_client,
    find_text,
    get_page,
    list_attribute_values,
)
from support.office import make_alert_payload, make_night_payload, make_payload
from support.web import create_dashboard_client
from trapd.config.office import OfficeConfig

PAGE_PATHS = ("/", "/periods", "/forecast", "/bulletin")
WAVE = [2] * 20 + [40, 200, 600, 200, 40] + [2] * 5


@pytest.mark.parametrize("language", ["en", "zh"])
def test_pages_open_without_nights(office, language):
    client = create_client(office)
    for path in PAGE_PATHS:
        assert 'id="simulated"' not in get_page(client, f"{path}?lang={language}")
    office.ingest_payloads(make_payload("status", "new", state="online"), now_s=NOW_S)
    for path in (*PAGE_PATHS, "/stations/new", f"/stations/new/nights/{LAST_NIGHT}"):
        get_page(client, path)
    assert list_attribute_values(get_page(client, "/"), "data-station") == ["new"]


def test_simulated_dashboard_labels_every_page(office):
    add_station(office, "a", [1])
    client = create_dashboard_client(office.config, is_simulated=True)
    for path in (*PAGE_PATHS, "/stations/a", f"/stations/a/nights/{LAST_NIGHT}"):
        assert 'id="simulated"' in get_page(client, path)


def test_county_lists_worst_station_first(office):
    for station_id, count in (("quiet", 1), ("busy", 50), ("surge", 9), ("outbreak", 5), ("lamp", 2)):
        add_station(office, station_id, [count])
    add_station(office, "silent", [0], now_s=NOW_S - 7200)
    add_station(office, "removed", [999], date(2024, 7, 1), now_s=NOW_S - 400 * 86_400)
    pest = {"subject": "brown", "count": 5}
    office.ingest_payloads(
        make_alert_payload("outbreak", "above_threshold", "critical", night=str(LAST_NIGHT), **pest),
        make_alert_payload("surge", "surge", "warning", night=str(LAST_NIGHT), **pest),
        make_alert_payload("quiet", "above_threshold", "critical", night="2026-07-01", **pest),
        make_alert_payload("lamp"),
        now_s=NOW_S,
    )
    page = get_page(create_client(office), "/")
    expected = ["outbreak", "lamp", "silent", "surge", "busy", "quiet", "removed"]
    assert list_attribute_values(page, "data-station") == expected
    assert find_text(page, 'data-field="attention"') == "4"


def test_county_total_is_lower_bound_if_station_missed_night(office):
    add_station(office, "a", [1000, 1500])
    add_station(office, "b", [7, None])
    page = get_page(create_client(office), "/")
    assert find_text(page, 'data-field="night"') == "≥1,500"
    assert find_text(page, 'data-station="b"', 'data-subject="brown"') == "\N{EN DASH}"


def test_county_total_ignores_running_and_future_nights(office):
    add_station(office, "a", [30])
    tonight = make_night_payload("a", "2026-07-21", 1, status="running")
    office.ingest_payloads(tonight, make_night_payload("a", "2031-01-01", 900), now_s=NOW_S)
    page = get_page(create_client(office), "/")
    assert find_text(page, 'data-field="night"') == "30"
    assert find_text(page, 'data-station="a"', 'data-subject="brown"') == "≥1"


@pytest.mark.parametrize(
    ("reason", "wake_offset_s", "expected_state", "expected_reason"),
    [
        ("stopped", None, "silent", "It was stopped"),
        ("connection_lost", None, "silent", "The connection was lost"),
        (None, None, "silent", "It went offline"),
        ("sleeping", 3600, "sleeping", "Until 07-21 09:00"),
        ("sleeping", -7200, "silent", "It did not wake at 07-21 06:00"),
    ],
)
def test_county_shows_last_state_and_reason(office, reason, wake_offset_s, expected_state, expected_reason):
    add_station(office, "a", [3], now_s=NOW_S - 10_800)
    wake_time = wake_offset_s and datetime.fromtimestamp(NOW_S + wake_offset_s, timezone.utc).isoformat()
    status = make_payload("status", "a", state="offline", reason=reason, sleeping_until=wake_time)
    office.ingest_payloads(status, now_s=NOW_S - 10_800)
    page = get_page(create_client(office), "/")
    assert list_attribute_values(page, "data-state") == [expected_state]
    assert find_text(page, 'data-field="reason"') == expected_reason


def test_county_pages_and_searches_stations(office):
    for index in range(1, 53):
        add_station(office, f"s{index}", [1], name="东港" if index == 7 else None)
    client = create_client(office)
    assert list_attribute_values(get_page(client, "/?page=2"), "data-station") == ["s51", "s52"]
    assert list_attribute_values(get_page(client, "/?page=99"), "data-station") == ["s51", "s52"]
    assert list_attribute_values(get_page(client, "/?search=港"), "data-station") == ["s7"]


def test_map_puts_north_up_and_scales_area_with_count(office):
    add_station(office, "northeast", [400], latitude=28.5, longitude=113.5)
    add_station(office, "southwest", [100], latitude=28.0, longitude=113.0)
    add_station(office, "unlocated", [1])
    page = get_page(create_client(office), "/")
    x, y, radii = ([*map(float, list_attribute_values(page, name))] for name in ("cx", "cy", "r"))
    assert radii == [20, 10]
    # At this latitude, a degree of longitude is 0.88 of a degree of latitude.
    assert (x[0] - x[1]) / (y[1] - y[0]) == pytest.approx(0.88, abs=0.01)
    assert y[0] < y[1]


def test_station_compares_with_same_dates_of_last_year(office):
    add_station(office, "a", [799, 0, 34_673], date(2025, 7, 21))
    add_station(office, "a", [2000, 197])
    page = get_page(create_client(office), "/stations/a")
    assert find_text(page, 'data-field="total"') == "2,197"
    assert find_text(page, 'data-field="last-year"') == "799"
    assert find_text(page, 'data-year="2025"', 'data-field="same-dates"') == "799"
    assert find_text(page, 'data-year="2025"', 'data-field="whole-season"') == "35,472"


def test_station_lists_each_peak(office):
    add_station(office, "a", WAVE * 3)
    page = get_page(create_client(office), "/stations/a?scale=log")
    assert list_attribute_values(page, "data-peak") == ["2026-07-13", "2026-06-13", "2026-05-14"]


def test_station_aligns_leap_year_with_common_year(office):
    add_station(office, "a", [1, 2, 3], date(2024, 3, 1))
    add_station(office, "a", [10, 30], date(2025, 3, 1))
    client = create_client(office)
    page = get_page(client, "/stations/a")
    assert list_attribute_values(page, "data-tooltip") == [
        "02-28: 10\nLast year: 1",
        "03-01: 30\nLast year: 3",
    ]
    assert find_text(get_page(client, "/stations/a?year=2024"), 'data-field="total"') == "6"


def test_imported_station_has_pages(office):
    name = "东港 #1 50%?"
    with office.database.transaction():
        office.database.counts.save_imported_counts(name, {date(1998, 7, 1): {"brown": 12}})
    client = create_client(office)
    county_page = get_page(client, "/")
    assert list_attribute_values(county_page, "data-state") == ["imported"]
    paths = [path for path in list_attribute_values(county_page, "href") if path.startswith("/stations/")]
    station_page, night_page = (get_page(client, path) for path in paths)
    assert find_text(station_page, 'data-field="total"') == "12"
    assert find_text(night_page, 'data-subject="brown"', "number count") == "12"


def test_periods_sum_county_and_name_gaps(office):
    add_station(office, "a", [1, 2, 3, 4, 5, 6, 7, 8, 9, 10])
    add_station(office, "b", [100] * 9 + [None])
    client = create_client(office)
    page = get_page(client, "/periods?period=pentad")
    assert find_text(page, 'data-period="2026-07-11"', 'data-field="total"') == "515"
    assert find_text(page, 'data-period="2026-07-16"', 'data-field="total"') == "≥440"
    assert find_text(page, 'data-period="2026-07-16"', 'class="warning"') == "1 night missed"
    page = get_page(client, "/periods?period=month&station=a&from=2026-07-19&to=2026-12-31")
    assert find_text(page, 'data-period="all"', 'data-field="total"') == "19"


@pytest.mark.parametrize("path", ["/periods.xlsx?period=week", "/bulletin.xlsx"])
def test_workbook_downloads(office, path):
    add_station(office, "a", WAVE)
    response = create_client(office).get(path)
    assert response.headers["Content-Disposition"].endswith("2026-07-20.xlsx")
    assert "xl/workbook.xml" in zipfile.ZipFile(io.BytesIO(response.data)).namelist()


@pytest.mark.parametrize(
    ("path", "expected_status"),
    [
        ("/periods?from=yesterday", 400),
        ("/periods?from=2026-07-20&to=2026-07-01", 400),
        ("/periods?from=1900-01-01&to=2026-07-01", 400),
        ("/periods?to=9999-12-31", 400),
        ("/periods?station=none", 404),
        ("/periods?period=x&subject=x&page=-1", 200),
        ("/periods?to=1900-01-01", 200),
        ("/periods.csv?from=2001-01-01&to=2001-02-01", 404),
        ("/bulletin?to=1900-01-01", 200),
        ("/bulletin.xlsx?to=1900-01-01", 404),
        ("/forecast?to=2999-12-31", 200),
        ("/stations/none", 404),
        ("/stations/a?year=1", 404),
        ("/stations/a/nights/2026-02-30", 404),
        ("/stations/a/nights/2026-07-22", 404),
        ("/stations/a/nights/0001-01-01", 404),
    ],
)
def test_unusual_argument_gives_no_server_error(office, path, expected_status):
    add_station(office, "a", [1, 2])
    assert create_client(office).get(path).status_code == expected_status


def create_forecast_client(office, **forecast_keys):
    add_station(office, "a", WAVE)
    config = OfficeConfig.model_validate({"office": office.config.office, "forecast": forecast_keys})
    return create_dashboard_client(config, get_time_s=lambda: NOW_S)


def test_forecast_gives_hatching_dates(office):
    page = get_page(create_forecast_client(office, normals_c=[25.0] * 12), "/forecast")
    # Brown planthoppers lay after about 4 days, and the eggs hatch in 9 days at 25 °C.
    hatching_day = f"{date(2026, 7, 13) + timedelta(13):%m-%d}"
    first, last = find_text(page, 'data-field="hatching"').split(" to ")
    assert "07-23" <= first <= hatching_day <= last <= "07-29"


def test_forecast_keeps_peaks_if_temperature_table_is_missing(office, tmp_path):
    client = create_forecast_client(office, temperatures=str(tmp_path / "absent.csv"))
    page = get_page(client, "/forecast")
    assert "absent.csv" in find_text(page, 'class="card critical"')
    assert list_attribute_values(page, "data-station") == ["a"]
    assert list_attribute_values(get_page(client, "/stations/a"), "data-peak") == ["2026-07-13"]
