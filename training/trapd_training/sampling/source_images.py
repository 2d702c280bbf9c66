"""Prepares each training image for sampling: its boxes, its unlabeled objects and its cutouts."""

import math
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import cv2
import numpy as np

from trapd.bundles.bundle import open_bundle
from trapd.core.boxes import get_box_areas, get_box_sizes, intersect_boxes, pad_boxes
from trapd.core.labels import OTHER_LABEL
from trapd.utils.arrays import Boxes, Floats, ImageArray, Indices
from trapd.vision.counter import InsectCounter
from trapd.vision.transforms import rescale_image
from trapd_training.datasets.cutouts import (
    Cutout,
    detect_blobs,
    extract_cutout,
    extract_outlined_cutout,
    is_yellow_plate,
)
from trapd_training.datasets.schema import ImageRecord, LabeledImage
from trapd_training.recipes import CutoutMethod, SetSettings
from trapd_training.report import track_progress
from trapd_training.sampling.images import cache_images
from trapd_training.sparse.dictionary import reconstruct_cutouts

# The labels of objects that have no annotation.
UNLABELED_INSECT = ""
DEBRIS = " "
MAX_CUTOUTS_PER_LABEL = 1200
MIN_BLOB_LENGTH_MM = 1.7
PILED_INSECT_LENGTH_MM = 3.5
# Shorter cutouts have too little detail to be rescaled.
MIN_CUTOUT_LENGTH_PX = 20
MIN_OTHER_BOX_PX = 32
# The faintest keeps clear wings; a higher one separates neighbors that touch.
ABSORBANCE_THRESHOLDS = (0.1, 0.14, 0.2, 0.3)
# An image with shorter sides shows one insect, as a specimen image or a station's exported crop does.
MAX_CLOSE_UP_MM = 12


@dataclass(frozen=True)
class SourceImage:
    path: Path
    set_name: str
    # Its boxes are the detector's targets.
    labeled: LabeledImage
    # Nonzero on blobs that are excluded from the detector's loss.
    ignore_mask: ImageArray | None
    # The label and box of everything that the classifier learns from.
    objects: list[tuple[str, Boxes]]
    cutouts: list[tuple[str, Cutout]]
    # By how much each annotated box exceeds its insect, on each side.
    margins_mm: list[float]
    # For a close-up, the image with its insect inpainted.
    empty_image: ImageArray | None = None

    def replace_image(self, image: ImageArray) -> "SourceImage":
        return replace(self, labeled=replace(self.labeled, image=image))


def load_source_images(
    records: Sequence[ImageRecord],
    sets: Mapping[str, SetSettings],
    max_px_per_mm: float,
    cutout_method: CutoutMethod | None,
    cache_directory: Path,
    seed: int,
) -> list[SourceImage]:
    """Return each record's source, reduced to `max_px_per_mm` and memory-mapped from `cache_directory`."""
    image_counts = Counter(
        (record.tags["set"], label)
        for record in records
        for label in {*record.labels, UNLABELED_INSECT, DEBRIS}
    )
    load_starter = cache(lambda: InsectCounter(open_bundle(), fast=True))

    def load_source(index: int) -> SourceImage:
        record = records[index]
        rng = np.random.default_rng([seed, index])
        set_name = record.tags["set"]
        settings = sets.get(set_name, SetSettings())
        source = _find_objects(record, settings, load_starter)
        if cutout_method:
            # Rounded at random, since among thousands of images each has a quota below one.
            quotas = {
                label: math.floor(MAX_CUTOUTS_PER_LABEL / image_counts[set_name, label] + rng.random())
                for label in sorted({label for label, _ in source.objects})
            }
            if record.unlabeled_below_px and settings.unlabeled == "insects":
                # These blobs are too small to paste, or are dirt on the trap's frame.
                quotas[UNLABELED_INSECT] = 0
            source = _add_cutouts(
                source, settings, cutout_method, quotas, rng.permutation(len(source.objects))
            )
        return _reduce_source(source, max_px_per_mm)

    sources: list[SourceImage] = []

    def generate_images() -> Iterator[ImageArray]:
        thread_count = len(os.sched_getaffinity(0))
        chunk_starts = range(0, len(records), 4 * thread_count)
        with ThreadPoolExecutor(thread_count) as executor:
            for start in track_progress(chunk_starts, "Reading images"):
                indices = range(start, min(start + chunk_starts.step, len(records)))
                for source in executor.map(load_source, indices):
                    # Only the cache retains the pixels.
                    sources.append(source.replace_image(np.empty(0)))
                    yield source.labeled.image

    cached = cache_images(generate_images(), cache_directory)
    sources = [source.replace_image(image) for source, image in zip(sources, cached, strict=True)]
    return _reconstruct_cutouts(sources, seed) if cutout_method == "dictionary" else sources


