"""The office daemon. It acknowledges a message only after committing it to the database."""

import logging
import sqlite3
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from threading import Event

from trapd.config.office import OfficeConfig
from trapd.mqtt.commands import ResendCommand
from trapd.mqtt.connection import ReceivedMessage
from trapd.mqtt.messages import HealthMessage, build_topic
from trapd.mqtt.validation import parse_message
from trapd.office.alerts import OfficeAlertService
from trapd.office.backup import run_backup_writer
from trapd.office.database_alerts import report_recovery
from trapd.office.db import DATABASE_FILE, OfficeDatabase, initialize_database, open_database
from trapd.office.db.recovery import request_check_on_corruption
from trapd.office.fleet.chunk_server import run_chunk_server
from trapd.office.fleet.pool_worker import run_pool_worker
from trapd.office.fleet.sync import run_fleet_sync
from trapd.office.home_assistant import HomeAssistantPublisher
from trapd.office.ingest import MessageIngester
from trapd.office.monitoring import StationMonitor
from trapd.office.notifications.dispatcher import NotificationDispatcher
from trapd.office.regional_alert import RegionalRiseMonitor
from trapd.office.reports import run_report_writer
from trapd.office.review.sync import run_review_sync
from trapd.office.subscriber import Subscriber
from trapd.utils.filesystem import lock_state_directory
from trapd.utils.systemd import Watchdog, notify_systemd

log = logging.getLogger(__name__)
POLL_INTERVAL_S = 1.0
DATABASE_RETRY_DELAY_S = 5.0
# After the office reconnects, stations get this long to send a message before they count as offline.
GRACE_PERIOD_S = 120.0
MAX_CHECK_INTERVAL_S = 30.0
# Each worker keeps its thread until the daemon stops.
MAX_WORKER_COUNT = 12
_WATCHDOG_THREAD_NAME = "collector"


def run_office(
    config: OfficeConfig, stop_event: Event, serve_dashboard: Callable[[Event], None] | None = None
) -> None:
    """Collect messages, send notifications and write reports until `stop_event` is set.

    `serve_dashboard(stop_event)` runs on a worker thread, once the database exists.
    """
    state_dir = config.office.state_dir
    watchdog = Watchdog([_WATCHDOG_THREAD_NAME])
    dispatcher = NotificationDispatcher(config.office, config.notify)
    caught_up_event = Event()
    with (
        lock_state_directory(state_dir, "office"),
        request_check_on_corruption(state_dir / DATABASE_FILE),
        Subscriber(config.mqtt, client_id := initialize_database(state_dir)) as subscriber,
        open_database(state_dir) as database,
        ThreadPoolExecutor(MAX_WORKER_COUNT) as executor,
    ):
        report_recovery(database, config, time.time())
        collector = Collector(config, database, subscriber, caught_up_event)
        workers = [
            executor.submit(dispatcher.run, stop_event),
            executor.submit(run_review_sync, config, client_id, stop_event),
            executor.submit(run_fleet_sync, config, client_id, stop_event),
            executor.submit(run_chunk_server, config, client_id, lambda: subscriber.has_backlog, stop_event),
            executor.submit(run_report_writer, config.office, caught_up_event, stop_event),
            executor.submit(run_pool_worker, state_dir, stop_event),
            executor.submit(run_backup_writer, config, stop_event),
        ]
        if serve_dashboard:
            workers.append(executor.submit(serve_dashboard, stop_event))
        notify_systemd("READY=1")
        try:
            while not stop_event.is_set() and not any(worker.done() for worker in workers):
                collector.run_iteration(stop_event.wait)
                watchdog.record_heartbeat(_WATCHDOG_THREAD_NAME)
                watchdog.ping_if_healthy()
        finally:
            stop_event.set()
        for worker in workers:
            worker.result()


