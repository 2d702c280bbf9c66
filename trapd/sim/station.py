"""Assembles a simulated station, and builds the config with which a daemon drives it."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trapd.config.common import MqttConfig
from trapd.config.station import StationConfig
from trapd.sim.camera import Optics, SimulatedCamera, get_camera_path, serve_camera
from trapd.sim.synthetic_plate import SimulatedPlate
from trapd_bridge.mock.machine import Machine
from trapd_bridge.mock.runner import MachineRunner, serve_mock_plc

LOOPBACK_HOST = "127.0.0.1"
TRAVEL_MARGIN_MM = 10
FOCUS_RANGE_MM = 30
FAST_AXIS = {"pulses_per_mm": 200.0, "speed_mm_s": 500.0, "homing_speed_mm_s": 200.0, "ramp_s": 0.03}
# A pty has no parity. 8N1 has the same character time as a Delta PLC's 7E1.
PTY_SERIAL_FORMAT = "8N1"


@dataclass(frozen=True)
class SimulatedStation:
    # Holds the addresses of the running servers.
    config: StationConfig
    runner: MachineRunner
    camera: SimulatedCamera


def find_free_port(port: int = 0) -> int:
    """Return `port`, or any free port for 0. Raise OSError if `port` cannot be bound."""
    with socket.create_server((LOOPBACK_HOST, port)) as listener:
        return int(listener.getsockname()[1])


def build_common_tables(station_id: str, state_dir: Path, mqtt: MqttConfig) -> dict[str, Any]:
    """Return the tables that every simulated station has: it sweeps often, at any hour."""
    return {
        "station": {"id": station_id, "state_dir": state_dir},
        "lamp": {"warm_up_s": 0.2, "cool_down_s": 0.5},
        "sweep": {"dwell_s": 0.1, "interval_s": 5.0, "patience_s": 20.0},
        "schedule": {"windows": ["12:00 to 12:00"]},
        "storage": {"pictures_mb": 500, "keep_free_mb": 100},
        "mqtt": mqtt,
        "web": {"port": find_free_port()},
    }


def build_sim_config(
    plate: SimulatedPlate, station_id: str, state_dir: Path, mqtt: MqttConfig, protocol: str = "tcp"
) -> StationConfig:
    """Return a config that fits `plate`, with a fast rig, a short dwell and short lamp timers."""
    width_mm, height_mm = plate.size_mm.tolist()
    lengths_mm = {"x": width_mm, "z": height_mm, "y": FOCUS_RANGE_MM}
    axes = {
        name: FAST_AXIS | {"travel_mm": round(length_mm + TRAVEL_MARGIN_MM)}
        for name, length_mm in lengths_mm.items()
    }
    tables: dict[str, Any] = build_common_tables(station_id, state_dir, mqtt) | {
        "plc": {"address": LOOPBACK_HOST, "protocol": protocol, "serial_format": PTY_SERIAL_FORMAT},
        "axes": axes,
        "camera": {"kind": "snapshot", "source": f"http://{LOOPBACK_HOST}"},
        "plate": {"width_mm": width_mm, "height_mm": height_mm},
    }
    tables["lamp"]["rain_sensor"] = True
    return StationConfig.model_validate(tables)


@contextmanager
def simulate_station(
    plate: SimulatedPlate,
    config: StationConfig,
    optics: Optics | None = None,
    backlash_mm: float = 0,
    seed: int = 0,
) -> Iterator[SimulatedStation]:
    """Serve the PLC and the camera that `config` describes, for the duration of the block."""
    rig_config = config.build_rig_config()
    runner = MachineRunner(Machine(rig_config, backlash_mm), seed)
    camera = SimulatedCamera(plate, optics or Optics(config.camera.geometry), runner, seed)
    with serve_mock_plc(runner) as plc_address, serve_camera(camera) as base_url:
        updated_sections = {
            "plc": rig_config.plc.model_copy(update={"address": plc_address}),
            "camera": config.camera.model_copy(
                update={"source": base_url + get_camera_path(config.camera.kind)}
            ),
        }
        yield SimulatedStation(config.model_copy(update=updated_sections), runner, camera)
