"""The alerts that are open now, for all stations at once."""

import sqlite3
from collections import defaultdict
from datetime import date
from typing import NamedTuple

from trapd.core.alerts import Severity
from trapd.mqtt.messages import AlertMessage


class OpenAlertRow(NamedTuple):
    """The fields that rank an alert. Its message is parsed only if it is shown."""

    code: str
    severity: Severity
    is_pest: bool
    payload: str

    def parse_message(self) -> AlertMessage:
        return AlertMessage.from_json(self.payload)


class OpenAlertRepository:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection

    def list_by_station(self, first_night: date, last_night: date) -> dict[str, list[OpenAlertRow]]:
        """Return the open equipment alerts, and the open alerts of `first_night` through `last_night`."""
        # Pest alerts never clear, so without the index this would read those of all seasons.
        select = """
            SELECT station, code, json_extract(raised, '$.severity'),
                json_extract(raised, '$.subject') NOT NULL AS is_pest, raised
            FROM alerts INDEXED BY open_alerts_by_night WHERE cleared IS NULL
        """
        query = f"{select} AND night BETWEEN ? AND ? UNION ALL {select} AND night IS NULL AND NOT is_pest"
        rows_by_station = defaultdict(list)
        for station_id, code, severity, is_pest, payload in self._connection.execute(
            query, (first_night.isoformat(), last_night.isoformat())
        ):
            rows_by_station[station_id].append(OpenAlertRow(code, severity, bool(is_pest), payload))
        return dict(rows_by_station)
