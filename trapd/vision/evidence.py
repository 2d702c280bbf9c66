"""Measures the signs of fog, blur, a wrong scale or an unfamiliar scene in one frame.

`trapd.core.reliability` turns these measurements into warnings.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import cv2
import numpy as np

from trapd.bundles.manifest import DEFAULT_FLAT_FIELD
from trapd.core.boxes import contains_points, get_box_centers, get_box_sizes, pad_boxes
from trapd.core.detections import MAX_PX_PER_MM, Detections
from trapd.core.faults import Fault
from trapd.core.night_coverage import OCCLUDED_FAULT
from trapd.core.reliability import MIN_INSECTS, FrameEvidence, find_warnings
from trapd.core.sweep_result import detect_occlusion
from trapd.utils.arrays import Boxes, Floats, ImageArray, Mask
from trapd.vision.counter import InsectCounter
from trapd.vision.frame_quality import (
    COARSE_PX_PER_MM,
    find_occlusion_points,
    measure_edge_widths_mm,
    measure_plate_level,
    scale_to_pixel_bounds,
)
from trapd.vision.normalization import PLATE_LEVEL, normalize_image
from trapd.vision.transforms import rescale_image

# A bundle without flat-field normalization loses over 2 points of F1 on a darker plate.
MIN_UNNORMALIZED_LEVEL = 50
# Contrast is the distance from PLATE_LEVEL in the normalized image. A dark insect has about 70.
TYPICAL_CONTRAST = 70
MIN_CONTRAST = 22
NOISE_CONTRAST = 3
BLOB_CONTRAST = 20
CLUTTER_CONTRAST = 10
AMBIGUOUS_BELOW = 0.75
# An image below both limits is a close-up of one insect, which is no evidence about a plate.
MIN_PLATE_SHORT_SIDE_MM = 15
MIN_PLATE_LONG_SIDE_PX = 512
MIN_BLOB_LENGTH_PX = 10
MAX_BLOB_IMAGE_PX = 3_000_000
# Other scales are probed only if at most this fraction of the blobs were detected as pests.
MAX_PEST_FRACTION_TO_PROBE = 0.25
# A probe counts a square of this many pest lengths, at these multiples of the scale that the blobs suggest.
PROBE_SIDE_LENGTHS = 20
PROBE_SCALE_FACTORS = (1, 1.45, 0.7)
MIN_PROBE_PX_PER_MM = 5
# A scale is better if this fraction of its detections are pests, or it has this many times the detections.
MIN_PROBE_PEST_FRACTION = 0.08
MIN_PROBE_INSECT_RATIO = 15
_LEVELS = np.arange(256)
# Maps contrast to the brightness of a dark spot with that contrast, on a plate of level 200.
_DARK_SPOT_LUT = (
    (200 * np.maximum(PLATE_LEVEL - _LEVELS, 0) / (PLATE_LEVEL + _LEVELS)).round().astype(np.uint8)
)


class _BetterScale(NamedTuple):
    px_per_mm: float
    # How many more insects are found at that scale.
    additional_count: int


def count_with_evidence(
    counter: InsectCounter, image: ImageArray, px_per_mm: float
) -> tuple[Detections, FrameEvidence]:
    """Count the insects in `image`, and measure the evidence on whether that count is reliable."""
    manifest = counter.bundle.manifest
    normalized = counter.normalize_image(image, px_per_mm)
    detections = counter.count_normalized(normalized, px_per_mm)
    is_pest = counter.select_pests(detections)
    evidence = FrameEvidence(
        px_per_mm,
        insect_count=len(detections.labels),
        pest_lengths_mm=(get_box_sizes(detections.boxes_px[is_pest]).max(axis=1) / px_per_mm).tolist(),
        expected_length_mm=manifest.pest_length_mm,
        ambiguous_count=_count_ambiguous(counter, detections, is_pest),
        is_dark=not manifest.flat_field and measure_plate_level(image) < MIN_UNNORMALIZED_LEVEL,
    )
    if _is_close_up(image, px_per_mm):
        return detections, evidence

    if not manifest.flat_field:
        normalized = normalize_image(image, px_per_mm, DEFAULT_FLAT_FIELD)
    gray = cv2.cvtColor(normalized, cv2.COLOR_BGR2GRAY)
    contrast = cv2.convertScaleAbs(gray, beta=-PLATE_LEVEL)
    zoom = min(COARSE_PX_PER_MM / px_per_mm, 1)
    coarse_contrast = cv2.convertScaleAbs(rescale_image(gray, zoom), beta=-PLATE_LEVEL)
    coarse_bounds = scale_to_pixel_bounds(detections.boxes_px, zoom)
    evidence = replace(
        evidence,
        # The lookup turns pale insects into dark spots too.
        edge_widths_mm=measure_edge_widths_mm(cv2.LUT(contrast, _DARK_SPOT_LUT), px_per_mm),
        unexplained_fraction=_measure_unexplained_fraction(coarse_contrast, coarse_bounds),
    )

    fast_counter = counter.create_fast_view()
    peak_contrast = _measure_peak_contrast(coarse_contrast, coarse_bounds)
    if NOISE_CONTRAST < peak_contrast < MIN_CONTRAST:
        faint = fast_counter.count_insects(_stretch_contrast(normalized, peak_contrast), px_per_mm)
        evidence = replace(
            evidence,
            faint_insect_count=max(len(faint.labels), len(detections.labels)),
            faint_pest_count=max(int(counter.select_pests(faint).sum()), int(is_pest.sum())),
        )
    better_scale = _find_better_scale(fast_counter, image, contrast, px_per_mm, detections)
    if better_scale:
        evidence = replace(
            evidence, rescaled_count=better_scale.additional_count, better_px_per_mm=better_scale.px_per_mm
        )
    return detections, evidence


def find_image_warnings(image: ImageArray, detections: Detections, evidence: FrameEvidence) -> list[Fault]:
    """Return the reasons why the count of one image that shows a whole plate is unreliable."""
    px_per_mm = evidence.px_per_mm
    warnings = find_warnings([evidence])
    occlusion_points_px = find_occlusion_points(image, px_per_mm, detections.boxes_px)
    if detect_occlusion(detections.boxes_px / px_per_mm, occlusion_points_px / px_per_mm):
        warnings.append(OCCLUDED_FAULT)
    return warnings


def _is_close_up(image: ImageArray, px_per_mm: float) -> bool:
    short_side_px, long_side_px = sorted(image.shape[:2])
    return bool(short_side_px < MIN_PLATE_SHORT_SIDE_MM * px_per_mm and long_side_px < MIN_PLATE_LONG_SIDE_PX)


def _count_ambiguous(counter: InsectCounter, detections: Detections, is_pest: Mask) -> int:
    """Return the number of other insects that may be pests.

    A score is one label's probability, so it shows this only if exactly one label is not a pest.
    """
    if not counter.classifier or len(counter.bundle.manifest.other_labels) != 1:
        return 0
    return int((detections.scores[~is_pest] < AMBIGUOUS_BELOW).sum())


def _measure_unexplained_fraction(contrast: ImageArray, bounds: list[list[int]]) -> float:
    """Return the fraction of the image that has contrast, but lies outside every detection."""
    is_clutter = contrast > CLUTTER_CONTRAST
    # An opening removes the lines of a mesh or a grid.
    clutter = cv2.morphologyEx(is_clutter.astype(np.uint8), cv2.MORPH_OPEN, np.ones((3, 3), np.uint8))
    for left, top, right, bottom in bounds:
        clutter[top:bottom, left:right] = 0
    return float(clutter.mean())


def _measure_peak_contrast(contrast: ImageArray, bounds: list[list[int]]) -> float:
    """Return the upper quartile over the insects, which ignores a caption or a rim; with few, the maximum."""
    if len(bounds) < MIN_INSECTS:
        return float(contrast.max())
    peaks = [contrast[top:bottom, left:right].max(initial=0) for left, top, right, bottom in bounds]
    return float(np.quantile(peaks, 0.75))


def _stretch_contrast(normalized: ImageArray, peak_contrast: float) -> ImageArray:
    """Return an image of a light plate on which `peak_contrast` becomes a dark insect's contrast."""
    # Each ratio is a pixel's brightness over the plate's, before normalization.
    ratios = _LEVELS / (256 - _LEVELS)
    peak_ratio = (PLATE_LEVEL - peak_contrast) / (PLATE_LEVEL + peak_contrast)
    typical_ratio = (PLATE_LEVEL - TYPICAL_CONTRAST) / (PLATE_LEVEL + TYPICAL_CONTRAST)
    stretched = 170 * (1 + (ratios - 1) * (1 - typical_ratio) / (1 - peak_ratio))
    return cv2.LUT(normalized, stretched.clip(0, 255).round().astype(np.uint8))


