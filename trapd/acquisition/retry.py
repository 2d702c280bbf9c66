"""Retries rig and camera operations with exponential backoff."""

import logging
from collections.abc import Callable
from typing import TypeVar, cast

from tenacity import RetryCallState, Retrying, retry_if_exception

from trapd.core.faults import CameraError, Fault, FaultCode, InvalidFrameError
from trapd_bridge.errors import RigError

log = logging.getLogger(__name__)
T = TypeVar("T")
INITIAL_DELAY_S = 0.25
# Each attempt drives a jammed axis into its obstacle. Delays of 1/7, 2/7 and 4/7 allow only three retries.
INITIAL_JAM_DELAY_FRACTION = 1 / 7


def get_fault(error: RigError | CameraError) -> Fault:
    if isinstance(error, CameraError):
        return error.fault
    return Fault(FaultCode(error.code), error.cause, error.action)


def is_invalid_frame(error: BaseException) -> bool:
    return isinstance(error, InvalidFrameError)


def is_hardware_error(error: BaseException) -> bool:
    """Return whether the rig or the camera failed. An invalid frame may be specific to one stop."""
    return isinstance(error, RigError | CameraError) and not is_invalid_frame(error)


class RetryPolicy:
    """Exponential backoff from `INITIAL_DELAY_S`.

    Only backoff delays count toward `retry_timeout_s`; time spent in an attempt, such as lamp warm-up, does
    not.
    """

    def __init__(self, retry_timeout_s: float, wait: Callable[[float], object]) -> None:
        self._retry_timeout_s = retry_timeout_s
        self._wait = wait

    def call_with_retry(self, operation: Callable[[], T], is_retryable: Callable[[BaseException], bool]) -> T:
        """Return the result of `operation`, or raise its last error. Each call has the full timeout."""
        retrying = Retrying(
            retry=retry_if_exception(is_retryable),
            wait=self._compute_delay_s,
            stop=self._has_timed_out,
            before_sleep=_log_retry,
            sleep=self._sleep,
            reraise=True,
        )
        return retrying(operation)

    def _compute_delay_s(self, state: RetryCallState) -> float:
        # tenacity overwrites `upcoming_sleep` with this method's result. It starts at 0.
        previous_delay_s = state.upcoming_sleep
        delay_s = max(2 * previous_delay_s, INITIAL_DELAY_S)
        if _get_last_fault(state).code.is_jam:
            delay_s = max(delay_s, INITIAL_JAM_DELAY_FRACTION * self._retry_timeout_s)
        return min(delay_s, self._retry_timeout_s - state.idle_for)

    def _has_timed_out(self, state: RetryCallState) -> bool:
        return self._retry_timeout_s - state.idle_for < INITIAL_DELAY_S / 2

    def _sleep(self, delay_s: float) -> None:
        self._wait(delay_s)


def _get_last_fault(state: RetryCallState) -> Fault:
    assert state.outcome is not None
    return get_fault(cast(RigError | CameraError, state.outcome.exception()))


def _log_retry(state: RetryCallState) -> None:
    log.warning("%s Retrying in %.1f s.", _get_last_fault(state).text, state.upcoming_sleep)
