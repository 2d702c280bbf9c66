"""The interface between the sweep scheduler and the hardware that produces frames."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple, Protocol

from trapd.core.faults import Fault, FaultCode
from trapd.core.geometry import PointMm
from trapd.errors import TrapdError
from trapd.utils.arrays import ImageArray

SHUTDOWN_FAULT = Fault(FaultCode.STOPPED, "trapd was stopped during the sweep.")
# Frames captured after someone has worked on the plate do not belong with the earlier ones.
PLATE_DISTURBED_FAULT = Fault(
    FaultCode.MAINTENANCE, "The maintenance switch was turned during the sweep.", "A new sweep follows."
)


class AcquisitionError(TrapdError):
    """A source could not complete an operation."""

    def __init__(self, fault: Fault) -> None:
        super().__init__(fault.text)
        self.fault = fault


@dataclass(frozen=True)
class Frame:
    stop_mm: PointMm
    image: ImageArray
    # On the monotonic clock.
    captured_at_s: float


class LampUsage(NamedTuple):
    lamp_s: float
    # How long rain kept the lamp off. None without a rain sensor.
    rain_s: float | None


class LampControl(Protocol):
    def request_state(self, on: bool) -> Fault | None:
        """Request that the lamp be on or off, without waiting for it. Return a fault if switching failed."""

    def consume_usage(self) -> LampUsage:
        """Return the usage since the previous call."""


class RealTimeClock(Protocol):
    """A battery-backed clock. Both methods raise `AcquisitionError` if it is unreachable."""

    # As of the last `read_time`; None if unknown.
    is_battery_low: bool | None

    def read_time(self) -> datetime | None:
        """Return the time, or None if trapd has never set the clock."""

    def set_time(self, get_time: Callable[[], datetime]) -> None:
        """Set the clock. `get_time` is called just before the write, since connecting can take seconds."""


class AcquisitionSource(Protocol):
    """Produces the frames of a sweep. It observes the same stop event as the scheduler that drives it."""

    lamp: LampControl | None
    rtc: RealTimeClock | None
    # An upper bound on the time between two frames of a sweep that is still making progress.
    max_frame_interval_s: float

    def acquire_frames(self) -> Iterator[Frame]:
        """Yield the frames of one sweep, and raise `AcquisitionError` if it ends early.

        The fault is `SHUTDOWN_FAULT` if the stop event was set, and `PLATE_DISTURBED_FAULT` if the sweep must
        be repeated at once.
        """

    def wait(self, duration_s: float) -> None:
        """Block for `duration_s` or until the stop event is set, and keep any hardware heartbeat running."""
