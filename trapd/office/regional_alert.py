"""Raises one alert for each rise of a migrant planthopper, or of another pest group, at several stations."""

import time
from collections.abc import Sequence
from datetime import date, datetime, timedelta
from uuid import uuid4

from trapd.config.office import OfficeConfig
from trapd.core.alerts import COUNTY_ID, Alert
from trapd.core.peaks import MIGRANT_LABELS
from trapd.core.regional_rise import BASELINE_NIGHTS, WINDOW_NIGHTS, RegionalRise, find_regional_rises
from trapd.i18n import Translator
from trapd.i18n.display_names import get_label_name
from trapd.mqtt.messages import AlertMessage
from trapd.office.alerts import REGIONAL_RISE_CODE, OfficeAlertService
from trapd.office.db import OfficeDatabase

# A rise that began earlier raises no alert.
MAX_RISE_AGE = timedelta(days=7)
# Twice the baseline, so that an older rise is not mistaken for a new one.
_HISTORY = MAX_RISE_AGE + timedelta(days=2 * BASELINE_NIGHTS)
MIN_CHECK_INTERVAL_S = 2.0
# With many stations, the interval grows so that the checks take this fraction of a core.
MAX_CPU_FRACTION = 0.002
MAX_NAMED_STATION_COUNT = 10


class RegionalRiseMonitor:
    def __init__(
        self, database: OfficeDatabase, alert_service: OfficeAlertService, config: OfficeConfig
    ) -> None:
        self._database = database
        self._alert_service = alert_service
        self._config = config.office
        self._next_check_s = 0.0

    def check_if_due(self, now_s: float) -> None:
        if time.monotonic() < self._next_check_s:
            return
        start_s = time.thread_time()
        self.check_stations(now_s)
        interval_s = (time.thread_time() - start_s) / MAX_CPU_FRACTION
        self._next_check_s = time.monotonic() + max(interval_s, MIN_CHECK_INTERVAL_S)

    def check_stations(self, now_s: float) -> None:
        """Raise, update and withdraw the alerts of recent rises. Call it outside a transaction."""
        today = datetime.fromtimestamp(now_s, self._config.zone).date()
        open_alerts = self._database.list_recent_open_alerts(COUNTY_ID, today - _HISTORY)
        extra_groups = self._database.counts.list_extra_pest_groups(today - _HISTORY, today)
        for subject in (*MIGRANT_LABELS, *extra_groups):
            matrix = self._database.counts.load_matrix(subject, today - _HISTORY, today)
            rises = find_regional_rises(matrix, self._config.peak_min_count, self._config.rise_min_stations)
            alerts = [alert for alert in open_alerts if alert.subject == subject]
            if rises or alerts:
                with self._database.transaction():
                    self._update_alerts(subject, rises, alerts, today - MAX_RISE_AGE, now_s)

    def _update_alerts(
        self,
        subject: str,
        rises: Sequence[RegionalRise],
        open_alerts: Sequence[AlertMessage],
        first_night: date,
        now_s: float,
    ) -> None:
        for rise in rises:
            if rise.first >= first_night:
                alert_id = next(
                    (item.alert for item in open_alerts if _matches_rise(item, rise)), str(uuid4())
                )
                alert = _build_rise_alert(subject, rise)
                self._alert_service.raise_night_alert(COUNTY_ID, rise.first, alert_id, alert, now_s)
        for raised in open_alerts:
            is_recent = raised.night is not None and raised.night >= first_night
            if is_recent and not any(_matches_rise(raised, rise) for rise in rises):
                self._alert_service.clear_alert(raised, "The revised counts show no such rise.", now_s)


def list_regional_alerts(database: OfficeDatabase, today: date) -> list[AlertMessage]:
    """Return the open alerts of the rises that began within MAX_RISE_AGE."""
    alerts = database.list_recent_open_alerts(COUNTY_ID, today - MAX_RISE_AGE)
    return [alert for alert in alerts if alert.code == REGIONAL_RISE_CODE]


def _matches_rise(alert: AlertMessage, rise: RegionalRise) -> bool:
    """Return whether `alert` is about `rise`, whose first night moves as counts arrive or are revised."""
    return alert.night is not None and rise.first - timedelta(days=WINDOW_NIGHTS) <= alert.night <= rise.last


def _build_rise_alert(subject: str, rise: RegionalRise) -> Alert:
    names = ", ".join(rise.station_ids[:MAX_NAMED_STATION_COUNT])
    if len(rise.station_ids) > MAX_NAMED_STATION_COUNT:
        names += f" and {len(rise.station_ids) - MAX_NAMED_STATION_COUNT} more"
    action = "Check the pictures, and begin scouting the field."
    if subject in MIGRANT_LABELS:
        action = "Check the pictures, and run `trapd forecast` for the dates to scout."
    return Alert(
        REGIONAL_RISE_CODE,
        "warning",
        f"{get_label_name(subject, Translator())}: counts rose together at {names}.",
        action,
        subject=subject,
        count=len(rise.station_ids),
        station_ids=rise.station_ids,
    )
