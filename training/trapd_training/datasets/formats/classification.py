"""Reads one class per image, from a table or from the image's directory."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from trapd.bundles.manifest import ATTRIBUTE_SEPARATOR
from trapd.errors import TrapdError
from trapd_training.datasets.discovery import (
    FileIndex,
    clean_label,
    is_layout_directory,
    normalize_name,
    unify_spellings,
)
from trapd_training.datasets.exif import read_header_or_warn
from trapd_training.datasets.formats.box_columns import could_hold_boxes, find_requested_columns
from trapd_training.datasets.image_index import ImageIndex
from trapd_training.datasets.schema import Dataset, ImageRecord, WarningLog
from trapd_training.datasets.tables import MISSING_VALUE_PATTERN, UNNAMED_PREFIX, ImageTable

LABEL_COLUMN_NAMES = ("label", "class", "标签", "类别")
ROBOFLOW_TABLE_NAME = "_classes.csv"
ROBOFLOW_UNLABELED_DIRECTORY = "unlabeled"


def read_label_tables(
    tables: Sequence[ImageTable], requested_columns: Sequence[str], images: ImageIndex, warnings: WarningLog
) -> Dataset:
    """Read a record from each row. Several `requested_columns` are joined into one label."""
    tables = [table.clean_cells() for table in tables]
    tables = [_decode_one_hot(table) if table.path.name == ROBOFLOW_TABLE_NAME else table for table in tables]
    columns_by_table = [_select_label_columns(table, requested_columns) for table in tables]
    records: list[ImageRecord] = []
    for table, label_columns in zip(tables, columns_by_table, strict=True):
        records += _read_table_records(table, label_columns, images, warnings)
    attributes = tuple(columns_by_table[0]) if len(requested_columns) > 1 else ()
    return Dataset("classes", (), tuple(records), attributes)


def infer_directory_classes(files: FileIndex) -> dict[Path, str]:
    """Return each image's class: its directory at the outermost level that differs among images."""
    names_by_image: dict[Path, list[str]] = {}
    for path in files.image_paths:
        if names := [name for name in files.get_directory_names(path) if not is_layout_directory(name)]:
            names_by_image[path] = names
    # Extracting an archive often adds a directory level that all images have in common.
    levels = list(zip(*names_by_image.values(), strict=False))
    class_depth = next((depth for depth, names in enumerate(levels) if len(set(names)) > 1), len(levels) - 1)
    return {path: names[class_depth] for path, names in names_by_image.items()}


def read_class_directories(files: FileIndex, warnings: WarningLog) -> Iterator[ImageRecord]:
    for path, class_name in infer_directory_classes(files).items():
        if class_name != path.parent.name and not is_layout_directory(path.parent.name):
            warnings.add_warning("Assigned subdirectories the class of their parent directory", path.parent)
        if normalize_name(class_name) == ROBOFLOW_UNLABELED_DIRECTORY:
            continue
        if header := read_header_or_warn(path, warnings):
            yield ImageRecord(
                path, header.oriented_wh, (clean_label(class_name),), annotation_path=path.parent
            )


def _decode_one_hot(table: ImageTable) -> ImageTable:
    """Convert Roboflow's column of 0 and 1 per class into a single `label` column."""
    rows = []
    for row in table.rows:
        class_names = [column for column, cell in row.cells.items() if cell == "1"]
        if len(class_names) > 1:
            raise TrapdError(
                f"{table.path}: {row.image_reference} has {len(class_names)} classes. Give each image one."
            )
        rows.append(row._replace(cells={"label": class_names[0] if class_names else ""}))
    return ImageTable(table.path, ["label"], rows)


def _select_label_columns(table: ImageTable, requested_columns: Sequence[str]) -> list[str]:
    if requested_columns:
        return find_requested_columns(table.path, table.columns, requested_columns)
    columns_hint = f"Its columns are: {', '.join(table.columns) or 'only the image column'}."
    if could_hold_boxes(table):
        raise TrapdError(
            f"{table.path} has numbers that could be boxes. If they are, give them the columns "
            f"xmin, ymin, xmax, ymax; if not, select the label column with --column. {columns_hint}"
        )
    candidates = [
        column
        for column in table.columns
        if column != table.find_column("split") and not column.startswith(UNNAMED_PREFIX)
    ]
    if len(candidates) != 1:
        candidates = list(filter(None, map(table.find_column, LABEL_COLUMN_NAMES)))
    if len(candidates) != 1:
        raise TrapdError(f"{table.path}: select the label column with --column. {columns_hint}")
    return candidates


def _read_table_records(
    table: ImageTable, label_columns: list[str], images: ImageIndex, warnings: WarningLog
) -> Iterator[ImageRecord]:
    spellings = {
        column: unify_spellings((row.cells[column] for row in table.rows), warnings)
        for column in label_columns
    }
    split_column = table.find_column("split")
    tag_columns = [column for column in table.columns if column not in (*label_columns, split_column)]
    for image_path, cells in table.resolve_images(images, warnings):
        label_values = [spellings[column][cells[column]] for column in label_columns]
        if len(label_values) > 1 and any(ATTRIBUTE_SEPARATOR in value for value in label_values):
            raise TrapdError(
                f"{table.path}: a label of {image_path.name} contains {ATTRIBUTE_SEPARATOR!r}, "
                "which is the separator of joined columns."
            )
        split = table.get_split(cells, image_path)
        if any(map(MISSING_VALUE_PATTERN.fullmatch, label_values)):
            warnings.add_warning(
                f"Skipped rows of {table.path} whose label is empty or a value such as #N/A", image_path.name
            )
        elif header := read_header_or_warn(image_path, warnings):
            yield ImageRecord(
                image_path,
                header.oriented_wh,
                labels=(ATTRIBUTE_SEPARATOR.join(label_values),),
                split=split,
                tags={column: cells[column] for column in tag_columns},
                annotation_path=table.path,
            )
