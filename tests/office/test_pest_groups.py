import csv
import io
from datetime import date, datetime, timedelta, timezone

import pytest
from openpyxl import load_workbook

from support.dashboard import LAST_NIGHT, NOW_S, add_station, add_user, create_client, find_text, get_page
from support.office import make_night_payload, open_office_harness, parse_payload
from support.pest_groups import MOTH_NAMES, MothStation
from trapd.core.effective_counts import ManualCount
from trapd.i18n import Translator
from trapd.mqtt.validation import InvalidMessageError
from trapd.office.alerts import OfficeAlertService
from trapd.office.audit_directory import AuditCrops, write_audit_directory
from trapd.office.bulletin import load_bulletin
from trapd.office.forecast import load_forecasts
from trapd.office.home_assistant import HomeAssistantPublisher
from trapd.office.imports.parser import ImportOptions
from trapd.office.imports.service import read_counts, store_counts
from trapd.office.notifications.formatting import format_morning_report
from trapd.office.regional_alert import RegionalRiseMonitor, list_regional_alerts
from trapd.office.reports import build_office_report
from trapd.reports.alert_text import format_alert
from trapd.reports.bulletin import render_bulletin_text
from trapd.reports.bulletin_workbook import render_bulletin_workbook
from trapd.utils.table_reader import TableError

TODAY = datetime.fromtimestamp(NOW_S, timezone.utc).date()
LEAF_ROLLER_COUNTS = [*[2] * 12, 90, 400, 120, 2, 2, 7]
STATION_IDS = ("east-1", "east-2", "east-3")


def make_moth_payload(station_id, night, leaf_roller_count, revision=1):
    return make_night_payload(station_id, str(night), 10, revision) | {
        "counts": {"brown": 10, "white_backed": 0, "leaf_roller": leaf_roller_count, "stem_borer": 1},
        "groups": {"planthopper": 10, "moth": leaf_roller_count + 1},
        "labels": {name: info._asdict() for name, info in MOTH_NAMES.items()},
    }


@pytest.fixture
def office(tmp_path):
    """Three stations with a peak of moths, and one whose model has none. Planthoppers are constant."""
    with open_office_harness(tmp_path) as office:
        add_station(office, "west-1", [10] * len(LEAF_ROLLER_COUNTS))
        payloads = [
            make_moth_payload(station_id, LAST_NIGHT - timedelta(nights_back), count)
            for station_id in STATION_IDS
            for nights_back, count in enumerate(reversed(LEAF_ROLLER_COUNTS))
        ]
        office.ingest_payloads(*payloads, now_s=NOW_S)
        yield office


def get_chinese_translator(office):
    return Translator("zh").with_taxonomy(office.database.labels.load_taxonomy())


def get_totals(office, station_id, night=LAST_NIGHT):
    """Return the planthoppers and the moths, from the materialized series."""
    matrices = [
        office.database.counts.load_matrix(group, night, night, [station_id])
        for group in ("planthopper", "moth")
    ]
    return [int(matrix.counts[0, 0]) if matrix.origins[0, 0] else None for matrix in matrices]


def save_manual_count(office, station_id, night, **counts):
    with office.database.transaction():
        office.database.counts.save_manual_count(station_id, night, ManualCount(counts, "li", NOW_S))


def test_station_message_gives_office_its_groups_and_names(tmp_path):
    night = MothStation(tmp_path).record_catch(0, brown=4, leaf_roller=3)
    with open_office_harness(tmp_path) as office:
        office.ingest_payloads(night)
        assert get_totals(office, "test", date.fromisoformat(night["night"])) == [4, 3]
        assert office.database.labels.load_taxonomy().items() >= MOTH_NAMES.items()


def test_manual_count_changes_only_its_own_group(office):
    save_manual_count(office, "east-1", LAST_NIGHT, leaf_roller=50)
    save_manual_count(office, "east-2", LAST_NIGHT, brown=50)
    assert [get_totals(office, name) for name in ("east-1", "east-2", "west-1")] == [
        [10, 51],
        [50, 8],
        [10, None],
    ]
    night = office.database.counts.get_night("east-1", LAST_NIGHT)
    assert [night.get_subject_origin(group) for group in ("planthopper", "moth")] == ["station", "manual"]


