"""The daily air temperatures that the stations measure."""

import sqlite3
from collections.abc import Iterable
from datetime import date

from trapd.core.air_temperature import DailyTemperature


class TemperatureRepository:
    """All date ranges are inclusive, and all lists are in ascending order."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection

    def save_days(self, station_id: str, days: Iterable[DailyTemperature]) -> None:
        query = """
            INSERT INTO temperatures (station, day, min_c, mean_c, max_c) VALUES (?, ?, ?, ?, ?)
            ON CONFLICT DO UPDATE
            SET (min_c, mean_c, max_c) = (excluded.min_c, excluded.mean_c, excluded.max_c)
            WHERE (min_c, mean_c, max_c) != (excluded.min_c, excluded.mean_c, excluded.max_c)
        """
        rows = ((station_id, item.day.isoformat(), item.min_c, item.mean_c, item.max_c) for item in days)
        self._connection.executemany(query, rows)

    def list_days(self, station_id: str, first: date, last: date) -> list[DailyTemperature]:
        query = """
            SELECT day, min_c, mean_c, max_c FROM temperatures
            WHERE station = ? AND day BETWEEN ? AND ? ORDER BY day
        """
        return self._fetch_days(query, station_id, first.isoformat(), last.isoformat())

    def get_ranges(self, station_id: str, first: date, last: date) -> dict[date, tuple[float, float]]:
        """Return each day's minimum and maximum. For many stations, this is much faster than `list_days`."""
        query = "SELECT day, min_c, max_c FROM temperatures WHERE station = ? AND day BETWEEN ? AND ?"
        rows = self._connection.execute(query, (station_id, first.isoformat(), last.isoformat()))
        return {date.fromisoformat(day): (min_c, max_c) for day, min_c, max_c in rows}

    def list_county_days(self, first: date, last: date) -> list[DailyTemperature]:
        """Return each day's mean over the stations that measured it."""
        query = """
            SELECT day, avg(min_c), avg(mean_c), avg(max_c) FROM temperatures
            WHERE day BETWEEN ? AND ? GROUP BY day ORDER BY day
        """
        return self._fetch_days(query, first.isoformat(), last.isoformat())

    def _fetch_days(self, query: str, *parameters: str) -> list[DailyTemperature]:
        rows = self._connection.execute(query, parameters)
        return [DailyTemperature(date.fromisoformat(day), *values) for day, *values in rows]
