"""The register block through which the host and the PLC program communicate.

The offsets, codes and flag bits are fixed by the program in deployed PLCs. The names are symbols in
rig_program.il, and are listed in the register map in the docs.
"""

import struct
from collections.abc import Mapping, Sequence
from enum import IntEnum, IntFlag

CHANNELS = range(3)
# Sequence numbers and heartbeats run from 1 to this value, then wrap. A restarted PLC reports 0.
MAX_SEQUENCE_NUMBER = 32767
TIMER_TICK_S = 0.1
FAST_TIMER_TICK_S = 0.01


class RegisterLayout:
    """Named signed values in consecutive registers. A 32-bit value has its low word first."""

    def __init__(self, offset: int, **word_counts: int) -> None:
        self.offset = offset
        self.size = sum(word_counts.values())
        self._word_counts = word_counts
        self._format = "<" + "".join("h" if count == 1 else "i" for count in word_counts.values())

    @property
    def offsets(self) -> dict[str, int]:
        """The offset of each value from the start of the register block."""
        counts = list(self._word_counts.values())
        return {name: self.offset + sum(counts[:index]) for index, name in enumerate(self._word_counts)}

    def pack_values(self, values: Mapping[str, int]) -> list[int]:
        """Return the register words for `values`. A missing value is 0."""
        content = struct.pack(self._format, *(values.get(name, 0) for name in self._word_counts))
        return list(struct.unpack(f"<{self.size}H", content))

    def unpack_words(self, words: Sequence[int]) -> dict[str, int]:
        values = struct.unpack(self._format, struct.pack(f"<{self.size}H", *words))
        return dict(zip(self._word_counts, values, strict=True))


def repeat_per_channel(**word_counts: int) -> dict[str, int]:
    """Repeat each name with the suffixes _0, _1 and _2, grouped by channel."""
    return {f"{name}_{channel}": count for channel in CHANNELS for name, count in word_counts.items()}


HEARTBEAT = RegisterLayout(0, heartbeat=1)
LAMP = RegisterLayout(1, lamp_request=1)
COMMAND = RegisterLayout(2, sequence=1, action=1, **repeat_per_channel(target=2))
STATUS = RegisterLayout(
    10,
    **repeat_per_channel(reported_position=2),
    signature=1,
    heartbeat_echo=1,
    geometry_id_echo=1,
    accepted_sequence=1,
    result=1,
    interlock=1,
    flags=1,
    still_time=1,
)
# The program ignores the others until `geometry_id` is set, so that is written last.
PARAMETERS = RegisterLayout(
    30,
    geometry_id=1,
    motion_timeout=1,
    lamp_timeout=1,
    warm_up=1,
    cool_down=1,
    rain_sensor_enabled=1,
    **repeat_per_channel(
        enabled=1,
        ramp=1,
        min_position=2,
        max_position=2,
        speed=2,
        seek_speed=2,
        creep_speed=2,
        seek_distance=2,
        probe_distance=2,
        clearance=2,
    ),
)
# The real-time clock, in UTC and in the order of Delta's TRD and TWR. The last register requests a write.
CLOCK = RegisterLayout(
    PARAMETERS.offset + PARAMETERS.size,
    year=1,
    weekday=1,
    month=1,
    day=1,
    hour=1,
    minute=1,
    second=1,
    set_clock=1,
)
HOST_LAYOUTS = (HEARTBEAT, LAMP, COMMAND, STATUS, PARAMETERS, CLOCK)
BLOCK_SIZE = CLOCK.offset + CLOCK.size
# The program's private registers.
WORK = RegisterLayout(0, **repeat_per_channel(goal=2, rate=2), **repeat_per_channel(phase=1))
RELAY_COUNT = 48
LATCHED_RELAY_COUNT = 2


class Action(IntEnum):
    STOP = 0
    HOME = 1
    MOVE = 2


class Result(IntEnum):
    """How a command ended, or which interlock blocks motion. The register's last digit adds the channel."""

    NONE = 0
    BUSY = 10
    DONE = 20
    INTERRUPTED = 30
    NOT_HOMED = 40
    OUT_OF_RANGE = 50
    NO_HEARTBEAT = 60
    # From this code on, the position is unknown, so the rig must be homed again.
    NO_SETTINGS = 70
    HOMING_FAILED = 80
    STALLED = 90
    SERVO_ALARM = 100
    LIMIT_SWITCH = 110
    MAINTENANCE = 120
    EMERGENCY_STOP = 130
    PULSE_OUTPUT = 140


class Flag(IntFlag):
    """The bits of the `flags` register."""

    HOMED = 1 << 0
    ACTIVE = 1 << 1
    HOST_ALIVE = 1 << 2
    LAMP_REQUESTED = 1 << 3
    LAMP_ON = 1 << 4
    LAMP_WARM = 1 << 5
    RAINING = 1 << 6
    IN_MAINTENANCE = 1 << 7
    CLOCK_VALID = 1 << 8
    # Off in the program of release 0.1.0, which has the same signature.
    CURRENT_PROGRAM = 1 << 9
