"""Finds the task for a data set or a run, and loads a run's networks."""

from pathlib import Path

from torch import nn

from trapd_training.datasets.schema import DatasetKind
from trapd_training.engine.checkpoints import Checkpoint
from trapd_training.evaluation.runner import DATASET_KINDS
from trapd_training.recipes import FineTuneRecipe, Recipe
from trapd_training.runs import TrainingRun
from trapd_training.tasks import classification, detection, fine_tuning, segmentation
from trapd_training.tasks.base import Task

TASKS: dict[DatasetKind, Task] = {"boxes": detection, "classes": classification, "masks": segmentation}


def get_task(kind: DatasetKind, recipe: Recipe) -> Task:
    return fine_tuning if isinstance(recipe, FineTuneRecipe) else TASKS[kind]


def load_networks(run: TrainingRun, run_directory: Path) -> dict[str, nn.Module]:
    """Return a finished run's networks in evaluation mode, keyed by role."""
    task = TASKS[DATASET_KINDS[run.manifest.kind]]
    networks = {role: task.create_network(run, role, pretrained=False).eval() for role in run.manifest.graphs}
    for role in run.trained_roles:
        Checkpoint(run_directory, role).load_final_weights(networks[role])
    return networks
