"""The work done at each tick: the disk check, the daily backup and the retained health message."""

import math
import sqlite3
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from importlib.metadata import version
from threading import Lock
from typing import NamedTuple

from trapd.config.station import StationConfig
from trapd.core.alert_rules import CheckResults, check_tick
from trapd.core.clock import SECONDS_PER_DAY, Boot
from trapd.core.faults import Component
from trapd.core.records import ModelMetadata, Tick
from trapd.core.schedule import Schedule
from trapd.mqtt.message_parts import Inventory, LatestNight
from trapd.mqtt.messages import INSTANCE_ID, HealthMessage, OpenAlert
from trapd.mqtt.temperature_history import TemperatureHistory
from trapd.station.db import alerts, nights, outbox, review_pages, state
from trapd.station.db.database import Database
from trapd.station.db.image_store import ImageStore, get_free_mb
from trapd.station.results.message_factory import MessageFactory
from trapd.station.results.sink import MessageSink
from trapd.station.results.writer import DurableWriter
from trapd.station.sensors import SensorMonitor, SensorReadings

HEALTH_INTERVAL_S = 900.0
# A change in one of these fields, or in the inventory, is published at once.
_SIGNIFICANT_FIELDS = {
    "open_alerts",
    "alerts",
    "clock",
    "model",
    "runtime",
    "paused_until",
    "latest_night",
    "database_id",
    "review_digest",
    "temperature_history",
}
# A cause may contain a reading, which changes at every tick.
_VOLATILE_FIELDS = {"alerts": {"__all__": {"detail": {"cause"}}}}


class StationProfile(NamedTuple):
    """The health fields that come from the config."""

    name: str | None = None
    latitude: float | None = None
    longitude: float | None = None
    accepts_reviews: bool = False

    @classmethod
    def from_config(cls, config: StationConfig) -> "StationProfile":
        schedule = config.schedule
        # 0 is the default of each coordinate, and means that it is unset.
        has_location = schedule.latitude and schedule.longitude
        return cls(
            name=config.station.name or None,
            latitude=schedule.latitude if has_location else None,
            longitude=schedule.longitude if has_location else None,
            accepts_reviews=config.commands.corrections,
        )


@dataclass(frozen=True)
class _StoredStatus:
    """The health fields that come from the database. The defaults apply if it cannot be read."""

    pending_message_count: int = 0
    open_alert_codes: set[str] = field(default_factory=set)
    alerts: list[OpenAlert] | None = None
    paused_until: datetime | None = None
    latest_night: LatestNight | None = None
    inventory: Inventory | None = None
    database_id: str | None = None
    review_digest: str | None = None


