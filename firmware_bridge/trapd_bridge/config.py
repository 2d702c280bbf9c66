"""The rig's config tables: [plc], [wiring], [axes] and [lamp]."""

import math
import re
from contextlib import suppress
from itertools import combinations
from typing import Annotated, Any, Literal, NamedTuple
from urllib.parse import urlsplit

from pydantic import BaseModel, ConfigDict, Field, PlainSerializer, PlainValidator, model_validator

from trapd_bridge import registers
from trapd_bridge.devices import MAX_PULSE_RATE_HZ, PULSE_CHANNELS, Device

MODBUS_TCP_PORT = 502
# The PLC's timers count tenths of a second in 15 bits.
MAX_TIMER_S = 3000
# The wiring guide requires 12 mm of rail beyond each switch.
MAX_STOPPING_DISTANCE_MM = 9.0

# These ranges exclude the special devices, and keep each block at consecutive Modbus addresses.
_REGISTER_RANGES = (range(1000), range(2000, 4096), range(4096, 12000))
_LATCHED_RELAY_RANGES = (range(500, 1000), range(2000, 4096))
# The number of consecutive devices that each [wiring] key reserves, where it is more than one.
_BLOCK_SIZES = {
    "host_registers": registers.BLOCK_SIZE,
    "work_registers": registers.WORK.size,
    "relays": registers.RELAY_COUNT,
    "latched_relays": registers.LATCHED_RELAY_COUNT,
}


class Section(BaseModel):
    """Base class of the config tables.

    A field's alias, where it has one, is its TOML key. Its description is its comment in the file that
    `trapd init` writes, and its entry in the config reference.
    """

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        strict=True,
        allow_inf_nan=False,
        validate_default=True,
        serialize_by_alias=True,
    )


def parse_host_port(address: str, default_port: int) -> tuple[str, int]:
    """Split "HOST" or "HOST:PORT", or raise ValueError."""
    with suppress(ValueError):
        parts = urlsplit(f"//{address}")
        if parts.hostname and re.fullmatch(r"[^\s@/?#]+", address) and parts.port != 0:
            # Raises for a name that the resolver could not encode.
            parts.hostname.encode("idna")
            return parts.hostname, parts.port or default_port
    raise ValueError(f"{address!r} is not HOST or HOST:PORT, such as 192.168.1.5:{default_port}")


class CharacterFormat(NamedTuple):
    data_bits: int
    parity: str
    stop_bits: int

    def __str__(self) -> str:
        return f"{self.data_bits}{self.parity}{self.stop_bits}"


class PlcConfig(Section):
    """The Modbus connection to the PLC. `trapd rig program` sets the PLC's serial ports to match."""

    address: str = Field(
        min_length=1,
        description="A serial port, preferably by its name under /dev/serial/by-id; "
        'socket://HOST:PORT for a serial device server; or HOST:PORT for "tcp".',
    )
    protocol: Literal["ascii", "rtu", "tcp"] = Field(
        default="ascii", description='"ascii" (the factory setting of a Delta PLC), "rtu" or "tcp".'
    )
    baud: int = Field(default=9600, ge=2400, le=921600, description="The serial port's baud rate.")
    serial_format: str = Field(
        default="auto",
        description='Data bits, parity and stop bits, such as "8N1". '
        '"auto" is 7E1 for "ascii" and 8E1 for "rtu".',
    )
    unit_id: int = Field(default=1, alias="station", ge=1, le=247, description="The PLC's Modbus unit id.")
    reply_timeout_s: float = Field(
        default=0.5, ge=0.05, le=10, description="The timeout for each Modbus response."
    )
    heartbeat_timeout_s: float = Field(
        default=2.0,
        ge=1,
        le=30,
        description="The PLC stops all motion after this long without a heartbeat from trapd.",
    )

    @property
    def character_format(self) -> CharacterFormat:
        notation = self.serial_format.upper()
        if self.serial_format == "auto":
            notation = "7E1" if self.protocol == "ascii" else "8E1"
        return CharacterFormat(int(notation[0]), notation[1], int(notation[2]))

    @property
    def character_time_s(self) -> float:
        """The time to transmit one character, including its start bit; 0 for TCP."""
        if self.protocol == "tcp":
            return 0
        data_bits, parity, stop_bits = self.character_format
        parity_bits = 0 if parity == "N" else 1
        return (1 + data_bits + parity_bits + stop_bits) / self.baud

    @model_validator(mode="after")
    def _validate_connection(self) -> "PlcConfig":
        if not re.fullmatch(r"auto|[78][NEOneo][12]", self.serial_format):
            raise ValueError(f'serial_format {self.serial_format!r} must look like "7E1" or "8N1"')
        if self.protocol == "rtu" and self.character_format.data_bits != 8:
            raise ValueError(
                f'"rtu" needs 8 data bits, but serial_format is {self.serial_format!r}; '
                'set it to "8E1", or to what the PLC uses'
            )
        if self.protocol == "tcp":
            try:
                parse_host_port(self.address, MODBUS_TCP_PORT)
            except ValueError as error:
                raise ValueError(f'address {error}; a serial port needs protocol "ascii" or "rtu"') from None
        return self


