"""The format-independent description of a dataset: its specification, records and warnings."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Annotated, Literal

import cv2
import numpy as np
from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from trapd.core.boxes import get_box_sizes
from trapd.core.labels import Taxonomy
from trapd.errors import TrapdError
from trapd.utils.arrays import Boxes, Floats, ImageArray
from trapd.vision.image_io import read_image

DatasetKind = Literal["boxes", "classes", "masks"]
Split = Literal["train", "val", "test"]
# For each box, the polygons that outline its insect, if any. Empty if the format has no polygons.
Outlines = tuple[tuple[Floats, ...], ...]
# Red, green, blue.
Color = tuple[int, int, int]
# A saved spec may be loaded from another working directory. Symlinks are not resolved, because their
# names may identify a split.
AbsolutePath = Annotated[Path, AfterValidator(lambda path: Path(os.path.normpath(path.absolute())))]

SPLITS: tuple[Split, ...] = ("train", "val", "test")
MAX_LISTED_ITEMS = 5
# Legs and wings extend beyond a box by about this fraction of its length.
INPAINT_MARGIN_FRACTION = 0.1


class DatasetSpec(BaseModel):
    """Where a dataset is, and how to read and split it. The aliases are the keys in `run.json`."""

    model_config = ConfigDict(frozen=True, extra="forbid", validate_by_name=True, serialize_by_alias=True)

    paths: tuple[AbsolutePath, ...] = Field(min_length=1)
    # Directories of images that contain no pest, and so need no annotations.
    negative_directories: tuple[AbsolutePath, ...] = Field(
        default=(), validation_alias="others", serialization_alias="others"
    )
    label_renames: dict[str, str] = Field(
        default={}, validation_alias="renames", serialization_alias="renames"
    )
    px_per_mm: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    # The columns of a label table whose values are joined into the label.
    label_columns: tuple[str, ...] = Field(
        default=(), validation_alias="columns", serialization_alias="columns"
    )
    # In the order of their mask values, background first.
    mask_labels: tuple[str, ...] = ()
    # A table with a row per image and a column per tag.
    tags_path: AbsolutePath | None = Field(default=None, validation_alias="tags", serialization_alias="tags")
    # Images with the same value of this tag are assigned to the same split or fold.
    group_by: str | None = None
    validation_fraction: float = Field(
        default=0.2, ge=0, lt=1, validation_alias="val_share", serialization_alias="val_share"
    )
    seed: int = Field(default=0, ge=0)


@dataclass(frozen=True)
class LabeledImage:
    """A decoded image with its boxes."""

    image: ImageArray
    px_per_mm: float
    boxes_px: Boxes
    labels: tuple[str, ...]
    # Insects shorter than this may have no box.
    unlabeled_below_px: float = 0
    outlines_px: Outlines = ()


@dataclass(frozen=True, eq=False)
class ImageRecord:
    """An image file with its annotations. Sizes and boxes apply after its EXIF orientation."""

    path: Path
    size_wh: tuple[int, int]
    # One per box (detection), the image's class (classification), or empty (segmentation).
    labels: tuple[str, ...] = ()
    boxes_px: Boxes = field(default_factory=lambda: np.empty((0, 4)))
    outlines_px: Outlines = ()
    mask_path: Path | None = None
    # The mask was drawn without applying the image's EXIF orientation.
    mask_ignores_orientation: bool = False
    # A station's detections that have no review. They may or may not be pests.
    unreviewed_boxes_px: Boxes = field(default_factory=lambda: np.empty((0, 4)))
    # The split that the dataset's files assign, if any.
    split: Split | None = None
    # Metadata to group results by. The loader always sets the tags `set` and `folder`.
    tags: Mapping[str, str] = field(default_factory=dict)
    px_per_mm: float | None = None
    unlabeled_below_px: float = 0
    # The file or directory that provides the labels.
    annotation_path: Path | None = None
    # The color of each label, if a label map defines them.
    mask_colors: tuple[Color, ...] = ()
    # An exported crop. Only the insect at its center is labeled, and a false positive has no box.
    is_crop: bool = False
    # The groups and names of labels, if the annotation file has them.
    taxonomy: Taxonomy = field(default_factory=dict)

    def require_px_per_mm(self) -> float:
        """Return `px_per_mm`, or raise `TrapdError` if it is unknown."""
        if not self.px_per_mm:
            raise TrapdError(f"The scale of {self.path} is not known. Specify it with --px-per-mm.")
        return self.px_per_mm

    def load_labeled_image(self) -> LabeledImage:
        """Decode the image, and inpaint its unreviewed insects."""
        image = read_image(self.path)
        if len(self.unreviewed_boxes_px):
            image = _inpaint_boxes(image, self.unreviewed_boxes_px, preserved_boxes=self.boxes_px)
        return LabeledImage(
            image,
            self.require_px_per_mm(),
            self.boxes_px,
            self.labels,
            self.unlabeled_below_px,
            self.outlines_px,
        )


@dataclass(frozen=True)
class Dataset:
    kind: DatasetKind
    # For masks, in the order of their values, background first. Otherwise the labels that occur, sorted.
    labels: tuple[str, ...]
    records: tuple[ImageRecord, ...]
    # The table columns that each label is joined from.
    attributes: tuple[str, ...] = ()
    # What the loader repaired or skipped.
    warnings: tuple[str, ...] = ()


class WarningLog:
    """Collects one warning per message, however many files it applies to."""

    def __init__(self) -> None:
        # The inner dictionaries are ordered sets.
        self._items_by_message: dict[str, dict[object, None]] = {}

    def add_warning(self, message: str, *items: object) -> None:
        """Record that `message` applies to `items`. Without items, nothing is recorded."""
        for item in items:
            self._items_by_message.setdefault(message, {})[item] = None

    def format_warnings(self) -> tuple[str, ...]:
        return tuple(
            f"{message}: {format_items(items)}." for message, items in self._items_by_message.items()
        )


def format_items(items: Collection[object]) -> str:
    """Join the first `MAX_LISTED_ITEMS` items with commas, and count the rest."""
    text = ", ".join(map(str, islice(items, MAX_LISTED_ITEMS)))
    if len(items) > MAX_LISTED_ITEMS:
        return f"{text} and {len(items) - MAX_LISTED_ITEMS:,} more"
    return text


def compute_box_lengths_mm(records: Sequence[ImageRecord]) -> Floats:
    """Return the longer side of every box."""
    return np.concatenate(
        [get_box_sizes(record.boxes_px).max(axis=1) / record.require_px_per_mm() for record in records]
    )


def _inpaint_boxes(image: ImageArray, removed_boxes: Boxes, preserved_boxes: Boxes) -> ImageArray:
    mask = np.zeros(image.shape[:2], np.uint8)
    margins_px = INPAINT_MARGIN_FRACTION * get_box_sizes(removed_boxes).max(axis=1, keepdims=True)
    padded_boxes = removed_boxes + margins_px * [-1, -1, 1, 1]
    for mask_value, boxes in ((1, padded_boxes), (0, preserved_boxes)):
        for left, top, right, bottom in boxes.clip(0).round().astype(int):
            mask[top:bottom, left:right] = mask_value
    return cv2.inpaint(image, mask, 3, cv2.INPAINT_TELEA)
