"""The broker check of `trapd doctor`, for a station and for an office."""

import time
from typing import NamedTuple

from paho.mqtt.enums import MQTTErrorCode
from paho.mqtt.reasoncodes import ReasonCode

from trapd.config.common import MqttConfig
from trapd.errors import TrapdError
from trapd.mqtt.broker_limits import MAX_PACKET_BYTES, PacketTooLargeError
from trapd.mqtt.client import create_client
from trapd.mqtt.connection import QOS_AT_LEAST_ONCE, RESPONSE_TIMEOUT_S, BlockingClient
from trapd.mqtt.connection_errors import describe_unreachable

# A little more than one part of a night's sample, the largest message that a station sends unasked.
LARGE_PROBE_BYTES = 33_000


class BrokerReport(NamedTuple):
    summary: str
    # Empty if the broker has all that trapd uses.
    warning: str


def probe_broker(config: MqttConfig, topic: str, payload: str) -> BrokerReport:
    """Publish the JSON text `payload`, at two sizes. Raise TrapdError if no message can be delivered."""
    with BlockingClient(config) as client:
        limits = client.limits
        if limits.max_qos < QOS_AT_LEAST_ONCE:
            raise TrapdError(
                f"{config.address} does not support QoS 1, which trapd needs. Raise its max_qos."
            )
        if not _is_accepted(client.publish(topic, payload)):
            raise TrapdError(
                f"{config.address} accepts the connection, but rejects {topic}. Check its ACL, and "
                "[mqtt] username, which for a station equals [station] id."
            )
        accepts_large_messages = _accepts_large_message(client, topic, payload)
    supports_retain = (
        limits.supports_retain if config.protocol == "5" else _accepts_retained_will(config, topic, payload)
    )

    summary = f"{config.address} accepts MQTT {config.protocol}."
    if limits.max_packet_bytes < MAX_PACKET_BYTES:
        summary += f" Its packet limit is {limits.max_packet_bytes:,} bytes."
    warnings = []
    if not supports_retain:
        warnings.append(
            "It does not support retained messages. Counts are delivered, but `trapd watch` and Home "
            "Assistant start with no state. Set retain_available true."
        )
    if not accepts_large_messages:
        warnings.append(
            f"It refuses a message of {LARGE_PROBE_BYTES:,} bytes, so crops, and possibly counts, stay at "
            "the station. Raise its max_packet_size or message_size_limit."
        )
    return BrokerReport(summary, " ".join(warnings))


def _is_accepted(reason: ReasonCode | None) -> bool:
    return reason is not None and not reason.is_failure


def _accepts_large_message(client: BlockingClient, topic: str, payload: str) -> bool:
    try:
        return _is_accepted(client.publish(topic, payload.ljust(LARGE_PROBE_BYTES)))
    except PacketTooLargeError:
        return False


def _accepts_retained_will(config: MqttConfig, topic: str, payload: str) -> bool:
    """Test for retained messages without storing one: a clean disconnect discards the will."""
    client = create_client(config, "", persistent_session=False)
    client.will_set(topic, payload, qos=QOS_AT_LEAST_ONCE, retain=True)
    try:
        result = client.connect(config.host, config.port, config.keepalive_s)
    except OSError as error:
        raise TrapdError(describe_unreachable(config, error)) from None
    deadline_s = time.monotonic() + RESPONSE_TIMEOUT_S
    while (
        result == MQTTErrorCode.MQTT_ERR_SUCCESS
        and not client.is_connected()
        and time.monotonic() < deadline_s
    ):
        result = client.loop()
    is_accepted = client.is_connected()
    client.disconnect()
    return is_accepted
