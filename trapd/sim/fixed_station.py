"""Simulated stations with no PLC: a fixed camera, and a trap that uploads its images to a directory."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from threading import Event, Thread
from typing import Literal

from trapd.config.common import MqttConfig
from trapd.config.station import StationConfig
from trapd.sim.camera import FixedMount, Optics, SimulatedCamera, get_camera_path, serve_camera
from trapd.sim.station import LOOPBACK_HOST, build_common_tables
from trapd.sim.synthetic_plate import SimulatedPlate

UPLOAD_INTERVAL_S = 20.0
# Like a trap with a full memory card, the simulated one deletes its oldest images.
MAX_UPLOAD_COUNT = 100


@dataclass(frozen=True)
class SimulatedFixedStation:
    # Holds the address of the running camera.
    config: StationConfig
    mount: FixedMount
    camera: SimulatedCamera


def build_fixed_sim_config(
    plate: SimulatedPlate,
    station_id: str,
    directory: Path,
    mqtt: MqttConfig,
    kind: Literal["fixed", "directory"] = "fixed",
) -> StationConfig:
    """Return a config whose one frame shows all of `plate`. Its state and uploads go under `directory`."""
    height_px, width_px = plate.image.shape[:2]
    geometry = {"width_px": width_px, "height_px": height_px, "px_per_mm": plate.px_per_mm}
    tables = build_common_tables(station_id, directory / "state", mqtt)
    if kind == "directory":
        tables["camera"] = {"kind": "directory", "source": str(directory / "uploads"), **geometry}
    else:
        tables["camera"] = {"kind": "snapshot", "source": f"http://{LOOPBACK_HOST}", **geometry}
        lamp_path = str(directory / "lamp-on")
        tables["lamp"] |= {"on_command": ["touch", lamp_path], "off_command": ["rm", "-f", lamp_path]}
    return StationConfig.model_validate(tables)


@contextmanager
def simulate_fixed_station(
    plate: SimulatedPlate, config: StationConfig, seed: int = 0
) -> Iterator[SimulatedFixedStation]:
    """Serve the camera, or upload the images, of a `build_fixed_sim_config` config during the block."""
    on_command = config.lamp.on_command
    mount = FixedMount(plate.size_mm / 2, lamp_path=Path(on_command[-1]) if on_command else None)
    camera = SimulatedCamera(plate, Optics(config.camera.geometry), mount, seed)
    if config.is_directory:
        with _upload_images(camera, Path(config.camera.source)):
            yield SimulatedFixedStation(config, mount, camera)
        return
    with serve_camera(camera) as base_url:
        source = base_url + get_camera_path(config.camera.kind)
        camera_config = config.camera.model_copy(update={"source": source})
        yield SimulatedFixedStation(config.model_copy(update={"camera": camera_config}), mount, camera)


@contextmanager
def _upload_images(camera: SimulatedCamera, directory: Path) -> Iterator[None]:
    """Write an image now and every `UPLOAD_INTERVAL_S`, named by the local time."""
    paths: deque[Path] = deque()
    stop_event = Event()

    def upload_image() -> None:
        paths.append(directory / f"IMG_{datetime.now().astimezone():%Y%m%d_%H%M%S}.jpg")
        paths[-1].write_bytes(camera.capture_jpeg())
        if len(paths) > MAX_UPLOAD_COUNT:
            paths.popleft().unlink(missing_ok=True)

    def upload_until_stopped() -> None:
        while not stop_event.wait(UPLOAD_INTERVAL_S):
            if not (camera.is_hung or camera.is_disconnected):
                upload_image()

    directory.mkdir(parents=True, exist_ok=True)
    upload_image()
    uploader = Thread(target=upload_until_stopped, name="sim-uploader", daemon=True)
    uploader.start()
    try:
        yield
    finally:
        stop_event.set()
        uploader.join()
