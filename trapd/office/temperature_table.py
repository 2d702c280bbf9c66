"""Reads daily air temperatures from a CSV or XLSX file."""

import re
from collections.abc import Iterator, Mapping, Sequence
from datetime import date
from pathlib import Path

from trapd.core.temperature_sources import MAX_AIR_TEMPERATURE_C, MIN_AIR_TEMPERATURE_C, TemperatureRange
from trapd.utils.table_cells import format_cell, is_total_label, normalize_heading, parse_dates, parse_number
from trapd.utils.table_reader import Cell, Sheet, TableError, read_sheets

_TEMPERATURE_PATTERN = (
    r"(?:daily|日)?(?:{0})(?:air)?(?:temp(?:erature)?|气温|温度|温)?c?|t(?:emp(?:erature)?)?(?:{0})c?"
)
# By column name: the pattern of its normalized heading.
_HEADING_PATTERNS = {
    "date": "date|day|日期|时间",
    "mean_c": _TEMPERATURE_PATTERN.format("mean|avg|average|平均|均") + "|temp(?:erature)?c?|气温|温度",
    "min_c": _TEMPERATURE_PATTERN.format("min|minimum|最低"),
    "max_c": _TEMPERATURE_PATTERN.format("max|maximum|最高"),
}


def read_temperature_table(path: Path) -> dict[date, TemperatureRange]:
    """Return the days of every sheet that has the columns. A day with blank temperatures is left out."""
    sheets = read_sheets(path)
    temperatures: dict[date, TemperatureRange] = {}
    for sheet in sheets:
        try:
            for day, temperature in _read_sheet(sheet):
                if temperatures.setdefault(day, temperature) != temperature:
                    raise TableError(f"{day} has two different temperatures. Keep one row for each day.")
        except TableError as error:
            location = f"{path}, sheet {sheet.name!r}" if sheet.name else path
            raise TableError(f"{location}: {error}") from None
    if not temperatures:
        raise TableError(
            f"{path} has no temperatures. It needs the headings date and mean_c, or date, min_c and max_c, "
            "and below them a row for each day."
        )
    return temperatures


def _read_sheet(sheet: Sheet) -> Iterator[tuple[date, TemperatureRange]]:
    heading_index = next((index for index, row in enumerate(sheet.rows) if _find_columns(row)), None)
    if heading_index is None:
        return
    headings = sheet.rows[heading_index]
    columns = _find_columns(headings)
    records = {}
    for row_number, row in enumerate(sheet.rows[heading_index + 1 :], heading_index + 2):
        # A long table may repeat its headings.
        if row == headings or any(map(is_total_label, row[: columns["date"] + 1])):
            continue
        if any(format_cell(cell).isdigit() for cell in row[len(headings) :]):
            raise TableError(f"Row {row_number} has more numbers than headings. Write decimals with a point.")
        records[row_number] = {
            name: row[index] if index < len(row) else None for name, index in columns.items()
        }
    days = parse_dates([record["date"] for record in records.values()])
    for (row_number, record), day in zip(records.items(), days, strict=True):
        try:
            temperature = _parse_temperature(record)
            if temperature and day is None:
                raise ValueError(f"{format_cell(record['date'])!r} is not a date such as 2027-07-01")
        except ValueError as error:
            raise TableError(f"Row {row_number}: {error}.") from None
        if temperature and day:
            yield day, temperature


def _find_columns(row: Sequence[Cell]) -> dict[str, int]:
    """Return each column's index if `row` has the required headings, and otherwise nothing."""
    indices = {
        name: [index for index, cell in enumerate(row) if re.fullmatch(pattern, normalize_heading(cell))]
        for name, pattern in _HEADING_PATTERNS.items()
    }
    if not (indices["date"] and (indices["mean_c"] or (indices["min_c"] and indices["max_c"]))):
        return {}
    for name, matches in indices.items():
        if len(matches) > 1:
            raise TableError(f"{len(matches)} columns could be {name}. Keep one.")
    return {name: matches[0] for name, matches in indices.items() if matches}


def _parse_temperature(record: Mapping[str, Cell]) -> TemperatureRange | None:
    min_c, max_c, mean_c = (_parse_value(name, record.get(name)) for name in ("min_c", "max_c", "mean_c"))
    if min_c is None or max_c is None:
        return None if mean_c is None else TemperatureRange(mean_c, mean_c)
    if min_c > max_c:
        raise ValueError(f"min_c ({min_c:g}) exceeds max_c ({max_c:g})")
    return TemperatureRange(min_c, max_c)


def _parse_value(name: str, cell: Cell) -> float | None:
    # Unlike in a count, the point in 25.125 cannot separate thousands.
    is_decimal = isinstance(cell, str) and re.fullmatch(r"-?\d+\.\d+", cell)
    value = float(str(cell)) if is_decimal else parse_number(cell)
    if value is not None and not MIN_AIR_TEMPERATURE_C <= value <= MAX_AIR_TEMPERATURE_C:
        raise ValueError(
            f"{name} is {value:g}, outside {MIN_AIR_TEMPERATURE_C:g} to {MAX_AIR_TEMPERATURE_C:g}. "
            "Use degrees Celsius, and leave a missing value blank"
        )
    return value
