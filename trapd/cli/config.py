"""`trapd init`"""

import re
import shlex
import socket
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from pydantic import ValidationError
from tzlocal import get_localzone_name

from trapd.cli.options import DEFAULT_CONFIG_PATH, DEFAULT_OFFICE_CONFIG_PATH, validate_scale
from trapd.config.diagnostics import describe_validation_error
from trapd.config.loader import write_config
from trapd.config.new_schedule import COORDINATES_HINT, build_new_schedule
from trapd.config.office import OfficeConfig, OfficeSection
from trapd.config.station import CameraConfig, StationConfig
from trapd.errors import TrapdError

StationKind = Literal["rig", "fixed", "directory"]
StationKindOption = Annotated[
    StationKind,
    typer.Option("--station", help="A PLC rig, a fixed camera, or a directory into which a trap uploads."),
]
# The first pattern that a source matches gives its [camera] kind.
_CAMERA_KINDS_BY_PATTERN = {
    r"^https?://.*(mjpe?g|\.m3u8|\.flv)": "stream",
    r"^https?://": "snapshot",
    r"://": "stream",
    r"\.cti$": "genicam",
}


def create_config(
    requested_path: Annotated[
        Path | None,
        typer.Option(
            "--config",
            metavar="FILE",
            help="The config file to write.",
            show_default="trapd.toml or office.toml",
        ),
    ] = None,
    is_office: Annotated[bool, typer.Option("--office", help="Write an office's config.")] = False,
    station_kind: StationKindOption = "rig",
    source: Annotated[
        str | None,
        typer.Option(
            "--source", help="The camera's device or URL, or the directory.", show_default="the USB camera"
        ),
    ] = None,
    px_per_mm: Annotated[
        float | None,
        typer.Option("--px-per-mm", callback=validate_scale, help="The images' scale, if it is known."),
    ] = None,
    latitude: Annotated[
        float | None,
        typer.Option(min=-90, max=90, help="Degrees north, for sunset, sunrise and the office's map."),
    ] = None,
    longitude: Annotated[float | None, typer.Option(min=-180, max=180, help="Degrees east.")] = None,
) -> None:
    config_path = requested_path or (DEFAULT_OFFICE_CONFIG_PATH if is_office else DEFAULT_CONFIG_PATH)
    if config_path.exists():
        raise TrapdError(f"{config_path} exists already. Move it aside, or choose another --config.")
    option = f" --config {shlex.quote(str(requested_path))}" if requested_path else ""
    timezone = get_localzone_name() or ""
    if is_office:
        if station_kind != "rig" or {source, px_per_mm, latitude, longitude} != {None}:
            raise typer.BadParameter("--office takes no option but --config")
        write_config(config_path, OfficeConfig(office=OfficeSection(timezone=timezone)), "A trapd office.")
        print(f"Wrote {config_path}. Fill in its broker, then run `trapd collect{option}`.")
        return

    schedule = build_new_schedule(timezone, latitude, longitude)
    config = _build_station_config(station_kind, source, px_per_mm, schedule)
    write_config(config_path, config, "A trapd station. After a change, run `trapd doctor`.")
    # A guessed scale or plate kind would miscount a directory's whole backlog.
    if config.is_directory and px_per_mm is None:
        _comment_out_value(config_path, "px_per_mm", str(config.camera.px_per_mm))
    if config.is_plate_kind_assumed:
        _comment_out_value(config_path, "kind", f'"{config.plate.kind}"')
    print(f"Wrote {config_path}. {_describe_next_steps(config, px_per_mm is not None, option)}")
    if latitude is None and not config.is_directory:
        print(COORDINATES_HINT)


def _build_station_config(
    kind: StationKind, source: str | None, px_per_mm: float | None, schedule: dict[str, Any]
) -> StationConfig:
    tables: dict[str, Any] = {
        "station": {"id": re.sub(r"[^\w.-]", "-", socket.gethostname()) or "station"},
        "schedule": schedule,
    }
    if kind == "rig":
        tables["plc"] = {"address": _detect_device("/dev/serial/by-id", "*", "the PLC's serial adapter")}
    if kind == "directory":
        if not source:
            raise typer.BadParameter("--station directory needs --source DIR")
        # The other trap keeps its own hours.
        del schedule["windows"]
        camera = {"kind": "directory", "source": source if "://" in source else str(Path(source).absolute())}
    else:
        source = source or _detect_device("/dev/v4l/by-id", "*-index0", "the camera")
        camera = {"kind": _infer_camera_kind(source), "source": source}
    tables["camera"] = camera | {"px_per_mm": px_per_mm or CameraConfig.model_fields["px_per_mm"].default}
    try:
        return StationConfig.model_validate(tables)
    except ValidationError as error:
        raise TrapdError(describe_validation_error(error.errors()[0], StationConfig)) from None


def _infer_camera_kind(source: str) -> str:
    kinds = (kind for pattern, kind in _CAMERA_KINDS_BY_PATTERN.items() if re.search(pattern, source, re.I))
    return next(kinds, "v4l2")


def _comment_out_value(config_path: Path, key: str, value: str) -> None:
    text = config_path.read_text(encoding="utf-8")
    config_path.write_text(text.replace(f"\n{key} = {value}\n", f"\n# {key} =\n"), encoding="utf-8")


def _describe_next_steps(config: StationConfig, is_scale_known: bool, option: str) -> str:
    if config.plc:
        return f"Edit it to suit your rig, then run `trapd doctor{option}`."
    commands = [f"`trapd doctor{option}`"]
    if not is_scale_known:
        image = " IMAGE" if config.is_directory else ""
        commands.insert(0, f"`trapd calibrate{image} --length-mm MM{option}`")
    keys = "broker" if config.is_directory else "broker, frame size, lamp commands"
    return f"Set its {keys} and [plate] kind, then run {' and '.join(commands)}."


def _detect_device(directory: str, pattern: str, description: str) -> str:
    """Return the only device in `directory` that matches `pattern`, or a placeholder if there is not one."""
    devices = sorted(map(str, Path(directory).glob(pattern)))
    if len(devices) == 1:
        print(f"Using {devices[0]} for {description}.")
        return devices[0]
    print(f"Fill in {description} yourself. {directory} holds: {', '.join(devices) or 'nothing'}.")
    return f"{directory}/FILL-IN"
