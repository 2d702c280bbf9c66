"""A broker's limits: those that it announces under MQTT 5, and the detection of one under MQTT 3.1.1."""

from dataclasses import dataclass

from paho.mqtt.properties import Properties

from trapd.errors import TrapdError

MAX_PACKET_BYTES = 268_435_460
MAX_RECEIVE_MAXIMUM = 65_535
# A PUBLISH packet's type, topic length, packet id and property length.
_FIXED_PUBLISH_BYTES = 6
_LENGTH_BITS_PER_BYTE = 7
_MAX_LENGTH_BYTES = 4


class PacketTooLargeError(TrapdError):
    """A message exceeds the broker's Maximum Packet Size. Sending it would close the connection."""


@dataclass(frozen=True)
class BrokerLimits:
    """The defaults are the protocol's own. They also apply under MQTT 3.1.1, which announces nothing."""

    receive_maximum: int = MAX_RECEIVE_MAXIMUM
    max_packet_bytes: int = MAX_PACKET_BYTES
    max_qos: int = 2
    supports_retain: bool = True

    @classmethod
    def from_properties(cls, properties: Properties | None) -> "BrokerLimits":
        return cls(
            receive_maximum=getattr(properties, "ReceiveMaximum", cls.receive_maximum),
            max_packet_bytes=getattr(properties, "MaximumPacketSize", cls.max_packet_bytes),
            max_qos=getattr(properties, "MaximumQoS", cls.max_qos),
            supports_retain=bool(getattr(properties, "RetainAvailable", cls.supports_retain)),
        )

    def get_max_payload_bytes(self, topic: str) -> int:
        """Return a payload size that the broker accepts on `topic`, within 3 bytes of the largest."""
        return self.max_packet_bytes - len(topic.encode()) - _FIXED_PUBLISH_BYTES - _MAX_LENGTH_BYTES

    def check_packet_size(self, topic: str, payload: bytes) -> None:
        """Raise PacketTooLargeError if the broker would not accept this message at QoS 1."""
        size_bytes = len(topic.encode()) + len(payload) + _FIXED_PUBLISH_BYTES
        # The length field counts all but itself and the packet's type.
        size_bytes += -(-(size_bytes - 1).bit_length() // _LENGTH_BITS_PER_BYTE)
        if size_bytes > self.max_packet_bytes:
            raise PacketTooLargeError(
                f"A message on {topic} has {size_bytes:,} bytes, and the broker accepts at most "
                f"{self.max_packet_bytes:,}. Raise its max_packet_size."
            )


class RetainDetector:
    """Detects an MQTT 3.1.1 broker without retained messages, which refuses them by closing the socket.

    A bad link does that too, so it takes two signs: only a will that is not retained is accepted, and that
    connection is closed before any message is acknowledged. A station's first message is retained.
    """

    def __init__(self) -> None:
        self.is_will_retained = True
        # None until it is known.
        self.is_supported: bool | None = None

    def record_refused_connect(self) -> None:
        if self.is_supported is None:
            self.is_will_retained = not self.is_will_retained

    def record_disconnect(self) -> None:
        if self.is_supported is None:
            self.record_support(self.is_will_retained)

    def record_acknowledgment(self) -> None:
        if self.is_supported is None:
            self.record_support(True)

    def record_support(self, is_supported: bool) -> None:
        """Set the result. An MQTT 5 broker states it."""
        self.is_supported = is_supported
        self.is_will_retained = is_supported
