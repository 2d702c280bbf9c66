"""Interprets the headings, numbers and dates in the cells that `table_reader` returns."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import date, timedelta
from functools import lru_cache
from itertools import pairwise
from typing import Literal, get_args

from trapd.utils.table_reader import Cell, TableError

DateOrder = Literal["ymd", "dmy", "mdy"]

_BRACKETS_PATTERN = re.compile(r"\([^)]*\)|\[[^]]*]|【[^】]*】")
_DASH_PATTERN = re.compile("[\u2010-\u2015\u2212]")
_MISSING_PATTERN = re.compile(
    r"[-/\\.?*×x ]+|#?n/?a|n\.a\.|nan|null|nd|no data|not observed|missed|missing"
    r"|缺|缺测|缺失|漏测|未测|未查|未调查|未观测|未开灯|无数据|停电|故障"
)
_TOTAL_PATTERN = re.compile(
    r"[合小总累共]计|[候旬周月年]计$|总数|总和|汇总|平均|均值|^全[县市区省]$"
    r"|\b(?:(?:sub)?totals?|sum|summary|mean|average)\b|^(?:county|all|all stations)$"
)
_UNIT_PATTERN = re.compile(r" ?(?:头|只|个|°c?|度|c)$")
_PLAIN_NUMBER_PATTERN = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d{1,2})?")
_COMMA_GROUPS_PATTERN = re.compile(r"[-+]?[1-9]\d{0,2}(?:[, '\u2019]\d{3})+(?:\.\d+)?")
_DECIMAL_COMMA_PATTERN = re.compile(r"[-+]?(?:\d+|[1-9]\d{0,2}(?:[. ]\d{3})+)(?:,\d+)?")
_AMBIGUOUS_NUMBER_PATTERN = re.compile(r"[-+]?[1-9]\d{0,2}\.\d{3}")

_EXCEL_EPOCH = date(1899, 12, 30)
# 1954 to 2119. A number outside this range is more likely a year or a count.
_SERIAL_RANGE = range(20_000, 80_000)
_MIN_YEAR = 1950
_MAX_YEAR = 2199
_MONTH_NAMES = (
    *("january", "february", "march", "april", "may", "june"),
    *("july", "august", "september", "october", "november", "december"),
)
# A weekday, a time of day, an ordinal suffix, or 晚 (evening).
_DATE_NOISE_PATTERN = re.compile(
    r"\(?(?:(?:星期|周)[一二三四五六日天]|\b(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*)\)?"
    r"|[t ]?(?:上午|下午)? ?(?<!\d)\d{1,2}:\d\d(?::\d\d(?:\.\d+)?)? ?(?:[ap]m)? ?(?:z|utc|[-+]\d\d:?\d\d)?$"
    r"|(?<=\d)(?:st|nd|rd|th)\b|[晚夜]$"
)
_CHINESE_DATE_PATTERN = re.compile(r"(?:(\d{4}|\d\d) ?年)? ?(\d{1,2}) ?月 ?(\d{1,2}) ?[日号]?")
_COMPACT_DATE_PATTERN = re.compile(r"(\d{4})(\d\d)(\d\d)(?:\.0+)?")
# By itself, 7.1 is no date: a spreadsheet also turns 7.10 into it.
_NUMERIC_DATE_PATTERN = re.compile(r"(\d{1,4}) ?([-/. _]) ?(\d{1,2}) ?\2 ?(\d{1,4})|(\d{1,2})[-/](\d{1,2})")


class AmbiguousDateError(TableError):
    """The day, month and year could be in more than one order."""


class MissingYearError(TableError):
    """A date has no year."""


def format_cell(cell: Cell) -> str:
    """Return the cell as its spreadsheet shows it: 7, not 7.0."""
    if isinstance(cell, float):
        return f"{cell:.15g}"
    return "" if cell is None else str(cell)


def normalize_heading(cell: Cell, keep_brackets: bool = False) -> str:
    """Return the heading in lower case, without spaces, punctuation and text in brackets."""
    text = format_cell(cell).casefold()
    return re.sub(r"[^\w%♀♂]|_", "", text if keep_brackets else _BRACKETS_PATTERN.sub("", text))


@lru_cache(maxsize=2**14)
def is_total_label(cell: Cell) -> bool:
    """Return whether the cell labels a row of totals or means."""
    if not isinstance(cell, str):
        return False
    # Chinese headings are often spaced out: 合 计.
    return bool(_TOTAL_PATTERN.search(re.sub(r"(?<=[^\0-\x7f]) |:$", "", cell.casefold())))


@lru_cache(maxsize=2**14)
def parse_number(cell: Cell) -> float | None:
    """Return the number, or None for a blank or a missing value's mark. Raise ValueError otherwise."""
    if cell is None or isinstance(cell, float):
        return cell
    text = _DASH_PATTERN.sub("-", str(cell).casefold())
    if _MISSING_PATTERN.fullmatch(text):
        return None
    text = _UNIT_PATTERN.sub("", text)
    if text.endswith("万") and _PLAIN_NUMBER_PATTERN.fullmatch(text[:-1].strip()):
        return round(float(text[:-1]) * 10_000, 6)
    if _AMBIGUOUS_NUMBER_PATTERN.fullmatch(text):
        raise ValueError(f"the point in {cell!r} could separate thousands or decimals")
    if _PLAIN_NUMBER_PATTERN.fullmatch(text):
        return float(text)
    if _COMMA_GROUPS_PATTERN.fullmatch(text):
        return float(re.sub("[, '\u2019]", "", text))
    if _DECIMAL_COMMA_PATTERN.fullmatch(text):
        return float(re.sub("[. ]", "", text).replace(",", "."))
    raise ValueError(f"{str(cell)!r} is not a number")


