"""Transforms between image, plate and aligned coordinates.

*Plate* coordinates are the rig's: (x, z) in millimeters from home. The rig's position is the point of the
plate at the center of the frame. *Aligned* coordinates are the same plane rotated to the camera's axes, so
that the boxes of all frames are axis-aligned and can be compared exactly.
"""

import math
from dataclasses import dataclass

import numpy as np

from trapd.core.boxes import translate_boxes
from trapd.utils.arrays import Boxes, Floats

PointMm = tuple[float, float]


@dataclass(frozen=True)
class Geometry:
    """The camera's frame size, scale and orientation relative to the plate."""

    width_px: int
    height_px: int
    px_per_mm: float
    # The clockwise angle from the image's rightward direction to the plate's +X.
    rotation_deg: float = 0.0
    # Whether +Z is counterclockwise of +X in the image.
    mirrored: bool = False

    @property
    def frame_size_mm(self) -> Floats:
        size_mm: Floats = np.array([self.width_px, self.height_px]) / self.px_per_mm
        return size_mm

    @property
    def rotation_matrix(self) -> Floats:
        """The orthogonal matrix from plate to aligned coordinates. It includes the mirroring."""
        cos = math.cos(math.radians(self.rotation_deg))
        sin = math.sin(math.radians(self.rotation_deg))
        matrix: Floats = np.array([[cos, -sin], [sin, cos]]) * [1, -1 if self.mirrored else 1]
        return matrix

    def to_aligned(self, plate_xz_mm: Floats | PointMm) -> Floats:
        aligned_mm: Floats = np.asarray(plate_xz_mm) @ self.rotation_matrix.T
        return aligned_mm

    def to_plate(self, aligned_mm: Floats) -> Floats:
        plate_xz_mm: Floats = aligned_mm @ self.rotation_matrix
        return plate_xz_mm

    def to_aligned_boxes(self, boxes_px: Boxes, stop_mm: PointMm) -> Boxes:
        """Convert boxes in the frame taken at `stop_mm` to aligned millimeters."""
        return translate_boxes(boxes_px / self.px_per_mm, self.get_frame_bounds(stop_mm)[:2])

    def get_frame_bounds(self, stop_mm: PointMm) -> Boxes:
        """Return the field of view at `stop_mm`, in aligned millimeters."""
        center_mm = self.to_aligned(stop_mm)
        return np.concatenate([center_mm - self.frame_size_mm / 2, center_mm + self.frame_size_mm / 2])

    def compute_margin_mm(self, cell_size_mm: Floats | PointMm) -> Floats:
        """Return the frame's size minus the aligned bounding box of a rectangle on the plate's axes."""
        margin_mm: Floats = self.frame_size_mm - np.asarray(cell_size_mm) @ np.abs(self.rotation_matrix).T
        return margin_mm
