"""Converts boxes, as annotation files state them, to pixel coordinates of the oriented image."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from pydantic import ConfigDict

from trapd.core.labels import Taxonomy
from trapd.errors import TrapdError
from trapd.reports.coco_dataset import UNREVIEWED_CATEGORY
from trapd.utils.arrays import Boxes, Floats
from trapd_training.datasets.discovery import clean_label
from trapd_training.datasets.exif import ImageHeader, read_header_or_warn
from trapd_training.datasets.schema import ImageRecord, Outlines, Split, WarningLog

# Annotation tools round differently, and count pixels from 0 or from 1.
COORDINATE_TOLERANCE_PX = 2
# An id may be 7 in one list and "7" in another.
LENIENT_CONFIG = ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False)


@dataclass(frozen=True, eq=False)
class RawAnnotation:
    """The boxes of one image, before validation."""

    image_path: Path
    annotation_path: Path
    labels: Sequence[str]
    # Any two opposite corners of each box.
    corners: Boxes
    # The image size that the annotation file declares; 0 if it declares none.
    declared_wh: tuple[float, float] = (0, 0)
    # `corners` are fractions of the image's width and height.
    is_normalized: bool = False
    split: Split | None = None
    px_per_mm: float | None = None
    unlabeled_below_px: float = 0
    tags: Mapping[str, str] = field(default_factory=dict)
    outlines_px: Outlines = ()
    is_crop: bool = False
    taxonomy: Taxonomy = field(default_factory=dict)


def to_boxes(corners: ArrayLike) -> Boxes:
    return np.array(corners, float).reshape(-1, 4)


def compute_polygon_box(coordinates: Sequence[float]) -> list[float]:
    """Return the bounding box of a polygon that is given as x, y, x, y and so on."""
    x_values = coordinates[::2]
    y_values = coordinates[1::2]
    return [min(x_values), min(y_values), max(x_values), max(y_values)]


def convert_annotations(annotations: Sequence[RawAnnotation], warnings: WarningLog) -> Iterator[ImageRecord]:
    """Yield a record for each annotation whose image can be opened.

    Whether the annotation tool applied EXIF orientations is inferred from all `annotations` together.
    """
    headers = {}
    for annotation in annotations:
        if header := read_header_or_warn(annotation.image_path, warnings):
            headers[annotation] = header
    # Some tools display one orientation and declare the size of the other. One such box decides for all.
    sizes_are_swapped = any(
        header.orientation.swaps_axes and _contradicts_declared_size(annotation)
        for annotation, header in headers.items()
    )
    evidence = [
        _detect_raw_coordinates(annotation, header, sizes_are_swapped)
        for annotation, header in headers.items()
    ]
    # A 180-degree rotation leaves no evidence, but a tool that ignored one orientation ignored them all.
    tool_ignores_exif = True in evidence and False not in evidence
    for (annotation, header), has_raw_coordinates in zip(headers.items(), evidence, strict=True):
        if has_raw_coordinates is None:
            has_raw_coordinates = (
                header.has_orientation and tool_ignores_exif and not annotation.is_normalized
            )
            if header.has_orientation and annotation.labels and not has_raw_coordinates:
                warnings.add_warning(
                    "Assumed that boxes were drawn with the image's EXIF orientation applied; check them",
                    annotation.image_path,
                )
        yield _create_record(annotation, header, has_raw_coordinates, warnings)


def _fits_within(coordinates: Floats, size_wh: Sequence[float]) -> bool:
    return bool((coordinates.reshape(-1, 2) <= np.add(size_wh, COORDINATE_TOLERANCE_PX)).all())


def _has_box_outside(corners: Boxes, size_wh: Sequence[float]) -> bool:
    """Return whether a box lies entirely beyond the right or bottom edge."""
    top_left_corners = corners.reshape(-1, 2, 2).min(axis=1)
    return not _fits_within(top_left_corners, size_wh)


def _has_same_aspect_ratio(declared_wh: Sequence[float], size_wh: Sequence[int]) -> bool:
    """Compare aspect ratios, with a tolerance for the rounding of a resized image."""
    return abs(declared_wh[0] * size_wh[1] - declared_wh[1] * size_wh[0]) <= max(*declared_wh, *size_wh)


def _contradicts_declared_size(annotation: RawAnnotation) -> bool:
    """Return whether a box is outside the declared size, while all fit with width and height swapped."""
    swapped_wh = annotation.declared_wh[::-1]
    is_outside = _has_box_outside(annotation.corners, annotation.declared_wh)
    return is_outside and _fits_within(annotation.corners, swapped_wh)


def _detect_raw_coordinates(
    annotation: RawAnnotation, header: ImageHeader, sizes_are_swapped: bool
) -> bool | None:
    """Return whether the annotation tool ignored the EXIF orientation, or None if there is no evidence."""
    if header.raw_wh == header.oriented_wh or annotation.is_normalized:
        return None
    if min(annotation.declared_wh) > 0:
        declared_wh = annotation.declared_wh
        if sizes_are_swapped and _fits_within(annotation.corners, declared_wh[::-1]):
            declared_wh = declared_wh[::-1]
        matches_raw = _has_same_aspect_ratio(declared_wh, header.raw_wh)
        matches_oriented = _has_same_aspect_ratio(declared_wh, header.oriented_wh)
    else:
        matches_raw = _fits_within(annotation.corners, header.raw_wh)
        matches_oriented = _fits_within(annotation.corners, header.oriented_wh)
    return None if matches_raw == matches_oriented else matches_raw


def _scale_to_pixels(
    annotation: RawAnnotation, header: ImageHeader, size_wh: tuple[int, int], warnings: WarningLog
) -> Boxes:
    """Return the annotation's corners in pixels of an image of `size_wh`."""
    corners = annotation.corners
    declared_wh = annotation.declared_wh
    if annotation.is_normalized:
        return to_boxes(corners * np.tile(size_wh, 2))
    if not corners.size:
        return corners
    max_coordinate = np.abs(corners).max()
    if max_coordinate <= 1 and (corners % 1).any():
        raise TrapdError(
            f"{annotation.annotation_path}: box coordinates for {annotation.image_path.name} are normalized "
            f"(maximum {max_coordinate:g}); expected pixel coordinates."
        )
    if min(declared_wh) <= 0 or declared_wh in (header.raw_wh, header.oriented_wh):
        return corners
    if not _has_same_aspect_ratio(declared_wh, size_wh):
        raise TrapdError(
            f"{annotation.annotation_path} declares an image of {declared_wh[0]:g} × {declared_wh[1]:g} px, "
            f"but {annotation.image_path} is {size_wh[0]} × {size_wh[1]} px. If it was cropped or rotated "
            "after labeling, use the original. If only the declared size is wrong, set it to 0."
        )
    if _fits_within(corners, size_wh) and _has_box_outside(corners, declared_wh):
        warnings.add_warning(
            "Ignored a declared image size that the boxes lie outside", annotation.image_path
        )
        return corners
    warnings.add_warning("Scaled the boxes of images that were resized after labeling", annotation.image_path)
    return to_boxes(corners * np.tile(np.divide(size_wh, declared_wh), 2))


