"""Runs a simulated rig in real time, and serves its PLC on a socket or pty with fault injection."""

import os
import random
import select
import socket
import socketserver
import tempfile
import termios
import time
import tty
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from threading import Event, RLock, Thread

from trapd_bridge.mock import modbus_server
from trapd_bridge.mock.machine import SCAN_S, Machine
from trapd_bridge.modbus import ExceptionCode
from trapd_bridge.plc_ports import BAUD_CODES, encode_port_format
from trapd_bridge.serial_transport import MAX_EXCHANGE_CHARACTERS

# An RTU frame ends after this much idle time, whether or not it is complete.
FRAME_GAP_S = 0.05
# The delay of a late response, as a multiple of the client's timeout.
LATE_REPLY_FACTOR = 1.8
_TCP_HEADER_SIZE = 8
_SPEEDS_BY_BAUD = {baud: getattr(termios, f"B{baud}") for baud in BAUD_CODES}
_BAUDS_BY_SPEED = {speed: baud for baud, speed in _SPEEDS_BY_BAUD.items()}


class MachineRunner:
    """Keeps a `Machine` in step with the monotonic clock, and handles the Modbus requests to its PLC."""

    def __init__(self, machine: Machine, seed: int = 0) -> None:
        self._machine = machine
        self._lock = RLock()
        self._started_s = time.monotonic() - machine.time_s
        self._rng = random.Random(seed)
        self.config = machine.config
        self.stop_event = Event()
        # The PLC's port that a serial cable is plugged into.
        self.port_name = "com2"
        self.cable_pulled = False
        self.lost_reply_probability = 0.0
        self.late_reply_probability = 0.0
        self.corrupt_reply_probability = 0.0

    @contextmanager
    def lock_machine(self) -> Iterator[Machine]:
        """Advance the machine to the current time, and hold it there while the block runs."""
        with self._lock:
            self._machine.run_for(time.monotonic() - self._started_s - self._machine.time_s)
            yield self._machine

    def run(self) -> None:
        """Advance the machine periodically until `stop_event` is set."""
        while not self.stop_event.wait(4 * SCAN_S):
            with self.lock_machine():
                pass

    def serve_connection(self, file_descriptor: int) -> None:
        """Handle requests on a socket or pty until either end closes it, or the cable is pulled."""
        plc_config = self.config.plc
        buffer = b""
        while not (self.stop_event.is_set() or self.cable_pulled):
            frame_size = modbus_server.get_frame_size(plc_config.protocol, buffer)
            if frame_size is None:
                readable, _, _ = select.select([file_descriptor], [], [], FRAME_GAP_S)
                if readable:
                    chunk = os.read(file_descriptor, 1024)
                    if not chunk:
                        return
                    buffer += chunk
                    continue
                if plc_config.protocol != "rtu" or not buffer:
                    continue
                frame_size = len(buffer)
            response = self._handle_frame(buffer[:frame_size], self._get_baud(file_descriptor))
            buffer = buffer[frame_size:]
            if response:
                time.sleep(len(response) * plc_config.character_time_s)
                os.write(file_descriptor, response)

    def _get_baud(self, file_descriptor: int) -> int:
        """Return the host's baud rate, or 0 for one that no PLC supports. A socket has the configured one."""
        if not os.isatty(file_descriptor):
            return self.config.plc.baud
        return _BAUDS_BY_SPEED.get(termios.tcgetattr(file_descriptor)[tty.OSPEED], 0)

    def _handle_frame(self, frame: bytes, baud: int) -> bytes | None:
        plc_config = self.config.plc
        time.sleep(len(frame) * plc_config.character_time_s)
        request = modbus_server.decode_frame(plc_config.protocol, frame)
        if request is None:
            return None
        # A Delta serves its port between scans, so there is always a scan between two requests.
        time.sleep(SCAN_S)
        # A pty does not keep data bits and parity, so those are taken from the config.
        format_word = encode_port_format(baud, plc_config.character_format)
        with self.lock_machine() as machine:
            plc = machine.plc
            is_decodable = plc_config.protocol == "tcp" or plc.accepts_format(
                self.port_name, plc_config.protocol, format_word
            )
            if not (plc.powered and is_decodable and request.unit_id == plc.unit_id):
                return None
            if request.is_checksum_valid:
                response_pdu = modbus_server.handle_request(
                    plc.memory, request.pdu, plc.variant.max_register_count
                )
            else:
                response_pdu = modbus_server.encode_exception(request.pdu[0], ExceptionCode.CORRUPT_REQUEST)
        return self._inject_faults(modbus_server.encode_frame(plc_config.protocol, request, response_pdu))

    def _inject_faults(self, response: bytes) -> bytes | None:
        plc_config = self.config.plc
        if self._rng.random() < self.lost_reply_probability:
            return None
        if self._rng.random() < self.late_reply_probability:
            client_timeout_s = (
                plc_config.reply_timeout_s + MAX_EXCHANGE_CHARACTERS * plc_config.character_time_s
            )
            self.stop_event.wait(LATE_REPLY_FACTOR * client_timeout_s)
        if self._rng.random() < self.corrupt_reply_probability:
            # TCP checksums its payload, so there the corruption models a gateway's error in the header.
            index = self._rng.randrange(_TCP_HEADER_SIZE if plc_config.protocol == "tcp" else len(response))
            corrupted = bytearray(response)
            corrupted[index] ^= 1 << self._rng.randrange(4)
            return bytes(corrupted)
        return response


