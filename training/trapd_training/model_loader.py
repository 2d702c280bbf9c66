"""Loads a model for evaluation: a bundle, which runs in ONNX Runtime, or a run, which runs in torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trapd.bundles.bundle import GenericBundle, open_bundle, open_bundle_as
from trapd.bundles.manifest import BaseManifest
from trapd.vision.runtimes import Runtime
from trapd.vision.runtimes.cpu import CpuRuntime
from trapd_training.recipes import FineTuneRecipe
from trapd_training.runs import BUNDLE_DIRECTORY, RUN_FILE, TrainingRun

STARTER_NAME = "starter"


@dataclass(frozen=True)
class LoadedModel:
    bundle: GenericBundle[Any]
    runtime: Runtime
    # The run that trained the model, if known.
    run: TrainingRun | None = None


def load_model(path: Path) -> LoadedModel:
    """Load a run directory, a bundle directory, or the starter by its name."""
    if (path / RUN_FILE).exists():
        return load_run_model(path)
    bundle: GenericBundle[Any]
    if str(path) == STARTER_NAME and not path.exists():
        bundle = open_bundle()
    else:
        bundle = open_bundle_as(BaseManifest, path)
    run = None
    if path.name == BUNDLE_DIRECTORY and (path.parent / RUN_FILE).exists():
        run = TrainingRun.load(path.parent)
    return LoadedModel(bundle, CpuRuntime(bundle, bundle.cpu_runtime), run)


def load_run_model(run_directory: Path, use_gpu: bool = True) -> LoadedModel:
    run = TrainingRun.load(run_directory)
    if isinstance(run.request.recipe, FineTuneRecipe):
        # Only its bundle has the networks that it did not train.
        return load_model(run_directory / BUNDLE_DIRECTORY)
    # These import torch, which takes seconds, and which a bundle does not need.
    from trapd_training.engine.distributed import select_device
    from trapd_training.export.torch_runtime import TorchRuntime, create_unexported_bundle
    from trapd_training.tasks.registry import load_networks

    networks = load_networks(run, run_directory)
    device = select_device().type if use_gpu else "cpu"
    bundle = create_unexported_bundle(run.manifest, networks, run_directory)
    return LoadedModel(bundle, TorchRuntime(run.manifest, networks, device), run)
