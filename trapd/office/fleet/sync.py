"""The fleet thread: stores the stations' reports, advances deployments, and publishes desired states.

It has its own session, so that reports never queue ahead of counts and alerts, here or at the broker.
"""

import logging
import sqlite3
import time
from collections.abc import Sequence
from itertools import islice
from threading import Event

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from trapd.config.office import OfficeConfig
from trapd.errors import TrapdError
from trapd.mqtt.connection import ConnectionErrorLog, ReceivedMessage
from trapd.mqtt.deployment import DeploymentMessage
from trapd.mqtt.desired_state import build_fleet_topic, format_public_key
from trapd.mqtt.validation import InvalidMessageError, parse_message_as
from trapd.office.db import OfficeDatabase, open_database
from trapd.office.db.fleet import FleetStation
from trapd.office.fleet.desired_states import sign_desired_state, store_report
from trapd.office.fleet.keys import load_key
from trapd.office.fleet.stages import StageController
from trapd.office.subscriber import Subscriber

log = logging.getLogger(__name__)
POLL_INTERVAL_S = 0.5
DATABASE_RETRY_DELAY_S = 5.0
# The collector cannot store counts during a transaction.
STATIONS_PER_TRANSACTION = 100
# After connecting, the retained reports arrive within this time.
SETTLE_TIME_S = 2.0
# Between two evaluations of the deployments: after a canary's report, and otherwise.
MIN_ADVANCE_INTERVAL_S = 1.0
MAX_ADVANCE_INTERVAL_S = 10.0


def run_fleet_sync(config: OfficeConfig, client_id: str, stop_event: Event) -> None:
    """Run until `stop_event` is set. `client_id` is the collector's."""
    with (
        open_database(config.office.state_dir) as database,
        Subscriber(config.mqtt, f"{client_id}-fleet", [DeploymentMessage.kind]) as subscriber,
    ):
        sync = FleetSync(database, config)
        backlog: list[ReceivedMessage] = []
        connection_count = 0
        while not stop_event.is_set():
            backlog = backlog or subscriber.receive_batch(0 if sync.is_publishing else POLL_INTERVAL_S)
            try:
                batch = backlog[:STATIONS_PER_TRANSACTION]
                sync.store_reports(batch, time.time())
                subscriber.acknowledge_batch(batch)
                del backlog[:STATIONS_PER_TRANSACTION]
                sync.is_publishing = False
                if backlog or not subscriber.is_connected or subscriber.state_duration_s < SETTLE_TIME_S:
                    continue
                if connection_count != subscriber.connection_count:
                    sync.schedule_unacknowledged()
                    connection_count = subscriber.connection_count
                now_s = time.time()
                for station_id, payload in sync.collect_states(now_s, now_s - subscriber.state_duration_s):
                    subscriber.publish_message(build_fleet_topic(station_id, "desired"), payload, retain=True)
            except sqlite3.OperationalError as error:
                log.error("Cannot store the fleet's reports (%s). They remain queued at the broker.", error)
                stop_event.wait(DATABASE_RETRY_DELAY_S)


class FleetSync:
    def __init__(self, database: OfficeDatabase, config: OfficeConfig) -> None:
        self._database = database
        self._config = config
        self._error_log = ConnectionErrorLog(log)
        # The stations whose desired state is to be published, in order.
        self._due_ids: dict[str, None] = {}
        self._advanced_s = -MAX_ADVANCE_INTERVAL_S
        self._has_canary_report = False
        # Whether `collect_states` has more to return at once.
        self.is_publishing = False

    def store_reports(self, batch: Sequence[ReceivedMessage], now_s: float) -> None:
        if not batch:
            return
        key = self._load_key()
        public_key = format_public_key(key) if key else None
        with self._database.transaction():
            stations = [self._store_report(received, now_s, public_key) for received in batch]
        for station in filter(None, stations):
            if not station.is_acknowledged:
                self._due_ids[station.station_id] = None
            if station.is_canary:
                self._has_canary_report = True

    def schedule_unacknowledged(self) -> None:
        """Publish again what a crash or a broker's restart may have lost."""
        self._due_ids |= dict.fromkeys(self._database.fleet.list_unacknowledged())

    def collect_states(self, now_s: float, connected_s: float) -> list[tuple[str, bytes]]:
        """Advance the deployments if that is due, and return signed states, each with its station."""
        key = self._load_key()
        if key is None:
            return []
        self._advance_if_due(format_public_key(key), now_s, connected_s)
        self._due_ids |= dict.fromkeys(self._database.fleet.list_unsigned(format_public_key(key)))
        station_ids = list(islice(self._due_ids, STATIONS_PER_TRANSACTION))
        if not station_ids:
            return []
        with self._database.transaction():
            payloads = [self._sign_state(station_id, key, now_s) for station_id in station_ids]
        for station_id in station_ids:
            del self._due_ids[station_id]
        self.is_publishing = bool(self._due_ids)
        return [(key_id, payload) for key_id, payload in zip(station_ids, payloads, strict=True) if payload]

    def _store_report(
        self, received: ReceivedMessage, now_s: float, public_key: str | None
    ) -> FleetStation | None:
        try:
            with self._database.savepoint():
                report = parse_message_as(DeploymentMessage, received.topic, received.payload)
                store_report(self._database, report, now_s, public_key)
                # A record that cannot be read back, such as one nested too deeply, must not stay.
                return self._database.fleet.get_station(report.station)
        except (InvalidMessageError, ValueError) as error:
            log.warning("Skipped a message on %r: %r", received.topic[:200], str(error)[:200])
            return None

    def _advance_if_due(self, public_key: str, now_s: float, connected_s: float) -> None:
        interval_s = MIN_ADVANCE_INTERVAL_S if self._has_canary_report else MAX_ADVANCE_INTERVAL_S
        if time.monotonic() >= self._advanced_s + interval_s:
            with self._database.transaction():
                StageController(self._database, self._config, public_key, now_s).advance_deployments(
                    connected_s
                )
            self._advanced_s = time.monotonic()
            self._has_canary_report = False

    def _sign_state(self, station_id: str, key: Ed25519PrivateKey, now_s: float) -> bytes | None:
        try:
            return sign_desired_state(self._database, station_id, key, now_s)
        except TrapdError as error:
            self._error_log.log_error(f"Cannot send {station_id} its desired state. {error}")
            return None

    def _load_key(self) -> Ed25519PrivateKey | None:
        """Read the key each time, since it may be created or restored while the office runs."""
        try:
            return load_key(self._config.office.state_dir)
        except TrapdError as error:
            self._error_log.log_error(str(error))
            return None