def _create_device_validator(kind: str, *allowed_ranges: range, size: int = 1) -> PlainValidator:
    """Return a validator for a device of `kind` that starts a block of `size` in one of `allowed_ranges`."""

    def validate_device(name: Any) -> Device:
        device = Device.parse(str(name))
        fits = any(span.start <= device.number <= span.stop - size for span in allowed_ranges)
        if device.kind != kind or not fits:
            choices = " or ".join(
                f"{Device(kind, span.start)} to {Device(kind, span.stop - size)}" for span in allowed_ranges
            )
            raise ValueError(f"{device} cannot be used here; choose from {choices}")
        return device

    return PlainValidator(validate_device)


def _parse_channel_inputs(names: str) -> tuple[Device, Device, Device]:
    first, second, third = map(Device.parse, names.split())
    return first, second, third


_AS_NAME = PlainSerializer(str)
_Input = Annotated[Device, _create_device_validator("X", range(256)), _AS_NAME]
_Output = Annotated[Device, _create_device_validator("Y", range(2 * len(PULSE_CHANNELS), 256)), _AS_NAME]
_ChannelInputs = Annotated[tuple[_Input, _Input, _Input], Field(strict=False)]


# The keys and values of this table are hashed into the program's signature. Adding, removing or renaming a
# key makes trapd reject every PLC that is already programmed.
class WiringConfig(Section):
    """Devices by their Delta names. After a change here, load `trapd rig program` into the PLC again."""

    host_registers: Annotated[
        Device, _create_device_validator("D", *_REGISTER_RANGES, size=registers.BLOCK_SIZE), _AS_NAME
    ] = Field(
        default=Device("D", 100), description="The first of the 98 registers that trapd reads and writes."
    )
    work_registers: Annotated[
        Device, _create_device_validator("D", *_REGISTER_RANGES, size=registers.WORK.size), _AS_NAME
    ] = Field(default=Device("D", 20), description="The first of the program's 15 private registers.")
    relays: Annotated[
        Device, _create_device_validator("M", range(1000), size=registers.RELAY_COUNT), _AS_NAME
    ] = Field(default=Device("M", 10), description="The first of the program's 48 relays.")
    latched_relays: Annotated[
        Device,
        _create_device_validator("M", *_LATCHED_RELAY_RANGES, size=registers.LATCHED_RELAY_COUNT),
        _AS_NAME,
    ] = Field(
        default=Device("M", 500),
        description="The first of the program's 2 relays that are retained through a power cut.",
    )
    home_clear: _ChannelInputs = Field(
        default=_parse_channel_inputs("X0 X4 X10"),
        description="For pulse channels 0, 1 and 2: on while the home switch is not pressed.",
    )
    far_clear: _ChannelInputs = Field(
        default=_parse_channel_inputs("X1 X5 X11"),
        description="For each pulse channel: on while the far limit switch is not pressed.",
    )
    servo_ready: _ChannelInputs = Field(
        default=_parse_channel_inputs("X2 X6 X12"),
        description="For each pulse channel: on while the drive has no alarm.",
    )
    in_position: _ChannelInputs = Field(
        default=_parse_channel_inputs("X3 X7 X13"),
        description="For each pulse channel: on while the motor is at its commanded position.",
    )
    emergency_clear: _Input = Field(
        default=Device.parse("X14"), description="On while the emergency stop's circuit is closed."
    )
    reset_button: _Input = Field(
        default=Device.parse("X15"), description="On while the reset button is pressed."
    )
    motion_allowed: _Input = Field(
        default=Device.parse("X16"), description='On while the maintenance switch is at "run".'
    )
    rain_sensor: _Input = Field(default=Device.parse("X17"), description="On while it rains.")
    lamp_output: _Output = Field(default=Device.parse("Y10"), description="Switches the lamp's contactor.")
    alarm_reset: _Output = Field(
        default=Device.parse("Y11"), description="Clears the drives' alarms before homing."
    )

    @model_validator(mode="after")
    def _validate_no_overlap(self) -> "WiringConfig":
        key_by_device: dict[Device, str] = {}
        for key, value in self:
            if isinstance(value, tuple):
                devices = list(value)
            else:
                devices = [value + offset for offset in range(_BLOCK_SIZES.get(key, 1))]
            for device in devices:
                if device in key_by_device:
                    raise ValueError(
                        f"{key_by_device[device]} and {key} both use {device}; give each its own"
                    )
                key_by_device[device] = key
        return self


