"""Functions that the dashboard's templates call."""

from collections.abc import Callable
from functools import partial
from typing import Any
from urllib.parse import urlencode

from flask import Flask, request

from trapd.core.effective_counts import EffectiveNight
from trapd.core.peaks import MIGRANT_LABELS
from trapd.core.periods import PeriodSum
from trapd.office.views.context import get_database
from trapd.reports.forecast_text import (
    describe_forecast_basis,
    format_date_range,
    format_stage_dates,
    get_scouting_note,
)
from trapd.reports.period_report import get_period_name
from trapd.web.app import install_taxonomy
from trapd.web.context import get_translator

# Each function takes the translator as `_`.
_TRANSLATED_HELPERS = (
    describe_forecast_basis,
    format_date_range,
    format_stage_dates,
    get_period_name,
    get_scouting_note,
)
# In the order of page.css's palette, as in the starter model.
_COLORED_LABELS = (*MIGRANT_LABELS, "other_planthopper", "other_insect")
_DEFAULT_COLOR_INDEX = 7


def install_template_helpers(app: Flask) -> None:
    install_taxonomy(app, lambda: get_database().labels.load_taxonomy())
    for helper in _TRANSLATED_HELPERS:
        app.add_template_global(partial(_call_with_translator, helper), helper.__name__)
    for function in (format_night_count, format_period_sum, format_total, get_color_index, replace_arguments):
        app.add_template_global(function)


def format_total(count: float | None, is_lower_bound: bool = False) -> str:
    """Return `count` with thousands separators, or a dash if it was not observed."""
    if count is None:
        return "\N{EN DASH}"
    return f"{'≥' if is_lower_bound else ''}{count:,.0f}"


def format_period_sum(period_sum: PeriodSum) -> str:
    return format_total(period_sum.total, period_sum.is_lower_bound)


def format_night_count(effective: EffectiveNight, subject: str) -> str:
    return format_total(effective.counts.get(subject), subject in effective.lower_bounds)


def get_color_index(subject: str) -> int:
    return _COLORED_LABELS.index(subject) if subject in _COLORED_LABELS else _DEFAULT_COLOR_INDEX


def replace_arguments(**changes: object) -> str:
    """Return the current query string with `changes`, on its first page. None removes an argument."""
    arguments = {**request.args.to_dict(), "page": None, **changes}
    return "?" + urlencode({name: value for name, value in arguments.items() if value is not None})


def _call_with_translator(helper: Callable[..., str], *arguments: Any) -> str:
    return helper(*arguments, _=get_translator())
