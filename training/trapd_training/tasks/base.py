"""The interface of a task, and the helpers that tasks share."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor, nn

from trapd.bundles.manifest import CounterManifest, CropClassifierGraph
from trapd.errors import TrapdError
from trapd_models.image_classifier import CUSTOM_BACKBONES, ImageClassifierNetwork, is_known_backbone
from trapd_training.datasets.schema import Dataset, ImageRecord
from trapd_training.engine.trainer import TrainingSpec
from trapd_training.recipes import ClassifierRecipe
from trapd_training.runs import RunManifest, TrainingRequest, TrainingRun
from trapd_training.sampling import Sampler
from trapd_training.sampling.reviewed_crops import ReviewedCropSampler, read_exported_crop, sample_mixture

HEAD_FILE = "head.npz"
# Enough for the loss curve.
MAX_VALIDATION_IMAGES = 200
# The other samples are composites, which add neighbors and backgrounds.
MAX_CROP_FRACTION = 0.7


@dataclass(frozen=True)
class TrainingData:
    train_records: Sequence[ImageRecord]
    validation_records: Sequence[ImageRecord]
    # For decoded images and embeddings.
    cache_directory: Path

    def subsample_validation(self, max_count: int = MAX_VALIDATION_IMAGES) -> Sequence[ImageRecord]:
        stride = max(math.ceil(len(self.validation_records) / max_count), 1)
        return self.validation_records[::stride]


class Task(Protocol):
    """The functions that each task module defines."""

    def plan_bundle(
        self, request: TrainingRequest, dataset: Dataset, train_records: Sequence[ImageRecord]
    ) -> tuple[TrainingRequest, RunManifest]:
        """Return the request with its data-dependent settings resolved, and the bundle's manifest."""

    def create_network(self, run: TrainingRun, role: str, pretrained: bool) -> nn.Module:
        """Return the network for the graph `role`, with its initial weights if `pretrained`."""

    def create_specs(self, run: TrainingRun, data: TrainingData) -> list[TrainingSpec[Any]]:
        """Load the images, and return a spec for each network to train, in training order."""


def create_spec(
    run: TrainingRun,
    role: str,
    create_network: Callable[[], nn.Module],
    train_sampler: Sampler,
    validation_sampler: Sampler | None,
) -> TrainingSpec[Any]:
    """Return a spec with the optimization settings of the run's recipe."""
    recipe = run.request.recipe
    step_count = recipe.steps
    if recipe.epochs:
        step_count = math.ceil(recipe.epochs * len(run.train_paths) / recipe.batch_size)
    return TrainingSpec(
        name=role,
        create_network=create_network,
        train_sampler=train_sampler,
        validation_sampler=validation_sampler,
        compute_loss=_compute_network_loss,
        step_count=step_count,
        batch_size=recipe.batch_size,
        learning_rate=recipe.learning_rate,
        weight_decay=recipe.weight_decay,
        head_lr_multiplier=recipe.head_lr_multiplier if isinstance(recipe, ClassifierRecipe) else 1,
        seed=run.request.dataset_spec.seed,
        optimizer=recipe.optimizer,
        schedule=recipe.schedule,
        network_size="large",
    )


def add_crop_samples(
    spec: TrainingSpec[Any], manifest: CounterManifest, records: Sequence[ImageRecord]
) -> TrainingSpec[Any]:
    """Return `spec` with the exported crops among its samples, if it trains a classifier stage."""
    graph = manifest.graphs[spec.name]
    if not isinstance(graph, CropClassifierGraph):
        return spec
    crops = [read_exported_crop(record, manifest) for record in records if record.is_crop]
    if not crops:
        return spec
    fraction = min(len(crops) / sum(len(record.labels) for record in records), MAX_CROP_FRACTION)
    crop_sampler = ReviewedCropSampler(crops, manifest, graph).sample_crop
    return replace(spec, train_sampler=partial(sample_mixture, spec.train_sampler, crop_sampler, fraction))


def create_classifier(recipe: ClassifierRecipe, label_count: int, pretrained: bool) -> ImageClassifierNetwork:
    if not is_known_backbone(recipe.network):
        raise TrapdError(
            f"Unknown network {recipe.network}. Expected a timm model, such as resnet34; a torchvision "
            f"model, such as torchvision:alexnet; or one of {', '.join(CUSTOM_BACKBONES)}."
        )
    use_imagenet = pretrained and recipe.init_std is None
    try:
        network = ImageClassifierNetwork(
            recipe.network, recipe.size_px, label_count, use_imagenet, recipe.dropout
        )
    except (RuntimeError, AssertionError) as error:
        reason = str(error).partition("\n")[0].rstrip(".")
        raise TrapdError(
            f"Network {recipe.network} cannot be built with size_px={recipe.size_px} ({reason}). "
            "Try --set size_px=224, or --no-pretrained."
        ) from None
    if recipe.init_std is not None:
        for name, parameter in network.named_parameters():
            # The offsets of a deformable convolution must start at zero.
            if parameter.ndim > 1 and "offsets" not in name:
                nn.init.normal_(parameter, std=recipe.init_std)
    return network


def _compute_network_loss(network: Any, *batch: Tensor) -> Tensor:
    loss: Tensor = network.compute_loss(*batch)
    return loss
