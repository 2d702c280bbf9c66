"""Runs the whole learning loop through the real daemons and commands, and scores `live-plates/val`.

python benchmarks/fleet_learning.py DATA_DIRECTORY [--reviews 500] [--from BUNDLE]

Five directory stations count composites of `train` specimens, each under its own lighting. A scripted
reviewer labels insects in their web UIs, and the office pools the reviews over Mosquitto. Then come
`trapd fleet export`, `trapd-train fit --from` and `trapd fleet deploy`.
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

from configs import build_loopback_mqtt_config
from live_plates import Scorer, extract_release_starter
from processes import (
    TRAPD_EXECUTABLE,
    run_command,
    start_daemon,
    start_mosquitto,
    start_process,
    wait_for_web_ui,
)
from site_plates import NIGHTS, PX_PER_MM, Plate, render_station_plates, review_detections
from trapd.bundles.bundle import open_bundle
from trapd.config.common import MqttConfig
from trapd.config.station import StationConfig
from trapd.office.db import open_database as open_office_database
from trapd.office.fleet.keys import require_public_key
from trapd.sim.station import find_free_port
from trapd.station.db import sweeps
from trapd.station.db.database import open_database
from trapd.station.model_manager import create_registry
from trapd.vision.image_io import write_image
from trapd.web.backend import InsectKey
from web_client import WebClient

TIMEOUT_S = 900
POLL_INTERVAL_S = 2


def create_office(directory: Path, mqtt: MqttConfig) -> str:
    """Write office.toml, and return the public key that the stations pin."""
    (directory / "office.toml").write_text(f"""
        office = {{state_dir = "office"}}
        mqtt = {{host = "{mqtt.host}", port = {mqtt.port}}}
        web = {{enabled = false}}
    """)
    run_command("trapd fleet key", directory)
    return require_public_key(directory / "office")


def create_station(
    directory: Path, plates: Sequence[Plate], mqtt: MqttConfig, public_key: str, bundle_directory: Path
) -> StationConfig:
    """Write the images of the station whose id is the name of `directory`, and return its config."""
    (directory / "images").mkdir(parents=True)
    for night, plate in zip(NIGHTS, plates, strict=True):
        write_image(directory / "images" / f"{night:%Y%m%d}220000.jpg", plate.image)
    return StationConfig.model_validate(
        {
            "station": {"id": directory.name, "state_dir": directory},
            "camera": {"kind": "directory", "source": str(directory / "images"), "px_per_mm": PX_PER_MM},
            "plate": {"kind": "emptied"},
            "model": {"folder": str(bundle_directory)},
            "mqtt": mqtt,
            "fleet": {"public_key": public_key},
            "samples": {"max_kb": 0},
            "web": {"port": find_free_port()},
        }
    )


@contextmanager
def start_stations(configs: Sequence[StationConfig]) -> Iterator[None]:
    with ExitStack() as stack:
        processes = [stack.enter_context(start_daemon(config)) for config in configs]
        for process, config in zip(processes, configs, strict=True):
            wait_for_web_ui(process, WebClient(config.web.url))
        yield


def wait_until(is_done: Callable[[], bool], description: str) -> None:
    deadline_s = time.monotonic() + TIMEOUT_S
    while not is_done():
        if time.monotonic() > deadline_s:
            sys.exit(f"Timed out after {TIMEOUT_S} s while waiting for {description}.")
        time.sleep(POLL_INTERVAL_S)


def review_station(config: StationConfig, plates: Sequence[Plate], count_per_night: int) -> None:
    database = open_database(config.station.state_dir)

    def has_all_sweeps() -> bool:
        with database.read_snapshot() as connection:
            return sweeps.count_sweeps(connection) == len(NIGHTS)

    wait_until(has_all_sweeps, f"the sweeps of {config.station.id}")
    for night, plate in zip(NIGHTS, plates, strict=True):
        with database.read_snapshot() as connection:
            (sweep,) = sweeps.list_night_sweeps(connection, night.isoformat())
            observations = sweeps.load_sweep(connection, sweep.number).observations
        boxes_px = np.array([observation.box_px for observation in observations])
        annotations = {
            str(InsectKey(config.station.id, sweep.id, index)): label
            for index, label in review_detections(plate, boxes_px, count_per_night).items()
        }
        WebClient(config.web.url).send_request("/corrections", {"annotations": annotations})


def count_pooled_reviews(directory: Path) -> int:
    with open_office_database(directory / "office") as database:
        return len(database.pool.list_reviews())


def deploy_bundle(directory: Path) -> None:
    """The new model's higher recall makes the canary's count jump, which needs a confirmation."""
    try:
        run_command("trapd fleet deploy run/bundle --wait", directory)
    except SystemExit:
        print("The deployment stopped after its canary stage; continuing it.", flush=True)
        run_command("trapd fleet deploy --continue --wait", directory)


def run_loop(arguments: argparse.Namespace, directory: Path, mqtt: MqttConfig) -> None:
    initial_directory = (arguments.initial_directory or extract_release_starter(directory)).resolve()
    public_key = create_office(directory, mqtt)
    plates = render_station_plates(arguments.data_directory)
    configs = [
        create_station(directory / name, plates[name], mqtt, public_key, initial_directory) for name in plates
    ]
    with start_process(TRAPD_EXECUTABLE, "collect", "--config", directory / "office.toml"):
        with start_stations(configs):
            for config in configs:
                review_station(
                    config, plates[config.station.id], arguments.reviews // (len(configs) * len(NIGHTS))
                )
        # A station reports new reviews in its health message, which it sends at its start and then rarely.
        with start_stations(configs):
            wait_until(lambda: count_pooled_reviews(directory) == arguments.reviews, "the pooled reviews")
            run_command("trapd fleet export export", directory)
            run_command(
                f"trapd-train fit --from {initial_directory} export --out run {arguments.fit_options}",
                directory,
            )
            deploy_bundle(directory)
    scorer = Scorer(arguments.data_directory)
    print(f"Before: F1 {scorer.measure_f1(open_bundle(initial_directory)):.3f}")
    for config in configs:
        bundle = create_registry(config).open_active_bundle()
        print(f"{config.station.id} runs {bundle.id}: F1 {scorer.measure_f1(bundle):.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument(
        "--from", dest="initial_directory", type=Path, help="default: release 0.1.0's starter"
    )
    parser.add_argument("--reviews", type=int, default=500, help="a multiple of 50")
    parser.add_argument("--fit-options", default="", help="further options of `trapd-train fit`")
    parser.add_argument("--keep", type=Path, help="a new directory for the files, which is not deleted")
    arguments = parser.parse_args()
    mqtt = build_loopback_mqtt_config()
    with tempfile.TemporaryDirectory() as name:
        directory = (arguments.keep or Path(name)).resolve()
        directory.mkdir(exist_ok=True)
        with start_mosquitto(mqtt, directory):
            run_loop(arguments, directory, mqtt)


if __name__ == "__main__":
    main()
