"""The rig's config in the PLC's units. The host sends these values, so a change needs no new program."""

import math

from trapd_bridge.config import AxisConfig, RigConfig
from trapd_bridge.program import compute_register_digest
from trapd_bridge.registers import TIMER_TICK_S

# The distance from the home switch to zero, so that an axis at zero does not press the switch.
HOME_CLEARANCE_MM = 3.0
# The maximum distance that homing backs off from the switch, or creeps toward it.
PROBE_DISTANCE_MM = 15.0
CREEP_SPEED_RATIO = 0.2
# The switch is sampled once a scan. At this speed, a scan of 5 ms is 0.075 mm.
MAX_CREEP_SPEED_MM_S = 15.0


def build_plc_parameters(config: RigConfig) -> dict[str, int]:
    """Return the values of the `PARAMETERS` registers."""
    axes = config.axes.enabled.values()
    geometry = [(axis.channel, axis.pulses_per_mm, axis.reversed) for axis in axes]
    parameters = {
        # While this id is unchanged, the rig stays homed when the host restarts.
        "geometry_id": compute_register_digest(str(geometry)),
        "motion_timeout": _convert_to_ticks(config.plc.heartbeat_timeout_s),
        "lamp_timeout": _convert_to_ticks(config.lamp.heartbeat_timeout_s),
        "warm_up": _convert_to_ticks(config.lamp.warm_up_s),
        "cool_down": _convert_to_ticks(config.lamp.cool_down_s),
        "rain_sensor_enabled": int(config.lamp.rain_sensor),
    }
    for axis in axes:
        for name, value in _build_axis_parameters(axis).items():
            parameters[f"{name}_{axis.channel}"] = value
    return parameters


def compute_max_homing_time_s(axis: AxisConfig) -> float:
    """Return the homing time if each of the four phases runs its full distance, with two ramps each."""
    seek_s = (_compute_seek_distance_mm(axis) + HOME_CLEARANCE_MM) / axis.homing_speed_mm_s
    creep_s = 2 * PROBE_DISTANCE_MM / _compute_creep_speed_mm_s(axis)
    return seek_s + creep_s + 8 * axis.ramp_s


def _build_axis_parameters(axis: AxisConfig) -> dict[str, int]:
    travel_pulses = axis.convert_to_pulses(axis.travel_mm)
    return {
        "enabled": 1,
        "ramp": round(axis.ramp_s * 1000),
        "min_position": min(0, travel_pulses),
        "max_position": max(0, travel_pulses),
        "speed": abs(axis.convert_to_pulses(axis.speed_mm_s)),
        "seek_speed": abs(axis.convert_to_pulses(axis.homing_speed_mm_s)),
        "creep_speed": abs(axis.convert_to_pulses(_compute_creep_speed_mm_s(axis))),
        "seek_distance": axis.convert_to_pulses(-_compute_seek_distance_mm(axis)),
        "probe_distance": axis.convert_to_pulses(-PROBE_DISTANCE_MM),
        "clearance": axis.convert_to_pulses(HOME_CLEARANCE_MM),
    }


def _compute_creep_speed_mm_s(axis: AxisConfig) -> float:
    return min(axis.homing_speed_mm_s * CREEP_SPEED_RATIO, MAX_CREEP_SPEED_MM_S)


def _compute_seek_distance_mm(axis: AxisConfig) -> float:
    return 1.1 * axis.travel_mm + PROBE_DISTANCE_MM


def _convert_to_ticks(duration_s: float) -> int:
    """Round up to whole timer ticks, ignoring floating-point error in the quotient."""
    return math.ceil(round(duration_s / TIMER_TICK_S, 6))
