"""The reviews and audits that were made at the office. A row without an outcome waits for its station."""

import sqlite3
from collections.abc import Mapping
from typing import NamedTuple

from trapd.mqtt.samples import AuditDraw, OfficeReview, ReviewOutcome

# The station's own annotation takes over once it has applied or rejected a review.
OVERRIDES_STATION = "coalesce(outcome, 'unknown_insect') = 'unknown_insect'"
_QUEUE_TABLES = ("reviews", "audit_starts")


class ReviewRecord(NamedTuple):
    ref: str
    label: str | None
    # The annotation that the reviewer saw.
    expected: str | None
    reviewer: str
    created_s: float
    outcome: ReviewOutcome | None


class AuditStart(NamedTuple):
    draw: AuditDraw
    reviewer: str
    created_s: float
    # "applied", or "superseded" if the station has another audit or has recounted the night.
    outcome: str | None


class ReviewRepository:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection

    def add_review(
        self, station_id: str, night: str, review: OfficeReview, reviewer: str, now_s: float
    ) -> None:
        query = """
            INSERT INTO reviews (id, station, night, ref, label, expected, reviewer, created_s)
            VALUES (?, ?, ?, ?, ?, ?, ?, ?)
        """
        values = (review.id, station_id, night, review.insect, review.label, review.expected, reviewer, now_s)
        self._connection.execute(query, values)

    def list_reviews(self, station_id: str, night: str) -> list[ReviewRecord]:
        """Return the night's reviews in the order in which they were made."""
        query = """
            SELECT ref, label, expected, reviewer, created_s, outcome FROM reviews
            WHERE station = ? AND night = ? ORDER BY number
        """
        return list(map(ReviewRecord._make, self._connection.execute(query, (station_id, night))))

    def load_overrides(self, station_id: str, night: str) -> dict[str, str | None]:
        """Return the latest label of each insect whose latest review the station has not settled."""
        query = f"""
            SELECT ref, label FROM (
                SELECT ref, label, outcome, max(number) FROM reviews
                WHERE station = ? AND night = ? GROUP BY +ref
            ) WHERE {OVERRIDES_STATION}
        """
        return dict(self._connection.execute(query, (station_id, night)))

    def add_audit_start(
        self, station_id: str, night: str, draw: AuditDraw, reviewer: str, now_s: float
    ) -> None:
        """Queue the start of `draw`, unless it was started already and not superseded."""
        query = """
            INSERT INTO audit_starts (station, night, id, draw, reviewer, created_s) VALUES (?, ?, ?, ?, ?, ?)
            ON CONFLICT DO UPDATE SET outcome = NULL, database_id = NULL WHERE outcome = 'superseded'
        """
        self._connection.execute(query, (station_id, night, draw.id, draw.to_json(), reviewer, now_s))

    def list_audit_starts(self, station_id: str, night: str) -> list[AuditStart]:
        query = """
            SELECT draw, reviewer, created_s, outcome FROM audit_starts
            WHERE station = ? AND night = ? ORDER BY rowid
        """
        rows = self._connection.execute(query, (station_id, night))
        return [AuditStart(AuditDraw.from_json(draw), *columns) for draw, *columns in rows]

    # Delivery

    def list_pending_nights(self) -> dict[str, str]:
        """Return the earliest night with a waiting review or audit, by station."""
        query = """
            SELECT station, min(night) FROM (
                SELECT station, night FROM reviews WHERE outcome IS NULL
                UNION ALL SELECT station, night FROM audit_starts WHERE outcome IS NULL
            ) GROUP BY station
        """
        return dict(self._connection.execute(query))

    def list_pending_reviews(self, station_id: str, night: str, limit: int) -> list[OfficeReview]:
        query = """
            SELECT id, ref, label, expected FROM reviews
            WHERE station = ? AND night = ? AND outcome IS NULL ORDER BY number LIMIT ?
        """
        rows = self._connection.execute(query, (station_id, night, limit))
        return [
            OfficeReview(id=review_id, insect=ref, label=label, expected=expected)
            for review_id, ref, label, expected in rows
        ]

    def save_outcomes(self, station_id: str, outcomes: Mapping[str, ReviewOutcome], database_id: str) -> None:
        """A conflict has no database, so it is never sent again: later reviews were made in view of it."""
        query = "UPDATE reviews SET outcome = ?, database_id = ? WHERE station = ? AND id = ?"
        rows = [
            (outcome, None if outcome == "conflict" else database_id, station_id, review_id)
            for review_id, outcome in outcomes.items()
        ]
        self._connection.executemany(query, rows)

    def save_audit_outcome(
        self, station_id: str, night: str, draw_id: str, is_applied: bool, database_id: str
    ) -> None:
        query = "UPDATE audit_starts SET outcome = ?, database_id = ? WHERE (station, night, id) = (?, ?, ?)"
        outcome = "applied" if is_applied else "superseded"
        self._connection.execute(query, (outcome, database_id, station_id, night, draw_id))

    def list_replaced_databases(self) -> list[tuple[str, str]]:
        """Return each station, with its database's id, whose reviews were delivered to another database."""
        # Each extreme is one index lookup, however many reviews a station has.
        is_replaced = " OR ".join(
            f"(SELECT {extreme}(database_id) FROM {table} WHERE station = stations.station) != current"
            for table in _QUEUE_TABLES
            for extreme in ("min", "max")
        )
        # pydantic accepts NaN, on which SQLite before 3.42 would fail this query for every station.
        query = f"""
            SELECT station, iif(json_valid(health), json_extract(health, '$.database'), NULL) AS current
            FROM stations WHERE {is_replaced}
        """
        return self._connection.execute(query).fetchall()

    def requeue_reviews(self, station_id: str, database_id: str) -> None:
        """Queue again all that was delivered to a database other than `database_id`."""
        for table in _QUEUE_TABLES:
            query = f"""
                UPDATE {table} SET outcome = NULL, database_id = NULL WHERE station = ? AND database_id != ?
            """
            self._connection.execute(query, (station_id, database_id))

    def save_delivery_error(self, station_id: str, error: str | None) -> None:
        """Store why the station rejected its waiting reviews, or None once it has accepted some."""
        query = "UPDATE stations SET review_error = ?1 WHERE station = ?2 AND review_error IS NOT ?1"
        self._connection.execute(query, (error, station_id))

    def get_delivery_error(self, station_id: str) -> str | None:
        query = "SELECT review_error FROM stations WHERE station = ?"
        row = self._connection.execute(query, (station_id,)).fetchone()
        return row[0] if row else None
