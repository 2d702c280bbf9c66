import json
from datetime import datetime
from functools import partial

import numpy as np
import pytest

from support.review_harness import ReviewHarness
from trapd.core.boxes import compute_iou
from trapd.core.records import KEYS_PER_SWEEP
from trapd.errors import TrapdError
from trapd.reports.coco_dataset import StationInfo
from trapd.station.review.coco_export import export_coco
from trapd.vision.image_io import read_image


@pytest.fixture
def station(tmp_path):
    return ReviewHarness(tmp_path)


@pytest.fixture
def export_dataset(station):
    return partial(
        export_coco, StationInfo("north"), station.database, station.review_queries, station.crop_provider
    )


def test_export_boxes_every_insect_and_labels_only_reviewed_ones(tmp_path, station, export_dataset, counter):
    sweep = station.record_imaged_sweep(0, 18)
    site_label = station.label_service.add_label("../a/b", "other")
    station.review_service.submit_annotations({KEYS_PER_SWEEP + 30: site_label, KEYS_PER_SWEEP + 60: "brown"})
    directory = tmp_path / "dataset"
    counts = export_dataset(directory)

    coco = json.loads((directory / "annotations.json").read_text())
    assert counts.crop_count == 2
    assert counts.box_count == len(coco["annotations"])
    assert {category["name"] for category in coco["categories"]} == {"../a/b", "brown", "unreviewed_insect"}
    assert sorted(path.parent.name for path in directory.glob("crops/*/*.jpg")) == ["_._a_b", "brown"]
    assert len(coco["images"]) == len({sweep.observations[index].frame_index for index in (30, 60)})
    for image in coco["images"]:
        boxes_px = np.array([box["bbox"] for box in coco["annotations"] if box["image_id"] == image["id"]])
        boxes_px[:, 2:] += boxes_px[:, :2]
        detected_px = counter.count_insects(read_image(directory / image["file_name"]), 10).boxes_px
        assert (compute_iou(detected_px[:, None], boxes_px).max(axis=1) > 0.3).all()


def test_export_lists_crops_with_the_ids_of_their_boxes(tmp_path, station, export_dataset):
    sweep = station.record_imaged_sweep(0, 18)
    station.review_service.submit_annotations({KEYS_PER_SWEEP + 30: "brown", KEYS_PER_SWEEP + 60: None})
    export_dataset(tmp_path / "dataset")

    frames = json.loads((tmp_path / "dataset/annotations.json").read_text())
    crops = json.loads((tmp_path / "dataset/crops.json").read_text())
    insect_ids = [f"north/{sweep.id}:{index}" for index in (30, 60)]
    assert [image["insect_id"] for image in crops["images"]] == insect_ids
    assert [box["insect_id"] for box in crops["annotations"]] == insect_ids[:1]
    assert {box["insect_id"] for box in frames["annotations"]} & set(insect_ids) == {insect_ids[0]}
    for image in frames["images"] + crops["images"]:
        assert datetime.fromisoformat(image["date_captured"]).timestamp() == sweep.run.started_s
        assert read_image(tmp_path / "dataset" / image["file_name"]).shape[1] == image["width"]


def test_export_without_reviews_writes_nothing(tmp_path, station, export_dataset):
    station.record_imaged_sweep(0, 18)
    with pytest.raises(TrapdError):
        export_dataset(tmp_path / "output/dataset")
    assert not list((tmp_path / "output").iterdir())


def test_export_rejects_nonempty_directory(tmp_path, export_dataset):
    path = tmp_path / "existing/file"
    path.parent.mkdir()
    path.touch()
    with pytest.raises(TrapdError, match="existing"):
        export_dataset(path.parent)
    assert list(path.parent.iterdir()) == [path]
