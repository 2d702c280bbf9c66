"""CreateML: a JSON list of images, whose boxes have a center and a size in pixels."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import AliasChoices, Field, NonNegativeFloat, TypeAdapter
from pydantic.dataclasses import dataclass

from trapd_training.datasets.annotations import LENIENT_CONFIG, RawAnnotation, to_boxes
from trapd_training.datasets.discovery import find_split_in_filename
from trapd_training.datasets.image_index import ImageIndex
from trapd_training.datasets.schema import WarningLog
from trapd_training.datasets.shapes import compute_centered_box

# Apple's app, LabelImg, Roboflow and RectLabel differ in these keys.
IMAGE_KEYS = ("image", "imagefilename", "imageFilename", "imageURL", "filename", "path")
ANNOTATION_KEYS = ("annotations", "annotation")


@dataclass(config=LENIENT_CONFIG, slots=True)
class CreateMlCoordinates:
    x: float
    y: float
    width: NonNegativeFloat
    height: NonNegativeFloat

    def compute_box(self) -> list[float]:
        return compute_centered_box((self.x, self.y), (self.width, self.height))


@dataclass(config=LENIENT_CONFIG, slots=True)
class CreateMlAnnotation:
    label: str
    coordinates: CreateMlCoordinates


@dataclass(config=LENIENT_CONFIG)
class CreateMlImage:
    reference: str = Field(validation_alias=AliasChoices(*IMAGE_KEYS))
    annotations: list[CreateMlAnnotation] = Field(validation_alias=AliasChoices(*ANNOTATION_KEYS))


IMAGES_ADAPTER = TypeAdapter(list[CreateMlImage])


def is_createml(entries: list[Any]) -> bool:
    return any(
        isinstance(entry, dict)
        and any(key in entry for key in IMAGE_KEYS)
        and any(_is_annotation_list(entry.get(key)) for key in ANNOTATION_KEYS)
        for entry in entries
    )


def _is_annotation_list(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) and "coordinates" in item for item in value)


def read_createml(
    path: Path, entries: list[Any], images: ImageIndex, warnings: WarningLog
) -> Iterator[RawAnnotation]:
    split = find_split_in_filename(path)
    for entry in IMAGES_ADAPTER.validate_python(entries):
        if image_path := images.find_or_warn(entry.reference, path, warnings):
            yield RawAnnotation(
                image_path,
                path,
                labels=[annotation.label for annotation in entry.annotations],
                corners=to_boxes([annotation.coordinates.compute_box() for annotation in entry.annotations]),
                split=split,
            )
