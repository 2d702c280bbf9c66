"""The evaluation report of a counter."""

from collections.abc import Sequence

import cv2
import numpy as np

from trapd.bundles.manifest import CounterManifest
from trapd.core.boxes import pad_boxes
from trapd.utils.arrays import ImageArray
from trapd.vision.image_io import read_image
from trapd_training.evaluation.matching import DetectionMetrics, MatchResult
from trapd_training.evaluation.metrics import (
    MAX_ERROR_EXAMPLES,
    ConfusionMatrix,
    compute_average_precisions,
    compute_median_latency_ms,
    compute_nan_mean,
    divide_or_none,
    format_wilson_interval,
    group_by_tag,
)
from trapd_training.evaluation.predictions import WindowPrediction, crop_window, select_evaluated_labels
from trapd_training.report import Gallery, ReportSection, Table
from trapd_training.visualization import COLORS, format_caption, resize_longer_side

ERROR_EXAMPLE_PX = 900
# The confusion matrix's row of false positives and column of false negatives.
BACKGROUND_LABEL = "(nothing)"

CORRECT_COLOR = "green"
FALSE_NEGATIVE_COLOR = "red"
FALSE_POSITIVE_COLOR = "magenta"
MISCLASSIFIED_COLOR = "orange"


def build_detection_report(
    predictions: Sequence[WindowPrediction], manifest: CounterManifest, tag: str
) -> list[ReportSection]:
    """Return the report, with a summary row for each value of `tag`.

    If the dataset has labels that the model lacks, the evaluation is class-agnostic.
    """
    true_labels = {label for prediction in predictions for label in prediction.record.labels}
    evaluated_labels = select_evaluated_labels(manifest, true_labels)
    unknown_labels = sorted(true_labels - set(evaluated_labels))
    class_labels = None if unknown_labels else evaluated_labels
    confusion_labels = [*evaluated_labels, *unknown_labels, BACKGROUND_LABEL]
    confusion = _compute_confusion(predictions, confusion_labels)

    sections: list[ReportSection] = []
    if unknown_labels:
        sections.append(
            f"The model has no label {', '.join(unknown_labels)}, so only detection is evaluated."
        )
    sections.append(_build_summary_table(predictions, class_labels, tag))
    sections.append(_build_subset_table(predictions, class_labels))
    if class_labels:
        sections.append(_build_label_table(predictions, class_labels, confusion))
    sections.append(confusion.build_section(confusion_labels))
    sections.append(_build_error_gallery(predictions, class_labels))
    return sections


def _build_summary_table(
    predictions: Sequence[WindowPrediction], class_labels: Sequence[str] | None, tag: str
) -> Table:
    summaries = {
        name: _summarize_group(group, class_labels) for name, group in group_by_tag(predictions, tag).items()
    }
    return Table.from_named_rows("Counting", summaries)


def _summarize_group(
    predictions: Sequence[WindowPrediction], class_labels: Sequence[str] | None
) -> dict[str, object]:
    metrics = DetectionMetrics()
    for prediction in predictions:
        metrics.add_match(prediction.pest_match)
    predicted_count = metrics.true_positive_count + metrics.false_positive_count
    accuracy = divide_or_none(metrics.correctly_classified_count, metrics.true_positive_count)
    average_precisions = compute_average_precisions(predictions, class_labels)
    return {
        "Pictures": len(predictions),
        "Insects": metrics.true_count,
        "Counted": predicted_count,
        "Precision": divide_or_none(metrics.true_positive_count, predicted_count),
        "Recall": divide_or_none(metrics.true_positive_count, metrics.true_count),
        "F1": metrics.f1 if metrics.true_count else None,
        "Count error": divide_or_none(metrics.absolute_count_error, metrics.true_count),
        "Named right": accuracy if class_labels else None,
        "AP50": compute_nan_mean(average_precisions.ap50),
        "mAP": compute_nan_mean(average_precisions.ap50_95),
        "ms": compute_median_latency_ms(predictions),
    }


