"""Monitors a real `trapd run` on the simulator: its CPU use while idle, or its resources over many sweeps."""

import argparse
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime, timedelta, timezone
from pathlib import Path

import psutil

from configs import STATION_ID, override_config
from processes import start_daemon
from trapd.config.common import MqttConfig
from trapd.mqtt.connection import open_subscription
from trapd.mqtt.messages import build_topic
from trapd.sim.broker import run_embedded_broker
from trapd.sim.station import build_sim_config, simulate_station
from trapd.sim.synthetic_plate import generate_plate

PLATE_SIZE_MM = (100, 50)
PROTOCOLS = ("ascii", "rtu", "tcp")
WARM_UP_S = 20
IDLE_DURATION_S = 60
SWEEP_TIMEOUT_S = 120
SOAK_ROW_COUNT = 5


@contextmanager
def run_station(
    mqtt: MqttConfig, protocol: str, **overrides: Mapping[str, object]
) -> Iterator[psutil.Process]:
    """Run the simulator in this process, and yield the daemon's process."""
    plate = generate_plate(size_mm=PLATE_SIZE_MM)
    with tempfile.TemporaryDirectory() as state_dir:
        sim_config = build_sim_config(plate, STATION_ID, Path(state_dir), mqtt, protocol)
        with (
            simulate_station(plate, override_config(sim_config, **overrides)) as station,
            start_daemon(station.config) as process,
        ):
            yield psutil.Process(process.pid)


def get_cpu_time_s(process: psutil.Process) -> float:
    cpu_times = process.cpu_times()
    return float(cpu_times.user + cpu_times.system)


def measure_idle_cpu(mqtt: MqttConfig) -> None:
    window_start = datetime.now(timezone.utc) + timedelta(hours=3)
    schedule = {"windows": [f"{window_start:%H}:10 to {window_start:%H}:20"], "timezone": "UTC"}
    print("| Link | Idle CPU, of one core |\n|---|---|")
    for protocol in PROTOCOLS:
        with run_station(mqtt, protocol, schedule=schedule) as daemon:
            time.sleep(WARM_UP_S)
            initial_cpu_s = get_cpu_time_s(daemon)
            time.sleep(IDLE_DURATION_S)
            utilization = (get_cpu_time_s(daemon) - initial_cpu_s) / IDLE_DURATION_S
            print(f"| {protocol} | {utilization:.2%} |", flush=True)


def run_soak_test(mqtt: MqttConfig, sweep_count: int) -> None:
    """Print resource use. It varies within a sweep, so each row has the maximum since the previous row."""
    sweeps_per_row = max(sweep_count // SOAK_ROW_COUNT, 1)
    print("| Sweeps | Memory | Threads | File handles |\n|---|---|---|---|")
    with (
        run_station(
            mqtt, "tcp", sweep={"interval_s": 0, "dwell_s": 0}, storage={"pictures_mb": 50}
        ) as daemon,
        open_subscription(mqtt, build_topic(STATION_ID, "sweep")) as sweep_messages,
    ):
        samples = []
        for sweep_number in range(1, sweep_count + 1):
            sweep_messages.get(timeout=SWEEP_TIMEOUT_S)
            samples.append((daemon.memory_info().rss // 10**6, daemon.num_threads(), daemon.num_fds()))
            if sweep_number % sweeps_per_row == 0:
                memory_mb, thread_count, handle_count = map(max, zip(*samples, strict=True))
                print(f"| {sweep_number} | {memory_mb} MB | {thread_count} | {handle_count} |", flush=True)
                samples.clear()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=["idle", "soak"])
    parser.add_argument("--sweeps", type=int, default=1000, help="the number of sweeps in the soak test")
    arguments = parser.parse_args()
    with run_embedded_broker() as mqtt:
        if arguments.mode == "idle":
            measure_idle_cpu(mqtt)
        else:
            run_soak_test(mqtt, arguments.sweeps)


if __name__ == "__main__":
    main()
