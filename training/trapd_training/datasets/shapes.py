"""Computes the bounding boxes of rotated shapes. Angles are clockwise, with y pointing down."""

import math
from collections.abc import Sequence

Point = tuple[float, float]


def compute_centered_box(center: Point, size_wh: Sequence[float]) -> list[float]:
    x, y = center
    width, height = size_wh
    return [x - width / 2, y - height / 2, x + width / 2, y + height / 2]


def compute_rectangle_box(corners: Sequence[float], rotation_deg: float, pivot: Point) -> list[float]:
    """Return the box of the rectangle with `corners`, after it is rotated about `pivot`."""
    if not rotation_deg:
        return list(corners)
    left, top, right, bottom = corners
    cosine = math.cos(math.radians(rotation_deg))
    sine = math.sin(math.radians(rotation_deg))
    offset_x = (left + right) / 2 - pivot[0]
    offset_y = (top + bottom) / 2 - pivot[1]
    center_x = pivot[0] + offset_x * cosine - offset_y * sine
    center_y = pivot[1] + offset_x * sine + offset_y * cosine
    width = abs((right - left) * cosine) + abs((bottom - top) * sine)
    height = abs((right - left) * sine) + abs((bottom - top) * cosine)
    return compute_centered_box((center_x, center_y), (width, height))


def compute_ellipse_box(center: Point, radius_x: float, radius_y: float, rotation_deg: float) -> list[float]:
    """Return the box of an ellipse that is rotated about its center."""
    cosine = math.cos(math.radians(rotation_deg))
    sine = math.sin(math.radians(rotation_deg))
    width = 2 * math.hypot(radius_x * cosine, radius_y * sine)
    height = 2 * math.hypot(radius_x * sine, radius_y * cosine)
    return compute_centered_box(center, (width, height))
