"""Loads the office's counts as period sums and migration peaks."""

import time
from collections.abc import Sequence
from datetime import date, datetime, timedelta
from functools import partial

from trapd.config.office import OfficeSection
from trapd.core.peaks import (
    BACKGROUND_RADIUS_NIGHTS,
    MIGRANT_LABELS,
    Peak,
    StationPeak,
    find_peaks,
    sort_peaks,
)
from trapd.core.periods import MAX_MEAN_YEAR_COUNT, Period, PeriodTable, compare_years, get_season_year
from trapd.office.db import OfficeDatabase
from trapd.reports.night_report import NoNightsError

# Peaks are found with this many more nights on each side: half a long peak, and its background.
PEAK_CONTEXT = timedelta(days=10 + BACKGROUND_RADIUS_NIGHTS)


def get_current_date(section: OfficeSection) -> date:
    return datetime.fromtimestamp(time.time(), section.zone).date()


def get_default_range(
    database: OfficeDatabase, section: OfficeSection, today: date, year: int | None = None
) -> Period:
    """Return the first and the last night of the season that started in `year`, by default the latest."""
    season = section.season_range
    if year is None:
        year = season.get_start_year(database.get_latest_night(today) or today)
    season_year = get_season_year(season, year)
    nights = database.counts.get_date_range(min(season_year.last, today), season_year.first)
    if nights is None:
        raise NoNightsError
    return Period(*nights)


def load_period_table(
    database: OfficeDatabase,
    section: OfficeSection,
    subject: str,
    periods: Sequence[Period],
    station_ids: Sequence[str] | None = None,
    earlier_year_count: int = MAX_MEAN_YEAR_COUNT,
) -> PeriodTable:
    """Compare `periods` with earlier years. A lower `earlier_year_count` is faster, and shortens the mean.

    By default, the stations are those that were active in the seasons of `periods`. So a station that was
    removed neither adds missed nights to the county's sums, nor raises those of earlier years.
    """
    first = min(period.first for period in periods)
    last = max(period.last for period in periods)
    season = section.season_range
    if station_ids is None:
        season_start = get_season_year(season, season.get_start_year(first)).first
        season_end = get_season_year(season, season.get_start_year(last)).last
        station_ids = _list_active_stations(database, subject, season_start, season_end)
    first_year = max(database.counts.get_first_year(subject) or last.year, last.year - earlier_year_count)
    load_matrix = partial(database.counts.load_matrix, subject, station_ids=station_ids)
    return compare_years(load_matrix, first_year, periods, season)


def load_peaks(
    database: OfficeDatabase,
    section: OfficeSection,
    subject: str,
    first: date,
    last: date,
    station_ids: Sequence[str] | None = None,
    today: date | None = None,
) -> dict[str, list[Peak]]:
    """Return each station's peaks that overlap `first` through `last`, as they are known `today`."""
    end = min(last + PEAK_CONTEXT, today or get_current_date(section))
    start = min(first - PEAK_CONTEXT, end)
    matrix = database.counts.load_matrix(subject, start, end, station_ids)
    return {
        station_id: [peak for peak in peaks if peak.end >= first and peak.start <= last]
        for station_id, peaks in find_peaks(matrix, section.peak_min_count).items()
    }


def list_station_peaks(
    database: OfficeDatabase,
    section: OfficeSection,
    first: date,
    last: date,
    station_ids: Sequence[str] | None = None,
    subjects: Sequence[str] | None = None,
    today: date | None = None,
) -> list[StationPeak]:
    """Return the peaks of `subjects`, by default of the migrant species, the latest first."""
    return sort_peaks(
        {
            subject: load_peaks(database, section, subject, first, last, station_ids, today)
            for subject in (MIGRANT_LABELS if subjects is None else subjects)
        }
    )


def _list_active_stations(database: OfficeDatabase, subject: str, first: date, last: date) -> list[str]:
    """Return the stations with a count of `subject`, or with a missed night, from `first` through `last`."""

    def has_missed_night(station_id: str) -> bool:
        latest = database.counts.get_latest_night(station_id, last)
        return latest is not None and latest.night >= first and latest.status == "missed"

    matrix = database.counts.load_matrix(subject, first, last)
    return [
        station_id
        for station_id, has_count in zip(matrix.station_ids, matrix.origins.any(axis=1).tolist(), strict=True)
        if has_count or has_missed_night(station_id)
    ]
