"""A station's page: its state, and one subject's season beside earlier years."""

from collections.abc import Sequence
from typing import NamedTuple

from flask import Blueprint, abort, render_template, request

from trapd.core.periods import Period, PeriodSum, list_periods
from trapd.core.schedule import DAY
from trapd.office.analysis import list_station_peaks, load_period_table
from trapd.office.views.arguments import (
    MIN_DATE,
    get_subject_argument,
    is_logarithmic_requested,
    list_leading_subjects,
    list_subjects,
)
from trapd.office.views.charts import Bar, Chart, build_axis, build_chart, list_night_bars
from trapd.office.views.context import (
    STATION_URL_PREFIX,
    get_dashboard_context,
    get_database,
    get_station_id,
    get_station_profile,
    get_today,
)
from trapd.office.views.forecast import forecast_or_explain
from trapd.office.views.station_status import load_statuses

blueprint = Blueprint("stations", __name__, url_prefix=STATION_URL_PREFIX)
MAX_EARLIER_YEARS = 10
# A season's first nights would otherwise be drawn as a few huge bars.
MIN_CHART_NIGHTS = 14


class SeasonChart(NamedTuple):
    year: int
    chart: Chart
    # Of the dates that the selected season has reached.
    same_dates: PeriodSum
    whole_season: PeriodSum


@blueprint.get("")
def show_station() -> str:
    (status,) = load_statuses([get_station_profile()])
    ranges = _load_season_ranges()
    year = request.args.get("year", max(ranges, default=None), int)
    if ranges and year not in ranges:
        abort(404)
    return render_template(
        "station.html",
        status=status,
        health=get_database().profiles.get_health(get_station_id()),
        today=get_today(),
        year_tabs=[(other, other) for other in reversed(ranges)],
        year=year,
        **(_load_season(year, ranges) if year in ranges else {}),
    )


def _load_season_ranges() -> dict[int, Period]:
    """Return the station's first and last night of each season, by year in ascending order."""
    season = get_dashboard_context().config.office.season_range
    ranges: dict[int, Period] = {}
    for effective in get_database().counts.list_nights(get_station_id(), MIN_DATE, get_today()):
        year = season.get_start_year(effective.night)
        ranges[year] = Period(ranges[year].first if year in ranges else effective.night, effective.night)
    return ranges


def _load_season(year: int, ranges: dict[int, Period]) -> dict[str, object]:
    """Return the template's values for the season that started in `year`."""
    database = get_database()
    config = get_dashboard_context().config
    station_id = get_station_id()
    period = ranges[year]
    subjects = list_subjects(*period)
    subject = get_subject_argument(subjects)
    table = load_period_table(database, config.office, subject, [period], [station_id])
    peaks = list_station_peaks(database, config.office, *period, [station_id], [subject], get_today())
    forecasts, forecast_error = forecast_or_explain(peaks)
    nights = database.counts.list_nights(station_id, *period)
    return {
        "period": period,
        "subjects": subjects,
        "subject": subject,
        "comparison": table.get_station_row(station_id)[0],
        "seasons": _build_season_charts(subject, year, ranges),
        "forecasts": forecasts,
        "forecast_error": forecast_error,
        "first_arrival": next((item.night for item in nights if subject in item.confirmed_labels), None),
        "night_subjects": list(dict.fromkeys([*list_leading_subjects(*period), subject])),
        "nights": nights,
    }


def _build_season_charts(subject: str, year: int, ranges: dict[int, Period]) -> list[SeasonChart]:
    """Return the season of `year`, then each earlier one, all on the same dates and the same axis."""
    years = [other for other in reversed(ranges) if 0 <= year - other <= MAX_EARLIER_YEARS]
    aligned = [ranges[other].subtract_years(other - year) for other in years]
    first = min(period.first for period in aligned)
    last = max(first + (MIN_CHART_NIGHTS - 1) * DAY, *(period.last for period in aligned))
    bars_by_year = {
        other: _load_bars(subject, Period(first, last), year - other, ranges[other]) for other in years
    }
    values = (bar.value for bars in bars_by_year.values() for bar in bars)
    axis = build_axis(values, is_logarithmic_requested())
    same_dates = _sum_periods(subject, [ranges[year].subtract_years(year - other) for other in years])
    whole_seasons = _sum_periods(subject, [ranges[other] for other in years])
    charts = []
    for (other, bars), *sums in zip(bars_by_year.items(), same_dates, whole_seasons, strict=True):
        is_compared = other == year and year - 1 in bars_by_year
        lines = {"last-year": [bar.value for bar in bars_by_year[year - 1]]} if is_compared else {}
        charts.append(SeasonChart(other, build_chart(bars, lines, axis), *sums))
    return charts


def _load_bars(subject: str, span: Period, years_back: int, season: Period) -> list[Bar]:
    """Return a bar for each date of `span`, `years_back` years earlier. Those outside `season` are blank."""
    matrix = get_database().counts.load_matrix(subject, *season, [get_station_id()])
    bars_by_period = {bar.period: bar for bar in list_night_bars(matrix, 0)}
    # A 29 February that the earlier year lacks becomes an empty period, which has no bar.
    periods = (night.subtract_years(years_back) for night in list_periods("night", *span))
    return [bars_by_period.get(period) or Bar(period, None, is_blank=True) for period in periods]


def _sum_periods(subject: str, periods: Sequence[Period]) -> list[PeriodSum]:
    station_id = get_station_id()
    section = get_dashboard_context().config.office
    table = load_period_table(get_database(), section, subject, periods, [station_id])
    return [comparison.current for comparison in table.get_station_row(station_id)]
