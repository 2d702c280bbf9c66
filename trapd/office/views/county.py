"""The county page: totals, trend, map, and every station with the worst first."""

from collections.abc import Sequence
from datetime import date
from typing import NamedTuple

from flask import Blueprint, render_template, request

from trapd.core.effective_counts import CountMatrix, EffectiveNight
from trapd.core.peaks import MIGRANT_LABELS
from trapd.core.periods import MAX_MEAN_YEAR_COUNT, Period, PeriodComparison, list_periods
from trapd.core.schedule import DAY
from trapd.mqtt.messages import HealthMessage
from trapd.office.analysis import load_period_table
from trapd.office.database_alerts import list_database_alerts
from trapd.office.regional_alert import list_regional_alerts
from trapd.office.views.arguments import (
    get_last_finished_night,
    get_subject_argument,
    is_logarithmic_requested,
    list_leading_subjects,
    select_page,
)
from trapd.office.views.charts import Bar, Chart, build_chart, build_comparison_chart, list_night_bars
from trapd.office.views.context import get_dashboard_context, get_database, get_today
from trapd.office.views.station_map import build_station_map
from trapd.office.views.station_status import StationStatus, load_statuses

blueprint = Blueprint("county", __name__, template_folder="../templates")
COUNTY_TREND_NIGHTS = 30
STATION_TREND_NIGHTS = 14
WEEK_NIGHTS = 7


class SubjectSummary(NamedTuple):
    """One subject's county totals."""

    night: PeriodComparison
    week: PeriodComparison
    trend: Chart


class StationRow(NamedTuple):
    status: StationStatus
    latest_night: EffectiveNight | None
    trend: Chart
    health: HealthMessage | None


@blueprint.get("/")
def show_county() -> str:
    database = get_database()
    statuses = load_statuses(database.profiles.list_all())
    if not statuses:
        return render_template("no_stations.html")
    night = get_last_finished_night() or get_today() - DAY
    subjects = list_leading_subjects(night, night)
    subject = get_subject_argument(subjects)
    station_ids = [status.profile.station_id for status in statuses]
    trends = database.counts.load_matrix(
        subject, _get_first_night(night, STATION_TREND_NIGHTS), night, station_ids
    )
    bars = [list_night_bars(trends, index, STATION_TREND_NIGHTS - 1)[0] for index in range(len(statuses))]
    page = select_page(_rank_stations(statuses, bars, request.args.get("search", "")))
    return render_template(
        "county.html",
        night=night,
        subject=subject,
        forecast_subjects=MIGRANT_LABELS,
        summaries={name: _summarize_subject(name, night, has_mean=name == subject) for name in subjects},
        database_alerts=list_database_alerts(database, get_today()),
        regional_alerts=list_regional_alerts(database, get_today()),
        names={status.profile.station_id: status.profile.display_name for status in statuses},
        active_statuses=[status for status in statuses if status.is_active],
        station_map=build_station_map(statuses, bars),
        page=page,
        rows=[_build_row(statuses[index], trends, index) for index in page.items],
    )


def _get_first_night(last_night: date, night_count: int) -> date:
    return last_night - (night_count - 1) * DAY


def _summarize_subject(subject: str, night: date, has_mean: bool) -> SubjectSummary:
    nights = list_periods("night", _get_first_night(night, COUNTY_TREND_NIGHTS), night)
    periods = [*nights, Period(_get_first_night(night, WEEK_NIGHTS), night)]
    section = get_dashboard_context().config.office
    year_count = MAX_MEAN_YEAR_COUNT if has_mean else 1
    table = load_period_table(get_database(), section, subject, periods, earlier_year_count=year_count)
    *by_night, week = table.get_county_row()
    return SubjectSummary(
        by_night[-1], week, build_comparison_chart(nights, by_night, is_logarithmic_requested())
    )


def _rank_stations(statuses: Sequence[StationStatus], bars: Sequence[Bar], search: str) -> list[int]:
    """Return the indices of the stations whose name or id contains `search`, the worst first."""
    text = search.strip().casefold()
    indices = [
        index
        for index, status in enumerate(statuses)
        if text in status.profile.station_id.casefold() or text in status.profile.display_name.casefold()
    ]
    return sorted(indices, key=lambda index: (statuses[index].priority, bars[index].value or 0), reverse=True)


def _build_row(status: StationStatus, trends: CountMatrix, row_index: int) -> StationRow:
    database = get_database()
    station_id = status.profile.station_id
    return StationRow(
        status=status,
        latest_night=database.counts.get_latest_night(station_id, get_today()),
        trend=build_chart(list_night_bars(trends, row_index)),
        health=database.profiles.get_health(station_id),
    )
