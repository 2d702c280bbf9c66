"""The `corrections`, `crops`, `labels`, `audits` and `office_reviews` tables."""

import json
from collections.abc import Collection, Iterable, Mapping
from sqlite3 import Connection
from typing import NamedTuple

from trapd.core.intervals import ConfusionCounts
from trapd.core.records import (
    KEYS_PER_SWEEP,
    UNCERTAIN,
    WITHDRAWN,
    Annotation,
    AuditSample,
    Crop,
    LabelChange,
    LabeledObservation,
    NewLabel,
)
from trapd.mqtt.samples import ReviewOutcome
from trapd.station.db.checksums import verify_partition

# A rejected detection this close to another detection may be a duplicate box on a real insect.
DUPLICATE_DISTANCE_MM = 3
# An SQL condition on a row of `insects`.
HAS_NEIGHBOR = f"""EXISTS (
    SELECT 1 FROM insects AS near WHERE near.sweep = insects.sweep AND near.number != insects.number
    AND abs(near.x_mm - insects.x_mm) < {DUPLICATE_DISTANCE_MM}
    AND abs(near.z_mm - insects.z_mm) < {DUPLICATE_DISTANCE_MM}
    AND NOT (near.marked AND (
        SELECT label FROM corrections AS own WHERE own.sweep = near.sweep AND own.number = near.number
    ) IS '{WITHDRAWN}')
)"""
_KEY = f"sweep * {KEYS_PER_SWEEP} + corrections.number"
_SWEEP_NUMBER = "(SELECT number FROM sweeps WHERE id = ?)"
_NIGHT_SWEEPS = "(SELECT number FROM sweeps WHERE night = ?)"
_IN_NIGHT = f"sweep IN {_NIGHT_SWEEPS}"
_ORIGIN_SWEEP = f"origin / {KEYS_PER_SWEEP}"
# A withdrawn manual observation no longer overrides the annotation of its origin.
_OVERRIDES_ORIGIN = f"origin NOT NULL AND label IS NOT '{WITHDRAWN}'"


class StoredAudit(NamedTuple):
    id: str
    model_id: str
    sweep_count: int
    stratum_sizes: dict[str, int]
    # The predicted label of each sampled observation, by key.
    sample: dict[int, str]


class AuditResult(NamedTuple):
    model_id: str
    confusion: ConfusionCounts


def save_annotation(connection: Connection, annotation: Annotation) -> None:
    """Store an annotation. The prediction stays in `insects`, and an earlier crop is never replaced."""
    target = (annotation.sweep_id, annotation.observation_index)
    origin = annotation.origin or (None, None)
    query = f"""
        REPLACE INTO corrections (sweep, number, label, until_s, origin)
        VALUES ({_SWEEP_NUMBER}, ?, ?, ?, {_SWEEP_NUMBER} * {KEYS_PER_SWEEP} + ?)
    """
    connection.execute(query, (*target, annotation.label, annotation.last_seen_s, *origin))
    if annotation.crop:
        query = f"""
            INSERT OR IGNORE INTO crops (key, px_per_mm, jpeg)
            VALUES ({_SWEEP_NUMBER} * {KEYS_PER_SWEEP} + ?, ?, ?)
        """
        connection.execute(query, (*target, annotation.crop.px_per_mm, annotation.crop.jpeg))


def load_night_annotations(connection: Connection, night: str) -> dict[int, str | None]:
    """Return the annotated labels of the night's observations by key, in the order of submission."""
    query = f"""
        SELECT rowid, {_KEY}, label FROM corrections WHERE {_IN_NIGHT}
        UNION ALL
        SELECT rowid, origin, label FROM corrections
        WHERE {_OVERRIDES_ORIGIN} AND {_ORIGIN_SWEEP} IN {_NIGHT_SWEEPS}
    """
    return _select_latest_labels(connection.execute(query, (night, night)))


