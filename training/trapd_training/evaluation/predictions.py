"""Runs a counter on labeled images, whole or cut into frame-sized windows, and matches its detections."""

import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import compress, pairwise

import numpy as np

from trapd.bundles.bundle import Bundle
from trapd.bundles.manifest import CounterManifest, DetectorGraph, Graph
from trapd.core.boxes import compute_clearance, get_box_areas, get_box_sizes, intersect_boxes, translate_boxes
from trapd.core.detections import Detections
from trapd.utils.arrays import Boxes, Floats, ImageArray, Mask
from trapd.vision.counter import InsectCounter
from trapd.vision.runtimes import InferenceFunction, Runtime
from trapd_training.datasets.schema import ImageRecord, LabeledImage
from trapd_training.evaluation.matching import MatchResult, match_boxes, match_detections
from trapd_training.report import track_progress
from trapd_training.sampling import MIN_VISIBLE_FRACTION

# Average precision ranks the detections down to this score.
MIN_RANKED_SCORE = 0.05
# Annotation tools leave up to this gap between a box and the image edge that truncates its insect.
EDGE_TOLERANCE_PX = 1.5
# A detection lies on an ignored box if their intersection exceeds this fraction of the smaller one.
IGNORED_OVERLAP_FRACTION = 0.5
TILE_CACHE_SIZE = 32


@dataclass(frozen=True)
class WindowPrediction:
    record: ImageRecord
    # In pixels of the image. All other boxes are relative to the window.
    window_px: Boxes
    # Of all annotated insects.
    match: MatchResult
    # Of the pests alone, which are what a station counts.
    pest_match: MatchResult
    # For each true box.
    is_truncated: Mask
    is_touching: Mask
    # The counter's output, with every label.
    detections: Detections
    # For average precision: the evaluated labels, down to `MIN_RANKED_SCORE`.
    ranked_detections: Detections
    duration_s: float


def select_evaluated_labels(manifest: CounterManifest, true_labels: Collection[str]) -> list[str]:
    """Return the model's labels in the groups that the dataset annotates; all if it has unknown labels.

    If a dataset boxes only pests, a detection of another insect is thus not a false positive.
    """
    group_by_label = {label.name: label.group for label in manifest.labels}
    if not group_by_label.keys() >= set(true_labels):
        return list(group_by_label)
    annotated_groups = {group_by_label[label] for label in true_labels} or {manifest.labels[0].group}
    return [label for label, group in group_by_label.items() if group in annotated_groups]


def predict_windows(
    bundle: Bundle, runtime: Runtime, records: Sequence[ImageRecord], frame_mm: float | None = None
) -> list[WindowPrediction]:
    """Return a prediction for each image or, with `frame_mm`, for each window of about that size."""
    true_labels = {label for record in records for label in record.labels}
    predictor = _WindowPredictor(bundle, runtime, true_labels)
    predictions: list[WindowPrediction] = []
    for record in track_progress(records, "Counting"):
        predictions += predictor.predict_record(record, frame_mm)
    return predictions


def crop_window(image: ImageArray, window_px: Boxes) -> ImageArray:
    left, top, right, bottom = window_px.astype(int)
    return image[top:bottom, left:right]


