"""Publishes the station's `deployment` message when it changes, and at a long interval otherwise."""

import math
import time
from typing import Any

from trapd.mqtt.deployment import DeploymentMessage
from trapd.station.fleet.link import FleetLink

REPORT_INTERVAL_S = 900.0
PROGRESS_INTERVAL_S = 5.0
# Anyone who can write to the `desired` topic can change the rejection, at any rate.
REJECTION_INTERVAL_S = 1.0
_VOLATILE_FIELDS: dict[str, Any] = {
    "id": True,
    "time": True,
    "rejection": True,
    "deployment": {"received_bytes"},
}


class DeploymentReporter:
    def __init__(self, link: FleetLink) -> None:
        self._link = link
        self._published: DeploymentMessage | None = None
        self._published_s = -math.inf

    def request_report(self) -> None:
        """Make the next message due, as after a reconnection."""
        self._published = None

    def publish_if_due(self, message: DeploymentMessage) -> None:
        now_s = time.monotonic()
        if self._link.is_connected and now_s >= self._published_s + self._get_interval_s(message):
            self._link.publish_report(message)
            self._published = message
            self._published_s = now_s

    def _get_interval_s(self, message: DeploymentMessage) -> float:
        published = self._published
        if published is None:
            return 0
        if published.model_dump(exclude=_VOLATILE_FIELDS) != message.model_dump(exclude=_VOLATILE_FIELDS):
            return 0
        if published.rejection != message.rejection:
            return REJECTION_INTERVAL_S
        return REPORT_INTERVAL_S if published.deployment == message.deployment else PROGRESS_INTERVAL_S
