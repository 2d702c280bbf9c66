"""Each station's connection state and open alerts, and how urgently it needs attention."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from trapd.core.alerts import Severity
from trapd.core.liveness import StationState, get_station_state
from trapd.core.schedule import DAY
from trapd.mqtt.messages import PEST_ALERT_RETENTION, AlertMessage
from trapd.office.alerts import OFFLINE_CODE
from trapd.office.db.open_alerts import OpenAlertRow
from trapd.office.db.profiles import StationProfile
from trapd.office.reports import DECOMMISSIONED_AFTER_S
from trapd.office.views.context import get_dashboard_context, get_database, get_today

# "imported": only an import knows the station. "retired": it has been silent for a year.
DisplayState = StationState | Literal["imported", "retired"]
_SEVERITY_RANKS: dict[Severity | None, int] = {None: 0, "notice": 1, "warning": 2, "critical": 3}
_STATE_SEVERITIES: dict[DisplayState, Severity] = {"silent": "critical", "offline": "warning"}


class StationStatus(NamedTuple):
    profile: StationProfile
    state: DisplayState
    # The most severe first.
    alerts: Sequence[OpenAlertRow]

    @property
    def is_active(self) -> bool:
        return self.state not in ("imported", "retired")

    @property
    def severity(self) -> Severity | None:
        severities = [_STATE_SEVERITIES.get(self.state), *(alert.severity for alert in self.alerts[:1])]
        return max(severities, key=_SEVERITY_RANKS.__getitem__)

    @property
    def needs_attention(self) -> bool:
        return self.severity in ("warning", "critical")

    @property
    def priority(self) -> tuple[bool, int, bool]:
        """Higher is worse. At equal severity, pests come before equipment."""
        severity = self.severity
        is_pest = any(alert.is_pest and alert.severity == severity for alert in self.alerts)
        return self.is_active, _SEVERITY_RANKS[severity], is_pest

    def list_alert_messages(self) -> list[AlertMessage]:
        return [alert.parse_message() for alert in self.alerts]


def load_statuses(profiles: Sequence[StationProfile]) -> list[StationStatus]:
    today = get_today()
    alerts_by_station = get_database().open_alerts.list_by_station(today - DAY - PEST_ALERT_RETENTION, today)
    context = get_dashboard_context()
    now_s = context.get_time_s()
    statuses = []
    for profile in profiles:
        state = _get_display_state(profile, now_s, context.config.office.offline_timeout_s)
        # The state already says whether the station is silent.
        alerts = [row for row in alerts_by_station.get(profile.station_id, ()) if row.code != OFFLINE_CODE]
        alerts.sort(key=lambda row: (-_SEVERITY_RANKS[row.severity], not row.is_pest))
        statuses.append(StationStatus(profile, state, [] if state == "retired" else alerts))
    return statuses


def _get_display_state(profile: StationProfile, now_s: float, timeout_s: float) -> DisplayState:
    if profile.last_seen_s is None:
        return "imported"
    if now_s - profile.last_seen_s > DECOMMISSIONED_AFTER_S:
        return "retired"
    is_online = profile.is_online is not False
    return get_station_state(profile.last_seen_s, is_online, profile.sleeping_until_s, now_s, timeout_s)