def _build_subset_table(predictions: Sequence[WindowPrediction], class_labels: Sequence[str] | None) -> Table:
    """Return the recall of truncated and of touching insects, and of their complements."""
    label_pairs = [
        pair
        for prediction in predictions
        for pair in zip(prediction.match.true_labels, prediction.match.predicted_labels, strict=True)
    ]
    is_detected = np.array([predicted is not None for _, predicted in label_pairs], bool)
    is_correct = np.array([predicted == true for true, predicted in label_pairs], bool)
    is_truncated = np.concatenate([prediction.is_truncated for prediction in predictions])
    is_touching = np.concatenate([prediction.is_touching for prediction in predictions])
    subsets = {
        "whole": ~is_truncated,
        "cut by an edge": is_truncated,
        "alone": ~is_touching,
        "touching": is_touching,
    }
    rows = {}
    for name, in_subset in subsets.items():
        true_count = int(in_subset.sum())
        detected_count = int(is_detected[in_subset].sum())
        correct_count = int(is_correct[in_subset].sum())
        rows[name] = {
            "Insects": true_count,
            "Recall": divide_or_none(detected_count, true_count),
            "95% range": format_wilson_interval(detected_count, true_count),
            "Named right": divide_or_none(correct_count, detected_count) if class_labels else None,
        }
    return Table.from_named_rows("Kinds of insect", rows)


def _compute_confusion(predictions: Sequence[WindowPrediction], labels: Sequence[str]) -> ConfusionMatrix:
    label_pairs = []
    for prediction in predictions:
        match = prediction.match
        for true_label, predicted_label in zip(match.true_labels, match.predicted_labels, strict=True):
            label_pairs.append((true_label, predicted_label or BACKGROUND_LABEL))
        for index in match.false_positive_indices:
            label_pairs.append((BACKGROUND_LABEL, match.detections.labels[index]))
    return ConfusionMatrix.from_label_pairs(label_pairs, labels)


def _build_label_table(
    predictions: Sequence[WindowPrediction], class_labels: Sequence[str], confusion: ConfusionMatrix
) -> Table:
    average_precisions = compute_average_precisions(predictions, class_labels)
    rows = {
        label: {
            "Insects": confusion.true_counts[index],
            "Counted": confusion.predicted_counts[index],
            "Precision": confusion.precisions[index],
            "Recall": confusion.recalls[index],
            "AP50": average_precisions.ap50[index],
            "mAP": average_precisions.ap50_95[index],
        }
        for index, label in enumerate(class_labels)
    }
    return Table.from_named_rows("Labels", rows)


def _build_error_gallery(
    predictions: Sequence[WindowPrediction], class_labels: Sequence[str] | None
) -> Gallery:
    def count_errors(prediction: WindowPrediction) -> int:
        return sum(color != CORRECT_COLOR for color in _assign_box_colors(prediction.match, class_labels))

    worst_predictions = sorted(filter(count_errors, predictions), key=count_errors, reverse=True)
    return Gallery(
        f"Images with the most errors: false negatives in {FALSE_NEGATIVE_COLOR}, false positives in "
        f"{FALSE_POSITIVE_COLOR}, misclassified in {MISCLASSIFIED_COLOR}, correct in {CORRECT_COLOR}",
        [
            (_draw_match(prediction, class_labels), format_caption(prediction.record))
            for prediction in worst_predictions[:MAX_ERROR_EXAMPLES]
        ],
    )


def _assign_box_colors(match: MatchResult, class_labels: Sequence[str] | None) -> list[str]:
    """Return a color name for each true box, followed by one for each false positive."""
    colors = []
    for true_label, predicted_label in zip(match.true_labels, match.predicted_labels, strict=True):
        if predicted_label is None:
            colors.append(FALSE_NEGATIVE_COLOR)
        elif class_labels and predicted_label != true_label:
            colors.append(MISCLASSIFIED_COLOR)
        else:
            colors.append(CORRECT_COLOR)
    return colors + [FALSE_POSITIVE_COLOR] * len(match.false_positive_indices)


def _draw_match(prediction: WindowPrediction, class_labels: Sequence[str] | None) -> ImageArray:
    match = prediction.match
    image = crop_window(read_image(prediction.record.path), prediction.window_px)
    preview = resize_longer_side(image, min(ERROR_EXAMPLE_PX, max(image.shape)))
    boxes_px = np.vstack([match.true_boxes_px, match.detections.boxes_px[match.false_positive_indices]])
    preview_boxes = pad_boxes(boxes_px * (len(preview) / len(image)), 2).astype(int).tolist()
    for box, color in zip(preview_boxes, _assign_box_colors(match, class_labels), strict=True):
        thickness_px = 1 if color == CORRECT_COLOR else 2
        cv2.rectangle(preview, box[:2], box[2:], COLORS[color], thickness_px)
    return preview
