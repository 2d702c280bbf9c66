"""Training samples."""

import json

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.training import generate_leaf
from trapd.vision.image_io import write_image
from trapd.vision.normalization import PLATE_LEVEL
from trapd_training.datasets.cutouts import extract_outlined_cutout
from trapd_training.datasets.loader import load_dataset, load_labeled_images
from trapd_training.datasets.masks import IGNORE_INDEX
from trapd_training.datasets.schema import DatasetSpec
from trapd_training.recipes import SetSettings, load_recipe
from trapd_training.sampling.composite import Composite
from trapd_training.sampling.detection import encode_cell_targets, render_patch
from trapd_training.sampling.images import (
    ClassExample,
    MaskExample,
    cache_images,
    sample_classifier_image,
    sample_segmenter_patch,
)
from trapd_training.sampling.instance_pool import InstancePool
from trapd_training.sampling.source_images import load_source_images
from trapd_training.tasks.detection import BASE_MANIFEST

OUTLINE = cv2.ellipse2Poly((160, 160), (80, 24), 0, 0, 360, 20)


@pytest.fixture(scope="module")
def close_ups(tmp_path_factory):
    """A pale insect on green, with its outline; and the same with its box as the polygon."""
    directory = tmp_path_factory.mktemp("close-ups")
    image = cv2.fillPoly(np.full((320, 320, 3), (40, 110, 50), np.uint8), [OUTLINE], (200, 210, 220))
    polygons = [OUTLINE.ravel().tolist(), [80, 136, 240, 136, 240, 184, 80, 184]]
    for index in range(2):
        write_image(directory / f"{index}.png", image)
    coco = {
        "info": {"px_per_mm": 40},
        "images": [{"id": index, "file_name": f"{index}.png"} for index in range(2)],
        "categories": [{"id": 1, "name": "brown"}],
        "annotations": [
            {"image_id": index, "category_id": 1, "bbox": [80, 136, 160, 48], "segmentation": [polygon]}
            for index, polygon in enumerate(polygons)
        ],
    }
    (directory / "annotations.json").write_text(json.dumps(coco))
    return directory


def test_coco_polygon_is_an_outline_unless_it_is_the_box(close_ups):
    outlined, boxed = load_labeled_images(close_ups)
    assert outlined.outlines_px[0][0].tolist() == OUTLINE.tolist()
    assert boxed.outlines_px == ((),)


@given(st.integers(0, 10**6))
def test_insect_pasted_on_dark_plate_is_opaque_and_fills_its_box(close_ups, seed):
    image = load_labeled_images(close_ups)[0]
    cutout = extract_outlined_cutout(image, image.boxes_px[0], image.outlines_px[0])
    composite = Composite(np.full((100, 100, 3), 20, np.uint8), 10)
    box = composite.paste_cutout(cutout, np.full(2, 50), np.ones(2), np.random.default_rng(seed))
    rows, columns = np.nonzero(composite.image.max(axis=2) > 70)
    assert [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1] == pytest.approx(box, abs=2.5)


@pytest.mark.parametrize("seed", range(8))
def test_mosaic_of_close_ups_has_a_box_on_each_insect(close_ups, tmp_path, seed):
    sets = {close_ups.name: SetSettings(unlabeled="background")}
    records = load_dataset(DatasetSpec(paths=(close_ups,))).records
    pool = InstancePool(load_source_images(records, sets, 20, "outline", tmp_path, 0), sets, {"brown"})
    recipe = load_recipe("counter", ["augment=[flips]", "lay_odds=0"])
    patch, _ = render_patch(pool, recipe, BASE_MANIFEST, np.random.default_rng(seed))
    count, _, _, centers = cv2.connectedComponentsWithStats(np.uint8(patch.image[..., 2] > PLATE_LEVEL + 40))
    box_centers = (patch.boxes_px[:, :2] + patch.boxes_px[:, 2:]) / 2
    assert len(box_centers) == count - 1 > 0
    assert np.linalg.norm(centers[1:, None] + 0.5 - box_centers, axis=2).min(axis=1).max() < 1.5


def test_cell_targets_separate_touching_insects():
    boxes = np.array([[10.0, 10, 42, 22], [10, 21, 42, 33]])
    heatmap, cell_boxes, weights, valid = encode_cell_targets(
        boxes, np.array([0.0, 0, 64, 64]), np.ones((8, 8), bool)
    )
    assert {tuple(box) for box in cell_boxes[heatmap == 1]} == {tuple(box) for box in boxes}
    assert weights.sum() == pytest.approx(2)
    assert valid[heatmap == 1].all()
    assert valid[-1] == 0


def test_classifier_sample_without_augmentation_is_image_with_smoothed_target():
    image = np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8)
    recipe = load_recipe("classifier", ["size_px=32", "augment=[]", "smoothing=0.2"])
    actual, target = sample_classifier_image([ClassExample(image, 1)], 4, recipe, np.random.default_rng(0))
    assert np.array_equal(actual, image)
    assert target == pytest.approx([0.05, 0.85, 0.05, 0.05])


@pytest.mark.parametrize("seed", range(4))
def test_segmenter_patch_stays_aligned_with_its_mask(seed):
    _, mask = generate_leaf(seed)
    image = np.repeat(100 * mask[..., None], 3, axis=2)
    recipe = load_recipe("linknet", ["patch_px=96", "augment=[crops,turns,flips,occlusion]"])
    patch, patch_mask = sample_segmenter_patch(
        [MaskExample(image, mask)], recipe, np.random.default_rng(seed)
    )
    is_labeled = patch_mask != IGNORE_INDEX
    assert is_labeled.mean() > 0.4
    assert (np.round(patch[is_labeled, 0] / 100) == patch_mask[is_labeled]).mean() > 0.97


def test_image_cache_returns_equal_read_only_arrays(tmp_path):
    images = [np.arange(size, dtype=np.uint8).reshape(2, -1) for size in (6, 10)]
    cached = cache_images(images, tmp_path)
    assert [image.tolist() for image in cached] == [image.tolist() for image in images]
    assert not cached[0].flags.writeable
    assert list(tmp_path.iterdir()) == []
