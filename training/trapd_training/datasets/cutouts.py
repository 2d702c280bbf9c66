"""Extracts insects from their images, for copy-paste augmentation."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from trapd.core.boxes import get_box_sizes, pad_boxes, translate_boxes
from trapd.utils.arrays import Boxes, Floats, ImageArray
from trapd.vision.transforms import rescale_image
from trapd_training.datasets.schema import LabeledImage

MAX_PX_PER_MM = 21.0
MAX_SIDE_PX = 224
# Shorter blobs on a plate are dust.
MIN_INSECT_LENGTH_MM = 1.2
MIN_ABSORBANCE = 0.1
MIN_BLOB_CONTRAST_PERCENT = 15
_KERNEL = np.ones((3, 3), np.uint8)


@dataclass(frozen=True)
class Cutout:
    # The fraction of white light that the insect absorbs in each channel: 0 outside it, 1 where it is black.
    absorbance: Floats
    # The convex hull.
    outline_px: Floats
    px_per_mm: float
    # From 0 to 1. Set only for an insect with an annotated outline; the others come from thresholding.
    mask: Floats | None = None

    @cached_property
    def length_mm(self) -> float:
        _, radius_px = cv2.minEnclosingCircle(self.outline_px.astype(np.float32))
        return 2 * radius_px / self.px_per_mm


def compute_otsu_threshold(absorbance: Floats) -> float:
    """Return Otsu's threshold, at least `MIN_ABSORBANCE` so that it does not split an empty plate's noise."""
    level, _ = cv2.threshold(cv2.convertScaleAbs(absorbance, alpha=255), 0, 1, cv2.THRESH_OTSU)
    return max((level + 0.5) / 255, MIN_ABSORBANCE)


def extract_outlined_cutout(
    labeled_image: LabeledImage, box_px: Boxes, polygons_px: Sequence[Floats]
) -> Cutout:
    """Return the insect within annotated polygons. It may be paler than its background."""
    patch, origin = _extract_patch(labeled_image.image, box_px)
    mask = np.zeros(patch.shape[:2], np.uint8)
    points = [np.round(polygon - origin).astype(np.int32) for polygon in polygons_px]
    cv2.fillPoly(mask, points, [1])
    # An outline runs along the edge, where pixels are part background.
    soft_mask: ImageArray = np.clip(cv2.GaussianBlur(mask.astype(np.float32), (0, 0), 1) * 1.5 - 0.5, 0, 1)
    absorbance = (1 - patch / 255) * soft_mask[..., None]
    return _create_cutout(absorbance, np.vstack(points), labeled_image.px_per_mm, soft_mask)


def extract_cutout(
    labeled_image: LabeledImage, box_px: Boxes, threshold: float | None, ignore_blue: bool = False
) -> tuple[Cutout, Boxes] | None:
    """Return the dark insect in a box and its tight box, or None if it merges with its surroundings.

    `threshold` is the minimum absorbance of an insect's pixel. None selects Otsu's threshold.
    """
    patch, origin = _extract_patch(labeled_image.image, box_px)
    if ignore_blue:
        patch = np.repeat(patch[..., 1:].mean(axis=2, keepdims=True), 3, axis=2)
    border = np.concatenate([patch[0], patch[-1], patch[:, 0], patch[:, -1]])
    absorbance: ImageArray = np.clip(1 - patch / np.maximum(np.median(border, axis=0), 1), 0, 1)
    max_absorbance: ImageArray = cv2.GaussianBlur(absorbance, (3, 3), 0).max(axis=2)
    if threshold is None:
        threshold = compute_otsu_threshold(max_absorbance)
    foreground = cv2.morphologyEx((max_absorbance > threshold).astype(np.uint8), cv2.MORPH_CLOSE, _KERNEL)
    component_count, components, stats, _ = cv2.connectedComponentsWithStats(foreground)
    if component_count < 2:
        return None

    # The largest component within the box is the insect; neighbors reach in from outside.
    left, top, right, bottom = np.maximum(translate_boxes(box_px, -origin), 0).astype(int)
    areas_px = np.bincount(components[top:bottom, left:right].astype(int).ravel(), minlength=component_count)
    index = 1 + int(areas_px[1:].argmax())
    x, y, width, height = stats[index, :4]
    if min(x, y) == 0 or x + width == patch.shape[1] or y + height == patch.shape[0]:
        return None

    contours, _ = cv2.findContours(
        (components == index).astype(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE
    )
    body = cv2.drawContours(np.zeros(foreground.shape, np.float32), contours, -1, 1, cv2.FILLED)
    absorbance *= cv2.GaussianBlur(cv2.dilate(body, _KERNEL), (3, 3), 0)[..., None]
    tight_box = translate_boxes(np.array([x, y, x + width, y + height], float), origin)
    return _create_cutout(absorbance, contours[0], labeled_image.px_per_mm), tight_box


def is_yellow_plate(image: ImageArray) -> bool:
    """Return whether the plate is a yellow card, which reflects too little blue to measure absorbance."""
    height, width = image.shape[:2]
    blue, _, red = np.median(image[:: height // 16 + 1, :: width // 16 + 1], axis=(0, 1))
    return bool(blue < red / 2)


def detect_blobs(labeled_image: LabeledImage) -> tuple[ImageArray, Boxes]:
    """Return a mask of what differs from a uniform plate and is longer than dust, and each blob's box."""
    image = labeled_image.image
    coarse = rescale_image(image, min(1.5 / labeled_image.px_per_mm, 1))
    plate = cv2.resize(cv2.medianBlur(coarse, 25), image.shape[1::-1])
    contrast_percent = cv2.divide(cv2.absdiff(image, plate), cv2.add(plate, (20, 20, 20, 0)), scale=100)
    blue, green, red = cv2.split(contrast_percent)
    foreground = (cv2.max(cv2.max(blue, green), red) > MIN_BLOB_CONTRAST_PERCENT).astype(np.uint8)
    _, components, stats, _ = cv2.connectedComponentsWithStats(
        cv2.morphologyEx(foreground, cv2.MORPH_CLOSE, _KERNEL)
    )
    lengths_px = stats[:, 2:4].max(axis=1)
    is_blob = lengths_px >= MIN_INSECT_LENGTH_MM * labeled_image.px_per_mm
    if labeled_image.unlabeled_below_px:
        # Longer blobs without a box are mostly the trap's own screws.
        is_blob &= lengths_px < 0.65 * labeled_image.unlabeled_below_px
    # Component 0 is the background.
    is_blob[0] = False
    boxes = stats[is_blob, :4].astype(float)
    boxes[:, 2:] += boxes[:, :2]
    mask_values = np.where(is_blob, 255, 0).astype(np.uint8)
    return mask_values[np.asarray(components, np.int32)], boxes


def _extract_patch(image: ImageArray, box_px: Boxes) -> tuple[Floats, Floats]:
    """Return the pixels of the box with a margin, and the position of their top left corner."""
    margin_px = 0.1 * float(get_box_sizes(box_px).max()) + 2
    left, top, right, bottom = pad_boxes(box_px, margin_px).clip(0).astype(int)
    return image[top:bottom, left:right].astype(np.float32), np.array([left, top], float)


def _create_cutout(
    absorbance: Floats, contour: ImageArray, px_per_mm: float, mask: Floats | None = None
) -> Cutout:
    ratio = min(1, MAX_PX_PER_MM / px_per_mm, MAX_SIDE_PX / max(absorbance.shape))
    hull: ImageArray = (cv2.convexHull(contour).reshape(-1, 2) + 0.5) * ratio
    scaled_mask = None if mask is None else rescale_image(mask, ratio)
    return Cutout(rescale_image(absorbance, ratio), hull, px_per_mm * ratio, scaled_mask)
