"""The host's side of the PLC protocol: program verification, parameters, heartbeat and status."""

import time
from collections.abc import Mapping

from trapd_bridge.config import RigConfig
from trapd_bridge.devices import RUNNING, Device
from trapd_bridge.errors import RigError
from trapd_bridge.modbus import ModbusError
from trapd_bridge.modbus_client import ModbusClient, call_with_retry
from trapd_bridge.parameters import build_plc_parameters
from trapd_bridge.program import compute_signature
from trapd_bridge.registers import HEARTBEAT, MAX_SEQUENCE_NUMBER, PARAMETERS, STATUS, Flag, RegisterLayout
from trapd_bridge.status import RigStatus

MAX_POLL_ATTEMPTS = 3
# The maximum time between heartbeats while the host waits.
HEARTBEAT_INTERVAL_S = 0.4


def increment_sequence_number(sequence_number: int) -> int:
    """Return the next number in 1 to `MAX_SEQUENCE_NUMBER`, wrapping around."""
    return sequence_number % MAX_SEQUENCE_NUMBER + 1


class Session:
    """A connection to the PLC program, which returns only statuses that are verified to be fresh."""

    def __init__(self, config: RigConfig) -> None:
        self._axes = config.axes
        self._first_register = config.wiring.host_registers
        self._client = ModbusClient(config.plc)
        self._parameters = build_plc_parameters(config)
        self._signature = compute_signature(config.wiring)
        # 0 until this host has taken over the heartbeat.
        self._heartbeat = 0
        # Nothing is written before the program is verified. After a disconnection, it may be another one.
        self._is_program_verified = False
        self._are_parameters_sent = False

    def poll_status(self) -> RigStatus:
        """Send a heartbeat and return the status, with up to `MAX_POLL_ATTEMPTS` attempts."""
        try:
            return call_with_retry(self._poll_once, MAX_POLL_ATTEMPTS)
        except ModbusError:
            self._is_program_verified = False
            raise

    def write_values(self, layout: RegisterLayout, values: Mapping[str, int]) -> None:
        self._client.write_registers(self._first_register + layout.offset, layout.pack_values(values))

    def read_values(self, layout: RegisterLayout) -> dict[str, int]:
        words = self._client.read_registers(self._first_register + layout.offset, layout.size)
        return layout.unpack_words(words)

    def read_bit(self, device: Device) -> bool:
        return self._client.read_bit(device)

    def close(self) -> None:
        self._client.close()

    def _poll_once(self) -> RigStatus:
        if not self._is_program_verified:
            self._verify_program()
        if not self._are_parameters_sent:
            self._send_parameters()
        values = self._exchange_heartbeat()
        if values["geometry_id_echo"] != self._parameters["geometry_id"]:
            self._send_parameters()
            values = self._exchange_heartbeat()
        read_at_s = time.monotonic() - self._client.compute_wire_time_s(STATUS.size)
        return RigStatus.from_registers(values, self._axes, read_at_s)

    def _send_parameters(self) -> None:
        """Write the parameters and read them back, since a restart between two requests clears a part."""
        self._are_parameters_sent = False
        self.write_values(PARAMETERS, self._parameters)
        if PARAMETERS.pack_values(self.read_values(PARAMETERS)) != PARAMETERS.pack_values(self._parameters):
            self._is_program_verified = False
            raise ModbusError(
                "The PLC's parameter registers differ from the values that were written.",
                "Check its power, and that trapd is its only Modbus client.",
            )
        self._are_parameters_sent = True

    def _exchange_heartbeat(self) -> dict[str, int]:
        """Write a new heartbeat, and return the status values if they echo it."""
        self._heartbeat = increment_sequence_number(self._heartbeat)
        self.write_values(HEARTBEAT, {"heartbeat": self._heartbeat})
        values = self.read_values(STATUS)
        # Only a running program's response to this request can contain the new heartbeat.
        if values["heartbeat_echo"] != self._heartbeat:
            self._client.close()
            self._verify_program()
            raise ModbusError(
                "The PLC's status is stale: it does not echo the last heartbeat.",
                "Check the cable, and that trapd is the PLC's only Modbus client.",
            )
        return values

    def _verify_program(self) -> None:
        self._is_program_verified = False
        if not self._client.read_bit(RUNNING):
            raise RigError("plc_stopped", "The PLC is in STOP.", "Set its switch to RUN.")
        values = self.read_values(STATUS)
        if values["signature"] != self._signature:
            raise RigError(
                "plc_program",
                "The PLC does not hold trapd's program for this [wiring]: "
                f"its signature is {values['signature']}, expected {self._signature}.",
                "Back up what it holds, then load what `trapd rig program` prints.",
            )
        if not self._heartbeat:
            self._ensure_exclusive_use(values)
            self._heartbeat = values["heartbeat_echo"]
        self._is_program_verified = True

    def _ensure_exclusive_use(self, initial_values: Mapping[str, int]) -> None:
        """Watch the heartbeat while the PLC reports a live host, and raise if another host changes it."""
        deadline_s = time.monotonic() + 2.5 * HEARTBEAT_INTERVAL_S
        values = initial_values
        while values["flags"] & Flag.HOST_ALIVE and time.monotonic() < deadline_s:
            time.sleep(HEARTBEAT_INTERVAL_S / 4)
            values = self.read_values(STATUS)
            if values["heartbeat_echo"] != initial_values["heartbeat_echo"]:
                raise RigError("rig_in_use", "Another program is driving this rig.", "Stop it first.")
