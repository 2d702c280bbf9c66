"""Generates a seeded plate of procedurally drawn insects with known counts. The starter never saw these."""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.random import Generator

from trapd.utils.arrays import Floats, ImageArray
from trapd.vision.transforms import resize_image

PX_PER_MM = 10
SPRITE_MM = 7.0
SPRITE_PX_PER_MM = 40
MIN_SPACING_MM = 5.5
DEFAULT_SIZE_MM = (220, 150)
# Counts are for a plate of REFERENCE_AREA_MM2, and scale with the area.
REFERENCE_AREA_MM2 = 220 * 150
INSECT_COUNTS = {
    "brown": 24,
    "white_backed": 30,
    "small_brown": 12,
    "other_planthopper": 6,
    "other_insect": 28,
}
DUST_SPECK_COUNT = 150

# The transmittance of a body part in blue, green and red.
Tint = tuple[float, float, float]
SPOT_TINT: Tint = (0.35, 0.4, 0.45)
EYE_TINT: Tint = (0.1, 0.12, 0.18)


@dataclass(frozen=True)
class SimulatedPlate:
    """The scene under the simulated camera: a generated image or a real one."""

    image: ImageArray
    px_per_mm: float
    # The ground truth, if known. `positions_mm` lists the insects in the label order of `true_counts`.
    true_counts: dict[str, int] | None = None
    positions_mm: Floats | None = None

    @property
    def size_mm(self) -> Floats:
        size_mm: Floats = np.array(self.image.shape[1::-1]) / self.px_per_mm
        return size_mm


@dataclass(frozen=True)
class PlanthopperShape:
    length_mm: float
    width_mm: float
    # Fractions of the length: where the thorax and the abdomen end, and the size of a spot on the wing.
    thorax_fraction: float
    body_fraction: float
    spot_fraction: float
    # Fractions of the width. Legs on one side and an offset wing give a lateral view.
    wing_width: float
    wing_offset: float
    leg_reach: float
    thorax_tint: Tint
    abdomen_tint: Tint
    wing_tint: Tint


# Tuned so that the starter bundle classifies them correctly. They test the station, not the model.
PLANTHOPPER_SHAPES = {
    "brown": PlanthopperShape(
        length_mm=4.39,
        width_mm=1.31,
        thorax_fraction=0.43,
        body_fraction=0.7,
        spot_fraction=0.29,
        wing_width=1.12,
        wing_offset=-0.06,
        leg_reach=0.85,
        thorax_tint=(0.13, 0.16, 0.26),
        abdomen_tint=(0.14, 0.32, 0.77),
        wing_tint=(0.5, 0.9, 0.93),
    ),
    "white_backed": PlanthopperShape(
        length_mm=4.28,
        width_mm=0.81,
        thorax_fraction=0.28,
        body_fraction=0.66,
        spot_fraction=0.29,
        wing_width=1.21,
        wing_offset=-0.01,
        leg_reach=0.64,
        thorax_tint=(0.05, 0.19, 0.33),
        abdomen_tint=(0.31, 0.5, 0.52),
        wing_tint=(0.69, 0.79, 0.79),
    ),
    "small_brown": PlanthopperShape(
        length_mm=3.94,
        width_mm=1.07,
        thorax_fraction=0.31,
        body_fraction=0.65,
        spot_fraction=0.07,
        wing_width=0.88,
        wing_offset=0.12,
        leg_reach=0.32,
        thorax_tint=(0.21, 0.45, 0.66),
        abdomen_tint=(0.63, 0.71, 0.83),
        wing_tint=(0.58, 0.69, 0.82),
    ),
    "other_planthopper": PlanthopperShape(
        length_mm=4.64,
        width_mm=1.35,
        thorax_fraction=0.39,
        body_fraction=0.6,
        spot_fraction=0.1,
        wing_width=0.89,
        wing_offset=-0.04,
        leg_reach=0.42,
        thorax_tint=(0.11, 0.17, 0.27),
        abdomen_tint=(0.35, 0.5, 0.85),
        wing_tint=(0.78, 0.79, 0.82),
    ),
}


def generate_plate(seed: int = 0, size_mm: tuple[int, int] = DEFAULT_SIZE_MM) -> SimulatedPlate:
    rng = np.random.default_rng(seed)
    area_ratio = size_mm[0] * size_mm[1] / REFERENCE_AREA_MM2
    image = draw_background(size_mm, rng)
    true_counts = {label: round(count * area_ratio) for label, count in INSECT_COUNTS.items()}
    labels = [label for label, count in true_counts.items() for _ in range(count)]
    positions_mm = _sample_positions_mm(len(labels), size_mm, rng)
    for label, position_mm in zip(labels, positions_mm, strict=True):
        paste_sprite(image, draw_sprite(label, rng), position_mm)
    return SimulatedPlate(image, PX_PER_MM, true_counts, positions_mm)


