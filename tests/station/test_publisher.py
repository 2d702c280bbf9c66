import json
import socket
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import datetime

import pytest
import trustme

from support.mosquitto import RecordingSubscriber, TcpProxy
from support.station_harness import StationHarness, make_insects
from support.stations import read_outbox_messages
from support.waiting import wait_until
from trapd.config.common import MqttConfig
from trapd.mqtt.connection import ConnectionErrorLog, open_subscription
from trapd.mqtt.messages import ReplyMessage
from trapd.station.db.database import Database, migrate_database
from trapd.station.publisher import Publisher

SWEEP_TOPIC = "trapd/test/sweep"
PASSWORD = "稻 s3cret "


def count_pending(state_dir):
    return len(read_outbox_messages(state_dir, "%"))


def wait_until_drained(state_dir, timeout_s=30):
    wait_until(lambda: count_pending(state_dir) == 0, timeout_s)


def fill_outbox(state_dir, message_count, kind):
    database = Database(state_dir)
    migrate_database(database.path)
    with database.transaction() as connection:
        for index in range(message_count):
            payload = json.dumps({"id": index, "schema": f"trapd/{kind}/1"})
            connection.execute(
                "INSERT INTO outbox (id, topic, payload, urgent) VALUES (?, ?, ?, 0)",
                [f"{kind} {index}", f"trapd/test/{kind}", payload],
            )


@contextmanager
def run_publisher(state_dir, config, backlog=0):
    fill_outbox(state_dir, backlog, "sweep")
    publisher = Publisher(config, "test", Database(state_dir), lambda: datetime.now().astimezone())
    with ThreadPoolExecutor() as executor:
        task = executor.submit(publisher.run)
        try:
            yield publisher
        finally:
            publisher.stop()
        task.result()


def override_config(config, **values):
    """Return a validated copy of `config`. Paths are converted to strings."""
    overrides = {key: value if isinstance(value, int) else str(value) for key, value in values.items()}
    return MqttConfig.model_validate(config.model_dump() | overrides)


@pytest.fixture
def login_config(mosquitto):
    password_path = mosquitto.directory / "passwords"
    subprocess.run(["mosquitto_passwd", "-b", "-c", password_path, "station", PASSWORD], check=True)
    password_path.chmod(0o644)
    mosquitto.restart(anonymous=False, extra_config=f"password_file {password_path}")
    return override_config(mosquitto.config, username="station")


@pytest.mark.parametrize("protocol", ["5", "3.1.1"])
def test_backlog_is_delivered_in_order(tmp_path, mosquitto, protocol):
    config = override_config(mosquitto.config, protocol=protocol)
    with open_subscription(config, SWEEP_TOPIC) as messages, run_publisher(tmp_path, config, backlog=100):
        received_ids = [json.loads(messages.get(timeout=30).payload)["id"] for _ in range(100)]
        assert received_ids == list(range(100))
        wait_until_drained(tmp_path)


def test_thirty_day_backlog_delivers_alerts_first(tmp_path, mosquitto):
    harness = StationHarness(tmp_path)
    for night_index in range(30):
        insect_count = 150 if night_index in (9, 29) else 5
        harness.record_night(night_index, make_insects(insect_count, z_mm=10 + 30 * (night_index % 10)))
    backlog = read_outbox_messages(tmp_path, "%")
    alerts = read_outbox_messages(tmp_path, "alert")
    with RecordingSubscriber(mosquitto.config.port) as subscriber, run_publisher(tmp_path, mosquitto.config):
        wait_until(lambda: len(subscriber.messages) > len(backlog))
        wait_until_drained(tmp_path)
    assert len(alerts) == 5
    assert len(subscriber.get_messages("sweep")) == 270
    expected_order = alerts + [message for message in backlog if message not in alerts]
    assert [message for message in subscriber.messages if message in backlog] == expected_order


def test_messages_are_kept_until_broker_starts(tmp_path, mosquitto, caplog):
    mosquitto.stop()
    with run_publisher(tmp_path, mosquitto.config, backlog=3):
        wait_until(lambda: mosquitto.address in caplog.text)
        assert count_pending(tmp_path) == 3
        mosquitto.start()
        wait_until_drained(tmp_path)


