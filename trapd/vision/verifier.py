"""Uses the second stage to separate insects from debris, among detections with inconclusive scores."""

import numpy as np

from trapd.bundles.manifest import VerifierSettings
from trapd.core.boxes import get_box_areas, get_box_centers, get_box_sizes, intersect_boxes
from trapd.utils.arrays import Boxes, Floats, ImageArray, Indices, Mask
from trapd.vision.crop_classifier import ClassifierStage
from trapd.vision.head import Head
from trapd.vision.transforms import crop_and_resize

# Unlike the classifier's fixed-scale crop, the verifier's contains its whole object.
CROP_TO_BOX_RATIO = 1.3
MIN_CROP_MM = 4.5
CROPS_PER_CHUNK = 64


class Verifier:
    def __init__(self, settings: VerifierSettings, head: Head, stage: ClassifierStage) -> None:
        """The rows of `head` are debris and insect."""
        self.settings = settings
        self._head = head
        self._stage = stage

    def select_insects(
        self, image: ImageArray, px_per_mm: float, boxes_px: Boxes, scores: Floats, is_known: Mask
    ) -> Mask:
        """Return which detections are insects. Those in `is_known` are accepted without verification."""
        is_insect: Mask = is_known | (scores >= self.settings.skip_above)
        rows = np.flatnonzero(~is_insect)
        for start in range(0, len(rows), CROPS_PER_CHUNK):
            chunk = rows[start : start + CROPS_PER_CHUNK]
            features = compute_features(self._stage, image, px_per_mm, boxes_px, scores, chunk)
            is_insect[chunk] = self._head.compute_probabilities(features)[:, 1] > 0.5
        return is_insect


def compute_features(
    stage: ClassifierStage,
    image: ImageArray,
    px_per_mm: float,
    boxes_px: Boxes,
    scores: Floats,
    rows: Indices,
) -> Floats:
    """Return, for the detections in `rows`, the embedding followed by four features of the box.

    Those are the score's logit; the largest intersection over the smaller area with a box of a higher
    score; the log length; and its square.
    """
    boxes = boxes_px[rows]
    lengths_px = get_box_sizes(boxes).max(axis=1)
    sides_px = np.maximum(CROP_TO_BOX_RATIO * lengths_px, MIN_CROP_MM * px_per_mm)
    crop_px = stage.graph.crop_wh_px[0]
    crops = [
        crop_and_resize(image, center_px, side_px, crop_px)
        for center_px, side_px in zip(get_box_centers(boxes), sides_px, strict=True)
    ]
    intersections = get_box_areas(intersect_boxes(boxes[:, None], boxes_px))
    smaller_areas = np.minimum(get_box_areas(boxes)[:, None], get_box_areas(boxes_px))
    has_higher_score = scores > scores[rows, None]
    max_overlaps = np.where(has_higher_score, intersections / smaller_areas, 0).max(axis=1)
    log_lengths = np.log(lengths_px / px_per_mm / MIN_CROP_MM)
    logits = np.log(scores[rows] / (1 - scores[rows]))
    return np.column_stack(
        [stage.embed_crops(np.array(crops)), logits, max_overlaps, log_lengths, log_lengths**2]
    )
