"""The table of `trapd watch`: all stations, from their status and health messages."""

from datetime import datetime
from typing import NamedTuple

from rich.table import Table
from rich.text import Text

from trapd.core.labels import PLANTHOPPER_GROUP, list_pest_groups
from trapd.core.liveness import get_station_state
from trapd.i18n import format_count
from trapd.mqtt.message_parts import LatestNight
from trapd.mqtt.messages import HealthMessage, OpenAlert, StatusMessage
from trapd.mqtt.validation import StationMessage
from trapd.office.notifications.formatting import format_night_count, sanitize_text
from trapd.utils.sorting import get_natural_sort_key

ALERT_ID_PREFIX_LENGTH = 8
MAX_COUNT_TEXT_LENGTH = 40
MAX_NAME_LENGTH = 12
_REASON_TEXTS = {"stopped": "stopped", "sleeping": "did not wake", "connection_lost": "link lost"}
# In a migration every station has a first arrival, which must not push an outbreak off the screen.
_PRIORITY_BY_ALERT_CODE = {"above_threshold": 3, "first_arrival": 1}
_DEFAULT_PRIORITY = 2
# These columns are never truncated. The last column, Alerts, takes the remaining width.
_FIXED_HEADINGS = ("Station", "State", "Heard", "Night", "Count")


class _State(NamedTuple):
    text: str
    # False if the station needs attention.
    is_expected: bool = False


class _Row(NamedTuple):
    station_id: str
    # 0 if the station needs no attention.
    priority: int
    cells: list[Text]


class StatusTable:
    def __init__(self, offline_timeout_s: float) -> None:
        self._offline_timeout_s = offline_timeout_s
        self._offline_messages: dict[str, StatusMessage] = {}
        self._health_messages: dict[str, HealthMessage] = {}
        self._last_seen_s: dict[str, float] = {}

    def add_message(self, message: StationMessage, is_retained: bool, now_s: float) -> None:
        station_id = message.station
        if isinstance(message, HealthMessage):
            self._health_messages[station_id] = message
        elif isinstance(message, StatusMessage) and message.state == "online":
            self._offline_messages.pop(station_id, None)
        elif isinstance(message, StatusMessage):
            self._offline_messages[station_id] = message
        is_live = not is_retained and station_id not in self._offline_messages
        seen_s = now_s if is_live else min(message.time.timestamp(), now_s)
        self._last_seen_s[station_id] = max(self._last_seen_s.get(station_id, seen_s), seen_s)

    def build_table(self, now_s: float, max_rows: int | None = None) -> Table:
        """Return the stations, highest priority first. With `max_rows`, each station takes one line."""
        rows = [self._build_row(station_id, now_s) for station_id in self._last_seen_s]
        rows.sort(key=lambda row: (-row.priority, get_natural_sort_key(row.station_id)))
        attention_count = sum(row.priority > 0 for row in rows)
        caption = f"{format_count(len(rows), 'station')}, {attention_count} to look at"
        if max_rows and len(rows) > max_rows:
            caption += f"; {len(rows) - max_rows} more not shown"

        table = Table(caption=caption, box=None, pad_edge=False, expand=bool(max_rows))
        for column_index, heading in enumerate(_FIXED_HEADINGS):
            width = max([len(heading), *(row.cells[column_index].cell_len for row in rows)])
            table.add_column(heading, width=width, no_wrap=True)
        table.add_column("Alerts", no_wrap=bool(max_rows), ratio=1)
        for row in rows[:max_rows]:
            table.add_row(*row.cells)
        return table

    def _build_row(self, station_id: str, now_s: float) -> _Row:
        health = self._health_messages.get(station_id)
        age_s = now_s - self._last_seen_s[station_id]
        state = self._describe_state(station_id, now_s)
        latest_night = _get_latest_night(health, now_s) if health else None
        alert_text, unacknowledged_codes = _summarize_alerts(health) if health else ("", [])
        state_priority = 0 if state.is_expected else _DEFAULT_PRIORITY
        cells = [
            Text(_format_station(station_id, health)),
            Text(state.text, "green" if state.is_expected else "red"),
            Text(_format_age(age_s)),
            Text(f"{latest_night.night:%m-%d}" if latest_night else ""),
            Text(_format_latest_count(latest_night) if latest_night else ""),
            Text(alert_text, "red" if unacknowledged_codes else ""),
        ]
        return _Row(station_id, max([state_priority, *map(_get_priority, unacknowledged_codes)]), cells)

    def _describe_state(self, station_id: str, now_s: float) -> _State:
        offline = self._offline_messages.get(station_id)
        sleeping_until = offline.sleeping_until if offline else None
        state = get_station_state(
            self._last_seen_s[station_id],
            offline is None,
            sleeping_until.timestamp() if sleeping_until else None,
            now_s,
            self._offline_timeout_s,
        )
        if state == "online":
            health = self._health_messages.get(station_id)
            return _State("paused") if health and health.paused_until else _State(state, is_expected=True)
        if state == "sleeping":
            return _State(f"sleeps to {sleeping_until:%H:%M}", is_expected=True)
        return _State(f"{state} ({_REASON_TEXTS[offline.reason]})" if offline and offline.reason else state)


def _format_station(station_id: str, health: HealthMessage | None) -> str:
    name = sanitize_text(health.name or "")[:MAX_NAME_LENGTH] if health else ""
    return f"{station_id} {name}".rstrip()


def _get_latest_night(health: HealthMessage, now_s: float) -> LatestNight | None:
    """Return the station's latest night, unless a clock that is or was ahead has put it in the future."""
    today = datetime.fromtimestamp(now_s, health.time.tzinfo).date()
    return health.latest_night if health.latest_night and health.latest_night.night <= today else None


def _get_priority(alert_code: str) -> int:
    return _PRIORITY_BY_ALERT_CODE.get(alert_code, _DEFAULT_PRIORITY)


def _format_age(age_s: float) -> str:
    return f"{age_s / 60:.0f} min" if age_s < 2 * 3600 else f"{age_s / 3600:.0f} h"


def _format_latest_count(night: LatestNight) -> str:
    """Format the count of each pest group. Only the planthoppers' has no name."""
    parts = [
        ("" if group == PLANTHOPPER_GROUP else f"{group} ") + format_night_count(count, night.status)
        for group in list_pest_groups(night.groups)
        if (count := night.groups[group]) is not None
    ]
    return sanitize_text(", ".join(parts))[:MAX_COUNT_TEXT_LENGTH] or "missed"


def _summarize_alerts(health: HealthMessage) -> tuple[str, list[str]]:
    """Return the text of the Alerts cell, and the codes of the unacknowledged alerts."""
    alerts = sorted(health.alerts or [], key=lambda alert: (alert.acknowledged, -_get_priority(alert.code)))
    # A station whose disk is failing cannot store that alert, so only its code is listed.
    unstored_codes = sorted(set(health.open_alerts) - {alert.code for alert in alerts})
    text = sanitize_text(", ".join([*map(_format_open_alert, alerts), *unstored_codes]))
    return text, unstored_codes + [alert.code for alert in alerts if not alert.acknowledged]


def _format_open_alert(alert: OpenAlert) -> str:
    reference = "seen" if alert.acknowledged else alert.id[:ALERT_ID_PREFIX_LENGTH]
    fault_code = alert.detail.fault_code if alert.detail else None
    return f"{alert.code} {alert.subject or fault_code or ''} ({reference})"
