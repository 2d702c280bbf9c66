"""Tables with a row per box: corners, a corner and a size, or a center and a size."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from trapd.errors import TrapdError
from trapd.utils.arrays import Boxes, Floats, Mask
from trapd_training.datasets.annotations import COORDINATE_TOLERANCE_PX, RawAnnotation, to_boxes
from trapd_training.datasets.discovery import normalize_name
from trapd_training.datasets.exif import read_header_or_warn
from trapd_training.datasets.formats.box_columns import (
    FieldSource,
    find_field_sources,
    join_label,
    select_label_columns,
)
from trapd_training.datasets.formats.table_numbers import NumberReader
from trapd_training.datasets.image_index import ImageIndex
from trapd_training.datasets.schema import WarningLog
from trapd_training.datasets.tables import MISSING_VALUE_PATTERN, ImageTable, TableRow, clean_cell

# What the first two numbers of a box are. With "points", all are x, y pairs; otherwise a size follows.
Anchor = Literal["points", "corner", "center", "unstated"]

POINT_FIELDS = (
    ("left", "top", "right", "bottom"),
    *(
        tuple(f"{axis}{index}" for index in indices for axis in "xy")
        for indices in ("0123", "1234", "01", "12")
    ),
)
ANCHOR_BY_FIELDS: dict[tuple[str, str], Anchor] = {
    ("left", "top"): "corner",
    ("x0", "y0"): "corner",
    ("x1", "y1"): "corner",
    ("center_x", "center_y"): "center",
    ("box_x", "box_y"): "corner",
    ("x", "y"): "unstated",
}
SIZE_FIELDS = (("box_width", "box_height"), ("w", "h"), ("width", "height"))
IMAGE_SIZE_FIELDS = (("image_width", "image_height"), ("width", "height"), ("w", "h"))
# The labels of a row that states that its image has no insect.
EMPTY_IMAGE_LABELS = ("", "0", "-", "none", "background", "negative", "empty", "无", "无虫", "背景")
# A normalized box may extend beyond its image, and no insect is this small in pixels.
MAX_NORMALIZED_VALUE = 2
LENGTH_UNIT_PATTERN = re.compile(r"\b[mc]m\b|[毫厘]米", re.IGNORECASE)
HEADINGS_ADVICE = (
    "Name the columns xmin, ymin, xmax, ymax; or xmin, ymin, box_width, box_height; "
    "or x_center, y_center, box_width, box_height."
)


class _Layout(NamedTuple):
    anchor: Anchor
    sources: list[FieldSource]

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(source.column for source in self.sources))


def read_box_table(
    table: ImageTable, requested_columns: Sequence[str], images: ImageIndex, warnings: WarningLog
) -> Iterator[RawAnnotation]:
    sources = find_field_sources(table)
    layout = _select_layout(table, sources)
    other_columns = [name for name in table.columns if all(name != item.column for item in sources.values())]
    all_cells = [row.cells for row in table.rows]
    label_columns = select_label_columns(table.path, other_columns, all_cells, requested_columns)

    rows, image_paths = _resolve_rows(table, layout, images, warnings)
    if not rows:
        return
    reader = NumberReader(table, rows, sources.values())
    labels = [join_label(row.cells, label_columns) for row in rows]
    values = reader.read_numbers(layout.sources)
    has_box = _find_box_rows(table, rows, labels, values)
    _check_no_rotation(reader, sources)
    values /= [100 if source.is_percent else 1 for source in layout.sources]
    is_normalized = _detect_normalized(table, rows, layout, values, has_box)
    corners = _compute_corners(table, rows, layout, values)
    declared_sizes = _read_image_sizes(reader, sources, layout, corners)

    indices_by_image: dict[Path, list[int]] = defaultdict(list)
    for index, image_path in enumerate(image_paths):
        indices_by_image[image_path].append(index)
    if layout.anchor != "points":
        box_indices = {path: [i for i in indices if has_box[i]] for path, indices in indices_by_image.items()}
        _check_anchor(table, layout, values, box_indices, is_normalized, warnings)
    tag_columns = _find_image_columns(rows, indices_by_image, set(other_columns) - set(label_columns))
    for image_path, indices in indices_by_image.items():
        first_row = rows[indices[0]]
        box_rows = [index for index in indices if has_box[index]]
        width, height = declared_sizes[indices[0]].tolist()
        if (declared_sizes[indices] != (width, height)).any():
            raise TrapdError(
                f"{table.path}: the rows of {image_path.name} give it different sizes. Fix them."
            )
        yield RawAnnotation(
            image_path,
            table.path,
            labels=[labels[index] for index in box_rows],
            corners=corners[box_rows],
            declared_wh=(width, height),
            is_normalized=is_normalized,
            split=table.get_split(first_row.cells, image_path),
            tags={name: clean_cell(first_row.cells[name]) for name in tag_columns},
        )


def _select_layout(table: ImageTable, sources: Mapping[str, FieldSource]) -> _Layout:
    for fields in POINT_FIELDS:
        if all(field in sources for field in fields):
            return _Layout("points", [sources[field] for field in fields])
    size_fields = next((fields for fields in SIZE_FIELDS if set(fields) <= sources.keys()), None)
    # With one far corner missing, `width` and `height` are more likely those of the image.
    if size_fields and sources.keys().isdisjoint(("right", "bottom", "x2", "y2")):
        for fields, anchor in ANCHOR_BY_FIELDS.items():
            if all(field in sources for field in fields):
                return _Layout(anchor, [sources[field] for field in (*fields, *size_fields)])
    if "box" in sources:
        raise TrapdError(
            f"{table.path}: the column {sources['box'].column!r} is ambiguous; it could hold two corners, a "
            "corner and a size, or a center and a size. Rename it to xyxy, xywh or cxcywh."
        )
    columns = dict.fromkeys(source.column for source in sources.values())
    raise TrapdError(
        f"{table.path} has coordinates ({', '.join(columns)}), but not the four of a box. {HEADINGS_ADVICE} "
        "Or export VOC or COCO. Rename any that are tags."
    )


def _resolve_rows(
    table: ImageTable, layout: _Layout, images: ImageIndex, warnings: WarningLog
) -> tuple[list[TableRow], list[Path]]:
    """Return the rows whose image exists, and the image of each."""
    references = dict.fromkeys(row.image_reference for row in table.rows if row.image_reference)
    path_by_reference = {name: images.find_or_warn(name, table.path, warnings) for name in references}
    rows = []
    image_paths = []
    for row in table.rows:
        if image_path := path_by_reference.get(row.image_reference):
            rows.append(row)
            image_paths.append(image_path)
        elif not row.image_reference and all(
            any(map(str.isdigit, row.cells[column])) for column in layout.columns
        ):
            raise TrapdError(f"{table.locate_row(row)} has a box but no image. Name the image in every row.")
    return rows, image_paths


def _reject_rows(table: ImageTable, rows: Sequence[TableRow], is_invalid: Mask, problem: str) -> None:
    """Raise `TrapdError` for the first of `rows` that is invalid, if any."""
    if is_invalid.any():
        row = rows[int(is_invalid.argmax())]
        cells = ", ".join(f"{column} {cell[:40]!r}" for column, cell in row.cells.items())
        raise TrapdError(f"{table.locate_row(row)} {problem} Its cells are: {cells}.")


def _find_box_rows(
    table: ImageTable, rows: Sequence[TableRow], labels: Sequence[str], values: Floats
) -> Mask:
    """Return which rows have a box. The others must state that their image has no insect."""
    is_empty_label = {
        label: normalize_name(label) in EMPTY_IMAGE_LABELS or bool(MISSING_VALUE_PATTERN.fullmatch(label))
        for label in set(labels)
    }
    is_blank = ~np.nan_to_num(values).any(axis=1)
    has_box: Mask = ~(is_blank & np.array([is_empty_label[label] for label in labels]))
    _reject_rows(table, rows, has_box & np.isnan(values).any(axis=1), "lacks a coordinate. Fix or delete it.")
    is_unlabeled = np.array([bool(MISSING_VALUE_PATTERN.fullmatch(label)) for label in labels])
    _reject_rows(table, rows, has_box & is_unlabeled, "has a box with no label. Fix or delete it.")
    return has_box


def _check_no_rotation(reader: NumberReader, sources: Mapping[str, FieldSource]) -> None:
    if "rotation" in sources:
        angles = np.nan_to_num(reader.read_numbers([sources["rotation"]]))
        problem = "has an angle, whose unit and pivot are ambiguous. List the corners as x1, y1 to x4, y4."
        _reject_rows(reader.table, reader.rows, angles.any(axis=1), problem)


def _detect_normalized(
    table: ImageTable, rows: Sequence[TableRow], layout: _Layout, values: Floats, has_box: Mask
) -> bool:
    """Return whether `values` are fractions of the image's size. All rows must have the same unit."""
    if column := next(filter(LENGTH_UNIT_PATTERN.search, layout.columns), None):
        raise TrapdError(f"{table.path}: the column {column!r} is a length; expected pixels or fractions.")
    if len({source.is_percent for source in layout.sources}) > 1:
        raise TrapdError(
            f"{table.path}: only some of {', '.join(layout.columns)} are percentages. Use one unit."
        )
    is_small = has_box & (np.abs(values) <= MAX_NORMALIZED_VALUE).all(axis=1)
    if layout.sources[0].is_percent or (is_small & (values % 1 > 0).any(axis=1)).any():
        problem = "is in pixels, but other rows or the headings are normalized. Use one unit."
        _reject_rows(table, rows, has_box & ~is_small, problem)
        return True
    return False


