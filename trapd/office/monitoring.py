"""Detects offline stations, and reconciles the office's data with each station's health message."""

from datetime import date, datetime, timedelta, timezone
from uuid import uuid4

from trapd.core.alerts import Alert
from trapd.core.liveness import get_station_state
from trapd.i18n import format_count
from trapd.mqtt.commands import ResendCommand
from trapd.mqtt.messages import PEST_ALERT_RETENTION, AlertMessage, HealthMessage
from trapd.mqtt.validation import MIN_NIGHT
from trapd.office.alerts import DUPLICATE_ID_CODE, OFFICE_CODES, OFFLINE_CODE, OfficeAlertService
from trapd.office.db import OfficeDatabase
from trapd.office.db.database import StationRecord
from trapd.reports.alert_text import OFFLINE_TEXTS

DUPLICATE_ID_EXPIRY_S = 6 * 3600
MIN_RESEND_INTERVAL_S = 3600
RESEND_COMMAND_TTL = timedelta(minutes=30)
# As many as fit in MAX_COMMAND_BYTES: eight years of consecutive nights.
MAX_KNOWN_REVISIONS = 3000
# A pest alert's code, subject and night.
_PestKey = tuple[str, str | None, date | None]


class StationMonitor:
    def __init__(
        self, database: OfficeDatabase, alert_service: OfficeAlertService, offline_timeout_s: float
    ) -> None:
        self._database = database
        self._revision_log = database.revision_log
        self._alert_service = alert_service
        self._offline_timeout_s = offline_timeout_s

    def check_stations(self, is_broker_unreachable: bool, now_s: float) -> None:
        """Raise and clear offline alerts, and clear the duplicate-id alerts that have expired."""
        reported_offline = self._database.get_stations_with_open_alert(OFFLINE_CODE)
        for station in self._database.list_stations():
            station_id = station.station_id
            state = get_station_state(
                station.last_seen_s,
                bool(station.is_online),
                station.sleeping_until_s,
                now_s,
                self._offline_timeout_s,
            )
            if state == "silent" and station_id not in reported_offline:
                alert = _build_offline_alert(station, now_s, is_broker_unreachable)
                self._alert_service.raise_alert(station_id, alert, now_s)
            elif state != "silent" and station_id in reported_offline:
                reason = "The station is sending messages again."
                self._alert_service.clear_alerts_with_code(station_id, OFFLINE_CODE, reason, now_s)
        for station_id in self._database.expire_duplicate_ids(now_s - DUPLICATE_ID_EXPIRY_S):
            reason = "Only one station uses this id now."
            self._alert_service.clear_alerts_with_code(station_id, DUPLICATE_ID_CODE, reason, now_s)

    def reconcile_station(self, health: HealthMessage, now_s: float) -> ResendCommand | None:
        """Clear the alerts that `health` no longer lists, and return a command for any missing data."""
        # Only with an empty outbox does `health` come after everything that it describes.
        if health.pending_message_count or health.alerts is None:
            return None
        if health.database_id and health.inventory:
            self._revision_log.register_database(health.station, health.database_id)
        self._delete_retracted_nights(health, now_s)
        self._clear_resolved_alerts(health, now_s)
        if not self._is_missing_alerts(health) and not self._is_missing_nights(health):
            self._database.reset_resend_request(health.station)
            return None
        if not self._database.claim_resend_request(health.station, now_s, MIN_RESEND_INTERVAL_S):
            return None
        # Without an inventory, request only the alerts.
        first = health.inventory.first if health.inventory else MIN_NIGHT
        last = health.inventory.last if health.inventory else MIN_NIGHT
        return ResendCommand(
            id=str(uuid4()),
            expires=datetime.fromtimestamp(now_s, timezone.utc) + RESEND_COMMAND_TTL,
            first=first,
            last=last,
            known_revisions=self._revision_log.get_revisions(
                health.station, first, last, MAX_KNOWN_REVISIONS
            ),
        )

    def _is_missing_alerts(self, health: HealthMessage) -> bool:
        return not all(
            self._database.has_raised_alert(health.station, alert.id) for alert in health.alerts or ()
        )

    def _is_missing_nights(self, health: HealthMessage) -> bool:
        inventory = health.inventory
        if inventory is None:
            return False
        totals = self._revision_log.get_totals(health.station, inventory.first, inventory.last)
        return totals.night_count < inventory.nights or totals.revision_sum < inventory.revisions

    def _delete_retracted_nights(self, health: HealthMessage, now_s: float) -> None:
        """Delete the nights that a station reported while its clock was wrong, and no longer holds.

        A restored database also lacks nights, which must stay. So a night after the inventory must be in the
        future by both clocks, and one before it must be from this very database.
        """
        if health.database_id and health.inventory:
            self._database.delete_nights_before(health.station, health.inventory.first, health.database_id)
        office_date = datetime.fromtimestamp(now_s, health.time.tzinfo).date()
        last_held = health.inventory.last if health.inventory else MIN_NIGHT
        self._database.delete_nights_after(health.station, max(office_date, health.time.date(), last_held))

    def _clear_resolved_alerts(self, health: HealthMessage, now_s: float) -> None:
        """Clear alerts whose clearing message was lost. `health` lists only recent nights' pest alerts."""
        first_night = health.time.date() - PEST_ALERT_RETENTION
        open_alerts = self._database.list_recent_open_alerts(health.station, first_night)
        listed_ids = {listed.id for listed in health.alerts or ()}
        # A new database raises the same alert under another id.
        listed_keys = {_get_pest_key(alert) for alert in open_alerts if alert.alert in listed_ids}
        for alert in open_alerts:
            if alert.time >= health.time or _is_still_open(alert, health, listed_keys):
                continue
            # A database that lacks a night's sweeps lacks its alerts too, which does not refute them.
            if alert.night is None or self._holds_stored_version(health, alert.night):
                self._alert_service.clear_alert(alert, "The station no longer reports this.", now_s)

    def _holds_stored_version(self, health: HealthMessage, night: date) -> bool:
        """Return False if the office's version of `night` is from another database than `health`."""
        stored = self._database.get_night_message(health.station, night)
        if stored is None:
            return True
        received_revisions = self._revision_log.get_revisions(health.station, night, night, limit=1)
        # 0.1.0 names no database, but another one shows as a higher revision that was rejected.
        is_latest = health.database_id is not None or received_revisions.get(night) == stored.revision
        return stored.database_id == health.database_id and is_latest


def _build_offline_alert(station: StationRecord, now_s: float, is_broker_unreachable: bool) -> Alert:
    silence_min = round((now_s - station.last_seen_s) / 60)
    cause = f"No message has arrived from this station for {format_count(silence_min, 'minute')}."
    if is_broker_unreachable:
        cause += " The office itself cannot reach the broker."
    elif station.offline_reason and not station.is_online:
        fault_code = f"offline_{station.offline_reason}"
        text = OFFLINE_TEXTS[fault_code]
        return Alert(OFFLINE_CODE, "warning", f"{cause} {text.cause}", text.action, fault_code=fault_code)
    return Alert(OFFLINE_CODE, "warning", cause, "Check its power and its link.")


def _get_pest_key(alert: AlertMessage) -> _PestKey:
    return alert.code, alert.subject, alert.night


def _is_still_open(alert: AlertMessage, health: HealthMessage, listed_keys: set[_PestKey]) -> bool:
    # `health` says nothing about the office's own alerts, or about undated pest alerts.
    if alert.code in OFFICE_CODES:
        return True
    if alert.night:
        return _get_pest_key(alert) in listed_keys
    return bool(alert.subject) or alert.code in health.open_alerts
