"""Each night's effective counts, and the manual and imported counts that contribute to them."""

import json
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from datetime import date
from functools import lru_cache
from typing import Literal

from pydantic_core import from_json

from trapd.core.effective_counts import (
    CountMatrix,
    EffectiveNight,
    ManualCount,
    combine_counts,
    validate_counts,
)
from trapd.core.labels import BUILTIN_TAXONOMY, Taxonomy, list_extra_pest_groups
from trapd.office.db.count_series import CountSeriesRepository
from trapd.office.db.labels import LabelRepository
from trapd.utils.sorting import get_natural_sort_key

CountsByNight = Mapping[date, Mapping[str, int]]
# "superseded": the station observed the night, so the imported counts are stored but not used.
ImportOutcome = Literal["added", "updated", "unchanged", "superseded", "removed"]
_ENTERED_TABLES = ("imported_counts", "manual_counts")
_NIGHT_TABLES = ("nights", *_ENTERED_TABLES)
# Limits the effect of one station with many unusual groups.
MAX_EXTRA_GROUP_COUNT = 8


class CountRepository:
    """All date ranges are inclusive."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection
        self._series = CountSeriesRepository(connection)
        self._labels = LabelRepository(connection)
        self._stale_nights: dict[str, set[date]] = defaultdict(set)

    def load_matrix(
        self, subject: str, first: date, last: date, station_ids: Sequence[str] | None = None
    ) -> CountMatrix:
        """Return the counts of `station_ids`, by default of all stations in natural order."""
        if station_ids is None:
            station_ids = sorted(self._list_station_ids(), key=get_natural_sort_key)
        return self._series.load_matrix(subject, first, last, station_ids)

    def get_first_year(self, subject: str) -> int | None:
        """Return the first calendar year with a count of `subject`."""
        return self._series.get_first_year(subject)

    def list_subjects(self, first: date, last: date) -> list[str]:
        """Return the subjects with a count in the years from `first` to `last`, the most common first."""
        return self._series.list_subjects(first.year, last.year)

    def list_extra_pest_groups(self, first: date, last: date) -> list[str]:
        """Return those of `list_subjects` that are pest groups, other than the planthoppers."""
        groups = set(list_extra_pest_groups(self._labels.load_taxonomy()))
        subjects = self.list_subjects(first, last) if groups else []
        return [subject for subject in subjects if subject in groups][:MAX_EXTRA_GROUP_COUNT]

    def list_nights(self, station_id: str, first: date, last: date) -> list[EffectiveNight]:
        """Return the station's nights in ascending order."""
        key = (station_id, first.isoformat(), last.isoformat())
        query = """
            SELECT night, status, counts, beyond_doubt FROM nights
            WHERE station = ? AND night BETWEEN ? AND ? ORDER BY night
        """
        reported = [_parse_station_night(*row) for row in self._connection.execute(query, key)]
        imported = self._get_imported_counts(station_id, first, last)
        query = """
            SELECT night, counts, author, entered_s, note FROM manual_counts
            WHERE station = ? AND night BETWEEN ? AND ?
        """
        manual = {
            date.fromisoformat(night): ManualCount(from_json(counts), *attribution)
            for night, counts, *attribution in self._connection.execute(query, key)
        }
        if not imported and not manual:
            return reported
        by_night = {effective.night: effective for effective in reported}
        entered_nights = {*imported, *manual}
        county_taxonomy = self._labels.load_taxonomy()
        night_taxonomies = self._labels.load_night_taxonomies(station_id, entered_nights & by_night.keys())
        for night in entered_nights:
            base = by_night.get(night)
            taxonomy: Taxonomy = county_taxonomy
            if base:
                entered = {*imported.get(night, ()), *(manual[night].counts if night in manual else ())}
                taxonomy = _merge_taxonomies(county_taxonomy, night_taxonomies[night], base, entered)
            by_night[night] = combine_counts(night, base, imported.get(night), manual.get(night), taxonomy)
        return [by_night[night] for night in sorted(by_night)]

    def get_night(self, station_id: str, night: date) -> EffectiveNight | None:
        return next(iter(self.list_nights(station_id, night, night)), None)

    def get_latest_night(self, station_id: str, today: date) -> EffectiveNight | None:
        """Return the station's latest night through `today`. A clock that is ahead reports later ones."""
        query = " UNION ALL ".join(
            f"SELECT max(night) FROM {table} WHERE station = :station AND night <= :today"
            for table in _NIGHT_TABLES
        )
        rows = self._connection.execute(query, {"station": station_id, "today": today.isoformat()})
        latest = max((night for (night,) in rows if night), default=None)
        return self.get_night(station_id, date.fromisoformat(latest)) if latest else None

    def get_latest_nights(self, today: date) -> dict[str, EffectiveNight]:
        """Return the latest night of each station that has one."""
        nights = {key: self.get_latest_night(key, today) for key in self._list_station_ids()}
        return {station_id: night for station_id, night in nights.items() if night}

    def get_date_range(self, today: date, first: date = date.min) -> tuple[date, date] | None:
        """Return the first and the latest night of all stations, among those from `first` to `today`."""
        # With the station in the condition, each minimum and maximum is one index lookup.
        condition = "station = known.station AND night BETWEEN :first AND :today"
        ranges = " UNION ALL ".join(
            f"""SELECT (SELECT min(night) FROM {table} WHERE {condition}) AS earliest,
                (SELECT max(night) FROM {table} WHERE {condition}) AS latest FROM known_stations AS known"""
            for table in _NIGHT_TABLES
        )
        query = f"SELECT min(earliest), max(latest) FROM ({ranges})"
        parameters = {"first": first.isoformat(), "today": today.isoformat()}
        earliest, latest = self._connection.execute(query, parameters).fetchone()
        return (date.fromisoformat(earliest), date.fromisoformat(latest)) if latest else None

    def save_manual_count(self, station_id: str, night: date, manual: ManualCount) -> None:
        """Replace the night's manual count. Raise ValueError if it is empty or out of range."""
        validate_counts(manual.counts)
        query = """
            REPLACE INTO manual_counts (station, night, counts, author, entered_s, note)
            VALUES (?, ?, ?, ?, ?, ?)
        """
        values = (json.dumps(dict(manual.counts)), manual.author, manual.entered_s, manual.note)
        self._connection.execute(query, (station_id, night.isoformat(), *values))
        self.mark_changed(station_id, [night])

    def delete_manual_count(self, station_id: str, night: date) -> None:
        query = "DELETE FROM manual_counts WHERE station = ? AND night = ?"
        self._connection.execute(query, (station_id, night.isoformat()))
        self.mark_changed(station_id, [night])

    def save_imported_counts(self, station_id: str, nights: CountsByNight) -> Counter[ImportOutcome]:
        """Store `nights`, and return how many had each outcome. Other subjects' imported counts stay."""
        if not nights:
            return Counter()
        first = min(nights)
        last = max(nights)
        stored = self._get_imported_counts(station_id, first, last)
        observed_nights = {
            effective.night
            for effective in self.list_nights(station_id, first, last)
            if effective.has_station_observation
        }
        outcomes = Counter[ImportOutcome]()
        changes = {}
        for night, counts in nights.items():
            validate_counts(counts)
            merged = {**stored.get(night, {}), **counts}
            if merged != stored.get(night):
                changes[night] = merged
            if night in observed_nights:
                outcomes["superseded"] += 1
            elif night in changes:
                outcomes["updated" if night in stored else "added"] += 1
            else:
                outcomes["unchanged"] += 1
        self._write_imported_counts(station_id, changes)
        return outcomes

    def delete_imported_counts(self, station_id: str, nights: CountsByNight) -> Counter[ImportOutcome]:
        """Delete the imported counts of the nights and subjects in `nights`."""
        stored = self._get_imported_counts(station_id, date.min, date.max)
        changes = {
            night: {subject: count for subject, count in counts.items() if subject not in nights[night]}
            for night, counts in stored.items()
            if counts.keys() & nights.get(night, {}).keys()
        }
        self._write_imported_counts(station_id, changes)
        return Counter[ImportOutcome]({"removed": len(changes), "unchanged": len(nights) - len(changes)})

    def merge_imported_station(self, imported_id: str, station_id: str) -> None:
        """Move the counts of `imported_id`, which only an import knows, to `station_id`, whose own stay."""
        own_counts = self._get_imported_counts(station_id, date.min, date.max)
        moved_nights = [effective.night for effective in self.list_nights(imported_id, date.min, date.max)]
        merged = {
            night: counts | own_counts.get(night, {})
            for night, counts in self._get_imported_counts(imported_id, date.min, date.max).items()
        }
        query = "UPDATE OR IGNORE manual_counts SET station = ? WHERE station = ?"
        self._connection.execute(query, (station_id, imported_id))
        self._write_imported_counts(station_id, merged)
        self._write_imported_counts(imported_id, {night: {} for night in moved_nights})
        self.mark_changed(station_id, moved_nights)

    def mark_changed(self, station_id: str, nights: Iterable[date]) -> None:
        """Record a change to a station's `nights`, for `update_series`."""
        self._stale_nights[station_id].update(nights)

    def mark_regrouped(self) -> None:
        """Record a change to each entered count of a reported subject, since its group may differ."""
        for table in _ENTERED_TABLES:
            query = f"""
                SELECT DISTINCT station, night FROM {table}, json_each(counts) AS entry
                WHERE entry.key IN (SELECT name FROM labels)
            """
            for station_id, night in self._connection.execute(query):
                self.mark_changed(station_id, [date.fromisoformat(night)])

    def update_series(self) -> None:
        """Apply the changes to what `load_matrix` returns. A transaction does so once, before it commits."""
        while self._stale_nights:
            station_id, nights = self._stale_nights.popitem()
            if nights:
                stored = {item.night: item for item in self.list_nights(station_id, min(nights), max(nights))}
                self._series.update_nights(station_id, {night: stored.get(night) for night in sorted(nights)})

    def build_series(self) -> None:
        """Fill the series from all stored nights, after a migration."""
        for station_id in self._list_station_ids():
            nights = self.list_nights(station_id, date.min, date.max)
            self._series.update_nights(station_id, {effective.night: effective for effective in nights})

    def _list_station_ids(self) -> list[str]:
        return [row[0] for row in self._connection.execute("SELECT station FROM known_stations")]

    def _get_imported_counts(self, station_id: str, first: date, last: date) -> dict[date, dict[str, int]]:
        query = "SELECT night, counts FROM imported_counts WHERE station = ? AND night BETWEEN ? AND ?"
        rows = self._connection.execute(query, (station_id, first.isoformat(), last.isoformat()))
        return {date.fromisoformat(night): from_json(counts) for night, counts in rows}

    def _write_imported_counts(self, station_id: str, nights: CountsByNight) -> None:
        """Replace the rows of `nights`, and delete those whose counts are empty."""
        if not nights:
            return
        self._connection.executemany(
            "REPLACE INTO imported_counts (station, night, counts) VALUES (?, ?, ?)",
            ((station_id, key.isoformat(), json.dumps(counts)) for key, counts in nights.items() if counts),
        )
        self._connection.executemany(
            "DELETE FROM imported_counts WHERE station = ? AND night = ?",
            ((station_id, key.isoformat()) for key, counts in nights.items() if not counts),
        )
        self._connection.execute("DELETE FROM imported_stations WHERE station = ?", (station_id,))
        query = """
            INSERT INTO imported_stations (station) SELECT :station
            WHERE EXISTS (SELECT 1 FROM imported_counts WHERE station = :station)
            OR EXISTS (SELECT 1 FROM manual_counts WHERE station = :station)
        """
        self._connection.execute(query, {"station": station_id})
        self.mark_changed(station_id, nights.keys())


def _merge_taxonomies(
    county: Taxonomy, own: Taxonomy, reported: EffectiveNight, entered_subjects: Collection[str]
) -> Taxonomy:
    """Return the entries that a night was counted with, and the county's for what it lacks.

    That is each group that it lacks, and each other label that was entered. A night with no observation was
    counted with nothing, so the county's entries also replace those that release 0.1.0 did not send.
    """
    counted_subjects = {*own, *(reported.counts if reported.has_station_observation else ())}
    missing = {
        subject: info
        for subject, info in county.items()
        if subject not in counted_subjects
        and (info.group not in counted_subjects or subject in entered_subjects)
    }
    return {**BUILTIN_TAXONOMY, **missing, **own}


def _parse_station_night(night: str, status: str, counts: str, confirmed_labels: str) -> EffectiveNight:
    labels = _parse_label_list(confirmed_labels)
    return EffectiveNight.from_station(date.fromisoformat(night), status, from_json(counts), labels)


# A report reads up to a million rows, which have few distinct values.
@lru_cache(maxsize=1024)
def _parse_label_list(text: str) -> tuple[str, ...]:
    return tuple(json.loads(text))
