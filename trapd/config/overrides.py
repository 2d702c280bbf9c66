"""The office's settings: validates them, stores them, and applies them over a station's config."""

import json
import logging
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from pydantic import BaseModel, JsonValue, ValidationError

from trapd.config.diagnostics import describe_validation_error
from trapd.config.fleet import TABLES_BY_SETTING
from trapd.config.station import StationConfig
from trapd.core.schedule import Schedule, ScheduleChange
from trapd.errors import TrapdError
from trapd.utils.filesystem import write_atomically

log = logging.getLogger(__name__)
# In the state directory.
SETTINGS_FILE = "office-settings.json"
# By key of `TABLES_BY_SETTING`, each value as in TOML.
Settings = Mapping[str, JsonValue]
# Stands in for a station's config where only the settings themselves can be checked.
_PLACEHOLDER_CONFIG = {
    "station": {"id": "placeholder"},
    "camera": {"source": "placeholder"},
    "schedule": {"latitude": 1.0, "longitude": 1.0},
}


class _StoredSettings(BaseModel):
    # The settings are void once the config has another id or key.
    station: str
    public_key: str
    settings: dict[str, JsonValue]
    schedule_change: ScheduleChange | None = None


def validate_settings(settings: Settings) -> None:
    """Raise TrapdError if every station would refuse `settings`."""
    apply_settings(StationConfig.model_validate(_PLACEHOLDER_CONFIG), settings)


def apply_settings(file_config: StationConfig, settings: Settings) -> StationConfig:
    """Return `file_config` with all of `settings`, or raise TrapdError if any is not allowed or invalid."""
    if forbidden_keys := settings.keys() - TABLES_BY_SETTING.keys():
        raise TrapdError(
            f"The office cannot set {min(forbidden_keys)[:100]!r}, only {', '.join(TABLES_BY_SETTING)}."
        )
    if not settings:
        return file_config
    tables: dict[str, Any] = {}
    for key, value in settings.items():
        table_name = TABLES_BY_SETTING[key]
        section = getattr(file_config, table_name)
        tables.setdefault(table_name, section.model_dump(by_alias=True, exclude_unset=True))[key] = value
    try:
        return StationConfig.model_validate(dict(file_config) | tables, by_alias=True, by_name=False)
    except ValidationError as error:
        lines = (describe_validation_error(details, StationConfig) for details in error.errors())
        raise TrapdError("\n".join(lines)) from None


def get_effective_settings(config: StationConfig) -> dict[str, JsonValue]:
    """Return the value in `config` of each key that the office may set."""
    settings = {
        key: getattr(config, table_name).model_dump(mode="json", by_alias=True)[key]
        for key, table_name in TABLES_BY_SETTING.items()
    }
    return settings if config.has_windows else settings | {"windows": None}


def format_settings(settings: Settings) -> str:
    return "; ".join(
        f"[{TABLES_BY_SETTING[key]}] {key} = {json.dumps(value, ensure_ascii=False)}"
        for key, value in settings.items()
    )


def save_settings(config: StationConfig, settings: Settings, schedule_change: ScheduleChange | None) -> None:
    stored = _StoredSettings(
        station=config.station.id,
        public_key=config.fleet.public_key,
        settings=dict(settings),
        schedule_change=schedule_change,
    )
    write_atomically(config.station.state_dir / SETTINGS_FILE, stored.model_dump_json(indent=2).encode())


def load_settings(config: StationConfig) -> Settings:
    """Return the settings that the station applied last. Raise TrapdError if their file is unreadable."""
    stored = _load_stored_settings(config)
    return stored.settings if stored else {}


def load_usable_settings(file_config: StationConfig) -> Settings:
    """Return the stored settings, or none if they are unreadable or invalid, so that the station counts."""
    try:
        settings = load_settings(file_config)
        apply_settings(file_config, settings)
    except TrapdError as error:
        log.warning("The office's settings are ignored, and the config file's apply. %s", error)
        return {}
    return settings


def load_schedule(config: StationConfig) -> Schedule:
    """Return the schedule of `config`, with the office's last change to a night that had begun."""
    schedule = config.build_schedule()
    # `load_usable_settings` reports the error.
    with suppress(TrapdError):
        if stored := _load_stored_settings(config):
            schedule.change = stored.schedule_change
    return schedule


def _load_stored_settings(config: StationConfig) -> _StoredSettings | None:
    if not config.fleet.public_key:
        return None
    path = config.station.state_dir / SETTINGS_FILE
    try:
        stored = _StoredSettings.model_validate_json(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise TrapdError(f"Cannot read {path}: {error.strerror}.") from None
    except ValidationError:
        raise TrapdError(f"{path} is corrupt.") from None
    is_current = (stored.station, stored.public_key) == (config.station.id, config.fleet.public_key)
    return stored if is_current else None
