"""Finds duplicate images: identical, re-encoded, resized, or augmented by Roboflow."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps
from scipy.cluster.hierarchy import DisjointSet
from sklearn.neighbors import NearestNeighbors

from trapd.vision.image_io import ImageDecodeError, open_pillow_image
from trapd_training.datasets.schema import ImageRecord

Thumbnail = NDArray[np.uint8]
IndexPair = tuple[int, int]

THUMBNAIL_PX = 96
# The side of the smaller thumbnail that the nearest-neighbor search uses.
DESCRIPTOR_PX = 12
NEIGHBOR_COUNT = 6
# The fraction of the local contrast that is added to `MAX_LOCAL_DIFFERENCE`.
CONTRAST_TOLERANCE = 0.4
# In gray levels.
MAX_LOCAL_DIFFERENCE = 6
MAX_DESCRIPTOR_RMS_DIFFERENCE = 4
MAX_MEAN_DIFFERENCE = 12


def find_duplicate_pairs(records: Sequence[ImageRecord]) -> Iterator[IndexPair]:
    """Yield enough index pairs to connect every record to its duplicates."""
    yield from pair_equal_keys(map(_get_roboflow_source, records))
    first_index_by_content: dict[bytes, int] = {}
    distinct_thumbnails = []
    for index, record in enumerate(records):
        thumbnail = _load_thumbnail(record.path)
        if thumbnail is None:
            continue
        first_index = first_index_by_content.setdefault(thumbnail.tobytes(), index)
        if first_index == index:
            distinct_thumbnails.append(thumbnail)
        else:
            yield first_index, index
    distinct_indices = list(first_index_by_content.values())
    for first, second in _find_near_duplicates(distinct_thumbnails):
        yield distinct_indices[first], distinct_indices[second]


def pair_equal_keys(keys: Iterable[Hashable]) -> Iterator[IndexPair]:
    """Pair each index with the first index that has the same key. Empty keys are skipped."""
    first_index_by_key: dict[Hashable, int] = {}
    for index, key in enumerate(keys):
        if key:
            yield first_index_by_key.setdefault(key, index), index


def find_connected_components(node_count: int, edges: Iterable[IndexPair]) -> list[list[int]]:
    components = DisjointSet(range(node_count))
    for first, second in edges:
        components.merge(first, second)
    return sorted(map(sorted, components.subsets()))


def _get_roboflow_source(record: ImageRecord) -> Hashable:
    """Return a key for the image that Roboflow augmented into `NAME.rf.HASH.jpg`, or None."""
    source_name = record.path.name.rpartition(".rf.")[0]
    return (record.tags.get("set"), source_name) if source_name else None


def _load_thumbnail(path: Path) -> Thumbnail | None:
    try:
        return _decode_thumbnail(path, path.stat().st_mtime_ns)
    except (OSError, ImageDecodeError):
        return None


@lru_cache(2**15)
def _decode_thumbnail(path: Path, _modified_ns: int) -> Thumbnail:
    """Return a square grayscale thumbnail. `_modified_ns` is only a cache key."""
    with open_pillow_image(path) as image:
        # A JPEG decodes much faster at a reduced scale, at which its extent may be fractional.
        draft = image.draft("L", (3 * THUMBNAIL_PX, 3 * THUMBNAIL_PX))
        extent = draft[1] if draft else None
        eight_bit_image = image.point(lambda value: value / 256) if image.mode == "I;16" else image
        thumbnail = eight_bit_image.convert("L").resize(
            (THUMBNAIL_PX, THUMBNAIL_PX), Image.Resampling.BILINEAR, extent
        )
        return np.asarray(ImageOps.exif_transpose(thumbnail))


def _find_near_duplicates(thumbnails: Sequence[Thumbnail]) -> Iterator[IndexPair]:
    if len(thumbnails) < 2:
        return
    descriptor_wh = (DESCRIPTOR_PX, DESCRIPTOR_PX)
    descriptors = np.array(
        [
            cv2.resize(thumbnail.astype(np.float32), descriptor_wh, interpolation=cv2.INTER_AREA).ravel()
            for thumbnail in thumbnails
        ]
    )
    descriptors -= descriptors.mean(axis=1, keepdims=True)
    search = NearestNeighbors(n_neighbors=min(NEIGHBOR_COUNT, len(thumbnails) - 1)).fit(descriptors)
    max_distance = MAX_DESCRIPTOR_RMS_DIFFERENCE * DESCRIPTOR_PX
    for index, (distances, neighbors) in enumerate(zip(*search.kneighbors(), strict=True)):
        for neighbor in neighbors[distances <= max_distance].tolist():
            if _is_near_duplicate(thumbnails[index], thumbnails[neighbor]):
                yield index, neighbor


def _is_near_duplicate(first: Thumbnail, second: Thumbnail) -> bool:
    """Return whether two thumbnails agree at every pixel, so that one extra insect distinguishes them.

    A perceptual hash summarizes the whole image, and so would match different sparsely occupied plates.
    """
    difference = cv2.blur(first.astype(np.float32) - second, (2, 2))
    mean_difference = difference.mean()
    # Resampling changes an image at its edges, so the tolerance is larger where both images have an edge.
    kernel = np.ones((5, 5), np.uint8)
    contrast = np.minimum(
        cv2.morphologyEx(first, cv2.MORPH_GRADIENT, kernel),
        cv2.morphologyEx(second, cv2.MORPH_GRADIENT, kernel),
    )
    tolerance = MAX_LOCAL_DIFFERENCE + CONTRAST_TOLERANCE * contrast
    matches_locally = (np.abs(difference - mean_difference) <= tolerance).all()
    return bool(abs(mean_difference) <= MAX_MEAN_DIFFERENCE and matches_locally)