def test_entered_group_total_needs_each_label_and_follows_regrouping(office):
    night = LAST_NIGHT - timedelta(40)
    save_manual_count(office, "west-1", night, leaf_roller=5)
    assert get_totals(office, "west-1", night) == [None, None]
    save_manual_count(office, "west-1", night, leaf_roller=5, stem_borer=2)
    assert get_totals(office, "west-1", night) == [None, 7]

    regrouped = make_moth_payload("east-1", LAST_NIGHT, 7, revision=2)
    regrouped["groups"] = {"planthopper": 10, "moth": 7, "other": 1}
    regrouped["labels"]["stem_borer"] = {"group": "other"}
    office.ingest_payloads(regrouped)
    assert get_totals(office, "west-1", night) == [None, 5]
    assert office.database.labels.load_taxonomy()["stem_borer"].chinese_name
    # Another station's night keeps the groups that it was counted with.
    save_manual_count(office, "east-2", LAST_NIGHT, stem_borer=11)
    assert get_totals(office, "east-2") == [10, 18]
    office.ingest_payloads(make_moth_payload("east-3", LAST_NIGHT, 8, revision=2))
    assert office.database.labels.load_taxonomy()["stem_borer"].group == "other"


@pytest.mark.parametrize(
    ("headings", "cells"),
    [("稻纵卷叶螟", "5"), ("Cnaphalocrocis medinalis", "5"), ("稻纵卷叶螟雌,稻纵卷叶螟雄", "2,3")],
)
def test_import_finds_labels_by_their_names(office, tmp_path, headings, cells):
    path = tmp_path / "counts.csv"
    path.write_text(
        f"站点,日期,褐飞虱,白背飞虱,stem borer,{headings}\nwest-1,2025-07-01,20,1,4,{cells}\n", "gb18030"
    )
    store_counts(office.database, read_counts(office.database, path, ImportOptions(TODAY)), is_removal=False)
    assert get_totals(office, "west-1", date(2025, 7, 1)) == [21, 9]


def test_import_does_not_give_moths_the_species_of_a_shared_title(office, tmp_path):
    path = tmp_path / "counts.csv"
    path.write_text("褐飞虱、稻纵卷叶螟灯诱记录\n站点,日期,虫量\nwest-1,2025-07-01,5\n", "utf-8")
    with pytest.raises(TableError):
        read_counts(office.database, path, ImportOptions(TODAY))
    path.write_text("Leaf rollers 2025\n站点,日期,虫量\nwest-1,2025-07-01,5\n", "utf-8")
    store_counts(office.database, read_counts(office.database, path, ImportOptions(TODAY)), is_removal=False)
    assert office.database.counts.get_night("west-1", date(2025, 7, 1)).counts["leaf_roller"] == 5


def test_label_that_one_station_counts_as_planthopper_follows_its_pest_group_elsewhere(tmp_path):
    def make_merged_payload(revision):
        return make_moth_payload("west-1", LAST_NIGHT, 3, revision) | {
            "groups": {"planthopper": 14},
            "labels": {name: {"group": "planthopper"} for name in ("leaf_roller", "stem_borer")},
        }

    night = LAST_NIGHT - timedelta(1)
    with open_office_harness(tmp_path) as office:
        office.ingest_payloads(
            make_merged_payload(1), make_moth_payload("east-1", LAST_NIGHT, 3), make_merged_payload(2)
        )
        save_manual_count(office, "east-1", night, brown=4, white_backed=0, leaf_roller=50, stem_borer=1)
        assert get_totals(office, "east-1", night) == [4, 51]


def test_entered_label_that_station_lacks_adds_to_its_group(office):
    payload = make_moth_payload("east-4", LAST_NIGHT, 3) | {"groups": {"planthopper": 10, "moth": 3}}
    del payload["counts"]["stem_borer"], payload["labels"]["stem_borer"]
    office.ingest_payloads(payload)
    save_manual_count(office, "east-4", LAST_NIGHT, stem_borer=4)
    assert get_totals(office, "east-4") == [10, 7]


def test_audit_directories_have_chinese_names(tmp_path):
    audit = AuditCrops(labels=["brown", "leaf_roller"], crops={}, chinese_names={"leaf_roller": "稻纵卷叶螟"})
    write_audit_directory(tmp_path, "east-1", audit, Translator("zh"))
    assert {"1 褐飞虱", "2 稻纵卷叶螟"} <= {path.name for path in tmp_path.iterdir()}


def test_moth_peak_raises_regional_alert_without_forecast(office):
    database = office.database
    RegionalRiseMonitor(database, OfficeAlertService(database, {}), office.config).check_stations(NOW_S)
    (alert,) = list_regional_alerts(database, TODAY)
    assert (alert.subject, alert.station_ids) == ("moth", STATION_IDS)
    text = format_alert(alert, get_chinese_translator(office))
    assert "螟蛾类" in text.headline
    assert "forecast" not in text.action + alert.action
    assert load_forecasts(database, office.config, TODAY - timedelta(30), TODAY, today=TODAY) == []


