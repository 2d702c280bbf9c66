"""The `alerts` table. Each row holds the message that raised the alert, with its current cause and count."""

from datetime import date
from sqlite3 import Connection
from typing import NamedTuple

from trapd.mqtt.messages import PEST_ALERT_RETENTION, AlertMessage
from trapd.station.db import state
from trapd.utils.sqlite import read_state, write_state

_SELECT_OPEN = "SELECT id, code, subject, night, message FROM alerts WHERE open = 1"
_REFERENCE_COUNT_KEY = "reference_count {alert_id}"


class StoredAlert(NamedTuple):
    id: str
    code: str
    subject: str | None
    # None for an equipment alert.
    night: str | None
    payload: str

    @property
    def message(self) -> AlertMessage:
        return AlertMessage.from_json(self.payload)


class ActiveAlert(NamedTuple):
    message: AlertMessage
    is_acknowledged: bool


def insert_alert(
    connection: Connection, message: AlertMessage, night: str | None, sweep_id: str | None
) -> None:
    """Store an open alert. A pest alert has a `night`, and the `sweep_id` after which it was raised."""
    query = """
        REPLACE INTO alerts (id, code, subject, night, sweep_id, message, open) VALUES (?, ?, ?, ?, ?, ?, 1)
    """
    connection.execute(query, (message.id, message.code, message.subject, night, sweep_id, message.to_json()))


def has_alert(connection: Connection, alert_id: str) -> bool:
    return connection.execute("SELECT 1 FROM alerts WHERE id = ?", (alert_id,)).fetchone() is not None


def update_alert_message(connection: Connection, message: AlertMessage) -> None:
    connection.execute("UPDATE alerts SET message = ? WHERE id = ?", (message.to_json(), message.alert))


def load_reference_count(connection: Connection, alert_id: str) -> int | None:
    """Return the alert's count before the revisions that have not been announced, or None without any."""
    count: int | None = read_state(connection, _REFERENCE_COUNT_KEY.format(alert_id=alert_id))
    return count


def save_reference_count(connection: Connection, alert_id: str, count: int | None) -> None:
    write_state(connection, _REFERENCE_COUNT_KEY.format(alert_id=alert_id), count)


def close_alert(connection: Connection, alert_id: str) -> None:
    connection.execute("UPDATE alerts SET open = 0 WHERE id = ?", (alert_id,))


def get_open_equipment_alerts(connection: Connection) -> dict[str, StoredAlert]:
    """Return the open equipment alerts by code, which is the value of their `Component`."""
    return {alert.code: alert for alert in _select_open(connection, "night IS NULL ORDER BY rowid")}


def list_open_night_alerts(connection: Connection, night: str) -> list[StoredAlert]:
    return _select_open(connection, "night = ? ORDER BY rowid", night)


def list_open_alerts_with_code(connection: Connection, code: str) -> list[StoredAlert]:
    return _select_open(connection, "code = ?", code)


def list_active_alerts(connection: Connection, tonight: date) -> list[ActiveAlert]:
    """Return the open equipment alerts and the recent pest alerts, latest first."""
    first_night = (tonight - PEST_ALERT_RETENTION).isoformat()
    alerts = _select_open(connection, "(night IS NULL OR night >= ?) ORDER BY rowid DESC", first_night)
    acknowledged_ids = state.load_acknowledged_alert_ids(connection)
    return [ActiveAlert(alert.message, alert.id in acknowledged_ids) for alert in alerts]


def reassign_alert_nights(connection: Connection) -> None:
    """Move each pest alert to its sweep's current night, so that it is not raised there a second time."""
    connection.execute(
        "UPDATE alerts SET night = (SELECT night FROM sweeps WHERE id = sweep_id) WHERE sweep_id NOT NULL"
    )


def _select_open(connection: Connection, condition: str, *parameters: str) -> list[StoredAlert]:
    return list(map(StoredAlert._make, connection.execute(f"{_SELECT_OPEN} AND {condition}", parameters)))
