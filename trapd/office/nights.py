"""Stores the received nights, and reports conflicts between a station's databases."""

from uuid import NAMESPACE_URL, uuid5

from trapd.core.alerts import Alert
from trapd.i18n import format_count
from trapd.mqtt.messages import NightMessage
from trapd.office.alerts import NIGHT_CONFLICT_CODE, OfficeAlertService
from trapd.office.db import OfficeDatabase
from trapd.office.night_versions import (
    Lineage,
    Resolution,
    get_main_count,
    have_same_counts,
    resolve_versions,
)


class NightIngester:
    def __init__(self, database: OfficeDatabase, alert_service: OfficeAlertService) -> None:
        self._database = database
        self._revision_log = database.revision_log
        self._alert_service = alert_service

    def add_message(self, message: NightMessage, payload: str, now_s: float) -> None:
        """Store `message`, whose JSON text is `payload`, unless a better version of its night is stored."""
        stored = self._database.get_night_message(message.station, message.night)
        resolution = resolve_versions(stored, message)
        is_new = self._revision_log.claim_version(message)
        is_diverged = resolution.lineage is Lineage.DIVERGED
        # A redelivered version was judged before. Judging it again could swap two diverged versions back.
        if is_diverged and not is_new:
            resolution = Resolution(Lineage.DIVERGED, is_accepted=False)
        if resolution.is_accepted:
            self._database.save_night(message, payload)
            self._alert_service.update_night_counts(message)
        self._revision_log.save_receipt(message)
        if stored and is_diverged:
            self._report_conflict(stored, message, resolution, now_s)

    def _report_conflict(
        self, stored: NightMessage, message: NightMessage, resolution: Resolution, now_s: float
    ) -> None:
        """Raise, update or clear the alert about the night of `message`, which diverged from `stored`."""
        alert_id = _derive_conflict_id(message)
        if resolution.is_conflict:
            kept, discarded = (message, stored) if resolution.is_accepted else (stored, message)
            alert = _build_conflict_alert(kept, discarded)
            self._alert_service.raise_night_alert(message.station, message.night, alert_id, alert, now_s)
        elif resolution.is_accepted and have_same_counts(stored, message):
            reason = "The station and the office now have the same count."
            self._alert_service.clear_alert_with_id(message.station, alert_id, reason, now_s)


def _derive_conflict_id(message: NightMessage) -> str:
    """Return the same id for each revision of a night from one database, so that it is reported once."""
    name = f"trapd-office/{message.station}/{message.night}/{message.database_id}"
    return str(uuid5(NAMESPACE_URL, name))


def _build_conflict_alert(kept: NightMessage, discarded: NightMessage) -> Alert:
    cause = (
        "The station's database was restored or replaced, and its counts of this night differ. "
        f"The office chose {_describe_version(kept)} over {_describe_version(discarded)}."
    )
    action = "Use the office's count, and check the station's pictures if in doubt."
    return Alert(NIGHT_CONFLICT_CODE, "warning", cause, action, count=get_main_count(kept))


def _describe_version(message: NightMessage) -> str:
    count = get_main_count(message)
    sweeps = format_count(message.effort.sweeps, "sweep")
    return f"{'no count' if count is None else count} ({message.status}, {sweeps})"
