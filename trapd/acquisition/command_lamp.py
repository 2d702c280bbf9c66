"""A lamp that configured commands switch."""

import logging
import math
import time

from trapd.acquisition.source import LampUsage
from trapd.config.station import StationLampConfig
from trapd.core.faults import Fault, FaultCode
from trapd.utils.subprocesses import CommandError, run_command

log = logging.getLogger(__name__)
COMMAND_TIMEOUT_S = 30.0
RETRY_INTERVAL_S = 10.0


class CommandLamp:
    """Runs a command when the requested state changes, and repeats it until it succeeds."""

    def __init__(self, config: StationLampConfig) -> None:
        self._config = config
        # None until a command has succeeded, and after one has failed.
        self._is_on: bool | None = None
        self._switched_on_s = math.inf
        self._cooled_down_s = -math.inf
        self._next_retry_s = -math.inf
        self._last_request: bool | None = None
        self._usage_s = 0.0
        self._usage_updated_s = time.monotonic()
        # Why the last command failed, if it did.
        self.fault: Fault | None = None

    @property
    def is_warm(self) -> bool:
        return bool(self._is_on) and time.monotonic() >= self._switched_on_s + self._config.warm_up_s

    def request_state(self, on: bool) -> Fault | None:
        now_s = time.monotonic()
        is_retry_pending = on == self._last_request and now_s < self._next_retry_s
        is_cooling = on and now_s < self._cooled_down_s
        if on != self._is_on and not is_retry_pending and not is_cooling:
            self._switch(on)
        return self.fault

    def repeat_on_command(self) -> None:
        """Switch on a lamp that should be on already. A relay that has lost power may have reset."""
        self._switch(on=True)

    def turn_off(self) -> None:
        """Switch the lamp off at once, if it was ever commanded and may be on."""
        if self._last_request is not None and self._is_on is not False:
            self._switch(on=False)

    def consume_usage(self) -> LampUsage:
        self._update_usage()
        usage = LampUsage(self._usage_s, rain_s=None)
        self._usage_s = 0
        return usage

    def _switch(self, on: bool) -> None:
        self._update_usage()
        self._last_request = on
        try:
            run_command(self._config.on_command if on else self._config.off_command, COMMAND_TIMEOUT_S)
        except CommandError as error:
            self._record_failure("on_command" if on else "off_command", error)
            return
        now_s = time.monotonic()
        if on:
            self._switched_on_s = now_s
        elif self._switched_on_s < now_s:
            self._switched_on_s = math.inf
            self._cooled_down_s = now_s + self._config.cool_down_s
        self._is_on = on
        self._next_retry_s = -math.inf
        self.fault = None
        log.info("Switched the lamp %s", "on" if on else "off")

    def _record_failure(self, key: str, error: CommandError) -> None:
        fault = Fault(
            FaultCode.LAMP, f"[lamp] {key} failed: {error}", "Check the command and the lamp's relay."
        )
        if fault != self.fault:
            log.error("%s", fault.text)
        self.fault = fault
        self._is_on = None
        self._next_retry_s = time.monotonic() + RETRY_INTERVAL_S

    def _update_usage(self) -> None:
        now_s = time.monotonic()
        if self._is_on:
            self._usage_s += now_s - self._usage_updated_s
        self._usage_updated_s = now_s
