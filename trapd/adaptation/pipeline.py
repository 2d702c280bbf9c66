"""Builds an adapted bundle from a site's reviewed crops, if it does better in cross-validation."""

import hashlib
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from trapd.adaptation.cross_validation import EXCLUDED, ValidationResult, assign_folds, compute_confusion
from trapd.adaptation.embeddings import CropEmbeddings, load_original_heads
from trapd.bundles.bundle import Bundle
from trapd.bundles.manifest import LATEST_FORMAT_VERSION, Adaptation, CounterManifest, Label
from trapd.core.intervals import ConfusionCounts, estimate_site_error_rates
from trapd.core.labels import SubjectInfo, Taxonomy, list_pest_groups
from trapd.core.records import KEYS_PER_SWEEP, Crop, LabeledObservation, ModelMetadata
from trapd.i18n import LocalizedError
from trapd.i18n.display_names import get_label_name
from trapd.utils.arrays import Indices, Mask
from trapd.vision.crop_classifier import create_no_classifier_error
from trapd.vision.head import Head

MIN_SAMPLES = 10
MIN_GROUP_SAMPLES = 3
MIN_NEW_LABEL_SAMPLES = 5
# If only mistakes were reviewed, any change would look like a gain. So some reviews must confirm the
# model, unless enough come from an audit, which is a random sample.
MIN_CONFIRMED_FRACTION = 0.1
MIN_AUDITED_SAMPLES = 30
ADAPTED_SUFFIX = "-site"
LEARNED_FILE = "learned.json"


class Sample(Protocol):
    """A reviewed insect, at a station or in the office's pool."""

    @property
    def label(self) -> str: ...

    @property
    def fingerprints(self) -> list[str]:
        """What identifies this review in a bundle's `learned_file`. The first is written to it."""


@dataclass(frozen=True)
class LabeledCrop:
    observation: LabeledObservation
    # The observation's label, or the debris label for a false positive.
    label: str
    crop: Crop
    is_audited: bool

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.crop.jpeg + self.label.encode()).hexdigest()[:16]

    @property
    def fingerprints(self) -> list[str]:
        ref = f"{self.observation.sweep_id}:{self.observation.key % KEYS_PER_SWEEP}"
        return [self.fingerprint, compute_insect_fingerprint(ref, self.label)]


def compute_insect_fingerprint(ref: str, label: str) -> str:
    """The office's copy of a crop is recompressed, so it identifies a review by its insect."""
    return hashlib.sha256(f"{ref} {label}".encode()).hexdigest()[:16]


class AdaptedBundle(NamedTuple):
    manifest: CounterManifest
    files: dict[str, bytes]


@dataclass(frozen=True)
class AdaptationResult:
    # The bundle whose networks were used.
    parent: Bundle
    validation: ValidationResult
    # How many samples the heads were fitted to.
    sample_count: int
    # The adapted bundle. The manifest is None if validation rejected it.
    manifest: CounterManifest | None = None
    files: dict[str, bytes] = field(default_factory=dict)


def adapt_bundle(
    bundle: Bundle,
    samples: Sequence[LabeledCrop],
    site_labels: Mapping[str, str],
    fast: bool,
    thread_count: int,
) -> AdaptationResult:
    """Refit the bundle's heads to `samples`. `site_labels` maps the labels that a site added to their groups.

    Raise `LocalizedError` if the samples are too few or too biased to validate on.
    """
    if not bundle.manifest.crop_classifier:
        raise create_no_classifier_error()
    labels = select_labels(bundle, samples, site_labels)
    label_names = [label.name for label in labels]
    samples = [sample for sample in samples if sample.label in label_names]
    check_sample_counts(labels, samples)
    targets = encode_labels(label_names, samples)
    folds = assign_folds([sample.observation for sample in samples], targets)
    is_validated = _select_validation_samples(bundle, samples, folds)

    embeddings = CropEmbeddings(bundle, [sample.crop for sample in samples], fast, thread_count)
    predictions_before = predict_with_current_heads(bundle, embeddings, label_names, len(samples))
    check_sampling_bias(
        confirmed_fraction=(predictions_before == targets)[is_validated].mean(),
        audited_count=sum(samples[row].is_audited for row in np.flatnonzero(is_validated)),
    )
    predictions_after = embeddings.cross_validate(labels, targets, folds)
    validation = ValidationResult(
        label_names,
        targets[is_validated],
        predictions_before[is_validated],
        predictions_after[is_validated],
        [label.group for label in labels],
    )
    if not validation.is_improvement or validation.regressed_labels:
        return AdaptationResult(bundle, validation, len(samples))

    heads = embeddings.fit_heads(labels, targets, np.arange(len(samples)))
    confusion = compute_confusion(label_names, targets, predictions_after)
    adapted = create_adapted_bundle(bundle, labels, heads, samples, confusion)
    return AdaptationResult(bundle, validation, len(samples), adapted.manifest, adapted.files)


