"""`trapd fleet deploy` and `trapd fleet rollback`"""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated

import typer

from trapd.bundles.archive import read_bundle_files
from trapd.cli.fleet_status import (
    PATTERN_HELP,
    describe_deployment,
    print_changed_stations,
    print_json,
    read_summaries,
    warn_unless_collecting,
)
from trapd.cli.options import DEFAULT_OFFICE_CONFIG_PATH, JsonOption, OfficeConfigOption
from trapd.cli.output import print_error
from trapd.config.loader import load_office_config
from trapd.config.office import OfficeConfig
from trapd.errors import TrapdError
from trapd.mqtt.chunks import describe_files
from trapd.office.db import open_database
from trapd.office.db.fleet import Deployment
from trapd.office.fleet.deployments import DeploymentService
from trapd.office.fleet.keys import require_public_key
from trapd.office.fleet.model_store import ModelStore
from trapd.office.fleet.selection import format_station_ids
from trapd.office.fleet.status import DeploymentSummary, group_by_deployment

POLL_INTERVAL_S = 2.0


def deploy_model(
    model: Annotated[
        str | None,
        typer.Argument(
            metavar="[MODEL]",
            help="A model's id, a bundle's directory or zip file, or \"starter\".",
            show_default="the latest recommended model",
        ),
    ] = None,
    patterns: Annotated[
        list[str] | None, typer.Option("--stations", metavar="PATTERN", help=PATTERN_HELP, show_default="all")
    ] = None,
    canary_patterns: Annotated[
        list[str] | None,
        typer.Option(
            "--canary",
            metavar="PATTERN",
            help="The stations that get it first.",
            show_default="those online with the most pests",
        ),
    ] = None,
    is_waiting: Annotated[
        bool,
        typer.Option(
            "--wait",
            help="Follow it until the online stations have finished. Exit with 1 if it stops or one rejects.",
        ),
    ] = False,
    is_continuing: Annotated[
        bool, typer.Option("--continue", help="Release a stopped deployment, or skip its canary stage.")
    ] = False,
    is_canceling: Annotated[
        bool, typer.Option("--cancel", help="End a deployment. Stations that have installed it keep it.")
    ] = False,
    config_path: OfficeConfigOption = DEFAULT_OFFICE_CONFIG_PATH,
    is_json: JsonOption = False,
) -> None:
    config = load_office_config(config_path)
    if is_continuing or is_canceling:
        if (is_continuing and is_canceling) or patterns or canary_patterns:
            raise TrapdError("--continue and --cancel exclude each other, and --stations and --canary.")
        deployment = _change_deployment(config, model, is_continuing)
    else:
        deployment = _start_deployment(config, model, patterns or ["*"], canary_patterns or [])
    warn_unless_collecting(config.office.state_dir)
    summary = _load_deployment(config, deployment)
    if is_waiting:
        summary = _wait_until_settled(config, summary, is_quiet=is_json)
    if is_json:
        print_json(config, summary.members, [summary])
    else:
        print(describe_deployment(summary))
    if (
        is_waiting
        and not is_canceling
        and (summary.deployment.stage != "released" or summary.count_phases()["rejected"])
    ):
        raise typer.Exit(1)


def roll_back_stations(
    patterns: Annotated[list[str], typer.Argument(metavar="PATTERN...", help=PATTERN_HELP)],
    model_id: Annotated[
        str | None,
        typer.Option("--to", metavar="ID", help="An earlier model that the stations still have."),
    ] = None,
    config_path: OfficeConfigOption = DEFAULT_OFFICE_CONFIG_PATH,
    is_json: JsonOption = False,
) -> None:
    config = load_office_config(config_path)
    with _open_service(config) as service:
        result = service.roll_back_stations(patterns, model_id)
    if is_json:
        print_changed_stations(config, [*result.model_ids, *result.unchanged_ids])
    else:
        for target_id in dict.fromkeys(result.model_ids.values()):
            station_ids = [key for key, value in result.model_ids.items() if value == target_id]
            print(f"Returning to {target_id!r}: {format_station_ids(station_ids)}.")
        if result.unchanged_ids:
            print(f"Keeping their model: {format_station_ids(result.unchanged_ids)}.")
    if result.skipped_ids:
        print_error(f"Not managed, or with no such earlier model: {format_station_ids(result.skipped_ids)}.")
    warn_unless_collecting(config.office.state_dir)


@contextmanager
def _open_service(config: OfficeConfig) -> Iterator[DeploymentService]:
    public_key = require_public_key(config.office.state_dir)
    with open_database(config.office.state_dir) as database, database.transaction():
        yield DeploymentService(database, config, public_key, time.time())


def _start_deployment(
    config: OfficeConfig, model: str | None, patterns: Sequence[str], canary_patterns: Sequence[str]
) -> Deployment:
    store = ModelStore(config.office.state_dir)
    bundle = store.resolve_bundle(model, time.time())
    files = describe_files(read_bundle_files(bundle.directory, store.directory))
    record = store.find_record(bundle.id)
    assert record is not None
    with _open_service(config) as service:
        deployment = service.start_deployment(record, files, patterns, canary_patterns)
    if record.is_recommended is False:
        print_error(f"{bundle.id} was not better than the model in use when the office evaluated it.")
    return deployment


def _change_deployment(config: OfficeConfig, model: str | None, is_continuing: bool) -> Deployment:
    store = ModelStore(config.office.state_dir)
    model_id = store.resolve_bundle(model, time.time()).id if model else None
    with _open_service(config) as service:
        return service.continue_deployment(model_id) if is_continuing else service.cancel_deployment(model_id)


def _load_deployment(config: OfficeConfig, deployment: Deployment) -> DeploymentSummary:
    for summary in group_by_deployment(read_summaries(config)):
        if summary.deployment.id == deployment.id:
            return summary
    raise TrapdError(f"The deployment of {deployment.model_id} was rolled back, or replaced by a later one.")


def _wait_until_settled(
    config: OfficeConfig, summary: DeploymentSummary, is_quiet: bool
) -> DeploymentSummary:
    previous_text = ""
    while not summary.is_settled(time.time()):
        text = describe_deployment(summary)
        if text != previous_text and not is_quiet:
            print(text, flush=True)
        previous_text = text
        time.sleep(POLL_INTERVAL_S)
        summary = _load_deployment(config, summary.deployment)
    return summary
