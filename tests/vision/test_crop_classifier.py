import cv2
import numpy as np
import pytest

from compatibility.release import FIXTURES
from trapd.bundles.bundle import open_bundle
from trapd.vision.crop_classifier import extract_crops, run_cascade
from trapd.vision.head import LabelGroups
from trapd.vision.transforms import rescale_image

MANIFEST = open_bundle().manifest


def test_cascade_averages_second_stage_into_uncertain_rows_only():
    second_stage = MANIFEST.second_stage.model_copy(update={"skip_above": 0.9, "weight": 0.75})
    probabilities_by_stage = np.array([[[0.95, 0.05], [0.6, 0.4]], [[0, 1], [0.2, 0.8]]])
    calls = []

    def run_stage(index, rows):
        calls.append((index, rows.tolist()))
        return probabilities_by_stage[index, rows]

    probabilities = run_cascade([MANIFEST.crop_classifier, second_stage], 2, run_stage)
    assert calls == [(0, [0, 1]), (1, [1])]
    assert probabilities == pytest.approx(np.array([[0.95, 0.05], [0.3, 0.7]]))


def test_label_selection_picks_most_probable_group_first():
    probabilities = np.array([[0.15, 0.25, 0.1, 0.1, 0.4], [0.4, 0, 0, 0, 0.6]])
    assert LabelGroups(MANIFEST.labels).select_labels(probabilities).tolist() == [1, 4]


@pytest.mark.parametrize("px_per_mm", [10, 40])
@pytest.mark.parametrize("angle_deg", range(0, 360, 50))
def test_aligned_crop_lies_along_body_with_head_left_at_fixed_scale(angle_deg, px_per_mm):
    # A body of 4 × 1 mm with a dark head, drawn at 40 px/mm.
    image = np.full((400, 400, 3), 200, np.uint8)
    direction = np.array([np.cos(np.radians(angle_deg)), np.sin(np.radians(angle_deg))])
    cv2.ellipse(image, (200, 200), (80, 20), angle_deg, 0, 360, (120, 120, 120), cv2.FILLED)
    cv2.circle(image, np.round(200 + 40 * direction).astype(int), 17, (20, 20, 20), cv2.FILLED)
    graph = open_bundle(FIXTURES / "bundle").manifest.crop_classifier
    centers_px = np.full((1, 2), 5.0 * px_per_mm)

    (crop,) = extract_crops(rescale_image(image, px_per_mm / 40), px_per_mm, centers_px, graph)

    body_rows, body_columns = np.nonzero(crop[..., 1] < 160)
    assert np.ptp(body_columns) / graph.px_per_mm == pytest.approx(4, abs=0.25)
    assert np.ptp(body_rows) / graph.px_per_mm == pytest.approx(1, abs=0.25)
    _, head_columns = np.nonzero(crop[..., 1] < 60)
    assert head_columns.max() < crop.shape[1] / 2
