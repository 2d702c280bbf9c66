"""Assigns reviewed insects to folds, and compares two models' cross-validated predictions."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from trapd.core.intervals import ConfusionCounts
from trapd.core.labels import OTHER_GROUP, list_pest_groups
from trapd.core.model_evaluation import Evaluation, HoldoutKind, ModelScore
from trapd.core.records import LabeledObservation
from trapd.core.registration import find_pairs_within_radius
from trapd.utils.arrays import Floats, Indices, Mask

FOLD_COUNT = 5
# The fold, and the prediction, of a sample that is used for neither training nor validation.
EXCLUDED = -1
# Two observations this close may be one insect whose track was lost, whatever their nights.
SAME_INSECT_RADIUS_MM = 2.0
MAX_RECALL_DROP = 0.05
# A change of the pest F1 is significant beyond this many standard errors, which are bootstrapped.
F1_SIGNIFICANCE_Z = 2
MIN_F1_CHANGE = 0.02
BOOTSTRAP_COUNT = 200


class LabelScore(NamedTuple):
    support: int
    correct_before: int
    correct_after: int


@dataclass(frozen=True)
class ValidationResult:
    """For each validated insect, the index into `labels` of its true label and of two predictions."""

    labels: Sequence[str]
    targets: Indices
    # By the active model, and by the candidate.
    predictions_before: Indices
    predictions_after: Indices
    # The group of each label. Without them, only the errors are compared, and not the pest F1.
    label_groups: Sequence[str] = ()

    @property
    def error_count_before(self) -> int:
        return int((self.predictions_before != self.targets).sum())

    @property
    def error_count_after(self) -> int:
        return int((self.predictions_after != self.targets).sum())

    @property
    def is_improvement(self) -> bool:
        """Whether the pest F1 rises, or else stays while the errors fall.

        Errors alone favor a model that finds no pest, since most insects are of other kinds.
        """
        return (self._pest_f1_trend or self._accuracy_trend) > 0

    @property
    def is_regression(self) -> bool:
        return (self._pest_f1_trend or self._accuracy_trend) < 0 or bool(self.regressed_labels)

    @property
    def regressed_labels(self) -> list[str]:
        """The labels that lose both recall and F1. Recall that came from over-prediction may be lost."""
        regressed = []
        for index, (label, score) in enumerate(self.label_scores.items()):
            f1_before = _compute_f1(score.correct_before, score.support, self.predictions_before == index)
            f1_after = _compute_f1(score.correct_after, score.support, self.predictions_after == index)
            lost_count = score.correct_before - score.correct_after
            # The pest F1 has already weighed the other insects that are now counted as pests.
            if self._pest_f1_trend > 0 and self.label_groups[index] == OTHER_GROUP:
                continue
            if lost_count > max(MAX_RECALL_DROP * score.support, 1) and f1_after < f1_before:
                regressed.append(label)
        return regressed

    @property
    def label_scores(self) -> dict[str, LabelScore]:
        scores = {}
        for index, label in enumerate(self.labels):
            has_label = self.targets == index
            scores[label] = LabelScore(
                support=int(has_label.sum()),
                correct_before=int((self.predictions_before[has_label] == index).sum()),
                correct_after=int((self.predictions_after[has_label] == index).sum()),
            )
        return scores

    def summarize(self, holdout: HoldoutKind) -> Evaluation:
        f1_before, f1_after = (
            float(_compute_pest_f1(outcomes.sum(axis=0))) if outcomes.any() else None
            for outcomes in self._compute_outcomes(self._pest_groups)
        )
        return Evaluation(
            holdout=holdout,
            review_count=len(self.targets),
            baseline=ModelScore(self.error_count_before, f1_before),
            candidate=ModelScore(self.error_count_after, f1_after),
            is_improvement=self.is_improvement,
            is_regression=self.is_regression,
            regressed_labels=tuple(self.regressed_labels),
        )

    @cached_property
    def _accuracy_trend(self) -> int:
        """1, -1 or 0, by McNemar's test at one standard deviation, with a change of at least two insects."""
        is_correct_before = self.predictions_before == self.targets
        is_correct_after = self.predictions_after == self.targets
        discordant_count = (is_correct_before != is_correct_after).sum()
        gain = self.error_count_before - self.error_count_after
        return _get_trend(gain, max(2, math.sqrt(discordant_count)))

    @cached_property
    def _pest_f1_trend(self) -> int:
        """1, -1 or 0. Each pest group has its own total, so a loss in any group gives -1."""
        if not self._pest_groups or not len(self.targets):
            return 0
        if any(_compute_f1_trend(self._compute_outcomes([group])) < 0 for group in self._pest_groups):
            return -1
        trend = _compute_f1_trend(self._compute_outcomes(self._pest_groups))
        return trend if trend < 0 or self._separates_pests else 0

    @cached_property
    def _separates_pests(self) -> bool:
        """Whether the candidate beats chance, by Youden's J. Counting all as pests can also raise the F1."""
        is_pest_label = np.array([*self.label_groups, OTHER_GROUP]) != OTHER_GROUP
        is_pest = is_pest_label[self.targets]
        is_counted = is_pest_label[self.predictions_after]
        if is_pest.all() or not is_pest.any():
            return False
        youden_index = is_counted[is_pest].mean() - is_counted[~is_pest].mean()
        max_standard_error = math.sqrt(1 / is_pest.sum() + 1 / (~is_pest).sum()) / 2
        return bool(youden_index > F1_SIGNIFICANCE_Z * max_standard_error)

    @property
    def _pest_groups(self) -> list[str]:
        return list_pest_groups(self.label_groups)

    def _compute_outcomes(self, pest_groups: Sequence[str]) -> list[Indices]:
        """For each model, return each insect's terms in the numerator and denominator of the groups' F1."""
        # A prediction past the end is of a label that was removed.
        groups = np.array([*self.label_groups, OTHER_GROUP])
        groups[~np.isin(groups, pest_groups)] = OTHER_GROUP
        true_groups = groups[self.targets]
        is_pest = true_groups != OTHER_GROUP
        return [
            np.column_stack(
                [2 * (is_pest & (predicted == true_groups)), is_pest.astype(int) + (predicted != OTHER_GROUP)]
            )
            for predicted in (groups[self.predictions_before], groups[self.predictions_after])
        ]


