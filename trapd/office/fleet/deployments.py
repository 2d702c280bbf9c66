"""The operator's actions: start, continue or cancel a deployment, and roll stations back."""

from collections.abc import Sequence
from typing import NamedTuple
from uuid import uuid4

from pydantic import ValidationError

from trapd.config.office import OfficeConfig
from trapd.core.canary import compute_canary_count
from trapd.errors import TrapdError, format_validation_error
from trapd.mqtt.desired_state import BundleFile, ModelTarget
from trapd.office.db import OfficeDatabase
from trapd.office.db.fleet import Deployment, FleetStation, Target
from trapd.office.fleet.model_store import ModelRecord
from trapd.office.fleet.selection import select_stations
from trapd.office.fleet.stages import StageController
from trapd.office.fleet.status import ACTIVE_PHASES, DeploymentSummary, StationSummary, group_by_deployment
from trapd.office.fleet.status_text import UNMANAGED_NOTE


class RollbackResult(NamedTuple):
    # By station: the model that it returns to.
    model_ids: dict[str, str]
    # The stations that never installed their deployment's model, and keep theirs.
    unchanged_ids: list[str]
    # The stations that are not managed, or that do not have the model to return to.
    skipped_ids: list[str]


class DeploymentService:
    """Each method runs in the caller's transaction. `trapd collect` publishes the result."""

    def __init__(self, database: OfficeDatabase, config: OfficeConfig, public_key: str, now_s: float) -> None:
        self._fleet = database.fleet
        self._max_canary_count = config.deploy.canary_count
        self._now_s = now_s
        self._stages = StageController(database, config, public_key, now_s)

    def start_deployment(
        self,
        model: ModelRecord,
        files: dict[str, BundleFile],
        patterns: Sequence[str],
        canary_patterns: Sequence[str] = (),
    ) -> Deployment:
        """Select the stations, which leave their earlier deployments."""
        members = select_managed(self._stages.load_summaries(), patterns)
        preferred_ids = select_stations((member.station_id for member in members), canary_patterns)
        managed_count = sum(member.is_managed for member in members)
        deployment = Deployment(
            id=uuid4().hex,
            model_id=model.id,
            is_recommended=bool(model.is_recommended),
            created_s=self._now_s,
            canary_count=len(preferred_ids) or compute_canary_count(managed_count, self._max_canary_count),
            preferred_ids=tuple(preferred_ids),
        )
        _validate_target(deployment, files)
        self._fleet.add_deployment(deployment, files)
        self._fleet.save_stations(_join_deployment(member, deployment) for member in members)
        self._stages.advance_deployments(connected_s=self._now_s)
        return deployment

    def continue_deployment(self, model_id: str | None) -> Deployment:
        """Release the latest deployment that is stopped or in its canary stage."""
        summary = self._find_deployment(model_id, ("stopped", "canary"))
        self._stages.release_deployment(summary)
        self._stages.update_alert()
        return summary.deployment

    def cancel_deployment(self, model_id: str | None) -> Deployment:
        summary = self._find_deployment(model_id, ("stopped", "canary", "released"))
        self._stages.halt_deployment(summary, reason=None)
        self._stages.update_alert()
        return summary.deployment

    def roll_back_stations(self, patterns: Sequence[str], model_id: str | None = None) -> RollbackResult:
        """Return each station to `model_id`, or else to the model that it ran before its deployment."""
        summaries = self._stages.load_summaries()
        members = select_managed(summaries, patterns)
        deployment_ids = {member.station.deployment_id for member in members if member.station.is_canary}
        for summary in group_by_deployment(summaries):
            # Other stations would otherwise replace the canaries that are rolled back.
            if summary.deployment.is_unreleased and summary.deployment.id in deployment_ids:
                self._stages.halt_deployment(summary, reason=None)
        result = RollbackResult({}, [], [])
        rollback_id = uuid4().hex
        # Repeating the command before the stations have acted must not take them back twice.
        is_repeat = any(_has_pending_rollback(item) and item.connection == "online" for item in members)
        for member in members:
            target_id = _find_rollback_model_id(member, model_id, is_repeat)
            # A station that is not managed yet must not get the model once it is.
            if target_id or not member.is_managed:
                self._save_rollback(member, rollback_id, target_id)
            if target_id is None:
                result.skipped_ids.append(member.station_id)
            elif target_id == member.station.active_model_id:
                result.unchanged_ids.append(member.station_id)
            else:
                result.model_ids[member.station_id] = target_id
        if not result.model_ids and not result.unchanged_ids:
            missing = f"the model {model_id}" if model_id else "an earlier model"
            raise TrapdError(
                f"None of these stations has {missing}. `trapd fleet status --json` lists theirs."
            )
        self._stages.update_alert()
        return result

    def _save_rollback(self, member: StationSummary, rollback_id: str, model_id: str | None) -> None:
        """Remove the station from its deployment, and make `model_id` its target."""
        station = member.station
        was_sent_model = station.is_canary or station.desired.target is not None
        target = None
        # A station that was sent a model may have switched to it since its last report.
        if model_id and (was_sent_model or model_id != station.active_model_id):
            target = Target(deployment_id=rollback_id, model_id=model_id, is_rollback=True)
        station = station.model_copy(update={"deployment_id": None, "is_canary": False})
        self._fleet.save_stations([station.replace_target(target, self._now_s)])

    def _find_deployment(self, model_id: str | None, stages: Sequence[str]) -> DeploymentSummary:
        for summary in group_by_deployment(self._stages.load_summaries()):
            if summary.deployment.stage in stages and model_id in (None, summary.deployment.model_id):
                return summary
        subject = f"deployment of {model_id}" if model_id else "deployment"
        raise TrapdError(f"No {subject} is stopped or in progress. See `trapd fleet status`.")


