"""Adding and withdrawing the insects that the detector missed."""

import json
import sqlite3
from contextlib import closing

import numpy as np
import pytest

from support.review_harness import ReviewHarness
from support.station_harness import make_correction, make_insects
from trapd.core.records import KEYS_PER_SWEEP, WITHDRAWN
from trapd.i18n import LocalizedError
from trapd.reports.coco_dataset import StationInfo
from trapd.station.db import reviews, sweeps
from trapd.station.db.migrations import MIGRATIONS
from trapd.station.review.coco_export import export_coco
from trapd.station.review.markers import find_observation_at
from trapd.station.review.service import AnnotationConflictError, DuplicateObservationError

INSECTS = make_insects(6)
FREE_POSITION_MM = (40, 40)
each_plate_kind = pytest.mark.parametrize("kind", ["live", "retaining"])


def list_example_keys(station):
    with station.database.read_snapshot() as connection:
        return [example.key for example in reviews.list_examples(connection)]


def export_dataset(station, directory):
    counts = export_coco(
        StationInfo("north"), station.database, station.review_queries, station.crop_provider, directory
    )
    coco = json.loads((directory / "annotations.json").read_text())
    del coco["info"]["date_created"]
    return counts, coco


@each_plate_kind
def test_withdrawn_observation_is_not_shown_counted_exported_or_learned(tmp_path, kind):
    station = ReviewHarness(tmp_path, kind)
    sweep = station.record_framed_sweep(0, 18, INSECTS)
    # This rejection is a training example only while no other insect is within 3 mm.
    station.review_service.submit_annotations({KEYS_PER_SWEEP: None})
    night_before = station.get_night_content()
    dataset_before = export_dataset(station, tmp_path / "before")

    key = station.review_service.add_missed_insect(sweep.id, 0, (5, 12.8), "white_backed")
    assert station.get_night_content()["counts"]["white_backed"] == 1
    assert station.review_service.submit_annotations({key: WITHDRAWN}) == [key]

    assert station.get_night_content() == night_before
    assert export_dataset(station, tmp_path / "after") == dataset_before
    assert list_example_keys(station) == [KEYS_PER_SWEEP]
    assert len(station.review_queries.load_sweep_view(sweep.id).items) == len(INSECTS)
    assert station.crop_provider.get_crop(key) is None
    with station.database.read_snapshot() as connection:
        assert sweeps.list_recent_sweeps(connection, "2027-07-01", 1)[0].insect_count == len(INSECTS)


def test_withdrawn_observation_cannot_be_labeled_and_frees_its_position(tmp_path):
    station = ReviewHarness(tmp_path)
    sweep = station.record_framed_sweep(0, 18, INSECTS)
    key = station.review_service.add_missed_insect(sweep.id, 0, FREE_POSITION_MM, "brown")
    station.review_service.submit_annotations({key: WITHDRAWN})
    with pytest.raises(LocalizedError):
        station.review_service.submit_annotations({key: "brown"})
    with pytest.raises(AnnotationConflictError) as error:
        station.review_service.submit_annotations({key: "brown"}, {key: "brown"})
    assert error.value.removed_keys == [key]
    assert station.review_service.add_missed_insect(sweep.id, 0, FREE_POSITION_MM, "brown") == key + 1
    assert station.get_night_content()["counts"]["brown"] == len(INSECTS) + 1


@each_plate_kind
@pytest.mark.parametrize("night_index", [0, 1])
def test_withdrawal_restores_annotation_of_insect_observed_before(tmp_path, kind, night_index):
    station = ReviewHarness(tmp_path, kind)
    station.record_framed_sweep(0, 18, INSECTS)
    sweep = station.record_framed_sweep(night_index, 18.5, INSECTS[1:])
    station.review_service.submit_annotations({KEYS_PER_SWEEP: "white_backed"})
    nights_before = [station.get_night_content(index) for index in (0, night_index)]

    key = station.review_service.add_missed_insect(sweep.id, 0, INSECTS[0][:2], "other_insect")
    station.review_service.submit_annotations({key: "small_brown"}, {key: "other_insect"})
    counts = station.get_night_content()["counts"]
    assert {label: count for label, count in counts.items() if count} == {"brown": 5, "small_brown": 1}
    station.review_service.submit_annotations({key: WITHDRAWN})
    assert [station.get_night_content(index) for index in (0, night_index)] == nights_before
    assert list_example_keys(station) == [KEYS_PER_SWEEP]


def test_withdrawal_on_detection_withdraws_its_manual_observations(tmp_path):
    station = ReviewHarness(tmp_path)
    station.record_framed_sweep(0, 18, INSECTS)
    sweep = station.record_framed_sweep(0, 18.5, INSECTS[1:])
    station.record_tick(0, 22.2)
    night_before = station.get_night_content()
    station.review_service.add_missed_insect(sweep.id, 0, INSECTS[0][:2], "small_brown")
    station.review_service.submit_annotations({KEYS_PER_SWEEP: WITHDRAWN})
    assert station.get_night_content() == night_before
    assert list_example_keys(station) == []


