"""Resizing, padding and cropping. Training and inference share these, so their inputs are identical."""

import cv2
import numpy as np

from trapd.utils.arrays import Floats, ImageArray

PADDING_GRAY = 128
# Bilinear sampling aliases below this scale factor. Area sampling is several times slower.
AREA_SAMPLING_BELOW = 0.6


def resize_image(image: ImageArray, size_wh: tuple[int, int]) -> ImageArray:
    would_alias = size_wh[0] < AREA_SAMPLING_BELOW * image.shape[1]
    return cv2.resize(image, size_wh, interpolation=cv2.INTER_AREA if would_alias else cv2.INTER_LINEAR)


def rescale_image(image: ImageArray, ratio: float) -> ImageArray:
    height, width = image.shape[:2]
    return resize_image(image, (max(1, round(width * ratio)), max(1, round(height * ratio))))


def pad_image(image: ImageArray, size_wh: tuple[int, int], value: int = PADDING_GRAY) -> ImageArray:
    """Pad the bottom and the right side to at least `size_wh`."""
    bottom_px = max(size_wh[1] - image.shape[0], 0)
    right_px = max(size_wh[0] - image.shape[1], 0)
    return cv2.copyMakeBorder(image, 0, bottom_px, 0, right_px, cv2.BORDER_CONSTANT, value=[value] * 3)


def pad_to_multiple(image: ImageArray, multiple_px: int) -> ImageArray:
    height, width = image.shape[:2]
    return pad_image(image, (width + -width % multiple_px, height + -height % multiple_px))


def extract_square(image: ImageArray, center_px: Floats, side_px: float) -> ImageArray:
    """Return the square around `center_px`, padded with gray where it extends beyond the image."""
    side = round(side_px)
    left = round(float(center_px[0]) - side / 2)
    top = round(float(center_px[1]) - side / 2)
    visible = image[max(top, 0) : max(top + side, 0), max(left, 0) : max(left + side, 0)]
    if visible.shape[:2] == (side, side):
        return visible
    square = np.full((side, side, *image.shape[2:]), PADDING_GRAY, image.dtype)
    row = max(-top, 0)
    column = max(-left, 0)
    square[row : row + visible.shape[0], column : column + visible.shape[1]] = visible
    return square


def crop_and_resize(image: ImageArray, center_px: Floats, side_px: float, output_px: int) -> ImageArray:
    return resize_image(extract_square(image, center_px, side_px), (output_px, output_px))
