"""The office's `ReviewBackend`: one station's samples, with the reviews that wait for it."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from datetime import date
from functools import cache, partial
from typing import Literal
from uuid import uuid4

from trapd.core.night_view import resolve_annotation
from trapd.core.records import UNCERTAIN, WITHDRAWN
from trapd.core.schedule import Season
from trapd.i18n import LocalizedError
from trapd.mqtt.messages import NightMessage
from trapd.mqtt.samples import OfficeReview, SampleSummary, parse_insect_ref
from trapd.office.db import OfficeDatabase
from trapd.office.db.samples import StoredInsect
from trapd.web.backend import (
    AnnotationResult,
    AuditPage,
    Insect,
    InsectKey,
    ReviewFilter,
    ReviewPage,
)

# "disabled": by the station's config. "unsupported": it runs 0.1.0. "unknown": it has sent no health.
ReviewSupport = Literal["accepted", "disabled", "unsupported", "unknown"]


class OfficeReviewBackend:
    def __init__(
        self,
        database: OfficeDatabase,
        station_id: str,
        season: Season,
        reviewer: str,
        get_time_s: Callable[[], float],
    ) -> None:
        self._database = database
        self._samples = database.samples
        self._reviews = database.reviews
        self._station_id = station_id
        self._season = season
        self._reviewer = reviewer
        self._get_time_s = get_time_s

    def get_review_support(self) -> ReviewSupport:
        health = self._database.profiles.get_health(self._station_id)
        if health is None:
            return "unknown"
        if health.accepts_reviews is None:
            return "unsupported"
        return "accepted" if health.accepts_reviews else "disabled"

    def accepts_annotations(self) -> bool:
        return self.get_review_support() == "accepted"

    def list_nights(self) -> list[date]:
        return [message.night for message in self.list_season_messages(None)]

    def list_season_messages(self, year: int | None) -> list[NightMessage]:
        messages = self._database.iter_night_messages(self._station_id, str(date.min), str(date.max))
        return [message for message in messages if year in (None, self._season.get_start_year(message.night))]

    def list_insects(self, night: str) -> list[Insect]:
        """Return the insects that have a crop here, in the order of the review page."""
        return list(self._load_insects(night, needs_crop=True).values())

    def find_reviewable_insect(self, ref: str) -> tuple[Insect, list[str]] | None:
        """Return an insect and the labels that it can get, if it is unreviewed and can be reviewed here."""
        stored = self._samples.get_insect(self._station_id, ref)
        summary = self._load_summary(stored.night) if stored else None
        if not stored or not summary or not self.accepts_annotations():
            return None
        insect = self._build_insect(stored, self._reviews.load_overrides(self._station_id, stored.night))
        return (insect, summary.labels) if insect.state == "unreviewed" else None

    def find_latest_observed_night(self) -> str | None:
        return self._samples.get_latest_night(self._station_id)

    def load_night_message(self, night: str) -> NightMessage | None:
        try:
            night_date = date.fromisoformat(night)
        except ValueError:
            return None
        # Python 3.11 and later also parse other spellings, under which no sample is stored.
        if night_date.isoformat() != night:
            return None
        return self._database.get_night_message(self._station_id, night_date)

    def load_review_page(self, night: str, review_filter: ReviewFilter) -> ReviewPage | None:
        with self._database.snapshot():
            if self.load_night_message(night) is None:
                return None
            summary = self._load_summary(night)
            insects = self.list_insects(night)
        insects = [insect for insect in insects if review_filter.label in ("", insect.label)]
        reviewed = [insect for insect in insects if insect.state != "unreviewed"]
        unreviewed = [insect for insect in insects if insect.state == "unreviewed"]
        matching = reviewed if review_filter.is_reviewed else unreviewed
        page_end = review_filter.offset + review_filter.limit
        return ReviewPage(
            labels=summary.labels if summary else [],
            insects=matching[review_filter.offset : page_end],
            has_next_page=page_end < len(matching),
            unreviewed_count=len(unreviewed),
            reviewed_count=len(reviewed),
            reference_sweep=None,
        )

    def load_audit_page(self, night: str) -> AuditPage | None:
        with self._database.snapshot():
            message = self.load_night_message(night)
            if message is None:
                return None
            summary = self._load_summary(night)
            starts = self._reviews.list_audit_starts(self._station_id, night)
            insects = self._load_insects(night, needs_crop=False)
            health = self._database.profiles.get_health(self._station_id)
            reviews = self._reviews.list_reviews(self._station_id, night)
        draw = summary.audit if summary else None
        # A recount revises the night before its new sample arrives.
        is_draw_current = bool(
            summary and draw and (draw.model == message.model or summary.revision >= message.revision)
        )
        started_ids = {start.draw.id for start in starts if start.outcome != "superseded"}
        is_started = bool(summary and draw and (summary.is_audit_started or draw.id in started_ids))
        audit_models = [start.draw.model for start in starts]
        if summary and summary.stale_audit_model is not None:
            audit_models.append(summary.stale_audit_model)
        if draw and is_started:
            audit_models.append(draw.model)
        refs = list(draw.predicted_labels) if draw and is_draw_current else []
        is_active = is_started and is_draw_current
        return AuditPage(
            labels=summary.labels if summary else [],
            sample=[insects[ref] for ref in refs if ref in insects] if is_active else None,
            is_stale=bool(audit_models) and not is_active,
            has_new_predictions=bool(audit_models) and audit_models[-1] != message.model,
            is_model_active=health is None or health.model == message.model,
            next_sample_size=len(refs),
            is_queued=None in [start.outcome for start in starts] + [review.outcome for review in reviews],
        )

    def load_crop_jpeg(self, key: InsectKey) -> bytes | None:
        if key.station_id != self._station_id:
            return None
        return self._samples.get_crop_jpeg(self._station_id, _format_ref(key))

    def load_frame_jpeg(self, sweep_id: str, frame_index: int) -> bytes | None:
        """Frames stay at the station."""
        return None

    def start_audit(self, night: str) -> None:
        with self._database.transaction():
            self._require_support()
            summary = self._load_summary(night)
            if summary is None or summary.audit is None:
                raise LocalizedError("This night has no insects to audit.")
            self._reviews.add_audit_start(
                self._station_id, night, summary.audit, self._reviewer, self._get_time_s()
            )

    def submit_annotations(
        self, labels_by_key: Mapping[InsectKey, str | None], expected_labels: Mapping[InsectKey, str | None]
    ) -> AnnotationResult:
        with self._database.transaction():
            return self.store_annotations(labels_by_key, expected_labels)

    def store_annotations(
        self, labels_by_key: Mapping[InsectKey, str | None], expected_labels: Mapping[InsectKey, str | None]
    ) -> AnnotationResult:
        """Like `submit_annotations`, in the caller's transaction."""
        self._require_support()
        insects = {key: self._require_insect(key) for key in labels_by_key}
        load_overrides = cache(partial(self._reviews.load_overrides, self._station_id))
        current_labels = {
            key: load_overrides(insect.night).get(insect.ref, insect.annotation)
            for key, insect in insects.items()
        }
        # An annotation that equals the submitted one is no conflict, so a request can be retried.
        changed_keys = [key for key, label in labels_by_key.items() if label != current_labels[key]]
        conflicts = {
            key: current_labels[key]
            for key in changed_keys
            if current_labels[key] != expected_labels.get(key, WITHDRAWN)
        }
        if conflicts:
            error = LocalizedError(
                "Not saved: someone else has changed {count} of these. The page now shows their change.",
                count=len(conflicts),
            )
            return AnnotationResult([], error, conflicts)
        for night, label in {(insects[key].night, labels_by_key[key]) for key in changed_keys}:
            self._require_label(night, label)
        now_s = self._get_time_s()
        for key in changed_keys:
            insect = insects[key]
            review = OfficeReview(
                id=uuid4().hex, insect=insect.ref, label=labels_by_key[key], expected=current_labels[key]
            )
            self._reviews.add_review(self._station_id, insect.night, review, self._reviewer, now_s)
        return AnnotationResult([])

    def _require_support(self) -> None:
        if not self.accepts_annotations():
            raise LocalizedError("This station does not accept reviews from the office.")

    def _require_insect(self, key: InsectKey) -> StoredInsect:
        insect = self._samples.get_insect(self._station_id, _format_ref(key))
        if insect is None or key.station_id != self._station_id:
            raise LocalizedError("There is no insect {key}. Load the page again.", key=key)
        return insect

    def _require_label(self, night: str, label: str | None) -> None:
        summary = self._load_summary(night)
        if label not in (None, UNCERTAIN, WITHDRAWN, *(summary.labels if summary else ())):
            raise LocalizedError("There is no label called {name}. Load the page again.", name=label)

    def _load_summary(self, night: str) -> SampleSummary | None:
        sample = self._samples.get_sample(self._station_id, night)
        return sample.summary if sample else None

    def _load_insects(self, night: str, needs_crop: bool) -> dict[str, Insect]:
        overrides = self._reviews.load_overrides(self._station_id, night)
        return {
            stored.ref: self._build_insect(stored, overrides)
            for stored in self._samples.list_insects(self._station_id, night)
            if stored.has_crop or not needs_crop
        }

    def _build_insect(self, stored: StoredInsect, overrides: Mapping[str, str | None]) -> Insect:
        label, state = resolve_annotation(overrides.get(stored.ref, stored.annotation), stored.model_label)
        return Insect(
            key=InsectKey(self._station_id, *parse_insect_ref(stored.ref)),
            label=label,
            state=state,
            model_label=stored.model_label,
            confidence=stored.confidence,
            is_counted=bool(stored.is_counted),
            layout=stored.layout,
        )


class _ConflictError(Exception):
    def __init__(self, result: AnnotationResult) -> None:
        self.result = result


def submit_fleet_annotations(
    database: OfficeDatabase,
    get_backend: Callable[[str], OfficeReviewBackend],
    labels_by_key: Mapping[InsectKey, str | None],
    expected_labels: Mapping[InsectKey, str | None],
) -> AnnotationResult:
    """Store all annotations or none, for insects of several stations."""
    labels_by_station: dict[str, dict[InsectKey, str | None]] = defaultdict(dict)
    for key, label in labels_by_key.items():
        labels_by_station[key.station_id][key] = label
    try:
        with database.transaction():
            for station_id, labels in labels_by_station.items():
                result = get_backend(station_id).store_annotations(labels, expected_labels)
                if result.conflict:
                    raise _ConflictError(result)
    except _ConflictError as error:
        return error.result
    return AnnotationResult([])


def _format_ref(key: InsectKey) -> str:
    return f"{key.sweep_id}:{key.index}"
