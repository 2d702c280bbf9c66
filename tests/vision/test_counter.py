"""The starter bundle on synthetic plates."""

from copy import copy

import numpy as np
import pytest

from support.stations import PLATE
from trapd.bundles.bundle import open_bundle
from trapd.core.boxes import get_box_centers
from trapd.sim.synthetic_plate import generate_plate
from trapd.vision.counter import InsectCounter
from trapd.vision.head import Head
from trapd.vision.runtimes.cpu import CpuRuntime
from trapd.vision.transforms import rescale_image
from trapd.vision.verifier import Verifier

STARTER = open_bundle()


@pytest.mark.parametrize("shape", [(1, 1), (3, 4000), (576, 782)])
@pytest.mark.parametrize("gray_level", [60, 180, 255])
def test_counter_detects_nothing_on_bare_plate(counter, shape, gray_level):
    assert counter.count_insects(np.full((*shape, 3), gray_level, np.uint8), 10).labels == ()


@pytest.mark.parametrize("ratio", [0.8, 1, 3])
def test_counter_counts_multi_tile_plate_at_any_scale(counter, ratio):
    plate = generate_plate(seed=3)
    detections = counter.count_insects(rescale_image(plate.image, ratio), plate.px_per_mm * ratio)
    assert len(detections.labels) == sum(plate.true_counts.values())
    assert detections.labels.count("other_insect") == pytest.approx(plate.true_counts["other_insect"], abs=2)


def test_counter_returns_boxes_in_input_pixels(counter):
    image = generate_plate(size_mm=(70, 50)).image
    centers_px = get_box_centers(counter.count_insects(image, 10).boxes_px)
    upscaled_centers_px = get_box_centers(counter.count_insects(rescale_image(image, 2.5), 25).boxes_px)
    assert len(centers_px) == len(upscaled_centers_px) > 5
    distances_px = np.linalg.norm(centers_px[:, None] - upscaled_centers_px / 2.5, axis=2).min(axis=1)
    assert np.median(distances_px) < 0.5
    # A midge's box may include one more leg at one scale.
    assert distances_px.max() < 3.5


def test_counter_has_no_detection_limit(fast_counter):
    image = generate_plate(size_mm=(24, 24)).image
    x, y = get_box_centers(fast_counter.count_insects(image, 10).boxes_px)[0].astype(int)
    tile = image[y - 30 : y + 30, x - 30 : x + 30]
    assert len(fast_counter.count_insects(np.tile(tile, (40, 40, 1)), 10).labels) == 1600


def test_fast_counter_does_not_load_second_stage():
    loaded_files = []

    class RecordingRuntime(CpuRuntime):
        def load_graph(self, graph):
            loaded_files.append(graph.file)
            return super().load_graph(graph)

    counter = InsectCounter(STARTER, RecordingRuntime(STARTER, STARTER.cpu_runtime), fast=True)
    assert len(counter.count_insects(PLATE.image, 10).labels) == sum(PLATE.true_counts.values())
    assert sorted(loaded_files) == ["finder.onnx", "identifier.onnx"]


def test_fast_view_equals_fast_counter_and_leaves_original_unchanged(counter):
    image = generate_plate(size_mm=(70, 50)).image
    expected = InsectCounter(STARTER, fast=True).count_insects(image, 10)
    actual = counter.create_fast_view().count_insects(image, 10)
    assert actual.labels == expected.labels
    np.testing.assert_array_equal(actual.boxes_px, expected.boxes_px)
    np.testing.assert_array_equal(actual.scores, expected.scores)
    assert counter.verifier is not None
    assert len(counter.classifier.stages) == 2


def test_verifier_that_rejects_everything_loses_no_pest(counter):
    expected_pest_count = counter.select_pests(counter.count_insects(PLATE.image, 10)).sum()
    settings = STARTER.manifest.second_stage.verifier.model_copy(update={"skip_above": 0.9999})
    rejecting_head = Head(np.zeros_like(Head.from_file(STARTER, settings.head_file).weight), np.array([1, 0]))
    strict_counter = copy(counter)
    strict_counter.verifier = Verifier(settings, rejecting_head, counter.classifier.stages[1])

    detections = strict_counter.count_insects(PLATE.image, 10)

    assert len(detections.labels) == expected_pest_count > 0
    assert counter.select_pests(detections).all()
