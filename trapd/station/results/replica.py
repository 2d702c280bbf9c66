"""Computes nights and alerts in memory while the disk fails."""

import weakref
from contextlib import suppress
from sqlite3 import Connection

from trapd.core.records import FileBatch, StationEvent, SweepRecord
from trapd.mqtt.messages import AlertMessage, Message, NightMessage, SweepMessage
from trapd.station.db import memory_copy, outbox, state
from trapd.station.db.database import Database
from trapd.station.db.journal import Journal
from trapd.station.results.service import ResultService

_MESSAGE_TYPES = {
    message_type.kind: message_type for message_type in (SweepMessage, NightMessage, AlertMessage)
}


class Replica:
    """An in-memory copy of the database, to which `service` applies events. Not thread-safe."""

    def __init__(self, database: Database, service: ResultService) -> None:
        copy = memory_copy.copy_to_memory(database)
        self.connection = copy.connection
        weakref.finalize(self, copy.connection.close)
        # Whether its results are those that the database would compute from the same events.
        self.is_exact = copy.is_current
        self._evicted_nights = copy.evicted_nights
        self._service = service
        with self.connection:
            # An office that compares only revisions then keeps these, if a restart loses the replica.
            state.increase_min_revision(self.connection)

    def apply_event(self, event: StationEvent) -> list[Message]:
        """Apply `event`, and return the messages to publish."""
        self._service.apply_event(self.connection, event, journal_position=0)
        messages = self._pop_messages()
        if isinstance(event, SweepRecord | FileBatch):
            self._evicted_nights |= memory_copy.evict_old_nights(self.connection)
        valid_messages = [message for message in messages if not self._is_from_evicted_night(message)]
        if len(valid_messages) < len(messages):
            self.is_exact = False
        return valid_messages

    def replay_journal(self, journal: Journal) -> list[Message]:
        """Apply the entries that the database lacked, and return the messages to publish."""
        applied_position = state.load_journal_position(self.connection)
        messages = []
        with suppress(OSError):
            for position in journal.list_positions():
                # The writer quarantines and reports an invalid entry once the disk has recovered.
                with suppress(Exception):
                    if position > applied_position:
                        messages += self.apply_event(journal.read_event(position))
        return messages

    def merge_into(self, connection: Connection) -> None:
        """Make the database's nights and alerts the published ones, so that later revisions build on them."""
        if self.is_exact:
            with connection:
                memory_copy.merge_results(self.connection, connection)

    def _pop_messages(self) -> list[Message]:
        # A negative limit is none.
        rows = outbox.fetch_pending_messages(self.connection, limit=-1, excluded_ids=(), excluded_topics=())
        outbox.delete_messages(self.connection, [row.id for row in rows])
        return [_MESSAGE_TYPES[row.topic.rpartition("/")[2]].from_json(row.payload) for row in rows]

    def _is_from_evicted_night(self, message: Message) -> bool:
        """Return whether `message` was computed without its night's observations."""
        return isinstance(message, NightMessage | AlertMessage) and str(message.night) in self._evicted_nights
