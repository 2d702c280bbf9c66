"""Moves deployments from their canary stage to release, or stops them."""

import logging
from datetime import datetime

from trapd.config.office import OfficeConfig
from trapd.core.alerts import COUNTY_ID, Alert
from trapd.core.canary import MIN_NIGHT_JUMP_RATIO, CountJump, find_count_jump, list_count_changes
from trapd.core.labels import OTHER_GROUP
from trapd.i18n import Translator
from trapd.office.alerts import DEPLOY_STOPPED_CODE, OfficeAlertService
from trapd.office.db import OfficeDatabase
from trapd.office.db.fleet import StopCode, StopReason
from trapd.office.fleet.night_evidence import collect_night_evidence
from trapd.office.fleet.status import (
    DeploymentSummary,
    StationSummary,
    group_by_deployment,
    load_summaries,
)
from trapd.office.fleet.status_text import describe_stop_reason

log = logging.getLogger(__name__)
# A model that crashes its stations must not be tried on each in turn.
MAX_REPLACEMENT_COUNT = 2
# How long a canary that no station can replace may make no progress. A solar station wakes daily.
STALL_TIMEOUT_S = 48 * 3600


class StageController:
    """Each method runs in the caller's transaction."""

    def __init__(self, database: OfficeDatabase, config: OfficeConfig, public_key: str, now_s: float) -> None:
        self._database = database
        self._config = config
        self._public_key = public_key
        self._now_s = now_s

    def load_summaries(self) -> list[StationSummary]:
        return load_summaries(self._database, self._config.office, self._public_key, self._now_s)

    def advance_deployments(self, connected_s: float = 0.0) -> None:
        """Advance each deployment in its canary stage. The office has been connected since `connected_s`."""
        if any(item.stage == "canary" for item in self._database.fleet.list_deployments()):
            for summary in group_by_deployment(self.load_summaries()):
                if summary.deployment.stage == "canary":
                    self._advance_deployment(summary, connected_s)
        self.update_alert()

    def release_deployment(self, summary: DeploymentSummary) -> None:
        deployment = summary.deployment
        self._database.fleet.update_deployment(deployment.model_copy(update={"stage": "released"}))
        self._database.fleet.save_stations(
            member.station.replace_target(deployment.target, self._now_s)
            for member in summary.members
            if member.station.desired.target != deployment.target
        )
        log.info("Released %s to all its stations", deployment.model_id)

    def halt_deployment(self, summary: DeploymentSummary, reason: StopReason | None) -> None:
        """Stop the deployment for `reason`, or cancel it. Unfinished stations keep their model."""
        changes = {"stage": "stopped", "stop_reason": reason} if reason else {"stage": "canceled"}
        self._database.fleet.update_deployment(summary.deployment.model_copy(update=changes))
        self._database.fleet.save_stations(
            member.station.replace_target(None, self._now_s)
            for member in summary.members
            if member.station.desired.target == summary.deployment.target
            and member.phase not in ("installed", "rejected")
        )

    def update_alert(self) -> None:
        """Keep one alert open for each stopped deployment."""
        alert_service = OfficeAlertService(self._database, self._config.notify)
        stopped = {
            item.id: item for item in self._database.fleet.list_deployments() if item.stage == "stopped"
        }
        for raised in self._database.list_open_alerts(COUNTY_ID, DEPLOY_STOPPED_CODE):
            if stopped.pop(raised.alert, None) is None:
                alert_service.clear_alert(raised, "The deployment is no longer stopped.", self._now_s)
        for deployment in stopped.values():
            cause = f"{deployment.model_id}: {describe_stop_reason(deployment, Translator())}"
            log.warning("Stopped the deployment of %s", cause)
            action = (
                "Run `trapd fleet status`, then `trapd fleet rollback` or `trapd fleet deploy --continue`."
            )
            alert = Alert(DEPLOY_STOPPED_CODE, "warning", cause, action)
            alert_service.raise_night_alert(COUNTY_ID, None, deployment.id, alert, self._now_s)

    def _advance_deployment(self, summary: DeploymentSummary, connected_s: float) -> None:
        canaries = summary.canaries
        installed = [canary for canary in canaries if canary.phase == "installed"]
        in_progress = [canary for canary in canaries if canary.is_in_progress(self._now_s, connected_s)]
        required_count = summary.deployment.canary_count
        reason = _find_rejection(canaries) or self._find_frame_jump(
            installed, summary.deployment.is_recommended
        )
        if not installed and not in_progress and len(canaries) >= required_count + MAX_REPLACEMENT_COUNT:
            reason = reason or _describe_unresponsive(canaries)
        if reason:
            self.halt_deployment(summary, reason)
            return
        missing_count = min(
            required_count - len(installed) - len(in_progress),
            required_count + MAX_REPLACEMENT_COUNT - len(canaries),
        )
        if self._add_canaries(summary, missing_count) or in_progress:
            return
        if installed:
            self._release_unless_nights_jump(summary, installed)
        elif {member.phase for member in summary.members if member.is_managed} == {"installed"}:
            # Each managed station ran the model already.
            self.release_deployment(summary)
        elif canaries and all(self._is_stalled(canary, connected_s) for canary in canaries):
            self.halt_deployment(summary, _describe_unresponsive(canaries))

    def _is_stalled(self, canary: StationSummary, connected_s: float) -> bool:
        """For a canary that has timed out: return whether it reports an error, or has long been silent."""
        if canary.connection == "online" and canary.progress and canary.progress.reason:
            return True
        return self._now_s >= max(canary.station.progress_s, connected_s) + STALL_TIMEOUT_S

    def _find_frame_jump(self, installed: list[StationSummary], is_recommended: bool) -> StopReason | None:
        """Ignore a change that the station's reviews confirm, if the model is better on held-out ones too."""
        changes = [
            change
            for canary in installed
            if canary.progress and (counts := canary.progress.counts)
            for change in list_count_changes(canary.station_id, counts.before, counts.after)
            if not (is_recommended and change.group in counts.confirmed_groups)
        ]
        return _to_stop_reason("count_jump", find_count_jump(changes, self._config.deploy.max_count_ratio))

    def _release_unless_nights_jump(
        self, summary: DeploymentSummary, installed: list[StationSummary]
    ) -> None:
        if not any(canary.progress and canary.progress.counts for canary in installed):
            evidence = collect_night_evidence(self._database, summary, self._config.office.zone, self._now_s)
            max_ratio = max(self._config.deploy.max_count_ratio, MIN_NIGHT_JUMP_RATIO)
            reason = _to_stop_reason("night_jump", find_count_jump(evidence.changes, max_ratio))
            if evidence.is_complete and evidence.overdue_ids and not evidence.changes:
                reason = StopReason(code="no_night", station_ids=evidence.overdue_ids)
            if reason:
                self.halt_deployment(summary, reason)
                return
            if not evidence.is_complete:
                return
        self.release_deployment(summary)

    def _add_canaries(self, summary: DeploymentSummary, max_count: int) -> int:
        """Give the model to up to `max_count` online stations, and return their number."""
        candidates = [
            item for item in summary.members if item.phase == "waiting" and item.connection == "online"
        ]
        if max_count <= 0 or not candidates:
            return 0
        deployment = summary.deployment
        # A station with many pests has the best evidence of a change in counts.
        candidates.sort(
            key=lambda item: (item.station_id in deployment.preferred_ids, self._get_pest_count(item)),
            reverse=True,
        )
        selected = [item.station.model_copy(update={"is_canary": True}) for item in candidates[:max_count]]
        self._database.fleet.save_stations(
            station.replace_target(deployment.target, self._now_s) for station in selected
        )
        return len(selected)

    def _get_pest_count(self, summary: StationSummary) -> int:
        """Return the highest count of a pest in the station's latest night, or 0."""
        today = datetime.fromtimestamp(self._now_s, self._config.office.zone).date()
        night = self._database.counts.get_latest_night(summary.station_id, today)
        counts = night.counts.items() if night else ()
        return max(
            (count or 0 for subject, count in counts if not subject.startswith(OTHER_GROUP)), default=0
        )


def _find_rejection(canaries: list[StationSummary]) -> StopReason | None:
    for canary in canaries:
        if canary.progress and canary.phase == "rejected":
            return StopReason(
                code="rejected", station_ids=(canary.station_id,), detail=canary.progress.reason
            )
    return None


def _describe_unresponsive(canaries: list[StationSummary]) -> StopReason:
    return StopReason(code="unresponsive", station_ids=tuple(canary.station_id for canary in canaries))


def _to_stop_reason(code: StopCode, jump: CountJump | None) -> StopReason | None:
    return StopReason(code=code, **jump._asdict()) if jump else None
