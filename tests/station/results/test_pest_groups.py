import json
from dataclasses import replace

import pytest

from support.dashboard import find_text, get_page
from support.pest_groups import MOTH_MODEL, MOTH_NAMES, MothStation, make_catch
from support.station_harness import MODEL
from support.web import create_web_client
from trapd.core.alert_counts import restore_alert_counts
from trapd.core.labels import SubjectInfo
from trapd.core.records import KEYS_PER_SWEEP, ErrorRates, LabelChange, NewLabel
from trapd.i18n import LocalizedError
from trapd.station.db.serialization import decode_model, encode_model
from trapd.station.db.taxonomy import load_learnable_labels
from trapd.station.review.labels import LabelDetails


def list_raised_alerts(station):
    return {(alert["code"], alert["subject"], alert["count"]) for alert in station.list_messages("alert")}


def test_each_group_has_its_own_total_and_threshold(tmp_path):
    station = MothStation(tmp_path, {"planthopper": 50, "moth": 20})
    night = station.record_catch(0, brown=40, leaf_roller=18, stem_borer=4)
    assert list(night["groups"].items()) == [("planthopper", 40), ("moth", 22), ("other", 0)]
    assert list(station.list_messages("sweep")[2]["groups"].items()) == list(night["groups"].items())
    assert {name: SubjectInfo(**info) for name, info in night["labels"].items()} == MOTH_NAMES
    assert list_raised_alerts(station) == {
        ("first_arrival", "planthopper", 40),
        ("first_arrival", "moth", 22),
        ("above_threshold", "moth", 22),
    }


def test_group_intervals_exclude_other_groups(tmp_path):
    station = MothStation(tmp_path)
    matrix = {label: {label: 1.0} for label in MOTH_MODEL.groups}
    station.model = replace(MOTH_MODEL, error_rates=ErrorRates(matrix, dict.fromkeys(matrix, 500), 0))
    night = station.record_catch(0, brown=100, leaf_roller=7)
    assert night["group_ranges"] == {"planthopper": [100, 100], "moth": [7, 7], "other": [0, 0]}


def test_review_moves_insects_between_groups(tmp_path):
    station = MothStation(tmp_path, {"moth": 5})
    station.record_catch(0, brown=10, leaf_roller=6)
    station.review_service.submit_annotations({3 * KEYS_PER_SWEEP + index: "brown" for index in (10, 11)})
    assert station.get_night_message(0)["groups"] == {"planthopper": 12, "moth": 4, "other": 0}
    assert ("above_threshold", "cleared") in station.list_alert_states()


def test_model_without_group_reports_no_count_and_no_surge_baseline(tmp_path):
    station = MothStation(tmp_path, {"moth": 500})
    station.model = MODEL
    for night_index in range(3):
        night = station.record_catch(night_index, brown=5)
        assert night["groups"].get("moth") is None
        assert "labels" not in night
    station.model = MOTH_MODEL
    station.record_catch(3, leaf_roller=30)
    assert list_raised_alerts(station) == {("first_arrival", "moth", 30)}


@pytest.mark.parametrize(
    ("first_model", "expected_codes"), [(MODEL, ["model_changed"]), (replace(MOTH_MODEL, id="older"), [])]
)
def test_night_is_partial_if_its_models_have_different_groups(tmp_path, first_model, expected_codes):
    station = MothStation(tmp_path)
    for index in range(9):
        station.model = first_model if index < 4 else MOTH_MODEL
        station.record_sweep(0, 18 + index / 2, make_catch(brown=2, leaf_roller=index == 6))
    station.record_tick(0, 22.2)
    night = station.get_night_message(0)
    assert night["groups"] == {"planthopper": 18, "moth": 1, "other": 0}
    assert [reason["code"] for reason in night["lacks"]] == expected_codes
    assert night["at_least"] == bool(expected_codes)


