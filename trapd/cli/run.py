"""`trapd run`"""

import ctypes
import sys
from typing import Annotated

import typer

from trapd.cli.options import DEFAULT_CONFIG_PATH, ConfigOption
from trapd.cli.output import start_logging
from trapd.cli.signals import install_stop_handlers
from trapd.config.loader import load_file_config
from trapd.core.sweep_result import SweepResult
from trapd.mqtt.messages import SweepMessage
from trapd.station.app import StationApp

# From glibc's malloc.h.
_M_ARENA_MAX = -8


def run_station(
    config_path: ConfigOption = DEFAULT_CONFIG_PATH,
    once: Annotated[
        bool,
        typer.Option(
            "--once",
            help="Exit after one sweep, with status 1 if it is partial. A directory station counts the files "
            "that are there, ends the nights that are over, and exits.",
        ),
    ] = False,
) -> None:
    stop_event = install_stop_handlers()
    _tune_process()
    start_logging()
    is_last_sweep_complete = False

    def on_sweep(_: SweepResult, message: SweepMessage) -> None:
        nonlocal is_last_sweep_complete
        is_last_sweep_complete = message.complete

    config = load_file_config(config_path)
    StationApp(config, stop_event, once=once, on_sweep=on_sweep).run()
    if once and not config.is_directory and not is_last_sweep_complete:
        raise typer.Exit(1)


def _tune_process() -> None:
    # Otherwise glibc creates a malloc arena for each sweep's camera thread, and retains 100 MB in them.
    ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 2)
    # While a web thread renders a page, each step of a Modbus exchange waits this long for the GIL.
    sys.setswitchinterval(0.0005)
