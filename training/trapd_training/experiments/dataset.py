"""Samples single insects from labeled images, each in a small crop: whole, and truncated by its edge."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from numpy.random import Generator

from trapd.core.boxes import (
    compute_clearance,
    get_box_areas,
    get_box_centers,
    get_box_sizes,
    intersect_boxes,
    pad_boxes,
    translate_boxes,
)
from trapd.errors import TrapdError
from trapd.utils.arrays import Boxes, ImageArray, Mask
from trapd.vision.transforms import rescale_image
from trapd_training.datasets.cutouts import MAX_PX_PER_MM, Cutout, compute_otsu_threshold
from trapd_training.datasets.schema import ImageRecord, LabeledImage
from trapd_training.evaluation.matching import match_boxes
from trapd_training.evaluation.predictions import crop_window
from trapd_training.experiments.baselines import BLOB_PX_PER_MM, Blob, get_blob_boxes, segment_blobs
from trapd_training.sampling.backgrounds import render_plain_plate
from trapd_training.sampling.composite import Composite
from trapd_training.sparse.dictionary import (
    MAX_RETAINED_FRACTION,
    MIN_RETAINED_FRACTION,
    convert_to_gray,
    extract_otsu_cutout,
)

CROP_MM = 16
MAX_INSECT_LENGTH_MM = 12
# Most blobs without a box are shorter: midges and debris, which size alone distinguishes from a pest.
MIN_PEST_LENGTH_MM = 2.5

MIN_INSECTS_PER_CLASS = 5
MAX_EXAMPLES_PER_CLASS = 1500
MAX_EXAMPLES_PER_INSECT = 10
# Most examples are rotated, tinted and blurred as for the networks, so that lighting does not leak the class.
PASTE_PROBABILITY = 0.85

_Category = Literal["pest", "other", "small"]


@dataclass(frozen=True)
class InsectCrop:
    image: ImageArray
    px_per_mm: float
    # Around the visible part of the insect.
    box_px: Boxes


@dataclass(frozen=True)
class InsectSample:
    is_pest: bool
    whole: InsectCrop
    truncated: InsectCrop
    # None if Otsu's threshold does not separate the insect from its neighbors.
    cutout: Cutout | None


class TrainingSet(NamedTuple):
    blobs: list[Blob]
    is_pest: Mask


def get_set_name(record: ImageRecord) -> str:
    return record.tags.get("set", "")


def sample_insects(
    records: Iterable[ImageRecord],
    pest_labels: Collection[str],
    max_per_category: int,
    rng: Generator,
    include_small: bool = False,
) -> dict[str, list[InsectSample]]:
    """Return, by set name, a uniform sample of the pests, of the others and, optionally, of small blobs."""
    # Reservoir sampling that retains the lowest random keys, so that each image is decoded only once.
    reservoirs: dict[tuple[str, _Category], dict[float, InsectSample]] = defaultdict(dict)
    for record in records:
        labeled_image = record.load_labeled_image()
        for box_px, category in _list_insects(labeled_image, pest_labels):
            if category == "small" and not include_small:
                continue
            reservoir = reservoirs[get_set_name(record), category]
            random_key = rng.random()
            if len(reservoir) < max_per_category or random_key < max(reservoir):
                reservoir[random_key] = create_insect_sample(labeled_image, box_px, category == "pest", rng)
            if len(reservoir) > max_per_category:
                del reservoir[max(reservoir)]
    samples_by_set: dict[str, list[InsectSample]] = defaultdict(list)
    for (set_name, _), reservoir in reservoirs.items():
        samples_by_set[set_name] += reservoir.values()
    return dict(samples_by_set)


def create_insect_sample(
    labeled_image: LabeledImage, box_px: Boxes, is_pest: bool, rng: Generator
) -> InsectSample:
    """Return a crop centered on the insect, and one that is shifted until a random edge truncates it."""
    cutout, tight_box = extract_otsu_cutout(labeled_image, box_px) or (None, box_px)
    window = pad_boxes(np.tile(get_box_centers(tight_box), 2), CROP_MM / 2 * labeled_image.px_per_mm)
    # Left, top, right or bottom.
    edge_index = int(rng.integers(4))
    axis = edge_index % 2
    retained_fraction = rng.uniform(MIN_RETAINED_FRACTION, MAX_RETAINED_FRACTION)
    # A left or top edge hides what lies before it; a right or bottom edge, what lies after it.
    quantile = 1 - retained_fraction if edge_index < 2 else retained_fraction
    offset = np.zeros(2)
    offset[axis] = _find_body_quantile_px(labeled_image.image, tight_box, axis, quantile) - window[edge_index]
    return InsectSample(
        is_pest,
        whole=_crop_insect(labeled_image, window, tight_box),
        truncated=_crop_insect(labeled_image, translate_boxes(window, offset), tight_box),
        cutout=cutout,
    )


def build_training_set(samples: Sequence[InsectSample], rng: Generator) -> TrainingSet:
    """Return the baselines' examples: augmented whole insects as Otsu segments them, class-balanced."""
    pests = [sample for sample in samples if sample.is_pest]
    others = [sample for sample in samples if not sample.is_pest]
    if len(pests) < MIN_INSECTS_PER_CLASS:
        raise TrapdError(
            f"Training needs {MIN_INSECTS_PER_CLASS} whole pests, but the images contain {len(pests)}. "
            "Add images with boxed pests, and check --pests."
        )
    if len(others) < MIN_INSECTS_PER_CLASS:
        raise TrapdError(
            f"Training needs {MIN_INSECTS_PER_CLASS} whole non-pests, but the images contain {len(others)}. "
            "Add images of bycatch with --others; they need no boxes."
        )
    example_count = min(MAX_EXAMPLES_PER_CLASS, MAX_EXAMPLES_PER_INSECT * min(len(pests), len(others)))
    blobs = []
    is_pest = []
    for class_samples in (pests, others):
        for example_index in range(example_count):
            sample = class_samples[example_index % len(class_samples)]
            crop = _augment_sample(sample, rng)
            candidates = segment_blobs(crop.image, crop.px_per_mm)
            for blob_index in match_boxes(get_blob_boxes(candidates), crop.box_px[None]):
                blobs.append(candidates[blob_index])
                is_pest.append(sample.is_pest)
    if len(set(is_pest)) < 2:
        raise TrapdError(
            f"Otsu's threshold segments {sum(is_pest)} pests and {is_pest.count(False)} non-pests in the "
            "training images; both are needed. "
            "Check the scale, and that the insects are darker than their plate."
        )
    return TrainingSet(blobs, np.array(is_pest))


