"""The page of sums by period, and its download."""

import io
from datetime import date

from flask import Blueprint, abort, render_template, request, send_file
from werkzeug import Response

from trapd.core.periods import PERIOD_KINDS, Period, PeriodKind, get_season_year, list_periods
from trapd.core.schedule import DAY
from trapd.i18n import LocalizedError
from trapd.office.analysis import get_default_range, load_period_table
from trapd.office.reports import build_office_period_report
from trapd.office.views.arguments import (
    get_date_argument,
    get_last_finished_night,
    get_subject_argument,
    is_logarithmic_requested,
    list_subjects,
    select_page,
)
from trapd.office.views.charts import build_comparison_chart
from trapd.office.views.context import get_dashboard_context, get_database, get_today
from trapd.reports.night_report import NoNightsError
from trapd.reports.spreadsheet import ReportFormat
from trapd.web.context import get_translator

blueprint = Blueprint("periods", __name__)
DEFAULT_KIND: PeriodKind = "pentad"
MAX_NIGHT_COUNT = 366
# The table of stations shows only the latest periods. The download has them all.
MAX_GRID_COLUMNS = 40
GRID_PAGE_SIZE = 25


@blueprint.get("/periods")
def show_periods() -> str:
    latest_night = get_last_finished_night()
    if latest_night is None:
        return render_template("no_stations.html")
    database = get_database()
    kind = _get_kind_argument()
    span = _get_span_argument(latest_night)
    subjects = list_subjects(*span)
    subject = get_subject_argument(subjects)
    names = {profile.station_id: profile.display_name for profile in database.profiles.list_all()}
    station_id = request.args.get("station", "")
    if station_id and station_id not in names:
        abort(404)
    periods = list_periods(kind, *span)
    section = get_dashboard_context().config.office
    table = load_period_table(
        database, section, subject, [*periods, span], [station_id] if station_id else None
    )
    *comparisons, total = table.get_county_row()
    page = select_page(table.station_ids, GRID_PAGE_SIZE)
    return render_template(
        "periods.html",
        kinds=PERIOD_KINDS,
        kind=kind,
        span=span,
        subjects=subjects,
        subject=subject,
        names=names,
        selected_station_id=station_id,
        periods=periods,
        comparisons=comparisons,
        total=total,
        chart=build_comparison_chart(periods, comparisons, is_logarithmic_requested()),
        page=page,
        grid_indices=range(len(periods))[::-1][:MAX_GRID_COLUMNS],
        grid_rows={key: table.get_station_row(key) for key in page.items},
    )


@blueprint.get("/periods.<any(csv, xlsx):report_format>")
def send_periods(report_format: ReportFormat) -> Response:
    kind = _get_kind_argument()
    first, last = _get_span_argument(get_last_finished_night() or get_today())
    section = get_dashboard_context().config.office
    content = build_office_period_report(
        get_database(), section, kind, first, last, report_format, get_translator(), get_today()
    )
    filename = f"{kind}-{first}-{last}.{report_format}"
    return send_file(io.BytesIO(content), as_attachment=True, download_name=filename)


def _get_kind_argument() -> PeriodKind:
    return next((kind for kind in PERIOD_KINDS if kind == request.args.get("period")), DEFAULT_KIND)


def _get_span_argument(latest_night: date) -> Period:
    """Return the nights that `from` and `to` name. By default, they are a season up to its latest night."""
    section = get_dashboard_context().config.office
    first = get_date_argument("from")
    last = get_date_argument("to")
    year = section.season_range.get_start_year(last or first or latest_night)
    # Tonight is not a missed night, so it is included only once a station has reported it.
    latest = get_today() - DAY
    try:
        season = get_default_range(get_database(), section, get_today(), year)
        latest = max(latest, season.last)
    except NoNightsError:
        season = get_season_year(section.season_range, year)
    span = Period(first or season.first, min(last or season.last, latest))
    if not 0 < span.night_count <= MAX_NIGHT_COUNT:
        raise LocalizedError(
            "Cannot sum from {first} to {last}. Choose 1 to {limit} nights that are not in the future.",
            first=span.first,
            last=span.last,
            limit=MAX_NIGHT_COUNT,
        )
    return span
