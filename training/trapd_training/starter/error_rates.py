"""The starter's error rates, and a simulation that checks the count intervals derived from them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from trapd.core.intervals import estimate_intervals
from trapd.core.labels import OTHER_GROUP, OTHER_LABEL
from trapd.core.records import ErrorRates, ModelMetadata
from trapd.utils.arrays import Floats, Indices
from trapd_training.starter.cross_validation import Confusions

SIMULATED_NIGHT_COUNT = 300
MIN_NIGHT_TOTAL = 10
MAX_NIGHT_TOTAL = 1000
PEST_GROUP = "planthopper"


@dataclass(frozen=True)
class GroupErrors:
    """Error rates of the planthopper total, whatever the species."""

    miss_rate: float
    # The fraction of detected planthoppers that are classified as other insects, and the reverse.
    pest_as_other_rate: float
    other_as_pest_rate: float
    # The number of detections that are not planthoppers.
    other_support: int


class IntervalCoverage(NamedTuple):
    """How often intervals contain the true count, and their mean width relative to the true total."""

    species_coverage: float
    commonest_species_coverage: float
    species_width: float
    total_coverage: float
    total_width: float


def build_error_rates(
    species: Sequence[str], confusion_counts: Floats, group_errors: GroupErrors
) -> ErrorRates:
    labels = [*species, OTHER_LABEL]
    support = [*confusion_counts.sum(axis=1).round().tolist(), group_errors.other_support]
    rows = _build_confusion_matrix(confusion_counts, group_errors).round(4).tolist()
    return ErrorRates(
        confusion_matrix={
            label: dict(zip(labels, row, strict=True)) for label, row in zip(labels, rows, strict=True)
        },
        support=dict(zip(labels, support, strict=True)),
        miss_rate=round(group_errors.miss_rate, 4),
    )


def simulate_coverage(
    species: Sequence[str],
    confusions: Confusions,
    group_errors: GroupErrors,
    has_dominant_species: bool,
    night_count: int = SIMULATED_NIGHT_COUNT,
) -> IntervalCoverage:
    """Return the mean coverage over simulated nights.

    On each night, the intervals use the confusions of one half of the specimen groups, and the insects are
    misclassified according to the other half.
    """
    rng = np.random.default_rng(0)
    groups = dict.fromkeys(species, PEST_GROUP) | {OTHER_LABEL: OTHER_GROUP}
    nights = []
    for _ in range(night_count):
        calibration_counts, site_counts = _split_groups(confusions, rng)
        model = ModelMetadata("", groups, build_error_rates(species, calibration_counts, group_errors))
        true_counts = _draw_true_counts(len(species), has_dominant_species, rng)
        detected_counts = rng.binomial(true_counts, 1 - group_errors.miss_rate)
        site_matrix = _build_confusion_matrix(site_counts, group_errors)
        predicted_counts = rng.multinomial(detected_counts, site_matrix).sum(axis=0)
        label_counts = dict(zip(groups, predicted_counts.tolist(), strict=True))
        nights.append(_measure_coverage(species, true_counts[:-1], label_counts, model))
    return IntervalCoverage(*np.mean(nights, axis=0).tolist())


def _measure_coverage(
    species: Sequence[str], true_counts: Indices, predicted_counts: dict[str, int], model: ModelMetadata
) -> IntervalCoverage:
    """Return the coverage of one night. `true_counts` has one element for each of `species`."""
    label_intervals, group_intervals = estimate_intervals(
        predicted_counts, model.sum_by_group(predicted_counts), model
    )
    true_total = true_counts.sum()
    lows, highs = np.array([label_intervals[label] for label in species]).T
    is_covered = (lows <= true_counts) & (true_counts <= highs)
    total_low, total_high = group_intervals[PEST_GROUP]
    return IntervalCoverage(
        species_coverage=is_covered.mean(),
        commonest_species_coverage=float(is_covered[true_counts.argmax()]),
        species_width=((highs - lows) / true_total).mean(),
        total_coverage=float(total_low <= true_total <= total_high),
        total_width=(total_high - total_low) / true_total,
    )


def _build_confusion_matrix(confusion_counts: Floats, errors: GroupErrors) -> Floats:
    """Return the probability of each predicted label (column) for each true one, with other insects last."""
    species_count = len(confusion_counts)
    smoothed = confusion_counts + 1e-9
    species_rates = smoothed / smoothed.sum(axis=1, keepdims=True)
    matrix = np.empty((species_count + 1, species_count + 1))
    matrix[:-1, :-1] = species_rates * (1 - errors.pest_as_other_rate)
    matrix[:-1, -1] = errors.pest_as_other_rate
    matrix[-1, :-1] = errors.other_as_pest_rate / species_count
    matrix[-1, -1] = 1 - errors.other_as_pest_rate
    return matrix


def _split_groups(confusions: Confusions, rng: Generator) -> tuple[Floats, Floats]:
    """Return the summed confusions of two random halves of the groups, stratified by species."""
    groups = rng.permutation(confusions.by_group)
    main_species = groups.sum(axis=2).argmax(axis=1)
    groups = groups[np.argsort(main_species, kind="stable")]
    offset = int(rng.integers(2))
    return groups[offset::2].sum(axis=0), groups[1 - offset :: 2].sum(axis=0)


def _draw_true_counts(species_count: int, has_dominant_species: bool, rng: Generator) -> Indices:
    """Return a night's count of each species, then of other insects. The total is log-uniform."""
    total = round(MIN_NIGHT_TOTAL * (MAX_NIGHT_TOTAL / MIN_NIGHT_TOTAL) ** rng.random())
    fractions = rng.dirichlet(np.ones(species_count))
    if has_dominant_species:
        fractions *= rng.uniform(0, 0.2)
        fractions[rng.integers(species_count)] += 1 - fractions.sum()
    species_counts = rng.multinomial(total, fractions)
    return np.append(species_counts, round(total * np.exp(rng.normal(0, 1))))
