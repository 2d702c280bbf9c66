"""Trains a segmenter on images with masks."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import cv2
from torch import nn

from trapd.bundles.manifest import Label, SegmenterGraph, SegmenterManifest
from trapd.utils.arrays import ImageArray
from trapd.vision.image_io import read_image
from trapd.vision.segmenter import preprocess_image
from trapd_models.segmenter import Segmenter
from trapd_training.datasets.masks import read_mask
from trapd_training.datasets.schema import Dataset, ImageRecord
from trapd_training.engine.trainer import TrainingSpec
from trapd_training.recipes import SegmenterRecipe
from trapd_training.report import track_progress
from trapd_training.runs import TrainingRequest, TrainingRun
from trapd_training.sampling import Sampler
from trapd_training.sampling.images import MaskExample, cache_images, sample_segmenter_patch
from trapd_training.tasks.base import TrainingData, create_spec

ROLE = "segmenter"


def plan_bundle(
    request: TrainingRequest, dataset: Dataset, train_records: Sequence[ImageRecord]
) -> tuple[TrainingRequest, SegmenterManifest]:
    recipe = _get_recipe(request)
    graph = SegmenterGraph(
        file="segmenter.onnx",
        batch_limit=1,
        size_multiple_px=Segmenter.size_multiple_px,
        longest_px=recipe.max_side_px,
        closing_px=recipe.closing_px,
    )
    labels = tuple(Label(name=name, group=name) for name in dataset.labels)
    return request, SegmenterManifest(name=request.name, labels=labels, segmenter=graph)


def create_network(run: TrainingRun, role: str, pretrained: bool) -> nn.Module:
    recipe = _get_recipe(run.request)
    return Segmenter(recipe.network, len(run.manifest.labels), pretrained, recipe.width)


def create_specs(run: TrainingRun, data: TrainingData) -> list[TrainingSpec[Any]]:
    recipe = _get_recipe(run.request)
    manifest = run.manifest
    assert isinstance(manifest, SegmenterManifest)
    train_sampler = _create_sampler(data.train_records, manifest, recipe, data.cache_directory)
    validation_records = data.subsample_validation()
    validation_sampler = None
    if validation_records:
        unaugmented = recipe.model_copy(update={"augmentations": ()})
        validation_sampler = _create_sampler(validation_records, manifest, unaugmented, data.cache_directory)
    factory = partial(create_network, run, ROLE, run.request.pretrained)
    return [create_spec(run, ROLE, factory, train_sampler, validation_sampler)]


def _create_sampler(
    records: Sequence[ImageRecord],
    manifest: SegmenterManifest,
    recipe: SegmenterRecipe,
    cache_directory: Path,
) -> Sampler:
    arrays = cache_images(_read_images_and_masks(records, manifest), cache_directory)
    examples = [MaskExample(image, mask) for image, mask in zip(arrays[::2], arrays[1::2], strict=True)]
    return partial(sample_segmenter_patch, examples, recipe)


def _read_images_and_masks(
    records: Sequence[ImageRecord], manifest: SegmenterManifest
) -> Iterator[ImageArray]:
    """Yield each record's preprocessed image, followed by its mask at the same size."""
    for record in track_progress(records, "Reading images"):
        image = preprocess_image(read_image(record.path), manifest.segmenter)
        yield image
        mask = read_mask(record, len(manifest.labels))
        yield cv2.resize(mask, image.shape[1::-1], interpolation=cv2.INTER_NEAREST_EXACT)


def _get_recipe(request: TrainingRequest) -> SegmenterRecipe:
    assert isinstance(request.recipe, SegmenterRecipe)
    return request.recipe
