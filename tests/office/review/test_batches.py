"""Reviews that are made at a station reach the office's pool."""

import shutil

import pytest

from support.remote_review import NIGHT, make_grid
from trapd.core.records import KEYS_PER_SWEEP, UNCERTAIN, WITHDRAWN
from trapd.mqtt.commands import SendReviewsCommand
from trapd.office.review.batch_schedule import BatchSchedule
from trapd.station.review import batch_builder
from trapd.vision.image_io import decode_image


def record_unsampled_night(remote, insect_count, night_index=0):
    """Return the keys, by ref, of a night's insects of which the office has no sample."""
    station = remote.station
    station.record_framed_sweep(night_index, 18, [])
    sweep = station.record_framed_sweep(night_index, 19, make_grid(insect_count))
    first_key = station.review_queries.find_sweep(sweep.id).number * KEYS_PER_SWEEP
    return {f"{sweep.id}:{index}": first_key + index for index in range(insect_count)}


def annotate_at_station(remote, keys_by_ref, labels):
    labels_by_ref = dict(zip(keys_by_ref, labels, strict=False))
    annotations = {keys_by_ref[ref]: label for ref, label in labels_by_ref.items()}
    remote.station.review_service.submit_annotations(annotations)
    return labels_by_ref


def load_pool_labels(remote):
    return {review.ref: review.label for review in remote.office.database.pool.list_reviews()}


def test_station_reviews_reach_pool_with_crops(remote):
    keys = record_unsampled_night(remote, 5)
    expected = annotate_at_station(remote, keys, ["small_brown", "brown", None])
    remote.accepts_reviews = False

    remote.synchronize()

    assert load_pool_labels(remote) == expected
    pool = remote.office.database.pool
    review = pool.list_reviews()[0]
    assert (review.night, review.model_label, review.box_mm) == (NIGHT, "brown", (4, 1.6))
    assert decode_image(pool.load_crop("test", review.ref).jpeg).shape == (80, 80, 3)
    assert pool.load_label_groups()["other_insect"] == "other"


def test_pool_follows_changed_withdrawn_and_restored_reviews(remote):
    keys = record_unsampled_night(remote, 3)
    original = annotate_at_station(remote, keys, ["brown"] * 3)
    remote.synchronize()

    annotate_at_station(remote, keys, ["white_backed", WITHDRAWN, UNCERTAIN])
    remote.synchronize()
    assert load_pool_labels(remote) == {next(iter(keys)): "white_backed"}

    annotate_at_station(remote, keys, ["brown"] * 3)
    remote.synchronize()
    assert load_pool_labels(remote) == original


def test_unchanged_nights_and_sampled_crops_are_not_sent_again(remote):
    [_, sweep, _] = remote.record_night(make_grid(4))
    remote.annotate({f"test:{sweep.id}:0": "small_brown"})
    remote.synchronize()
    assert load_pool_labels(remote) == {f"{sweep.id}:0": "small_brown"}

    keys = record_unsampled_night(remote, 5, night_index=1)
    remote.station.review_service.submit_annotations({max(keys.values()): "brown"})
    remote.deliver_results()
    while not isinstance(command := remote.collect_command(), SendReviewsCommand):
        remote.deliver_messages(remote.execute_command(command))

    assert (len(command.known_page_digests), command.crop_refs) == (1, [])
    _, *parts = remote.execute_command(command)
    assert NIGHT not in "".join(part.text for part in parts)


def test_station_change_replaces_applied_office_review(remote):
    [_, sweep, _] = remote.record_night(make_grid(2))
    remote.annotate({f"test:{sweep.id}:0": "small_brown"})
    remote.synchronize()

    key = remote.station.review_queries.find_sweep(sweep.id).number * KEYS_PER_SWEEP
    remote.station.review_service.submit_annotations({key: "white_backed"})
    remote.synchronize()

    assert load_pool_labels(remote) == {f"{sweep.id}:0": "white_backed"}


