"""`trapd fleet export`"""

import json
from datetime import date

import pytest

from support.office import make_health_payload, open_office_harness
from support.review_exports import BOX_MM, draw_crop
from support.stations import run_trapd
from trapd.errors import TrapdError
from trapd.mqtt.review_batches import BatchPage, ReviewBatch, StationReview
from trapd.mqtt.samples import SampleImage
from trapd.office.fleet.coco_export import export_pool

SEEN_S = 1_814_479_200
LABELS = ["brown", "稻蓟马/a", None, "?"]


@pytest.fixture
def office(tmp_path):
    (tmp_path / "office").mkdir()
    with open_office_harness(tmp_path / "office") as harness:
        yield harness


def add_reviews(office, station_id, night, labels, is_duplicate_box=False, jpeg=None):
    crop = SampleImage(jpeg=jpeg or draw_crop("brown").jpeg, px_per_mm=10)
    reviews = [
        StationReview(
            ref=f"{night}:{index}",
            annotation=label,
            model_label="white_backed",
            seen_s=SEEN_S,
            position_mm=(10 * index, 0),
            box_mm=BOX_MM,
            is_duplicate_box=is_duplicate_box,
        )
        for index, label in enumerate(labels)
    ]
    page = BatchPage(night=date.fromisoformat(night), reviews=reviews)
    batch = ReviewBatch(
        database_id="database",
        journal_position=1,
        review_digest=page.digest,
        page_digests=[page.digest],
        pages=[page],
        label_groups={"稻蓟马/a": "thrips"},
        crops={review.ref: crop for review in reviews},
    )
    office.ingest_payloads(make_health_payload(station_id, name="东湖", latitude=28.2, longitude=112.9))
    with office.database.transaction():
        office.database.review_batches.save_batch(station_id, batch)


def test_export_has_place_time_names_and_distinct_files(tmp_path, office):
    for station_id in ("east", "East"):
        add_reviews(office, station_id, "2027-07-01", LABELS)
    (tmp_path / "office.toml").write_text(
        'office = {state_dir = "office"}\nmqtt = {host = "127.0.0.1", port = 1}'
    )
    run_trapd("fleet", "export", "export", cwd=tmp_path, check=True)

    coco = json.loads((tmp_path / "export/annotations.json").read_text())
    images = coco["images"]
    assert len(images) == len({image["insect_id"] for image in images}) == 6
    assert len({path.name.casefold() for path in (tmp_path / "export").rglob("*.jpg")}) == 6
    assert all((tmp_path / "export" / image["file_name"]).is_file() for image in images)
    assert {
        (image["station_name"], image["latitude"], image["longitude"], image["date_captured"])
        for image in images
    } == {("东湖", 28.2, 112.9, "2027-07-01T22:00:00+00:00")}
    assert [annotation["bbox"] for annotation in coco["annotations"]] == [[20, 25, 40, 30]] * 4
    assert [
        (category["name"], category["supercategory"], category["scientific_name"])
        for category in coco["categories"]
    ] == [("brown", "planthopper", "Nilaparvata lugens"), ("稻蓟马/a", "thrips", None)]
    assert coco["categories"][0]["chinese_name"] == "褐飞虱"


def test_export_selects_nights_and_marks_them_as_learned(tmp_path, office):
    add_reviews(office, "east", "2027-07-01", LABELS)
    add_reviews(office, "west", "2027-07-02", LABELS)
    assert export_pool(office.database, tmp_path / "export", date(2027, 7, 2)) == (3, 1)
    assert office.database.pool.load_training_nights() == {("west", "2027-07-02")}


def test_export_skips_corrupt_crop(tmp_path, office):
    add_reviews(office, "east", "2027-07-01", LABELS)
    add_reviews(office, "west", "2027-07-01", LABELS, jpeg=b"\xff\xd8\xff")
    assert export_pool(office.database, tmp_path / "export", None) == (3, 1)


def test_export_of_only_duplicate_boxes_writes_nothing(tmp_path, office):
    add_reviews(office, "east", "2027-07-01", [None], is_duplicate_box=True)
    with pytest.raises(TrapdError):
        export_pool(office.database, tmp_path / "export", None)
    assert not (tmp_path / "export").exists()
