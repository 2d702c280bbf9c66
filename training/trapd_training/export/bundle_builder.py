"""Exports a finished run as a bundle, checks it against torch, and evaluates it."""

import logging
import math
import tempfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Any

from torch import nn

from trapd.bundles.bundle import AnyBundle, Bundle, GenericBundle, open_bundle_as
from trapd.bundles.manifest import (
    MANIFEST_FILE,
    MODEL_CARD_FILE,
    BaseManifest,
    CounterManifest,
    Graph,
    Reference,
    SegmenterManifest,
)
from trapd.errors import TrapdError
from trapd.utils.arrays import Floats, ImageArray
from trapd.vision.counter import InsectCounter
from trapd.vision.image_classifier import ImageClassifier
from trapd.vision.image_io import read_image
from trapd.vision.runtimes import InferenceFunction, Runtime
from trapd.vision.runtimes.cpu import CpuRuntime
from trapd.vision.segmenter import segment_image
from trapd_training.datasets.schema import ImageRecord
from trapd_training.evaluation.detection import build_detection_report
from trapd_training.evaluation.error_rates import measure_error_rates
from trapd_training.evaluation.matching import evaluate_counter
from trapd_training.evaluation.predictions import predict_windows
from trapd_training.evaluation.runner import evaluate_model, load_run_records
from trapd_training.export.model_card import render_model_card
from trapd_training.export.onnx_export import ReferenceOutput, export_graph, write_bundle
from trapd_training.export.reference_frame import (
    REFERENCE_FILE,
    ReferenceCandidate,
    crop_densest_window,
    select_reference,
)
from trapd_training.export.torch_runtime import TorchRuntime, create_unexported_bundle
from trapd_training.export.variants import add_variants, prune_int8_variants
from trapd_training.report import ReportSection
from trapd_training.runs import RunManifest, TrainingRun, list_pest_labels
from trapd_training.visualization import select_evenly

log = logging.getLogger(__name__)
MAX_PROBE_IMAGES = 12
MAX_CHECKED_BATCHES = 3
# Calibration keeps the activations of all its batches in memory.
MAX_CALIBRATION_BATCHES = 32
MAX_INT8_TRIAL_IMAGES = 40
# VGG-16 takes about a minute for this area on two cores. `evaluate` covers the rest, on a GPU if present.
MAX_ANCHOR_DETECTOR_AREA_PX = 8e6


class _RecordingRuntime:
    """Wraps a runtime, and records the inputs and outputs of each graph."""

    def __init__(self, runtime: Runtime) -> None:
        self.name = runtime.name
        self.calls_by_file: dict[str, list[ReferenceOutput]] = defaultdict(list)
        self._runtime = runtime

    def load_graph(self, graph: Graph) -> InferenceFunction:
        infer = self._runtime.load_graph(graph)

        def infer_and_record(batch: ImageArray) -> list[Floats]:
            call = ReferenceOutput(batch.copy(), infer(batch))
            self.calls_by_file[graph.file].append(call)
            return [output.copy() for output in call.outputs]

        return infer_and_record


def export_run(
    run: TrainingRun, networks: Mapping[str, nn.Module], run_directory: Path, output_directory: Path
) -> tuple[AnyBundle, list[ReportSection]]:
    """Write the bundle of `networks`, keyed by role. Return it, and its report on the validation images."""
    check_output_directory(output_directory, run.manifest.name)
    train_records, validation_records = load_run_records(
        run.request.dataset_spec, run.train_paths, run.validation_paths
    )
    # A crop's other insects have no box, so it can neither probe nor evaluate a detector.
    validation_records = [record for record in validation_records if not record.is_crop]
    labeled_records = [
        record for record in train_records if (record.labels or record.mask_path) and not record.is_crop
    ]
    if not labeled_records:
        raise TrapdError(
            f"The training images of {run_directory} are missing. Export needs them for its checks."
        )
    probe_records = select_evenly(labeled_records, MAX_PROBE_IMAGES)

    # Running the daemon's code on training images records realistic inputs for each graph.
    manifest = run.manifest
    unexported = create_unexported_bundle(manifest, networks, run_directory)
    recorder = _RecordingRuntime(TorchRuntime(manifest, networks, "cpu"))
    files = {}
    if isinstance(manifest, CounterManifest):
        reference = _probe_counter(unexported, recorder, probe_records)
        files[REFERENCE_FILE] = reference.jpeg
        manifest = manifest.model_copy(
            update={"reference": Reference(file=REFERENCE_FILE, px_per_mm=reference.px_per_mm)}
        )
        # INT8 can be validated only on images with pests.
        manifest = add_variants(
            manifest, networks, include_int8=bool(_select_pests(validation_records, manifest))
        )
    else:
        _probe_image_model(unexported, recorder, probe_records)

    for role, graph in manifest.graphs.items():
        log.info("Exporting %s and checking it against torch", graph.file)
        calls = recorder.calls_by_file[graph.file]
        batches = [call.batch for call in select_evenly(calls, MAX_CALIBRATION_BATCHES)]
        files |= export_graph(graph, networks[role], batches, select_evenly(calls, MAX_CHECKED_BATCHES))

    with tempfile.TemporaryDirectory(dir=run_directory) as trial_directory:
        manifest, report = _evaluate_export(manifest, files, Path(trial_directory), validation_records)
    bundle: AnyBundle = write_bundle(manifest, files, output_directory)
    card = render_model_card(run, run_directory, bundle, report)
    (output_directory / MODEL_CARD_FILE).write_text(card, "utf-8", "backslashreplace")
    return bundle, report