def _augment_sample(sample: InsectSample, rng: Generator) -> InsectCrop:
    if sample.cutout is None or rng.random() > PASTE_PROBABILITY:
        return sample.whole
    side_px = round(CROP_MM * BLOB_PX_PER_MM)
    composite = Composite(render_plain_plate(side_px, rng), BLOB_PX_PER_MM)
    box_px = composite.paste_cutout(sample.cutout, np.full(2, side_px / 2), rng.uniform(0.9, 1.1, 2), rng)
    assert box_px is not None
    return InsectCrop(composite.image, BLOB_PX_PER_MM, box_px)


def _list_insects(labeled_image: LabeledImage, pest_labels: Collection[str]) -> list[tuple[Boxes, _Category]]:
    """Return the annotated insects and the unannotated blobs, if they are whole and fit in a crop."""
    px_per_mm = labeled_image.px_per_mm
    blob_boxes = get_blob_boxes(segment_blobs(labeled_image.image, px_per_mm))
    is_annotated = get_box_areas(intersect_boxes(blob_boxes[:, None], labeled_image.boxes_px)).any(axis=1)
    blob_lengths_px = get_box_sizes(blob_boxes).max(axis=1)
    is_non_pest = ~is_annotated & (blob_lengths_px >= labeled_image.unlabeled_below_px)

    boxes = np.vstack([labeled_image.boxes_px, blob_boxes[is_non_pest]])
    categories: list[_Category] = [
        "pest" if label in pest_labels else "other" for label in labeled_image.labels
    ]
    for length_px in blob_lengths_px[is_non_pest]:
        categories.append("small" if length_px < MIN_PEST_LENGTH_MM * px_per_mm else "other")

    sizes_px = get_box_sizes(boxes)
    is_whole = compute_clearance(boxes, _get_image_bounds(labeled_image.image)) >= 1
    has_usable_size = (sizes_px.min(axis=1) >= 2) & (sizes_px.max(axis=1) <= MAX_INSECT_LENGTH_MM * px_per_mm)
    return [(boxes[index], categories[index]) for index in np.flatnonzero(is_whole & has_usable_size)]


def _find_body_quantile_px(image: ImageArray, box_px: Boxes, axis: int, quantile: float) -> int:
    """Return the x (`axis` 0) or y (`axis` 1) before which `quantile` of the insect's body lies."""
    gray = convert_to_gray(crop_window(image, box_px).astype(np.float32))
    absorbance = 1 - gray / gray.max(initial=1)
    is_body = absorbance > compute_otsu_threshold(absorbance)
    cumulative_areas = np.cumsum(is_body.sum(axis=axis) + 1e-6)
    offset_px = np.searchsorted(cumulative_areas, quantile * cumulative_areas[-1]) + 1
    return int(box_px[axis]) + int(np.clip(offset_px, 1, len(cumulative_areas) - 1))


def _crop_insect(labeled_image: LabeledImage, window_px: Boxes, box_px: Boxes) -> InsectCrop:
    window = intersect_boxes(window_px.round(), _get_image_bounds(labeled_image.image))
    ratio = min(1, MAX_PX_PER_MM / labeled_image.px_per_mm)
    image = rescale_image(crop_window(labeled_image.image, window), ratio)
    visible_box = translate_boxes(intersect_boxes(box_px, window), -window[:2]) * ratio
    return InsectCrop(image, labeled_image.px_per_mm * ratio, visible_box)


def _get_image_bounds(image: ImageArray) -> Boxes:
    height, width = image.shape[:2]
    return np.array([0, 0, width, height], float)
