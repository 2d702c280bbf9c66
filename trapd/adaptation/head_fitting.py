"""Fits a classifier head to reviewed insects, by logistic regression regularized toward the original."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from trapd.bundles.manifest import Label
from trapd.core.labels import OTHER_GROUP
from trapd.utils.arrays import Floats, Indices, Mask
from trapd.vision.head import Head, compute_softmax

# The L2 penalties on the distance from the original head. That on the weights is multiplied by a power of
# the number of insects; with a constant one, a large pool would erase all that it has no example of.
WEIGHT_PENALTY = 0.0035
WEIGHT_PENALTY_EXPONENT = 0.75
BIAS_PENALTY = 0.05
# Logit adjustment. Species proportions vary from night to night, so the reviews' prior within each group is
# removed. This fraction of that between the groups is removed too; more would overcount rare pests.
GROUP_LOGIT_ADJUSTMENT = 0.6
# The assumed fraction of wrong labels. It applies after the warm-up; before that, a review that the original
# head confidently contradicts would be taken for a wrong one.
LABEL_NOISE_RATE = 0.1
WARM_UP_STEP_COUNT = 10
STEP_COUNT = 40
# If the original head ignores some features, the change prefers those, since it disturbs less there.
USED_FEATURE_GAIN = 0.3
# The change is fitted to the features' principal components, which are partly whitened.
MAX_COMPONENT_COUNT = 224
MAX_COMPONENT_SAMPLES = 600
WHITENING_EXPONENT = 0.25
# For each original label: the number of synthetic samples, and their logit's margin over the other labels.
REHEARSAL_COUNT = 25
REHEARSAL_MARGIN = 4.0
# A barely trained head needs translations far outside the data, which would make the fit diverge. This is
# the longest one that is used, relative to the reviews' spread.
MAX_TRANSLATION_RATIO = 5
# Beyond this number of insects, the synthetic samples' weight grows in proportion.
REHEARSAL_REFERENCE_COUNT = 500


class _TrainingSet(NamedTuple):
    # One row for each sample.
    embeddings: Floats
    targets: Indices
    weights: Floats
    noise_rates: Floats
    logit_adjustments: Floats


class _SyntheticPlan(NamedTuple):
    # For each synthetic sample: the review that it is derived from, its label, and its centered logits.
    rows: Indices
    targets: Indices
    logits: Floats


def fit_head(original: Head, labels: Sequence[Label], embeddings: Floats, targets: Indices) -> Head:
    """Return `original` refitted to `embeddings`, whose shape is (insects, views, features).

    `labels` begins with those of `original`. An insect's views together have the weight of one sample.
    """
    initial = _add_label_rows(original, labels)
    reviewed = _build_review_set(embeddings, targets, labels)
    mean = reviewed.embeddings.mean(axis=0)
    projection = _compute_projection(reviewed.embeddings, original)
    rehearsal = _build_rehearsal_set(original, labels, embeddings[:, 0], targets)
    samples = _TrainingSet(*map(np.concatenate, zip(reviewed, rehearsal, strict=True)))

    components = (samples.embeddings - mean) @ projection
    weight_penalty = WEIGHT_PENALTY * len(targets) ** WEIGHT_PENALTY_EXPONENT
    logits = samples.embeddings @ initial.weight.T.astype(np.float32) + initial.bias
    coefficients = _fit_logistic_regression(
        samples,
        features=np.column_stack([components, np.ones(len(components), np.float32)]),
        logit_offsets=logits + samples.logit_adjustments,
        penalties=np.append(np.full(projection.shape[1], weight_penalty), BIAS_PENALTY)[:, None],
    )

    weight_change = (projection @ coefficients[:-1]).T
    weight = initial.weight + weight_change
    bias = initial.bias + coefficients[-1] - weight_change @ mean
    return Head(weight.astype(np.float32), bias.astype(np.float32))


def _build_review_set(embeddings: Floats, targets: Indices, labels: Sequence[Label]) -> _TrainingSet:
    insect_count, view_count, feature_count = embeddings.shape
    sample_count = insect_count * view_count
    label_counts = np.bincount(targets, minlength=len(labels)) + 1
    groups = np.array([label.group for label in labels])
    same_group = groups[:, None] == groups
    # The mean count of a label in each label's group.
    group_means = same_group @ label_counts / same_group.sum(axis=1)
    adjustments = np.log(label_counts / group_means) + GROUP_LOGIT_ADJUSTMENT * np.log(group_means)
    return _TrainingSet(
        embeddings=embeddings.reshape(-1, feature_count).astype(np.float32, copy=False),
        targets=np.repeat(targets, view_count),
        weights=np.full(sample_count, 1 / view_count),
        noise_rates=np.full(sample_count, LABEL_NOISE_RATE),
        logit_adjustments=np.tile(adjustments, (sample_count, 1)),
    )


def _build_rehearsal_set(
    head: Head, labels: Sequence[Label], embeddings: Floats, targets: Indices
) -> _TrainingSet:
    """Return synthetic samples of each of the head's labels, so that it forgets none (pseudo-rehearsal).

    Each is a reviewed insect's embedding, translated until `head` gives it the logits of that label.
    """
    logits = embeddings @ head.weight.T.astype(np.float32) + head.bias
    logits -= logits.mean(axis=1, keepdims=True)
    groups = np.array([label.group for label in labels])
    rng = np.random.default_rng(0)
    plans = []
    for label in range(len(head.bias)):
        plans.append(_plan_confident_samples(label, logits, targets, rng))
        plans.append(_plan_reflected_samples(label, logits, targets, groups[targets] == groups[label], rng))
    rows, synthetic_targets, synthetic_logits = map(np.concatenate, zip(*plans, strict=True))
    translations = (synthetic_logits - logits[rows]) @ _compute_logit_directions(head, embeddings, logits)
    spread = np.linalg.norm(embeddings[:MAX_COMPONENT_SAMPLES].std(axis=0))
    is_near = np.linalg.norm(translations, axis=1) <= MAX_TRANSLATION_RATIO * spread
    rows = rows[is_near]
    return _TrainingSet(
        embeddings=(embeddings[rows] + translations[is_near]).astype(np.float32),
        targets=synthetic_targets[is_near],
        weights=np.full(len(rows), max(len(targets) / REHEARSAL_REFERENCE_COUNT, 1)),
        noise_rates=np.zeros(len(rows)),
        logit_adjustments=np.zeros((len(rows), len(labels))),
    )


def _plan_confident_samples(label: int, logits: Floats, targets: Indices, rng: Generator) -> _SyntheticPlan:
    """Plan samples that the original head assigns to `label` by `REHEARSAL_MARGIN`."""
    known_count = logits.shape[1]
    # Neither a correction of this label, nor an added label, may be contradicted.
    is_source = (targets < known_count) & ((logits.argmax(axis=1) != label) | (targets == label))
    rows = rng.choice(np.flatnonzero(is_source), REHEARSAL_COUNT if is_source.any() else 0)
    synthetic_targets = np.full(len(rows), label)
    synthetic_logits = REHEARSAL_MARGIN * (np.eye(known_count)[synthetic_targets] - 1 / known_count)
    return _SyntheticPlan(rows, synthetic_targets, synthetic_logits)


def _plan_reflected_samples(
    label: int, logits: Floats, targets: Indices, is_same_group: Mask, rng: Generator
) -> _SyntheticPlan:
    """Plan samples of a species that has hardly arrived yet, as confident as those of its group's others."""
    is_source = is_same_group & (targets != label) & (logits.argmax(axis=1) == targets)
    missing_count = min(REHEARSAL_COUNT, is_source.sum()) - (targets == label).sum()
    rows = rng.choice(np.flatnonzero(is_source), max(missing_count, 0))
    swapped_logits = logits[rows]
    swapped_logits[np.arange(len(rows)), targets[rows]] = logits[rows, label]
    swapped_logits[:, label] = logits[rows, targets[rows]]
    return _SyntheticPlan(rows, np.full(len(rows), label), swapped_logits)


