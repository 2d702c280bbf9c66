"""Raises each alert once, and clears it once. The rules themselves are in `trapd.core.alert_rules`.

While an alert is open, its stored message is kept current without being published: subscribers learn a pest's
count from `night`, and any other cause from `health`. Only a major revision of a count is published.
"""

import itertools
import logging
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from sqlite3 import Connection

from trapd.core.alert_rules import (
    ABOVE_THRESHOLD,
    FIRST_ARRIVAL,
    CheckResults,
    is_major_revision,
    update_debounce_state,
)
from trapd.core.alerts import SEVERITY_RANKS, Alert
from trapd.core.night_counts import Counts
from trapd.core.records import EquipmentChange, ModelMetadata
from trapd.core.schedule import Schedule
from trapd.errors import TrapdError
from trapd.mqtt.messages import AlertMessage
from trapd.station.db import alerts, outbox, state, sweeps
from trapd.station.db.alerts import StoredAlert
from trapd.station.db.nights import parse_night_date
from trapd.station.results.message_factory import MessageFactory, Trigger

log = logging.getLogger(__name__)


def validate_thresholds(thresholds: Mapping[str, int], model: ModelMetadata) -> None:
    """Raise TrapdError if a threshold names neither a label nor a group of `model`."""
    known_names = dict.fromkeys([*model.groups.values(), *model.groups])
    unknown_names = thresholds.keys() - known_names.keys()
    if unknown_names:
        raise TrapdError(
            f"[alerts] thresholds contains {min(unknown_names)}, which is not a label or group of the model. "
            f"Use one of: {', '.join(known_names)}."
        )