def _orient_points(points: Floats, header: ImageHeader) -> Floats:
    """Map (x, y) points from the raw image to the oriented image."""
    orientation = header.orientation
    if orientation.swaps_axes:
        points = points[..., ::-1]
    return np.where((orientation.mirrors_x, orientation.mirrors_y), header.oriented_wh - points, points)


def _validate_boxes(annotation: RawAnnotation, labels: Sequence[str]) -> None:
    subject = f"{annotation.annotation_path}: a box of {annotation.image_path.name}"
    if not all(labels):
        raise TrapdError(f"{subject} has no label. Fix or delete it.")
    if not np.isfinite(annotation.corners).all():
        raise TrapdError(f"{subject} has a coordinate that is not a finite number. Fix or delete it.")


def _create_record(
    annotation: RawAnnotation, header: ImageHeader, has_raw_coordinates: bool, warnings: WarningLog
) -> ImageRecord:
    image_path = annotation.image_path
    labels = [clean_label(label) for label in annotation.labels]
    _validate_boxes(annotation, labels)

    annotated_wh = header.raw_wh if has_raw_coordinates else header.oriented_wh
    # (box, corner, x or y)
    points = _scale_to_pixels(annotation, header, annotated_wh, warnings).reshape(-1, 2, 2)
    if has_raw_coordinates and labels:
        warnings.add_warning("Applied the EXIF orientation to boxes that were drawn without it", image_path)
        points = _orient_points(points, header)

    clipped_points = points.clip(0, header.oriented_wh)
    boxes_px = np.sort(clipped_points, axis=1).reshape(-1, 4)
    has_area = (boxes_px[:, 2:] > boxes_px[:, :2]).all(axis=1)
    if not has_area.all():
        warnings.add_warning("Dropped boxes that have no area within their image", image_path)
    elif (np.abs(points - clipped_points) > COORDINATE_TOLERANCE_PX).any():
        warnings.add_warning("Clipped boxes to the bounds of their image", image_path)

    is_reviewed = np.array([label != UNREVIEWED_CATEGORY for label in labels], bool)
    if not is_reviewed.all():
        warnings.add_warning("Inpainted unreviewed insects", image_path)
    is_retained = has_area & is_reviewed
    # Outlines are not transformed, so they are dropped if their boxes were scaled or rotated.
    outlines_px = annotation.outlines_px if np.array_equal(points.reshape(-1, 4), annotation.corners) else ()
    return ImageRecord(
        image_path,
        header.oriented_wh,
        labels=tuple(compress(labels, is_retained.flat)),
        boxes_px=boxes_px[is_retained],
        outlines_px=tuple(compress(outlines_px, is_retained.flat)),
        unreviewed_boxes_px=boxes_px[has_area & ~is_reviewed],
        split=annotation.split,
        tags=annotation.tags,
        px_per_mm=annotation.px_per_mm,
        unlabeled_below_px=annotation.unlabeled_below_px,
        annotation_path=annotation.annotation_path,
        is_crop=annotation.is_crop,
        taxonomy=annotation.taxonomy,
    )
