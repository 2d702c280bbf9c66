"""Writes reviewed crops and frames as a COCO dataset, for the station's export and the office's."""

import hashlib
import json
import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, NamedTuple

from trapd.core.labels import OTHER_GROUP, SubjectInfo, Taxonomy
from trapd.core.records import Crop
from trapd.errors import TrapdError
from trapd.i18n import Translator
from trapd.i18n.display_names import get_label_name
from trapd.utils.filesystem import sanitize_filename
from trapd.vision.image_io import decode_image

ANNOTATIONS_FILE = "annotations.json"
# Training recognizes an export by this text.
DESCRIPTION = "Reviewed by technicians with trapd"
# The category of insects that nobody has labeled. Without a box, they would be trained as background.
UNREVIEWED_CATEGORY = "unreviewed_insect"
# The directory of the crops that reviewers rejected. They have no box.
FALSE_POSITIVE_DIRECTORY = "not_an_insect"
_DIGEST_LENGTH = 16


class StationInfo(NamedTuple):
    id: str
    name: str | None = None
    latitude: float | None = None
    longitude: float | None = None


class Capture(NamedTuple):
    """Where and when an image was taken."""

    station: StationInfo
    night: str
    # The start of the sweep, if known.
    time_s: float | None


class InsectLabel(NamedTuple):
    # Its first observation, as "SWEEP:INDEX".
    ref: str
    # None for a false positive.
    label: str | None
    # None for an insect that a technician added.
    model_label: str | None


@dataclass
class ExportCounts:
    image_count: int = 0
    box_count: int = 0
    reviewed_box_count: int = 0
    crop_count: int = 0


@dataclass
class _Document:
    images: list[dict[str, Any]] = field(default_factory=list)
    annotations: list[dict[str, Any]] = field(default_factory=list)


@contextmanager
def create_dataset(
    output_directory: Path, taxonomy: Taxonomy, crops_file: str = ANNOTATIONS_FILE
) -> Iterator["CocoWriter"]:
    """Yield a writer. `output_directory` appears only once the block has succeeded."""
    if output_directory.exists() and (not output_directory.is_dir() or any(output_directory.iterdir())):
        raise TrapdError(f"{output_directory} already exists. Choose a new or empty directory.")
    output_directory.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=output_directory.parent) as temp_directory:
        dataset_directory = Path(temp_directory, "dataset")
        dataset_directory.mkdir()
        writer = CocoWriter(dataset_directory, taxonomy, crops_file)
        yield writer
        writer.write_annotations()
        dataset_directory.replace(output_directory)


