"""What each station runs, and how far it has come toward its desired state."""

from collections import Counter
from collections.abc import Sequence
from typing import Literal, NamedTuple

from trapd.config.office import OfficeSection
from trapd.core.liveness import StationState, get_station_state
from trapd.mqtt.deployment import DeploymentState, DeploymentStatus
from trapd.office.db import OfficeDatabase
from trapd.office.db.fleet import Deployment, FleetStation
from trapd.office.db.profiles import StationProfile

# "unmanaged": the station sends no report. "wrong_key": it pins another key than the office's. "waiting":
# its deployment is not released yet. "pending": it has not acknowledged its target. "idle": it has none.
ModelPhase = Literal["unmanaged", "wrong_key", "idle", "waiting", "pending"] | DeploymentState
SettingsPhase = Literal["applied", "pending", "rejected"]
ACTIVE_PHASES = ("pending", "downloading", "comparing")
# How long a station may report no progress before a deployment stops waiting for it.
OFFLINE_TIMEOUT_S = 60.0
PROGRESS_TIMEOUT_S = 1800.0
# A station reports every 15 minutes. If its health is this much newer, its key was removed.
MAX_REPORT_AGE_S = 3600.0


class StationSummary(NamedTuple):
    station: FleetStation
    profile: StationProfile
    connection: StationState
    # The model that counts, or None if the station has not named one.
    model_id: str | None
    deployment: Deployment | None
    phase: ModelPhase

    @property
    def station_id(self) -> str:
        return self.station.station_id

    @property
    def is_managed(self) -> bool:
        return self.phase not in ("unmanaged", "wrong_key")

    @property
    def desired_model_id(self) -> str | None:
        if self.deployment and self.deployment.is_unreleased:
            return self.deployment.model_id
        target = self.station.desired.target
        return target.model_id if target else None

    @property
    def progress(self) -> DeploymentStatus | None:
        """The station's report on the desired model."""
        return None if self.phase == "waiting" else _get_progress(self.station)

    @property
    def settings_phase(self) -> SettingsPhase | None:
        """None if the office sets nothing."""
        report = self.station.report
        settings = self.station.desired.settings
        if settings == (report.office_settings if report else {}):
            return "applied" if settings else None
        is_rejected = report and report.settings_state == "rejected" and self.station.is_acknowledged
        return "rejected" if is_rejected else "pending"

    @property
    def has_problem(self) -> bool:
        report = self.station.report
        is_rejecting = report is not None and report.rejection is not None
        return is_rejecting or self.phase in ("rejected", "wrong_key") or self.settings_phase == "rejected"

    def is_in_progress(self, now_s: float, min_progress_s: float = 0.0) -> bool:
        """Return whether the station is worth waiting for. No timeout starts before `min_progress_s`."""
        timeout_s = PROGRESS_TIMEOUT_S if self.connection == "online" else OFFLINE_TIMEOUT_S
        return (
            self.phase in ACTIVE_PHASES and now_s < max(self.station.progress_s, min_progress_s) + timeout_s
        )


class DeploymentSummary(NamedTuple):
    deployment: Deployment
    members: Sequence[StationSummary]

    @property
    def canaries(self) -> list[StationSummary]:
        return [member for member in self.members if member.station.is_canary]

    @property
    def is_awaiting_night(self) -> bool:
        """Whether the canaries have finished, but none had frames to compare the models on."""
        canaries = self.canaries
        has_finished = bool(canaries) and all(canary.phase == "installed" for canary in canaries)
        has_counts = any(canary.progress and canary.progress.counts for canary in canaries)
        return self.deployment.stage == "canary" and has_finished and not has_counts

    def count_phases(self) -> Counter[ModelPhase]:
        return Counter(member.phase for member in self.members)

    def is_settled(self, now_s: float) -> bool:
        """Return whether it has stopped, or every station that is online has finished."""
        if self.deployment.stage != "released":
            return self.deployment.stage != "canary"
        return not any(item.connection == "online" and item.is_in_progress(now_s) for item in self.members)


def load_summaries(
    database: OfficeDatabase, section: OfficeSection, public_key: str | None, now_s: float
) -> list[StationSummary]:
    """Return every station that has sent a message, in natural order. It needs a consistent read."""
    stations = database.fleet.load_stations()
    health_models = database.fleet.load_health_models()
    deployments = {deployment.id: deployment for deployment in database.fleet.list_deployments()}
    summaries = []
    for profile in database.profiles.list_all():
        if profile.last_seen_s is None:
            continue
        station = stations[profile.station_id]
        connection = get_station_state(
            profile.last_seen_s,
            profile.is_online is not False,
            profile.sleeping_until_s,
            now_s,
            section.offline_timeout_s,
        )
        health = health_models.get(profile.station_id)
        report = station.report
        if report and health and health.time_s > report.time.timestamp() + MAX_REPORT_AGE_S:
            report = None
        model_id = report.model if report else health.model_id if health else None
        deployment = deployments.get(station.deployment_id or "")
        phase = _get_model_phase(station, deployment, public_key) if report else "unmanaged"
        summaries.append(StationSummary(station, profile, connection, model_id, deployment, phase))
    return summaries


def group_by_deployment(summaries: Sequence[StationSummary]) -> list[DeploymentSummary]:
    """Return the deployments of `summaries`, newest first."""
    deployments = {item.deployment.id: item.deployment for item in summaries if item.deployment}
    return [
        DeploymentSummary(
            deployment, [item for item in summaries if item.station.deployment_id == deployment.id]
        )
        for deployment in sorted(deployments.values(), key=lambda item: item.created_s, reverse=True)
    ]


def _get_model_phase(
    station: FleetStation, deployment: Deployment | None, public_key: str | None
) -> ModelPhase:
    if station.report and station.report.public_key != public_key:
        return "wrong_key"
    target = station.desired.target
    progress = _get_progress(station)
    if deployment and target != deployment.target:
        if station.active_model_id == deployment.model_id:
            return "installed"
        if deployment.is_unreleased:
            return "waiting"
        # The deployment was canceled, and the outcome is that of an earlier one.
        if progress and progress.is_final:
            return "idle"
    if target is None:
        return "idle"
    return progress.state if progress else "pending"


def _get_progress(station: FleetStation) -> DeploymentStatus | None:
    target = station.desired.target
    progress = station.report.deployment if station.report else None
    return progress if target and progress and progress.deployment_id == target.deployment_id else None
