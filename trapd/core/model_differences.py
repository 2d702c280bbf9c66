"""Decides whether a difference between two models' outputs on the same insects exceeds chance."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from trapd.utils.arrays import Mask

# In standard deviations. Two equal models exceed this in under 1% of tests; it takes 7 unanimous insects.
SIGNIFICANT_Z = 2.5
# A permutation must also have a particular form, which chance seldom gives.
PERMUTATION_Z = 2.0


class Discordance(NamedTuple):
    """How many insects have a property under only one of two models."""

    active_only: int
    candidate_only: int

    @classmethod
    def from_masks(cls, by_active: Mask, by_candidate: Mask) -> "Discordance":
        return cls(int((by_active & ~by_candidate).sum()), int((by_candidate & ~by_active).sum()))

    @property
    def is_significant_loss(self) -> bool:
        return is_significant_excess(self.active_only, self.candidate_only)

    @property
    def is_significant_gain(self) -> bool:
        return is_significant_excess(self.candidate_only, self.active_only)


def is_significant_excess(count: int, opposite_count: int, min_z: float = SIGNIFICANT_Z) -> bool:
    """Return whether `count` exceeds `opposite_count` in a one-sided McNemar test."""
    return count > 0 and count - opposite_count >= min_z * math.sqrt(count + opposite_count)


def find_permuted_labels(label_pairs: Iterable[tuple[str, str]]) -> list[str]:
    """Return labels that the second model cyclically exchanges. Each pair is one insect's two predictions.

    A better model may move most insects from one label to another, but not also the other way.
    """
    pair_counts = Counter(label_pairs)
    # The most frequent pair of each first label comes last, and so remains.
    successors = dict(sorted(pair_counts, key=pair_counts.__getitem__))
    for start in sorted(successors):
        cycle = [start]
        while (label := successors.get(cycle[-1])) and label not in cycle:
            cycle.append(label)
        if len(cycle) == 1 or label != start:
            continue
        exchanged_count = sum(pair_counts[first, successors[first]] for first in cycle)
        total_count = sum(count for (first, _), count in pair_counts.items() if first in cycle)
        if is_significant_excess(exchanged_count, total_count - exchanged_count, PERMUTATION_Z):
            return cycle
    return []
