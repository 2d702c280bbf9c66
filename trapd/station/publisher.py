"""The publisher thread: drains the outbox. A message is deleted only after the broker has acknowledged it."""

import logging
import math
import sqlite3
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from datetime import datetime
from functools import partial
from queue import Empty, SimpleQueue
from threading import Event

from paho.mqtt.reasoncodes import ReasonCode
from tenacity import Retrying, retry_if_exception_type, wait_fixed

from trapd.config.common import MqttConfig
from trapd.errors import TrapdError
from trapd.mqtt.broker_limits import PacketTooLargeError
from trapd.mqtt.connection import ConnectionErrorLog, ConnectionFailure, MqttConnection, ReceivedMessage
from trapd.mqtt.messages import INSTANCE_ID, Message, OfflineReason, ReplyMessage, StatusMessage, build_topic
from trapd.station.db.database import Database
from trapd.station.db.outbox import OutboxMessage, delete_messages, fetch_pending_messages, to_outbox_message
from trapd.station.deferred_messages import DeferredMessages

log = logging.getLogger(__name__)
MAX_IN_FLIGHT = 16
RETRY_INTERVAL_S = 30
HEARTBEAT_INTERVAL_S = 1.0
SHUTDOWN_TIMEOUT_S = 3.0
OFFLINE_STATUS_TIMEOUT_S = 1.0
SUSPEND_TIMEOUT_S = 30.0
# Between two windows of a backlog, no message is in flight for at most this long.
MAX_REFILL_DELAY_S = 2.0
# Some brokers reject a message by disconnecting, and paho would resend it first on every connection. After
# this many disconnects with no acknowledgment in between, the client is replaced.
MAX_UNACKNOWLEDGED_DISCONNECTS = 3


