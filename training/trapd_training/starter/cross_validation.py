"""Cross-validates species: no specimen is classified by a network that saw its series or frame."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from torch import nn

from trapd.bundles.manifest import SECOND_STAGE_ROLE, CounterManifest
from trapd.core.boxes import get_box_centers
from trapd.utils.arrays import Floats, ImageArray, Indices
from trapd.vision.crop_classifier import extract_crops
from trapd.vision.normalization import normalize_image
from trapd.vision.transforms import rescale_image
from trapd_training.datasets.schema import LabeledImage
from trapd_training.engine.trainer import TrainingSpec, train_network
from trapd_training.export.torch_runtime import extract_head, run_in_torch
from trapd_training.runs import TrainingRun, list_pest_labels
from trapd_training.sampling.augmentation import augment_photometry
from trapd_training.sampling.instance_pool import InstancePool
from trapd_training.sampling.scenes import render_empty_plate
from trapd_training.sampling.source_images import SourceImage
from trapd_training.starter.folds import assign_group_folds, group_by_series
from trapd_training.tasks.counter_networks import create_second_stage, get_counter_manifest
from trapd_training.tasks.detection import create_pool_specs

SPECIES_SETS = {"live": "live-planthoppers", "dead": "planthoppers"}
# A fold's network trains on planthoppers alone, for this fraction of the shipped network's steps.
FOLD_STEP_FRACTION = 0.2
SCALES_PX_PER_MM = (4, 5, 7, 10, 14, 20)
DEFAULT_PX_PER_MM = 10
COMPOSITES_PER_SPECIMEN = 6
BOOTSTRAP_COUNT = 2000
# Returns the index of each crop's species.
Predictor = Callable[[ImageArray], Indices]


@dataclass(frozen=True)
class Confusions:
    # Specimen counts: (series or frame, true species, predicted species).
    by_group: Floats

    @property
    def total(self) -> Floats:
        total: Floats = self.by_group.sum(axis=0)
        return total

    def compute_recalls(self) -> Floats:
        """Return each species' recall, NaN where it has no specimen; then their mean."""
        return _compute_recalls(self.total)

    def compute_intervals(self, level: float = 0.9) -> Floats:
        """Return the bounds of each recall, by the Bayesian bootstrap over groups."""
        weights = np.random.default_rng(0).dirichlet(np.ones(len(self.by_group)), BOOTSTRAP_COUNT)
        recalls = [_compute_recalls(np.tensordot(weight, self.by_group, 1)) for weight in weights]
        bounds: Floats = np.quantile(recalls, [(1 - level) / 2, (1 + level) / 2], axis=0).T
        return bounds


@dataclass(frozen=True)
class SpeciesResult:
    # On the specimens' own images, by px/mm.
    real: dict[int, Confusions]
    # Pasted on other plates, in other light. A specimen's composites add up to one.
    composite: Confusions


class _AssignedImage(NamedTuple):
    source: SourceImage
    group: int
    fold: int


def cross_validate_species(
    run: TrainingRun,
    pool: InstancePool,
    validation_sources: Sequence[SourceImage],
    shipped_network: nn.Module,
    run_directory: Path,
    fold_count: int,
) -> dict[str, SpeciesResult]:
    """Return a result for each of `SPECIES_SETS`, from `fold_count` folds of the training `pool`.

    `validation_sources` form one more fold, on which no network trains and which `shipped_network`
    classifies. A `fold_count` of 0 leaves only that.
    """
    manifest = get_counter_manifest(run)
    species = list_pest_labels(manifest.labels)
    images_by_set = {
        name: _assign_images(
            [source for source in pool.sources if source.set_name == set_name],
            [source for source in validation_sources if source.set_name == set_name],
            fold_count,
        )
        for name, set_name in SPECIES_SETS.items()
    }
    results = {name: _create_empty_result(images, len(species)) for name, images in images_by_set.items()}
    rng = np.random.default_rng(0)
    for fold in range(fold_count + 1):
        fold_images = [
            (results[name], image)
            for name, images in images_by_set.items()
            for image in images
            if image.fold == fold
        ]
        network = shipped_network
        if fold < fold_count and fold_images:
            fold_pool = pool.select_pests(excluded_paths={image.source.path for _, image in fold_images})
            network = _train_fold(run, fold_pool, run_directory / f"fold-{fold + 1}")
        predict = _create_predictor(network, len(species))
        for result, (source, group, _) in fold_images:
            true_indices = [species.index(label) for label in source.labeled.labels]
            for px_per_mm, confusions in result.real.items():
                predicted_indices = predict(_extract_real_crops(source.labeled, px_per_mm, manifest))
                np.add.at(confusions.by_group[group], (true_indices, predicted_indices), 1)
            for label, crops in _render_composite_crops(source, pool, manifest, rng):
                row = result.composite.by_group[group, species.index(label)]
                np.add.at(row, predict(crops), 1 / COMPOSITES_PER_SPECIMEN)
    return results


