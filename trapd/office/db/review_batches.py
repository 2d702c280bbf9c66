"""Stores the stations' batches of reviews, and finds what is still missing.

Nothing is deleted for being absent from a batch, so a station's reviews outlive its disk.
"""

import json
import sqlite3

from trapd.core.records import UNCERTAIN, WITHDRAWN
from trapd.mqtt.review_batches import BatchPage, ReviewBatch, StationReview
from trapd.mqtt.samples import SampleImage

_IS_INSECT = "station = :station AND ref = :ref"


class BatchRepository:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection

    def save_batch(self, station_id: str, batch: ReviewBatch) -> None:
        for page in batch.pages:
            self._save_page(station_id, page)
        for ref, crop in batch.crops.items():
            self._save_crop(station_id, ref, crop)
        # A batch may answer an earlier request, and so omit a page that was replaced here since.
        stored_digests = {*self.list_page_digests(station_id), *(page.digest for page in batch.pages)}
        page_digests = [digest for digest in batch.page_digests if digest in stored_digests]
        query = """
            INSERT INTO pool_stations (station, page_digests, label_groups) VALUES (?1, ?2, ?3)
            ON CONFLICT DO UPDATE SET page_digests = ?2, label_groups = ?3, review_digest = NULL
        """
        values = (station_id, json.dumps(page_digests), json.dumps(batch.label_groups))
        self._connection.execute(query, values)
        if batch.review_digest and page_digests == batch.page_digests:
            query = """
                UPDATE pool_stations SET review_digest = ?, database_id = ?, position = ? WHERE station = ?
            """
            self._connection.execute(
                query, (batch.review_digest, batch.database_id, batch.journal_position, station_id)
            )

    def list_outdated_stations(self) -> list[str]:
        """Return the stations that have reviews, or crops of reviews, that the office lacks."""
        query = """
            SELECT station FROM (
                SELECT station,
                    iif(json_valid(health), json_extract(health, '$.review_digest'), NULL) AS current
                FROM stations
            ) LEFT JOIN pool_stations USING (station) WHERE current != coalesce(review_digest, '')
            UNION SELECT station FROM pool_insects WHERE needs_crop
        """
        return [station_id for (station_id,) in self._connection.execute(query)]

    def list_page_digests(self, station_id: str) -> list[str]:
        query = "SELECT page_digests FROM pool_stations WHERE station = ?"
        row = self._connection.execute(query, (station_id,)).fetchone()
        return json.loads(row[0]) if row else []

    def list_missing_crops(self, station_id: str, limit: int) -> list[str]:
        """Return the insects whose crops are still to be requested, the latest first."""
        query = "SELECT ref FROM pool_insects WHERE station = ? AND needs_crop ORDER BY night DESC LIMIT ?"
        return [ref for (ref,) in self._connection.execute(query, (station_id, limit))]

    def _save_page(self, station_id: str, page: BatchPage) -> None:
        night = page.night.isoformat()
        for review in page.reviews:
            self._save_review(station_id, night, review)
        if page.audit:
            # A corrected clock may have moved the audit from another night.
            draw = page.audit.to_json()
            self._connection.execute(
                "DELETE FROM pool_audits WHERE station = ? AND draw = ?", (station_id, draw)
            )
            query = "REPLACE INTO pool_audits (station, night, model, draw) VALUES (?, ?, ?, ?)"
            self._connection.execute(query, (station_id, night, page.audit.model, draw))

    def _save_review(self, station_id: str, night: str, review: StationReview) -> None:
        is_definite = review.annotation not in (UNCERTAIN, WITHDRAWN)
        values = {
            "station": station_id,
            "ref": review.ref,
            "night": night,
            "annotation": review.annotation,
            "model_label": review.model_label,
            "seen_s": review.seen_s,
            "x_mm": review.position_mm[0],
            "z_mm": review.position_mm[1],
            "width_mm": review.box_mm[0],
            "height_mm": review.box_mm[1],
            "duplicate": review.is_duplicate_box,
            "is_definite": is_definite,
        }
        # After a restore, a manual observation's index may belong to another insect.
        query = f"""
            DELETE FROM pool_crops WHERE {_IS_INSECT} AND NOT (:is_definite AND EXISTS (
                SELECT 1 FROM pool_insects WHERE {_IS_INSECT} AND x_mm = :x_mm AND z_mm = :z_mm
            ))
        """
        self._connection.execute(query, values)
        query = f"""
            INSERT OR IGNORE INTO pool_crops SELECT station, ref, px_per_mm, jpeg FROM sample_insects
            WHERE {_IS_INSECT} AND :is_definite AND px_per_mm NOT NULL
        """
        self._connection.execute(query, values)
        query = f"""
            REPLACE INTO pool_insects VALUES (
                :station, :ref, :night, :annotation, :model_label, :seen_s, :x_mm, :z_mm,
                :width_mm, :height_mm, :duplicate,
                :is_definite AND NOT EXISTS (SELECT 1 FROM pool_crops WHERE {_IS_INSECT})
            )
        """
        self._connection.execute(query, values)

    def _save_crop(self, station_id: str, ref: str, crop: SampleImage | None) -> None:
        """Store `crop` if it was missing. With None, it is not requested again until its page changes."""
        query = "UPDATE pool_insects SET needs_crop = 0 WHERE station = ? AND ref = ? AND needs_crop"
        if self._connection.execute(query, (station_id, ref)).rowcount and crop:
            query = "REPLACE INTO pool_crops (station, ref, px_per_mm, jpeg) VALUES (?, ?, ?, ?)"
            self._connection.execute(query, (station_id, ref, crop.px_per_mm, crop.jpeg))
