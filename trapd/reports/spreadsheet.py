"""Encodes tables as CSV and XLSX. Text is never interpreted as a formula or a link."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import date
from itertools import cycle
from typing import Any, Literal, NamedTuple

ReportFormat = Literal["csv", "xlsx"]


class LowerBound(NamedTuple):
    """A count that may be too low."""

    value: float


class Placeholder(NamedTuple):
    """Text that explains why a number is absent."""

    value: str


class Paragraph(NamedTuple):
    """Prose, which wraps in a wide column."""

    value: str


class Chart(NamedTuple):
    """A chart beside a table, whose first column is its horizontal axis. The fields are column indices."""

    bar_column: int
    line_columns: Sequence[int]


Cell = str | int | float | date | LowerBound | Placeholder | Paragraph | None

_HEADING_STYLE = {"bold": True, "text_wrap": True, "valign": "top", "bottom": 1, "bg_color": "#E8F0E4"}
_STYLES: dict[str, dict[str, object]] = {
    "heading": _HEADING_STYLE,
    "date_heading": _HEADING_STYLE | {"num_format": "mm-dd"},
    "date": {"num_format": "yyyy-mm-dd"},
    "lower_bound": {"num_format": '"≥"0', "bg_color": "#FFF2CC"},
    "placeholder": {"align": "right", "font_color": "#555555", "bg_color": "#E3E3E3"},
    "paragraph": {"text_wrap": True, "valign": "top"},
}
_BAR_COLOR = "#2E7D32"
_LINE_COLORS = ("#E07B00", "#607D8B")
_CHART_SIZE_PX = {"width": 900, "height": 400}
_PARAGRAPH_COLUMN_WIDTH = 110
_LINE_HEIGHT_PT = 18
# ASCII and full-width.
_FORMULA_PREFIXES = frozenset("=+-@\uff1d\uff0b\uff0d\uff20")
_MAX_SHEET_NAME_LENGTH = 31
_MIN_COLUMN_WIDTH = 7
_MAX_COLUMN_WIDTH = 40
_COLUMN_PADDING = 1.5
_WIDTH_SAMPLE_ROW_COUNT = 50


@dataclass(frozen=True)
class Table:
    title: str
    headings: Sequence[Cell]
    rows: Sequence[Sequence[Cell]]
    frozen_column_count: int = 1
    # Only in a workbook.
    chart: Chart | None = None


def make_count_cell(count: int | None, is_lower_bound: bool) -> Cell:
    return LowerBound(count) if is_lower_bound and count is not None else count


def encode_csv(table: Table) -> bytes:
    """Encode as UTF-8 with a byte order mark, without which a Chinese Excel assumes GBK."""
    buffer = io.StringIO()
    csv.writer(buffer).writerows(
        # Most cells are empty or integers, which skip the call.
        [cell if cell is None or type(cell) is int else _to_csv_value(cell) for cell in row]
        for row in (table.headings, *table.rows)
    )
    return buffer.getvalue().encode("utf-8-sig")


def encode_xlsx(tables: Iterable[Table]) -> bytes:
    """Encode as a workbook with one sheet for each table."""
    # Imported here, because it would add 35 ms to the start of `trapd send` and `trapd watch`.
    import xlsxwriter

    buffer = io.BytesIO()
    with xlsxwriter.Workbook(buffer, {"in_memory": True}) as workbook:
        formats = {name: workbook.add_format(style) for name, style in _STYLES.items()}
        for table in tables:
            sheet = workbook.add_worksheet(_make_sheet_name(table.title, workbook.sheetnames))
            _write_headings(sheet, table, formats)
            _write_rows(sheet, table, formats)
            if table.chart:
                _insert_chart(workbook, sheet, table, table.chart)
    return buffer.getvalue()


def _unwrap_cell(cell: Cell) -> str | int | float | date | None:
    return cell.value if isinstance(cell, (LowerBound, Placeholder, Paragraph)) else cell


def _to_csv_value(cell: Cell) -> object:
    value = _unwrap_cell(cell)
    if isinstance(value, str) and value.lstrip()[:1] in _FORMULA_PREFIXES:
        # The apostrophe prevents formula injection.
        return f"'{value}"
    return value


def _make_sheet_name(title: str, existing_names: Iterable[str]) -> str:
    """Return a valid sheet name that resembles `title` and is not in `existing_names`."""
    # Excel reserves "History", and counts a character beyond U+FFFF as two.
    used_names = {"history", *map(str.casefold, existing_names)}
    stem = re.sub(r"[\[\]:*?/\\'\x00-\x1f\ufffe-\U0010ffff]", "_", title) or "_"
    name = stem[:_MAX_SHEET_NAME_LENGTH]
    copy_number = 1
    while name.casefold() in used_names:
        copy_number += 1
        suffix = f" {copy_number}"
        name = stem[: _MAX_SHEET_NAME_LENGTH - len(suffix)] + suffix
    return name


def _write_headings(sheet: Any, table: Table, formats: dict[str, Any]) -> None:
    sheet.freeze_panes(1, table.frozen_column_count)
    for column_index, heading in enumerate(table.headings):
        if isinstance(heading, date):
            sheet.write_datetime(0, column_index, heading, formats["date_heading"])
        else:
            sheet.write_string(0, column_index, heading, formats["heading"])
        sheet.set_column(column_index, column_index, _compute_column_width(table, column_index))


def _write_rows(sheet: Any, table: Table, formats: dict[str, Any]) -> None:
    # The generic `sheet.write` would turn some strings into formulas and links.
    for row_index, row in enumerate(table.rows, 1):
        for column_index, cell in enumerate(row):
            if isinstance(cell, (int, float)):
                sheet.write_number(row_index, column_index, cell)
            elif isinstance(cell, str):
                sheet.write_string(row_index, column_index, cell)
            elif isinstance(cell, LowerBound):
                sheet.write_number(row_index, column_index, cell.value, formats["lower_bound"])
            elif isinstance(cell, Placeholder):
                sheet.write_string(row_index, column_index, cell.value, formats["placeholder"])
            elif isinstance(cell, Paragraph):
                sheet.write_string(row_index, column_index, cell.value, formats["paragraph"])
                # Not every program fits a row to wrapped text.
                line_count = 1 + _measure_cell_width(cell) // _PARAGRAPH_COLUMN_WIDTH
                sheet.set_row(row_index, line_count * _LINE_HEIGHT_PT)
            elif cell is not None:
                sheet.write_datetime(row_index, column_index, cell, formats["date"])


def _insert_chart(workbook: Any, sheet: Any, table: Table, chart: Chart) -> None:
    def build_series(column_index: int) -> dict[str, object]:
        return {
            "name": [sheet.name, 0, column_index],
            "categories": [sheet.name, 1, 0, len(table.rows), 0],
            "values": [sheet.name, 1, column_index, len(table.rows), column_index],
        }

    bars = workbook.add_chart({"type": "column"})
    bars.add_series(build_series(chart.bar_column) | {"fill": {"color": _BAR_COLOR}, "gap": 40})
    if chart.line_columns:
        lines = workbook.add_chart({"type": "line"})
        for column_index, color in zip(chart.line_columns, cycle(_LINE_COLORS)):
            lines.add_series(build_series(column_index) | {"line": {"color": color, "width": 1.5}})
        bars.combine(lines)
    bars.set_title({"name": table.title, "name_font": {"size": 13}})
    # Otherwise the axis would take the first cell's format, which may be that of a lower bound.
    bars.set_y_axis(
        {"num_format": "#,##0", "major_gridlines": {"visible": True, "line": {"color": "#DDDDDD"}}}
    )
    bars.set_legend({"position": "bottom"})
    bars.set_size(_CHART_SIZE_PX)
    sheet.insert_chart(1, len(table.headings) + 1, bars)


def _compute_column_width(table: Table, column_index: int) -> float:
    if table.rows and isinstance(table.rows[0][column_index], Paragraph):
        return _PARAGRAPH_COLUMN_WIDTH
    # A heading may wrap onto two lines.
    heading_width = _measure_cell_width(table.headings[column_index]) / 2 + 2
    cell_widths = [_measure_cell_width(row[column_index]) for row in table.rows[:_WIDTH_SAMPLE_ROW_COUNT]]
    return min(max(_MIN_COLUMN_WIDTH, heading_width, *cell_widths) + _COLUMN_PADDING, _MAX_COLUMN_WIDTH)


def _measure_cell_width(cell: Cell) -> int:
    """Return the width in characters, counting wide East Asian characters twice."""
    text = str(_unwrap_cell(cell) or "")
    return sum(2 if unicodedata.east_asian_width(character) in ("W", "F") else 1 for character in text)
