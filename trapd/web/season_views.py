"""The season page, with a bar chart for each label and group, and the report downloads."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date

from flask import Blueprint, abort, render_template, request, send_file
from werkzeug import Response

from trapd.mqtt.messages import NightMessage
from trapd.reports.night_report import list_subjects
from trapd.reports.season_report import NightRow, SeasonSummary, list_nights, summarize_season
from trapd.reports.spreadsheet import ReportFormat
from trapd.reports.station_report import build_station_report
from trapd.web.context import get_night_url, get_site, get_translator

blueprint = Blueprint("season", __name__)
# Wide enough to tap, and to hold a night's count and date. A long season scrolls sideways.
NIGHT_WIDTH_PX = 38


@dataclass(frozen=True)
class Bar:
    """One night in a chart. Heights are percentages of the chart's height."""

    night: date
    # None if the night was not observed, which is drawn differently from a count of 0.
    count: int | None
    is_lower_bound: bool
    height: float
    # The heights of the interval's lower and upper bounds.
    whisker: tuple[float, float] | None


@dataclass(frozen=True)
class Chart:
    subject: str
    is_label: bool
    summary: SeasonSummary
    bars: list[Bar]

    @property
    def is_total_lower_bound(self) -> bool:
        return any(bar.count is None or bar.is_lower_bound for bar in self.bars)


@blueprint.get("/season")
def show_season() -> str:
    site = get_site()
    backend = site.backend
    season = site.season
    years = sorted({season.get_start_year(night) for night in backend.list_nights()})
    year = _parse_year_argument() or max(years, default=None)
    messages = {message.night: message for message in backend.list_season_messages(year)}
    rows = [NightRow.from_message(message) for message in messages.values()]
    return render_template(
        "season.html",
        years=years,
        year=year,
        charts=[build_chart(subject, messages, rows) for subject in list_subjects(messages.values())],
        night_urls={night: get_night_url(night) for night in messages},
        night_width_px=NIGHT_WIDTH_PX,
    )


@blueprint.get("/report.<any(csv, xlsx):report_format>")
def send_report(report_format: ReportFormat) -> Response:
    site = get_site()
    year = _parse_year_argument()
    messages = site.backend.list_season_messages(year)
    content = build_station_report(messages, site.season, report_format, get_translator())
    filename = f"{site.name}-{year or 'all'}.{report_format}"
    return send_file(io.BytesIO(content), as_attachment=True, download_name=filename)


def build_chart(subject: str, messages: Mapping[date, NightMessage], rows: Sequence[NightRow]) -> Chart:
    """Lay out a bar of the label or group `subject` for every night from the first message to the last."""
    nights = list_nights(min(messages), max(messages))
    summary = summarize_season(rows, subject)
    counts = {row.night: row.counts.get(subject) for row in rows}
    intervals = {
        night: message.group_intervals.get(subject) or message.intervals.get(subject)
        for night, message in messages.items()
    }
    upper_bounds = [interval[1] or 0 for interval in intervals.values() if interval]
    axis_max = max([1, summary.peak or 0, *upper_bounds])

    def convert_to_height(count: int) -> float:
        return round(100 * count / axis_max, 1)

    bars = []
    for night in nights:
        count = counts.get(night)
        interval = intervals.get(night)
        whisker = None
        if interval and interval[1] is not None and interval[0] < interval[1]:
            whisker = (convert_to_height(interval[0]), convert_to_height(interval[1]))
        is_lower_bound = night in messages and messages[night].is_lower_bound
        bars.append(Bar(night, count, is_lower_bound, convert_to_height(count or 0), whisker))
    is_label = any(subject in message.counts for message in messages.values())
    return Chart(subject, is_label, summary, bars)


def _parse_year_argument() -> int | None:
    year = request.args.get("year", type=int)
    if year is not None and not 2000 <= year < 3000:
        abort(404)
    return year
