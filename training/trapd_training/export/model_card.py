"""Renders the model card of a bundle that was trained on a user's images."""

from collections.abc import Sequence
from pathlib import Path

from trapd.bundles.bundle import COMMAND_BY_KIND, AnyBundle
from trapd_training.engine.checkpoints import Checkpoint
from trapd_training.report import ReportSection, Table, format_markdown
from trapd_training.runs import TrainingRun

_WEIGHT_SOURCE_TEXTS = {
    "random": "random weights",
    "bundle": "an earlier bundle",
    "imagenet": "published weights, where the network has any",
}


def render_model_card(
    run: TrainingRun, run_directory: Path, bundle: AnyBundle, evaluation: Sequence[ReportSection]
) -> str:
    request = run.request
    manifest = bundle.manifest
    dataset_names = ", ".join(path.name for path in request.dataset_spec.paths)
    setting_rows = [(key, str(value)) for key, value in request.recipe.model_dump().items()]
    sections = [
        f"A {manifest.kind} for `{COMMAND_BY_KIND[manifest.kind]}`. "
        f"It runs on {', '.join(manifest.runtimes)}.",
        f"It was trained on {len(run.train_paths)} images of {dataset_names}, whose terms apply to it. "
        f"It started from {_WEIGHT_SOURCE_TEXTS[request.weight_source]}. "
        "The metrics are from validation images of the same source; "
        "expect worse under other lighting or with another camera.",
        *evaluation,
        _build_training_table(run, run_directory, bundle),
        Table(f"Recipe {request.recipe_name}", ["Setting", "Value"], setting_rows),
    ]
    return f"# {bundle.id}\n\n{format_markdown(sections)}"


def _build_training_table(run: TrainingRun, run_directory: Path, bundle: AnyBundle) -> Table:
    rows = []
    for role in run.trained_roles:
        progress = Checkpoint(run_directory, role).read_final_progress()
        size_mib = len(bundle.read_file(bundle.manifest.graphs[role].file)) / 2**20
        rows.append([role, progress.step, f"{progress.elapsed_s / 60:.1f}", f"{size_mib:.1f}"])
    return Table("Training", ["", "Steps", "Minutes", "MiB"], rows)
