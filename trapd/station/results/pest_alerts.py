"""Applies the pest rules to a night's counts, and passes the alerts that hold to `AlertService`."""

from collections.abc import Collection
from datetime import date, timedelta
from sqlite3 import Connection

from trapd.core.alert_counts import AlertCounts, restore_alert_counts
from trapd.core.alert_rules import FIRST_ARRIVAL, SURGE, PestRules, evaluate_pest_rules
from trapd.core.alerts import Alert
from trapd.core.file_nights import MAX_ALERT_AGE, is_recent_night
from trapd.core.labels import BUILTIN_TAXONOMY
from trapd.core.schedule import DAY, Schedule
from trapd.station.db import alerts, nights, state
from trapd.station.db.nights import parse_night_date
from trapd.station.results.alerts import AlertService
from trapd.station.results.message_factory import Trigger

# A surge is measured against up to BASELINE_NIGHT_COUNT nights within BASELINE_PERIOD.
BASELINE_NIGHT_COUNT = 5
BASELINE_PERIOD = timedelta(days=14)


class PestAlertEvaluator:
    """Each method runs in the caller's transaction."""

    def __init__(
        self, alert_service: AlertService, schedule: Schedule, rules: PestRules, is_directory: bool
    ) -> None:
        self._alert_service = alert_service
        self._schedule = schedule
        self._rules = rules
        self._is_directory = is_directory

    def reevaluate_nights(
        self, connection: Connection, first_night: date, last_night: date, trigger: Trigger
    ) -> None:
        """Apply the pest rules again to the published counts of these nights."""
        for message in nights.list_night_messages(
            connection, first_night.isoformat(), last_night.isoformat()
        ):
            taxonomy = {**BUILTIN_TAXONOMY, **message.taxonomy}
            counts = restore_alert_counts(message.counts, message.groups, message.carried_over, taxonomy)
            night = message.night.isoformat()
            self.evaluate_night(connection, night, counts, message.confirmed_labels, trigger, {SURGE})

    def evaluate_night(
        self,
        connection: Connection,
        night: str,
        counts: AlertCounts,
        confirmed_labels: Collection[str],
        trigger: Trigger,
        revocable_codes: Collection[str],
    ) -> None:
        tonight = self._schedule.get_night(trigger.time_s)
        night_date = parse_night_date(night) or tonight
        baseline = nights.list_baseline_counts(
            connection, (night_date - BASELINE_PERIOD).isoformat(), night, BASELINE_NIGHT_COUNT
        )
        raisable_alerts = evaluate_pest_rules(self._rules, counts.certain, confirmed_labels, baseline)
        if self._is_directory:
            raisable_alerts = self._drop_backlog_alerts(connection, raisable_alerts, night_date, tonight)
        active_alerts = _select_raisable_or_open(
            connection,
            night,
            evaluate_pest_rules(
                self._rules, counts.reported, confirmed_labels, baseline, counts.carried_over
            ),
            raisable_alerts,
        )
        # A running count may dip, which revokes nothing. But a first arrival that the ended night refutes
        # is revoked, so that the true first arrival can still raise one.
        if state.is_night_over(connection, night_date):
            revocable_codes = {*revocable_codes, FIRST_ARRIVAL}
        self._alert_service.update_pest_alerts(
            connection, night, active_alerts, trigger, revocable_codes, counts.reported
        )

    def _drop_backlog_alerts(
        self, connection: Connection, candidates: list[Alert], night_date: date, tonight: date
    ) -> list[Alert]:
        """Drop the alerts of an old night, and a first arrival that an old night of its season precedes."""
        if not is_recent_night(night_date, tonight):
            return []
        season = self._schedule.season
        year = season.get_start_year(night_date)
        first_night = "{:04d}-{:02d}-{:02d}".format(year, *season.first)
        last_night = (tonight - MAX_ALERT_AGE - DAY).isoformat()
        arrived_names = nights.load_confirmed_labels(connection, first_night, last_night)
        return [
            alert for alert in candidates if alert.code != FIRST_ARRIVAL or alert.subject not in arrived_names
        ]


def _select_raisable_or_open(
    connection: Connection, night: str, active_alerts: list[Alert], raisable_alerts: list[Alert]
) -> list[Alert]:
    keys = {(alert.code, alert.subject) for alert in raisable_alerts}
    keys |= {(alert.code, alert.subject) for alert in alerts.list_open_night_alerts(connection, night)}
    return [alert for alert in active_alerts if (alert.code, alert.subject) in keys]
