"""The station's time, and the host readings that it is derived from. The system clock is never set."""

import ctypes
import logging
import math
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime, timezone
from pathlib import Path
from typing import NamedTuple

from trapd.acquisition.source import AcquisitionError, RealTimeClock
from trapd.core.clock import CLOCK_STEP_THRESHOLD_S, Boot, ClockReadings, select_clock_source

log = logging.getLogger(__name__)
RTC_READ_INTERVAL_S = 3600.0
RTC_RETRY_INTERVAL_S = 60.0
RTC_TOLERANCE_S = 5.0
SOURCE_DESCRIPTIONS = {
    "system": "the system clock",
    "plc": "the PLC's real-time clock",
    "set": "the system clock, which was just set",
    "network": "a time server",
}
# The state that adjtimex(2) returns for an unsynchronized clock.
_TIME_ERROR = 5
# Larger than struct timex. A zeroed struct reads the state and sets nothing.
_TIMEX_BYTES = 512
_THERMAL_DIRECTORY = Path("/sys/class/thermal")
_LIBC = ctypes.CDLL(None)


class Host:
    """The computer's clocks and temperature. The season simulation replaces it."""

    def get_boot_id(self) -> str:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()

    def get_uptime_s(self) -> float:
        return time.clock_gettime(time.CLOCK_BOOTTIME)

    def get_system_time_s(self) -> float:
        return time.time()

    def is_synchronized(self) -> bool:
        """Return the kernel's NTP status, which is independent of the time service in use."""
        return bool(0 <= _LIBC.adjtimex(ctypes.create_string_buffer(_TIMEX_BYTES)) < _TIME_ERROR)

    def get_temperature_c(self) -> float | None:
        """Return the maximum over all thermal zones, or None if none is readable."""
        temperatures_c = []
        for zone in _THERMAL_DIRECTORY.glob("thermal_zone*"):
            # On a Jetson, a zone is unreadable while its unit sleeps, and a PMIC zone may be fixed at 100 °C.
            with suppress(OSError, ValueError, TypeError):
                if b"PMIC" not in (zone / "type").read_bytes():
                    temperatures_c.append(int((zone / "temp").read_bytes()) / 1000)
        return max(temperatures_c, default=None)


class _RtcReading(NamedTuple):
    has_responded: bool = False
    # None if there was no response, or if trapd has never set the RTC.
    time_s: float | None = None


class StationClock:
    """Derives the time from the uptime and the best available source, and keeps the RTC in step with it.

    The getters are thread-safe. Only the scheduler's thread may call `update_boot`, which uses the RTC.
    """

    def __init__(self, host: Host, rtc: RealTimeClock | None) -> None:
        self._host = host
        self._rtc = rtc
        uptime_s = host.get_uptime_s()
        epoch_s = host.get_system_time_s() - uptime_s
        self._boot = Boot(host.get_boot_id(), uptime_s, epoch_s, "none", epoch_s)
        self._earlier_boots: list[Boot] = []
        self._next_rtc_read_s = -math.inf

    def restore_boots(self, boots: Sequence[Boot]) -> None:
        """Load the stored boots, which include the current one if the daemon was restarted."""
        boot_id = self._boot.id
        self._earlier_boots = [boot for boot in boots if boot.id != boot_id]
        self._boot = next((boot for boot in boots if boot.id == boot_id), self._boot)

    def get_time(self) -> datetime:
        return datetime.fromtimestamp(self._boot.epoch_s + self._host.get_uptime_s(), timezone.utc)

    def get_time_s(self) -> float:
        return self.get_time().timestamp()

    def is_time_known(self) -> bool:
        return self._boot.source != "none"

    def update_boot(self) -> Boot:
        """Read the clocks, select the time source, and return the updated record of this boot."""
        previous_source = self._boot.source
        rtc_reading = self._read_rtc_if_due()
        readings = ClockReadings(
            uptime_s=self._host.get_uptime_s(),
            system_s=self._host.get_system_time_s(),
            is_synchronized=self._host.is_synchronized(),
            plc_s=rtc_reading.time_s,
        )
        self._boot = select_clock_source(self._boot, self._earlier_boots, readings)
        if self._boot.source != previous_source:
            log.info("The time comes from %s", SOURCE_DESCRIPTIONS[self._boot.source])
            if not rtc_reading.has_responded:
                # Compare the RTC with the new source on the next update.
                self._next_rtc_read_s = -math.inf
        if self._rtc and rtc_reading.has_responded and _should_set_rtc(self._boot, rtc_reading.time_s):
            with suppress(AcquisitionError):
                self._rtc.set_time(self.get_time)
        return self._boot

    def _read_rtc_if_due(self) -> _RtcReading:
        system_epoch_s = self._host.get_system_time_s() - self._host.get_uptime_s()
        has_stepped = abs(system_epoch_s - self._boot.system_epoch_s) > CLOCK_STEP_THRESHOLD_S
        is_due = has_stepped or self._host.get_uptime_s() >= self._next_rtc_read_s
        if self._rtc is None or not is_due:
            return _RtcReading()
        reading = _read_rtc(self._rtc)
        is_settled = reading.has_responded and self.is_time_known()
        interval_s = RTC_READ_INTERVAL_S if is_settled else RTC_RETRY_INTERVAL_S
        self._next_rtc_read_s = self._host.get_uptime_s() + interval_s
        return reading


def _read_rtc(rtc: RealTimeClock) -> _RtcReading:
    try:
        rtc_time = rtc.read_time()
    except AcquisitionError:
        return _RtcReading()
    # The RTC truncates to whole seconds.
    return _RtcReading(has_responded=True, time_s=rtc_time.timestamp() + 0.5 if rtc_time else None)


def _should_set_rtc(boot: Boot, rtc_time_s: float | None) -> bool:
    if boot.source == "none":
        return False
    if rtc_time_s is None:
        return True
    # A time that came from the RTC has since run on the host's crystal, which drifts more than the RTC's.
    return boot.source != "plc" and abs(rtc_time_s - boot.now_s) > RTC_TOLERANCE_S
