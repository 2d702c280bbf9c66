"""Turns the rows of a file's tables into counts by station, night and subject."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date, timedelta

from trapd.office.imports.column_groups import HeadingContext
from trapd.office.imports.headings import Layout, parse_count_heading
from trapd.office.imports.rows import (
    Row,
    check_cells,
    fill_down,
    has_number,
    parse_count,
    parse_row_dates,
    sum_sexes,
)
from trapd.office.imports.sections import Section, split_sections
from trapd.office.imports.stations import StationResolver
from trapd.utils.table_cells import (
    AmbiguousDateError,
    DateOrder,
    MissingYearError,
    format_cell,
    is_total_label,
)
from trapd.utils.table_reader import Sheet, TableError

MAX_ERROR_COUNT = 10
# trapd's own reports mark lower bounds so.
_INCOMPLETE_STATUSES = ("partial", "running", "不完整", "进行中")
# A date and a number in one cell.
_UNSPLIT_ROW_PATTERN = re.compile(r"\d[-/.月]\d+日?[,;| ]+\d+(?:[,;| ]|$)")


@dataclass(frozen=True)
class ImportOptions:
    """The answers to what a file leaves open."""

    today: date
    station: str | None = None
    year: int | None = None
    date_order: DateOrder | None = None
    # Whether each date is the morning after the night, on which the catch was counted.
    has_morning_dates: bool = False
    species: str | None = None
    has_station_columns: bool = False


@dataclass
class ParsedCounts:
    # By station id, night and subject.
    counts: dict[str, dict[date, dict[str, int]]] = field(default_factory=lambda: defaultdict(dict))
    # What was left out, for the user to check.
    ignored: list[str] = field(default_factory=list)


class CountParser:
    """Parses the sheets of one file. A row that it cannot read with certainty is an error."""

    def __init__(self, options: ImportOptions, stations: StationResolver, site_subjects: Mapping[str, str]):
        self._options = options
        self._stations = stations
        self._site_subjects = site_subjects
        self._heading_context = HeadingContext(
            site_subjects,
            stations.is_known,
            options.has_station_columns,
            _parse_species_option(options.species, site_subjects),
        )
        self._result = ParsedCounts()
        self._errors: list[str] = []

    def parse_sheets(self, sheets: Sequence[Sheet]) -> ParsedCounts:
        """Return the counts, or raise a TableError that lists the first errors."""
        for sheet in sheets:
            prefix = f"Sheet {sheet.name!r}: " if sheet.name else ""
            try:
                for error in self._parse_sheet(sheet, is_only_sheet=len(sheets) == 1):
                    self._errors.append(prefix + error)
                    if len(self._errors) >= MAX_ERROR_COUNT:
                        break
            except TableError as error:
                self._errors.append(f"{prefix}{error}")
        if self._errors:
            raise TableError("\n".join(self._errors[:MAX_ERROR_COUNT]))
        if not self._result.counts:
            raise TableError(
                "No counts were found. Below a row of headings, such as station,date,brown,white_backed or "
                "站点,日期,褐飞虱,白背飞虱, write a row for each station and night. "
                "If each station has its own column, add --station-columns."
            )
        self._result.ignored = list(dict.fromkeys(self._result.ignored))
        return self._result

    def _parse_sheet(self, sheet: Sheet, is_only_sheet: bool) -> Iterator[str]:
        """Add the sheet's counts to the result, and yield its errors."""
        is_summary = is_total_label(sheet.name) and not is_only_sheet
        sections = list(split_sections(sheet, self._heading_context))
        if not sections and any(map(any, sheet.rows)):
            self._result.ignored.append(f"the sheet {sheet.name!r}, which has no heading of dates")
        for section in sections:
            layout = section.layout
            has_dates = layout.date_indices or (section.groups[0].date_heading and layout.key_indices)
            if not layout.count_indices or not has_dates or (is_summary and not section.has_stations):
                location = f" of the sheet {sheet.name!r}" if sheet.name else ""
                self._result.ignored.append(f"the table below row {section.row_indices.start}{location}")
                continue
            self._result.ignored += [f"the column {text!r}" for text in section.layout.ignored_headings]
            yield from self._parse_section(sheet, section)

    def _parse_section(self, sheet: Sheet, section: Section) -> Iterator[str]:
        layout = section.layout
        rows = self._select_rows(sheet, section)
        default_names = () if section.has_stations else (self._find_station(sheet, section),)
        if self._options.station and not default_names:
            raise TableError("The table names its stations, so leave out --station.")
        for column_index in (*layout.roles.get("year", ()), *layout.key_indices):
            fill_down(rows, column_index, layout)
        for row, nights in zip(rows, self._parse_nights(sheet, section, rows), strict=True):
            try:
                if any(nights) or has_number(row, layout):
                    check_cells(sheet, section, row)
                    for group, night in zip(section.groups, nights, strict=True):
                        names = (group.station,) if group.station else default_names
                        self._parse_row(row, night, group.layout, names)
                elif any(_UNSPLIT_ROW_PATTERN.search(format_cell(cell)) for cell in row.cells):
                    raise ValueError("its values are in one cell; use the other rows' delimiter")
            except ValueError as error:
                yield f"Row {row.row_index + 1}: {error}."

    def _select_rows(self, sheet: Sheet, section: Section) -> list[Row]:
        """Return copies of the rows that are neither blank nor totals, padded to the heading's width."""
        key_indices = section.layout.key_indices
        rows = []
        for index in section.row_indices:
            cells = sheet.rows[index] + [None] * (section.heading_width - len(sheet.rows[index]))
            # Another column's "total" may be part of a remark, unless the row has no date.
            keys = cells if cells[key_indices[-1]] is None else [cells[column] for column in key_indices]
            labels = [key for key in keys if is_total_label(key) and not self._stations.is_known(str(key))]
            if labels:
                self._result.ignored.append(f"the rows labelled {labels[0]!r}")
            elif any(cell is not None for cell in cells):
                rows.append(Row(index, cells))
        return rows

    def _find_station(self, sheet: Sheet, section: Section) -> str:
        """Return the station of a table that has no column for it."""
        name = self._options.station or section.find_station()
        if name or self._stations.is_known(sheet.name):
            return name or sheet.name
        sheet_hint = ", and choose its sheet with --sheet" if sheet.name else ""
        raise TableError(
            f"No column is headed station or 站点. Rename that column, "
            f"or name the table's one station with --station{sheet_hint}."
        )

    def _parse_nights(
        self, sheet: Sheet, section: Section, rows: Sequence[Row]
    ) -> Iterator[list[date | None]]:
        """Return, for each row, the night of each group of columns."""
        year = self._options.year or section.find_year(sheet.name)
        try:
            dates = parse_row_dates(section, rows, year, self._options.date_order)
        except AmbiguousDateError as error:
            raise TableError(f"{error} Give the order with --date-order dmy, mdy or ymd.") from None
        except MissingYearError as error:
            raise TableError(f"{error} Give it with --year.") from None
        offset = timedelta(days=1 if self._options.has_morning_dates else 0)
        return ([day - offset if day else None for day in days] for days in dates)

    def _parse_row(self, row: Row, night: date | None, layout: Layout, names: tuple[str, ...]) -> None:
        counts = self._parse_counts(row, layout)
        if not counts:
            return
        if night is None:
            text = " ".join(format_cell(row.cells[index]) for index in layout.date_indices).strip()
            problem = f"{text!r} is not a date" if text else "the date is blank"
            raise ValueError(f"{problem}; write it like 2025-07-31")
        if night > self._options.today:
            raise ValueError(f"{night} is in the future; check the year")
        station_cells = (row.cells[index] for index in layout.roles.get("station", ()))
        names = names or tuple(filter(None, map(format_cell, station_cells)))
        if not names:
            raise ValueError("the station is blank")
        station_id = self._stations.resolve_station(names)
        if any(row.cells[index] in _INCOMPLETE_STATUSES for index in layout.roles.get("status", ())):
            self._result.ignored.append("the rows of partial nights, whose counts are lower bounds")
            return
        stored = self._result.counts[station_id].setdefault(night, {})
        for subject, count in counts.items():
            if stored.setdefault(subject, count) != count:
                raise ValueError(
                    f"{station_id} has {count:,} {subject} on {night}, but {stored[subject]:,} in an "
                    "earlier row; keep one"
                )

    def _parse_counts(self, row: Row, layout: Layout) -> dict[str, int]:
        if not layout.is_long:
            return sum_sexes(
                {key: parse_count(row.cells[index]) for key, index in layout.count_columns.items()}
            )
        species = format_cell(row.cells[layout.roles["species"][0]])
        count = parse_count(row.cells[layout.count_indices[0]])
        column = parse_count_heading(species, self._site_subjects)
        if column and column.part == "total":
            return {} if count is None else {column.subject: count}
        if count is not None:
            self._result.ignored.append(f"the rows of {species!r}")
        return {}


def _parse_species_option(species: str | None, site_subjects: Mapping[str, str]) -> str | None:
    if species is None:
        return None
    column = parse_count_heading(species, site_subjects)
    if column is None or column.part != "total":
        raise TableError(f"--species {species!r} is unknown. Write a name such as brown or 褐飞虱.")
    return column.subject
