"""`starter`, which builds the bundle that ships with trapd."""

from pathlib import Path
from typing import Annotated

import typer

from trapd_training.cli import options
from trapd_training.starter.pipeline import create_request, train_starter

FOLD_COUNT = 3


def build_starter(
    data_directory: Annotated[
        Path,
        typer.Option("--data", metavar="DIR", help="The directory that contains the starter's data sets."),
    ],
    output_directory: Annotated[
        Path, typer.Option("--out", metavar="DIR", help="The bundle's directory.")
    ] = Path("runs/starter/bundle"),
    run_directory: Annotated[
        Path,
        typer.Option(
            "--run", metavar="DIR", help="The run directory. Training resumes from its checkpoints."
        ),
    ] = Path("runs/starter"),
    step_count: Annotated[
        int | None,
        typer.Option("--steps", min=1, help="Override each network's step count, for a short trial."),
    ] = None,
    pretrained: options.Pretrained = True,
    initial_bundle: options.InitialBundle = None,
    use_folds: Annotated[
        bool, typer.Option("--folds/--no-folds", help="Also cross-validate species on the train split.")
    ] = True,
) -> None:
    request = create_request(data_directory, step_count, pretrained, initial_bundle)
    train_starter(request, data_directory, run_directory, output_directory, FOLD_COUNT if use_folds else 0)
    print(f"Wrote {output_directory}")
