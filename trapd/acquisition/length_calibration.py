"""Measures a fixed camera's scale from an object of known length in one image."""

import math
from typing import NamedTuple

import cv2
import numpy as np

from trapd.core.detections import MAX_PX_PER_MM, MIN_PX_PER_MM
from trapd.errors import TrapdError
from trapd.utils.arrays import ImageArray
from trapd.vision.transforms import rescale_image

PointPx = tuple[float, float]
# An error of 2 px is then at most 2% of the scale.
MIN_LENGTH_PX = 100
SEARCH_SIZE_PX = 2000
# The least length of a target, as a fraction of the image's longer side, and its least width.
MIN_TARGET_FRACTION = 0.1
MIN_TARGET_WIDTH_PX = 10
# The part of its bounding rectangle that a target fills. A disk fills 79%.
MIN_RECTANGULARITY = 0.92
MIN_TARGET_CONTRAST = 40
MARK_BGR = (0, 0, 255)


class Segment(NamedTuple):
    start_px: PointPx
    end_px: PointPx

    @property
    def length_px(self) -> float:
        return math.dist(self.start_px, self.end_px)

    def format_options(self) -> str:
        return "--from {:.0f},{:.0f} --to {:.0f},{:.0f}".format(*self.start_px, *self.end_px)


def compute_scale(image: ImageArray, segment: Segment, length_mm: float) -> float:
    """Return the px/mm at which `segment` is `length_mm` long, or raise TrapdError if that is implausible."""
    height_px, width_px = image.shape[:2]
    for x_px, y_px in segment:
        if not (0 <= x_px <= width_px and 0 <= y_px <= height_px):
            raise TrapdError(
                f"The point {x_px:g},{y_px:g} is outside the image of {width_px}×{height_px} px. "
                "Give X,Y in pixels from its top left corner."
            )
    if segment.length_px < MIN_LENGTH_PX:
        raise TrapdError(
            f"The length is only {segment.length_px:.0f} px in the image; the minimum is {MIN_LENGTH_PX} px. "
            "Use a longer object."
        )
    px_per_mm = segment.length_px / length_mm
    if not MIN_PX_PER_MM <= px_per_mm <= MAX_PX_PER_MM:
        raise TrapdError(
            f"{segment.length_px:.0f} px for {length_mm:g} mm is {px_per_mm:.3g} px/mm; expected "
            f"{MIN_PX_PER_MM:g} to {MAX_PX_PER_MM:g}. Check --length-mm, or move the camera."
        )
    return round(px_per_mm, 4)


def find_target(image: ImageArray) -> Segment:
    """Return the long axis of the only rectangle that is darker or lighter than its surroundings."""
    zoom = min(SEARCH_SIZE_PX / max(image.shape[:2]), 1)
    gray = cv2.medianBlur(cv2.cvtColor(rescale_image(image, zoom), cv2.COLOR_BGR2GRAY), 5)
    segments = [
        Segment((x0 / zoom, y0 / zoom), (x1 / zoom, y1 / zoom))
        for (x0, y0), (x1, y1) in _find_rectangles(gray)
    ]
    if not segments:
        raise TrapdError(
            "The image shows no rectangular target. Lay a plain card that contrasts with the plate wholly in "
            "view, or give the ends of a known length with --from X,Y --to X,Y."
        )
    if len(segments) > 1:
        choices = "; ".join(
            f"{segment.format_options()} ({segment.length_px:.0f} px)" for segment in segments
        )
        raise TrapdError(f"The image shows {len(segments)} rectangles. Choose the target's ends: {choices}.")
    return segments[0]


def draw_segment(image: ImageArray, segment: Segment) -> ImageArray:
    marked_image = image.copy()
    start_px, end_px = (tuple(map(round, point_px)) for point_px in segment)
    thickness_px = max(max(image.shape[:2]) // 500, 1)
    for tail_px, tip_px in ((start_px, end_px), (end_px, start_px)):
        cv2.arrowedLine(marked_image, tail_px, tip_px, MARK_BGR, thickness_px, cv2.LINE_AA, tipLength=0.03)
    return marked_image


def _find_rectangles(gray: ImageArray) -> list[Segment]:
    """Threshold at many levels, since a tray and its surroundings have levels of their own.

    A rectangle counts if it persists over `MIN_TARGET_CONTRAST` levels. Its middle level gives its edge.
    """
    level_step = 10
    groups: list[list[Segment]] = []
    for level in range(level_step, 255, level_step):
        for segment in _find_rectangles_at_level(gray, level):
            group = next((group for group in groups if _is_same_object(group[-1], segment)), None)
            if group is None:
                groups.append([segment])
            else:
                group.append(segment)
    return [group[len(group) // 2] for group in groups if len(group) * level_step >= MIN_TARGET_CONTRAST]


def _find_rectangles_at_level(gray: ImageArray, level: int) -> list[Segment]:
    height_px, width_px = gray.shape
    segments = []
    for mask in (gray > level, gray <= level):
        contours, hierarchy = cv2.findContours(mask.astype(np.uint8), cv2.RETR_CCOMP, cv2.CHAIN_APPROX_NONE)
        for index, contour in enumerate(contours):
            left, top, width, height = cv2.boundingRect(contour)
            is_hole = hierarchy[0, index, 3] >= 0
            is_cut = min(left, top) == 0 or left + width == width_px or top + height == height_px
            if is_hole or is_cut or math.hypot(width, height) < MIN_TARGET_FRACTION * max(gray.shape):
                continue
            if segment := _fit_long_axis(contour):
                segments.append(segment)
    return segments


def _fit_long_axis(contour: ImageArray) -> Segment | None:
    """Return the long axis of `contour`, or None if it is not a rectangle."""
    center_px, size_px, angle_deg = cv2.minAreaRect(contour)
    if min(size_px) < MIN_TARGET_WIDTH_PX or cv2.contourArea(contour) < MIN_RECTANGULARITY * math.prod(
        size_px
    ):
        return None
    angle = math.radians(angle_deg if size_px[0] >= size_px[1] else angle_deg + 90)
    direction = np.array([math.cos(angle), math.sin(angle)])
    offsets_px = contour[:, 0] - np.array(center_px)
    along_px = offsets_px @ direction
    across_px = offsets_px @ [-direction[1], direction[0]]
    # Medians of the two short sides, since an insect that touches one would lengthen the bounding rectangle.
    short_sides_px = along_px[np.abs(across_px) < min(size_px) / 3]
    ends_px = [np.median(short_sides_px[short_sides_px * sign > 0]) + sign / 2 for sign in (-1, 1)]
    # A contour runs through the centers of the outermost pixels, half a pixel inside the edge.
    start_px, end_px = (np.array(center_px) + 0.5 + np.outer(ends_px, direction)).tolist()
    return Segment(tuple(start_px), tuple(end_px))


def _is_same_object(first: Segment, second: Segment) -> bool:
    tolerance_px = 0.03 * first.length_px
    center_offset_px = math.dist(np.mean(first, axis=0), np.mean(second, axis=0))
    return center_offset_px < tolerance_px and abs(first.length_px - second.length_px) < tolerance_px
