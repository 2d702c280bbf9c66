"""A Modbus client for a Delta PLC, over ASCII, RTU or TCP."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TypeVar

from trapd_bridge.config import PlcConfig
from trapd_bridge.devices import Device
from trapd_bridge.modbus import MAX_REGISTER_COUNT, ModbusError
from trapd_bridge.serial_transport import SerialTransport
from trapd_bridge.tcp_transport import TcpTransport

T = TypeVar("T")
MAX_SPLIT_ATTEMPTS = 3


class ModbusClient:
    """Reads and writes PLC devices, in requests of up to `MAX_REGISTER_COUNT`. Raises ModbusError."""

    def __init__(self, config: PlcConfig) -> None:
        self._config = config
        self._transport = TcpTransport(config) if config.protocol == "tcp" else SerialTransport(config)

    def compute_wire_time_s(self, register_count: int) -> float:
        """Return the minimum time to transmit a response with `register_count` registers."""
        byte_count = 5 + 2 * register_count
        characters_per_byte = 2 if self._config.protocol == "ascii" else 1
        return byte_count * characters_per_byte * self._config.character_time_s

    def read_bit(self, device: Device) -> bool:
        return self._transport.read_bit(device.address)

    def read_registers(self, first_device: Device, count: int) -> list[int]:
        requests = [
            partial(
                self._transport.read_registers,
                (first_device + offset).address,
                min(MAX_REGISTER_COUNT, count - offset),
            )
            for offset in range(0, count, MAX_REGISTER_COUNT)
        ]
        return [word for words in _send_requests(requests) for word in words]

    def write_registers(self, first_device: Device, words: Sequence[int]) -> None:
        """Write the first register in the last request, so that it can mark the others as complete."""
        requests = [
            partial(
                self._transport.write_registers,
                (first_device + offset).address,
                words[offset : offset + MAX_REGISTER_COUNT],
            )
            for offset in range(0, len(words), MAX_REGISTER_COUNT)
        ]
        _send_requests(requests[::-1])

    def close(self) -> None:
        """Disconnect. The next request reconnects."""
        self._transport.close()


def _send_requests(requests: Sequence[Callable[[], T]]) -> list[T]:
    """Return each result. Only a split transfer is retried here, so that one error does not restart it."""
    attempt_count = MAX_SPLIT_ATTEMPTS if len(requests) > 1 else 1
    return [call_with_retry(request, attempt_count) for request in requests]


def call_with_retry(operation: Callable[[], T], attempt_count: int) -> T:
    """Return the result of `operation`, or raise its ModbusError of the last attempt."""
    for _ in range(attempt_count - 1):
        with suppress(ModbusError):
            return operation()
    return operation()