def is_date(cell: Cell) -> bool:
    """Return whether the cell is a date in any order, with or without a year."""
    return any(_parse_date(cell, None, order) for order in get_args(DateOrder))


def parse_dates(
    cells: Sequence[Cell], year: int | None = None, order: DateOrder | None = None
) -> list[date | None]:
    """Return the date in each cell of a column, or None for a cell that has none.

    The column has one order of day, month and year, so 13/07/2025 decides 03/07/2025. Unless `order` is
    given, raise AmbiguousDateError if several orders fit. `year` completes the dates that have none.
    """
    distinct_cells = list(dict.fromkeys(cells))
    orders = [order] if order else get_args(DateOrder)
    readings = [{cell: _parse_date(cell, year, item) for cell in distinct_cells} for item in orders]
    # A cell that is no date in any order, such as a note, decides nothing.
    date_cells = [cell for cell in distinct_cells if any(reading[cell] for reading in readings)]
    valid_readings = [reading for reading in readings if all(reading[cell] for cell in date_cells)]
    if not valid_readings:
        best = max(readings, key=lambda reading: sum(map(bool, reading.values())))
        cell = next(cell for cell in date_cells if not best[cell])
        raise TableError(f"The date {cell!r} has another order of day and month than the other dates.")
    for cell in date_cells:
        candidates = sorted({str(reading[cell]) for reading in valid_readings})
        if len(candidates) > 1:
            raise AmbiguousDateError(
                f"The date {cell!r} is ambiguous: it could be {' or '.join(candidates)}."
            )
    _check_converted_dates(date_cells)
    dates = [valid_readings[0][cell] for cell in cells]
    _check_years(cells, dates, [cell for cell in distinct_cells if _lacks_year(cell)], year)
    return dates


