"""LabelMe: a JSON file per image."""

import math
from collections import defaultdict
from itertools import chain
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from trapd.errors import TrapdError
from trapd_training.datasets.annotations import RawAnnotation, compute_polygon_box, to_boxes

# Shapes whose points span their box. `rotation` is X-AnyLabeling's rotated rectangle, and the points of a
# `mask` are the corners of its box.
POLYGONAL_SHAPE_TYPES = (None, "rectangle", "polygon", "rotation", "oriented_rectangle", "mask")


class LabelMeShape(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False)

    label: str
    points: list[tuple[float, float]] = Field(min_length=1)
    shape_type: str | None = None
    group_id: str | None = None


class LabelMeDocument(BaseModel):
    shapes: list[LabelMeShape]
    image_width: float | None = Field(default=None, validation_alias="imageWidth")
    image_height: float | None = Field(default=None, validation_alias="imageHeight")


def is_labelme(document: dict[str, Any]) -> bool:
    return "shapes" in document


def read_labelme(path: Path, document: dict[str, Any], image_path: Path) -> RawAnnotation:
    labelme = LabelMeDocument.model_validate(document)
    coordinates_by_instance: dict[tuple[str, str | int], list[float]] = defaultdict(list)
    for index, shape in enumerate(labelme.shapes):
        # Polygons with the same label and group are the visible parts of one insect.
        group_id = shape.group_id if shape.shape_type == "polygon" else None
        coordinates_by_instance[shape.label, group_id or index] += _get_coordinates(shape, path)
    return RawAnnotation(
        image_path,
        path,
        labels=[label for label, _ in coordinates_by_instance],
        corners=to_boxes(
            [compute_polygon_box(coordinates) for coordinates in coordinates_by_instance.values()]
        ),
        declared_wh=(labelme.image_width or 0, labelme.image_height or 0),
    )


def _get_coordinates(shape: LabelMeShape, path: Path) -> list[float]:
    """Return points that span the shape's box, as x, y, x, y and so on."""
    if shape.shape_type == "circle":
        center_x, center_y = shape.points[0]
        radius = math.dist(shape.points[0], shape.points[-1])
        return [center_x - radius, center_y - radius, center_x + radius, center_y + radius]
    if shape.shape_type not in POLYGONAL_SHAPE_TYPES:
        raise TrapdError(
            f"{path}: {shape.label!r} has shape_type {shape.shape_type!r}, which defines no box. "
            "Draw a rectangle, a polygon or a circle, or delete it."
        )
    return list(chain.from_iterable(shape.points))
