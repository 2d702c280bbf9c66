"""`trapd fleet status`, and the output that the other fleet commands share with it."""

import json
import time
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from trapd.cli.options import DEFAULT_OFFICE_CONFIG_PATH, JsonOption, OfficeConfigOption
from trapd.cli.output import print_error
from trapd.cli.tables import create_table, print_table
from trapd.config.loader import load_office_config
from trapd.config.office import OfficeConfig
from trapd.i18n import Translator, format_count
from trapd.office.db import open_database
from trapd.office.fleet import status_text
from trapd.office.fleet.deployments import select_summaries
from trapd.office.fleet.keys import load_public_key
from trapd.office.fleet.selection import format_station_ids
from trapd.office.fleet.status import DeploymentSummary, StationSummary, group_by_deployment, load_summaries
from trapd.utils.diagnostics import to_printable_line
from trapd.utils.filesystem import LockHeldError, lock_state_directory

PATTERN_HELP = "Station ids, in which * matches any text and ? one character. Quote them."
_ = Translator()


def show_status(
    patterns: Annotated[
        list[str] | None, typer.Argument(metavar="[PATTERN]...", help=PATTERN_HELP, show_default="all")
    ] = None,
    config_path: OfficeConfigOption = DEFAULT_OFFICE_CONFIG_PATH,
    is_json: JsonOption = False,
) -> None:
    config = load_office_config(config_path)
    summaries = read_summaries(config)
    selected = select_summaries(summaries, patterns) if patterns else summaries
    deployment_ids = {summary.station.deployment_id for summary in selected}
    deployments = [item for item in group_by_deployment(summaries) if item.deployment.id in deployment_ids]
    if is_json:
        print_json(config, selected, deployments)
    elif not selected:
        print("No station has connected yet.")
    else:
        _print_stations(selected)
        for deployment in deployments:
            print(f"\n{describe_deployment(deployment)}")
    warn_unless_collecting(config.office.state_dir)


def read_summaries(config: OfficeConfig) -> list[StationSummary]:
    public_key = load_public_key(config.office.state_dir)
    with open_database(config.office.state_dir) as database, database.snapshot():
        return load_summaries(database, config.office, public_key, time.time())


def warn_unless_collecting(state_dir: Path) -> None:
    try:
        lock_state_directory(state_dir, "office").close()
    except LockHeldError:
        return
    print_error("`trapd collect` is not running. Nothing is sent to stations or received until it starts.")


def print_json(
    config: OfficeConfig, stations: Sequence[StationSummary], deployments: Sequence[DeploymentSummary]
) -> None:
    document = {
        "deployments": [_serialize_deployment(config, summary) for summary in deployments],
        "stations": list(map(_serialize_station, stations)),
    }
    print(json.dumps(document, indent=2))


def print_changed_stations(config: OfficeConfig, station_ids: Sequence[str]) -> None:
    """Print the JSON of `trapd fleet status` for `station_ids`."""
    selected_ids = set(station_ids)
    print_json(config, [item for item in read_summaries(config) if item.station_id in selected_ids], [])


def describe_deployment(summary: DeploymentSummary) -> str:
    deployment = summary.deployment
    counts = summary.count_phases()
    phases = ", ".join(
        f"{counts[key]} {name}" for key, name in status_text.PHASE_NAMES.items() if counts[key]
    )
    lines = [
        f"{deployment.model_id} to {format_count(len(summary.members), 'station')}: "
        f"{status_text.STAGE_NAMES[deployment.stage]}; {phases}."
    ]
    canary_ids = [canary.station_id for canary in summary.canaries]
    if deployment.stage == "canary":
        lines.append(
            f"Canaries: {format_station_ids(canary_ids)}."
            if canary_ids
            else "The first to connect are its canaries."
        )
        if summary.is_awaiting_night:
            lines.append(status_text.NIGHT_WAIT_NOTE)
    elif deployment.stage == "stopped":
        lines.append(status_text.describe_stop_reason(deployment, _))
        lines.append(
            f"Undo it with `trapd fleet rollback {' '.join(canary_ids)}`, "
            "or release it with `trapd fleet deploy --continue`."
        )
    return "\n".join(lines)


def _print_stations(summaries: Sequence[StationSummary]) -> None:
    table = create_table(["Station", "Link", "Model", "Desired model", "State", "Office's settings"])
    for summary in summaries:
        settings = " ".join(status_text.list_assignments(summary.station.desired.settings))
        if summary.settings_phase in ("pending", "rejected"):
            settings = f"{settings or 'none'} ({status_text.SETTINGS_PHASE_NAMES[summary.settings_phase]})"
        cells = [summary.model_id, summary.desired_model_id, status_text.describe_phase(summary, _), settings]
        table.add_row(
            summary.station_id, summary.connection, *(to_printable_line(cell or "-") for cell in cells)
        )
    print_table(table)
    for summary in summaries:
        if summary.phase != "installed" or summary.has_problem or summary.station.is_canary:
            for note in status_text.list_station_notes(summary):
                print(f"{summary.station_id}: {to_printable_line(note)}")
    if any(summary.phase == "unmanaged" for summary in summaries):
        print(status_text.UNMANAGED_NOTE)


def _serialize_deployment(config: OfficeConfig, summary: DeploymentSummary) -> dict[str, object]:
    deployment = summary.deployment
    reason = deployment.stop_reason if deployment.stage == "stopped" else None
    return {
        "id": deployment.id,
        "model": deployment.model_id,
        "started": datetime.fromtimestamp(int(deployment.created_s), config.office.zone).isoformat(),
        "stage": deployment.stage,
        "canaries": [canary.station_id for canary in summary.canaries],
        "stop_code": reason.code if reason else None,
        "stop_reason": status_text.describe_stop_reason(deployment, _) if reason else None,
        "states": summary.count_phases(),
    }


def _serialize_station(summary: StationSummary) -> dict[str, object]:
    report = summary.station.report
    return {
        "station": summary.station_id,
        "link": summary.connection,
        "model": summary.model_id,
        "models": report.models if report else None,
        "desired_model": summary.desired_model_id,
        "state": summary.phase,
        "progress": summary.progress.to_dict() if summary.progress else None,
        "settings": report.settings if report else None,
        "desired_settings": summary.station.desired.settings,
        "settings_state": summary.settings_phase,
        "settings_reason": report.settings_reason
        if report and summary.settings_phase == "rejected"
        else None,
        "rejection": report.rejection.to_dict() if report and report.rejection else None,
    }
