"""A materialized view of the effective counts: one packed array for each station, year and subject.

A query across 1,000 stations and five years reads 5,000 rows of it, in place of a million nights.
"""

import sqlite3
import struct
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from datetime import date

import numpy as np

from trapd.core.effective_counts import ORIGINS, CountMatrix, EffectiveNight

# One cell for each day of the year: the count, the lower-bound flag, and the origin in the lowest two bits.
# A cell of 0 was not observed.
_CELL = struct.Struct("<I")
_ORIGIN_MASK = 0b011
_LOWER_BOUND_FLAG = 0b100
_COUNT_SHIFT = 3
_MAX_CELL_COUNT = 0xFFFFFFFF >> _COUNT_SHIFT
_EMPTY_SERIES = bytes(366 * _CELL.size)


class CountSeriesRepository:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection

    def update_nights(self, station_id: str, nights: Mapping[date, EffectiveNight | None]) -> None:
        """Replace the cells of `nights`. None clears a night."""
        for year in sorted({night.year for night in nights}):
            query = "SELECT subject, cells FROM count_series WHERE station = ? AND year = ?"
            stored = dict(self._connection.execute(query, (station_id, year)))
            series = defaultdict[str, bytearray](lambda: bytearray(_EMPTY_SERIES))
            series.update((subject, bytearray(cells)) for subject, cells in stored.items())
            for night, effective in nights.items():
                if night.year == year:
                    cells = _encode_cells(effective) if effective else {}
                    offset = _get_offset(night)
                    for subject, cell in (dict.fromkeys(series, 0) | cells).items():
                        _CELL.pack_into(series[subject], offset, cell)
            changes = [(subject, cells) for subject, cells in series.items() if cells != stored.get(subject)]
            self._write_series(station_id, year, changes)

    def _write_series(self, station_id: str, year: int, changes: Iterable[tuple[str, bytearray]]) -> None:
        for subject, cells in changes:
            if cells == _EMPTY_SERIES:
                query = "DELETE FROM count_series WHERE station = ? AND year = ? AND subject = ?"
                self._connection.execute(query, (station_id, year, subject))
            else:
                query = """
                    INSERT INTO count_series (station, year, subject, cells) VALUES (?, ?, ?, ?)
                    ON CONFLICT DO UPDATE SET cells = excluded.cells
                """
                self._connection.execute(query, (station_id, year, subject, cells))

    def load_matrix(self, subject: str, first: date, last: date, station_ids: Sequence[str]) -> CountMatrix:
        cells = np.zeros((len(station_ids), max((last - first).days + 1, 0)), np.uint32)
        row_indices = {station_id: index for index, station_id in enumerate(station_ids)}
        # A station's own page must not read the other stations.
        station_condition = "AND station = :station" if len(station_ids) == 1 else ""
        query = f"""
            SELECT station, substr(cells, :offset + 1, :size) FROM count_series
            WHERE subject = :subject AND year = :year {station_condition}
        """
        for year in range(first.year, last.year + 1) if cells.size else ():
            start = max(first, date(year, 1, 1))
            night_count = (min(last, date(year, 12, 31)) - start).days + 1
            parameters = {
                "offset": _get_offset(start),
                "size": night_count * _CELL.size,
                "subject": subject,
                "year": year,
                "station": station_ids[0],
            }
            rows = [row for row in self._connection.execute(query, parameters) if row[0] in row_indices]
            block = np.frombuffer(b"".join(row[1] for row in rows), _CELL.format).reshape(-1, night_count)
            column = (start - first).days
            cells[[row_indices[row[0]] for row in rows], column : column + night_count] = block
        flags = cells.astype(np.uint8)
        origins = flags & np.uint8(_ORIGIN_MASK)
        counts = np.where(origins, cells >> _COUNT_SHIFT, np.nan)
        return CountMatrix(list(station_ids), first, counts, (flags & _LOWER_BOUND_FLAG) > 0, origins)

    def get_first_year(self, subject: str) -> int | None:
        query = "SELECT min(year) FROM count_series WHERE subject = ?"
        year: int | None = self._connection.execute(query, (subject,)).fetchone()[0]
        return year

    def list_subjects(self, first_year: int, last_year: int) -> list[str]:
        query = """
            SELECT subject FROM count_series WHERE year BETWEEN ? AND ?
            GROUP BY subject ORDER BY count(*) DESC, min(rowid)
        """
        return [subject for (subject,) in self._connection.execute(query, (first_year, last_year))]


def _get_offset(night: date) -> int:
    return (night - date(night.year, 1, 1)).days * _CELL.size


def _encode_cells(night: EffectiveNight) -> dict[str, int]:
    cells = {}
    for subject, count in night.counts.items():
        if count is not None:
            is_lower_bound = subject in night.lower_bounds or count > _MAX_CELL_COUNT
            origin_code = 1 + ORIGINS.index(night.get_subject_origin(subject))
            flags = origin_code | (_LOWER_BOUND_FLAG if is_lower_bound else 0)
            cells[subject] = min(count, _MAX_CELL_COUNT) << _COUNT_SHIFT | flags
    return cells