def _compute_corners(table: ImageTable, rows: Sequence[TableRow], layout: _Layout, values: Floats) -> Boxes:
    points = values.reshape(len(values), -1, 2)
    if layout.anchor == "points":
        if not table.has_header:
            problem = "has xmax below xmin or ymax below ymin, so they may be a size. Add a header row."
            _reject_rows(table, rows, (points[:, 1] < points[:, 0]).any(axis=1), problem)
        return to_boxes(np.hstack([points.min(axis=1), points.max(axis=1)]))
    sizes = points[:, 1]
    _reject_rows(table, rows, (sizes < 0).any(axis=1), "has a negative width or height. Fix or delete it.")
    top_left = points[:, 0] - sizes / 2 if layout.anchor == "center" else points[:, 0]
    return to_boxes(np.hstack([top_left, top_left + sizes]))


def _read_image_sizes(
    reader: NumberReader,
    sources: Mapping[str, FieldSource],
    layout: _Layout,
    corners: Boxes,
) -> Floats:
    """Return the image size that each row declares, or zeros."""
    for fields in IMAGE_SIZE_FIELDS:
        size_sources = [sources[field] for field in fields if field in sources]
        if len(size_sources) < 2 or size_sources[0] in layout.sources:
            continue
        sizes = np.nan_to_num(reader.read_numbers(size_sources))
        # Beside two corners, `width` and `height` may repeat the size of the box.
        errors = np.abs(sizes - np.nan_to_num(corners[:, 2:] - corners[:, :2]))
        if fields == IMAGE_SIZE_FIELDS[0] or (errors > COORDINATE_TOLERANCE_PX).any():
            return sizes
    return np.zeros((len(corners), 2))


