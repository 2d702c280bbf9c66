"""The power thread: powers the station down between windows, through the configured command."""

import logging
import math
import time
from collections.abc import Callable
from threading import Event

from trapd.config.sensors import PowerConfig
from trapd.core.liveness import is_power_down_due, plan_wake_time_s
from trapd.core.schedule import Schedule
from trapd.station.health import HealthMonitor
from trapd.station.publisher import Publisher
from trapd.utils.subprocesses import CommandError, run_command

log = logging.getLogger(__name__)
POLL_INTERVAL_S = 1.0
# For the command to exit, and then for the power to go off.
POWER_DOWN_TIMEOUT_S = 120.0
RETRY_DELAY_S = 3600.0


class PowerManager:
    def __init__(
        self,
        config: PowerConfig,
        schedule: Schedule,
        publisher: Publisher,
        health_monitor: HealthMonitor,
        get_time_s: Callable[[], float],
        is_busy: Callable[[], bool],
        is_deploying: Callable[[], bool],
    ) -> None:
        """`is_busy` restarts the idle time. `is_deploying` only postpones the power-down while it holds."""
        self._config = config
        self._schedule = schedule
        self._publisher = publisher
        self._health_monitor = health_monitor
        self._get_time_s = get_time_s
        self._is_busy = is_busy
        self._is_deploying = is_deploying

    def run(self, stop_event: Event) -> None:
        """Power down whenever the station has been idle for long enough. Without a command, return."""
        # An earlier call may have failed while the publisher was suspended.
        self._publisher.resume()
        last_busy_s = time.monotonic()
        while self._config.down_command and not stop_event.wait(POLL_INTERVAL_S):
            wake_s = self._plan_wake_time_s()
            if wake_s is None:
                last_busy_s = time.monotonic()
            elif self._is_idle(last_busy_s) and not self._is_deploying():
                self._sleep_until(wake_s, stop_event)
                last_busy_s = time.monotonic()

    def _is_idle(self, last_busy_s: float) -> bool:
        now_s = time.monotonic()
        return is_power_down_due(
            work_idle_s=now_s - last_busy_s,
            link_idle_s=now_s - self._publisher.last_activity_s,
            is_delivering=self._publisher.is_delivering(),
            min_idle_s=self._config.idle_s,
        )

    def _plan_wake_time_s(self) -> float | None:
        # A tick is recorded only after the sweeps before it are stored.
        tick = self._health_monitor.last_tick
        # Without the time, any hour may be inside a window.
        if tick is None or tick.boot.source == "none" or self._is_busy():
            return None
        config = self._config
        return plan_wake_time_s(
            self._schedule, self._get_time_s(), tick.next_sweep_s, config.wake_lead_s, config.min_sleep_s
        )

    def _sleep_until(self, wake_s: float, stop_event: Event) -> None:
        """Announce the sleep and power down. Go online again after a suspend to RAM, or after a failure."""
        wake_time = self._schedule.to_local_time(wake_s)
        log.info("Powering down until %s", wake_time)
        self._publisher.suspend(wake_time)
        try:
            self._power_down(wake_s, stop_event)
        except CommandError as error:
            # Shutting down terminates the command too, and the status must then stay "sleeping".
            if stop_event.wait(POLL_INTERVAL_S):
                return
            log.error("[power] down_command failed: %s Retrying in %.0f s.", error, RETRY_DELAY_S)
            self._publisher.resume()
            stop_event.wait(RETRY_DELAY_S)
        else:
            if not stop_event.is_set():
                self._publisher.resume()

    def _power_down(self, wake_s: float, stop_event: Event) -> None:
        """Return on shutdown or at `wake_s`, or raise CommandError. A suspend pauses the timeouts."""
        if stop_event.is_set():
            return
        sleep_s = max(math.floor(wake_s - self._get_time_s()), 1)
        arguments = [
            argument.replace("{sleep_s}", str(sleep_s)).replace("{wake_time_s}", str(int(wake_s)))
            for argument in self._config.down_command
        ]
        run_command(arguments, POWER_DOWN_TIMEOUT_S)
        deadline_s = time.monotonic() + POWER_DOWN_TIMEOUT_S
        while not stop_event.wait(POLL_INTERVAL_S) and self._get_time_s() < wake_s:
            if time.monotonic() > deadline_s:
                raise CommandError(
                    f"The station is still on {POWER_DOWN_TIMEOUT_S:g} s after {arguments[0]}."
                )
