"""The training pipeline: plans a run from labeled images, and trains its networks."""

import logging
import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from trapd.errors import TrapdError
from trapd.utils.filesystem import lock_directory
from trapd_training.datasets.schema import Dataset, ImageRecord
from trapd_training.datasets.splits import assign_folds
from trapd_training.engine.distributed import get_process_group, select_device
from trapd_training.engine.trainer import TrainingSpec, train_network
from trapd_training.evaluation.classification import (
    ClassPrediction,
    build_classification_report,
    predict_classes,
)
from trapd_training.model_loader import load_run_model
from trapd_training.recipes import DATASET_KINDS_BY_TASK
from trapd_training.report import ReportSection
from trapd_training.runs import TrainingRequest, TrainingRun, compute_label_digest
from trapd_training.tasks.base import TrainingData
from trapd_training.tasks.registry import get_task

log = logging.getLogger(__name__)
FOLD_TAG = "fold"


def train_model(
    request: TrainingRequest,
    dataset: Dataset,
    train_records: Sequence[ImageRecord],
    validation_records: Sequence[ImageRecord],
    run_directory: Path,
    time_limit_s: float = math.inf,
) -> None:
    """Train the networks of `request` in `run_directory`, or resume the run that is there."""
    run = plan_run(request, dataset, train_records, validation_records)
    with open_run_directory(run, run_directory):
        data = TrainingData(train_records, validation_records, cache_directory=run_directory)
        train_networks(
            get_task(dataset.kind, request.recipe).create_specs(run, data), run_directory, time_limit_s
        )


def cross_validate(
    request: TrainingRequest,
    dataset: Dataset,
    fold_count: int,
    directory: Path,
    time_limit_s: float = math.inf,
) -> list[ReportSection]:
    """Run k-fold cross-validation of a classifier, and return a report on the out-of-fold predictions.

    Test images are excluded. In every process but the primary, the result is empty.
    """
    if dataset.kind != "classes":
        raise TrapdError(f"--folds needs images with one label each; this data set has {dataset.kind}.")
    records = [record for record in dataset.records if record.split != "test"]
    folds = assign_folds(records, fold_count, request.dataset_spec)
    predictions: list[ClassPrediction] = []
    for fold_index in range(fold_count):
        fold_name = str(fold_index + 1)
        train_records = []
        validation_records = []
        for record, fold in zip(records, folds, strict=True):
            if fold == fold_index:
                validation_records.append(replace(record, tags={**record.tags, FOLD_TAG: fold_name}))
            else:
                train_records.append(record)
        run_directory = directory / f"fold-{fold_name}"
        train_model(
            request, dataset, train_records, validation_records, run_directory, time_limit_s / fold_count
        )
        if get_process_group().is_primary:
            model = load_run_model(run_directory)
            predictions += predict_classes(model.bundle, model.runtime, validation_records)
    return build_classification_report(predictions, FOLD_TAG) if predictions else []


def plan_run(
    request: TrainingRequest,
    dataset: Dataset,
    train_records: Sequence[ImageRecord],
    validation_records: Sequence[ImageRecord],
) -> TrainingRun:
    """Check that the recipe suits the data, and derive the bundle's manifest from both."""
    supported_kinds = DATASET_KINDS_BY_TASK[request.recipe.task]
    if dataset.kind not in supported_kinds:
        raise TrapdError(
            f"Recipe {request.recipe_name} trains on {' or '.join(supported_kinds)}; "
            f"this data set has {dataset.kind}."
        )
    if not train_records:
        raise TrapdError("The training split is empty: every image is assigned to validation or testing.")
    request, manifest = get_task(dataset.kind, request.recipe).plan_bundle(request, dataset, train_records)
    return TrainingRun(
        request=request,
        manifest=manifest,
        train_paths=tuple(record.path for record in train_records),
        validation_paths=tuple(record.path for record in validation_records),
        label_digest=compute_label_digest(train_records),
    )


@contextmanager
def open_run_directory(run: TrainingRun, run_directory: Path) -> Iterator[None]:
    """Lock `run_directory` and write its `run.json`. The primary process does so while the others wait."""
    group = get_process_group()
    with ExitStack() as stack:
        if group.is_primary:
            held_error = TrapdError(
                f"Another trapd-train is training in {run_directory}. Choose another --out."
            )
            stack.enter_context(lock_directory(run_directory, held_error))
            run.save_to_directory(run_directory)
        group.wait_at_barrier()
        _log_run(run)
        yield


def train_networks(
    specs: Collection[TrainingSpec[Any]], run_directory: Path, time_limit_s: float = math.inf
) -> None:
    """Train each network in turn, in an equal part of `time_limit_s`."""
    for spec in specs:
        train_network(spec, run_directory, time_limit_s / len(specs))


def _log_run(run: TrainingRun) -> None:
    device_name = torch.cuda.get_device_name() if select_device().type == "cuda" else "the CPU"
    log.info(
        "Training %s on %s, with %d training and %d validation images",
        run.request.recipe_name,
        device_name,
        len(run.train_paths),
        len(run.validation_paths),
    )
    validation_fraction = run.request.dataset_spec.validation_fraction
    # Fine-tuning gives its own reason.
    if validation_fraction and not run.validation_paths and run.request.recipe.task != "fine-tune":
        log.warning(
            "The validation split is empty despite --val-share %g, so the model will not be evaluated. "
            "Each label must keep an image in training, together with that image's duplicates and group. "
            "Add images, or remove the rarest labels.",
            validation_fraction,
        )
