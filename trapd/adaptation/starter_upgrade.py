"""Moves a site's adaptation of an earlier release's starter to the current starter."""

from collections.abc import Mapping, Sequence

import numpy as np

from trapd.adaptation.cross_validation import EXCLUDED, ValidationResult, assign_folds, compute_confusion
from trapd.adaptation.embeddings import CropEmbeddings, load_original_heads
from trapd.adaptation.pipeline import (
    ADAPTED_SUFFIX,
    MIN_SAMPLES,
    AdaptationResult,
    LabeledCrop,
    create_adapted_bundle,
    encode_labels,
    find_missing_group,
    select_labels,
)
from trapd.adaptation.review_comparison import cross_validate_bundle
from trapd.bundles.bundle import Bundle, open_bundle
from trapd.bundles.registry import ModelRegistry


def uses_outdated_starter(registry: ModelRegistry) -> bool:
    """Return whether the active model is an adapted starter whose networks the current starter replaces."""
    active = registry.open_active_bundle()
    starter = open_bundle()
    if registry.default_directory or active.manifest.name != starter.manifest.name + ADAPTED_SUFFIX:
        return False
    # Networks that a user installed are that user's choice, whatever their name.
    installed = [bundle for bundle in registry.list_readable_bundles() if not bundle.manifest.adaptation]
    checksums = _get_network_checksums(active)
    return all(_get_network_checksums(bundle) != checksums for bundle in (starter, *installed))


def refit_starter(
    active: Bundle,
    samples: Sequence[LabeledCrop],
    site_labels: Mapping[str, str],
    fast: bool,
    thread_count: int,
) -> AdaptationResult:
    """Adapt the current starter to `samples`. It is rejected if it makes more errors on them than `active`.

    `active` was fitted to these samples, so both models are cross-validated, in the same folds.
    """
    starter = open_bundle()
    labels = select_labels(starter, samples, site_labels)
    label_names = [label.name for label in labels]
    samples = [sample for sample in samples if sample.label in label_names]
    if len(samples) < MIN_SAMPLES:
        return _accept_without_validation(starter, label_names)

    targets = encode_labels(label_names, samples)
    folds = assign_folds([sample.observation for sample in samples], targets)
    rows = np.flatnonzero(folds != EXCLUDED)
    crops = [sample.crop for sample in samples]

    active_predictions = cross_validate_bundle(active, samples, site_labels, folds, fast, thread_count)
    before = np.array(
        [
            label_names.index(active_predictions[row]) if row in active_predictions else EXCLUDED
            for row in rows.tolist()
        ],
        np.intp,
    )

    embeddings = CropEmbeddings(starter, crops, fast, thread_count)
    refitted = embeddings.cross_validate(labels, targets, folds)[rows]
    unadapted = embeddings.predict_labels(embeddings.original_heads, starter.manifest.labels, rows)
    has_site_labels = len(labels) > len(starter.manifest.labels)
    is_refit_better = (refitted != targets[rows]).sum() <= (unadapted != targets[rows]).sum()
    if (has_site_labels or is_refit_better) and not find_missing_group(labels, samples):
        after = refitted
        heads = embeddings.fit_heads(labels, targets, np.arange(len(samples)))
    else:
        after = unadapted
        heads = embeddings.original_heads
        labels = list(starter.manifest.labels)
        samples = []

    validation = ValidationResult(label_names, targets[rows], before, after)
    if validation.error_count_after > validation.error_count_before:
        return AdaptationResult(starter, validation, len(samples))
    confusion = compute_confusion(label_names, targets[rows], after)
    adapted = create_adapted_bundle(starter, labels, heads, samples, confusion)
    return AdaptationResult(starter, validation, len(samples), adapted.manifest, adapted.files)


def _accept_without_validation(starter: Bundle, label_names: Sequence[str]) -> AdaptationResult:
    """Return the starter with its original heads, for a site with too few samples to compare on."""
    empty = np.empty(0, np.intp)
    validation = ValidationResult(label_names, empty, empty, empty)
    adapted = create_adapted_bundle(starter, starter.manifest.labels, load_original_heads(starter), [], None)
    return AdaptationResult(starter, validation, 0, adapted.manifest, adapted.files)


def _get_network_checksums(bundle: Bundle) -> set[str]:
    return {bundle.manifest.sha256[graph.file] for graph in bundle.manifest.graphs.values()}
