"""Reads CSV and Excel tables whose rows refer to images."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from trapd.errors import TrapdError
from trapd.utils.table_cells import format_cell, normalize_heading
from trapd.utils.table_reader import Sheet, read_sheets
from trapd_training.datasets.discovery import (
    MAX_ANNOTATION_FILE_BYTES,
    clean_label,
    find_split_in_filename,
    normalize_name,
    parse_split,
    translate_read_errors,
)
from trapd_training.datasets.image_index import ImageIndex, is_image_reference
from trapd_training.datasets.schema import Split, WarningLog

TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx")
# If image names have no extension, only the header identifies their column.
IMAGE_COLUMN_NAMES = (
    *("file", "filename", "image", "imagename", "imageid", "picture", "path"),
    *("文件名", "图片", "图片名", "图片名称", "id"),
)
# The tools that write no header, by the type of each cell: image, number or text.
HEADER_BY_CELL_TYPES = {
    # keras-retinanet, and Roboflow's export for it.
    "innnnt": ["image", "xmin", "ymin", "xmax", "ymax", "label"],
    # makesense.ai, in its earlier versions.
    "tnnnninn": ["label", "xmin", "ymin", "box_width", "box_height", "image", "image_width", "image_height"],
}
# As pandas names a column with no heading.
UNNAMED_PREFIX = "Unnamed: "
# An empty cell, or what Excel, R and pandas write for a missing value.
MISSING_VALUE_PATTERN = re.compile(r"|#?N/?A|NaN|#(DIV/0|NAME|NULL|NUM|REF|VALUE)[!?]", re.IGNORECASE)
_NUMBER_PATTERN = re.compile(r"-?\d+(?:[.,]\d+)?(?:[eE][-+]?\d+)?")
_WHOLE_NUMBER_PATTERN = re.compile(r"^(\d+)[.,]0$")


class TableRow(NamedTuple):
    # As a spreadsheet shows it, from 1.
    number: int
    image_reference: str
    cells: dict[str, str]


class _CellPosition(NamedTuple):
    row: int
    column: int


@dataclass(frozen=True)
class ImageTable:
    path: Path
    # Excludes the image column.
    columns: list[str]
    rows: list[TableRow]
    sheet_name: str = ""
    has_header: bool = True

    def find_column(self, name: str) -> str | None:
        """Return the column called `name`, ignoring case."""
        key = normalize_name(name)
        return next((column for column in self.columns if normalize_name(column) == key), None)

    def locate_row(self, row: TableRow) -> str:
        """Return the file, sheet and number of `row`, for a message."""
        sheet = f", sheet {self.sheet_name!r}" if self.sheet_name else ""
        return f"{self.path}{sheet}, row {row.number}"

    def parse_json_cell(self, row: TableRow, column: str) -> Any:
        try:
            return json.loads(row.cells[column])
        except (ValueError, RecursionError) as error:
            raise TrapdError(f"{self.locate_row(row)}: {column} is not valid JSON: {error}.") from None

    def get_split(self, cells: Mapping[str, str], image_path: Path) -> Split | None:
        """Return the split in the `split` column, else in the sheet's name, else in the file's."""
        split_name = cells.get(self.find_column("split") or "")
        if not split_name:
            return parse_split(self.sheet_name) or find_split_in_filename(self.path)
        if split := parse_split(split_name):
            return split
        raise TrapdError(
            f"{self.path}: the split of {image_path.name} is {split_name!r}; expected train, val or test."
        )

    def clean_cells(self) -> "ImageTable":
        """Return the table with its cells as labels and tags."""
        rows = [
            row._replace(cells={column: clean_cell(cell) for column, cell in row.cells.items()})
            for row in self.rows
        ]
        return replace(self, rows=rows)

    def resolve_images(
        self, images: ImageIndex, warnings: WarningLog
    ) -> Iterator[tuple[Path, dict[str, str]]]:
        """Yield the image path and the cells of each row whose image exists."""
        for row in self.rows:
            if image_path := images.find_or_warn(row.image_reference, self.path, warnings):
                yield image_path, row.cells


def read_tables(path: Path, warnings: WarningLog) -> list[ImageTable]:
    """Return a table for each visible sheet that refers to images."""
    tables: list[ImageTable] = []
    with translate_read_errors(path):
        # File names and labels keep their full-width characters and repeated spaces.
        sheets = read_sheets(path, parse_text=str.strip, max_bytes=MAX_ANNOTATION_FILE_BYTES)
    for sheet in sheets:
        try:
            if table := _parse_sheet(path, sheet):
                tables.append(table)
        except TrapdError as error:
            if not tables:
                raise
            warnings.add_warning(f"Skipped the sheet {sheet.name!r}", error)
    return tables


def clean_cell(cell: str) -> str:
    # pandas writes the integer 2 as 2.0 if its column has a missing value.
    return _WHOLE_NUMBER_PATTERN.sub(r"\1", clean_label(cell))


def _parse_sheet(path: Path, sheet: Sheet) -> ImageTable | None:
    row_by_number = {number: list(map(format_cell, row)) for number, row in enumerate(sheet.rows, 1)}
    numbers = [number for number, row in row_by_number.items() if any(row)]
    rows = [row_by_number[number] for number in numbers]
    first_image = _find_first_image_cell(rows)
    if first_image is None:
        return None
    heading_row = rows[first_image.row - 1] if first_image.row else []
    # A title that a spreadsheet has padded with empty cells is no header.
    has_header = len(heading_row) > first_image.column and (
        sum(map(bool, heading_row)) > 1 or sum(map(bool, rows[first_image.row])) <= 2
    )
    header = (
        list(map(clean_label, heading_row)) if has_header else _infer_header(path, rows[first_image.row :])
    )
    # A column with values but no heading is kept, because it may hold coordinates.
    filled_indices = {index for row in rows[first_image.row :] for index, cell in enumerate(row) if cell}
    header = [
        f"{UNNAMED_PREFIX}{index}" if not name and index in filled_indices else name
        for index, name in enumerate(header)
    ]
    index_by_column = {
        name: index for index, name in enumerate(header) if name and index != first_image.column
    }
    for name, count in Counter(header).items():
        if count > 1 and name in index_by_column:
            raise TrapdError(f"{path} has two columns named {name!r}. Rename one.")
    table = ImageTable(path, list(index_by_column), [], sheet.name, has_header)
    for number, row in zip(numbers[first_image.row :], rows[first_image.row :], strict=True):
        if any(row[len(header) :]):
            raise TrapdError(
                f"{path}, row {number}: {row} has {len(row)} cells, but the header has {len(header)}. "
                "Quote any text that contains the delimiter."
            )
        # Concatenated files repeat the header.
        if row != heading_row:
            padded_row = row + [""] * (len(header) - len(row))
            cells = {name: padded_row[index] for name, index in index_by_column.items()}
            table.rows.append(TableRow(number, padded_row[first_image.column], cells))
    return table if table.rows else None


def _infer_header(path: Path, rows: list[list[str]]) -> list[str]:
    """Return the header of the tool that writes rows like these. A numeric label identifies no tool."""
    for row in rows:
        if header := HEADER_BY_CELL_TYPES.get("".join(map(_classify_cell, row)).rstrip()):
            return header
    raise TrapdError(
        f"{path} has no header. Add a first row such as 'file,label' or 'file,xmin,ymin,xmax,ymax,label'."
    )


def _classify_cell(cell: str) -> str:
    if not cell:
        return " "
    if is_image_reference(cell):
        return "i"
    return "n" if _NUMBER_PATTERN.fullmatch(cell) else "t"


def _find_first_image_cell(rows: list[list[str]]) -> _CellPosition | None:
    """Return the first cell that refers to an image. Title rows may precede the header."""
    for row_index, row in enumerate(rows):
        for column_index, cell in enumerate(row):
            if is_image_reference(cell):
                return _CellPosition(row_index, column_index)
        names = list(map(normalize_heading, row))
        image_columns = [names.index(name) for name in IMAGE_COLUMN_NAMES if name in names]
        next_row = rows[row_index + 1] if row_index + 1 < len(rows) else []
        if image_columns and len(row) > 1 and not any(map(is_image_reference, next_row)):
            return _CellPosition(row_index + 1, image_columns[0])
    return None
