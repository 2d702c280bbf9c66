"""Assigns images to cross-validation folds so that no image series spans two folds."""

from collections import Counter
from collections.abc import Sequence

import cv2
import numpy as np
from scipy.sparse.csgraph import connected_components

from trapd.utils.arrays import Floats, Indices
from trapd_training.datasets.schema import LabeledImage

# In CIELAB units. One series shows the same specimens on the same background.
MAX_SERIES_COLOR_DISTANCE = 12


def group_by_series(images: Sequence[LabeledImage]) -> Indices:
    """Return a group index for each close-up: single linkage on background color, within a species."""
    colors = np.array([_measure_background_color(image) for image in images])
    labels = np.array([image.labels[0] for image in images])
    is_similar = np.linalg.norm(colors[:, None] - colors, axis=2) < MAX_SERIES_COLOR_DISTANCE
    return np.asarray(connected_components(is_similar & (labels[:, None] == labels))[1], np.intp)


def assign_group_folds(images: Sequence[LabeledImage], groups: Indices, fold_count: int) -> Indices:
    """Return each image's fold. The largest group goes first, to the fold with the fewest of its species."""
    group_labels: list[Counter[str]] = [Counter() for _ in range(groups.max() + 1)]
    for image, group in zip(images, groups, strict=True):
        group_labels[group].update(image.labels)
    fold_labels: list[Counter[str]] = [Counter() for _ in range(fold_count)]
    group_folds = np.zeros(len(group_labels), np.intp)
    for group in np.argsort([-labels.total() for labels in group_labels], kind="stable").tolist():
        labels = group_labels[group]
        loads = [
            (sum(fold[label] * count for label, count in labels.items()), fold.total())
            for fold in fold_labels
        ]
        group_folds[group] = loads.index(min(loads))
        fold_labels[group_folds[group]].update(labels)
    return group_folds[groups]


def _measure_background_color(labeled: LabeledImage) -> Floats:
    lab = cv2.cvtColor(labeled.image[::8, ::8].astype(np.float32) / 255, cv2.COLOR_BGR2LAB)
    color: Floats = np.median(lab.reshape(-1, 3), axis=0)
    return color