_Channel = Annotated[
    int,
    Field(
        ge=0,
        le=len(PULSE_CHANNELS) - 1,
        description="The pulse channel: 0 is Y0 and Y1, 1 is Y2 and Y3, 2 is Y4 and Y5.",
    ),
]
_TravelMm = Annotated[
    float,
    Field(
        gt=0, le=5000, description="The maximum distance from home. Keep it short of the far limit switch."
    ),
]


class AxisConfig(Section):
    """One servo axis."""

    channel: _Channel
    travel_mm: _TravelMm = 400.0
    pulses_per_mm: float = Field(
        default=1000.0,
        ge=10,
        le=100_000,
        description="The drive's pulses per revolution, divided by the screw's lead.",
    )
    reversed: bool = Field(
        default=False, description="True if positive pulses move the axis toward its home switch."
    )
    speed_mm_s: float = Field(default=50.0, ge=1, description="The speed between stops.")
    homing_speed_mm_s: float = Field(
        default=20.0,
        ge=1,
        description="The speed toward the home switch. The final approach uses a fifth of it, up to 15 mm/s.",
    )
    ramp_s: float = Field(
        default=0.2, ge=0.01, le=5, description="The time to reach full speed, and to stop from it."
    )

    def convert_to_pulses(self, distance_mm: float) -> int:
        pulses = round(distance_mm * self.pulses_per_mm)
        return -pulses if self.reversed else pulses

    def convert_to_mm(self, pulses: int) -> float:
        return (-pulses if self.reversed else pulses) / self.pulses_per_mm

    def compute_move_time_s(self, distance_mm: float) -> float:
        """Return the duration of a move with a trapezoidal velocity profile, or a triangular one if short."""
        cruise_s = abs(distance_mm) / self.speed_mm_s
        if cruise_s > self.ramp_s:
            return cruise_s + self.ramp_s
        return 2 * math.sqrt(cruise_s * self.ramp_s)

    @model_validator(mode="after")
    def _validate_speeds(self) -> "AxisConfig":
        speed_mm_s = max(self.speed_mm_s, self.homing_speed_mm_s)
        max_speed_mm_s = MAX_PULSE_RATE_HZ / self.pulses_per_mm
        if speed_mm_s > max_speed_mm_s:
            raise ValueError(
                f"{speed_mm_s:g} mm/s exceeds the PLC's limit of {MAX_PULSE_RATE_HZ} pulses a second; "
                f"lower speed_mm_s and homing_speed_mm_s to {max_speed_mm_s:g} or less"
            )
        stopping_distance_mm = speed_mm_s * self.ramp_s / 2
        if stopping_distance_mm > MAX_STOPPING_DISTANCE_MM:
            raise ValueError(
                f"the stopping distance past a switch is {stopping_distance_mm:g} mm, and the limit is "
                f"{MAX_STOPPING_DISTANCE_MM:g} mm; lower ramp_s, or speed_mm_s and homing_speed_mm_s"
            )
        return self