def check_output_directory(directory: Path, model_name: str) -> None:
    """Accept only a missing or empty directory, or an earlier export of the same model."""
    if not directory.exists() or not any(directory.iterdir()):
        return
    has_manifest = (directory / MANIFEST_FILE).exists()
    if not has_manifest or open_bundle_as(BaseManifest, directory).manifest.name != model_name:
        raise TrapdError(f"{directory} contains other files. Pass a new or empty directory as --out.")


def _probe_counter(bundle: Bundle, runtime: Runtime, records: Sequence[ImageRecord]) -> ReferenceCandidate:
    """Run each graph on a window of each image, and return the best window as the reference image."""
    counter = InsectCounter(bundle, runtime)
    windows = [crop_densest_window(record, bundle.manifest.detector) for record in records]
    if bundle.manifest.crop_classifier:
        for window in windows:
            counter.classify_boxes(window.image, window.px_per_mm, window.boxes_px)
    reference = select_reference(counter, windows)
    if reference is None:
        raise TrapdError(
            f"The model detects no insect above min_score={bundle.manifest.detector.min_score:g} "
            f"in {len(windows)} of its training images. Train it for more steps."
        )
    return reference


def _probe_image_model(bundle: GenericBundle[Any], runtime: Runtime, records: Sequence[ImageRecord]) -> None:
    """Run a classifier or a segmenter on a few of the images."""
    manifest = bundle.manifest
    for record in select_evenly(records, MAX_CHECKED_BATCHES):
        image = read_image(record.path)
        if isinstance(manifest, SegmenterManifest):
            segment_image(image, manifest.segmenter, runtime.load_graph(manifest.segmenter))
        else:
            ImageClassifier(bundle, runtime).compute_probabilities(image)


def _evaluate_export(
    manifest: RunManifest, files: Mapping[str, bytes], trial_directory: Path, records: Sequence[ImageRecord]
) -> tuple[RunManifest, list[ReportSection]]:
    """Return the manifest as updated from the validation `records`, and the report on them."""
    if not records:
        return manifest, ["There are no validation images, so this model has not been evaluated."]
    if isinstance(manifest, CounterManifest) and "onnxruntime-int8" in manifest.runtimes:
        manifest = _validate_int8(manifest, files, trial_directory, records)
    log.info("Evaluating the bundle on the validation images")
    bundle: GenericBundle[Any] = write_bundle(manifest, files, trial_directory)
    runtime = CpuRuntime(bundle, bundle.cpu_runtime)
    if not isinstance(manifest, CounterManifest):
        return manifest, evaluate_model(bundle, runtime, records)
    if not manifest.crop_classifier:
        records = _limit_total_area(records, manifest.detector.px_per_mm)
    predictions = predict_windows(bundle, runtime, records)
    labels = set(manifest.label_names)
    with_known_labels = [
        prediction for prediction in predictions if labels.issuperset(prediction.record.labels)
    ]
    error_rates = measure_error_rates(with_known_labels, manifest)
    return manifest.model_copy(update={"errors": error_rates}), build_detection_report(
        predictions, manifest, "set"
    )


def _validate_int8(
    manifest: CounterManifest,
    files: Mapping[str, bytes],
    trial_directory: Path,
    records: Sequence[ImageRecord],
) -> CounterManifest:
    """Return `manifest` without the INT8 variants that lower F1 or classification accuracy on pests."""
    log.info("Validating the INT8 variants")
    trial_records = select_evenly(_select_pests(records, manifest), MAX_INT8_TRIAL_IMAGES)
    images = [record.load_labeled_image() for record in trial_records]
    pest_labels = list_pest_labels(manifest.labels)

    def compute_metrics(counter: InsectCounter) -> list[float]:
        metrics = evaluate_counter(counter, images, pest_labels)
        return [metrics.f1, metrics.correctly_classified_count / metrics.true_count]

    pruned_manifest, _ = prune_int8_variants(manifest, files, trial_directory, compute_metrics)
    return pruned_manifest


def _select_pests(records: Sequence[ImageRecord], manifest: CounterManifest) -> list[ImageRecord]:
    """Return the records that have a pest, each with only its pests' boxes."""
    pest_labels = list_pest_labels(manifest.labels)
    selected = []
    for record in records:
        rows = [row for row, label in enumerate(record.labels) if label in pest_labels]
        if rows:
            labels = tuple(record.labels[row] for row in rows)
            selected.append(replace(record, labels=labels, boxes_px=record.boxes_px[rows]))
    return selected


def _limit_total_area(records: Sequence[ImageRecord], px_per_mm: float) -> list[ImageRecord]:
    """Return the records that fit in `MAX_ANCHOR_DETECTOR_AREA_PX`: at least one, those with boxes first."""
    ordered = sorted(records, key=lambda record: not record.labels)
    areas_px = (
        math.prod(record.size_wh) * (px_per_mm / record.require_px_per_mm()) ** 2 for record in ordered
    )
    fitting_count = sum(total_px <= MAX_ANCHOR_DETECTOR_AREA_PX for total_px in accumulate(areas_px))
    return ordered[: max(fitting_count, 1)]