@each_plate_kind
def test_random_additions_and_withdrawals_leave_nights_unchanged(tmp_path, kind):
    rng = np.random.default_rng(0)
    station = ReviewHarness(tmp_path, kind)
    all_sweeps = []
    for night_index, hour in [(0, 18), (0, 18.5), (0, 19), (1, 18), (1, 18.5)]:
        insects = [insect for insect in make_insects(10) if rng.random() < 0.7]
        all_sweeps.append(station.record_framed_sweep(night_index, hour, insects))
    station.record_tick(1, 22.2)
    nights_before = [station.get_night_content(index) for index in (0, 1)]
    keys = []
    for sweep in all_sweeps:
        detected_mm = [(insect.x_mm, insect.z_mm) for insect in sweep.observations]
        missed_mm = [insect[:2] for insect in make_insects(10) if insect[:2] not in detected_mm]
        for position_mm in [*missed_mm[:1], FREE_POSITION_MM]:
            keys.append(station.review_service.add_missed_insect(sweep.id, 0, position_mm, "white_backed"))
    for key in rng.permutation(keys).tolist():
        station.review_service.submit_annotations({key: WITHDRAWN})
    assert [station.get_night_content(index) for index in (0, 1)] == nights_before
    assert list_example_keys(station) == []


def test_migration_finds_withdrawals_that_release_0_1_0_stored_on_origin():
    # Sweep, index, x_mm, is_manual and annotation, in the order of submission.
    rows = [
        (1, 0, 50, False, WITHDRAWN),
        (2, 0, 50, True, "brown"),
        (2, 1, 11, True, "brown"),
        (2, 2, 20, True, "brown"),
        (2, 3, 30, True, WITHDRAWN),
        (1, 1, 10, False, WITHDRAWN),
    ]
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.executescript(MIGRATIONS[0])
        for sweep_number, index, x_mm, is_manual, label in rows:
            query = """
                INSERT INTO insects (sweep, number, x_mm, z_mm, label, score, marked)
                VALUES (?, ?, ?, 0, 'brown', 0, ?)
            """
            connection.execute(query, (sweep_number, index, x_mm, is_manual))
            connection.execute("INSERT INTO corrections VALUES (?, ?, ?, NULL)", (sweep_number, index, label))
        connection.executescript(MIGRATIONS[1])
        is_withdrawn = [sweeps.load_observation(connection, 2, index).is_withdrawn for index in range(4)]
    assert is_withdrawn == [False, True, False, True]


def test_replayed_label_restores_withdrawn_observation(tmp_path):
    """Release 0.1.0 accepted a label for a withdrawn observation, so its journal may hold one."""
    station = ReviewHarness(tmp_path)
    sweep = station.record_framed_sweep(0, 18, INSECTS)
    key = station.review_service.add_missed_insect(sweep.id, 0, FREE_POSITION_MM, "brown")
    station.review_service.submit_annotations({key: WITHDRAWN})
    station.writer.write_review(make_correction(station.now_s, sweep, {len(INSECTS): "brown"}))
    assert station.get_night_content()["counts"]["brown"] == len(INSECTS) + 1


@pytest.mark.parametrize("offset_mm", [(0, 0), (2.5, 0), (0, -2.5), (-1.8, 1.8)])
def test_point_in_marker_of_detection_or_manual_observation_is_rejected(tmp_path, offset_mm):
    station = ReviewHarness(tmp_path)
    sweep = station.record_framed_sweep(0, 18, INSECTS)
    manual_key = station.review_service.add_missed_insect(sweep.id, 0, FREE_POSITION_MM, "brown")
    for key, position_mm in [(KEYS_PER_SWEEP + 2, INSECTS[2][:2]), (manual_key, FREE_POSITION_MM)]:
        with pytest.raises(DuplicateObservationError) as error:
            station.review_service.add_missed_insect(sweep.id, 0, np.add(position_mm, offset_mm), "brown")
        assert error.value.key == key
    assert station.get_night_content()["counts"]["brown"] == len(INSECTS) + 1


def test_point_beside_large_insect_is_free_although_in_its_marker(tmp_path):
    sweep = ReviewHarness(tmp_path).record_framed_sweep(0, 18, [(30, 30, "other_insect")])
    moth = sweep.observations[0]._replace(left_px=200, top_px=270, right_px=400, bottom_px=330)
    assert find_observation_at(sweep.geometry, [moth], (39, 31)) == 0
    assert find_observation_at(sweep.geometry, [moth], (30, 37)) is None
    assert find_observation_at(sweep.geometry, [], (30, 37)) is None
