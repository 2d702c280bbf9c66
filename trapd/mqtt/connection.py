"""Connections to the broker. No other package uses paho's client."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from queue import Empty, SimpleQueue
from typing import Literal, NamedTuple

from paho.mqtt.client import MQTTMessage
from paho.mqtt.enums import MQTTErrorCode
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from paho.mqtt.reasoncodes import ReasonCode
from paho.mqtt.subscribeoptions import SubscribeOptions

from trapd.config.common import MqttConfig
from trapd.errors import TrapdError
from trapd.mqtt.broker_limits import BrokerLimits, PacketTooLargeError, RetainDetector
from trapd.mqtt.client import create_client
from trapd.mqtt.connection_errors import RETAIN_NOT_SUPPORTED, describe_rejection, describe_unreachable
from trapd.mqtt.messages import Message

RESPONSE_TIMEOUT_S = 5.0
QOS_AT_LEAST_ONCE = 1
# These two apply to persistent sessions under MQTT 5.
SESSION_EXPIRY_S = 90 * 86_400
MAX_UNACKNOWLEDGED_MESSAGES = 2000


class ReceivedMessage(NamedTuple):
    topic: str
    payload: bytes
    is_retained: bool
    packet_id: int
    qos: int
    # The value of `MqttConnection.connection_count` when the message arrived.
    connection_id: int


class ConnectionFailure(NamedTuple):
    # "rejected": the broker answered with an error. "unreachable": the socket or the TLS handshake failed.
    # "closed": an open socket was closed, which also follows a rejection and `stop`.
    kind: Literal["rejected", "unreachable", "closed"]
    # The cause and the fix, for the user.
    description: str


def _ignore_event(*_: object) -> None:
    pass


class MqttConnection:
    """A connection that reconnects with exponential backoff. All callbacks run in paho's network thread.

    With `persistent_session`, the broker queues messages while the client is offline, and the caller must
    acknowledge each message. `make_will` is called before each attempt, because subscribers drop a message
    whose id they have seen. The constructor raises TrapdError if the password or a certificate does not load.
    """

    def __init__(
        self,
        config: MqttConfig,
        client_id: str = "",
        *,
        persistent_session: bool = False,
        max_reconnect_delay_s: int = 30,
        make_will: Callable[[], Message] | None = None,
        on_connect: Callable[[], object] = _ignore_event,
        on_failure: Callable[[ConnectionFailure], object] = _ignore_event,
        on_message: Callable[[ReceivedMessage], object] = _ignore_event,
        on_publish: Callable[[int, ReasonCode], object] = _ignore_event,
        on_subscribe: Callable[[list[ReasonCode]], object] = _ignore_event,
    ) -> None:
        self._config = config
        self._persistent_session = persistent_session
        self._make_will = make_will
        self._on_connect = on_connect
        self._on_failure = on_failure
        self._on_message = on_message
        self._on_publish = on_publish
        self._on_subscribe = on_subscribe
        self._client = create_client(config, client_id, persistent_session)
        self._client.reconnect_delay_set(1, max_reconnect_delay_s)
        # Each topic filter, with its value of `skip_retained`.
        self._subscriptions: dict[str, bool] = {}
        self._state_changed_s = time.monotonic()
        self.is_connected = False
        self.connection_count = 0
        # As of the last connection.
        self.limits = BrokerLimits()
        self._retain = RetainDetector()
        # For each resent message, by its current packet id: the id that `publish` returned.
        self._original_packet_ids: dict[int, int] = {}

    def __enter__(self) -> "MqttConnection":
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def state_duration_s(self) -> float:
        """The time since the connection was last established or lost."""
        return time.monotonic() - self._state_changed_s

    @property
    def supports_retain(self) -> bool:
        """True until the broker is known to lack retained messages."""
        return self._retain.is_supported is not False

    def start(self, *, fail_fast: bool = False) -> None:
        """Start connecting. With `fail_fast`, open the socket now, and raise TrapdError on failure."""
        self._register_callbacks()
        config = self._config
        if self._persistent_session and config.protocol == "5":
            properties = Properties(PacketTypes.CONNECT)  # type: ignore[no-untyped-call]
            properties.SessionExpiryInterval = SESSION_EXPIRY_S
            properties.ReceiveMaximum = MAX_UNACKNOWLEDGED_MESSAGES
            self._client.connect_async(
                config.host, config.port, config.keepalive_s, clean_start=False, properties=properties
            )
        else:
            self._client.connect_async(config.host, config.port, config.keepalive_s)
        if fail_fast:
            try:
                self._client.reconnect()
            except OSError as error:
                self.stop()
                raise TrapdError(describe_unreachable(config, error)) from None
        self._client.loop_start()

    def stop(self) -> None:
        """Disconnect, and join the network thread."""
        client = self._client
        client.disconnect()
        client.loop_stop()
        self.is_connected = False
        # paho closes its wake-up sockets only when it is finalized, so break the reference cycles.
        client.on_pre_connect = client.on_connect = client.on_connect_fail = client.on_disconnect = None
        client.on_message = client.on_publish = client.on_subscribe = None

    def check_alive(self) -> None:
        """Raise TrapdError if the network thread has died."""
        # loop_start succeeds only if no thread is running.
        if self._client.loop_start() == MQTTErrorCode.MQTT_ERR_SUCCESS:
            raise TrapdError("The MQTT network thread has died. No queued message is lost; restart trapd.")

    def subscribe(self, *topics: str, skip_retained: bool = False) -> None:
        """Subscribe now, if connected, and again after each reconnection.

        Under MQTT 5, `skip_retained` suppresses the replay of stored messages, and preserves the retain flag
        of live ones, which the broker would otherwise clear.
        """
        subscriptions = dict.fromkeys(topics, skip_retained)
        self._subscriptions = self._subscriptions | subscriptions
        if self.is_connected:
            self._send_subscriptions(subscriptions)

    def publish(self, topic: str, payload: str | bytes, *, retain: bool = False) -> int:
        """Queue a message, and return the packet id that `on_publish` receives with the broker's response.

        `retain` is dropped if the broker lacks it. Raises PacketTooLargeError if the broker would refuse it.
        """
        content = payload.encode() if isinstance(payload, str) else payload
        self.limits.check_packet_size(topic, content)
        is_retained = retain and self.supports_retain
        return self._client.publish(topic, content, qos=QOS_AT_LEAST_ONCE, retain=is_retained).mid

    def publish_at_most_once(self, topic: str, payload: str | bytes) -> None:
        """Send at QoS 0, so that a message at which the broker disconnects is not resent forever.

        `on_publish` is called once it is written to the socket. Raises PacketTooLargeError as `publish` does.
        """
        content = payload.encode() if isinstance(payload, str) else payload
        self.limits.check_packet_size(topic, content)
        self._client.publish(topic, content)

    def acknowledge(self, message: ReceivedMessage) -> None:
        # After a reconnection, the same packet id may belong to another message.
        if message.connection_id == self.connection_count:
            self._client.ack(message.packet_id, message.qos)

    def _register_callbacks(self) -> None:
        client = self._client
        client.on_pre_connect = lambda *_: self._renew_will()
        client.on_connect = lambda _client, _data, _flags, *response: self._handle_connack(*response)
        # paho calls this while it handles the exception, but does not pass the exception.
        client.on_connect_fail = lambda *_: self._handle_disconnect(sys.exc_info()[1])
        client.on_disconnect = lambda *_: self._handle_disconnect(None)
        client.on_message = lambda _client, _data, message: self._handle_message(message)
        client.on_publish = lambda _client, _data, mid, reason, _properties: self._handle_puback(mid, reason)
        client.on_subscribe = lambda _client, _data, _mid, reasons, _properties: self._handle_suback(reasons)

    def _renew_will(self) -> None:
        if self._make_will:
            will = self._make_will()
            self._client.will_set(
                will.topic, will.to_json(), qos=QOS_AT_LEAST_ONCE, retain=self._retain.is_will_retained
            )

    def _send_subscriptions(self, subscriptions: dict[str, bool]) -> None:
        if self._config.protocol == "5":
            self._client.subscribe(
                [(topic, _build_subscribe_options(skip)) for topic, skip in subscriptions.items()]
            )
        else:
            self._client.subscribe([(topic, QOS_AT_LEAST_ONCE) for topic in subscriptions])

    def _handle_connack(self, reason: ReasonCode, properties: Properties | None) -> None:
        if reason.value == RETAIN_NOT_SUPPORTED:
            self._retain.record_support(False)
        if reason.is_failure:
            self._on_failure(ConnectionFailure("rejected", describe_rejection(self._config, reason)))
            return
        self._apply_limits(BrokerLimits.from_properties(properties))
        self._resend_unacknowledged()
        self.connection_count += 1
        self._state_changed_s = time.monotonic()
        self.is_connected = True
        if self._subscriptions:
            self._send_subscriptions(self._subscriptions)
        self._on_connect()

    def _apply_limits(self, limits: BrokerLimits) -> None:
        if self._config.protocol == "5":
            self._retain.record_support(limits.supports_retain)
        self.limits = limits
        self._client.set_receive_maximum(limits.receive_maximum)

    def _resend_unacknowledged(self) -> None:
        """Queue them again within the new limits. paho would resend them all at once, and unchanged."""
        previous_ids = self._original_packet_ids
        self._original_packet_ids = {}
        for message in self._client.drop_out_messages():
            original_id = previous_ids.get(message.mid, message.mid)
            try:
                packet_id = self.publish(message.topic, bytes(message.payload), retain=message.retain)
            except PacketTooLargeError:
                self._on_publish(original_id, ReasonCode(PacketTypes.CONNACK, "Packet too large"))
            else:
                self._original_packet_ids[packet_id] = original_id

    def _handle_disconnect(self, error: BaseException | None) -> None:
        if self.is_connected:
            self._state_changed_s = time.monotonic()
            self.is_connected = False
            self._retain.record_disconnect()
        elif self._make_will and self._config.protocol != "5" and error is None:
            self._retain.record_refused_connect()
        description = describe_unreachable(self._config, error)
        self._on_failure(ConnectionFailure("unreachable" if error else "closed", description))

    def _handle_message(self, message: MQTTMessage) -> None:
        self._on_message(
            ReceivedMessage(
                topic=message.topic,
                payload=bytes(message.payload),
                is_retained=message.retain,
                packet_id=message.mid,
                qos=message.qos,
                connection_id=self.connection_count,
            )
        )

    def _handle_puback(self, packet_id: int, reason: ReasonCode) -> None:
        self._retain.record_acknowledgment()
        self._on_publish(self._original_packet_ids.pop(packet_id, packet_id), reason)

    def _handle_suback(self, reasons: list[ReasonCode]) -> None:
        self._on_subscribe(reasons)


class ConnectionErrorLog:
    """Logs each connection error once, however often reconnection attempts repeat it."""

    def __init__(self, logger: logging.Logger, suffix: str = "") -> None:
        self._logger = logger
        self._suffix = suffix
        self.last_error = ""

    def log_error(self, description: str) -> None:
        if description != self.last_error:
            self._logger.warning("%s", f"{description} {self._suffix}".rstrip())
        self.last_error = description

    def reset(self) -> None:
        self.last_error = ""


class BlockingClient:
    """A client for short tasks. Each call waits for the broker, and a failed first connection is an error."""

    def __init__(self, config: MqttConfig) -> None:
        self._config = config
        # None for an accepted connection, or the description of a rejection.
        connacks: SimpleQueue[str | None] = SimpleQueue()
        pubacks: SimpleQueue[tuple[int, ReasonCode]] = SimpleQueue()
        self._connacks = connacks
        self._pubacks = pubacks
        self._subacks: SimpleQueue[list[ReasonCode]] = SimpleQueue()
        self._messages: SimpleQueue[ReceivedMessage] = SimpleQueue()

        def handle_failure(failure: ConnectionFailure) -> None:
            if failure.kind == "rejected":
                connacks.put(failure.description)

        # The callbacks do not refer to `self`, which would be a reference cycle that keeps sockets open.
        self._connection = MqttConnection(
            config,
            on_connect=lambda: connacks.put(None),
            on_failure=handle_failure,
            on_message=self._messages.put,
            on_publish=lambda packet_id, reason: pubacks.put((packet_id, reason)),
            on_subscribe=self._subacks.put,
        )

    def __enter__(self) -> "BlockingClient":
        self._connection.start(fail_fast=True)
        try:
            error = self._connacks.get(timeout=RESPONSE_TIMEOUT_S)
        except Empty:
            error = describe_unreachable(self._config)
        if error:
            self._connection.stop()
            raise TrapdError(error)
        return self

    def __exit__(self, *_: object) -> None:
        self._connection.stop()

    @property
    def is_connected(self) -> bool:
        return self._connection.is_connected

    @property
    def limits(self) -> BrokerLimits:
        return self._connection.limits

    def subscribe(self, *topics: str) -> "SimpleQueue[ReceivedMessage]":
        """Subscribe, and return the queue of all messages that this client receives, across reconnections."""
        self._connection.subscribe(*topics)
        try:
            reasons = self._subacks.get(timeout=RESPONSE_TIMEOUT_S)
        except Empty:
            raise TrapdError(describe_unreachable(self._config)) from None
        for topic, reason in zip(topics, reasons, strict=False):
            if reason.is_failure:
                raise TrapdError(
                    f"The broker rejected the subscription to {topic} ({reason}). Check its ACL."
                )
        return self._messages

    def publish(self, topic: str, payload: str | bytes, *, retain: bool = False) -> ReasonCode | None:
        """Return the broker's response, or None on timeout: some brokers disconnect instead of rejecting."""
        packet_id = self._connection.publish(topic, payload, retain=retain)
        try:
            while True:
                acknowledged_id, reason = self._pubacks.get(timeout=RESPONSE_TIMEOUT_S)
                if acknowledged_id == packet_id:
                    return reason
        except Empty:
            return None


@contextmanager
def open_subscription(config: MqttConfig, *topics: str) -> Iterator["SimpleQueue[ReceivedMessage]"]:
    """Connect, subscribe to `topics`, and yield the queue of received messages."""
    with BlockingClient(config) as client:
        yield client.subscribe(*topics)


def _build_subscribe_options(skip_retained: bool) -> SubscribeOptions:
    if not skip_retained:
        return SubscribeOptions(qos=QOS_AT_LEAST_ONCE)
    return SubscribeOptions(
        qos=QOS_AT_LEAST_ONCE, retainAsPublished=True, retainHandling=SubscribeOptions.RETAIN_DO_NOT_SEND
    )
