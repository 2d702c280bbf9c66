"""Decides which reviews and requests to send, and stores the stations' replies.

Each station has at most one command in flight. It is repeated until answered, which is safe because the
station stores the outcome of each review.
"""

from dataclasses import dataclass
from datetime import date, datetime, timedelta, timezone
from uuid import uuid4

from trapd.mqtt.commands import MAX_REVIEWS_PER_COMMAND, ReviewCommand, SampleCommand, SendReviewsCommand
from trapd.mqtt.messages import ReplyMessage
from trapd.mqtt.review_batches import MAX_REQUESTED_CROPS, ReviewBatch
from trapd.mqtt.samples import MAX_SAMPLE_INSECTS, ReviewReceipt
from trapd.office.db import OfficeDatabase
from trapd.office.review.batch_schedule import BatchSchedule
from trapd.utils.backoff import double_delay

COMMAND_TTL = timedelta(minutes=30)
# The delay doubles with each unanswered or rejected command, since every attempt costs mobile data.
MIN_RETRY_DELAY_S = 60.0
MAX_RETRY_DELAY_S = 1800.0
# Half the rate that a station accepts.
MIN_COMMAND_INTERVAL_S = 2.0
SAMPLE_TIMEOUT_S = 300.0
MAX_SAMPLE_ATTEMPTS = 3
# The `error` of a request whose sample was sent but never arrived.
SAMPLE_LOST = ""
MAX_ERROR_LENGTH = 300
SCAN_INTERVAL_S = 10.0
# A revised night's sample is updated once reviewers have paused for this long.
UPDATE_DELAY_S = 30.0
# A recount revises a whole season. Older nights that nobody reviewed here are updated only on request.
UPDATE_PERIOD = timedelta(days=14)

OfficeCommand = ReviewCommand | SampleCommand | SendReviewsCommand


@dataclass
class _Exchange:
    # None once it is answered.
    command: OfficeCommand | None
    sent_s: float
    # How long after `sent_s` the next command may be sent.
    delay_s: float


