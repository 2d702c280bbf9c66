"""Makes events durable despite power loss, a failing disk or a corrupt database.

Each event is written to the journal, and then applied to the database in one transaction.

- After a power loss, the journal entries that the database lacks are replayed.
- If the database is corrupt, a backup replaces it, and the journal is replayed.
- While the disk fails, events are buffered, and an in-memory replica computes the messages to publish.
- An entry that cannot be decoded or applied is quarantined, and raises the database alert.
"""

import logging
import sqlite3
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from pathlib import Path
from sqlite3 import Connection
from threading import RLock
from typing import NamedTuple
from uuid import uuid4

from trapd.core.alert_rules import CheckResults
from trapd.core.clock import CLOCK_STEP_THRESHOLD_S, Boot
from trapd.core.faults import Component
from trapd.core.records import FileBatch, Review, StationEvent, SweepRecord, Tick
from trapd.i18n import LocalizedError
from trapd.mqtt.messages import Message
from trapd.station.db import alerts, recovery, state
from trapd.station.db.database import Database
from trapd.station.db.image_store import ImageStore
from trapd.station.db.journal import Inbox, Journal, quarantine_entry
from trapd.station.results.message_factory import MessageFactory, Trigger
from trapd.station.results.replica import Replica
from trapd.station.results.service import ResultService
from trapd.station.results.sink import MessageSink
from trapd.station.results.storage_alerts import Corruption, build_database_alert, build_disk_alert
from trapd.utils.database_backups import get_backup_paths
from trapd.utils.sqlite import is_corruption_error

log = logging.getLogger(__name__)
# About 60 MB. Older sweeps beyond this are not stored when the disk recovers, but their nights are.
MAX_BUFFERED_OBSERVATIONS = 200_000
# A sweep's own memory use, in observations.
SWEEP_OVERHEAD_OBSERVATIONS = 50
# Images are evicted between the attempts.
WRITE_ATTEMPT_COUNT = 2
# A full, read-only or failing disk. Unlike corruption, these leave the database intact.
_DISK_ERRORS = (sqlite3.OperationalError, OSError)


class DiskState(Enum):
    HEALTHY = auto()
    # Writes fail, and the disk alert has not been sent yet.
    FAILING_UNREPORTED = auto()
    # Writes fail, and the disk alert has been sent.
    FAILING = auto()
    # Writes succeed, but the disk alert is still open, so another failure is not reported.
    RECOVERING = auto()


@dataclass
class _PendingEvent:
    event: StationEvent
    # What was published from memory for it. None until the replica has applied it.
    messages: list[Message] | None = None


class _PendingChecks(NamedTuple):
    checks: CheckResults
    trigger: Trigger


