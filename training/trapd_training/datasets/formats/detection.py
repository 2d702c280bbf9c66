"""Reads box annotations in every format. LabelImg switches format with one click, so they may be mixed."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trapd.errors import TrapdError
from trapd_training.datasets.annotations import RawAnnotation, to_boxes
from trapd_training.datasets.discovery import FileIndex, normalize_name, read_text, translate_read_errors
from trapd_training.datasets.formats.box_columns import is_box_table
from trapd_training.datasets.formats.box_table import read_box_table
from trapd_training.datasets.formats.coco import is_coco, read_coco
from trapd_training.datasets.formats.createml import is_createml, read_createml
from trapd_training.datasets.formats.cvat import is_cvat, read_cvat
from trapd_training.datasets.formats.label_studio import (
    is_label_studio,
    is_label_studio_table,
    read_label_studio,
    read_label_studio_table,
)
from trapd_training.datasets.formats.labelme import is_labelme, read_labelme
from trapd_training.datasets.formats.via import convert_via_table, is_via, is_via_table, read_via
from trapd_training.datasets.formats.voc import is_voc, parse_xml, read_voc
from trapd_training.datasets.formats.yolo import read_yolo
from trapd_training.datasets.image_index import MISSING_IMAGE_WARNING, ImageIndex
from trapd_training.datasets.schema import WarningLog
from trapd_training.datasets.tables import ImageTable


def has_boxes(table: ImageTable) -> bool:
    return is_via_table(table) or is_box_table(table) or is_label_studio_table(table)


def read_box_annotations(
    files: FileIndex,
    tables: Sequence[ImageTable],
    label_columns: Sequence[str],
    images: ImageIndex,
    warnings: WarningLog,
) -> list[RawAnnotation] | None:
    """Return the boxes of all annotation files and of `tables`, or None if there is no such file or table."""
    paths = files.list_annotation_files(".json", ".xml")
    reader = _DocumentReader(images, {normalize_name(path.stem) for path in paths}, label_columns, warnings)
    annotations: list[RawAnnotation] = []
    unrecognized_paths = []
    for path in paths:
        file_annotations = reader.read_xml(path) if path.suffix.lower() == ".xml" else reader.read_json(path)
        if file_annotations is None:
            unrecognized_paths.append(path)
        else:
            annotations += file_annotations
    warnings.add_warning("Skipped XML and JSON files that are in no supported format", *unrecognized_paths)
    for table in tables:
        annotations += reader.read_table(table)

    annotations += read_yolo(files, images, warnings)
    if tables or len(unrecognized_paths) < len(paths):
        return annotations
    if not files.is_single_file:
        annotations += _create_yolo_backgrounds(files, annotations, warnings)
    return annotations or None


@dataclass(frozen=True)
class _DocumentReader:
    """Reads XML files, JSON files and tables. For a file in an unrecognized format, the result is None."""

    images: ImageIndex
    # The normalized stems of all XML and JSON files.
    annotation_stems: Collection[str]
    label_columns: Sequence[str]
    warnings: WarningLog

    def read_xml(self, path: Path) -> list[RawAnnotation] | None:
        root = parse_xml(path)
        if is_cvat(root):
            return list(read_cvat(path, root, self.images, self.warnings))
        if not is_voc(root):
            return None
        image_path = self._find_image(path, root.findtext("filename", ""))
        return [read_voc(path, root, image_path)] if image_path else []

    def read_json(self, path: Path) -> list[RawAnnotation] | None:
        document = _parse_json(path)
        with translate_read_errors(path):
            if isinstance(document, dict):
                return self._read_json_object(path, document)
            return self._read_json_list(path, document) if isinstance(document, list) else None

    def read_table(self, table: ImageTable) -> list[RawAnnotation]:
        with translate_read_errors(table.path):
            if is_via_table(table):
                document = convert_via_table(table)
                return list(read_via(table.path, document, self.label_columns, self.images, self.warnings))
            if is_label_studio_table(table):
                return list(read_label_studio_table(table, self.images, self.warnings))
            return list(read_box_table(table, self.label_columns, self.images, self.warnings))

    def _read_json_object(self, path: Path, document: dict[str, Any]) -> list[RawAnnotation] | None:
        if is_labelme(document):
            image_path = self._find_image(path, str(document.get("imagePath", "")))
            return [read_labelme(path, document, image_path)] if image_path else []
        if is_coco(document):
            return list(read_coco(path, document, self.images, self.warnings))
        if is_via(document):
            return list(read_via(path, document, self.label_columns, self.images, self.warnings))
        # Some programs write a file for each image, without the list around it.
        return self._read_json_list(path, [document])

    def _read_json_list(self, path: Path, entries: list[Any]) -> list[RawAnnotation] | None:
        if is_label_studio(entries):
            return list(read_label_studio(path, entries, self.images, self.warnings))
        if is_createml(entries):
            return list(read_createml(path, entries, self.images, self.warnings))
        return None

    def _find_image(self, annotation_path: Path, declared_path: str) -> Path | None:
        if image_path := self.images.find_by_stem(annotation_path, annotation_path.stem, declared_path):
            return image_path
        # `declared_path` is often stale, so it cannot claim an image that has an annotation file of its own.
        image_path = self.images.find_by_reference(declared_path, annotation_path)
        if image_path and normalize_name(image_path.stem) not in self.annotation_stems:
            self.warnings.add_warning(
                "Matched images by the file name inside their annotation files; check them", annotation_path
            )
            return image_path
        self.warnings.add_warning(MISSING_IMAGE_WARNING, annotation_path)
        return None


def _parse_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise TrapdError(f"{path} is not valid JSON: {error}. Fix it, or export it again.") from None


def _create_yolo_backgrounds(
    files: FileIndex, annotations: Sequence[RawAnnotation], warnings: WarningLog
) -> list[RawAnnotation]:
    """Return an empty annotation for each image without a YOLO file, which YOLO treats as background.

    A directory in which no image has a file is taken to be unlabeled, and is skipped.
    """
    labeled_paths = {annotation.image_path for annotation in annotations}
    labeled_directories = {path.parent for path in labeled_paths}
    background_paths = [
        path for path in files.image_paths if path not in labeled_paths and path.parent in labeled_directories
    ]
    warnings.add_warning(
        "Treated images with no YOLO file as empty; remove any that are merely unlabeled", *background_paths
    )
    return [RawAnnotation(path, path, labels=[], corners=to_boxes([])) for path in background_paths]
