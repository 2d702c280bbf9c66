"""Training patches for detectors."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import cv2
import numpy as np
from numpy.random import Generator

from trapd.bundles.manifest import CounterManifest
from trapd.core.boxes import get_box_areas, get_box_centers, get_box_sizes, intersect_boxes, translate_boxes
from trapd.utils.arrays import Boxes, Floats, Mask
from trapd.vision.normalization import normalize_image
from trapd.vision.transforms import PADDING_GRAY, resize_image
from trapd_models.center_point import STRIDE_PX
from trapd_training.recipes import PlateRecipe
from trapd_training.sampling import MIN_VISIBLE_FRACTION, Sample, choose_item
from trapd_training.sampling.augmentation import augment_photometry
from trapd_training.sampling.backgrounds import draw_grid, render_plain_plate
from trapd_training.sampling.composite import Composite
from trapd_training.sampling.instance_pool import ImageSet, InstancePool
from trapd_training.sampling.scenes import choose_point, render_window, vary_plate
from trapd_training.sampling.source_images import SourceImage

NEAR_OBJECT_PROBABILITY = 0.75
# Pasted insects for each square of a pest's length, on an ordinary and on a crowded patch.
PASTE_DENSITY = 0.14
CROWDED_PASTE_DENSITY = 0.7


class CellTargets(NamedTuple):
    """A center-point detector's targets, with one row for each cell of its output."""

    heatmap: Floats
    # The box of the insect that owns the cell, and the cell's weight in that box's regression loss.
    boxes_px: Floats
    box_weights: Floats
    # 0 where the cell is excluded from the loss.
    valid_mask: Floats


def sample_center_point_patch(
    pool: InstancePool, recipe: PlateRecipe, manifest: CounterManifest, rng: Generator
) -> Sample:
    """Return a patch and its per-cell targets. Every insect is a target, whatever its label."""
    patch, view_px = render_patch(pool, recipe, manifest, rng)
    assert patch.ignore_mask is not None
    cell_count = recipe.patch_px // STRIDE_PX
    cell_mask = resize_image(patch.ignore_mask, (cell_count, cell_count))
    ignored = cv2.dilate(cell_mask, np.ones((3, 3), np.uint8)) > 24
    return (patch.image, *encode_cell_targets(patch.boxes_px, view_px, ignored))


def sample_anchor_patch(
    pool: InstancePool, recipe: PlateRecipe, manifest: CounterManifest, rng: Generator
) -> Sample:
    """Return a patch, its boxes and their classes.

    Classes count from 1, and unlabeled insects are background. A last row of zeros avoids empty arrays.
    """
    patch, view_px = render_patch(pool, recipe, manifest, rng)
    visible = intersect_boxes(patch.boxes_px, view_px)
    names = manifest.label_names
    classes = np.array([names.index(name) + 1 if name in names else 0 for name in patch.labels], np.int64)
    is_target = (classes > 0) & (
        get_box_areas(visible) >= MIN_VISIBLE_FRACTION * get_box_areas(patch.boxes_px)
    )
    is_target &= get_box_sizes(visible).min(axis=1) >= 1
    boxes = np.vstack([visible[is_target], np.zeros(4)]).astype(np.float32)
    return patch.image, boxes, np.append(classes[is_target], 0)


def render_patch(
    pool: InstancePool, recipe: PlateRecipe, manifest: CounterManifest, rng: Generator
) -> tuple[Composite, Boxes]:
    """Return a patch as the detector sees it, and the part of it that is not padding.

    Images that are smaller than the patch form a mosaic, with padding between them.
    """
    side_px = recipe.patch_px
    patch = Composite(np.full((side_px, side_px, 3), PADDING_GRAY, np.uint8), manifest.detector.px_per_mm)
    patch.ignore_mask = np.zeros((side_px, side_px), np.uint8)
    image_set = pool.choose_background_set(rng)
    left = top = row_height_px = 0
    while top < side_px:
        scene = _render_scene(pool, image_set, recipe, manifest, rng)
        scene_px = len(scene.image)
        if left + scene_px <= side_px and top + scene_px <= side_px:
            _insert_scene(patch, scene, left, top)
        left += scene_px + int(rng.integers(24))
        row_height_px = max(row_height_px, scene_px)
        if left + scene_px > side_px:
            top += row_height_px + int(rng.integers(24))
            left = row_height_px = 0
            if top + scene_px > side_px:
                break
    if "flips" in recipe.augmentations:
        patch = _flip_randomly(patch, rng)
    right = bottom = side_px
    if "crops" in recipe.augmentations:
        # The daemon pads a frame's right and bottom sides to a size that the network takes.
        padding_px = rng.integers(0, 32, 2)
        right, bottom = np.where(rng.random(2) < 0.3, side_px - padding_px, side_px).tolist()
        patch.image[bottom:] = PADDING_GRAY
        patch.image[:, right:] = PADDING_GRAY
    return patch, np.array([0, 0, right, bottom], float)


