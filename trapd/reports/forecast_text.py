"""Localized texts for a forecast."""

from datetime import date

from trapd.core.forecast import Forecast, StageDates
from trapd.core.temperature_sources import TemperatureSource
from trapd.i18n import Translator, gettext_noop

_SOURCE_NAMES: dict[TemperatureSource, str] = {
    "table": gettext_noop("the table"),
    "station": gettext_noop("this station"),
    "county": gettext_noop("other stations"),
    "interpolated": gettext_noop("neighbouring days"),
    "normals": gettext_noop("monthly normals"),
}


def format_date_range(first: date, last: date, _: Translator) -> str:
    """Return the range by month and day, such as "07-03 to 07-09"."""
    if first == last:
        return f"{first:%m-%d}"
    return _("{first} to {last}", first=f"{first:%m-%d}", last=f"{last:%m-%d}")


def format_stage_dates(stage: StageDates, _: Translator) -> str:
    if stage.first is None:
        return _("unknown")
    if stage.last is None:
        return _("from {first}", first=f"{stage.first:%m-%d}")
    return format_date_range(stage.first, stage.last, _)


def describe_forecast_basis(forecast: Forecast | None, _: Translator) -> str:
    """Return where the temperatures come from, or why hatching or young nymphs have no dates."""
    if forecast is None:
        return _("No forecast: this species has no trusted constants.")
    if forecast.young_nymphs.first and forecast.young_nymphs.last:
        names = _("; ").join(_(_SOURCE_NAMES[source]) for source in forecast.temperature_sources)
        return _("Temperatures from {sources}.", sources=names)
    if forecast.missing_date:
        return _(
            "No temperature for {day}. Add it to the table, or set [forecast] normals_c.",
            day=forecast.missing_date.isoformat(),
        )
    return _("It is too cold for development.")


def get_scouting_note(_: Translator) -> str:
    return _("Scout the fields on the dates of young nymphs. Only field counts can justify a treatment.")
