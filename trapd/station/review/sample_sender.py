"""The samples thread: sends each night's sample to the office, and the crops and reviews that it requests.

It has its own connection and bypasses the outbox, so a broker that refuses a sample holds up nothing else.
"""

import logging
import sqlite3
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime
from queue import Empty, SimpleQueue
from threading import Event, Lock
from typing import TypeGuard

from paho.mqtt.reasoncodes import ReasonCode

from trapd.config.common import MqttConfig
from trapd.config.station import SamplesConfig
from trapd.errors import TrapdError
from trapd.mqtt.broker_limits import PacketTooLargeError
from trapd.mqtt.connection import ConnectionErrorLog, ConnectionFailure, MqttConnection
from trapd.mqtt.samples import (
    MAX_PART_LENGTH,
    MIN_PART_LENGTH,
    PART_OVERHEAD_BYTES,
    SampleMessage,
    split_sample,
)
from trapd.station.db import nights, outbox, state, sweeps
from trapd.station.db.database import Database
from trapd.station.review.batch_builder import BatchRequest
from trapd.station.review.sample_builder import SampleBuilder, SampleRequest
from trapd.utils.backoff import Backoff

log = logging.getLogger(__name__)
# After an outage, only this many nights are sent unrequested.
MAX_BACKLOG_NIGHTS = 7
MAX_QUEUED_REQUESTS = 20
POLL_INTERVAL_S = 0.5
# One part takes a few seconds on the slowest mobile link.
ACKNOWLEDGMENT_TIMEOUT_S = 60.0
MIN_RETRY_DELAY_S = 30.0
MAX_RETRY_DELAY_S = 3 * 3600.0
# The response to a part, a lost connection, or None for an accepted connection.
_Response = ReasonCode | ConnectionFailure | None
_Request = SampleRequest | BatchRequest


class TransferError(TrapdError):
    """The broker did not accept a part."""


class DisconnectedError(TransferError):
    """The broker closed the connection, as it does at an oversized packet under MQTT 3.1.1."""


@dataclass
class _Transfer:
    request: _Request
    # Those that the broker has not acknowledged.
    parts: deque[SampleMessage]
    has_started: bool = False


