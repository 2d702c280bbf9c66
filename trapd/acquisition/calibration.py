"""Finds the focus position, and measures the camera's geometry from image motion as the rig moves."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import cv2
import numpy as np

from trapd.acquisition.cameras.worker import CameraWorker
from trapd.acquisition.capture import capture_after_dwell
from trapd.acquisition.rig_source import prepare_rig
from trapd.config.station import CameraConfig, PlateConfig
from trapd.core.geometry import Geometry
from trapd.errors import TrapdError
from trapd.utils.arrays import Floats, ImageArray
from trapd.vision.frame_quality import check_frame, measure_sharpness
from trapd_bridge.config import RigConfig
from trapd_bridge.rig import Rig

# Each position is approached from the same side over this distance, so that backlash cancels.
APPROACH_DISTANCE_MM = 2.0
# Small enough for any lens. The coarse scale that it gives sets the offset of the fine measurement.
COARSE_OFFSET_MM = 0.5
FINE_OFFSET_FRAME_FRACTION = 0.18
MIN_COARSE_PX_PER_MM = 1.0
FOCUS_GRID_SIZE = 9
FOCUS_TOLERANCE_MM = 0.25
MAX_ANISOTROPY = 0.02
MAX_DWELL_S = 1.5
MIN_CORRELATION = 0.6

CaptureFunction = Callable[[Mapping[str, float]], ImageArray]


@dataclass(frozen=True)
class Calibration:
    geometry: Geometry
    # None if the Y axis has no motor.
    focus_mm: float | None


def calibrate_camera(
    rig: Rig,
    rig_config: RigConfig,
    camera_config: CameraConfig,
    plate_config: PlateConfig,
    dwell_s: float,
    report_progress: Callable[[str], None],
) -> Calibration:
    """Measure focus and geometry at the center of the plate, where a textured target must lie."""
    center_mm = {
        "x": plate_config.x_mm + plate_config.width_mm / 2,
        "z": plate_config.z_mm + plate_config.height_mm / 2,
    }
    report_progress("Homing, and waiting for the lamp")
    prepare_rig(rig, rig_config.lamp)
    with CameraWorker(camera_config, rig.wait) as camera:

        def capture_at(position_mm: Mapping[str, float]) -> ImageArray:
            rig.move_to({axis: max(mm - APPROACH_DISTANCE_MM, 0) for axis, mm in position_mm.items()})
            rig.move_to(position_mm)
            return capture_after_dwell(rig, camera, min(dwell_s, MAX_DWELL_S))

        rig.move_to(center_mm)
        focus_mm = None
        if rig_config.axes.y.motorized:
            report_progress("Finding focus")
            focus_mm = _find_focus_mm(capture_at, rig_config.axes.y.travel_mm, camera_config.px_per_mm)
            # A sweep approaches the focus position from home too.
            rig.move_to({"y": 0})
            rig.move_to({"y": focus_mm})
        report_progress("Measuring scale and angle")
        geometry = _measure_geometry(capture_at, center_mm, camera_config.geometry)
    return Calibration(geometry, focus_mm)


def _find_focus_mm(capture_at: CaptureFunction, travel_mm: float, px_per_mm: float) -> float:
    """Return the Y position of maximum sharpness, by coarse-to-fine grid search."""
    low_mm = 0.0
    high_mm = travel_mm
    while True:
        positions_mm, step_mm = np.linspace(low_mm, high_mm, FOCUS_GRID_SIZE, retstep=True)
        scores = [measure_sharpness(capture_at({"y": float(y_mm)}), px_per_mm) for y_mm in positions_mm]
        best_mm = float(positions_mm[np.argmax(scores)])
        if step_mm <= 2 * FOCUS_TOLERANCE_MM:
            return round(best_mm, 2)
        low_mm = max(best_mm - float(step_mm), 0)
        high_mm = min(best_mm + float(step_mm), travel_mm)


def _measure_geometry(
    capture_at: CaptureFunction, center_mm: dict[str, float], nominal: Geometry
) -> Geometry:
    reference = capture_at(center_mm)

    def measure_translation_px(axis: str, offset_mm: float) -> Floats:
        return estimate_translation_px(reference, capture_at(center_mm | {axis: center_mm[axis] + offset_mm}))

    def measure_px_per_mm(axis: str, offset_mm: float) -> Floats:
        """Return the axis's direction in the image, by central difference. The image moves against it."""
        backward_px = measure_translation_px(axis, -offset_mm)
        forward_px = measure_translation_px(axis, offset_mm)
        return (backward_px - forward_px) / (2 * offset_mm)

    coarse_px_per_mm = float(np.linalg.norm(measure_px_per_mm("x", COARSE_OFFSET_MM)))
    if coarse_px_per_mm < MIN_COARSE_PX_PER_MM:
        raise TrapdError(
            f"The image moves {coarse_px_per_mm:.2f} px per mm of X travel; expected at least "
            f"{MIN_COARSE_PX_PER_MM:g}. Check [axes.x] channel and the axis's coupling."
        )
    check_frame(reference, coarse_px_per_mm)
    fine_offset_mm = FINE_OFFSET_FRAME_FRACTION * min(nominal.width_px, nominal.height_px) / coarse_px_per_mm
    return fit_geometry(np.column_stack([measure_px_per_mm(axis, fine_offset_mm) for axis in "xz"]), nominal)


