"""The linear head of a classifier, and the rule that turns its probabilities into a label."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from zipfile import BadZipFile

import numpy as np

from trapd.bundles.bundle import AnyBundle
from trapd.bundles.manifest import EmbeddingGraph, Label
from trapd.errors import TrapdError
from trapd.utils.arrays import Floats, Indices


@dataclass(frozen=True)
class Head:
    """The last layer, stored outside the graph so that a station can refit it without torch."""

    weight: Floats
    bias: Floats

    @classmethod
    def from_bytes(cls, content: bytes) -> "Head":
        with np.load(io.BytesIO(content), allow_pickle=False) as arrays:
            return cls(arrays["weight"], arrays["bias"])

    @classmethod
    def from_bundle(cls, bundle: AnyBundle, graph: EmbeddingGraph) -> "Head":
        head = cls.from_file(bundle, graph.head_file)
        label_count = len(bundle.manifest.labels)
        if len(head.bias) != label_count:
            path = bundle.directory / graph.head_file
            raise TrapdError(f"{path} has {len(head.bias)} labels, but the manifest has {label_count}.")
        return head

    @classmethod
    def from_file(cls, bundle: AnyBundle, name: str) -> "Head":
        try:
            return cls.from_bytes(bundle.read_file(name))
        except (ValueError, TypeError, KeyError, EOFError, BadZipFile):
            path = bundle.directory / name
            raise TrapdError(
                f"{path} is not a valid head; expected an .npz file with weight and bias."
            ) from None

    def to_bytes(self) -> bytes:
        content = io.BytesIO()
        np.savez(content, weight=self.weight, bias=self.bias)
        return content.getvalue()

    def compute_probabilities(self, embeddings: Floats) -> Floats:
        # `@` would wake BLAS's threads, which then spin against the runtime's.
        return compute_softmax(np.einsum("ne,le->nl", embeddings, self.weight) + self.bias)


def compute_softmax(logits: Floats) -> Floats:
    exponentials: Floats = np.exp(logits - logits.max(axis=1, keepdims=True))
    probabilities: Floats = exponentials / exponentials.sum(axis=1, keepdims=True)
    return probabilities


class LabelGroups:
    """Selects the group before the label, so that uncertainty between species loses no planthopper."""

    def __init__(self, labels: Sequence[Label]) -> None:
        groups = np.array([label.group for label in labels])
        self._same_group = groups[:, None] == groups

    def sum_by_group(self, probabilities: Floats) -> Floats:
        """Return, in each label's column, the probability of its whole group."""
        sums: Floats = np.einsum("nl,lm->nm", probabilities, self._same_group)
        return sums

    def select_labels(self, probabilities: Floats) -> Indices:
        """Return the index of the most probable label of the most probable group."""
        in_best_group = self._same_group[self.sum_by_group(probabilities).argmax(axis=1)]
        return np.asarray(np.where(in_best_group, probabilities, -1).argmax(axis=1))
