"""The review thread: receives samples and replies, and sends the waiting reviews and requests.

It has its own session, so that samples never queue ahead of counts and alerts, here or at the broker.
"""

import logging
import sqlite3
import time
from collections.abc import Sequence
from threading import Event

from trapd.config.common import validate_station_id
from trapd.config.office import OfficeConfig
from trapd.mqtt.connection import ReceivedMessage
from trapd.mqtt.messages import ReplyMessage, build_topic
from trapd.mqtt.review_batches import ReviewBatch
from trapd.mqtt.samples import NightSample, SampleMessage
from trapd.mqtt.validation import MAX_MESSAGE_BYTES, InvalidMessageError
from trapd.office.db import OfficeDatabase, open_database
from trapd.office.review.delivery import ReviewDelivery
from trapd.office.subscriber import Subscriber

log = logging.getLogger(__name__)
POLL_INTERVAL_S = 1.0
DATABASE_RETRY_DELAY_S = 5.0
# About one sample. The collector cannot store counts during a transaction.
MESSAGES_PER_TRANSACTION = 32


def run_review_sync(config: OfficeConfig, client_id: str, stop_event: Event) -> None:
    """Run until `stop_event` is set. `client_id` is the collector's."""
    kinds = (SampleMessage.kind, ReplyMessage.kind)
    with (
        open_database(config.office.state_dir) as database,
        Subscriber(config.mqtt, f"{client_id}-review", kinds) as subscriber,
    ):
        delivery = ReviewDelivery(database)
        receiver = ReviewReceiver(database, delivery, config.office.max_samples_mb * 1_000_000)
        backlog: list[ReceivedMessage] = []
        next_delivery_s = 0.0
        while not stop_event.is_set():
            backlog = backlog or subscriber.receive_batch(POLL_INTERVAL_S)
            try:
                batch = backlog[:MESSAGES_PER_TRANSACTION]
                receiver.store_batch(batch, time.time())
                subscriber.acknowledge_batch(batch)
                del backlog[:MESSAGES_PER_TRANSACTION]
                if subscriber.is_connected and time.monotonic() >= next_delivery_s:
                    next_delivery_s = time.monotonic() + POLL_INTERVAL_S
                    for station_id, command in delivery.collect_commands(time.time()).items():
                        subscriber.publish_message(build_topic(station_id, "command"), command.to_json())
            except sqlite3.OperationalError as error:
                log.error("Cannot store samples (%s). They remain queued at the broker.", error)
                stop_event.wait(DATABASE_RETRY_DELAY_S)


class ReviewReceiver:
    """Stores samples and replies, which are untrusted."""

    def __init__(self, database: OfficeDatabase, delivery: ReviewDelivery, max_sample_bytes: int) -> None:
        self._database = database
        self._samples = database.samples
        self._delivery = delivery
        self._max_sample_bytes = max_sample_bytes

    def store_batch(self, batch: Sequence[ReceivedMessage], now_s: float) -> None:
        if not batch:
            return
        with self._database.transaction():
            for received in batch:
                try:
                    with self._database.savepoint():
                        self._store_message(received.topic, received.payload, now_s)
                except sqlite3.DatabaseError:
                    raise
                # The broker redelivers an unacknowledged message, so a crash would repeat at each start.
                except Exception as error:
                    log.warning("Skipped a message on %r: %r", received.topic[:200], str(error)[:200])

    def _store_message(self, topic: str, payload: bytes, now_s: float) -> None:
        is_reply = topic.endswith(f"/{ReplyMessage.kind}")
        # The images that `trapd send` fetches.
        if is_reply and len(payload) > MAX_MESSAGE_BYTES:
            return
        message = ReplyMessage.from_json(payload) if is_reply else SampleMessage.from_json(payload)
        validate_station_id(message.station)
        # The broker's ACL authenticates the topic, but nothing in the payload.
        if message.topic != topic:
            raise InvalidMessageError(f"station is {message.station}, which does not match the topic")
        if isinstance(message, ReplyMessage):
            self._delivery.handle_reply(message, now_s)
        elif text := self._samples.add_part(message):
            self._store_payload(message, text, now_s)

    def _store_payload(self, message: SampleMessage, text: str, now_s: float) -> None:
        """Store the joined `text` of the parts that `message` completes."""
        if message.night is None:
            self._delivery.handle_batch(message.station, ReviewBatch.from_json(text))
        else:
            sample = NightSample.from_json(text)
            self._samples.save_sample(message.station, message.night.isoformat(), sample, now_s)
            self._samples.evict_samples(self._max_sample_bytes)
