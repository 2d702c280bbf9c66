import pytest
from hypothesis import given
from hypothesis import strategies as st

from trapd_bridge.devices import ADDRESS_BLOCKS, Device


@pytest.mark.parametrize(
    ("name", "address"),
    [
        ("S0", 0x0000),
        ("X7", 0x0407),
        ("X10", 0x0408),
        ("Y377", 0x05FF),
        ("T200", 0x06C8),
        ("M1000", 0x0BE8),
        ("M1535", 0x0DFF),
        ("M1536", 0xB000),
        ("C0", 0x0E00),
        ("d100 ", 0x1064),
        ("D4095", 0x1FFF),
        ("D4096", 0x9000),
    ],
)
def test_device_has_modbus_address(name, address):
    assert Device.parse(name).address == address


@pytest.mark.parametrize(
    ("name", "expected_detail"),
    [
        ("", "''"),
        ("X8", "octal"),
        ("Y400", "Y377"),
        ("D12000", "D11999"),
        ("D-1", "'D-1'"),
        ("\u017f1", "'\u017f1'"),
    ],
)
def test_parse_rejects_invalid_name(name, expected_detail):
    with pytest.raises(ValueError, match=expected_detail):
        Device.parse(name)


@given(st.sampled_from(list(ADDRESS_BLOCKS)), st.integers(0, 255))
def test_device_name_round_trips(kind, number):
    assert Device.parse(str(Device(kind, number))) == Device(kind, number)
