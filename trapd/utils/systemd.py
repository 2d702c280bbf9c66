"""Readiness and watchdog notifications to systemd (the sd_notify protocol)."""

import math
import os
import socket
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial


def notify_systemd(state: str) -> None:
    """Send `state`, such as `READY=1`, to `$NOTIFY_SOCKET` if that is set. Never blocks."""
    address = os.environ.get("NOTIFY_SOCKET")
    if not address:
        return
    # A leading @ denotes the abstract socket namespace.
    if address.startswith("@"):
        address = "\0" + address[1:]
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notify_socket, suppress(OSError):
        notify_socket.sendto(state.encode(), socket.MSG_DONTWAIT, address)


class Watchdog:
    """Sends systemd's keep-alive ping only while the daemon makes progress."""

    def __init__(self, thread_names: Iterable[str] = ()) -> None:
        self._has_heartbeat = dict.fromkeys(thread_names, False)
        self._frame_deadline_s = math.inf

    def register_thread(self, thread_name: str) -> Callable[[], None]:
        """Expect heartbeats from one more thread, and return the function that records one."""
        self._has_heartbeat[thread_name] = False
        return partial(self.record_heartbeat, thread_name)

    def record_heartbeat(self, thread_name: str) -> None:
        self._has_heartbeat[thread_name] = True

    def set_frame_timeout(self, timeout_s: float) -> None:
        """Stop pinging after `timeout_s`, unless this is called again. `math.inf` disables the timeout.

        Heartbeats alone do not detect a sweep that polls the PLC indefinitely.
        """
        self._frame_deadline_s = time.monotonic() + timeout_s

    def ping_if_healthy(self) -> None:
        """Ping if every thread has recorded a heartbeat since the last ping, and no frame is overdue."""
        if all(self._has_heartbeat.values()) and time.monotonic() < self._frame_deadline_s:
            self._has_heartbeat.update(dict.fromkeys(self._has_heartbeat, False))
            notify_systemd("WATCHDOG=1")
