"""`inspect` and `anchors`, which analyze labeled images."""

from pathlib import Path
from typing import Annotated

import typer

from trapd.errors import TrapdError
from trapd_training.cli import options
from trapd_training.datasets.loader import load_dataset
from trapd_training.datasets.splits import split_dataset
from trapd_training.inspection import inspect_dataset
from trapd_training.recipes import DetectorRecipe, load_recipe
from trapd_training.report import print_sections, publish_report
from trapd_training.tasks.anchors import build_anchor_table


def inspect_data(
    paths: options.DataPaths,
    report_path: options.ReportPath = Path("inspection.html"),
    negative_directories: options.NegativeDirectories = None,
    px_per_mm: options.PxPerMm = None,
    label_columns: options.LabelColumns = None,
    mask_labels: options.MaskLabels = "",
    tags_path: options.TagsPath = None,
    group_by: options.GroupBy = None,
    validation_fraction: options.ValidationFraction = options.DEFAULT_VALIDATION_FRACTION,
    seed: options.Seed = 0,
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
    title = ", ".join(path.name for path in spec.paths)
    publish_report(title, inspect_dataset(dataset, split_dataset(dataset, spec)), report_path)


def compare_anchors(
    paths: options.DataPaths,
    px_per_mm: options.PxPerMm = None,
    ratio_count: Annotated[
        int, typer.Option("--count", min=1, max=20, help="The number of aspect ratios.")
    ] = 3,
    recipe_name: Annotated[
        str,
        typer.Option("--recipe", metavar="NAME", help="The detector recipe that sets the sizes and scale."),
    ] = "faster-rcnn",
    seed: options.Seed = 0,
) -> None:
    recipe = load_recipe(recipe_name)
    if not isinstance(recipe, DetectorRecipe):
        raise TrapdError(
            f"--recipe {recipe_name} has no anchors. Use a detector, such as faster-rcnn or ssd."
        )
    splits = options.load_box_splits(options.build_dataset_spec(paths, px_per_mm=px_per_mm, seed=seed))
    print_sections([build_anchor_table(splits["train"], recipe, ratio_count)])