def _find_better_scale(
    counter: InsectCounter, image: ImageArray, contrast: ImageArray, px_per_mm: float, detections: Detections
) -> _BetterScale | None:
    """If the blobs do not have a pest's length, count part of the image at the scales at which they would.

    Other insects of a pest's length are among a classifier's training samples, so a plate of midges or
    moths yields few pests at any scale.
    """
    if not counter.bundle.manifest.pest_length_mm:
        return None
    min_length_mm, max_length_mm = counter.bundle.manifest.pest_length_mm
    pest_centers_px = get_box_centers(detections.boxes_px[counter.select_pests(detections)])
    centers_px, lengths_px = _find_blobs(contrast)
    if len(lengths_px) <= MIN_INSECTS or len(pest_centers_px) > MAX_PEST_FRACTION_TO_PROBE * len(lengths_px):
        return None
    typical_length_px = float(np.quantile(lengths_px, 0.75))
    if min_length_mm < typical_length_px / px_per_mm < max_length_mm:
        return None

    window_px = _select_probe_window(centers_px, lengths_px, typical_length_px)
    left, top, right, bottom = window_px.astype(int)
    known_pest_count = int(contains_points(window_px, pest_centers_px).sum())
    for factor in PROBE_SCALE_FACTORS:
        scale = factor * typical_length_px / math.sqrt(min_length_mm * max_length_mm)
        is_near_current = 0.75 < scale / px_per_mm < 1.33
        if is_near_current or not MIN_PROBE_PX_PER_MM <= scale <= MAX_PX_PER_MM:
            continue
        probed = counter.count_insects(image[top:bottom, left:right], scale)
        pest_count = int(counter.select_pests(probed).sum())
        if pest_count > max(2 * known_pest_count + 1, MIN_PROBE_PEST_FRACTION * len(probed.labels)):
            return _BetterScale(scale, pest_count - known_pest_count)
        if len(probed.labels) >= MIN_PROBE_INSECT_RATIO * (len(detections.labels) + 1):
            return _BetterScale(scale, len(probed.labels))
    return None


