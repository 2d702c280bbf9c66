"""The acquisition source for a camera on a PLC-driven rig."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import datetime
from functools import partial

from trapd.acquisition.cameras.worker import CameraWorker
from trapd.acquisition.capture import capture_valid_image
from trapd.acquisition.retry import RetryPolicy, get_fault, is_hardware_error, is_invalid_frame
from trapd.acquisition.source import (
    PLATE_DISTURBED_FAULT,
    SHUTDOWN_FAULT,
    AcquisitionError,
    Frame,
    LampControl,
    LampUsage,
    RealTimeClock,
)
from trapd.config.station import CameraConfig, SweepConfig
from trapd.core.faults import CameraError, InvalidFrameError
from trapd.core.geometry import PointMm
from trapd.core.sweep_plan import SweepPlan
from trapd_bridge.config import LampConfig, RigConfig
from trapd_bridge.errors import RigError, ShutdownRequested
from trapd_bridge.parameters import compute_max_homing_time_s
from trapd_bridge.rig import Rig

# Backoff delays double, so a retry timeout allows about this many attempts.
MAX_ATTEMPT_COUNT = 12
# Invalid frames at this many consecutive stops indicate a fault of the lamp or the lens, not of one stop.
MAX_CONSECUTIVE_INVALID_STOPS = 3


class RigSource:
    """Moves the rig to each stop of `plan` and captures a frame there. The caller closes `rig`."""

    def __init__(
        self,
        rig: Rig,
        rig_config: RigConfig,
        camera_config: CameraConfig,
        sweep_config: SweepConfig,
        plan: SweepPlan,
    ) -> None:
        self._rig = rig
        self._lamp_config = rig_config.lamp
        self._camera_config = camera_config
        self._sweep_config = sweep_config
        self._plan = plan
        self._focus_position_mm = {"y": camera_config.focus_mm} if rig_config.axes.y.motorized else {}
        self._camera = CameraWorker(camera_config, rig.wait)
        self._first_frame_s = math.inf
        self._is_jammed = False
        self.lamp: LampControl | None = None
        if rig_config.lamp.controlled:
            self.lamp = RigLamp(rig, rig_config.lamp.rain_sensor)
        self.rtc: RealTimeClock | None = RigClock(rig)
        self.max_frame_interval_s = compute_max_frame_interval_s(rig_config, camera_config, sweep_config)

    def acquire_frames(self) -> Iterator[Frame]:
        """Home the rig, then yield a frame for each stop. Stops with invalid frames are revisited last."""
        # Each retry drives into the obstacle, so a jam that ended the previous sweep gets a single attempt.
        retry_timeout_s = 0 if self._is_jammed else self._sweep_config.retry_timeout_s
        self._is_jammed = False
        try:
            yield from self._visit_stops(RetryPolicy(retry_timeout_s, self._rig.wait))
        except (RigError, CameraError) as error:
            fault = get_fault(error)
            self._is_jammed = fault.code.is_jam
            raise AcquisitionError(fault) from error
        except ShutdownRequested:
            self._rig.stop_motion()
            raise AcquisitionError(SHUTDOWN_FAULT) from None

    def wait(self, duration_s: float) -> None:
        with suppress(ShutdownRequested):
            self._rig.wait(duration_s)

    def _visit_stops(self, retry_policy: RetryPolicy) -> Iterator[Frame]:
        retry_policy.call_with_retry(partial(prepare_rig, self._rig, self._lamp_config), is_hardware_error)
        pending_stops = deque(self._plan.stops)
        self._first_frame_s = math.inf
        with self._camera:
            while pending_stops:
                frame = self._capture_next_frame(pending_stops, retry_policy)
                self._first_frame_s = min(self._first_frame_s, frame.captured_at_s)
                yield frame

    def _capture_next_frame(self, pending_stops: deque[PointMm], retry_policy: RetryPolicy) -> Frame:
        """Return the frame of the first stop that gives a valid one, and remove that stop from the queue."""

        def visit_first_stop() -> Frame:
            stop_mm = pending_stops.popleft()
            try:
                return retry_policy.call_with_retry(partial(self._capture_frame, stop_mm), is_hardware_error)
            except InvalidFrameError:
                pending_stops.append(stop_mm)
                raise

        # Backoff starts only once the invalid frames cannot be specific to their stops.
        for _ in range(min(MAX_CONSECUTIVE_INVALID_STOPS, len(pending_stops)) - 1):
            with suppress(InvalidFrameError):
                return visit_first_stop()
        return retry_policy.call_with_retry(visit_first_stop, is_invalid_frame)

    def _capture_frame(self, stop_mm: PointMm) -> Frame:
        self._check_plate_undisturbed()
        self._rig.warm_up_lamp()
        if not self._rig.is_homed:
            self._rig.home_axes()
        x_mm, z_mm = stop_mm
        self._rig.move_to({"x": x_mm, "z": z_mm} | self._focus_position_mm)
        image = capture_valid_image(
            self._rig, self._camera, self._sweep_config, self._camera_config.px_per_mm
        )
        self._check_plate_undisturbed()
        return Frame(stop_mm, image, captured_at_s=time.monotonic())

    def _check_plate_undisturbed(self) -> None:
        if self._rig.last_maintenance_s > self._first_frame_s:
            raise AcquisitionError(PLATE_DISTURBED_FAULT)


class RigLamp:
    """The lamp that the PLC switches."""

    def __init__(self, rig: Rig, has_rain_sensor: bool) -> None:
        self._rig = rig
        self._has_rain_sensor = has_rain_sensor

    def request_state(self, on: bool) -> None:
        self._rig.request_lamp(on)

    def consume_usage(self) -> LampUsage:
        usage = LampUsage(self._rig.lamp_on_s, self._rig.rain_s if self._has_rain_sensor else None)
        self._rig.lamp_on_s = 0
        self._rig.rain_s = 0
        return usage


class RigClock:
    """The PLC's real-time clock."""

    def __init__(self, rig: Rig) -> None:
        self._rig = rig
        self.is_battery_low: bool | None = None

    def read_time(self) -> datetime | None:
        try:
            rtc_time = self._rig.read_clock()
            self.is_battery_low = self._rig.is_battery_low()
            return rtc_time
        except RigError as error:
            raise AcquisitionError(get_fault(error)) from error

    def set_time(self, get_time: Callable[[], datetime]) -> None:
        try:
            self._rig.set_clock(get_time)
        except RigError as error:
            raise AcquisitionError(get_fault(error)) from error


def prepare_rig(rig: Rig, lamp_config: LampConfig) -> None:
    """Home the rig while the lamp warms up, and return when both are ready."""
    if lamp_config.controlled:
        rig.switch_lamp(True)
    rig.home_axes()
    rig.warm_up_lamp()


def compute_max_frame_interval_s(
    rig_config: RigConfig, camera_config: CameraConfig, sweep_config: SweepConfig
) -> float:
    """Return an upper bound on the time between two frames, with all retries and lamp cycles."""
    homing_s = max(compute_max_homing_time_s(axis) for axis in rig_config.axes.enabled.values())
    capture_s = sweep_config.dwell_s + 2 * camera_config.timeout_s
    attempt_s = 2 * homing_s + 3 * capture_s
    lamp_cycle_s = rig_config.lamp.cool_down_s + rig_config.lamp.warm_up_s
    return 2 * (lamp_cycle_s + sweep_config.retry_timeout_s) + MAX_ATTEMPT_COUNT * attempt_s
