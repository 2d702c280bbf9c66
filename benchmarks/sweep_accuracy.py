"""Scores the whole daemon's sweeps of the composite plates, on the simulated rig and camera.

python benchmarks/sweep_accuracy.py DATA
"""

import sys
import tempfile
from pathlib import Path
from threading import Event

import numpy as np

from configs import STATION_ID
from trapd.bundles.bundle import open_bundle
from trapd.core.boxes import get_box_sizes
from trapd.core.detections import Detections
from trapd.core.sweep_result import SweepResult
from trapd.sim.broker import run_embedded_broker
from trapd.sim.station import build_sim_config, simulate_station
from trapd.sim.synthetic_plate import SimulatedPlate
from trapd.station.app import StationApp
from trapd.utils.arrays import ImageArray
from trapd_training.datasets.loader import load_labeled_images
from trapd_training.evaluation.matching import evaluate_counter


class SweepCounter:
    """Counts an image by sweeping it as a simulated plate."""

    def count_insects(self, image: ImageArray, px_per_mm: float) -> Detections:
        result = sweep_plate(SimulatedPlate(image, px_per_mm))
        half_sizes_mm = get_box_sizes(result.aligned_boxes_mm) / 2
        boxes_mm = np.hstack([result.plate_xz_mm - half_sizes_mm, result.plate_xz_mm + half_sizes_mm])
        return Detections(boxes_mm * px_per_mm, result.labels, result.scores)


def sweep_plate(plate: SimulatedPlate) -> SweepResult:
    results: list[SweepResult] = []
    with (
        tempfile.TemporaryDirectory() as state_dir,
        run_embedded_broker() as mqtt,
        simulate_station(plate, build_sim_config(plate, STATION_ID, Path(state_dir), mqtt)) as station,
    ):
        StationApp(
            station.config, Event(), once=True, on_sweep=lambda result, _: results.append(result)
        ).run()
    (result,) = results
    if result.stops_observed < result.stops_planned:
        stops = f"{result.stops_observed} of {result.stops_planned} stops"
        sys.exit(f"The sweep ended after {stops}, so its score would be too low. Rerun on an idle computer.")
    return result


def main() -> None:
    plates = load_labeled_images(Path(sys.argv[1], "mixed-plates/val"))
    species = open_bundle().metadata.get_member_labels("planthopper")
    metrics = evaluate_counter(SweepCounter(), plates, species)
    mean_error = metrics.absolute_count_error / metrics.true_count
    max_error = metrics.max_relative_count_error
    print(f"F1 {metrics.f1:.3f}, count error {mean_error:.1%}, worst plate {max_error:.1%}")


if __name__ == "__main__":
    main()
