"""Decodes mask files into label indices."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from trapd.errors import TrapdError
from trapd.vision.image_io import open_pillow_image
from trapd_training.datasets.exif import read_header
from trapd_training.datasets.schema import Color, ImageRecord

# Pixels with this index are excluded from the loss and from metrics.
IGNORE_INDEX = 255
PALETTE_SIZE = 256
BLACK = (0, 0, 0)
WHITE = (255, 255, 255)


class _IndexedImage(NamedTuple):
    values: NDArray[np.integer]
    # The color of each value; None for a grayscale file.
    colors: Sequence[Color] | None


def read_mask(record: ImageRecord, label_count: int) -> NDArray[np.uint8]:
    """Return the label index of each pixel of the oriented image."""
    assert record.mask_path
    with open_pillow_image(record.mask_path) as image:
        if image.format == "JPEG":
            raise TrapdError(f"{record.mask_path} is a JPEG, which alters mask values. Export it as PNG.")
        if image.mode in ("RGBA", "LA") and _has_label_in_alpha(image):
            raise TrapdError(
                f"{record.mask_path} encodes a label as transparency. Flatten it onto a black background."
            )
        values, colors = _index_pixels(ImageOps.exif_transpose(image))
    used_values = np.flatnonzero(np.bincount(values.ravel())).tolist()
    indices = used_values if colors is None else _map_colors(record, used_values, colors, label_count)
    if label_count == 2 and 1 not in indices:
        # A binary mask is often black and white.
        indices = [1 if index == IGNORE_INDEX else index for index in indices]
    for index in indices:
        if index >= label_count and index != IGNORE_INDEX:
            raise TrapdError(
                f"{record.mask_path} contains the value {index}; expected 0 to {label_count - 1}. Number the "
                "labels 0, 1, 2 and so on, and name them all with --mask-labels, background first."
            )
    lookup_table = np.zeros(used_values[-1] + 1, np.uint8)
    lookup_table[used_values] = indices
    return _orient_mask(record, lookup_table[values])


def _compute_voc_color(index: int) -> Color:
    """Return a color of the Pascal VOC and LabelMe palette, which interleaves `index`'s bits over RGB."""
    red, green, blue = (
        sum((index >> (3 * bit + channel) & 1) << (7 - bit) for bit in range(3)) for channel in range(3)
    )
    return red, green, blue


def _has_label_in_alpha(image: Image.Image) -> bool:
    """Return whether transparency carries information, that is, differs from the black pixels."""
    channels = np.asarray(image)
    is_transparent = channels[..., -1] == 0
    is_black = ~channels[..., :-1].any(axis=2)
    return bool(is_transparent.any() and (is_transparent != is_black).any())


def _index_pixels(image: Image.Image) -> _IndexedImage:
    if image.mode == "P":
        palette = (image.getpalette() or []) + [0] * 3 * PALETTE_SIZE
        colors = list(zip(palette[::3], palette[1::3], palette[2::3], strict=False))
        return _IndexedImage(np.asarray(image), colors)
    if image.mode in ("1", "L", "LA"):
        return _IndexedImage(np.asarray(image.convert("L")), None)
    if len(image.getbands()) == 1:
        return _IndexedImage(np.asarray(image).clip(0, 2**16 - 1).astype(np.uint16), None)
    packed_rgb = np.asarray(image.convert("RGB")) @ np.array([1 << 16, 1 << 8, 1], np.int32)
    codes = np.unique(packed_rgb)
    colors = [(code >> 16, code >> 8 & 255, code & 255) for code in codes[: PALETTE_SIZE + 1].tolist()]
    # RGB colors are numbered from `PALETTE_SIZE`, which distinguishes them from palette indices.
    values = np.searchsorted(codes[:PALETTE_SIZE], packed_rgb) + PALETTE_SIZE
    return _IndexedImage(values, [BLACK] * PALETTE_SIZE + colors)


def _map_colors(
    record: ImageRecord, used_values: list[int], colors: Sequence[Color], label_count: int
) -> list[int]:
    """Return the label index for each of `used_values` in a palette or RGB mask."""
    used_colors = [colors[value] for value in used_values]
    index_by_color = {_compute_voc_color(IGNORE_INDEX): IGNORE_INDEX}
    index_by_color |= {color: index for index, color in enumerate(record.mask_colors)}
    if record.mask_colors and set(used_colors) <= set(index_by_color):
        return [index_by_color[color] for color in used_colors]

    gray_levels = [red for red, green, blue in used_colors if red == green == blue]
    is_grayscale = len(gray_levels) == len(used_colors)
    has_palette = used_values[0] < PALETTE_SIZE
    if has_palette:
        # A PNG optimizer may store a grayscale mask as a palette, in any order.
        is_black_and_white = label_count == 2 and set(used_colors) <= {BLACK, WHITE}
        levels_are_labels = is_black_and_white or all(level < label_count for level in gray_levels)
        levels_are_distinct = len(set(gray_levels)) == len(gray_levels)
        return gray_levels if is_grayscale and levels_are_labels and levels_are_distinct else used_values
    if is_grayscale:
        return gray_levels

    if not record.mask_colors:
        index_by_color |= {_compute_voc_color(index): index for index in range(label_count)}
    for color in used_colors:
        if color not in index_by_color:
            raise TrapdError(
                f"{record.mask_path} contains the color {color}, which maps to no label. Put a labelmap.txt "
                "beside the masks, with a line such as 'leaf:0,255,0' for each label, background first."
            )
    return [index_by_color[color] for color in used_colors]


def _orient_mask(record: ImageRecord, mask: NDArray[np.uint8]) -> NDArray[np.uint8]:
    height, width = mask.shape
    if (width, height) == record.size_wh and not record.mask_ignores_orientation:
        return mask
    header = read_header(record.path)
    if (width, height) != header.raw_wh:
        raise TrapdError(
            f"{record.mask_path} is {width} × {height} px, but {record.path} is "
            f"{record.size_wh[0]} × {record.size_wh[1]} px. Export them at the same size."
        )
    if header.orientation.swaps_axes:
        mask = mask.T
    if header.orientation.mirrors_x:
        mask = mask[:, ::-1]
    if header.orientation.mirrors_y:
        mask = mask[::-1]
    return np.ascontiguousarray(mask)