class DurableWriter:
    """The only writer of results. It is thread-safe, since reviews arrive on the web UI's threads."""

    def __init__(
        self,
        database: Database,
        service: ResultService,
        message_factory: MessageFactory,
        image_store: ImageStore,
        sink: MessageSink,
    ) -> None:
        # Hold this to read and then write with no other write in between.
        self.lock = RLock()
        self._database = database
        self._service = service
        self._message_factory = message_factory
        self._image_store = image_store
        self._sink = sink
        self._journal = Journal(database.state_dir)
        self._inbox = Inbox(database.state_dir)

        self._pending_events: deque[_PendingEvent] = deque()
        self._pending_checks: deque[_PendingChecks] = deque()
        self._replica: Replica | None = None
        self._needs_replay = True
        self._unreported_corruption: Corruption | None = None
        self._disk_state = DiskState.HEALTHY
        self._disk_error = ""
        self._disk_recovery_count = 0

        # From the latest tick. `time_s` is 0 until the first one.
        self._trigger = Trigger("start", 0)
        self._boot_id = ""
        self._journaled_boot: Boot | None = None

    @property
    def is_disk_failing(self) -> bool:
        return self._disk_state in (DiskState.FAILING_UNREPORTED, DiskState.FAILING)

    def open(self) -> list[Boot]:
        """Check the database and replay the journal. Return the stored boots, if they are readable."""
        with self.lock:
            self._flush_with_retry()
            if self.is_disk_failing:
                self._publish_from_memory()
        with suppress(sqlite3.Error), self.connect_to_results() as connection:
            return state.list_boots(connection)
        return []

    @contextmanager
    def connect_to_results(self) -> Iterator[Connection]:
        """Yield a connection for reading the latest results: the replica's while the disk fails."""
        with self.lock:
            if self._replica:
                yield self._replica.connection
                return
        with self._database.connect(is_writable=False) as connection:
            yield connection

    def write_event(self, event: StationEvent, checks: CheckResults | None = None) -> None:
        """Store `event` and apply the equipment `checks`. If the disk fails, buffer the event instead."""
        with self.lock:
            self._buffer_event(event)
            if checks and not self.is_disk_failing:
                self._pending_checks.append(_PendingChecks(checks, self._trigger))
            # If the disk recovers now, it adopts the replica's results, which must include this event.
            if self._replica:
                self._publish_from_memory()
            try:
                self._flush_with_retry()
            finally:
                # The submitter of a failed review gets an error, so the review must not be stored later.
                if isinstance(event, Review) and self._pending_events:
                    self._pending_events.pop()
            if self.is_disk_failing:
                self._report_disk_failure()
                self._publish_from_memory()
                self._trim_buffer()
        self._sink.notify_outbox()

    def write_review(self, review: Review) -> None:
        """Store `review`. Raise LocalizedError if the disk fails."""
        with self.lock:
            if not self.is_disk_failing:
                self.write_event(review)
            if self.is_disk_failing:
                raise LocalizedError(
                    "The station cannot write to its disk, so this is not saved. Free some space."
                )

    def drain_inbox(self) -> None:
        """Store and delete the inbox's reviews. After a disk error, the rest stay for the next call."""
        with suppress(LocalizedError, *_DISK_ERRORS):
            for path in self._inbox.list_paths():
                try:
                    self.write_review(self._inbox.read_review(path))
                except Exception as error:
                    if isinstance(error, LocalizedError) or _is_storage_error(error):
                        raise
                    with self.lock:
                        self._run_with_recovery(partial(self._reject_inbox_entry, path, error))
                else:
                    path.unlink()

    def create_daily_backup(self, day: str) -> None:
        """Back up the database, unless that was done on `day`."""
        with self.lock:
            if not self.is_disk_failing:
                # The database may still be writable when there is no space for a copy.
                with suppress(*_DISK_ERRORS):
                    self._run_with_recovery(partial(self._back_up_if_due, day))

    def _buffer_event(self, event: StationEvent) -> None:
        if isinstance(event, Tick):
            self._boot_id = event.boot.id
            self._trigger = Trigger(str(uuid4()), event.boot.now_s)
            previous = self._pending_events[-1] if self._pending_events else None
            if previous and isinstance(previous.event, Tick) and not previous.messages:
                self._pending_events.pop()
        self._pending_events.append(_PendingEvent(event))

    def _flush_with_retry(self) -> None:
        """Write everything that is pending, and update the disk state."""
        for _ in range(WRITE_ATTEMPT_COUNT):
            try:
                self._run_with_recovery(self._flush_pending)
            except _DISK_ERRORS as error:
                reason = str(error.strerror if isinstance(error, OSError) else error)
                with suppress(OSError):
                    self._image_store.reclaim_space()
            else:
                return
        if not self.is_disk_failing:
            is_reported = self._disk_state is DiskState.RECOVERING
            self._disk_state = DiskState.FAILING if is_reported else DiskState.FAILING_UNREPORTED
            self._disk_error = reason
            alert = build_disk_alert(reason)
            log.error("%s %s", alert.cause, alert.action)

    def _run_with_recovery(self, operation: Callable[[], None]) -> None:
        """Run `operation`. If the database is corrupt, restore a backup and flush instead."""
        try:
            with self._database.detect_corruption():
                operation()
        except sqlite3.DatabaseError as error:
            if not is_corruption_error(error):
                raise
            directory = recovery.recover_database(self._database)
            self._unreported_corruption = Corruption(str(error), directory.name)
            self._needs_replay = True
            self._flush_pending()

    def _flush_pending(self) -> None:
        if self._needs_replay:
            self._replay_journal()
            self._needs_replay = False
        with self._database.connect() as connection:
            while self._pending_events:
                self._commit_event(connection, self._pending_events[0])
                self._pending_events.popleft()
            if self._replica:
                self._replica.merge_into(connection)
            while self._pending_checks:
                with connection:
                    self._apply_checks(connection, *self._pending_checks[0])
                self._pending_checks.popleft()
            # An alert needs a time, which the first tick provides.
            if self._trigger.time_s:
                self._report_database_errors(connection)
            self._mark_disk_writable(connection)
        self._replica = None

    def _commit_event(self, connection: Connection, pending: _PendingEvent) -> None:
        event = pending.event
        position = state.load_journal_position(connection)
        if self._needs_journal_entry(event):
            position += 1
            self._journal.write_event(position, event)
            if isinstance(event, Tick):
                self._journaled_boot = event.boot
        messages = None
        if self._replica and self._replica.is_exact and pending.messages is not None:
            messages = [message for message in pending.messages if self._sink.is_unsaved(message.id)]
        self._service.apply_event(connection, event, position, messages)

    def _needs_journal_entry(self, event: StationEvent) -> bool:
        """Return True, except for a tick with the same boot and clock as the last journaled tick."""
        boot = self._journaled_boot
        if isinstance(event, Tick) and boot:
            has_stepped = abs(event.boot.epoch_s - boot.epoch_s) > CLOCK_STEP_THRESHOLD_S
            return has_stepped or event.boot.id != boot.id or event.boot.source != boot.source
        return True

    def _apply_checks(self, connection: Connection, checks: CheckResults, trigger: Trigger) -> None:
        """Apply `checks` in the caller's transaction. They are not journaled, so the alert changes are."""
        for change in self._service.apply_checks(connection, checks, trigger):
            position = state.load_journal_position(connection) + 1
            self._journal.write_event(position, change)
            state.save_journal_position(connection, position)

    def _replay_journal(self) -> None:
        self._service.invalidate_cache()
        recovery.initialize_database(self._database)
        with self._database.connect() as connection:
            if self._unreported_corruption:
                with connection:
                    state.increase_min_revision(connection)
            applied_position = state.load_journal_position(connection)
            for position in self._journal.list_positions():
                if position > applied_position:
                    self._replay_entry(connection, position)

    def _replay_entry(self, connection: Connection, position: int) -> None:
        try:
            self._service.apply_event(connection, self._journal.read_event(position), position)
        except Exception as error:
            if _is_storage_error(error):
                raise
            # Otherwise one invalid entry would stop the daemon at every start.
            with connection:
                self._quarantine_entry(connection, self._journal.get_path(position), error)
                state.save_journal_position(connection, position)

    def _reject_inbox_entry(self, path: Path, error: Exception) -> None:
        with self._database.transaction() as connection:
            self._quarantine_entry(connection, path, error)
        path.unlink()

    def _quarantine_entry(self, connection: Connection, path: Path, error: Exception) -> None:
        """Keep a copy of an invalid entry, and store its name until an alert reports it."""
        copy_path = quarantine_entry(self._database.state_dir, path)
        log.error("Cannot apply %s (%r). It is quarantined as %s.", path, error, copy_path)
        names = state.load_unreported_entries(connection)
        if copy_path.name not in names:
            state.save_unreported_entries(connection, [*names, copy_path.name])

    def _report_database_errors(self, connection: Connection) -> None:
        """Raise the database alert for a recovery from corruption and for quarantined entries."""
        entry_names = state.load_unreported_entries(connection)
        if entry_names and _is_alert_open(connection, Component.DATABASE):
            # An open alert is not raised again, so these wait until it is cleared.
            entry_names = []
        if not self._unreported_corruption and not entry_names:
            return
        alert = build_database_alert(self._unreported_corruption, entry_names)
        with connection:
            self._apply_checks(connection, {Component.DATABASE: alert}, self._trigger)
            state.save_last_backup_day(connection, "")
            if entry_names:
                state.save_unreported_entries(connection, [])
        self._unreported_corruption = None

    def _back_up_if_due(self, day: str) -> None:
        with self._database.connect(is_writable=False) as connection:
            last_day = state.load_last_backup_day(connection)
        if last_day == day and get_backup_paths(self._database.state_dir).latest.exists():
            return
        with self._database.connect() as connection:
            recovery.rotate_backups(self._database)
            with connection:
                # The first backup after a database alert does not clear it. A later valid backup does.
                if last_day:
                    self._apply_checks(connection, {Component.DATABASE: None}, self._trigger)
                state.save_last_backup_day(connection, day)

    def _mark_disk_writable(self, connection: Connection) -> None:
        if self._disk_state in (DiskState.HEALTHY, DiskState.FAILING_UNREPORTED):
            self._disk_state = DiskState.HEALTHY
        elif _is_alert_open(connection, Component.DISK):
            self._disk_state = DiskState.RECOVERING
        else:
            self._disk_state = DiskState.HEALTHY
            self._disk_recovery_count += 1

    def _report_disk_failure(self) -> None:
        if self._disk_state is DiskState.FAILING_UNREPORTED:
            alert = build_disk_alert(self._disk_error)
            # The id is deterministic, so the office drops the duplicate that follows a restart.
            trigger_id = f"{self._boot_id} {self._disk_recovery_count} {alert.cause}"
            trigger = Trigger(trigger_id, self._trigger.time_s)
            self._pending_checks.append(_PendingChecks({Component.DISK: alert}, trigger))
            self._sink.send_unsaved(self._message_factory.build_raised_message(alert, trigger))
            self._disk_state = DiskState.FAILING

    def _publish_from_memory(self) -> None:
        """Apply the buffered events that the replica lacks, and publish their messages."""
        if not self._replica:
            self._replica = Replica(self._database, self._service)
            if self._needs_replay or not self._replica.is_exact:
                self._send_unsaved(self._replica.replay_journal(self._journal))
        for pending in self._pending_events:
            if pending.messages is None:
                pending.messages = self._replica.apply_event(pending.event)
                self._send_unsaved(pending.messages)

    def _send_unsaved(self, messages: list[Message]) -> None:
        for message in messages:
            self._sink.send_unsaved(message)

    def _trim_buffer(self) -> None:
        buffered_size = sum(map(_estimate_size, self._pending_events))
        while buffered_size > MAX_BUFFERED_OBSERVATIONS:
            buffered_size -= _estimate_size(self._pending_events.popleft())


def _is_storage_error(error: Exception) -> bool:
    """Return whether `error` was caused by the disk or the database, and not by the event."""
    return isinstance(error, _DISK_ERRORS) or is_corruption_error(error)


def _is_alert_open(connection: Connection, component: Component) -> bool:
    return component.value in alerts.get_open_equipment_alerts(connection)


def _estimate_size(pending: _PendingEvent) -> int:
    event = pending.event
    sweeps = event.sweeps if isinstance(event, FileBatch) else [event]
    return sum(
        len(sweep.observations) + SWEEP_OVERHEAD_OBSERVATIONS
        for sweep in sweeps
        if isinstance(sweep, SweepRecord)
    )
