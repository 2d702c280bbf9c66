"""Locates insects in a normalized image of any size, by running the detector on overlapping tiles."""

import math
from itertools import product

import cv2
import numpy as np

from trapd.bundles.manifest import TILE_PX, DetectorGraph, LargeBoxLimits
from trapd.core.boxes import get_box_sizes, intersect_boxes, translate_boxes
from trapd.core.merging import View, merge_views
from trapd.utils.arrays import Boxes, Floats, ImageArray, Indices
from trapd.vision.runtimes import InferenceFunction
from trapd.vision.transforms import pad_to_multiple, resize_image

# More than a planthopper's length plus its context, so that one tile sees it as the whole image would.
TILE_OVERLAP_MM = 12.0


class Detector:
    def __init__(self, graph: DetectorGraph, infer: InferenceFunction) -> None:
        self._graph = graph
        self._infer = infer

    def with_min_score(self, min_score: float) -> "Detector":
        """Return a detector with `min_score` for boxes of every length."""
        changes: dict[str, object] = {"min_score": min_score}
        if self._graph.large:
            changes["large"] = self._graph.large.model_copy(update={"min_score": min_score})
        return Detector(self._graph.model_copy(update=changes), self._infer)

    def detect_insects(self, image: ImageArray, px_per_mm: float) -> tuple[Boxes, Floats]:
        """Return each insect's box in the image's pixels, and its scores: one, or one for each label."""
        tile_px = TILE_PX * px_per_mm / self._graph.px_per_mm
        overlap_px = TILE_OVERLAP_MM * px_per_mm
        row_spans = _compute_tile_spans(image.shape[0], tile_px, overlap_px)
        column_spans = _compute_tile_spans(image.shape[1], tile_px, overlap_px)
        views = []
        scores = []
        for (top, bottom), (left, right) in product(row_spans, column_spans):
            tile_boxes_px, tile_scores = self._detect_in_tile(image[top:bottom, left:right], px_per_mm)
            bounds_mm = np.array([left, top, right, bottom]) / px_per_mm
            views.append(View(bounds_mm, translate_boxes(tile_boxes_px, (left, top)) / px_per_mm))
            scores.append(tile_scores)
        merged = merge_views(views)
        return merged.boxes_mm * px_per_mm, np.concatenate(scores)[merged.best_indices]

    def compute_candidates(
        self, tile: ImageArray, px_per_mm: float, min_score: float = 0
    ) -> tuple[Boxes, Floats]:
        """Return the graph's boxes in the tile's pixels, and their rows of scores, before suppression."""
        graph = self._graph
        tile_wh = np.array(tile.shape[1::-1])
        width, height = np.maximum(np.round(tile_wh * graph.px_per_mm / px_per_mm), 1).astype(int).tolist()
        batch = pad_to_multiple(resize_image(tile, (width, height)), graph.size_multiple_px)[None]
        boxes, scores = self._infer(batch)
        scores = np.atleast_3d(scores)
        # Scores are summed, so that uncertainty between species loses no insect.
        rows = np.flatnonzero(scores[0].sum(axis=1) >= min_score)
        clipped_boxes = intersect_boxes(boxes[0, rows], np.array([0.0, 0, width, height]))
        return clipped_boxes * np.tile(tile_wh / (width, height), 2), scores[0, rows]

    def _detect_in_tile(self, tile: ImageArray, px_per_mm: float) -> tuple[Boxes, Floats]:
        graph = self._graph
        boxes_px, label_scores = self.compute_candidates(tile, px_per_mm, graph.min_score)
        scores = label_scores.sum(axis=1)
        sizes_px = get_box_sizes(boxes_px)
        # A box must span at least one of the detector's pixels.
        is_valid = sizes_px.min(axis=1) >= px_per_mm / graph.px_per_mm
        if graph.large:
            large_rows = np.flatnonzero(sizes_px.max(axis=1) >= graph.large.min_length_mm * px_per_mm)
            survivors = _suppress_non_maxima(boxes_px[large_rows], scores[large_rows], graph.large)
            is_valid[np.delete(large_rows, survivors)] = False
        rows = np.flatnonzero(is_valid)[_suppress_non_maxima(boxes_px[is_valid], scores[is_valid], graph)]
        return boxes_px[rows], label_scores[rows]


def _suppress_non_maxima(boxes: Boxes, scores: Floats, limits: DetectorGraph | LargeBoxLimits) -> Indices:
    """Return the indices of the boxes that survive non-maximum suppression."""
    boxes_xywh = np.hstack([boxes[:, :2], get_box_sizes(boxes)]).tolist()
    indices = cv2.dnn.NMSBoxes(boxes_xywh, scores.tolist(), limits.min_score, limits.nms_iou_threshold)
    return np.asarray(indices, np.intp)


def _compute_tile_spans(length_px: int, tile_px: float, overlap_px: float) -> list[tuple[int, int]]:
    """Return the start and end of the fewest equal, overlapping spans that cover `length_px`."""
    tile_count = max(1, math.ceil((length_px - overlap_px) / (tile_px - overlap_px)))
    span_px = math.ceil((length_px + (tile_count - 1) * overlap_px) / tile_count)
    starts_px = np.linspace(0, length_px - span_px, tile_count, dtype=int).tolist()
    return [(start_px, start_px + span_px) for start_px in starts_px]
