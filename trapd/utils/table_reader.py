"""Reads the cells of a CSV or XLSX file that a user saved. `table_cells` interprets them."""

import csv
import io
import re
import unicodedata
import warnings
import zipfile
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import closing
from datetime import date, datetime
from functools import lru_cache
from itertools import groupby, islice, product
from pathlib import Path
from typing import Any, NamedTuple

from trapd.errors import TrapdError
from trapd.utils.text_files import decode_text

# By default, text is NFKC-normalized and stripped, and a blank cell is None.
Cell = str | float | date | None
TextParser = Callable[[str], Cell]

MAX_FILE_BYTES = 50_000_000
MAX_UNCOMPRESSED_BYTES = 100_000_000
MAX_CELL_COUNT = 10_000_000
_BYTES_PER_CELL = MAX_FILE_BYTES // MAX_CELL_COUNT
# Of equally good delimiters, the first is chosen.
_DELIMITERS = "\t;|,\uff0c"
_DELIMITER_SAMPLE_ROW_COUNT = 200
_ZIP_SIGNATURE = b"PK\x03\x04"
_OLE_SIGNATURE = b"\xd0\xcf\x11\xe0"
_MERGED_RANGE_PATTERN = re.compile(rb"""mergeCell\s+ref=["']([A-Z]+\d+:[A-Z]+\d+)""")
_INVISIBLE_PATTERN = re.compile("[\u200b-\u200f\u202a-\u202e\u2060\ufeff\x1a]")
# The two ways to make a spreadsheet keep a value as text.
_ESCAPED_TEXT_PATTERN = re.compile(r"""="(.*)"|'([^']*)""")


class TableError(TrapdError):
    """A table cannot be read, or is ambiguous."""


class Sheet(NamedTuple):
    # Empty for a CSV file.
    name: str
    # Row 1 of the spreadsheet has index 0. Rows may differ in length.
    rows: list[list[Cell]]
    # The (row, column) indices of the cells that repeat the first cell of their merged range.
    merged_cells: Collection[tuple[int, int]] = ()


class _DelimiterScore(NamedTuple):
    # Whether the delimiter splits most rows, without a quoting error.
    is_plausible: bool
    # The most consecutive rows that it splits. A character inside the cells does not split the headings.
    run_length: int
    # Its occurrences in rows of one width.
    delimiter_count: int


# A table repeats its stations, dates and small counts, so the cache also saves memory.
@lru_cache(maxsize=2**16)
def normalize_text(text: str) -> Cell:
    # NFKC would turn a footnote mark into a digit: 12² into 122.
    visible = "".join(f"({part})" if part.isdigit() and not part.isdecimal() else part for part in text)
    normalized = " ".join(unicodedata.normalize("NFKC", _INVISIBLE_PATTERN.sub("", visible)).split())
    if escaped := _ESCAPED_TEXT_PATTERN.fullmatch(normalized):
        normalized = escaped[1] or escaped[2]
    return normalized or None


