"""The camera rig's driver: motion, the lamp and the real-time clock."""

import math
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import datetime
from threading import Event

from trapd_bridge.config import RigConfig
from trapd_bridge.devices import BATTERY_LOW, CLOCK_FAULT
from trapd_bridge.errors import RigError, ShutdownRequested
from trapd_bridge.modbus import ModbusError
from trapd_bridge.parameters import compute_max_homing_time_s
from trapd_bridge.registers import CLOCK, COMMAND, LAMP, Action, Flag, Result
from trapd_bridge.rtc import decode_rtc_time, encode_rtc_time
from trapd_bridge.session import HEARTBEAT_INTERVAL_S, Session, increment_sequence_number
from trapd_bridge.status import RigStatus, create_rig_error

# Added to every timeout. It covers the PLC's 2 s settling limit and one or two lost responses.
TIMEOUT_MARGIN_S = 4.0
MOVE_TIMEOUT_FACTOR = 1.25
MIN_POLL_INTERVAL_S = 0.02
# The lamp's state during a longer gap between polls is unknown, so that time is not counted.
MAX_COUNTED_POLL_GAP_S = 10.0


class Rig:
    """Drives one rig through its PLC.

    Every method that waits keeps sending the heartbeat, calls `on_tick` at each poll, and raises
    `ShutdownRequested` once `stop_event` is set.
    """

    def __init__(
        self, config: RigConfig, stop_event: Event | None = None, on_tick: Callable[[], None] | None = None
    ) -> None:
        self._config = config
        self._axes = config.axes.enabled
        self._stop_event = stop_event or Event()
        self._on_tick = on_tick
        self._session = Session(config)
        self._last_status: RigStatus | None = None
        self._poll_duration_s = 0.0
        self._target_mm: dict[str, float] = {}
        # None leaves the lamp in the state that the PLC already has.
        self._lamp_request: bool | None = None
        self._lamp_time_counted_until_s = -math.inf
        # When the maintenance switch was last observed on, by the monotonic clock.
        self.last_maintenance_s = -math.inf
        # The total observed time for which the lamp was on, and for which rain kept it off.
        self.lamp_on_s = 0.0
        self.rain_s = 0.0

    def __enter__(self) -> "Rig":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop any motion and disconnect. The lamp stays as it is, so that it survives a host restart."""
        if self._target_mm:
            self.stop_motion()
        self._session.close()

    def poll_status(self) -> RigStatus:
        """Send a heartbeat and any pending lamp request, and return a fresh status."""
        self._last_status = None
        started_s = time.monotonic()
        status = self._session.poll_status()
        self._poll_duration_s = min(time.monotonic() - started_s, HEARTBEAT_INTERVAL_S)
        self._send_lamp_request(status)
        if Flag.IN_MAINTENANCE in status.flags:
            self.last_maintenance_s = status.read_at_s
        self._accumulate_lamp_time(status)
        self._last_status = status
        return status

    def read_clock(self) -> datetime | None:
        """Return the time of the PLC's real-time clock, or None if trapd has not set it or it has a fault."""
        if Flag.CLOCK_VALID not in self.poll_status().flags or self._session.read_bit(CLOCK_FAULT):
            return None
        return decode_rtc_time(self._session.read_values(CLOCK))

    def set_clock(self, get_time: Callable[[], datetime]) -> None:
        """Set the real-time clock. `get_time` is called after the PLC is verified, which may take seconds."""
        self._get_recent_status()
        self._session.write_values(CLOCK, encode_rtc_time(get_time()) | {"set_clock": 1})

    def is_battery_low(self) -> bool:
        return self._session.read_bit(BATTERY_LOW)

    def list_warnings(self) -> list[str]:
        """Describe each condition of the PLC that needs attention but does not block motion."""
        warnings = []
        if Flag.CURRENT_PROGRAM not in self._get_recent_status().flags:
            warnings.append(
                "The PLC holds the program of trapd 0.1.0, which on some PLCs homes to a wrong zero or into "
                "the hard stop. Load what `trapd rig program` prints."
            )
        if self.is_battery_low():
            warnings.append("The PLC's battery is low. Replace it, with the PLC powered.")
        if self._session.read_bit(CLOCK_FAULT):
            warnings.append("The PLC reports a clock fault, so its time is ignored. Check its battery.")
        return warnings

    @property
    def is_homed(self) -> bool:
        return Flag.HOMED in self._get_recent_status().flags

    def home_axes(self) -> None:
        if Flag.ACTIVE in self._get_recent_status().flags:
            self.stop_motion()
        self._target_mm = dict.fromkeys(self._axes, 0.0)
        max_duration_s = max(compute_max_homing_time_s(axis) for axis in self._axes.values())
        self._execute_command(Action.HOME, max_duration_s)

    def move_to(self, position_mm: Mapping[str, float]) -> None:
        """Move the axes named in `position_mm` to those absolute positions. The others do not move."""
        for axis_name, target_mm in position_mm.items():
            self.validate_target(axis_name, target_mm)
        start_mm = self._get_recent_status().position_mm
        self._target_mm = start_mm | dict(position_mm)
        max_duration_s = max(
            axis.compute_move_time_s(self._target_mm[axis_name] - start_mm[axis_name])
            for axis_name, axis in self._axes.items()
        )
        self._execute_command(Action.MOVE, max_duration_s)

    def validate_target(self, axis_name: str, target_mm: float) -> None:
        """Raise RigError unless the axis has a motor and `target_mm` is within its travel."""
        if axis_name not in self._axes:
            raise RigError(
                "out_of_range", f"{axis_name.upper()} has no motor.", f"See [axes.{axis_name}] motorised."
            )
        travel_mm = self._axes[axis_name].travel_mm
        if not 0 <= target_mm <= travel_mm:
            raise RigError(
                "out_of_range",
                f"{axis_name.upper()} target {target_mm:.1f} mm is outside its travel, "
                f"0 to {travel_mm:g} mm.",
                f"See [axes.{axis_name}] travel_mm.",
            )

    def stop_motion(self) -> None:
        """Abort any move. If the command is lost, the PLC's heartbeat timeout stops the rig."""
        with suppress(RigError):
            status = self.poll_status()
            if Flag.ACTIVE in status.flags:
                sequence_number = increment_sequence_number(status.accepted_sequence)
                self._session.write_values(COMMAND, {"sequence": sequence_number, "action": Action.STOP})
                self.poll_status()

    def wait_for_dwell(self, dwell_s: float) -> None:
        """Return once the rig has been still for `dwell_s`, just after verifying that it is at its target."""
        timeout_s = dwell_s + TIMEOUT_MARGIN_S
        deadline_s = time.monotonic() + timeout_s
        status = self._get_recent_status()
        while True:
            self._verify_position(status)
            if self._lamp_request and Flag.LAMP_WARM not in status.flags:
                raise _create_lamp_error(status)
            remaining_s = status.still_since_s + dwell_s - time.monotonic()
            # Time the last poll so that it ends just before the dwell does.
            slack_s = remaining_s - 1.3 * self._poll_duration_s - MIN_POLL_INTERVAL_S
            if slack_s <= 0:
                self._sleep_unless_stopped(remaining_s)
                return
            if time.monotonic() > deadline_s:
                raise RigError(
                    "stalled",
                    f"The rig did not stay still for {dwell_s:g} s within {timeout_s:g} s.",
                    "Check the drives' tuning and the mounts.",
                )
            self._sleep_unless_stopped(min(slack_s, HEARTBEAT_INTERVAL_S))
            status = self.poll_status()

    def request_lamp(self, on: bool) -> None:
        """Set the lamp state to request at every later poll, and return immediately."""
        self._lamp_request = on

    def switch_lamp(self, on: bool) -> RigStatus:
        """Return once the PLC acknowledges the request. It turns the lamp on only when it is cool and dry."""
        self.request_lamp(on)
        deadline_s = time.monotonic() + TIMEOUT_MARGIN_S
        status = self._get_recent_status()
        self._send_lamp_request(status)
        while (Flag.LAMP_REQUESTED in status.flags) != on:
            if time.monotonic() > deadline_s:
                raise RigError(
                    "lamp",
                    f"The PLC did not acknowledge the lamp command within {TIMEOUT_MARGIN_S:g} s.",
                    "Check the cable.",
                )
            status = self.poll_status()
        return status

    def warm_up_lamp(self) -> None:
        """Turn the lamp on and wait for full intensity, which may take `cool_down_s` plus `warm_up_s`."""
        lamp = self._config.lamp
        if not lamp.controlled:
            return
        deadline_s = time.monotonic() + lamp.cool_down_s + lamp.warm_up_s + TIMEOUT_MARGIN_S
        status = self.switch_lamp(True)
        while Flag.LAMP_WARM not in status.flags:
            if Flag.RAINING in status.flags or time.monotonic() > deadline_s:
                raise _create_lamp_error(status)
            self._sleep_unless_stopped(HEARTBEAT_INTERVAL_S / 4)
            status = self.poll_status()

    def wait(self, duration_s: float, wake_event: Event | None = None) -> bool:
        """Wait for `duration_s` or until `wake_event` is set, and return whether it was set.

        Rig errors are ignored here; the next command raises them.
        """
        deadline_s = time.monotonic() + duration_s
        event = wake_event or self._stop_event
        while True:
            self._check_for_shutdown()
            # Counting from the last status keeps the heartbeat interval across consecutive waits.
            last_poll_s = self._last_status.read_at_s if self._last_status else time.monotonic()
            wake_s = min(last_poll_s + HEARTBEAT_INTERVAL_S, deadline_s)
            if event.wait(max(0, wake_s - time.monotonic())):
                self._check_for_shutdown()
                return True
            if time.monotonic() >= deadline_s:
                return False
            with suppress(RigError):
                self.poll_status()

    def _execute_command(self, action: Action, max_duration_s: float) -> None:
        """Send `action` until the PLC accepts it, and wait until it is done."""
        # A new sequence number ensures that an earlier command's DONE is not taken for this one's.
        sequence_number = increment_sequence_number(self._get_recent_status().accepted_sequence)
        command = {"sequence": sequence_number, "action": action}
        for axis_name, axis in self._axes.items():
            command[f"target_{axis.channel}"] = axis.convert_to_pulses(self._target_mm[axis_name])
        started_s = time.monotonic()
        timeout_s = MOVE_TIMEOUT_FACTOR * max_duration_s + TIMEOUT_MARGIN_S
        # A move's duration is known, so it is polled slowly until its end. Homing may end at any time.
        expected_end_s = started_s + max_duration_s if action == Action.MOVE else started_s
        is_accepted = False
        while True:
            self._check_for_shutdown()
            if not is_accepted:
                with suppress(ModbusError):
                    self._session.write_values(COMMAND, command)
            status = self.poll_status()
            if is_accepted and status.accepted_sequence != sequence_number:
                # The PLC has restarted.
                raise create_rig_error(Result.NO_SETTINGS, self._config.axes)
            is_accepted = status.accepted_sequence == sequence_number
            if is_accepted and status.result == Result.DONE:
                self._verify_position(status)
                return
            if is_accepted and status.result != Result.BUSY:
                raise create_rig_error(status.result, self._config.axes)
            if time.monotonic() > started_s + timeout_s:
                self.stop_motion()
                raise RigError(
                    "move_timeout",
                    f"A move of at most {max_duration_s:.1f} s timed out after {timeout_s:.1f} s.",
                    "Check the PLC's pulse registers, as docs/install/first-power-up.md describes.",
                )
            delay_s = max(expected_end_s - time.monotonic(), MIN_POLL_INTERVAL_S)
            self._sleep_unless_stopped(min(delay_s, HEARTBEAT_INTERVAL_S))

    def _verify_position(self, status: RigStatus) -> None:
        """Raise RigError unless the rig is homed, free of interlocks, and exactly at its target."""
        if status.interlock or Flag.HOMED not in status.flags:
            raise create_rig_error(status.interlock or Result.NOT_HOMED, self._config.axes)
        for axis_name, target_mm in self._target_mm.items():
            axis = self._axes[axis_name]
            actual_mm = status.position_mm[axis_name]
            if axis.convert_to_pulses(actual_mm) != axis.convert_to_pulses(target_mm):
                raise RigError(
                    "wrong_position",
                    f"{axis_name.upper()} is at {actual_mm:.2f} mm, not {target_mm:.2f} mm.",
                    "Home the rig again.",
                )

    def _send_lamp_request(self, status: RigStatus) -> None:
        """Write the lamp request, unless `status` shows that the PLC already has it."""
        if self._lamp_request is None or self._lamp_request == (Flag.LAMP_REQUESTED in status.flags):
            return
        with suppress(ModbusError):
            self._session.write_values(LAMP, {"lamp_request": int(self._lamp_request)})

    def _accumulate_lamp_time(self, status: RigStatus) -> None:
        gap_s = status.read_at_s - self._lamp_time_counted_until_s
        self._lamp_time_counted_until_s = status.read_at_s
        if gap_s >= MAX_COUNTED_POLL_GAP_S or Flag.LAMP_REQUESTED not in status.flags:
            return
        if Flag.LAMP_ON in status.flags:
            self.lamp_on_s += gap_s
        if Flag.RAINING in status.flags:
            self.rain_s += gap_s

    def _get_recent_status(self) -> RigStatus:
        """Return the last status if it is recent enough; otherwise poll."""
        status = self._last_status
        if status and time.monotonic() - status.read_at_s < 1.5 * HEARTBEAT_INTERVAL_S:
            return status
        return self.poll_status()

    def _check_for_shutdown(self) -> None:
        self._sleep_unless_stopped(0)

    def _sleep_unless_stopped(self, duration_s: float) -> None:
        if self._on_tick:
            self._on_tick()
        if self._stop_event.wait(max(duration_s, 0)):
            raise ShutdownRequested


def _create_lamp_error(status: RigStatus) -> RigError:
    if Flag.RAINING in status.flags:
        return RigError("rain", "The lamp is off because of rain.", "If it is dry, check the rain sensor.")
    return RigError("lamp", "The lamp turned off, and must cool and warm up again.", "Check the PLC's power.")