def _render_scene(
    pool: InstancePool, image_set: ImageSet, recipe: PlateRecipe, manifest: CounterManifest, rng: Generator
) -> Composite:
    """Return one image's part of a patch: rendered at a camera's scale, then normalized and reduced."""
    px_per_mm = manifest.detector.px_per_mm * choose_item(recipe.scales, rng)
    source, center_px = _choose_window(image_set, recipe, px_per_mm, rng)
    # Resampling twice softens the smallest insects, so an image near the detector's scale keeps its pixels.
    oversampling = source.labeled.px_per_mm / px_per_mm
    if not 1 <= oversampling <= 1.45:
        oversampling = rng.uniform(1, 1.35)
    side_px = round(recipe.patch_px * oversampling)
    if source.empty_image is not None and rng.random() < 0.15:
        scene = _render_inpainted_window(source, center_px, side_px, px_per_mm * oversampling)
    else:
        scene = render_window(source, center_px, side_px, px_per_mm * oversampling)
        if source.empty_image is None:
            scene = _augment_plate(pool, scene, source.set_name, recipe, rng)

    if "light" in recipe.augmentations:
        scene.image = augment_photometry(scene.image, scene.px_per_mm, rng, manifest.flat_field is not None)
    normalized = normalize_image(scene.image, manifest.detector.px_per_mm * oversampling, manifest.flat_field)
    output_px = max(round(len(normalized) * recipe.patch_px / side_px), 1)
    size = (output_px, output_px)
    boxes_px = scene.boxes_px * (output_px / len(normalized))
    ignore_mask = None if scene.ignore_mask is None else resize_image(scene.ignore_mask, size)
    return Composite(resize_image(normalized, size), px_per_mm, boxes_px, scene.labels, ignore_mask)