class XAxisConfig(AxisConfig):
    """X carries the camera across the plate."""

    channel: _Channel = 0


class ZAxisConfig(AxisConfig):
    """Z carries the camera from row to row."""

    channel: _Channel = 1


class YAxisConfig(AxisConfig):
    """Y sets focus. Its home switch must be at the end away from the plate."""

    motorized: bool = Field(default=False, alias="motorised", description="False if focus is set by hand.")
    channel: _Channel = 2
    travel_mm: _TravelMm = 50.0


class AxesConfig(Section):
    """The rig's axes."""

    x: XAxisConfig = Field(default=XAxisConfig(), description="The axis across the plate.")
    z: ZAxisConfig = Field(default=ZAxisConfig(), description="The axis from row to row.")
    y: YAxisConfig = Field(default=YAxisConfig(), description="The focus axis.")

    @property
    def enabled(self) -> dict[str, AxisConfig]:
        """The motorized axes, by name."""
        axes: dict[str, AxisConfig] = {"x": self.x, "z": self.z}
        if self.y.motorized:
            axes["y"] = self.y
        return axes

    def limit_speed(self, max_speed_mm_s: float) -> "AxesConfig":
        """Return a copy in which no axis moves or homes faster than `max_speed_mm_s`."""
        limited_axes = {}
        for axis_name, axis in self:
            speeds = {
                "speed_mm_s": min(axis.speed_mm_s, max_speed_mm_s),
                "homing_speed_mm_s": min(axis.homing_speed_mm_s, max_speed_mm_s),
            }
            limited_axes[axis_name] = axis.model_copy(update=speeds)
        return self.model_copy(update=limited_axes)

    @model_validator(mode="after")
    def _validate_unique_channels(self) -> "AxesConfig":
        for (name, axis), (other_name, other_axis) in combinations(self.enabled.items(), 2):
            if axis.channel == other_axis.channel:
                raise ValueError(
                    f"{name} and {other_name} both have channel {axis.channel}; give each its own"
                )
        return self


class LampConfig(Section):
    """The lamp. The default times suit a high-pressure mercury lamp; check them against yours."""

    controlled: bool = Field(default=True, description="False if the PLC does not switch the lamp.")
    warm_up_s: float = Field(
        default=300.0,
        ge=0,
        le=MAX_TIMER_S,
        description="No frame is captured until the lamp has been on this long.",
    )
    cool_down_s: float = Field(
        default=600.0,
        ge=0,
        le=MAX_TIMER_S,
        description="The lamp is not turned on again until it has been off this long.",
    )
    heartbeat_timeout_s: float = Field(
        default=600.0,
        alias="silence_timeout_s",
        ge=2,
        le=MAX_TIMER_S,
        description="The PLC turns the lamp off after this long without a heartbeat from trapd.",
    )
    rain_sensor: bool = Field(default=False, description="True if a rain sensor is wired.")


class RigConfig(Section):
    """The tables that the rig driver needs."""

    plc: PlcConfig = Field(description="The Modbus connection to the PLC.")
    axes: AxesConfig = Field(default=AxesConfig(), description="The rig's axes.")
    lamp: LampConfig = Field(default=LampConfig(), description="The lamp.")
    wiring: WiringConfig = Field(default=WiringConfig(), description="The PLC devices that the program uses.")
