"""`trapd sim`, and the options that it shares with `trapd demo`."""

import shlex
import tempfile
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Annotated, Literal

import typer

from trapd.cli.broker_options import parse_broker_address
from trapd.cli.config import StationKind, StationKindOption
from trapd.cli.options import validate_scale
from trapd.cli.signals import install_stop_handlers
from trapd.config.common import MqttConfig
from trapd.config.loader import write_config
from trapd.config.station import StationConfig
from trapd.errors import TrapdError
from trapd.sim.broker import run_embedded_broker
from trapd.sim.faults import FAULTS_WITHOUT_PLC, InjectedFault, inject_fault, inject_fixed_station_fault
from trapd.sim.fixed_station import SimulatedFixedStation, build_fixed_sim_config, simulate_fixed_station
from trapd.sim.moving_plate import MovingPlate, animate_plate
from trapd.sim.station import SimulatedStation, build_sim_config, simulate_station
from trapd.sim.synthetic_plate import SimulatedPlate, generate_plate
from trapd.vision.image_io import read_image

# Identifies a config file as the simulator's, which it may overwrite.
CONFIG_TITLE = "Written by `trapd sim`, and good only while it runs."
MAX_PLATE_LENGTH_MM = 2000
MIN_FRAME_SIDE_PX = 64
MAX_FRAME_SIDE_PX = 16_384
MAX_FAULT_TIME_S = 86_400

ModbusProtocol = Literal["tcp", "ascii", "rtu"]
PlateOption = Annotated[
    Path | None,
    typer.Option(
        "--plate", metavar="IMAGE", help="An image to use as the plate, in place of a synthetic one."
    ),
]
PlateScaleOption = Annotated[
    float | None, typer.Option("--px-per-mm", callback=validate_scale, help="The scale of the --plate image.")
]
ExternalBrokerOption = Annotated[
    str | None,
    typer.Option("--broker", metavar="HOST:PORT", help="An MQTT 5 broker, in place of the embedded one."),
]
SeedOption = Annotated[int, typer.Option("--seed", min=0, help="The random seed of the synthetic plate.")]


def run_simulator(
    config_path: Annotated[
        Path,
        typer.Option("--write-config", metavar="FILE", help="The config file to write, for `trapd run`."),
    ],
    station_kind: StationKindOption = "rig",
    image_path: PlateOption = None,
    px_per_mm: PlateScaleOption = None,
    broker_address: ExternalBrokerOption = None,
    seed: SeedOption = 0,
    protocol: Annotated[
        ModbusProtocol, typer.Option("--protocol", help="The mock PLC's Modbus protocol.")
    ] = "tcp",
    fault: Annotated[
        InjectedFault | None,
        typer.Option("--fault", metavar="NAME", help=f"A fault to inject: {', '.join(InjectedFault)}."),
    ] = None,
    fault_delay_s: Annotated[
        float,
        typer.Option(
            "--fault-after-s", min=0, max=MAX_FAULT_TIME_S, help="The delay before the fault begins."
        ),
    ] = 10,
    fault_duration_s: Annotated[
        float, typer.Option("--fault-for-s", min=0, max=MAX_FAULT_TIME_S, help="The duration of the fault.")
    ] = 5,
    is_moving: Annotated[
        bool,
        typer.Option("--moving", help="Let the synthetic insects arrive, walk, die and blow about."),
    ] = False,
) -> None:
    if is_moving and image_path:
        raise typer.BadParameter("--moving needs the synthetic plate, and cannot be used with --plate")
    if fault and station_kind != "rig" and fault not in FAULTS_WITHOUT_PLC:
        raise typer.BadParameter(f"--fault {fault.value} needs --station rig")
    stop_event = install_stop_handlers()
    existing_content = config_path.read_bytes() if config_path.exists() else b""
    if existing_content and CONFIG_TITLE.encode() not in existing_content:
        raise TrapdError(f"{config_path} exists, and is not a simulator's config. Choose another name.")
    moving_plate = MovingPlate(seed) if is_moving else None
    plate = moving_plate.render_plate() if moving_plate else load_plate(image_path, px_per_mm, seed)
    with (
        tempfile.TemporaryDirectory(prefix="trapd-sim-", ignore_cleanup_errors=True) as directory,
        open_broker(broker_address) as mqtt_config,
        _open_station(station_kind, plate, Path(directory), mqtt_config, protocol, seed) as station,
        animate_plate(moving_plate, station.camera, _print_true_counts) if moving_plate else nullcontext(),
    ):
        write_config(config_path, station.config, CONFIG_TITLE)
        print(describe_plate(plate, image_path))
        _print_true_counts(plate)
        _print_endpoints(station.config, config_path)
        if fault and not stop_event.wait(fault_delay_s):
            with _inject_fault(fault, station):
                print(f"Fault begins: {fault.value}", flush=True)
                stop_event.wait(fault_duration_s)
            print("Fault cleared", flush=True)
        stop_event.wait()


