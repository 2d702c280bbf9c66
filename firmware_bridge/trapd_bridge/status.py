"""The PLC's status registers in physical units, and the errors that its result codes stand for."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from trapd_bridge.config import AxesConfig
from trapd_bridge.errors import RigError
from trapd_bridge.registers import FAST_TIMER_TICK_S, Flag, Result


@dataclass(frozen=True)
class RigStatus:
    position_mm: dict[str, float]
    flags: Flag
    # The sequence number of the last accepted command, and its result code.
    accepted_sequence: int
    result: int
    # The result code of the interlock that blocks motion, or 0.
    interlock: int
    # Both are on the host's monotonic clock, and are never earlier than the actual time.
    still_since_s: float
    read_at_s: float

    @classmethod
    def from_registers(cls, values: Mapping[str, int], axes: AxesConfig, read_at_s: float) -> "RigStatus":
        return cls(
            position_mm={
                axis_name: axis.convert_to_mm(values[f"reported_position_{axis.channel}"])
                for axis_name, axis in axes.enabled.items()
            },
            flags=Flag(values["flags"] & sum(Flag)),
            accepted_sequence=values["accepted_sequence"],
            result=values["result"],
            interlock=values["interlock"],
            still_since_s=read_at_s - values["still_time"] * FAST_TIMER_TICK_S,
            read_at_s=read_at_s,
        )


class _ErrorTemplate(NamedTuple):
    # Published as `cause.code`.
    code: str
    cause: str
    action: str


_ERROR_TEMPLATES: dict[int, _ErrorTemplate] = {
    Result.INTERRUPTED: _ErrorTemplate(
        "interrupted", "The rig received a command during a move, and stopped.", "Home it again."
    ),
    Result.NOT_HOMED: _ErrorTemplate(
        "not_homed",
        "The rig is not homed, as after a fault or a restart of the PLC.",
        "Run `trapd rig home`.",
    ),
    Result.OUT_OF_RANGE: _ErrorTemplate(
        "out_of_range", "The PLC rejected a target beyond the travel of {axis}.", "Check its travel_mm."
    ),
    Result.NO_HEARTBEAT: _ErrorTemplate(
        "no_heartbeat", "The PLC stopped the rig because trapd's heartbeat timed out.", "Check the cable."
    ),
    Result.NO_SETTINGS: _ErrorTemplate(
        "no_settings", "The PLC restarted or received new settings.", "Home the rig again."
    ),
    Result.HOMING_FAILED: _ErrorTemplate(
        "homing_failed", "{axis} did not find its home switch.", "Check the switch, and that the axis moves."
    ),
    Result.PULSE_OUTPUT: _ErrorTemplate(
        "pulse_output",
        "The PLC's position register for {axis} does not count while the axis is driven.",
        "Check its pulse channel's devices, as docs/install/first-power-up.md describes.",
    ),
    Result.STALLED: _ErrorTemplate(
        "stalled", "{axis} did not reach its position.", "Look for something that jams it."
    ),
    Result.SERVO_ALARM: _ErrorTemplate(
        "servo_alarm",
        "The drive of {axis} has an alarm or no power.",
        "Read its display, and look for a jam.",
    ),
    Result.LIMIT_SWITCH: _ErrorTemplate(
        "limit_switch",
        "A limit switch of {axis} is open.",
        "With the drives off, move the carriage clear of it; "
        "then check the switch's wire, and travel_mm and reversed for that axis.",
    ),
    Result.MAINTENANCE: _ErrorTemplate(
        "maintenance", "The maintenance switch blocks the rig.", "Turn it back when the plate is clear."
    ),
    Result.EMERGENCY_STOP: _ErrorTemplate(
        "emergency_stop", "The emergency stop was pressed.", "When it is safe, release it and press reset."
    ),
}


def create_rig_error(result_code: int, axes: AxesConfig) -> RigError:
    """Return the error for a value of the `result` or `interlock` register."""
    channel = result_code % 10
    template = _ERROR_TEMPLATES.get(result_code - channel)
    if template is None:
        return RigError(
            "plc_program",
            f"The PLC reports the unknown result code {result_code}.",
            "Compare its program with the output of `trapd rig program`.",
        )
    axis_name = next((name for name, axis in axes.enabled.items() if axis.channel == channel), "?")
    return RigError(template.code, template.cause.format(axis=axis_name.upper()), template.action)
