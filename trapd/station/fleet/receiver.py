"""The fleet thread: verifies the office's desired state, applies its settings, and deploys its model."""

import logging
import math
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from threading import Event
from typing import Literal

from trapd.bundles.registry import ModelRegistry
from trapd.config.overrides import get_effective_settings
from trapd.errors import TrapdError
from trapd.mqtt.chunks import parse_chunk
from trapd.mqtt.deployment import MAX_REASON_LENGTH, DeploymentMessage, Rejection
from trapd.mqtt.desired_state import MAX_MODEL_ID_LENGTH, DesiredState, RejectedStateError, verify_state
from trapd.mqtt.validation import InvalidMessageError
from trapd.station.clock import StationClock
from trapd.station.fleet.deployer import DOWNLOAD_DIRECTORY, ModelDeployer
from trapd.station.fleet.download import delete_downloads
from trapd.station.fleet.link import FleetLink, LinkEvent
from trapd.station.fleet.live_config import LiveConfig
from trapd.station.fleet.pacing import RequestPacer
from trapd.station.fleet.reporter import DeploymentReporter
from trapd.station.fleet.state import StateStore
from trapd.station.publisher import Publisher
from trapd.station.results.alerts import validate_thresholds

log = logging.getLogger(__name__)
IDLE_POLL_INTERVAL_S = 1.0
# While a download waits for the publisher.
BUSY_POLL_INTERVAL_S = 0.05
SETTINGS_RETRY_INTERVAL_S = 30.0
CONNECT_WAIT_S = 10.0
# How long the office has to answer a report, and the scheduler to adopt a new schedule.
RESPONSE_WAIT_S = 3.0
# A download with no chunk for this long keeps neither a solar station awake, nor a single run going.
STALL_TIMEOUT_S = 30.0
# Nor does one that has run for this long since the station woke. It resumes when the station next wakes.
MAX_AWAKE_DOWNLOAD_S = 1800.0