class AlertService:
    """Each method runs in the caller's transaction."""

    def __init__(self, message_factory: MessageFactory, schedule: Schedule) -> None:
        self._message_factory = message_factory
        self._schedule = schedule

    def apply_checks(
        self, connection: Connection, checks: CheckResults, trigger: Trigger
    ) -> list[EquipmentChange]:
        """Debounce `checks`, raise or clear the equipment alerts, and return those changes."""
        open_alerts = alerts.get_open_equipment_alerts(connection)
        changes = []
        for component, alert in checks.items():
            is_faulty = alert is not None
            debounce = state.load_debounce_state(connection, component)
            debounce = update_debounce_state(component, debounce, is_faulty)
            state.save_debounce_state(connection, component, debounce)
            is_open = component.value in open_alerts
            if debounce.is_raised == is_faulty and is_open != is_faulty:
                change = EquipmentChange(trigger.id, trigger.time_s, component, alert)
                self.apply_equipment_change(connection, change)
                changes.append(change)
            elif alert and is_open:
                _update_equipment_alert(connection, open_alerts[component.value].message, alert)
        return changes

    def apply_equipment_change(self, connection: Connection, change: EquipmentChange) -> None:
        """Raise, update or clear the component's alert without debouncing."""
        component = change.component
        trigger = Trigger(change.id, change.time_s)
        debounce = state.load_debounce_state(connection, component)
        state.save_debounce_state(
            connection, component, replace(debounce, is_raised=change.alert is not None)
        )
        open_alert = alerts.get_open_equipment_alerts(connection).get(component.value)
        if change.alert and not open_alert:
            self._raise_alert(connection, change.alert, trigger)
        elif open_alert and not change.alert:
            reason = f"The {component.value.replace('_', '-')} alert is over."
            self._clear_alert(connection, open_alert, reason, trigger)
        elif open_alert and change.alert:
            _update_equipment_alert(connection, open_alert.message, change.alert)

    def update_pest_alerts(
        self,
        connection: Connection,
        night: str,
        active_alerts: Iterable[Alert],
        trigger: Trigger,
        revocable_codes: Collection[str],
        counts: Counts | None = None,
    ) -> None:
        """Raise the new ones of `active_alerts`, and update the open ones.

        An inactive alert is cleared if its code is revocable, and otherwise gets its count from `counts`.
        The call is a revision, as opposed to a night's progress, if a threshold alert is revocable.
        """
        active = {(alert.code, alert.subject): alert for alert in active_alerts}
        stored = {
            (alert.code, alert.subject): alert for alert in alerts.list_open_night_alerts(connection, night)
        }
        for key in sorted(stored.keys() - active.keys(), key=str):
            if stored[key].code in revocable_codes:
                reason = "The count was revised, and no longer calls for this alert."
                self._clear_alert(connection, stored[key], reason, trigger)
            elif counts:
                message = stored[key].message
                count = counts.get_count(message.subject or "")
                _save_if_changed(connection, message, message.replace_count(count, message.is_uncertain))

        by_severity = sorted(active.values(), key=lambda alert: SEVERITY_RANKS[alert.severity])
        # Only its most severe alert announces the revision of a subject's count.
        most_severe = {alert.subject: alert for alert in by_severity}
        is_revision = ABOVE_THRESHOLD in revocable_codes
        for key, alert in active.items():
            if key in stored:
                may_announce = is_revision and alert is most_severe[alert.subject]
                self._update_pest_alert(connection, stored[key].message, alert, trigger, may_announce)
            elif alert.code == FIRST_ARRIVAL:
                self._raise_first_arrival(connection, alert, night, trigger)
            else:
                self._raise_alert(connection, alert, trigger, night)

    def _update_pest_alert(
        self,
        connection: Connection,
        message: AlertMessage,
        alert: Alert,
        trigger: Trigger,
        may_announce: bool,
    ) -> None:
        """Store `alert` as the content of `message`. Publish it if revisions add up to a major one."""
        updated = message.replace_content(alert)
        if updated.count != message.count:
            reference_count = alerts.load_reference_count(connection, message.alert)
            if reference_count is None:
                reference_count = message.count or 0
            is_announced = may_announce and is_major_revision(reference_count, updated.count or 0)
            is_pending = may_announce and not is_announced
            alerts.save_reference_count(connection, message.alert, reference_count if is_pending else None)
            if is_announced:
                changes = {"revision": (message.revision or 0) + 1, "previous_count": reference_count}
                updated = updated.model_copy(update=changes)
                self._announce_revision(connection, updated, alert, trigger)
        _save_if_changed(connection, message, updated)

    def _announce_revision(
        self, connection: Connection, message: AlertMessage, alert: Alert, trigger: Trigger
    ) -> None:
        """Publish `message` again with a new id and time, so that it is not dropped as a duplicate."""
        new_message = self._message_factory.build_raised_message(alert, trigger, message.night)
        changes = {"id": new_message.id, "time": new_message.time}
        outbox.enqueue_message(connection, message.model_copy(update=changes))
        log.warning("Alert revised from %s: %s", message.previous_count, message.cause)

    def _raise_first_arrival(
        self, connection: Connection, alert: Alert, night: str, trigger: Trigger
    ) -> None:
        """Raise `alert` unless its season has one in an earlier night, and clear those of later nights."""
        year = self._get_season_year(night, trigger)
        season_alerts = [
            stored
            for stored in alerts.list_open_alerts_with_code(connection, FIRST_ARRIVAL)
            if stored.subject == alert.subject and self._get_season_year(stored.night, trigger) == year
        ]
        if not all(_is_later_night(stored.night, night) for stored in season_alerts):
            return
        for stored in season_alerts:
            self._clear_alert(connection, stored, f"The first arrival was earlier, on {night}.", trigger)
        self._raise_alert(connection, alert, trigger, night)

    def _get_season_year(self, night: str | None, trigger: Trigger) -> int:
        night_date = parse_night_date(night) or self._schedule.get_night(trigger.time_s)
        return self._schedule.season.get_start_year(night_date)

    def _raise_alert(
        self, connection: Connection, alert: Alert, trigger: Trigger, night: str | None = None
    ) -> None:
        message = self._message_factory.build_raised_message(alert, trigger, parse_night_date(night))
        if night:
            alert_id = self._derive_pest_alert_id(connection, alert, night, trigger.time_s)
            message = message.model_copy(update={"id": alert_id, "alert": alert_id})
        # A pest alert follows the night's latest sweep, if that is later assigned to another night.
        night_sweeps = sweeps.list_night_sweeps(connection, night) if night else []
        alerts.insert_alert(connection, message, night, night_sweeps[-1].id if night_sweeps else None)
        outbox.enqueue_message(connection, message)
        log.warning("Alert: %s %s", alert.cause, alert.action)

    def _derive_pest_alert_id(self, connection: Connection, alert: Alert, night: str, time_s: float) -> str:
        """Return an unused id that depends on no sweep, so a station that lost the alert repeats its id."""
        triggers = (Trigger(f"{night} {index}", time_s) for index in itertools.count())
        alert_ids = (self._message_factory.build_raised_message(alert, trigger).id for trigger in triggers)
        return next(alert_id for alert_id in alert_ids if not alerts.has_alert(connection, alert_id))

    def _clear_alert(self, connection: Connection, alert: StoredAlert, reason: str, trigger: Trigger) -> None:
        message = self._message_factory.build_cleared_message(alert.message, reason, trigger)
        alerts.close_alert(connection, alert.id)
        outbox.enqueue_message(connection, message)
        log.info("%s", reason)


def _update_equipment_alert(connection: Connection, message: AlertMessage, alert: Alert) -> None:
    _save_if_changed(connection, message, message.replace_content(alert))


def _save_if_changed(connection: Connection, message: AlertMessage, updated: AlertMessage) -> None:
    if updated != message:
        alerts.update_alert_message(connection, updated)


def _is_later_night(night: str | None, other_night: str) -> bool:
    """Return whether `night` is after `other_night`. Undated nights have no order."""
    night_date = parse_night_date(night)
    other_date = parse_night_date(other_night)
    return bool(night_date and other_date and night_date > other_date)
