"""The simulated rig: a mock PLC wired to servo axes, switches and a lamp, in simulated time."""

import math
from dataclasses import dataclass

from trapd_bridge.config import AxisConfig, RigConfig
from trapd_bridge.mock.plc import SCAN_MS, MockPlc
from trapd_bridge.mock.variants import DEFAULT_VARIANT, PlcVariant
from trapd_bridge.parameters import HOME_CLEARANCE_MM
from trapd_bridge.program import generate_instruction_list

SCAN_S = SCAN_MS / 1000
INITIAL_POSITION_MM = 17.0
FAR_SWITCH_BEYOND_TRAVEL_MM = 5.0
HARD_STOP_BEYOND_SWITCH_MM = 12.0
IN_POSITION_TOLERANCE_MM = 0.05
MAX_FOLLOWING_ERROR_MM = 5.0


@dataclass
class ServoAxis:
    """A drive, motor, screw, carriage and switches.

    Positions are physical, regardless of the PLC's pulse count. Homing should end at 0.
    """

    config: AxisConfig
    motor_mm: float
    backlash_mm: float = 0.0
    jammed: bool = False
    home_wire_cut: bool = False
    far_wire_cut: bool = False
    alarm: bool = False
    powered: bool = True

    def __post_init__(self) -> None:
        self.carriage_mm = self.motor_mm
        self._far_switch_mm = self.config.travel_mm + FAR_SWITCH_BEYOND_TRAVEL_MM
        self._following_error_mm = 0.0

    @property
    def home_clear(self) -> bool:
        return self.carriage_mm > -HOME_CLEARANCE_MM and not self.home_wire_cut

    @property
    def far_clear(self) -> bool:
        return self.carriage_mm < self._far_switch_mm and not self.far_wire_cut

    @property
    def servo_ready(self) -> bool:
        return self.powered and not self.alarm

    @property
    def in_position(self) -> bool:
        return self.servo_ready and abs(self._following_error_mm) < IN_POSITION_TOLERANCE_MM

    @property
    def has_crashed(self) -> bool:
        overtravel_mm = max(-HOME_CLEARANCE_MM - self.carriage_mm, self.carriage_mm - self._far_switch_mm)
        return overtravel_mm > HARD_STOP_BEYOND_SWITCH_MM

    def apply_pulses(self, pulses: int) -> None:
        if self.servo_ready:
            self._following_error_mm += self.config.convert_to_mm(pulses)
        else:
            # A drive that is off or in alarm drops its pulses, so the PLC's count becomes wrong.
            self._following_error_mm = 0.0
        if self.jammed:
            if abs(self._following_error_mm) > MAX_FOLLOWING_ERROR_MM:
                self.alarm = True
            return
        self.motor_mm += self._following_error_mm
        self._following_error_mm = 0.0
        play_mm = self.backlash_mm / 2
        self.carriage_mm = min(max(self.carriage_mm, self.motor_mm - play_mm), self.motor_mm + play_mm)


class Machine:
    def __init__(
        self, config: RigConfig, backlash_mm: float = 0.0, variant: PlcVariant = DEFAULT_VARIANT
    ) -> None:
        self.config = config
        self.plc = MockPlc(generate_instruction_list(config), variant)
        self.axes = {
            axis_name: ServoAxis(axis, min(INITIAL_POSITION_MM, axis.travel_mm), backlash_mm)
            for axis_name, axis in config.axes.enabled.items()
        }
        self.emergency_pressed = False
        self.reset_pressed = False
        self.maintenance = False
        self.raining = False
        self.lamp_dead = False
        self.time_s = 0.0
        self.last_moved_s = 0.0
        # Safety violations, detected independently of the PLC program.
        self.hazards: set[str] = set()
        self._is_lamp_on = False
        self._lamp_switched_s = -math.inf
        self._is_awaiting_reset = False
        self._motion_forbidden_since_s = math.inf

    @property
    def lamp_intensity(self) -> float:
        """The lamp's output as a fraction of its maximum."""
        lamp = self.config.lamp
        if self.lamp_dead or (lamp.controlled and not self._is_lamp_on):
            return 0.0
        return min(1.0, 0.2 + 0.8 * (self.time_s - self._lamp_switched_s) / max(lamp.warm_up_s, SCAN_S))

    def run_for(self, duration_s: float) -> None:
        for _ in range(round(duration_s / SCAN_S)):
            self.run_scan()

    def run_scan(self) -> None:
        self.time_s += SCAN_S
        self._update_inputs()
        pulses_by_channel = self.plc.run_scan()
        bits = self.plc.memory.bits
        wiring = self.config.wiring
        for axis in self.axes.values():
            if bits[wiring.alarm_reset.address]:
                axis.alarm = False
            previous_mm = axis.carriage_mm
            axis.apply_pulses(pulses_by_channel[axis.config.channel])
            if axis.carriage_mm != previous_mm:
                self.last_moved_s = self.time_s
        self._switch_lamp(bits[wiring.lamp_output.address])
        self._detect_motion_hazards(is_moving=any(pulses_by_channel))

    def _update_inputs(self) -> None:
        bits = self.plc.memory.bits
        wiring = self.config.wiring
        bits[wiring.emergency_clear.address] = not self.emergency_pressed
        bits[wiring.reset_button.address] = self.reset_pressed
        bits[wiring.motion_allowed.address] = not self.maintenance
        bits[wiring.rain_sensor.address] = self.raining
        for axis in self.axes.values():
            # The emergency stop is hard-wired to the drives' power.
            axis.powered = not self.emergency_pressed
            channel = axis.config.channel
            bits[wiring.home_clear[channel].address] = axis.home_clear
            bits[wiring.far_clear[channel].address] = axis.far_clear
            bits[wiring.servo_ready[channel].address] = axis.servo_ready
            bits[wiring.in_position[channel].address] = axis.in_position

    def _switch_lamp(self, on: bool) -> None:
        if on == self._is_lamp_on:
            return
        if on and self.time_s - self._lamp_switched_s < self.config.lamp.cool_down_s:
            self.hazards.add("lamp turned on while hot")
        self._is_lamp_on = on
        self._lamp_switched_s = self.time_s

    def _detect_motion_hazards(self, is_moving: bool) -> None:
        if self.emergency_pressed:
            self._is_awaiting_reset = True
        elif self.reset_pressed:
            self._is_awaiting_reset = False
        axes = self.axes.values()
        if self._is_awaiting_reset or self.maintenance or not all(axis.far_clear for axis in axes):
            self._motion_forbidden_since_s = min(self._motion_forbidden_since_s, self.time_s)
        else:
            self._motion_forbidden_since_s = math.inf
        stopping_time_s = max(axis.config.ramp_s for axis in axes) + 2 * SCAN_S
        if is_moving and self.time_s - self._motion_forbidden_since_s > stopping_time_s:
            self.hazards.add("moved while forbidden")
        if any(axis.has_crashed for axis in axes):
            self.hazards.add("hit a hard stop")