class CocoWriter:
    def __init__(self, directory: Path, taxonomy: Taxonomy, crops_file: str) -> None:
        """Frames are listed in `ANNOTATIONS_FILE`, and crops in `crops_file`, which may be the same."""
        self.counts = ExportCounts()
        self._directory = directory
        self._taxonomy = taxonomy
        self._documents = {ANNOTATIONS_FILE: _Document(), crops_file: _Document()}
        self._frames = self._documents[ANNOTATIONS_FILE]
        self._crops = self._documents[crops_file]
        self._category_ids: dict[str, int] = {}

    def add_crop(self, capture: Capture, insect: InsectLabel, crop: Crop, box_mm: Sequence[float]) -> None:
        """Add a square crop. `box_mm` is the width and height of the box at its center."""
        label_directory = FALSE_POSITIVE_DIRECTORY
        if insect.label is not None:
            label_directory = f"crops/{sanitize_filename(insect.label)}"
        file_name = f"{label_directory}/{_build_file_name(capture, insect.ref)}"
        (self._directory / label_directory).mkdir(parents=True, exist_ok=True)
        (self._directory / file_name).write_bytes(crop.jpeg)
        side_px = len(decode_image(crop.jpeg))
        image = _describe_image(self._crops, capture, file_name, (side_px, side_px), crop.px_per_mm)
        self._crops.images.append(image | {"crop": True, "insect_id": _build_insect_id(capture, insect)})
        self.counts.crop_count += 1
        if insect.label is not None:
            width_px, height_px = (min(length_mm * crop.px_per_mm, side_px) for length_mm in box_mm)
            bbox = ((side_px - width_px) / 2, (side_px - height_px) / 2, width_px, height_px)
            self._add_annotation(self._crops, capture, insect, bbox)

    def add_frame(
        self, capture: Capture, frame_id: str, path: Path, size_wh: tuple[int, int], px_per_mm: float
    ) -> None:
        """Copy the frame at `path`. `frame_id` must be unique within the station."""
        file_name = _build_file_name(capture, frame_id)
        shutil.copyfile(path, self._directory / file_name)
        self._frames.images.append(_describe_image(self._frames, capture, file_name, size_wh, px_per_mm))
        self.counts.image_count += 1

    def add_box(self, capture: Capture, insect: InsectLabel, box_px: Sequence[float]) -> None:
        """Add a box, given by its corners, to the latest frame."""
        left, top, right, bottom = box_px
        self._add_annotation(self._frames, capture, insect, (left, top, right - left, bottom - top))
        self.counts.box_count += 1
        if insect.label != UNREVIEWED_CATEGORY:
            self.counts.reviewed_box_count += 1

    def write_annotations(self) -> None:
        translator = Translator("zh").with_taxonomy(self._taxonomy)
        categories = [self._describe_category(name, translator) for name in self._category_ids]
        for file_name, document in self._documents.items():
            info: dict[str, object] = {
                "description": DESCRIPTION,
                "date_created": _format_time(time.time()),
            }
            scales = {image["px_per_mm"] for image in document.images}
            if len(scales) == 1:
                info["px_per_mm"] = scales.pop()
            coco = {
                "info": info,
                "images": document.images,
                "annotations": document.annotations,
                "categories": categories,
            }
            (self._directory / file_name).write_text(json.dumps(coco), encoding="utf-8")

    def _add_annotation(
        self, document: _Document, capture: Capture, insect: InsectLabel, bbox: Sequence[float]
    ) -> None:
        assert insect.label is not None
        document.annotations.append(
            {
                "id": len(document.annotations) + 1,
                "image_id": len(document.images),
                "category_id": self._category_ids.setdefault(insect.label, len(self._category_ids) + 1),
                "bbox": [round(value, 1) for value in bbox],
                "area": round(bbox[2] * bbox[3], 1),
                "iscrowd": 0,
                "insect_id": _build_insect_id(capture, insect),
                "model_label": insect.model_label,
                "box_by": "model" if insect.model_label else "technician's point",
            }
        )

    def _describe_category(self, name: str, translator: Translator) -> dict[str, object]:
        subject = self._taxonomy.get(name, SubjectInfo(OTHER_GROUP))
        display_name = get_label_name(name, translator)
        return {
            "id": self._category_ids[name],
            "name": name,
            "supercategory": subject.group,
            "scientific_name": subject.scientific_name,
            "chinese_name": subject.chinese_name or (None if display_name.isascii() else display_name),
        }


def _describe_image(
    document: _Document, capture: Capture, file_name: str, size_wh: tuple[int, int], px_per_mm: float
) -> dict[str, Any]:
    """Return the entry of the next image of `document`."""
    station = capture.station
    return {
        "id": len(document.images) + 1,
        "file_name": file_name,
        "width": size_wh[0],
        "height": size_wh[1],
        "px_per_mm": px_per_mm,
        "station": station.id,
        "station_name": station.name,
        "latitude": station.latitude,
        "longitude": station.longitude,
        "night": capture.night,
        "date_captured": None if capture.time_s is None else _format_time(capture.time_s),
    }


def _build_insect_id(capture: Capture, insect: InsectLabel) -> str:
    return f"{capture.station.id}/{insect.ref}"


def _build_file_name(capture: Capture, image_id: str) -> str:
    """Return a name that is the same in every export, and unique even on a case-insensitive file system."""
    digest = hashlib.sha256(f"{capture.station.id}/{image_id}".encode()).hexdigest()[:_DIGEST_LENGTH]
    return f"{sanitize_filename(capture.station.id)}_{sanitize_filename(capture.night)}_{digest}.jpg"


def _format_time(time_s: float) -> str:
    return datetime.fromtimestamp(time_s, timezone.utc).isoformat(timespec="seconds")
