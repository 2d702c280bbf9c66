"""The nights' samples: their parts, summaries, plates and crops, and the requests for more."""

import json
import sqlite3
from collections.abc import Mapping
from datetime import date
from typing import NamedTuple
from uuid import uuid4

from trapd.core.crop_layout import CropLayout
from trapd.mqtt.samples import NightSample, PlateInfo, SampleMessage, SampleSummary

# The size of an insect's row and index entries, without its crop.
_INSECT_ROW_BYTES = 250
_IS_REVIEWED = """EXISTS (
    SELECT 1 FROM reviews WHERE (reviews.station, reviews.ref) = (sample_insects.station, sample_insects.ref)
)"""
_SELECT_REQUESTS = "SELECT night, id, crop_count, label, accepted_count, error FROM sample_requests"


class StoredSample(NamedTuple):
    summary: SampleSummary
    received_s: float
    # None if there is no image of the plate.
    plate_info: PlateInfo | None


class StoredInsect(NamedTuple):
    ref: str
    night: str
    model_label: str
    confidence: float
    is_counted: bool
    # As the station last reported it.
    annotation: str | None
    has_crop: bool
    layout: CropLayout


class StoredRequest(NamedTuple):
    night: str
    id: str
    crop_count: int
    label: str
    # How often the station has accepted it.
    accepted_count: int
    # Why it failed. A failed request is not sent again.
    error: str | None


