"""Times bundles on the CPU from a decoded image to a prediction, and gives the size of their FP32 graphs.

python benchmarks/methods_speed.py DATA BUNDLE...
"""

import statistics
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from frames import PX_PER_MM, load_frames
from timing import measure_ms_per_image
from trapd.utils.arrays import ImageArray
from trapd.vision.counter import InsectCounter
from trapd.vision.image_classifier import ImageClassifier
from trapd.vision.image_io import read_image
from trapd.vision.segmenter import segment_image
from trapd_training.model_loader import LoadedModel, load_model
from trapd_training.visualization import select_evenly

IMAGE_COUNT = 6
ROUND_COUNT = 3


def create_predictor(model: LoadedModel) -> Callable[[ImageArray], object]:
    manifest = model.bundle.manifest
    if manifest.kind == "counter":
        return partial(InsectCounter(model.bundle, model.runtime).count_insects, px_per_mm=PX_PER_MM)
    if manifest.kind == "classifier":
        return ImageClassifier(model.bundle, model.runtime).compute_probabilities
    return partial(
        segment_image, graph=manifest.segmenter, infer=model.runtime.load_graph(manifest.segmenter)
    )


def load_images(data_directory: Path, bundle_kind: str) -> list[ImageArray]:
    """Return frames of plates for a counter, and images of leaves for any other bundle."""
    if bundle_kind == "counter":
        frames = load_frames(data_directory / "mixed-plates/val")
        return [frame.image for frame in select_evenly(frames, IMAGE_COUNT)]
    paths = sorted(data_directory.glob("leaf-lesions/val/images/*"))
    return [read_image(path) for path in select_evenly(paths, IMAGE_COUNT)]


def main() -> None:
    data_directory, *bundle_directories = map(Path, sys.argv[1:])
    print("| Bundle | Runtime | ms | MiB |\n|---|---|---|---|")
    for bundle_directory in bundle_directories:
        model = load_model(bundle_directory)
        bundle = model.bundle
        predict = create_predictor(model)
        images = load_images(data_directory, bundle.manifest.kind)
        latency_ms = statistics.median(measure_ms_per_image(predict, images) for _ in range(ROUND_COUNT))
        size_mib = sum(len(bundle.read_file(graph.file)) for graph in bundle.manifest.graphs.values()) / 2**20
        print(f"| {bundle.id} | {model.runtime.name} | {latency_ms:.1f} | {size_mib:.1f} |", flush=True)


if __name__ == "__main__":
    main()
