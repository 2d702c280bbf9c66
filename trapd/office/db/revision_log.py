"""Records which revisions of each night the office has received, whether or not it kept them.

Reconciliation compares these with a station's inventory, so a rejected version is not requested again.
"""

import sqlite3
from datetime import date
from typing import NamedTuple

from trapd.mqtt.messages import NightMessage


class RevisionTotals(NamedTuple):
    night_count: int
    revision_sum: int


class RevisionLog:
    """Part of `OfficeDatabase`, whose connection and transactions it shares."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection

    def register_database(self, station_id: str, database_id: str) -> None:
        """If the database is new, forget what earlier ones sent, so that its nights are requested.

        This happens once for each id, so two stations that share an id do not cause endless requests.
        """
        query = "INSERT OR IGNORE INTO databases (station, database_id) VALUES (?, ?)"
        if not self._connection.execute(query, (station_id, database_id)).rowcount:
            return
        query = """
            UPDATE nights SET received_revision = (
                SELECT revision FROM night_versions AS versions
                WHERE (versions.station, versions.night, database_id) = (nights.station, nights.night, ?)
            ) WHERE station = ?
        """
        self._connection.execute(query, (database_id, station_id))

    def claim_version(self, message: NightMessage) -> bool:
        """Record the message's revision, and return False if its database has sent it or a later one."""
        if message.database_id is None:
            return True
        query = """
            INSERT INTO night_versions (station, night, database_id, revision) VALUES (?, ?, ?, ?)
            ON CONFLICT DO UPDATE SET revision = excluded.revision WHERE excluded.revision > revision
        """
        values = (message.station, message.night.isoformat(), message.database_id, message.revision)
        return bool(self._connection.execute(query, values).rowcount)

    def save_receipt(self, message: NightMessage) -> None:
        """Record a message of a stored night."""
        query = """
            UPDATE nights SET received_revision = max(coalesce(received_revision, 0), ?)
            WHERE station = ? AND night = ?
        """
        self._connection.execute(query, (message.revision, message.station, message.night.isoformat()))

    def get_totals(self, station_id: str, first: date, last: date) -> RevisionTotals:
        query = """
            SELECT count(received_revision), total(received_revision) FROM nights
            WHERE station = ? AND night BETWEEN ? AND ?
        """
        cursor = self._connection.execute(query, (station_id, first.isoformat(), last.isoformat()))
        night_count, revision_sum = cursor.fetchone()
        return RevisionTotals(night_count, int(revision_sum))

    def get_revisions(self, station_id: str, first: date, last: date, limit: int) -> dict[date, int]:
        """Return the revisions of the latest `limit` nights from `first` through `last`."""
        query = """
            SELECT night, received_revision FROM nights
            WHERE station = ? AND night BETWEEN ? AND ? AND received_revision NOT NULL
            ORDER BY night DESC LIMIT ?
        """
        rows = self._connection.execute(query, (station_id, first.isoformat(), last.isoformat(), limit))
        return {date.fromisoformat(night): revision for night, revision in rows}
