"""The connection to the office's database, with its repositories and transactions."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import date
from pathlib import Path
from typing import NamedTuple
from uuid import uuid4

from trapd.core.effective_counts import EffectiveNight
from trapd.errors import TrapdError
from trapd.mqtt.messages import AlertMessage, NightMessage, OfflineReason
from trapd.office.db.counts import CountRepository
from trapd.office.db.fleet import FleetRepository
from trapd.office.db.labels import LabelRepository
from trapd.office.db.migrations import MIGRATIONS
from trapd.office.db.open_alerts import OpenAlertRepository
from trapd.office.db.pool import PoolRepository
from trapd.office.db.profiles import ProfileRepository
from trapd.office.db.recovery import RECOVERED_BACKUP_KEY, check_if_requested, recover_database
from trapd.office.db.review_batches import BatchRepository
from trapd.office.db.reviews import ReviewRepository
from trapd.office.db.revision_log import RevisionLog
from trapd.office.db.samples import SampleRepository
from trapd.office.db.temperatures import TemperatureRepository
from trapd.office.db.users import UserRepository
from trapd.reports.season_report import NightRow
from trapd.utils.filesystem import lock_state_directory
from trapd.utils.sqlite import (
    connect,
    get_schema_version,
    is_corruption_error,
    migrate,
    read_state,
    write_state,
)

DATABASE_FILE = "office.sqlite"
MAX_MAPPED_BYTES = 2**31
_CLIENT_ID_KEY = "client_id"
_REPORT_WRITTEN_KEY = "morning_report"
_REPORT_SENT_KEY = "morning report to {recipient}"
_SELECT_STATIONS = "SELECT station, heard_s, online, offline_reason, sleeping_until_s FROM stations"


class StationRecord(NamedTuple):
    station_id: str
    last_seen_s: float
    is_online: bool | None
    offline_reason: OfflineReason | None
    sleeping_until_s: float | None


class StationNight(NamedTuple):
    station_id: str
    # None if the office has no message for the night.
    row: NightRow | None


class AlertRecord(NamedTuple):
    """The two messages of an alert, which may arrive in either order."""

    raised: AlertMessage | None
    cleared: AlertMessage | None


class OfficeDatabase:
    """One connection, for use by one thread. Methods that write must run inside `transaction`."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection
        self.counts = CountRepository(connection)
        self.labels = LabelRepository(connection)
        self.profiles = ProfileRepository(connection)
        self.temperatures = TemperatureRepository(connection)
        self.revision_log = RevisionLog(connection)
        self.open_alerts = OpenAlertRepository(connection)
        self.users = UserRepository(connection)
        self.fleet = FleetRepository(connection)
        self.samples = SampleRepository(connection)
        self.reviews = ReviewRepository(connection)
        self.review_batches = BatchRepository(connection)
        self.pool = PoolRepository(connection)

    def enable_memory_mapping(self) -> None:
        """Make large reads a third faster. An I/O error then kills the process, so the collector must not."""
        self._connection.execute(f"PRAGMA mmap_size = {MAX_MAPPED_BYTES}")

    @contextmanager
    def transaction(self) -> Iterator[None]:
        with self._connection:
            # Without an explicit BEGIN, releasing a savepoint would commit.
            self._connection.execute("BEGIN IMMEDIATE")
            yield
            self.counts.update_series()

    @contextmanager
    def snapshot(self) -> Iterator[None]:
        """Make the block's reads consistent with each other, without blocking a writer."""
        with self._connection:
            self._connection.execute("BEGIN")
            yield

    @contextmanager
    def savepoint(self) -> Iterator[None]:
        """Undo the block's writes if it raises, and keep the enclosing transaction."""
        self._connection.execute("SAVEPOINT block")
        try:
            yield
        except sqlite3.DatabaseError:
            # SQLite may already have rolled back the whole transaction.
            raise
        except Exception:
            self._connection.execute("ROLLBACK TO block")
            self._connection.execute("RELEASE block")
            raise
        self._connection.execute("RELEASE block")

    # Stations

    def list_stations(self) -> list[StationRecord]:
        """Return the stations that have sent a message."""
        return list(map(_parse_station_record, self._connection.execute(_SELECT_STATIONS)))

    def register_station(self, station_id: str, now_s: float) -> None:
        query = "INSERT OR IGNORE INTO stations (station, heard_s) VALUES (?, ?)"
        self._connection.execute(query, (station_id, now_s))

    def save_last_seen(self, station_id: str, now_s: float) -> None:
        self._connection.execute("UPDATE stations SET heard_s = ? WHERE station = ?", (now_s, station_id))

    def claim_resend_request(self, station_id: str, now_s: float, min_interval_s: float) -> bool:
        """Record a request at `now_s` and return True, unless the last one is within `min_interval_s`."""
        query = "UPDATE stations SET asked_s = ? WHERE station = ? AND abs(? - asked_s) > ?"
        return bool(self._connection.execute(query, (now_s, station_id, now_s, min_interval_s)).rowcount)

    def reset_resend_request(self, station_id: str) -> None:
        self._connection.execute(
            "UPDATE stations SET asked_s = 0 WHERE station = ? AND asked_s", (station_id,)
        )

    # Instances of a station's daemon

    def get_instance_time_s(self, station_id: str, instance_id: str) -> float | None:
        """Return the time in the instance's latest message, or None if the instance is unknown."""
        query = "SELECT time_s FROM runs WHERE station = ? AND run = ?"
        row = self._connection.execute(query, (station_id, instance_id)).fetchone()
        return float(row[0]) if row else None

    def save_current_instance(self, station_id: str, instance_id: str, time_s: float) -> bool:
        """Make the instance the station's current one, and return whether that is a change."""
        query = "REPLACE INTO runs (station, run, time_s) VALUES (?, ?, ?)"
        self._connection.execute(query, (station_id, instance_id, time_s))
        query = "UPDATE stations SET run = ? WHERE station = ? AND run IS NOT ?"
        return bool(self._connection.execute(query, (instance_id, station_id, instance_id)).rowcount)

    def prune_instances(self, station_id: str, current_instance_id: str, keep_count: int) -> None:
        query = """
            DELETE FROM runs WHERE station = :station AND run != :current AND run NOT IN (
                SELECT run FROM runs WHERE station = :station ORDER BY time_s DESC LIMIT :keep_count
            )
        """
        parameters = {"station": station_id, "current": current_instance_id, "keep_count": keep_count}
        self._connection.execute(query, parameters)

    def mark_duplicate_id(self, station_id: str, now_s: float) -> None:
        self._connection.execute("UPDATE stations SET twin_seen_s = ? WHERE station = ?", (now_s, station_id))

    def expire_duplicate_ids(self, before_s: float) -> list[str]:
        """Remove the marks that are older than `before_s`, and return their stations."""
        query = "UPDATE stations SET twin_seen_s = NULL WHERE twin_seen_s < ? RETURNING station"
        return [station_id for (station_id,) in self._connection.execute(query, (before_s,))]

    # Nights

    def save_night(self, message: NightMessage, payload: str) -> None:
        query = """
            INSERT INTO nights (station, night, revision, status, counts, beyond_doubt)
            VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE
            SET (revision, status, counts, beyond_doubt)
                = (excluded.revision, excluded.status, excluded.counts, excluded.beyond_doubt)
        """
        row = NightRow.from_message(message)
        key = (message.station, message.night.isoformat())
        values = (message.revision, row.status, json.dumps(row.counts), json.dumps(row.confirmed_labels))
        self._connection.execute(query, (*key, *values))
        query = "REPLACE INTO night_messages (station, night, message) VALUES (?, ?, ?)"
        self._connection.execute(query, (*key, payload))
        self.counts.mark_changed(message.station, [message.night])
        if self.labels.save_labels(message):
            self.counts.mark_regrouped()

    def get_night_message(self, station_id: str, night: date) -> NightMessage | None:
        query = "SELECT message FROM night_messages WHERE station = ? AND night = ?"
        row = self._connection.execute(query, (station_id, night.isoformat())).fetchone()
        return NightMessage.from_json(row[0]) if row else None

    def delete_nights_after(self, station_id: str, night: date) -> None:
        query = "SELECT station, night FROM nights WHERE station = ? AND night > ?"
        self._delete_nights(query, station_id, night.isoformat())

    def delete_nights_before(self, station_id: str, night: date, database_id: str) -> None:
        """Delete the nights before `night` whose stored version is from `database_id`."""
        query = """
            SELECT station, night FROM night_messages WHERE station = ? AND night < ?
            AND json_extract(message, '$.database') = ?
        """
        self._delete_nights(query, station_id, night.isoformat(), database_id)

    def _delete_nights(self, key_query: str, station_id: str, *parameters: str) -> None:
        keys = self._connection.execute(key_query, (station_id, *parameters)).fetchall()
        for table in ("nights", "night_messages", "night_versions"):
            self._connection.executemany(f"DELETE FROM {table} WHERE station = ? AND night = ?", keys)
        self.counts.mark_changed(station_id, [date.fromisoformat(night) for _, night in keys])

    def iter_night_messages(self, station_id: str, start: str, end: str) -> Iterator[NightMessage]:
        """Yield the station's own messages of the nights in [start, end), in ascending order."""
        query = (
            "SELECT message FROM night_messages WHERE station = ? AND night >= ? AND night < ? ORDER BY night"
        )
        for (payload,) in self._connection.execute(query, (station_id, start, end)):
            yield NightMessage.from_json(payload)

    def get_latest_night_row(self, station_id: str, today: date) -> NightRow | None:
        effective = self.counts.get_latest_night(station_id, today)
        return _to_night_row(effective) if effective else None

    def get_latest_night(self, today: date) -> date | None:
        """Return the latest night of any station, ignoring nights after `today`."""
        date_range = self.counts.get_date_range(today)
        return date_range[1] if date_range else None

    def list_station_nights(self, night: date, seen_after_s: float) -> list[StationNight]:
        """Return the effective `night` of every station that was seen after `seen_after_s`."""
        rows = self._connection.execute("SELECT station FROM stations WHERE heard_s > ?", (seen_after_s,))
        nights = {station_id: self.counts.get_night(station_id, night) for (station_id,) in rows}
        return [StationNight(key, _to_night_row(item) if item else None) for key, item in nights.items()]

    # Alerts

    def save_alert_message(self, message: AlertMessage) -> AlertRecord | None:
        """Store the message and return its alert, or None if the alert already had such a message."""
        key = (message.station, message.alert)
        night = message.night.isoformat() if message.night else None
        query = "INSERT OR IGNORE INTO alerts (station, alert, code, night) VALUES (?, ?, ?, ?)"
        self._connection.execute(query, (*key, message.code, night))
        column = "raised" if message.state == "raised" else "cleared"
        query = f"""
            UPDATE alerts SET {column} = ? WHERE station = ? AND alert = ? AND {column} IS NULL
            RETURNING raised, cleared
        """
        rows = self._connection.execute(query, (message.to_json(), *key)).fetchall()
        return _parse_alert_record(rows[0]) if rows else None

    def get_alert(self, station_id: str, alert_id: str) -> AlertRecord:
        query = "SELECT raised, cleared FROM alerts WHERE station = ? AND alert = ?"
        row = self._connection.execute(query, (station_id, alert_id)).fetchone()
        return _parse_alert_record(row) if row else AlertRecord(None, None)

    def update_raised_message(self, message: AlertMessage) -> None:
        """Replace the message that raised the alert, and leave the alert open."""
        query = "UPDATE alerts SET raised = ?, cleared = NULL WHERE station = ? AND alert = ?"
        self._connection.execute(query, (message.to_json(), message.station, message.alert))

    def has_raised_alert(self, station_id: str, alert_id: str) -> bool:
        query = "SELECT 1 FROM alerts WHERE station = ? AND alert = ? AND raised NOT NULL"
        return self._connection.execute(query, (station_id, alert_id)).fetchone() is not None

    def get_open_alert(self, station_id: str, alert_id: str) -> AlertMessage | None:
        query = "SELECT raised FROM alerts WHERE station = ? AND alert = ? AND cleared IS NULL"
        return next(iter(self._fetch_alert_messages(query, station_id, alert_id)), None)

    def list_open_night_alerts(self, station_id: str, night: date) -> list[AlertMessage]:
        query = "SELECT raised FROM alerts WHERE station = ? AND night = ? AND cleared IS NULL"
        return self._fetch_alert_messages(query, station_id, night.isoformat())

    def list_open_alerts(self, station_id: str, code: str) -> list[AlertMessage]:
        query = "SELECT raised FROM alerts WHERE cleared IS NULL AND code = ? AND station = ?"
        return self._fetch_alert_messages(query, code, station_id)

    def list_recent_open_alerts(self, station_id: str, first_night: date) -> list[AlertMessage]:
        """Return the open alerts that have no night, or whose night is `first_night` or later."""
        query = "SELECT raised FROM alerts WHERE station = ? AND cleared IS NULL AND coalesce(night >= ?, 1)"
        return self._fetch_alert_messages(query, station_id, first_night.isoformat())

    def list_open_alert_codes(self, station_id: str, first_night: date | None, today: date) -> list[str]:
        """Return the sorted codes of open equipment alerts, and of those of `first_night` to `today`."""
        query = """
            SELECT DISTINCT code FROM alerts WHERE station = ? AND cleared IS NULL
            AND coalesce(night BETWEEN ? AND ?, json_extract(raised, '$.subject') IS NULL) ORDER BY code
        """
        first = first_night.isoformat() if first_night else None
        rows = self._connection.execute(query, (station_id, first, today.isoformat()))
        return [code for (code,) in rows]

    def get_stations_with_open_alert(self, code: str) -> set[str]:
        query = "SELECT station FROM alerts WHERE cleared IS NULL AND code = ?"
        return {station_id for (station_id,) in self._connection.execute(query, (code,))}

    # The notification queue

    def enqueue_notification(self, recipient_name: str, message: AlertMessage, now_s: float) -> None:
        query = "INSERT INTO notices (recipient, made_s, message) VALUES (?, ?, ?)"
        self._connection.execute(query, (recipient_name, now_s, message.to_json()))

    def get_last_notification_id(self, recipient_name: str) -> int | None:
        query = "SELECT max(number) FROM notices WHERE recipient = ?"
        last_id: int | None = self._connection.execute(query, (recipient_name,)).fetchone()[0]
        return last_id

    def list_queued_alerts(self, recipient_name: str, last_id: int) -> list[AlertMessage]:
        query = "SELECT message FROM notices WHERE recipient = ? AND number <= ? ORDER BY number"
        return self._fetch_alert_messages(query, recipient_name, last_id)

    def delete_notifications(self, recipient_name: str, last_id: int) -> None:
        query = "DELETE FROM notices WHERE recipient = ? AND number <= ?"
        self._connection.execute(query, (recipient_name, last_id))

    # Key-value state

    def get_report_written_date(self) -> date | None:
        """Return the date of the last morning report that was written."""
        return self._read_date(_REPORT_WRITTEN_KEY)

    def save_report_written_date(self, report_date: date) -> None:
        write_state(self._connection, _REPORT_WRITTEN_KEY, report_date.isoformat())

    def get_report_sent_date(self, recipient_name: str) -> date | None:
        """Return the date of the last morning report that the recipient received."""
        return self._read_date(_REPORT_SENT_KEY.format(recipient=recipient_name))

    def save_report_sent_date(self, recipient_name: str, report_date: date) -> None:
        key = _REPORT_SENT_KEY.format(recipient=recipient_name)
        write_state(self._connection, key, report_date.isoformat())

    def pop_recovered_backup_time_s(self) -> float | None:
        """Return the time of the backup that replaced the database, once for each recovery."""
        time_s: float | None = read_state(self._connection, RECOVERED_BACKUP_KEY)
        write_state(self._connection, RECOVERED_BACKUP_KEY, None)
        return time_s

    def _read_date(self, key: str) -> date | None:
        text = read_state(self._connection, key)
        return date.fromisoformat(text) if text else None

    def _fetch_alert_messages(self, query: str, *parameters: object) -> list[AlertMessage]:
        return [AlertMessage.from_json(payload) for (payload,) in self._connection.execute(query, parameters)]


