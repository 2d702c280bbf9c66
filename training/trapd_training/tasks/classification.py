"""Trains an image classifier on images that have one label each."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from trapd.bundles.manifest import ClassifierManifest, EmbeddingGraph, Label
from trapd.errors import TrapdError
from trapd.utils.arrays import ImageArray
from trapd.utils.filesystem import replace_atomically
from trapd.vision.image_io import read_image
from trapd.vision.transforms import resize_image
from trapd_models.image_classifier import ImageClassifierNetwork
from trapd_training.datasets.schema import Dataset, ImageRecord
from trapd_training.engine.distributed import get_process_group, select_device
from trapd_training.engine.trainer import TrainingSpec, build_network
from trapd_training.recipes import ClassifierRecipe
from trapd_training.report import track_progress
from trapd_training.runs import TrainingRequest, TrainingRun
from trapd_training.sampling import Sampler, choose_item
from trapd_training.sampling.images import (
    ClassExample,
    cache_images,
    encode_smoothed_label,
    sample_classifier_image,
)
from trapd_training.tasks.base import HEAD_FILE, TrainingData, create_classifier, create_spec

ROLE = "classifier"
# Images are cached this much larger than the network's input, so that a random crop is still sharp.
CROP_OVERSAMPLING = 1.25


def plan_bundle(
    request: TrainingRequest, dataset: Dataset, train_records: Sequence[ImageRecord]
) -> tuple[TrainingRequest, ClassifierManifest]:
    size_px = _get_recipe(request).size_px
    names = sorted({record.labels[0] for record in train_records})
    if len(names) < 2:
        raise TrapdError(f"A classifier needs at least 2 labels; the training images have only {names[0]}.")
    graph = EmbeddingGraph(
        file="classifier.onnx", batch_limit=1, head_file=HEAD_FILE, crop_wh_px=(size_px, size_px)
    )
    labels = tuple(Label(name=name, group=name) for name in names)
    manifest = ClassifierManifest(
        name=request.name, labels=labels, classifier=graph, attributes=dataset.attributes
    )
    return request, manifest


def create_network(run: TrainingRun, role: str, pretrained: bool) -> nn.Module:
    return create_classifier(_get_recipe(run.request), len(run.manifest.labels), pretrained)


def create_specs(run: TrainingRun, data: TrainingData) -> list[TrainingSpec[Any]]:
    recipe = _get_recipe(run.request)
    if recipe.frozen:
        return [_create_linear_probe_spec(run, recipe, data)]
    labels = run.manifest.label_names
    train_sampler = _create_sampler(data.train_records, labels, recipe, data.cache_directory)
    # A label that occurs only in validation has no target.
    validation_records = [record for record in data.subsample_validation() if record.labels[0] in labels]
    validation_sampler = None
    if validation_records:
        unaugmented = recipe.model_copy(update={"augmentations": ()})
        validation_sampler = _create_sampler(validation_records, labels, unaugmented, data.cache_directory)
    factory = partial(create_network, run, ROLE, run.request.pretrained)
    return [create_spec(run, ROLE, factory, train_sampler, validation_sampler)]


def _create_sampler(
    records: Sequence[ImageRecord], labels: Sequence[str], recipe: ClassifierRecipe, cache_directory: Path
) -> Sampler:
    side_px = recipe.size_px
    if "crops" in recipe.augmentations:
        side_px = round(side_px * CROP_OVERSAMPLING)
    images = (_read_square_image(record, side_px) for record in track_progress(records, "Reading images"))
    label_indices = {label: index for index, label in enumerate(labels)}
    examples = [
        ClassExample(image, label_indices[record.labels[0]])
        for image, record in zip(cache_images(images, cache_directory), records, strict=True)
    ]
    return partial(sample_classifier_image, examples, len(labels), recipe)


def _create_linear_probe_spec(
    run: TrainingRun, recipe: ClassifierRecipe, data: TrainingData
) -> TrainingSpec[Any]:
    """Embed each image once, and return a spec that trains only the head. A CPU suffices for any backbone."""
    if not run.request.pretrained:
        raise TrapdError(
            "frozen=true needs pretrained weights. Add --set frozen=false, or omit --no-pretrained."
        )
    labels = run.manifest.label_names
    seed = run.request.dataset_spec.seed
    # Some backbones have randomly initialized layers, which must be identical when the run resumes.
    torch.manual_seed(seed)
    network = build_network(ROLE, partial(create_classifier, recipe, len(labels), pretrained=True))
    network.trunk.requires_grad_(False)
    # Another run may take over a directory that has no checkpoint yet, so the name identifies the inputs.
    cache_key = f"{run.label_digest} {recipe.network} {recipe.size_px} {recipe.init_std} {seed}"
    path = data.cache_directory / f"embeddings-{hashlib.sha256(cache_key.encode()).hexdigest()[:16]}.npy"
    group = get_process_group()
    if group.is_primary:
        _write_embeddings(network, recipe.size_px, data.train_records, path)
    group.wait_at_barrier()
    samples = [
        (
            embedding,
            encode_smoothed_label(labels.index(record.labels[0]), len(labels), recipe.label_smoothing),
        )
        for embedding, record in zip(np.load(path), data.train_records, strict=True)
    ]
    spec = create_spec(run, ROLE, lambda: network, partial(choose_item, samples), None)
    return replace(spec, compute_loss=ImageClassifierNetwork.compute_head_loss)


@torch.no_grad()
def _write_embeddings(
    network: ImageClassifierNetwork, side_px: int, records: Sequence[ImageRecord], path: Path
) -> None:
    """Write one row for each record. This is most of the run, so it resumes: a row of zeros is pending."""
    if not path.exists():
        with replace_atomically(path) as temp_path, temp_path.open("wb") as file:
            np.save(file, np.zeros((len(records), network.embedding_size), np.float32))
    embeddings = np.load(path, mmap_mode="r+")
    pending_indices = np.flatnonzero(~embeddings.any(axis=1)).tolist()
    device = select_device()
    network.to(device).eval()
    for index in track_progress(pending_indices, "Embedding images"):
        batch = torch.from_numpy(_read_square_image(records[index], side_px))[None]
        embeddings[index] = network(batch.to(device))[0].cpu().numpy()


def _read_square_image(record: ImageRecord, side_px: int) -> ImageArray:
    return resize_image(read_image(record.path), (side_px, side_px))


def _get_recipe(request: TrainingRequest) -> ClassifierRecipe:
    assert isinstance(request.recipe, ClassifierRecipe)
    return request.recipe
