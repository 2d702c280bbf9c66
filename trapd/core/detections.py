"""The classified detections of one image."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from trapd.utils.arrays import Boxes, Floats

# Below this range a planthopper spans only a few pixels; above it, one no longer fits in a frame.
MIN_PX_PER_MM = 2.0
MAX_PX_PER_MM = 500.0


@dataclass(frozen=True)
class Detections:
    """One row per insect."""

    boxes_px: Boxes
    labels: tuple[str, ...]
    scores: Floats

    def select_rows(self, mask: Iterable[bool]) -> "Detections":
        rows = [row for row, is_selected in enumerate(mask) if is_selected]
        return Detections(self.boxes_px[rows], tuple(self.labels[row] for row in rows), self.scores[rows])


def count_labels(predicted_labels: Iterable[str], all_labels: Iterable[str]) -> dict[str, int]:
    """Return how often each of `all_labels` occurs in `predicted_labels`, zeros included."""
    counts = Counter(predicted_labels)
    return {label: counts[label] for label in all_labels}
