"""The pool: every station's reviews, whether made at the office or at the station, and their audits."""

import json
import sqlite3
from collections.abc import Iterable
from typing import NamedTuple

from trapd.core.records import UNCERTAIN, WITHDRAWN, Crop
from trapd.mqtt.review_batches import StationAudit
from trapd.office.db.reviews import OVERRIDES_STATION

# A review that waits for its station comes first, then the later of the station's receipt and its batch.
_WITH_CURRENT = f"""
    WITH latest AS (SELECT station, ref, label, outcome, max(number) FROM reviews GROUP BY station, ref),
    current AS (
        SELECT station, ref, coalesce(pooled.night, sampled.night) AS night,
            CASE WHEN latest.ref IS NULL THEN pooled.annotation
                WHEN {OVERRIDES_STATION} THEN latest.label
                WHEN pooled.ref IS NULL
                    OR (sampled.database_id = source.database_id AND sampled.position > source.position)
                THEN sampled.annotation
                ELSE pooled.annotation END AS label,
            coalesce(pooled.model_label, sampled.model_label) AS model_label,
            seen_s,
            coalesce(duplicate, 0) AS duplicate,
            coalesce(pooled.width_mm, sampled.width_mm) AS width_mm,
            coalesce(pooled.height_mm, sampled.height_mm) AS height_mm,
            sampled.px_per_mm NOT NULL AS has_sample_crop
        FROM (SELECT station, ref FROM pool_insects UNION SELECT station, ref FROM latest)
        LEFT JOIN latest USING (station, ref)
        LEFT JOIN pool_insects AS pooled USING (station, ref)
        LEFT JOIN sample_insects AS sampled USING (station, ref)
        LEFT JOIN pool_stations AS source USING (station)
    )
"""


class PooledReview(NamedTuple):
    station_id: str
    night: str
    # "SWEEP:INDEX".
    ref: str
    # None for a false positive.
    label: str | None
    # None for an insect that a technician added.
    model_label: str | None
    # When its sweep started. None until the station has reported the review.
    seen_s: float | None
    # A false positive that is close to another detection. It may show a real insect, so it is not trained on.
    is_duplicate_box: bool
    # The width and height of the insect's box, which is at the center of the square crop.
    box_mm: tuple[float, float]


class PooledAudit(NamedTuple):
    station_id: str
    night: str
    draw: StationAudit


class PoolRepository:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection

    def list_reviews(self) -> list[PooledReview]:
        """Return each insect that has a crop and a definite current label, by night and station."""
        query = f"""
            {_WITH_CURRENT}
            SELECT station, night, ref, label, model_label, seen_s, duplicate AND label IS NULL,
                width_mm, height_mm
            FROM current WHERE coalesce(label NOT IN (?, ?), TRUE) AND (has_sample_crop OR EXISTS (
                SELECT 1 FROM pool_crops WHERE (station, ref) = (current.station, current.ref)
            )) ORDER BY night, station, ref
        """
        rows = self._connection.execute(query, (UNCERTAIN, WITHDRAWN))
        return [
            PooledReview._make((*columns, bool(is_duplicate), (width_mm, height_mm)))
            for *columns, is_duplicate, width_mm, height_mm in rows
        ]

    def load_annotations(self) -> dict[tuple[str, str], str | None]:
        """Return each current annotation, the uncertain ones included, by station and insect."""
        query = f"{_WITH_CURRENT} SELECT station, ref, label FROM current WHERE label IS NOT ?"
        rows = self._connection.execute(query, (WITHDRAWN,))
        return {(station_id, ref): label for station_id, ref, label in rows}

    def load_crop(self, station_id: str, ref: str) -> Crop | None:
        query = """
            SELECT jpeg, px_per_mm FROM pool_crops WHERE station = ?1 AND ref = ?2
            UNION ALL
            SELECT jpeg, px_per_mm FROM sample_insects WHERE station = ?1 AND ref = ?2 AND px_per_mm NOT NULL
            LIMIT 1
        """
        row = self._connection.execute(query, (station_id, ref)).fetchone()
        return Crop(*row) if row else None

    def load_label_groups(self) -> dict[str, str]:
        """Return the group of each label that a station has reported. The first station wins a conflict."""
        groups: dict[str, str] = {}
        for (text,) in self._connection.execute("SELECT label_groups FROM pool_stations ORDER BY station"):
            groups = json.loads(text) | groups
        return groups

    def list_audits(self) -> list[PooledAudit]:
        """Return one audit for each station, night and model: the station's, or else the office's latest."""
        query = """
            SELECT station, night, draw FROM (
                SELECT station, night, draw, rowid AS priority FROM audit_starts
                WHERE outcome IS NOT 'superseded'
                UNION ALL SELECT station, night, draw, NULL FROM pool_audits
            ) ORDER BY night, station, priority IS NULL, priority
        """
        audits = {}
        for station_id, night, text in self._connection.execute(query):
            draw = StationAudit.from_json(text)
            audits[station_id, night, draw.model] = PooledAudit(station_id, night, draw)
        return list(audits.values())

    def list_unreviewed_insects(self, limit: int) -> list[tuple[str, str]]:
        """Return the station and ref of unreviewed insects with a crop, the latest samples first."""
        query = """
            SELECT station, ref FROM (
                SELECT station, night, row_number() OVER (PARTITION BY station ORDER BY night DESC) AS age
                FROM samples INDEXED BY sample_revisions ORDER BY age, night DESC LIMIT :limit
            ) CROSS JOIN sample_insects AS sampled USING (station, night)
            WHERE px_per_mm NOT NULL AND annotation = :withdrawn AND NOT EXISTS (
                SELECT 1 FROM reviews WHERE (station, ref) = (sampled.station, sampled.ref)
            ) AND NOT EXISTS (
                SELECT 1 FROM pool_insects AS pooled
                WHERE (station, ref) = (sampled.station, sampled.ref) AND pooled.annotation IS NOT :withdrawn
            ) LIMIT :limit
        """
        return self._connection.execute(query, {"limit": limit, "withdrawn": WITHDRAWN}).fetchall()

    def compute_version(self) -> tuple[object, ...]:
        """Return a value that changes when a review, a batch or a sample arrives."""
        query = """
            SELECT (SELECT max(number) FROM reviews), (SELECT count(*) FROM pool_crops),
                (SELECT group_concat(review_digest) FROM pool_stations),
                (SELECT total(size_bytes) FROM samples INDEXED BY sample_revisions)
        """
        return tuple(self._connection.execute(query).fetchone())

    def mark_training_nights(self, station_nights: Iterable[tuple[str, str]]) -> None:
        """Record that these pairs of station and night were exported for training."""
        self._connection.executemany("INSERT OR IGNORE INTO training_nights VALUES (?, ?)", station_nights)

    def load_training_nights(self) -> set[tuple[str, str]]:
        return set(self._connection.execute("SELECT station, night FROM training_nights"))
