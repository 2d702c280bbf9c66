"""Flat-field normalization, which removes the color and the gradients of the lamp and the plate.

A pixel becomes 256 * pixel / (pixel + plate) in each channel. The plate maps to 128, darker insects below
it and paler ones above it, and nothing saturates, even on a dark plate.
"""

import cv2
import numpy as np

from trapd.bundles.manifest import FlatField
from trapd.utils.arrays import ImageArray

PLATE_LEVEL = 128
# Added to pixel and plate, so that the division does not amplify the noise of a dark channel.
NOISE_FLOOR = 4
# A channel below this fraction of the plate's brightest, such as blue on a yellow card, is raised to it.
MIN_CHANNEL_FRACTION = 0.2


def normalize_image(image: ImageArray, px_per_mm: float, flat_field: FlatField | None) -> ImageArray:
    """Return the input of the networks. Without `flat_field`, that is `image` itself."""
    if flat_field is None:
        return image
    plate = estimate_plate(image, px_per_mm, flat_field.window_mm)
    plate_color = np.array(cv2.mean(plate)[:3])
    deficit = np.maximum(MIN_CHANNEL_FRACTION * plate_color.max() - plate_color, 0)
    offset = (*(NOISE_FLOOR + deficit).round().tolist(), 0)
    numerator = cv2.add(image, offset)
    denominator = cv2.resize(cv2.add(plate, offset), image.shape[1::-1])
    cv2.addWeighted(numerator, 0.5, denominator, 0.5, 0, denominator)
    return cv2.divide(numerator, denominator, numerator, PLATE_LEVEL)


def estimate_plate(image: ImageArray, px_per_mm: float, window_mm: int) -> ImageArray:
    """Return the bare plate's color at about 1 px/mm: the median of each `window_mm` square."""
    width, height = (max(round(side_px / px_per_mm), 1) for side_px in image.shape[1::-1])
    # Four samples for each pixel of the estimate; an area average of the whole image costs ten times more.
    samples = cv2.resize(cv2.resize(image, (2 * width, 2 * height)), (width, height))
    radius = max(min(window_mm, max(width, height)) // 2, 1)
    # medianBlur replicates the border, which would let an insect at the edge be taken for the plate.
    padded = cv2.copyMakeBorder(samples, radius, radius, radius, radius, cv2.BORDER_REFLECT)
    median = cv2.medianBlur(padded, 2 * radius + 1)[radius:-radius, radius:-radius]
    return cv2.blur(median, (3, 3))