def assign_folds(observations: Sequence[LabeledObservation], targets: Indices) -> Indices:
    """Return each observation's fold, stratified by label, so that no insect is in two folds.

    An observation that may duplicate another one anywhere on the plate gets `EXCLUDED`.
    """
    insect_ids = _cluster_by_position(observations)
    is_distinct = _select_distinct_observations(observations)
    ordered_ids = sorted(set(insect_ids[is_distinct].tolist()), key=lambda row: (targets[row], row))
    fold_by_id = np.zeros(len(observations), np.intp)
    fold_by_id[ordered_ids] = np.arange(len(ordered_ids)) % FOLD_COUNT
    return np.where(is_distinct, fold_by_id[insect_ids], EXCLUDED)


def compute_confusion(labels: Sequence[str], targets: Indices, predictions: Indices) -> ConfusionCounts:
    is_included = predictions != EXCLUDED
    counts = np.zeros((len(labels), len(labels)))
    np.add.at(counts, (targets[is_included], predictions[is_included]), 1)
    return {
        label: dict(zip(labels, row, strict=True)) for label, row in zip(labels, counts.tolist(), strict=True)
    }


def _get_trend(gain: float, threshold: float) -> int:
    return int(np.sign(gain)) if abs(gain) >= threshold else 0


def _compute_f1_trend(outcomes_by_model: Sequence[Indices]) -> int:
    """Return 1, -1 or 0, by a paired bootstrap."""
    outcomes, counts = np.unique(np.hstack(outcomes_by_model), axis=0, return_counts=True)
    resampled = np.random.default_rng(0).multinomial(counts.sum(), counts / counts.sum(), BOOTSTRAP_COUNT)
    totals = np.vstack([counts, resampled]) @ outcomes
    gains = _compute_pest_f1(totals[:, 2:]) - _compute_pest_f1(totals[:, :2])
    return _get_trend(gains[0], max(MIN_F1_CHANGE, F1_SIGNIFICANCE_Z * float(gains[1:].std())))


def _compute_pest_f1(totals: Indices) -> Floats:
    """Divide the numerators by the denominators, which are along the last axis."""
    return np.asarray(totals[..., 0] / np.maximum(totals[..., 1], 1))


def _compute_f1(correct_count: int, support: int, is_predicted: Mask) -> float:
    return 2 * correct_count / max(support + int(is_predicted.sum()), 1)


def _cluster_by_position(observations: Sequence[LabeledObservation]) -> Indices:
    """Return the lowest row of each observation's connected component within `SAME_INSECT_RADIUS_MM`."""
    positions_mm = np.array([(observation.x_mm, observation.z_mm) for observation in observations])
    pairs = find_pairs_within_radius(positions_mm, positions_mm, SAME_INSECT_RADIUS_MM)
    component_ids = np.arange(len(observations))
    while (component_ids[pairs.first_indices] > component_ids[pairs.second_indices]).any():
        np.minimum.at(component_ids, pairs.first_indices, component_ids[pairs.second_indices])
    return component_ids


def _select_distinct_observations(observations: Sequence[LabeledObservation]) -> Mask:
    """Return the observations that cannot be one insect at two positions.

    A live insect may reappear anywhere, so of each night on a live plate, only the largest set that was
    present at one time qualifies.
    """
    is_distinct = np.array([not observation.is_live_plate for observation in observations])
    live_rows_by_night = defaultdict(list)
    for row, observation in enumerate(observations):
        if observation.is_live_plate:
            live_rows_by_night[observation.night].append(row)
    for rows in live_rows_by_night.values():
        first_seen_s = np.array([observations[row].first_seen_s for row in rows])
        last_seen_s = np.array([observations[row].last_seen_s for row in rows])
        times_s = np.unique(first_seen_s)[:, None]
        is_present = (first_seen_s <= times_s) & (times_s <= last_seen_s)
        is_distinct[rows] = is_present[is_present.sum(axis=1).argmax()]
    return is_distinct
