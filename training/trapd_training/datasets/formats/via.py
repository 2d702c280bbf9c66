"""VGG Image Annotator (VIA) 1 and 2: its CSV and JSON exports, and its project file."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, Field, NonNegativeFloat, TypeAdapter, field_validator
from pydantic.dataclasses import dataclass

from trapd.errors import TrapdError
from trapd_training.datasets.annotations import LENIENT_CONFIG, RawAnnotation, to_boxes
from trapd_training.datasets.discovery import find_split_in_filename
from trapd_training.datasets.formats.box_columns import join_label, select_label_columns
from trapd_training.datasets.image_index import ImageIndex
from trapd_training.datasets.schema import WarningLog
from trapd_training.datasets.shapes import compute_ellipse_box
from trapd_training.datasets.tables import ImageTable

PROJECT_KEY = "_via_img_metadata"
SHAPE_COLUMN = "region_shape_attributes"
ATTRIBUTES_COLUMN = "region_attributes"


@dataclass(config=LENIENT_CONFIG, slots=True)
class ViaRectangle:
    name: Literal["rect"]
    x: float
    y: float
    width: NonNegativeFloat
    height: NonNegativeFloat

    def compute_box(self) -> list[float]:
        return [self.x, self.y, self.x + self.width, self.y + self.height]


@dataclass(config=LENIENT_CONFIG, slots=True)
class ViaPolygon:
    name: Literal["polygon"]
    all_points_x: list[float] = Field(min_length=3)
    all_points_y: list[float] = Field(min_length=3)

    def compute_box(self) -> list[float]:
        return [
            min(self.all_points_x),
            min(self.all_points_y),
            max(self.all_points_x),
            max(self.all_points_y),
        ]


@dataclass(config=LENIENT_CONFIG, slots=True)
class ViaEllipse:
    name: Literal["ellipse", "circle"]
    cx: float
    cy: float
    rx: float = Field(validation_alias=AliasChoices("rx", "r"))
    ry: float = Field(validation_alias=AliasChoices("ry", "r"))
    # In radians.
    theta: float = Field(default=0, ge=-math.tau, le=math.tau)

    def compute_box(self) -> list[float]:
        return compute_ellipse_box((self.cx, self.cy), self.rx, self.ry, math.degrees(self.theta))


@dataclass(slots=True)
class ViaRegion:
    shape_attributes: Annotated[ViaRectangle | ViaPolygon | ViaEllipse, Field(discriminator="name")]
    region_attributes: dict[str, Any]


class ViaImage(BaseModel):
    filename: str
    regions: list[ViaRegion]

    @field_validator("regions", mode="before")
    @classmethod
    def _convert_to_list(cls, regions: object) -> object:
        """VIA 1 keys the regions by index."""
        return list(regions.values()) if isinstance(regions, dict) else regions


IMAGES_ADAPTER = TypeAdapter(dict[str, ViaImage])


def is_via(document: dict[str, Any]) -> bool:
    return PROJECT_KEY in document or any(
        isinstance(entry, dict) and "filename" in entry and "regions" in entry for entry in document.values()
    )


def read_via(
    path: Path,
    document: dict[str, Any],
    requested_columns: Sequence[str],
    images: ImageIndex,
    warnings: WarningLog,
) -> Iterator[RawAnnotation]:
    """`requested_columns` names the region attribute that has the label, if there are several."""
    entries = IMAGES_ADAPTER.validate_python(document.get(PROJECT_KEY, document)).values()
    attributes = [_format_attributes(region) for entry in entries for region in entry.regions]
    if not attributes:
        raise TrapdError(f"{path} has no regions. Pass images that contain no pest with --others.")
    names = list(dict.fromkeys(name for values in attributes for name in values))
    label_names = names
    if requested_columns or len(names) != 1:
        label_names = select_label_columns(path, names, attributes, requested_columns)
    for entry in entries:
        labels = [join_label(_format_attributes(region), label_names) for region in entry.regions]
        if image_path := images.find_or_warn(entry.filename, path, warnings):
            boxes = to_boxes([region.shape_attributes.compute_box() for region in entry.regions])
            yield RawAnnotation(image_path, path, labels, boxes, split=find_split_in_filename(path))


def is_via_table(table: ImageTable) -> bool:
    return SHAPE_COLUMN in table.columns and ATTRIBUTES_COLUMN in table.columns


def convert_via_table(table: ImageTable) -> dict[str, Any]:
    """Return the JSON export that has the same regions as the CSV export `table`."""
    document: dict[str, Any] = {}
    for row in table.rows:
        entry = document.setdefault(row.image_reference, {"filename": row.image_reference, "regions": []})
        if shape := table.parse_json_cell(row, SHAPE_COLUMN):
            attributes = table.parse_json_cell(row, ATTRIBUTES_COLUMN)
            entry["regions"].append({"shape_attributes": shape, "region_attributes": attributes})
    return document


def _format_attributes(region: ViaRegion) -> Mapping[str, str]:
    """Return each attribute as text. That of a checkbox is its checked option, if it has exactly one."""
    texts = {}
    for name, value in region.region_attributes.items():
        options = [option for option in value if value[option]] if isinstance(value, dict) else [value]
        texts[name] = str(options[0]) if len(options) == 1 and options[0] is not None else ""
    return texts
