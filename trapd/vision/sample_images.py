"""Marks a plate's insects, and compresses a night's images to fit the size limit of its sample."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from trapd.core.boxes import get_box_centers, get_box_sizes
from trapd.core.records import Crop
from trapd.mqtt.payload import Payload
from trapd.mqtt.samples import NightSample, PlateInfo, SampleImage
from trapd.utils.arrays import Boxes, ImageArray
from trapd.vision.drawing import COLORS
from trapd.vision.image_io import decode_image
from trapd.vision.transforms import rescale_image

PLATE_SIDE_PX = 1000
# The plate gets at most this fraction of the size limit, and the crops get the rest.
MAX_PLATE_FRACTION = 0.25
MIN_RING_RADIUS_PX = 4
RING_RADIUS_RATIO = 0.75
# The JSON of an image, without its JPEG.
_IMAGE_OVERHEAD_BYTES = 50


class _Compression(NamedTuple):
    max_side_px: int
    quality: int


# From the best to the smallest. Resolution is kept as long as possible, since species differ in fine marks.
_CROP_COMPRESSIONS = [
    _Compression(side_px, quality)
    for side_px, quality in ((256, 92), (256, 85), (256, 75), (192, 75), (160, 75), (160, 60), (128, 60))
]
_PLATE_COMPRESSIONS = [
    _Compression(side_px, quality) for side_px, quality in ((1000, 70), (1000, 45), (700, 45), (450, 45))
]


@dataclass(frozen=True)
class MarkedPlate:
    image: ImageArray
    px_per_mm: float
    info: PlateInfo


def draw_rings(image: ImageArray, boxes_px: Boxes, label_indices: Sequence[int]) -> None:
    """Draw a ring around each box, in the color of its label."""
    radii_px = np.maximum(RING_RADIUS_RATIO * get_box_sizes(boxes_px).max(axis=1), MIN_RING_RADIUS_PX)
    centers_px = get_box_centers(boxes_px).round().astype(int).tolist()
    for center_px, radius_px, index in zip(centers_px, radii_px.tolist(), label_indices, strict=True):
        cv2.circle(image, center_px, round(radius_px), COLORS[index % len(COLORS)], 2, cv2.LINE_AA)


def attach_images(
    sample: NightSample, crops: Mapping[str, Crop], plate: MarkedPlate | None, max_bytes: int
) -> NightSample:
    """Return `sample` with `plate` and `crops`, so that its JSON, quoted as a string, fits in `max_bytes`.

    `crops` are by insect, the most important first. Those that do not fit at any compression are omitted.
    """
    if plate:
        max_plate_bytes = min(MAX_PLATE_FRACTION * max_bytes, max_bytes - measure_sample(sample))
        images = [(plate.image, plate.px_per_mm)]
        for image in _compress_images(images, _PLATE_COMPRESSIONS, max_plate_bytes):
            sample = sample.model_copy(update={"plate": image, "plate_info": plate.info})
    images = [(decode_image(crop.jpeg), crop.px_per_mm) for crop in crops.values()]
    compressed = _compress_images(images, _CROP_COMPRESSIONS, max_bytes - measure_sample(sample))
    crops_by_ref = dict(zip(crops, compressed, strict=False))
    insects = [insect.model_copy(update={"crop": crops_by_ref.get(insect.ref)}) for insect in sample.insects]
    return sample.model_copy(update={"insects": insects})


def measure_sample(sample: Payload) -> int:
    """Return the total size of the `text` fields that carry `sample`."""
    return len(json.dumps(sample.model_dump_json(ensure_ascii=True)))


def measure_image(image: SampleImage) -> float:
    """Return the size of the JSON that carries `image`."""
    return 4 / 3 * len(image.jpeg) + _IMAGE_OVERHEAD_BYTES


def compress_crop(crop: Crop) -> SampleImage:
    """Return `crop` at the best compression of a sample."""
    return _compress_image(decode_image(crop.jpeg), crop.px_per_mm, _CROP_COMPRESSIONS[0])


def _compress_images(
    images: Sequence[tuple[ImageArray, float]], compressions: Sequence[_Compression], max_bytes: float
) -> list[SampleImage]:
    """Return all `images` at the first compression that fits, or else as many as fit at the last one."""
    compressed: list[SampleImage] = []
    for compression in compressions:
        compressed = []
        total_bytes = 0.0
        for image, px_per_mm in images:
            result = _compress_image(image, px_per_mm, compression)
            total_bytes += measure_image(result)
            if total_bytes > max_bytes:
                break
            compressed.append(result)
        else:
            break
    return compressed


def _compress_image(image: ImageArray, px_per_mm: float, compression: _Compression) -> SampleImage:
    resized = rescale_image(image, min(compression.max_side_px / max(image.shape[:2]), 1))
    # Optimized Huffman tables and subsampled chroma roughly halve a small image, compared to `encode_jpeg`.
    options = [cv2.IMWRITE_JPEG_QUALITY, compression.quality, cv2.IMWRITE_JPEG_OPTIMIZE, 1]
    return SampleImage(
        jpeg=cv2.imencode(".jpg", resized, options)[1].tobytes(),
        px_per_mm=round(px_per_mm * resized.shape[1] / image.shape[1], 3),
    )
