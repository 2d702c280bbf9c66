"""Splits a table with columns for each station or each date into groups that read like ordinary tables."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

from trapd.office.imports.dotted_dates import is_dotted_date
from trapd.office.imports.headings import (
    Layout,
    find_subjects,
    get_role,
    is_count_heading,
    parse_count_heading,
    parse_layout,
)
from trapd.utils.table_cells import format_cell, is_date, is_total_label, normalize_heading
from trapd.utils.table_reader import Cell, TableError

# The normalized headings of the other columns that such a table often has.
_NOTE_PATTERN = re.compile(
    r"[序编]号|备注|说明|星期|天气(?:情况|状况)?|(?:最[高低]|日均)?(?:气温|温度)|(?:相对)?湿度|降?[雨水]量|降[雨水]"
    r"|风[向力速]+|(?:记录|调查|填表)人|remarks?|notes?|comments?|weekday|weather|temp(?:erature)?c?|humidity"
    r"|rain(?:fall)?(?:mm)?|wind|observer"
)

# A column's distinct headings, from the top.
Levels = Sequence[str]


class HeadingContext(NamedTuple):
    """What is known apart from the headings."""

    site_subjects: Mapping[str, str]
    is_known_station: Callable[[str], bool]
    # Whether an unknown heading is a new station's name.
    has_station_columns: bool = False
    # The species of the counts whose heading and row name none.
    default_subject: str | None = None


class ColumnGroup(NamedTuple):
    """The counts of one station or one date, with the table's key columns. An ordinary table is one group."""

    layout: Layout
    station: str | None = None
    date_heading: str | None = None


def is_date_heading(cell: Cell) -> bool:
    return is_date(cell) or is_dotted_date(cell)


def is_date_heading_row(row: Sequence[Cell]) -> bool:
    """Return whether the row has a heading such as "station", and then a date for each column."""
    cells = [cell for cell, _ in groupby(cell for cell in row if cell is not None)]
    if not any(map(_get_corner_heading, cells[:3])):
        return False
    start = next((index for index, cell in enumerate(cells) if is_date_heading(cell)), 0)
    # The spellings must match, since a date followed by a count of 45000 is also two dates.
    spellings = [
        re.sub(r"\d+", "0", format_cell(cell)) for cell in cells[start : start + 2] if is_date_heading(cell)
    ]
    has_two_dates = len(spellings) == 2 and spellings[0] == spellings[1]
    return start > 0 and has_two_dates and bool(_get_corner_heading(cells[start - 1]))


def parse_column_groups(
    columns: Sequence[Levels], context: HeadingContext
) -> tuple[Layout, list[ColumnGroup]]:
    """Return the layout of the whole table, and its groups."""
    has_dates = any(is_date_heading(level) for levels in columns for level in levels)
    if has_dates:
        columns = [[_get_corner_heading(level) or level for level in levels] for levels in columns]
    roles = {index: get_role(levels[-1]) for index, levels in enumerate(columns) if levels}
    names = [_find_group_name(levels, has_dates, context) for levels in columns]
    if not any(names) or (not has_dates and "station" in roles.values()):
        layout = _parse_ordinary_layout(columns, context)
        return layout, [ColumnGroup(layout)]

    key_columns = {index: columns[index] for index, role in roles.items() if role and not names[index]}
    table = parse_layout(key_columns, context.site_subjects)
    table.ignored_headings += [
        " ".join(columns[index]) for index, role in roles.items() if not role and not names[index]
    ]
    groups = []
    for name, run in groupby(range(len(columns)), key=names.__getitem__):
        if name:
            group_columns = {index: [text for text in columns[index] if text != name] for index in run}
            layout = _parse_group_layout(table, group_columns, context)
            table.unheaded_indices += [
                index + 1 for index in group_columns if index + 1 < len(columns) and not columns[index + 1]
            ]
            table.grouped_indices += layout.count_indices
            table.ignored_headings += [f"{name} {heading}" for heading in layout.ignored_headings]
            groups.append(ColumnGroup(layout, date_heading=name) if has_dates else ColumnGroup(layout, name))
    return table, groups


@lru_cache(maxsize=2**14)
def _get_corner_heading(cell: Cell) -> str | None:
    """Return the heading of a key column that precedes dates. The corner cell may name the dates too."""
    roles = {get_role(part) for part in (cell, *re.split(r"[\\/ ]", format_cell(cell)))}
    if "station" in roles:
        return "station"
    if roles & {"species", "date"}:
        return "species"
    return "year" if get_role(cell) == "year" else None


def _find_group_name(levels: Levels, has_dates: bool, context: HeadingContext) -> str | None:
    """Return the heading that is the column's date or station."""
    if has_dates:
        name = next(filter(is_date_heading, levels), None)
        if levels and not name and levels[0][0].isdecimal() and not is_total_label(levels[0]):
            raise TableError(f"The heading {levels[0]!r} is not a date. Write it like 2025-07-31.")
        return name
    if name := next(filter(context.is_known_station, levels), None):
        return name
    if not context.has_station_columns:
        return None
    name = next((text for text in levels if not is_count_heading(text, context.site_subjects)), "")
    is_other = get_role(name) or is_total_label(name) or _NOTE_PATTERN.fullmatch(normalize_heading(name))
    return None if is_other else name or None


def _parse_ordinary_layout(columns: Sequence[Levels], context: HeadingContext) -> Layout:
    layout = parse_layout(dict(enumerate(columns)), context.site_subjects)
    if not layout.count_indices and len(layout.roles.get("count", ())) == 1 and context.default_subject:
        counts = parse_layout({layout.roles["count"][0]: [context.default_subject]}, context.site_subjects)
        layout.count_columns = counts.count_columns
    return layout


def _parse_group_layout(table: Layout, columns: dict[int, list[str]], context: HeadingContext) -> Layout:
    """Return a group's layout. `columns` have the headings other than its station or date."""
    if "species" in table.roles:
        if len(columns) > 1 or any(columns.values()):
            raise TableError("With a column of species, keep one column for each station or date.")
        return Layout(table.roles | {"count": list(columns)})
    headings = [" ".join(levels) for levels in columns.values()]
    if not any(find_subjects(text) or parse_count_heading(text, context.site_subjects) for text in headings):
        if context.default_subject is None:
            raise TableError("Neither the table nor its title names one species. Give it with --species.")
        columns = {index: [context.default_subject, *levels] for index, levels in columns.items()}
    return replace(parse_layout(columns, context.site_subjects), roles=table.roles)