def test_small_batches_converge_after_a_lost_one(remote, monkeypatch):
    monkeypatch.setattr(batch_builder, "MAX_REVIEWS_PER_PAGE", 4)
    build_parts = remote.build_parts
    monkeypatch.setattr(remote, "build_parts", lambda request: build_parts(request, max_bytes=1500))
    expected = annotate_at_station(remote, record_unsampled_night(remote, 14), ["brown"] * 14)
    remote.deliver_results()
    reply, *_ = remote.execute_command(remote.collect_command())
    remote.deliver_messages([reply])

    remote.synchronize()

    assert load_pool_labels(remote) == expected


def test_pool_keeps_reviews_that_a_restored_station_lacks(remote, tmp_path):
    keys = record_unsampled_night(remote, 3)
    annotate_at_station(remote, keys, ["brown"])
    remote.back_up_station(tmp_path / "backup.zip")
    expected = annotate_at_station(remote, keys, ["brown", "small_brown"])
    remote.synchronize()

    remote.restore_station(tmp_path / "backup.zip")
    remote.synchronize()

    assert load_pool_labels(remote) == expected


def test_review_without_a_crop_ends_the_requests(remote):
    station = remote.station
    sweep = station.record_framed_sweep(0, 19, make_grid(1))
    (station.database.state_dir / sweep.frames[0].image_path).unlink()
    station.review_service.submit_annotations(
        {station.review_queries.find_sweep(sweep.id).number * KEYS_PER_SWEEP: "brown"}
    )

    remote.synchronize()

    assert load_pool_labels(remote) == {}
    assert remote.office.database.pool.load_annotations() == {("test", f"{sweep.id}:0"): "brown"}


def test_rejection_is_trainable_after_the_station_deleted_its_frame(remote):
    [_, sweep, _] = remote.record_night(make_grid(2))
    shutil.rmtree(remote.station.state_dir / "pictures")
    remote.annotate({f"test:{sweep.id}:0": None})

    remote.synchronize()

    [review] = remote.office.database.pool.list_reviews()
    assert review.seen_s is not None
    assert (review.label, review.is_duplicate_box) == (None, False)


def test_answer_to_outdated_request_leaves_no_stale_review(remote):
    keys = record_unsampled_night(remote, 1)
    expected = annotate_at_station(remote, keys, ["brown"])
    remote.synchronize()
    annotate_at_station(remote, keys, ["white_backed"])
    remote.deliver_results()
    first_command, repeated_command = remote.collect_command(), remote.collect_command()
    remote.deliver_messages(remote.execute_command(first_command))
    assert list(load_pool_labels(remote).values()) == ["white_backed"]

    annotate_at_station(remote, keys, ["brown"])
    remote.deliver_messages(remote.execute_command(repeated_command))
    remote.synchronize()

    assert load_pool_labels(remote) == expected


def test_station_audit_reaches_pool(remote):
    keys = record_unsampled_night(remote, 6)
    remote.station.record_framed_sweep(0, 20, make_grid(6))
    remote.station.review_service.start_audit(NIGHT)
    annotate_at_station(remote, keys, ["brown"] * 6)

    remote.synchronize()

    [audit] = remote.office.database.pool.list_audits()
    assert (audit.night, audit.draw.model) == (NIGHT, remote.station.model.id)
    assert audit.draw.predicted_labels == dict.fromkeys(keys, "brown")


def test_station_without_reviews_gets_no_request(remote):
    record_unsampled_night(remote, 2)
    remote.deliver_results()

    assert not isinstance(remote.collect_command(), SendReviewsCommand)


@pytest.mark.parametrize(("has_progress", "expected_count"), [(False, 11), (True, 1440)])
def test_schedule_backs_off_while_no_batch_arrives(has_progress, expected_count):
    schedule = BatchSchedule()
    request_count = 0
    for now_s in range(0, 86_400, 60):
        schedule.set_outdated_stations(["test"])
        request_count += schedule.claim_request("test", now_s)
        if has_progress:
            schedule.reset_backoff("test")

    assert request_count == expected_count