def load_annotations(connection: Connection, keys: Collection[int]) -> dict[int, str | None]:
    """Return the annotated label of each of `keys` that has one."""
    query = f"""
        SELECT corrections.rowid, value, label FROM json_each(:keys) JOIN corrections
        ON sweep = value / {KEYS_PER_SWEEP} AND number = value % {KEYS_PER_SWEEP}
        UNION ALL
        SELECT corrections.rowid, value, label FROM json_each(:keys) CROSS JOIN corrections ON origin = value
        WHERE {_OVERRIDES_ORIGIN}
    """
    return _select_latest_labels(connection.execute(query, {"keys": json.dumps(list(keys))}))


def _select_latest_labels(rows: Iterable[tuple[int, int, str | None]]) -> dict[int, str | None]:
    """Return each key's latest label from rows of (rowid, key, label), in rowid order."""
    labels: dict[int, str | None] = {}
    for _, key, label in sorted(rows):
        labels.pop(key, None)
        labels[key] = label
    return labels


def list_overriding_keys(connection: Connection, origin_key: int) -> list[int]:
    """Return the keys of the manual observations whose annotations apply to `origin_key`."""
    query = f"SELECT {_KEY} FROM corrections WHERE origin = ? AND {_OVERRIDES_ORIGIN}"
    return [key for (key,) in connection.execute(query, (origin_key,))]


def find_origin_night(connection: Connection, sweep_number: int, index: int) -> str | None:
    """Return the night of the origin of an observation's annotation, if that has one."""
    query = f"""
        SELECT night FROM corrections JOIN sweeps ON sweeps.number = {_ORIGIN_SWEEP}
        WHERE sweep = ? AND corrections.number = ?
    """
    row = connection.execute(query, (sweep_number, index)).fetchone()
    return row[0] if row else None


def list_nights_with_label(connection: Connection, label: str) -> set[str]:
    """Return the nights to which an annotation with `label` applies."""
    query = f"""
        SELECT DISTINCT night FROM corrections JOIN sweeps ON sweeps.number IN (sweep, {_ORIGIN_SWEEP})
        WHERE label = ?
    """
    return {night for (night,) in connection.execute(query, (label,))}


def count_annotations(connection: Connection) -> dict[str | None, int]:
    """Return the number of annotations for each label."""
    return dict(connection.execute("SELECT label, count(*) FROM corrections GROUP BY label"))


def list_reviewed_nights(connection: Connection) -> list[str]:
    query = "SELECT DISTINCT night FROM sweeps WHERE number IN (SELECT sweep FROM corrections) ORDER BY night"
    return [night for (night,) in connection.execute(query)]


def load_crop(connection: Connection, key: int) -> Crop | None:
    verify_partition(connection, "crops", key)
    row = connection.execute("SELECT jpeg, px_per_mm FROM crops WHERE key = ?", (key,)).fetchone()
    return Crop(*row) if row else None


def delete_crop(connection: Connection, key: int) -> None:
    connection.execute("DELETE FROM crops WHERE key = ?", (key,))


def list_examples(connection: Connection) -> list[LabeledObservation]:
    """Return the annotations that can be trained on, latest first.

    Each has a crop. Uncertain and withdrawn ones are excluded, and so are possible duplicate boxes.
    """
    query = f"""
        SELECT {_KEY}, corrections.label, sweeps.night,
            coalesce(json_extract(plan, '$.kind'), 'live') = 'live', x_mm, z_mm,
            started_s, max(coalesce(until_s, 0), started_s), sweeps.id
        FROM corrections JOIN insects USING (sweep, number) JOIN sweeps ON sweeps.number = sweep
        JOIN crops ON key = {_KEY} LEFT JOIN nights USING (night)
        WHERE coalesce(corrections.label NOT IN (?, ?), NOT {HAS_NEIGHBOR}) ORDER BY corrections.rowid DESC
    """
    return list(map(LabeledObservation._make, connection.execute(query, (UNCERTAIN, WITHDRAWN))))


def save_review_outcomes(connection: Connection, outcomes: Mapping[str, str]) -> None:
    connection.executemany(
        "INSERT OR IGNORE INTO office_reviews (id, outcome) VALUES (?, ?)", outcomes.items()
    )


