"""Loads, writes and updates config files."""

import os
import shutil
import textwrap
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, TypeVar

import tomlkit
from pydantic import BaseModel, ValidationError
from tomlkit.exceptions import ParseError, TOMLKitError

from trapd.config.diagnostics import describe_syntax_error, describe_validation_error, get_fields_by_key
from trapd.config.office import OfficeConfig, RecipientConfig
from trapd.config.overrides import apply_settings, load_usable_settings
from trapd.config.station import CameraConfig, StationConfig
from trapd.errors import TrapdError
from trapd.utils.filesystem import replace_atomically

ConfigT = TypeVar("ConfigT", StationConfig, OfficeConfig)
MAX_CONFIG_BYTES = 100_000
COMMENT_WIDTH = 100
# The tables and keys that `write_config` omits, by the kind of station that ignores them.
_UNUSED_WITH_RIG = {"lamp": {"on_command", "off_command"}}
_UNUSED_TABLES_WITHOUT_RIG = {"axes", "wiring"}
_UNUSED_WITHOUT_RIG = {
    "camera": {"rotation_deg", "mirrored", "focus_mm"},
    "plate": {"x_mm", "z_mm", "width_mm", "height_mm"},
    "sweep": {"step_x_mm", "step_z_mm", "sampling", "dwell_s", "end_dwell_when_steady"},
    "lamp": {"controlled", "silence_timeout_s", "rain_sensor"},
}
_UNUSED_TABLES_WITH_DIRECTORY = _UNUSED_TABLES_WITHOUT_RIG | {"lamp", "power"}
_DIRECTORY_CAMERA_KEYS = {"source", "kind", "px_per_mm"}
# The fields that hold paths, by table. Loading makes them absolute.
_PATH_FIELDS = {
    "office": ["state_dir"],
    "forecast": ["temperatures"],
    "station": ["state_dir"],
    "model": ["directory"],
    "mqtt": ["ca_file", "cert_file", "key_file", "password_file"],
    "web": ["cert_file", "key_file", "password_file"],
}


def load_config(path: Path) -> StationConfig:
    """Load a station's config in effect: its file, with the settings that it has accepted from the office."""
    return _apply_office_settings(load_file_config(path))


def load_file_config(path: Path) -> StationConfig:
    return _build_config(_parse_station_toml(path), path, StationConfig)


def load_uncalibrated_config(path: Path) -> StationConfig:
    """Load a station's config that may still lack `[camera] px_per_mm`."""
    document = _parse_station_toml(path)
    if isinstance(document.get("camera"), dict):
        document["camera"].setdefault("px_per_mm", CameraConfig.model_fields["px_per_mm"].default)
    return _build_config(document, path, StationConfig)


def load_office_config(path: Path) -> OfficeConfig:
    if not path.exists():
        raise TrapdError(f"{path} does not exist. Create it with `trapd init --office`.")
    document = _parse_toml(path)
    if "station" in document:
        raise TrapdError(f"{path} is a station's config. Create an office's with `trapd init --office`.")
    if not document:
        raise TrapdError(f"{path} is empty. Delete it, and create a new one with `trapd init --office`.")
    return _build_config(document, path, OfficeConfig)


def load_any_config(path: Path) -> StationConfig | OfficeConfig:
    """Load a station's or an office's config, depending on the tables in the file."""
    document = _parse_toml(path)
    if _is_office_document(document):
        return _build_config(document, path, OfficeConfig)
    return _apply_office_settings(_build_config(document, path, StationConfig))


def write_config(path: Path, config: StationConfig | OfficeConfig, title: str) -> None:
    """Write every key of `config` that applies to its kind of station, each below its description."""
    lines = [f"# {title}"]
    omitted_tables, omitted_keys = _find_unused_settings(config)
    for table_name, section in config:
        if isinstance(section, BaseModel) and table_name not in omitted_tables:
            lines += _format_table(table_name, section, omitted_keys.get(table_name, ()))
    if isinstance(config, OfficeConfig):
        lines += _format_recipients(config.notify)
    _write_keeping_permissions(path, "\n".join(lines) + "\n")


def update_config(path: Path, changes: Mapping[str, Mapping[str, Any]]) -> None:
    """Set the TOML keys in `changes`, by table, and keep the rest of a station's config as it was typed."""
    document = _parse_toml(path)
    for table_name, values in changes.items():
        document.setdefault(table_name, {}).update(values)
    _validate_document(document, path, StationConfig)
    _write_keeping_permissions(path.resolve(), document.as_string())


def _apply_office_settings(file_config: StationConfig) -> StationConfig:
    return apply_settings(file_config, load_usable_settings(file_config))


def _parse_toml(path: Path) -> tomlkit.TOMLDocument:
    try:
        size = path.stat().st_size
        if size > MAX_CONFIG_BYTES:
            raise TrapdError(
                f"{path} is too large for a config: {size} bytes, of at most {MAX_CONFIG_BYTES}."
            )
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise TrapdError(f"{path}: {error.strerror}. Create a config with `trapd init`.") from None
    except UnicodeError:
        raise TrapdError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None
    try:
        return tomlkit.parse(text)
    except TOMLKitError as error:
        line = ""
        if isinstance(error, ParseError):
            line = "".join(text.splitlines()[error.line - 1 : error.line])
        raise TrapdError(f"{path} is not valid TOML: {error}. {describe_syntax_error(line)}") from None


