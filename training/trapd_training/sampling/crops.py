"""Training crops for the classifier stages."""

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from trapd.bundles.manifest import CounterManifest, CropClassifierGraph
from trapd.core.boxes import get_box_centers, get_box_sizes, pad_boxes
from trapd.core.labels import OTHER_GROUP, OTHER_LABEL
from trapd.utils.arrays import Boxes, Floats, ImageArray
from trapd.vision.crop_classifier import ClassifierStage, extract_crops
from trapd.vision.normalization import normalize_image
from trapd_training.sampling import Sample, choose_item
from trapd_training.sampling.augmentation import augment_photometry, recolor_insects
from trapd_training.sampling.backgrounds import draw_grid
from trapd_training.sampling.composite import Composite
from trapd_training.sampling.instance_pool import ImageSet, InstancePool
from trapd_training.sampling.scenes import render_empty_plate, render_rotated_window
from trapd_training.sampling.source_images import UNLABELED_INSECT

# Few specimens are soon memorized, so this fraction of a pest's target is spread over its group.
SPECIES_SMOOTHING = 0.12
# The probabilities of no neighbor, of one, and so on.
NEIGHBOR_PROBABILITIES = (0.4, 0.3, 0.17, 0.08, 0.05)
# A degraded sample may have a colored lamp, fog, a marked plate or few pixels. Where most are, many
# cannot be recognized, and the classifier learns to take any blob for a pest.
DEGRADED_PROBABILITY = 0.25
MILD_AUGMENTATION_PROBABILITY = 0.4
GRID_PROBABILITY = 0.06
# A set's lamp tints its insects, and the tint must not predict their label.
TINT_PROBABILITY = 0.2
TINT_SIGMA = 0.4
MAX_REDRAW_COUNT = 2
EASY_NEGATIVE_ABOVE = 0.9
EMPTY_PROBABILITY = 0.015
TRUNCATION_PROBABILITY = 0.05


@dataclass(frozen=True)
class _ObjectView:
    """A normalized image of one object, and the center that a detector might report."""

    image: ImageArray
    px_per_mm: float
    center_px: Floats
    label: str


@dataclass(frozen=True)
class CropSampler:
    """Returns one object's crop for `graph`, and its target probabilities."""

    pool: InstancePool
    manifest: CounterManifest
    graph: CropClassifierGraph
    paste_probability: float
    # Whether degraded samples get other plate colors, textures and marks.
    is_varied: bool
    # Hard-negative mining: a non-pest that this stage rejects with confidence is drawn again.
    mining_stage: ClassifierStage | None = None

    def __call__(self, rng: Generator) -> Sample:
        image_set = self.pool.choose_insect_set(rng)
        label = image_set.choose_label(rng)
        view = self._render_view(image_set, label, rng)
        for _ in range(MAX_REDRAW_COUNT):
            if label in self.pool.pest_labels or not self._is_easy_negative(view):
                break
            view = self._render_view(image_set, label, rng)
        (crop,) = extract_crops(view.image, view.px_per_mm, view.center_px, self.graph)
        if self.graph.alignment == "none":
            crop = np.rot90(crop, rng.integers(4))
        if rng.random() >= 0.5:
            crop = crop[::-1]
        return crop, encode_target(view.label, self.manifest)

    def _is_easy_negative(self, view: _ObjectView) -> bool:
        if not self.mining_stage:
            return False
        (probabilities,) = self.mining_stage.compute_probabilities(
            view.image, view.px_per_mm, view.center_px, augment=False
        )
        return bool(probabilities[self.manifest.label_names.index(OTHER_LABEL)] > EASY_NEGATIVE_ABOVE)

    def _render_view(self, image_set: ImageSet, label: str, rng: Generator) -> _ObjectView:
        pool = self.pool
        flat_field = self.manifest.flat_field
        is_degraded = rng.random() < DEGRADED_PROBABILITY
        is_varied = self.is_varied and is_degraded
        crop_px_per_mm = max(stage.px_per_mm for stage in self.manifest.classifier_stages)
        px_per_mm = crop_px_per_mm * _draw_relative_resolution(is_degraded, rng)
        side_px = round(1.4 * px_per_mm * max(self.graph.crop_wh_px) / self.graph.px_per_mm)
        scene, label, box = _render_object(
            pool, image_set, label, side_px, px_per_mm, self.paste_probability, is_varied, rng
        )
        image = scene.image
        if self.is_varied and rng.random() < GRID_PROBABILITY:
            draw_grid(image, px_per_mm, rng)
        if is_degraded or rng.random() < MILD_AUGMENTATION_PROBABILITY:
            image = augment_photometry(image, px_per_mm, rng, is_degraded and flat_field is not None)
        image = normalize_image(image, px_per_mm, flat_field)
        if self.is_varied and rng.random() < TINT_PROBABILITY:
            contrasts = np.exp(rng.normal(0, TINT_SIGMA, 3))
            image = recolor_insects(image, rng.uniform(0, 0.5), contrasts / contrasts.mean())
        if rng.random() < TRUNCATION_PROBABILITY:
            # A frame's edge cuts the insect, and the detector boxes the rest.
            box[2] = np.clip(round(box[0] + rng.uniform(0.3, 0.85) * (box[2] - box[0])), 8, side_px)
            image = image[:, : int(box[2])]
        # The detector's center is never exact, and it may take a wing or a leg for an insect.
        jitter = 0.12 if label not in pool.pest_labels and rng.random() < 0.15 else 0.035
        offset_px = np.clip(rng.normal(0, 1, (1, 2)), -2, 2) * jitter * pool.length_mm * px_per_mm
        return _ObjectView(image, px_per_mm, get_box_centers(box) + offset_px, label)


