"""Reads the dates and counts in a table's rows."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import date
from statistics import mode
from typing import NamedTuple

from trapd.core.effective_counts import MAX_COUNT
from trapd.office.imports.dotted_dates import is_dotted_date, resolve_dotted_dates
from trapd.office.imports.headings import CountColumn, Layout, Role
from trapd.office.imports.sections import Section
from trapd.utils.table_cells import DateOrder, format_cell, parse_dates, parse_number
from trapd.utils.table_reader import Cell, Sheet

_WIDTH_SAMPLE_ROW_COUNT = 20
_DITTO_MARKS = ("同上", "〃", '"', "ditto")
_SERIES_ROLES: tuple[Role, ...] = ("station", "year", "species")


class Row(NamedTuple):
    row_index: int
    cells: list[Cell]


def fill_down(rows: Sequence[Row], column_index: int, layout: Layout) -> None:
    """Replace ditto marks, and the blanks of a column that states each value only in its first row.

    That is how merged cells are saved in a CSV file. In a column that repeats values, a blank is an omission.
    """
    stated = [row.cells[column_index] for row in rows if row.cells[column_index] is not None]
    is_grouped = len(stated) == len(set(stated))
    key_indices = layout.key_indices
    previous = None
    for row in rows:
        cell = row.cells[column_index]
        # A row with no key at all may be an unlabelled total.
        is_omitted = cell is None and is_grouped and any(row.cells[index] for index in key_indices)
        if (is_omitted and has_number(row, layout)) or cell in _DITTO_MARKS:
            row.cells[column_index] = previous
        else:
            previous = cell or previous


def parse_row_dates(
    section: Section, rows: Sequence[Row], year: int | None, order: DateOrder | None
) -> list[list[date | None]]:
    """Return, for each row, the date of each of the section's groups."""
    layout = section.layout
    if layout.date_indices:
        if len(layout.date_indices) == 1 and order != "dmy":
            _resolve_dotted_column(rows, layout)
        dates = parse_dates([_get_date_cell(row, layout) for row in rows], year, order)
        return [[day] * len(section.groups) for day in dates]
    headings: list[Cell] = [group.date_heading for group in section.groups]
    if order != "dmy":
        headings = resolve_dotted_dates(headings)
    row_years = [_get_year_text(row, layout) for row in rows]
    dates_by_year = {
        text: parse_dates([_add_year(heading, text) for heading in headings], year, order)
        for text in {text for text, row in zip(row_years, rows, strict=True) if has_number(row, layout)}
    }
    no_dates: list[date | None] = [None] * len(headings)
    return [dates_by_year.get(text, no_dates) for text in row_years]


def _resolve_dotted_column(rows: Sequence[Row], layout: Layout) -> None:
    """Rewrite dates such as 7.1, separately for each station, year and species."""
    (date_index,) = layout.date_indices
    key_indices = [index for role in _SERIES_ROLES for index in layout.roles.get(role, ())]
    rows_by_key = defaultdict(list)
    for row in rows:
        if is_dotted_date(row.cells[date_index]):
            rows_by_key[tuple(row.cells[index] for index in key_indices)].append(row)
    for series in rows_by_key.values():
        cells = resolve_dotted_dates([row.cells[date_index] for row in series])
        for row, cell in zip(series, cells, strict=True):
            row.cells[date_index] = cell


def _get_year_text(row: Row, layout: Layout) -> str:
    return "".join(format_cell(row.cells[index]) for index in layout.roles.get("year", ())).rstrip("年")


def _add_year(cell: Cell, year: str) -> Cell:
    if year and (match := re.fullmatch(r"(\d\d?)[-/月](\d\d?)[日号]?", format_cell(cell))):
        return f"{year}年{match[1]}月{match[2]}" if "月" in match[0] else f"{match[1]}/{match[2]}/{year}"
    return cell


def _get_date_cell(row: Row, layout: Layout) -> Cell:
    """Return the date's cell, completed with the columns of its year and month."""
    cells = [row.cells[index] for index in layout.date_indices]
    year = _get_year_text(row, layout)
    prefix = f"{year}年" if year else ""
    if len(cells) > 1:
        month, day = map(format_cell, cells[-2:])
        return f"{prefix}{month.rstrip('月')}月{day}"
    return _add_year(cells[0], year)


def has_number(row: Row, layout: Layout) -> bool:
    """Return whether a cell of counts starts with a digit. A row with neither that nor a date is a note."""
    cells = [row.cells[index] for index in layout.count_indices]
    # A merged note fills every cell of its row.
    return len(set(row.cells) - {None}) > 1 and any(format_cell(cell)[:1].isdecimal() for cell in cells)


def check_cells(sheet: Sheet, section: Section, row: Row) -> None:
    """Raise ValueError if a count may not belong to its row and column."""
    for index in section.layout.count_indices if sheet.merged_cells else ():
        if (row.row_index, index) in sheet.merged_cells and parse_count(row.cells[index]):
            raise ValueError("a count is merged across several cells; give each night and species its own")
    for index in section.layout.unheaded_indices:
        if format_cell(row.cells[index]).isdecimal():
            raise ValueError(f"column {index + 1} has a number but no heading; add one")
    # In a CSV file, 1,234 without quotation marks becomes two cells.
    if not sheet.name and len(row.cells) > section.heading_width:
        line = ",".join(map(format_cell, row.cells))
        has_extra_number = any(format_cell(cell).isdecimal() for cell in row.cells[section.heading_width :])
        usual_width = mode(len(sheet.rows[index]) for index in section.row_indices[:_WIDTH_SAMPLE_ROW_COUNT])
        if has_extra_number or (len(row.cells) > usual_width and re.search(r",\d{1,3},\d{3}(?:,|$)", line)):
            raise ValueError("it has more cells than the heading; write 1234 for 1,234, or add a heading")


def parse_count(cell: Cell) -> int | None:
    try:
        number = parse_number(cell)
    except ValueError as error:
        raise ValueError(f"{error}; write a whole number, or leave it blank if not observed") from None
    if number is None:
        return None
    if not (0 <= number <= MAX_COUNT and number == int(number)):
        raise ValueError(f"the count {format_cell(cell)} is not a whole number from 0 to {MAX_COUNT:,}")
    return int(number)


def sum_sexes(counts: Mapping[CountColumn, int | None]) -> dict[str, int]:
    """Return each subject's total, which is the sum of its sexes unless the row states it."""
    totals = {
        key.subject: count for key, count in counts.items() if key.part == "total" and count is not None
    }
    for (subject, _), count in counts.items():
        if count is not None and subject not in totals:
            female_count = counts.get(CountColumn(subject, "female"))
            male_count = counts.get(CountColumn(subject, "male"))
            if female_count is None or male_count is None:
                raise ValueError(f"{subject} has a count of only one sex; write 0 if the other had none")
            if female_count + male_count > MAX_COUNT:
                raise ValueError(f"the count of {subject} exceeds {MAX_COUNT:,}")
            totals[subject] = female_count + male_count
    return totals
