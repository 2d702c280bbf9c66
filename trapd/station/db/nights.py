"""The `nights` table: each night's plan, status, latest message and final tracker state.

A night's name is its ISO date, or begins with `UNDATED_PREFIX` if the station did not know the time.
"""

import json
from dataclasses import dataclass
from datetime import date
from sqlite3 import Connection

from trapd.core.night_counts import Counts
from trapd.core.night_coverage import NightPlan
from trapd.core.night_summary import NightStatus
from trapd.core.schedule import Season
from trapd.core.tracking import TrackerState
from trapd.mqtt.message_parts import Inventory
from trapd.mqtt.messages import NightMessage
from trapd.station.db.serialization import dump_json

# Sorts after every date.
UNDATED_PREFIX = "~"
# That of a stored plan with no `method_version`.
FIRST_METHOD_VERSION = 1


@dataclass(frozen=True)
class StoredNight:
    night: str
    status: NightStatus
    plan: NightPlan
    # None for an undated night, which is not published.
    message: NightMessage | None


def parse_night_date(night: str | None) -> date | None:
    """Return the date in a night's name, or None if it is undated."""
    if not night or night.startswith(UNDATED_PREFIX):
        return None
    return date.fromisoformat(night)


def save_night(connection: Connection, night: StoredNight, tracker_state: TrackerState | None) -> None:
    plan = {"kind": night.plan.kind, "spans_s": night.plan.spans_s, "interval_s": night.plan.interval_s}
    if night.plan.method_version != FIRST_METHOD_VERSION:
        plan["method_version"] = night.plan.method_version
    if night.plan.is_directory:
        plan["directory"] = True
    if night.plan.is_kind_assumed:
        plan["kind_assumed"] = True
    payload = night.message.to_json() if night.message else None
    state_bytes = tracker_state.to_bytes() if tracker_state else None
    connection.execute(
        "REPLACE INTO nights (night, status, plan, message, plate) VALUES (?, ?, ?, ?, ?)",
        (night.night, night.status, dump_json(plan), payload, state_bytes),
    )


def load_night(connection: Connection, night: str) -> StoredNight | None:
    status = get_night_status(connection, night)
    plan = load_night_plan(connection, night)
    if not status or not plan:
        return None
    return StoredNight(night, status, plan, load_night_message(connection, night))


def get_night_status(connection: Connection, night: str) -> NightStatus | None:
    row = connection.execute("SELECT status FROM nights WHERE night = ?", (night,)).fetchone()
    return row[0] if row else None


def load_night_plan(connection: Connection, night: str) -> NightPlan | None:
    row = connection.execute("SELECT plan FROM nights WHERE night = ?", (night,)).fetchone()
    if not row:
        return None
    stored = json.loads(row[0])
    spans_s = tuple((start_s, end_s) for start_s, end_s in stored["spans_s"])
    method_version = stored.get("method_version", FIRST_METHOD_VERSION)
    return NightPlan(
        stored["kind"],
        spans_s,
        stored["interval_s"],
        method_version,
        is_directory=stored.get("directory", False),
        is_kind_assumed=stored.get("kind_assumed", False),
    )


def load_tracker_state(connection: Connection, night: str) -> TrackerState | None:
    """Return the tracker state at the end of `night`, or None if the night has no sweep."""
    query = "SELECT plate FROM nights WHERE night = ? AND plate NOT NULL"
    row = connection.execute(query, (night,)).fetchone()
    return TrackerState.from_bytes(row[0]) if row else None


def load_initial_state_bytes(connection: Connection, night: str) -> bytes | None:
    """Return the serialized tracker state of the last night before `night` that has sweeps."""
    query = "SELECT plate FROM nights WHERE night < ? AND plate NOT NULL ORDER BY night DESC LIMIT 1"
    row = connection.execute(query, (night,)).fetchone()
    return row[0] if row else None


def list_night_messages(
    connection: Connection, first_night: str = "", last_night: str = UNDATED_PREFIX
) -> list[NightMessage]:
    query = "SELECT message FROM nights WHERE night BETWEEN ? AND ? AND message NOT NULL ORDER BY night"
    rows = connection.execute(query, (first_night, last_night))
    return [NightMessage.from_json(payload) for (payload,) in rows]


def load_night_message(connection: Connection, night: str) -> NightMessage | None:
    return next(iter(list_night_messages(connection, night, night)), None)


def load_latest_night_message(connection: Connection) -> NightMessage | None:
    query = "SELECT message FROM nights WHERE message NOT NULL ORDER BY night DESC LIMIT 1"
    row = connection.execute(query).fetchone()
    return NightMessage.from_json(row[0]) if row else None


def load_season_messages(connection: Connection, season: Season, year: int | None) -> list[NightMessage]:
    """Return the nights of the season that started in `year`, or all nights if `year` is None."""
    if year is None:
        return list_night_messages(connection)
    candidates = list_night_messages(connection, f"{year:04d}", f"{year + 2:04d}")
    return [message for message in candidates if season.get_start_year(message.night) == year]


