"""`evaluate`, which measures a model on labeled images."""

from pathlib import Path
from typing import Annotated

import typer

from trapd.errors import TrapdError
from trapd_training.cli import options
from trapd_training.evaluation.runner import (
    SplitSelection,
    evaluate_model,
    load_evaluation_dataset,
    select_records,
)
from trapd_training.model_loader import STARTER_NAME, load_model
from trapd_training.report import publish_report


def evaluate_on_data(
    model_path: Annotated[Path, typer.Argument(metavar="MODEL", help="A run, a bundle, or `starter`.")],
    paths: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[DATA]...", help="Directories of labeled images. Default: those of the run."),
    ] = None,
    split: Annotated[
        SplitSelection | None, typer.Option("--split", help="The split to evaluate. Default: val.")
    ] = None,
    tag: Annotated[
        str, typer.Option("--by", metavar="TAG", help="Report each value of this tag separately.")
    ] = "set",
    frame_mm: Annotated[
        float | None,
        typer.Option(
            "--frames",
            min=5,
            callback=options.validate_positive,
            metavar="MM",
            help="Cut each plate into frames of this width.",
        ),
    ] = None,
    report_path: options.ReportPath = Path("evaluation.html"),
    as_json: options.AsJson = False,
    negative_directories: options.NegativeDirectories = None,
    px_per_mm: options.PxPerMm = None,
    label_columns: options.LabelColumns = None,
    mask_labels: options.MaskLabels = "",
    tags_path: options.TagsPath = None,
) -> None:
    model = load_model(model_path)
    run = model.run
    if not paths and not run:
        raise TrapdError(f"DATA is required, since {model_path} has no run to take its images from.")
    spec = options.build_dataset_spec(
        paths or [model_path],
        px_per_mm=px_per_mm,
        negative_directories=negative_directories,
        label_columns=label_columns,
        mask_labels=mask_labels,
        tags_path=tags_path,
    )
    run_spec = run.request.dataset_spec if run else None
    if run_spec and not paths:
        # Use the run's data, with any options from the command line.
        overrides = {name: value for name, value in spec if value and name != "paths"}
        spec = run_spec.model_copy(update=overrides)
    dataset = load_evaluation_dataset(model.bundle.manifest, spec, run_spec)
    if run:
        records, notes = select_records(dataset, split, run.train_paths, run.validation_paths)
    else:
        records, notes = select_records(dataset, split)
        if str(model_path) != STARTER_NAME:
            notes.append(
                "This bundle is not in its run directory, so its training images cannot be excluded."
            )
    sections = evaluate_model(model.bundle, model.runtime, records, tag, frame_mm)
    preamble = [*dataset.warnings, *notes, f"Runtime: {model.runtime.name}."]
    publish_report(model.bundle.id, [*preamble, *sections], report_path, as_json)
