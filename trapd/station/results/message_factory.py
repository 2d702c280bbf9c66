"""Maps sweeps, night summaries and alerts to MQTT messages."""

from dataclasses import dataclass
from datetime import date, datetime
from typing import TypedDict
from uuid import NAMESPACE_URL, uuid5

from trapd.core.alerts import Alert
from trapd.core.detections import count_labels
from trapd.core.labels import select_custom_subjects
from trapd.core.night_summary import NightSummary, mask_unobserved
from trapd.core.records import SweepRecord
from trapd.core.schedule import Schedule
from trapd.mqtt.message_parts import EffortInfo, FaultInfo, LabelInfo
from trapd.mqtt.messages import AlertMessage, NightMessage, SweepMessage


@dataclass(frozen=True)
class Trigger:
    """The event that causes a message. Alert ids derive from `id`, so a replay produces the same ids."""

    id: str
    time_s: float


class Envelope(TypedDict):
    station: str
    time: datetime


class MessageFactory:
    def __init__(self, station_id: str, schedule: Schedule) -> None:
        self._station_id = station_id
        self._schedule = schedule

    def build_envelope(self, time_s: float) -> Envelope:
        """Return the fields that every message has."""
        return {"station": self._station_id, "time": self._schedule.to_local_time(time_s)}

    def build_sweep_message(self, sweep: SweepRecord) -> SweepMessage:
        run = sweep.run
        counts = count_labels((observation.label for observation in sweep.observations), sweep.model.groups)
        is_observed = sweep.stops_observed > 0
        return SweepMessage(
            **self.build_envelope(run.started_s + run.duration_s),
            id=sweep.id,
            night=None if run.clock_source == "none" else self._schedule.get_night(run.started_s),
            counts=mask_unobserved(counts, is_observed),
            groups=mask_unobserved(sweep.model.sum_by_group(counts), is_observed),
            complete=sweep.is_complete,
            is_occluded=sweep.is_occluded,
            is_lower_bound=sweep.is_occluded or not sweep.is_complete,
            cause=FaultInfo.from_fault(run.fault) if run.fault and not sweep.is_complete else None,
            started=self._schedule.to_local_time(run.started_s),
            clock=run.clock_source,
            duration_s=round(run.duration_s, 1),
            stops_planned=sweep.stops_planned,
            stops_observed=sweep.stops_observed,
            coverage=round(sweep.coverage, 4),
            model=sweep.model.id,
            runtime=sweep.runtime,
        )

    def build_night_message(self, summary: NightSummary, revision: int, time_s: float) -> NightMessage:
        effort = summary.effort
        return NightMessage(
            **self.build_envelope(time_s),
            night=summary.night,
            revision=revision,
            status=summary.status,
            method=summary.plate_kind,
            counts=summary.label_counts,
            groups=summary.group_counts,
            is_lower_bound=summary.is_lower_bound,
            intervals=summary.label_intervals,
            group_intervals=summary.group_intervals,
            calibration_source=summary.calibration_source,
            site_audited=summary.is_site_audited,
            reviewed=summary.reviewed_count,
            model_counts=summary.model_counts,
            confirmed_labels=summary.confirmed_labels,
            carried_over=summary.carried_over,
            incomplete_reasons=[FaultInfo.from_fault(fault) for fault in summary.incomplete_reasons],
            plate_changed=summary.plate_changed,
            effort=EffortInfo(
                planned_minutes=effort.planned_minutes,
                lamp_minutes=effort.lamp_minutes,
                rain_minutes=effort.rain_minutes,
                sweeps=effort.sweep_count,
                complete_sweeps=effort.complete_sweep_count,
                coverage=effort.coverage,
                clock_trusted=effort.is_clock_trusted,
            ),
            model=summary.model_id,
            runtime=summary.runtime,
            labels={
                subject: LabelInfo(**info._asdict())
                for subject, info in select_custom_subjects(summary.taxonomy).items()
            },
        )

    def build_raised_message(self, alert: Alert, trigger: Trigger, night: date | None = None) -> AlertMessage:
        alert_id = self._derive_id(trigger.id, alert.code, alert.subject, night)
        return AlertMessage.from_alert(alert, alert_id, night, **self.build_envelope(trigger.time_s))

    def build_cleared_message(self, raised: AlertMessage, reason: str, trigger: Trigger) -> AlertMessage:
        changes = {
            **self.build_envelope(trigger.time_s),
            "id": self._derive_id(raised.id, "cleared"),
            "state": "cleared",
            "severity": "notice",
            "cause": reason,
            "action": "Nothing needs doing.",
        }
        return raised.model_copy(update=changes)

    def _derive_id(self, *values: str | date | None) -> str:
        """Return a deterministic UUID. It hashes the repr of `values`, so their types must not change."""
        return str(uuid5(NAMESPACE_URL, f"trapd/{self._station_id}/{values}"))
