"""Modbus ASCII and RTU, on a serial port or through a serial device server."""

import struct
import termios
import time
from collections.abc import Sequence
from itertools import cycle

import serial

from trapd_bridge.config import PlcConfig
from trapd_bridge.devices import Device
from trapd_bridge.modbus import (
    EXCEPTION_BIT,
    FunctionCode,
    InvalidResponseError,
    ModbusError,
    NoResponseError,
    RejectedRequestError,
)
from trapd_bridge.serial_frames import ResponseShape, encode_frame, find_response
from trapd_bridge.serial_ports import open_serial_port

# The idle time that a Delta PLC needs between RTU frames.
RTU_FRAME_GAP_S = 0.01
# ASCII needs no gap, but the PLC must have released an RS-485 line.
TURNAROUND_CHARACTERS = 4
# The timeout starts before the request is transmitted, so it allows for this many characters as well.
MAX_EXCHANGE_CHARACTERS = 250
# Older bytes are discarded, so that continuous noise takes bounded memory and time.
MAX_BUFFER_BYTES = 1024
# No other request has a response with this many bytes of bits.
_PROBE_BYTE_COUNTS = range(2, 17)
_PROBE_DEVICE = Device("M", 0)


class SerialTransport:
    """Sends one request at a time, and finds its response among any echo and noise.

    A serial response does not identify its request. After a failure, a probe with a response of unique size
    therefore precedes the next request: the PLC responds in order, so no late response can follow that one.
    """

    def __init__(self, config: PlcConfig) -> None:
        self._config = config
        self._port: serial.Serial | None = None
        self._next_request_s = 0.0
        self._is_synchronized = True
        self._probe_byte_counts = cycle(_PROBE_BYTE_COUNTS)
        # Whether the last read may have been echoed.
        self._may_echo = True

    def read_bit(self, address: int) -> bool:
        return bool(self._read(FunctionCode.READ_DISCRETE_INPUTS, address, count=1, byte_count=1)[0] & 1)

    def read_registers(self, address: int, count: int) -> list[int]:
        data = self._read(FunctionCode.READ_HOLDING_REGISTERS, address, count, byte_count=2 * count)
        return list(struct.unpack(f">{count}H", data))

    def write_registers(self, address: int, words: Sequence[int]) -> None:
        # Function 6 is never used, because its response is identical to an echo of its request.
        header = struct.pack(">BBHH", self._config.unit_id, FunctionCode.WRITE_REGISTERS, address, len(words))
        request = header + struct.pack(f">B{len(words)}H", 2 * len(words), *words)
        self._synchronize()
        self._exchange(request, ResponseShape(header, data_size=0))

    def close(self) -> None:
        port = self._port
        self._port = None
        if port:
            port.close()

    def _read(self, function_code: FunctionCode, address: int, count: int, byte_count: int) -> bytes:
        self._synchronize()
        return self._exchange_read(function_code, address, count, byte_count)

    def _synchronize(self) -> None:
        if not self._is_synchronized:
            byte_count = next(self._probe_byte_counts)
            self._exchange_read(
                FunctionCode.READ_DISCRETE_INPUTS, _PROBE_DEVICE.address, 8 * byte_count, byte_count
            )

    def _exchange_read(self, function_code: FunctionCode, address: int, count: int, byte_count: int) -> bytes:
        unit_id = self._config.unit_id
        request = struct.pack(">BBHH", unit_id, function_code, address, count)
        return self._exchange(request, ResponseShape(bytes([unit_id, function_code, byte_count]), byte_count))

    def _exchange(self, request: bytes, shape: ResponseShape) -> bytes:
        """Send `request` and return the data of its response, or raise ModbusError."""
        config = self._config
        time.sleep(max(0, self._next_request_s - time.monotonic()))
        if self._port is None:
            self._port = open_serial_port(config)
        self._is_synchronized = False
        try:
            response = self._transmit_and_receive(self._port, encode_frame(config.protocol, request), shape)
        except ModbusError:
            # An adapter that was reset, or a half-open TCP connection, recovers only by reopening.
            self.close()
            raise
        except (OSError, termios.error) as error:
            self.close()
            raise ModbusError(
                f"The connection to the PLC at {config.address} was lost ({error}).",
                "Check the adapter and its cable.",
            ) from None
        gap_s = (
            RTU_FRAME_GAP_S if config.protocol == "rtu" else TURNAROUND_CHARACTERS * config.character_time_s
        )
        self._next_request_s = time.monotonic() + gap_s
        if response[1] & EXCEPTION_BIT:
            raise RejectedRequestError(response[2])
        self._is_synchronized = True
        return response[len(shape.header) :]

    def _transmit_and_receive(self, port: serial.Serial, request_frame: bytes, shape: ResponseShape) -> bytes:
        config = self._config
        timeout_s = config.reply_timeout_s + MAX_EXCHANGE_CHARACTERS * config.character_time_s
        deadline_s = time.monotonic() + timeout_s
        # At some addresses, an RTU write can start with the very bytes of its own response.
        header_frame = encode_frame(config.protocol, shape.header)
        must_skip_echo = self._may_echo and request_frame.startswith(header_frame)
        port.reset_input_buffer()
        port.write(request_frame)
        received = b""
        while True:
            is_timed_out = time.monotonic() > deadline_s
            received = (received + _read_available_bytes(port))[-MAX_BUFFER_BYTES:]
            searched = received.partition(header_frame)[2] if must_skip_echo else received
            if response := find_response(config.protocol, searched, request_frame, shape):
                if shape.data_size:
                    extra_byte_count = len(received) - len(encode_frame(config.protocol, response))
                    self._may_echo = 2 * extra_byte_count >= len(request_frame)
                return response
            if is_timed_out:
                raise _create_timeout_error(config, received.replace(request_frame, b""))


def _read_available_bytes(port: serial.Serial) -> bytes:
    """Wait briefly for one byte, and return it with those that have already arrived."""
    received = port.read(1)
    # A socket:// port reports at most one waiting byte.
    while len(received) < MAX_BUFFER_BYTES and (waiting_count := port.in_waiting):
        received += port.read(waiting_count)
    return received


def _create_timeout_error(config: PlcConfig, received: bytes) -> ModbusError:
    """Return the error for a request without a response. `received` excludes its echo."""
    settings = f"{config.protocol}, {config.baud} {config.character_format}, station {config.unit_id}"
    check_settings = f"[plc] protocol, baud, serial_format and station ({settings}) match the PLC's"
    if received:
        return InvalidResponseError(
            config.address,
            received,
            f"Check the cable's polarity, shield and termination, and that {check_settings}. "
            f"On a slow link, increase reply_timeout_s (currently {config.reply_timeout_s:g}).",
        )
    return NoResponseError(
        config.address,
        f"Check its power and cable, that it is in RUN, and that {check_settings}. "
        "It uses ascii at 9600 7E1 until it runs what `trapd rig program` prints for this config.",
    )
