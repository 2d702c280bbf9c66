"""Times and scores trapd and YOLO26n from frame to detections: same frames, same threads, one run."""

import argparse
import time
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime

from frames import PX_PER_MM, load_frames
from peer import PeerDetector, load_peer_detectors
from timing import describe_host, measure_ms_per_image
from trapd.bundles.bundle import Bundle, open_bundle
from trapd.bundles.manifest import requires_gpu
from trapd.vision.counter import InsectCounter
from trapd.vision.runtimes.cpu import CpuRuntime, get_default_thread_count
from trapd_training.datasets.schema import LabeledImage
from trapd_training.evaluation.matching import SupportsCounting, evaluate_counter

FRAMES_PER_SET = 40
ROUND_COUNT = 5
# Longer than an idle runtime's threads spin, so that they do not slow the next model.
COOL_DOWN_S = 0.3
PEER_SCORE_THRESHOLDS = (0.1, 0.15, 0.2, 0.25, 0.3, 0.35, 0.4, 0.5)
# A sparse frame has about ten insects.
SPARSE_INSECT_COUNTS = range(4, 17)


def subsample_frames(frames: Sequence[LabeledImage]) -> list[LabeledImage]:
    """Return at most `FRAMES_PER_SET` evenly spaced frames, including the first and the last."""
    indices = np.unique(np.linspace(0, len(frames) - 1, FRAMES_PER_SET, dtype=int))
    return [frames[index] for index in indices]


def create_counters(bundle: Bundle, thread_count: int) -> dict[str, SupportsCounting]:
    """Return a counter for each mode and CPU runtime, by row title. The first is the baseline."""
    counters: dict[str, SupportsCounting] = {}
    for command, fast in (("trapd --fast", True), ("trapd", False)):
        for runtime_name in bundle.manifest.runtimes:
            if not requires_gpu(runtime_name):
                runtime = CpuRuntime(bundle, runtime_name, thread_count)
                counters[f"{command}, `{runtime_name}`"] = InsectCounter(bundle, runtime, fast)
    return counters


def count_detections(model: SupportsCounting, frame: LabeledImage) -> int:
    return len(model.count_insects(frame.image, PX_PER_MM).labels)


def measure_latencies_ms(models: Collection[SupportsCounting], frames: Sequence[LabeledImage]) -> list[float]:
    """Return each model's time per frame in its median round. The models' rounds are interleaved."""
    images = [frame.image for frame in frames]
    latencies_ms = np.empty((ROUND_COUNT, len(models)))
    for round_index in range(ROUND_COUNT):
        for model_index, model in enumerate(models):
            count_insects = partial(model.count_insects, px_per_mm=PX_PER_MM)
            time.sleep(COOL_DOWN_S)
            # A warm-up call.
            count_insects(images[0])
            latencies_ms[round_index, model_index] = measure_ms_per_image(count_insects, images)
    return list(np.median(latencies_ms, axis=0))


def compute_best_f1(
    model: SupportsCounting, frames: Sequence[LabeledImage], evaluated_labels: Sequence[str]
) -> float:
    """Return the F1 score: the peer's at its best threshold on `frames`, and trapd's at its default."""
    variants = [model]
    if isinstance(model, PeerDetector):
        variants = [replace(model, min_score=threshold) for threshold in PEER_SCORE_THRESHOLDS]
    return max(evaluate_counter(variant, frames, evaluated_labels).f1 for variant in variants)


def print_table(row_titles: Collection[str], columns: dict[str, list[str]]) -> None:
    print(f"| | {' | '.join(columns)} |\n|---|{'---|' * len(columns)}")
    for title, *cells in zip(row_titles, *columns.values(), strict=True):
        print(f"| {title} | {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("peer_directory", type=Path, help="the directory in which peer_train.py ran")
    parser.add_argument("--threads", type=int, default=get_default_thread_count())
    parser.add_argument("--no-scores", action="store_true")
    arguments = parser.parse_args()

    bundle = open_bundle()
    labels = bundle.manifest.label_names
    models = create_counters(bundle, arguments.threads)
    baseline = next(iter(models.values()))
    all_plate_frames = load_frames(arguments.data_directory / "mixed-plates/val")
    plate_frames = subsample_frames(all_plate_frames)
    card_frames = subsample_frames(load_frames(arguments.data_directory / "sticky-cards/val"))
    sparse_frames = [
        frame for frame in all_plate_frames if count_detections(baseline, frame) in SPARSE_INSECT_COUNTS
    ]
    calibration_frames = [frame.image for frame in card_frames[::4] + plate_frames[::4]]
    for peer in load_peer_detectors(arguments.peer_directory, labels, arguments.threads, calibration_frames):
        models[peer.name] = peer
    print(f"{describe_host(arguments.threads)}, ONNX Runtime {onnxruntime.__version__}, {bundle.id}\n")

    columns = {}
    for title, frames in (
        ("`sticky-cards`", card_frames),
        ("`mixed-plates`, sparse", sparse_frames),
        ("`mixed-plates`, all", plate_frames),
    ):
        mean_count = np.mean([count_detections(baseline, frame) for frame in frames])
        latencies_ms = measure_latencies_ms(models.values(), frames)
        columns[f"{title}, {mean_count:.0f} insects"] = [
            f"{latency_ms:.1f} ms, {latency_ms / latencies_ms[0]:.1f}×" for latency_ms in latencies_ms
        ]
    if not arguments.no_scores:
        for title, frames, evaluated_labels in (
            ("`sticky-cards`", card_frames, labels),
            ("`mixed-plates`", plate_frames, bundle.metadata.get_member_labels("planthopper")),
        ):
            columns[f"F1, {title}"] = [
                f"{compute_best_f1(model, frames, evaluated_labels):.3f}" for model in models.values()
            ]
    print_table(models.keys(), columns)


if __name__ == "__main__":
    main()
