"""The `Nights` table: a row for each night, with its counts and the effort behind them.

A subject is a label or a group of labels. To add a column, add an entry to `NIGHT_COLUMNS`.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from trapd.core.effective_counts import EffectiveNight
from trapd.core.labels import list_pest_groups
from trapd.errors import TrapdError
from trapd.i18n import Translator, gettext_noop
from trapd.i18n.display_names import describe_faults, get_label_name, get_term_name
from trapd.mqtt.messages import NightMessage
from trapd.reports.spreadsheet import Cell, Table, make_count_cell


class NoNightsError(TrapdError):
    def __init__(self) -> None:
        super().__init__("There are no nights to report in the requested season.")


class EnteredNight(NamedTuple):
    """A night with manual or imported counts."""

    station_id: str
    effective: EffectiveNight
    # The station's own message, if it sent one.
    message: NightMessage | None


def _format_boolean(value: bool, _: Translator) -> str:
    return _("yes") if value else _("no")


def _format_incomplete_reasons(night: NightMessage, _: Translator) -> str | None:
    codes = [reason.code for reason in night.incomplete_reasons]
    return describe_faults(codes, _) if codes else None


def _format_carried_over(night: NightMessage, _: Translator) -> Cell:
    """Return the count of the only pest group, or else each group's, since their sum would mean nothing."""
    counts = {group: night.carried_over[group] for group in list_pest_groups(night.carried_over)}
    if len(counts) < 2:
        return sum(counts.values()) or None
    parts = (
        _("{name}: {total}", name=get_label_name(group, _), total=count)
        for group, count in counts.items()
        if count
    )
    return _("; ").join(parts) or None


# Each heading, with the function that returns its cell. Users' spreadsheets depend on the headings.
NIGHT_COLUMNS: dict[str, Callable[[NightMessage, Translator], Cell]] = {
    gettext_noop("Station"): lambda night, _: night.station,
    gettext_noop("Night"): lambda night, _: night.night,
    gettext_noop("Status"): lambda night, _: get_term_name(night.status, _),
    # Each subject's count and interval are inserted here, at SUBJECT_COLUMN_INDEX.
    gettext_noop("Method"): lambda night, _: get_term_name(night.method, _),
    gettext_noop("Ranges from"): lambda night, _: get_term_name(night.calibration_source, _),
    gettext_noop("Site audited"): lambda night, _: _format_boolean(night.site_audited, _),
    gettext_noop("Insects reviewed"): lambda night, _: night.reviewed,
    gettext_noop("Lacks"): _format_incomplete_reasons,
    gettext_noop("Pests that may have come earlier"): _format_carried_over,
    gettext_noop("Sweeps"): lambda night, _: night.effort.sweeps,
    gettext_noop("Complete sweeps"): lambda night, _: night.effort.complete_sweeps,
    gettext_noop("Planned minutes"): lambda night, _: night.effort.planned_minutes,
    gettext_noop("Lamp minutes"): lambda night, _: night.effort.lamp_minutes,
    gettext_noop("Rain minutes"): lambda night, _: night.effort.rain_minutes,
    gettext_noop("Share of plate imaged"): lambda night, _: night.effort.coverage,
    gettext_noop("Clock trusted"): lambda night, _: _format_boolean(night.effort.clock_trusted, _),
    gettext_noop("Model"): lambda night, _: night.model,
    gettext_noop("Revision"): lambda night, _: night.revision,
}
SUBJECT_COLUMN_INDEX = 3


def list_subjects(messages: Iterable[NightMessage]) -> list[str]:
    """Return the pest groups and then the labels that occur in `messages`, in order of appearance."""
    groups: dict[str, None] = {}
    labels: dict[str, None] = {}
    for message in messages:
        groups |= dict.fromkeys(message.groups)
        labels |= dict.fromkeys(message.counts)
    pest_groups = [group for group in list_pest_groups(groups) if group not in labels]
    return [*pest_groups, *labels]


def build_night_table(
    nights: Iterable[NightMessage | EnteredNight], subjects: Sequence[str], _: Translator
) -> Table:
    headings: list[Cell] = [_(heading) for heading in NIGHT_COLUMNS]
    rows = []
    for night in nights:
        if isinstance(night, EnteredNight):
            rows.append(_build_entered_row(night, subjects, _))
        else:
            cells = [get_cell(night, _) for get_cell in NIGHT_COLUMNS.values()]
            rows.append(_insert_subject_cells(cells, _build_subject_cells(night, subjects)))
    headings = _insert_subject_cells(headings, _build_subject_headings(subjects, _))
    return Table(_("Nights"), headings, rows, frozen_column_count=2)


def _build_entered_row(night: EnteredNight, subjects: Sequence[str], _: Translator) -> list[Cell]:
    """Return a row without intervals, because those describe the station's counts."""
    station_id, effective, message = night
    cells = {
        heading: get_cell(message, _) if message else None for heading, get_cell in NIGHT_COLUMNS.items()
    }
    cells |= {
        "Station": station_id,
        "Night": effective.night,
        "Status": get_term_name(effective.status, _),
        "Method": _("manual count") if effective.origin == "manual" else _("imported"),
        "Ranges from": None,
    }
    subject_cells: list[Cell] = []
    for subject in subjects:
        count = make_count_cell(effective.counts.get(subject), subject in effective.lower_bounds)
        subject_cells += [count, None, None]
    return _insert_subject_cells(list(cells.values()), subject_cells)


def _insert_subject_cells(cells: list[Cell], subject_cells: list[Cell]) -> list[Cell]:
    return cells[:SUBJECT_COLUMN_INDEX] + subject_cells + cells[SUBJECT_COLUMN_INDEX:]


def _build_subject_headings(subjects: Sequence[str], _: Translator) -> list[Cell]:
    headings: list[Cell] = []
    for subject in subjects:
        name = get_label_name(subject, _)
        headings += [name, _("{name}, lowest", name=name), _("{name}, highest", name=name)]
    return headings


def _build_subject_cells(night: NightMessage, subjects: Sequence[str]) -> list[Cell]:
    counts = night.subject_counts
    intervals = night.intervals | night.group_intervals
    is_lower_bound = night.status != "complete"
    cells: list[Cell] = []
    for subject in subjects:
        lower_bound, upper_bound = intervals.get(subject) or (None, None)
        cells += [make_count_cell(counts.get(subject), is_lower_bound), lower_bound, upper_bound]
    return cells
