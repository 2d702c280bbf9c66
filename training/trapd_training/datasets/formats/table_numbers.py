"""Reads the coordinates in a table's cells. Unlike counts, they often have exactly three decimals."""

import math
import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from trapd.errors import TrapdError
from trapd.utils.arrays import Floats
from trapd.utils.table_cells import parse_number
from trapd.utils.table_reader import normalize_text
from trapd_training.datasets.formats.box_columns import FieldSource, split_numbers
from trapd_training.datasets.tables import MISSING_VALUE_PATTERN, ImageTable, TableRow

DecimalMark = Literal[".", ","]

# No image is 100,000 px wide, so 123.456 has a decimal point.
AMBIGUOUS_NUMBER_PATTERN = re.compile(r"-?[1-9]\d?[.,]\d{3}")
# The sign and integer part, with any thousands separator, and the decimals.
NUMBER_PATTERN_BY_MARK: dict[DecimalMark, re.Pattern[str]] = {
    ".": re.compile(r"(-?(?:[1-9]\d?[,\s']\d{3}|\d+))(?:\.(\d+))?"),
    ",": re.compile(r"(-?(?:[1-9]\d?[.\s']\d{3}|\d+))(?:,(\d+))?"),
}


class NumberReader:
    """Reads the columns of `sources`, which share one decimal mark."""

    def __init__(self, table: ImageTable, rows: Sequence[TableRow], sources: Iterable[FieldSource]) -> None:
        self.table = table
        self.rows = rows
        columns = [source.column for source in sources if source.packed_count == 1]
        cells = dict.fromkeys(row.cells[column] for row in rows for column in columns)
        self._decimal_mark = _infer_decimal_mark(cells, table.path)

    def read_numbers(self, sources: Sequence[FieldSource]) -> Floats:
        """Return a column for each of `sources`, with NaN for a blank cell."""
        return np.array([[self._read_number(row, source) for row in self.rows] for source in sources]).T

    def _read_number(self, row: TableRow, source: FieldSource) -> float:
        cell = row.cells[source.column]
        try:
            if source.packed_count == 1 or MISSING_VALUE_PATTERN.fullmatch(cell):
                return _parse_coordinate(cell, self._decimal_mark)
            texts = split_numbers(cell)
            if len(texts) != source.packed_count:
                raise ValueError(f"expected {source.packed_count} numbers")
            return _parse_coordinate(texts[source.packed_index], ".")
        except ValueError as error:
            raise TrapdError(
                f"{self.table.locate_row(row)}: {source.column} is {cell[:80]!r}; {error}."
            ) from None


def _infer_decimal_mark(cells: Collection[str], path: Path) -> DecimalMark | None:
    """Return the mark that some cell, such as "12,5", requires. Return None if there is no evidence."""
    unambiguous_cells = [cell for cell in cells if not AMBIGUOUS_NUMBER_PATTERN.fullmatch(cell)]
    example_by_mark = {
        mark: cell
        for mark, pattern in NUMBER_PATTERN_BY_MARK.items()
        for cell in unambiguous_cells
        if mark in cell and pattern.fullmatch(cell)
    }
    if len(example_by_mark) > 1:
        raise TrapdError(
            f"{path} has both {example_by_mark['.']!r} and {example_by_mark[',']!r}. Use one decimal mark."
        )
    if example_by_mark:
        return next(iter(example_by_mark))
    # A program that writes three decimals writes them for every number.
    return None if any(map(str.isdigit, unambiguous_cells)) or any("," in cell for cell in cells) else "."


def _parse_coordinate(text: str, decimal_mark: DecimalMark | None) -> float:
    if decimal_mark is None and AMBIGUOUS_NUMBER_PATTERN.fullmatch(text):
        raise ValueError("its separator could mark thousands or decimals. Write it like 1250 or 1.2500")
    if match := NUMBER_PATTERN_BY_MARK[decimal_mark or "."].fullmatch(text):
        whole = match[1] if match[1].isdigit() else re.sub(r"[^-\d]", "", match[1])
        return float(f"{whole}.{match[2] or 0}")
    try:
        number = parse_number(normalize_text(text))
    except ValueError:
        raise ValueError("expected a number, such as 1250 or 12.5") from None
    return math.nan if number is None else number
