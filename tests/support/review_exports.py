"""Reviewed crops of synthetic insects, in an export or in an office's pool."""

from functools import cache

import numpy as np

from trapd.core.labels import BUILTIN_TAXONOMY
from trapd.core.records import Crop
from trapd.reports.coco_dataset import Capture, InsectLabel, StationInfo, create_dataset
from trapd.sim.synthetic_plate import PX_PER_MM, draw_background, draw_sprite, paste_sprite
from trapd.vision.image_io import encode_jpeg

BOX_MM = (4.0, 3.0)


@cache
def draw_crop(label, seed=0):
    """Return a crop of a synthetic insect, or of the bare plate if `label` is None."""
    rng = np.random.default_rng(seed)
    image = draw_background((8, 8), rng)
    if label:
        paste_sprite(image, draw_sprite(label, rng), np.array([4.0, 4.0]))
    return Crop(encode_jpeg(image), PX_PER_MM)


def write_export(directory, labels, station_ids=("north",), nights=("2027-07-01",), taxonomy=None):
    """Write an export with `labels` for each station and night. An unknown label gets a `brown` sprite."""
    with create_dataset(directory, {**BUILTIN_TAXONOMY, **(taxonomy or {})}) as writer:
        for station_id in station_ids:
            for night in nights:
                for index, label in enumerate(labels):
                    crop = draw_crop(
                        label if label in (None, *BUILTIN_TAXONOMY) else "brown", writer.counts.crop_count
                    )
                    capture = Capture(StationInfo(station_id), night, time_s=None)
                    writer.add_crop(capture, InsectLabel(f"{night}:{index}", label, "brown"), crop, BOX_MM)
    return directory