def draw_background(size_mm: tuple[int, int], rng: Generator) -> ImageArray:
    speck_count = round(DUST_SPECK_COUNT * size_mm[0] * size_mm[1] / REFERENCE_AREA_MM2)
    illumination = np.array([186, 190, 191]) * rng.normal(1, 0.015, (4, 5, 1))
    image = resize_image(illumination.astype(np.uint8), (size_mm[0] * PX_PER_MM, size_mm[1] * PX_PER_MM))
    for x, y in rng.integers(0, image.shape[1::-1], (speck_count, 2)).tolist():
        cv2.circle(image, (x, y), 1, [int(rng.integers(110, 170))] * 3, cv2.FILLED, cv2.LINE_AA)
    return image


def _sample_positions_mm(count: int, size_mm: tuple[int, int], rng: Generator) -> Floats:
    """Return `count` positions more than `MIN_SPACING_MM` apart, by rejection sampling."""
    positions_mm = np.empty((0, 2))
    while len(positions_mm) < count:
        candidate_mm = rng.uniform(SPRITE_MM / 2, np.subtract(size_mm, SPRITE_MM / 2))
        if (np.linalg.norm(positions_mm - candidate_mm, axis=1) > MIN_SPACING_MM).all():
            positions_mm = np.vstack([positions_mm, candidate_mm])
    return positions_mm


def draw_sprite(label: str, rng: Generator) -> ImageArray:
    """Return the transmittance of one insect, in a random pose, at the plate's scale."""
    if label in PLANTHOPPER_SHAPES:
        sprite = _draw_planthopper(PLANTHOPPER_SHAPES[label], rng)
    else:
        sprite = _draw_other_insect(rng)
    sprite = sprite[:: rng.choice([-1, 1])]
    sprite_px = len(sprite)
    rotation = cv2.getRotationMatrix2D((sprite_px / 2, sprite_px / 2), rng.uniform(0, 360), 1)
    rotated = cv2.warpAffine(sprite, rotation, (sprite_px, sprite_px), borderValue=(255, 255, 255))
    side_px = round(SPRITE_MM * PX_PER_MM)
    return resize_image(rotated, (side_px, side_px))


def paste_sprite(image: ImageArray, sprite: ImageArray, position_mm: Floats) -> None:
    """Blend `sprite` into `image` by multiplication. It must lie within the image."""
    left, top = ((position_mm - SPRITE_MM / 2) * PX_PER_MM).astype(int)
    region = image[top : top + len(sprite), left : left + len(sprite)]
    region[:] = cv2.multiply(region, sprite, scale=1 / 255)


class _SpriteCanvas:
    """Takes coordinates in millimeters from the sprite's center, with the head toward -x."""

    def __init__(self) -> None:
        side_px = round(SPRITE_MM * SPRITE_PX_PER_MM)
        self.image: ImageArray = np.full((side_px, side_px, 3), 255, np.uint8)

    def fill_polygon(self, points_mm: Floats, tint: Tint) -> None:
        cv2.fillPoly(self.image, [_to_sprite_px(points_mm)], _to_color(tint), cv2.LINE_AA)

    def draw_polyline(self, points_mm: Floats, tint: Tint, width_mm: float) -> None:
        width_px = max(1, round(width_mm * SPRITE_PX_PER_MM))
        cv2.polylines(self.image, [_to_sprite_px(points_mm)], False, _to_color(tint), width_px, cv2.LINE_AA)


def _to_sprite_px(points_mm: Floats) -> ImageArray:
    return np.round((points_mm + SPRITE_MM / 2) * SPRITE_PX_PER_MM).astype(np.int32)


def _to_color(tint: Tint) -> list[float]:
    return [255 * transmittance for transmittance in tint]


def _scale_tint(tint: Tint, factor: float) -> Tint:
    blue, green, red = (min(transmittance * factor, 1) for transmittance in tint)
    return blue, green, red


def _build_oval(
    start: tuple[float, float], end: tuple[float, float], width_mm: float, taper: float = 0
) -> Floats:
    """Return the outline of an oval from `start` to `end`. A positive `taper` narrows it toward `end`."""
    angles = np.linspace(0, 2 * np.pi, 40)[:, None]
    major_axis = np.subtract(end, start)
    normal = np.array([-major_axis[1], major_axis[0]]) / np.linalg.norm(major_axis)
    half_widths = np.sin(angles) * (1 + taper * np.cos(angles)) * width_mm / 2
    outline: Floats = start + major_axis * (1 - np.cos(angles)) / 2 + normal * half_widths
    return outline


