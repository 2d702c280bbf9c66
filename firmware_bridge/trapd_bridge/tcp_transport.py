"""Modbus TCP, to an Ethernet module or a gateway."""

from collections.abc import Callable, Sequence
from typing import Any

from pymodbus import ModbusException
from pymodbus.client import ModbusTcpClient

from trapd_bridge.config import MODBUS_TCP_PORT, PlcConfig, parse_host_port
from trapd_bridge.modbus import InvalidResponseError, ModbusError, NoResponseError, RejectedRequestError

_CHECK_PROTOCOL = 'A serial device server needs protocol "rtu" or "ascii", and address "socket://HOST:PORT".'


class TcpTransport:
    """Sends one request at a time. Transaction ids tell a late response from the current one."""

    def __init__(self, config: PlcConfig) -> None:
        self._config = config
        # The latest bytes that arrived for the current request.
        self._received = b""
        host, port = parse_host_port(config.address, MODBUS_TCP_PORT)
        # With retries, pymodbus would repeat an unanswered write on its own.
        self._client = ModbusTcpClient(
            host, port=port, timeout=config.reply_timeout_s, retries=0, trace_packet=self._record_packet
        )

    def read_bit(self, address: int) -> bool:
        response = self._send_request(self._client.read_discrete_inputs, address)
        if not response.bits:
            raise self._handle_failure()
        return bool(response.bits[0])

    def read_registers(self, address: int, count: int) -> list[int]:
        response = self._send_request(self._client.read_holding_registers, address, count=count)
        words: list[int] = response.registers
        if len(words) != count:
            raise self._handle_failure()
        return words

    def write_registers(self, address: int, words: Sequence[int]) -> None:
        self._send_request(self._client.write_registers, address, values=list(words))

    def close(self) -> None:
        self._client.close()

    def _record_packet(self, is_sending: bool, packet: bytes) -> bytes:
        if not is_sending:
            self._received = packet
        return packet

    def _send_request(self, method: Callable[..., Any], address: int, **arguments: Any) -> Any:
        """Call the pymodbus `method` and return its response, or raise ModbusError."""
        if not self._client.connect():
            self.close()
            raise ModbusError(
                f"Cannot open {self._config.address}.",
                "Check the PLC's power, its network cable and [plc] address.",
            )
        self._received = b""
        try:
            response = method(address, device_id=self._config.unit_id, **arguments)
        except (ModbusException, OSError):
            raise self._handle_failure() from None
        if response.isError():
            self.close()
            raise RejectedRequestError(response.exception_code)
        return response

    def _handle_failure(self) -> ModbusError:
        """Close the connection, and return the error for a request without a valid response."""
        self.close()
        address = self._config.address
        if self._received:
            return InvalidResponseError(address, self._received, f"Check the gateway. {_CHECK_PROTOCOL}")
        return NoResponseError(
            address,
            f"Check its power and cable, and [plc] station and reply_timeout_s. {_CHECK_PROTOCOL}",
        )