def test_site_group_has_no_total_until_a_model_has_it(tmp_path):
    station = MothStation(tmp_path)
    station.model = MODEL
    station.record_catch(0, brown=9)
    details = LabelDetails(" 黑尾叶蝉 ", "Nephotettix\u3000cincticeps", new_group="leafhopper")
    station.label_service.add_label("green", "planthopper", details)
    station.review_service.submit_annotations({3 * KEYS_PER_SWEEP: "green"})
    night = station.get_night_message(0)
    assert night["groups"] == {"planthopper": 8, "leafhopper": None, "other": 0}
    assert night["counts"]["green"] == 1
    assert SubjectInfo(**night["labels"]["green"]) == ("leafhopper", "黑尾叶蝉", "Nephotettix cincticeps")
    with station.database.read_snapshot() as connection:
        assert load_learnable_labels(connection, MODEL) == {"green": "leafhopper"}

    station.label_service.edit_label("green", "green", "leafhopper", LabelDetails("叶蝉"))
    assert SubjectInfo(**station.get_night_message(0)["labels"]["green"]) == ("leafhopper", "叶蝉", None)


def test_site_label_in_group_of_earlier_model_is_not_learnable(tmp_path):
    station = MothStation(tmp_path)
    station.record_sweep(0, 18, [])
    station.label_service.add_label("armyworm", "moth")
    with station.database.read_snapshot() as connection:
        assert load_learnable_labels(connection, MOTH_MODEL) == {"armyworm": "moth"}
        assert load_learnable_labels(connection, MODEL) == {}


@pytest.mark.parametrize(
    ("name", "details"),
    [
        ("稻纵卷叶螟", LabelDetails()),
        ("midge", LabelDetails(chinese_name="褐飞虱")),
        ("midge", LabelDetails(scientific_name="x" * 81)),
        ("midge", LabelDetails(new_group="Midge")),
        ("midge", LabelDetails(new_group="brown")),
        ("midge", LabelDetails(new_group="螟蛾类")),
    ],
)
def test_site_label_with_duplicate_or_long_name_is_rejected(tmp_path, name, details):
    station = MothStation(tmp_path)
    station.record_sweep(0, 18, [])
    with pytest.raises(LocalizedError):
        station.label_service.add_label(name, "other", details)
    assert station.review_queries.get_site_labels() == {}


def test_names_survive_storage(tmp_path):
    assert decode_model(json.loads(json.dumps(encode_model(MOTH_MODEL)))) == MOTH_MODEL
    station = MothStation(tmp_path)
    station.writer.write_review(NewLabel("midge", "other", "摇蚊"))
    station.writer.write_review(NewLabel("fly", "other", "蝇"))
    station.writer.write_review(LabelChange("id", 0, "fly", "gnat", "other", "蚋", "Simulium"))
    for path in tmp_path.glob("trapd.sqlite*"):
        path.unlink()
    station.restart()
    taxonomy = station.result_queries.get_taxonomy(MODEL)
    assert (taxonomy["midge"], taxonomy["gnat"]) == (("other", "摇蚊", None), ("other", "蚋", "Simulium"))


def test_restored_carry_over_stays_in_its_group():
    counts = restore_alert_counts(
        {"brown": 100, "leaf_roller": 100},
        {"planthopper": 100, "moth": 100},
        {"moth": 80},
        MOTH_MODEL.taxonomy,
    )
    assert counts.certain.labels == {"brown": 100, "leaf_roller": 20}


def test_pages_show_groups_and_take_a_label_with_names(tmp_path):
    station = MothStation(tmp_path)
    night = station.record_catch(0, brown=4, stem_borer=3)["night"]
    client = create_web_client(station)
    form = {"name": "green", "group": "other", "new_group": "叶蝉", "scientific_name": '"Nephotettix'}
    assert client.post("/model/labels", data=form).status_code == 303
    assert station.review_queries.get_site_labels() == {"green": "叶蝉"}
    assert 'value="&#34;Nephotettix"' in get_page(client, "/model/label?name=green")

    page = get_page(client, f"/nights/{night}?lang=zh")
    assert find_text(page, 'data-subject="moth"', "<td") == "螟蛾类"
    assert find_text(page, 'data-subject="moth"', 'class="number count"') == "3"
    assert find_text(page, 'data-subject="stem_borer"', "<a") == MOTH_NAMES["stem_borer"].chinese_name
    for path in ("/model", "/season", "/report.csv"):
        assert "稻纵卷叶螟" in get_page(client, path)