def _compute_logit_directions(head: Head, embeddings: Floats, centered_logits: Floats) -> Floats:
    """Return, for each label, a change of the embedding that raises its centered logit by 1.

    It is the mean of the shortest such change, and of the regression of the embeddings on their logits.
    """
    shortest = np.linalg.pinv(head.weight - head.weight.mean(axis=0), 1e-4).T
    deviations = (centered_logits - centered_logits.mean(axis=0)).astype(np.float32)
    residual_covariance = deviations.T @ embeddings - deviations.T @ deviations @ shortest
    correction = np.linalg.pinv(deviations.T @ deviations, 1e-4) @ residual_covariance
    directions: Floats = shortest + correction / 2
    return directions


def _compute_projection(embeddings: Floats, original: Head) -> Floats:
    """Return the map (features, components) from centered embeddings to components of total variance 1."""
    rows = np.random.default_rng(0).permutation(len(embeddings))[:MAX_COMPONENT_SAMPLES]
    centered = embeddings[rows] - embeddings[rows].mean(axis=0)
    deviations = centered.std(axis=0)
    gains = np.where(original.weight.any(axis=0), USED_FEATURE_GAIN, 1)
    gains /= deviations + 0.1 * np.median(deviations) + 1e-6
    gains /= max(np.linalg.norm(deviations * gains), 1)
    standardized = centered * gains
    # There are fewer rows than features, so the Gram matrix is the cheaper one to decompose.
    variances, left_vectors = np.linalg.eigh(standardized @ standardized.T / len(rows))
    selected = np.flatnonzero(variances > 1e-7)[-MAX_COMPONENT_COUNT:]
    variances = variances[selected]
    axes = standardized.T @ left_vectors[:, selected] / np.sqrt(len(rows) * variances)
    whitening = (variances + 1e-3) ** -WHITENING_EXPONENT
    whitening /= np.sqrt((variances * whitening**2).sum())
    projection: Floats = (gains[:, None] * axes * whitening).astype(np.float32)
    return projection


