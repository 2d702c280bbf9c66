"""Draws a frame with no pest: beetles and dust on a gray plate. No model is trained on it."""

from itertools import product

import cv2
import numpy as np
from numpy.random import Generator

from trapd.adaptation.frame_comparison import ScaledImage
from trapd.utils.arrays import ImageArray

PX_PER_MM = 10
CELL_PX = 90
COLUMN_COUNT = 6
ROW_COUNT = 5
BEETLE_COUNT = COLUMN_COUNT * ROW_COUNT
DUST_SPECK_COUNT = 40
LEG_COUNT = 6
# In blue, green and red. Its powers range from gray to dark brown.
_BROWN = np.array([0.45, 0.75, 1])


def draw_negative_control() -> ScaledImage:
    rng = np.random.default_rng(0)
    image = np.full((ROW_COUNT * CELL_PX, COLUMN_COUNT * CELL_PX, 3), 185, np.uint8)
    for x, y in rng.integers(0, image.shape[1::-1], (DUST_SPECK_COUNT, 2)).tolist():
        cv2.circle(image, (x, y), 1, (130, 130, 130), cv2.FILLED, cv2.LINE_AA)
    for column, row in product(range(COLUMN_COUNT), range(ROW_COUNT)):
        _draw_beetle(image, (column * CELL_PX + CELL_PX // 2, row * CELL_PX + CELL_PX // 2), rng)
    noisy = image + rng.normal(0, 6, (*image.shape[:2], 1))
    return ScaledImage(cv2.GaussianBlur(noisy.clip(0, 255).astype(np.uint8), (0, 0), 0.8), PX_PER_MM)


def _draw_beetle(image: ImageArray, center_px: tuple[int, int], rng: Generator) -> None:
    """Draw a body of about a planthopper's length, and at least twice its width."""
    half_length_px = rng.uniform(1.0, 2.2) * PX_PER_MM
    color = (_BROWN ** rng.uniform(0, 1.5) * rng.uniform(30, 130)).tolist()
    for angle in rng.uniform(0, 2 * np.pi, LEG_COUNT):
        foot_px = center_px + 1.4 * half_length_px * np.array([np.cos(angle), np.sin(angle)])
        cv2.line(image, center_px, foot_px.astype(int).tolist(), color, 1, cv2.LINE_AA)
    axes_px = (round(half_length_px), round(half_length_px * rng.uniform(0.6, 0.9)))
    cv2.ellipse(image, center_px, axes_px, rng.uniform(0, 180), 0, 360, color, cv2.FILLED, cv2.LINE_AA)
