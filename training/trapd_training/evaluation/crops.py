"""Evaluates a counter's classifier on reviewed crops, alone or beside another model."""

from collections.abc import Mapping, Sequence

import numpy as np

from trapd.core.labels import OTHER_GROUP, OTHER_LABEL, list_pest_groups
from trapd.core.records import ModelMetadata
from trapd.vision.counter import InsectCounter
from trapd.vision.image_io import read_image
from trapd_training.datasets.schema import ImageRecord
from trapd_training.report import Table, track_progress


def get_crop_label(record: ImageRecord, model: ModelMetadata) -> str:
    """Return the label that is correct for a crop. That of a false positive has no box."""
    return record.labels[0] if record.labels else model.debris_label or OTHER_LABEL


def classify_crops(counter: InsectCounter, records: Sequence[ImageRecord]) -> dict[ImageRecord, str]:
    predictions = {}
    for record in track_progress(records, "Classifying"):
        box_px = np.array([[0.0, 0.0, *record.size_wh]])
        detections = counter.classify_boxes(read_image(record.path), record.require_px_per_mm(), box_px)
        predictions[record] = detections.labels[0]
    return predictions


def build_crop_table(
    title: str,
    records: Sequence[ImageRecord],
    predictions_by_model: Mapping[str, Mapping[ImageRecord, str]],
    model: ModelMetadata,
) -> Table:
    """Return a row for each model's predictions on `records`. `model` defines the labels' groups."""
    true_labels = np.array([get_crop_label(record, model) for record in records])
    true_groups = np.array([model.groups.get(label, OTHER_GROUP) for label in true_labels])
    rows = {}
    for name, predictions in predictions_by_model.items():
        labels = np.array([predictions[record] for record in records])
        groups = np.array([model.groups.get(label, OTHER_GROUP) for label in labels])
        cells: dict[str, object] = {"Crops": len(records), "Named right": (labels == true_labels).mean()}
        for group in list_pest_groups(model.groups.values()):
            true_count = int((true_groups == group).sum())
            predicted_count = int((groups == group).sum())
            correct_count = int(((groups == group) & (true_groups == group)).sum())
            cells[f"{group} precision"] = _divide(correct_count, predicted_count)
            cells[f"{group} recall"] = _divide(correct_count, true_count)
            cells[f"{group} F1"] = _divide(2 * correct_count, predicted_count + true_count)
        rows[name] = cells
    return Table.from_named_rows(title, rows, "model")


def _divide(numerator: int, denominator: int) -> float | None:
    return numerator / denominator if denominator else None
