import shutil
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from support.review_harness import ReviewHarness
from support.station_harness import make_insects, make_random_insects
from trapd.core.records import KEYS_PER_SWEEP, UNCERTAIN, WITHDRAWN
from trapd.i18n import LocalizedError
from trapd.station.db import reviews
from trapd.station.review.service import AnnotationConflictError
from trapd.vision.image_io import decode_image, encode_jpeg

FIRST_NIGHT = "2027-07-01"
each_plate_kind = pytest.mark.parametrize("kind", ["live", "retaining"])


def make_key(sweep_number, index):
    return sweep_number * KEYS_PER_SWEEP + index


def get_brown_count(station, night_index=0):
    return station.get_night_message(night_index)["counts"]["brown"]


def get_total_count(station, night_index=0):
    return sum(station.get_night_message(night_index)["groups"].values())


def start_audit(station):
    """Start the first night's audit, and return its pending items."""
    station.review_service.start_audit(FIRST_NIGHT)
    view = station.load_night_view()
    return [view.get_item(row) for row in view.audit.pending_rows]


def complete_audit(station, get_true_label=lambda item: item.label):
    station.review_service.submit_annotations(
        {item.key: get_true_label(item) for item in start_audit(station)}
    )
    assert station.get_night_message(0)["ranges_from"] == "night"


@each_plate_kind
def test_correction_in_later_night_revises_night_of_arrival(tmp_path, kind):
    station = ReviewHarness(tmp_path, kind)
    station.record_night(0, make_insects(8))
    station.record_night(1, make_insects(8)[::-1] + make_insects(3, z_mm=90))
    station.review_service.submit_annotations({make_key(12, 0): "white_backed", make_key(15, 1): None})
    night = station.get_night_message(0)
    assert night["counts"]["brown"] == 6
    assert night["counts"]["white_backed"] == 1
    assert night["model_counts"]["brown"] == 8
    assert night["reviewed"] == 2
    assert get_brown_count(station, 1) == 3


def test_last_annotation_wins_across_sweeps(tmp_path):
    station = ReviewHarness(tmp_path)
    revision = station.record_night(0, make_insects(8))["revision"]
    steps = [
        (5, None, 7),
        (2, "brown", 8),
        (9, "small_brown", 7),
        (1, UNCERTAIN, 8),
        (4, None, 7),
        (3, WITHDRAWN, 8),
    ]
    for sweep_number, label, expected_count in steps:
        station.review_service.submit_annotations({make_key(sweep_number, 0): label})
        revision += 1
        assert get_brown_count(station) == expected_count
        assert station.get_night_message(0)["revision"] == revision


@pytest.mark.parametrize("night_index", [0, 1])
@pytest.mark.parametrize("colleague_label", ["white_backed", None, UNCERTAIN])
def test_unexpected_annotation_rejects_whole_submission(tmp_path, night_index, colleague_label):
    station = ReviewHarness(tmp_path)
    station.record_sweep(0, 18, make_insects(3))
    station.record_sweep(night_index, 18.5, make_insects(3))
    station.review_service.submit_annotations({make_key(1, 0): colleague_label})
    night_before = station.get_night_message(0)
    labels = {make_key(2, 0): "brown", make_key(2, 1): "brown"}
    with pytest.raises(AnnotationConflictError) as error:
        station.review_service.submit_annotations(labels, expected_labels={})
    assert error.value.current_labels == {make_key(2, 0): colleague_label}
    assert station.get_night_message(0) == night_before

    # The second submission repeats the first, as after a lost response.
    for _ in range(2):
        station.review_service.submit_annotations(labels, error.value.current_labels)
    assert station.get_night_message(0)["reviewed"] == 2
    assert get_brown_count(station) == 3


def test_recount_of_earlier_sweeps_invalidates_audit_of_two_models(tmp_path):
    station = ReviewHarness(tmp_path)
    first_sweep = station.record_framed_sweep(0, 18, make_insects(8))
    station.model = replace(station.model, id="new")
    station.record_framed_sweep(0, 18.5, make_insects(8))
    start_audit(station)
    station.record_recount([first_sweep], station.model, "white_backed")
    assert station.load_night_view().audit.is_stale
    complete_audit(station)


def test_fully_reviewed_night_has_zero_width_interval(tmp_path):
    station = ReviewHarness(tmp_path)
    station.record_night(0, [])
    lower, upper = station.record_night(1, make_insects(40))["ranges"]["brown"]
    station.review_service.submit_annotations({make_key(10, index): "brown" for index in range(40)})
    assert upper > lower
    assert station.get_night_message(1)["ranges"]["brown"] == [40, 40]


