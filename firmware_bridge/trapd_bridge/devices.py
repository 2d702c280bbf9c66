"""Delta DVP device names, such as D100, M10 or X17, and their Modbus addresses."""

import re
from dataclasses import dataclass
from typing import NamedTuple


class AddressBlock(NamedTuple):
    """A run of devices at consecutive Modbus addresses."""

    first_number: int
    size: int
    first_address: int


ADDRESS_BLOCKS = {
    "S": [AddressBlock(0, 1024, 0x0000)],
    "X": [AddressBlock(0, 256, 0x0400)],
    "Y": [AddressBlock(0, 256, 0x0500)],
    "T": [AddressBlock(0, 256, 0x0600)],
    "M": [AddressBlock(0, 1536, 0x0800), AddressBlock(1536, 2560, 0xB000)],
    "C": [AddressBlock(0, 256, 0x0E00)],
    "D": [AddressBlock(0, 4096, 0x1000), AddressBlock(4096, 7904, 0x9000)],
}
BIT_KINDS = "SXYTMC"
WORD_KINDS = "TCD"
OCTAL_KINDS = "XY"


@dataclass(frozen=True)
class Device:
    """An input, output, relay, timer, counter or register of the PLC."""

    kind: str
    number: int

    def __post_init__(self) -> None:
        last_block = ADDRESS_BLOCKS[self.kind][-1]
        max_number = last_block.first_number + last_block.size - 1
        if not 0 <= self.number <= max_number:
            raise ValueError(f"{self} does not exist; the last is {Device(self.kind, max_number)}")

    @classmethod
    def parse(cls, name: str) -> "Device":
        match = re.fullmatch(r"([SXYTMCD])([0-9]{1,5})", name.strip().upper())
        if not (match and name.strip().isascii()):
            raise ValueError(f"{name!r} is not a Delta device name, such as D100, M10 or X17")
        kind, digits = match.groups()
        if kind in OCTAL_KINDS and set(digits) & {"8", "9"}:
            raise ValueError(
                f"{name} does not exist: {kind} is numbered in octal, so {kind}10 follows {kind}7"
            )
        return cls(kind, int(digits, 8 if kind in OCTAL_KINDS else 10))

    @property
    def address(self) -> int:
        blocks = reversed(ADDRESS_BLOCKS[self.kind])
        block = next(block for block in blocks if block.first_number <= self.number)
        return block.first_address + self.number - block.first_number

    def __add__(self, offset: int) -> "Device":
        return Device(self.kind, self.number + offset)

    def __str__(self) -> str:
        return f"{self.kind}{self.number:o}" if self.kind in OCTAL_KINDS else f"{self.kind}{self.number}"


RUNNING = Device("M", 1000)
FIRST_SCAN = Device("M", 1002)
FOUR_DIGIT_YEAR = Device("M", 1016)
CLOCK_FAULT = Device("M", 1076)
BATTERY_LOW = Device("M", 1077)


@dataclass(frozen=True)
class PulseChannel:
    """The devices of one high-speed pulse output. The field names are symbols in rig_program.il."""

    pulse_output: Device
    direction_output: Device
    position: Device
    # Only the mock uses this. The program detects pulses by the position.
    busy: Device
    pause: Device
    start_frequency: Device
    ramp_time: Device
    braking_time: Device
    direction_lead_time: Device | None = None


# For the EH3. None was checked against its manual; the first power-up procedure confirms each.
PULSE_CHANNELS = tuple(
    PulseChannel(*map(Device.parse, names.split()))
    for names in (
        "Y0 Y1 D1336 M1336 M1334 D1340 D1343 D1348 D1222",
        "Y2 Y3 D1338 M1337 M1335 D1352 D1353 D1349 D1223",
        "Y4 Y5 D1375 M1522 M1520 D1379 D1381 D1350",
    )
)
FACTORY_START_FREQUENCY_HZ = 200
MAX_PULSE_RATE_HZ = 200_000
