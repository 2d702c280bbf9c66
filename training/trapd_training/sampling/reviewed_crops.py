"""Training samples from reviewed crops, and rehearsal samples that preserve what a model knew."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import filterfalse
from typing import NamedTuple

import cv2
import numpy as np
from numpy.random import Generator

from trapd.bundles.bundle import Bundle
from trapd.bundles.manifest import CounterManifest, CropClassifierGraph
from trapd.core.records import Crop
from trapd.sim.synthetic_plate import generate_plate
from trapd.utils.arrays import Floats, ImageArray
from trapd.vision.counter import InsectCounter
from trapd.vision.crop_classifier import extract_crops
from trapd.vision.image_io import decode_image
from trapd.vision.insect_crops import cut_crop
from trapd.vision.normalization import normalize_image
from trapd.vision.runtime_selection import load_reference_image
from trapd_training.datasets.reviews import is_exported
from trapd_training.datasets.schema import ImageRecord
from trapd_training.sampling import Sample, Sampler, choose_item
from trapd_training.sampling.augmentation import augment_photometry, recolor_insects
from trapd_training.sampling.crops import encode_target

PHOTOMETRIC_PROBABILITY = 0.5
SCALE_SIGMA = 0.05
STRETCH_SIGMA = 0.06
CONTRAST_SIGMA = 0.2
SATURATION_RANGE = (0.6, 1.4)
CENTER_SIGMA_MM = 0.13
REHEARSAL_PLATE_SEED = 1


class TrainingCrop(NamedTuple):
    crop: Crop
    label: str


class _RehearsalCrop(NamedTuple):
    crop: Crop
    probabilities: Floats


def load_training_crops(
    records: Sequence[ImageRecord], manifest: CounterManifest, initial: Bundle
) -> list[TrainingCrop]:
    """Return the exported crops, and a crop of each box of other images, if `manifest` has its label.

    What `initial` detects in an image without boxes is a non-pest.
    """
    counter = InsectCounter(initial, fast=True)
    crops = [read_exported_crop(record, manifest) for record in records if record.is_crop]
    # An exported frame repeats the insects of its crops.
    for record in filterfalse(is_exported, records):
        crops += _cut_crops(record, manifest.other_labels[0], counter)
    labels = set(manifest.label_names)
    return [crop for crop in crops if crop.label in labels]


def read_exported_crop(record: ImageRecord, manifest: CounterManifest) -> TrainingCrop:
    """A false positive has no box, and gets the first label that is not a pest."""
    label = record.labels[0] if record.labels else manifest.other_labels[0]
    return TrainingCrop(Crop(record.path.read_bytes(), record.require_px_per_mm()), label)


def sample_mixture(first: Sampler, second: Sampler, second_fraction: float, rng: Generator) -> Sample:
    return second(rng) if rng.random() < second_fraction else first(rng)


class ReviewedCropSampler:
    """Draws every group equally often, since the reviews' proportions are not those of a night."""

    def __init__(
        self, crops: Sequence[TrainingCrop], manifest: CounterManifest, graph: CropClassifierGraph
    ) -> None:
        self._crops = crops
        self._manifest = manifest
        self._graph = graph
        groups = {label.name: label.group for label in manifest.labels}
        group_counts = Counter(groups[crop.label] for crop in crops)
        self._cumulative_weights = np.cumsum([1 / group_counts[groups[crop.label]] for crop in crops])

    def sample_crop(self, rng: Generator) -> Sample:
        index = np.searchsorted(self._cumulative_weights, rng.random() * self._cumulative_weights[-1])
        crop, label = self._crops[int(index)]
        return _render_crop(crop, self._manifest, self._graph, rng), encode_target(label, self._manifest)

    def sample_batch(self, count: int, rng: Generator) -> ImageArray:
        return np.array([self.sample_crop(rng)[0] for _ in range(count)])


def create_rehearsal_sampler(
    initial: Bundle, manifest: CounterManifest, graph: CropClassifierGraph
) -> Sampler:
    """Return a sampler for knowledge distillation: its targets are the probabilities that `initial` gives.

    A bundle does not hold its training images, so its reference image and a synthetic plate stand in.
    """
    counter = InsectCounter(initial, fast=True)
    plate = generate_plate(REHEARSAL_PLATE_SEED)
    images: list[tuple[ImageArray, float]] = [(plate.image, plate.px_per_mm)]
    if initial.manifest.reference:
        images.append(load_reference_image(initial))
    added_label_count = len(manifest.labels) - len(counter.labels)
    crops = []
    for image, px_per_mm in images:
        normalized = counter.normalize_image(image, px_per_mm)
        boxes_px, scores = counter.detector.detect_insects(normalized, px_per_mm)
        probabilities = counter.compute_probabilities(normalized, px_per_mm, boxes_px, scores)
        targets = np.pad(probabilities, ((0, 0), (0, added_label_count))).astype(np.float32)
        crops += [
            _RehearsalCrop(cut_crop(image, box_px, px_per_mm), target)
            for box_px, target in zip(boxes_px, targets, strict=True)
        ]
    return partial(_sample_rehearsal_crop, crops, manifest, graph)


def _sample_rehearsal_crop(
    crops: Sequence[_RehearsalCrop], manifest: CounterManifest, graph: CropClassifierGraph, rng: Generator
) -> Sample:
    crop, probabilities = choose_item(crops, rng)
    return _render_crop(crop, manifest, graph, rng), probabilities


def _cut_crops(record: ImageRecord, debris_label: str, counter: InsectCounter) -> Iterator[TrainingCrop]:
    labeled = record.load_labeled_image()
    boxes_px = labeled.boxes_px
    if not record.labels:
        boxes_px = counter.count_insects(labeled.image, labeled.px_per_mm).boxes_px
    for box_px, label in zip(boxes_px, record.labels or [debris_label] * len(boxes_px), strict=True):
        yield TrainingCrop(cut_crop(labeled.image, box_px, labeled.px_per_mm), label)


def _render_crop(
    crop: Crop, manifest: CounterManifest, graph: CropClassifierGraph, rng: Generator
) -> ImageArray:
    """Return the graph's input for `crop`, as another specimen under another lamp might appear."""
    image = _warp_randomly(decode_image(crop.jpeg), rng)
    image = recolor_insects(image, rng.uniform(*SATURATION_RANGE), np.exp(rng.normal(0, CONTRAST_SIGMA)))
    if rng.random() < PHOTOMETRIC_PROBABILITY:
        image = augment_photometry(image, crop.px_per_mm, rng, extreme=False)
    image = normalize_image(image, crop.px_per_mm, manifest.flat_field)
    center_px = np.array(image.shape[1::-1]) / 2 + rng.normal(0, CENTER_SIGMA_MM * crop.px_per_mm, (1, 2))
    rendered: ImageArray = extract_crops(image, crop.px_per_mm, center_px, graph)[0]
    return rendered[::-1] if rng.random() < 0.5 else rendered


def _warp_randomly(image: ImageArray, rng: Generator) -> ImageArray:
    """Rotate, scale and stretch `image` about its center."""
    first, second = (cv2.getRotationMatrix2D((0, 0), angle, 1)[:, :2] for angle in rng.uniform(0, 360, 2))
    linear = first @ np.diag(np.exp(rng.normal(0, SCALE_SIGMA) + rng.normal(0, STRETCH_SIGMA, 2))) @ second
    center_px = (np.array(image.shape[1::-1]) - 1) / 2
    transform = np.column_stack([linear, center_px - linear @ center_px])
    return cv2.warpAffine(image, transform, image.shape[1::-1], borderMode=cv2.BORDER_REFLECT)
