"""A night's tracks, as they are presented for review."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from trapd.core.audit import Audit
from trapd.core.night_counts import REJECTED, UNDECIDED, UNREVIEWED, NightAccumulator, NightTracks
from trapd.core.records import KEYS_PER_SWEEP, UNCERTAIN, WITHDRAWN, Observation, ObservationRef
from trapd.utils.arrays import Indices

ReviewState = Literal["unreviewed", "reviewed", "rejected", "uncertain"]
# Any other code or annotation is a label, so its state is "reviewed".
_STATE_BY_CODE: dict[int, ReviewState] = {
    UNREVIEWED: "unreviewed",
    REJECTED: "rejected",
    UNDECIDED: "uncertain",
}
_STATE_BY_ANNOTATION: dict[str | None, ReviewState] = {
    WITHDRAWN: "unreviewed",
    None: "rejected",
    UNCERTAIN: "uncertain",
}
_ANNOTATION_BY_STATE = {state: annotation for annotation, state in _STATE_BY_ANNOTATION.items()}


class ReviewItem(NamedTuple):
    key: int
    label: str
    state: ReviewState
    # None for an insect that a technician added.
    model_label: str | None
    confidence: float
    # False for an insect that arrived in an earlier night, or a detection that later sweeps refuted.
    is_in_night: bool = True

    @property
    def annotation(self) -> str | None:
        return _ANNOTATION_BY_STATE.get(self.state, self.label)


@dataclass(frozen=True)
class NightView:
    accumulator: NightAccumulator
    tracks: NightTracks
    audit: Audit | None

    def get_review_order(self) -> Indices:
        """Return the reviewable rows by ascending confidence, with those in the counted set first."""
        rows = np.lexsort((self.tracks.confidence, ~self.tracks.in_counted_set))
        return rows[self.tracks.is_reviewable[rows]]

    def get_item(self, row: int) -> ReviewItem:
        tracks = self.tracks
        confidence = float(tracks.confidence[row])
        return ReviewItem(
            key=int(tracks.origin_keys[row]),
            label=tracks.labels[tracks.label_indices[row]],
            state=_STATE_BY_CODE.get(int(tracks.annotations[row]), "reviewed"),
            model_label=tracks.labels[tracks.predicted_indices[row]] if confidence else None,
            confidence=confidence,
            is_in_night=bool(tracks.is_reviewable[row]),
        )

    def get_origin_ref(self, row: int) -> ObservationRef:
        """Return a track's first observation, which is in one of the night's own sweeps."""
        sweep_number, index = divmod(int(self.tracks.origin_keys[row]), KEYS_PER_SWEEP)
        return ObservationRef(self._sweep_ids[sweep_number], index)

    @cached_property
    def _sweep_ids(self) -> dict[int, str]:
        sweep_ids = (sweep.id for sweep in self.accumulator.sweeps)
        return dict(zip(self.accumulator.rows_by_sweep, sweep_ids, strict=True))


def resolve_annotation(annotation: str | None, predicted_label: str) -> tuple[str, ReviewState]:
    """Return the label that an insect is shown with, and its state."""
    state = _STATE_BY_ANNOTATION.get(annotation, "reviewed")
    return annotation if annotation and state == "reviewed" else predicted_label, state


def build_earlier_night_item(key: int, observation: Observation, annotation: str | None) -> ReviewItem:
    """Return the item for an observation of an insect that arrived in an earlier night."""
    label, state = resolve_annotation(annotation, observation.label)
    return ReviewItem(key, label, state, observation.label, observation.score, is_in_night=False)