class Publisher:
    """The station's `MessageSink`.

    All state belongs to the thread that calls `run`. Other threads, paho's included, only enqueue callbacks.
    """

    def __init__(
        self,
        config: MqttConfig,
        station_id: str,
        database: Database,
        get_time: Callable[[], datetime],
        on_heartbeat: Callable[[], None] = lambda: None,
    ) -> None:
        self._config = config
        self._station_id = station_id
        self._database = database
        self._get_time = get_time
        self._on_heartbeat = on_heartbeat
        self._on_command: Callable[[ReceivedMessage], None] | None = None
        self._error_log = ConnectionErrorLog(log, "Results remain in the outbox.")
        self._callbacks: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._is_online = False
        self.supports_retain = True
        # Finite while the connection is closing or closed, for a stop or a suspension.
        self._disconnect_deadline_s = math.inf
        self._is_stopping = False
        # Set while suspended.
        self._sleeping_until: datetime | None = None
        self._suspended_event = Event()
        # When the last command arrived or the last result was delivered, on the monotonic clock.
        self.last_activity_s = -math.inf

        # By packet id. paho resends these after a reconnection.
        self._in_flight: dict[int, OutboxMessage] = {}
        # Slow start, since Mosquitto 2.0.11 disconnects at each rejection.
        self._window_size = 1
        self._unacknowledged_disconnect_count = 0
        # Acknowledged by the broker, but not yet deleted from the outbox.
        self._delivered_ids: set[str] = set()
        # Messages that exist only in memory, by id.
        self._unsaved: dict[str, OutboxMessage] = {}
        # The same ids, but other threads add to it at once and read it.
        self._unsaved_ids: set[str] = set()

        # The latest message of each retained topic, by topic.
        self._retained_topics = {build_topic(station_id, kind) for kind in ("status", "health")}
        self._pending_retained: dict[str, OutboxMessage] = {}
        self._sent_retained: dict[str, OutboxMessage] = {}

        # When each rejected topic is next probed, with one message, so that it blocks no other topic.
        self._topic_retry_times_s: dict[str, float] = {}
        self._next_poll_s = math.inf
        self._deferred = DeferredMessages()

    def subscribe_to_commands(self, on_command: Callable[[ReceivedMessage], None]) -> None:
        """Register a callback for paho's thread. Call this before `run`."""
        self._on_command = on_command

    def is_online(self) -> bool:
        return self._is_online

    def is_suspended(self) -> bool:
        return self._sleeping_until is not None

    def has_messages_in_flight(self) -> bool:
        return bool(self._in_flight)

    def is_delivering(self) -> bool:
        """Return whether a message awaits the broker's acknowledgment, or another may be about to follow."""
        is_refilling = time.monotonic() < self.last_activity_s + MAX_REFILL_DELAY_S
        return self._is_online and (bool(self._in_flight) or is_refilling)

    def notify_outbox(self) -> None:
        self._callbacks.put(lambda: None)

    def send_unsaved(self, message: Message) -> None:
        """Send `message` from memory: a reply, or a result that cannot be written to the outbox."""
        self._unsaved_ids.add(message.id)
        self._callbacks.put(partial(self._unsaved.setdefault, message.id, to_outbox_message(message)))

    def is_unsaved(self, message_id: str) -> bool:
        """Return whether a message from `send_unsaved` still awaits the broker's acknowledgment."""
        return message_id in self._unsaved_ids

    def publish_retained(self, message: Message) -> None:
        """Publish `message` as retained. It replaces any unsent message on its topic."""
        self._callbacks.put(partial(self._set_retained, to_outbox_message(message)))

    def stop(self) -> None:
        """Make `run` deliver for up to `SHUTDOWN_TIMEOUT_S`, publish the offline status, and return."""
        self._callbacks.put(self._begin_shutdown)

    def suspend(self, until: datetime) -> None:
        """Deliver as `stop` does, publish the sleeping status, and wait until the connection is closed.

        The broker then discards the last will, which would replace that status when the power goes off.
        """
        self._suspended_event.clear()
        self._callbacks.put(partial(self._begin_suspension, until))
        self._suspended_event.wait(SUSPEND_TIMEOUT_S)

    def resume(self) -> None:
        self._callbacks.put(self._end_suspension)

    def run(self) -> None:
        while not self._is_stopping:
            if self._sleeping_until:
                self._suspended_event.set()
                self._run_callbacks()
            elif connection := self._create_connection_with_retry():
                with connection:
                    self._drain_outbox(connection)
                    if self._is_online and self._is_disconnecting:
                        self._publish_offline_status(connection)
                    self._delete_delivered()
                self._requeue_in_flight()

    @property
    def _is_disconnecting(self) -> bool:
        return self._disconnect_deadline_s < math.inf

    def _begin_shutdown(self) -> None:
        self._is_stopping = True
        self._disconnect_deadline_s = time.monotonic() + SHUTDOWN_TIMEOUT_S

    def _begin_suspension(self, until: datetime) -> None:
        self._sleeping_until = until
        self._disconnect_deadline_s = time.monotonic() + SHUTDOWN_TIMEOUT_S

    def _end_suspension(self) -> None:
        self._sleeping_until = None
        if not self._is_stopping:
            self._disconnect_deadline_s = math.inf

    def _set_retained(self, message: OutboxMessage) -> None:
        self._pending_retained[message.topic] = message

    def _create_connection_with_retry(self) -> MqttConnection | None:
        """Return a connection, or None if none is needed. An unreadable secret must not stop counting."""
        retrying = Retrying(
            retry=retry_if_exception_type(TrapdError),
            wait=wait_fixed(RETRY_INTERVAL_S),
            sleep=self._run_callbacks_for,
        )
        return retrying(self._create_connection)

    def _create_connection(self) -> MqttConnection | None:
        if self._is_disconnecting:
            return None
        try:
            connection = MqttConnection(
                self._config,
                f"trapd-{self._station_id}",
                max_reconnect_delay_s=RETRY_INTERVAL_S,
                make_will=partial(self._build_status, "connection_lost"),
                on_connect=self._defer_callback(self._handle_connect),
                on_failure=self._defer_callback(self._handle_failure),
                on_publish=self._defer_callback(self._handle_acknowledgment),
                on_message=self._handle_command,
            )
        except TrapdError as error:
            self._error_log.log_error(str(error))
            raise
        if self._on_command:
            # The session is clean, so the broker queues no command for an offline station.
            connection.subscribe(build_topic(self._station_id, "command"), skip_retained=True)
        return connection

    def _defer_callback(self, callback: Callable[..., None]) -> Callable[..., None]:
        """Return a wrapper for paho's thread that runs `callback` on the publisher's thread."""
        return lambda *arguments: self._callbacks.put(partial(callback, *arguments))

    def _run_callbacks(self, timeout_s: float = HEARTBEAT_INTERVAL_S) -> bool:
        """Run all queued callbacks, so that one disk write serves many acknowledgments.

        Returns False if none arrived within `timeout_s`.
        """
        self._on_heartbeat()
        try:
            callback = self._callbacks.get(timeout=timeout_s)
        except Empty:
            return False
        callback()
        while not self._callbacks.empty():
            self._callbacks.get()()
        return True

    def _run_callbacks_for(self, duration_s: float) -> None:
        deadline_s = time.monotonic() + duration_s
        while not self._is_disconnecting and time.monotonic() < deadline_s:
            self._run_callbacks()

    def _drain_outbox(self, connection: MqttConnection) -> None:
        """Publish until shutdown, or until `connection` must be replaced."""
        while (
            time.monotonic() < self._disconnect_deadline_s
            and self._unacknowledged_disconnect_count < MAX_UNACKNOWLEDGED_DISCONNECTS
        ):
            has_changes = self._run_callbacks()
            self.supports_retain = connection.supports_retain
            if self._is_online and (has_changes or time.monotonic() >= self._next_poll_s):
                self._publish_pending(connection)
            if self._is_disconnecting and not (self._is_online and self._in_flight):
                return
            connection.check_alive()

    def _publish_pending(self, connection: MqttConnection) -> None:
        now_s = time.monotonic()
        blocked_topics = {
            topic: retry_s for topic, retry_s in self._topic_retry_times_s.items() if retry_s > now_s
        }
        self._next_poll_s = min(blocked_topics.values(), default=now_s + RETRY_INTERVAL_S)
        for topic in self._pending_retained.keys() - blocked_topics.keys():
            self._sent_retained[topic] = self._pending_retained.pop(topic)
            self._publish_message(connection, self._sent_retained[topic])
        capacity = self._window_size - len(self._in_flight)
        # Refilling only a half-empty window batches the database's reads and deletes.
        if capacity < self._window_size / 2:
            return
        self._delete_delivered()
        for message in self._fetch_next_messages(capacity, blocked_topics):
            self._publish_message(connection, message)
            if message.topic in self._topic_retry_times_s:
                self._topic_retry_times_s[message.topic] = now_s + RETRY_INTERVAL_S
                return

    def _fetch_next_messages(self, limit: int, blocked_topics: Collection[str]) -> list[OutboxMessage]:
        """Return up to `limit` unsent messages from the outbox and from memory, urgent ones first."""
        sent_ids = self._delivered_ids | {message.id for message in self._in_flight.values()}
        excluded_ids = sent_ids | self._deferred.get_ids()
        stored_messages: list[OutboxMessage] = []
        # The analysis thread hits the same database error, and reports or repairs it.
        with suppress(sqlite3.Error), self._database.connect() as connection:
            stored_messages = fetch_pending_messages(connection, limit, excluded_ids, blocked_topics)
        messages_by_id = {message.id: message for message in stored_messages}
        for message in self._unsaved.values():
            if message.id not in excluded_ids and message.topic not in blocked_topics:
                messages_by_id[message.id] = message
        return sorted(messages_by_id.values(), key=lambda message: not message.is_urgent)[:limit]

    def _publish_message(self, connection: MqttConnection, message: OutboxMessage) -> None:
        is_retained = message.topic in self._retained_topics
        try:
            packet_id = connection.publish(message.topic, message.payload, retain=is_retained)
        except PacketTooLargeError as error:
            self._handle_oversized(message, str(error))
        else:
            self._in_flight[packet_id] = message

    def _handle_oversized(self, message: OutboxMessage, description: str) -> None:
        """Keep a result for a later connection. Replace a reply by one that tells its requester the cause."""
        self._error_log.log_error(description)
        if message.topic == build_topic(self._station_id, "reply"):
            self._discard_unsaved(message.id)
            reply = ReplyMessage.from_json(message.payload)
            if reply.outcome != "oversized":
                self.send_unsaved(
                    reply.model_copy(update={"outcome": "oversized", "text": description, "result": {}})
                )
        elif message.topic not in self._retained_topics:
            self._deferred.record_oversized(message.id)
        self.notify_outbox()

    def _publish_offline_status(self, connection: MqttConnection) -> None:
        status = self._build_status("sleeping" if self._sleeping_until else "stopped")
        self._publish_message(connection, to_outbox_message(status))
        while self._in_flight and time.monotonic() < self._disconnect_deadline_s + OFFLINE_STATUS_TIMEOUT_S:
            self._run_callbacks()

    def _delete_delivered(self) -> None:
        if self._delivered_ids:
            with suppress(sqlite3.Error), self._database.connect() as connection:
                delete_messages(connection, self._delivered_ids)
                self._delivered_ids.clear()

    def _handle_command(self, message: ReceivedMessage) -> None:
        """Runs in paho's thread."""
        self.last_activity_s = time.monotonic()
        if self._on_command:
            self._on_command(message)

    def _handle_connect(self) -> None:
        log.info("Connected to the broker at %s", self._config.address)
        self._is_online = True
        self._error_log.reset()
        self._deferred.release_oversized()
        # A restarted broker may have lost the retained messages.
        self._pending_retained = self._sent_retained | self._pending_retained
        self._set_retained(to_outbox_message(self._build_status(None)))

    def _handle_failure(self, failure: ConnectionFailure) -> None:
        if self._is_disconnecting:
            self._is_online = False
            return
        if failure.kind == "rejected":
            self._error_log.log_error(failure.description)
            return
        if self._is_online and self._in_flight:
            self._unacknowledged_disconnect_count += 1
        # A disconnect that follows a rejection must not be reported as an unreachable broker.
        is_unexpected_disconnect = self._is_online and not self._topic_retry_times_s
        if failure.kind == "unreachable" or is_unexpected_disconnect or not self._error_log.last_error:
            self._error_log.log_error(failure.description)
        self._is_online = False

    def _handle_acknowledgment(self, packet_id: int, reason: ReasonCode) -> None:
        message = self._in_flight.pop(packet_id, None)
        if message is None:
            return
        self._unacknowledged_disconnect_count = 0
        if reason.is_failure:
            self._requeue_message(message)
            self._handle_rejection(message, str(reason))
            return
        self._window_size = min(self._window_size + 1, MAX_IN_FLIGHT)
        self._topic_retry_times_s.pop(message.topic, None)
        self._discard_unsaved(message.id)
        self._delivered_ids.add(message.id)
        self._deferred.record_delivery(message.id)
        if message.topic not in self._retained_topics:
            self.last_activity_s = time.monotonic()

    def _handle_rejection(self, message: OutboxMessage, reason: str) -> None:
        # A reply is dropped: its requester times out before the retry, and each resend costs mobile data.
        if message.topic == build_topic(self._station_id, "reply"):
            self._discard_unsaved(message.id)
        elif message.topic not in self._retained_topics:
            self._deferred.record_rejection(message.id)
        self._topic_retry_times_s[message.topic] = time.monotonic() + RETRY_INTERVAL_S
        self._window_size = 1
        self._error_log.log_error(
            f"The broker rejected {message.topic} ({reason}). Check its ACL and size limits."
        )

    def _discard_unsaved(self, message_id: str) -> None:
        self._unsaved.pop(message_id, None)
        self._unsaved_ids.discard(message_id)

    def _requeue_message(self, message: OutboxMessage) -> None:
        """Queue a retained message again. Any other is still in the outbox or in `_unsaved`."""
        if message.topic in self._retained_topics:
            self._pending_retained.setdefault(message.topic, message)

    def _requeue_in_flight(self) -> None:
        """Take back the messages of a discarded connection, and treat the oldest as rejected if it failed."""
        self._run_callbacks(timeout_s=0)
        messages = list(self._in_flight.values())
        for message in messages:
            self._requeue_message(message)
        if messages and not self._is_disconnecting:
            self._handle_rejection(messages[0], "it disconnects, or the network is failing")
        self._in_flight.clear()
        self._is_online = False
        self._unacknowledged_disconnect_count = 0

    def _build_status(self, offline_reason: OfflineReason | None) -> StatusMessage:
        return StatusMessage(
            station=self._station_id,
            time=self._get_time(),
            state="offline" if offline_reason else "online",
            instance_id=INSTANCE_ID,
            reason=offline_reason,
            sleeping_until=self._sleeping_until if offline_reason == "sleeping" else None,
        )
