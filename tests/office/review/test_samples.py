"""The office's storage of samples, and the pages that show them."""

import json
import shutil
from datetime import date

import pytest

from support.remote_review import NIGHT, NIGHT_URL, make_grid, to_received
from support.station_harness import make_insects
from trapd.core.users import User
from trapd.mqtt.samples import MAX_PART_LENGTH
from trapd.office.logins import hash_password
from trapd.office.review.delivery import MAX_SAMPLE_ATTEMPTS
from trapd.station.review.sample_builder import SampleRequest
from trapd.vision.image_io import decode_image

REQUEST = SampleRequest(date.fromisoformat(NIGHT))


def count_crops(remote, night=NIGHT):
    return sum(insect.has_crop for insect in remote.office.database.samples.list_insects("test", night))


def log_in(remote, name, role):
    with remote.office.database.transaction():
        remote.office.database.users.save_user(User(name, role), hash_password("secret of twelve"))
    remote.client.post("/login", data={"name": name, "password": "secret of twelve"})


@pytest.mark.parametrize("max_bytes", [480_000, 100_000, 40_000])
def test_sample_fits_its_limit(remote, max_bytes):
    remote.station.record_framed_sweep(0, 19, make_grid(100), noise_sigma=20)
    remote.station.record_tick(0, 22.2)
    parts = remote.build_parts(REQUEST, max_bytes)
    assert sum(len(json.dumps(part.text)) - 2 for part in parts) <= max_bytes
    assert max(len(part.to_json()) for part in parts) < 2 * MAX_PART_LENGTH
    # In any order, and with duplicates.
    remote.deliver_messages([parts[0], *reversed(parts[1:]), parts[1]])
    insects = remote.office.database.samples.list_insects("test", NIGHT)
    assert len(insects) == 100
    assert (count_crops(remote) == len(insects)) == (max_bytes == 480_000)


def test_request_adds_crops_of_one_label_without_resending(remote):
    remote.record_night(make_grid(150, ("brown", "white_backed")))
    assert count_crops(remote) == 100
    remote.client.post(f"{NIGHT_URL}/sample", data={"label": "white_backed", "page": "review"})
    assert 'id="sample-waiting"' in remote.client.get(f"{NIGHT_URL}/review").text
    _, *parts = messages = remote.execute_command(remote.collect_command())
    sample = json.loads("".join(part.text for part in parts))
    assert [insect["model_label"] for insect in sample["insects"] if insect["crop"]] == ["white_backed"] * 25
    assert sample["plate"] is None

    remote.deliver_messages(messages)
    assert count_crops(remote) == 125
    assert decode_image(remote.client.get(f"{NIGHT_URL}/plate.jpg").data).shape[1] == 782
    assert remote.collect_command() is None


def test_deleted_frames_are_reported(remote):
    remote.station.record_framed_sweep(0, 19, make_grid(3))
    remote.station.record_tick(0, 22.2)
    shutil.rmtree(remote.station.state_dir / "pictures")
    remote.deliver_results()
    remote.deliver_sample(REQUEST)
    assert 'id="crops-missing"' in remote.client.get(f"{NIGHT_URL}/audit").text
    assert remote.client.get(f"{NIGHT_URL}/plate.jpg").status_code == 404
    assert remote.list_review_keys() == []


def test_request_ends_if_its_sample_never_arrives(remote):
    remote.record_night(make_grid(3))
    remote.client.post(f"{NIGHT_URL}/sample")
    for _ in range(MAX_SAMPLE_ATTEMPTS):
        remote.deliver_messages(remote.execute_command(remote.collect_command())[:1])
    assert remote.collect_command() is None
    assert 'id="sample-failed"' in remote.client.get(f"{NIGHT_URL}/review").text


