"""Synthetic plates, and the textures and marks that plates have: cloth, mesh, grids, print, dirt, drops."""

import string
from collections.abc import Callable

import cv2
import numpy as np
from numpy.random import Generator

from trapd.utils.arrays import Floats, ImageArray
from trapd_training.sampling import choose_item, draw_log_uniform

# Blue, green and red of the plates and cards in use.
PLATE_COLORS = ((20, 200, 225), (70, 190, 200), (190, 120, 50), (70, 150, 80), (130, 165, 190))
_CHARACTERS = np.array(list(string.ascii_letters + 3 * string.digits))


def render_plain_plate(side_px: int, rng: Generator) -> ImageArray:
    """Return a clean, light gray plate."""
    levels = rng.uniform(110, 245) * rng.normal(1, 0.025, (3, 3, 1)) * rng.normal(1, 0.03, 3)
    return cv2.resize(levels.clip(0, 255).astype(np.uint8), (side_px, side_px))


def recolor_plate(image: ImageArray, rng: Generator) -> ImageArray:
    """Return an empty background as a colored or a dark plate."""
    if rng.random() < 0.5:
        color = np.array(choose_item(PLATE_COLORS, rng)) * rng.normal(1, 0.1, 3)
    else:
        color = draw_log_uniform(14, 90, rng) * rng.normal(1, 0.08, 3)
    return cv2.transform(image, np.diag(color / (np.array(cv2.mean(image)[:3]) + 10)))


def add_plate_marks(image: ImageArray, px_per_mm: float, rng: Generator) -> None:
    """Draw one or two kinds of mark on `image`, in place."""
    mark_count = 2 if rng.random() < 0.3 else 1
    for _ in range(mark_count):
        choose_item(_MARKS, rng)(image, px_per_mm, rng)


def draw_grid(image: ImageArray, px_per_mm: float, rng: Generator) -> None:
    period_px = draw_log_uniform(4, 30, rng) * px_per_mm
    width_px = draw_log_uniform(0.08, 0.6, rng) * px_per_mm
    _blend_ink(image, _render_lattice(len(image), period_px, width_px, rng), rng.uniform(0.15, 0.9), rng)


def _draw_mesh(image: ImageArray, px_per_mm: float, rng: Generator) -> None:
    period_px = max(draw_log_uniform(0.5, 2.5, rng) * px_per_mm, 3)
    lattice = _render_lattice(len(image), period_px, rng.uniform(0.15, 0.4) * period_px, rng)
    _blend_ink(image, lattice, rng.uniform(0.1, 0.6), rng)


def _draw_cloth(image: ImageArray, px_per_mm: float, rng: Generator) -> None:
    thread_count = max(round(len(image) / px_per_mm / rng.uniform(0.12, 0.45)), 2)
    warp, weft = rng.random((2, thread_count), np.float32)
    weave = 0.3 * (warp + weft[:, None]) + 0.4 * rng.random((thread_count, thread_count), np.float32)
    coverage = cv2.resize((255 * weave).astype(np.uint8), image.shape[1::-1])
    _blend_ink(image, coverage, rng.uniform(0.1, 0.5), rng)


