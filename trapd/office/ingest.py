"""Applies station messages to the office's database. Applying a message twice changes nothing."""

from trapd.core.alerts import Alert
from trapd.mqtt.messages import AlertMessage, HealthMessage, NightMessage, StatusMessage
from trapd.mqtt.validation import StationMessage
from trapd.office.alerts import DUPLICATE_ID_CODE, OfficeAlertService
from trapd.office.db import OfficeDatabase
from trapd.office.nights import NightIngester
from trapd.utils.sorting import get_match_key

MAX_INSTANCES_PER_STATION = 20
DUPLICATE_ID_ALERT = Alert(
    DUPLICATE_ID_CODE,
    "critical",
    "Two stations use this id, so their nights overwrite each other.",
    "Give one of them another [station] id.",
)


class MessageIngester:
    def __init__(self, database: OfficeDatabase, alert_service: OfficeAlertService) -> None:
        self._database = database
        self._alert_service = alert_service
        self._night_ingester = NightIngester(database, alert_service)

    def ingest_message(self, message: StationMessage, payload: str, is_retained: bool, now_s: float) -> None:
        """Store `message`, whose JSON text is `payload`."""
        station_id = message.station
        self._database.register_station(station_id, now_s)
        is_last_will = isinstance(message, StatusMessage) and message.state == "offline"
        # A retained message may be years old, so it does not show that the station is alive.
        if not is_retained and not is_last_will:
            self._database.save_last_seen(station_id, now_s)
            if isinstance(message, StatusMessage | HealthMessage) and message.instance_id:
                self._track_instance(station_id, message.instance_id, message.time.timestamp(), now_s)

        match message:
            case NightMessage():
                self._night_ingester.add_message(message, payload, now_s)
            case AlertMessage():
                self._alert_service.add_message(message, now_s)
            case HealthMessage():
                self._store_health(message, payload)
                self._alert_service.update_causes(message)
            case StatusMessage():
                self._database.profiles.save_status(message)
                # A request that was sent while the station was offline is lost.
                self._database.reset_resend_request(station_id)

    def _store_health(self, message: HealthMessage, payload: str) -> None:
        changes = self._database.profiles.save_health(message, payload)
        if changes.has_new_temperatures and message.temperature_history:
            self._database.temperatures.save_days(message.station, message.temperature_history.list_days())
        if changes.has_new_name:
            # Past counts may have been imported under this name before the station first connected.
            keys = {get_match_key(name) for name in (message.station, message.name) if name}
            for imported_id in self._database.profiles.list_import_only_ids():
                if get_match_key(imported_id) in keys:
                    self._database.counts.merge_imported_station(imported_id, message.station)

    def _track_instance(self, station_id: str, instance_id: str, message_time_s: float, now_s: float) -> None:
        """Detect a duplicate station id.

        One station's instances run one after another. If a superseded instance sends a new message, two
        daemons are running.
        """
        previous_time_s = self._database.get_instance_time_s(station_id, instance_id)
        if previous_time_s is not None and message_time_s <= previous_time_s:
            return
        has_changed = self._database.save_current_instance(station_id, instance_id, message_time_s)
        if not has_changed:
            return
        if previous_time_s is None:
            self._database.prune_instances(station_id, instance_id, MAX_INSTANCES_PER_STATION)
        else:
            self._database.mark_duplicate_id(station_id, now_s)
            self._alert_service.raise_alert(station_id, DUPLICATE_ID_ALERT, now_s)
