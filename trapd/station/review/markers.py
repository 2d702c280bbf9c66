"""The geometry of the plate view's markers, and of the manual observations that technicians add there."""

from collections.abc import Sequence

import numpy as np

from trapd.core.boxes import compute_clearance, get_box_sizes, pad_boxes, translate_boxes
from trapd.core.geometry import Geometry, PointMm
from trapd.core.records import FrameRecord, Observation
from trapd.i18n import LocalizedError
from trapd.utils.arrays import Floats

# A technician marks only a point, so its box has the size of a planthopper.
MANUAL_BOX_SIDE_MM = 4.0
# A marker's radius is this fraction of the insect's length, but is always large enough to tap.
MARKER_RADIUS_RATIO = 0.65
MIN_MARKER_RADIUS_MM = 2.0
# A point this far outside an insect's box is another insect, even within a large insect's marker.
MAX_TAP_ERROR_MM = 2.0


def compute_marker_circles(geometry: Geometry, observations: Sequence[Observation]) -> Floats:
    """Return each observation's circle as (x, y, radius), in aligned millimeters."""
    plate_mm = np.array([(insect.x_mm, insect.z_mm) for insect in observations]).reshape(-1, 2)
    lengths_mm = _compute_sizes_mm(geometry, observations).max(axis=1)
    radii_mm = np.maximum(MARKER_RADIUS_RATIO * lengths_mm, MIN_MARKER_RADIUS_MM)
    return np.column_stack([geometry.to_aligned(plate_mm), radii_mm])


def find_observation_at(
    geometry: Geometry, observations: Sequence[Observation], aligned_mm: PointMm
) -> int | None:
    """Return the index of the nearest observation whose marker contains `aligned_mm`, if there is one."""
    circles = compute_marker_circles(geometry, observations)
    offsets_mm = np.abs(circles[:, :2] - aligned_mm)
    distances_mm = np.linalg.norm(offsets_mm, axis=1)
    is_near_box = (offsets_mm <= _compute_sizes_mm(geometry, observations) / 2 + MAX_TAP_ERROR_MM).all(axis=1)
    is_withdrawn = np.array([insect.is_withdrawn for insect in observations], bool)
    indices = np.flatnonzero((distances_mm <= circles[:, 2]) & is_near_box & ~is_withdrawn)
    return int(indices[distances_mm[indices].argmin()]) if len(indices) else None


def build_manual_observation(
    geometry: Geometry, frame: FrameRecord, frame_index: int, aligned_mm: PointMm, label: str
) -> Observation:
    """Return an observation at `aligned_mm`. Raise LocalizedError if that is outside `frame`."""
    point_box_mm = np.tile(aligned_mm, 2)
    bounds_mm = geometry.get_frame_bounds((frame.x_mm, frame.z_mm))
    # Negated, so that NaN is rejected too.
    if not compute_clearance(point_box_mm, bounds_mm) >= 0:
        raise LocalizedError("Tap a place that the sweep shows.")
    x_mm, z_mm = geometry.to_plate(point_box_mm[:2]).round(2).tolist()
    box_mm = translate_boxes(pad_boxes(point_box_mm, MANUAL_BOX_SIDE_MM / 2), -bounds_mm[:2])
    left_px, top_px, right_px, bottom_px = (box_mm * geometry.px_per_mm).round().astype(int).tolist()
    return Observation(
        x_mm, z_mm, label, 0.0, frame_index, left_px, top_px, right_px, bottom_px, is_manual=True
    )


def _compute_sizes_mm(geometry: Geometry, observations: Sequence[Observation]) -> Floats:
    boxes_px = np.array([insect.box_px for insect in observations]).reshape(-1, 4)
    return get_box_sizes(boxes_px) / geometry.px_per_mm
