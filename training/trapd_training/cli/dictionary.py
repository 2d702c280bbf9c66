"""`dictionary`, which runs the sparse-coding experiment."""

from pathlib import Path
from typing import Annotated

import typer

from trapd.errors import TrapdError
from trapd.vision.counter import InsectCounter
from trapd_training.cli import options
from trapd_training.experiments.sparse_coding import PestCounter, run_experiment
from trapd_training.model_loader import load_model
from trapd_training.report import publish_report
from trapd_training.runs import list_pest_labels
from trapd_training.tasks.label_groups import assign_label_groups


def run_dictionary_experiment(
    paths: options.DataPaths,
    model_paths: Annotated[
        list[Path] | None,
        typer.Option("--model", metavar="DIR", help="A run, a bundle or `starter`, to compare with."),
    ] = None,
    report_path: options.ReportPath = Path("dictionary.html"),
    negative_directories: options.NegativeDirectories = None,
    px_per_mm: options.PxPerMm = None,
    pest_labels: options.PestLabels = None,
    seed: options.Seed = 0,
    as_json: options.AsJson = False,
) -> None:
    spec = options.build_dataset_spec(
        paths, px_per_mm=px_per_mm, negative_directories=negative_directories, seed=seed
    )
    splits = options.load_box_splits(spec)
    names = sorted({label for record in splits["train"] + splits["val"] for label in record.labels})
    labels = assign_label_groups(names, options.parse_pests(pest_labels), "pest")
    counters = {str(path): _load_counter(path) for path in model_paths or ()}
    sections = run_experiment(splits["train"], splits["val"], list_pest_labels(labels), counters, seed)
    publish_report("The dictionary", sections, report_path, as_json)


def _load_counter(path: Path) -> PestCounter:
    model = load_model(path)
    manifest = model.bundle.manifest
    if manifest.kind != "counter":
        raise TrapdError(f"--model {path} is a {manifest.kind}; expected a counter.")
    return PestCounter(InsectCounter(model.bundle, model.runtime), list_pest_labels(manifest.labels))
