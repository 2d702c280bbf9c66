"""Draws detections and masks on an image, and stitches a sweep's frames into a mosaic."""

from collections.abc import Sequence

import cv2
import numpy as np

from trapd.core.boxes import translate_boxes
from trapd.core.detections import Detections, count_labels
from trapd.core.geometry import PointMm
from trapd.core.sweep_plan import SweepPlan
from trapd.core.sweep_result import SweepResult
from trapd.utils.arrays import Boxes, ImageArray
from trapd.vision.transforms import rescale_image

# Okabe and Ito's colorblind-safe palette, in BGR order.
COLORS = [(0, 94, 213), (178, 114, 0), (115, 158, 0), (167, 121, 204), (70, 70, 70), (233, 180, 86)]
MAX_MOSAIC_SIDE_PX = 6000


def draw_detections(image: ImageArray, detections: Detections, labels: Sequence[str]) -> ImageArray:
    """Return a copy of `image` with a box around each detection, and a legend with each label's count.

    The legend is appended below, so that it hides nothing and the boxes keep their coordinates.
    """
    colors = {label: COLORS[index % len(COLORS)] for index, label in enumerate(labels)}
    scale = max(1, image.shape[1] // 1000)
    line_px = 26 * scale
    legend = np.full((line_px * len(labels) + line_px // 2, *image.shape[1:]), 255, np.uint8)
    for line_number, (label, count) in enumerate(count_labels(detections.labels, labels).items(), 1):
        # OpenCV's font has only ASCII characters.
        name = label if label.isascii() else f"label {line_number}"
        origin = (line_px // 2, line_number * line_px)
        cv2.putText(
            legend, f"{name}: {count}", origin, cv2.FONT_HERSHEY_SIMPLEX, 0.7 * scale, colors[label], 2
        )
    canvas = np.vstack([image, legend])
    for box_px, label in zip(detections.boxes_px.astype(int), detections.labels, strict=True):
        left, top, right, bottom = box_px
        cv2.rectangle(canvas, (left - 2, top - 2), (right + 2, bottom + 2), colors[label], max(2, scale))
    return canvas


def draw_mask(image: ImageArray, mask: ImageArray) -> ImageArray:
    """Return a copy of `image` with each label's region, except the background, tinted and outlined."""
    canvas = image.copy()
    for label_index in range(1, int(mask.max()) + 1):
        color = COLORS[(2 - label_index) % len(COLORS)]
        region = (mask == label_index).view(np.uint8)
        tinted = cv2.transform(image, np.column_stack([0.7 * np.eye(3), 0.3 * np.array(color)]))
        cv2.copyTo(tinted, region, canvas)
        contours, _ = cv2.findContours(region, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
        cv2.drawContours(canvas, contours, -1, color, max(1, image.shape[1] // 600))
    return canvas


class Mosaic:
    """An image of the whole plate, in the camera's orientation. Regions that no frame covers are black."""

    def __init__(self, plan: SweepPlan, max_side_px: int = MAX_MOSAIC_SIDE_PX) -> None:
        self._geometry = plan.geometry
        corners_mm = self._geometry.to_aligned(plan.plate_mm[[[0, 1], [0, 3], [2, 1], [2, 3]]])
        self._origin_mm = corners_mm.min(axis=0)
        size_mm = corners_mm.max(axis=0) - self._origin_mm
        self.px_per_mm = min(self._geometry.px_per_mm, max_side_px / float(size_mm.max()))
        width, height = np.ceil(size_mm * self.px_per_mm).astype(int).tolist()
        self.image = np.zeros((height, width, 3), np.uint8)

    def add_frame(self, stop_mm: PointMm, image: ImageArray) -> None:
        frame = rescale_image(image, self.px_per_mm / self._geometry.px_per_mm)
        corner_mm = self._geometry.get_frame_bounds(stop_mm)[:2] - self._origin_mm
        left, top = np.round(corner_mm * self.px_per_mm).astype(int)
        # A frame may extend beyond the plate on any side.
        frame = frame[max(-top, 0) :, max(-left, 0) :]
        target = self.image[max(top, 0) :, max(left, 0) :][: frame.shape[0], : frame.shape[1]]
        target[:] = frame[: target.shape[0], : target.shape[1]]

    def to_pixel_boxes(self, aligned_boxes_mm: Boxes) -> Boxes:
        return translate_boxes(aligned_boxes_mm, -self._origin_mm) * self.px_per_mm

    def draw_detections(self, sweep_result: SweepResult, labels: Sequence[str]) -> ImageArray:
        boxes_px = self.to_pixel_boxes(sweep_result.aligned_boxes_mm)
        return draw_detections(
            self.image, Detections(boxes_px, sweep_result.labels, sweep_result.scores), labels
        )