class ReviewDelivery:
    def __init__(self, database: OfficeDatabase) -> None:
        self._database = database
        self._samples = database.samples
        self._reviews = database.reviews
        self._batches = database.review_batches
        self._batch_schedule = BatchSchedule()
        self._exchanges: dict[str, _Exchange] = {}
        self._scanned_s = 0.0

    def collect_commands(self, now_s: float) -> dict[str, OfficeCommand]:
        """Return the commands to publish now, by station."""
        if abs(now_s - self._scanned_s) >= SCAN_INTERVAL_S:
            self._queue_updates(now_s)
            self._batch_schedule.set_outdated_stations(self._batches.list_outdated_stations())
            self._scanned_s = now_s
        pending_nights = self._reviews.list_pending_nights()
        commands = {}
        requested_stations = self._samples.list_requested_stations()
        for station_id in {
            *pending_nights,
            *requested_stations,
            *self._batch_schedule.list_due_stations(now_s),
        }:
            if self._is_ready(station_id, now_s):
                command = self._build_command(station_id, pending_nights.get(station_id), now_s)
                if command:
                    commands[station_id] = command
        for station_id, command in commands.items():
            self._exchanges[station_id] = _Exchange(command, now_s, self._compute_retry_delay_s(station_id))
        return commands

    def handle_reply(self, reply: ReplyMessage, now_s: float) -> None:
        """Store `reply` in the caller's transaction, if it answers the station's command in flight."""
        exchange = self._exchanges.get(reply.station)
        if not exchange or not exchange.command or exchange.command.id != reply.command_id:
            return
        # "repeated" answers a duplicate of a command whose own reply may follow.
        if reply.outcome in ("repeated", "busy"):
            return
        error = None if reply.outcome == "done" else reply.text[:MAX_ERROR_LENGTH] or reply.outcome
        command = exchange.command
        if isinstance(command, SampleCommand):
            self._save_request_result(reply.station, command, error, now_s)
        elif isinstance(command, ReviewCommand):
            self._reviews.save_delivery_error(reply.station, error)
            if not error:
                self._save_receipt(reply.station, command, ReviewReceipt.model_validate(reply.result))
        # Rejected reviews are sent again, whereas a rejected request has ended.
        if not error or not isinstance(command, ReviewCommand):
            exchange.delay_s = MIN_COMMAND_INTERVAL_S
        exchange.command = None

    def handle_batch(self, station_id: str, batch: ReviewBatch) -> None:
        """Store `batch` in the caller's transaction."""
        self._batches.save_batch(station_id, batch)
        if batch.pages or batch.crops:
            self._batch_schedule.reset_backoff(station_id)

    def _compute_retry_delay_s(self, station_id: str) -> float:
        previous = self._exchanges.get(station_id)
        return double_delay(previous.delay_s if previous else 0, MIN_RETRY_DELAY_S, MAX_RETRY_DELAY_S)

    def _queue_updates(self, now_s: float) -> None:
        first_night = datetime.fromtimestamp(now_s, timezone.utc).date() - UPDATE_PERIOD
        replaced_databases = self._reviews.list_replaced_databases()
        outdated_samples = self._samples.list_outdated_samples(first_night, now_s - UPDATE_DELAY_S)
        if replaced_databases or outdated_samples:
            with self._database.transaction():
                # A restored database may lack reviews that its predecessor applied.
                for station_id, database_id in replaced_databases:
                    self._reviews.requeue_reviews(station_id, database_id)
                for station_id, night in outdated_samples:
                    self._samples.request_update(station_id, night)

    def _is_ready(self, station_id: str, now_s: float) -> bool:
        profile = self._database.profiles.get(station_id)
        if profile is None or profile.is_online is False:
            # The broker queues no command for an offline station, so none is in flight.
            self._exchanges.pop(station_id, None)
            return False
        exchange = self._exchanges.get(station_id)
        return exchange is None or abs(now_s - exchange.sent_s) >= exchange.delay_s

    def _build_command(
        self, station_id: str, pending_night: str | None, now_s: float
    ) -> OfficeCommand | None:
        health = self._database.profiles.get_health(station_id)
        # 0.1.0 knows none of these commands.
        if health is None or health.accepts_reviews is None:
            return None
        expires = datetime.fromtimestamp(now_s, timezone.utc) + COMMAND_TTL
        if pending_night and health.accepts_reviews:
            return self._build_review_command(station_id, pending_night, expires)
        sample_command = self._build_sample_command(station_id, expires, now_s)
        return sample_command or self._build_batch_command(station_id, expires, now_s)

    def _build_batch_command(
        self, station_id: str, expires: datetime, now_s: float
    ) -> SendReviewsCommand | None:
        if not self._batch_schedule.claim_request(station_id, now_s):
            return None
        return SendReviewsCommand(
            id=str(uuid4()),
            expires=expires,
            known_page_digests=self._batches.list_page_digests(station_id),
            crop_refs=self._batches.list_missing_crops(station_id, MAX_REQUESTED_CROPS),
        )

    def _build_review_command(self, station_id: str, night: str, expires: datetime) -> ReviewCommand:
        starts = self._reviews.list_audit_starts(station_id, night)
        return ReviewCommand(
            id=str(uuid4()),
            expires=expires,
            night=date.fromisoformat(night),
            # The latest first, so that an earlier draw does not take its place.
            audit=next((start.draw for start in reversed(starts) if start.outcome is None), None),
            reviews=self._reviews.list_pending_reviews(station_id, night, MAX_REVIEWS_PER_COMMAND),
        )

    def _build_sample_command(self, station_id: str, expires: datetime, now_s: float) -> SampleCommand | None:
        request = self._samples.find_due_request(station_id, now_s)
        if request is None:
            return None
        if request.accepted_count >= MAX_SAMPLE_ATTEMPTS:
            with self._database.transaction():
                self._samples.mark_request_failed(station_id, request.id, SAMPLE_LOST)
            return None
        sample = self._samples.get_sample(station_id, request.night)
        insects = self._samples.list_insects(station_id, request.night)
        return SampleCommand(
            id=str(uuid4()),
            expires=expires,
            night=date.fromisoformat(request.night),
            request_id=request.id,
            known_refs=[insect.ref for insect in insects if insect.has_crop][:MAX_SAMPLE_INSECTS],
            extra_crop_count=request.crop_count,
            label=request.label,
            needs_plate=sample is None or sample.plate_info is None,
        )

    def _save_request_result(
        self, station_id: str, command: SampleCommand, error: str | None, now_s: float
    ) -> None:
        if error:
            self._samples.mark_request_failed(station_id, command.request_id, error)
        else:
            self._samples.mark_request_accepted(station_id, command.request_id, now_s + SAMPLE_TIMEOUT_S)

    def _save_receipt(self, station_id: str, command: ReviewCommand, receipt: ReviewReceipt) -> None:
        night = command.night.isoformat()
        self._reviews.save_outcomes(station_id, receipt.outcomes, receipt.database_id)
        self._samples.save_annotations(
            station_id, receipt.annotations, receipt.database_id, receipt.journal_position
        )
        if command.audit:
            is_applied = receipt.audit_id == command.audit.id
            self._reviews.save_audit_outcome(
                station_id, night, command.audit.id, is_applied, receipt.database_id
            )
            if not is_applied:
                self._samples.request_update(station_id, night)
