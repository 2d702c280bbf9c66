"""`trapd count`, `trapd classify` and `trapd segment`"""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated

import typer

from trapd.bundles.bundle import open_bundle, open_bundle_as
from trapd.bundles.manifest import ClassifierManifest, RuntimeChoice, SegmenterManifest
from trapd.cli.coco_output import CocoOutput, prepare_coco_path
from trapd.cli.count_text import format_counts, list_name_lines
from trapd.cli.image_batch import ImageBatch
from trapd.cli.options import FastOption, ModelOption, get_user_engine_directory, validate_scale
from trapd.cli.output import print_error, start_logging
from trapd.core.detections import Detections, count_labels
from trapd.core.faults import Fault
from trapd.core.labels import select_custom_subjects
from trapd.core.records import ModelMetadata
from trapd.vision.drawing import draw_detections, draw_mask
from trapd.vision.evidence import find_image_warnings
from trapd.vision.image_classifier import ImageClassifier
from trapd.vision.runtime_selection import FailSafeCounter
from trapd.vision.runtimes.cpu import CpuRuntime
from trapd.vision.segmenter import measure_areas_px, segment_image

PathsArgument = Annotated[list[Path], typer.Argument(metavar="PATH", help="Images, or directories of them.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one line of JSON per image.")]
DrawOption = Annotated[
    Path | None, typer.Option("--draw", metavar="DIR", help="Write annotated images to this directory.")
]
CocoOption = Annotated[
    Path | None,
    typer.Option(
        "--coco", metavar="FILE", help="Write the boxes to this COCO file, to pre-label the images."
    ),
]
RequiredModelOption = Annotated[
    Path, typer.Option("--model", metavar="DIR", help="A bundle from `trapd-train export`.")
]


def count_insects(
    paths: PathsArgument,
    px_per_mm: Annotated[
        float, typer.Option("--px-per-mm", callback=validate_scale, help="Pixels per millimeter of plate.")
    ],
    as_json: JsonOption = False,
    output_directory: DrawOption = None,
    coco_path: CocoOption = None,
    model_directory: ModelOption = None,
    runtime: Annotated[
        RuntimeChoice, typer.Option("--runtime", metavar="NAME", help="The inference runtime.")
    ] = "auto",
    fast: FastOption = False,
) -> None:
    start_logging()
    counter = FailSafeCounter(open_bundle(model_directory), runtime, get_user_engine_directory(), fast=fast)
    model = counter.bundle.metadata
    coco = CocoOutput(prepare_coco_path(coco_path), paths, model, px_per_mm) if coco_path else None
    batch = ImageBatch(paths, output_directory)
    counts_by_image = []
    is_total_unreliable = False
    for path, image in batch.read_images():
        detections, evidence = counter.count_with_evidence(image, px_per_mm)
        warnings = find_image_warnings(image, detections, evidence)
        for warning in warnings:
            print_error(f"{path}: the count is unreliable. {warning.text}")
            is_total_unreliable = True
        counts = count_labels(detections.labels, counter.labels)
        counts_by_image.append(counts)
        if as_json:
            fields = _serialize_count(counts, detections, warnings, model)
            _print_json_line(path, counter.bundle.id, {"runtime": counter.runtime_name, **fields})
        else:
            _print_counts(str(path), counts, model, is_unreliable=bool(warnings))
        if output_directory:
            batch.write_annotated(path, draw_detections(image, detections, counter.labels))
        if coco:
            coco.add_image(path, image, detections, warnings)

    if counts_by_image and coco:
        coco.write_file()
    if counts_by_image and not as_json:
        if len(counts_by_image) > 1:
            totals = {label: sum(counts[label] for counts in counts_by_image) for label in counter.labels}
            _print_counts(f"Total of {len(counts_by_image)} images", totals, model, is_total_unreliable)
        for line in list_name_lines(model):
            print(line)
        print(f"Counted by {counter.bundle.id} on {counter.runtime_name}.")
    raise typer.Exit(batch.exit_status)


