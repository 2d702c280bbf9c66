"""Cuts the square crops that reviewers see."""

import numpy as np

from trapd.core.boxes import get_box_centers, get_box_sizes
from trapd.core.crop_layout import CropLayout
from trapd.core.records import Crop
from trapd.utils.arrays import Boxes, ImageArray
from trapd.vision.image_io import encode_jpeg
from trapd.vision.transforms import crop_and_resize

# Large enough for the classifier's crop at any rotation.
MIN_CROP_SIDE_MM = 8.0
# The crop's side relative to the box's longer side, so that a large insect is not truncated.
CROP_TO_BOX_RATIO = 1.25
MAX_CROP_PX_PER_MM = 32


def cut_crop(image: ImageArray, box_px: Boxes, px_per_mm: float) -> Crop:
    side_px = _compute_side_px(box_px, px_per_mm)
    output_px = round(side_px * min(MAX_CROP_PX_PER_MM / px_per_mm, 1))
    crop_image = crop_and_resize(image, get_box_centers(box_px), side_px, output_px)
    return Crop(encode_jpeg(crop_image), px_per_mm * output_px / side_px)


def measure_crop(box_px: Boxes, px_per_mm: float) -> CropLayout:
    """Return the layout of the crop that `cut_crop` makes."""
    width_mm, height_mm = np.round(get_box_sizes(box_px) / px_per_mm, 2).tolist()
    return CropLayout(round(_compute_side_px(box_px, px_per_mm) / px_per_mm, 2), (width_mm, height_mm))


def _compute_side_px(box_px: Boxes, px_per_mm: float) -> int:
    return round(max(MIN_CROP_SIDE_MM * px_per_mm, CROP_TO_BOX_RATIO * float(get_box_sizes(box_px).max())))
