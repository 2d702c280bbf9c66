"""The receiver's own broker connection, so that neither a chunk nor a rejected topic holds up a result."""

import logging
import time
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import Literal, NamedTuple

from paho.mqtt.reasoncodes import ReasonCode

from trapd.config.common import MqttConfig
from trapd.errors import TrapdError
from trapd.mqtt.chunks import MAX_CHUNK_BYTES, ChunkRequest
from trapd.mqtt.connection import ConnectionErrorLog, MqttConnection, ReceivedMessage
from trapd.mqtt.deployment import DeploymentMessage
from trapd.mqtt.desired_state import build_fleet_topic
from trapd.station.publisher import Publisher
from trapd.utils.backoff import Backoff

log = logging.getLogger(__name__)
MIN_RETRY_DELAY_S = 1.0
MAX_RETRY_DELAY_S = 900.0
# Some brokers reject a topic by disconnecting, so only a connection this long resets the backoff.
STABLE_CONNECTION_S = 60.0
# Further messages are dropped. The office repeats a desired state, and the station a request.
MAX_QUEUED_EVENTS = 64
# A longer payload is cut to this, which is still too long for either parser.
MAX_PAYLOAD_BYTES = 2 * MAX_CHUNK_BYTES
_ACL_ADVICE = "Allow the topics of the example ACL."


class LinkEvent(NamedTuple):
    kind: Literal["connected", "desired", "chunk"]
    payload: bytes = b""


class FleetLink:
    """Open while the publisher is online. After any failure it is closed, with exponential backoff."""

    def __init__(self, config: MqttConfig, station_id: str, publisher: Publisher) -> None:
        self._config = config
        self._station_id = station_id
        self._publisher = publisher
        self._error_log = ConnectionErrorLog(log, "Counts and alerts are not affected.")
        self._connection: MqttConnection | None = None
        # paho's thread puts callbacks here. Each connection has its own queue.
        self._callbacks: SimpleQueue[Callable[[], LinkEvent | None]] = SimpleQueue()
        self._backoff = Backoff(MIN_RETRY_DELAY_S, MAX_RETRY_DELAY_S)
        self._connected_s = 0.0
        self.is_connected = False

    def poll_event(self, timeout_s: float) -> LinkEvent | None:
        """Open or close the connection as needed, and wait up to `timeout_s` for an event."""
        try:
            if not self._publisher.is_online():
                self.close()
                # The failure was the network's, and the publisher detects its end.
                self._backoff.schedule_attempt(0)
            elif self._connection:
                self._connection.check_alive()
            elif self._backoff.is_due:
                self._open_connection()
            return self._callbacks.get(timeout=timeout_s)()
        except Empty:
            return None
        except TrapdError as error:
            self._back_off(str(error))
            return None

    def publish_report(self, message: DeploymentMessage) -> None:
        if self._connection:
            try:
                self._connection.publish(
                    message.topic, message.to_json(), retain=self._publisher.supports_retain
                )
            except TrapdError as error:
                self._back_off(str(error))

    def request_chunk(self, request: ChunkRequest) -> None:
        if self._connection:
            topic = build_fleet_topic(self._station_id, "fetch")
            self._connection.publish_at_most_once(topic, request.to_json())

    def close(self) -> None:
        if self._connection:
            self._connection.stop()
            self._connection = None
            self._callbacks = SimpleQueue()
        self.is_connected = False

    def _open_connection(self) -> None:
        callbacks = self._callbacks
        desired_topic = build_fleet_topic(self._station_id, "desired")

        def enqueue_message(message: ReceivedMessage) -> None:
            kind: Literal["desired", "chunk"] = "desired" if message.topic == desired_topic else "chunk"
            event = LinkEvent(kind, message.payload[:MAX_PAYLOAD_BYTES])
            if callbacks.qsize() < MAX_QUEUED_EVENTS:
                callbacks.put(lambda: event)

        self._connection = MqttConnection(
            self._config,
            f"trapd-{self._station_id}.fleet",
            on_failure=lambda failure: callbacks.put(lambda: self._back_off(failure.description)),
            on_subscribe=lambda reasons: callbacks.put(lambda: self._handle_suback(reasons)),
            on_publish=lambda _packet_id, reason: callbacks.put(lambda: self._handle_puback(reason)),
            on_message=enqueue_message,
        )
        self._connection.subscribe(desired_topic, build_fleet_topic(self._station_id, "chunk"))
        self._connection.start()

    def _handle_suback(self, reasons: list[ReasonCode]) -> LinkEvent:
        if any(reason.is_failure for reason in reasons):
            raise TrapdError(f"The broker rejected the subscription to trapd-fleet/. {_ACL_ADVICE}")
        self.is_connected = True
        self._connected_s = time.monotonic()
        return LinkEvent("connected")

    def _handle_puback(self, reason: ReasonCode) -> None:
        if reason.is_failure:
            raise TrapdError(
                f"The broker rejected trapd/{self._station_id}/deployment ({reason}). {_ACL_ADVICE}"
            )

    def _back_off(self, description: str) -> None:
        if self.is_connected and time.monotonic() > self._connected_s + STABLE_CONNECTION_S:
            self._backoff.record_success()
            self._error_log.reset()
        self.close()
        self._error_log.log_error(f"Cannot receive the office's settings or models. {description}")
        self._backoff.record_failure()
