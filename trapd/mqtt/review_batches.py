"""The batches in which a station sends its reviews and their crops to the office.

A station's reviews are divided into pages, each identified by a digest of its content. The office names the
pages that it has and the crops that it lacks, so the station stores nothing about what it has sent.
"""

import hashlib
from datetime import date
from typing import Annotated

from pydantic import Field

from trapd.core.audit import AUDIT_SIZE
from trapd.mqtt.payload import Payload
from trapd.mqtt.samples import (
    MAX_TIME_S,
    AnnotationValue,
    Count,
    InsectRef,
    Measure,
    Name,
    SampleImage,
    StationPosition,
)
from trapd.mqtt.validation import MAX_LABEL_COUNT, MAX_NIGHT, MIN_NIGHT

MAX_REVIEWS_PER_PAGE = 200
# Together, these fit in one command. Only a station's latest pages are sent.
MAX_PAGE_COUNT = 2500
MAX_REQUESTED_CROPS = 200
DIGEST_LENGTH = 12

Digest = Annotated[str, Field(pattern=rf"^[0-9a-f]{{{DIGEST_LENGTH}}}$")]
_Coordinate = Annotated[float, Field(ge=-1_000_000, le=1_000_000)]


def compute_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:DIGEST_LENGTH]


class StationReview(Payload):
    """An insect's annotation, as its station stores it."""

    ref: InsectRef
    annotation: AnnotationValue
    # None for an insect that a technician added.
    model_label: Name | None
    # When its sweep started.
    seen_s: float = Field(ge=0, le=MAX_TIME_S)
    position_mm: tuple[_Coordinate, _Coordinate]
    box_mm: tuple[Measure, Measure]
    # A rejected detection that is close to another, and so may show a real insect.
    is_duplicate_box: Annotated[bool, Field(alias="duplicate")] = False


class StationAudit(Payload):
    """The part of an `AuditDraw` from which a model's accuracy is estimated."""

    model: Name
    stratum_sizes: Annotated[dict[Name, Count], Field(alias="strata")] = Field(max_length=MAX_LABEL_COUNT)
    predicted_labels: Annotated[dict[InsectRef, Name], Field(alias="drawn")] = Field(max_length=AUDIT_SIZE)


class BatchPage(Payload):
    night: date = Field(ge=MIN_NIGHT, le=MAX_NIGHT)
    reviews: list[StationReview] = Field(max_length=MAX_REVIEWS_PER_PAGE)
    # On a night's first page, if the night was audited.
    audit: StationAudit | None = None

    @property
    def digest(self) -> str:
        return compute_digest(self.to_json())


class ReviewBatch(StationPosition):
    """The answer to a `send_reviews` command."""

    # The `review_digest` of the station's health. None if some pages exceeded the batch's size limit.
    review_digest: Digest | None
    # The pages of the office that are still current, and those of this batch.
    page_digests: list[Digest] = Field(max_length=MAX_PAGE_COUNT)
    pages: list[BatchPage] = Field(max_length=MAX_PAGE_COUNT)
    # The group of each label that a technician can assign.
    label_groups: dict[Name, Name] = Field(max_length=MAX_LABEL_COUNT)
    # None if the station has no crop of the insect.
    crops: dict[InsectRef, SampleImage | None] = Field(default={}, max_length=MAX_REQUESTED_CROPS)
