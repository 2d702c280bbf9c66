"""Measures the error rates that a bundle provides to a station, for its count intervals and alerts."""

import logging
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from trapd.bundles.bundle import open_bundle
from trapd.bundles.manifest import CounterManifest
from trapd.core.labels import OTHER_LABEL
from trapd.core.records import ErrorRates
from trapd_training.evaluation.matching import match_boxes
from trapd_training.evaluation.predictions import WindowPrediction

log = logging.getLogger(__name__)

# With fewer non-pests, one pest that lacks a box would make every count uncertain and suppress its alerts.
MIN_OTHER_SUPPORT = 50


def measure_error_rates(
    predictions: Sequence[WindowPrediction], manifest: CounterManifest
) -> ErrorRates | None:
    """Return the confusion matrix and the miss rate. An unmatched detection counts as a true non-pest.

    Returns None if the model has no non-pest label, or detects no true pest.
    """
    other_labels = manifest.other_labels
    if not other_labels:
        return None
    counts_by_true_label = _count_confusions(predictions, unmatched_label=other_labels[0])
    true_pest_count = sum(
        label not in other_labels for prediction in predictions for label in prediction.match.true_labels
    )
    detected_pest_count = sum(
        counts.total() for label, counts in counts_by_true_label.items() if label not in other_labels
    )
    if not detected_pest_count:
        return None
    other_support = sum(counts_by_true_label[label].total() for label in other_labels)
    if other_support < MIN_OTHER_SUPPORT:
        log.warning(
            "The validation set has %d non-pest insects, fewer than %d, so the starter's error rate for them "
            "is used as a prior. Add more with --others.",
            other_support,
            MIN_OTHER_SUPPORT,
        )

    pest_labels = [label for label in manifest.label_names if label not in other_labels]
    confusion_matrix = {}
    support: dict[str, float] = {}
    for true_label in manifest.label_names:
        row: Mapping[str, float] = counts_by_true_label[true_label]
        if true_label in other_labels:
            row = _add_starter_prior(counts_by_true_label[true_label], true_label, pest_labels)
        if total := round(sum(row.values())):
            support[true_label] = total
            confusion_matrix[true_label] = {
                label: round(row.get(label, 0) / total, 4) for label in manifest.label_names
            }
    return ErrorRates(
        confusion_matrix, support, miss_rate=round(1 - detected_pest_count / true_pest_count, 4)
    )


def _count_confusions(
    predictions: Sequence[WindowPrediction], unmatched_label: str
) -> defaultdict[str, Counter[str]]:
    """Count all detections by true label and predicted label."""
    counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for prediction in predictions:
        matches = match_boxes(prediction.detections.boxes_px, prediction.match.true_boxes_px)
        for index, predicted_label in enumerate(prediction.detections.labels):
            true_label = prediction.match.true_labels[matches[index]] if index in matches else unmatched_label
            counts[true_label][predicted_label] += 1
    return counts


def _add_starter_prior(
    counts: Counter[str], other_label: str, pest_labels: Sequence[str]
) -> dict[str, float]:
    """Raise `counts` to a total of `MIN_OTHER_SUPPORT` with pseudo-counts at the starter's error rate."""
    starter_rates = open_bundle().manifest.errors
    assert starter_rates
    accuracy = starter_rates.confusion_matrix[OTHER_LABEL][OTHER_LABEL]
    missing_count = max(MIN_OTHER_SUPPORT - counts.total(), 0)
    pseudo_counts = dict.fromkeys(pest_labels, missing_count * (1 - accuracy) / len(pest_labels))
    pseudo_counts[other_label] = missing_count * accuracy
    return {label: counts[label] + pseudo_counts.get(label, 0) for label in (*counts, *pseudo_counts)}
