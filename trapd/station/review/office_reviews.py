"""Applies the office's reviews. An outcome commits with its annotation, so none is applied twice."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from sqlite3 import Connection

from trapd.core.records import KEYS_PER_SWEEP, UNCERTAIN, WITHDRAWN
from trapd.mqtt.samples import AuditDraw, OfficeReview, ReviewOutcome, ReviewReceipt, parse_insect_ref
from trapd.station.db import reviews, state, sweeps
from trapd.station.db.database import Database
from trapd.station.results.writer import DurableWriter
from trapd.station.review.audit_draws import is_draw_current, to_audit_sample
from trapd.station.review.labels import is_label_assignable
from trapd.station.review.queries import ReviewQueries
from trapd.station.review.service import ReviewService

# The station stores these. After the others, a restore may bring the insect or the label back.
_FINAL_OUTCOMES = ("applied", "conflict")


class OfficeReviewService:
    def __init__(
        self,
        database: Database,
        writer: DurableWriter,
        queries: ReviewQueries,
        review_service: ReviewService,
        get_time_s: Callable[[], float],
    ) -> None:
        self._database = database
        self._writer = writer
        self._queries = queries
        self._review_service = review_service
        self._get_time_s = get_time_s

    def apply_reviews(
        self, night: str, draw: AuditDraw | None, office_reviews: Sequence[OfficeReview]
    ) -> ReviewReceipt:
        """Start the audit `draw`, and apply the reviews in order. Raise LocalizedError if the disk fails."""
        with self._writer.lock:
            if draw:
                self._start_audit(night, draw)
            with self._database.read_snapshot() as connection:
                keys_by_ref = _find_keys(connection, office_reviews)
                old_labels = self._read_annotations(connection, keys_by_ref)
                known = reviews.load_review_outcomes(connection, [review.id for review in office_reviews])
                labels = dict(old_labels)
                outcomes = dict(known)
                is_assignable = cache(partial(is_label_assignable, connection, self._queries))
                for review in office_reviews:
                    if review.id not in outcomes:
                        outcomes[review.id] = _settle_review(review, labels, is_assignable)
            new_outcomes = {
                review_id: outcome
                for review_id, outcome in outcomes.items()
                if review_id not in known and outcome in _FINAL_OUTCOMES
            }
            if new_outcomes:
                changes = {keys_by_ref[ref]: labels[ref] for ref in labels if labels[ref] != old_labels[ref]}
                self._review_service.submit_annotations(changes, review_outcomes=new_outcomes)
            return self._build_receipt(night, outcomes, labels)

    def _start_audit(self, night: str, draw: AuditDraw) -> None:
        """Store `draw`, unless the night has an audit of its own or was recounted since."""
        with self._database.read_snapshot() as connection:
            view = self._queries.read_night_view(connection, night)
            stored = reviews.load_audit(connection, night)
        is_replaceable = not (stored and view.audit) or (view.audit.is_stale and stored.id != draw.id)
        if is_replaceable and is_draw_current(view, draw):
            self._writer.write_review(to_audit_sample(draw, self._get_time_s()))

    def _read_annotations(self, connection: Connection, keys_by_ref: dict[str, int]) -> dict[str, str | None]:
        get_night_view = cache(partial(self._queries.read_night_view, connection))
        labels = {}
        for ref, key in keys_by_ref.items():
            if sweep := sweeps.find_sweep_by_number(connection, key // KEYS_PER_SWEEP):
                labels[ref] = self._queries.read_annotation(connection, get_night_view(sweep.night), key)
        return labels

    def _build_receipt(
        self, night: str, outcomes: dict[str, ReviewOutcome], labels: dict[str, str | None]
    ) -> ReviewReceipt:
        with self._database.read_snapshot() as connection:
            stored = reviews.load_audit(connection, night)
            audit = self._queries.read_night_view(connection, night).audit if stored else None
            return ReviewReceipt(
                database_id=state.load_database_identity(connection).id,
                journal_position=state.load_journal_position(connection),
                outcomes=outcomes,
                annotations=labels,
                audit_id=stored.id if stored and audit and not audit.is_stale else None,
            )


def _find_keys(connection: Connection, office_reviews: Sequence[OfficeReview]) -> dict[str, int]:
    """Return the key of each reviewed insect that this database has."""
    keys_by_ref = {}
    for review in office_reviews:
        sweep_id, index = parse_insect_ref(review.insect)
        sweep = sweeps.find_sweep(connection, sweep_id)
        observation = sweeps.load_observation(connection, sweep.number, index) if sweep else None
        if sweep and observation and not observation.is_withdrawn:
            keys_by_ref[review.insect] = sweep.number * KEYS_PER_SWEEP + index
    return keys_by_ref


def _settle_review(
    review: OfficeReview, labels: dict[str, str | None], is_assignable: Callable[[str], bool]
) -> ReviewOutcome:
    """Return the outcome of `review`. If it applies, update `labels`, the annotations by insect."""
    if review.insect not in labels:
        return "unknown_insect"
    # An insect with no annotation has no work to protect. A restore may have removed the expected one.
    if labels[review.insect] not in (WITHDRAWN, review.expected, review.label):
        return "conflict"
    if review.label and review.label != UNCERTAIN and not is_assignable(review.label):
        return "unknown_label"
    labels[review.insect] = review.label
    return "applied"