class FleetReceiver:
    """For a station whose config pins a key. Other threads may call only `is_busy`."""

    def __init__(
        self,
        *,
        live_config: LiveConfig,
        publisher: Publisher,
        registry: ModelRegistry,
        clock: StationClock,
        get_model_id: Callable[[], str],
        stop_event: Event,
    ) -> None:
        config = live_config.get_config()
        self._live_config = live_config
        self._publisher = publisher
        self._registry = registry
        self._clock = clock
        self._get_model_id = get_model_id
        self._stop_event = stop_event
        self._store = StateStore(config)
        self._link = FleetLink(config.mqtt, config.station.id, publisher)
        self._reporter = DeploymentReporter(self._link)
        self._pacer = RequestPacer()
        self._deployer: ModelDeployer | None = None
        self._rejection: Rejection | None = None
        self._settings_state: Literal["applied", "pending", "rejected"] = "applied"
        self._settings_reason = ""
        self._settings_retry_time_s = 0.0
        self._model_directories: list[Path | None] = []
        self._model_ids: list[str] = []
        # Both are on the monotonic clock, which a suspension pauses.
        self._busy_until_s = -math.inf
        self._download_deadline_s: float | None = None

    def is_busy(self) -> bool:
        """Return whether powering down now would interrupt useful work."""
        return time.monotonic() < self._busy_until_s

    def run(self) -> None:
        self._run_while(lambda: True)

    def synchronize(self) -> None:
        """Report, and do what the office asks. Return once idle, or if the broker or office is silent."""
        self._run_while(self.is_busy)

    def _run_while(self, should_continue: Callable[[], bool]) -> None:
        self._stay_busy(CONNECT_WAIT_S)
        self._store.save_nonce()
        self._update_deployer()
        try:
            while not self._stop_event.is_set() and should_continue():
                if self._publisher.is_suspended():
                    self._download_deadline_s = None
                self._apply_settings()
                self._reporter.publish_if_due(self._build_report())
                if event := self._link.poll_event(self._request_chunk()):
                    self._handle_event(event)
                elif self._deployer and self._deployer.is_step_due:
                    self._run_deployment_step(self._deployer)
        finally:
            self._link.close()

    def _handle_event(self, event: LinkEvent) -> None:
        if event.kind == "connected":
            self._reporter.request_report()
            self._pacer.cancel_request()
            self._busy_until_s = -math.inf
            self._stay_busy(RESPONSE_WAIT_S)
            if self._deployer and self._deployer.download:
                self._extend_download_time()
        elif event.kind == "chunk":
            self._handle_chunk(event.payload)
        # An empty payload deletes the broker's retained message.
        elif event.payload:
            self._handle_desired_state(event.payload)

    def _handle_desired_state(self, payload: bytes) -> None:
        state = self._store.state
        try:
            desired = verify_state(payload, state.public_key, state.station, state.nonce)
            if desired == state.desired:
                return
            if desired.sequence <= state.sequence:
                raise RejectedStateError(
                    "old_sequence", f"Desired state {desired.sequence} is not newer than {state.sequence}."
                )
            self._accept_state(desired)
        except RejectedStateError as error:
            if self._rejection is None or self._rejection.code != error.code:
                log.warning("A message on the desired topic is ignored. %s", error)
            self._rejection = Rejection(code=error.code, reason=str(error))
        except OSError as error:
            # The next report shows the old sequence, so the office repeats the state.
            log.warning("Cannot store the office's desired state: %s", error)

    def _accept_state(self, desired: DesiredState) -> None:
        self._store.save_desired(desired)
        self._rejection = None
        self._settings_retry_time_s = 0.0
        self._stay_busy(RESPONSE_WAIT_S)
        self._update_deployer()

    def _update_deployer(self) -> None:
        desired = self._store.state.desired
        target = desired.model if desired else None
        if target is None:
            self._deployer = None
            # After a restore or a new key, the office may yet ask for the same files.
            if desired:
                delete_downloads(self._store.directory / DOWNLOAD_DIRECTORY)
        elif self._deployer is None or self._deployer.target != target:
            self._deployer = ModelDeployer(
                target, self._store, self._live_config.get_model_config, self._stop_event
            )
            self._pacer = RequestPacer()
            self._download_deadline_s = None

    def _apply_settings(self) -> None:
        """Make the desired settings take effect, if they have not, and if the active model allows it."""
        desired = self._store.state.desired
        if desired is None or desired.settings == self._live_config.settings:
            self._settings_state = "applied"
            self._settings_reason = ""
        elif time.monotonic() >= self._settings_retry_time_s:
            self._settings_retry_time_s = time.monotonic() + SETTINGS_RETRY_INTERVAL_S
            try:
                self._settings_state = self._replace_settings(desired)
                self._settings_reason = ""
            except (TrapdError, OSError) as error:
                reason = str(error)[:MAX_REASON_LENGTH]
                if reason != self._settings_reason:
                    log.warning("The office's settings are rejected. %s", reason)
                self._settings_state = "rejected"
                self._settings_reason = reason

    def _replace_settings(self, desired: DesiredState) -> Literal["applied", "pending"]:
        config = self._live_config.build_config(desired.settings)
        try:
            for active_bundle in self._registry.list_readable_bundles()[:1]:
                validate_thresholds(config.alerts.thresholds, active_bundle.metadata)
        except TrapdError:
            # The new model may have the label.
            if self._deployer and not self._deployer.status.is_final:
                return "pending"
            raise
        now_s = self._clock.get_time_s() if self._clock.is_time_known() else None
        self._live_config.replace_settings(desired.settings, now_s)
        return "applied"

    def _run_deployment_step(self, deployer: ModelDeployer) -> None:
        desired = self._store.state.desired
        if desired and self._settings_state == "pending":
            self._live_config.next_config = self._live_config.build_config(desired.settings)
        self._busy_until_s = math.inf
        try:
            deployer.run_step()
            self._settings_retry_time_s = 0.0
            self._apply_settings()
        finally:
            self._live_config.next_config = None
            self._busy_until_s = -math.inf
        self._stay_busy(RESPONSE_WAIT_S)
        if deployer.download:
            self._pacer.cancel_request()
            self._extend_download_time()

    def _request_chunk(self) -> float:
        """Request the next chunk if it is due, and return how long the thread may then wait for an event."""
        deployer = self._deployer
        if deployer and deployer.is_step_due:
            return 0
        if not (deployer and deployer.download and self._link.is_connected):
            return IDLE_POLL_INTERVAL_S
        if self._publisher.has_messages_in_flight():
            return BUSY_POLL_INTERVAL_S
        now_s = time.monotonic()
        if self._pacer.is_request_due(now_s):
            self._link.request_chunk(deployer.download.build_request(self._pacer.length_bytes))
            self._pacer.record_request(now_s)
        return IDLE_POLL_INTERVAL_S

    def _handle_chunk(self, payload: bytes) -> None:
        with suppress(InvalidMessageError):
            chunk = parse_chunk(payload)
            if self._deployer and self._deployer.add_chunk(chunk):
                self._pacer.record_response(len(chunk.data), time.monotonic())
                self._extend_download_time()

    def _extend_download_time(self) -> None:
        now_s = time.monotonic()
        if self._download_deadline_s is None:
            self._download_deadline_s = now_s + MAX_AWAKE_DOWNLOAD_S
        if now_s < self._download_deadline_s:
            self._stay_busy(STALL_TIMEOUT_S)

    def _stay_busy(self, duration_s: float) -> None:
        self._busy_until_s = max(self._busy_until_s, time.monotonic() + duration_s)

    def _build_report(self) -> DeploymentMessage:
        state = self._store.state
        return DeploymentMessage(
            station=state.station,
            time=self._live_config.schedule.to_local_time(self._clock.get_time_s()),
            public_key=state.public_key,
            nonce=state.nonce,
            sequence=state.sequence,
            receipt=state.desired.receipt if state.desired else "",
            settings=get_effective_settings(self._live_config.get_config()),
            office_settings=dict(self._live_config.settings),
            settings_state=self._settings_state,
            settings_reason=self._settings_reason,
            model=self._get_model_id()[-MAX_MODEL_ID_LENGTH:],
            models=self._list_model_ids(),
            deployment=self._deployer.status if self._deployer else None,
            rejection=self._rejection,
        )

    def _list_model_ids(self) -> list[str]:
        # An unreadable history raises the model alert.
        with suppress(TrapdError):
            directories = self._registry.list_directories()
            if directories != self._model_directories:
                bundles = self._registry.list_readable_bundles()
                self._model_ids = [bundle.id[-MAX_MODEL_ID_LENGTH:] for bundle in bundles]
                self._model_directories = directories
        return self._model_ids
