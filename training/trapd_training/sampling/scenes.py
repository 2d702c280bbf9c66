"""Renders windows of the training images, and empty plates to paste insects on."""

from itertools import compress

import cv2
import numpy as np
from numpy.random import Generator

from trapd.core.boxes import get_box_areas, get_box_centers, intersect_boxes, translate_boxes
from trapd.utils.arrays import Floats, ImageArray
from trapd.vision.transforms import AREA_SAMPLING_BELOW, resize_image
from trapd_training.sampling import choose_item
from trapd_training.sampling.backgrounds import add_plate_marks, recolor_plate, render_plain_plate
from trapd_training.sampling.composite import Composite
from trapd_training.sampling.instance_pool import InstancePool
from trapd_training.sampling.source_images import SourceImage

# An insect that is pasted where more of the plate is covered could not be seen.
MAX_COVERED_FRACTION = 0.35


def render_window(source: SourceImage, center_px: Floats, side_px: int, px_per_mm: float) -> Composite:
    """Return the square around `center_px`, moved and if need be shrunk to lie within the image."""
    labeled = source.labeled
    image_size = np.array(labeled.image.shape[1::-1])
    ratio = px_per_mm / labeled.px_per_mm
    window_px = min(round(side_px / ratio), int(image_size.min()))
    if window_px == image_size.min():
        side_px = min(max(round(window_px * ratio), 1), side_px)
    left, top = np.clip(np.round(center_px - window_px / 2), 0, image_size - window_px).astype(int).tolist()
    boxes = translate_boxes(labeled.boxes_px, (-left, -top)) * (side_px / window_px)
    visible = get_box_areas(intersect_boxes(boxes, np.array([0.0, 0, side_px, side_px]))) > 0
    window = resize_image(labeled.image[top : top + window_px, left : left + window_px], (side_px, side_px))
    ignore_mask = None
    if source.ignore_mask is not None:
        mask_ratio = len(source.ignore_mask) / len(labeled.image)
        step = mask_ratio * window_px / side_px
        to_mask = np.array([[step, 0, left * mask_ratio - 0.5], [0, step, top * mask_ratio - 0.5]])
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        ignore_mask = cv2.warpAffine(source.ignore_mask, to_mask, (side_px, side_px), flags=flags)
    return Composite(window, px_per_mm, boxes[visible], list(compress(labeled.labels, visible)), ignore_mask)


def render_rotated_window(
    image: ImageArray, center_px: Floats, side_px: int, ratio: float, rng: Generator
) -> ImageArray:
    """Return the square around `center_px`, scaled by `ratio`, and mirrored and rotated at random."""
    warp_scale = 1 if ratio < AREA_SAMPLING_BELOW else ratio
    warped_px = round(side_px * warp_scale / ratio)
    # A right angle needs no interpolation, and so keeps the image's own sharpness.
    angle_deg = 90.0 * rng.integers(4) if rng.random() < 0.4 else rng.uniform(0, 360)
    linear = cv2.getRotationMatrix2D((0, 0), angle_deg, warp_scale)[:, :2] * [
        1 if rng.random() < 0.5 else -1,
        1,
    ]
    matrix = np.column_stack([linear, np.round((warped_px - 1) / 2 - linear @ (center_px - 0.5))])
    warped = cv2.warpAffine(image, matrix, (warped_px, warped_px), borderMode=cv2.BORDER_REPLICATE)
    return resize_image(warped, (side_px, side_px))


def choose_point(
    source: SourceImage, rng: Generator, near_object_probability: float = 0, max_offset_mm: float = 0
) -> Floats:
    """Return a uniformly random point of the image or, with `near_object_probability`, one near an object."""
    if source.objects and rng.random() < near_object_probability:
        _, box = choose_item(source.objects, rng)
        max_offset_px = max_offset_mm * source.labeled.px_per_mm
        return get_box_centers(box) + rng.uniform(-max_offset_px, max_offset_px, 2)
    return rng.uniform(0, source.labeled.image.shape[1::-1])


def render_empty_plate(
    pool: InstancePool, side_px: int, px_per_mm: float, is_varied: bool, rng: Generator
) -> Composite:
    """Return a background with no insect at its center. `is_varied` adds other colors, textures and marks."""
    if pool.empty_close_ups and rng.random() < 0.15:
        source = choose_item(pool.empty_close_ups, rng)
        assert source.empty_image is not None
        center_px = np.array(source.empty_image.shape[1::-1]) * rng.uniform(0.4, 0.6, 2)
        ratio = px_per_mm / source.labeled.px_per_mm
        return Composite(render_rotated_window(source.empty_image, center_px, side_px, ratio, rng), px_per_mm)
    composite = _render_unoccupied_window(pool, side_px, px_per_mm, rng)
    if is_varied:
        vary_plate(composite, rng)
    return composite


def vary_plate(composite: Composite, rng: Generator) -> None:
    """Recolor and mark a plate before insects are pasted on it. Labeled insects must stay visible."""
    if not composite.labels and rng.random() < 0.25:
        composite.image = recolor_plate(composite.image, rng)
    if rng.random() < (0.1 if composite.labels else 0.35):
        add_plate_marks(composite.image, composite.px_per_mm, rng)


def _render_unoccupied_window(
    pool: InstancePool, side_px: int, px_per_mm: float, rng: Generator
) -> Composite:
    middle = slice(3 * side_px // 8, 5 * side_px // 8 + 1)
    middle_box = np.array([0.3, 0.3, 0.7, 0.7]) * side_px
    while rng.random() > 0.1:
        source = choose_item(pool.choose_background_set(rng).sources, rng)
        # Most of a plate is bare, so some windows are drawn near its objects.
        center_px = choose_point(source, rng, near_object_probability=0.4, max_offset_mm=pool.length_mm)
        composite = render_window(source, center_px, side_px, px_per_mm)
        if (
            len(composite.image) < side_px
            or get_box_areas(intersect_boxes(composite.boxes_px, middle_box)).any()
        ):
            continue
        mask = composite.ignore_mask
        if mask is None or mask[middle, middle].mean() < 255 * MAX_COVERED_FRACTION:
            return composite
    return Composite(render_plain_plate(side_px, rng), px_per_mm)