def read_sheets(
    path: Path, parse_text: TextParser = normalize_text, max_bytes: int = MAX_FILE_BYTES
) -> list[Sheet]:
    """Return the visible sheets of a workbook, or the one sheet of a CSV file.

    A CSV file's limit of cells grows with `max_bytes`. A workbook's is fixed, because it is compressed.
    """
    try:
        with path.open("rb") as file:
            content = file.read(max_bytes + 1)
    except OSError as error:
        raise TableError(f"Cannot read {path}: {error.strerror}.") from None
    _check_limit(path, len(content), max_bytes, "bytes")
    if content.startswith(_OLE_SIGNATURE):
        raise TableError(f"{path} is an XLS or an encrypted workbook. Save it as XLSX, with no password.")
    if content.startswith(_ZIP_SIGNATURE):
        return _read_workbook(path, content, parse_text)
    return [_read_csv(path, content, parse_text, max_bytes // _BYTES_PER_CELL)]


def _read_csv(path: Path, content: bytes, parse_text: TextParser, max_cell_count: int) -> Sheet:
    text = decode_text(content)
    if text is None:
        raise TableError(f"{path} is not UTF-8, UTF-16 or GBK text. Save it as XLSX, or as CSV UTF-8.")
    # A cell may hold all the shapes of an image as JSON, which exceeds the default limit.
    csv.field_size_limit(MAX_FILE_BYTES)
    delimiter = max(_DELIMITERS, key=lambda candidate: _score_delimiter(text[:100_000], candidate))
    _check_limit(path, text.count(delimiter) + text.count("\n"), max_cell_count, "cells")
    rows: list[list[Cell]] = []
    try:
        for row in _split_rows(text, delimiter, is_strict=True):
            rows.append(list(map(parse_text, row)))
    except csv.Error as error:
        raise TableError(
            f"{path}, row {len(rows) + 1} is not valid CSV: {error}. Check the row's quotation marks."
        ) from None
    return Sheet("", rows)


def _split_rows(text: str, delimiter: str, is_strict: bool) -> Iterator[list[str]]:
    lines = io.StringIO(text, newline="")
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=is_strict)


def _score_delimiter(text: str, delimiter: str) -> _DelimiterScore:
    """`csv.Sniffer` is misled by title rows, and a count of delimiters by cells that contain another."""
    widths = list(map(len, _sample_rows(text, delimiter, is_strict=False)))
    row_counts = Counter(widths)
    count = max(((width - 1) * row_count for width, row_count in row_counts.items()), default=0)
    try:
        _sample_rows(text, delimiter, is_strict=True)
    except csv.Error:
        return _DelimiterScore(False, 0, count)
    if 2 * row_counts[1] >= len(widths):
        return _DelimiterScore(False, 0, count)
    runs = (len(list(run)) for is_split, run in groupby(width > 1 for width in widths) if is_split)
    return _DelimiterScore(True, max(runs), count)


def _sample_rows(text: str, delimiter: str, is_strict: bool) -> list[list[str]]:
    return list(islice(filter(None, _split_rows(text, delimiter, is_strict)), _DELIMITER_SAMPLE_ROW_COUNT))


def _read_workbook(path: Path, content: bytes, parse_text: TextParser) -> list[Sheet]:
    from openpyxl import load_workbook

    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            size_bytes = sum(member.file_size for member in archive.infolist())
        _check_limit(path, size_bytes, MAX_UNCOMPRESSED_BYTES, "bytes when uncompressed")
        with warnings.catch_warnings():
            # openpyxl warns of the styles and extensions that it does not support.
            warnings.simplefilter("ignore")
            with closing(load_workbook(io.BytesIO(content), read_only=True, data_only=True)) as workbook:
                visible = [sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible"]
                return list(_read_worksheets(path, visible, parse_text))
    except (TableError, MemoryError):
        raise
    except Exception as error:
        # openpyxl lets the errors of zipfile, of its XML parser and of its own conversions through.
        raise TableError(f"{path} is not an intact XLSX workbook ({error}). Save it again as XLSX.") from None


def _read_worksheets(path: Path, worksheets: Iterable[Any], parse_text: TextParser) -> Iterator[Sheet]:
    cell_count = 0
    for worksheet in worksheets:
        # Some programs store a wrong size, which would truncate the sheet.
        worksheet.reset_dimensions()
        rows = []
        for values in worksheet.iter_rows(values_only=True):
            cell_count += len(values) + 1
            _check_limit(path, cell_count, MAX_CELL_COUNT, "cells")
            rows.append([_normalize_value(value, parse_text) for value in values])
        merged_cells = set()
        for row_indices, column_indices in _list_merged_ranges(worksheet, len(rows)):
            cell_count += len(row_indices) * column_indices.stop
            _check_limit(path, cell_count, MAX_CELL_COUNT, "cells")
            merged_cells.update(_fill_range(rows, row_indices, column_indices))
        yield Sheet(str(normalize_text(worksheet.title) or ""), rows, merged_cells)


def _list_merged_ranges(worksheet: Any, row_count: int) -> Iterator[tuple[range, range]]:
    """Yield the row and column indices of each range. A read-only worksheet has no public API for them."""
    from openpyxl.utils import range_boundaries

    with worksheet._get_source() as source:
        references = _MERGED_RANGE_PATTERN.findall(source.read())
    for reference in references:
        left, top, right, bottom = range_boundaries(reference.decode())
        if top <= row_count:
            yield range(top - 1, min(bottom, row_count)), range(left - 1, right)


def _fill_range(rows: list[list[Cell]], row_indices: range, column_indices: range) -> list[tuple[int, int]]:
    """Copy the range's first cell to its other cells, and return their indices."""
    for row_index in row_indices:
        rows[row_index] += [None] * (column_indices.stop - len(rows[row_index]))
    (first_row, first_column), *copies = product(row_indices, column_indices)
    for row_index, column_index in copies:
        rows[row_index][column_index] = rows[first_row][first_column]
    return copies


def _normalize_value(value: object, parse_text: TextParser) -> Cell:
    if isinstance(value, datetime):
        return value.date()
    if value is None or isinstance(value, date):
        return value
    if isinstance(value, int | float) and not isinstance(value, bool):
        return float(value)
    return parse_text(str(value))


def _check_limit(path: Path, value: int, limit: int, unit: str) -> None:
    if value > limit:
        raise TableError(f"{path} has more than {limit:,} {unit}. Split it into several files.")
