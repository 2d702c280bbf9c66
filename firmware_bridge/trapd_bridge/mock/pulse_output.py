"""One of the mock PLC's high-speed pulse outputs, as the DDRVA instruction drives it."""

import math

from trapd_bridge.devices import PulseChannel
from trapd_bridge.mock.memory import Memory
from trapd_bridge.mock.variants import PlcVariant


class PulseOutput:
    """Generates pulses with a trapezoidal velocity profile, which starts and ends at the start frequency."""

    def __init__(self, channel: PulseChannel, memory: Memory, variant: PlcVariant) -> None:
        self.channel = channel
        self._memory = memory
        self._variant = variant
        self._position_address = variant.get_actual_address(channel.position)
        self._busy_address = variant.get_actual_address(channel.busy)
        self._pause_address = variant.get_actual_address(channel.pause)
        self._is_energized = False
        self._remaining_pulses = 0
        self._direction = 0
        self._delay_s = 0.0
        self._rate_hz = 0.0
        self._start_rate_hz = 0.0
        self._max_rate_hz = 0.0
        self._acceleration_hz_s = 0.0
        self._deceleration_hz_s = 0.0
        self._fractional_pulses = 0.0

    def drive_to(self, is_energized: bool, goal: int, rate_hz: int) -> None:
        """Execute DDRVA. The operands are read on the rung's rising edge; a falling edge ramps down."""
        if is_energized and not self._is_energized and not self._remaining_pulses:
            self._start_run(goal, rate_hz)
        elif self._is_energized and not is_energized and self._variant.stops_without_ramp:
            self._end_run()
        self._is_energized = is_energized

    def stop_immediately(self) -> None:
        self._is_energized = False
        self._end_run()

    def emit_pulses(self, duration_s: float) -> int:
        """Advance by `duration_s`, and return the signed number of pulses emitted."""
        if not self._remaining_pulses or self._memory.bits[self._pause_address]:
            return 0
        if self._delay_s > 0 and self._is_energized:
            self._delay_s -= duration_s
            return 0
        self._update_rate(duration_s)
        whole_pulses, self._fractional_pulses = divmod(
            self._fractional_pulses + self._rate_hz * duration_s, 1
        )
        pulse_count = min(int(whole_pulses), self._remaining_pulses)
        self._remaining_pulses -= pulse_count
        if not self._remaining_pulses or not self._rate_hz:
            self._end_run()
        displacement = pulse_count * self._direction
        position = self._memory.read(self._position_address, 2)
        self._memory.write(self._position_address, position + displacement, 2)
        return displacement

    def _start_run(self, goal: int, rate_hz: int) -> None:
        channel = self.channel
        if str(channel.pulse_output) in self._variant.slow_outputs:
            return
        read = self._memory.read
        distance = goal - read(self._position_address, 2)
        self._remaining_pulses = abs(distance)
        self._direction = 1 if distance > 0 else -1
        self._delay_s = read(channel.direction_lead_time.address) / 1000 if channel.direction_lead_time else 0
        self._start_rate_hz = read(channel.start_frequency.address)
        self._rate_hz = self._start_rate_hz
        self._max_rate_hz = max(rate_hz, self._start_rate_hz, 1)
        ramp_ms = max(read(channel.ramp_time.address), 1)
        braking_ms = read(channel.braking_time.address) or ramp_ms
        self._acceleration_hz_s = self._max_rate_hz * 1000 / ramp_ms
        self._deceleration_hz_s = self._max_rate_hz * 1000 / braking_ms
        self._memory.bits[self._busy_address] = self._remaining_pulses > 0

    def _update_rate(self, duration_s: float) -> None:
        if self._is_energized:
            rate_hz = min(self._max_rate_hz, self._rate_hz + self._acceleration_hz_s * duration_s)
        else:
            rate_hz = self._rate_hz - self._deceleration_hz_s * duration_s
        max_stoppable_rate_hz = math.sqrt(
            self._start_rate_hz**2 + 2 * self._deceleration_hz_s * self._remaining_pulses
        )
        self._rate_hz = min(rate_hz, max_stoppable_rate_hz) if rate_hz >= self._start_rate_hz else 0

    def _end_run(self) -> None:
        self._remaining_pulses = 0
        self._rate_hz = 0.0
        self._fractional_pulses = 0.0
        self._memory.bits[self._busy_address] = False