def _parse_station_toml(path: Path) -> tomlkit.TOMLDocument:
    document = _parse_toml(path)
    if _is_office_document(document):
        raise TrapdError(f"{path} is an office's config, but this command requires a station's.")
    return document


def _is_office_document(document: tomlkit.TOMLDocument) -> bool:
    return bool(document) and document.keys() <= OfficeConfig.model_fields.keys()


def _validate_document(document: tomlkit.TOMLDocument, path: Path, config_type: type[ConfigT]) -> ConfigT:
    try:
        # A file may use only the public keys, not the field names behind them.
        return config_type.model_validate(document.unwrap(), by_alias=True, by_name=False)
    except ValidationError as error:
        lines = (f"{path}: {describe_validation_error(details, config_type)}" for details in error.errors())
        raise TrapdError("\n".join(lines)) from None


def _build_config(document: tomlkit.TOMLDocument, path: Path, config_type: type[ConfigT]) -> ConfigT:
    config = _validate_document(document, path, config_type)
    resolved_sections = {
        table_name: _resolve_paths(section, _PATH_FIELDS[table_name], path.absolute().parent)
        for table_name, section in config
        if table_name in _PATH_FIELDS
    }
    if isinstance(config, StationConfig) and config.is_directory:
        resolved_sections["camera"] = _resolve_paths(config.camera, ["source"], path.absolute().parent)
    return config.model_copy(update=resolved_sections)


def _resolve_paths(section: BaseModel, field_names: list[str], base_directory: Path) -> BaseModel:
    """Return `section` with each non-empty path in `field_names` made absolute."""
    updates: dict[str, Path | str] = {}
    for field_name in field_names:
        value = getattr(section, field_name, None)
        if value:
            # Path.expanduser raises for an unknown user. This leaves the path to fail where it is used.
            absolute_path = base_directory / os.path.expanduser(value)  # noqa: PTH111
            updates[field_name] = absolute_path if isinstance(value, Path) else str(absolute_path)
    return section.model_copy(update=updates)


def _find_unused_settings(config: StationConfig | OfficeConfig) -> tuple[set[str], dict[str, set[str]]]:
    """Return the tables that `config` ignores, and by table the keys that it ignores."""
    if isinstance(config, OfficeConfig):
        return set(), {}
    if config.plc:
        return set(), _UNUSED_WITH_RIG
    if not config.is_directory:
        return _UNUSED_TABLES_WITHOUT_RIG, _UNUSED_WITHOUT_RIG
    keys = _UNUSED_WITHOUT_RIG | {
        "camera": get_fields_by_key(type(config.camera)).keys() - _DIRECTORY_CAMERA_KEYS,
        "schedule": set() if config.has_windows else {"windows"},
    }
    return _UNUSED_TABLES_WITH_DIRECTORY, keys


def _format_recipients(recipients: Mapping[str, RecipientConfig]) -> list[str]:
    """Return a table for each recipient, or a commented-out example if there is none."""
    if not recipients:
        example = _format_table("notify.staff", RecipientConfig(url="wecombot://KEY"))
        return [f"# {line}" if line and not line.startswith("#") else line for line in example]
    lines = []
    for name, recipient in recipients.items():
        lines += _format_table(f"notify.{tomlkit.key(name).as_string()}", recipient)
    return lines


def _format_table(table_name: str, section: BaseModel, omitted_keys: Collection[str] = ()) -> list[str]:
    subsections = {name: value for name, value in section if isinstance(value, BaseModel)}
    lines = []
    if subsections:
        for name, subsection in subsections.items():
            lines += _format_table(f"{table_name}.{name}", subsection)
        return lines
    lines += ["", *_format_comment(type(section).__doc__), f"[{table_name}]"]
    fields = get_fields_by_key(type(section))
    for key, value in section.model_dump(mode="json", by_alias=True).items():
        if key not in omitted_keys:
            lines += [*_format_comment(fields[key].description), f"{key} = {_format_value(value)}"]
    return lines


def _format_comment(text: str | None) -> list[str]:
    return textwrap.wrap(text or "", COMMENT_WIDTH, initial_indent="# ", subsequent_indent="# ")


def _format_value(value: object) -> str:
    if not isinstance(value, dict):
        return str(tomlkit.item(value).as_string())
    table = tomlkit.inline_table()
    table.update(value)
    return table.as_string()


def _write_keeping_permissions(path: Path, text: str) -> None:
    with replace_atomically(path) as temp_path:
        temp_path.touch()
        if path.exists():
            # The file may contain a camera's password, and may belong to the daemon's user.
            shutil.copymode(path, temp_path)
            if os.geteuid() == 0:
                shutil.chown(temp_path, path.stat().st_uid, path.stat().st_gid)
        temp_path.write_text(text, encoding="utf-8")
