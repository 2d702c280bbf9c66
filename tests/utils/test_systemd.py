import socket

import pytest

from trapd.utils.systemd import Watchdog


@pytest.fixture
def notify_socket(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NOTIFY_SOCKET", "notify")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as receiver:
        receiver.bind("notify")
        receiver.setblocking(False)
        yield receiver


def sends_ping(watchdog, notify_socket):
    watchdog.ping_if_healthy()
    try:
        return notify_socket.recv(100) == b"WATCHDOG=1"
    except BlockingIOError:
        return False


def test_watchdog_pings_once_per_heartbeat_of_every_thread(notify_socket):
    watchdog = Watchdog(["first", "second"])
    watchdog.record_heartbeat("first")
    assert not sends_ping(watchdog, notify_socket)
    watchdog.record_heartbeat("second")
    assert sends_ping(watchdog, notify_socket)
    assert not sends_ping(watchdog, notify_socket)


def test_watchdog_does_not_ping_while_frame_is_overdue(notify_socket):
    watchdog = Watchdog([])
    watchdog.set_frame_timeout(-1)
    assert not sends_ping(watchdog, notify_socket)
    watchdog.set_frame_timeout(60)
    assert sends_ping(watchdog, notify_socket)