def _draw_relative_resolution(is_degraded: bool, rng: Generator) -> float:
    """Return a camera's px/mm as a fraction of the crop's. The default camera has about half."""
    if is_degraded and rng.random() < 0.1:
        return rng.uniform(0.25, 0.47)
    return rng.uniform(0.47, 0.66) if rng.random() < 0.7 else rng.uniform(0.66, 1.1)


def _render_object(
    pool: InstancePool,
    image_set: ImageSet,
    label: str,
    side_px: int,
    px_per_mm: float,
    paste_probability: float,
    is_varied: bool,
    rng: Generator,
) -> tuple[Composite, str, Boxes]:
    """Return a scene, and the label and box of the object at its center."""
    center = np.full(2, side_px / 2)
    box = pad_boxes(np.tile(center, 2), 0.4 * pool.length_mm * px_per_mm)
    if label not in image_set.objects or rng.random() < EMPTY_PROBABILITY:
        return render_empty_plate(pool, side_px, px_per_mm, is_varied, rng), OTHER_LABEL, box
    any_length = rng.random() < 0.15
    if label in image_set.cutouts and rng.random() < paste_probability * _get_paste_factor(image_set, label):
        scene = render_empty_plate(pool, side_px, px_per_mm, is_varied, rng)
        neighbor_count = int(rng.choice(len(NEIGHBOR_PROBABILITIES), p=NEIGHBOR_PROBABILITIES))
        below_count = int(rng.binomial(neighbor_count, 0.5))
        _paste_neighbors(pool, scene, below_count, rng)
        cutout = choose_item(image_set.cutouts[label], rng)
        pasted_box = pool.paste_object(scene, cutout, label, center, rng, any_length)
        _paste_neighbors(pool, scene, neighbor_count - below_count, rng)
        return scene, label, box if pasted_box is None else pasted_box
    source, source_box = choose_item(image_set.objects[label], rng)
    source_px_per_mm = source.labeled.px_per_mm
    length_mm = max(float(get_box_sizes(source_box).max()), 1) / source_px_per_mm
    scale = float(np.clip(pool.draw_scale(label, length_mm, source_px_per_mm, rng, any_length), 0.4, 1.8))
    ratio = scale * px_per_mm / source_px_per_mm
    window = render_rotated_window(source.labeled.image, get_box_centers(source_box), side_px, ratio, rng)
    scene = Composite(window, px_per_mm)
    if rng.random() < 0.25 * paste_probability:
        _paste_neighbors(pool, scene, 1, rng)
    return scene, label, box


def _get_paste_factor(image_set: ImageSet, label: str) -> float:
    """Return a factor on the paste probability. Most unlabeled insects lie in clusters and have no cutout."""
    if label != UNLABELED_INSECT:
        return 1
    return min(0.4 + len(image_set.cutouts[label]) / len(image_set.objects[label]), 1)


def _paste_neighbors(pool: InstancePool, scene: Composite, count: int, rng: Generator) -> None:
    for _ in range(count):
        angle = rng.uniform(0, 2 * np.pi)
        distance_px = rng.uniform(0.33, 0.95) * pool.length_mm * scene.px_per_mm
        center_px = len(scene.image) / 2 + distance_px * np.array([np.cos(angle), np.sin(angle)])
        pool.paste_random_object(scene, center_px, rng)


def encode_target(label: str, manifest: CounterManifest) -> Floats:
    """Return the target probabilities of `label`. One that `manifest` lacks is `OTHER_LABEL`."""
    names = manifest.label_names
    index = names.index(label if label in names else OTHER_LABEL)
    target = np.zeros(len(names), np.float32)
    target[index] = 1
    group = manifest.labels[index].group
    if group != OTHER_GROUP:
        is_in_group = np.array([other.group == group for other in manifest.labels], np.float32)
        target += SPECIES_SMOOTHING * (is_in_group / is_in_group.sum() - target)
    return target
