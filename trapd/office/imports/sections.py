"""Splits a sheet into its tables, each with its title rows, its heading and its data rows."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from trapd.office.imports.column_groups import (
    ColumnGroup,
    HeadingContext,
    is_date_heading_row,
    parse_column_groups,
)
from trapd.office.imports.headings import (
    Layout,
    find_site_subjects,
    find_subjects,
    get_role,
    is_subheading_row,
    list_heading_levels,
)
from trapd.utils.table_cells import format_cell, is_date
from trapd.utils.table_reader import Cell, Sheet, TableError

_MAX_SUBHEADING_ROW_COUNT = 2
_YEAR_PATTERN = re.compile(r"(?<![\dA-Za-z])(?:19[5-9]|20\d)\d(?!\d)")
# A whole date in a title says when the table was printed, not what it covers.
_WHOLE_DATE_PATTERN = re.compile(r"\d{4}[-/.年] ?\d{1,2}[-/.月] ?\d{1,2}|\d{1,2}[-/.]\d{1,2}[-/.]\d{4}")
_DERIVED_VALUE_PATTERN = re.compile("累计|平均|cumulative|mean|average", re.IGNORECASE)
_STATION_CAPTION_PATTERN = re.compile(r"([^\s:]+(?: name| id)?) ?: ?(.+?)(?= \S+ ?:|$)", re.IGNORECASE)


class Section(NamedTuple):
    """One table of a sheet."""

    titles: list[str]
    layout: Layout
    groups: list[ColumnGroup]
    heading_width: int
    row_indices: range

    @property
    def has_stations(self) -> bool:
        return "station" in self.layout.roles or self.groups[0].station is not None

    def find_year(self, sheet_name: str) -> int | None:
        """Return the year that the titles and `sheet_name` state, unless they state several."""
        text = " ".join([*self.titles, sheet_name])
        years = set(_YEAR_PATTERN.findall(_WHOLE_DATE_PATTERN.sub("", text)))
        return int(years.pop()) if len(years) == 1 else None

    def find_station(self) -> str | None:
        """Return the name in a title such as "Station: east-1"."""
        captions = [match for title in self.titles for match in _STATION_CAPTION_PATTERN.finditer(title)]
        names = {match[2] for match in captions if get_role(match[1]) == "station"}
        return names.pop() if len(names) == 1 else None


def split_sections(sheet: Sheet, context: HeadingContext) -> Iterator[Section]:
    """Yield a section for each heading. A printed table repeats its heading on each page."""
    headers = list(_find_headers(sheet.rows))
    titles: list[str] = []
    for index, header in enumerate(headers):
        previous_end = headers[index - 1].stop if index else 0
        end = headers[index + 1].start if index + 1 < len(headers) else len(sheet.rows)
        header_rows = sheet.rows[header.start : header.stop]
        titles = _list_titles(sheet.rows[previous_end : header.start], is_first=not index) or titles
        subject = _select_default_subject(" ".join([*titles, sheet.name]), context)
        columns = list_heading_levels(header_rows)
        layout, groups = parse_column_groups(columns, context._replace(default_subject=subject))
        yield Section(titles, layout, groups, len(columns), range(header.stop, end))


def _select_default_subject(title: str, context: HeadingContext) -> str | None:
    """Return the subject that the user requested, or else the one that the title names."""
    requested = context.default_subject
    subjects = (find_subjects(title) - {"planthopper"}) | find_site_subjects(title, context.site_subjects)
    if requested and subjects and requested not in subjects:
        raise TableError(f"--species is {requested}, but the title is {title.strip()!r}. Check --sheet.")
    if requested or len(subjects) != 1 or _DERIVED_VALUE_PATTERN.search(title):
        return requested
    return subjects.pop()


def _find_headers(rows: Sequence[Sequence[Cell]]) -> Iterator[range]:
    """Yield the row indices of each heading."""
    end = 0
    for index, row in enumerate(rows):
        if index < end or not (_is_heading_row(row) or is_date_heading_row(row)):
            continue
        start = index
        # Species may be in the row above the other headings, with their sexes below them.
        if index > end and is_subheading_row(rows[index - 1]) and len(set(rows[index - 1]) - {None}) > 1:
            start -= 1
        end = index + 1
        while end < min(len(rows), index + 1 + _MAX_SUBHEADING_ROW_COUNT) and _continues_heading(
            row, rows[end]
        ):
            end += 1
        yield range(start, end)


def _is_heading_row(row: Sequence[Cell]) -> bool:
    if not any(get_role(cell) in ("date", "day", "time") for cell in row):
        return False
    # A caption such as "Date:" is followed by its value, and a data row's remark may be "night".
    has_values = any(is_date(cell) or format_cell(cell).isdecimal() for cell in row)
    return len(set(row) - {None}) > 1 and not has_values


def _continues_heading(heading_row: Sequence[Cell], row: Sequence[Cell]) -> bool:
    """Return whether `row` has subheadings, known or not: only text, and none below station or date."""
    if is_date_heading_row(heading_row):
        return is_subheading_row(row) and row[0] in (None, heading_row[0]) and len(set(row) - {None}) > 1
    if is_subheading_row(row) or {"month", "day"} <= set(map(get_role, row)):
        return True
    has_key = any(
        get_role(above) and cell not in (None, above) for above, cell in zip(heading_row, row, strict=False)
    )
    texts = [format_cell(cell) for cell in row if cell is not None]
    return bool(texts) and not has_key and not any(re.search(r"\d", text) for text in texts)


def _list_titles(rows: Sequence[Sequence[Cell]], is_first: bool) -> list[str]:
    """Return the text of `rows`. After another table, only the rows below its last number count."""
    titles = []
    for row in reversed(rows):
        texts = [text for text in dict.fromkeys(map(format_cell, row)) if text]
        if not is_first and len(texts) > 1 and any(re.fullmatch(r"[\d\W]+", text) for text in texts):
            break
        if texts:
            titles.append(" ".join(texts))
    return titles
