"""Describes deployments and stations' phases, for the command line, the dashboard and alerts."""

import json

from pydantic import JsonValue

from trapd.i18n import Translator, gettext_noop
from trapd.i18n.display_names import get_label_name
from trapd.office.db.fleet import Deployment, DeploymentStage, StopCode
from trapd.office.fleet.selection import format_station_ids
from trapd.office.fleet.status import ModelPhase, SettingsPhase, StationSummary
from trapd.utils.diagnostics import to_printable_line

# In the order in which they need attention.
PHASE_NAMES: dict[ModelPhase, str] = {
    "rejected": gettext_noop("rejected"),
    "wrong_key": gettext_noop("pins another key"),
    "comparing": gettext_noop("comparing"),
    "downloading": gettext_noop("downloading"),
    "pending": gettext_noop("not received yet"),
    "waiting": gettext_noop("not released yet"),
    "unmanaged": gettext_noop("not managed"),
    "installed": gettext_noop("installed"),
    "idle": gettext_noop("no deployment"),
}
SETTINGS_PHASE_NAMES: dict[SettingsPhase, str] = {
    "applied": gettext_noop("applied"),
    "pending": gettext_noop("not applied yet"),
    "rejected": gettext_noop("rejected"),
}
STAGE_NAMES: dict[DeploymentStage, str] = {
    "canary": gettext_noop("canary stage"),
    "stopped": gettext_noop("stopped"),
    "released": gettext_noop("released"),
    "canceled": gettext_noop("canceled"),
}
UNMANAGED_NOTE = gettext_noop(
    "A station is not managed if it runs trapd 0.1.0, its config has no [fleet] public_key, "
    "or the broker's ACL lacks the fleet's topics."
)
NIGHT_WAIT_NOTE = gettext_noop(
    "The canaries had no frames to compare the models on, so it waits for their next night, or 48 hours."
)
_STOP_TEXTS: dict[StopCode, str] = {
    "rejected": gettext_noop("{stations} rejected the model. {detail}"),
    "count_jump": gettext_noop(
        "{name} at {stations}: on the same frames, the old model counts {before} and the new one {after}."
    ),
    "night_jump": gettext_noop(
        "{name} at {stations}: the new model's first night has {after}, where {before} were expected."
    ),
    "no_night": gettext_noop("No canary has completed a night with the new model: {stations}."),
    "unresponsive": gettext_noop("No canary has finished: {stations}."),
}


def describe_stop_reason(deployment: Deployment, _: Translator) -> str:
    reason = deployment.stop_reason
    if reason is None:
        return ""
    text = _(
        _STOP_TEXTS[reason.code],
        stations=format_station_ids(reason.station_ids),
        detail=reason.detail,
        name=get_label_name(reason.group or "", _),
        before=reason.before,
        after=reason.after,
    )
    # It quotes a station, and goes to the log and to the terminal.
    return to_printable_line(text)


def describe_phase(summary: StationSummary, _: Translator) -> str:
    name = _(PHASE_NAMES[summary.phase])
    progress = summary.progress
    if summary.phase == "downloading" and progress and progress.total_bytes:
        return f"{name} {progress.received_bytes / 1e6:.1f} / {progress.total_bytes / 1e6:.1f} MB"
    return name


def list_station_notes(summary: StationSummary) -> list[str]:
    """Return the station's own English texts about its model, its settings and a rejected message."""
    report = summary.station.report
    if report is None:
        return []
    notes = [
        summary.progress.reason if summary.progress else "",
        report.settings_reason if summary.settings_phase == "rejected" else "",
        report.rejection.reason if report.rejection else "",
    ]
    return [note for note in notes if note]


def list_assignments(settings: dict[str, JsonValue]) -> list[str]:
    """Return each setting as `trapd fleet set` takes it."""
    values: dict[str, JsonValue] = {}
    for key, value in settings.items():
        if isinstance(value, dict) and value:
            values |= {f"{key}.{name}": entry for name, entry in value.items()}
        else:
            values[key] = value
    return [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in values.items()]
