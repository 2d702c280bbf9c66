"""Stores each alert once, and queues a notification for each recipient that subscribes to it."""

from collections.abc import Mapping
from datetime import date, datetime, timedelta, timezone
from uuid import uuid4

from trapd.config.office import RecipientConfig
from trapd.core.alert_rules import ABOVE_THRESHOLD
from trapd.core.alerts import COUNTY_ID, SEVERITY_RANKS, Alert, Severity
from trapd.mqtt.messages import AlertMessage, HealthMessage, NightMessage
from trapd.office.db import AlertRecord, OfficeDatabase
from trapd.office.night_versions import get_main_count

# The codes of the alerts that the office itself raises.
OFFLINE_CODE = "silent"
DUPLICATE_ID_CODE = "shared_id"
NIGHT_CONFLICT_CODE = "night_conflict"
REGIONAL_RISE_CODE = "regional_rise"
BACKUP_FAILED_CODE = "office_backup"
RECOVERED_CODE = "office_recovered"
DEPLOY_STOPPED_CODE = "deploy_stopped"
OFFICE_CODES = (
    OFFLINE_CODE,
    DUPLICATE_ID_CODE,
    NIGHT_CONFLICT_CODE,
    REGIONAL_RISE_CODE,
    BACKUP_FAILED_CODE,
    RECOVERED_CODE,
    DEPLOY_STOPPED_CODE,
)
# Older pest alerts are stored without a notification: nobody can act on them, and a new office receives
# whole seasons of them.
MAX_NOTIFIED_ALERT_AGE = timedelta(days=45)


class OfficeAlertService:
    def __init__(self, database: OfficeDatabase, recipients: Mapping[str, RecipientConfig]) -> None:
        self._database = database
        self._recipients = recipients

    def add_message(self, message: AlertMessage, now_s: float) -> None:
        """Store a message that raises or clears an alert. Messages may repeat, and arrive in either order."""
        record = self._database.save_alert_message(message) or self._save_revision(message)
        if record is None or record.raised is None:
            return
        if message.night and message.night < _to_utc_time(now_s).date() - MAX_NOTIFIED_ALERT_AGE:
            return
        # The clearing goes to the recipients of the raising, so both use the raising's severity.
        severity = record.raised.severity
        if message.state == "raised":
            self._enqueue_notifications(record.raised, severity, now_s)
        if record.cleared:
            self._enqueue_notifications(record.cleared, severity, now_s)

    def update_night_counts(self, night: NightMessage) -> None:
        """Give the night's open alerts its counts, without a notification."""
        counts = night.subject_counts
        for raised in self._database.list_open_night_alerts(night.station, night.night):
            count = counts.get(raised.subject or "")
            if raised.code == NIGHT_CONFLICT_CODE:
                self._save_if_changed(raised, raised.model_copy(update={"count": get_main_count(night)}))
            elif count is not None:
                is_uncertain = raised.code == ABOVE_THRESHOLD and raised.subject not in night.confirmed_labels
                self._save_if_changed(raised, raised.replace_count(count, is_uncertain))

    def update_causes(self, health: HealthMessage) -> None:
        """Give the open alerts without a night the texts that `health` lists, without a notification."""
        for listed in health.alerts or ():
            raised = self._database.get_open_alert(health.station, listed.id)
            if raised and listed.detail:
                self._save_if_changed(raised, raised.model_copy(update=dict(listed.detail)))

    def raise_alert(self, station_id: str, alert: Alert, now_s: float) -> None:
        """Raise one of the office's own alerts, unless the station has an open one with the same code."""
        if not self._database.list_open_alerts(station_id, alert.code):
            self._add_alert(station_id, None, str(uuid4()), alert, now_s)

    def raise_night_alert(
        self, station_id: str, night: date | None, alert_id: str, alert: Alert, now_s: float
    ) -> None:
        """Raise an alert of the office's, about `night` if any. If `alert_id` is open, only update it."""
        if raised := self._database.get_open_alert(station_id, alert_id):
            self._save_if_changed(raised, raised.replace_content(alert))
        else:
            self._add_alert(station_id, night, alert_id, alert, now_s)

    def clear_alert(self, raised: AlertMessage, reason: str, now_s: float) -> None:
        changes = {
            "id": str(uuid4()),
            "time": _to_utc_time(now_s),
            "state": "cleared",
            "cause": reason,
            "severity": "notice",
        }
        self.add_message(raised.model_copy(update=changes), now_s)

    def clear_alerts_with_code(self, station_id: str, code: str, reason: str, now_s: float) -> None:
        for raised in self._database.list_open_alerts(station_id, code):
            self.clear_alert(raised, reason, now_s)

    def clear_alert_with_id(self, station_id: str, alert_id: str, reason: str, now_s: float) -> None:
        if raised := self._database.get_open_alert(station_id, alert_id):
            self.clear_alert(raised, reason, now_s)

    def _add_alert(
        self, station_id: str, night: date | None, alert_id: str, alert: Alert, now_s: float
    ) -> None:
        message = AlertMessage.from_alert(
            alert, alert_id, night, station=station_id, time=_to_utc_time(now_s)
        )
        self.add_message(message, now_s)

    def _save_revision(self, message: AlertMessage) -> AlertRecord | None:
        """Store a message that raises a known alert again. Return None if it says nothing new."""
        raised, cleared = self._database.get_alert(message.station, message.alert)
        if raised is None or message.state != "raised":
            return None
        if cleared:
            # A station that lost the record of a withdrawn pest alert raises the next one under the same id.
            is_new = message.subject is not None and message.time > max(raised.time, cleared.time)
        else:
            is_new = (message.revision or 0) > (raised.revision or 0)
        if not is_new:
            return None
        # The same recipients get each message of an alert.
        revised = message.model_copy(update={"severity": raised.severity})
        self._database.update_raised_message(revised)
        return AlertRecord(revised, cleared=None)

    def _save_if_changed(self, raised: AlertMessage, updated: AlertMessage) -> None:
        if updated != raised:
            self._database.update_raised_message(updated)

    def _enqueue_notifications(self, message: AlertMessage, severity: Severity, now_s: float) -> None:
        station_ids = message.station_ids if message.station == COUNTY_ID else (message.station,)
        for name, recipient in self._recipients.items():
            is_severe_enough = SEVERITY_RANKS[severity] >= SEVERITY_RANKS[recipient.severity]
            # An alert about the office itself names no station.
            if is_severe_enough and (not station_ids or any(map(recipient.matches_station, station_ids))):
                self._database.enqueue_notification(name, message, now_s)


def _to_utc_time(time_s: float) -> datetime:
    return datetime.fromtimestamp(int(time_s), timezone.utc)
