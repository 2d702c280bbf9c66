"""Publishes each station's state and sensors for Home Assistant's MQTT discovery.

A station's own `night` topic is unsuitable: it is not retained, and it also carries revisions of old nights.
"""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from datetime import datetime
from functools import cache
from itertools import islice
from typing import Any

from trapd.i18n import Translator
from trapd.i18n.display_names import get_full_label_name
from trapd.office.db import OfficeDatabase
from trapd.office.reports import MAX_SUBJECT_COUNT
from trapd.office.subscriber import Subscriber

# The sensors of every station, by their key in the state. Each subject adds one for its count.
_FIXED_SENSORS = {
    "night": {"name": "Night", "device_class": "date"},
    "status": {"name": "Night's status"},
    "alerts": {"name": "Open alerts"},
}


class HomeAssistantPublisher:
    def __init__(self, database: OfficeDatabase, subscriber: Subscriber) -> None:
        self._database = database
        self._subscriber = subscriber
        self._connection_count = 0
        self._published_payloads: dict[str, str] = {}

    def publish_stations(self, station_ids: Iterable[str]) -> None:
        """Publish what has changed for `station_ids`.

        After a reconnection, publish every station, because the broker may have lost its retained messages.
        """
        if self._connection_count != self._subscriber.connection_count:
            self._connection_count = self._subscriber.connection_count
            self._published_payloads = {}
            station_ids = [station.station_id for station in self._database.list_stations()]
        for station_id in station_ids:
            for topic, content in self._build_messages(station_id).items():
                payload = json.dumps(content)
                if self._published_payloads.get(topic) != payload:
                    self._subscriber.publish_message(topic, payload, retain=True)
                    self._published_payloads[topic] = payload

    def _build_messages(self, station_id: str) -> dict[str, dict[str, Any]]:
        """Return the station's state and each sensor's discovery config, by topic."""
        today = datetime.now().astimezone().date()
        row = self._database.get_latest_night_row(station_id, today)
        alert_codes = self._database.list_open_alert_codes(station_id, row.night if row else None, today)
        state: dict[str, Any] = {
            "night": row.night.isoformat() if row else None,
            "status": row.status if row else None,
            "alerts": len(alert_codes),
            "codes": alert_codes,
        }
        sensors = dict(_FIXED_SENSORS)
        counts = row.counts if row else {}
        _ = Translator(get_taxonomy=cache(self._database.labels.load_taxonomy))
        for subject, count in islice(counts.items(), MAX_SUBJECT_COUNT):
            # Home Assistant evaluates the template that contains this key, so it must be a slug.
            key = f"count_{_make_slug(subject)}"
            state[key] = count
            sensors[key] = {
                "name": _format_sensor_name(subject, _),
                "state_class": "measurement",
                "unit_of_measurement": "insects",
            }
        state_topic = f"trapd-office/{station_id}"
        profile = self._database.profiles.get(station_id)
        device_name = f"trapd {profile.display_name if profile else station_id}"
        return {state_topic: state} | _build_discovery_configs(station_id, device_name, state_topic, sensors)


def _format_sensor_name(subject: str, _: Translator) -> str:
    """Return the English name, and the Chinese name that a station gives the subject."""
    info = _.get_taxonomy().get(subject)
    return " ".join(filter(None, (get_full_label_name(subject, _), info.chinese_name if info else None)))


def _build_discovery_configs(
    station_id: str, device_name: str, state_topic: str, sensors: Mapping[str, Mapping[str, str]]
) -> dict[str, dict[str, Any]]:
    node_id = f"trapd_{_make_slug(station_id)}"
    return {
        f"homeassistant/sensor/{node_id}/{key}/config": {
            "state_topic": state_topic,
            "device": {"identifiers": [node_id], "name": device_name},
            **sensor,
            "unique_id": f"{node_id}_{key}",
            "value_template": f"{{{{ value_json.get('{key}') }}}}",
        }
        for key, sensor in sensors.items()
    }


def _make_slug(name: str) -> str:
    """Return `name` in Home Assistant's alphabet, with a hash for uniqueness if any character was removed."""
    slug = re.sub(r"[^A-Za-z0-9_-]", "", name)
    if slug == name:
        return slug
    return f"{slug}_{hashlib.sha256(name.encode()).hexdigest()[:10]}"