@each_plate_kind
def test_missed_insect_counts_once_when_detected_next_night(tmp_path, kind):
    station = ReviewHarness(tmp_path, kind)
    sweep = station.record_imaged_sweep(0, 22, missed_indices=[7])
    missed = station.record_imaged_sweep(1, 18).observations[7]
    detected_count = len(sweep.observations)
    arguments = (sweep.id, missed.frame_index, (missed.x_mm, missed.z_mm), "brown")
    assert get_total_count(station, 0) == detected_count
    assert get_total_count(station, 1) == 1

    key = station.review_service.add_missed_insect(*arguments)
    assert get_total_count(station, 0) == detected_count + 1
    assert get_total_count(station, 1) == 0
    assert sum(station.get_night_message(0)["model_counts"].values()) == detected_count
    crop_center = decode_image(station.crop_provider.get_crop(key).jpeg)[35:45, 35:45]
    assert crop_center.min() < 100

    with pytest.raises(LocalizedError):
        station.review_service.add_missed_insect(*arguments)
    station.review_service.submit_annotations({key: WITHDRAWN})
    assert get_total_count(station, 0) == detected_count


def test_correcting_first_rows_in_review_order_corrects_night_of_walking_insects(tmp_path):
    station = ReviewHarness(tmp_path)
    plates = [
        make_random_insects(count, seed) for seed, count in enumerate([0, 112, 126, 118, 123, 117, 121])
    ]
    count = station.record_night(0, *plates, [])["counts"]["brown"]
    view = station.load_night_view()
    keys = [view.get_item(row).key for row in view.get_review_order()[:count]]
    station.review_service.submit_annotations(dict.fromkeys(keys, "other_insect"))
    assert count == pytest.approx(120, rel=0.05)
    assert station.get_night_message(0)["groups"] == {"planthopper": 0, "other": count}


def test_audit_sets_night_counts_and_later_intervals(tmp_path):
    station = ReviewHarness(tmp_path, "retaining")
    station.record_night(0, make_insects(600))
    keys = [item.key for item in start_audit(station)]
    labels = {key: "white_backed" if key % 4 else "brown" for key in keys}
    assert len(keys) == 100

    station.review_service.submit_annotations({key: labels[key] for key in keys[1:]})
    assert station.get_night_message(0)["ranges_from"] == "bundle"
    assert not station.get_night_message(0)["site_audited"]

    assert [item.key for item in start_audit(station)] == keys[:1]
    station.review_service.submit_annotations({keys[0]: labels[keys[0]]})
    assert station.get_night_message(0)["ranges_from"] == "night"
    assert station.get_night_message(0)["site_audited"]
    assert get_brown_count(station) == 6 * Counter(labels.values())["brown"]

    later = station.record_night(1, make_insects(600) + make_insects(200, z_mm=200))
    assert later["ranges_from"] == "site"
    assert later["site_audited"]
    assert later["ranges"]["white_backed"][1] > 140


def test_stale_audit_is_replaced_and_its_annotations_are_reused(tmp_path):
    station = ReviewHarness(tmp_path, "retaining")
    station.record_sweep(0, 18, make_insects(200))
    complete_audit(station)
    station.record_sweep(0, 18.5, make_insects(400))
    assert station.get_night_message(0)["ranges_from"] == "site"
    assert get_brown_count(station) == 400
    assert 30 < len(start_audit(station)) < 70


def test_live_audit_keeps_alert_of_species_that_peaked_in_another_sweep(tmp_path):
    station = ReviewHarness(tmp_path, alerts={"thresholds": {"brown": 40}})
    first_plate = make_insects(90) + make_insects(300, "other_insect", 300)
    second_plate = make_insects(150, "white_backed", 100) + make_insects(4, z_mm=200)
    station.record_night(0, first_plate, second_plate, [])
    alert_count = len(station.list_alert_states())
    complete_audit(station, lambda item: "white_backed" if item.key > make_key(2, 0) else item.label)
    assert station.get_night_message(0)["groups"] == {"planthopper": 154, "other": 300}
    assert "cleared" not in [state for _, state in station.list_alert_states()[alert_count:]]
    assert dict(station.list_alert_states()) == {"first_arrival": "raised", "above_threshold": "raised"}


def test_live_audit_corrects_every_sweep(tmp_path):
    station = ReviewHarness(tmp_path)
    station.record_night(0, *(make_insects(120 - index, z_mm=40 * index) for index in range(9)))
    complete_audit(station, lambda _: "other_insect")
    assert station.get_night_message(0)["groups"] == {"planthopper": 0, "other": 120}
    assert station.list_messages("alert")[-1]["state"] == "cleared"


@each_plate_kind
@pytest.mark.parametrize(
    "audited_insects",
    [make_insects(1000, "other_insect", 200) + make_insects(20), make_insects(150, "white_backed")],
)
def test_audit_does_not_hide_later_influx(tmp_path, kind, audited_insects):
    station = ReviewHarness(tmp_path, kind, alerts={"thresholds": {"brown": 100}})
    station.record_sweep(0, 18, audited_insects)
    complete_audit(station)
    remaining = audited_insects if kind == "retaining" or len(audited_insects) > 1000 else []
    station.record_sweep(0, 18.5, remaining + make_insects(170, z_mm=100))
    assert get_brown_count(station) >= 170
    assert ("above_threshold", "raised") in station.list_alert_states()


