"""Refits a bundle to many stations' reviews, and evaluates it on the stations and nights that it left out."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from trapd.adaptation.cross_validation import EXCLUDED, FOLD_COUNT, ValidationResult, compute_confusion
from trapd.adaptation.embedding_cache import CROPS_PER_COMMIT, EmbeddingCache
from trapd.adaptation.embeddings import CropEmbeddings, load_embeddings
from trapd.adaptation.pipeline import (
    MIN_SAMPLES,
    check_sample_counts,
    check_sampling_bias,
    compute_insect_fingerprint,
    create_adapted_bundle,
    create_too_few_unlearned_error,
    encode_labels,
    predict_with_current_heads,
    select_labels,
    select_unlearned,
)
from trapd.bundles.bundle import Bundle, serialize_manifest
from trapd.bundles.manifest import MANIFEST_FILE, MODEL_CARD_FILE, Label
from trapd.core.labels import Taxonomy
from trapd.core.model_evaluation import Evaluation, HoldoutKind, is_candidate_recommended
from trapd.core.records import Crop
from trapd.utils.arrays import Indices, Mask
from trapd.vision.crop_classifier import create_no_classifier_error, load_stages
from trapd.vision.runtimes.cpu import CpuRuntime

POOLED_SUFFIX = "-fleet"
# A larger pool is fitted without augmentation, and in fewer folds.
MAX_SMALL_POOL_SIZE = 2000
LARGE_POOL_FOLD_COUNT = 3
# The fold of a sample that every fold trains on.
_ALWAYS_TRAINED = FOLD_COUNT


class PoolSample(NamedTuple):
    station_id: str
    night: str
    # "SWEEP:INDEX".
    ref: str
    # The debris label for a false positive.
    label: str
    crop: Crop
    is_audited: bool = False

    @property
    def fingerprints(self) -> list[str]:
        return [compute_insect_fingerprint(self.ref, self.label)]


@dataclass(frozen=True)
class PoolRefit:
    # The refitted bundle, with its manifest. It was fitted to every sample.
    files: dict[str, bytes]
    evaluations: tuple[Evaluation, ...]
    sample_count: int
    station_count: int

    @property
    def is_recommended(self) -> bool:
        return is_candidate_recommended(self.evaluations)


def refit_pool(
    bundle: Bundle,
    samples: Sequence[PoolSample],
    site_labels: Mapping[str, str] | None = None,
    fast: bool = False,
    thread_count: int = 1,
    cache: EmbeddingCache | None = None,
    taxonomy: Taxonomy | None = None,
) -> PoolRefit:
    """Refit the heads of `bundle`, and compare the result with `bundle` by grouped cross-validation.

    `site_labels` maps labels that the bundle may lack to their groups, and `taxonomy` has their names.
    Raise `LocalizedError` if the samples are too few or too biased to validate on.
    """
    if not bundle.manifest.crop_classifier:
        raise create_no_classifier_error()
    labels = select_labels(bundle, samples, site_labels or {}, taxonomy)
    label_names = [label.name for label in labels]
    samples = [sample for sample in samples if sample.label in label_names]
    check_sample_counts(labels, samples)
    targets = encode_labels(label_names, samples)
    folds_by_holdout = _assign_holdout_folds(samples, select_unlearned(bundle, samples))

    crops = [sample.crop for sample in samples]
    embeddings = CropEmbeddings(bundle, crops, fast, thread_count, _is_small_pool(len(crops)), cache)
    predictions_before = predict_with_current_heads(bundle, embeddings, label_names, len(samples))
    # The last holdout validates every sample that the others do.
    is_validated = list(folds_by_holdout.values())[-1] != _ALWAYS_TRAINED
    check_sampling_bias(
        confirmed_fraction=(predictions_before == targets)[is_validated].mean(),
        audited_count=sum(samples[row].is_audited for row in np.flatnonzero(is_validated)),
    )
    evaluations = []
    for holdout, folds in folds_by_holdout.items():
        predictions = embeddings.cross_validate(labels, targets, folds)
        validation = _build_validation(labels, targets, predictions_before, predictions)
        evaluations.append(validation.summarize(holdout))
        # The last holdout's predictions are the closest to those at the fleet's own stations.
        confusion = compute_confusion(label_names, targets, predictions)

    heads = embeddings.fit_heads(labels, targets, np.arange(len(samples)))
    manifest, files = create_adapted_bundle(bundle, labels, heads, samples, confusion, POOLED_SUFFIX)
    station_count = len({sample.station_id for sample in samples})
    files[MANIFEST_FILE] = serialize_manifest(manifest, files)
    files[MODEL_CARD_FILE] = _format_model_card(bundle, len(samples), station_count).encode()
    return PoolRefit(files, tuple(evaluations), len(samples), station_count)


def cache_pool_embeddings(bundle: Bundle, crops: Sequence[Crop], cache: EmbeddingCache) -> None:
    """Store the embeddings that a refit to `crops` needs, on one thread, with one chunk in memory."""
    augment = _is_small_pool(len(crops))
    for stage in load_stages(bundle, CpuRuntime(bundle, bundle.cpu_runtime, thread_count=1)):
        for start in range(0, len(crops), CROPS_PER_COMMIT):
            load_embeddings(bundle, stage, crops[start : start + CROPS_PER_COMMIT], augment, cache)


def evaluate_bundle(
    baseline: Bundle,
    candidate: Bundle,
    samples: Sequence[PoolSample],
    fast: bool,
    thread_count: int,
    cache: EmbeddingCache | None,
) -> Evaluation:
    """Compare two bundles as they are, on the nights of `samples` that neither one's heads were fitted to."""
    labels = list(
        {label.name: label for label in (*candidate.manifest.labels, *baseline.manifest.labels)}.values()
    )
    label_names = [label.name for label in labels]
    samples = [sample for sample in samples if sample.label in label_names]
    is_unlearned = select_unlearned(baseline, samples) & select_unlearned(candidate, samples)
    is_held_out = _select_unlearned_groups(
        [(sample.station_id, sample.night) for sample in samples], is_unlearned
    )
    samples = [samples[row] for row in np.flatnonzero(is_held_out)]
    if len(samples) < MIN_SAMPLES:
        raise create_too_few_unlearned_error(len(samples))
    crops = [sample.crop for sample in samples]

    def predict_labels(bundle: Bundle) -> Indices:
        embeddings = CropEmbeddings(bundle, crops, fast, thread_count, augment=False, cache=cache)
        return predict_with_current_heads(bundle, embeddings, label_names, len(crops))

    targets = encode_labels(label_names, samples)
    predictions_before = predict_labels(baseline)
    check_sampling_bias((predictions_before == targets).mean(), sum(sample.is_audited for sample in samples))
    validation = _build_validation(labels, targets, predictions_before, predict_labels(candidate))
    return validation.summarize("nights")


