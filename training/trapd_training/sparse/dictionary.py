"""Learns a dictionary of insect blocks, and reconstructs or truncates cutouts block by block.

An insect is resized to 64×64 pixels and divided into 8×8 blocks. Each grayscale block is one signal.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import cv2
import numpy as np
from numpy.random import Generator

from trapd.errors import TrapdError
from trapd.utils.arrays import Boxes, Floats, ImageArray, Mask
from trapd.vision.transforms import resize_image
from trapd_training.datasets.cutouts import MIN_ABSORBANCE, Cutout, extract_cutout, is_yellow_plate
from trapd_training.datasets.schema import LabeledImage
from trapd_training.sparse.ksvd import fit_ksvd, normalize_rows, sample_atoms
from trapd_training.sparse.samp import solve_samp

BLOCKS_PER_SIDE = 8
BLOCK_COUNT = BLOCKS_PER_SIDE**2
BLOCK_PX = 8
SIDE_PX = BLOCKS_PER_SIDE * BLOCK_PX

ATOM_COUNT = 256
KSVD_ITERATIONS = 12
# During training only. With unlimited atoms per block, K-SVD would have no residual to learn from.
MAX_SPARSITY = 16
MAX_TRAINING_BLOCKS = 6000
RECONSTRUCTION_BATCH_SIZE = 128
# The fraction of its body that a truncated insect retains.
MIN_RETAINED_FRACTION = 0.3
MAX_RETAINED_FRACTION = 0.8
# The body is the pixels above this fraction of the insect's maximum absorbance.
BODY_THRESHOLD = 0.25


class LearnedDictionary(NamedTuple):
    initial_atoms: Floats
    atoms: Floats


def convert_to_gray(image: Floats) -> Floats:
    """Return the unweighted mean of the three channels."""
    return np.asarray(cv2.transform(image, np.full((1, 3), 1 / 3)), np.float32)


def split_into_blocks(absorbance: Floats) -> Floats:
    """Return an array of (block, pixel), both in row-major order."""
    square = resize_image(convert_to_gray(absorbance), (SIDE_PX, SIDE_PX))
    grid = square.reshape(BLOCKS_PER_SIDE, BLOCK_PX, BLOCKS_PER_SIDE, BLOCK_PX)
    return grid.swapaxes(1, 2).reshape(BLOCK_COUNT, BLOCK_PX**2)


def merge_blocks(blocks: Floats, reference: Floats) -> Floats:
    """Return an absorbance with the detail of `blocks`, and the size and blurred color of `reference`."""
    grid = blocks.reshape(BLOCKS_PER_SIDE, BLOCKS_PER_SIDE, BLOCK_PX, BLOCK_PX)
    square = grid.swapaxes(1, 2).reshape(SIDE_PX, SIDE_PX)
    height, width = reference.shape[:2]
    # One block, rounded up to an odd size.
    kernel_wh = (width // BLOCKS_PER_SIDE | 1, height // BLOCKS_PER_SIDE | 1)
    blurred: ImageArray = cv2.blur(reference, kernel_wh)
    colors = blurred + 1e-4
    gain = resize_image(square, (width, height)) / convert_to_gray(colors)
    absorbance: ImageArray = colors * gain[..., None]
    return absorbance.clip(0, 1).astype(np.float32)


def is_foreground(blocks: Floats) -> Mask:
    return np.asarray(blocks.max(axis=-1) > MIN_ABSORBANCE)


def sample_blocks(absorbances: Iterable[Floats], max_count: int, rng: Generator) -> Floats:
    """Return at most `max_count` random foreground blocks."""
    foreground_blocks = [blocks[is_foreground(blocks)] for blocks in map(split_into_blocks, absorbances)]
    no_blocks = np.empty((0, BLOCK_PX**2), np.float32)
    return rng.permutation(np.concatenate([no_blocks, *foreground_blocks]))[:max_count]


def extract_otsu_cutout(labeled_image: LabeledImage, box_px: Boxes) -> tuple[Cutout, Boxes] | None:
    """Return the insect in a box and its tight box, or None if Otsu's threshold does not isolate it."""
    return extract_cutout(
        labeled_image, box_px, threshold=None, ignore_blue=is_yellow_plate(labeled_image.image)
    )