@contextmanager
def serve_mock_plc(runner: MachineRunner) -> Iterator[str]:
    """Run and serve the machine. Yield its [plc] address: HOST:PORT for TCP, otherwise a serial port."""
    machine_thread = Thread(target=runner.run, name="mock-plc", daemon=True)
    machine_thread.start()
    serve = serve_on_socket if runner.config.plc.protocol == "tcp" else _serve_on_pty
    with ExitStack() as stack:
        stack.callback(machine_thread.join)
        address = stack.enter_context(serve(runner))
        stack.callback(runner.stop_event.set)
        yield address


@contextmanager
def serve_on_socket(runner: MachineRunner) -> Iterator[str]:
    """Serve the PLC on a free loopback port, and yield HOST:PORT."""

    class RequestHandler(socketserver.BaseRequestHandler):
        def handle(self) -> None:
            self.request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            with suppress(ConnectionError):
                runner.serve_connection(self.request.fileno())

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), RequestHandler) as server:
        Thread(target=server.serve_forever, args=(0.05,), name="mock-plc-port", daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()


@contextmanager
def _serve_on_pty(runner: MachineRunner) -> Iterator[str]:
    with tempfile.TemporaryDirectory(prefix="trapd-plc-") as temp_directory:
        port_path = Path(temp_directory) / "tty"
        ready_event = Event()
        adapter_thread = Thread(
            target=_emulate_usb_adapter,
            args=(runner, port_path, ready_event),
            name="mock-plc-port",
            daemon=True,
        )
        adapter_thread.start()
        ready_event.wait()
        yield str(port_path)
        adapter_thread.join()


def _configure_pty(descriptor: int, baud: int) -> None:
    tty.setraw(descriptor)
    attributes = termios.tcgetattr(descriptor)
    attributes[tty.ISPEED] = _SPEEDS_BY_BAUD[baud]
    attributes[tty.OSPEED] = _SPEEDS_BY_BAUD[baud]
    termios.tcsetattr(descriptor, termios.TCSANOW, attributes)


def _emulate_usb_adapter(runner: MachineRunner, port_path: Path, ready_event: Event) -> None:
    """Link `port_path` to a pty. It disappears while the cable is pulled, and returns at the same path."""
    while not runner.stop_event.wait(0.01):
        if runner.cable_pulled:
            continue
        server_descriptor, client_descriptor = os.openpty()
        try:
            _configure_pty(client_descriptor, runner.config.plc.baud)
            port_path.symlink_to(os.ttyname(client_descriptor))
            ready_event.set()
            runner.serve_connection(server_descriptor)
        finally:
            port_path.unlink(missing_ok=True)
            os.close(server_descriptor)
            os.close(client_descriptor)