def load_review_outcomes(connection: Connection, review_ids: Collection[str]) -> dict[str, ReviewOutcome]:
    """Return the outcome of each of the office's reviews that is settled."""
    for review_id in review_ids:
        verify_partition(connection, "office_reviews", review_id)
    query = "SELECT id, outcome FROM office_reviews WHERE id IN (SELECT value FROM json_each(?))"
    return dict(connection.execute(query, (json.dumps(list(review_ids)),)))


def insert_label(connection: Connection, label: NewLabel) -> None:
    query = 'INSERT OR IGNORE INTO labels (name, "group") VALUES (?, ?)'
    connection.execute(query, (label.name, label.group))


def apply_label_change(connection: Connection, change: LabelChange) -> None:
    """Update or delete a site label, and relabel its annotations. Their order is preserved."""
    connection.execute("UPDATE corrections SET label = ? WHERE label = ?", (change.new_name, change.name))
    if change.new_group is None:
        connection.execute("DELETE FROM labels WHERE name = ?", (change.name,))
    else:
        query = 'UPDATE labels SET name = ?, "group" = ? WHERE name = ?'
        connection.execute(query, (change.new_name, change.new_group, change.name))


def load_site_labels(connection: Connection) -> dict[str, str]:
    """Return the labels that technicians added, each mapped to its group."""
    return dict(connection.execute('SELECT name, "group" FROM labels ORDER BY rowid'))


def save_audit(connection: Connection, audit: AuditSample, night: str) -> None:
    """Store an audit. It replaces the night's earlier audit, with which it shares insects."""
    connection.execute(f"DELETE FROM audits WHERE {_IN_NIGHT}", (night,))
    sweep_numbers = dict(connection.execute("SELECT id, number FROM sweeps WHERE night = ?", (night,)))
    sample = [
        (sweep_numbers[item.sweep_id] * KEYS_PER_SWEEP + item.observation_index, item.predicted_label)
        for item in audit.items
        if item.sweep_id in sweep_numbers
    ]
    query = f"""
        REPLACE INTO audits (id, sweep, model, sweeps, strata, drawn) VALUES (?, {_SWEEP_NUMBER}, ?, ?, ?, ?)
    """
    connection.execute(
        query,
        (
            audit.id,
            audit.items[0].sweep_id,
            audit.model_id,
            audit.sweep_count,
            json.dumps(audit.stratum_sizes),
            json.dumps(sample),
        ),
    )


def invalidate_audit(connection: Connection, audit_id: str) -> None:
    """Make the audit permanently stale, by dissociating it from every model."""
    connection.execute("UPDATE audits SET model = '', confusion = NULL WHERE id = ?", (audit_id,))


def load_audit(connection: Connection, night: str) -> StoredAudit | None:
    query = f"SELECT id, model, sweeps, strata, drawn FROM audits WHERE {_IN_NIGHT} ORDER BY rowid DESC"
    row = connection.execute(query, (night,)).fetchone()
    if not row:
        return None
    audit_id, model_id, sweep_count, stratum_sizes, sample = row
    return StoredAudit(audit_id, model_id, sweep_count, json.loads(stratum_sizes), dict(json.loads(sample)))


def load_audited_keys(connection: Connection) -> set[int]:
    """Return the keys that were sampled by any complete audit."""
    rows = connection.execute("SELECT drawn FROM audits WHERE confusion NOT NULL")
    return {key for (sample,) in rows for key, _ in json.loads(sample)}


def save_audit_result(connection: Connection, audit_id: str, confusion: ConfusionCounts | None) -> None:
    text = json.dumps(confusion) if confusion else None
    connection.execute("UPDATE audits SET confusion = ? WHERE id = ?", (text, audit_id))


def list_audit_results(connection: Connection) -> list[AuditResult]:
    """Return the result of each complete audit."""
    rows = connection.execute("SELECT model, confusion FROM audits WHERE confusion NOT NULL ORDER BY rowid")
    return [AuditResult(model_id, json.loads(confusion)) for model_id, confusion in rows]
