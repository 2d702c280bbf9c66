"""The `Seasons` table, and a station-by-night table for each subject (a label or a group of labels).

To add a column, add an entry to `SEASON_COLUMNS`.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from typing import NamedTuple

from trapd.core.effective_counts import EffectiveNight
from trapd.core.periods import Period, PeriodTable, get_season_year, subtract_years
from trapd.core.schedule import Season
from trapd.i18n import Translator, gettext_noop
from trapd.i18n.display_names import get_label_name, get_term_name
from trapd.mqtt.messages import NightMessage
from trapd.reports.period_report import make_mean_cell
from trapd.reports.spreadsheet import Cell, Placeholder, Table, make_count_cell


class NightRow(NamedTuple):
    """The fields of a night's message that season reports use."""

    night: date
    status: str
    # Groups first, then labels.
    counts: Mapping[str, int | None]
    confirmed_labels: Collection[str]
    # The subjects whose counts are exact, although the night is not complete.
    exact_subjects: Collection[str] = ()

    @classmethod
    def from_message(cls, message: NightMessage) -> "NightRow":
        return cls(message.night, message.status, message.subject_counts, message.confirmed_labels)

    @classmethod
    def from_effective(cls, night: EffectiveNight) -> "NightRow":
        exact_subjects = () if night.origin == "station" else night.counts.keys() - night.lower_bounds
        return cls(night.night, night.status, night.counts, night.confirmed_labels, exact_subjects)

    def is_lower_bound(self, subject: str) -> bool:
        return self.status != "complete" and subject not in self.exact_subjects


# One station's nights in ascending order, by the year in which their season started.
RowsByYear = Mapping[int, Sequence[NightRow]]


@dataclass(frozen=True)
class SeasonSummary:
    """One subject's season. A value that was never observed is None."""

    total: int | None
    # The first night with a count above 0, which may be a misclassification.
    first_counted: date | None
    # The first night in which the subject was certainly present.
    first_arrival: date | None
    peak_night: date | None
    peak: int | None
    is_peak_lower_bound: bool


class NightTotals(NamedTuple):
    """The number of nights with each status."""

    complete: int = 0
    partial: int = 0
    missed: int = 0

    @property
    def has_gaps(self) -> bool:
        return bool(self.partial or self.missed)


# Each heading, with the function that returns its cell. Users' spreadsheets depend on the headings.
SEASON_COLUMNS: dict[str, Callable[[SeasonSummary, NightTotals], Cell]] = {
    gettext_noop("Total"): lambda summary, nights: make_count_cell(summary.total, nights.has_gaps),
    gettext_noop("First arrival"): lambda summary, nights: summary.first_arrival,
    gettext_noop("Peak night"): lambda summary, nights: summary.peak_night,
    gettext_noop("Peak"): lambda summary, nights: make_count_cell(summary.peak, summary.is_peak_lower_bound),
    gettext_noop("Complete nights"): lambda summary, nights: nights.complete,
    gettext_noop("Partial nights"): lambda summary, nights: nights.partial,
    gettext_noop("Missed nights"): lambda summary, nights: nights.missed,
    gettext_noop("First counted"): lambda summary, nights: summary.first_counted,
}
# The columns that a subject's table repeats, for its own season and for the previous one.
CURRENT_SEASON_HEADINGS = ("Total", "First arrival", "Peak night", "Peak")
PREVIOUS_SEASON_HEADINGS = ("First arrival", "Peak night")


def summarize_season(rows: Sequence[NightRow], subject: str) -> SeasonSummary:
    """Summarize `rows`, which are in ascending order. Of equal peaks, the earliest is reported."""
    first_arrival = next((row.night for row in rows if subject in row.confirmed_labels), None)
    observed_rows = [row for row in rows if row.counts.get(subject) is not None]
    counts = [row.counts[subject] or 0 for row in observed_rows]
    peak = max(counts, default=None)
    peak_row = observed_rows[counts.index(peak)] if peak else None
    return SeasonSummary(
        total=sum(counts) if counts else None,
        first_counted=next((row.night for row in rows if row.counts.get(subject)), None),
        first_arrival=first_arrival,
        peak_night=peak_row.night if peak_row else None,
        peak=peak,
        is_peak_lower_bound=peak_row is not None and peak_row.is_lower_bound(subject),
    )


def list_nights(first: date, last: date) -> list[date]:
    """Return every date from `first` through `last`."""
    return list(map(date.fromordinal, range(first.toordinal(), last.toordinal() + 1)))


def group_by_season(rows: Iterable[NightRow], season: Season) -> dict[int, list[NightRow]]:
    rows_by_year = defaultdict(list)
    for row in rows:
        rows_by_year[season.get_start_year(row.night)].append(row)
    return dict(rows_by_year)


def build_season_table(stations: Mapping[str, RowsByYear], subjects: Sequence[str], _: Translator) -> Table:
    """Return a row for each station, subject and season, latest season first."""
    latest_year = max(max(rows_by_year, default=0) for rows_by_year in stations.values())
    last_night = max(
        rows_by_year[max(rows_by_year)][-1].night for rows_by_year in stations.values() if rows_by_year
    )
    table_rows: list[list[Cell]] = []
    for station_id, rows_by_year in stations.items():
        totals_by_year = {
            year: _count_nights(rows_by_year[year], last_night if year == latest_year else None)
            for year in sorted(rows_by_year, reverse=True)
        }
        to_date_by_year = {
            year: _select_through(rows, subtract_years(last_night, latest_year - year))
            for year, rows in rows_by_year.items()
        }
        for subject in subjects:
            for year, totals in totals_by_year.items():
                cells = _build_season_cells(SEASON_COLUMNS, rows_by_year[year], subject, totals)
                rows_to_date, totals_to_date = to_date_by_year[year]
                total_to_date = make_count_cell(_sum_counts(rows_to_date, subject), totals_to_date.has_gaps)
                table_rows.append([station_id, get_label_name(subject, _), year, *cells, total_to_date])
    headings = [_("Station"), _("Species"), _("Year"), *map(_, SEASON_COLUMNS), _("Total to the same date")]
    return Table(_("Seasons"), headings, table_rows, frozen_column_count=3)


