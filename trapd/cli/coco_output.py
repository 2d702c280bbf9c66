"""The COCO file of `trapd count --coco`, which pre-labels images for an annotation tool."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from trapd.core.boxes import intersect_boxes
from trapd.core.detections import Detections
from trapd.core.faults import Fault
from trapd.core.records import ModelMetadata
from trapd.errors import TrapdError
from trapd.utils.arrays import ImageArray
from trapd.utils.filesystem import write_atomically

DEFAULT_FILE_NAME = "annotations.json"
DESCRIPTION = "Unreviewed detections of trapd count"
# How a file of this module starts. Annotation tools write their own `info`.
_SIGNATURE = f'{{"info": {{"description": "{DESCRIPTION}"'.encode()


def prepare_coco_path(path: Path) -> Path:
    """Return the file to write for `--coco path`. Raise `TrapdError` if that could destroy labels."""
    if path.is_dir():
        path /= DEFAULT_FILE_NAME
    if path.suffix.lower() != ".json":
        raise TrapdError(f"--coco is {path}; expected a .json file, or an existing directory.")
    if path.exists() and path.stat().st_size:
        with path.open("rb") as file:
            if file.read(len(_SIGNATURE)) != _SIGNATURE:
                raise TrapdError(f"{path} exists, and trapd count did not write it. Pass --coco a new file.")
    path.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(path.parent, os.W_OK):
        raise TrapdError(f"Cannot write to {path.parent}. Pass --coco a file in another directory.")
    return path


class CocoOutput:
    """Collects the detections of the images under `input_paths`."""

    def __init__(
        self, path: Path, input_paths: Sequence[Path], model: ModelMetadata, px_per_mm: float
    ) -> None:
        self._path = path
        # CVAT and Label Studio match a file name to the end of an image's path, so it has no extra prefix.
        self._image_directory = _find_common_directory(input_paths)
        self._model = model
        self._px_per_mm = px_per_mm
        # CVAT reads category 0 as no label.
        self._category_ids = {label: index for index, label in enumerate(model.groups, 1)}
        self._images: list[dict[str, object]] = []
        self._annotations: list[dict[str, object]] = []

    def add_image(
        self, path: Path, image: ImageArray, detections: Detections, warnings: Sequence[Fault]
    ) -> None:
        """Add `image`, which has its EXIF orientation applied, as both tools display it."""
        height, width = image.shape[:2]
        image_id = len(self._images) + 1
        self._images.append(
            {
                "id": image_id,
                "file_name": os.path.relpath(path, self._image_directory),
                "width": width,
                "height": height,
                "warnings": [warning.code.value for warning in warnings],
            }
        )
        boxes_px = intersect_boxes(detections.boxes_px.astype(float), np.array([0.0, 0.0, width, height]))
        rows = zip(boxes_px.round(1).tolist(), detections.labels, detections.scores.tolist(), strict=True)
        for (left, top, right, bottom), label, score in rows:
            self._annotations.append(
                {
                    "id": len(self._annotations) + 1,
                    "image_id": image_id,
                    "category_id": self._category_ids[label],
                    "bbox": [left, top, round(right - left, 1), round(bottom - top, 1)],
                    "area": round((right - left) * (bottom - top), 1),
                    "iscrowd": 0,
                    "segmentation": [],
                    "score": round(score, 3),
                }
            )

    def write_file(self) -> None:
        info = {
            "description": DESCRIPTION,
            "model": self._model.id,
            "px_per_mm": self._px_per_mm,
            "image_directory": os.path.relpath(self._image_directory, self._path.parent),
        }
        document = {
            "info": info,
            "licenses": [],
            "categories": self._serialize_categories(),
            "images": self._images,
            "annotations": self._annotations,
        }
        write_atomically(self._path, json.dumps(document).encode())

    def _serialize_categories(self) -> list[dict[str, object]]:
        taxonomy = self._model.taxonomy
        categories: list[dict[str, object]] = []
        for label, category_id in self._category_ids.items():
            group, chinese_name, scientific_name = taxonomy[label]
            names = {"scientific_name": scientific_name, "chinese_name": chinese_name}
            known_names = {key: name for key, name in names.items() if name}
            categories.append({"id": category_id, "name": label, "supercategory": group, **known_names})
        return categories


def _find_common_directory(paths: Sequence[Path]) -> str:
    """Return the innermost directory that is or contains each existing path, without resolving symlinks."""
    # The methods of `Path` raise if a name is too long or access is denied.
    directories = [
        os.path.abspath(path if os.path.isdir(path) else path.parent)  # noqa: PTH100, PTH112
        for path in paths
        if os.path.exists(path)  # noqa: PTH110
    ]
    return os.path.commonpath(directories or [str(Path.cwd())])
