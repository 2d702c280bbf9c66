"""Exponential backoff for loops that poll, so that a failing task never blocks the others."""

import time


def double_delay(delay_s: float, min_delay_s: float, max_delay_s: float) -> float:
    """Return the delay that follows `delay_s`, which is 0 before the first."""
    return min(max(2 * delay_s, min_delay_s), max_delay_s)


class Backoff:
    def __init__(self, min_delay_s: float, max_delay_s: float) -> None:
        self._min_delay_s = min_delay_s
        self._max_delay_s = max_delay_s
        self._next_attempt_s = 0.0
        # The delay that the latest failure caused, or 0 after a success.
        self.delay_s = 0.0

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._next_attempt_s

    @property
    def has_failed(self) -> bool:
        return self.delay_s > 0

    def schedule_attempt(self, delay_s: float) -> None:
        """Make the next attempt due in `delay_s`. The delay after the next failure is unaffected."""
        self._next_attempt_s = time.monotonic() + delay_s

    def record_failure(self) -> None:
        self.delay_s = double_delay(self.delay_s, self._min_delay_s, self._max_delay_s)
        self.schedule_attempt(self.delay_s)

    def record_success(self) -> None:
        self.delay_s = 0