def _open_station(
    kind: StationKind, plate: SimulatedPlate, directory: Path, mqtt: MqttConfig, protocol: str, seed: int
) -> AbstractContextManager[SimulatedStation | SimulatedFixedStation]:
    if kind == "rig":
        return simulate_station(plate, build_sim_config(plate, "sim", directory, mqtt, protocol), seed=seed)
    height_px, width_px = plate.image.shape[:2]
    if not all(MIN_FRAME_SIDE_PX <= side_px <= MAX_FRAME_SIDE_PX for side_px in (width_px, height_px)):
        raise TrapdError(
            f"The plate's image is {width_px}×{height_px} px; each side of a frame must have "
            f"{MIN_FRAME_SIDE_PX} to {MAX_FRAME_SIDE_PX}."
        )
    return simulate_fixed_station(plate, build_fixed_sim_config(plate, "sim", directory, mqtt, kind), seed)


def _inject_fault(
    fault: InjectedFault, station: SimulatedStation | SimulatedFixedStation
) -> AbstractContextManager[None]:
    if isinstance(station, SimulatedStation):
        return inject_fault(fault, station)
    return inject_fixed_station_fault(fault, station)


def load_plate(image_path: Path | None, px_per_mm: float | None, seed: int) -> SimulatedPlate:
    """Return the plate in `image_path`, or a synthetic one if neither it nor `px_per_mm` is set."""
    if image_path is None and px_per_mm is None:
        return generate_plate(seed)
    if image_path is None or px_per_mm is None:
        raise typer.BadParameter("--plate and --px-per-mm must be used together")
    plate = SimulatedPlate(read_image(image_path), px_per_mm)
    length_mm = plate.size_mm.max()
    if length_mm > MAX_PLATE_LENGTH_MM:
        raise TrapdError(
            f"At {px_per_mm:g} px/mm, {image_path} is {length_mm:.0f} mm long; "
            f"the maximum is {MAX_PLATE_LENGTH_MM} mm. Check --px-per-mm."
        )
    return plate


def open_broker(address: str | None) -> AbstractContextManager[MqttConfig]:
    """Return a context manager for the broker at `address`, or for an embedded one if that is None."""
    return run_embedded_broker() if address is None else nullcontext(parse_broker_address(address))


def describe_plate(plate: SimulatedPlate, image_path: Path | None) -> str:
    width_mm, height_mm = plate.size_mm
    return f"The plate is {image_path or 'synthetic'} ({width_mm:.0f} × {height_mm:.0f} mm)."


def _print_true_counts(plate: SimulatedPlate) -> None:
    if plate.true_counts:
        counts = ", ".join(f"{label} {count}" for label, count in plate.true_counts.items())
        print(f"It holds {counts}", flush=True)


def _print_endpoints(config: StationConfig, config_path: Path) -> None:
    if config.plc:
        print(f"PLC     {config.plc.address}")
    print(f"{'Images' if config.is_directory else 'Camera'}  {config.camera.source}")
    print(f"Broker  {config.mqtt.host}:{config.mqtt.port}")
    print(f"Now run: trapd run --config {shlex.quote(str(config_path))}")
    print(f"Its web UI will be at {config.web.url}", flush=True)
