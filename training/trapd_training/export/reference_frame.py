"""Chooses a bundle's reference image, on which a station compares its GPU's results with its CPU's."""

from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np

from trapd.bundles.manifest import TILE_PX, DetectorGraph
from trapd.core.boxes import get_box_centers, translate_boxes
from trapd.vision.counter import InsectCounter
from trapd.vision.image_io import decode_image, encode_jpeg
from trapd.vision.transforms import rescale_image
from trapd_training.datasets.schema import ImageRecord, LabeledImage

REFERENCE_FILE = "reference.jpg"
MAX_SIDE_MM = 40
MAX_PX_PER_MM = 20
MAX_CANDIDATE_WINDOWS = 100


class ReferenceCandidate(NamedTuple):
    # The smallest distance of any detection's score from the detector's threshold.
    score_margin: float
    jpeg: bytes
    px_per_mm: float


def crop_densest_window(record: ImageRecord, detector: DetectorGraph) -> LabeledImage:
    """Return the square, no larger than one detector tile, that contains the most box centers."""
    labeled = record.load_labeled_image()
    side_px = int(min(MAX_SIDE_MM, TILE_PX / detector.px_per_mm) * labeled.px_per_mm)
    centers = get_box_centers(labeled.boxes_px)
    max_corner = np.maximum(np.array(record.size_wh) - side_px, 0)
    stride = len(centers) // MAX_CANDIDATE_WINDOWS + 1
    corners = np.clip(centers[::stride] - side_px / 2, 0, max_corner).astype(int)
    # Indexed by window and box.
    is_inside = (np.abs(centers - corners[:, None] - side_px / 2) < side_px / 2).all(axis=2)
    best_index = is_inside.sum(axis=1).argmax()
    left, top = corners[best_index]
    ratio = min(max(MAX_PX_PER_MM, detector.px_per_mm) / labeled.px_per_mm, 1)
    return LabeledImage(
        image=rescale_image(labeled.image[top : top + side_px, left : left + side_px], ratio),
        px_per_mm=labeled.px_per_mm * ratio,
        boxes_px=translate_boxes(labeled.boxes_px[is_inside[best_index]], (-left, -top)) * ratio,
        labels=tuple(compress(labeled.labels, is_inside[best_index])),
    )


def select_reference(counter: InsectCounter, windows: Sequence[LabeledImage]) -> ReferenceCandidate | None:
    """Return the window with the largest score margin, or None if no window has a detection.

    With a score near the threshold, rounding differences would disqualify a working GPU.
    """
    min_score = counter.bundle.manifest.detector.min_score
    detector = counter.detector.with_min_score(min_score / 2)
    candidates = []
    for window in windows:
        jpeg = encode_jpeg(window.image)
        normalized = counter.normalize_image(decode_image(jpeg), window.px_per_mm)
        _, label_scores = detector.detect_insects(normalized, window.px_per_mm)
        scores = label_scores.sum(axis=1)
        if (scores > min_score).any():
            candidates.append(
                ReferenceCandidate(float(np.abs(scores - min_score).min()), jpeg, window.px_per_mm)
            )
    return max(candidates, default=None)
