"""Selects the stored frames on which a candidate model is compared with the active one."""

import math
import random
from collections.abc import Iterator
from itertools import chain, islice, product, zip_longest
from operator import attrgetter
from pathlib import Path
from sqlite3 import Connection
from typing import NamedTuple

import numpy as np

from trapd.adaptation.frame_comparison import ScaledImage
from trapd.station.db import sweeps
from trapd.station.db.database import Database
from trapd.vision.image_io import ImageDecodeError, read_image

MAX_NIGHT_COUNT = 5
MAX_SEARCHED_NIGHTS = 30
MAX_SEARCHED_SWEEPS = 50
MAX_TILE_COUNT = 40
# A larger frame is split, so that no step of the comparison is long.
MAX_TILE_SIDE_MM = 120
# An insect stays on a plate that is not emptied, so a second sweep would only repeat the evidence.
SWEEPS_PER_NIGHT = 1
SWEEPS_PER_EMPTIED_NIGHT = 8


class _StoredFrame(NamedTuple):
    path: Path
    px_per_mm: float


def iter_recent_frames(database: Database, is_plate_emptied: bool) -> Iterator[ScaledImage]:
    """Yield frames, or tiles of large ones, from the recent nights in turn. One frame is held at a time."""
    stored_frames = _list_frames(database, SWEEPS_PER_EMPTIED_NIGHT if is_plate_emptied else SWEEPS_PER_NIGHT)
    tiles_per_frame = math.ceil(MAX_TILE_COUNT / max(len(stored_frames), 1))
    tile_count = 0
    for path, px_per_mm in stored_frames:
        try:
            image = read_image(path)
        except ImageDecodeError:
            continue
        for tile in _split_into_tiles(ScaledImage(image, px_per_mm))[:tiles_per_frame]:
            yield tile
            tile_count += 1
            if tile_count == MAX_TILE_COUNT:
                return


def _list_frames(database: Database, sweeps_per_night: int) -> list[_StoredFrame]:
    """Return the frames of the recent nights that have any, in a seeded order that alternates nights."""
    with database.read_snapshot() as connection:
        nights = reversed(sweeps.list_swept_nights(connection)[-MAX_SEARCHED_NIGHTS:])
        night_frames = (
            _list_night_frames(connection, database.state_dir, night, sweeps_per_night) for night in nights
        )
        frames_by_night = list(islice(filter(None, night_frames), MAX_NIGHT_COUNT))
    return [frame for frame in chain.from_iterable(zip_longest(*frames_by_night)) if frame]


def _list_night_frames(
    connection: Connection, state_dir: Path, night: str, max_sweep_count: int
) -> list[_StoredFrame]:
    """Return the frames of the sweeps with the most insects, among those whose images still exist."""
    numbers_by_id = {sweep.id: sweep.number for sweep in sweeps.list_night_sweeps(connection, night)}
    listings = sweeps.list_recent_sweeps(connection, night, MAX_SEARCHED_SWEEPS)
    frames = []
    sweep_count = 0
    for listing in sorted(listings, key=attrgetter("insect_count"), reverse=True):
        px_per_mm = sweeps.load_geometry(connection, numbers_by_id[listing.id]).px_per_mm
        sweep_frames = [
            _StoredFrame(state_dir / frame.image_path, px_per_mm)
            for frame in sweeps.list_frames(connection, listing.id)
            if frame.image_path and (state_dir / frame.image_path).is_file()
        ]
        if sweep_frames:
            frames += sweep_frames
            sweep_count += 1
        if sweep_count == max_sweep_count:
            break
    return random.Random(0).sample(frames, len(frames))


def _split_into_tiles(frame: ScaledImage) -> list[ScaledImage]:
    """Return equal tiles, in a seeded order."""
    spans = []
    for length_px in frame.image.shape[:2]:
        span_count = math.ceil(length_px / frame.px_per_mm / MAX_TILE_SIDE_MM)
        edges_px = np.linspace(0, length_px, span_count + 1, dtype=int).tolist()
        spans.append(list(map(slice, edges_px, edges_px[1:])))
    tiles = [ScaledImage(frame.image[rows, columns], frame.px_per_mm) for rows, columns in product(*spans)]
    return random.Random(0).sample(tiles, len(tiles))
