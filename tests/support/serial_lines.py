"""A serial line whose echo, noise and delays a test scripts, with a PLC's memory at its far end."""

import os
import select
import socket
import time
import tty
from collections import deque
from contextlib import ExitStack, contextmanager, suppress
from threading import Event, Thread
from typing import NamedTuple

from support.rigs import build_fast_config, replace_address
from trapd_bridge.mock import modbus_server
from trapd_bridge.mock.memory import Memory


class Exchange(NamedTuple):
    """What the line does to one request and its response."""

    noise_before_echo: bytes = b""
    noise_before_response: bytes = b""
    noise_after_response: bytes = b""
    # A "late" response is held until the next request. A "lost" request never reaches the PLC.
    outcome: str = "delivered"
    chunk_size: int = 1024


class ScriptedLine:
    def __init__(self, protocol):
        self.protocol = protocol
        self.memory = Memory()
        self.has_echo = False
        self.script = deque()
        self.default_exchange = Exchange()
        self.requests = []
        self.stop_event = Event()
        self._late_responses = b""

    def serve_connection(self, descriptor):
        buffer = b""
        while not self.stop_event.is_set():
            if frame_size := modbus_server.get_frame_size(self.protocol, buffer):
                self._handle_frame(descriptor, buffer[:frame_size])
                buffer = buffer[frame_size:]
            elif select.select([descriptor], [], [], 0.02)[0]:
                chunk = os.read(descriptor, 1024)
                if not chunk:
                    return
                buffer += chunk

    def accept_connections(self, listener):
        while not self.stop_event.is_set():
            with suppress(OSError), listener.accept()[0] as connection:
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
                self.serve_connection(connection.fileno())

    def _handle_frame(self, descriptor, frame):
        exchange = self.script.popleft() if self.script else self.default_exchange
        request = modbus_server.decode_frame(self.protocol, frame)
        self.requests.append(request.pdu)
        response = b""
        if exchange.outcome != "lost":
            response_pdu = modbus_server.handle_request(self.memory, request.pdu)
            response = modbus_server.encode_frame(self.protocol, request, response_pdu)
        if exchange.outcome == "corrupt":
            response = response[:-3] + bytes([response[-3] ^ 1]) + response[-2:]
        if exchange.outcome == "late":
            due_responses = self._late_responses
            self._late_responses = response
        else:
            due_responses = self._late_responses + response
            self._late_responses = b""
        echo = frame if self.has_echo else b""
        output = exchange.noise_before_echo + echo + exchange.noise_before_response
        output += due_responses + exchange.noise_after_response
        for start in range(0, len(output), exchange.chunk_size):
            os.write(descriptor, output[start : start + exchange.chunk_size])
            time.sleep(0.0002)


@contextmanager
def run_scripted_line(protocol, medium, reply_timeout_s):
    """Yield a [plc] config for a "pty" or a "socket", and the line behind it."""
    line = ScriptedLine(protocol)
    with ExitStack() as stack:
        if medium == "pty":
            server_descriptor, client_descriptor = os.openpty()
            stack.callback(os.close, server_descriptor)
            stack.callback(os.close, client_descriptor)
            tty.setraw(client_descriptor)
            address = os.ttyname(client_descriptor)
            thread = Thread(target=line.serve_connection, args=(server_descriptor,), daemon=True)
        else:
            listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            listener.settimeout(0.02)
            scheme = "" if protocol == "tcp" else "socket://"
            address = f"{scheme}127.0.0.1:{listener.getsockname()[1]}"
            thread = Thread(target=line.accept_connections, args=(listener,), daemon=True)
        thread.start()
        stack.callback(thread.join)
        stack.callback(line.stop_event.set)
        config = build_fast_config(protocol, reply_timeout_s=reply_timeout_s)
        yield replace_address(config, address).plc, line
