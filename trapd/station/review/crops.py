"""Loads stored frames, and extracts insect crops from them."""

from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from sqlite3 import Connection

import numpy as np

from trapd.core.crop_layout import CropLayout
from trapd.core.geometry import Geometry
from trapd.core.records import KEYS_PER_SWEEP, Crop, Observation
from trapd.station.db import reviews, sweeps
from trapd.station.db.database import Database
from trapd.utils.arrays import ImageArray
from trapd.vision.image_io import ImageDecodeError, read_image
from trapd.vision.insect_crops import cut_crop, measure_crop

MAX_CACHED_PIXELS = 12_000_000


class CropProvider:
    def __init__(self, database: Database, geometry: Geometry) -> None:
        """`geometry` is the current camera's. It only determines how many decoded frames are cached."""
        self._database = database
        cached_frame_count = max(MAX_CACHED_PIXELS // (geometry.width_px * geometry.height_px), 1)
        self._read_image = lru_cache(cached_frame_count)(read_image)

    def resolve_image_path(self, image_path: str | None) -> Path | None:
        """Return the file for a frame's stored `image_path`, or None if it was evicted or never saved."""
        if not image_path:
            return None
        path = self._database.state_dir / image_path
        return path if path.is_file() else None

    def get_frame_path(self, sweep_id: str, frame_index: int) -> Path | None:
        with self._database.read_snapshot() as connection:
            return self.resolve_image_path(sweeps.get_image_path(connection, sweep_id, frame_index))

    def load_image(self, image_path: str | None) -> ImageArray | None:
        """Return the decoded frame, or None if it is missing or corrupt."""
        if not image_path:
            return None
        try:
            return self._read_image(self._database.state_dir / image_path)
        except ImageDecodeError:
            return None

    def get_crop(self, key: int) -> Crop | None:
        """Return an observation's crop, or None if its frame was evicted before it was reviewed."""
        with self._database.read_snapshot() as connection:
            return self.read_crop(connection, key)

    def get_crop_layouts(self, keys: Iterable[int]) -> list[CropLayout]:
        with self._database.read_snapshot() as connection:
            return [read_crop_layout(connection, key) for key in keys]

    def read_crop(self, connection: Connection, key: int) -> Crop | None:
        """Like `get_crop`, in the caller's snapshot."""
        sweep_number, index = divmod(key, KEYS_PER_SWEEP)
        observation = sweeps.load_observation(connection, sweep_number, index)
        if not observation or observation.is_withdrawn:
            return None
        return reviews.load_crop(connection, key) or self.extract_crop(connection, sweep_number, observation)

    def extract_crop(
        self, connection: Connection, sweep_number: int, observation: Observation
    ) -> Crop | None:
        """Return a square crop around `observation`, or None if its frame is unavailable."""
        sweep = sweeps.find_sweep_by_number(connection, sweep_number)
        if not sweep:
            return None
        image = self.load_image(sweeps.get_image_path(connection, sweep.id, observation.frame_index))
        if image is None:
            return None
        px_per_mm = sweeps.load_geometry(connection, sweep_number).px_per_mm
        return cut_crop(image, np.array(observation.box_px), px_per_mm)


def read_crop_layout(connection: Connection, key: int) -> CropLayout:
    """Return the layout of a stored observation's crop."""
    sweep_number, index = divmod(key, KEYS_PER_SWEEP)
    observation = sweeps.load_observation(connection, sweep_number, index)
    if observation is None:
        raise KeyError(f"there is no observation with key {key}")
    return measure_crop(
        np.array(observation.box_px), sweeps.load_geometry(connection, sweep_number).px_per_mm
    )
