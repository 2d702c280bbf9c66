"""The `sweeps`, `insects`, `frames` and `models` tables."""

import json
from collections.abc import Iterator, Sequence
from functools import lru_cache
from sqlite3 import Connection, Row
from typing import NamedTuple

from trapd.core.faults import Fault
from trapd.core.geometry import Geometry
from trapd.core.records import (
    NO_BOOT_ID,
    UNCERTAIN,
    WITHDRAWN,
    FrameRecord,
    ModelMetadata,
    Observation,
    Prediction,
    SweepRecord,
    SweepRun,
)
from trapd.station.db.checksums import verify_partition
from trapd.station.db.nights import UNDATED_PREFIX
from trapd.station.db.serialization import (
    decode_fault_code,
    decode_geometry,
    decode_model,
    decode_observation,
    dump_json,
    encode_geometry,
    encode_model,
    encode_observation,
)

_INSERT_OBSERVATION = """
    INSERT OR IGNORE INTO insects
        (sweep, number, x_mm, z_mm, label, score, frame, left_px, top_px, right_px, bottom_px, marked)
    VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)
"""
# A manual observation has the label of its annotation, which is WITHDRAWN after a withdrawal.
_MANUAL_LABEL = f"""
    SELECT nullif(label, '{UNCERTAIN}') FROM corrections
    WHERE corrections.sweep = insects.sweep AND corrections.number = insects.number
"""
_SELECT_OBSERVATIONS = f"""
    SELECT x_mm, z_mm, coalesce(CASE WHEN marked THEN ({_MANUAL_LABEL}) ELSE recounted_label END, label),
        coalesce(recounted_score, score), frame, left_px, top_px, right_px, bottom_px, marked
    FROM insects
"""
_SELECT_REFS = "SELECT number, id, night, obscured, edition FROM sweeps"
_SELECT_TIMINGS = "SELECT id, night, boot_id, started_uptime_s, started_s FROM sweeps"


class SweepRef(NamedTuple):
    """Identifies one state of a stored sweep: while this is unchanged, so are the sweep's observations."""

    number: int
    id: str
    night: str
    is_obscured: bool
    version: int


class SweepTiming(NamedTuple):
    id: str
    night: str
    boot_id: str
    started_uptime_s: float
    started_s: float


class SweepListing(NamedTuple):
    id: str
    started_s: float
    stops_planned: int
    stops_observed: int
    cause_code: str | None
    insect_count: int


class SweepFrames(NamedTuple):
    sweep_id: str
    started_s: float
    frames: list[FrameRecord]


def insert_sweep(connection: Connection, sweep: SweepRecord, night: str) -> None:
    """Store a sweep with its model, observations and frames."""
    run = sweep.run
    row = {
        "id": sweep.id,
        "night": night,
        "started_s": run.started_s,
        "clock": run.clock_source,
        "boot_id": run.boot_id,
        "started_uptime_s": run.started_uptime_s,
        "duration_s": run.duration_s,
        "stops_planned": sweep.stops_planned,
        "stops_observed": sweep.stops_observed,
        "imaged_share": sweep.coverage,
        "cause_code": run.fault.code.value if run.fault else None,
        "cause_text": run.fault.text if run.fault else None,
        "model": sweep.model.id,
        "runtime": sweep.runtime,
        "lamp_s": run.lamp_s,
        "rain_s": run.rain_s,
        "piled_up": sweep.is_occluded,
        "obscured": sweep.is_obscured,
        "geometry": dump_json(encode_geometry(sweep.geometry)),
    }
    placeholders = ", ".join(f":{column}" for column in row)
    query = f"INSERT INTO sweeps ({', '.join(row)}) VALUES ({placeholders})"
    sweep_number = connection.execute(query, row).lastrowid
    insert_model(connection, sweep.model)
    connection.executemany(
        _INSERT_OBSERVATION,
        (
            (sweep_number, index, *encode_observation(observation))
            for index, observation in enumerate(sweep.observations)
        ),
    )
    connection.executemany(
        "INSERT INTO frames (sweep_id, number, x_mm, z_mm, picture) VALUES (?, ?, ?, ?, ?)",
        (
            (sweep.id, index, frame.x_mm, frame.z_mm, frame.image_path)
            for index, frame in enumerate(sweep.frames)
        ),
    )


def load_sweep(connection: Connection, sweep_number: int) -> SweepRecord:
    """Return a sweep without its frames. After a recount, it has that model and its predictions."""
    verify_partition(connection, "insects", sweep_number)
    cursor = connection.cursor()
    cursor.row_factory = Row
    query = """
        SELECT sweeps.*, facts FROM sweeps JOIN models ON models.id = coalesce(recounted_by, model)
        WHERE number = ?
    """
    row = cursor.execute(query, (sweep_number,)).fetchone()
    fault = Fault(decode_fault_code(row["cause_code"]), row["cause_text"]) if row["cause_code"] else None
    run = SweepRun(
        boot_id=row["boot_id"],
        started_uptime_s=row["started_uptime_s"],
        started_s=row["started_s"],
        clock_source=row["clock"],
        duration_s=row["duration_s"],
        fault=fault,
        lamp_s=row["lamp_s"],
        rain_s=row["rain_s"],
    )
    query = f"{_SELECT_OBSERVATIONS} WHERE sweep = ? ORDER BY number"
    return SweepRecord(
        id=row["id"],
        run=run,
        stops_planned=row["stops_planned"],
        stops_observed=row["stops_observed"],
        coverage=row["imaged_share"],
        is_occluded=bool(row["piled_up"]),
        model=_parse_model(row["facts"]),
        runtime=row["runtime"],
        geometry=decode_geometry(json.loads(row["geometry"])),
        observations=tuple(map(decode_observation, connection.execute(query, (sweep_number,)))),
        is_obscured=bool(row["obscured"]),
        original_model_id=row["model"] if row["recounted_by"] else None,
    )


