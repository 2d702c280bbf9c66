"""The mock PLC's devices, indexed by Modbus address, and its real-time clock."""

from datetime import datetime, timezone

from trapd_bridge.devices import FACTORY_START_FREQUENCY_HZ, FOUR_DIGIT_YEAR, PULSE_CHANNELS, Device
from trapd_bridge.plc_ports import UNIT_ID_REGISTER
from trapd_bridge.rtc import decode_rtc_time, encode_rtc_time

# The devices that an EH3 retains through a power cut, at its factory settings.
_LATCHED_RELAYS = (*range(500, 1000), *range(2000, 4096))
_LATCHED_REGISTERS = (*range(200, 1000), UNIT_ID_REGISTER.number, *range(2000, 9800))
# The registers that TRD and TWR transfer, in order.
RTC_FIELDS = ("year", "weekday", "month", "day", "hour", "minute", "second")


class Memory:
    def __init__(self) -> None:
        self.bits = [False] * 0x10000
        self.words = [0] * 0x10000
        self.rtc_time = datetime(2000, 1, 1, tzinfo=timezone.utc)
        self.write(UNIT_ID_REGISTER.address, 1)
        for channel in PULSE_CHANNELS:
            self.write(channel.start_frequency.address, FACTORY_START_FREQUENCY_HZ)

    def read(self, address: int, word_count: int = 1) -> int:
        """Return a signed value of one or two words, low word first."""
        value = self.words[address]
        if word_count == 2:
            value |= self.words[address + 1] << 16
        sign_bit = 1 << (16 * word_count - 1)
        return (value ^ sign_bit) - sign_bit

    def write(self, address: int, value: int, word_count: int = 1) -> None:
        self.words[address] = value & 0xFFFF
        if word_count == 2:
            self.words[address + 1] = (value >> 16) & 0xFFFF

    def copy_rtc_to_registers(self, address: int) -> None:
        """Execute TRD."""
        values = encode_rtc_time(self.rtc_time)
        if self.bits[FOUR_DIGIT_YEAR.address]:
            values["year"] = self.rtc_time.year
        self.words[address : address + len(RTC_FIELDS)] = [values[name] for name in RTC_FIELDS]

    def copy_registers_to_rtc(self, address: int) -> None:
        """Execute TWR. An invalid time is ignored."""
        values = {name: self.read(address + offset) for offset, name in enumerate(RTC_FIELDS)}
        self.rtc_time = decode_rtc_time(values) or self.rtc_time

    def restore_latched(self, previous: "Memory") -> None:
        """Copy what survives a power cut from the `previous` memory."""
        self.rtc_time = previous.rtc_time
        for number in _LATCHED_RELAYS:
            address = Device("M", number).address
            self.bits[address] = previous.bits[address]
        for number in _LATCHED_REGISTERS:
            address = Device("D", number).address
            self.words[address] = previous.words[address]
