"""The reports of a single station."""

from collections.abc import Sequence

import numpy as np

from trapd.core.effective_counts import CountMatrix
from trapd.core.labels import Taxonomy, list_extra_pest_groups
from trapd.core.peaks import MIGRANT_LABELS, find_peaks, sort_peaks
from trapd.core.periods import Period, compare_periods
from trapd.core.schedule import Season
from trapd.i18n import Translator
from trapd.mqtt.messages import NightMessage
from trapd.reports.label_report import build_label_tables
from trapd.reports.night_report import build_night_table, list_subjects
from trapd.reports.peak_report import build_peak_table
from trapd.reports.period_report import encode_period_report
from trapd.reports.season_report import NightRow, build_season_table, group_by_season
from trapd.reports.spreadsheet import ReportFormat, encode_csv, encode_xlsx


def build_station_report(
    messages: Sequence[NightMessage], season: Season, report_format: ReportFormat, _: Translator
) -> bytes:
    """Return `Nights` as CSV, or a workbook that adds `Seasons` and `Peaks`. `messages` are oldest first."""
    taxonomy = _merge_taxonomies(messages)
    _ = _.with_taxonomy(taxonomy)
    subjects = list_subjects(messages)
    night_table = build_night_table(messages, subjects, _)
    if report_format == "csv":
        return encode_csv(night_table)
    if not messages:
        return encode_xlsx([night_table])
    rows_by_year = group_by_season(map(NightRow.from_message, messages), season)
    season_table = build_season_table({messages[-1].station: rows_by_year}, subjects, _)
    peak_subjects = (*MIGRANT_LABELS, *list_extra_pest_groups(taxonomy))
    peaks = sort_peaks({name: find_peaks(build_count_matrix(messages, name)) for name in peak_subjects})
    return encode_xlsx(
        [night_table, season_table, build_peak_table(peaks, _), *build_label_tables(subjects, _)]
    )


def build_station_period_report(
    messages: Sequence[NightMessage],
    season: Season,
    periods: Sequence[Period],
    report_format: ReportFormat,
    _: Translator,
) -> bytes:
    """Return the sums over `periods`. `messages` are the station's nights of all years, oldest first."""
    tables = {
        subject: compare_periods(build_count_matrix(messages, subject), periods, season)
        for subject in list_subjects(messages)
    }
    _ = _.with_taxonomy(_merge_taxonomies(messages))
    return encode_period_report(tables, report_format, _, has_county_row=False)


def build_count_matrix(messages: Sequence[NightMessage], subject: str) -> CountMatrix:
    """Return one station's counts of `subject`. `messages` are oldest first, and there is at least one."""
    first = messages[0].night
    counts = np.full((1, (messages[-1].night - first).days + 1), np.nan)
    is_lower_bound = np.zeros(counts.shape, bool)
    for row in map(NightRow.from_message, messages):
        if (count := row.counts.get(subject)) is not None:
            column = (row.night - first).days
            counts[0, column] = count
            is_lower_bound[0, column] = row.is_lower_bound(subject)
    origins = np.isfinite(counts).astype(np.uint8)
    return CountMatrix([messages[-1].station], first, counts, is_lower_bound, origins)


def _merge_taxonomies(messages: Sequence[NightMessage]) -> Taxonomy:
    return {subject: info for message in messages for subject, info in message.taxonomy.items()}