class SampleRepository:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection

    def add_part(self, part: SampleMessage) -> str | None:
        """Store `part`. If it completes its sample, delete the parts and return their joined text."""
        # A station sends one sample at a time, so any other was abandoned.
        query = "DELETE FROM sample_parts WHERE station = ? AND (sample < ? OR sample > ? OR part >= ?)"
        self._connection.execute(query, (part.station, part.sample_id, part.sample_id, part.part_count))
        query = "REPLACE INTO sample_parts (station, sample, part, text) VALUES (?, ?, ?, ?)"
        self._connection.execute(query, (part.station, part.sample_id, part.part_index, part.text))
        query = "SELECT count(*) FROM sample_parts WHERE station = ?"
        if self._connection.execute(query, (part.station,)).fetchone()[0] < part.part_count:
            return None
        query = "SELECT text FROM sample_parts WHERE station = ? ORDER BY part"
        text = "".join(text for (text,) in self._connection.execute(query, (part.station,)))
        self._connection.execute("DELETE FROM sample_parts WHERE station = ?", (part.station,))
        return text

    def save_sample(self, station_id: str, night: str, sample: NightSample, now_s: float) -> None:
        """Store `sample`. The images that it omits, and the insects that were reviewed here, are kept."""
        self._delete_insects(station_id, night, [insect.ref for insect in sample.insects])
        self._save_insects(station_id, night, sample)
        query = """
            INSERT INTO samples (station, night, revision, received_s, size_bytes, summary, plate_info, plate)
            VALUES (:station, :night, :revision, :now_s, 0, :summary, :plate_info, :plate)
            ON CONFLICT DO UPDATE SET revision = :revision, received_s = :now_s, summary = :summary,
                plate_info = coalesce(:plate_info, plate_info), plate = coalesce(:plate, plate)
        """
        has_plate = sample.plate and sample.plate_info
        values = {
            "station": station_id,
            "night": night,
            "revision": sample.summary.revision,
            "now_s": now_s,
            "summary": sample.summary.to_json(),
            "plate_info": sample.plate_info.to_json() if has_plate and sample.plate_info else None,
            "plate": sample.plate.jpeg if has_plate and sample.plate else None,
        }
        self._connection.execute(query, values)
        query = f"""
            UPDATE samples SET size_bytes = length(summary) + coalesce(length(plate), 0) + (
                SELECT total({_INSECT_ROW_BYTES} + coalesce(length(jpeg), 0)) FROM sample_insects
                WHERE station = :station AND night = :night
            ) WHERE station = :station AND night = :night
        """
        self._connection.execute(query, values)
        query = "DELETE FROM sample_requests WHERE station = ? AND night = ? AND (id = ? OR error NOT NULL)"
        self._connection.execute(query, (station_id, night, sample.request_id))

    def evict_samples(self, max_bytes: int) -> None:
        """Delete samples until the rest fit, each time the oldest of the station that has the most bytes.

        So no station can displace the others' samples. The crops that were reviewed here are kept.
        """
        query = "SELECT station, sum(size_bytes) FROM samples GROUP BY station"
        sizes: dict[str, int] = dict(self._connection.execute(query))
        while sum(sizes.values()) > max_bytes:
            station_id = max(sizes, key=sizes.__getitem__)
            query = "SELECT night, size_bytes FROM samples WHERE station = ? ORDER BY received_s, night"
            night, size_bytes = self._connection.execute(f"{query} LIMIT 1", (station_id,)).fetchone()
            for table in ("samples", "sample_requests"):
                query = f"DELETE FROM {table} WHERE station = ? AND night = ?"
                self._connection.execute(query, (station_id, night))
            self._delete_insects(station_id, night, kept_refs=[])
            sizes[station_id] -= size_bytes

    def get_sample(self, station_id: str, night: str) -> StoredSample | None:
        query = "SELECT summary, received_s, plate_info FROM samples WHERE station = ? AND night = ?"
        row = self._connection.execute(query, (station_id, night)).fetchone()
        if not row:
            return None
        summary, received_s, plate_info = row
        return StoredSample(
            SampleSummary.from_json(summary), received_s, plate_info and PlateInfo.from_json(plate_info)
        )

    def get_latest_night(self, station_id: str) -> str | None:
        query = "SELECT max(night) FROM samples WHERE station = ?"
        night: str | None = self._connection.execute(query, (station_id,)).fetchone()[0]
        return night

    def get_plate_jpeg(self, station_id: str, night: str) -> bytes | None:
        query = "SELECT plate FROM samples WHERE station = ? AND night = ?"
        row = self._connection.execute(query, (station_id, night)).fetchone()
        return row[0] if row else None

    def get_crop_jpeg(self, station_id: str, ref: str) -> bytes | None:
        query = "SELECT jpeg FROM sample_insects WHERE station = ? AND ref = ?"
        row = self._connection.execute(query, (station_id, ref)).fetchone()
        return row[0] if row else None

    def list_insects(self, station_id: str, night: str) -> list[StoredInsect]:
        """Return first the counted insects, and each part by ascending confidence."""
        return self._fetch_insects("night = ? ORDER BY NOT counted, confidence, ref", station_id, night)

    def get_insect(self, station_id: str, ref: str) -> StoredInsect | None:
        return next(iter(self._fetch_insects("ref = ?", station_id, ref)), None)

    def save_annotations(
        self, station_id: str, annotations: Mapping[str, str | None], database_id: str, journal_position: int
    ) -> None:
        """Store the annotations that the station reported at `journal_position`."""
        query = """
            UPDATE sample_insects SET annotation = ?, database_id = ?, position = ?
            WHERE station = ? AND ref = ?
        """
        rows = [(label, database_id, journal_position, station_id, ref) for ref, label in annotations.items()]
        self._connection.executemany(query, rows)

    # Requests

    def add_request(self, station_id: str, night: str, crop_count: int = 0, label: str = "") -> None:
        """Queue a request for the night's sample. It replaces a failed one, or one for fewer crops."""
        query = """
            INSERT INTO sample_requests (station, night, id, crop_count, label) VALUES (?, ?, ?, ?, ?)
            ON CONFLICT DO UPDATE SET (id, crop_count, label, accepted_count, retry_s, error)
                = (excluded.id, excluded.crop_count, excluded.label, 0, 0, NULL)
            WHERE error NOT NULL OR excluded.crop_count > crop_count
        """
        self._connection.execute(query, (station_id, night, uuid4().hex, crop_count, label))

    def list_outdated_samples(self, first_night: date, reviewed_before_s: float) -> list[tuple[str, str]]:
        """Return the station and night of each sample whose night was revised, and is not being reviewed.

        Of the nights before `first_night`, only those that were reviewed here are returned.
        """
        # The subquery refers to `nights`, so that it runs only for the rows whose revisions differ.
        query = """
            SELECT station, night FROM samples INDEXED BY sample_revisions
            CROSS JOIN nights USING (station, night)
            WHERE status != 'running' AND nights.revision NOT IN (samples.revision, requested_revision)
            AND (
                SELECT coalesce(max(created_s) < :before_s AND count(*) = count(outcome),
                    samples.night >= :first)
                FROM reviews WHERE (reviews.station, reviews.night) = (nights.station, nights.night)
            )
        """
        values = {"first": first_night.isoformat(), "before_s": reviewed_before_s}
        return self._connection.execute(query, values).fetchall()

    def request_update(self, station_id: str, night: str) -> None:
        """Request the night's sample, and record the night's revision, so that it is requested only once."""
        self.add_request(station_id, night)
        query = """
            UPDATE samples SET requested_revision = coalesce(
                (SELECT revision FROM nights WHERE station = :station AND night = :night), -1
            ) WHERE station = :station AND night = :night
        """
        self._connection.execute(query, {"station": station_id, "night": night})

    def get_request(self, station_id: str, night: str) -> StoredRequest | None:
        query = f"{_SELECT_REQUESTS} WHERE station = ? AND night = ?"
        row = self._connection.execute(query, (station_id, night)).fetchone()
        return StoredRequest(*row) if row else None

    def find_due_request(self, station_id: str, now_s: float) -> StoredRequest | None:
        """Return the station's next request, unless it is still sending the sample of another."""
        query = f"{_SELECT_REQUESTS} WHERE station = ? AND error IS NULL AND retry_s <= ? AND NOT EXISTS"
        query += " (SELECT 1 FROM sample_requests WHERE station = ? AND error IS NULL AND retry_s > ?)"
        query += " ORDER BY crop_count DESC, night DESC"
        row = self._connection.execute(query, (station_id, now_s, station_id, now_s)).fetchone()
        return StoredRequest(*row) if row else None

    def list_requested_stations(self) -> list[str]:
        query = "SELECT DISTINCT station FROM sample_requests WHERE error IS NULL"
        return [station_id for (station_id,) in self._connection.execute(query)]

    def mark_request_accepted(self, station_id: str, request_id: str, retry_s: float) -> None:
        query = """
            UPDATE sample_requests SET accepted_count = accepted_count + 1, retry_s = ?
            WHERE station = ? AND id = ?
        """
        self._connection.execute(query, (retry_s, station_id, request_id))

    def mark_request_failed(self, station_id: str, request_id: str, error: str) -> None:
        query = "UPDATE sample_requests SET error = ? WHERE station = ? AND id = ?"
        self._connection.execute(query, (error, station_id, request_id))

    def _save_insects(self, station_id: str, night: str, sample: NightSample) -> None:
        # A reply to a later review can overtake the sample, since they use different connections.
        is_outdated = "database_id = :database_id AND position > :position"
        query = f"""
            INSERT INTO sample_insects (
                station, ref, night, model_label, confidence, counted, annotation, database_id, position,
                side_mm, width_mm, height_mm, px_per_mm, jpeg
            ) VALUES (
                :station, :ref, :night, :model_label, :confidence, :counted, :annotation, :database_id,
                :position, :side_mm, :width_mm, :height_mm, :px_per_mm, :jpeg
            ) ON CONFLICT DO UPDATE SET
                night = :night, model_label = :model_label, confidence = :confidence, counted = :counted,
                annotation = iif({is_outdated}, annotation, :annotation),
                position = iif({is_outdated}, position, :position), database_id = :database_id,
                px_per_mm = coalesce(px_per_mm, :px_per_mm), jpeg = coalesce(jpeg, :jpeg)
        """
        rows = [
            {
                "station": station_id,
                "ref": insect.ref,
                "night": night,
                "model_label": insect.model_label,
                "confidence": insect.confidence,
                "counted": insect.is_counted,
                "annotation": insect.annotation,
                "database_id": sample.summary.database_id,
                "position": sample.summary.journal_position,
                "side_mm": insect.crop_side_mm,
                "width_mm": insect.box_mm[0],
                "height_mm": insect.box_mm[1],
                "px_per_mm": insect.crop and insect.crop.px_per_mm,
                "jpeg": insect.crop and insect.crop.jpeg,
            }
            for insect in sample.insects
        ]
        self._connection.executemany(query, rows)

    def _delete_insects(self, station_id: str, night: str, kept_refs: list[str]) -> None:
        query = f"""
            DELETE FROM sample_insects WHERE station = ? AND night = ?
            AND ref NOT IN (SELECT value FROM json_each(?)) AND NOT {_IS_REVIEWED}
        """
        self._connection.execute(query, (station_id, night, json.dumps(kept_refs)))

    def _fetch_insects(self, condition: str, station_id: str, value: str) -> list[StoredInsect]:
        query = f"""
            SELECT ref, night, model_label, confidence, counted, annotation, px_per_mm NOT NULL,
                side_mm, width_mm, height_mm
            FROM sample_insects WHERE station = ? AND {condition}
        """
        rows = self._connection.execute(query, (station_id, value))
        return [
            StoredInsect._make((*columns, CropLayout(side_mm, (width_mm, height_mm))))
            for *columns, side_mm, width_mm, height_mm in rows
        ]