def find_sweep(connection: Connection, sweep_id: str) -> SweepRef | None:
    row = connection.execute(f"{_SELECT_REFS} WHERE id = ?", (sweep_id,)).fetchone()
    return SweepRef(*row) if row else None


def find_sweep_by_number(connection: Connection, sweep_number: int) -> SweepRef | None:
    row = connection.execute(f"{_SELECT_REFS} WHERE number = ?", (sweep_number,)).fetchone()
    return SweepRef(*row) if row else None


def list_night_sweeps(connection: Connection, night: str) -> list[SweepRef]:
    """Return the night's sweeps in chronological order, whatever the order in which files arrived."""
    query = f"{_SELECT_REFS} WHERE night = ? ORDER BY started_s, CASE boot_id WHEN ? THEN id END, number"
    return list(map(SweepRef._make, connection.execute(query, (night, NO_BOOT_ID))))


def list_swept_nights(connection: Connection) -> list[str]:
    """Return the dated nights that have sweeps, in order."""
    query = "SELECT DISTINCT night FROM sweeps WHERE night < ? ORDER BY night"
    return [night for (night,) in connection.execute(query, (UNDATED_PREFIX,))]


def count_preceding_sweeps(connection: Connection, night: str, night_count: int) -> list[int]:
    """Count the observed sweeps in each of the last `night_count` nights before `night` that have any."""
    query = """
        SELECT count(*) FROM sweeps WHERE night < ? AND stops_observed
        GROUP BY night ORDER BY night DESC LIMIT ?
    """
    return [count for (count,) in connection.execute(query, (night, night_count))]


def list_recent_geometries(connection: Connection, night: str, night_count: int) -> list[Geometry]:
    """Return the distinct geometries of the faultless sweeps in `night` and `night_count` nights before."""
    query = """
        SELECT DISTINCT geometry FROM sweeps WHERE cause_code IS NULL AND night IN (
            SELECT DISTINCT night FROM sweeps WHERE night <= ? ORDER BY night DESC LIMIT ?
        ) ORDER BY geometry
    """
    rows = connection.execute(query, (night, night_count + 1))
    return [decode_geometry(json.loads(text)) for (text,) in rows]


def iter_sweep_ids(connection: Connection) -> Iterator[str]:
    return (sweep_id for (sweep_id,) in connection.execute("SELECT id FROM sweeps"))


def list_recent_sweeps(connection: Connection, night: str, limit: int) -> list[SweepListing]:
    """Return up to `limit` of the night's sweeps, latest first."""
    query = f"""
        SELECT id, started_s, stops_planned, stops_observed, cause_code, (
            SELECT count(*) FROM insects
            WHERE sweep = sweeps.number AND NOT (marked AND ({_MANUAL_LABEL}) IS '{WITHDRAWN}')
        )
        FROM sweeps WHERE night = ? ORDER BY started_s DESC LIMIT ?
    """
    return list(map(SweepListing._make, connection.execute(query, (night, limit))))


def count_sweeps(connection: Connection) -> int:
    return int(connection.execute("SELECT count(*) FROM sweeps").fetchone()[0])


def load_geometry(connection: Connection, sweep_number: int) -> Geometry:
    """Return the camera geometry at the time of the sweep."""
    (text,) = connection.execute("SELECT geometry FROM sweeps WHERE number = ?", (sweep_number,)).fetchone()
    return decode_geometry(json.loads(text))


def mark_preceding_obscured(connection: Connection, night: str, started_s: float, sweep_count: int) -> str:
    """Mark as obscured the `sweep_count` sweeps before the one at `started_s`. Return their first night."""
    query = """
        UPDATE sweeps SET obscured = 1 WHERE id IN (
            SELECT id FROM sweeps WHERE (night, started_s) < (?, ?)
            ORDER BY night DESC, started_s DESC LIMIT ?
        ) RETURNING night
    """
    marked_nights: list[str] = [row[0] for row in connection.execute(query, (night, started_s, sweep_count))]
    return min(marked_nights, default=night)


def list_unsynchronized_sweeps(connection: Connection, boot_id: str) -> list[SweepTiming]:
    """Return the boot's sweeps whose time no time server confirmed."""
    rows = connection.execute(f"{_SELECT_TIMINGS} WHERE boot_id = ? AND clock != 'network'", (boot_id,))
    return list(map(SweepTiming._make, rows))