def test_captive_portal_on_broker_port_does_not_end_publisher(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as portal:
        portal.settimeout(30)
        with run_publisher(tmp_path, MqttConfig(host="127.0.0.1", port=portal.getsockname()[1]), backlog=3):
            for _ in range(2):
                client_socket, _ = portal.accept()
                with client_socket:
                    client_socket.recv(9999)
                    client_socket.sendall(b"HTTP/1.1 302 Found\r\nLocation: /top-up\r\n\r\n" + b"." * 99)
    assert count_pending(tmp_path) == 3


def test_half_open_connection_is_replaced_and_message_resent(tmp_path, mosquitto):
    with TcpProxy(mosquitto.config.port) as proxy, RecordingSubscriber(mosquitto.config.port) as subscriber:
        config = override_config(mosquitto.config, port=proxy.port, keepalive_s=1)
        with run_publisher(tmp_path, config) as publisher:
            wait_until(lambda: subscriber.get_messages("status"))
            proxy.dropped_directions = {"down"}
            StationHarness(tmp_path).record_sweep(0, 18, make_insects(1))
            publisher.notify_outbox()
            wait_until(lambda: subscriber.get_messages("sweep"))
            assert read_outbox_messages(tmp_path)
            proxy.dropped_directions = set()
            wait_until_drained(tmp_path)
        wait_until(lambda: len(subscriber.get_messages("sweep")) >= 2)
    original, duplicate, *_ = subscriber.get_messages("sweep")
    assert original == duplicate


def test_publisher_is_delivering_until_acknowledgment(tmp_path, mosquitto):
    with TcpProxy(mosquitto.config.port) as proxy:
        config = override_config(mosquitto.config, port=proxy.port)
        with run_publisher(tmp_path, config, backlog=1) as publisher:
            wait_until_drained(tmp_path)
            wait_until(lambda: not publisher.is_delivering())
            proxy.dropped_directions = {"down"}
            fill_outbox(tmp_path, 1, "night")
            publisher.notify_outbox()
            wait_until(publisher.is_delivering)
            assert count_pending(tmp_path) == 1


@pytest.mark.parametrize(
    "broker_options", [{"acl": "topic read #"}, {"anonymous": False}], ids=["topic", "connection"]
)
def test_rejected_messages_stay_in_outbox(tmp_path, mosquitto, monkeypatch, broker_options):
    error_counts = Counter()
    log_error = ConnectionErrorLog.log_error

    def count_error(error_log, description):
        error_counts[description] += 1
        log_error(error_log, description)

    monkeypatch.setattr(ConnectionErrorLog, "log_error", count_error)
    monkeypatch.setattr("trapd.station.publisher.RETRY_INTERVAL_S", 2)
    mosquitto.restart(**broker_options)
    with run_publisher(tmp_path, mosquitto.config, backlog=3):
        # A repeated rejection shows that any disconnect after the first one has been handled.
        wait_until(lambda: max(error_counts.values(), default=0) >= 2)
        assert all("Not authorized" in description for description in list(error_counts))
        assert count_pending(tmp_path) == 3
        mosquitto.restart()
        wait_until_drained(tmp_path)


def test_rejected_topic_does_not_block_other_topics(tmp_path, mosquitto):
    mosquitto.restart(acl=f"topic readwrite {SWEEP_TOPIC}")
    fill_outbox(tmp_path, 40, "night")
    with run_publisher(tmp_path, mosquitto.config, backlog=40):
        wait_until(lambda: not read_outbox_messages(tmp_path, "sweep"))
    assert count_pending(tmp_path) == 40


def test_rejection_by_disconnect_blocks_no_other_topic_and_renews_will(tmp_path, mosquitto):
    with TcpProxy(mosquitto.config.port) as proxy, RecordingSubscriber(mosquitto.config.port) as subscriber:
        proxy.disconnect_marker = b'"online"'
        with run_publisher(tmp_path, override_config(mosquitto.config, port=proxy.port), backlog=3):
            wait_until_drained(tmp_path, timeout_s=25)
        assert {message["id"] for message in subscriber.get_messages("sweep")} == {0, 1, 2}
        will_ids = [message["id"] for message in subscriber.get_messages("status")]
    assert len(will_ids) > 2
    assert len(set(will_ids)) == len(will_ids)


def test_retained_status_follows_publisher(tmp_path, mosquitto):
    def read_retained_state():
        with open_subscription(mosquitto.config, "trapd/test/status") as messages:
            return json.loads(messages.get(timeout=30).payload)["state"]

    with run_publisher(tmp_path, mosquitto.config):
        assert read_retained_state() == "online"
    assert read_retained_state() == "offline"


@pytest.mark.parametrize("file_template", ["{}", "{}\n", "\ufeff{}\r\n\r\n"])
def test_password_is_read_from_file(tmp_path, login_config, file_template):
    password_path = tmp_path / "password"
    password_path.write_bytes(file_template.format(PASSWORD).encode())
    with run_publisher(tmp_path, override_config(login_config, password_file=password_path), backlog=3):
        wait_until_drained(tmp_path)


def test_password_is_read_from_environment(tmp_path, login_config, monkeypatch):
    monkeypatch.setenv("SECRET", PASSWORD)
    with run_publisher(tmp_path, override_config(login_config, password_env="SECRET"), backlog=3):
        wait_until_drained(tmp_path)


def test_missing_password_file_is_retried(tmp_path, login_config, monkeypatch, caplog):
    monkeypatch.setattr("trapd.station.publisher.RETRY_INTERVAL_S", 1)
    password_path = tmp_path / "password"
    with run_publisher(tmp_path, override_config(login_config, password_file=password_path), backlog=3):
        wait_until(lambda: "password_file" in caplog.text)
        staged_path = tmp_path / "staged"
        staged_path.write_bytes(PASSWORD.encode())
        staged_path.rename(password_path)
        wait_until_drained(tmp_path)


@pytest.mark.parametrize(
    ("password_source", "expected_log_text"),
    [
        ({"password_env": "SECRET"}, "Not authorized"),
        ({"password_env": "wrong-s3cret"}, "password_env"),
        ({"password_file": "wrong-s3cret"}, "password_file"),
    ],
)
def test_wrong_password_loses_no_message_and_is_not_logged(
    tmp_path, login_config, monkeypatch, caplog, password_source, expected_log_text
):
    monkeypatch.setenv("SECRET", "wrong-s3cret")
    with run_publisher(tmp_path, override_config(login_config, **password_source), backlog=3):
        wait_until(lambda: expected_log_text in caplog.text)
    assert count_pending(tmp_path) == 3
    assert "s3cret" not in caplog.text


def enable_mutual_tls(mosquitto, broker_name="127.0.0.1"):
    """Restart the broker with TLS, and return the client's `ca_file` and `cert_file` keys."""
    authority = trustme.CA()
    ca_path = mosquitto.directory / "ca.pem"
    broker_path = mosquitto.directory / "broker.pem"
    station_path = mosquitto.directory / "station.pem"
    authority.cert_pem.write_to_path(ca_path)
    authority.issue_cert(broker_name).private_key_and_cert_chain_pem.write_to_path(broker_path)
    authority.issue_cert("test").private_key_and_cert_chain_pem.write_to_path(station_path)
    mosquitto.restart(
        extra_config=f"cafile {ca_path}\ncertfile {broker_path}\nkeyfile {broker_path}\n"
        "require_certificate true"
    )
    return {"ca_file": ca_path, "cert_file": station_path}


def test_mutual_tls_delivers_messages(tmp_path, mosquitto):
    config = override_config(mosquitto.config, **enable_mutual_tls(mosquitto))
    with run_publisher(tmp_path, config, backlog=3):
        wait_until_drained(tmp_path)


# paho leaves the socket of a failed handshake to the garbage collector.
@pytest.mark.filterwarnings("ignore:unclosed <ssl.SSLSocket")
@pytest.mark.parametrize(
    ("broker_name", "overrides", "expected_config_key"),
    [
        ("127.0.0.1", {"ca_file": ""}, "ca_file"),
        ("office.example", {}, "ca_file"),
        ("127.0.0.1", {"cert_file": ""}, "cert_file"),
    ],
    ids=["unknown-authority", "wrong-host-name", "no-client-certificate"],
)
def test_failed_tls_verification_keeps_messages(
    tmp_path, mosquitto, caplog, broker_name, overrides, expected_config_key
):
    config = override_config(mosquitto.config, **enable_mutual_tls(mosquitto, broker_name) | overrides)
    with run_publisher(tmp_path, config, backlog=3):
        wait_until(lambda: expected_config_key in caplog.text)
    assert count_pending(tmp_path) == 3


def enqueue_oversized_sweep(state_dir):
    fill_outbox(state_dir, 1, "large")
    with Database(state_dir).transaction() as connection:
        connection.execute("UPDATE outbox SET topic = ?, payload = ?", [SWEEP_TOPIC, json.dumps("x" * 2000)])


@pytest.mark.parametrize("protocol", ["5", "3.1.1"])
def test_broker_without_retain_receives_messages(tmp_path, mosquitto, protocol):
    mosquitto.restart(extra_config="retain_available false")
    config = override_config(mosquitto.config, protocol=protocol)
    with RecordingSubscriber(config.port) as subscriber, run_publisher(tmp_path, config, backlog=3):
        wait_until(lambda: len(subscriber.get_messages("sweep")) == 3)
        wait_until(lambda: "online" in [message["state"] for message in subscriber.get_messages("status")])


def test_oversized_message_waits_for_higher_limit_and_blocks_no_other(tmp_path, mosquitto):
    mosquitto.restart(extra_config="max_packet_size 1000")
    enqueue_oversized_sweep(tmp_path)
    with run_publisher(tmp_path, mosquitto.config, backlog=3):
        wait_until(lambda: read_outbox_messages(tmp_path) == ["x" * 2000])
        mosquitto.restart()
        wait_until_drained(tmp_path)


def test_message_above_unannounced_limit_blocks_no_other(tmp_path, mosquitto, monkeypatch):
    monkeypatch.setattr("trapd.station.publisher.RETRY_INTERVAL_S", 1)
    monkeypatch.setattr("trapd.station.publisher.MAX_UNACKNOWLEDGED_DISCONNECTS", 1)
    mosquitto.restart(extra_config="max_packet_size 1000")
    enqueue_oversized_sweep(tmp_path)
    with run_publisher(tmp_path, override_config(mosquitto.config, protocol="3.1.1"), backlog=3):
        wait_until(lambda: read_outbox_messages(tmp_path) == ["x" * 2000], 60)


def test_oversized_reply_is_replaced_by_its_cause(tmp_path, mosquitto):
    mosquitto.restart(extra_config="max_packet_size 1000")
    reply = ReplyMessage(
        station="test",
        time=datetime.now().astimezone(),
        command_id="7",
        outcome="done",
        text="",
        result={"crops": "x" * 2000},
    )
    with (
        open_subscription(mosquitto.config, reply.topic) as messages,
        run_publisher(tmp_path, mosquitto.config) as publisher,
    ):
        publisher.send_unsaved(reply)
        received = json.loads(messages.get(timeout=30).payload)
    assert (received["to"], received["outcome"]) == ("7", "oversized")


def test_offline_status_gives_reason(tmp_path, mosquitto, caplog):
    def wait_for_status(reason):
        status = json.loads(messages.get(timeout=30).payload)
        assert (status["state"], status.get("reason")) == ("offline" if reason else "online", reason)
        return status

    wake_time = datetime.fromisoformat("2027-07-01T17:50:00+08:00")
    with (
        TcpProxy(mosquitto.config.port) as proxy,
        open_subscription(mosquitto.config, "trapd/test/status") as messages,
    ):
        with run_publisher(tmp_path, override_config(mosquitto.config, port=proxy.port)) as publisher:
            wait_for_status(None)
            publisher.suspend(wake_time)
            assert wait_for_status("sleeping")["sleeping_until"] == wake_time.isoformat()
            assert not publisher.is_online()
            assert "WARNING" not in caplog.text
            publisher.resume()
            wait_for_status(None)
            proxy.disconnect_marker = SWEEP_TOPIC.encode()
            fill_outbox(tmp_path, 1, "sweep")
            publisher.notify_outbox()
            wait_for_status("connection_lost")
            proxy.disconnect_marker = None
            wait_until_drained(tmp_path)
        wait_until(lambda: json.loads(messages.get(timeout=30).payload).get("reason") == "stopped")
