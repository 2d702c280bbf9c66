"""Runs a classifier on labeled images, and builds its evaluation report."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from trapd.bundles.bundle import GenericBundle
from trapd.bundles.manifest import ATTRIBUTE_SEPARATOR, ClassifierManifest
from trapd.errors import TrapdError
from trapd.vision.image_classifier import ImageClassifier
from trapd.vision.image_io import read_image
from trapd.vision.runtimes import Runtime
from trapd_training.datasets.schema import ImageRecord, format_items
from trapd_training.evaluation.metrics import (
    MAX_ERROR_EXAMPLES,
    ConfusionMatrix,
    compute_median_latency_ms,
    compute_nan_mean,
    format_wilson_interval,
    group_by_tag,
)
from trapd_training.report import Gallery, ReportSection, Table, track_progress
from trapd_training.visualization import format_caption, resize_longer_side

ERROR_EXAMPLE_PX = 224
TOP_K = 3


@dataclass(frozen=True)
class ClassPrediction:
    record: ImageRecord
    # The `TOP_K` most probable labels, in descending order.
    top_labels: list[str]
    score: float
    # The predicted value of each attribute.
    attributes: dict[str, str]
    duration_s: float

    @property
    def true_label(self) -> str:
        return self.record.labels[0]

    @property
    def predicted_label(self) -> str:
        return self.top_labels[0]

    @property
    def is_correct(self) -> bool:
        return self.predicted_label == self.true_label


def predict_classes(
    bundle: GenericBundle[ClassifierManifest], runtime: Runtime, records: Sequence[ImageRecord]
) -> list[ClassPrediction]:
    classifier = ImageClassifier(bundle, runtime)
    model_labels = bundle.manifest.label_names
    if {record.labels[0] for record in records}.isdisjoint(model_labels):
        raise TrapdError(f"No image has one of the model's labels: {format_items(model_labels)}.")
    predictions = []
    for record in track_progress(records, "Classifying"):
        image = read_image(record.path)
        started_s = time.perf_counter()
        probabilities = classifier.compute_probabilities(image)
        duration_s = time.perf_counter() - started_s
        attributes = classifier.predict_attributes(probabilities)
        predictions.append(
            ClassPrediction(
                record,
                top_labels=list(probabilities)[:TOP_K],
                score=max(probabilities.values()),
                attributes={name: attribute.value for name, attribute in attributes.items()},
                duration_s=duration_s,
            )
        )
    return predictions


def build_classification_report(predictions: Sequence[ClassPrediction], tag: str) -> list[ReportSection]:
    """Return the report, with a summary row for each value of `tag`."""
    labels = sorted(
        {label for prediction in predictions for label in (prediction.true_label, prediction.predicted_label)}
    )
    confusion = _compute_confusion(predictions, labels)
    summaries = {
        name: _summarize_group(group, labels) for name, group in group_by_tag(predictions, tag).items()
    }
    label_rows = list(
        zip(labels, confusion.true_counts, confusion.precisions, confusion.recalls, strict=True)
    )

    sections: list[ReportSection] = [Table.from_named_rows("Naming", summaries)]
    if predictions[0].attributes:
        sections.append(_build_attribute_table(predictions))
    sections.append(Table("Labels", ["", "Pictures", "Precision", "Recall"], label_rows))
    sections.append(confusion.build_section(labels))
    sections.append(_build_error_gallery(predictions))
    return sections


def _compute_confusion(predictions: Sequence[ClassPrediction], labels: Sequence[str]) -> ConfusionMatrix:
    label_pairs = [(prediction.true_label, prediction.predicted_label) for prediction in predictions]
    return ConfusionMatrix.from_label_pairs(label_pairs, labels)


def _compute_majority_accuracy(true_labels: Sequence[str]) -> float:
    """Return the accuracy of always predicting the most frequent label."""
    return max(Counter(true_labels).values()) / len(true_labels)


def _summarize_group(predictions: Sequence[ClassPrediction], labels: Sequence[str]) -> dict[str, object]:
    image_count = len(predictions)
    correct_count = sum(prediction.is_correct for prediction in predictions)
    top_k_count = sum(prediction.true_label in prediction.top_labels for prediction in predictions)
    return {
        "Pictures": image_count,
        "Accuracy": correct_count / image_count,
        "95% range": format_wilson_interval(correct_count, image_count),
        "Mean recall": compute_nan_mean(_compute_confusion(predictions, labels).recalls),
        "In top 3": top_k_count / image_count,
        "Commonest label": _compute_majority_accuracy([prediction.true_label for prediction in predictions]),
        "ms": compute_median_latency_ms(predictions),
    }


def _get_attribute_value(label: str, attribute_index: int) -> str:
    """Return one part of a joined label, or "" if it has too few."""
    values = label.split(ATTRIBUTE_SEPARATOR)
    return values[attribute_index] if attribute_index < len(values) else ""


def _build_attribute_table(predictions: Sequence[ClassPrediction]) -> Table:
    rows = {}
    for attribute_index, attribute in enumerate(predictions[0].attributes):
        true_values = [
            _get_attribute_value(prediction.true_label, attribute_index) for prediction in predictions
        ]
        correct_count = sum(
            prediction.attributes[attribute] == true_value
            for prediction, true_value in zip(predictions, true_values, strict=True)
        )
        rows[attribute] = {
            "Accuracy": correct_count / len(predictions),
            "95% range": format_wilson_interval(correct_count, len(predictions)),
            "Commonest label": _compute_majority_accuracy(true_values),
        }
    return Table.from_named_rows("Aspects", rows)


def _build_error_gallery(predictions: Sequence[ClassPrediction]) -> Gallery:
    errors = [prediction for prediction in predictions if not prediction.is_correct]
    errors.sort(key=lambda prediction: prediction.score, reverse=True)
    examples = []
    for error in errors[:MAX_ERROR_EXAMPLES]:
        preview = resize_longer_side(read_image(error.record.path), ERROR_EXAMPLE_PX)
        caption = f"{format_caption(error.record)} is {error.true_label}, not {error.predicted_label}"
        examples.append((preview, f"{caption} ({error.score:.0%})"))
    return Gallery("The most confident errors", examples)