def create_adapted_bundle(
    parent: Bundle,
    labels: Sequence[Label],
    heads: Sequence[Head],
    samples: Sequence[Sample],
    confusion: ConfusionCounts | None,
    suffix: str = ADAPTED_SUFFIX,
) -> AdaptedBundle:
    """Return `parent` with `heads`, which were fitted to `samples`, and with error rates from `confusion`."""
    manifest = parent.manifest
    adaptation = Adaptation(
        head_file="original-head.npz",
        second_stage_head_file="original-second-stage-head.npz" if manifest.second_stage else None,
        learned_file=LEARNED_FILE,
    )
    files = {name: parent.read_file(name) for name in manifest.sha256}
    for graph, head in zip(manifest.classifier_stages, heads, strict=True):
        files[graph.head_file] = head.to_bytes()
    for name, head in zip(adaptation.head_files, load_original_heads(parent), strict=True):
        files[name] = head.to_bytes()
    files[adaptation.learned_file] = json.dumps([sample.fingerprints[0] for sample in samples]).encode()

    error_rates = manifest.errors
    if confusion:
        groups = {label.name: label.group for label in labels}
        error_rates = estimate_site_error_rates(ModelMetadata(parent.id, groups, error_rates), [confusion])
    changes: dict[str, object] = {
        "name": _get_adapted_name(manifest, suffix),
        "labels": tuple(labels),
        "errors": error_rates,
        "adaptation": adaptation,
    }
    if set(list_pest_groups(label.group for label in labels)) - {label.group for label in manifest.labels}:
        # The length of the new group's insects is not known.
        changes["pest_length_mm"] = None
    if any(label.chinese_name for label in labels):
        changes["format_version"] = LATEST_FORMAT_VERSION
    return AdaptedBundle(manifest.model_copy(update=changes), files)


def _get_adapted_name(manifest: CounterManifest, suffix: str) -> str:
    """A station that refits the office's model keeps its name, so that no new starter replaces it."""
    if not manifest.adaptation:
        return manifest.name + suffix
    if manifest.name.endswith(ADAPTED_SUFFIX):
        return manifest.name.removesuffix(ADAPTED_SUFFIX) + suffix
    return manifest.name


def select_labels(
    bundle: Bundle,
    samples: Sequence[Sample],
    site_labels: Mapping[str, str],
    taxonomy: Taxonomy | None = None,
) -> list[Label]:
    """Return the bundle's labels before any adaptation, then each site label that has enough samples."""
    original_count = len(load_original_heads(bundle)[0].bias)
    labels = list(bundle.manifest.labels[:original_count])
    original_names = {label.name for label in labels}
    sample_counts = Counter(sample.label for sample in samples)
    known = {**bundle.manifest.taxonomy, **(taxonomy or {})}
    # A manifest allows no label with the name of another group.
    group_names = {*(label.group for label in labels), *site_labels.values()}
    for name, group in site_labels.items():
        is_available = name not in original_names and (name == group or name not in group_names)
        if is_available and sample_counts[name] >= MIN_NEW_LABEL_SAMPLES:
            info = known.get(name, SubjectInfo(group))._replace(group=group)
            labels.append(Label(name=name, **info._asdict()))
    return labels


def encode_labels(label_names: list[str], samples: Sequence[Sample]) -> Indices:
    """Return the index into `label_names` of each sample's label."""
    return np.array([label_names.index(sample.label) for sample in samples])


def find_missing_group(labels: Sequence[Label], samples: Sequence[Sample]) -> str | None:
    """Return a group with fewer than `MIN_GROUP_SAMPLES` samples, if there is one.

    A head that is fitted only to other insects would stop counting pests, and validation could not show it.
    """
    sample_counts = Counter(sample.label for sample in samples)
    for group in dict.fromkeys(label.group for label in labels):
        if sum(sample_counts[label.name] for label in labels if label.group == group) < MIN_GROUP_SAMPLES:
            return group
    return None


def check_sample_counts(labels: Sequence[Label], samples: Sequence[Sample]) -> None:
    if len(samples) < MIN_SAMPLES:
        raise LocalizedError(
            "Review at least {least} insects first. So far: {count}.", least=MIN_SAMPLES, count=len(samples)
        )
    missing_group = find_missing_group(labels, samples)
    if missing_group:
        raise LocalizedError(
            "Review at least {least} insects of each group first. Too few are of: {name}.",
            least=MIN_GROUP_SAMPLES,
            name=partial(get_label_name, missing_group),
        )


def load_learned_fingerprints(bundle: Bundle) -> set[str]:
    adaptation = bundle.manifest.adaptation
    return set(json.loads(bundle.read_file(adaptation.learned_file))) if adaptation else set()


def select_unlearned(bundle: Bundle, samples: Sequence[Sample]) -> Mask:
    """Return the samples that the bundle's current heads were not fitted to."""
    learned = load_learned_fingerprints(bundle)
    return np.array([learned.isdisjoint(sample.fingerprints) for sample in samples], bool)


def create_too_few_unlearned_error(sample_count: int) -> LocalizedError:
    return LocalizedError(
        "A new model needs {least} reviewed insects that this one has not learned from. So far: {count}.",
        least=MIN_SAMPLES,
        count=sample_count,
    )


def _select_validation_samples(bundle: Bundle, samples: Sequence[Sample], folds: Indices) -> Mask:
    """Return the samples that are in a fold, and that the bundle's current heads were not fitted to."""
    is_validated: Mask = select_unlearned(bundle, samples) & (folds != EXCLUDED)
    if is_validated.sum() < MIN_SAMPLES:
        raise create_too_few_unlearned_error(int(is_validated.sum()))
    return is_validated


def predict_with_current_heads(
    bundle: Bundle, embeddings: CropEmbeddings, label_names: list[str], sample_count: int
) -> Indices:
    """Return indices into `label_names`. A label that is no longer among them gets an index past the end."""
    index_by_name = {name: index for index, name in enumerate(label_names)}
    new_indices = np.array(
        [index_by_name.get(name, len(label_names)) for name in bundle.manifest.label_names]
    )
    predictions = embeddings.predict_labels(
        embeddings.current_heads, bundle.manifest.labels, np.arange(sample_count)
    )
    return new_indices[predictions]


def check_sampling_bias(confirmed_fraction: float, audited_count: int) -> None:
    if confirmed_fraction < MIN_CONFIRMED_FRACTION and audited_count < MIN_AUDITED_SAMPLES:
        raise LocalizedError(
            "Nearly all of these reviews are of mistakes. Also confirm some right answers, or audit a night."
        )
