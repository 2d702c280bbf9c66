"""The interface between the shared views and the database of the site that serves them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from typing import Protocol

from trapd.core.crop_layout import CropLayout
from trapd.core.night_view import ReviewState
from trapd.i18n import LocalizedError
from trapd.mqtt.messages import NightMessage


@dataclass(frozen=True)
class InsectKey:
    """Identifies an observation across stations. Its text form is "station:sweep:index"."""

    station_id: str
    sweep_id: str
    index: int

    @classmethod
    def from_string(cls, text: str) -> "InsectKey":
        match = re.fullmatch(r"([^:]+):([^:]+):([0-9]{1,9})", text)
        if not match:
            raise ValueError(f"insect key {text!r} is not STATION:SWEEP:INDEX")
        return cls(match[1], match[2], int(match[3]))

    def __str__(self) -> str:
        return f"{format_key_prefix(self.station_id, self.sweep_id)}{self.index}"


def format_key_prefix(station_id: str, sweep_id: str) -> str:
    """Return the text that precedes the index in every key of one sweep."""
    return f"{station_id}:{sweep_id}:"


@dataclass(frozen=True)
class Insect:
    """One crop in the review grid."""

    key: InsectKey
    # The annotation if there is one, otherwise the prediction.
    label: str
    state: ReviewState
    # None for an insect that a technician added.
    model_label: str | None
    confidence: float
    # Whether it is one of the insects behind the night's counts.
    is_counted: bool
    layout: CropLayout


@dataclass(frozen=True)
class SweepLink:
    url: str
    started_s: float


@dataclass(frozen=True)
class AnnotationResult:
    """The outcome of a submission, with the changes that the submitter cannot infer."""

    # The keys of manual observations that have been withdrawn.
    removed_keys: Sequence[InsectKey]
    # Set if nothing was stored, because some insects did not have the expected annotations.
    conflict: LocalizedError | None = None
    # The annotations of those insects.
    current_labels: Mapping[InsectKey, str | None] = field(default_factory=dict)


@dataclass(frozen=True)
class ReviewFilter:
    # An empty label matches all.
    label: str
    is_reviewed: bool
    offset: int
    limit: int


@dataclass(frozen=True)
class ReviewPage:
    """One page of a night's insects: first the counted ones, and each part by ascending confidence."""

    # The labels that a technician can choose from.
    labels: Sequence[str]
    insects: Sequence[Insect]
    has_next_page: bool
    # Both counts are of the whole night, for the filter's label.
    unreviewed_count: int
    reviewed_count: int
    # The sweep that gives a live plate's labels. None for a retaining plate, whose sweeps all count.
    reference_sweep: SweepLink | None


@dataclass(frozen=True)
class AuditPage:
    """A night's audit sample."""

    labels: Sequence[str]
    # None if no sample has been drawn.
    sample: Sequence[Insect] | None
    # True if the night's insects or their predictions changed after the sample was drawn.
    is_stale: bool
    # True if a recount or a new model changed the predictions.
    has_new_predictions: bool
    # False if the station now uses another model than the night's, which this audit does not calibrate.
    is_model_active: bool
    # The size of the sample that `start_audit` would draw now.
    next_sample_size: int
    # True if some of the annotations have not reached the station, and so are not in the counts.
    is_queued: bool = False


class ReviewBackend(Protocol):
    """A source of nights, insects and images, and a destination for annotations.

    A night is named by its ISO date. Methods return None for an unknown night or image, and raise
    `LocalizedError` to reject a change.
    """

    def list_nights(self) -> list[date]:
        """Return the dated nights in ascending order."""

    def list_season_messages(self, year: int | None) -> list[NightMessage]:
        """Return the nights of the season that starts in `year`, or of all seasons, in ascending order."""

    def accepts_annotations(self) -> bool:
        """Return whether `start_audit` and `submit_annotations` can succeed."""

    def find_latest_observed_night(self) -> str | None: ...

    def load_review_page(self, night: str, review_filter: ReviewFilter) -> ReviewPage | None: ...

    def load_audit_page(self, night: str) -> AuditPage | None: ...

    def load_crop_jpeg(self, key: InsectKey) -> bytes | None: ...

    def load_frame_jpeg(self, sweep_id: str, frame_index: int) -> bytes | None: ...

    def start_audit(self, night: str) -> None: ...

    def submit_annotations(
        self, labels_by_key: Mapping[InsectKey, str | None], expected_labels: Mapping[InsectKey, str | None]
    ) -> AnnotationResult:
        """Store all annotations or none. None rejects an insect, "?" is uncertain, and "" withdraws.

        `expected_labels` are the annotations that the submitter saw. An omitted insect was unreviewed.
        """
