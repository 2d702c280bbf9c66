"""Lets a single run deliver a backlog, which has more messages than a shutdown has time for."""

import math
import sqlite3
import time
from contextlib import suppress
from threading import Event

from trapd.station.db.database import Database
from trapd.station.db.outbox import count_pending_messages
from trapd.station.publisher import Publisher

CONNECT_TIMEOUT_S = 1.0
ACKNOWLEDGMENT_TIMEOUT_S = 10.0
POLL_INTERVAL_S = 0.2


def wait_for_empty_outbox(database: Database, publisher: Publisher, stop_event: Event) -> None:
    """Return early if the broker is unreachable or stops accepting messages, or `stop_event` is set."""
    previous_count = math.inf
    deadline_s = time.monotonic() + CONNECT_TIMEOUT_S
    with suppress(sqlite3.Error):
        while time.monotonic() < deadline_s and not stop_event.wait(POLL_INTERVAL_S):
            with database.read_snapshot() as connection:
                pending_count = count_pending_messages(connection)
            if not pending_count:
                return
            if publisher.is_online() and pending_count < previous_count:
                deadline_s = time.monotonic() + ACKNOWLEDGMENT_TIMEOUT_S
                previous_count = pending_count