def _draw_print(image: ImageArray, px_per_mm: float, rng: Generator) -> None:
    coverage = np.zeros(image.shape[:2], np.uint8)
    height_px = draw_log_uniform(1.5, 8, rng) * px_per_mm
    for _ in range(rng.integers(1, 4)):
        text = "".join(rng.choice(_CHARACTERS, rng.integers(1, 10)))
        origin = rng.integers(-len(image) // 4, len(image), 2).tolist()
        thickness_px = max(round(height_px * rng.uniform(0.05, 0.16)), 1)
        cv2.putText(
            coverage, text, origin, int(rng.integers(5)), height_px / 22, [255], thickness_px, cv2.LINE_AA
        )
    _blend_ink(image, np.ascontiguousarray(np.rot90(coverage, rng.integers(4))), rng.uniform(0.4, 0.95), rng)


def _draw_dirt(image: ImageArray, px_per_mm: float, rng: Generator) -> None:
    """Draw dust, crumbs and fibers, or blurred stains."""
    coverage = np.zeros(image.shape[:2], np.uint8)
    is_stain = rng.random() < 0.35
    area_mm2 = (len(image) / px_per_mm) ** 2
    for _ in range(1 + rng.poisson(area_mm2 * (0.004 if is_stain else 0.02))):
        center = rng.uniform(0, len(image), 2)
        level = [int(rng.integers(100, 256))]
        if not is_stain and rng.random() < 0.15:
            steps = np.cumsum(rng.normal(0, 0.12, (8, 2)), axis=0) + rng.normal(0, 0.4, 2)
            fiber = (center + np.cumsum(steps, axis=0) * px_per_mm).astype(np.int32)
            cv2.polylines(coverage, [fiber], False, level, max(round(0.07 * px_per_mm), 1), cv2.LINE_AA)
            continue
        radius_mm = draw_log_uniform(0.6, 4, rng) if is_stain else draw_log_uniform(0.05, 0.5, rng)
        points = center + rng.normal(0, 0.6, (7, 2)) * rng.uniform(0.5, 1.3, 2) * radius_mm * px_per_mm
        cv2.fillConvexPoly(coverage, cv2.convexHull(points.astype(np.int32)), level, cv2.LINE_AA)
    kernel_px = 1 + round(px_per_mm * (rng.uniform(0.8, 2.5) if is_stain else rng.uniform(0, 0.15)))
    blurred = cv2.blur(cv2.blur(coverage, (kernel_px, kernel_px)), (kernel_px, kernel_px))
    _blend_ink(image, blurred, rng.uniform(0.15, 0.6) if is_stain else rng.uniform(0.4, 0.9), rng)


def _draw_drops(image: ImageArray, px_per_mm: float, rng: Generator) -> None:
    """Draw water drops, each with a dark rim and a highlight."""
    rims, highlights = np.zeros((2, *image.shape[:2]), np.uint8)
    light_direction = rng.normal(0, 0.3, 2)
    for _ in range(1 + rng.poisson((len(image) / px_per_mm) ** 2 * 0.01)):
        center = rng.uniform(0, len(image), 2)
        radius_px = draw_log_uniform(0.4, 3, rng) * px_per_mm
        ellipse = (center.tolist(), (2 * radius_px * rng.uniform(0.7, 1.2, 2)).tolist(), rng.uniform(0, 180))
        cv2.ellipse(rims, ellipse, [int(rng.integers(0, 110))], cv2.FILLED, cv2.LINE_AA)
        cv2.ellipse(rims, ellipse, [255], max(round(radius_px * rng.uniform(0.08, 0.3)), 1), cv2.LINE_AA)
        spot = (center + light_direction * radius_px).astype(int).tolist()
        cv2.circle(highlights, spot, round(0.18 * radius_px), [230], cv2.FILLED, cv2.LINE_AA)
    _blend_color(image, cv2.blur(rims, (3, 3)), np.zeros(3), rng.uniform(0.2, 0.7))
    _blend_color(image, cv2.blur(highlights, (2, 2)), np.full(3, 255), rng.uniform(0.4, 1))


def _render_lattice(side_px: int, period_px: float, width_px: float, rng: Generator) -> ImageArray:
    """Return the coverage, from 0 to 255, of two perpendicular families of lines."""
    angle = rng.uniform(0, np.pi) if rng.random() < 0.5 else rng.normal(0, 0.01)
    coordinates = np.arange(side_px, dtype=np.float32) / np.float32(period_px)
    coverage = np.zeros((side_px, side_px), np.float32)
    for direction in (angle, angle + np.pi / 2):
        cosine, sine, phase = np.array([np.cos(direction), np.sin(direction), rng.random()], np.float32)
        position = (cosine * coordinates + phase) + sine * coordinates[:, None]
        distance_px = np.abs(position - np.round(position)) * np.float32(period_px)
        coverage = np.maximum(coverage, np.float32(width_px / 2 + 0.5) - distance_px)
    return cv2.convertScaleAbs(coverage, alpha=255)


def _blend_ink(image: ImageArray, coverage: ImageArray, opacity: float, rng: Generator) -> None:
    """Blend in a random color, which is usually dark on a light plate and light on a dark one."""
    is_dark_plate = max(cv2.mean(image)) < 90
    if rng.random() < (0.6 if is_dark_plate else 0.1):
        color = rng.uniform(90, 250) * rng.normal(1, 0.05, 3)
    elif rng.random() < 0.3:
        color = rng.uniform(0, 110, 3)
    else:
        color = rng.uniform(0, 50) * np.array([0.6, 0.9, 1.2])
    _blend_color(image, coverage, color, opacity)


def _blend_color(image: ImageArray, coverage: ImageArray, color: Floats, opacity: float) -> None:
    weights = coverage * np.float32(opacity / 255)
    ink = cv2.add(np.zeros_like(image), (*color.tolist(), 0))
    image[:] = cv2.blendLinear(ink, image, weights, 1 - weights)


_MARKS: tuple[Callable[[ImageArray, float, Generator], None], ...] = (
    draw_grid,
    _draw_mesh,
    _draw_cloth,
    _draw_print,
    _draw_dirt,
    _draw_dirt,
    _draw_drops,
)
