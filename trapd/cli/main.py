"""The `trapd` entry point, and the table of its commands."""

from importlib.metadata import version
from typing import Annotated

import typer

from trapd.cli.fleet import FLEET_COMMANDS
from trapd.cli.lazy_group import LazyCommand, create_lazy_app
from trapd.cli.output import run_app
from trapd.cli.signals import install_stop_handlers

RIG_COMMANDS = [
    LazyCommand("status", "trapd.cli.rig:show_status", "Show the position, the lamp and any interlock."),
    LazyCommand("home", "trapd.cli.rig:home_axes", "Move every axis to its home switch."),
    LazyCommand("move", "trapd.cli.rig:move_axes", "Move to an absolute position."),
    LazyCommand("jog", "trapd.cli.rig:jog_axes", "Move by a distance; negative is toward home."),
    LazyCommand("lamp", "trapd.cli.rig:switch_lamp", "Turn the lamp on or off."),
    LazyCommand("snapshot", "trapd.cli.camera:save_snapshot", "Save one frame from the camera."),
    LazyCommand(
        "sweep",
        "trapd.cli.trial_sweep:sweep_once",
        "Sweep and count once, as a trial. Nothing is stored or published.",
    ),
    LazyCommand(
        "program",
        "trapd.cli.rig:print_program",
        "Print the PLC program for this station's wiring and serial format.",
    ),
]

MODEL_COMMANDS = [
    LazyCommand(
        "adapt",
        "trapd.cli.model:adapt_model",
        "Refit the crop classifier to the reviewed insects, and activate it if it validates better.",
    ),
    LazyCommand(
        "recount",
        "trapd.cli.model:recount_nights",
        "Reclassify past nights with the active model. Reviews and audited nights are preserved.",
    ),
    LazyCommand(
        "install",
        "trapd.cli.model:install_model",
        "Count with a bundle from the next sweep on, unless it is worse than the active model.",
    ),
    LazyCommand(
        "rollback",
        "trapd.cli.model:roll_back_model",
        "Restore the model that was active before the last install or adaptation.",
    ),
    LazyCommand(
        "history",
        "trapd.cli.model:show_history",
        "List the active model, and those that a rollback would restore.",
    ),
    LazyCommand(
        "optimize",
        "trapd.cli.runtimes:build_engines",
        "Build the TensorRT engines, and verify each against the CPU.",
    ),
]

USER_COMMANDS = [
    LazyCommand("add", "trapd.cli.users:add_user", "Create a login, as a viewer or a reviewer."),
    LazyCommand("set", "trapd.cli.users:change_user", "Change a login's role or password."),
    LazyCommand("remove", "trapd.cli.users:remove_user", "Delete a login, and end its sessions."),
    LazyCommand("list", "trapd.cli.users:list_users", "List the logins and their roles."),
]

# Commands that run until stopped install their signal handlers first, since importing can take seconds.
COMMANDS = [
    LazyCommand("count", "trapd.cli.inference:count_insects", "Count the insects in images."),
    LazyCommand("classify", "trapd.cli.inference:classify_images", "Classify the pest or disease in images."),
    LazyCommand(
        "segment",
        "trapd.cli.inference:segment_images",
        "Measure the fraction of a leaf or fruit that lesions cover.",
    ),
    LazyCommand(
        "demo",
        "trapd.cli.demo:run_demo",
        "Watch a simulated station sweep once, count and publish; or explore a simulated county.",
    ),
    LazyCommand(
        "sim",
        "trapd.cli.sim:run_simulator",
        "Serve a simulated station on loopback, until stopped.",
        before_import=install_stop_handlers,
    ),
    LazyCommand(
        "run",
        "trapd.cli.run:run_station",
        "Run the station: sweep, count and publish until stopped.",
        before_import=install_stop_handlers,
    ),
    LazyCommand("init", "trapd.cli.config:create_config", "Write a config with every key explained."),
    LazyCommand(
        "doctor",
        "trapd.cli.doctor:diagnose_station",
        "Check a station's or an office's config, devices, broker, disk and clock. Nothing moves.",
    ),
    LazyCommand(
        "calibrate",
        "trapd.cli.camera:run_calibration",
        "Write the camera's scale to the config. A rig moves, and also finds focus and rotation.",
    ),
    LazyCommand(
        "report",
        "trapd.cli.report:write_report",
        "Write the nights' counts, or their sums by period, as a spreadsheet.",
    ),
    LazyCommand(
        "bulletin",
        "trapd.cli.bulletin:write_bulletin",
        "Write the office's weekly bulletin: text to paste, and a workbook with charts.",
    ),
    LazyCommand(
        "forecast",
        "trapd.cli.forecast:print_forecast",
        "List migration peaks, with the dates of hatching and young nymphs.",
    ),
    LazyCommand(
        "import",
        "trapd.cli.import_counts:import_counts",
        "Import past or manual counts from a CSV or XLSX file into the office.",
    ),
    LazyCommand(
        "export",
        "trapd.cli.export:export_dataset",
        "Write the reviewed images as a COCO dataset, for training.",
    ),
    LazyCommand(
        "collect",
        "trapd.cli.collect:collect_results",
        "Run the office: store every station's results, notify, and serve the dashboard, until stopped.",
        before_import=install_stop_handlers,
    ),
    LazyCommand(
        "watch",
        "trapd.cli.watch:watch_stations",
        "Show all stations and their alerts, live.",
        before_import=install_stop_handlers,
    ),
    LazyCommand(
        "backup",
        "trapd.cli.backup:back_up_station",
        "Write a station's or an office's data and config to one file. The daemon may be running.",
    ),
    LazyCommand(
        "restore",
        "trapd.cli.backup:restore_station",
        "Restore a station or an office from a backup. Its config is used only if none exists.",
    ),
    LazyCommand(
        "bench",
        "trapd.cli.runtimes:benchmark_runtimes",
        "Time each installed runtime, from decoded image to classified insects.",
    ),
    LazyCommand("rig", RIG_COMMANDS, "Control the rig manually. Stop the daemon first."),
    LazyCommand("model", MODEL_COMMANDS, "Adapt, replace or optimize a station's model."),
    LazyCommand("fleet", FLEET_COMMANDS, "Manage the models and settings of many stations from the office."),
    LazyCommand("user", USER_COMMANDS, "Manage the logins of the office's dashboard."),
    LazyCommand("send", "trapd.cli.send:app", "Send a command to a station, and print its reply."),
]

app = create_lazy_app(COMMANDS, help="Counts rice planthoppers in insect light traps.")


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"trapd {version('trapd')}")
        raise typer.Exit


@app.callback()
def _parse_global_options(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


def main() -> None:
    run_app(app)
