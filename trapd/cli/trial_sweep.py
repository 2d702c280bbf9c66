"""`trapd rig sweep`"""

from collections.abc import Sequence
from pathlib import Path
from threading import Event
from typing import Annotated

import typer

from trapd.acquisition.fixed_source import FixedCameraSource
from trapd.acquisition.rig_source import RigSource
from trapd.acquisition.source import AcquisitionSource
from trapd.cli.options import DEFAULT_CONFIG_PATH, ConfigOption
from trapd.cli.output import print_error
from trapd.cli.rig import open_rig, print_rig_status
from trapd.cli.tables import create_table, print_table
from trapd.config.loader import load_config
from trapd.config.station import StationConfig
from trapd.core.detections import count_labels
from trapd.core.sweep_plan import SweepPlan
from trapd.errors import TrapdError
from trapd.i18n import format_count
from trapd.station.model_manager import create_counter
from trapd.station.trial_sweep import TrialSweep, run_trial_sweep
from trapd.utils.filesystem import lock_state_directory
from trapd.vision.image_io import write_image


def sweep_once(
    mosaic_path: Annotated[
        Path | None,
        typer.Argument(metavar="[FILE]", help="A JPEG to write: the plate, with each insect annotated."),
    ] = None,
    config_path: ConfigOption = DEFAULT_CONFIG_PATH,
) -> None:
    config = load_config(config_path)
    if config.is_directory:
        raise TrapdError("This station has no camera. Try one of its images with `trapd count`.")
    # No retries, because an operator is present to fix any fault.
    sweep_config = config.sweep.model_copy(update={"retry_timeout_s": 0})
    plan = config.build_sweep_plan()
    if config.plc is None:
        source = FixedCameraSource(config.camera, config.lamp, sweep_config, Event())
        with lock_state_directory(config.station.state_dir), source:
            _run_sweep(config, source, plan, mosaic_path)
        return
    with open_rig(config) as rig:
        _run_sweep(
            config,
            RigSource(rig, config.build_rig_config(), config.camera, sweep_config, plan),
            plan,
            mosaic_path,
        )
        print_rig_status(rig, config)


def _run_sweep(
    config: StationConfig, source: AcquisitionSource, plan: SweepPlan, mosaic_path: Path | None
) -> None:
    counter = create_counter(config)
    if config.plc:
        print(
            f"Homing, waiting for the lamp, and sweeping {format_count(len(plan.stops), 'stop')}", flush=True
        )
    elif source.lamp:
        print(f"Warming up the lamp for {config.lamp.warm_up_s:g} s", flush=True)
    sweep = run_trial_sweep(source, counter, plan)
    _print_counts(sweep, counter.labels)
    if mosaic_path:
        write_image(mosaic_path, sweep.mosaic.draw_detections(sweep.result, counter.labels))
        print(f"Wrote {mosaic_path}.")


def _print_counts(sweep: TrialSweep, labels: Sequence[str]) -> None:
    table = create_table(["Label"], ["Count"])
    for label, count in count_labels(sweep.result.labels, labels).items():
        table.add_row(label, str(count))
    table.add_row("total", str(len(sweep.result.labels)), style="bold")
    print_table(table)
    print("Nothing was stored or published.")
    for warning in sweep.warnings:
        print_error(f"The count is unreliable. {warning.text}")
