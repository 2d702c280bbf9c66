"""The request context of the dashboard's pages: the config, the database and the station in the URL."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import date, datetime
from typing import Any, cast

from flask import Flask, abort, current_app, g

from trapd.config.office import OfficeConfig
from trapd.office.db import OfficeDatabase, open_database
from trapd.office.db.profiles import StationProfile

STATION_URL_PREFIX = "/stations/<station_id>"
_CONTEXT_EXTENSION = "trapd_dashboard"


@dataclass(frozen=True)
class DashboardContext:
    config: OfficeConfig
    # Labels every page as simulated.
    is_simulated: bool = False
    get_time_s: Callable[[], float] = time.time


def install_context(app: Flask, context: DashboardContext) -> None:
    """Make `context` and the station in the URL available to the views of `app`."""
    app.extensions[_CONTEXT_EXTENSION] = context
    app.url_value_preprocessor(_extract_station_id)
    app.url_defaults(_insert_station_id)
    app.before_request(_require_known_station)
    app.teardown_appcontext(_close_database)


def get_dashboard_context() -> DashboardContext:
    return cast(DashboardContext, current_app.extensions[_CONTEXT_EXTENSION])


def get_database() -> OfficeDatabase:
    """Return the request's connection, which is opened on first use."""
    if "database" not in g:
        g.database_stack = ExitStack()
        state_dir = get_dashboard_context().config.office.state_dir
        g.database = g.database_stack.enter_context(open_database(state_dir))
        g.database.enable_memory_mapping()
    return cast(OfficeDatabase, g.database)


def get_station_id() -> str:
    """Return the station of a route under `STATION_URL_PREFIX`."""
    return cast(str, g.station_id)


def get_station_profile() -> StationProfile:
    return cast(StationProfile, g.station_profile)


def get_today() -> date:
    context = get_dashboard_context()
    return datetime.fromtimestamp(context.get_time_s(), context.config.office.zone).date()


def _extract_station_id(endpoint: str | None, values: dict[str, Any] | None) -> None:
    if values and "station_id" in values:
        g.station_id = values.pop("station_id")


def _insert_station_id(endpoint: str, values: dict[str, Any]) -> None:
    if "station_id" in g and current_app.url_map.is_endpoint_expecting(endpoint, "station_id"):
        values.setdefault("station_id", g.station_id)


def _require_known_station() -> None:
    if "station_id" in g:
        g.station_profile = get_database().profiles.get(g.station_id) or abort(404)


def _close_database(error: BaseException | None) -> None:
    if "database_stack" in g:
        g.database_stack.close()
