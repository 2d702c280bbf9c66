"""Combines the detections of a sweep's frames into the insects on the plate, and detects occlusion."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from trapd.core.boxes import contains_points, get_box_areas, get_box_centers
from trapd.core.detections import Detections
from trapd.core.geometry import PointMm
from trapd.core.merging import View, merge_views
from trapd.core.records import Observation
from trapd.core.registration import CELL_HASH_STRIDE
from trapd.core.sweep_plan import SweepPlan
from trapd.utils.arrays import Boxes, Floats, Indices

# A *cluster* is a mass of insects that the detector could not separate. Its area is measured on this grid.
CLUSTER_CELL_MM = 2.0
# A smaller area may be a moth's wing outside its box.
MIN_CLUSTER_AREA_MM2 = 100
CLUSTER_INSECTS_PER_MM2 = 0.2
# A cell of this size is *dense* if it has enough boxes, and they cover enough of it to occlude each other.
DENSITY_CELL_MM = 25.0
MIN_DENSE_BOX_COUNT = 12
DENSE_COVERAGE = 0.4
MAX_OCCLUDED_FRACTION = 0.1


@dataclass(frozen=True)
class SweepResult:
    """One row per insect, with the label and score from its most complete view."""

    plate_xz_mm: Floats
    aligned_boxes_mm: Boxes
    labels: tuple[str, ...]
    scores: Floats
    # The index of that view among the observed frames, and the box in that frame.
    frame_indices: Indices
    boxes_px: Boxes
    stops_planned: int
    stops_observed: int
    coverage: float
    is_occluded: bool

    @property
    def observations(self) -> tuple[Observation, ...]:
        """The rows, rounded for storage."""
        rows = zip(
            self.plate_xz_mm.astype(float).round(2).tolist(),
            self.labels,
            self.scores.astype(float).round(3).tolist(),
            self.frame_indices.tolist(),
            self.boxes_px.round().astype(int).tolist(),
            strict=True,
        )
        return tuple(
            Observation(x_mm, z_mm, label, score, frame_index, *box_px)
            for (x_mm, z_mm), label, score, frame_index, box_px in rows
        )


def build_sweep_result(
    plan: SweepPlan,
    detections_by_stop: Mapping[PointMm, Detections],
    cluster_points_px: Mapping[PointMm, Floats] | None = None,
) -> SweepResult:
    """Merge the frames' detections. `cluster_points_px` has, by stop, the points that lie in clusters."""
    geometry = plan.geometry
    views = [
        View(geometry.get_frame_bounds(stop_mm), geometry.to_aligned_boxes(detections.boxes_px, stop_mm))
        for stop_mm, detections in detections_by_stop.items()
    ]
    merged = merge_views(views)
    plate_xz_mm = geometry.to_plate(get_box_centers(merged.boxes_mm))
    # The outer frames also show the plate's rim and mount.
    is_on_plate = contains_points(plan.plate_mm, plate_xz_mm)
    best_indices = merged.best_indices[is_on_plate]
    aligned_boxes_mm = merged.boxes_mm[is_on_plate]

    frames = detections_by_stop.values()
    labels = [label for frame in frames for label in frame.labels]
    scores = np.concatenate([np.empty(0), *(frame.scores for frame in frames)])
    boxes_px = np.concatenate([np.empty((0, 4)), *(frame.boxes_px for frame in frames)])
    detection_counts = np.array([len(frame.labels) for frame in frames], np.intp)
    frame_indices = np.repeat(np.arange(len(frames)), detection_counts)
    return SweepResult(
        plate_xz_mm=plate_xz_mm[is_on_plate],
        aligned_boxes_mm=aligned_boxes_mm,
        labels=tuple(labels[index] for index in best_indices),
        scores=scores[best_indices],
        frame_indices=frame_indices[best_indices],
        boxes_px=boxes_px[best_indices],
        stops_planned=len(plan.stops),
        stops_observed=len(detections_by_stop),
        coverage=plan.compute_coverage(list(detections_by_stop)),
        is_occluded=detect_occlusion(aligned_boxes_mm, _project_onto_plate(plan, cluster_points_px or {})),
    )


def detect_occlusion(boxes_mm: Boxes, cluster_points_mm: Floats) -> bool:
    """Return whether over `MAX_OCCLUDED_FRACTION` of the insects are in dense cells or hidden in clusters.

    A single large moth is neither.
    """
    cells = _hash_nearest_cells(get_box_centers(boxes_mm), DENSITY_CELL_MM)
    _, cell_indices, box_counts = np.unique(cells, return_inverse=True, return_counts=True)
    coverages = np.bincount(cell_indices, get_box_areas(boxes_mm)) / DENSITY_CELL_MM**2
    dense_count = box_counts[(coverages > DENSE_COVERAGE) & (box_counts >= MIN_DENSE_BOX_COUNT)].sum()

    cluster_cells = np.unique(_hash_nearest_cells(cluster_points_mm, CLUSTER_CELL_MM))
    cluster_area_mm2 = len(cluster_cells) * CLUSTER_CELL_MM**2
    hidden_count = (
        cluster_area_mm2 * CLUSTER_INSECTS_PER_MM2 if cluster_area_mm2 >= MIN_CLUSTER_AREA_MM2 else 0
    )
    return bool(dense_count + hidden_count > MAX_OCCLUDED_FRACTION * len(boxes_mm))


def _project_onto_plate(plan: SweepPlan, points_px_by_stop: Mapping[PointMm, Floats]) -> Floats:
    """Convert points in frames to plate coordinates, and drop those outside the plate."""
    geometry = plan.geometry
    aligned_mm = [
        points_px / geometry.px_per_mm + geometry.get_frame_bounds(stop_mm)[:2]
        for stop_mm, points_px in points_px_by_stop.items()
    ]
    points_mm = geometry.to_plate(np.concatenate([np.empty((0, 2)), *aligned_mm]))
    return points_mm[contains_points(plan.plate_mm, points_mm)]


def _hash_nearest_cells(points_mm: Floats, cell_size_mm: float) -> Floats:
    hashes: Floats = np.round(points_mm / cell_size_mm) @ (CELL_HASH_STRIDE, 1)
    return hashes
