"""`trapd forecast`"""

import json
from collections.abc import Mapping, Sequence
from datetime import date
from pathlib import Path
from typing import Annotated

import typer

from trapd.cli.date_options import FirstNightOption, LastNightOption, validate_date_range
from trapd.cli.options import DEFAULT_OFFICE_CONFIG_PATH, OfficeConfigOption
from trapd.cli.tables import create_table, print_table
from trapd.config.loader import load_office_config
from trapd.core.forecast import DevelopmentModel, Forecast
from trapd.i18n import Language, Translator
from trapd.i18n.display_names import get_label_name
from trapd.office.analysis import get_current_date, get_default_range
from trapd.office.db import open_database
from trapd.office.forecast import PeakForecast, load_forecasts
from trapd.reports.forecast_text import (
    describe_forecast_basis,
    format_date_range,
    format_stage_dates,
    get_scouting_note,
)

TemperaturesOption = Annotated[
    Path | None,
    typer.Option(
        "--temperatures",
        metavar="FILE",
        help="A CSV or XLSX file with the columns date and mean_c, or date, min_c and max_c.",
    ),
]


def print_forecast(
    config_path: OfficeConfigOption = DEFAULT_OFFICE_CONFIG_PATH,
    temperature_path: TemperaturesOption = None,
    first: FirstNightOption = None,
    last: LastNightOption = None,
    language: Annotated[Language | None, typer.Option("--lang", help="The language of the text.")] = None,
    is_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    validate_date_range(first, last)
    config = load_office_config(config_path)
    today = get_current_date(config.office)
    with open_database(config.office.state_dir) as database, database.snapshot():
        if first is None:
            year = config.office.season_range.get_start_year(last) if last else None
            first = get_default_range(database, config.office, today, year).first
        forecasts = load_forecasts(database, config, first, last or today, temperature_path=temperature_path)
        names = {profile.station_id: profile.display_name for profile in database.profiles.list_all()}
    models = config.development.build_models()
    _ = Translator(language or config.office.language)
    if is_json:
        peaks = [_serialize_peak(item, models, _) for item in forecasts]
        print(json.dumps({"peaks": peaks}, indent=2, default=date.isoformat))
    elif forecasts:
        _print_forecasts(forecasts, names, _)
        _print_notes(forecasts, models, _)
    else:
        print(_("There is no migration peak since {first}.", first=first.isoformat()))


def _serialize_peak(
    item: PeakForecast, models: Mapping[str, DevelopmentModel], _: Translator
) -> dict[str, object]:
    peak = item.peak
    return {
        "station": item.station_id,
        "species": item.subject,
        "start": peak.start,
        "peak_night": peak.peak_night,
        "end": peak.end,
        "total": peak.total,
        "at_least": peak.is_lower_bound or peak.is_ongoing,
        "ongoing": peak.is_ongoing,
        "peak_count": peak.peak_count,
        "main_flight": {"first": peak.main_start, "last": peak.main_end},
        "forecast": _serialize_forecast(item.forecast, models[item.subject]) if item.forecast else None,
        "note": describe_forecast_basis(item.forecast, _),
    }


def _serialize_forecast(forecast: Forecast, model: DevelopmentModel) -> dict[str, object]:
    stages = {
        "laying": forecast.laying,
        "hatching": forecast.hatching,
        "young_nymphs": forecast.young_nymphs,
        "adults": forecast.adults,
    }
    return {
        **{
            name: {"first": dates.first, "peak": dates.peak, "last": dates.last}
            for name, dates in stages.items()
        },
        "egg_days": forecast.egg_days and round(forecast.egg_days, 1),
        "nymph_days": forecast.nymph_days and round(forecast.nymph_days, 1),
        "temperatures_from": forecast.temperature_sources,
        "missing_temperature": forecast.missing_date,
        "constants_from": model.source,
    }


def _print_forecasts(
    forecasts: Sequence[PeakForecast], station_names: Mapping[str, str], _: Translator
) -> None:
    headings = [
        _("Station"),
        _("Species"),
        _("Peak night"),
        _("Migration peak"),
        _("Hatching"),
        _("Young nymphs"),
    ]
    table = create_table(headings, [_("Total")])
    for station_id, subject, peak, forecast in forecasts:
        nights = format_date_range(peak.start, peak.end, _)
        table.add_row(
            station_names[station_id],
            get_label_name(subject, _),
            peak.peak_night.isoformat(),
            _("{nights}, not over", nights=nights) if peak.is_ongoing else nights,
            format_stage_dates(forecast.hatching, _) if forecast else "-",
            format_stage_dates(forecast.young_nymphs, _) if forecast else "-",
            f"{peak.total}" if peak.status == "complete" else f"≥{peak.total}",
        )
    print_table(table)


def _print_notes(
    forecasts: Sequence[PeakForecast], models: Mapping[str, DevelopmentModel], _: Translator
) -> None:
    notes = []
    for subject in dict.fromkeys(item.subject for item in forecasts):
        texts = [describe_forecast_basis(item.forecast, _) for item in forecasts if item.subject == subject]
        if subject in models:
            texts.append(_("Constants: {source}", source=models[subject].source))
        notes += [f"{get_label_name(subject, _)}: {text}" for text in dict.fromkeys(texts)]
    print("", *notes, get_scouting_note(_), sep="\n")