class _WindowPredictor:
    def __init__(self, bundle: Bundle, runtime: Runtime, true_labels: set[str]) -> None:
        self._manifest = bundle.manifest
        self._counter = InsectCounter(bundle, _CachingRuntime(runtime))
        self._fast_counter = self._counter.create_fast_view()
        self._ranking_detector = self._counter.detector.with_min_score(MIN_RANKED_SCORE)
        self._evaluated_labels = set(select_evaluated_labels(bundle.manifest, true_labels))
        # If the dataset has labels that the model lacks, it is unknown which of them are pests.
        has_unknown_labels = not true_labels <= self._evaluated_labels
        self._other_labels = set() if has_unknown_labels else set(bundle.manifest.other_labels)

    def predict_record(self, record: ImageRecord, frame_mm: float | None) -> Iterator[WindowPrediction]:
        sample = record.load_labeled_image()
        intersects = get_box_areas(intersect_boxes(sample.boxes_px[:, None], sample.boxes_px)) > 0
        # Every box intersects itself.
        is_touching = intersects.sum(axis=1) > 1
        side_px = frame_mm * sample.px_per_mm if frame_mm else None
        for window_px in _generate_windows(record.size_wh, side_px):
            yield self._predict_window(record, sample, window_px, is_touching)

    def _predict_window(
        self, record: ImageRecord, sample: LabeledImage, window_px: Boxes, is_touching: Mask
    ) -> WindowPrediction:
        image = crop_window(sample.image, window_px)
        started_s = time.perf_counter()
        detections = self._counter.count_insects(image, sample.px_per_mm)
        duration_s = time.perf_counter() - started_s
        ranked = self._detect_for_ranking(image, sample.px_per_mm)

        clipped_boxes = intersect_boxes(sample.boxes_px, window_px)
        clipped_areas = get_box_areas(clipped_boxes)
        is_visible = clipped_areas >= MIN_VISIBLE_FRACTION * get_box_areas(sample.boxes_px)
        true_boxes = translate_boxes(clipped_boxes[is_visible], -window_px[:2])
        true_labels = tuple(compress(sample.labels, is_visible.flat))
        # An insect with less of its box in the window counts neither as a target nor as background.
        ignored_boxes = translate_boxes(clipped_boxes[~is_visible & (clipped_areas > 0)], -window_px[:2])

        detections = _remove_ignored(detections, true_boxes, ignored_boxes)
        ranked = _remove_ignored(ranked, true_boxes, ignored_boxes)
        ranked = ranked.select_rows([label in self._evaluated_labels for label in ranked.labels])
        return WindowPrediction(
            record,
            window_px,
            match=self._match_all_insects(detections, true_boxes, true_labels, sample.unlabeled_below_px),
            pest_match=self._match_pests(detections, true_boxes, true_labels, sample.unlabeled_below_px),
            is_truncated=compute_clearance(clipped_boxes[is_visible], window_px) < EDGE_TOLERANCE_PX,
            is_touching=is_touching[is_visible],
            detections=detections,
            ranked_detections=_remove_short_unmatched(ranked, true_boxes, sample.unlabeled_below_px),
            duration_s=duration_s,
        )

    def _detect_for_ranking(self, image: ImageArray, px_per_mm: float) -> Detections:
        """Return the detections down to `MIN_RANKED_SCORE`, with scores that include the detector's."""
        normalized = self._counter.normalize_image(image, px_per_mm)
        boxes_px, scores = self._ranking_detector.detect_insects(normalized, px_per_mm)
        # The second stage would take minutes on the thousands of candidates below the detector's threshold.
        is_confident = scores.sum(axis=1) >= self._manifest.detector.min_score
        probabilities = np.empty((len(boxes_px), len(self._counter.labels)))
        for counter, rows in ((self._counter, is_confident), (self._fast_counter, ~is_confident)):
            probabilities[rows] = counter.compute_probabilities(
                normalized, px_per_mm, boxes_px[rows], scores[rows]
            )
        detections = self._counter.assign_labels(boxes_px, probabilities)
        if self._manifest.crop_classifier:
            return replace(detections, scores=detections.scores * scores[:, 0])
        return detections

    def _match_all_insects(
        self, detections: Detections, true_boxes: Boxes, true_labels: Sequence[str], unlabeled_below_px: float
    ) -> MatchResult:
        """Match every evaluated label. Non-pests need no box, so they are never false positives."""
        match = match_detections(
            detections, true_boxes, true_labels, self._evaluated_labels, unlabeled_below_px
        )
        false_pest_indices = [
            index
            for index in match.false_positive_indices
            if match.detections.labels[index] not in self._other_labels
        ]
        return replace(match, false_positive_indices=false_pest_indices)

    def _match_pests(
        self, detections: Detections, true_boxes: Boxes, true_labels: Sequence[str], unlabeled_below_px: float
    ) -> MatchResult:
        is_pest = np.array([label not in self._other_labels for label in true_labels], bool)
        return match_detections(
            detections,
            true_boxes[is_pest],
            tuple(compress(true_labels, is_pest.flat)),
            self._evaluated_labels - self._other_labels,
            unlabeled_below_px,
        )


class _CachingRuntime:
    """Caches the detector's outputs, so that each tile is inferred once for both score thresholds."""

    def __init__(self, runtime: Runtime) -> None:
        self.name = runtime.name
        self._runtime = runtime

    def load_graph(self, graph: Graph) -> InferenceFunction:
        infer = self._runtime.load_graph(graph)
        if not isinstance(graph, DetectorGraph):
            return infer

        @lru_cache(TILE_CACHE_SIZE)
        def infer_from_bytes(content: bytes, shape: tuple[int, ...]) -> list[Floats]:
            return infer(np.frombuffer(content, np.uint8).reshape(shape))

        return lambda batch: infer_from_bytes(batch.tobytes(), batch.shape)


def _generate_windows(size_wh: tuple[int, int], side_px: float | None) -> Iterator[Boxes]:
    """Yield equal, non-overlapping windows of about `side_px` that cover the image; one if it is None."""
    x_edges, y_edges = (_compute_window_edges(length_px, side_px) for length_px in size_wh)
    for top, bottom in pairwise(y_edges):
        for left, right in pairwise(x_edges):
            yield np.array([left, top, right, bottom])


def _compute_window_edges(length_px: int, side_px: float | None) -> Floats:
    window_count = max(round(length_px / side_px), 1) if side_px else 1
    return np.linspace(0, length_px, window_count + 1).round()


def _remove_ignored(detections: Detections, true_boxes: Boxes, ignored_boxes: Boxes) -> Detections:
    """Remove the detections that lie on one of `ignored_boxes` and match none of `true_boxes`."""
    if not len(ignored_boxes):
        return detections
    boxes = detections.boxes_px[:, None]
    intersections = get_box_areas(intersect_boxes(boxes, ignored_boxes))
    smaller_areas = np.minimum(get_box_areas(boxes), get_box_areas(ignored_boxes))
    is_ignored = (intersections > IGNORED_OVERLAP_FRACTION * smaller_areas).any(axis=1)
    is_ignored[list(match_boxes(detections.boxes_px, true_boxes))] = False
    return detections.select_rows(~is_ignored)


def _remove_short_unmatched(
    detections: Detections, true_boxes: Boxes, unlabeled_below_px: float
) -> Detections:
    """Remove the detections that are too short to need a true box, and match none."""
    is_retained = get_box_sizes(detections.boxes_px).max(axis=1) >= unlabeled_below_px
    if not is_retained.all():
        is_retained[list(match_boxes(detections.boxes_px, true_boxes))] = True
    return detections.select_rows(is_retained)
