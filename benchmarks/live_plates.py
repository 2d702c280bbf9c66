"""The start and the score of the learning benchmarks: 0.1.0's starter, and F1 on `live-plates/val`."""

import hashlib
import subprocess
import tarfile
from io import BytesIO
from pathlib import Path

import numpy as np

from trapd.bundles.bundle import Bundle
from trapd.bundles.manifest import Graph
from trapd.utils.arrays import Floats, ImageArray
from trapd.vision.counter import InsectCounter
from trapd.vision.runtimes import InferenceFunction
from trapd.vision.runtimes.cpu import CpuRuntime
from trapd_training.datasets.loader import load_labeled_images
from trapd_training.evaluation.matching import evaluate_counter
from trapd_training.runs import list_pest_labels

RELEASE_COMMIT = "ad6e118"
STARTER_PATH = "models/trapd_models/starter"


class CachingRuntime:
    """Runs each distinct graph once on each input, since the candidates share most of their graphs."""

    def __init__(self, bundle: Bundle, outputs: dict[bytes, list[Floats]]) -> None:
        self._bundle = bundle
        self._runtime = CpuRuntime(bundle, bundle.cpu_runtime)
        self._outputs = outputs
        self.name = self._runtime.name

    def load_graph(self, graph: Graph) -> InferenceFunction:
        infer = self._runtime.load_graph(graph)
        checksum = self._bundle.manifest.sha256[graph.file].encode()

        def infer_cached(batch: ImageArray) -> list[Floats]:
            keys = [hashlib.sha256(checksum + image.tobytes()).digest() for image in batch]
            if rows := [row for row, key in enumerate(keys) if key not in self._outputs]:
                for row, *outputs in zip(rows, *infer(batch[rows]), strict=True):
                    self._outputs[keys[row]] = outputs
            return [np.array(rows) for rows in zip(*(self._outputs[key] for key in keys), strict=True)]

        return infer_cached


class Scorer:
    def __init__(self, data_directory: Path) -> None:
        self._images = load_labeled_images(data_directory / "live-plates/val")
        self._outputs: dict[bytes, list[Floats]] = {}

    def measure_f1(self, bundle: Bundle) -> float:
        counter = InsectCounter(bundle, CachingRuntime(bundle, self._outputs))
        return evaluate_counter(counter, self._images, list_pest_labels(bundle.manifest.labels)).f1


def extract_release_starter(directory: Path) -> Path:
    """Write release 0.1.0's starter, which has not seen the `live-` sets, and return its directory."""
    command = ["git", "archive", RELEASE_COMMIT, STARTER_PATH]
    archive = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, check=True).stdout
    with tarfile.open(fileobj=BytesIO(archive)) as tar:
        tar.extractall(directory, filter="data")
    return directory / STARTER_PATH