def _draw_planthopper(shape: PlanthopperShape, rng: Generator) -> ImageArray:
    length, width = np.array([shape.length_mm, shape.width_mm]) * rng.uniform(0.97, 1.03)
    head_x = -length / 2
    thorax_end_x = head_x + shape.thorax_fraction * length

    canvas = _SpriteCanvas()
    for hip_x in head_x + length * np.array([0.15, 0.25, 0.35]):
        knee = (hip_x + rng.uniform(0.15, 0.3), shape.leg_reach * width)
        foot = (knee[0] + rng.uniform(0.35, 0.55), 0.85 * knee[1])
        canvas.draw_polyline(np.array([(hip_x, 0), knee, foot]), _scale_tint(shape.abdomen_tint, 1.2), 0.09)
    abdomen_x = (head_x + 0.15 * length, head_x + shape.body_fraction * length)
    abdomen = _build_oval((abdomen_x[0], 0), (abdomen_x[1], 0), 0.9 * width, taper=0.25)
    canvas.fill_polygon(abdomen, shape.abdomen_tint)
    for x in np.linspace(*abdomen_x, 8)[2:-1]:
        segment = np.array([(x, -0.25 * width), (x, 0.25 * width)])
        canvas.draw_polyline(segment, _scale_tint(shape.abdomen_tint, 0.65), 0.08)

    wing_canvas = _SpriteCanvas()
    wing_root = (head_x + 0.15 * length, 0)
    wing_tip = (length / 2, shape.wing_offset * width)
    wing = _build_oval(wing_root, wing_tip, shape.wing_width * width, taper=-0.15)
    wing_canvas.fill_polygon(wing, shape.wing_tint)
    wing_canvas.draw_polyline(wing, _scale_tint(shape.wing_tint, 0.75), 0.03)
    for vein_end in wing[12:29:3]:
        wing_canvas.draw_polyline(np.array([wing_root, vein_end]), _scale_tint(shape.wing_tint, 0.7), 0.02)
    spot_end = (length * (0.1 + shape.spot_fraction), 0.6 * wing_tip[1])
    wing_canvas.fill_polygon(_build_oval((0.1 * length, spot_end[1]), spot_end, 0.25 * width), SPOT_TINT)
    canvas.image = cv2.multiply(canvas.image, wing_canvas.image, scale=1 / 255)

    canvas.fill_polygon(_build_oval((head_x, 0), (thorax_end_x, 0), 0.85 * width, -0.2), shape.thorax_tint)
    for eye_y in (-0.22 * width, 0.22 * width):
        canvas.fill_polygon(_build_oval((head_x + 0.05, eye_y), (head_x + 0.4, eye_y), 0.25), EYE_TINT)
    return canvas.image


def _draw_other_insect(rng: Generator) -> ImageArray:
    """Draw a long-legged midge or an oval beetle."""
    canvas = _SpriteCanvas()
    is_midge = rng.random() < 0.6
    if is_midge:
        half_length = rng.uniform(1.1, 1.6)
        body_width = 0.3 * half_length
        body_tint = (0.25, 0.32, 0.34)
    else:
        half_length = rng.uniform(0.9, 1.2)
        body_width = 1.2 * half_length
        body_tint = (0.05, 0.1, rng.uniform(0.1, 0.35))
    for side in (-1, 1):
        if is_midge:
            wing_tip = (0.2 * half_length, side * half_length)
            wing = _build_oval((-0.3 * half_length, 0), wing_tip, 0.3 * half_length, taper=-0.2)
            canvas.fill_polygon(wing, (0.82, 0.84, 0.85))
        for slant in (-0.8, 0.05, 0.8):
            knee = np.array([slant * 0.6, side * 0.8]) * half_length + rng.normal(0, 0.1, 2)
            foot = knee + np.array([slant, side * 0.5]) * 0.4 * half_length
            canvas.draw_polyline(np.array([(0, 0), knee, foot]), body_tint, 0.08)
    canvas.fill_polygon(_build_oval((-0.7 * half_length, 0), (half_length, 0), body_width), body_tint)
    head = _build_oval((-half_length, 0), (-0.5 * half_length, 0), 0.42 * half_length)
    canvas.fill_polygon(head, _scale_tint(body_tint, 0.6))
    return canvas.image
