"""The ways in which a real PLC may differ from what the rig program assumes."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from trapd_bridge.devices import PULSE_CHANNELS, Device
from trapd_bridge.mock.modbus_server import MAX_WORD_COUNT


@dataclass(frozen=True)
class PlcVariant:
    """The defaults describe a new PLC that behaves as assumed. Devices have their Delta names."""

    # Values that an earlier program left, or that the hardware reports.
    initial_devices: Mapping[str, int] = field(default_factory=dict)
    # The device that the PLC really uses, by the device in `PULSE_CHANNELS`.
    relocated_devices: Mapping[str, str] = field(default_factory=dict)
    # Timers update their values and contacts at END, so the program sees them a scan late.
    has_late_timers: bool = False
    # A pulse output stops without a ramp when its rung opens.
    stops_without_ramp: bool = False
    # The outputs that cannot generate pulses.
    slow_outputs: tuple[str, ...] = ()
    max_register_count: int = MAX_WORD_COUNT

    def get_actual_address(self, device: Device) -> int:
        return Device.parse(self.relocated_devices.get(str(device), str(device))).address


DEFAULT_VARIANT = PlcVariant()
_BUSY_RELAYS = [str(channel.busy) for channel in PULSE_CHANNELS]
_MOVED_BUSY_RELAYS = {name: f"M{1900 + index}" for index, name in enumerate(_BUSY_RELAYS)}

PLC_VARIANTS = {
    "default": DEFAULT_VARIANT,
    "late-timers": PlcVariant(has_late_timers=True),
    "busy-relays-never-on": PlcVariant(relocated_devices=_MOVED_BUSY_RELAYS),
    "busy-relays-always-on": PlcVariant(dict.fromkeys(_BUSY_RELAYS, 1), _MOVED_BUSY_RELAYS),
    "busy-relays-swapped": PlcVariant(relocated_devices={"M1336": "M1337", "M1337": "M1336"}),
    "inherited-start-frequency": PlcVariant(
        {str(channel.start_frequency): 32000 for channel in PULSE_CHANNELS}
    ),
    "inherited-braking-time": PlcVariant({str(channel.braking_time): 5000 for channel in PULSE_CHANNELS}),
    "inherited-direction-lead-time": PlcVariant({"D1222": 1000, "D1223": 1000}),
    "inherited-pause": PlcVariant({str(channel.pause): 1 for channel in PULSE_CHANNELS}),
    "inherited-clock-mark": PlcVariant({"M502": 1, "D998": 1}),
    "inherited-unit-id": PlcVariant({"D1121": 7}),
    "four-digit-year": PlcVariant({"M1016": 1}),
    "low-battery": PlcVariant({"M1077": 1}),
    "clock-fault": PlcVariant({"M1076": 1}),
    "short-requests": PlcVariant(max_register_count=16),
    "no-braking-ramp": PlcVariant(stops_without_ramp=True),
    "wrong-position-register": PlcVariant(relocated_devices={"D1336": "D1900"}),
    "position-registers-swapped": PlcVariant(relocated_devices={"D1336": "D1338", "D1338": "D1336"}),
    "no-pulse-output": PlcVariant(slow_outputs=("Y2",)),
}
