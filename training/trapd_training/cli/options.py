"""Arguments and options that several commands share."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from trapd.cli.options import validate_scale
from trapd.errors import TrapdError
from trapd_training.datasets.loader import load_dataset
from trapd_training.datasets.schema import DatasetSpec, ImageRecord, Split
from trapd_training.datasets.splits import split_dataset

DEFAULT_VALIDATION_FRACTION = 0.2


def validate_positive(value: float | None) -> float | None:
    if value is not None and not 0 < value < math.inf:
        raise typer.BadParameter(f"expected a finite number above 0, got {value:g}")
    return value


def _validate_fraction(value: float) -> float:
    if not 0 <= value < 1:
        raise typer.BadParameter(f"expected a fraction from 0 to below 1, such as 0.2; got {value:g}")
    return value


def _clear_default(context: typer.Context, parameter: typer.CallbackParam, value: str) -> str:
    """Return an empty string unless the user typed the option."""
    source = context.get_parameter_source(parameter.name or "")
    return "" if source and source.name == "DEFAULT" else value.strip()


DataPaths = Annotated[list[Path], typer.Argument(metavar="DATA", help="Directories of labeled images.")]
NegativeDirectories = Annotated[
    list[Path] | None,
    typer.Option("--others", metavar="DIR", help="Unlabeled images that show other insects and no pest."),
]
PxPerMm = Annotated[
    float | None,
    typer.Option("--px-per-mm", callback=validate_scale, help="The images' scale, in pixels per millimeter."),
]
LabelColumns = Annotated[
    list[str] | None,
    typer.Option(
        "--column", metavar="NAME", help="The table column that has the labels. Repeat to join several."
    ),
]
MaskLabels = Annotated[
    str, typer.Option("--mask-labels", metavar="A,B,C", help="The masks' labels, the background first.")
]
TagsPath = Annotated[
    Path | None, typer.Option("--tags", metavar="FILE", help="A table of images and their tags.")
]
GroupBy = Annotated[
    str | None,
    typer.Option(
        "--group-by", metavar="TAG", help="Keep images with the same value of this tag in one split."
    ),
]
ValidationFraction = Annotated[
    float,
    typer.Option(
        "--val-share",
        callback=_validate_fraction,
        help="The fraction of images used for validation, if the data defines no val split.",
    ),
]
Seed = Annotated[
    int, typer.Option("--seed", min=0, max=2**31, help="The random seed for the split and all sampling.")
]
PestLabels = Annotated[
    list[str] | None,
    typer.Option(
        "--pests",
        metavar="A,B",
        help="The labels that are pests, or `all`. Repeat it as GROUP=A,B for several totals.",
    ),
]
PestGroup = Annotated[
    str,
    typer.Option(
        "--pest-group",
        metavar="NAME",
        callback=_clear_default,
        help="The total of the labels after --pests. Without it, a pest that is not named like a "
        "planthopper is kept out of the planthoppers' total, if the data has any.",
    ),
]
LabelTablePath = Annotated[
    Path | None,
    typer.Option(
        "--label-table",
        metavar="FILE",
        help="A table with the columns label, group, chinese_name and scientific_name.",
    ),
]
Pretrained = Annotated[
    bool, typer.Option("--pretrained/--no-pretrained", help="Start from pretrained or from random weights.")
]
InitialBundle = Annotated[
    Path | None,
    typer.Option(
        "--from", metavar="DIR", help="The bundle that a counter starts from. Default: the starter."
    ),
]
ReportPath = Annotated[Path, typer.Option("--out", metavar="FILE", help="The HTML report to write.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the tables as JSON.")]


def parse_names(values: Sequence[str] | None) -> tuple[str, ...]:
    """Split each value at ASCII and full-width commas."""
    names = (name.strip() for value in values or () for name in re.split("[,\uff0c]", value))
    return tuple(name for name in names if name)


def parse_pests(values: Sequence[str] | None) -> tuple[str, ...]:
    """Split each value into labels. A `GROUP=` applies to the labels after it in the same value."""
    pests = []
    for value in values or ():
        prefix = ""
        for item in parse_names([value]):
            *group, name = re.split(r"\s*[=\uff1d]\s*", item, maxsplit=1)
            prefix = f"{group[0]}=" if group else prefix
            pests.append(prefix + name)
    return tuple(pests)


def build_dataset_spec(
    paths: Sequence[Path],
    *,
    px_per_mm: float | None,
    negative_directories: Sequence[Path] | None = None,
    label_columns: Sequence[str] | None = None,
    mask_labels: str = "",
    tags_path: Path | None = None,
    group_by: str | None = None,
    validation_fraction: float = DEFAULT_VALIDATION_FRACTION,
    seed: int = 0,
) -> DatasetSpec:
    return DatasetSpec(
        paths=tuple(paths),
        negative_directories=tuple(negative_directories or ()),
        px_per_mm=px_per_mm,
        label_columns=tuple(label_columns or ()),
        mask_labels=parse_names([mask_labels]),
        tags_path=tags_path,
        group_by=group_by,
        validation_fraction=validation_fraction,
        seed=seed,
    )


def load_box_splits(spec: DatasetSpec) -> dict[Split, list[ImageRecord]]:
    """Load and split a data set whose training images must have boxes."""
    splits = split_dataset(load_dataset(spec), spec)
    if not any(len(record.boxes_px) for record in splits["train"]):
        raise TrapdError("The training images have no boxes.")
    return splits
