"""The report of sums by period: the `Periods` table, and a station-by-period table for each subject."""

from collections.abc import Callable, Iterator, Mapping
from datetime import date

from trapd.core.periods import Period, PeriodComparison, PeriodKind, PeriodSum, PeriodTable, list_periods
from trapd.core.schedule import DAY
from trapd.errors import TrapdError
from trapd.i18n import Translator, gettext_noop
from trapd.i18n.display_names import get_label_name, get_term_name
from trapd.reports.forecast_text import format_date_range
from trapd.reports.label_report import build_label_tables
from trapd.reports.spreadsheet import (
    Cell,
    LowerBound,
    Placeholder,
    ReportFormat,
    Table,
    encode_csv,
    encode_xlsx,
    make_count_cell,
)

MAX_NIGHT_COUNT = 3660
# A report of this size takes 1 to 1.5 GB of memory.
MAX_ROW_COUNTS: dict[ReportFormat, int] = {"csv": 2_000_000, "xlsx": 300_000}
_PERIOD_NAMES: dict[PeriodKind, str] = {
    "night": gettext_noop("Night"),
    "pentad": gettext_noop("Pentad"),
    "week": gettext_noop("Week"),
    "dekad": gettext_noop("Dekad"),
    "month": gettext_noop("Month"),
}


def get_period_name(kind: PeriodKind, _: Translator) -> str:
    return _(_PERIOD_NAMES[kind])


def make_sum_cell(period_sum: PeriodSum) -> Cell:
    return make_count_cell(period_sum.total, period_sum.is_lower_bound)


def make_mean_cell(mean: float | None, is_lower_bound: bool) -> Cell:
    if mean is None:
        return None
    return LowerBound(round(mean, 1)) if is_lower_bound else round(mean, 1)


def _format_status(value: float | None, is_lower_bound: bool, _: Translator) -> str:
    return get_term_name("unheard" if value is None else "partial" if is_lower_bound else "complete", _)


def _round_ratio(ratio: float | None) -> float | None:
    return None if ratio is None else round(ratio, 2)


# Each heading, with the function that returns its cell. Users' spreadsheets depend on the headings.
PERIOD_COLUMNS: dict[str, Callable[[PeriodComparison, Translator], Cell]] = {
    gettext_noop("Total"): lambda row, _: make_sum_cell(row.current),
    gettext_noop("Status"): lambda row, _: _format_status(row.current.total, row.current.is_lower_bound, _),
    gettext_noop("Missed nights"): lambda row, _: row.current.missed_count,
    gettext_noop("Partial nights"): lambda row, _: row.current.partial_count,
    gettext_noop("Last year"): lambda row, _: make_sum_cell(row.last_year),
    gettext_noop("Last year's status"): lambda row, _: _format_status(
        row.last_year.total, row.last_year.is_lower_bound, _
    ),
    gettext_noop("Ratio to last year"): lambda row, _: _round_ratio(row.last_year_ratio),
    gettext_noop("Multi-year mean"): lambda row, _: make_mean_cell(row.mean, row.is_mean_lower_bound),
    gettext_noop("Mean's status"): lambda row, _: _format_status(row.mean, row.is_mean_lower_bound, _),
    gettext_noop("Years in the mean"): lambda row, _: row.mean_year_count,
    gettext_noop("Ratio to the mean"): lambda row, _: _round_ratio(row.mean_ratio),
}


def resolve_periods(
    kind: PeriodKind,
    first: date | None,
    last: date | None,
    latest_night: date,
    get_default_range: Callable[[], Period],
) -> list[Period]:
    """Return the periods from `first` through `last`, by default those of `get_default_range`.

    They end by `latest_night`, so that an unfinished period is not compared with a whole one.
    """
    first = first or get_default_range().first
    last = min(last or get_default_range().last, latest_night)
    if first > last:
        raise TrapdError(f"There are no nights to report from {first}: the last one is {last}.")
    if last - first >= MAX_NIGHT_COUNT * DAY:
        raise TrapdError(f"The range from {first} to {last} exceeds the limit of {MAX_NIGHT_COUNT} nights.")
    return list_periods(kind, first, last)


def encode_period_report(
    tables: Mapping[str, PeriodTable], report_format: ReportFormat, _: Translator, has_county_row: bool = True
) -> bytes:
    """Return `Periods` as CSV, or a workbook with it and a sheet for each subject of `tables`."""
    row_count = sum(len(table.station_ids) * len(table.periods) for table in tables.values())
    if row_count > MAX_ROW_COUNTS[report_format]:
        raise TrapdError(
            f"The report would have {row_count:,} rows, and the limit for .{report_format} is "
            f"{MAX_ROW_COUNTS[report_format]:,}. Choose a longer period or a shorter range."
        )
    period_table = _build_period_table(tables, has_county_row, _)
    if report_format == "csv":
        return encode_csv(period_table)
    subject_tables = [_build_subject_table(*item, has_county_row, _) for item in tables.items()]
    return encode_xlsx([period_table, *subject_tables, *build_label_tables(tables, _)])


def _iter_rows(
    table: PeriodTable, has_county_row: bool, _: Translator
) -> Iterator[tuple[str, list[PeriodComparison]]]:
    if has_county_row:
        yield _("County"), table.get_county_row()
    for station_id in table.station_ids:
        yield station_id, table.get_station_row(station_id)


def _build_period_table(tables: Mapping[str, PeriodTable], has_county_row: bool, _: Translator) -> Table:
    rows: list[list[Cell]] = []
    for subject, table in tables.items():
        subject_name = get_label_name(subject, _)
        for name, comparisons in _iter_rows(table, has_county_row, _):
            for period, comparison in zip(table.periods, comparisons, strict=True):
                cells = [get_cell(comparison, _) for get_cell in PERIOD_COLUMNS.values()]
                rows.append([name, subject_name, period.first, period.last, *cells])
    headings = [_("Station"), _("Species"), _("From"), _("To"), *map(_, PERIOD_COLUMNS)]
    return Table(_("Periods"), headings, rows, frozen_column_count=4)


def _build_subject_table(subject: str, table: PeriodTable, has_county_row: bool, _: Translator) -> Table:
    """Return a row for each station, below the county's sums and their comparisons."""
    no_data = Placeholder(get_term_name("unheard", _))
    rows: list[list[Cell]] = []
    for name, comparisons in _iter_rows(table, has_county_row, _):
        cells = (
            no_data if item.current.total is None else make_sum_cell(item.current) for item in comparisons
        )
        rows.append([name, *cells])
    county_row = table.get_county_row()
    rows[1:1] = (
        [_(heading), *(PERIOD_COLUMNS[heading](item, _) for item in county_row)]
        for heading in ("Last year", "Multi-year mean")
    )
    headings = [_("Station"), *(format_date_range(*period, _) for period in table.periods)]
    return Table(get_label_name(subject, _), headings, rows)
