"""Sliding-window rate limiting."""

import time
from collections import deque

WINDOW_S = 60


class RateLimiter:
    def __init__(self, max_per_minute: int) -> None:
        self._event_times_s: deque[float] = deque(maxlen=max_per_minute)

    def is_limit_reached(self) -> bool:
        """Return whether `max_per_minute` events were recorded in the last minute."""
        is_full = len(self._event_times_s) == self._event_times_s.maxlen
        return is_full and time.monotonic() < self._event_times_s[0] + WINDOW_S

    def record_event(self) -> None:
        self._event_times_s.append(time.monotonic())
