"""Schedules the stations' chunk requests: round robin, with a quantum of several megabytes.

Taking turns chunk by chunk would make every response slow, so that all stations would ask for tiny chunks
and finish last together. Here the earliest stations use the whole rate, and the others wait.
"""

from itertools import count
from threading import Condition
from typing import NamedTuple

QUANTUM_BYTES = 8_000_000
# What a small or unanswered request uses of the quantum.
MIN_COST_BYTES = 8000
MAX_STATION_COUNT = 20_000


class _Turn(NamedTuple):
    # The lowest is served first.
    rank: int
    remaining_bytes: int


class RequestQueue:
    """Holds one request for each station. Any thread may call it."""

    def __init__(self) -> None:
        self._payloads: dict[str, bytes] = {}
        self._turns: dict[str, _Turn] = {}
        self._ranks = count()
        self._condition = Condition()

    def put(self, station_id: str, payload: bytes) -> None:
        """Add a request, or replace the station's waiting one."""
        with self._condition:
            if len(self._payloads) >= MAX_STATION_COUNT and station_id not in self._payloads:
                return
            if station_id not in self._turns:
                self._turns[station_id] = _Turn(next(self._ranks), QUANTUM_BYTES)
            self._payloads[station_id] = payload
            self._condition.notify()

    def get(self, timeout_s: float) -> tuple[str, bytes] | None:
        """Remove and return the next station's id and request. Call `record_response` after it."""
        with self._condition:
            if not self._condition.wait_for(lambda: self._payloads, timeout_s):
                return None
            station_id = min(self._payloads, key=self._turns.__getitem__)
            return station_id, self._payloads.pop(station_id)

    def record_response(self, station_id: str, size_bytes: int) -> None:
        with self._condition:
            turn = self._turns[station_id]
            remaining_bytes = turn.remaining_bytes - max(size_bytes, MIN_COST_BYTES)
            if size_bytes == 0 and station_id not in self._payloads:
                # The id may be no station's, and must not stay in memory.
                del self._turns[station_id]
            elif remaining_bytes > 0:
                self._turns[station_id] = _Turn(turn.rank, remaining_bytes)
            else:
                self._turns[station_id] = _Turn(next(self._ranks), QUANTUM_BYTES)
