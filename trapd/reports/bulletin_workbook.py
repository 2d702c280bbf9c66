"""The weekly bulletin as a workbook: its text, the stations' sums, charts of the season, and the peaks."""

from dataclasses import replace

from trapd.core.peaks import MIGRANT_LABELS
from trapd.core.periods import PeriodKind, PeriodTable, list_periods
from trapd.i18n import Translator
from trapd.i18n.display_names import get_label_name
from trapd.reports.bulletin import Bulletin, Totals, render_bulletin_text
from trapd.reports.forecast_text import describe_forecast_basis, format_date_range, format_stage_dates
from trapd.reports.period_report import PERIOD_COLUMNS, get_period_name, make_sum_cell
from trapd.reports.spreadsheet import Cell, Chart, Paragraph, Table, encode_xlsx, make_count_cell

_CHARTED_PERIOD_KINDS: tuple[PeriodKind, ...] = ("night", "pentad")
# Keys of PERIOD_COLUMNS.
_WEEK_HEADINGS = (
    "Missed nights",
    "Partial nights",
    "Last year",
    "Ratio to last year",
    "Multi-year mean",
    "Ratio to the mean",
)
_SERIES_HEADINGS = ("Last year", "Multi-year mean", "Missed nights", "Partial nights")


def render_bulletin_workbook(bulletin: Bulletin, _: Translator) -> bytes:
    _ = _.with_taxonomy(bulletin.taxonomy)
    title, *paragraphs = render_bulletin_text(bulletin, _).splitlines()
    tables = [
        Table(_("Bulletin"), [title], [[Paragraph(text)] for text in paragraphs], frozen_column_count=0),
        _build_week_table(bulletin, _),
    ]
    for section in (*bulletin.leading_sections, *bulletin.group_sections):
        species = get_label_name(section.label, _)
        for kind in _CHARTED_PERIOD_KINDS:
            sums = section.load_sums(list_periods(kind, *bulletin.season))
            tables.append(_build_series_table(species, get_period_name(kind, _), sums, _))
    return encode_xlsx([*tables, _build_peak_table(bulletin, _)])


def _build_week_table(bulletin: Bulletin, _: Translator) -> Table:
    def build_row(species: str, name: str, totals: Totals) -> list[Cell]:
        return [
            species,
            name,
            make_sum_cell(totals.week.current),
            make_sum_cell(totals.previous_week.current),
            *(PERIOD_COLUMNS[heading](totals.week, _) for heading in _WEEK_HEADINGS),
            make_sum_cell(totals.season.current),
            make_sum_cell(totals.season.last_year),
        ]

    lookalike_sections = [
        replace(section, sums=section.load_sums(section.sums.periods))
        for section in bulletin.lookalike_sections
    ]
    rows = []
    for section in (*bulletin.leading_sections, *lookalike_sections, *bulletin.group_sections):
        species = get_label_name(section.label, _)
        rows.append(build_row(species, _("County"), section.get_county_totals()))
        for station_id in section.sums.station_ids:
            name = bulletin.get_station_name(station_id)
            rows.append(build_row(species, name, section.get_station_totals(station_id)))
    headings = [
        _("Species"),
        _("Station"),
        _("This week"),
        _("The week before"),
        *map(_, _WEEK_HEADINGS),
        _("Season to date"),
        _("Last season to date"),
    ]
    return Table(_("This week"), headings, rows, frozen_column_count=2)


def _build_series_table(species: str, period_name: str, table: PeriodTable, _: Translator) -> Table:
    """Return the county's sums, charted as columns beside the lines of earlier years."""
    comparisons = table.get_county_row()
    rows: list[list[Cell]] = [
        [
            format_date_range(*period, _),
            make_sum_cell(item.current),
            *(PERIOD_COLUMNS[heading](item, _) for heading in _SERIES_HEADINGS),
        ]
        for period, item in zip(table.periods, comparisons, strict=True)
    ]
    line_columns = []
    if any(item.last_year.total is not None for item in comparisons):
        line_columns.append(2)
    if any(item.mean_year_count > 1 for item in comparisons):
        line_columns.append(3)
    title = _("{species} ({period})", species=species, period=period_name)
    headings = [period_name, _("This year"), *map(_, _SERIES_HEADINGS)]
    return Table(title, headings, rows, chart=Chart(bar_column=1, line_columns=line_columns))


def _build_peak_table(bulletin: Bulletin, _: Translator) -> Table:
    rows: list[list[Cell]] = [
        [
            get_label_name(section.label, _),
            bulletin.get_station_name(station_id),
            peak.start,
            peak.peak_night,
            peak.end,
            make_count_cell(peak.total, peak.is_lower_bound or peak.is_ongoing),
            format_stage_dates(forecast.hatching, _) if forecast else None,
            format_stage_dates(forecast.young_nymphs, _) if forecast else None,
            describe_forecast_basis(forecast, _) if section.label in MIGRANT_LABELS else None,
        ]
        for section in (*bulletin.leading_sections, *bulletin.group_sections)
        for station_id, peak, forecast in section.peaks
    ]
    headings = [
        _("Species"),
        _("Station"),
        _("First night"),
        _("Peak night"),
        _("Last night"),
        _("Total"),
        _("Hatching"),
        _("Young nymphs"),
        _("Basis"),
    ]
    return Table(_("Peaks and forecast"), headings, rows, frozen_column_count=2)
