"""Parses the query arguments that several of the dashboard's pages take."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from math import ceil
from typing import Generic, TypeVar

from flask import abort, request

from trapd.core.labels import OTHER_GROUP
from trapd.core.peaks import MIGRANT_LABELS
from trapd.core.schedule import DAY
from trapd.i18n import LocalizedError
from trapd.office.reports import MAX_SUBJECT_COUNT
from trapd.office.views.context import get_database, get_today

ItemT = TypeVar("ItemT")
MIN_DATE = date(1900, 1, 1)
MAX_DATE = date(2999, 12, 31)
PAGE_SIZE = 50
LEADING_SUBJECT_COUNT = 3


@dataclass(frozen=True)
class Page(Generic[ItemT]):
    items: Sequence[ItemT]
    # From 1.
    number: int
    page_count: int


def select_page(items: Sequence[ItemT], page_size: int = PAGE_SIZE) -> Page[ItemT]:
    """Return the part of `items` that the argument `page` names, or the nearest one that exists."""
    page_count = max(ceil(len(items) / page_size), 1)
    number = min(max(request.args.get("page", 1, int), 1), page_count)
    return Page(items[(number - 1) * page_size : number * page_size], number, page_count)


def parse_date(text: str) -> date | None:
    """Return the ISO date in `text`, or None if it has none from `MIN_DATE` to `MAX_DATE`."""
    try:
        day = date.fromisoformat(text.strip())
    except ValueError:
        return None
    return day if MIN_DATE <= day <= MAX_DATE else None


def get_date_argument(name: str) -> date | None:
    """Return the date in the argument `name`, or None if it is absent or blank."""
    text = request.args.get(name, "")
    day = parse_date(text)
    if text and day is None:
        raise LocalizedError("{text} is not a date. Write it as YYYY-MM-DD.", text=text[:40])
    return day


def get_last_finished_night() -> date | None:
    """Return the latest night of any station before tonight, or tonight if there is no earlier one."""
    today = get_today()
    database = get_database()
    return database.get_latest_night(today - DAY) or database.get_latest_night(today)


def list_subjects(first: date, last: date) -> list[str]:
    """Return the subjects that have counts in the years of `first` and `last`, the leading pests first."""
    stored = [name for name in get_database().counts.list_subjects(first, last) if name != OTHER_GROUP]
    leading = [label for label in MIGRANT_LABELS if label in stored]
    leading += get_database().counts.list_extra_pest_groups(first, last)
    return list(dict.fromkeys([*leading, *stored]))[:MAX_SUBJECT_COUNT] or list(MIGRANT_LABELS)


def list_leading_subjects(first: date, last: date) -> list[str]:
    """Return the first of `list_subjects`, then each pest group other than the planthoppers."""
    extra_groups = get_database().counts.list_extra_pest_groups(first, last)
    return list(dict.fromkeys([*list_subjects(first, last)[:LEADING_SUBJECT_COUNT], *extra_groups]))


def get_subject_argument(subjects: Sequence[str]) -> str:
    """Return the argument `subject` if it is one of `subjects`, and otherwise the first of them."""
    subject = request.args.get("subject", "")
    return subject if subject in subjects else subjects[0]


def is_logarithmic_requested() -> bool:
    return request.args.get("scale") == "log"


def require_date(text: str) -> date:
    """Return the date in a URL's path, or respond with 404."""
    return parse_date(text) or abort(404)