@each_plate_kind
def test_annotations_outside_audit_sample_adjust_its_count(tmp_path, kind):
    station = ReviewHarness(tmp_path, kind)
    sweep = station.record_imaged_sweep(0, 18)
    imaged = [(observation.x_mm, observation.z_mm, observation.label) for observation in sweep.observations]
    station.record_sweep(
        0, 18.5, imaged + make_insects(150, z_mm=300) + make_insects(400, "other_insect", 200)
    )
    complete_audit(station)
    audited_count = get_brown_count(station)
    view = station.load_night_view()
    items = map(view.get_item, view.get_review_order())
    unsampled_keys = [item.key for item in items if item.label == "brown" and item.state == "unreviewed"]
    station.review_service.submit_annotations(dict.fromkeys(unsampled_keys[:12], "other_insect"))
    assert get_brown_count(station) == audited_count - 12
    if kind == "retaining":
        station.review_service.add_missed_insect(sweep.id, 0, (1, 1), "brown")
        assert get_brown_count(station) == audited_count - 11


def test_manual_observation_on_retaining_plate_persists_despite_position_error(tmp_path):
    station = ReviewHarness(tmp_path, "retaining")
    observations = station.record_imaged_sweep(0, 18).observations
    missed = observations[7]
    nights = [([7], 1.2, "brown"), ([7, 8], 0, "small_brown"), ([7, 8], 0, "small_brown")]
    keys = []
    for night_index, (missed_indices, error_mm, label) in enumerate(nights):
        for index in range(5):
            sweep = station.record_imaged_sweep(night_index, 18.5 + index / 2, missed_indices=missed_indices)
        position_mm = (missed.x_mm + error_mm, missed.z_mm)
        keys.append(
            station.review_service.add_missed_insect(sweep.id, missed.frame_index, position_mm, label)
        )
    station.record_imaged_sweep(3, 18)
    assert [get_total_count(station, index) for index in range(4)] == [len(observations), 0, 0, 0]
    view = station.load_night_view()
    assert view.get_item(view.accumulator.find_row(keys[0])).label == "small_brown"


def test_rejected_duplicate_box_is_not_a_training_example(tmp_path):
    station = ReviewHarness(tmp_path)
    station.record_framed_sweep(0, 18, [(10, 10, "brown"), (11.5, 10, "brown"), (30, 10, "brown")])
    station.review_service.submit_annotations({make_key(1, 1): None, make_key(1, 2): None})
    with station.database.read_snapshot() as connection:
        assert [example.key for example in reviews.list_examples(connection)] == [make_key(1, 2)]


def test_surge_is_revoked_when_corrections_raise_its_baseline(tmp_path):
    station = ReviewHarness(tmp_path)
    for night_index, label in enumerate(["other_insect", "other_insect", "other_insect", "brown"]):
        z_mm = 90 * night_index
        station.record_night(night_index, [], make_insects(5, z_mm=z_mm) + make_insects(40, label, z_mm + 30))
    for first_sweep_number in (2, 11, 20):
        keys = [make_key(first_sweep_number, index) for index in range(45)]
        station.review_service.submit_annotations(dict.fromkeys(keys, "brown"))
    assert [state for code, state in station.list_alert_states() if code == "surge"] == ["raised", "cleared"]


def test_audit_with_few_pests_stays_on_its_sweep(tmp_path):
    station = ReviewHarness(tmp_path)
    station.record_night(0, make_insects(90), make_insects(60, z_mm=100))
    keys = [item.key for item in start_audit(station)]
    labels = dict.fromkeys(keys[:80], "other_insect") | dict.fromkeys(keys[80:], "brown")
    station.review_service.submit_annotations(labels)
    assert station.get_night_message(0)["ranges_from"] == "night"
    assert get_brown_count(station) == 10


def test_reviews_and_crops_survive_frame_eviction_and_database_corruption(tmp_path):
    station = ReviewHarness(tmp_path)
    sweep = station.record_imaged_sweep(0, 18, missed_indices=[3])
    start_audit(station)
    site_label = station.label_service.add_label("midge", "other")
    station.review_service.submit_annotations({make_key(1, 0): site_label, make_key(1, 1): None})
    station.review_service.add_missed_insect(sweep.id, 0, (1, 1), "brown")
    expected_counts = station.get_night_message(0)["counts"]

    shutil.rmtree(tmp_path / "pictures")
    (tmp_path / "trapd.sqlite").write_bytes(b"\xff" * 9000)
    station.restart()
    station.record_tick(1, 18)
    # New frames reuse the evicted directory's number, and must not be taken for the old ones.
    for frame_index in range(len(sweep.frames)):
        station.image_store.save_frame(frame_index, encode_jpeg(np.zeros((576, 782, 3), np.uint8)))
    assert station.get_night_message(0)["counts"] == expected_counts
    assert len(station.load_night_view().audit.sample) == len(sweep.observations)
    assert station.crop_provider.get_crop(make_key(1, 0)) is not None
    assert station.crop_provider.get_crop(make_key(1, 2)) is None