def _choose_window(
    image_set: ImageSet, recipe: PlateRecipe, px_per_mm: float, rng: Generator
) -> tuple[SourceImage, Floats]:
    """Return an image, and the center in it of a window that fills a patch at `px_per_mm`."""
    source = choose_item(image_set.sources, rng)
    label = image_set.choose_label(rng)
    if label in image_set.objects and rng.random() < NEAR_OBJECT_PROBABILITY:
        source, box = choose_item(image_set.objects[label], rng)
        point_px = get_box_centers(box)
    else:
        point_px = choose_point(source, rng)
    window_px = recipe.patch_px * source.labeled.px_per_mm / px_per_mm
    if "crops" in recipe.augmentations:
        return source, point_px + rng.uniform(-0.5, 0.5, 2) * window_px
    # The fixed tile that contains the point.
    return source, (point_px // window_px + 0.5) * window_px


def _render_inpainted_window(
    source: SourceImage, center_px: Floats, side_px: int, px_per_mm: float
) -> Composite:
    assert source.empty_image is not None
    window = render_window(source.replace_image(source.empty_image), center_px, side_px, px_per_mm)
    return Composite(window.image, px_per_mm)


def _augment_plate(
    pool: InstancePool, scene: Composite, set_name: str, recipe: PlateRecipe, rng: Generator
) -> Composite:
    """Return `scene` with copy-paste augmentation and synthetic plate marks, as `recipe` specifies."""
    is_varied = "plates" in recipe.augmentations
    if rng.random() < recipe.get_paste_probability(set_name):
        if is_varied:
            if not scene.labels and rng.random() < 0.25:
                scene = Composite(render_plain_plate(len(scene.image), rng), scene.px_per_mm)
            vary_plate(scene, rng)
        _paste_objects(pool, scene, recipe, rng)
    elif is_varied and rng.random() < 0.06:
        draw_grid(scene.image, scene.px_per_mm, rng)
    return scene


def _paste_objects(pool: InstancePool, scene: Composite, recipe: PlateRecipe, rng: Generator) -> None:
    side_px = len(scene.image)
    length_px = pool.length_mm * scene.px_per_mm
    # Large insects come first, so that they hide no smaller one that has a box.
    for _ in range(0 if scene.labels else rng.poisson(1.5)):
        if (get_box_sizes(scene.boxes_px) < 2 * length_px).all(axis=1).any():
            break
        pool.paste_random_object(scene, rng.uniform(0, side_px, 2), rng, any_length=True)
    density = CROWDED_PASTE_DENSITY if rng.random() < 0.06 else PASTE_DENSITY
    count = 1 + int(rng.uniform(0, 2) * density * (side_px / length_px) ** 2)
    for center_px in generate_positions(scene, count, length_px, rng):
        pool.paste_random_object(scene, center_px, rng, truncation_probability=recipe.truncation_probability)
    if "plates" in recipe.augmentations and rng.random() < 0.05:
        draw_grid(scene.image, scene.px_per_mm, rng)


def generate_positions(scene: Composite, count: int, length_px: float, rng: Generator) -> Iterator[Floats]:
    """Yield up to `count` centers for insects. Half touch the previous one, and none hides another."""
    side_px = len(scene.image)
    center = rng.uniform(0, side_px, 2)
    for _ in range(count):
        if rng.random() < 0.5:
            center = center + rng.normal(0, 0.5 * length_px, 2)
        else:
            center = rng.uniform(0, side_px, 2)
        if not (np.linalg.norm(get_box_centers(scene.boxes_px) - center, axis=1) < 0.27 * length_px).any():
            yield center


def _insert_scene(patch: Composite, scene: Composite, left: int, top: int) -> None:
    """Boxes are clipped to a scene's edge only where padding adjoins it."""
    side_px = len(scene.image)
    window = np.s_[top : top + side_px, left : left + side_px]
    patch.image[window] = scene.image
    assert patch.ignore_mask is not None
    if scene.ignore_mask is not None:
        patch.ignore_mask[window] = scene.ignore_mask
    boxes = scene.boxes_px if side_px == len(patch.image) else scene.boxes_px.clip(0, side_px)
    patch.boxes_px = np.vstack([patch.boxes_px, translate_boxes(boxes, (left, top))])
    patch.labels += scene.labels


def _flip_randomly(patch: Composite, rng: Generator) -> Composite:
    """Return any of a square's eight symmetries."""
    assert patch.ignore_mask is not None
    layers = [patch.image, patch.ignore_mask]
    boxes = patch.boxes_px.copy()
    if rng.random() < 0.5:
        layers = [cv2.transpose(layer) for layer in layers]
        boxes = boxes[:, [1, 0, 3, 2]]
    for axis in np.flatnonzero(rng.random(2) < 0.5).tolist():
        layers = [cv2.flip(layer, 1 - axis) for layer in layers]
        boxes[:, [axis, axis + 2]] = len(patch.image) - boxes[:, [axis + 2, axis]]
    return replace(patch, image=layers[0], ignore_mask=layers[1], boxes_px=boxes)


def encode_cell_targets(boxes_px: Boxes, view_px: Boxes, ignored: Mask) -> CellTargets:
    """Encode the parts of `boxes_px` within `view_px`. `ignored` marks cells that are not background."""
    cell_count = ignored.size
    heatmap, weights = np.zeros((2, cell_count), np.float32)
    cell_boxes = np.zeros((cell_count, 4), np.float32)
    valid = ~ignored.ravel()
    visible = intersect_boxes(boxes_px, view_px)
    is_target = get_box_areas(visible) >= np.maximum(MIN_VISIBLE_FRACTION * get_box_areas(boxes_px), 1)
    # Both the Gaussians and the boxes are separable: (box, axis, cell).
    offsets = np.abs((np.arange(len(ignored)) + 0.5) * STRIDE_PX - get_box_centers(visible)[..., None])
    inside = offsets <= (get_box_sizes(visible) / 2 + STRIDE_PX / 4)[..., None]
    covered = (inside[:, 1, :, None] & inside[:, 0, None]).reshape(-1, cell_count)
    valid &= ~covered[~is_target].any(axis=0)
    if is_target.any():
        sigmas = np.maximum(0.13 * get_box_sizes(visible[is_target]), 0.42 * STRIDE_PX)
        profiles = np.exp(-0.5 * np.square(offsets[is_target] / sigmas[..., None]))
        profiles /= profiles.max(axis=2, keepdims=True)
        gaussians = (profiles[:, 1, :, None] * profiles[:, 0, None]).reshape(-1, cell_count)
        # A small insect that lies on a large one owns its cells.
        priority = np.where(
            gaussians > 0.3, 1 + 1 / np.sqrt(get_box_areas(visible[is_target]))[:, None] * 8, 1
        )
        owners = (gaussians * priority).argmax(axis=0)
        heights = gaussians[owners, np.arange(cell_count)]
        # A flat top: any cell near the center may report the insect.
        heatmap[:] = np.minimum(heights * 1.3, 1)
        cell_boxes[:] = visible[is_target][owners]
        heights[heights <= 0.1] = 0
        weights[:] = heights / np.maximum(np.bincount(owners, heights)[owners], 1e-6)
        valid |= (heights > 0) | (covered[is_target].any(axis=0) & ~covered[~is_target].any(axis=0))
    return CellTargets(heatmap, cell_boxes, weights, valid.astype(np.float32))