def _check_converted_dates(cells: Sequence[Cell]) -> None:
    """A month-first spreadsheet turns 03/07/2025 into 7 March, and leaves 13/07/2025 as text."""
    converted = [cell for cell in cells if isinstance(cell, date)]
    texts = [cell for cell in cells if _parse_date(cell, None, "dmy") != _parse_date(cell, None, "mdy")]
    if texts and all(day.day <= 12 for day in converted) and any(day.day != day.month for day in converted):
        raise TableError(
            f"The date {texts[0]!r} is text, but others are not, so the spreadsheet may have swapped their "
            "day and month. Check them, and write all like 2025-07-31."
        )


def _check_years(
    cells: Sequence[Cell], dates: Sequence[date | None], yearless_cells: Sequence[Cell], year: int | None
) -> None:
    if not yearless_cells:
        return
    if year is None:
        raise MissingYearError(f"The date {yearless_cells[0]!r} has no year.")
    dated_cells = [(cell, day) for cell, day in zip(cells, dates, strict=True) if day]
    for (_, previous), (cell, day) in pairwise(dated_cells):
        if (previous.month, day.month) == (12, 1) and _lacks_year(cell):
            raise TableError(f"The date {cell!r} follows December, so its year is unclear. Write the years.")


def _lacks_year(cell: Cell) -> bool:
    # Both are leap years, in which 02-29 is a date.
    return any(_parse_date(cell, 2000, order) != _parse_date(cell, 2004, order) for order in ("dmy", "mdy"))


@lru_cache(maxsize=2**15)
def _parse_date(cell: Cell, default_year: int | None, order: DateOrder) -> date | None:
    if cell is None or isinstance(cell, date):
        return cell if cell and _MIN_YEAR <= cell.year <= _MAX_YEAR else None
    text = _DATE_NOISE_PATTERN.sub("", _DASH_PATTERN.sub("-", format_cell(cell).casefold())).strip(" ,.")
    if re.fullmatch(r"\d{5}(?:\.\d+)?", text):
        return _EXCEL_EPOCH + timedelta(int(text[:5])) if int(text[:5]) in _SERIAL_RANGE else None
    fields = _split_date(text, order)
    if fields is None:
        return None
    year_text, month, day = fields
    with suppress(ValueError):
        parsed = date(_expand_year(year_text, default_year), int(month), int(day))
        return parsed if _MIN_YEAR <= parsed.year <= _MAX_YEAR else None
    return None


def _split_date(text: str, order: DateOrder) -> tuple[str | None, str, str] | None:
    """Return the year, if any, the month and the day. `order` applies if the text does not decide."""
    if match := _CHINESE_DATE_PATTERN.fullmatch(text) or _COMPACT_DATE_PATTERN.fullmatch(text):
        return match[1], match[2], match[3]
    match = _NUMERIC_DATE_PATTERN.fullmatch(text)
    if not match:
        return _split_named_month(text)
    if match[5]:
        return (None, match[6], match[5]) if order == "dmy" else (None, match[5], match[6])
    if order == "ymd" or len(match[1]) == 4:
        return match[1], match[3], match[4]
    return (match[4], match[3], match[1]) if order == "dmy" else (match[4], match[1], match[3])


def _split_named_month(text: str) -> tuple[str | None, str, str] | None:
    """Split "3 Jul 2025", "03-Jul-25", "July 3, 2025", "2025-Jul-03" or "Jul 3"."""
    words = re.findall(r"[^\W\d]+", text)
    numbers = re.findall(r"\d+", text)
    if len(words) != 1 or len(words[0]) < 3 or not 1 <= len(numbers) <= 2:
        return None
    month = next((str(index) for index, name in enumerate(_MONTH_NAMES, 1) if name.startswith(words[0])), "0")
    if len(numbers) == 1:
        return None, month, numbers[0]
    return (numbers[0], month, numbers[1]) if len(numbers[0]) == 4 else (numbers[1], month, numbers[0])


def _expand_year(text: str | None, default_year: int | None) -> int:
    if text is None:
        # `_check_years` reports the missing year.
        return default_year or 2000
    if len(text) == 2:
        return int(text) + (2000 if int(text) < _MIN_YEAR % 100 else 1900)
    return int(text)