class _StationSeason(NamedTuple):
    """The part of a station's row that is the same in every subject's table."""

    station_id: str
    rows: Sequence[NightRow]
    totals: NightTotals
    previous_rows: Sequence[NightRow]
    # One for each night column.
    aligned_rows: list[NightRow | Placeholder | None]


def build_subject_tables(
    stations: Mapping[str, RowsByYear],
    year: int,
    subjects: Sequence[str],
    season: Season,
    load_period_table: Callable[[str, Sequence[Period]], PeriodTable],
    _: Translator,
) -> Iterator[Table]:
    """Yield a table for each subject. The latest night comes first, because users check it each morning."""
    seasons = [rows_by_year[year] for rows_by_year in stations.values() if rows_by_year.get(year)]
    first_night = min(rows[0].night for rows in seasons)
    last_night = max(rows[-1].night for rows in seasons)
    nights = list_nights(first_night, last_night)[::-1]

    station_seasons = []
    for station_id, rows_by_year in stations.items():
        rows = rows_by_year.get(year, ())
        station_seasons.append(
            _StationSeason(
                station_id=station_id,
                rows=rows,
                totals=_count_nights(rows, last_night),
                previous_rows=rows_by_year.get(year - 1, ()),
                aligned_rows=_align_rows(rows, nights, _),
            )
        )

    headings: list[Cell] = [
        _("Station"),
        *map(_, CURRENT_SEASON_HEADINGS),
        f"{year - 1} {_('Total to the same date')}",
        *(f"{year - 1} {_(heading)}" for heading in PREVIOUS_SEASON_HEADINGS),
        _("Multi-year mean to the same date"),
        *nights,
    ]
    periods = [Period(get_season_year(season, year).first, last_night), Period(first_night, last_night)]
    for subject in subjects:
        period_table = load_period_table(subject, periods)
        table_rows = [_build_subject_row(item, subject, period_table) for item in station_seasons]
        yield Table(get_label_name(subject, _), headings, table_rows)


def _build_subject_row(season: _StationSeason, subject: str, period_table: PeriodTable) -> list[Cell]:
    night_cells = (
        make_count_cell(row.counts.get(subject), row.is_lower_bound(subject))
        if isinstance(row, NightRow)
        else row
        for row in season.aligned_rows
    )
    # Earlier years are summed from the season's start, but only nights on this year's dates can be missed.
    to_date, same_dates = period_table.get_station_row(season.station_id)
    is_last_year_lower_bound = same_dates.last_year.is_lower_bound or to_date.last_year.partial_count > 0
    return [
        season.station_id,
        *_build_season_cells(CURRENT_SEASON_HEADINGS, season.rows, subject, season.totals),
        make_count_cell(to_date.last_year.total, is_last_year_lower_bound),
        *_build_season_cells(PREVIOUS_SEASON_HEADINGS, season.previous_rows, subject, NightTotals()),
        make_mean_cell(to_date.mean, same_dates.is_mean_lower_bound),
        *night_cells,
    ]


def _build_season_cells(
    headings: Iterable[str], rows: Sequence[NightRow], subject: str, totals: NightTotals
) -> list[Cell]:
    summary = summarize_season(rows, subject)
    return [SEASON_COLUMNS[heading](summary, totals) for heading in headings]


def _select_through(rows: Sequence[NightRow], last_night: date) -> tuple[list[NightRow], NightTotals]:
    selected_rows = [row for row in rows if row.night <= last_night]
    return selected_rows, _count_nights(selected_rows, last_night)


def _sum_counts(rows: Sequence[NightRow], subject: str) -> int | None:
    counts = [count for row in rows if (count := row.counts.get(subject)) is not None]
    return sum(counts) if counts else None


def _align_rows(
    rows: Sequence[NightRow], nights: Sequence[date], _: Translator
) -> list[NightRow | Placeholder | None]:
    """Return, for each of `nights`, its row, a placeholder, or None if it precedes the station's first."""
    missed = Placeholder(get_term_name("missed", _))
    no_data = Placeholder(get_term_name("unheard", _))
    rows_by_night = {row.night: missed if row.status == "missed" else row for row in rows}
    first_night = rows[0].night if rows else date.min
    return [rows_by_night.get(night, no_data) if night >= first_night else None for night in nights]


def _count_nights(rows: Sequence[NightRow], last_night: date | None = None) -> NightTotals:
    """Count the nights from the first row through `last_night`. A night without a row counts as missed."""
    if not rows:
        return NightTotals()
    status_counts = Counter(row.status for row in rows)
    complete_count = status_counts["complete"]
    partial_count = status_counts["partial"] + status_counts["running"]
    night_count = ((last_night or rows[-1].night) - rows[0].night).days + 1
    return NightTotals(complete_count, partial_count, night_count - complete_count - partial_count)
