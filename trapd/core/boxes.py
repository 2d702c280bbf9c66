"""Operations on (left, top, right, bottom) boxes. Every function broadcasts over all but the last axis."""

import numpy as np

from trapd.utils.arrays import Boxes, Floats, Mask


def get_box_centers(boxes: Boxes) -> Floats:
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def get_box_sizes(boxes: Boxes) -> Floats:
    """Return the width and height of each box, clipped at 0."""
    extents = boxes[..., 2:] - boxes[..., :2]
    return np.maximum(extents, 0)


def get_box_areas(boxes: Boxes) -> Floats:
    sizes = get_box_sizes(boxes)
    return sizes[..., 0] * sizes[..., 1]


def pad_boxes(boxes: Boxes, margin: float) -> Boxes:
    padded: Boxes = boxes + np.array([-margin, -margin, margin, margin])
    return padded


def translate_boxes(boxes: Boxes, offset: Floats | tuple[float, float]) -> Boxes:
    translated: Boxes = boxes + np.tile(offset, 2)
    return translated


def intersect_boxes(first: Boxes, second: Boxes) -> Boxes:
    """Return the intersections. That of two disjoint boxes is inverted, and has an area of 0."""
    top_left = np.maximum(first[..., :2], second[..., :2])
    bottom_right = np.minimum(first[..., 2:], second[..., 2:])
    return np.concatenate([top_left, bottom_right], axis=-1)


def compute_iou(first: Boxes, second: Boxes) -> Floats:
    intersection = get_box_areas(intersect_boxes(first, second))
    union = get_box_areas(first) + get_box_areas(second) - intersection
    return intersection / np.maximum(union, 1e-9)


def compute_clearance(inner: Boxes, outer: Boxes) -> Floats:
    """Return the smallest gap between `inner` and the sides of `outer`: negative where `inner` protrudes."""
    top_left_gaps = inner[..., :2] - outer[..., :2]
    bottom_right_gaps = outer[..., 2:] - inner[..., 2:]
    clearance: Floats = np.minimum(top_left_gaps, bottom_right_gaps).min(axis=-1)
    return clearance


def contains_points(boxes: Boxes, points: Floats) -> Mask:
    """Return whether each point lies inside its box or on its border."""
    return compute_clearance(np.tile(points, 2), boxes) >= 0