def initialize_database(state_dir: Path) -> str:
    """Create, migrate or recover the database, and return the office's MQTT client id.

    The id is random, because any client that knows it can take over the persistent session.
    """
    path = state_dir / DATABASE_FILE
    try:
        # An empty database would replace the daily backups within two days.
        if not path.exists() or not path.stat().st_size:
            recover_database(path)
        try:
            migrate_database(path)
            check_if_requested(path)
        except sqlite3.DatabaseError as error:
            if not (is_corruption_error(error) and recover_database(path)):
                raise
            migrate_database(path)
        with closing(connect(path)) as connection, connection:
            client_id: str = read_state(connection, _CLIENT_ID_KEY, f"trapd-office-{uuid4().hex}")
            write_state(connection, _CLIENT_ID_KEY, client_id)
    except sqlite3.Error as error:
        raise TrapdError(f"Cannot use {path}: {error}. Run `trapd doctor`, which names the fix.") from None
    return client_id


def migrate_database(path: Path) -> None:
    migrate(path, MIGRATIONS, finish=lambda connection: CountRepository(connection).build_series())


def find_database(state_dir: Path) -> Path:
    path = state_dir / DATABASE_FILE
    if not path.exists():
        raise TrapdError(f"{state_dir} has no results yet. Run `trapd collect`, or check [office] state_dir.")
    return path


@contextmanager
def open_database(state_dir: Path) -> Iterator[OfficeDatabase]:
    with closing(connect(find_database(state_dir))) as connection:
        if 0 < get_schema_version(connection) != len(MIGRATIONS):
            # A daemon of the earlier release must not write to the migrated database.
            with lock_state_directory(state_dir, "office"):
                initialize_database(state_dir)
        yield OfficeDatabase(connection)


def _parse_station_record(row: sqlite3.Row) -> StationRecord:
    record = StationRecord(*row)
    return record if record.is_online is None else record._replace(is_online=bool(record.is_online))


def _parse_alert_record(row: tuple[str | None, str | None]) -> AlertRecord:
    return AlertRecord(*(AlertMessage.from_json(payload) if payload else None for payload in row))


def _to_night_row(effective: EffectiveNight) -> NightRow:
    return NightRow(effective.night, effective.status, effective.counts, effective.confirmed_labels)
