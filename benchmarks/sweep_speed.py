"""Times a sweep by the whole daemon against its travel plus dwell, at the default speeds and baud rate."""

import argparse
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from threading import Event

from configs import STATION_ID
from trapd.config.common import MqttConfig
from trapd.config.station import StationConfig
from trapd.core.sweep_result import SweepResult
from trapd.mqtt.messages import SweepMessage
from trapd.sim.broker import run_embedded_broker
from trapd.sim.station import LOOPBACK_HOST, PTY_SERIAL_FORMAT, simulate_station
from trapd.sim.synthetic_plate import SimulatedPlate, generate_plate
from trapd.station.app import StationApp
from trapd_bridge.config import RigConfig
from trapd_bridge.mock.machine import Machine
from trapd_bridge.parameters import build_plc_parameters
from trapd_bridge.registers import COMMAND, HEARTBEAT, PARAMETERS, STATUS, Action, RegisterLayout, Result
from trapd_bridge.session import increment_sequence_number

PLATE_SIZE_MM = (220, 200)


def build_config(
    plate: SimulatedPlate, state_dir: Path, mqtt: MqttConfig, protocol: str, camera_kind: str
) -> StationConfig:
    """Return a config with the default axes and dwell, unlike the simulator's own."""
    width_mm, height_mm = plate.size_mm.tolist()
    return StationConfig.model_validate(
        {
            "station": {"id": STATION_ID, "state_dir": state_dir},
            "plc": {"address": LOOPBACK_HOST, "protocol": protocol, "serial_format": PTY_SERIAL_FORMAT},
            "lamp": {"warm_up_s": 0},
            "camera": {"kind": camera_kind, "source": f"http://{LOOPBACK_HOST}", "stream_delay_s": 0},
            "plate": {"width_mm": width_mm, "height_mm": height_mm},
            "mqtt": mqtt,
        }
    )


def simulate_homing_s(config: RigConfig) -> float:
    """Return the PLC's own homing time, without any latency of the link or the host."""
    machine = Machine(config)
    words = machine.plc.memory.words

    def locate_registers(layout: RegisterLayout) -> slice:
        start = (config.wiring.host_registers + layout.offset).address
        return slice(start, start + layout.size)

    machine.run_scan()
    words[locate_registers(PARAMETERS)] = PARAMETERS.pack_values(build_plc_parameters(config))
    machine.run_scan()
    words[locate_registers(COMMAND)] = COMMAND.pack_values({"sequence": 1, "action": Action.HOME})
    started_s = machine.time_s
    while True:
        status = STATUS.unpack_words(words[locate_registers(STATUS)])
        if status["result"] == Result.DONE:
            return machine.time_s - started_s
        words[locate_registers(HEARTBEAT)] = [increment_sequence_number(status["heartbeat_echo"])]
        machine.run_scan()


def compute_ideal_duration_s(config: StationConfig) -> float:
    """Return the sum of homing, travel and dwell."""
    stops = config.build_sweep_plan().stops
    travel_s = 0.0
    for (start_x_mm, start_z_mm), (end_x_mm, end_z_mm) in pairwise([(0.0, 0.0), *stops]):
        x_time_s = config.axes.x.compute_move_time_s(end_x_mm - start_x_mm)
        z_time_s = config.axes.z.compute_move_time_s(end_z_mm - start_z_mm)
        travel_s += max(x_time_s, z_time_s)
    return simulate_homing_s(config.build_rig_config()) + travel_s + len(stops) * config.sweep.dwell_s


def measure_sweep_s(config: StationConfig) -> float:
    """Return the time from the daemon's start until it commits the sweep's result."""
    commit_times_s = []

    def record_commit(_: SweepResult, message: SweepMessage) -> None:
        assert not message.cause, message.cause
        commit_times_s.append(time.monotonic())

    started_s = time.monotonic()
    StationApp(config, Event(), once=True, on_sweep=record_commit).run()
    return commit_times_s[0] - started_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("setups", nargs="*", default=["ascii:snapshot"], metavar="PROTOCOL:CAMERA")
    arguments = parser.parse_args()
    plate = generate_plate(size_mm=PLATE_SIZE_MM)
    print("| Link | Camera | Stops | Travel plus dwell | Sweep | Overhead |\n|---|---|---|---|---|---|")
    for setup in arguments.setups:
        protocol, camera_kind = setup.split(":")
        with tempfile.TemporaryDirectory() as state_dir, run_embedded_broker() as mqtt:
            config = build_config(plate, Path(state_dir), mqtt, protocol, camera_kind)
            with simulate_station(plate, config) as station:
                sweep_s = measure_sweep_s(station.config)
        stop_count = len(config.build_sweep_plan().stops)
        ideal_s = compute_ideal_duration_s(config)
        overhead = sweep_s / ideal_s - 1
        print(
            f"| {protocol} | {camera_kind} | {stop_count} | {ideal_s:.1f} s | {sweep_s:.1f} s "
            f"| {overhead:.1%} |"
        )


if __name__ == "__main__":
    main()