class SampleSender:
    """Only `enqueue_request` and `is_busy` may be called from other threads."""

    def __init__(
        self,
        *,
        config: SamplesConfig,
        mqtt_config: MqttConfig,
        station_id: str,
        database: Database,
        builder: SampleBuilder,
        get_time: Callable[[], datetime],
        is_online: Callable[[], bool],
        get_health: Callable[[], object],
    ) -> None:
        """Nights that have ended are looked for whenever `get_health` returns a new object."""
        self._config = config
        self._mqtt_config = mqtt_config
        self._station_id = station_id
        self._database = database
        self._builder = builder
        self._get_time = get_time
        self._is_online = is_online
        self._get_health = get_health
        self._error_log = ConnectionErrorLog(log, "Counts and alerts are not affected.")

        self._lock = Lock()
        # By night. The key of a batch of reviews is None.
        self._requests: dict[date | None, _Request] = {}
        # Includes the nights whose sample could not be built, so that they block no other.
        self._handled_nights: set[date] = set()
        self._checked_health: object = None
        self._transfer: _Transfer | None = None
        self._part_length = MAX_PART_LENGTH
        self._backoff = Backoff(MIN_RETRY_DELAY_S, MAX_RETRY_DELAY_S)

    def enqueue_request(self, request: _Request) -> None:
        """Queue the office's request. Raise TrapdError if it cannot be served."""
        night = _get_night(request)
        with self._database.read_snapshot() as connection:
            if night and not sweeps.list_night_sweeps(connection, night.isoformat()):
                raise TrapdError(f"The station has no sweep of {night}.")
        with self._lock:
            if len(self._requests) >= MAX_QUEUED_REQUESTS and night not in self._requests:
                raise TrapdError(f"{MAX_QUEUED_REQUESTS} samples are queued already. Ask again later.")
            self._requests[night] = request
            self._backoff.schedule_attempt(0)

    def is_busy(self) -> bool:
        """Return whether a sample is being sent, or is about to be. One that must wait does not count."""
        return self._can_send() and self._is_link_free() and bool(self._transfer or self._find_request())

    def run(self, stop_event: Event) -> None:
        while not stop_event.wait(POLL_INTERVAL_S):
            health = self._get_health()
            has_work = self._transfer or self._requests or health is not self._checked_health
            if has_work and self._can_send() and self.send_due_samples(stop_event):
                self._checked_health = health

    def send_due_samples(self, stop_event: Event) -> bool:
        """Send until none is left, and return True, or until a result waits or the broker fails."""
        while not stop_event.is_set() and self._is_link_free():
            try:
                if self._transfer:
                    self._send_parts(self._transfer, stop_event)
                elif request := self._find_request():
                    self._transfer = self._prepare_transfer(request)
                else:
                    return True
            except (TrapdError, sqlite3.Error) as error:
                if not stop_event.is_set() and not self._shrink_parts(error):
                    self._back_off(error)
                    break
        return False

    def _can_send(self) -> bool:
        return self._is_online() and self._backoff.is_due

    def _is_link_free(self) -> bool:
        with suppress(sqlite3.Error), self._database.read_snapshot() as connection:
            return self._is_online() and outbox.count_pending_messages(connection) == 0
        return False

    def _find_request(self) -> _Request | None:
        with self._lock:
            request = next(iter(self._requests.values()), None)
        if request is None and (night := self._find_due_night()):
            return SampleRequest(night)
        return request

    def _find_due_night(self) -> date | None:
        """Return the latest recent night that has ended, and whose sample was not sent."""
        if not self._config.max_kb:
            return None
        # The writer hits the same database error, and reports or repairs it.
        with suppress(sqlite3.Error), self._database.read_snapshot() as connection:
            unsent_nights = set(_list_recent_nights(connection)) - set(state.load_sampled_nights(connection))
            return max(set(map(date.fromisoformat, unsent_nights)) - self._handled_nights, default=None)
        return None

    def _prepare_transfer(self, request: _Request) -> _Transfer | None:
        # A request is served even if the nightly sample is off or small.
        max_kb = max(self._config.max_kb, 0 if _is_nightly(request) else SamplesConfig().max_kb)
        max_text_bytes = 1000 * max_kb * self._part_length // (self._part_length + PART_OVERHEAD_BYTES)
        night = _get_night(request)
        try:
            sample = self._builder.build_payload(request, max_text_bytes - PART_OVERHEAD_BYTES)
        except sqlite3.Error:
            raise
        # No error in one night's sample may end the thread.
        except Exception:
            log.exception("Cannot build the sample of %s", night or "the reviews")
            self._finish_request(request)
            return None
        parts = split_sample(sample, self._station_id, night, self._get_time(), self._part_length)
        return _Transfer(request, deque(parts))

    def _send_parts(self, transfer: _Transfer, stop_event: Event) -> None:
        """Publish one part at a time. Return early if a result waits, or at a shutdown."""
        responses: SimpleQueue[_Response] = SimpleQueue()
        with MqttConnection(
            self._mqtt_config,
            f"trapd-{self._station_id}.sample",
            on_connect=lambda: responses.put(None),
            on_failure=responses.put,
            on_publish=lambda _packet_id, reason: responses.put(reason),
        ) as connection:
            if isinstance(failure := _wait_for_response(responses, stop_event), ConnectionFailure):
                raise TransferError(f"Cannot send a sample. {failure.description}")
            while transfer.parts:
                if stop_event.is_set() or not self._is_link_free():
                    return
                part = transfer.parts[0]
                connection.publish(part.topic, part.to_json())
                _check_response(part, _wait_for_response(responses, stop_event))
                transfer.parts.popleft()
                transfer.has_started = True
                self._backoff.record_success()
        self._error_log.reset()
        self._transfer = None
        self._finish_request(transfer.request)
        if _is_nightly(transfer.request):
            self._save_sampled_night(transfer.request.night)

    def _finish_request(self, request: _Request) -> None:
        if _is_nightly(request):
            self._handled_nights = self._handled_nights | {request.night}
        with self._lock:
            # The office repeats a request whose answer is slow to arrive.
            queued = self._requests.get(_get_night(request))
            if queued and _get_id(queued) == _get_id(request):
                del self._requests[_get_night(request)]

    def _save_sampled_night(self, night: date) -> None:
        with self._database.transaction() as connection:
            sampled_nights = {*state.load_sampled_nights(connection), night.isoformat()}
            state.save_sampled_nights(connection, sorted(sampled_nights & {*_list_recent_nights(connection)}))

    def _shrink_parts(self, error: Exception) -> bool:
        """Restart the transfer with smaller parts and return True, if their size may have caused `error`."""
        is_first_part = self._transfer is not None and not self._transfer.has_started
        is_dropped = isinstance(error, DisconnectedError) and is_first_part
        if (
            not (is_dropped or isinstance(error, PacketTooLargeError))
            or self._part_length // 2 < MIN_PART_LENGTH
        ):
            return False
        self._part_length //= 2
        self._transfer = None
        return True

    def _back_off(self, error: Exception) -> None:
        self._error_log.log_error(str(error))
        self._backoff.record_failure()


def _get_night(request: _Request) -> date | None:
    return request.night if isinstance(request, SampleRequest) else None


def _get_id(request: _Request) -> str | None:
    return request.id if isinstance(request, SampleRequest) else None


def _is_nightly(request: _Request) -> TypeGuard[SampleRequest]:
    """Return whether the station sends this on its own, after a night."""
    return isinstance(request, SampleRequest) and not request.id


def _list_recent_nights(connection: sqlite3.Connection) -> list[str]:
    """Return the latest nights that were observed and have ended."""
    statuses = nights.get_night_statuses(connection)
    ended_nights = [night for night, status in statuses.items() if status in ("complete", "partial")]
    return ended_nights[-MAX_BACKLOG_NIGHTS:]


def _wait_for_response(responses: "SimpleQueue[_Response]", stop_event: Event) -> _Response:
    deadline_s = time.monotonic() + ACKNOWLEDGMENT_TIMEOUT_S
    while not stop_event.is_set() and time.monotonic() < deadline_s:
        with suppress(Empty):
            return responses.get(timeout=POLL_INTERVAL_S)
    raise TransferError(
        f"The broker did not answer within {ACKNOWLEDGMENT_TIMEOUT_S:g} s, so a sample waits."
    )


def _check_response(part: SampleMessage, response: _Response) -> None:
    if not isinstance(response, ReasonCode):
        raise DisconnectedError(f"The broker disconnected at {part.topic}. Check its ACL and packet limit.")
    if response.is_failure:
        raise TransferError(f"The broker rejected {part.topic} ({response}). Allow that topic in its ACL.")
