"""COCO: one JSON file for many images."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, Field, FiniteFloat, PositiveFloat, TypeAdapter, ValidationError
from pydantic.dataclasses import dataclass

from trapd.core.labels import SubjectInfo
from trapd.errors import TrapdError
from trapd.reports.coco_dataset import DESCRIPTION
from trapd.utils.arrays import Floats
from trapd_training.datasets.annotations import LENIENT_CONFIG, RawAnnotation, compute_polygon_box, to_boxes
from trapd_training.datasets.discovery import find_split_in_filename
from trapd_training.datasets.image_index import MISSING_IMAGE_WARNING, ImageIndex
from trapd_training.datasets.reviews import EXPORT_TIME_TAG, INSECT_TAG, NIGHT_TAG, STATION_TAG
from trapd_training.datasets.schema import WarningLog

# Some tools write the box as a polygon, which is not an outline.
MIN_OUTLINE_POINTS = 6
_SUBJECT_ADAPTER = TypeAdapter(SubjectInfo)


@dataclass(config=LENIENT_CONFIG)
class CocoInfo:
    description: Any = None
    date_created: Any = None
    px_per_mm: PositiveFloat | None = None
    unlabeled_below_px: float = Field(default=0, validation_alias="unlabelled_below_px")
    # From `trapd count`: the directory that file names are relative to, itself relative to the file.
    image_directory: str | None = None


@dataclass(config=LENIENT_CONFIG)
class CocoImage:
    id: str
    file_name: str
    width: float | None = None
    height: float | None = None
    # trapd's exports add these. Other tools may use the same keys for values of any type.
    px_per_mm: PositiveFloat | None = None
    night: Any = None
    station: Any = None
    crop: Any = None
    insect_id: Any = None


@dataclass(config=LENIENT_CONFIG)
class CocoCategory:
    id: str
    name: str
    supercategory: Any = None
    scientific_name: Any = None
    chinese_name: Any = None


@dataclass(config=LENIENT_CONFIG, slots=True)
class CocoAnnotation:
    image_id: str
    category_id: str
    bbox: tuple[float, ...] | None = None
    segmentation: Any = None
    iscrowd: bool | None = None


class CocoPolygons(BaseModel):
    segmentation: list[list[FiniteFloat]]


class CocoDocument(BaseModel):
    info: CocoInfo = Field(default_factory=CocoInfo)
    images: list[CocoImage]
    categories: list[CocoCategory] = Field(default_factory=list)
    annotations: list[CocoAnnotation]


def is_coco(document: dict[str, Any]) -> bool:
    return "images" in document and "annotations" in document


def read_coco(
    path: Path, document: dict[str, Any], images: ImageIndex, warnings: WarningLog
) -> Iterator[RawAnnotation]:
    if not isinstance(document.get("info"), dict):
        # Scripts write values of any type here.
        document = document | {"info": {}}
    coco = CocoDocument.model_validate(document)
    category_names = _index_names(path, "categories", ((item.id, item.name) for item in coco.categories))
    file_names = _index_names(path, "images", ((item.id, item.file_name) for item in coco.images))
    annotations_by_image = defaultdict(list)
    for annotation in coco.annotations:
        if annotation.image_id not in file_names:
            raise _create_unknown_id_error(path, "image_id", annotation.image_id)
        if annotation.category_id not in category_names:
            raise _create_unknown_id_error(path, "category_id", annotation.category_id)
        annotations_by_image[annotation.image_id].append(annotation)

    is_export = coco.info.description == DESCRIPTION
    # Other tools' supercategories are not pest groups.
    taxonomy = _parse_taxonomy(coco.categories) if is_export else {}
    split = find_split_in_filename(path)
    for image in coco.images:
        annotations = annotations_by_image[image.id]
        image_path = _find_image(image.file_name, path, coco.info, images)
        if not image_path:
            warnings.add_warning(MISSING_IMAGE_WARNING, f"{image.file_name} in {path}")
        elif any(annotation.iscrowd for annotation in annotations):
            warnings.add_warning(
                "Skipped images with an iscrowd region, which is neither one insect nor background",
                image_path,
            )
        else:
            yield RawAnnotation(
                image_path,
                path,
                labels=[category_names[annotation.category_id] for annotation in annotations],
                corners=to_boxes([_parse_box(annotation, path) for annotation in annotations]),
                declared_wh=(image.width or 0, image.height or 0),
                split=split,
                px_per_mm=image.px_per_mm or coco.info.px_per_mm,
                unlabeled_below_px=coco.info.unlabeled_below_px,
                tags=_get_tags(image, coco.info),
                is_crop=is_export and image.crop is True,
                taxonomy=taxonomy,
                outlines_px=tuple(map(_parse_outline, annotations)),
            )


def _find_image(file_name: str, path: Path, info: CocoInfo, images: ImageIndex) -> Path | None:
    if info.image_directory:
        image_path = os.path.normpath(path.parent / info.image_directory / file_name)
        # `Path.is_file` raises if the name is too long.
        if os.path.isfile(image_path):  # noqa: PTH113
            return Path(image_path)
    return images.find_by_reference(file_name, path)


def _get_tags(image: CocoImage, info: CocoInfo) -> dict[str, str]:
    if info.description != DESCRIPTION:
        return {NIGHT_TAG: str(image.night)} if image.night else {}
    tags = {NIGHT_TAG: image.night, STATION_TAG: image.station, EXPORT_TIME_TAG: info.date_created}
    if image.crop is True:
        tags[INSECT_TAG] = image.insect_id or image.file_name
    return {name: str(value or "") for name, value in tags.items()}


def _parse_taxonomy(categories: Iterable[CocoCategory]) -> dict[str, SubjectInfo]:
    return {
        category.name: _SUBJECT_ADAPTER.validate_python(
            (category.supercategory, category.chinese_name, category.scientific_name)
        )
        for category in categories
        if category.supercategory
    }


def _create_unknown_id_error(path: Path, field_name: str, value: str) -> TrapdError:
    return TrapdError(
        f"{path}: an annotation has {field_name} {value}, which the file does not define. Export it again."
    )


def _index_names(path: Path, section: str, ids_and_names: Iterable[tuple[str, str]]) -> dict[str, str]:
    name_by_id: dict[str, str] = {}
    for item_id, name in ids_and_names:
        first_name = name_by_id.setdefault(item_id, name)
        if first_name != name:
            raise TrapdError(
                f"{path}: the {section} {first_name!r} and {name!r} both have id {item_id}. Renumber one."
            )
    return name_by_id


def _parse_outline(annotation: CocoAnnotation) -> tuple[Floats, ...]:
    """Return the annotation's valid polygons, each as rows of (x, y)."""
    try:
        polygons = CocoPolygons(segmentation=annotation.segmentation).segmentation
    except ValidationError:
        return ()
    return tuple(
        np.reshape(polygon, (-1, 2))
        for polygon in polygons
        if len(polygon) >= 2 * MIN_OUTLINE_POINTS and len(polygon) % 2 == 0
    )


def _parse_box(annotation: CocoAnnotation, path: Path) -> list[float]:
    """Return the corners of `bbox`, or of the polygons if there is no `bbox`."""
    if annotation.bbox and len(annotation.bbox) == 4:
        left, top, width, height = annotation.bbox
        return [left, top, left + width, top + height]
    if not annotation.bbox and isinstance(annotation.segmentation, list):
        polygons = CocoPolygons(segmentation=annotation.segmentation).segmentation
        coordinates = list(chain.from_iterable(polygons))
        if len(coordinates) >= 4:
            return compute_polygon_box(coordinates)
    raise TrapdError(
        f"{path}: an annotation of image_id {annotation.image_id} has bbox {annotation.bbox}; "
        "expected four numbers."
    )
