"""Matches detections to ground-truth boxes, and accumulates detection metrics."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import min_weight_full_bipartite_matching

from trapd.core.boxes import contains_points, get_box_centers, get_box_sizes
from trapd.core.detections import Detections
from trapd.utils.arrays import Boxes, ImageArray
from trapd_training.datasets.schema import LabeledImage

# Datasets draw their boxes tightly or loosely, so the lengths of matched boxes may differ by this factor.
MAX_LENGTH_RATIO = 2.5
# Higher than the cost of any match.
UNMATCHED_COST = 1e6
# With a smaller denominator, one error on a sparse plate would dominate `max_relative_count_error`.
MIN_COUNT_ERROR_DENOMINATOR = 40


class SupportsCounting(Protocol):
    def count_insects(self, image: ImageArray, px_per_mm: float) -> Detections: ...


@dataclass(frozen=True)
class MatchResult:
    """The detections in one image, matched to its ground truth."""

    true_boxes_px: Boxes
    true_labels: Sequence[str]
    # For each true box; None for a false negative.
    predicted_labels: Sequence[str | None]
    detections: Detections
    # Indices into `detections`.
    false_positive_indices: list[int]


@dataclass
class DetectionMetrics:
    image_count: int = 0
    true_count: int = 0
    false_positive_count: int = 0
    # Summed per image, so that an overcount in one does not cancel an undercount in another.
    absolute_count_error: int = 0
    max_relative_count_error: float = 0
    # Of all detections, including those whose label is not evaluated. Only `evaluate_counter` fills it.
    predicted_label_counts: Counter[str] = field(default_factory=Counter)
    # Of the true positives, by (true label, predicted label).
    confusion_counts: Counter[tuple[str, str]] = field(default_factory=Counter)

    def add_match(self, match: MatchResult) -> None:
        """Accumulate the result of one image."""
        label_pairs = [
            (true_label, predicted_label)
            for true_label, predicted_label in zip(match.true_labels, match.predicted_labels, strict=True)
            if predicted_label
        ]
        true_count = len(match.true_labels)
        false_positive_count = len(match.false_positive_indices)
        count_error = abs(len(label_pairs) + false_positive_count - true_count)
        relative_count_error = count_error / max(true_count, MIN_COUNT_ERROR_DENOMINATOR)
        self.image_count += 1
        self.true_count += true_count
        self.false_positive_count += false_positive_count
        self.absolute_count_error += count_error
        self.max_relative_count_error = max(self.max_relative_count_error, relative_count_error)
        self.confusion_counts.update(label_pairs)

    @property
    def true_positive_count(self) -> int:
        return self.confusion_counts.total()

    @property
    def correctly_classified_count(self) -> int:
        return sum(count for (true, predicted), count in self.confusion_counts.items() if true == predicted)

    @property
    def precision(self) -> float:
        return self.true_positive_count / max(self.true_positive_count + self.false_positive_count, 1)

    @property
    def recall(self) -> float:
        return self.true_positive_count / max(self.true_count, 1)

    @property
    def f1(self) -> float:
        return 2 * self.precision * self.recall / max(self.precision + self.recall, 1e-9)

    def compute_label_accuracy(self, label: str) -> float:
        """Return the fraction of the detected insects of `label` that were classified correctly."""
        detected_count = sum(count for (true, _), count in self.confusion_counts.items() if true == label)
        return self.confusion_counts[label, label] / max(detected_count, 1)


def evaluate_counter(
    counter: SupportsCounting, labeled_images: Iterable[LabeledImage], evaluated_labels: Collection[str]
) -> DetectionMetrics:
    metrics = DetectionMetrics()
    for sample in labeled_images:
        detections = counter.count_insects(sample.image, sample.px_per_mm)
        metrics.add_match(
            match_detections(
                detections, sample.boxes_px, sample.labels, evaluated_labels, sample.unlabeled_below_px
            )
        )
        metrics.predicted_label_counts.update(detections.labels)
    return metrics


def match_detections(
    detections: Detections,
    true_boxes_px: Boxes,
    true_labels: Sequence[str],
    evaluated_labels: Collection[str],
    unlabeled_below_px: float,
) -> MatchResult:
    """Match the detections whose label is in `evaluated_labels`, since some datasets box only some labels.

    An unmatched detection shorter than `unlabeled_below_px` is not a false positive.
    """
    evaluated = detections.select_rows([label in evaluated_labels for label in detections.labels])
    matches = match_boxes(evaluated.boxes_px, true_boxes_px)
    predicted_labels: list[str | None] = [None] * len(true_labels)
    for detection_index, true_index in matches.items():
        predicted_labels[true_index] = evaluated.labels[detection_index]
    requires_box = get_box_sizes(evaluated.boxes_px).max(axis=1) >= unlabeled_below_px
    false_positive_indices = [
        index for index in np.flatnonzero(requires_box).tolist() if index not in matches
    ]
    return MatchResult(true_boxes_px, true_labels, predicted_labels, evaluated, false_positive_indices)


def match_boxes(predicted_boxes: Boxes, true_boxes: Boxes) -> dict[int, int]:
    """Return a maximum bipartite matching from predicted to true box indices, of minimum center distance.

    Two boxes can match if the predicted center lies in the true box and their lengths are similar.
    """
    predicted_centers = get_box_centers(predicted_boxes)[:, None]
    length_ratios = get_box_sizes(predicted_boxes).max(axis=1)[:, None] / get_box_sizes(true_boxes).max(
        axis=1
    )
    has_similar_length = np.abs(np.log(length_ratios)) <= np.log(MAX_LENGTH_RATIO)
    can_match = contains_points(true_boxes, predicted_centers) & has_similar_length
    distances = np.linalg.norm(predicted_centers - get_box_centers(true_boxes), axis=2)
    # In a sparse matrix a cost of 0 means no edge, so each real cost is offset by 1.
    match_costs = np.where(can_match, 1 + distances, 0)
    # A dummy column per prediction lets it stay unmatched.
    costs = np.hstack([match_costs, UNMATCHED_COST * np.eye(len(predicted_boxes))])
    rows, columns = min_weight_full_bipartite_matching(csr_array(costs))
    return {
        int(row): int(column) for row, column in zip(rows, columns, strict=True) if column < len(true_boxes)
    }
