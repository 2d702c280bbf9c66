from contextlib import closing

import pytest

from support.serial_lines import run_scripted_line
from trapd_bridge import serial_ports
from trapd_bridge.config import PlcConfig
from trapd_bridge.modbus import ModbusError
from trapd_bridge.serial_ports import list_driverless_adapters, open_serial_port


@pytest.fixture
def usb_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(serial_ports, "USB_DEVICES_DIRECTORY", tmp_path)
    return tmp_path


def add_usb_device(usb_directory, name, usb_id, has_port):
    device = usb_directory / name
    (device / f"{name}:1.0" / ("ttyUSB0" if has_port else "power")).mkdir(parents=True)
    (usb_directory / f"{name}:1.0").mkdir()
    vendor_id, product_id = usb_id.split(":")
    (device / "idVendor").write_text(f"{vendor_id}\n")
    (device / "idProduct").write_text(f"{product_id}\n")


@pytest.mark.parametrize(
    ("usb_id", "has_port", "expected_count"),
    [
        ("1a86:7523", False, 1),
        ("067b:2303", False, 1),
        ("1a86:7523", True, 0),
        ("1a86:8091", False, 0),
        ("046d:0825", False, 0),
    ],
)
def test_only_serial_adapter_without_port_is_driverless(usb_directory, usb_id, has_port, expected_count):
    add_usb_device(usb_directory, "1-2", usb_id, has_port)
    assert len(list(list_driverless_adapters())) == expected_count


def test_missing_port_error_names_driverless_adapter(usb_directory):
    add_usb_device(usb_directory, "1-2", "1a86:7523", has_port=False)
    with pytest.raises(ModbusError, match=r"CH340.*1a86:7523.*FTDI"):
        open_serial_port(PlcConfig(address=str(usb_directory / "ttyUSB0")))


def test_host_and_port_without_scheme_error_suggests_url():
    with pytest.raises(ModbusError, match=r"socket://127\.0\.0\.1:4001"):
        open_serial_port(PlcConfig(address="127.0.0.1:4001", protocol="rtu"))


def test_port_in_use_error_names_other_program():
    with (
        run_scripted_line("rtu", "pty", reply_timeout_s=1) as (config, _),
        closing(open_serial_port(config)),
        pytest.raises(ModbusError, match="other program"),
    ):
        open_serial_port(config)
