"""Samples of whole images for classifiers, and of patches with masks for segmenters; and their cache."""

import math
import tempfile
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from numpy.random import Generator

from trapd.utils.arrays import Floats, ImageArray
from trapd.vision.transforms import PADDING_GRAY
from trapd_training.datasets.masks import IGNORE_INDEX
from trapd_training.recipes import ClassifierRecipe, ImageAugmentation, SegmenterRecipe
from trapd_training.sampling import Sample, choose_item

MAX_ROTATION_DEG = 15
MAX_BRIGHTNESS_CHANGE = 0.1
MIN_CROP_FRACTION = 0.65


class ClassExample(NamedTuple):
    square_image: ImageArray
    label_index: int


class MaskExample(NamedTuple):
    image: ImageArray
    mask: ImageArray


def cache_images(images: Iterable[ImageArray], cache_directory: Path) -> list[ImageArray]:
    """Return read-only, memory-mapped copies of `images`, so that a data set need not fit in memory.

    They share one unnamed file, which is deleted when the last process unmaps it.
    """
    with tempfile.TemporaryFile(dir=cache_directory) as file:
        extents = []
        for image in images:
            extents.append((file.tell(), image.shape))
            file.write(image.tobytes())
        if not extents:
            return []
        file.flush()
        buffer = np.asarray(np.memmap(file, np.uint8, "r"))
    return [buffer[offset : offset + math.prod(shape)].reshape(shape) for offset, shape in extents]


def encode_smoothed_label(label_index: int, label_count: int, smoothing: float) -> Floats:
    """Return a one-hot target with label smoothing."""
    target = np.full(label_count, smoothing / label_count, np.float32)
    target[label_index] += 1 - smoothing
    return target


def sample_classifier_image(
    examples: Sequence[ClassExample], label_count: int, recipe: ClassifierRecipe, rng: Generator
) -> Sample:
    """Return an augmented image and its target probabilities."""
    image, label_index = choose_item(examples, rng)
    side_px = len(image)
    crop_fractions = rng.uniform(MIN_CROP_FRACTION, 1, 2) if "crops" in recipe.augmentations else np.ones(2)
    window_px = side_px * crop_fractions
    center_px = side_px / 2 + rng.uniform(-0.5, 0.5, 2) * (side_px - window_px)
    matrix = _draw_affine_transform(center_px, window_px, recipe.size_px, recipe.augmentations, rng)
    warped = cv2.warpAffine(image, matrix, (recipe.size_px, recipe.size_px), borderMode=cv2.BORDER_REFLECT)
    augmented = _augment_pixels(warped, recipe.augmentations, rng)
    return augmented, encode_smoothed_label(label_index, label_count, recipe.label_smoothing)


def sample_segmenter_patch(
    examples: Sequence[MaskExample], recipe: SegmenterRecipe, rng: Generator
) -> Sample:
    """Return an augmented patch and its mask, which is `IGNORE_INDEX` outside the image."""
    image, mask = choose_item(examples, rng)
    image_size_px = np.array(mask.shape[::-1])
    scale = np.exp(rng.uniform(-0.3, 0.3)) if "crops" in recipe.augmentations else 1
    window_px = np.full(2, recipe.patch_px * scale)
    # The window may overhang the image, so that borders are sampled about as often as the center.
    center_range_px = np.maximum(image_size_px - 0.8 * window_px, 0)
    center_px = image_size_px / 2 + rng.uniform(-0.5, 0.5, 2) * center_range_px
    matrix = _draw_affine_transform(center_px, window_px, recipe.patch_px, recipe.augmentations, rng)
    patch_size = (recipe.patch_px, recipe.patch_px)
    patch = cv2.warpAffine(image, matrix, patch_size, borderValue=[PADDING_GRAY] * 3)
    patch_mask = cv2.warpAffine(mask, matrix, patch_size, flags=cv2.INTER_NEAREST, borderValue=[IGNORE_INDEX])
    return _augment_pixels(patch, recipe.augmentations, rng, patch_mask), patch_mask


def _draw_affine_transform(
    center_px: Floats,
    window_px: Floats,
    side_px: int,
    augmentations: Collection[ImageAugmentation],
    rng: Generator,
) -> Floats:
    """Return the matrix that maps a window of an image to a square, with a random rotation and flips."""
    angle_deg = rng.uniform(-MAX_ROTATION_DEG, MAX_ROTATION_DEG) if "turns" in augmentations else 0
    flip_signs = rng.choice([-1, 1], 2) if "flips" in augmentations else 1
    rotation = cv2.getRotationMatrix2D((0, 0), angle_deg, 1)[:, :2]
    linear = np.diag(flip_signs * side_px / window_px) @ rotation
    return np.column_stack([linear, (side_px - 1) / 2 - linear @ (center_px - 0.5)])


def _augment_pixels(
    image: ImageArray,
    augmentations: Collection[ImageAugmentation],
    rng: Generator,
    mask: ImageArray | None = None,
) -> ImageArray:
    """Apply brightness jitter, salt-and-pepper noise and random erasing. May modify `image` and `mask`."""
    side_px = len(image)
    if "brightness" in augmentations:
        gain = 1 + rng.uniform(-MAX_BRIGHTNESS_CHANGE, MAX_BRIGHTNESS_CHANGE)
        image = cv2.convertScaleAbs(image, alpha=gain)
    if "specks" in augmentations and rng.random() < 0.25:
        speck_count = round(rng.uniform(0, 0.01) * side_px**2)
        rows, columns = rng.integers(side_px, size=(2, speck_count))
        image[rows, columns] = 255 * rng.integers(2, size=(speck_count, 1))
    if "occlusion" in augmentations and rng.random() < 0.3:
        top, left = rng.integers(side_px, size=2)
        height, width = rng.integers(side_px // 10, side_px // 3, 2)
        erased = np.s_[top : top + height, left : left + width]
        image[erased] = rng.integers(256, size=3)
        if mask is not None:
            mask[erased] = IGNORE_INDEX
    return image
