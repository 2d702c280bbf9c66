"""`export` and `features`, which load a finished run into torch."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from trapd.bundles.bundle import COMMAND_BY_KIND, AnyBundle
from trapd.errors import TrapdError
from trapd.vision.image_io import read_image
from trapd_training.cli import options
from trapd_training.export.bundle_builder import export_run
from trapd_training.export.fine_tuned_bundle import export_fine_tuned_run
from trapd_training.feature_maps import render_feature_maps
from trapd_training.recipes import ClassifierRecipe, FineTuneRecipe
from trapd_training.report import Table, print_sections, publish_report
from trapd_training.runs import BUNDLE_DIRECTORY, TrainingRun
from trapd_training.tasks.registry import load_networks

RunDirectory = Annotated[Path, typer.Argument(metavar="RUN", help="The directory of a finished `fit`.")]


def export_bundle(
    run_directory: RunDirectory,
    output_directory: Annotated[
        Path | None, typer.Option("--out", metavar="DIR", help="The bundle's directory. Default: RUN/bundle.")
    ] = None,
) -> None:
    run = TrainingRun.load(run_directory)
    output_directory = output_directory or run_directory / BUNDLE_DIRECTORY
    if isinstance(run.request.recipe, FineTuneRecipe):
        fine_tuned, comparison = export_fine_tuned_run(run, run_directory, output_directory)
        print_sections(comparison)
        _print_usage(fine_tuned)
        return
    bundle, report = export_run(run, load_networks(run, run_directory), run_directory, output_directory)
    # The model card has the whole report.
    summary = next((section for section in report if isinstance(section, Table)), report[0])
    print_sections([summary])
    _print_usage(bundle)


def draw_feature_maps(
    run_directory: RunDirectory,
    image_path: Annotated[Path, typer.Argument(metavar="IMAGE", help="The image to run the classifier on.")],
    report_path: options.ReportPath = Path("features.html"),
) -> None:
    run = TrainingRun.load(run_directory)
    recipe = run.request.recipe
    if not isinstance(recipe, ClassifierRecipe):
        raise TrapdError(f"{run_directory} is the run of a {recipe.task}; feature maps need a classifier.")
    (role,) = run.trained_roles
    network = load_networks(run, run_directory)[role]
    galleries = render_feature_maps(network, read_image(image_path), recipe.size_px)
    publish_report(f"{run.manifest.name}: {image_path.name}", galleries, report_path)


def _print_usage(bundle: AnyBundle) -> None:
    manifest = bundle.manifest
    directory = shlex.quote(str(bundle.directory))
    command = f"{COMMAND_BY_KIND[manifest.kind]} --model {directory} IMAGES"
    print(f"\nWrote {bundle.id}, for {', '.join(manifest.runtimes)}. Use it with:")
    if manifest.kind == "counter":
        print(f"  {command} --px-per-mm N")
        print(f"  trapd model install {directory}")
        print(f"  trapd fleet deploy {directory}")
    else:
        print(f"  {command}")
