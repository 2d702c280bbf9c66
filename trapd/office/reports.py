"""Builds the office's reports of all stations, and writes the season's each morning."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import date, datetime
from functools import partial
from itertools import chain, starmap
from threading import Event

from trapd.config.office import OfficeSection
from trapd.core.effective_counts import EffectiveNight
from trapd.core.labels import OTHER_GROUP
from trapd.core.peaks import MIGRANT_LABELS
from trapd.core.periods import PeriodKind, get_season_year
from trapd.core.schedule import DAY
from trapd.i18n import Translator
from trapd.mqtt.messages import NightMessage
from trapd.office.analysis import get_default_range, list_station_peaks, load_period_table
from trapd.office.db import OfficeDatabase, open_database
from trapd.reports.label_report import build_label_tables
from trapd.reports.night_report import EnteredNight, NoNightsError, build_night_table
from trapd.reports.peak_report import build_peak_table
from trapd.reports.period_report import encode_period_report, resolve_periods
from trapd.reports.season_report import (
    NightRow,
    build_season_table,
    build_subject_tables,
    group_by_season,
)
from trapd.reports.spreadsheet import ReportFormat, encode_csv, encode_xlsx
from trapd.utils.filesystem import write_atomically

log = logging.getLogger(__name__)
REPORT_DIRECTORY = "reports"
WORKBOOK_FILE = "season.xlsx"
PREVIOUS_SEASON_COUNT = 4
# A station that is silent for this long counts as removed. Stations are switched off for a whole winter.
DECOMMISSIONED_AFTER_S = 365 * 86_400
# Limits the effect of one station with many unusual labels.
MAX_SUBJECT_COUNT = 20
POLL_INTERVAL_S = 1.0
RETRY_DELAY_S = 600.0


def build_office_report(
    database: OfficeDatabase,
    config: OfficeSection,
    report_format: ReportFormat,
    _: Translator,
    today: date,
    year: int | None = None,
    station_filter: Callable[[str], bool] | None = None,
) -> bytes:
    """Return the report of the season that started in `year`, by default the latest one with a night.

    A CSV is the `Nights` table of all stations. A workbook has a sheet for each subject, `Seasons` and
    `Peaks`.
    """
    _ = _.with_taxonomy(database.labels.load_taxonomy())
    season = config.season_range
    if year is None:
        year = season.get_start_year(database.get_latest_night(today) or today)
    first = get_season_year(season, year).first
    # A station whose clock is ahead reports future nights.
    last = min(get_season_year(season, year).last, today)
    nights_by_station = _load_nights(database, first, last, station_filter)
    if not any(nights_by_station.values()):
        raise NoNightsError
    subjects = _select_common_subjects(nights_by_station.values())
    if report_format == "csv":
        nights = chain.from_iterable(starmap(partial(_merge_messages, database), nights_by_station.items()))
        return encode_csv(build_night_table(nights, subjects, _))

    station_ids = list(nights_by_station)
    history_start = get_season_year(season, year - PREVIOUS_SEASON_COUNT).first
    stations = {}
    for station_id, season_nights in nights_by_station.items():
        history = database.counts.list_nights(station_id, history_start, first - DAY)
        stations[station_id] = group_by_season(map(NightRow.from_effective, history + season_nights), season)
    load_table = partial(load_period_table, database, config, station_ids=station_ids)
    subject_tables = build_subject_tables(stations, year, subjects, season, load_table, _)
    peak_subjects = [*MIGRANT_LABELS, *database.counts.list_extra_pest_groups(first, last)]
    peaks = list_station_peaks(database, config, first, last, station_ids, peak_subjects, today)
    summary_tables = [build_season_table(stations, subjects, _), build_peak_table(peaks, _)]
    return encode_xlsx(chain(subject_tables, summary_tables, build_label_tables(subjects, _)))


def build_office_period_report(
    database: OfficeDatabase,
    config: OfficeSection,
    kind: PeriodKind,
    first: date | None,
    last: date | None,
    report_format: ReportFormat,
    _: Translator,
    today: date,
) -> bytes:
    """Return the sums by period. `last` defaults to the latest night, and `first` to its season's first."""
    year = config.season_range.get_start_year(last) if last else None
    latest_night = max(database.get_latest_night(today) or date.min, today - DAY)
    periods = resolve_periods(
        kind, first, last, latest_night, partial(get_default_range, database, config, today, year)
    )
    subjects = database.counts.list_subjects(periods[0].first, periods[-1].last)
    tables = {
        subject: load_period_table(database, config, subject, periods)
        for subject in [subject for subject in subjects if subject != OTHER_GROUP][:MAX_SUBJECT_COUNT]
    }
    if not tables:
        raise NoNightsError
    return encode_period_report(tables, report_format, _.with_taxonomy(database.labels.load_taxonomy()))


def run_report_writer(config: OfficeSection, caught_up_event: Event, stop_event: Event) -> None:
    """Write the workbook each day at `report_at`, or as soon after it as the office has caught up."""
    with open_database(config.state_dir) as database:
        while not stop_event.wait(POLL_INTERVAL_S):
            if not caught_up_event.is_set():
                continue
            try:
                write_report_if_due(database, config, datetime.fromtimestamp(time.time(), config.zone))
            except NoNightsError:
                stop_event.wait(RETRY_DELAY_S)
            except Exception as error:
                # An error in a report must not stop the collection of messages.
                log.error("Cannot write the morning report: %s", error)
                stop_event.wait(RETRY_DELAY_S)


def write_report_if_due(database: OfficeDatabase, config: OfficeSection, now: datetime) -> None:
    today = now.date()
    if now.time() < config.report_time or database.get_report_written_date() == today:
        return
    content = build_office_report(database, config, "xlsx", Translator(config.language), today)
    write_atomically(config.state_dir / REPORT_DIRECTORY / WORKBOOK_FILE, content)
    with database.transaction():
        database.save_report_written_date(today)


def _load_nights(
    database: OfficeDatabase, first: date, last: date, station_filter: Callable[[str], bool] | None
) -> dict[str, list[EffectiveNight]]:
    """Return the nights of each station that has one, or that has not been removed."""
    nights_by_station = {}
    for profile in database.profiles.list_all():
        if station_filter is None or station_filter(profile.station_id):
            nights = database.counts.list_nights(profile.station_id, first, last)
            if nights or (profile.last_seen_s or 0) > time.time() - DECOMMISSIONED_AFTER_S:
                nights_by_station[profile.station_id] = nights
    return nights_by_station


def _merge_messages(
    database: OfficeDatabase, station_id: str, nights: Sequence[EffectiveNight]
) -> Iterator[NightMessage | EnteredNight]:
    """Yield each night's message, unless manual or imported counts take precedence."""
    if not nights:
        return
    bounds = (nights[0].night.isoformat(), (nights[-1].night + DAY).isoformat())
    messages = {message.night: message for message in database.iter_night_messages(station_id, *bounds)}
    for effective in nights:
        message = messages.get(effective.night)
        if effective.origin != "station":
            yield EnteredNight(station_id, effective, message)
        elif message:
            yield message


def _select_common_subjects(rows_by_station: Iterable[Sequence[EffectiveNight]]) -> list[str]:
    """Return the labels and groups that the most stations use."""
    station_counts = Counter[str]()
    for rows in rows_by_station:
        subjects = dict.fromkeys(chain.from_iterable(row.counts for row in rows))
        station_counts.update(subject for subject in subjects if subject != OTHER_GROUP)
    return [subject for subject, _count in station_counts.most_common(MAX_SUBJECT_COUNT)]
