"""Galleries of annotated thumbnails, for checking that labels match their images."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import cycle
from typing import TypeVar

import cv2
import numpy as np

from trapd.utils.arrays import Boxes, ImageArray
from trapd.vision.image_io import read_image
from trapd_training.datasets.masks import IGNORE_INDEX, read_mask
from trapd_training.datasets.schema import Dataset, ImageRecord
from trapd_training.report import Gallery

T = TypeVar("T")

MAX_PREVIEWS = 24
PREVIEW_PX = 480
MAX_EXAMPLES_PER_LABEL = 8
EXAMPLE_PX = 128
MAX_LABELS = 50
MASK_OPACITY = 0.4
IGNORED_PIXEL_GRAY = 128
# Blue, green, red.
COLORS = {
    "red": (40, 40, 230),
    "blue": (230, 110, 0),
    "green": (60, 190, 0),
    "magenta": (220, 0, 220),
    "orange": (0, 150, 255),
    "cyan": (230, 220, 0),
    "purple": (160, 40, 110),
    "black": (0, 0, 0),
}


def build_contact_sheet(dataset: Dataset, records: Sequence[ImageRecord]) -> Iterator[Gallery]:
    """Yield a gallery of images with their boxes or masks, and a gallery of examples for each label."""
    if dataset.kind != "classes":
        foreground_labels = dataset.labels[1:] if dataset.kind == "masks" else dataset.labels
        color_names = dict(zip(foreground_labels, cycle(COLORS)))
        legend = ", ".join(f"{label} in {color_names[label]}" for label in foreground_labels[:MAX_LABELS])
        previews = [
            (_draw_annotations(record, dataset.labels, color_names), format_caption(record))
            for record in select_evenly(records, MAX_PREVIEWS)
        ]
        yield Gallery(f"Pictures: {legend}" if legend else "Pictures", previews)
    yield from _build_label_galleries(records)


def format_caption(record: ImageRecord) -> str:
    return f"{record.tags['folder']}/{record.path.name}"


def select_evenly(items: Sequence[T], max_count: int) -> list[T]:
    """Return at most `max_count` evenly spaced items."""
    count = min(max_count, len(items))
    return [items[index * len(items) // count] for index in range(count)]


def resize_longer_side(image: ImageArray, side_px: int) -> ImageArray:
    scale = side_px / max(image.shape[:2])
    size_wh = [max(1, round(side * scale)) for side in image.shape[1::-1]]
    return cv2.resize(image, size_wh, interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC)


def _draw_annotations(
    record: ImageRecord, labels: Sequence[str], color_names: Mapping[str, str]
) -> ImageArray:
    preview = resize_longer_side(read_image(record.path), PREVIEW_PX)
    boxes = (record.boxes_px * PREVIEW_PX / max(record.size_wh)).round().astype(int).tolist()
    for box, label in zip(boxes, record.labels, strict=True):
        cv2.rectangle(preview, box[:2], box[2:], COLORS[color_names[label]])
    if record.mask_path:
        mask = cv2.resize(
            read_mask(record, len(labels)), preview.shape[1::-1], interpolation=cv2.INTER_NEAREST
        )
        for label_index, label in enumerate(labels[1:], 1):
            region = mask == label_index
            color = np.array(COLORS[color_names[label]])
            preview[region] = (1 - MASK_OPACITY) * preview[region] + MASK_OPACITY * color
        preview[mask == IGNORE_INDEX] = IGNORED_PIXEL_GRAY
    return preview


def _build_label_galleries(records: Sequence[ImageRecord]) -> list[Gallery]:
    instances_by_label = defaultdict(list)
    for record in records:
        for index, label in enumerate(record.labels):
            instances_by_label[label].append((record, index))
    labels = sorted(instances_by_label)[:MAX_LABELS]

    # Grouping by record decodes each image once, however many examples it provides.
    indices_by_record = defaultdict(list)
    for label in labels:
        for record, index in select_evenly(instances_by_label[label], MAX_EXAMPLES_PER_LABEL):
            indices_by_record[record].append(index)
    examples_by_label = defaultdict(list)
    for record, indices in indices_by_record.items():
        image = read_image(record.path)
        for index in indices:
            example = _crop_box(image, record.boxes_px[index]) if len(record.boxes_px) else image
            thumbnail = resize_longer_side(example, EXAMPLE_PX)
            examples_by_label[record.labels[index]].append((thumbnail, format_caption(record)))
    return [Gallery(label, examples_by_label[label]) for label in labels]


def _crop_box(image: ImageArray, box_px: Boxes) -> ImageArray:
    left, top = np.floor(box_px[:2]).astype(int)
    right, bottom = np.ceil(box_px[2:]).astype(int)
    return image[top:bottom, left:right]
