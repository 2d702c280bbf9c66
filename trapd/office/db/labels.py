"""The group and the names of each label and group, as the stations' `night` messages give them."""

import sqlite3
from collections.abc import Iterable
from datetime import date

from pydantic_core import from_json

from trapd.core.labels import BUILTIN_TAXONOMY, OTHER_GROUP, PLANTHOPPER_GROUP, SubjectInfo
from trapd.mqtt.messages import NightMessage


class LabelRepository:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection

    def load_taxonomy(self) -> dict[str, SubjectInfo]:
        """Return the built-in subjects, then those that stations have reported."""
        query = 'SELECT name, "group", chinese_name, scientific_name FROM labels ORDER BY rowid'
        reported = {name: SubjectInfo(*values) for name, *values in self._connection.execute(query)}
        return {**BUILTIN_TAXONOMY, **reported}

    def load_night_taxonomies(
        self, station_id: str, nights: Iterable[date]
    ) -> dict[date, dict[str, SubjectInfo]]:
        """Return the entries in the station's message of each of `nights`, which it must have reported."""
        query = "SELECT json_extract(message, '$.labels') FROM night_messages WHERE station = ? AND night = ?"
        taxonomies = {}
        for night in nights:
            row = self._connection.execute(query, (station_id, night.isoformat())).fetchone()
            entries = from_json(row[0]) if row and row[0] else {}
            taxonomies[night] = {subject: SubjectInfo(entry["group"]) for subject, entry in entries.items()}
        return taxonomies

    def save_labels(self, message: NightMessage) -> bool:
        """Store the entries of `message`, and return whether any subject's group is new.

        Only the latest night of the station that first reported a subject changes its entry, so stations that
        disagree do not make it alternate. The exception is a label in the planthoppers, where release 0.1.0
        trained every pest: a station that has it in another pest group takes the entry over.
        Any message may add a missing name, and none erases one.
        """
        received = {name: info for name, info in message.taxonomy.items() if name not in BUILTIN_TAXONOMY}
        if not received:
            return False
        stored = self.load_taxonomy()
        owners = dict(self._connection.execute("SELECT name, station FROM labels").fetchall())
        query = "SELECT 1 FROM nights WHERE station = ? AND night > ? LIMIT 1"
        is_latest = not self._connection.execute(
            query, (message.station, message.night.isoformat())
        ).fetchone()
        query = """
            INSERT INTO labels (name, station, "group", chinese_name, scientific_name) VALUES (?, ?, ?, ?, ?)
            ON CONFLICT DO UPDATE SET (station, "group", chinese_name, scientific_name)
                = (excluded.station, excluded."group", excluded.chinese_name, excluded.scientific_name)
        """
        is_regrouped = False
        for name, info in received.items():
            old = stored.get(name)
            owner = message.station
            if old is None or (is_latest and (owners[name] == owner or _is_separated(old, info))):
                new = _fill_names(info, old)
            else:
                new = _fill_names(old, info)
                owner = owners[name]
            if new != old:
                self._connection.execute(query, (name, owner, *new))
                is_regrouped |= old is None or old.group != new.group
        return is_regrouped


def _is_separated(old: SubjectInfo, new: SubjectInfo) -> bool:
    """Return whether a label moves from the planthoppers to another pest group."""
    return old.group == PLANTHOPPER_GROUP and new.group not in (PLANTHOPPER_GROUP, OTHER_GROUP)


def _fill_names(info: SubjectInfo, fallback: SubjectInfo | None) -> SubjectInfo:
    fallback = fallback or info
    return SubjectInfo(
        info.group,
        info.chinese_name or fallback.chinese_name,
        info.scientific_name or fallback.scientific_name,
    )
