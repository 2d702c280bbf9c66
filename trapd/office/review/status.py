"""What the dashboard states about one night's sample and reviews."""

from collections import Counter
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from trapd.mqtt.samples import MAX_SAMPLE_INSECTS
from trapd.office.db import OfficeDatabase
from trapd.office.db.reviews import AuditStart, ReviewRecord
from trapd.office.db.samples import StoredRequest, StoredSample


class ReviewerSummary(NamedTuple):
    reviewer: str
    insect_count: int
    last_review_s: float


@dataclass(frozen=True)
class NightReviewStatus:
    sample: StoredSample | None
    request: StoredRequest | None
    crop_count: int
    # How many insects the station listed without a crop.
    missing_crop_count: int
    reviews: list[ReviewRecord]
    audit_starts: list[AuditStart]
    is_station_offline: bool
    # Why the station last rejected its waiting reviews.
    delivery_error: str | None

    @property
    def pending_count(self) -> int:
        return sum(review.outcome is None for review in self.reviews)

    @property
    def rejected_count(self) -> int:
        """The number of insects whose latest review the station did not apply."""
        outcomes = Counter({review.ref: review.outcome for review in self.reviews}.values())
        return outcomes.total() - outcomes[None] - outcomes["applied"]

    @property
    def has_more_crops(self) -> bool:
        if self.sample is None:
            return True
        return self.crop_count < min(self.sample.summary.insect_count, MAX_SAMPLE_INSECTS)

    def summarize_reviewers(self) -> list[ReviewerSummary]:
        summaries = []
        ordered = sorted(self.reviews, key=lambda review: review.reviewer)
        for reviewer, group in groupby(ordered, key=lambda review: review.reviewer):
            reviews = list(group)
            refs = {review.ref for review in reviews}
            summaries.append(ReviewerSummary(reviewer, len(refs), reviews[-1].created_s))
        return summaries


def load_review_status(database: OfficeDatabase, station_id: str, night: str) -> NightReviewStatus:
    with database.snapshot():
        sample = database.samples.get_sample(station_id, night)
        insects = database.samples.list_insects(station_id, night)
        crop_count = sum(insect.has_crop for insect in insects)
        profile = database.profiles.get(station_id)
        return NightReviewStatus(
            sample=sample,
            request=database.samples.get_request(station_id, night),
            crop_count=crop_count,
            missing_crop_count=len(insects) - crop_count,
            reviews=database.reviews.list_reviews(station_id, night),
            audit_starts=database.reviews.list_audit_starts(station_id, night),
            is_station_offline=profile is not None and profile.is_online is False,
            delivery_error=database.reviews.get_delivery_error(station_id),
        )
