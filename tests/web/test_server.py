"""The HTTP server, its TLS and its certificate. Every server listens on loopback."""

import hashlib
import socket
import ssl
import stat
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from datetime import datetime, timezone
from http.client import HTTPConnection, HTTPSConnection
from threading import Event

import pytest
import trustme
from cryptography.hazmat.primitives import serialization
from pydantic import ValidationError

from support.review_harness import ReviewHarness
from support.station_harness import build_scripted_config
from support.stations import PLATE, build_station_config
from support.web import serve_harness
from trapd.config.common import WebConfig
from trapd.config.loader import load_config, write_config
from trapd.errors import TrapdError
from trapd.sim.station import find_free_port, simulate_station
from trapd.station.app import StationApp
from trapd.station.backup import write_backup
from trapd.station.diagnostics import CheckWarning, check_web_ui
from trapd.web.sessions import MAX_SESSIONS, SESSION_LIFETIME_S, SessionStore
from trapd.web.tls import GENERATED_PEM_PATH, generate_certificate_pem, load_tls_credentials
from trapd.web.wsgi_server import SOCKET_TIMEOUT_S, THREAD_COUNT

PASSWORD = "rice-paddy"
PASSWORD_TABLE = {"password_env": "TRAPD_TEST_WEB_PASSWORD"}
# Expires before the server's timeout, so that a blocked server fails the test.
CLIENT_TIMEOUT_S = SOCKET_TIMEOUT_S - 5


@pytest.fixture(autouse=True)
def set_password_variable(monkeypatch):
    monkeypatch.setenv(PASSWORD_TABLE["password_env"], PASSWORD)


@pytest.fixture
def tls_harness(tmp_path, monkeypatch):
    """A served harness with a generated certificate, as on an address other than loopback."""
    monkeypatch.setattr(WebConfig, "uses_tls", True)
    harness = ReviewHarness(tmp_path, web=PASSWORD_TABLE | {"port": find_free_port()})
    with serve_harness(harness):
        yield harness


def connect_plain(harness):
    return closing(HTTPConnection("127.0.0.1", harness.config.web.port, timeout=CLIENT_TIMEOUT_S))


def connect_tls(harness, ca_file=None):
    context = ssl.create_default_context(cafile=ca_file or harness.state_dir / GENERATED_PEM_PATH)
    port = harness.config.web.port
    return closing(HTTPSConnection("127.0.0.1", port, timeout=CLIENT_TIMEOUT_S, context=context))


def send_request(connection, method, url, body=None, headers=None):
    connection.request(method, url, body, headers or {})
    with connection.getresponse() as response:
        response.read()
        return response


def send_login(connection, origin="https://station.example"):
    headers = {
        "Host": origin.partition("://")[2],
        "Origin": origin,
        "Content-Type": "application/x-www-form-urlencoded",
    }
    return send_request(connection, "POST", "/login", f"password={PASSWORD}", headers)


def test_port_in_use_does_not_stop_sweeps(tmp_path, caplog):
    stop_event = Event()
    sweep_messages = []

    def record_sweep(_, message):
        sweep_messages.append(message)
        stop_event.set()

    with (
        simulate_station(PLATE, build_station_config(tmp_path)) as station,
        socket.create_server(("127.0.0.1", station.config.web.port)),
        ThreadPoolExecutor() as executor,
    ):
        executor.submit(StationApp(station.config, stop_event, on_sweep=record_sweep).run).result()
    assert sweep_messages[0].complete
    assert "[web] host and port" in caplog.text


@pytest.mark.parametrize(
    ("table", "expected_url"),
    [
        ({}, "http://127.0.0.1:8750"),
        ({"host": "::1"}, "http://[::1]:8750"),
        ({"host": "0.0.0.0"}, "https://0.0.0.0:8750"),
        ({"host": "::"}, "https://[::]:8750"),
        ({"host": "station.example"}, "https://station.example:8750"),
        ({"cert_file": "web.pem"}, "https://127.0.0.1:8750"),
        ({"host": "0.0.0.0", "tls_proxy": True}, "http://0.0.0.0:8750"),
    ],
)
def test_web_config_uses_tls_unless_loopback_or_proxied(table, expected_url):
    assert WebConfig(**PASSWORD_TABLE, **table).url == expected_url


