"""Loads the weekly bulletin from the office's database."""

from datetime import date, timedelta
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np

from trapd.config.office import OfficeConfig
from trapd.core.effective_counts import CountMatrix
from trapd.core.periods import Period, compare_periods, list_periods
from trapd.core.schedule import DAY
from trapd.office.analysis import get_default_range, load_period_table
from trapd.office.db import OfficeDatabase
from trapd.office.forecast import load_forecasts
from trapd.reports.bulletin import LEADING_LABELS, LOOKALIKE_LABELS, Bulletin, BulletinPeak, SpeciesSection

WEEK = timedelta(days=7)
TOP_STATION_COUNT = 3
RECENT_PENTAD_COUNT = 4
# A peak is listed for this long after its end, since its offspring are then still to be scouted.
PEAK_RETENTION = timedelta(days=21)


def load_bulletin(
    database: OfficeDatabase, config: OfficeConfig, last_night: date, temperature_path: Path | None = None
) -> Bulletin:
    """Return the bulletin of the seven nights through `last_night`. Its workbook needs `database` open."""
    week = Period(last_night - WEEK + DAY, last_night)
    previous_week = Period(week.first - WEEK, week.last - WEEK)
    year = config.office.season_range.get_start_year(last_night)
    season = Period(get_default_range(database, config.office, last_night, year).first, last_night)
    totals_periods = [week, previous_week, season]
    recent_pentads = list_periods("pentad", *season)[-RECENT_PENTAD_COUNT:]
    extra_groups = database.counts.list_extra_pest_groups(*season)
    forecasts = load_forecasts(
        database,
        config,
        last_night - PEAK_RETENTION,
        last_night,
        subjects=[*LEADING_LABELS, *extra_groups],
        temperature_path=temperature_path,
        today=last_night,
    )
    forecasts.sort(key=lambda item: item.peak.peak_night)

    def load_leading_section(label: str) -> SpeciesSection:
        load_sums = partial(load_period_table, database, config.office, label)
        sums = load_sums(totals_periods + recent_pentads)
        return SpeciesSection(
            label=label,
            sums=sums,
            load_sums=partial(load_sums, station_ids=sums.station_ids),
            top_station_ids=_rank_stations(database.counts.load_matrix(label, *week))[:TOP_STATION_COUNT],
            peaks=[
                BulletinPeak(item.station_id, item.peak, item.forecast)
                for item in forecasts
                if item.subject == label
            ],
        )

    leading_sections = list(map(load_leading_section, LEADING_LABELS))
    station_ids = list(dict.fromkeys(chain.from_iterable(item.sums.station_ids for item in leading_sections)))
    lookalike_sections = []
    for label in LOOKALIKE_LABELS:
        matrix = database.counts.load_matrix(label, *season, station_ids)
        if matrix.origins.any():
            sums = compare_periods(matrix, totals_periods, config.office.season_range)
            load_sums = partial(load_period_table, database, config.office, label, station_ids=station_ids)
            lookalike_sections.append(SpeciesSection(label, sums, load_sums))
    return Bulletin(
        week=week,
        season=season,
        station_names={profile.station_id: profile.display_name for profile in database.profiles.list_all()},
        leading_sections=leading_sections,
        lookalike_sections=lookalike_sections,
        group_sections=list(map(load_leading_section, extra_groups)),
        taxonomy=database.labels.load_taxonomy(),
    )


def _rank_stations(matrix: CountMatrix) -> list[str]:
    """Return the stations with a total above 0, the highest first."""
    totals = np.nansum(matrix.counts, axis=1)
    return [matrix.station_ids[row] for row in np.argsort(-totals, kind="stable") if totals[row] > 0]
