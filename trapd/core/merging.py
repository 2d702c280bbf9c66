"""Merges the detections of overlapping views, so that each insect is counted once.

A view is a frame of a sweep or a tile of an image. Detections are matched by position, regardless of label.
Each point of the plate is then owned by the view with the nearest center, and only the insects that their
owner detected are kept. Otherwise an overlap would have twice the false positives, and an insect that walked
between two frames would be counted twice.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from trapd.core.boxes import (
    compute_clearance,
    compute_iou,
    contains_points,
    get_box_areas,
    get_box_centers,
    intersect_boxes,
    pad_boxes,
)
from trapd.utils.arrays import Boxes, Floats, Indices, Mask

# The allowed disagreement between two views, from backlash, calibration and localization error.
POSITION_TOLERANCE_MM = 0.4
MIN_IOU = 0.3


@dataclass(frozen=True)
class View:
    bounds_mm: Boxes
    boxes_mm: Boxes


@dataclass(frozen=True)
class MergeResult:
    """One row per insect."""

    # Its most complete detection, as an index into the concatenated boxes of all views.
    best_indices: Indices
    boxes_mm: Boxes


class _CandidatePair(NamedTuple):
    iou: float
    first_index: int
    second_index: int


def merge_views(views: Sequence[View]) -> MergeResult:
    boxes = np.concatenate([np.empty((0, 4)), *(view.boxes_mm for view in views)])
    if len(views) < 2 or not len(boxes):
        return MergeResult(np.arange(len(boxes)), boxes)
    bounds = np.array([view.bounds_mm for view in views])
    box_counts = [len(view.boxes_mm) for view in views]
    view_indices = np.repeat(np.arange(len(views)), box_counts)
    indices_by_view = np.split(np.arange(len(boxes)), np.cumsum(box_counts)[:-1])
    neighbors_by_view = [_find_overlapping_views(view_bounds, bounds) for view_bounds in bounds]

    pairs = sorted(_find_candidate_pairs(boxes, bounds, indices_by_view, neighbors_by_view), reverse=True)
    insect_ids = _cluster_detections(pairs, view_indices)
    merged = _select_best_detections(boxes, compute_clearance(boxes, bounds[view_indices]), insect_ids)

    is_kept = np.zeros(len(merged.boxes_mm), bool)
    for view_index, indices in enumerate(indices_by_view):
        detected_ids = insect_ids[indices]
        centers = get_box_centers(merged.boxes_mm[detected_ids])
        is_owned = _find_owned_points(view_index, neighbors_by_view[view_index], bounds, centers)
        is_kept[detected_ids[is_owned]] = True
    return MergeResult(merged.best_indices[is_kept], merged.boxes_mm[is_kept])


def _find_overlapping_views(view_bounds: Boxes, all_bounds: Boxes) -> Indices:
    overlaps = intersect_boxes(pad_boxes(view_bounds, POSITION_TOLERANCE_MM), all_bounds)
    return np.flatnonzero(get_box_areas(overlaps) > 0)


def _find_candidate_pairs(
    boxes: Boxes, bounds: Boxes, indices_by_view: list[Indices], neighbors_by_view: list[Indices]
) -> Iterator[_CandidatePair]:
    """Yield the pairs of detections with at least `MIN_IOU` inside the overlap of their two views."""
    for view_index, neighbors in enumerate(neighbors_by_view):
        for neighbor in neighbors[neighbors > view_index]:
            overlap = pad_boxes(intersect_boxes(bounds[view_index], bounds[neighbor]), POSITION_TOLERANCE_MM)
            first_indices, first_boxes = _clip_to_region(boxes, indices_by_view[view_index], overlap)
            second_indices, second_boxes = _clip_to_region(boxes, indices_by_view[neighbor], overlap)
            ious = compute_iou(first_boxes[:, None], second_boxes)
            rows, columns = np.nonzero(ious >= MIN_IOU)
            yield from map(
                _CandidatePair,
                ious[rows, columns].tolist(),
                first_indices[rows].tolist(),
                second_indices[columns].tolist(),
            )


def _clip_to_region(boxes: Boxes, indices: Indices, region: Boxes) -> tuple[Indices, Boxes]:
    """Return the `indices` whose padded boxes intersect `region`, and those intersections."""
    clipped = intersect_boxes(pad_boxes(boxes[indices], POSITION_TOLERANCE_MM), region)
    is_inside = get_box_areas(clipped) > 0
    return indices[is_inside], clipped[is_inside]


def _cluster_detections(pairs: Sequence[_CandidatePair], view_indices: Indices) -> Indices:
    """Return each detection's insect id, by joining `pairs` in order. An insect occurs once per view."""
    # For each detection, its cluster: view index -> detection index.
    clusters = [{view_index: index} for index, view_index in enumerate(view_indices.tolist())]
    for _, first_index, second_index in pairs:
        if clusters[first_index].keys().isdisjoint(clusters[second_index]):
            union = clusters[first_index] | clusters[second_index]
            for index in union.values():
                clusters[index] = union
    return np.unique([min(cluster.values()) for cluster in clusters], return_inverse=True)[1]


def _select_best_detections(boxes: Boxes, clearance_mm: Floats, insect_ids: Indices) -> MergeResult:
    """Select each insect's detection farthest from its view's border, or the largest if all are truncated.

    The box of an insect that is truncated in every view is the bounding box of all its detections.
    """
    is_truncated = clearance_mm <= POSITION_TOLERANCE_MM
    quality = np.where(is_truncated, get_box_areas(boxes), clearance_mm)
    order = np.lexsort((-quality, is_truncated, insect_ids))
    cluster_starts = np.flatnonzero(np.diff(insect_ids[order], prepend=-1))
    best_indices = order[cluster_starts]
    top_left = np.minimum.reduceat(boxes[order, :2], cluster_starts)
    bottom_right = np.maximum.reduceat(boxes[order, 2:], cluster_starts)
    bounding_boxes = np.hstack([top_left, bottom_right])
    merged_boxes = np.where(is_truncated[best_indices, None], bounding_boxes, boxes[best_indices])
    return MergeResult(best_indices, merged_boxes)


def _find_owned_points(view_index: int, neighbors: Indices, bounds: Boxes, points: Floats) -> Mask:
    """Return for which `points` the view has the nearest center of all views that contain the point."""
    points = points[:, None]
    is_candidate = contains_points(bounds[neighbors], points) | (neighbors == view_index)
    distances = np.linalg.norm(points - get_box_centers(bounds[neighbors]), axis=2)
    is_owned: Mask = neighbors[np.where(is_candidate, distances, np.inf).argmin(axis=1)] == view_index
    return is_owned
