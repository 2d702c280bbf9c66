from collections import defaultdict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from trapd.adaptation.cross_validation import EXCLUDED, LabelScore, ValidationResult, assign_folds
from trapd.core.records import LabeledObservation


def make_validation(*cases):
    """Each case is (insect count, true label, prediction before, prediction after)."""
    rows = np.repeat([case[1:] for case in cases], [case[0] for case in cases], axis=0)
    return ValidationResult("abc", *rows.T)


@given(st.integers(0, 10**6), st.integers(1, 60), st.booleans())
def test_assign_folds_puts_no_insect_in_two_folds(seed, insect_count, is_live_plate):
    """On a live plate an insect walks. On a retaining one it shifts, and may seem new the next night."""
    rng = np.random.default_rng(seed)
    insect_ids = []
    observations = []
    for insect_id, origin_mm in enumerate(rng.uniform(0, 400, (insect_count, 2))):
        for sweep_index in rng.choice(6, rng.integers(1, 4), replace=False):
            position_mm = rng.uniform(0, 400, 2) if is_live_plate else origin_mm + rng.uniform(-0.7, 0.7, 2)
            night = str(insect_id % 2 if is_live_plate else sweep_index)
            insect_ids.append(insect_id)
            observations.append(
                LabeledObservation(0, "x", night, is_live_plate, *position_mm, sweep_index, sweep_index)
            )

    folds = assign_folds(observations, rng.integers(3, size=len(observations)))

    folds_by_insect = defaultdict(set)
    for insect_id, fold in zip(insect_ids, folds, strict=True):
        if fold != EXCLUDED:
            folds_by_insect[insect_id].add(fold)
    assert {len(insect_folds) for insect_folds in folds_by_insect.values()} == {1}


@pytest.mark.parametrize(
    ("cases", "is_improvement", "regressed_labels"),
    [
        ([(50, 0, 0, 0)], False, []),
        ([(50, 0, 0, 0), (11, 1, 0, 1), (9, 1, 1, 0)], False, []),
        ([(50, 0, 0, 0), (20, 1, 2, 1)], True, []),
        ([(60, 0, 2, 0), (10, 1, 1, 1), (4, 1, 1, 0)], True, ["b"]),
        ([(80, 0, 1, 0), (17, 1, 1, 1), (3, 1, 1, 0)], True, []),
    ],
    ids=[
        "no change",
        "gain within chance",
        "clear gain",
        "one label regresses",
        "recall traded for precision",
    ],
)
def test_validation_detects_improvement_and_regression(cases, is_improvement, regressed_labels):
    validation = make_validation(*cases)
    assert validation.is_improvement == is_improvement
    assert validation.regressed_labels == regressed_labels


def test_validation_scores_each_label():
    validation = make_validation((60, 0, 2, 0), (10, 1, 1, 1), (4, 1, 1, 0))
    assert validation.label_scores == {
        "a": LabelScore(support=60, correct_before=0, correct_after=60),
        "b": LabelScore(support=14, correct_before=14, correct_after=10),
        "c": LabelScore(support=0, correct_before=0, correct_after=0),
    }


def test_validation_accepts_pest_gain_with_no_fewer_errors():
    targets = np.repeat([0, 2], [40, 360])
    all_other = np.full(400, 2)
    # It finds every pest, but confuses the species of 30, and counts 20 other insects.
    candidate = np.repeat([0, 1, 0, 2], [10, 30, 20, 340])
    labels = ["brown", "small_brown", "other_insect"]
    groups = ["planthopper", "planthopper", "other"]

    gain = ValidationResult(labels, targets, all_other, candidate, groups).summarize("nights")
    loss = ValidationResult(labels, targets, candidate, all_other, groups).summarize("nights")

    assert (gain.baseline.error_count, gain.candidate.error_count, gain.candidate.pest_f1) == (40, 50, 0.8)
    assert (gain.is_improvement, gain.is_regression) == (True, False)
    assert (loss.is_improvement, loss.is_regression) == (False, True)


def test_validation_rejects_pest_gain_from_counting_every_insect():
    targets = np.repeat([0, 1], [100, 300])

    validation = ValidationResult(
        ["pest", "rest"], targets, np.ones(400, int), np.zeros(400, int), ["pests", "other"]
    )

    assert (validation.is_improvement, validation.is_regression) == (False, True)


def test_validation_rejects_loss_in_one_pest_group_despite_total_gain():
    targets = np.repeat([0, 1, 2], [50, 300, 400])
    finds_no_moth = np.repeat([0, 2], [50, 700])
    # It finds every moth, but triples the count of planthoppers.
    candidate = np.repeat([0, 1, 0, 2], [50, 300, 100, 300])
    groups = ["planthopper", "moth", "other"]

    validation = ValidationResult(["brown", "roller", "rest"], targets, finds_no_moth, candidate, groups)

    evaluation = validation.summarize("nights")
    assert evaluation.candidate.pest_f1 > evaluation.baseline.pest_f1
    assert (evaluation.is_improvement, evaluation.is_regression) == (False, True)
