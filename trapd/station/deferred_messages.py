"""The outbox messages that the publisher skips for now, so that they do not block the rest of their topic."""

import time
from collections import Counter

MAX_CONSECUTIVE_REJECTIONS = 3
DEFERRAL_S = 600.0


class DeferredMessages:
    def __init__(self) -> None:
        self._oversized_ids: set[str] = set()
        self._rejection_counts: Counter[str] = Counter()
        self._retry_times_s: dict[str, float] = {}

    def get_ids(self) -> set[str]:
        now_s = time.monotonic()
        rejected_ids = {message_id for message_id, retry_s in self._retry_times_s.items() if retry_s > now_s}
        return self._oversized_ids | rejected_ids

    def record_oversized(self, message_id: str) -> None:
        self._oversized_ids.add(message_id)

    def release_oversized(self) -> None:
        """Call this on connecting, since the broker's limit may have changed."""
        self._oversized_ids.clear()

    def record_rejection(self, message_id: str) -> None:
        """Defer a message that is rejected repeatedly: it may exceed a limit that is not announced."""
        self._rejection_counts[message_id] += 1
        if self._rejection_counts[message_id] >= MAX_CONSECUTIVE_REJECTIONS:
            del self._rejection_counts[message_id]
            self._retry_times_s[message_id] = time.monotonic() + DEFERRAL_S

    def record_delivery(self, message_id: str) -> None:
        self._rejection_counts.pop(message_id, None)
        self._retry_times_s.pop(message_id, None)
