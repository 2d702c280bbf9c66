import numpy as np
import pytest

from support.stations import PLATE
from trapd_training.datasets.schema import LabeledImage
from trapd_training.evaluation.matching import evaluate_counter, match_boxes


def test_matching_maximizes_pair_count_before_proximity():
    true_boxes = np.array([[0.0, 0, 40, 40], [25, 0, 65, 40]])
    predicted_boxes = np.array([[8.0, 0, 48, 40], [-15, 0, 25, 40], [18, 18, 22, 22]])
    assert match_boxes(predicted_boxes, true_boxes) == {0: 1, 1: 0}
    assert match_boxes(predicted_boxes[:0], true_boxes) == {}
    assert match_boxes(predicted_boxes, true_boxes[:0]) == {}


def test_metrics_separate_false_positives_from_false_negatives(fast_counter):
    detections = fast_counter.count_insects(PLATE.image, 10)
    # Two detections lose their annotation, and one annotation has no insect.
    boxes = np.vstack([detections.boxes_px[2:], [0, 0, 3, 3]])
    labeled = LabeledImage(PLATE.image, 10, boxes, (*detections.labels[2:], "brown"))
    metrics = evaluate_counter(fast_counter, [labeled], fast_counter.labels)
    assert metrics.false_positive_count == 2
    assert metrics.absolute_count_error == 1
    assert metrics.compute_label_accuracy("brown") == 1
    assert metrics.recall == pytest.approx(1 - 1 / len(boxes))