def _assign_holdout_folds(samples: Sequence[PoolSample], is_unlearned: Mask) -> dict[HoldoutKind, Indices]:
    """Return the folds of each holdout that is possible. Insects are held out only if nights cannot be."""
    keys_by_holdout: dict[HoldoutKind, Sequence[Hashable]] = {
        "stations": [sample.station_id for sample in samples],
        "nights": [(sample.station_id, sample.night) for sample in samples],
        "insects": range(len(samples)),
    }
    folds_by_holdout: dict[HoldoutKind, Indices] = {}
    for holdout, keys in keys_by_holdout.items():
        if "nights" not in folds_by_holdout:
            folds = assign_group_folds(keys, _select_unlearned_groups(keys, is_unlearned))
            fold_sizes = np.bincount(folds)[:FOLD_COUNT]
            # Each fold must leave enough new samples to learn from.
            if fold_sizes.sum() >= MIN_SAMPLES and fold_sizes.max() <= 0.85 * fold_sizes.sum():
                folds_by_holdout[holdout] = folds
    if not folds_by_holdout:
        raise create_too_few_unlearned_error(int(is_unlearned.sum()))
    return folds_by_holdout


def assign_group_folds(keys: Sequence[Hashable], is_validated: Mask) -> Indices:
    """Return folds of similar sizes that keep equal `keys` together. Other rows are always trained on."""
    rows_by_key: dict[Hashable, list[int]] = {}
    for row in np.flatnonzero(is_validated).tolist():
        rows_by_key.setdefault(keys[row], []).append(row)
    folds = np.full(len(keys), _ALWAYS_TRAINED)
    fold_sizes = [0] * (FOLD_COUNT if _is_small_pool(len(keys)) else LARGE_POOL_FOLD_COUNT)
    for rows in sorted(rows_by_key.values(), key=len, reverse=True):
        fold = fold_sizes.index(min(fold_sizes))
        folds[rows] = fold
        fold_sizes[fold] += len(rows)
    return folds


def _is_small_pool(sample_count: int) -> bool:
    return sample_count <= MAX_SMALL_POOL_SIZE


def _select_unlearned_groups(keys: Sequence[Hashable], is_unlearned: Mask) -> Mask:
    """Return the rows whose key occurs in no row that was learned from."""
    learned_keys = {keys[row] for row in np.flatnonzero(~is_unlearned).tolist()}
    return np.array([key not in learned_keys for key in keys], bool)


def _build_validation(
    labels: Sequence[Label], targets: Indices, predictions_before: Indices, predictions_after: Indices
) -> ValidationResult:
    is_validated = predictions_after != EXCLUDED
    return ValidationResult(
        [label.name for label in labels],
        targets[is_validated],
        predictions_before[is_validated],
        predictions_after[is_validated],
        [label.group for label in labels],
    )


def _format_model_card(parent: Bundle, sample_count: int, station_count: int) -> str:
    return (
        f"# Adapted from `{parent.id}`\n\n"
        f"Its classifier heads were refitted to the reviews in an office. Reviews: {sample_count}. "
        f"Stations: {station_count}.\n\n"
        "The networks, their training data and its terms are the original's.\n"
    )