def _select_probe_window(centers_px: Floats, lengths_px: Floats, typical_length_px: float) -> Boxes:
    """Return the square that contains the most of the 200 blobs nearest to `typical_length_px` in length."""
    radius_px = PROBE_SIDE_LENGTHS * typical_length_px / 2
    candidates = centers_px[np.argsort(np.abs(np.log(lengths_px / typical_length_px)))[:200]]
    neighbor_counts = (np.abs(candidates[:, None] - candidates).max(axis=2) < radius_px).sum(axis=1)
    window_px: Boxes = pad_boxes(np.tile(candidates[neighbor_counts.argmax()], 2), radius_px).clip(0)
    return window_px


def _find_blobs(contrast: ImageArray) -> tuple[Floats, Floats]:
    """Return the center and length of each blob that is long enough to be classified at some scale."""
    step = math.ceil(math.sqrt(contrast.size / MAX_BLOB_IMAGE_PX))
    subsampled = np.ascontiguousarray(contrast[::step, ::step])
    _, foreground = cv2.threshold(subsampled, BLOB_CONTRAST, 1, cv2.THRESH_BINARY)
    contours, _ = cv2.findContours(foreground, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    rectangles = [cv2.boundingRect(contour) for contour in contours if len(contour) > 7]
    boxes_xywh = step * np.array(rectangles, float).reshape(-1, 4)
    boxes_xywh = boxes_xywh[boxes_xywh[:, 2:].max(axis=1) >= MIN_BLOB_LENGTH_PX]
    return boxes_xywh[:, :2] + boxes_xywh[:, 2:] / 2, boxes_xywh[:, 2:].max(axis=1)
