"""The accuracy of a model on reviewed insects: from audits, and in a comparison with another model."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass
from operator import add
from typing import Literal, NamedTuple

from trapd.core.audit import MAX_UNDECIDED_FRACTION
from trapd.core.labels import OTHER_GROUP
from trapd.core.records import UNCERTAIN, WITHDRAWN

# What a candidate had not learned from: the insects' stations, their nights, or only the insects themselves.
HoldoutKind = Literal["stations", "nights", "insects"]


@dataclass(frozen=True)
class ModelScore:
    error_count: int
    # Of counting each pest in its own group. None if no insect is a pest or was predicted to be one.
    pest_f1: float | None


@dataclass(frozen=True)
class Evaluation:
    """A candidate and the model in use, on the same reviews, from which neither has learned."""

    holdout: HoldoutKind
    review_count: int
    baseline: ModelScore
    candidate: ModelScore
    is_improvement: bool
    is_regression: bool
    regressed_labels: tuple[str, ...] = ()


def is_candidate_recommended(evaluations: Sequence[Evaluation]) -> bool:
    """Return whether some evaluation shows a gain, and none a loss."""
    has_gain = any(evaluation.is_improvement for evaluation in evaluations)
    return has_gain and not any(evaluation.is_regression for evaluation in evaluations)


class AuditedInsect(NamedTuple):
    predicted_label: str
    # None for a false positive, UNCERTAIN, or WITHDRAWN if it has no review yet.
    annotation: str | None


@dataclass(frozen=True)
class AuditTotals:
    """Estimated numbers of detections in audited nights (Horvitz-Thompson). Totals of audits can be added."""

    review_count: int = 0
    detected: float = 0
    correct: float = 0
    correct_variance: float = 0
    predicted_pests: float = 0
    true_pests: float = 0
    # Those that were counted in their own group.
    found_pests: float = 0

    def __add__(self, other: "AuditTotals") -> "AuditTotals":
        return AuditTotals(*map(add, astuple(self), astuple(other)))

    @property
    def accuracy(self) -> float:
        return self.correct / self.detected

    @property
    def accuracy_margin(self) -> float:
        """The half-width of the accuracy's 95% confidence interval."""
        return 1.96 * math.sqrt(self.correct_variance) / self.detected

    @property
    def pest_precision(self) -> float | None:
        return self.found_pests / self.predicted_pests if self.predicted_pests else None

    @property
    def pest_recall(self) -> float | None:
        return self.found_pests / self.true_pests if self.true_pests else None

    @property
    def pest_f1(self) -> float | None:
        total = self.predicted_pests + self.true_pests
        return 2 * self.found_pests / total if total else None


def estimate_audit_totals(
    insects: Sequence[AuditedInsect], stratum_sizes: Mapping[str, int], groups: Mapping[str, str]
) -> AuditTotals | None:
    """Weight a stratified sample by its strata. A label that is not in `groups` is not a pest.

    Return None for an unfinished or mostly undecided audit, whose answers are no random sample.
    """
    annotations = [insect.annotation for insect in insects]
    if WITHDRAWN in annotations or annotations.count(UNCERTAIN) > MAX_UNDECIDED_FRACTION * len(insects):
        return None
    totals = AuditTotals()
    for label, size in stratum_sizes.items():
        stratum = [
            annotation for predicted, annotation in insects if predicted == label and annotation != UNCERTAIN
        ]
        if stratum:
            totals += _estimate_stratum(label, max(size, len(stratum)), stratum, groups)
    return totals if totals.detected else None


def _estimate_stratum(
    label: str, size: int, annotations: Sequence[str | None], groups: Mapping[str, str]
) -> AuditTotals:
    sample_size = len(annotations)
    weight = size / sample_size
    group = groups.get(label, OTHER_GROUP)
    is_pest = group != OTHER_GROUP
    true_groups = [groups.get(annotation or "", OTHER_GROUP) for annotation in annotations]
    # A false positive that is not counted as a pest does no harm.
    correct_count = annotations.count(label) + (0 if is_pest else annotations.count(None))
    # Laplace's rule, so that a unanimous sample has some variance.
    rate = (correct_count + 1) / (sample_size + 2)
    return AuditTotals(
        review_count=sample_size,
        detected=size,
        correct=weight * correct_count,
        correct_variance=size * (size - sample_size) * rate * (1 - rate) / sample_size,
        predicted_pests=size if is_pest else 0,
        true_pests=weight * (sample_size - true_groups.count(OTHER_GROUP)),
        found_pests=weight * true_groups.count(group) if is_pest else 0,
    )
