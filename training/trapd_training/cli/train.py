"""`fit`, which trains a model, and `recipes`, which lists the ways to."""

import logging
import math
import re
import shlex
from pathlib import Path
from typing import Annotated

import typer

from trapd_training.cli import options
from trapd_training.datasets.loader import load_dataset
from trapd_training.datasets.reviews import collect_taxonomy
from trapd_training.datasets.schema import Dataset
from trapd_training.datasets.splits import split_dataset
from trapd_training.recipes import (
    DEFAULT_RECIPE_BY_DATASET_KIND,
    FINE_TUNE_RECIPE,
    FineTuneRecipe,
    list_recipes,
    load_recipe,
)
from trapd_training.report import publish_report
from trapd_training.runs import TrainingRequest
from trapd_training.tasks.label_table import read_label_table

log = logging.getLogger(__name__)
MAX_MODEL_NAME_LENGTH = 40


def fit_model(
    paths: options.DataPaths,
    recipe_name: Annotated[
        str | None,
        typer.Option("--recipe", metavar="NAME", help="The recipe. Default: one that suits the data."),
    ] = None,
    overrides: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a setting of the recipe.")
    ] = None,
    # Not --run or --start, which torchrun would parse as abbreviations of its own options.
    run_directory: Annotated[
        Path | None, typer.Option("--out", metavar="DIR", help="The run directory. Default: runs/RECIPE.")
    ] = None,
    time_limit_min: Annotated[
        float | None,
        typer.Option(
            "--minutes", callback=options.validate_positive, help="Compress the schedule to this time limit."
        ),
    ] = None,
    pretrained: options.Pretrained = True,
    initial_bundle: options.InitialBundle = None,
    pest_labels: options.PestLabels = None,
    pest_group: options.PestGroup = "planthopper",
    label_table_path: options.LabelTablePath = None,
    fold_count: Annotated[
        int | None, typer.Option("--folds", min=2, help="Cross-validate with this many folds, one run each.")
    ] = None,
    negative_directories: options.NegativeDirectories = None,
    px_per_mm: options.PxPerMm = None,
    label_columns: options.LabelColumns = None,
    mask_labels: options.MaskLabels = "",
    tags_path: options.TagsPath = None,
    group_by: options.GroupBy = None,
    validation_fraction: options.ValidationFraction = options.DEFAULT_VALIDATION_FRACTION,
    seed: options.Seed = 0,
    as_json: Annotated[bool, typer.Option("--json", help="Print the tables of --folds as JSON.")] = False,
) -> None:
    spec = options.build_dataset_spec(
        paths,
        px_per_mm=px_per_mm,
        negative_directories=negative_directories,
        label_columns=label_columns,
        mask_labels=mask_labels,
        tags_path=tags_path,
        group_by=group_by,
        validation_fraction=validation_fraction,
        seed=seed,
    )
    dataset = load_dataset(spec)
    for warning in dataset.warnings:
        log.warning("%s", warning)
    recipe_name = recipe_name or _select_default_recipe(dataset, initial_bundle)
    run_directory = run_directory or Path("runs", recipe_name)
    request = TrainingRequest(
        name=_derive_model_name(run_directory),
        recipe_name=recipe_name,
        recipe=load_recipe(recipe_name, overrides or ()),
        dataset_spec=spec,
        pretrained=pretrained,
        initial_bundle=initial_bundle,
        pest_labels=options.parse_pests(pest_labels),
        pest_group=pest_group,
        taxonomy={**collect_taxonomy(dataset.records), **read_label_table(label_table_path)},
    )
    time_limit_s = 60 * time_limit_min if time_limit_min else math.inf
    _run_training(request, dataset, run_directory, time_limit_s, fold_count, as_json)


def show_recipes(
    name: Annotated[
        str | None, typer.Argument(metavar="[NAME]", help="The recipe whose settings to show.")
    ] = None,
) -> None:
    rows = load_recipe(name).model_dump(mode="json", exclude_none=True) if name else list_recipes()
    key_width = max(map(len, rows))
    for key, value in rows.items():
        print(f"{key:{key_width}}  {value}")


def _select_default_recipe(dataset: Dataset, initial_bundle: Path | None) -> str:
    crop_count = sum(record.is_crop for record in dataset.records)
    if crop_count and (initial_bundle or crop_count == len(dataset.records)):
        return FINE_TUNE_RECIPE
    return DEFAULT_RECIPE_BY_DATASET_KIND[dataset.kind]


def _derive_model_name(run_directory: Path) -> str:
    name = re.sub(r"[^\w-]+", "-", run_directory.resolve().name)
    return name[:MAX_MODEL_NAME_LENGTH].strip("-") or "model"


def _run_training(
    request: TrainingRequest,
    dataset: Dataset,
    run_directory: Path,
    time_limit_s: float,
    fold_count: int | None,
    as_json: bool,
) -> None:
    # These import torch, which would delay `recipes`, `fit --help` and argument errors by seconds.
    from trapd_training.engine.distributed import join_torchrun_group
    from trapd_training.pipeline import cross_validate, train_model

    with join_torchrun_group() as group:
        if fold_count:
            report = cross_validate(request, dataset, fold_count, run_directory, time_limit_s)
            if report:
                title = f"{request.name} in {fold_count} folds"
                publish_report(title, report, run_directory / "folds.html", as_json)
            return
        splits = split_dataset(dataset, request.dataset_spec)
        train_model(request, dataset, splits["train"], splits["val"], run_directory, time_limit_s)
    if group.is_primary and isinstance(request.recipe, FineTuneRecipe):
        from trapd_training.cli.model import export_bundle

        export_bundle(run_directory)
    elif group.is_primary:
        next_command = f"trapd-train export {shlex.quote(str(run_directory))}"
        print(f"Trained {run_directory}, which contains the loss curves. Next: {next_command}")