def select_summaries(summaries: Sequence[StationSummary], patterns: Sequence[str]) -> list[StationSummary]:
    selected_ids = set(select_stations((summary.station_id for summary in summaries), patterns))
    return [summary for summary in summaries if summary.station_id in selected_ids]


def select_managed(summaries: Sequence[StationSummary], patterns: Sequence[str]) -> list[StationSummary]:
    """Return all stations that match. Raise TrapdError unless at least one of them is managed."""
    selected = select_summaries(summaries, patterns)
    if not any(summary.is_managed for summary in selected):
        raise TrapdError(
            f"None of these stations pins the office's key, which `trapd fleet key` prints. {UNMANAGED_NOTE}"
        )
    return selected


def _join_deployment(member: StationSummary, deployment: Deployment) -> FleetStation:
    """Move the station to `deployment`. If it was still trying an unreleased model, that is withdrawn."""
    station = member.station
    if station.is_canary and member.deployment and member.deployment.is_unreleased:
        station = station.replace_target(None, deployment.created_s)
    return station.model_copy(update={"deployment_id": deployment.id, "is_canary": False})


def _has_pending_rollback(member: StationSummary) -> bool:
    target = member.station.desired.target
    return target is not None and target.is_rollback and member.phase in ACTIVE_PHASES


def _find_rollback_model_id(member: StationSummary, requested_id: str | None, is_repeat: bool) -> str | None:
    """Return `requested_id`, or the model before the deployed one, or else the active one."""
    station = member.station
    if not member.is_managed or station.report is None:
        return None
    if requested_id:
        return requested_id if requested_id in station.report.models else None
    target = station.desired.target
    if target and _has_pending_rollback(member):
        return target.model_id
    deployment = member.deployment
    if deployment is None and is_repeat:
        return station.active_model_id
    model_ids = station.report.models
    if deployment is None:
        return next(iter(model_ids[1:]), None)
    # Since its installation, the station may have adapted the model, or rolled it back.
    is_installed = member.phase == "installed" or station.active_model_id == deployment.model_id
    if not is_installed or deployment.model_id not in model_ids:
        return station.active_model_id
    return next(iter(model_ids[model_ids.index(deployment.model_id) + 1 :]), None)


def _validate_target(deployment: Deployment, files: dict[str, BundleFile]) -> None:
    try:
        ModelTarget(deployment_id=deployment.id, id=deployment.model_id, files=files)
    except ValidationError as error:
        raise TrapdError(
            f"{deployment.model_id} cannot be sent to stations ({format_validation_error(error)})."
        ) from None