def load_confirmed_labels(connection: Connection, first_night: str, last_night: str) -> set[str]:
    """Return the labels and groups that were certainly present in any of these nights."""
    query = (
        "SELECT DISTINCT value FROM nights, json_each(message, '$.beyond_doubt') WHERE night BETWEEN ? AND ?"
    )
    return {name for (name,) in connection.execute(query, (first_night, last_night))}


def load_inventory(connection: Connection) -> Inventory | None:
    query = """
        SELECT min(night), max(night), count(*), sum(json_extract(message, '$.revision'))
        FROM nights WHERE message NOT NULL
    """
    first_night, last_night, night_count, revision_sum = connection.execute(query).fetchone()
    if not night_count:
        return None
    return Inventory(first=first_night, last=last_night, nights=night_count, revisions=revision_sum)


def list_night_names(connection: Connection) -> list[str]:
    """Return the names of all nights in order, with the undated ones last."""
    return [night for (night,) in connection.execute("SELECT night FROM nights ORDER BY night")]


def get_night_statuses(connection: Connection, first_night: str = "") -> dict[str, NightStatus]:
    """Return the status of each dated night from `first_night` on, in order."""
    query = "SELECT night, status FROM nights WHERE night >= ? AND night < ? ORDER BY night"
    return dict(connection.execute(query, (first_night, UNDATED_PREFIX)))


def load_previous_counts(connection: Connection, night: str) -> tuple[str, dict[str, int]] | None:
    """Return the model id and label counts of the last sweep before `night` that observed every stop."""
    query = """
        SELECT number, model FROM sweeps WHERE night < ? AND stops_observed = stops_planned AND NOT obscured
        ORDER BY night DESC, started_s DESC LIMIT 1
    """
    row = connection.execute(query, (night,)).fetchone()
    if not row:
        return None
    sweep_number, model_id = row
    query = "SELECT coalesce(recounted_label, label), count(*) FROM insects WHERE sweep = ? GROUP BY 1"
    return model_id, dict(connection.execute(query, (sweep_number,)))


def count_gap_nights(connection: Connection, night: str) -> int:
    """Return how many incomplete nights directly precede `night`, or 0 if the last had a closing sweep."""
    query = """
        SELECT 1 FROM nights JOIN sweeps USING (night)
        WHERE night = (SELECT max(night) FROM nights WHERE night < ?)
            AND stops_observed = stops_planned AND NOT obscured AND NOT piled_up AND cause_code IS NULL
            AND started_s + duration_s >= json_extract(plan, '$.spans_s[#-1][1]')
    """
    if connection.execute(query, (night,)).fetchone():
        return 0
    query = """
        SELECT count(*) FROM nights WHERE night < :night AND night > coalesce(
            (SELECT max(night) FROM nights WHERE night < :night AND status = 'complete'), ''
        )
    """
    return int(connection.execute(query, {"night": night}).fetchone()[0])


def list_baseline_counts(
    connection: Connection, first_night: str, before_night: str, limit: int
) -> list[Counts]:
    """Return the counts of up to `limit` well-observed nights, as the baseline for surge alerts.

    Complete nights come first, latest first. Partial nights follow if they had at least half the
    planned lamp time and half the plate.
    """
    query = """
        SELECT json_extract(message, '$.counts'), json_extract(message, '$.groups')
        FROM nights WHERE night >= ? AND night < ? AND (
            status = 'complete' OR status = 'partial'
            AND json_extract(message, '$.effort.imaged_share') >= 0.5
            AND coalesce(json_extract(message, '$.effort.lamp_minutes'), 1e9)
                >= 0.5 * json_extract(message, '$.effort.planned_minutes')
        ) ORDER BY status, night DESC LIMIT ?
    """
    rows = connection.execute(query, (first_night, before_night, limit))
    return [Counts(_parse_observed_counts(labels), _parse_observed_counts(groups)) for labels, groups in rows]


def _parse_observed_counts(text: str) -> dict[str, int]:
    return {name: count for name, count in json.loads(text).items() if count is not None}


def delete_empty_nights_after(connection: Connection, night: str) -> int:
    """Delete the nights after `night` that have no sweep. Return how many were deleted."""
    query = """
        DELETE FROM nights WHERE night > ? AND NOT EXISTS (SELECT 1 FROM sweeps WHERE night = nights.night)
    """
    return connection.execute(query, (night,)).rowcount


def delete_empty_nights_before(connection: Connection, night: str) -> int:
    """Delete the nights before `night` that have no sweep. Return how many were deleted."""
    query = """
        DELETE FROM nights WHERE night < ? AND NOT EXISTS (SELECT 1 FROM sweeps WHERE night = nights.night)
    """
    return connection.execute(query, (night,)).rowcount


def delete_undated_nights(connection: Connection) -> None:
    connection.execute("DELETE FROM nights WHERE night >= ?", (UNDATED_PREFIX,))
