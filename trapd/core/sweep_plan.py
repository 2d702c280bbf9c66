"""Plans the stops of a sweep."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from trapd.core.boxes import compute_clearance, get_box_centers, get_box_sizes
from trapd.core.geometry import Geometry, PointMm
from trapd.errors import TrapdError
from trapd.utils.arrays import Boxes, Floats

# The longest planthopper, with its wings and a margin of 1 mm.
MAX_INSECT_LENGTH_MM = 7.0
MAX_STOPS = 10_000
# Coverage is measured on a grid with this many points along each side of the plate.
COVERAGE_GRID_SIZE = 200
# The only stop of a station with no rig.
FIXED_STOP_MM: PointMm = (0.0, 0.0)
_EPSILON_MM = 1e-6


@dataclass(frozen=True)
class SweepPlan:
    geometry: Geometry
    plate_mm: Boxes
    stops: tuple[PointMm, ...]

    def compute_coverage(self, stops: Sequence[PointMm]) -> float:
        """Return the fraction of the plate's area that the frames at `stops` show."""
        if stops and np.array_equal(self.plate_mm, self.geometry.get_frame_bounds(stops[0])):
            return 1.0
        size = COVERAGE_GRID_SIZE
        unit_grid = (np.indices((size, size)).reshape(2, -1).T + 0.5) / size
        grid_mm = self.geometry.to_aligned(self.plate_mm[:2] + unit_grid * get_box_sizes(self.plate_mm))
        uncovered = np.tile(grid_mm, 2)
        for stop_mm in stops:
            clearance_mm = compute_clearance(uncovered, self.geometry.get_frame_bounds(stop_mm))
            uncovered = uncovered[clearance_mm < -_EPSILON_MM]
        return 1 - len(uncovered) / len(grid_mm)


def plan_sweep(geometry: Geometry, plate_mm: Boxes, step_mm: PointMm, sampling: bool = False) -> SweepPlan:
    """Return a serpentine grid, centered on the plate, with the fewest stops that cover it.

    With `sampling`, `step_mm` may leave gaps between frames.
    """
    overlap_mm = geometry.compute_margin_mm(step_mm)
    has_gaps = bool(overlap_mm.min() < -_EPSILON_MM)
    if has_gaps:
        _validate_gaps(geometry, step_mm, overlap_mm, sampling)
    cell_size_mm = np.array(step_mm) if has_gaps else _compute_covered_size_mm(geometry, step_mm)
    remaining_mm = get_box_sizes(plate_mm) - cell_size_mm
    column_count = _count_stops(remaining_mm[0], step_mm[0])
    row_count = _count_stops(remaining_mm[1], step_mm[1])
    if column_count * row_count > MAX_STOPS:
        raise TrapdError(
            f"A sweep would have {column_count} × {row_count} stops; the maximum is {MAX_STOPS} in total. "
            "Check the sizes under [plate] and [sweep]."
        )

    center_mm = get_box_centers(plate_mm)
    x_positions_mm = _compute_stop_positions_mm(center_mm[0], step_mm[0], column_count)
    z_positions_mm = _compute_stop_positions_mm(center_mm[1], step_mm[1], row_count)
    stops = tuple(
        (x_mm, z_mm)
        for row, z_mm in enumerate(z_positions_mm)
        for x_mm in (reversed(x_positions_mm) if row % 2 else x_positions_mm)
    )
    return SweepPlan(geometry, plate_mm, stops)


def plan_single_frame(geometry: Geometry) -> SweepPlan:
    """Return the plan of a station with no rig: one stop, whose frame is the plate."""
    geometry = replace(geometry, rotation_deg=0.0, mirrored=False)
    return SweepPlan(geometry, geometry.get_frame_bounds(FIXED_STOP_MM), (FIXED_STOP_MM,))


def compute_max_step_mm(geometry: Geometry) -> PointMm:
    """Return the largest integer steps for which every planthopper lies entirely within some frame."""
    frame_size_mm = geometry.frame_size_mm
    limit_mm = math.ceil(frame_size_mm.max())
    steps_mm: Floats = np.indices((limit_mm, limit_mm)).reshape(2, -1).T + 1.0
    steps_mm = steps_mm[geometry.compute_margin_mm(steps_mm).min(axis=1) >= MAX_INSECT_LENGTH_MM]
    if not len(steps_mm):
        raise TrapdError(
            f"A frame of {frame_size_mm[0]:.1f} × {frame_size_mm[1]:.1f} mm is too small for a sweep, which "
            f"needs {MAX_INSECT_LENGTH_MM:g} mm of overlap. Check [camera] px_per_mm, or use a wider lens."
        )
    x_mm, z_mm = steps_mm[steps_mm.prod(axis=1).argmax()].tolist()
    return x_mm, z_mm


def _validate_gaps(geometry: Geometry, step_mm: PointMm, overlap_mm: Floats, sampling: bool) -> None:
    if not sampling:
        x_mm, z_mm = compute_max_step_mm(geometry)
        raise TrapdError(
            f"Steps of {step_mm[0]:g} × {step_mm[1]:g} mm leave gaps between frames of "
            f"{geometry.frame_size_mm[0]:.0f} × {geometry.frame_size_mm[1]:.0f} mm. "
            f"Under [sweep], set step_x_mm = {x_mm:g} and step_z_mm = {z_mm:g}, "
            "or sampling = true to count only part of the plate."
        )
    min_gap_mm = -overlap_mm[overlap_mm < -_EPSILON_MM].max()
    if min_gap_mm < MAX_INSECT_LENGTH_MM:
        raise TrapdError(
            f"Steps of {step_mm[0]:g} × {step_mm[1]:g} mm leave a gap of {min_gap_mm:.2g} mm between frames. "
            f"An insect across a gap of under {MAX_INSECT_LENGTH_MM:g} mm would count twice. "
            "Under [sweep], make step_x_mm and step_z_mm longer, or short enough to leave no gap."
        )


def _count_stops(remaining_mm: float, step_mm: float) -> int:
    """Return the number of stops along an axis on which the first frame leaves `remaining_mm` uncovered."""
    return max(0, math.ceil(remaining_mm / step_mm - 1e-9)) + 1


def _compute_stop_positions_mm(center_mm: float, step_mm: float, stop_count: int) -> list[float]:
    offsets_mm = (np.arange(stop_count) - (stop_count - 1) / 2) * step_mm
    positions_mm: list[float] = (center_mm + offsets_mm).round(3).tolist()
    return positions_mm


def _compute_covered_size_mm(geometry: Geometry, step_mm: PointMm) -> Floats:
    """Return the size of a rectangle on the plate's axes that fits in a frame.

    It is `step_mm`, expanded as far as possible: first uniformly, then along X, then along Z.
    """
    size_mm = np.array(step_mm, float)
    for direction in np.array([[1, 1], [1, 0], [0, 1]]):
        margin_per_mm = np.abs(geometry.rotation_matrix) @ direction
        is_limiting = margin_per_mm > 1e-9
        max_expansion_mm = (
            geometry.compute_margin_mm(size_mm)[is_limiting] / margin_per_mm[is_limiting]
        ).min()
        size_mm += direction * max_expansion_mm
    return size_mm
