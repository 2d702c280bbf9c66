"""The commands of `trapd-train`. A command's module is imported only when it is invoked."""

from importlib.util import find_spec

from trapd.cli.lazy_group import LazyCommand, create_lazy_app
from trapd.cli.output import run_app, start_logging
from trapd.errors import TrapdError

REQUIRED_MODULES = ("torch", "timm", "onnxscript", "faster_coco_eval")


def check_train_extra() -> None:
    for name in REQUIRED_MODULES:
        if not find_spec(name):
            raise TrapdError(f"Training needs the module {name}. Install trapd with its [train] extra.")


def _define_command(name: str, target: str, help_text: str) -> LazyCommand:
    return LazyCommand(name, f"trapd_training.cli.{target}", help_text, before_import=check_train_extra)


COMMANDS = (
    _define_command(
        "inspect",
        "data:inspect_data",
        "Summarize labeled images: counts, sizes, annotation errors, duplicates and a contact sheet.",
    ),
    _define_command(
        "fit", "train:fit_model", "Train a model. Repeat the command to resume an interrupted run."
    ),
    _define_command(
        "evaluate",
        "evaluate:evaluate_on_data",
        "Evaluate a model on labeled images, and show its worst errors.",
    ),
    _define_command(
        "export", "model:export_bundle", "Export a run as a bundle, check it against torch, and evaluate it."
    ),
    _define_command("recipes", "train:show_recipes", "List the recipes, or the settings of one."),
    _define_command(
        "anchors",
        "data:compare_anchors",
        "Cluster the training boxes' aspect ratios into anchors, and compare them with the stock anchors.",
    ),
    _define_command(
        "dictionary",
        "dictionary:run_dictionary_experiment",
        "Learn the sparse dictionary, and compare it with baselines on whole and truncated insects.",
    ),
    _define_command("features", "model:draw_feature_maps", "Draw a classifier's feature maps for an image."),
    _define_command(
        "starter", "starter:build_starter", "Train the starter bundle, evaluate it, and write its model card."
    ),
)
app = create_lazy_app(COMMANDS, "Train models for trapd: inspect your images, fit, evaluate, export.")


@app.callback()
def configure_logging() -> None:
    start_logging("trapd_training")


def main() -> None:
    run_app(app)
