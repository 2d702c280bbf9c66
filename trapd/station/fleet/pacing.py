"""Decides when to request a chunk, and how large, so that one chunk occupies the link only briefly."""

import math

from trapd.mqtt.chunks import MAX_CHUNK_BYTES

MIN_CHUNK_BYTES = 1024
INITIAL_CHUNK_BYTES = 8192
# The size doubles after a faster response, and halves after one that takes three times as long.
FAST_RESPONSE_S = 0.7
MIN_TIMEOUT_S = 5.0
MAX_TIMEOUT_S = 120.0


class RequestPacer:
    """Keeps one request in flight. Times are on the monotonic clock."""

    def __init__(self) -> None:
        self.length_bytes = INITIAL_CHUNK_BYTES
        self._max_length_bytes = MAX_CHUNK_BYTES
        self._largest_received_bytes = 0
        self._timeout_s = MIN_TIMEOUT_S
        # None while no request is in flight.
        self._requested_s: float | None = None

    def is_request_due(self, now_s: float) -> bool:
        """Return whether no request is in flight. One that has timed out is dropped."""
        if self._requested_s is not None and now_s >= self._requested_s + self._timeout_s:
            self._record_timeout()
        return self._requested_s is None

    def record_request(self, now_s: float) -> None:
        self._requested_s = now_s

    def record_response(self, size_bytes: int, now_s: float) -> None:
        self._largest_received_bytes = max(self._largest_received_bytes, size_bytes)
        duration_s = math.inf if self._requested_s is None else now_s - self._requested_s
        # The end of a file is shorter, and says nothing about the link.
        if duration_s < FAST_RESPONSE_S and size_bytes == self.length_bytes:
            self.length_bytes = min(2 * self.length_bytes, self._max_length_bytes)
        elif duration_s > 3 * FAST_RESPONSE_S:
            self._halve_length()
        self.cancel_request()

    def cancel_request(self) -> None:
        """Make a request due at once, as after a reconnection."""
        self._requested_s = None
        self._timeout_s = MIN_TIMEOUT_S

    def _record_timeout(self) -> None:
        # An MQTT 3.1.1 broker announces no size limit. It drops a larger message, or its sender.
        if MIN_CHUNK_BYTES <= self._largest_received_bytes < self.length_bytes:
            self._max_length_bytes = self._largest_received_bytes
        self._halve_length()
        self._requested_s = None
        self._timeout_s = min(2 * self._timeout_s, MAX_TIMEOUT_S)

    def _halve_length(self) -> None:
        self.length_bytes = max(min(self.length_bytes // 2, self._max_length_bytes), MIN_CHUNK_BYTES)
