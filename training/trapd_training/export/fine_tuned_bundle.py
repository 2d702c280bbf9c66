"""Exports a fine-tuning run as a bundle, and compares it with the bundle that it started from."""

import json
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from trapd.adaptation.cross_validation import compute_confusion
from trapd.adaptation.embeddings import CropEmbeddings
from trapd.adaptation.pipeline import LEARNED_FILE, compute_insect_fingerprint, load_learned_fingerprints
from trapd.bundles.bundle import Bundle
from trapd.bundles.manifest import (
    CROP_CLASSIFIER_ROLE,
    MODEL_CARD_FILE,
    Adaptation,
    CounterManifest,
    CropClassifierGraph,
)
from trapd.core.intervals import estimate_site_error_rates
from trapd.core.records import ErrorRates
from trapd.errors import TrapdError
from trapd.utils.filesystem import create_temp_directory
from trapd.vision.counter import InsectCounter
from trapd.vision.head import Head
from trapd.vision.runtimes.cpu import get_default_thread_count
from trapd_training.datasets.reviews import INSECT_TAG, STATION_TAG
from trapd_training.datasets.schema import ImageRecord, format_items
from trapd_training.engine.checkpoints import Checkpoint
from trapd_training.evaluation.crops import build_crop_table, classify_crops, get_crop_label
from trapd_training.evaluation.runner import load_run_records
from trapd_training.export.bundle_builder import check_output_directory
from trapd_training.export.model_card import render_model_card
from trapd_training.export.onnx_export import check_against_torch, get_variant_file, write_bundle
from trapd_training.export.quantization import convert_to_tensorrt_fp16
from trapd_training.export.torch_runtime import extract_head
from trapd_training.report import ReportSection
from trapd_training.runs import TrainingRun
from trapd_training.sampling.reviewed_crops import ReviewedCropSampler, TrainingCrop, load_training_crops
from trapd_training.tasks.counter_networks import get_counter_manifest
from trapd_training.tasks.fine_tuning import create_network, open_initial_bundle
from trapd_training.tasks.onnx_weights import replace_graph_weights
from trapd_training.visualization import select_evenly

log = logging.getLogger(__name__)
CHECKED_CROP_COUNT = 8
MAX_SECOND_STAGE_CROPS_PER_LABEL = 400
MAX_JUDGED_CROPS = 2000


def export_fine_tuned_run(
    run: TrainingRun, run_directory: Path, output_directory: Path
) -> tuple[Bundle, list[ReportSection]]:
    """Write the bundle, and return it with its report. The files of untrained graphs stay byte-identical."""
    check_output_directory(output_directory, run.manifest.name)
    initial = open_initial_bundle(run)
    manifest = get_counter_manifest(run)
    assert manifest.crop_classifier
    manifest = manifest.replace_graphs({CROP_CLASSIFIER_ROLE: _drop_int8_variants(manifest.crop_classifier)})
    train_records, validation_records = load_run_records(
        run.request.dataset_spec, run.train_paths, run.validation_paths
    )
    crops = load_training_crops(train_records, manifest, initial)
    if not crops:
        raise TrapdError(f"The training images of {run_directory} are missing. Export needs them.")
    files = {name: initial.read_file(name) for name in initial.manifest.files}
    files |= _export_first_stage(run, run_directory, initial, crops)
    if manifest.second_stage:
        log.info("Refitting the head of the second stage")
        files[manifest.second_stage.head_file] = _fit_second_stage_head(initial, manifest, crops).to_bytes()
    files[LEARNED_FILE] = json.dumps(_list_learned_fingerprints(initial, train_records)).encode()
    # A later refit starts from the fine-tuned heads.
    adaptation = Adaptation(
        head_file=manifest.classifier_stages[0].head_file,
        second_stage_head_file=manifest.second_stage.head_file if manifest.second_stage else None,
        learned_file=LEARNED_FILE,
    )
    manifest = manifest.model_copy(update={"adaptation": adaptation})

    judged = select_evenly([record for record in validation_records if record.is_crop], MAX_JUDGED_CROPS)
    report: list[ReportSection] = [
        "No station or night was held out, so this model has not been compared with the one it started from."
    ]
    if judged:
        with create_temp_directory(run_directory) as trial_directory:
            candidate = write_bundle(manifest, files, trial_directory)
            predictions = classify_crops(InsectCounter(candidate), judged)
        manifest = manifest.model_copy(update={"errors": _estimate_error_rates(candidate, predictions)})
        report = _compare_models(initial, candidate, predictions, train_records)
    bundle = write_bundle(manifest, files, output_directory)
    card = render_model_card(run, run_directory, bundle, [f"It is a fine-tune of {initial.id}.", *report])
    (output_directory / MODEL_CARD_FILE).write_text(card, "utf-8", "backslashreplace")
    return bundle, report


