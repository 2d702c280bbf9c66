import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from trapd.bundles.bundle import open_bundle
from trapd.bundles.manifest import CROP_CLASSIFIER_ROLE, DETECTOR_ROLE, SECOND_STAGE_ROLE
from trapd.core.detections import Detections
from trapd.sim.synthetic_plate import generate_plate
from trapd.vision.counter import InsectCounter
from trapd.vision.image_io import write_image
from trapd.vision.runtimes.cpu import CpuRuntime
from trapd_training.datasets.schema import LabeledImage
from trapd_training.model_loader import load_run_model
from trapd_training.starter.cross_validation import Confusions
from trapd_training.starter.error_rates import GroupErrors, build_error_rates
from trapd_training.starter.evaluation import GROUP_ERROR_SETS, INSECT_SETS, PLANTHOPPER_SETS, ValidationSets
from trapd_training.starter.folds import assign_group_folds, group_by_series


def write_starter_sets(directory, image, boxes_px, species):
    """Write `image` as both splits of each of the starter's data sets, with loose boxes."""
    loose_boxes = [
        [left - 4, top - 4, right - left + 8, bottom - top + 8] for left, top, right, bottom in boxes_px
    ]
    coco = {
        "info": {"px_per_mm": 10},
        "images": [{"id": 1, "file_name": "plate.jpg"}],
        "categories": [{"id": index, "name": name} for index, name in enumerate(species)],
        "annotations": [
            {"image_id": 1, "bbox": box, "category_id": index % len(species)}
            for index, box in enumerate(loose_boxes)
        ],
    }
    for name in (*PLANTHOPPER_SETS, *INSECT_SETS, "pinned-specimens"):
        for split in ("train", "val"):
            write_image(directory / name / split / "plate.jpg", image)
            (directory / name / split / "annotations.json").write_text(json.dumps(coco))


def test_image_series_stays_in_one_fold():
    colors = [(40, 110, 50), (44, 114, 52), (120, 150, 180), (240, 240, 240), (40, 110, 50)]
    labels = ["brown"] * 4 + ["white_backed"]
    images = [
        LabeledImage(np.full((64, 64, 3), color, np.uint8), 8, np.zeros((1, 4)), (label,))
        for color, label in zip(colors, labels, strict=True)
    ]
    groups = group_by_series(images)
    assert groups.tolist() == [0, 0, 1, 2, 3]
    assert assign_group_folds(images, groups, 3).tolist()[:4] == [0, 0, 1, 2]


def test_recalls_sum_groups_and_skip_absent_species():
    by_group = np.zeros((2, 3, 3))
    by_group[0, 0] = [3, 1, 0]
    by_group[1, 0] = [3, 1, 0]
    by_group[1, 1] = [3, 1, 0]
    assert Confusions(by_group).compute_recalls() == pytest.approx([0.75, 0.25, np.nan, 0.5], nan_ok=True)


def test_error_rates_combine_species_confusions_with_group_errors():
    errors = GroupErrors(miss_rate=0.05, pest_as_other_rate=0.2, other_as_pest_rate=0.1, other_support=30)
    rates = build_error_rates(["a", "b"], np.array([[3.0, 1], [0, 2]]), errors)
    assert rates.confusion_matrix == {
        "a": {"a": 0.6, "b": 0.2, "other_insect": 0.2},
        "b": {"a": 0, "b": 0.8, "other_insect": 0.2},
        "other_insect": {"a": 0.05, "b": 0.05, "other_insect": 0.9},
    }
    assert rates.support == {"a": 4, "b": 2, "other_insect": 30}
    assert rates.miss_rate == 0.05


def test_group_errors_are_measured_with_one_pass_per_mode():
    boxes = np.array([[20.0 * index, 0, 20 * index + 10, 10] for index in range(7)])
    # Boxes 0 to 4 are pests: 0 is missed, and 4 is classified as other. Box 5 is a false pest.
    labels = ("brown", "brown", "brown", "other_insect", "brown", "other_insect")
    counted_images = []

    def count_insects(image, px_per_mm):
        counted_images.append(image)
        return Detections(boxes[1:], labels, np.ones(6))

    counter = SimpleNamespace(labels=["brown", "other_insect"], count_insects=count_insects)
    counter.create_fast_view = lambda: counter
    images = {
        name: [LabeledImage(np.zeros((10, 140, 3)), 10, boxes[:5], ("brown",) * 5)]
        for name in GROUP_ERROR_SETS
    }
    errors = ValidationSets(images, ["brown"]).evaluate_all_sets(counter).group_errors
    assert errors.miss_rate == pytest.approx(0.2)
    assert errors.pest_as_other_rate == 0.25
    assert errors.other_as_pest_rate == 0.5
    assert errors.other_support == 2 * len(images)
    assert len(counted_images) == 2 * len(images)


@pytest.mark.timeout(900)
def test_starter_command_writes_bundle_that_matches_its_checkpoints(tmp_path, counter):
    image = generate_plate(size_mm=(50, 40)).image
    boxes_px = counter.count_insects(image, 10).boxes_px
    species = counter.labels[:4]
    write_starter_sets(tmp_path, image, boxes_px.tolist(), species)
    command = [Path(sys.executable).with_name("trapd-train"), "starter", "--data", ".", "--steps", "2"]
    subprocess.run([*command, "--no-pretrained"], cwd=tmp_path, check=True)

    bundle = open_bundle(tmp_path / "runs/starter/bundle")
    assert list(bundle.manifest.graphs) == [DETECTOR_ROLE, CROP_CLASSIFIER_ROLE, SECOND_STAGE_ROLE]
    assert bundle.manifest.label_names == counter.labels
    for row in bundle.manifest.errors.confusion_matrix.values():
        assert sum(row.values()) == pytest.approx(1, abs=1e-3)
    assert "random weights" in (bundle.directory / "MODEL_CARD.md").read_text()
    assert b"trapd_models" not in bundle.read_file("finder.onnx"), "the graph contains source paths"

    trained = load_run_model(tmp_path / "runs/starter", use_gpu=False)
    expected = InsectCounter(trained.bundle, trained.runtime).classify_boxes(image, 10, boxes_px)
    actual = InsectCounter(bundle, CpuRuntime(bundle, "onnxruntime-fp32")).classify_boxes(image, 10, boxes_px)
    assert actual.scores == pytest.approx(expected.scores, abs=0.01)