def _fit_logistic_regression(
    samples: _TrainingSet, features: Floats, logit_offsets: Floats, penalties: Floats
) -> Floats:
    """Return the coefficients (features, labels), by Böhning's bound with Nesterov momentum.

    The likelihood allows for uniform label noise (forward correction), which limits a wrong label's pull.
    """
    label_count = logit_offsets.shape[1]
    one_hot_targets = np.eye(label_count)[samples.targets]
    noise_rates = samples.noise_rates[:, None]
    review_likelihoods = np.where(one_hot_targets, 1 - noise_rates, noise_rates / max(label_count - 1, 1))
    weights = samples.weights[:, None]
    # The Hessian never exceeds half the features' Gram matrix, so one inverse serves every step.
    weighted = features * np.sqrt(weights).astype(np.float32)
    inverse_hessian_bound = np.linalg.inv(weighted.T @ weighted / 2 + np.diagflat(penalties))
    coefficients: Floats = np.zeros((features.shape[1], label_count))
    lookahead = coefficients
    for step in range(STEP_COUNT):
        probabilities = compute_softmax(logit_offsets + features @ lookahead.astype(np.float32))
        posteriors = one_hot_targets
        if step >= WARM_UP_STEP_COUNT:
            joint = (probabilities + 1e-30) * review_likelihoods
            posteriors = joint / joint.sum(axis=1, keepdims=True)
        residuals = ((probabilities - posteriors) * weights).astype(np.float32)
        # In this order, the product reads `features` contiguously, and takes half the time.
        gradient = (residuals.T @ features).T + penalties * lookahead
        previous = coefficients
        coefficients = lookahead - inverse_hessian_bound @ gradient
        lookahead = coefficients + step / (step + 3) * (coefficients - previous)
    return coefficients


def _add_label_rows(original: Head, labels: Sequence[Label]) -> Head:
    """Return `original` with a row for each additional label, initialized to the mean of its group.

    A label of a new group starts from `OTHER_GROUP`, as which its insects were counted.
    """
    known_count = len(original.bias)
    known_groups = np.array([label.group for label in labels[:known_count]])
    same_group = [
        known_groups == (added.group if added.group in known_groups else OTHER_GROUP)
        for added in labels[known_count:]
    ]
    # The epsilon gives the mean of all rows if there is no such group either.
    weights = np.array(same_group, float).reshape(-1, known_count) + 1e-6
    projection = np.vstack([np.eye(known_count), weights / weights.sum(axis=1, keepdims=True)])
    return Head(projection @ original.weight, projection @ original.bias)