def test_reports_have_each_group_and_leave_lacking_ones_blank(office):
    arguments = (office.database, office.config.office)
    content = build_office_report(*arguments, "csv", Translator("zh"), TODAY).decode("utf-8-sig")
    reader = csv.DictReader(io.StringIO(content))
    rows = {row[reader.fieldnames[0]]: row for row in reader}
    assert [rows[name]["螟蛾类"] for name in ("east-1", "west-1")] == ["8", ""]
    assert not any(heading.startswith("=") for heading in reader.fieldnames)

    workbook = load_workbook(io.BytesIO(build_office_report(*arguments, "xlsx", Translator(), TODAY)))
    assert {row[1] for row in list(workbook["Peaks"].values)[1:]} == {"moth"}
    assert ("stem_borer", *MOTH_NAMES["stem_borer"]) in list(workbook["Labels"].values)
    assert not any(cell.data_type == "f" for sheet in workbook for row in sheet for cell in row)


def test_bulletin_and_morning_report_list_each_group_apart(office):
    bulletin = load_bulletin(office.database, office.config, LAST_NIGHT)
    (moths,) = bulletin.group_sections
    assert moths.sums.station_ids == list(STATION_IDS)
    assert moths.get_county_totals().week.current.total == 3 * (sum(LEAF_ROLLER_COUNTS[-7:]) + 7)
    assert [peak.forecast for peak in moths.peaks] == [None] * 3
    assert bulletin.leading_sections[0].get_county_totals().week.current.total == 4 * 70
    assert "螟蛾类" in render_bulletin_text(bulletin, Translator("zh")).splitlines()
    workbook = load_workbook(io.BytesIO(render_bulletin_workbook(bulletin, Translator("zh"))))
    assert any("螟蛾类" in name for name in workbook.sheetnames)

    nights = office.database.list_station_nights(LAST_NIGHT, 0)
    lines = format_morning_report(LAST_NIGHT, nights, lambda _: True, get_chinese_translator(office)).body
    assert ["螟蛾类 8" in line for line in lines.splitlines()[1:]] == [True, True, True, False]


def test_dashboard_shows_groups_and_escapes_names(office):
    add_user(office, "li", "reviewer")
    client = create_client(office, "li")
    county = get_page(client, "/?lang=zh")
    assert find_text(county, 'data-subject="moth"', 'class="subject"') == "螟蛾类"
    assert find_text(county, 'data-subject="moth"', 'data-field="night"') == "24"
    assert find_text(county, 'data-station="west-1"', 'data-subject="moth"') == "\N{EN DASH}"
    night = get_page(client, f"/stations/east-1/nights/{LAST_NIGHT}")
    assert find_text(night, 'data-subject="stem_borer"', "<td") == MOTH_NAMES["stem_borer"].chinese_name
    assert find_text(night, 'data-subject="stem_borer"', "<i") == MOTH_NAMES["stem_borer"].scientific_name
    assert 'name="count:leaf_roller"' in get_page(client, "/stations/west-1/nights/2026-06-01")
    for path in (
        "/stations/east-1?subject=stem_borer",
        "/periods?subject=stem_borer",
        "/bulletin",
        "/forecast",
    ):
        assert "<b>二化螟" not in get_page(client, path)


def test_home_assistant_has_a_sensor_for_each_group(office):
    publisher = HomeAssistantPublisher(office.database, subscriber=None)
    messages = publisher._build_messages("east-1")
    assert messages["trapd-office/east-1"].items() >= {"count_planthopper": 10, "count_moth": 8}.items()
    sensor = messages["homeassistant/sensor/trapd_east-1/count_leaf_roller/config"]
    assert sensor["name"] == "leaf_roller (Cnaphalocrocis medinalis) 稻纵卷叶螟"
    assert "count_moth" not in publisher._build_messages("west-1")["trapd-office/west-1"]


@pytest.mark.parametrize(
    "labels",
    [
        {"wasp": {"group": "moth"}},
        {"brown": {"group": "wasp"}},
        {"moth": {"group": "moth", "chinese_name": "蛾" * 101}},
    ],
)
def test_night_with_inconsistent_labels_is_invalid(labels):
    with pytest.raises(InvalidMessageError):
        parse_payload(make_moth_payload("east-1", LAST_NIGHT, 1) | {"labels": labels})
