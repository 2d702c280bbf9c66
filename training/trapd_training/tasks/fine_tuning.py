"""Fine-tunes a counter's first classifier stage on reviewed crops. The detector stays as it is."""

import logging
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trapd.adaptation.embeddings import load_original_heads
from trapd.adaptation.pipeline import MIN_GROUP_SAMPLES, MIN_NEW_LABEL_SAMPLES
from trapd.bundles.bundle import Bundle, open_bundle
from trapd.bundles.manifest import CROP_CLASSIFIER_ROLE, CounterManifest, Label
from trapd.core.labels import list_pest_groups
from trapd.errors import TrapdError
from trapd_models.crop_classifier import SmallCropClassifier
from trapd_training.datasets.reviews import is_exported
from trapd_training.datasets.schema import Dataset, ImageRecord
from trapd_training.engine.trainer import TrainingSpec
from trapd_training.recipes import FineTuneRecipe
from trapd_training.runs import TrainingRequest, TrainingRun
from trapd_training.sampling import Sampler
from trapd_training.sampling.reviewed_crops import (
    ReviewedCropSampler,
    create_rehearsal_sampler,
    load_training_crops,
    sample_mixture,
)
from trapd_training.tasks.base import TrainingData, create_spec
from trapd_training.tasks.counter_networks import get_counter_manifest
from trapd_training.tasks.label_groups import add_group_names, assign_label_groups, describe_groups
from trapd_training.tasks.onnx_weights import copy_head_weights, load_graph_weights, unfold_batch_norms

log = logging.getLogger(__name__)
BATCH_NORM_SAMPLES = 128
MIN_STEPS = 50
MIN_LIKELIHOOD = 1e-12


def plan_bundle(
    request: TrainingRequest,
    dataset: Dataset,
    train_records: Sequence[ImageRecord],
) -> tuple[TrainingRequest, CounterManifest]:
    """Return the initial bundle's manifest, with every label that it has and those that the images add."""
    initial = open_bundle(request.initial_bundle)
    manifest = initial.manifest
    if not manifest.crop_classifier or not request.pretrained:
        raise TrapdError(
            f"Recipe {request.recipe_name} needs the weights of a bundle with a crop classifier. "
            "Pass such a bundle as --from, without --no-pretrained."
        )
    # An exported frame repeats the insects of its crops.
    records = [record for record in train_records if record.is_crop or not is_exported(record)]
    label_counts = Counter(label for record in records for label in record.labels)
    known = manifest.taxonomy | request.taxonomy
    labels = [*manifest.labels, *_select_new_labels(request, manifest, label_counts)]
    _check_group_counts(labels, label_counts, has_negatives=not all(record.labels for record in records))
    changes = {
        "name": request.name,
        "labels": tuple(labels),
        "adaptation": None,
    }
    return request, add_group_names(manifest.model_copy(update=changes), known)


def open_initial_bundle(run: TrainingRun) -> Bundle:
    bundle = open_bundle(run.request.initial_bundle)
    if bundle.manifest.sha256 != run.manifest.sha256:
        raise TrapdError(f"{bundle.directory} has changed since this run started from it. Train it again.")
    return bundle


def create_network(run: TrainingRun, role: str, pretrained: bool) -> nn.Module:
    network = SmallCropClassifier(len(run.manifest.labels), pretrained=False)
    if pretrained:
        bundle = open_initial_bundle(run)
        load_graph_weights(network, bundle, role)
        # A refitted head also weights features that this network's head does not have.
        head = load_original_heads(bundle)[0]
        copy_head_weights(
            network, run.manifest.label_names, head, bundle.manifest.label_names[: len(head.bias)]
        )
    return network


def create_specs(run: TrainingRun, data: TrainingData) -> list[TrainingSpec[Any]]:
    recipe = run.request.recipe
    manifest = get_counter_manifest(run)
    graph = manifest.crop_classifier
    assert isinstance(recipe, FineTuneRecipe)
    assert graph
    log.info("%s", describe_groups(manifest.labels))
    initial = open_initial_bundle(run)
    crops = load_training_crops(data.train_records, manifest, initial)
    sampler = partial(
        sample_mixture,
        ReviewedCropSampler(crops, manifest, graph).sample_crop,
        create_rehearsal_sampler(initial, manifest, graph),
        recipe.rehearsal_fraction,
    )
    factory = partial(_create_trainable_network, run, sampler)
    spec = create_spec(run, CROP_CLASSIFIER_ROLE, factory, sampler, validation_sampler=None)
    step_count = recipe.steps
    if recipe.epochs:
        step_count = min(
            step_count, max(math.ceil(recipe.epochs * len(crops) / recipe.batch_size), MIN_STEPS)
        )
    compute_loss = partial(compute_noisy_label_loss, recipe.label_noise_rate)
    return [replace(spec, step_count=step_count, compute_loss=compute_loss, network_size="small")]


def compute_noisy_label_loss(
    noise_rate: float, network: SmallCropClassifier, crops: Tensor, targets: Tensor
) -> Tensor:
    """Return the cross-entropy under uniform label noise (forward correction), which is bounded."""
    probabilities = network.compute_logits(crops).softmax(dim=1)
    swap_rate = noise_rate / (targets.shape[1] - 1)
    likelihoods = (1 - noise_rate) * probabilities + swap_rate * (1 - probabilities)
    return -torch.xlogy(targets, likelihoods.clamp(min=MIN_LIKELIHOOD)).sum(dim=1).mean()


def _create_trainable_network(run: TrainingRun, sampler: Sampler) -> nn.Module:
    network = create_network(run, CROP_CLASSIFIER_ROLE, pretrained=True)
    assert isinstance(network, SmallCropClassifier)
    rng = np.random.default_rng(run.request.dataset_spec.seed)
    unfold_batch_norms(
        network, torch.from_numpy(np.array([sampler(rng)[0] for _ in range(BATCH_NORM_SAMPLES)]))
    )
    # These layers have few weights, and on a CPU their gradients take half of a step's time.
    network.get_early_layers().requires_grad_(False)
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d) and layer.groups > 1:
            layer.requires_grad_(False)
    return network


def _select_new_labels(
    request: TrainingRequest, manifest: CounterManifest, label_counts: Counter[str]
) -> list[Label]:
    new_names = sorted(label_counts.keys() - set(manifest.label_names))
    if rare_names := [name for name in new_names if label_counts[name] < MIN_NEW_LABEL_SAMPLES]:
        log.warning(
            "These new labels have fewer than %d training insects, and are left out: %s.",
            MIN_NEW_LABEL_SAMPLES,
            ", ".join(rare_names),
        )
    labels = assign_label_groups(
        [*manifest.label_names, *new_names],
        request.pest_labels,
        request.pest_group,
        manifest.taxonomy | request.taxonomy,
    )
    return [label for label in labels if label.name in new_names and label.name not in rare_names]


def _check_group_counts(labels: Sequence[Label], label_counts: Counter[str], has_negatives: bool) -> None:
    """A network forgets a group that it sees no example of, and validation could not show it."""
    groups = [label.group for label in labels]
    for group in list_pest_groups(groups) if has_negatives else dict.fromkeys(groups):
        count = sum(label_counts[label.name] for label in labels if label.group == group)
        if count < MIN_GROUP_SAMPLES:
            raise TrapdError(
                f"The training images have {count} insects of the group {group}. With fewer than "
                f"{MIN_GROUP_SAMPLES}, the model would forget it. Review more, or add a data set of them."
            )
