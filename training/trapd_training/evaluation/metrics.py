"""Confusion matrices, confidence intervals, average precision, and the grouping of results by tag."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster

from trapd.core.boxes import get_box_sizes
from trapd.errors import TrapdError
from trapd.utils.arrays import Boxes, Floats, Indices
from trapd_training.datasets.schema import ImageRecord
from trapd_training.evaluation.predictions import WindowPrediction
from trapd_training.report import ReportSection, Table

# A confusion matrix with more labels is too wide to read.
MAX_CONFUSION_LABELS = 60
MAX_ERROR_EXAMPLES = 12
Z_SCORE_95 = 1.96


class Prediction(Protocol):
    @property
    def record(self) -> ImageRecord: ...

    @property
    def duration_s(self) -> float: ...


PredictionT = TypeVar("PredictionT", bound=Prediction)


class AveragePrecisions(NamedTuple):
    """COCO's average precision for each label; NaN for a label with no true box."""

    # At an IoU threshold of 0.5.
    ap50: Floats
    # The mean over the IoU thresholds from 0.5 to 0.95.
    ap50_95: Floats


@dataclass(frozen=True)
class ConfusionMatrix:
    """Each per-label metric is NaN where its denominator is 0."""

    # A row per true label and a column per predicted label.
    counts: Indices

    @classmethod
    def from_indices(
        cls, true_indices: Indices, predicted_indices: Indices, label_count: int
    ) -> "ConfusionMatrix":
        cell_indices = np.asarray(true_indices, np.intp) * label_count + predicted_indices
        counts = np.bincount(cell_indices, minlength=label_count**2)
        return cls(counts.reshape(label_count, label_count))

    @classmethod
    def from_label_pairs(cls, pairs: Sequence[tuple[str, str]], labels: Sequence[str]) -> "ConfusionMatrix":
        """Count (true label, predicted label) pairs."""
        index_by_label = {label: index for index, label in enumerate(labels)}
        true_indices = np.array([index_by_label[true] for true, _ in pairs], np.intp)
        predicted_indices = np.array([index_by_label[predicted] for _, predicted in pairs], np.intp)
        return cls.from_indices(true_indices, predicted_indices, len(labels))

    @property
    def true_counts(self) -> Indices:
        counts: Indices = self.counts.sum(axis=1)
        return counts

    @property
    def predicted_counts(self) -> Indices:
        counts: Indices = self.counts.sum(axis=0)
        return counts

    @property
    def recalls(self) -> Floats:
        return self._divide_diagonal(self.true_counts)

    @property
    def precisions(self) -> Floats:
        return self._divide_diagonal(self.predicted_counts)

    @property
    def ious(self) -> Floats:
        return self._divide_diagonal(self.true_counts + self.predicted_counts - self.counts.diagonal())

    def build_section(self, labels: Sequence[str]) -> ReportSection:
        """Return the matrix as a table with numbered columns, or a note if it is too large."""
        if len(labels) > MAX_CONFUSION_LABELS:
            return f"The confusion matrix is omitted, because it has more than {MAX_CONFUSION_LABELS} labels."
        column_names = [str(index + 1) for index in range(len(labels))]
        rows = [
            [f"{column_name} {label}", *counts]
            for column_name, label, counts in zip(column_names, labels, self.counts.tolist(), strict=True)
        ]
        return Table("Confusion: a row for each true label", ["Given", *column_names], rows)

    def _divide_diagonal(self, totals: Indices) -> Floats:
        fractions: Floats = self.counts.diagonal() / np.where(totals, totals, np.nan)
        return fractions


def compute_nan_mean(values: Floats) -> float | None:
    """Return the mean of the values that are not NaN, or None if there are none."""
    defined_values = values[~np.isnan(values)]
    return float(defined_values.mean()) if len(defined_values) else None


def divide_or_none(numerator: int, denominator: int) -> float | None:
    return numerator / denominator if denominator else None


def format_interval(lower: float, upper: float) -> str:
    return f"{lower:.3f} to {upper:.3f}"


