from dataclasses import replace

import pytest

from support.review_harness import ReviewHarness
from support.station_harness import MODEL, make_insects
from trapd.core.records import KEYS_PER_SWEEP
from trapd.i18n import LocalizedError
from trapd.station.db import reviews

MIDGE_MODEL = replace(MODEL, id="adapted", groups=MODEL.groups | {"midge": "other"})


@pytest.fixture
def station(tmp_path):
    """A station with the site label "midge" on two detections of night 0, and one added insect of night 1."""
    station = ReviewHarness(tmp_path)
    station.record_framed_sweep(0, 18, make_insects(5))
    sweep = station.record_framed_sweep(1, 18, make_insects(5))
    station.label_service.add_label("midge", "other")
    station.review_service.submit_annotations({KEYS_PER_SWEEP: "midge", KEYS_PER_SWEEP + 1: "midge"})
    station.review_service.add_missed_insect(sweep.id, 0, (40, 40), "midge")
    return station


def list_nonzero_counts(station, field="counts"):
    counts_by_night = [station.get_night_message(index)[field] for index in (0, 1)]
    return [{name: count for name, count in counts.items() if count} for counts in counts_by_night]


def test_site_label_counts_toward_its_group(tmp_path):
    station = ReviewHarness(tmp_path)
    station.record_night(0, [], [], make_insects(9, "other_insect"))
    name = station.label_service.add_label("\u3000拟褐飞虱 ", "planthopper")
    station.review_service.submit_annotations({3 * KEYS_PER_SWEEP: name})
    night = station.get_night_message(0)
    assert name == "拟褐飞虱"
    assert night["counts"][name] == 1
    assert night["ranges"][name] is None
    assert night["groups"]["planthopper"] == 1
    assert night["group_ranges"]["planthopper"][0] == 1
    assert name not in station.record_night(1, [])["counts"]


@pytest.mark.parametrize("name", ["", "?", "x" * 41, "a\0b"])
def test_malformed_label_is_rejected(tmp_path, name):
    with pytest.raises(LocalizedError) as error:
        ReviewHarness(tmp_path).label_service.add_label(name, "other")
    assert error.value.values == {"most": 40}


@pytest.mark.parametrize("name", ["Brown", "white backed", "褐飞虱", "planthopper"])
def test_duplicate_label_is_rejected(tmp_path, name):
    with pytest.raises(LocalizedError) as error:
        ReviewHarness(tmp_path).label_service.add_label(name, "other")
    assert error.value.values == {"name": name}


def test_label_edit_revises_nights_and_training_examples(station):
    station.label_service.edit_label("midge", "Midge", "planthopper")
    assert list_nonzero_counts(station) == [{"brown": 3, "Midge": 2}, {"Midge": 1}]
    assert list_nonzero_counts(station, "groups") == [{"planthopper": 5}, {"planthopper": 1}]
    with station.database.read_snapshot() as connection:
        assert [example.label for example in reviews.list_examples(connection)] == ["Midge"] * 3
    with pytest.raises(LocalizedError) as error:
        station.review_service.submit_annotations({KEYS_PER_SWEEP + 2: "midge"})
    assert error.value.values == {"name": "midge"}


@pytest.mark.parametrize(
    ("name", "new_name", "group"),
    [
        ("midge", "Brown", "other"),
        ("midge", "", "other"),
        ("midge", "gnat", "flies"),
        ("moth", "gnat", "other"),
    ],
)
def test_invalid_label_edit_is_rejected(station, name, new_name, group):
    with pytest.raises(LocalizedError):
        station.label_service.edit_label(name, new_name, group)
    assert station.review_queries.get_site_labels() == {"midge": "other"}


def test_removal_of_label_in_use_requires_replacement(station):
    for replacement in (None, "", "midge", "moth"):
        with pytest.raises(LocalizedError) as error:
            station.label_service.remove_label("midge", replacement)
        assert error.value.values == {"name": "midge", "count": 3}
    station.label_service.remove_label("midge", "other_insect")
    assert list_nonzero_counts(station) == [{"brown": 3, "other_insect": 2}, {"other_insect": 1}]
    assert station.review_queries.get_site_labels() == {}


def test_removal_of_unused_label_keeps_insect_that_was_added_with_it(station):
    keys = [KEYS_PER_SWEEP, KEYS_PER_SWEEP + 1, 2 * KEYS_PER_SWEEP + 5]
    station.review_service.submit_annotations(dict.fromkeys(keys, "brown"))
    station.label_service.remove_label("midge")
    station.restart()
    assert station.load_night_view("2027-07-02").tracks.get_counts().labels["brown"] == 1
    assert station.review_queries.get_site_labels() == {}


def test_label_of_active_model_cannot_change(station):
    station.model = MIDGE_MODEL
    for name in ("midge", "brown"):
        with pytest.raises(LocalizedError, match="model in use"):
            station.label_service.edit_label(name, "gnat", "other")
        with pytest.raises(LocalizedError, match="model in use"):
            station.label_service.remove_label(name, "other_insect")


def test_label_of_alert_threshold_cannot_change(tmp_path):
    station = ReviewHarness(tmp_path, alerts={"thresholds": {"brown": 40}})
    with pytest.raises(LocalizedError, match=r"\[alerts\] thresholds"):
        station.label_service.remove_label("brown", "other_insect")


def test_label_of_earlier_model_can_be_edited_after_recount(station):
    station.model = MIDGE_MODEL
    sweep = station.record_framed_sweep(2, 18, make_insects(3, "midge", 30))
    station.model = MODEL
    with pytest.raises(LocalizedError) as error:
        station.label_service.edit_label("midge", "gnat", "other")
    assert error.value.values == {"name": "midge", "night": "2027-07-03"}
    station.record_recount([sweep], MODEL, "other_insect")
    station.label_service.edit_label("midge", "gnat", "other")
    assert list_nonzero_counts(station) == [{"brown": 3, "gnat": 2}, {"gnat": 1}]


def test_label_changes_survive_journal_replay(tmp_path, station):
    station.label_service.edit_label("midge", "gnat", "planthopper")
    station.label_service.add_label("midge", "other")
    station.review_service.submit_annotations({KEYS_PER_SWEEP + 2: "midge"})
    station.label_service.remove_label("midge", "small_brown")
    (tmp_path / "trapd.sqlite").write_bytes(b"\xff" * 9000)
    station.restart()
    station.record_tick(1, 18.2)
    assert station.review_queries.get_site_labels() == {"gnat": "planthopper"}
    assert list_nonzero_counts(station) == [{"brown": 2, "small_brown": 1, "gnat": 2}, {"gnat": 1}]
