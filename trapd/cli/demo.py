"""`trapd demo`"""

import logging
import tempfile
from collections.abc import Mapping
from pathlib import Path
from queue import Empty, SimpleQueue
from threading import Event
from typing import Annotated, NamedTuple

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.table import Table

from trapd.acquisition.source import Frame
from trapd.bundles.bundle import open_bundle
from trapd.cli.demo_office import serve_county
from trapd.cli.output import start_logging
from trapd.cli.signals import install_stop_handlers
from trapd.cli.sim import (
    ExternalBrokerOption,
    PlateOption,
    PlateScaleOption,
    SeedOption,
    describe_plate,
    load_plate,
    open_broker,
)
from trapd.config.station import StationConfig
from trapd.core.records import ModelMetadata
from trapd.core.sweep_result import SweepResult
from trapd.errors import TrapdError
from trapd.mqtt.connection import RESPONSE_TIMEOUT_S, ReceivedMessage, open_subscription
from trapd.mqtt.messages import SweepMessage, build_topic
from trapd.sim.station import build_sim_config, simulate_station
from trapd.station.app import StationApp
from trapd.vision.drawing import Mosaic
from trapd.vision.image_io import write_image

STATION_ID = "demo"
DEFAULT_MOSAIC_PATH = Path("trapd-demo/mosaic.jpg")


class _DemoSweep(NamedTuple):
    result: SweepResult
    message: SweepMessage
    mosaic: Mosaic


def run_demo(
    image_path: PlateOption = None,
    px_per_mm: PlateScaleOption = None,
    broker_address: ExternalBrokerOption = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print only the sweep message, as received.")
    ] = False,
    mosaic_path: Annotated[
        Path | None,
        typer.Option(
            "--mosaic",
            metavar="FILE",
            help="The JPEG to write: the plate, with each insect annotated.",
            show_default=str(DEFAULT_MOSAIC_PATH),
        ),
    ] = None,
    seed: SeedOption = 0,
    is_office: Annotated[
        bool,
        typer.Option("--office", help="Serve a simulated county's dashboard on loopback, until stopped."),
    ] = False,
    port: Annotated[
        int | None,
        typer.Option(
            "--port",
            min=0,
            max=65535,
            help="With --office: the dashboard's port.",
            show_default="any free one",
        ),
    ] = None,
) -> None:
    stop_event = install_stop_handlers()
    if is_office:
        if image_path or px_per_mm or broker_address or as_json or mosaic_path:
            raise typer.BadParameter("it takes only --port and --seed", param_hint="--office")
        serve_county(port or 0, seed, stop_event)
        return
    if port is not None:
        raise typer.BadParameter("it needs --office", param_hint="--port")
    console = Console(quiet=as_json, markup=False, highlight=False, soft_wrap=True)
    start_logging(level=logging.WARNING)
    if mosaic_path is None and not as_json:
        mosaic_path = DEFAULT_MOSAIC_PATH
    plate = load_plate(image_path, px_per_mm, seed)
    with (
        tempfile.TemporaryDirectory(prefix="trapd-demo-") as state_dir,
        open_broker(broker_address) as mqtt_config,
        open_subscription(mqtt_config, build_topic(STATION_ID, "sweep")) as received_messages,
    ):
        config = build_sim_config(plate, STATION_ID, Path(state_dir), mqtt_config)
        with simulate_station(plate, config, seed=seed) as station:
            console.print(describe_plate(plate, image_path))
            console.print(
                f"The PLC and camera are simulated. The dwell is cut from 5 s to {config.sweep.dwell_s} s."
            )
            sweep = _run_sweep(station.config, stop_event, console)
            payload = _wait_for_payload(received_messages, sweep.message)

    if as_json:
        print(payload.decode())
    message = SweepMessage.from_json(payload)
    console.print(_build_count_table(message, open_bundle().metadata, plate.true_counts))
    console.print(f"A subscriber received this on {message.topic} at {mqtt_config.host}:{mqtt_config.port}.")
    if mosaic_path:
        write_image(mosaic_path, sweep.mosaic.draw_detections(sweep.result, list(message.counts)))
        console.print(f"The plate, with every insect annotated: {mosaic_path}")
    if message.cause:
        raise TrapdError(f"The sweep was partial. {message.cause.text}")


def _run_sweep(config: StationConfig, stop_event: Event, console: Console) -> _DemoSweep:
    """Run the station for one sweep, with a progress bar."""
    plan = config.build_sweep_plan()
    mosaic = Mosaic(plan)
    sweeps = []
    columns = ("Sweeping", BarColumn(), MofNCompleteColumn(), "stops", TimeElapsedColumn())
    with Progress(*columns, console=console, disable=console.quiet) as progress:
        task_id = progress.add_task("", total=len(plan.stops))

        def on_frame(frame: Frame) -> None:
            mosaic.add_frame(frame.stop_mm, frame.image)
            progress.advance(task_id)

        def on_sweep(result: SweepResult, message: SweepMessage) -> None:
            sweeps.append(_DemoSweep(result, message, mosaic))

        StationApp(config, stop_event, once=True, on_frame=on_frame, on_sweep=on_sweep).run()
    if not sweeps:
        raise TrapdError("Stopped before the first frame.")
    return sweeps[-1]


def _wait_for_payload(received_messages: SimpleQueue[ReceivedMessage], message: SweepMessage) -> bytes:
    """Return the payload of `message` as the broker delivered it, skipping other messages on its topic."""
    while True:
        try:
            payload = received_messages.get(timeout=RESPONSE_TIMEOUT_S).payload
        except Empty:
            raise TrapdError(
                f"The broker did not deliver {message.topic} within {RESPONSE_TIMEOUT_S:g} s. "
                "Check its access rules."
            ) from None
        if message.id.encode() in payload:
            return payload


def _build_count_table(
    message: SweepMessage, model: ModelMetadata, true_counts: Mapping[str, int] | None
) -> Table:
    table = Table("Label")
    table.add_column("Counted", justify="right")
    if true_counts:
        table.add_column("True", justify="right")

    def add_row(name: str, count: int | None, labels: list[str], style: str | None = None) -> None:
        cells = [name, str(count)]
        if true_counts:
            cells.append(str(sum(true_counts[label] for label in labels)))
        table.add_row(*cells, style=style)

    for group, group_count in message.groups.items():
        labels = model.get_member_labels(group)
        for label in labels:
            add_row(label, message.counts[label], [label])
        if len(labels) > 1:
            add_row(f"all {group}s", group_count, labels, style="bold")
        table.add_section()
    return table