def _find_objects(
    record: ImageRecord, settings: SetSettings, load_starter: Callable[[], InsectCounter]
) -> SourceImage:
    labeled = record.load_labeled_image()
    ignore_mask = None
    unlabeled: Boxes = np.empty((0, 4))
    if settings.unlabeled == "detect":
        counter = load_starter()
        normalized = counter.normalize_image(labeled.image, labeled.px_per_mm)
        detected_boxes, _ = counter.detector.detect_insects(normalized, labeled.px_per_mm)
        unlabeled = _exclude_labeled(detected_boxes, labeled)
    elif settings.unlabeled != "background":
        mask, blobs = detect_blobs(labeled)
        is_long = get_box_sizes(blobs).max(axis=1) >= MIN_BLOB_LENGTH_MM * labeled.px_per_mm
        unlabeled = _exclude_labeled(blobs[is_long], labeled)
        if settings.unlabeled == "insects":
            if not labeled.labels:
                unlabeled = np.vstack([unlabeled, _find_piled_insects(labeled, mask, blobs)])
            ignore_mask = mask
            for left, top, right, bottom in labeled.boxes_px.round().astype(int):
                ignore_mask[top:bottom, left:right] = 0
    label = DEBRIS if settings.unlabeled == "debris" else UNLABELED_INSECT
    objects = [
        *zip(labeled.labels, labeled.boxes_px.copy(), strict=True),
        *((label, box) for box in unlabeled),
    ]
    if settings.unlabeled == "detect":
        labels = (*labeled.labels, *[label] * len(unlabeled))
        labeled = replace(labeled, boxes_px=np.vstack([labeled.boxes_px, unlabeled]), labels=labels)
    return SourceImage(record.path, record.tags["set"], labeled, ignore_mask, objects, [], [])


def _find_piled_insects(labeled: LabeledImage, mask: ImageArray, blobs_px: Boxes) -> Boxes:
    """Return a box at each local minimum of brightness within blobs too long for one small insect."""
    length_px = PILED_INSECT_LENGTH_MM * labeled.px_per_mm
    in_pile = np.zeros_like(mask)
    for left, top, right, bottom in blobs_px[get_box_sizes(blobs_px).max(axis=1) > 2 * length_px].astype(int):
        in_pile[top:bottom, left:right] = mask[top:bottom, left:right]
    gray = cv2.GaussianBlur(labeled.image[..., 1].astype(np.float32), (0, 0), length_px / 8)
    is_minimum = gray == cv2.erode(gray, np.ones((round(0.6 * length_px) | 1,) * 2, np.uint8))
    centers_px = np.argwhere(is_minimum & (in_pile > 0))[:, ::-1]
    return pad_boxes(np.tile(centers_px, 2).astype(float), length_px / 2)


def _exclude_labeled(boxes_px: Boxes, labeled: LabeledImage) -> Boxes:
    overlaps = get_box_areas(intersect_boxes(boxes_px[:, None], labeled.boxes_px))
    smaller_areas = np.minimum(get_box_areas(boxes_px)[:, None], get_box_areas(labeled.boxes_px))
    remaining: Boxes = boxes_px[(overlaps <= 0.3 * smaller_areas).all(axis=1)]
    return remaining