def _check_anchor(
    table: ImageTable,
    layout: _Layout,
    values: Floats,
    indices_by_image: Mapping[Path, list[int]],
    is_normalized: bool,
    warnings: WarningLog,
) -> None:
    """Raise `TrapdError` if a position and a size, as the headings name them, do not describe the boxes."""
    x_column, y_column, width_column, height_column = (source.column for source in layout.sources)
    ambiguity = (
        f"{table.path}: {x_column} and {y_column} are ambiguous; they could be a box's corner or its center"
    )
    if is_normalized:
        # Most normalized tables follow YOLO, and most others follow COCO.
        if layout.anchor == "unstated":
            raise TrapdError(f"{ambiguity}. {HEADINGS_ADVICE}")
        return
    for image_path, indices in indices_by_image.items():
        header = read_header_or_warn(image_path, warnings) if indices else None
        if not header:
            continue
        sizes_wh = (header.raw_wh, header.oriented_wh)
        if any((values[indices, 2:] == size_wh).all() for size_wh in sizes_wh):
            raise TrapdError(
                f"{table.path}: {width_column} and {height_column} are the size of {image_path.name}, "
                f"not that of a box. {HEADINGS_ADVICE}"
            )
        far_corner = (values[indices, :2] + values[indices, 2:]).max(axis=0) - COORDINATE_TOLERANCE_PX
        if layout.anchor == "unstated" and all((far_corner > size_wh).any() for size_wh in sizes_wh):
            raise TrapdError(
                f"{ambiguity}, and as a corner they put a box beyond {image_path.name}. {HEADINGS_ADVICE}"
            )
    if layout.anchor == "unstated":
        warnings.add_warning(
            "Read x and y as a box's top left corner; for centers, name them x_center and y_center",
            table.path,
        )


def _find_image_columns(
    rows: Sequence[TableRow], indices_by_image: Mapping[Path, list[int]], columns: set[str]
) -> list[str]:
    """Return the `columns` that have one value for each image, and so are tags."""
    return [
        column
        for column in sorted(columns)
        if normalize_name(column) != "split"
        and all(len({rows[i].cells[column] for i in indices}) == 1 for indices in indices_by_image.values())
    ]
