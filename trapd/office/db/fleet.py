"""The stations' desired states and reports, and the deployments of models."""

import sqlite3
from collections.abc import Iterable
from typing import Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, JsonValue, TypeAdapter

from trapd.mqtt.deployment import DeploymentMessage
from trapd.mqtt.desired_state import BundleFile

# "released": all of its stations have the model as their target. An offline one installs it when it returns.
DeploymentStage = Literal["canary", "stopped", "released", "canceled"]
StopCode = Literal["rejected", "count_jump", "night_jump", "no_night", "unresponsive"]
_FILES_ADAPTER = TypeAdapter(dict[str, BundleFile])


class _Record(BaseModel):
    """Stored as JSON, so the field names are a stored format."""

    model_config = ConfigDict(frozen=True)


class Target(_Record):
    """A model that a station should activate. A rollback has a `deployment_id`, but no `Deployment`."""

    deployment_id: str
    model_id: str
    is_rollback: bool = False


class DesiredContent(_Record):
    settings: dict[str, JsonValue] = {}
    target: Target | None = None


class FleetStation(_Record):
    station_id: str
    # None for a station that pins no key, runs 0.1.0, or is under a broker ACL without the fleet's topics.
    report: DeploymentMessage | None = None
    desired: DesiredContent = DesiredContent()
    # What was last signed, and its sequence number.
    signed: DesiredContent = DesiredContent()
    sequence: int = 0
    # The latest deployment that selected the station, unless it was rolled back since.
    deployment_id: str | None = None
    is_canary: bool = False
    # When the station got its target, or last reported progress toward it.
    progress_s: float = 0.0

    @property
    def is_acknowledged(self) -> bool:
        """Whether the station has accepted all that is desired."""
        accepted_sequence = self.report.sequence if self.report else 0
        return self.desired == self.signed and accepted_sequence >= self.sequence

    @property
    def active_model_id(self) -> str | None:
        """The model that counts from the next sweep on."""
        return next(iter(self.report.models), None) if self.report else None

    def replace_target(self, target: Target | None, now_s: float) -> "FleetStation":
        desired = DesiredContent(settings=self.desired.settings, target=target)
        return self.model_copy(update={"desired": desired, "progress_s": now_s})


class StopReason(_Record):
    code: StopCode
    station_ids: tuple[str, ...]
    # With "rejected": the station's own text.
    detail: str = ""
    # With a jump: the pest group, and its count without the new model and with it.
    group: str | None = None
    before: int | None = None
    after: int | None = None


class Deployment(_Record):
    id: str
    model_id: str
    created_s: float
    canary_count: int
    # The stations that the operator prefers as canaries.
    preferred_ids: tuple[str, ...] = ()
    # Whether the office's evaluation on held-out reviews found the model better.
    is_recommended: bool = False
    stage: DeploymentStage = "canary"
    stop_reason: StopReason | None = None

    @property
    def target(self) -> Target:
        return Target(deployment_id=self.id, model_id=self.model_id)

    @property
    def is_unreleased(self) -> bool:
        return self.stage in ("canary", "stopped")


class HealthModel(NamedTuple):
    """The model that a station's latest health message names, and that message's time."""

    model_id: str
    time_s: float


class FleetRepository:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection

    def get_station(self, station_id: str) -> FleetStation:
        query = "SELECT record FROM fleet_stations WHERE station = ?"
        row = self._connection.execute(query, (station_id,)).fetchone()
        return _parse_station(station_id, row[0] if row else None)

    def load_stations(self) -> dict[str, FleetStation]:
        """Return every station that has sent a message, by id."""
        query = "SELECT station, record FROM stations LEFT JOIN fleet_stations USING (station)"
        return {row[0]: _parse_station(*row) for row in self._connection.execute(query)}

    def load_health_models(self) -> dict[str, HealthModel]:
        query = """
            SELECT station, json_extract(health, '$.model'), strftime('%s', json_extract(health, '$.time'))
            FROM stations WHERE health NOT NULL
        """
        rows = self._connection.execute(query)
        return {key: HealthModel(model_id, float(time_s or 0)) for key, model_id, time_s in rows}

    def list_unacknowledged(self) -> list[str]:
        query = "SELECT station FROM fleet_stations WHERE NOT acknowledged"
        return [station_id for (station_id,) in self._connection.execute(query)]

    def list_unsigned(self, public_key: str) -> list[str]:
        """Return the stations that pin `public_key`, whose desired state has unsigned changes."""
        query = "SELECT station FROM fleet_stations WHERE unsigned AND public_key = ?"
        return [station_id for (station_id,) in self._connection.execute(query, (public_key,))]

    def has_pinned_key(self) -> bool:
        query = "SELECT 1 FROM fleet_stations WHERE public_key NOT NULL"
        return self._connection.execute(query).fetchone() is not None

    def save_stations(self, stations: Iterable[FleetStation]) -> None:
        query = """
            REPLACE INTO fleet_stations
                (station, public_key, deployment, target_model, unsigned, acknowledged, record)
            VALUES (?, ?, ?, ?, ?, ?, ?)
        """
        self._connection.executemany(query, map(_to_station_row, stations))

    def add_deployment(self, deployment: Deployment, files: dict[str, BundleFile]) -> None:
        query = "INSERT INTO deployments (id, record, files) VALUES (?, ?, ?)"
        files_text = _FILES_ADAPTER.dump_json(files).decode()
        self._connection.execute(query, (deployment.id, deployment.model_dump_json(), files_text))

    def update_deployment(self, deployment: Deployment) -> None:
        query = "UPDATE deployments SET record = ? WHERE id = ?"
        self._connection.execute(query, (deployment.model_dump_json(), deployment.id))

    def list_deployments(self) -> list[Deployment]:
        """Return those that are the latest deployment of any station, newest first."""
        query = """
            SELECT record FROM deployments
            WHERE EXISTS (SELECT 1 FROM fleet_stations WHERE deployment = deployments.id) ORDER BY number DESC
        """
        return [Deployment.model_validate_json(text) for (text,) in self._connection.execute(query)]

    def load_files(self, deployment_id: str) -> dict[str, BundleFile]:
        """Return the deployed bundle's files by name. A rollback has none."""
        query = "SELECT files FROM deployments WHERE id = ?"
        row = self._connection.execute(query, (deployment_id,)).fetchone()
        return _FILES_ADAPTER.validate_json(row[0]) if row else {}

    def list_referenced_model_ids(self) -> set[str]:
        """Return the models that a station may still download."""
        query = "SELECT DISTINCT target_model FROM fleet_stations WHERE target_model NOT NULL"
        target_ids = {model_id for (model_id,) in self._connection.execute(query)}
        return target_ids | {deployment.model_id for deployment in self.list_deployments()}


def _parse_station(station_id: str, text: str | None) -> FleetStation:
    return FleetStation.model_validate_json(text) if text else FleetStation(station_id=station_id)


def _to_station_row(station: FleetStation) -> tuple[object, ...]:
    target = station.desired.target
    return (
        station.station_id,
        station.report.public_key if station.report else None,
        station.deployment_id,
        target.model_id if target else None,
        station.desired != station.signed,
        station.is_acknowledged,
        station.model_dump_json(),
    )
