"""The acquisition source for a fixed camera, whose one frame shows the whole plate."""

import time
from collections.abc import Callable, Iterator
from threading import Event

from trapd.acquisition.cameras.worker import CameraWorker
from trapd.acquisition.command_lamp import COMMAND_TIMEOUT_S, CommandLamp
from trapd.acquisition.retry import RetryPolicy
from trapd.acquisition.source import SHUTDOWN_FAULT, AcquisitionError, Frame, LampControl, RealTimeClock
from trapd.config.station import CameraConfig, StationLampConfig, SweepConfig
from trapd.core.faults import CameraError, FaultCode
from trapd.core.sweep_plan import FIXED_STOP_MM
from trapd.utils.arrays import ImageArray
from trapd.vision.frame_quality import check_frame

POLL_INTERVAL_S = 0.1
# Backoff delays double, so the longest retry timeout allows fewer attempts than this.
MAX_ATTEMPT_COUNT = 20


class FixedCameraSource:
    """Captures one frame for each sweep. As a context manager, it switches the lamp off on exit."""

    def __init__(
        self,
        camera_config: CameraConfig,
        lamp_config: StationLampConfig,
        sweep_config: SweepConfig,
        stop_event: Event,
        on_heartbeat: Callable[[], None] = lambda: None,
    ) -> None:
        self._camera_config = camera_config
        self._retry_timeout_s = sweep_config.retry_timeout_s
        self._stop_event = stop_event
        self._on_heartbeat = on_heartbeat
        self._lamp = CommandLamp(lamp_config) if lamp_config.on_command else None
        self.lamp: LampControl | None = self._lamp
        self.rtc: RealTimeClock | None = None
        lamp_cycle_s = lamp_config.cool_down_s + 2 * (lamp_config.warm_up_s + COMMAND_TIMEOUT_S)
        capture_s = 2 * camera_config.timeout_s + camera_config.stream_delay_s
        self.max_frame_interval_s = 2 * (lamp_cycle_s + self._retry_timeout_s + MAX_ATTEMPT_COUNT * capture_s)

    def __enter__(self) -> "FixedCameraSource":
        return self

    def __exit__(self, *_: object) -> None:
        if self._lamp:
            self._lamp.turn_off()

    def acquire_frames(self) -> Iterator[Frame]:
        self.warm_up_lamp()
        try:
            image = self._capture_under_lamp()
        except CameraError as error:
            raise AcquisitionError(error.fault) from error
        yield Frame(FIXED_STOP_MM, image, captured_at_s=time.monotonic())

    def wait(self, duration_s: float) -> None:
        self._poll_until(self._stop_event, duration_s)

    def warm_up_lamp(self) -> None:
        """Switch a controlled lamp on, and return when it is warm, or raise `AcquisitionError`."""
        deadline_s = time.monotonic() + self._retry_timeout_s
        while self._lamp and not self._lamp.is_warm:
            fault = self._lamp.request_state(True)
            if fault and time.monotonic() >= deadline_s:
                raise AcquisitionError(fault)
            self._wait_or_abort(POLL_INTERVAL_S)

    def _capture_under_lamp(self) -> ImageArray:
        try:
            return self._capture_with_retry()
        except CameraError as error:
            if not self._lamp or error.fault.code != FaultCode.DARK_FRAME:
                raise
        self._lamp.repeat_on_command()
        self.warm_up_lamp()
        return self._capture_with_retry()

    def _capture_with_retry(self) -> ImageArray:
        # The camera is open only now, so that a stream costs no CPU time or bandwidth between sweeps.
        with CameraWorker(self._camera_config, self._wait_or_abort) as camera:

            def capture_valid_image() -> ImageArray:
                image = camera.capture_image()
                check_frame(image, self._camera_config.px_per_mm)
                return image

            retry_policy = RetryPolicy(self._retry_timeout_s, self._wait_or_abort)
            return retry_policy.call_with_retry(
                capture_valid_image, lambda error: isinstance(error, CameraError)
            )

    def _wait_or_abort(self, timeout_s: float, event: Event | None = None) -> bool:
        """Return whether `event` was set within `timeout_s`. Raise `AcquisitionError` on shutdown."""
        is_set = self._poll_until(event or self._stop_event, timeout_s)
        if self._stop_event.is_set():
            raise AcquisitionError(SHUTDOWN_FAULT)
        return is_set

    def _poll_until(self, event: Event, timeout_s: float) -> bool:
        """Send heartbeats until `event` or the stop event is set, and return whether `event` was."""
        deadline_s = time.monotonic() + timeout_s
        while True:
            self._on_heartbeat()
            remaining_s = deadline_s - time.monotonic()
            if remaining_s <= 0 or self._stop_event.is_set() or event.wait(min(remaining_s, POLL_INTERVAL_S)):
                return event.is_set()
