import numpy as np
import pytest

from trapd.core.model_differences import Discordance, find_permuted_labels


@pytest.mark.parametrize("insect_count", [20, 200])
def test_equal_models_seldom_differ_significantly(insect_count):
    is_correct = np.random.default_rng(0).random((2000, 2, insect_count)) < 0.7
    loss_count = sum(Discordance.from_masks(*masks).is_significant_loss for masks in is_correct)
    assert loss_count < 0.01 * len(is_correct)


def test_discordance_needs_seven_unanimous_insects():
    assert not Discordance(0, 0).is_significant_loss
    assert not Discordance(6, 0).is_significant_loss
    assert Discordance(7, 0).is_significant_loss
    assert Discordance(0, 7).is_significant_gain


@pytest.mark.parametrize(
    ("pair_counts", "expected_labels"),
    [
        ({}, []),
        ({"ab": 9, "ba": 8, "aa": 1, "cc": 50}, ["a", "b"]),
        ({"ab": 3, "bc": 3, "ca": 3}, ["a", "b", "c"]),
        ({"ab": 50, "bb": 5}, []),
        ({"ab": 50, "bc": 50}, []),
        ({"ab": 6, "aa": 5, "ba": 6, "bb": 5}, []),
    ],
)
def test_permutation_requires_significant_cycle(pair_counts, expected_labels):
    pairs = [tuple(pair) for pair, count in pair_counts.items() for _ in range(count)]
    assert find_permuted_labels(pairs) == expected_labels