class HealthMonitor:
    def __init__(
        self,
        database: Database,
        writer: DurableWriter,
        image_store: ImageStore,
        message_factory: MessageFactory,
        schedule: Schedule,
        sink: MessageSink,
        get_model: Callable[[], ModelMetadata],
        get_runtime_name: Callable[[], str],
        profile: StationProfile | None = None,
        sensor_monitor: SensorMonitor | None = None,
    ) -> None:
        self.latest_message: HealthMessage | None = None
        self._database = database
        self._writer = writer
        self._image_store = image_store
        self._message_factory = message_factory
        self._schedule = schedule
        self._sink = sink
        self._get_model = get_model
        self._get_runtime_name = get_runtime_name
        self._profile = profile or StationProfile()
        self._sensor_monitor = sensor_monitor
        self._version = version("trapd")

        # Guards the attributes below: commands also request reports, on their own thread.
        self._lock = Lock()
        self.last_tick: Tick | None = None
        self._free_mb = 0.0
        self._published_content: object = None
        self._published_inventory: Inventory | None = None
        self._published_uptime_s = -math.inf

    def record_tick(self, tick: Tick, checks: CheckResults | None = None) -> None:
        """Write `tick` with `checks` and its own checks. Then back up and report health, if they are due."""
        with suppress(OSError):
            self._image_store.reclaim_space()
        free_mb = 0.0
        with suppress(OSError):
            free_mb = get_free_mb(self._database.state_dir)
        tick_checks = check_tick(tick, free_mb, self._image_store.min_free_mb)
        self._writer.write_event(tick, (checks or {}) | tick_checks)
        if not tick.is_awaiting_clock:
            self._writer.create_daily_backup(self._get_backup_day(tick.boot))
        if self._sensor_monitor:
            self._sensor_monitor.read_if_due(tick.boot)
        with self._lock:
            self.last_tick = tick
            self._free_mb = free_mb
        self.report_health(tick.boot.now_s)

    def report_health(self, now_s: float) -> HealthMessage | None:
        """Return the current health message, and publish it if due. Return None before the first tick."""
        with self._lock:
            if self.last_tick:
                uptime_s = now_s - self.last_tick.boot.epoch_s
                self.latest_message = self._build_message(self.last_tick, now_s, uptime_s)
                self._publish_if_due(self.latest_message, uptime_s)
        self._sink.notify_outbox()
        return self.latest_message

    def _get_backup_day(self, boot: Boot) -> str:
        """Return a name that changes once a day: the night, or without a clock the day of uptime."""
        if boot.source == "none":
            return str((boot.id, boot.uptime_s // SECONDS_PER_DAY))
        return self._schedule.get_night(boot.now_s).isoformat()

    def _build_message(self, tick: Tick, now_s: float, uptime_s: float) -> HealthMessage:
        # The checksums are verified when the block exits, so its result is dropped on an error.
        try:
            with self._writer.connect_to_results() as connection:
                stored = self._read_status(connection, now_s)
        except (sqlite3.Error, ValueError):
            stored = _StoredStatus()
        alert_codes = set(stored.open_alert_codes)
        if self._writer.is_disk_failing:
            alert_codes.add(Component.DISK.value)
        readings = self._sensor_monitor.readings if self._sensor_monitor else SensorReadings()
        return HealthMessage(
            **self._message_factory.build_envelope(now_s),
            instance_id=INSTANCE_ID,
            version=self._version,
            uptime_s=round(uptime_s),
            clock=tick.boot.source,
            next_sweep=self._schedule.to_local_time(tick.next_sweep_s) if tick.next_sweep_s else None,
            free_mb=round(self._free_mb),
            temperature_c=tick.temperature_c,
            model=self._get_model().id,
            runtime=self._get_runtime_name(),
            pending_message_count=stored.pending_message_count,
            open_alerts=sorted(alert_codes),
            alerts=stored.alerts,
            paused_until=stored.paused_until,
            latest_night=stored.latest_night,
            inventory=stored.inventory,
            database_id=stored.database_id,
            review_digest=stored.review_digest,
            temperature_history=self._build_temperature_history(now_s),
            **self._profile._asdict(),
            **readings._asdict(),
        )

    def _build_temperature_history(self, now_s: float) -> TemperatureHistory | None:
        today = self._schedule.to_local_time(now_s).date()
        days = self._sensor_monitor.list_temperatures(today) if self._sensor_monitor else []
        return TemperatureHistory.from_days(days) if days else None

    def _read_status(self, connection: sqlite3.Connection, now_s: float) -> _StoredStatus:
        pending_message_count = outbox.count_pending_messages(connection)
        paused_until_s = state.load_paused_until_s(connection)
        active_alerts = [
            OpenAlert.from_message(message, is_acknowledged)
            for message, is_acknowledged in alerts.list_active_alerts(
                connection, self._schedule.get_night(now_s)
            )
        ]
        latest_night = None
        if message := nights.load_latest_night_message(connection):
            latest_night = LatestNight(night=message.night, status=message.status, groups=message.groups)
        # The office's inventory is then expected to differ.
        has_unsent_messages = pending_message_count or self._writer.is_disk_failing
        return _StoredStatus(
            pending_message_count=pending_message_count,
            open_alert_codes=set(alerts.get_open_equipment_alerts(connection)),
            alerts=active_alerts,
            paused_until=self._schedule.to_local_time(paused_until_s) if paused_until_s > now_s else None,
            latest_night=latest_night,
            inventory=None if has_unsent_messages else nights.load_inventory(connection),
            database_id=state.load_database_identity(connection).id,
            review_digest=review_pages.compute_review_digest(connection),
        )

    def _publish_if_due(self, message: HealthMessage, uptime_s: float) -> None:
        content = message.model_dump(include=_SIGNIFICANT_FIELDS, exclude=_VOLATILE_FIELDS)
        inventory = message.inventory or self._published_inventory
        has_changed = content != self._published_content or inventory != self._published_inventory
        if has_changed or uptime_s >= self._published_uptime_s + HEALTH_INTERVAL_S:
            self._published_content = content
            self._published_inventory = inventory
            self._published_uptime_s = uptime_s
            self._sink.publish_retained(message)
