"""Credible intervals for true counts, given a model's error rates."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from trapd.core.records import ErrorRates, ModelMetadata
from trapd.utils.arrays import Floats, Indices

CREDIBLE_LEVEL = 0.9
SIMULATION_COUNT = 12_000
ACCEPTED_COUNT = 120
# The Dirichlet prior on class proportions. Below 1, because one species often dominates a night.
PROPORTION_CONCENTRATION = 0.25
# Added to each cell of the confusion matrix, in insects.
CONFUSION_PSEUDOCOUNT = 0.25
# The weight of each row of the bundle's confusion matrix, in insects, as a prior for a site's audits.
BUNDLE_PRIOR_WEIGHT = 3
# Lower bounds on recalls that are used as divisors.
MIN_GROUP_RECALL = 0.05
MIN_LABEL_RECALL = 0.2
# The least shape of the gamma distribution of a false negative rate.
MIN_ERROR_COUNT = 2

# The lower and upper bound, inclusive.
Interval = tuple[int, int]
# True label -> predicted label -> number of insects.
ConfusionCounts = dict[str, dict[str, float]]


class CountIntervals(NamedTuple):
    labels: dict[str, Interval]
    groups: dict[str, Interval]


def estimate_intervals(
    label_counts: Mapping[str, int], group_counts: Mapping[str, int], model: ModelMetadata
) -> CountIntervals:
    """Return an interval around the count of each label and group whose error rates are known."""
    intervals = CountIntervals({}, {})
    error_rates = model.error_rates
    for group, group_count in group_counts.items():
        labels = model.get_member_labels(group)
        if not error_rates or not error_rates.confusion_matrix.keys() >= set(labels):
            continue
        rng = np.random.default_rng(0)
        true_totals = _sample_true_totals(group_count, labels, label_counts, error_rates, rng)
        intervals.groups[group] = find_shortest_interval(true_totals.astype(float), group_count)
        observed_counts = tuple(label_counts[label] for label in labels)
        proportions = _sample_class_proportions(observed_counts, _get_measured_counts(labels, error_rates))
        for label, proportion in zip(labels, proportions.T, strict=True):
            intervals.labels[label] = find_shortest_interval(proportion * true_totals, label_counts[label])
    return intervals


def find_shortest_interval(samples: Floats, count: int) -> Interval:
    """Return the shortest interval that contains `count` and `CREDIBLE_LEVEL` of `samples`."""
    sorted_samples = np.sort(np.round(samples))
    window_size = math.ceil(CREDIBLE_LEVEL * len(samples))
    lower_bounds = np.minimum(sorted_samples[: len(samples) - window_size + 1], count)
    upper_bounds = np.maximum(sorted_samples[window_size - 1 :], count)
    shortest = (upper_bounds - lower_bounds).argmin()
    return int(lower_bounds[shortest]), int(upper_bounds[shortest])


def compute_false_positive_bound(name: str, label_counts: Mapping[str, int], model: ModelMetadata) -> float:
    """Return the highest count of the label or group `name` that misclassification alone could explain.

    This is a Poisson mean at twice the measured rate, plus 4 standard deviations, plus 2 for debris on an
    otherwise empty plate.
    """
    mean = 0.0
    if model.error_rates:
        mean = 2 * _estimate_false_positives(model.get_member_labels(name), label_counts, model.error_rates)
    return mean + 4 * math.sqrt(mean) + 2


def estimate_site_error_rates(model: ModelMetadata, confusions: Iterable[ConfusionCounts]) -> ErrorRates:
    """Return the model's error rates from a site's audits, with the bundle's rates as a weak prior."""
    prior = model.error_rates or ErrorRates({}, {}, 0)
    counts: dict[str, defaultdict[str, float]] = {label: defaultdict(float) for label in model.groups}
    for true_label in prior.confusion_matrix.keys() & counts.keys():
        for predicted_label, fraction in prior.confusion_matrix[true_label].items():
            counts[true_label][predicted_label] = BUNDLE_PRIOR_WEIGHT * fraction
    for confusion in confusions:
        for true_label in confusion.keys() & counts.keys():
            for predicted_label, count in confusion[true_label].items():
                counts[true_label][predicted_label] += count

    support = {}
    confusion_matrix = {}
    for true_label, row in counts.items():
        total = round(sum(row.values()), 2)
        if total:
            support[true_label] = total
            confusion_matrix[true_label] = {label: round(count / total, 4) for label, count in row.items()}
    return ErrorRates(confusion_matrix, support, prior.miss_rate)


