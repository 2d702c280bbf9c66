"""Opens the host's serial port, and explains why it cannot be opened."""

import errno
import termios
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import serial

from trapd_bridge.config import PlcConfig
from trapd_bridge.modbus import ModbusError

USB_DEVICES_DIRECTORY = Path("/sys/bus/usb/devices")
# How long a read waits for its first byte.
READ_TIMEOUT_S = 0.02
# The USB vendor ids of the adapters for which JetPack's kernel has no driver, and their product ids.
_UNSUPPORTED_ADAPTERS = {
    "1a86": ("CH340", ("5523", "7522", "7523")),
    "067b": ("Prolific", ("2303", "23a3", "23b3", "23c3", "23d3", "23e3", "23f3")),
}
_DRIVER_ADVICE = "JetPack has no driver for CH340 or Prolific adapters: use an FTDI or CP210x one."


def open_serial_port(config: PlcConfig) -> serial.Serial:
    """Open `config.address`, which is a device or a socket:// URL, or raise ModbusError."""
    data_bits, parity, stop_bits = config.character_format
    try:
        return serial.serial_for_url(
            config.address,
            baudrate=config.baud,
            bytesize=data_bits,
            parity=parity,
            stopbits=stop_bits,
            timeout=READ_TIMEOUT_S,
            write_timeout=config.reply_timeout_s,
            exclusive=True,
        )
    except (OSError, ValueError, termios.error) as error:
        raise ModbusError(f"Cannot open {config.address}.", _explain_open_error(config, error)) from None


def list_driverless_adapters() -> Iterator[str]:
    """Yield the chip and USB id of each connected CH340 or Prolific adapter that has no serial port."""
    for device in sorted(USB_DEVICES_DIRECTORY.glob("*")):
        # Interfaces have no ids, and a device may be unplugged at any time.
        with suppress(OSError, KeyError):
            vendor_id = (device / "idVendor").read_text().strip()
            product_id = (device / "idProduct").read_text().strip()
            chip_name, product_ids = _UNSUPPORTED_ADAPTERS[vendor_id]
            if product_id in product_ids and not any(device.glob("*/ttyUSB*")):
                yield f"{chip_name} adapter (USB {vendor_id}:{product_id})"


def _explain_open_error(config: PlcConfig, error: Exception) -> str:
    if "://" in config.address:
        return "Check the serial device server's power and network, and that [plc] address is socket://HOST:PORT."
    error_number = getattr(error, "errno", None)
    if error_number == errno.EACCES:
        return "Add this user to the dialout group."
    if error_number in (errno.EAGAIN, errno.EBUSY):
        return "Stop the other program that has the port open."
    if error_number != errno.ENOENT:
        return f"Check that it is a serial port that supports {config.baud} {config.character_format}."
    if "/" not in config.address and ":" in config.address:
        return f'For a serial device server, set [plc] address = "socket://{config.address}".'
    if adapter := next(list_driverless_adapters(), None):
        return f"A {adapter} is connected, but no driver gives it a port. {_DRIVER_ADVICE}"
    return f"It does not exist. Check the adapter and [plc] address. {_DRIVER_ADVICE}"
