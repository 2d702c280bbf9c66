"""The office's persistent session with the broker."""

import logging
from collections.abc import Iterable
from contextlib import suppress
from queue import Empty, SimpleQueue

from paho.mqtt.reasoncodes import ReasonCode

from trapd.config.common import MqttConfig
from trapd.mqtt.broker_limits import PacketTooLargeError
from trapd.mqtt.connection import (
    MAX_UNACKNOWLEDGED_MESSAGES,
    ConnectionErrorLog,
    ConnectionFailure,
    MqttConnection,
    ReceivedMessage,
)
from trapd.mqtt.messages import build_topic
from trapd.mqtt.validation import MAX_MESSAGE_BYTES, MESSAGE_TYPES_BY_KIND

log = logging.getLogger(__name__)
# One transaction stores a whole batch.
MAX_BATCH_SIZE = MAX_UNACKNOWLEDGED_MESSAGES
BACKLOG_THRESHOLD = MAX_BATCH_SIZE // 20


class Subscriber:
    """Queues the stations' messages in the network thread, for the daemon's thread to receive in batches."""

    def __init__(
        self, config: MqttConfig, client_id: str, kinds: Iterable[str] = MESSAGE_TYPES_BY_KIND
    ) -> None:
        self._broker_address = config.address
        self._kinds = list(kinds)
        self._messages: SimpleQueue[ReceivedMessage] = SimpleQueue()
        self._error_log = ConnectionErrorLog(log)
        self._connection = MqttConnection(
            config,
            client_id,
            persistent_session=True,
            on_connect=self._error_log.reset,
            on_failure=self._handle_failure,
            on_message=self._enqueue_message,
            on_publish=self._handle_puback,
            on_subscribe=self._handle_suback,
        )
        self._connection.subscribe(*(build_topic("+", kind) for kind in self._kinds))

    def __enter__(self) -> "Subscriber":
        self._connection.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._connection.stop()

    @property
    def is_connected(self) -> bool:
        return self._connection.is_connected

    @property
    def connection_count(self) -> int:
        return self._connection.connection_count

    @property
    def state_duration_s(self) -> float:
        """The time since the connection was last established or lost."""
        return self._connection.state_duration_s

    @property
    def has_backlog(self) -> bool:
        return self._messages.qsize() > BACKLOG_THRESHOLD

    def receive_batch(self, timeout_s: float) -> list[ReceivedMessage]:
        """Wait up to `timeout_s` for a message, and return it with those that are queued behind it."""
        self._connection.check_alive()
        batch = []
        with suppress(Empty):
            batch.append(self._messages.get(timeout=timeout_s))
            while len(batch) < MAX_BATCH_SIZE:
                batch.append(self._messages.get_nowait())
        return batch

    def acknowledge_batch(self, batch: Iterable[ReceivedMessage]) -> None:
        for message in batch:
            self._connection.acknowledge(message)

    def publish_message(self, topic: str, payload: str | bytes, *, retain: bool = False) -> None:
        try:
            self._connection.publish(topic, payload, retain=retain)
        except PacketTooLargeError as error:
            self._error_log.log_error(str(error))

    def _enqueue_message(self, message: ReceivedMessage) -> None:
        # Bound the queue's memory. The extra byte lets validation detect an oversized payload.
        self._messages.put(message._replace(payload=message.payload[: MAX_MESSAGE_BYTES + 1]))

    def _handle_failure(self, failure: ConnectionFailure) -> None:
        if failure.kind != "closed":
            self._error_log.log_error(failure.description)

    def _handle_puback(self, _packet_id: int, reason: ReasonCode) -> None:
        if reason.is_failure:
            self._error_log.log_error(
                f"The broker rejected a message from the office ({reason}). Check its ACL."
            )

    def _handle_suback(self, reasons: list[ReasonCode]) -> None:
        failures = [reason for reason in reasons if reason.is_failure]
        if failures:
            self._error_log.log_error(
                f"The broker rejected the subscription to trapd/# ({failures[0]}). Check its ACL."
            )
        else:
            log.info("Collecting from the broker at %s: %s", self._broker_address, ", ".join(self._kinds))
