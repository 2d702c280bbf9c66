"""The queries behind the batches of reviews that the office requests."""

from sqlite3 import Connection
from typing import NamedTuple

from trapd.core.records import KEYS_PER_SWEEP
from trapd.mqtt.review_batches import compute_digest
from trapd.station.db import state
from trapd.station.db.reviews import HAS_NEIGHBOR


class StoredAnnotation(NamedTuple):
    sweep_number: int
    sweep_id: str
    observation_index: int
    night: str
    seen_s: float
    label: str | None
    # For a manual observation of an insect that was observed before: its first observation's key.
    origin_key: int | None
    # None for a manual observation.
    model_label: str | None
    x_mm: float
    z_mm: float
    width_px: int
    height_px: int
    # 1 for a rejected detection that is close to another one, else 0.
    is_duplicate_box: int

    @property
    def key(self) -> int:
        return self.sweep_number * KEYS_PER_SWEEP + self.observation_index


def list_annotations(connection: Connection) -> list[StoredAnnotation]:
    """Return every annotation, the withdrawn ones included, in the order of submission."""
    query = f"""
        SELECT sweep, sweeps.id, corrections.number, night, started_s, corrections.label, origin,
            iif(marked, NULL, insects.label), x_mm, z_mm,
            coalesce(right_px - left_px, 0), coalesce(bottom_px - top_px, 0),
            CASE WHEN corrections.label IS NULL THEN {HAS_NEIGHBOR} ELSE 0 END
        FROM corrections JOIN insects USING (sweep, number) JOIN sweeps ON sweeps.number = sweep
        ORDER BY corrections.rowid
    """
    return list(map(StoredAnnotation._make, connection.execute(query)))


def compute_review_digest(connection: Connection) -> str | None:
    """Return a digest that changes with any review, or None if there is none. It takes constant time."""
    query = """
        SELECT table_name, total FROM checksums WHERE table_name IN ('audits', 'corrections', 'labels')
        ORDER BY table_name
    """
    checksums = dict(connection.execute(query))
    if "corrections" not in checksums:
        return None
    # A corrected clock moves reviews to other nights, so the digest also changes after each night.
    last_night = state.load_last_ended_night(connection)
    return compute_digest(f"{state.load_database_identity(connection).id} {last_night} {checksums}")