def _add_cutouts(
    source: SourceImage, settings: SetSettings, method: CutoutMethod, quotas: dict[str, int], order: Indices
) -> SourceImage:
    """Return `source` with cutouts of its objects, tried in `order`. Decrements each label's quota."""
    labeled = source.labeled
    all_boxes = np.array([box for _, box in source.objects]).reshape(-1, 4)
    target_boxes = labeled.boxes_px.copy()
    objects = list(source.objects)
    cutouts: list[tuple[str, Cutout]] = []
    margins_mm: list[float] = []
    ignore_blue = is_yellow_plate(labeled.image)
    for index in order.tolist():
        label, box = objects[index]
        if quotas[label] <= 0 or (label == OTHER_LABEL and get_box_sizes(box).max() < MIN_OTHER_BOX_PX):
            continue
        polygons = labeled.outlines_px[index] if index < len(labeled.outlines_px) else ()
        if polygons and method == "outline":
            cutout = extract_outlined_cutout(labeled, box, polygons)
            tight_box = box
        elif result := _threshold_object(labeled, box, all_boxes, method, ignore_blue):
            cutout, tight_box = result
        else:
            continue
        is_annotated = label not in (UNLABELED_INSECT, DEBRIS)
        if not is_annotated and (
            get_box_sizes(tight_box).max() < MIN_CUTOUT_LENGTH_PX or cutout.absorbance.max() < 0.4
        ):
            continue
        quotas[label] -= 1
        cutouts.append((label, cutout))
        if is_annotated and settings.tighten_boxes:
            objects[index] = label, tight_box
            target_boxes[index] = tight_box
        elif is_annotated:
            margins_mm.append(
                float((get_box_sizes(box) - get_box_sizes(tight_box)).mean()) / 2 / labeled.px_per_mm
            )
    labeled = replace(labeled, boxes_px=target_boxes)
    return replace(source, labeled=labeled, objects=objects, cutouts=cutouts, margins_mm=margins_mm)


def _threshold_object(
    labeled: LabeledImage, box_px: Boxes, all_boxes_px: Boxes, method: CutoutMethod, ignore_blue: bool
) -> tuple[Cutout, Boxes] | None:
    """Return the cutout and tight box of an object that no other overlaps and that fills its box."""
    if (get_box_areas(intersect_boxes(box_px, all_boxes_px)) > 0.3 * get_box_areas(box_px)).sum() > 1:
        return None
    for threshold in ABSORBANCE_THRESHOLDS if method == "outline" else [None]:
        result = extract_cutout(labeled, box_px, threshold, ignore_blue)
        if result and get_box_areas(result[1]) > (0.3 if threshold else 0.15) * get_box_areas(box_px):
            return result
    return None


def _reduce_source(source: SourceImage, max_px_per_mm: float) -> SourceImage:
    labeled = source.labeled
    ratio = min(max_px_per_mm / labeled.px_per_mm, 1)
    reduced = LabeledImage(
        rescale_image(labeled.image, ratio),
        labeled.px_per_mm * ratio,
        labeled.boxes_px * ratio,
        labeled.labels,
    )
    ignore_mask = source.ignore_mask
    return replace(
        source,
        labeled=reduced,
        ignore_mask=None
        if ignore_mask is None
        else rescale_image(ignore_mask, min(2 / labeled.px_per_mm, 1)),
        objects=[(label, box * ratio) for label, box in source.objects],
        empty_image=_inpaint_insects(labeled, reduced),
    )


def _inpaint_insects(labeled: LabeledImage, reduced: LabeledImage) -> ImageArray | None:
    """Return a close-up without its insects, or None for any other image.

    Pasting any insect on any close-up's background stops the background from predicting the label.
    """
    if max(labeled.image.shape) > MAX_CLOSE_UP_MM * labeled.px_per_mm or not any(labeled.outlines_px):
        return None
    ratio = reduced.px_per_mm / labeled.px_per_mm
    mask = np.zeros(reduced.image.shape[:2], np.uint8)
    for box, polygons in zip(reduced.boxes_px, labeled.outlines_px, strict=False):
        points: Floats = np.vstack(polygons) * ratio if polygons else box[[0, 1, 2, 1, 2, 3, 0, 3]]
        cv2.fillConvexPoly(mask, cv2.convexHull(points.reshape(-1, 2).astype(np.int32)), [1])
    # Legs reach beyond an outline.
    kernel = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (1 + round(1.2 * reduced.px_per_mm),) * 2)
    return cv2.inpaint(reduced.image, cv2.dilate(mask, kernel), 2, cv2.INPAINT_TELEA)


def _reconstruct_cutouts(sources: Sequence[SourceImage], seed: int) -> list[SourceImage]:
    """Replace each cutout by its sparse reconstruction from a dictionary learned on them all."""
    reconstructed = iter(
        reconstruct_cutouts([cutout for source in sources for _, cutout in source.cutouts], seed)
    )
    return [
        replace(source, cutouts=[(label, next(reconstructed)) for label, _ in source.cutouts])
        for source in sources
    ]
