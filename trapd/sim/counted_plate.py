"""Draws a synthetic plate that shows given counts, with the detections of a model that makes a few errors."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from trapd.core.detections import Detections
from trapd.sim.synthetic_plate import (
    INSECT_COUNTS,
    PX_PER_MM,
    SPRITE_MM,
    draw_background,
    draw_sprite,
    paste_sprite,
)
from trapd.utils.arrays import ImageArray

PLATE_SIZE_MM = (300, 210)
# Insects occupy the cells of a grid, each shifted by up to MAX_SHIFT_MM.
CELL_MM = 6.0
MAX_SHIFT_MM = 1.4
BOX_MM = 4.8
POSES_PER_LABEL = 12
ERROR_PROBABILITY = 0.06


class CountedPlate(NamedTuple):
    image: ImageArray
    px_per_mm: float
    detections: Detections


class PlateRenderer:
    """Reuses one background and a few poses of each label, since drawing them takes most of the time."""

    def __init__(self, seed: int) -> None:
        self._rng = np.random.default_rng(seed)
        self._background = draw_background(PLATE_SIZE_MM, self._rng)
        self._sprites = [
            [draw_sprite(label, self._rng) for _ in range(POSES_PER_LABEL)] for label in INSECT_COUNTS
        ]
        axes_mm = [np.arange(SPRITE_MM, side_mm - SPRITE_MM, CELL_MM) for side_mm in PLATE_SIZE_MM]
        self._cell_centers_mm = np.stack(np.meshgrid(*axes_mm), axis=-1).reshape(-1, 2)

    @property
    def capacity(self) -> int:
        return len(self._cell_centers_mm)

    def render_plate(self, counts: Mapping[str, int]) -> CountedPlate:
        """Return a plate whose detections have `counts`, which must not exceed `capacity` in all."""
        rng = self._rng
        labels = tuple(label for label, count in counts.items() for _ in range(count))
        positions_mm = rng.choice(self._cell_centers_mm, len(labels), replace=False)
        positions_mm += rng.uniform(-MAX_SHIFT_MM, MAX_SHIFT_MM, positions_mm.shape)
        is_error = rng.random(len(labels)) < ERROR_PROBABILITY
        image = self._background.copy()
        for label, position_mm, is_mislabeled in zip(labels, positions_mm, is_error, strict=True):
            label_index = rng.integers(len(self._sprites)) if is_mislabeled else [*INSECT_COUNTS].index(label)
            paste_sprite(image, self._sprites[label_index][rng.integers(POSES_PER_LABEL)], position_mm)
        boxes_px = np.hstack([positions_mm - BOX_MM / 2, positions_mm + BOX_MM / 2]) * PX_PER_MM
        scores = np.where(is_error, rng.uniform(0.4, 0.7, len(labels)), rng.uniform(0.6, 1, len(labels)))
        return CountedPlate(image, PX_PER_MM, Detections(boxes_px, labels, scores))
