import select
import socket

import pytest

from support.mosquitto import ExampleBroker
from support.waiting import wait_until
from trapd.config.common import MqttConfig
from trapd.errors import TrapdError
from trapd.mqtt.broker_limits import PacketTooLargeError, RetainDetector
from trapd.mqtt.connection import BlockingClient, MqttConnection
from trapd.mqtt.diagnostics import probe_broker

# With the topic "t" and a payload of one byte.
PUBLISH_BYTES = 9


def serve_connection(server, receive_maximum, acknowledgment_count):
    """Act as a slow MQTT 5 broker. Return the acknowledged payloads, and the most messages outstanding."""
    client_socket, _ = server.accept()
    with client_socket:
        client_socket.settimeout(30)
        client_socket.recv(9999)
        client_socket.sendall(bytes([0x20, 6, 0, 0, 3, 0x21, 0, receive_maximum]))
        outstanding = []
        payloads = []
        max_outstanding_count = 0
        while len(payloads) < acknowledgment_count:
            while not outstanding or select.select([client_socket], [], [], 0.02)[0]:
                outstanding.append(client_socket.recv(PUBLISH_BYTES, socket.MSG_WAITALL))
                assert len(outstanding[-1]) == PUBLISH_BYTES
            max_outstanding_count = max(max_outstanding_count, len(outstanding))
            packet = outstanding.pop(0)
            client_socket.sendall(b"\x40\x02" + packet[5:7])
            payloads.append(packet[-1])
        # Unread data would make the close a reset, which can discard the acknowledgments.
        client_socket.shutdown(socket.SHUT_WR)
        while client_socket.recv(9999):
            pass
    return payloads, max_outstanding_count


def test_receive_maximum_holds_for_backlog_and_after_reconnection():
    acknowledged_ids = []
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(30)
        config = MqttConfig(host="127.0.0.1", port=server.getsockname()[1])
        connection = MqttConnection(
            config, "a", on_publish=lambda packet_id, _: acknowledged_ids.append(packet_id)
        )
        packet_ids = [connection.publish("t", bytes([index])) for index in range(30)]
        with connection:
            first_payloads, first_count = serve_connection(server, 10, 12)
            second_payloads, second_count = serve_connection(server, 3, 18)
            wait_until(lambda: len(acknowledged_ids) == 30)
    assert first_count <= 10
    assert second_count <= 3
    assert first_payloads + second_payloads == list(range(30))
    assert acknowledged_ids == packet_ids


@pytest.mark.parametrize(
    ("max_packet_bytes", "max_payload_bytes"), [(100, 92), (1000, 991), (20_000, 19_990)]
)
def test_packet_size_limit_is_exact(mosquitto, max_packet_bytes, max_payload_bytes):
    mosquitto.restart(extra_config=f"max_packet_size {max_packet_bytes}")
    with BlockingClient(mosquitto.config) as client:
        with pytest.raises(PacketTooLargeError):
            client.publish("t", "x" * (max_payload_bytes + 1))
        assert not client.publish("t", "x" * max_payload_bytes).is_failure


def test_one_dropped_connection_does_not_disable_retain():
    detector = RetainDetector()
    detector.record_refused_connect()
    detector.record_acknowledgment()
    detector.record_disconnect()
    assert detector.is_supported
    assert detector.is_will_retained


@pytest.mark.parametrize("protocol", ["5", "3.1.1"])
@pytest.mark.parametrize(
    ("broker_option", "expected_keys"),
    [
        ("", []),
        ("retain_available false", ["retain_available"]),
        ("max_packet_size 5000", ["max_packet_size"]),
    ],
)
def test_broker_probe_names_missing_feature(mosquitto, protocol, broker_option, expected_keys):
    mosquitto.restart(extra_config=broker_option)
    report = probe_broker(mosquitto.config.model_copy(update={"protocol": protocol}), "t", "{}")
    assert [key for key in ("retain_available", "max_packet_size") if key in report.warning] == expected_keys


def test_broker_probe_fails_without_qos_1(mosquitto):
    mosquitto.restart(extra_config="max_qos 0")
    with pytest.raises(TrapdError, match="max_qos"):
        probe_broker(mosquitto.config, "t", "{}")


def test_example_broker_stays_connected_after_rejected_publish():
    with ExampleBroker("a") as broker, BlockingClient(broker.make_login_config("a")) as client:
        reasons = [client.publish(topic, "{}") for topic in ("trapd/b/night", "trapd/a/sample") * 5]
        assert [reason.is_failure for reason in reasons] == [True, False] * 5
        assert client._connection.connection_count == 1
