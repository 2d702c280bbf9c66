"""`trapd fleet set`"""

import time
from datetime import date, datetime
from typing import Annotated

import typer

from trapd.cli.fleet_status import print_changed_stations, warn_unless_collecting
from trapd.cli.options import DEFAULT_OFFICE_CONFIG_PATH, JsonOption, OfficeConfigOption
from trapd.cli.output import print_error
from trapd.config.fleet import TABLES_BY_SETTING
from trapd.config.loader import load_office_config
from trapd.core.schedule import Season
from trapd.errors import TrapdError
from trapd.i18n import format_count
from trapd.office.db import open_database
from trapd.office.fleet.deployments import select_managed
from trapd.office.fleet.keys import require_public_key
from trapd.office.fleet.model_store import ModelStore
from trapd.office.fleet.selection import format_station_ids
from trapd.office.fleet.settings import (
    SettingChange,
    change_settings,
    is_assignment,
    parse_assignment,
    parse_key,
)
from trapd.office.fleet.status import load_summaries
from trapd.office.fleet.status_text import UNMANAGED_NOTE

_EXAMPLE = "trapd fleet set 'east-*' thresholds.planthopper=150"
_ARGUMENTS_HELP = (
    "Station ids, in which * matches any text; then settings, such as thresholds.planthopper=150 or "
    f'windows="19:00 to 23:00". The keys are: {", ".join(TABLES_BY_SETTING)}.'
)


def set_settings(
    arguments: Annotated[list[str], typer.Argument(metavar="PATTERN... KEY=VALUE...", help=_ARGUMENTS_HELP)],
    unset_keys: Annotated[
        list[str] | None,
        typer.Option(
            "--unset",
            metavar="KEY",
            help="Return a key to the value in each station's own config, or remove one threshold.",
        ),
    ] = None,
    config_path: OfficeConfigOption = DEFAULT_OFFICE_CONFIG_PATH,
    is_json: JsonOption = False,
) -> None:
    config = load_office_config(config_path)
    state_dir = config.office.state_dir
    patterns = [argument for argument in arguments if not is_assignment(argument)]
    changes = [
        *map(parse_key, unset_keys or ()),
        *map(parse_assignment, filter(is_assignment, arguments)),
    ]
    if not patterns or not changes:
        raise TrapdError(f"Name the stations and at least one setting, as in: {_EXAMPLE}")
    public_key = require_public_key(state_dir)
    with open_database(state_dir) as database, database.transaction():
        selected = select_managed(load_summaries(database, config.office, public_key, time.time()), patterns)
        managed = [summary for summary in selected if summary.is_managed]
        change_settings(database, ModelStore(state_dir), managed, changes)
    station_ids = [summary.station_id for summary in managed]
    if is_json:
        print_changed_stations(config, station_ids)
    else:
        print(f"Changed {format_count(len(managed), 'station')}: {format_station_ids(station_ids)}.")
        print("`trapd fleet status` shows when the settings apply.")
    if skipped_ids := [summary.station_id for summary in selected if not summary.is_managed]:
        print_error(f"Not managed, so not changed: {format_station_ids(skipped_ids)}. {UNMANAGED_NOTE}")
    _warn_if_out_of_season(changes, datetime.now(config.office.zone).date())
    warn_unless_collecting(state_dir)


def _warn_if_out_of_season(changes: list[SettingChange], tonight: date) -> None:
    for key, _, value in changes:
        if (
            key == "season"
            and isinstance(value, str)
            and not Season.from_string(value).contains_night(tonight)
        ):
            print_error(
                f"The season {value!r} excludes {tonight}, so these stations do not sweep until it begins."
            )