def _estimate_false_positives(
    labels: Sequence[str], label_counts: Mapping[str, int], error_rates: ErrorRates
) -> float:
    """Return the expected number of insects with another true label that were predicted as `labels`."""
    return sum(
        label_counts.get(true_label, 0)
        * sum(row.get(label, 0) for label in labels)
        / max(row.get(true_label, 0), MIN_LABEL_RECALL)
        for true_label, row in error_rates.confusion_matrix.items()
        if true_label not in labels
    )


def _sample_true_totals(
    group_count: int,
    labels: Sequence[str],
    label_counts: Mapping[str, int],
    error_rates: ErrorRates,
    rng: Generator,
) -> Indices:
    """Sample a group's true count: the observed count, minus false positives, plus false negatives."""
    # A site's false positive rate varies widely around the measured one, hence the exponential factor.
    expected_false_positives = _estimate_false_positives(labels, label_counts, error_rates)
    false_positives = rng.poisson(expected_false_positives * rng.exponential(size=ACCEPTED_COUNT))
    true_positives = np.maximum(group_count - false_positives, 0)

    rows = [error_rates.confusion_matrix[label] for label in labels]
    classifier_recall = np.mean([sum(row.get(label, 0) for label in labels) for row in rows])
    # The upper limit is needed because rounded fractions can sum to more than 1.
    recall = np.clip(classifier_recall * (1 - error_rates.miss_rate), MIN_GROUP_RECALL, 1)
    expected_false_negatives = (true_positives + 0.5) * (1 / recall - 1)
    # The rate is as uncertain as the number of errors that it was measured on.
    error_count = max((1 - recall) * sum(error_rates.support[label] for label in labels), MIN_ERROR_COUNT)
    rate_factors = rng.gamma(error_count, 1 / error_count, ACCEPTED_COUNT)
    false_negatives = rng.poisson(expected_false_negatives * rate_factors)
    return np.asarray(true_positives + false_negatives)


def _get_measured_counts(labels: Sequence[str], error_rates: ErrorRates) -> tuple[tuple[float, ...], ...]:
    """Return the confusion matrix of `labels` in insects, as a hashable value."""
    return tuple(
        tuple(
            error_rates.confusion_matrix[true].get(label, 0) * error_rates.support[true] for label in labels
        )
        for true in labels
    )


# A night is recomputed after each sweep and review, often with the same counts.
@lru_cache(maxsize=32)
def _sample_class_proportions(
    observed_counts: tuple[int, ...], measured_counts: tuple[tuple[float, ...], ...]
) -> Floats:
    """Sample the true proportions of a group's labels by approximate Bayesian computation.

    Simulates `SIMULATION_COUNT` populations, passes each through the confusion matrix, and accepts the
    `ACCEPTED_COUNT` whose predicted counts are nearest to `observed_counts` in Hellinger distance.
    """
    rng = np.random.default_rng(1)
    total = sum(observed_counts)
    concentrations = np.full(len(observed_counts), PROPORTION_CONCENTRATION)
    if len(observed_counts) == 1 or not total:
        return rng.dirichlet(concentrations, ACCEPTED_COUNT)

    true_counts = rng.multinomial(total, rng.dirichlet(concentrations, SIMULATION_COUNT))
    predicted_counts = np.zeros_like(true_counts)
    for index, row in enumerate(measured_counts):
        probabilities = rng.dirichlet(np.array(row) + CONFUSION_PSEUDOCOUNT, SIMULATION_COUNT)
        predicted_counts += rng.multinomial(true_counts[:, index], probabilities)
    distances = np.square(np.sqrt(predicted_counts) - np.sqrt(observed_counts)).sum(axis=1)
    proportions: Floats = true_counts[np.argsort(distances, kind="stable")[:ACCEPTED_COUNT]] / total
    return proportions