def list_boot_sweeps(connection: Connection, boot_id: str) -> list[SweepTiming]:
    rows = connection.execute(f"{_SELECT_TIMINGS} WHERE boot_id = ?", (boot_id,))
    return list(map(SweepTiming._make, rows))


def list_undated_sweeps(connection: Connection) -> list[SweepTiming]:
    rows = connection.execute(f"{_SELECT_TIMINGS} WHERE night >= ?", (UNDATED_PREFIX,))
    return list(map(SweepTiming._make, rows))


def move_sweep(connection: Connection, sweep_id: str, night: str, started_s: float) -> None:
    query = "UPDATE sweeps SET night = ?, started_s = ? WHERE id = ?"
    connection.execute(query, (night, started_s, sweep_id))


def insert_manual_observation(
    connection: Connection, sweep_number: int, index: int, observation: Observation
) -> None:
    connection.execute(_INSERT_OBSERVATION, (sweep_number, index, *encode_observation(observation)))
    increment_version(connection, sweep_number)


def increment_version(connection: Connection, sweep_number: int) -> None:
    """Record that the sweep's observations changed, which invalidates the tracks derived from them."""
    connection.execute("UPDATE sweeps SET edition = edition + 1 WHERE number = ?", (sweep_number,))


def load_observation(connection: Connection, sweep_number: int, index: int) -> Observation | None:
    query = f"{_SELECT_OBSERVATIONS} WHERE sweep = ? AND number = ?"
    row = connection.execute(query, (sweep_number, index)).fetchone()
    return decode_observation(row) if row else None


def count_observations(connection: Connection, sweep_number: int) -> int:
    """Return the sweep's next unused index. Withdrawn observations are included."""
    query = "SELECT count(*) FROM insects WHERE sweep = ?"
    return int(connection.execute(query, (sweep_number,)).fetchone()[0])


def save_recount(
    connection: Connection, sweep_number: int, model_id: str, predictions: Sequence[Prediction]
) -> None:
    """Store another model's predictions beside the original ones."""
    connection.executemany(
        "UPDATE insects SET recounted_label = ?, recounted_score = ? WHERE sweep = ? AND number = ?",
        ((label, score, sweep_number, index) for index, (label, score) in enumerate(predictions)),
    )
    query = "UPDATE sweeps SET recounted_by = ?, edition = edition + 1 WHERE number = ?"
    connection.execute(query, (model_id, sweep_number))


def load_original_predictions(
    connection: Connection, sweep_number: int, model_id: str
) -> tuple[Prediction, ...]:
    """Return the predictions from before any recount, or none unless `model_id` made them."""
    query = """
        SELECT label, score FROM insects
        WHERE sweep = (SELECT number FROM sweeps WHERE number = ? AND model = ?) ORDER BY number
    """
    return tuple(map(Prediction._make, connection.execute(query, (sweep_number, model_id))))


def list_frames(connection: Connection, sweep_id: str) -> list[FrameRecord]:
    query = "SELECT x_mm, z_mm, picture FROM frames WHERE sweep_id = ? ORDER BY number"
    return list(map(FrameRecord._make, connection.execute(query, (sweep_id,))))


def get_image_path(connection: Connection, sweep_id: str, frame_index: int) -> str | None:
    query = "SELECT picture FROM frames WHERE sweep_id = ? AND number = ?"
    row = connection.execute(query, (sweep_id, frame_index)).fetchone()
    return row[0] if row else None


def load_latest_sweep_frames(connection: Connection) -> SweepFrames | None:
    """Return the frames of the latest sweep for which any image was saved."""
    query = """
        SELECT id, started_s FROM sweeps
        WHERE EXISTS (SELECT 1 FROM frames WHERE sweep_id = id AND picture NOT NULL)
        ORDER BY number DESC LIMIT 1
    """
    row = connection.execute(query).fetchone()
    if not row:
        return None
    sweep_id, started_s = row
    return SweepFrames(sweep_id, started_s, list_frames(connection, sweep_id))


def insert_model(connection: Connection, model: ModelMetadata) -> None:
    query = "INSERT OR IGNORE INTO models (id, facts) VALUES (?, ?)"
    connection.execute(query, (model.id, dump_json(encode_model(model))))


def load_model_labels(connection: Connection) -> dict[str, str]:
    """Return every label of every stored model, mapped to its group in the latest model that has it."""
    rows = connection.execute("SELECT json_extract(facts, '$.groups') FROM models ORDER BY rowid")
    return {label: group for (groups,) in rows for label, group in json.loads(groups).items()}


def find_first_night_with_model_label(connection: Connection, label: str) -> str | None:
    """Return the first night with a sweep whose current predictions are by a model that has `label`."""
    query = """
        SELECT min(night) FROM sweeps WHERE coalesce(recounted_by, model) IN (
            SELECT models.id FROM models, json_each(facts, '$.groups') AS entry WHERE entry.key = ?
        )
    """
    night: str | None = connection.execute(query, (label,)).fetchone()[0]
    return night


@lru_cache(maxsize=4)
def _parse_model(text: str) -> ModelMetadata:
    return decode_model(json.loads(text))
