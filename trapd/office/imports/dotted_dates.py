"""Reads dates written as month.day. A spreadsheet stores 7.10 as 7.1, so their order must decide."""

import re
from calendar import monthrange
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby

from trapd.utils.table_cells import format_cell
from trapd.utils.table_reader import Cell, TableError

_DOTTED_DATE_PATTERN = re.compile(r"(0?[1-9]|1[0-2])\.(0?[1-9]|[12]\d|3[01])")
_COMMON_YEAR = 2001
_MonthDay = tuple[int, int]


def is_dotted_date(cell: Cell) -> bool:
    return bool(_DOTTED_DATE_PATTERN.fullmatch(format_cell(cell)))


def resolve_dotted_dates(cells: Sequence[Cell]) -> list[Cell]:
    """Return one station's dates of one year, with each month.day as month/day.

    Raise TableError if the order of `cells` leaves both 7.1 and 7.10 possible.
    """
    runs = [(text, len(list(run))) for text, run in groupby(map(format_cell, filter(is_dotted_date, cells)))]
    days = _select_days([text for text, _ in runs])
    texts = (
        f"{month}/{day}" for (month, day), (_, length) in zip(days, runs, strict=True) for _ in range(length)
    )
    return [next(texts) if is_dotted_date(cell) else cell for cell in cells]


def _select_days(texts: Sequence[str]) -> list[_MonthDay]:
    candidates = list(map(_list_candidates, texts))
    earliest = _select_monotonic(candidates, lambda previous, day: previous < day)
    latest = _select_monotonic((days[::-1] for days in candidates[::-1]), lambda later, day: day < later)[
        ::-1
    ]
    is_ascending = len(earliest) == len(texts)
    selected: list[_MonthDay] = []
    for index, (text, days) in enumerate(zip(texts, candidates, strict=True)):
        # Without a later date as its bound, 8.1 still follows 7.31.
        is_decided = is_ascending and (
            earliest[index] == latest[index] or (index > 0 and _is_next_day(selected[-1], earliest[index]))
        )
        if len(days) > 1 and not is_decided:
            raise TableError(
                f"The date {text} could be day {days[0][1]} or {days[1][1]}, since a spreadsheet drops a "
                "final 0. Sort the rows by date, or write the dates like 7月1日."
            )
        selected.append(earliest[index] if is_decided else days[0])
    return selected


def _list_candidates(text: str) -> list[_MonthDay]:
    month, day = text.split(".")
    factors = (1, 10) if day in ("1", "2", "3") else (1,)
    return [(int(month), int(day) * factor) for factor in factors]


def _select_monotonic(
    candidates: Iterable[Sequence[_MonthDay]], is_ordered: Callable[[_MonthDay, _MonthDay], bool]
) -> list[_MonthDay]:
    """Greedily select each date's first candidate that keeps the order, until a date has none."""
    selected: list[_MonthDay] = []
    for days in candidates:
        day = next((day for day in days if not selected or is_ordered(selected[-1], day)), None)
        if day is None:
            break
        selected.append(day)
    return selected


def _is_next_day(previous: _MonthDay, day: _MonthDay) -> bool:
    month, number = previous
    return day == (month, number + 1) or (
        number >= monthrange(_COMMON_YEAR, month)[1] and day == (month + 1, 1)
    )
