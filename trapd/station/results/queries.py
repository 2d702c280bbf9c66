"""Read-only queries of a station's results, for callers that have no database connection."""

from trapd.core.labels import Taxonomy
from trapd.core.night_summary import NightStatus
from trapd.core.records import ModelMetadata
from trapd.core.schedule import Schedule
from trapd.mqtt.messages import NightMessage
from trapd.station.db import alerts, nights, outbox, reviews, sweeps, taxonomy
from trapd.station.db.alerts import ActiveAlert
from trapd.station.db.database import Database
from trapd.station.db.nights import StoredNight
from trapd.station.db.sweeps import SweepFrames, SweepListing


class ResultQueries:
    """Each method reads one snapshot."""

    def __init__(self, database: Database, schedule: Schedule) -> None:
        self._database = database
        self._schedule = schedule

    def get_taxonomy(self, model: ModelMetadata) -> Taxonomy:
        with self._database.read_snapshot() as connection:
            return taxonomy.load_taxonomy(connection, model)

    def list_night_names(self) -> list[str]:
        with self._database.read_snapshot() as connection:
            return nights.list_night_names(connection)

    def get_night_statuses(self, first_night: str = "") -> dict[str, NightStatus]:
        with self._database.read_snapshot() as connection:
            return nights.get_night_statuses(connection, first_night)

    def get_night(self, night: str) -> StoredNight | None:
        with self._database.read_snapshot() as connection:
            return nights.load_night(connection, night)

    def get_latest_night_message(self) -> NightMessage | None:
        with self._database.read_snapshot() as connection:
            return nights.load_latest_night_message(connection)

    def list_season_messages(self, year: int | None) -> list[NightMessage]:
        with self._database.read_snapshot() as connection:
            return nights.load_season_messages(connection, self._schedule.season, year)

    def has_audit(self, night: str) -> bool:
        with self._database.read_snapshot() as connection:
            return reviews.load_audit(connection, night) is not None

    def list_recent_sweeps(self, night: str, limit: int) -> list[SweepListing]:
        with self._database.read_snapshot() as connection:
            return sweeps.list_recent_sweeps(connection, night, limit)

    def get_latest_sweep_frames(self) -> SweepFrames | None:
        with self._database.read_snapshot() as connection:
            return sweeps.load_latest_sweep_frames(connection)

    def list_active_alerts(self, now_s: float) -> list[ActiveAlert]:
        with self._database.read_snapshot() as connection:
            return alerts.list_active_alerts(connection, self._schedule.get_night(now_s))

    def count_pending_messages(self) -> int:
        with self._database.read_snapshot() as connection:
            return outbox.count_pending_messages(connection)