@pytest.mark.parametrize(
    ("table", "expected_key"),
    [
        ({"tls_proxy": True}, "password_file"),
        ({"key_file": "web.key"}, "cert_file"),
        (PASSWORD_TABLE | {"tls_proxy": True, "cert_file": "web.pem"}, "tls_proxy"),
    ],
)
def test_web_config_rejects_inconsistent_tls_keys(table, expected_key):
    with pytest.raises(ValidationError, match=expected_key):
        WebConfig(**table)


def test_tls_login_sets_secure_cookie_and_doctor_prints_served_fingerprint(tls_harness):
    with connect_tls(tls_harness) as connection:
        cookie, *attributes = send_login(connection).getheader("Set-Cookie").split("; ")
        assert {"Secure", "HttpOnly", "SameSite=Lax"} <= set(attributes)
        response = send_request(connection, "GET", "/?lang=zh", headers={"Cookie": cookie})
        assert response.status == 200
        assert "Secure" in response.getheader("Set-Cookie")
        fingerprint = hashlib.sha256(connection.sock.getpeercert(binary_form=True)).digest().hex(":").upper()
    diagnostic = check_web_ui(tls_harness.config)
    assert fingerprint in diagnostic
    assert f"https://127.0.0.1:{tls_harness.config.web.port}" in diagnostic


def test_plain_http_on_tls_port_is_redirected_without_reaching_app(tls_harness):
    with connect_plain(tls_harness) as connection:
        response = send_request(connection, "GET", "/season?year=2027")
        assert response.status == 303
        assert response.getheader("Location") == f"{tls_harness.config.web.url}/season?year=2027"
        response = send_login(connection, "http://station.example:8750")
        assert response.getheader("Location") == "https://station.example:8750/"
        assert response.getheader("Set-Cookie") is None
        assert send_request(connection, "GET", "/", headers={"Host": ""}).status == 400


def test_silent_and_failed_connections_do_not_block_server(tls_harness, caplog):
    address = ("127.0.0.1", tls_harness.config.web.port)
    with ExitStack() as stack:
        for _ in range(2 * THREAD_COUNT):
            stack.enter_context(socket.create_connection(address))
        stack.enter_context(socket.create_connection(address)).sendall(b"\x16")
        with socket.create_connection(address) as client, pytest.raises(ssl.SSLCertVerificationError):
            ssl.create_default_context().wrap_socket(client, server_hostname="localhost")
        with connect_tls(tls_harness) as connection:
            assert send_request(connection, "GET", "/login").status == 200
    assert [record for record in caplog.records if record.levelname in ("WARNING", "ERROR")] == []


@pytest.mark.parametrize("tls_proxy", [False, True])
def test_cookie_over_plain_http_is_secure_only_behind_tls_proxy(tmp_path, tls_proxy):
    harness = ReviewHarness(tmp_path, web=PASSWORD_TABLE | {"port": find_free_port(), "tls_proxy": tls_proxy})
    with serve_harness(harness), connect_plain(harness) as connection:
        response = send_login(connection)
    assert response.getheader("Location") == "/"
    assert ("Secure" in response.getheader("Set-Cookie")) == tls_proxy
    assert not (tmp_path / GENERATED_PEM_PATH).exists()


