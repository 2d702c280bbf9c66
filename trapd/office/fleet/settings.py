"""Parses the arguments of `trapd fleet set`, and changes the stations' desired settings."""

import re
import unicodedata
from collections.abc import Sequence
from datetime import date
from difflib import get_close_matches
from typing import NamedTuple, cast

import tomlkit
from pydantic import JsonValue
from tomlkit.exceptions import TOMLKitError

from trapd.config.fleet import TABLES_BY_SETTING
from trapd.config.overrides import validate_settings
from trapd.core.schedule import Window
from trapd.errors import TrapdError
from trapd.office.db import OfficeDatabase
from trapd.office.db.fleet import DesiredContent
from trapd.office.fleet.model_store import ModelStore
from trapd.office.fleet.status import ACTIVE_PHASES, StationSummary

MAX_VALUE_LENGTH = 2000
MAX_THRESHOLD_COUNT = 200
_THRESHOLDS_KEY = "thresholds"


class SettingChange(NamedTuple):
    key: str
    # The label or group, if the change is to one of the thresholds.
    entry: str | None
    # None removes the setting or the entry.
    value: JsonValue


def is_assignment(argument: str) -> bool:
    return "=" in _normalize_text(argument)


def parse_assignment(text: str) -> SettingChange:
    """Parse KEY=VALUE. A value is TOML, but a string or a comma-separated list of windows needs no quotes."""
    key_text, _, value_text = (part.strip() for part in _normalize_text(text).partition("="))
    change = parse_key(key_text)
    if not 0 < len(value_text) <= MAX_VALUE_LENGTH:
        raise TrapdError(
            f"The value of {key_text} has {len(value_text)} characters; expected 1 to {MAX_VALUE_LENGTH}. "
            "Write KEY=VALUE with no spaces around =, or remove a setting with --unset KEY."
        )
    value = _parse_value(value_text)
    if change.key == "windows" and isinstance(value, str):
        value = list(re.split(r"\s*,\s*", value))
    validate_settings({change.key: {change.entry: value} if change.entry else value})
    return change._replace(value=value)


def parse_key(text: str) -> SettingChange:
    """Parse a key such as "windows", "schedule.windows" or "thresholds.brown". The result removes it."""
    key, _, entry = _normalize_text(text).partition(".")
    if TABLES_BY_SETTING.get(entry.partition(".")[0]) == key:
        key, _, entry = entry.partition(".")
    if key not in TABLES_BY_SETTING or (entry and key != _THRESHOLDS_KEY):
        matches = get_close_matches(text.lower().split(".")[-1], TABLES_BY_SETTING, n=1)
        matches = matches or get_close_matches(key.lower(), TABLES_BY_SETTING, n=1)
        hint = f" Did you mean {matches[0]}?" if matches else ""
        raise TrapdError(
            f"The office cannot set {text[:100]!r}. It can set: {_THRESHOLDS_KEY}.NAME, "
            f"{', '.join(TABLES_BY_SETTING)}.{hint}"
        )
    return SettingChange(key, entry or None, None)


def change_settings(
    database: OfficeDatabase,
    store: ModelStore,
    stations: Sequence[StationSummary],
    changes: Sequence[SettingChange],
) -> None:
    """Apply `changes` to managed `stations`, in a transaction. Raise TrapdError if one would reject."""
    changed_keys = {change.key for change in changes}
    names_by_model: dict[str, list[str] | None] = {}
    for summary in stations:
        station = summary.station
        settings = _merge_changes(summary, changes)
        if _THRESHOLDS_KEY in changed_keys:
            model_id = _get_next_model_id(summary)
            if model_id not in names_by_model:
                names_by_model[model_id] = _list_subjects(database, store, summary, model_id)
            _validate_thresholds(summary, settings, names_by_model[model_id])
        if "windows" in changed_keys:
            _validate_location(database, summary, settings)
        desired = DesiredContent(settings=settings, target=station.desired.target)
        database.fleet.save_stations([station.model_copy(update={"desired": desired})])


def _normalize_text(text: str) -> str:
    """Replace the full-width characters of a Chinese input method."""
    return unicodedata.normalize("NFKC", text)


def _parse_value(text: str) -> JsonValue:
    try:
        document = tomlkit.parse(f"value = {text}").unwrap()
    except TOMLKitError:
        return text
    return cast(JsonValue, document["value"]) if len(document) == 1 else text


def _merge_changes(summary: StationSummary, changes: Sequence[SettingChange]) -> dict[str, JsonValue]:
    settings = dict(summary.station.desired.settings)
    report = summary.station.report
    for key, entry, value in changes:
        if entry:
            # The office's table replaces the station's whole, so the other thresholds must be repeated.
            table = settings.get(key, report.settings.get(key) if report else None)
            entries = (table if isinstance(table, dict) else {}) | {entry: value}
            settings[key] = {name: count for name, count in entries.items() if count is not None}
        elif value is None:
            settings.pop(key, None)
        else:
            settings[key] = value
    return settings


def _get_next_model_id(summary: StationSummary) -> str:
    """Return the model that the station will run, since it applies settings and a model together."""
    target = summary.station.desired.target
    if target and summary.phase in ACTIVE_PHASES:
        return target.model_id
    return summary.station.active_model_id or summary.model_id or ""


def _list_subjects(
    database: OfficeDatabase, store: ModelStore, summary: StationSummary, model_id: str
) -> list[str] | None:
    """Return the groups and labels of the model, or None if the office does not know them."""
    if bundle := store.find_bundle(model_id):
        groups = bundle.metadata.groups
        return list(dict.fromkeys([*groups.values(), *groups]))
    latest = database.counts.get_latest_night(summary.station_id, date.max)
    night = database.get_night_message(summary.station_id, latest.night) if latest else None
    return [*night.groups, *night.counts] if night and night.model == model_id else None


def _validate_thresholds(
    summary: StationSummary, settings: dict[str, JsonValue], known_names: list[str] | None
) -> None:
    thresholds = cast(dict[str, JsonValue], settings.get(_THRESHOLDS_KEY, {}))
    if len(thresholds) > MAX_THRESHOLD_COUNT:
        raise TrapdError(f"There are {len(thresholds)} thresholds; the limit is {MAX_THRESHOLD_COUNT}.")
    if known_names and (unknown_names := thresholds.keys() - known_names):
        raise TrapdError(
            f"{min(unknown_names)!r} is not a label or group of the model at {summary.station_id}. "
            f"Use one of: {', '.join(known_names)}. Nothing was changed."
        )


def _validate_location(
    database: OfficeDatabase, summary: StationSummary, settings: dict[str, JsonValue]
) -> None:
    windows = map(Window.from_string, cast(list[str], settings.get("windows", [])))
    uses_sun_events = any(window.start.sun_event or window.end.sun_event for window in windows)
    if (
        uses_sun_events
        and summary.profile.latitude is None
        and database.profiles.get_health(summary.station_id)
    ):
        raise TrapdError(
            f"Windows with sunset or sunrise require [schedule] latitude and longitude, which the config of "
            f"{summary.station_id} lacks. Nothing was changed."
        )