def _assign_images(
    train_sources: Sequence[SourceImage], validation_sources: Sequence[SourceImage], fold_count: int
) -> list[_AssignedImage]:
    assigned: list[_AssignedImage] = []
    validation_groups = _group_images(validation_sources)
    if fold_count:
        groups = _group_images(train_sources)
        folds = assign_group_folds([source.labeled for source in train_sources], groups, fold_count)
        assigned += map(_AssignedImage, train_sources, groups.tolist(), folds.tolist())
        validation_groups = validation_groups + groups.max() + 1
    for source, group in zip(validation_sources, validation_groups.tolist(), strict=True):
        assigned.append(_AssignedImage(source, group, fold_count))
    return assigned


def _create_empty_result(images: Sequence[_AssignedImage], species_count: int) -> SpeciesResult:
    shape = (max(image.group for image in images) + 1, species_count, species_count)
    real = {px_per_mm: Confusions(np.zeros(shape)) for px_per_mm in SCALES_PX_PER_MM}
    return SpeciesResult(real, composite=Confusions(np.zeros(shape)))


def _group_images(sources: Sequence[SourceImage]) -> Indices:
    """Return group indices: a close-up's series, or a separate group for each frame of many specimens."""
    if all(source.empty_image is not None for source in sources):
        return group_by_series([source.labeled for source in sources])
    return np.arange(len(sources))


def _train_fold(run: TrainingRun, pool: InstancePool, fold_directory: Path) -> nn.Module:
    spec: TrainingSpec[nn.Module] = create_pool_specs(run, pool)[SECOND_STAGE_ROLE]
    step_count = max(round(spec.step_count * FOLD_STEP_FRACTION), 1)
    # The initial bundle's second stage has seen this fold's held-out specimens.
    factory = partial(create_second_stage, run, run.request.pretrained, use_bundle=False)
    return train_network(replace(spec, step_count=step_count, create_network=factory), fold_directory)


def _create_predictor(network: nn.Module, species_count: int) -> Predictor:
    head = extract_head(network)

    def predict_species(crops: ImageArray) -> Indices:
        (embeddings,) = run_in_torch(network, crops)
        indices: Indices = head.compute_probabilities(embeddings)[:, :species_count].argmax(axis=1)
        return indices

    return predict_species


def _extract_real_crops(labeled: LabeledImage, px_per_mm: float, manifest: CounterManifest) -> ImageArray:
    ratio = px_per_mm / labeled.px_per_mm
    normalized = normalize_image(rescale_image(labeled.image, ratio), px_per_mm, manifest.flat_field)
    centers_px = get_box_centers(labeled.boxes_px) * ratio
    return extract_crops(normalized, px_per_mm, centers_px, manifest.classifier_stages[-1])


def _render_composite_crops(
    source: SourceImage, pool: InstancePool, manifest: CounterManifest, rng: Generator
) -> Iterator[tuple[str, ImageArray]]:
    side_px = 9 * DEFAULT_PX_PER_MM
    center_px = np.full(2, side_px / 2)
    for label, cutout in source.cutouts:
        crops = []
        for _ in range(COMPOSITES_PER_SPECIMEN):
            scene = render_empty_plate(pool, side_px, DEFAULT_PX_PER_MM, False, rng)
            scene.paste_cutout(cutout, center_px, np.exp(rng.normal(0, 0.04, 2)), rng)
            image = augment_photometry(scene.image, DEFAULT_PX_PER_MM, rng, extreme=False)
            image = normalize_image(image, DEFAULT_PX_PER_MM, manifest.flat_field)
            crops.append(
                extract_crops(image, DEFAULT_PX_PER_MM, center_px[None], manifest.classifier_stages[-1])
            )
        yield label, np.concatenate(crops)


def _compute_recalls(confusion: Floats) -> Floats:
    support = confusion.sum(axis=1)
    recalls = np.diag(confusion) / np.where(support > 0, support, np.nan)
    return np.append(recalls, np.nanmean(recalls))