def format_wilson_interval(success_count: int, total_count: int) -> str | None:
    """Return the 95% Wilson score interval of a proportion, or None if `total_count` is 0."""
    if not total_count:
        return None
    variance = success_count * (total_count - success_count) / total_count
    center = success_count + Z_SCORE_95**2 / 2
    half_width = Z_SCORE_95 * math.sqrt(variance + Z_SCORE_95**2 / 4)
    denominator = total_count + Z_SCORE_95**2
    return format_interval(max(center - half_width, 0) / denominator, (center + half_width) / denominator)


def compute_median_latency_ms(predictions: Iterable[Prediction]) -> int:
    return round(1000 * float(np.median([prediction.duration_s for prediction in predictions])))


def group_by_tag(predictions: Sequence[PredictionT], tag: str) -> dict[str, Sequence[PredictionT]]:
    """Return the group `all`, followed by a group for each value of `tag` if it has several."""
    groups = defaultdict(list)
    for prediction in predictions:
        groups[f"{tag} {prediction.record.tags.get(tag) or 'not given'}"].append(prediction)
    if len(groups) < 2:
        return {"all": predictions}
    return {"all": predictions, **{name: groups[name] for name in sorted(groups)}}


def validate_tag(records: Sequence[ImageRecord], tag: str) -> None:
    known_tags = sorted({name for record in records for name in record.tags})
    if tag not in known_tags:
        raise TrapdError(
            f"--by: the images have no tag {tag!r}. Add it with --tags. Tags: {', '.join(known_tags)}."
        )


def compute_average_precisions(
    predictions: Sequence[WindowPrediction], labels: Sequence[str] | None
) -> AveragePrecisions:
    """Return the average precision of each of `labels`, or one class-agnostic value if `labels` is None."""
    category_ids = {label: index for index, label in enumerate(labels or ())}

    def create_annotation(annotation_id: int, image_id: int, box: Boxes, label: str) -> dict[str, Any]:
        width, height = get_box_sizes(box).tolist()
        return {
            "id": annotation_id,
            "image_id": image_id,
            "category_id": category_ids[label] if labels else 0,
            "bbox": [*box[:2].tolist(), width, height],
            "area": width * height,
        }

    ground_truth: list[dict[str, Any]] = []
    results: list[dict[str, Any]] = []
    for image_id, prediction in enumerate(predictions):
        for box, label in zip(prediction.match.true_boxes_px, prediction.match.true_labels, strict=True):
            ground_truth.append(
                create_annotation(len(ground_truth) + 1, image_id, box, label) | {"iscrowd": 0}
            )
        ranked = prediction.ranked_detections
        for box, label, score in zip(ranked.boxes_px, ranked.labels, ranked.scores.tolist(), strict=True):
            results.append(create_annotation(len(results) + 1, image_id, box, label) | {"score": score})
    return _run_coco_evaluation(ground_truth, results, len(predictions), max(len(category_ids), 1))


def _run_coco_evaluation(
    ground_truth: list[dict[str, Any]], results: list[dict[str, Any]], image_count: int, category_count: int
) -> AveragePrecisions:
    document = {
        "images": [{"id": image_id} for image_id in range(image_count)],
        "categories": [{"id": category_id} for category_id in range(category_count)],
    }
    evaluator = COCOeval_faster(
        COCO(document | {"annotations": ground_truth}),
        COCO(document | {"annotations": results}),
        "bbox",
        print_function=lambda *_: None,
    )
    # The default is 100 detections per image, and a plate holds thousands.
    evaluator.params.maxDets = [max(len(results), 1)]
    # The first area range includes boxes of every size.
    evaluator.params.areaRng = evaluator.params.areaRng[:1]
    evaluator.params.areaRngLbl = evaluator.params.areaRngLbl[:1]
    evaluator.evaluate()
    evaluator.accumulate()
    # (IoU threshold, category), averaged over recall. A category with no true box has -1.
    precisions = evaluator.eval["precision"][..., 0, 0].mean(axis=1)
    precisions = np.where(precisions < 0, np.nan, precisions)
    return AveragePrecisions(ap50=precisions[0], ap50_95=precisions.mean(axis=0))
