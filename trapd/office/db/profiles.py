"""What the office knows of each station: its name, coordinates, connection state and health."""

import sqlite3
from typing import NamedTuple

from trapd.mqtt.messages import HealthMessage, OfflineReason, StatusMessage
from trapd.utils.sorting import get_natural_sort_key

_SELECT_PROFILES = """
    SELECT station, name, latitude, longitude, heard_s, online, offline_reason, sleeping_until_s
    FROM known_stations LEFT JOIN stations USING (station)
"""


class StationProfile(NamedTuple):
    """A value that the station has not reported is None."""

    station_id: str
    name: str | None
    latitude: float | None
    longitude: float | None
    # None for a station that only an import knows.
    last_seen_s: float | None
    is_online: bool | None
    offline_reason: OfflineReason | None
    sleeping_until_s: float | None

    @property
    def display_name(self) -> str:
        return self.name or self.station_id


class HealthChanges(NamedTuple):
    # Also true for a station's first health message.
    has_new_name: bool
    has_new_temperatures: bool


class ProfileRepository:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection

    def list_all(self) -> list[StationProfile]:
        """Return all stations in natural order, including those that only an import knows."""
        profiles = map(_parse_profile, self._connection.execute(_SELECT_PROFILES))
        return sorted(profiles, key=lambda profile: get_natural_sort_key(profile.station_id))

    def get(self, station_id: str) -> StationProfile | None:
        row = self._connection.execute(f"{_SELECT_PROFILES} WHERE station = ?", (station_id,)).fetchone()
        return _parse_profile(row) if row else None

    def list_import_only_ids(self) -> list[str]:
        """Return the stations that have imported counts, and have never sent a message."""
        query = "SELECT station FROM imported_stations WHERE station NOT IN (SELECT station FROM stations)"
        return [station_id for (station_id,) in self._connection.execute(query)]

    def get_health(self, station_id: str) -> HealthMessage | None:
        query = "SELECT health FROM stations WHERE station = ? AND health NOT NULL"
        row = self._connection.execute(query, (station_id,)).fetchone()
        return HealthMessage.from_json(row[0]) if row else None

    def save_health(self, message: HealthMessage, payload: str) -> HealthChanges:
        """Store `message`, whose JSON text is `payload`, and return how it differs from the previous one."""
        parameters = {
            "station": message.station,
            "health": payload,
            "name": message.name,
            "latitude": message.latitude,
            "longitude": message.longitude,
            "temperatures": message.temperature_history.to_json() if message.temperature_history else None,
        }
        query = """
            SELECT health IS NULL OR name IS NOT :name, temperature_history IS NOT :temperatures
            FROM stations WHERE station = :station
        """
        changes = HealthChanges(*map(bool, self._connection.execute(query, parameters).fetchone()))
        query = """
            UPDATE stations SET (health, name, latitude, longitude, temperature_history)
                = (:health, :name, :latitude, :longitude, :temperatures)
            WHERE station = :station
        """
        self._connection.execute(query, parameters)
        return changes

    def save_status(self, message: StatusMessage) -> None:
        query = "UPDATE stations SET (online, offline_reason, sleeping_until_s) = (?, ?, ?) WHERE station = ?"
        sleeping_until_s = message.sleeping_until.timestamp() if message.sleeping_until else None
        values = (message.state == "online", message.reason, sleeping_until_s)
        self._connection.execute(query, (*values, message.station))


def _parse_profile(row: sqlite3.Row) -> StationProfile:
    profile = StationProfile(*row)
    return profile if profile.is_online is None else profile._replace(is_online=bool(profile.is_online))
