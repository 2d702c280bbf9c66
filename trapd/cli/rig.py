"""The `trapd rig` commands that use only the PLC."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Literal

import typer

from trapd.cli.options import DEFAULT_CONFIG_PATH, ConfigOption
from trapd.cli.signals import install_stop_handlers
from trapd.config.loader import load_config
from trapd.config.station import StationConfig
from trapd.errors import TrapdError
from trapd.utils.filesystem import lock_state_directory
from trapd_bridge.errors import ShutdownRequested
from trapd_bridge.listing import format_csv, format_plain
from trapd_bridge.program import generate_instruction_list
from trapd_bridge.registers import Flag
from trapd_bridge.rig import Rig
from trapd_bridge.status import create_rig_error

SLOW_SPEED_MM_S = 5.0

XOption = Annotated[float | None, typer.Option("--x", metavar="MM", help="Millimeters on the X axis.")]
ZOption = Annotated[float | None, typer.Option("--z", metavar="MM", help="Millimeters on the Z axis.")]
YOption = Annotated[
    float | None, typer.Option("--y", metavar="MM", help="Millimeters on the Y (focus) axis.")
]
SlowOption = Annotated[
    bool,
    typer.Option("--slow", help=f"Limit the speed to {SLOW_SPEED_MM_S:g} mm/s, for a rig's first moves."),
]


def show_status(config_path: ConfigOption = DEFAULT_CONFIG_PATH) -> None:
    config = load_config(config_path)
    with open_rig(config) as rig:
        print_rig_status(rig, config)
        for warning in rig.list_warnings():
            print(warning)


def print_program(
    config_path: ConfigOption = DEFAULT_CONFIG_PATH,
    listing_format: Annotated[
        Literal["commented", "plain", "csv"],
        typer.Option("--format", help="With comments, without them, or as WPLSoft's CSV."),
    ] = "commented",
) -> None:
    listing = generate_instruction_list(load_config(config_path).build_rig_config())
    if listing_format == "plain":
        listing = format_plain(listing)
    elif listing_format == "csv":
        listing = format_csv(listing)
    print(listing, end="")


def home_axes(config_path: ConfigOption = DEFAULT_CONFIG_PATH, slow: SlowOption = False) -> None:
    config = _load_motion_config(config_path, slow)
    with open_rig(config) as rig:
        rig.home_axes()
        print_rig_status(rig, config)


def move_axes(
    config_path: ConfigOption = DEFAULT_CONFIG_PATH,
    x_mm: XOption = None,
    z_mm: ZOption = None,
    y_mm: YOption = None,
    slow: SlowOption = False,
) -> None:
    position_mm = _collect_axis_values(x=x_mm, z=z_mm, y=y_mm)
    config = _load_motion_config(config_path, slow)
    with open_rig(config) as rig:
        rig.move_to(position_mm)
        print_rig_status(rig, config)


def jog_axes(
    config_path: ConfigOption = DEFAULT_CONFIG_PATH,
    x_mm: XOption = None,
    z_mm: ZOption = None,
    y_mm: YOption = None,
    slow: SlowOption = False,
) -> None:
    offsets_mm = _collect_axis_values(x=x_mm, z=z_mm, y=y_mm)
    config = _load_motion_config(config_path, slow)
    with open_rig(config) as rig:
        start_mm = rig.poll_status().position_mm
        rig.move_to(
            {axis: round(start_mm.get(axis, 0) + offset_mm, 6) for axis, offset_mm in offsets_mm.items()}
        )
        print_rig_status(rig, config)


def switch_lamp(
    state: Annotated[Literal["on", "off"], typer.Argument(metavar="on|off", help="The requested state.")],
    config_path: ConfigOption = DEFAULT_CONFIG_PATH,
) -> None:
    config = load_config(config_path)
    if not config.lamp.controlled:
        raise TrapdError("The PLC does not switch this lamp, because [lamp] controlled = false.")
    with open_rig(config) as rig:
        flags = rig.switch_lamp(state == "on").flags
        # Without heartbeats during the cool-down, the lamp would turn on just before its timeout.
        if state == "on" and not flags & (Flag.LAMP_ON | Flag.RAINING):
            print(f"Waiting up to {config.lamp.cool_down_s:g} s for the lamp to cool.", flush=True)
            while not rig.poll_status().flags & (Flag.LAMP_ON | Flag.RAINING):
                rig.wait(1)
        print_rig_status(rig, config)
    if state == "on":
        print(f"It turns off after {config.lamp.heartbeat_timeout_s:g} s without a trapd command.")


@contextmanager
def open_rig(config: StationConfig) -> Iterator[Rig]:
    """Connect to the rig while holding the daemon's lock. Ctrl-C stops its motion."""
    try:
        with (
            lock_state_directory(config.station.state_dir),
            Rig(config.build_rig_config(), install_stop_handlers()) as rig,
        ):
            yield rig
    except ShutdownRequested:
        raise TrapdError("Stopped.") from None


def print_rig_status(rig: Rig, config: StationConfig) -> None:
    status = rig.poll_status()
    position = ", ".join(f"{axis.upper()} {value_mm:.2f} mm" for axis, value_mm in status.position_mm.items())
    print(f"At {position}." if Flag.HOMED in status.flags else "Not homed.")
    if config.lamp.controlled:
        print(f"The lamp is {_describe_lamp(status.flags)}.")
    if status.interlock:
        print(create_rig_error(status.interlock, config.axes))


def _describe_lamp(flags: Flag) -> str:
    if Flag.LAMP_ON in flags:
        return "on" if Flag.LAMP_WARM in flags else "warming up"
    if Flag.LAMP_REQUESTED in flags:
        return "off until the rain stops" if Flag.RAINING in flags else "cooling, and will then turn on"
    return "off"


def _load_motion_config(config_path: Path, slow: bool) -> StationConfig:
    config = load_config(config_path)
    return config.model_copy(update={"axes": config.axes.limit_speed(SLOW_SPEED_MM_S)}) if slow else config


def _collect_axis_values(**values_mm: float | None) -> dict[str, float]:
    provided_mm = {axis: value_mm for axis, value_mm in values_mm.items() if value_mm is not None}
    if not provided_mm:
        raise typer.BadParameter("at least one of --x, --z and --y is required")
    return provided_mm