def test_configured_certificate_is_served_with_its_chain(tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    certificate = authority.create_child_ca().issue_cert("127.0.0.1")
    certificate.private_key_pem.write_to_path(tmp_path / "web.key")
    (tmp_path / "web.pem").write_bytes(b"".join(pem.bytes() for pem in certificate.cert_chain_pems))
    web_table = {"port": find_free_port(), "cert_file": "web.pem", "key_file": "web.key"}
    write_config(tmp_path / "trapd.toml", build_scripted_config(tmp_path, web=web_table), "test")
    harness = ReviewHarness(tmp_path, web=load_config(tmp_path / "trapd.toml").web.model_dump())
    with serve_harness(harness), connect_tls(harness, tmp_path / "ca.pem") as connection:
        assert send_request(connection, "GET", "/").status == 200
    assert not (tmp_path / GENERATED_PEM_PATH).exists()


@pytest.mark.parametrize("defect", ["missing", "empty", "mismatched", "encrypted"])
def test_invalid_configured_key_raises_error_that_names_setting(tmp_path, defect):
    pem = generate_certificate_pem("localhost")
    (tmp_path / "web.pem").write_bytes(pem)
    encrypted_key = serialization.load_pem_private_key(pem, None).private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.PKCS8,
        serialization.BestAvailableEncryption(b"passphrase"),
    )
    keys = {"empty": b"", "mismatched": generate_certificate_pem("localhost"), "encrypted": encrypted_key}
    if defect in keys:
        (tmp_path / "web.key").write_bytes(keys[defect])
    config = WebConfig(cert_file=str(tmp_path / "web.pem"), key_file=str(tmp_path / "web.key"))
    with pytest.raises(TrapdError, match="cert_file and key_file"):
        load_tls_credentials(config, tmp_path)


def test_doctor_warns_of_expired_certificate(tmp_path):
    certificate = trustme.CA().issue_cert("localhost", not_after=datetime(2020, 1, 1, tzinfo=timezone.utc))
    certificate.private_key_and_cert_chain_pem.write_to_path(tmp_path / "web.pem")
    with pytest.raises(CheckWarning, match="2020-01-01"):
        check_web_ui(build_scripted_config(tmp_path, web={"cert_file": str(tmp_path / "web.pem")}))


def test_generated_certificate_is_private_and_shared_by_concurrent_callers(tmp_path):
    with ThreadPoolExecutor() as executor:
        credentials = executor.map(load_tls_credentials, [WebConfig()] * 4, [tmp_path / "state"] * 4)
    assert len({item.fingerprint for item in credentials}) == 1
    assert stat.S_IMODE((tmp_path / "state" / GENERATED_PEM_PATH).stat().st_mode) == 0o600


def test_backup_excludes_generated_key(tmp_path):
    harness = ReviewHarness(tmp_path)
    load_tls_credentials(harness.config.web, harness.state_dir)
    write_config(tmp_path / "trapd.toml", harness.config, "test")
    write_backup(tmp_path / "backup.zip", harness.config, tmp_path / "trapd.toml", include_images=True)
    with zipfile.ZipFile(tmp_path / "backup.zip") as archive:
        assert [name for name in archive.namelist() if b"PRIVATE KEY" in archive.read(name)] == []


@pytest.mark.parametrize("kept_bytes", [slice(0), slice(400), slice(100, None)])
def test_corrupt_generated_certificate_is_replaced(tmp_path, kept_bytes):
    original_fingerprint = load_tls_credentials(WebConfig(), tmp_path).fingerprint
    pem_path = tmp_path / GENERATED_PEM_PATH
    pem_path.write_bytes(pem_path.read_bytes()[kept_bytes])
    assert load_tls_credentials(WebConfig(), tmp_path).fingerprint != original_fingerprint


@pytest.mark.parametrize("hostname", ["测报灯", "x" * 70, ""])
def test_certificate_is_generated_for_any_hostname(tmp_path, monkeypatch, hostname):
    monkeypatch.setattr(socket, "gethostname", lambda: hostname)
    assert load_tls_credentials(WebConfig(), tmp_path).certificate.extensions


def test_session_expires_after_lifetime():
    now_s = 0
    store = SessionStore(lambda: now_s)
    token = store.create_session("credential")
    now_s = SESSION_LIFETIME_S - 1
    assert store.get_credential(token) == "credential"
    now_s = SESSION_LIFETIME_S
    assert store.get_credential(token) is None


def test_session_store_evicts_oldest_session_at_limit():
    store = SessionStore()
    tokens = [store.create_session("credential") for _ in range(MAX_SESSIONS + 1)]
    assert [token for token in tokens if not store.get_credential(token)] == tokens[:1]