def classify_images(
    paths: PathsArgument,
    model_directory: RequiredModelOption,
    top_count: Annotated[int, typer.Option("--top", min=1, help="The number of labels to print.")] = 3,
    as_json: JsonOption = False,
) -> None:
    bundle = open_bundle_as(ClassifierManifest, model_directory)
    classifier = ImageClassifier(bundle, CpuRuntime(bundle, bundle.cpu_runtime))
    batch = ImageBatch(paths)
    for path, image in batch.read_images():
        probabilities = classifier.compute_probabilities(image)
        top_predictions = list(probabilities.items())[:top_count]
        attributes = classifier.predict_attributes(probabilities)
        if as_json:
            fields = {
                "labels": [_serialize_prediction(*prediction) for prediction in top_predictions],
                "aspects": {
                    name: _serialize_prediction(*prediction) for name, prediction in attributes.items()
                },
            }
            _print_json_line(path, bundle.id, fields)
        else:
            parts = [", ".join(f"{label} {score:.0%}" for label, score in top_predictions)]
            parts += [f"{name}: {value} {score:.0%}" for name, (value, score) in attributes.items()]
            print(f"{path}: {'; '.join(parts)}", flush=True)
    raise typer.Exit(batch.exit_status)


def segment_images(
    paths: PathsArgument,
    model_directory: RequiredModelOption,
    as_json: JsonOption = False,
    output_directory: DrawOption = None,
) -> None:
    bundle = open_bundle_as(SegmenterManifest, model_directory)
    graph = bundle.manifest.segmenter
    labels = bundle.manifest.label_names
    infer = CpuRuntime(bundle, bundle.cpu_runtime).load_graph(graph)
    batch = ImageBatch(paths, output_directory)
    for path, image in batch.read_images():
        mask = segment_image(image, graph, infer)
        areas_px = measure_areas_px(mask, labels)
        fractions = _compute_area_fractions(areas_px, labels, mask.size)
        if as_json:
            _print_json_line(path, bundle.id, {"areas_px": areas_px, "shares": fractions})
        else:
            parts = [
                f"{label} {fraction:.1%}" for label, fraction in fractions.items() if fraction is not None
            ]
            print(f"{path}: {', '.join(parts) or 'nothing but ' + labels[0]}", flush=True)
        if output_directory:
            batch.write_annotated(path, draw_mask(image, mask))
    raise typer.Exit(batch.exit_status)


def _compute_area_fractions(
    areas_px: Mapping[str, int], labels: Sequence[str], image_area_px: int
) -> dict[str, float | None]:
    """Return each foreground label's fraction of the foreground, or None if the foreground is empty.

    A single foreground label would always be 100% of it, so it is measured against the entire image.
    """
    background_label, *foreground_labels = labels
    total_px = image_area_px - areas_px[background_label] if len(foreground_labels) > 1 else image_area_px
    return {label: round(areas_px[label] / total_px, 5) if total_px else None for label in foreground_labels}


def _print_counts(heading: str, counts: Mapping[str, int], model: ModelMetadata, is_unreliable: bool) -> None:
    line = f"{heading}: {format_counts(counts, model)}"
    print(f"{line} (unreliable)" if is_unreliable else line, flush=True)


def _print_json_line(path: Path, model_id: str, fields: Mapping[str, object]) -> None:
    print(json.dumps({"image": str(path), "model": model_id, **fields}), flush=True)


def _serialize_count(
    counts: Mapping[str, int], detections: Detections, warnings: Sequence[Fault], model: ModelMetadata
) -> dict[str, object]:
    boxes_px = detections.boxes_px.round().astype(int).tolist()
    rows = zip(boxes_px, detections.labels, detections.scores.tolist(), strict=True)
    subjects = {name: info._asdict() for name, info in select_custom_subjects(model.taxonomy).items()}
    return {
        "counts": counts,
        "groups": model.sum_by_group(counts),
        **({"labels": subjects} if subjects else {}),
        "at_least": bool(warnings),
        "warnings": [{"code": warning.code.value, "text": warning.text} for warning in warnings],
        "insects": [{"box": box, "label": label, "score": round(score, 3)} for box, label, score in rows],
    }


def _serialize_prediction(label: str, score: float) -> dict[str, object]:
    return {"label": label, "score": round(score, 4)}