def learn_dictionary(absorbances: Sequence[Floats], rng: Generator) -> LearnedDictionary:
    # SAMP's tolerance is relative, so faint blocks must have the same weight as dark ones.
    signals = normalize_rows(sample_blocks(absorbances, MAX_TRAINING_BLOCKS, rng))
    if len(signals) < ATOM_COUNT:
        raise TrapdError(
            f"A dictionary needs at least {ATOM_COUNT} blocks, but {len(absorbances)} insects provide "
            f"{len(signals)}. Add images with boxed insects that are darker than their plate."
        )
    initial_atoms = sample_atoms(signals, ATOM_COUNT, rng)
    atoms = fit_ksvd(signals, initial_atoms, KSVD_ITERATIONS, max_sparsity=MAX_SPARSITY)
    return LearnedDictionary(initial_atoms, atoms)


def reconstruct_absorbances(absorbances: Sequence[Floats], atoms: Floats) -> list[Floats]:
    """Return the sparse approximation of each absorbance. Background blocks become 0."""
    reconstructions: list[Floats] = []
    for start in range(0, len(absorbances), RECONSTRUCTION_BATCH_SIZE):
        batch = absorbances[start : start + RECONSTRUCTION_BATCH_SIZE]
        blocks = np.stack([split_into_blocks(absorbance) for absorbance in batch])
        in_foreground = is_foreground(blocks)
        blocks[in_foreground] = solve_samp(blocks[in_foreground], atoms) @ atoms
        blocks[~in_foreground] = 0
        reconstructions += map(merge_blocks, blocks, batch)
    return reconstructions


def reconstruct_cutouts(cutouts: Sequence[Cutout], seed: int) -> list[Cutout]:
    """Learn a dictionary from all `cutouts`, and return their sparse approximations."""
    absorbances = [cutout.absorbance for cutout in cutouts]
    dictionary = learn_dictionary(absorbances, np.random.default_rng(seed))
    reconstructions = reconstruct_absorbances(absorbances, dictionary.atoms)
    return [
        replace(cutout, absorbance=absorbance)
        for cutout, absorbance in zip(cutouts, reconstructions, strict=True)
    ]


def truncate_cutout(cutout: Cutout, rng: Generator) -> Cutout:
    """Return the blocks of `cutout` on one side of a random line, or all if it is too small to divide."""
    height, width = cutout.absorbance.shape[:2]
    block_rows = np.arange(height) * BLOCKS_PER_SIDE // height
    block_columns = np.arange(width) * BLOCKS_PER_SIDE // width
    block_indices = block_rows[:, None] * BLOCKS_PER_SIDE + block_columns
    hull_mask = cv2.fillConvexPoly(np.zeros((height, width), np.uint8), cutout.outline_px.astype(np.int32), 1)
    gray = convert_to_gray(cutout.absorbance) * hull_mask
    is_body = gray > BODY_THRESHOLD * gray.max()

    direction = rng.normal(size=2)
    block_order = np.argsort(direction @ np.divmod(np.arange(BLOCK_COUNT), BLOCKS_PER_SIDE))
    body_areas = np.bincount(block_indices[is_body], minlength=BLOCK_COUNT)
    retained_fractions = np.cumsum(body_areas[block_order]) / max(is_body.sum(), 1)
    is_allowed = (retained_fractions >= MIN_RETAINED_FRACTION) & (retained_fractions <= MAX_RETAINED_FRACTION)
    if not is_allowed.any():
        return cutout
    last_rank = rng.choice(np.flatnonzero(is_allowed))
    block_ranks = np.argsort(block_order)
    is_retained = block_ranks[block_indices] <= last_rank

    body_points = cv2.findNonZero((is_body & is_retained).astype(np.uint8))
    outline_px = cv2.convexHull(body_points).reshape(-1, 2) + 0.5
    mask = None if cutout.mask is None else cutout.mask * is_retained
    return Cutout(cutout.absorbance * is_retained[..., None], outline_px, cutout.px_per_mm, mask)