def test_eviction_keeps_reviewed_crops_and_other_stations(remote):
    remote.record_night(make_grid(20))
    key = remote.list_review_keys()[0]
    remote.annotate({key: "small_brown"})
    remote.synchronize()
    parts = remote.build_parts(REQUEST)
    remote.deliver_messages(part.model_copy(update={"station": "other"}) for part in parts)
    [(size_bytes,)] = remote.office.run_query("SELECT max(size_bytes) FROM samples")

    remote.restart_office(max_sample_bytes=3.5 * size_bytes)
    for day in range(2, 6):
        remote.now_s += 1
        text = "".join(part.text for part in parts).replace(key.split(":")[1], f"sweep-{day}")
        changes = {"night": date(2027, 7, day), "sample_id": f"day-{day}"}
        starts = range(0, len(text), MAX_PART_LENGTH)
        remote.deliver_messages(
            parts[0].model_copy(
                update=changes
                | {"part_index": index, "part_count": len(starts), "text": text[start:][:MAX_PART_LENGTH]}
            )
            for index, start in enumerate(starts)
        )
    assert remote.office.run_query("SELECT station, night FROM samples ORDER BY 1, 2") == [
        ("other", NIGHT),
        ("test", "2027-07-04"),
        ("test", "2027-07-05"),
    ]
    assert count_crops(remote) == 1
    [review] = remote.office.database.pool.list_reviews()
    crop = remote.office.database.pool.load_crop("test", review.ref)
    assert (review.station_id, review.night, review.label, crop.px_per_mm) == (
        "test",
        NIGHT,
        "small_brown",
        10,
    )
    assert decode_image(crop.jpeg).shape == (80, 80, 3)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"station":"test"', '"station":"other"'),
        ('"parts":1', '"parts":1000000'),
        ('"part":0', '"part":1'),
        ("_9j_", "PGh0"),
        ('\\"confidence\\":0.9', '\\"confidence\\":NaN'),
        ('\\"ref\\":\\"', '\\"ref\\":\\"<b>'),
    ],
)
def test_invalid_sample_is_skipped(remote, old, new):
    remote.station.record_framed_sweep(0, 19, make_insects(2))
    [part] = remote.build_parts(SampleRequest(REQUEST.night, needs_plate=False))
    valid = to_received(part)
    assert old.encode() in valid.payload
    remote.receiver.store_batch(
        [valid._replace(payload=valid.payload.replace(old.encode(), new.encode()))], 0
    )
    assert remote.office.run_query("SELECT * FROM samples, sample_parts") == []
    assert count_crops(remote) == 0
    remote.receiver.store_batch([valid], 0)
    assert count_crops(remote) == 2


@pytest.mark.parametrize(("accepts_reviews", "reason"), [(False, "disabled"), (None, "unsupported")])
def test_pages_state_that_a_station_accepts_no_reviews(remote, accepts_reviews, reason):
    remote.accepts_reviews = accepts_reviews
    remote.record_night(make_grid(3))
    for page in ("", "/review", "/audit"):
        assert f'data-reason="{reason}"' in remote.client.get(NIGHT_URL + page).text
    assert 'id="annotation-bar" hidden' in remote.client.get(f"{NIGHT_URL}/review").text
    assert remote.annotate({remote.list_review_keys()[0]: None}).status_code == 400
    assert remote.client.post(f"{NIGHT_URL}/audit").status_code == 400
    assert remote.collect_command() is None


def test_history_names_each_reviewer_and_a_viewer_changes_nothing(remote):
    remote.record_night(make_grid(3))
    first, second, _ = remote.list_review_keys()
    log_in(remote, "李四", "reviewer")
    remote.annotate({first: "small_brown"})
    log_in(remote, "wang", "reviewer")
    assert remote.annotate({first: None, second: None}).status_code == 409
    remote.annotate({second: None})
    log_in(remote, "guest", "viewer")
    assert remote.annotate({second: "brown"}, {second: None}).status_code == 403
    assert 'id="annotation-bar" hidden' in remote.client.get(f"{NIGHT_URL}/review").text

    reviews = remote.office.database.reviews.list_reviews("test", NIGHT)
    assert [(review.reviewer, review.label) for review in reviews] == [
        ("李四", "small_brown"),
        ("wang", None),
    ]
    history = remote.client.get(f"{NIGHT_URL}/history").text
    assert history.index("wang") < history.index("李四")


def test_annotation_needs_a_known_insect_and_label(remote):
    remote.record_night(make_grid(3))
    key = remote.list_review_keys()[0]
    for annotations in (
        {key: "dragon"},
        {key.replace("test", "other"): None},
        {key: None, f"{key}99": None},
    ):
        assert remote.annotate(annotations).status_code == 400
    assert remote.list_outcomes() == []
    for night in ("2027-07-09", "20270701", "x"):
        assert remote.client.get(f"/stations/test/nights/{night}/audit").status_code == 404