def fit_geometry(px_per_plate_mm: Floats, nominal: Geometry) -> Geometry:
    """Return the scale, rotation and mirroring closest to a 2×2 matrix, by polar decomposition.

    The columns of `px_per_plate_mm` are the image directions of the X and Z axes.
    """
    left_vectors, singular_values, right_vectors = np.linalg.svd(px_per_plate_mm)
    if singular_values[1] < (1 - MAX_ANISOTROPY) * singular_values[0]:
        x_px_per_mm, z_px_per_mm = np.linalg.norm(px_per_plate_mm, axis=0)
        raise TrapdError(
            f"X measures {x_px_per_mm:.2f} px/mm and Z {z_px_per_mm:.2f} px/mm; the axes must be "
            f"perpendicular and agree within {MAX_ANISOTROPY:.0%}. Check each axis's pulses_per_mm with a "
            "ruler, that the camera faces the plate, and that the pattern does not repeat."
        )
    orthogonal = left_vectors @ right_vectors
    rotation_deg = math.degrees(math.atan2(orthogonal[1, 0], orthogonal[0, 0]))
    return replace(
        nominal,
        px_per_mm=round(float(singular_values.mean()), 4),
        # Adding 0.0 turns -0.0 into 0.0.
        rotation_deg=round(rotation_deg, 3) + 0.0,
        mirrored=bool(np.linalg.det(orthogonal) < 0),
    )


def estimate_translation_px(reference: ImageArray, moved: ImageArray) -> Floats:
    """Return the subpixel translation from `reference` to `moved`, by normalized cross-correlation.

    The search range is a quarter of the frame in each direction.
    """
    height, width = reference.shape[:2]
    left = width // 4
    top = height // 4
    template = _apply_band_pass(reference)[top : height - top, left : width - left]
    correlation = cv2.matchTemplate(_apply_band_pass(moved), template, cv2.TM_CCOEFF_NORMED)
    _, max_correlation, _, (x, y) = cv2.minMaxLoc(correlation)
    is_interior = 0 < x < correlation.shape[1] - 1 and 0 < y < correlation.shape[0] - 1
    if max_correlation < MIN_CORRELATION or not is_interior:
        raise TrapdError(
            f"The image cannot be tracked as the rig moves: the best match has correlation "
            f"{max_correlation:.2f} at ({x - left}, {y - top}) px; expected at least {MIN_CORRELATION:g} "
            f"within ({left}, {top}) px. Lay a printed page flat on the middle of the plate, check the lamp "
            "and the focus, and try again."
        )
    peak_x = x + _interpolate_peak(correlation[y, x - 1 : x + 2])
    peak_y = y + _interpolate_peak(correlation[y - 1 : y + 2, x])
    return np.array([peak_x - left, peak_y - top])


def _apply_band_pass(image: ImageArray) -> ImageArray:
    """Remove sensor noise and uneven lighting, which do not move with the plate (difference of Gaussians)."""
    gray = cv2.cvtColor(image, cv2.COLOR_BGR2GRAY).astype(np.float32)
    return cv2.subtract(cv2.GaussianBlur(gray, (0, 0), 1.2), cv2.GaussianBlur(gray, (0, 0), 10))


def _interpolate_peak(samples: ImageArray) -> float:
    """Return the vertex of the parabola through three samples, relative to the middle one."""
    before, middle, after = samples.tolist()
    return float((after - before) / max(2 * (2 * middle - before - after), 1e-9))
