"""The special devices that set the format of the PLC's serial ports."""

from typing import NamedTuple

from trapd_bridge.config import CharacterFormat
from trapd_bridge.devices import Device


class PlcPort(NamedTuple):
    """The field names are symbols in rig_program.il."""

    format: Device
    # Unless this relay is on, the port keeps its factory format.
    keep_format: Device
    rtu_mode: Device


PLC_PORTS = {
    "com1": PlcPort(Device("D", 1036), Device("M", 1138), Device("M", 1139)),
    "com2": PlcPort(Device("D", 1120), Device("M", 1120), Device("M", 1143)),
}
# The unit id of both ports. It is retained through a power cut, and when a program is loaded.
UNIT_ID_REGISTER = Device("D", 1121)
BAUD_CODES = {2400: 6, 4800: 7, 9600: 8, 19200: 9, 38400: 10, 57600: 11, 115200: 12}
_PARITY_CODES = {"N": 0, "O": 1, "E": 3}
# 9600 7E1.
FACTORY_FORMAT_WORD = 0x86


def encode_port_format(baud: int, character_format: CharacterFormat) -> int | None:
    """Return the value of a port's `format` register, or None if the PLC does not support `baud`."""
    if baud not in BAUD_CODES:
        return None
    data_bits, parity, stop_bits = character_format
    return BAUD_CODES[baud] << 4 | (stop_bits - 1) << 3 | _PARITY_CODES[parity] << 1 | (data_bits - 7)