def _list_learned_fingerprints(initial: Bundle, train_records: Sequence[ImageRecord]) -> list[str]:
    """Return the reviews that no evaluation may use: the training crops, and those that `initial` learned."""
    fingerprints = load_learned_fingerprints(initial)
    for record in train_records:
        if record.is_crop:
            # An insect's id is "STATION/SWEEP:INDEX".
            ref = record.tags[INSECT_TAG].partition("/")[2]
            fingerprints.add(compute_insect_fingerprint(ref, get_crop_label(record, initial.metadata)))
    return sorted(fingerprints)


def _drop_int8_variants(graph: CropClassifierGraph) -> CropClassifierGraph:
    """Return `graph` in FP16 for every GPU runtime, since crops are too few to validate quantization on."""
    variants = {
        runtime: get_variant_file(graph, "tensorrt-fp16") if runtime.startswith("tensorrt") else graph.file
        for runtime in graph.variants
    }
    return graph.model_copy(update={"variants": variants})


def _export_first_stage(
    run: TrainingRun, run_directory: Path, initial: Bundle, crops: Sequence[TrainingCrop]
) -> dict[str, bytes]:
    manifest = get_counter_manifest(run)
    graph = manifest.crop_classifier
    assert graph
    network = create_network(run, CROP_CLASSIFIER_ROLE, pretrained=False).eval()
    Checkpoint(run_directory, CROP_CLASSIFIER_ROLE).load_final_weights(network)
    model = replace_graph_weights(network, initial, CROP_CLASSIFIER_ROLE)
    batch = ReviewedCropSampler(crops, manifest, graph).sample_batch(
        CHECKED_CROP_COUNT, np.random.default_rng(0)
    )
    check_against_torch(network, model.SerializeToString(), [batch])
    return {
        graph.file: model.SerializeToString(),
        graph.head_file: extract_head(network).to_bytes(),
        get_variant_file(graph, "tensorrt-fp16"): convert_to_tensorrt_fp16(model, []).SerializeToString(),
    }


def _fit_second_stage_head(initial: Bundle, manifest: CounterManifest, crops: Sequence[TrainingCrop]) -> Head:
    """The network itself is kept, since the verifier depends on its embedding."""
    selected = [
        crop
        for label in manifest.label_names
        for crop in select_evenly(
            [crop for crop in crops if crop.label == label], MAX_SECOND_STAGE_CROPS_PER_LABEL
        )
    ]
    embeddings = CropEmbeddings(initial, [crop.crop for crop in selected], False, get_default_thread_count())
    targets = np.array([manifest.label_names.index(crop.label) for crop in selected])
    return embeddings.fit_heads(manifest.labels, targets, np.arange(len(selected)))[1]


def _estimate_error_rates(candidate: Bundle, predictions: Mapping[ImageRecord, str]) -> ErrorRates:
    labels = candidate.manifest.label_names
    pairs = [(get_crop_label(record, candidate.metadata), label) for record, label in predictions.items()]
    indices = np.array(
        [[labels.index(label) for label in pair] for pair in pairs if pair[0] in labels], np.intp
    )
    confusion = compute_confusion(labels, *indices.reshape(-1, 2).T)
    return estimate_site_error_rates(candidate.metadata, [confusion])


def _compare_models(
    initial: Bundle,
    candidate: Bundle,
    predictions: Mapping[ImageRecord, str],
    train_records: Sequence[ImageRecord],
) -> list[ReportSection]:
    """Return a table for the held-out stations, one for the held-out nights, and the verdict."""
    records = list(predictions)
    metadata = candidate.metadata
    predictions_by_model = {
        initial.id: classify_crops(InsectCounter(initial), records),
        "fine-tuned": predictions,
    }
    trained_stations = {record.tags.get(STATION_TAG) for record in train_records}
    new_stations = sorted({record.tags[STATION_TAG] for record in records} - trained_stations)
    subsets = {
        f"Held-out stations ({format_items(new_stations)})": [
            record for record in records if record.tags[STATION_TAG] not in trained_stations
        ],
        "Held-out nights": [record for record in records if record.tags[STATION_TAG] in trained_stations],
    }
    sections: list[ReportSection] = [
        build_crop_table(title, subset, predictions_by_model, metadata)
        for title, subset in subsets.items()
        if subset
    ]
    error_count_before, error_count_after = (
        sum(label != get_crop_label(record, metadata) for record, label in model_predictions.items())
        for model_predictions in predictions_by_model.values()
    )
    verdict = (
        f"Of {len(records)} held-out crops, it mislabels {error_count_after}, "
        f"and {initial.id} mislabels {error_count_before}."
    )
    if error_count_after >= error_count_before:
        verdict += " It is no better: keep the present model, and review more insects."
    return [*sections, verdict]
