"""`trapd report`"""

import gc
import time
from datetime import date
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from trapd.cli.date_options import FirstNightOption, LastNightOption, validate_date_range
from trapd.cli.options import AnyConfigOption, find_default_config
from trapd.config.loader import load_any_config
from trapd.config.office import OfficeSection
from trapd.config.station import StationConfig
from trapd.core.periods import Period, PeriodKind
from trapd.core.schedule import DAY
from trapd.errors import TrapdError
from trapd.i18n import Language, Translator
from trapd.office import db as office_db
from trapd.office.analysis import get_current_date, get_default_range
from trapd.office.reports import build_office_period_report, build_office_report
from trapd.reports.night_report import NoNightsError
from trapd.reports.period_report import resolve_periods
from trapd.reports.spreadsheet import ReportFormat
from trapd.reports.station_report import build_station_period_report, build_station_report
from trapd.station.db import database as station_db
from trapd.station.results.queries import ResultQueries
from trapd.utils.filesystem import write_atomically

FORMATS_BY_SUFFIX: dict[str, ReportFormat] = {".xlsx": "xlsx", ".csv": "csv"}


class _Request(NamedTuple):
    report_format: ReportFormat
    year: int | None
    # None requests the season's report.
    period: PeriodKind | None
    first: date | None
    last: date | None


def write_report(
    path: Annotated[Path, typer.Argument(metavar="FILE", help="The report to write: .xlsx or .csv.")],
    config_path: AnyConfigOption = None,
    year: Annotated[
        int | None,
        typer.Option("--year", min=2000, max=2999, help="Report the season that began in this year."),
    ] = None,
    period: Annotated[
        PeriodKind | None,
        typer.Option("--period", help="Report sums by this period, beside those of earlier years."),
    ] = None,
    first: FirstNightOption = None,
    last: LastNightOption = None,
    language: Annotated[Language | None, typer.Option("--lang", help="The language of the headings.")] = None,
) -> None:
    # A million cells create no reference cycles, and searching for them takes a fifth of the run time.
    gc.disable()
    report_format = FORMATS_BY_SUFFIX.get(path.suffix.lower())
    if report_format is None:
        raise TrapdError(f"{path} must end in .xlsx or .csv.")
    validate_date_range(first, last)
    if year and (first or last):
        raise TrapdError("Give either --year, or --from and --to.")
    if period is None and (first or last):
        period = "night"
    request = _Request(report_format, year, period, first, last)
    config = load_any_config(config_path or find_default_config())
    if isinstance(config, StationConfig):
        content = _render_station_report(config, request, Translator(language or "en"))
    else:
        content = _render_office_report(
            config.office, request, Translator(language or config.office.language)
        )
    write_atomically(path, content)
    print(f"Wrote {path}.")


def _render_station_report(config: StationConfig, request: _Request, _: Translator) -> bytes:
    report_format, year, period, first, last = request
    schedule = config.build_schedule()
    season = schedule.season
    queries = ResultQueries(station_db.open_database(config.station.state_dir), schedule)
    messages = queries.list_season_messages(None if period else year)
    if not messages:
        raise NoNightsError
    if period is None:
        return build_station_report(messages, season, report_format, _)

    def get_season_range() -> Period:
        start_year = year or season.get_start_year(last or messages[-1].night)
        nights = [message.night for message in messages if season.get_start_year(message.night) == start_year]
        if not nights:
            raise NoNightsError
        return Period(nights[0], nights[-1])

    latest_night = max(messages[-1].night, schedule.to_local_time(time.time()).date() - DAY)
    periods = resolve_periods(period, first, last, latest_night, get_season_range)
    return build_station_period_report(messages, season, periods, report_format, _)


def _render_office_report(config: OfficeSection, request: _Request, _: Translator) -> bytes:
    report_format, year, period, first, last = request
    today = get_current_date(config)
    with office_db.open_database(config.state_dir) as database, database.snapshot():
        if period is None:
            return build_office_report(database, config, report_format, _, today, year)
        if year:
            first, last = get_default_range(database, config, today, year)
        return build_office_period_report(database, config, period, first, last, report_format, _, today)
