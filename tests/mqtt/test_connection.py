import logging
from queue import SimpleQueue

import pytest

from trapd.errors import TrapdError
from trapd.mqtt.connection import BlockingClient, ConnectionErrorLog, MqttConnection

TIMEOUT_S = 30


@pytest.mark.parametrize("protocol", ["5", "3.1.1"])
def test_connection_renews_subscription_after_broker_restart(mosquitto, protocol):
    subacks = SimpleQueue()
    messages = SimpleQueue()
    config = mosquitto.config.model_copy(update={"protocol": protocol})
    connection = MqttConnection(config, on_subscribe=subacks.put, on_message=messages.put)
    connection.subscribe("test")
    with connection:
        subacks.get(timeout=TIMEOUT_S)
        mosquitto.restart()
        subacks.get(timeout=TIMEOUT_S)
        connection.check_alive()
        connection.publish("test", "payload")
        message = messages.get(timeout=TIMEOUT_S)
    assert message.payload == b"payload"
    assert message.connection_id == 2


def test_connection_reports_kind_of_failure(mosquitto):
    failures = SimpleQueue()
    mosquitto.stop()
    with MqttConnection(mosquitto.config, on_failure=failures.put):
        assert failures.get(timeout=TIMEOUT_S).kind == "unreachable"
    failures = SimpleQueue()
    mosquitto.start(anonymous=False)
    with MqttConnection(mosquitto.config, on_failure=failures.put):
        assert failures.get(timeout=TIMEOUT_S).kind == "rejected"


def test_blocking_client_raises_if_broker_is_down(mosquitto):
    mosquitto.stop()
    with pytest.raises(TrapdError, match=mosquitto.address), BlockingClient(mosquitto.config):
        pass


def test_blocking_client_raises_if_login_is_rejected(mosquitto):
    mosquitto.restart(anonymous=False)
    with pytest.raises(TrapdError, match=r"\[mqtt\] username"), BlockingClient(mosquitto.config):
        pass


def test_error_log_suppresses_repeats_until_reset(caplog):
    error_log = ConnectionErrorLog(logging.getLogger("test"), "Suffix.")
    for description in ("A.", "A.", "B."):
        error_log.log_error(description)
    error_log.reset()
    error_log.log_error("B.")
    assert caplog.messages == ["A. Suffix.", "B. Suffix.", "B. Suffix."]
