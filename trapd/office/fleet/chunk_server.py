"""Answers the stations' requests for parts of model files, on a thread and a connection of its own."""

import logging
import sqlite3
import time
from collections.abc import Callable
from pathlib import Path
from threading import Event

from trapd.config.office import OfficeConfig
from trapd.errors import TrapdError
from trapd.mqtt.chunks import MAX_REQUEST_BYTES, ChunkRequest, parse_chunk_request, read_chunk
from trapd.mqtt.connection import ConnectionErrorLog, MqttConnection, ReceivedMessage
from trapd.mqtt.desired_state import build_fleet_topic
from trapd.mqtt.validation import InvalidMessageError
from trapd.office.db import OfficeDatabase, open_database
from trapd.office.fleet.keys import KEY_FILE
from trapd.office.fleet.model_store import ModelStore
from trapd.office.fleet.request_queue import RequestQueue

log = logging.getLogger(__name__)
POLL_INTERVAL_S = 0.5
WRITE_TIMEOUT_S = 30.0


class FileIndex:
    """Finds the files that a station may download: those of its target model."""

    def __init__(self, database: OfficeDatabase, store: ModelStore) -> None:
        self._fleet = database.fleet
        self._store = store
        self._paths_by_deployment: dict[str, dict[str, Path]] = {}

    def find_file(self, station_id: str, sha256: str) -> Path | None:
        target = self._fleet.get_station(station_id).desired.target
        if target is None or target.is_rollback:
            return None
        if target.deployment_id not in self._paths_by_deployment:
            bundle = self._store.find_bundle(target.model_id)
            if bundle is None:
                raise TrapdError(f"The office no longer has {target.model_id}. Deploy it again.")
            files = self._fleet.load_files(target.deployment_id)
            paths = {file.sha256: bundle.directory / name for name, file in files.items()}
            self._paths_by_deployment[target.deployment_id] = paths
        return self._paths_by_deployment[target.deployment_id].get(sha256)


class ChunkServer:
    def __init__(self, config: OfficeConfig, client_id: str, index: FileIndex) -> None:
        self._index = index
        self._bytes_per_s = config.deploy.max_kb_per_s * 1000
        self._requests = RequestQueue()
        self._written_event = Event()
        self._error_log = ConnectionErrorLog(log)
        self._connection = MqttConnection(
            config.mqtt,
            client_id,
            on_failure=lambda _: self._written_event.set(),
            on_message=self._enqueue_request,
            on_publish=lambda *_: self._written_event.set(),
        )
        self._connection.subscribe(build_fleet_topic("+", "fetch"), skip_retained=True)

    def run(self, has_backlog: Callable[[], bool], stop_event: Event) -> None:
        """Serve requests, except while `has_backlog` says that counts and alerts are waiting to be stored."""
        with self._connection:
            while not stop_event.is_set():
                self._connection.check_alive()
                if has_backlog():
                    stop_event.wait(POLL_INTERVAL_S)
                elif waiting := self._requests.get(POLL_INTERVAL_S):
                    started_s = time.monotonic()
                    station_id, payload = waiting
                    sent_bytes = self._answer_request(station_id, payload)
                    self._requests.record_response(station_id, sent_bytes)
                    stop_event.wait(started_s + sent_bytes / self._bytes_per_s - time.monotonic())
                    if sent_bytes:
                        self._wait_until_written(stop_event)

    def _enqueue_request(self, message: ReceivedMessage) -> None:
        _, station_id, _ = message.topic.split("/")
        # The extra byte lets validation detect an oversized payload.
        self._requests.put(station_id, message.payload[: MAX_REQUEST_BYTES + 1])

    def _answer_request(self, station_id: str, payload: bytes) -> int:
        """Return the number of bytes sent. A station repeats a request that gets no answer."""
        try:
            return self._send_chunk(station_id, parse_chunk_request(payload))
        except (InvalidMessageError, TrapdError, OSError, sqlite3.OperationalError) as error:
            self._error_log.log_error(f"Cannot answer a request for a model's file: {str(error)[:300]!r}")
            return 0

    def _send_chunk(self, station_id: str, request: ChunkRequest) -> int:
        path = self._index.find_file(station_id, request.sha256)
        if path is None or not self._connection.is_connected:
            return 0
        chunk = read_chunk(path, request, station_id, self._connection.limits)
        if chunk.data:
            self._written_event.clear()
            self._connection.publish_at_most_once(build_fleet_topic(station_id, "chunk"), chunk.to_bytes())
        return len(chunk.data)

    def _wait_until_written(self, stop_event: Event) -> None:
        """Apply backpressure, so that memory stays bounded on a link slower than the rate limit."""
        deadline_s = time.monotonic() + WRITE_TIMEOUT_S
        while not self._written_event.wait(POLL_INTERVAL_S):
            if stop_event.is_set() or time.monotonic() > deadline_s:
                return


def run_chunk_server(
    config: OfficeConfig, client_id: str, has_backlog: Callable[[], bool], stop_event: Event
) -> None:
    """Run until `stop_event` is set. `client_id` is the collector's. It connects once there is a key."""
    state_dir = config.office.state_dir
    while not (state_dir / KEY_FILE).exists():
        if stop_event.wait(POLL_INTERVAL_S):
            return
    with open_database(state_dir) as database:
        index = FileIndex(database, ModelStore(state_dir))
        ChunkServer(config, f"{client_id}-chunks", index).run(has_backlog, stop_event)
