"""Times a sweep while a client browses the web UI of a station with five seasons of scripted insects."""

import logging
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from itertools import cycle
from pathlib import Path
from threading import Event

from configs import STATION_ID, build_loopback_mqtt_config, build_scripted_config, override_config
from processes import start_warm_daemon
from scripted_station import STOP_COUNT, WORKLOADS, populate_database
from trapd.sim.station import build_sim_config, simulate_station
from trapd.sim.synthetic_plate import generate_plate
from trapd.station.db.database import Database
from web_client import WebClient, list_image_paths, list_page_paths

PLATE_SIZE_MM = (150, 100)
DWELL_S = 5.0
REPEAT_COUNT = 3


def list_browsed_paths(client: WebClient, night: date) -> list[str]:
    sweep_path = client.find_sweep_path(night)
    image_paths = list_image_paths(client.list_insect_keys(night), sweep_path, STOP_COUNT)
    return [*list_page_paths(night), sweep_path, *image_paths]


def browse_until_stopped(client: WebClient, paths: list[str], stop_event: Event) -> None:
    for path in cycle(paths):
        if stop_event.is_set():
            return
        client.send_request(path)


def wait_for_sweep(database: Database) -> float:
    """Wait until the next sweep is committed, and return its duration in seconds."""
    query = "SELECT number, duration_s FROM sweeps ORDER BY number DESC LIMIT 1"
    with database.connect() as connection:
        previous_number, _ = connection.execute(query).fetchone()
        while True:
            number, duration_s = connection.execute(query).fetchone()
            if number != previous_number:
                return float(duration_s)
            time.sleep(0.1)


def time_sweeps(database: Database, client: WebClient, paths: list[str]) -> None:
    """Print the mean sweep durations. During every second sweep, `paths` are requested back to back."""
    wait_for_sweep(database)
    idle_durations_s = []
    loaded_durations_s = []
    with ThreadPoolExecutor() as executor:
        for _ in range(REPEAT_COUNT):
            idle_durations_s.append(wait_for_sweep(database))
            stop_event = Event()
            future = executor.submit(browse_until_stopped, client, paths, stop_event)
            try:
                loaded_durations_s.append(wait_for_sweep(database))
            finally:
                stop_event.set()
            future.result()
    idle_s = statistics.mean(idle_durations_s)
    loaded_s = statistics.mean(loaded_durations_s)
    print(f"A sweep takes {idle_s:.2f} s without requests, and {loaded_s:.2f} s while the web UI is browsed")


def main() -> None:
    logging.disable()
    plate = generate_plate(size_mm=PLATE_SIZE_MM)
    # No broker listens on this port.
    mqtt = build_loopback_mqtt_config()
    with tempfile.TemporaryDirectory() as directory:
        state_dir = Path(directory)
        night = populate_database(build_scripted_config(state_dir, mqtt), WORKLOADS["seasons"])
        sim_config = build_sim_config(plate, STATION_ID, state_dir, mqtt)
        config = override_config(sim_config, sweep={"dwell_s": DWELL_S, "interval_s": 0.0})
        with simulate_station(plate, config) as station, start_warm_daemon(station.config):
            client = WebClient(config.web.url)
            time_sweeps(Database(state_dir), client, list_browsed_paths(client, night))


if __name__ == "__main__":
    main()
