"""Cuts a dataset's images into frames of the default camera's size and scale."""

from itertools import compress, product
from pathlib import Path

import numpy as np

from trapd.core.boxes import contains_points, get_box_centers, intersect_boxes, translate_boxes
from trapd.vision.transforms import rescale_image
from trapd_training.datasets.loader import load_labeled_images
from trapd_training.datasets.schema import LabeledImage

FRAME_WIDTH_PX = 782
FRAME_HEIGHT_PX = 576
PX_PER_MM = 10


def load_frames(directory: Path) -> list[LabeledImage]:
    """Return frames that tile the dataset's images, each with the insects whose centers it contains."""
    frame_box_px = np.array([0.0, 0, FRAME_WIDTH_PX, FRAME_HEIGHT_PX])
    frames = []
    for sample in load_labeled_images(directory):
        ratio = PX_PER_MM / sample.px_per_mm
        image = rescale_image(sample.image, ratio)
        tops = range(0, image.shape[0] - FRAME_HEIGHT_PX + 1, FRAME_HEIGHT_PX)
        lefts = range(0, image.shape[1] - FRAME_WIDTH_PX + 1, FRAME_WIDTH_PX)
        for top, left in product(tops, lefts):
            tile = image[top : top + FRAME_HEIGHT_PX, left : left + FRAME_WIDTH_PX].copy()
            boxes_px = translate_boxes(sample.boxes_px * ratio, (-left, -top))
            is_inside = contains_points(frame_box_px, get_box_centers(boxes_px))
            clipped_boxes_px = intersect_boxes(boxes_px[is_inside], frame_box_px)
            labels = tuple(compress(sample.labels, is_inside))
            frames.append(LabeledImage(tile, PX_PER_MM, clipped_boxes_px, labels))
    return frames
