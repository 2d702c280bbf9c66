"""The `Peaks` table: a row for each migration peak."""

from collections.abc import Iterable

from trapd.core.peaks import StationPeak
from trapd.i18n import Translator
from trapd.i18n.display_names import get_label_name, get_term_name
from trapd.reports.spreadsheet import Cell, Table, make_count_cell


def build_peak_table(peaks: Iterable[StationPeak], _: Translator) -> Table:
    headings = [_("Station"), _("Species"), _("Start"), _("Peak night"), _("End"), _("Total"), _("Status")]
    rows: list[list[Cell]] = []
    for station_id, subject, peak in peaks:
        total = make_count_cell(peak.total, peak.is_lower_bound or peak.is_ongoing)
        status = get_term_name(peak.status, _)
        rows.append(
            [station_id, get_label_name(subject, _), peak.start, peak.peak_night, peak.end, total, status]
        )
    return Table(_("Peaks"), headings, rows, frozen_column_count=2)