class Collector:
    """Stores the received messages and monitors the stations.

    `caught_up_event` is set while the office has all that the stations have published.
    """

    def __init__(
        self, config: OfficeConfig, database: OfficeDatabase, subscriber: Subscriber, caught_up_event: Event
    ) -> None:
        self._database = database
        self._subscriber = subscriber
        self._caught_up_event = caught_up_event
        self._offline_timeout_s = config.office.offline_timeout_s
        alert_service = OfficeAlertService(database, config.notify)
        self._ingester = MessageIngester(database, alert_service)
        self._monitor = StationMonitor(database, alert_service, self._offline_timeout_s)
        self._rise_monitor = RegionalRiseMonitor(database, alert_service, config)
        self._home_assistant = (
            HomeAssistantPublisher(database, subscriber) if config.office.home_assistant else None
        )
        self._pending_batch: list[ReceivedMessage] = []
        self._next_check_s = 0.0

    def run_iteration(self, sleep: Callable[[float], object]) -> None:
        """Process one batch. If the database is not writable, keep the batch for the next iteration."""
        if not self._pending_batch:
            self._pending_batch = self._subscriber.receive_batch(POLL_INTERVAL_S)
        try:
            self._process_batch(self._pending_batch)
            self._pending_batch = []
            self._monitor_stations()
            if not self._subscriber.has_backlog:
                self._rise_monitor.check_if_due(time.time())
        except sqlite3.OperationalError as error:
            log.error("Cannot write to the database (%s). Messages remain queued at the broker.", error)
            sleep(DATABASE_RETRY_DELAY_S)

    def _process_batch(self, batch: Sequence[ReceivedMessage]) -> None:
        resend_commands = self._store_batch(batch) if batch else {}
        self._subscriber.acknowledge_batch(batch)
        for station_id, command in resend_commands.items():
            if command:
                log.info("Requesting missing nights and alerts from %s", station_id)
                self._subscriber.publish_message(build_topic(station_id, "command"), command.to_json())
        if self._home_assistant:
            self._home_assistant.publish_stations(resend_commands.keys())

    def _store_batch(self, batch: Sequence[ReceivedMessage]) -> dict[str, ResendCommand | None]:
        """Store `batch` in one transaction. Return each station in it, with its resend command if any."""
        resend_commands: dict[str, ResendCommand | None] = {}
        with self._database.transaction():
            for received in batch:
                try:
                    with self._database.savepoint():
                        station_id, command = self._store_message(received)
                    resend_commands[station_id] = command or resend_commands.get(station_id)
                except sqlite3.DatabaseError:
                    raise
                except Exception as error:
                    # The broker redelivers an unacknowledged message, so a crash would repeat at each start.
                    log.warning("Skipped a message on %r: %r", received.topic[:200], str(error)[:200])
        return resend_commands

    def _store_message(self, received: ReceivedMessage) -> tuple[str, ResendCommand | None]:
        message = parse_message(received.topic, received.payload)
        now_s = time.time()
        self._ingester.ingest_message(message, received.payload.decode(), received.is_retained, now_s)
        if isinstance(message, HealthMessage):
            return message.station, self._monitor.reconcile_station(message, now_s)
        return message.station, None

    def _monitor_stations(self) -> None:
        is_connected = self._subscriber.is_connected
        state_duration_s = self._subscriber.state_duration_s
        is_past_grace_period = is_connected and state_duration_s > min(
            GRACE_PERIOD_S, self._offline_timeout_s
        )
        is_broker_unreachable = not is_connected and state_duration_s > self._offline_timeout_s
        if is_past_grace_period and not self._subscriber.has_backlog:
            self._caught_up_event.set()
        else:
            self._caught_up_event.clear()

        if (is_past_grace_period or is_broker_unreachable) and time.monotonic() >= self._next_check_s:
            self._next_check_s = time.monotonic() + min(self._offline_timeout_s / 10, MAX_CHECK_INTERVAL_S)
            with self._database.transaction():
                self._monitor.check_stations(is_broker_unreachable, time.time())
