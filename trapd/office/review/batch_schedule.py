"""Decides when to request a station's next batch of reviews."""

from collections.abc import Iterable
from typing import NamedTuple

from trapd.utils.backoff import double_delay

# The delay doubles until a batch brings something new: under 0.1.0's ACL, none ever arrives.
MIN_BATCH_RETRY_DELAY_S = 120.0
MAX_BATCH_RETRY_DELAY_S = 6 * 3600.0


class _Attempt(NamedTuple):
    sent_s: float
    delay_s: float


class BatchSchedule:
    def __init__(self) -> None:
        # The latest attempt for each station whose reviews the office lacks.
        self._attempts: dict[str, _Attempt | None] = {}

    def set_outdated_stations(self, station_ids: Iterable[str]) -> None:
        self._attempts = {station_id: self._attempts.get(station_id) for station_id in station_ids}

    def list_due_stations(self, now_s: float) -> list[str]:
        return [station_id for station_id in self._attempts if self._is_due(station_id, now_s)]

    def claim_request(self, station_id: str, now_s: float) -> bool:
        """Record a request at `now_s` and return True, if one is due."""
        if station_id not in self._attempts or not self._is_due(station_id, now_s):
            return False
        previous = self._attempts[station_id]
        delay_s = double_delay(
            previous.delay_s if previous else 0, MIN_BATCH_RETRY_DELAY_S, MAX_BATCH_RETRY_DELAY_S
        )
        self._attempts[station_id] = _Attempt(now_s, delay_s)
        return True

    def reset_backoff(self, station_id: str) -> None:
        """Make the next request due as soon as the station is found to be outdated again."""
        self._attempts.pop(station_id, None)

    def _is_due(self, station_id: str, now_s: float) -> bool:
        attempt = self._attempts[station_id]
        return attempt is None or abs(now_s - attempt.sent_s) >= attempt.delay_s
