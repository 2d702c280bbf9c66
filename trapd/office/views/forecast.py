"""The forecast page: recent migration peaks, and when their offspring hatch."""

from collections.abc import Sequence
from datetime import date, timedelta
from typing import NamedTuple

from flask import Blueprint, render_template, request

from trapd.core.peaks import MIGRANT_LABELS, StationPeak
from trapd.core.schedule import DAY
from trapd.core.temperature_sources import TEMPERATURE_SOURCES
from trapd.errors import TrapdError
from trapd.office.analysis import list_station_peaks
from trapd.office.forecast import PeakForecast, forecast_peaks
from trapd.office.views.arguments import get_date_argument, get_last_finished_night, select_page
from trapd.office.views.charts import select_tick_indices
from trapd.office.views.context import get_dashboard_context, get_database, get_today
from trapd.reports.forecast_text import describe_forecast_basis
from trapd.reports.season_report import list_nights
from trapd.web.context import get_translator

blueprint = Blueprint("forecast", __name__)
# An older peak's offspring are past their young instars.
LOOKBACK = timedelta(days=45)
TIMELINE_MARGIN = 2 * DAY


class Timeline(NamedTuple):
    """A date axis. Positions are percentages of its width."""

    first: date
    last: date

    def get_x(self, day: date, fraction_of_day: float = 0) -> float:
        day_count = (self.last - self.first).days + 1
        return round(100 * ((day - self.first).days + fraction_of_day) / day_count, 2)

    def list_date_ticks(self) -> list[tuple[float, date]]:
        days = list_nights(self.first + TIMELINE_MARGIN, self.last - TIMELINE_MARGIN)
        return [(self.get_x(days[index], 0.5), days[index]) for index in select_tick_indices(days)]


@blueprint.get("/forecast")
def show_forecast() -> str:
    latest_night = get_last_finished_night()
    if latest_night is None:
        return render_template("no_stations.html")
    database = get_database()
    config = get_dashboard_context().config
    today = get_today()
    last = min(get_date_argument("to") or latest_night, today)
    subjects = [label for label in MIGRANT_LABELS if label == request.args.get("subject")]
    peaks = list_station_peaks(database, config.office, last - LOOKBACK, last, None, subjects or None, today)
    page = select_page(peaks)
    forecasts, forecast_error = forecast_or_explain(page.items)
    return render_template(
        "forecast.html",
        today=today,
        first=last - LOOKBACK,
        last=last,
        subjects=MIGRANT_LABELS,
        subject=next(iter(subjects), ""),
        names={profile.station_id: profile.display_name for profile in database.profiles.list_all()},
        page=page,
        forecasts=forecasts,
        forecast_error=forecast_error,
        timeline=_build_timeline(forecasts, last),
        basis=_describe_temperature_sources(forecasts),
        get_season_year=config.office.season_range.get_start_year,
        models=config.development.build_models(),
    )


def forecast_or_explain(peaks: Sequence[StationPeak]) -> tuple[list[PeakForecast], str | None]:
    """Return the forecasts, or the bare peaks and an error if the temperature table cannot be read."""
    try:
        return forecast_peaks(get_database(), get_dashboard_context().config, peaks), None
    except TrapdError as error:
        return [PeakForecast(*peak, forecast=None) for peak in peaks], str(error)


def _describe_temperature_sources(forecasts: Sequence[PeakForecast]) -> str:
    """Return one statement of all the sources that the complete forecasts use."""
    complete = [item.forecast for item in forecasts if item.forecast and item.forecast.young_nymphs.last]
    if not complete:
        return ""
    used = {source for forecast in complete for source in forecast.temperature_sources}
    sources = tuple(source for source in TEMPERATURE_SOURCES if source in used)
    return describe_forecast_basis(complete[0]._replace(temperature_sources=sources), get_translator())


def _build_timeline(forecasts: Sequence[PeakForecast], last_night: date) -> Timeline:
    days = [last_night]
    for item in forecasts:
        days += [item.peak.start, item.peak.end]
        if item.forecast:
            days += filter(None, (*item.forecast.hatching, *item.forecast.young_nymphs))
    return Timeline(min(days) - TIMELINE_MARGIN, max(days) + TIMELINE_MARGIN)
