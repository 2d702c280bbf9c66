"""Trains and scores each row of docs/train/methods.md with `trapd-train`. It skips rows that have results.

python benchmarks/methods.py DATA OUT [--jobs N] [PATTERN...]
"""

import argparse
import fnmatch
import json
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

# Dataset arguments.
TRAPS = "{data}/planthoppers {data}/bycatch"
TRAPS_EVALUATION = "{data}/planthoppers {data}/mixed-plates"
CARDS = "{data}/sticky-cards --pests insect --pest-group pest"
PESTS = "{data}/rice-pests"
PEST_FOLDS = "{data}/rice-pests --folds 5"
DISEASES = "{data}/leaf-diseases --column disease --column severity"
LESIONS = "{data}/leaf-lesions --mask-labels background,leaf,lesion"

# Recipe names.
SSDS = ("ssd", "ssd-no-dictionary", "ssd-plain")
FASTER_RCNNS = (
    "faster-rcnn",
    "faster-rcnn-stock-anchors",
    "faster-rcnn-two-scales",
    "faster-rcnn-no-augmentation",
)
DVGGS = ("dvgg-16", "dvgg-16-plain", "dvgg-16-no-augmentation", "vgg-16")
RESNETS = ("resnet-50", "resnet-18")
RES2NETS = ("res2net-4", "res2net-6", "res2net-8")
SEGMENTERS = ("atrous-resnet", "deeplabv3plus", "linknet")

SEEDS = (0, 1)
PRINTED_TABLES = ("Counting", "Kinds of insect", "Naming", "Aspects", "Segmenting")


class Experiment(NamedTuple):
    # None evaluates the starter.
    fit_options: str | None
    # An empty string evaluates on the run's validation split. None reports the cross-validation of `fit`.
    evaluate_options: str | None = ""


def list_experiments() -> dict[str, Experiment]:
    experiments = {}
    for recipe in (*RES2NETS, *RESNETS):
        experiments[f"{recipe}.folds"] = Experiment(f"{PEST_FOLDS} --recipe {recipe} --no-pretrained", None)
    for recipe in DVGGS:
        experiments[f"{recipe}.folds"] = Experiment(f"{PEST_FOLDS} --recipe {recipe}", None)
    for recipe in RESNETS:
        experiments[f"{recipe}.imagenet.folds"] = Experiment(f"{PEST_FOLDS} --recipe {recipe}", None)

    for recipe in ("classifier", "classifier-large", *DVGGS, "dvgg-16-paper"):
        experiments[f"{recipe}.pests"] = Experiment(f"{PESTS} --recipe {recipe}")
    for recipe in RESNETS:
        experiments[f"{recipe}.imagenet.pests"] = Experiment(f"{PESTS} --recipe {recipe}")
    for recipe in (*RES2NETS, *RESNETS, "res2net-paper"):
        experiments[f"{recipe}.pests"] = Experiment(f"{PESTS} --recipe {recipe} --no-pretrained")

    for recipe in ("seven-layer", "seven-layer-paper", "classifier"):
        experiments[f"{recipe}.diseases"] = Experiment(f"{DISEASES} --recipe {recipe}")
    for recipe, seed in product(SEGMENTERS, SEEDS):
        experiments[f"{recipe}.lesions.{seed}"] = Experiment(f"{LESIONS} --recipe {recipe} --seed {seed}")

    for recipe, seed in product(("counter", *FASTER_RCNNS, *SSDS), SEEDS):
        fit_options = f"{TRAPS} --recipe {recipe} --seed {seed}"
        experiments[f"{recipe}.traps.{seed}"] = Experiment(fit_options, TRAPS_EVALUATION)
    for recipe, seed in product(FASTER_RCNNS, SEEDS):
        experiments[f"{recipe}.cards.{seed}"] = Experiment(f"{CARDS} --recipe {recipe} --seed {seed}")
    experiments["counter.cards.0"] = Experiment(CARDS)
    experiments["starter.traps"] = Experiment(None, TRAPS_EVALUATION)
    experiments["starter.cards"] = Experiment(None, "{data}/sticky-cards")
    return experiments


def run_experiment(name: str, experiment: Experiment, data_directory: Path, output_directory: Path) -> Path:
    """Return the path of the experiment's result: a JSON list of reports. Run it if the file is missing."""
    result_path = output_directory / f"{name}.json"
    if result_path.exists():
        return result_path

    def run_trapd_train(arguments: Sequence[str], options: str) -> str:
        command = [sys.executable, "-m", "trapd_training", *arguments, "--json"]
        command += [option.format(data=data_directory) for option in options.split()]
        with (output_directory / f"{name}.log").open("a") as log_file:
            return subprocess.check_output(command, stderr=log_file, text=True)

    model = "starter"
    if experiment.fit_options is not None:
        model = str(output_directory / name)
        report = run_trapd_train(["fit", "--out", model], experiment.fit_options)
    if experiment.evaluate_options is not None:
        html_path = output_directory / f"{name}.html"
        report = run_trapd_train(["evaluate", model, "--out", str(html_path)], experiment.evaluate_options)
    result_path.write_text(json.dumps([json.loads(report)]))
    return result_path


def format_metrics(metrics: dict[str, Any]) -> str:
    """Return the metrics that are neither zero nor empty, on one line."""
    return ", ".join(
        f"{name} {value:.3f}" if isinstance(value, float) else f"{name} {value}"
        for name, value in metrics.items()
        if value
    )


def print_result(name: str, result_path: Path) -> None:
    for report, table_title in product(json.loads(result_path.read_text()), PRINTED_TABLES):
        for row_title, metrics in report.get(table_title, {}).items():
            print(f"{name}, {row_title}: {format_metrics(metrics)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("patterns", nargs="*", default=["*"], help="glob patterns of experiment names")
    parser.add_argument("--jobs", type=int, default=1)
    arguments = parser.parse_intermixed_args()
    arguments.output_directory.mkdir(parents=True, exist_ok=True)
    experiments = list_experiments()
    selected = {
        name: experiments[name]
        for pattern in arguments.patterns
        for name in fnmatch.filter(experiments, pattern)
    }
    directories = (arguments.data_directory, arguments.output_directory)
    with ThreadPoolExecutor(arguments.jobs) as executor:
        futures = {
            name: executor.submit(run_experiment, name, experiment, *directories)
            for name, experiment in selected.items()
        }
    for name, future in futures.items():
        print_result(name, future.result())


if __name__ == "__main__":
    main()
