"""A directory station's counting thread, which takes the place of the scheduler and analysis threads.

Sweeps are stored in batches, since a commit and a night's recomputation take longer than a small image. A
crash loses only the open batch, whose files are read again.
"""

import logging
import sqlite3
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from threading import Event
from uuid import uuid4

from trapd.acquisition.directory_source import SETTLE_TIME_S, DirectorySource, FileFrame, Rejection
from trapd.acquisition.source import AcquisitionError
from trapd.config.station import StationConfig
from trapd.core.alert_rules import check_faults
from trapd.core.clock import is_pause_stale
from trapd.core.faults import Component, Fault, FaultCode
from trapd.core.file_nights import check_calibrated_size, check_silence, has_window_ended, is_recent_night
from trapd.core.geometry import Geometry
from trapd.core.records import NO_BOOT_ID, FileBatch, SourceFile, SweepRecord, SweepRun, Tick
from trapd.core.schedule import Schedule
from trapd.core.sweep_plan import plan_single_frame
from trapd.i18n import format_count
from trapd.station.clock import Host, StationClock
from trapd.station.db import alerts, source_files, sweeps
from trapd.station.db.image_store import ImageStore
from trapd.station.health import HealthMonitor
from trapd.station.model_manager import ModelManager
from trapd.station.results.writer import DurableWriter
from trapd.station.scheduler import SchedulerState, is_awaiting_clock, is_tick_due
from trapd.station.sweep_builder import SweepBuilder
from trapd.vision.frame_quality import is_black

log = logging.getLogger(__name__)
IDLE_WAIT_S = 1.0
# A batch stays open for this many times as long as the last one took to store, within these limits.
BATCH_TIME_FACTOR = 30
MIN_BATCH_S = 2.0
MAX_BATCH_S = 60.0
MAX_BATCH_FILES = 1000
# An unreadable file raises the alert once its upload has stalled for this long.
UPLOAD_TIMEOUT_S = 600.0
# A rejected file stops holding the alert open after this long, so that a new one can raise it again.
MAX_REJECTION_AGE_S = 2 * 86_400.0
DARK_IMAGE_FAULT = Fault(FaultCode.DARK_FRAME, "The image is too dark to count.", "Check the trap's lamp.")


class DirectoryWorker:
    """With `once`, it counts the files that are there and returns; an unreadable directory is an error."""

    def __init__(
        self,
        *,
        config: StationConfig,
        schedule: Schedule,
        clock: StationClock,
        host: Host,
        state: SchedulerState,
        model_manager: ModelManager,
        image_store: ImageStore,
        writer: DurableWriter,
        health_monitor: HealthMonitor,
        on_heartbeat: Callable[[], None],
        stop_event: Event,
        once: bool,
    ) -> None:
        self._px_per_mm = config.camera.px_per_mm
        has_size = {"width_px", "height_px"} <= config.camera.model_fields_set
        self._calibrated_geometry = config.camera.geometry if has_size else None
        self._schedule = schedule
        self._clock = clock
        self._host = host
        self._state = state
        self._model_manager = model_manager
        self._image_store = image_store
        self._writer = writer
        self._health_monitor = health_monitor
        self._stop_event = stop_event
        self._once = once
        self._source = DirectorySource(
            root=Path(config.camera.source),
            state_dir=config.station.state_dir,
            station_id=config.station.id,
            zone=self._schedule.zone,
            get_time_s=lambda: clock.get_time_s() if clock.is_time_known() else None,
            on_skipped=self._add_file,
            on_heartbeat=on_heartbeat,
            stop_event=stop_event,
            settle_time_s=0 if once else SETTLE_TIME_S,
        )
        self._files: list[SourceFile] = []
        self._sweeps: list[SweepRecord] = []
        self._batch_duration_s = MIN_BATCH_S
        self._batch_deadline_s = 0.0
        self._last_tick: Tick | None = None
        # Empty until the first scan has ended.
        self._faults: dict[Component, Fault | None] = {}
        self._was_silent = False

    def run(self) -> None:
        self._restore_state()
        while not self._stop_event.is_set():
            self._run_housekeeping()
            if self._state.sweep_requested:
                self._state.sweep_requested = False
                self._source.request_full_scan()
            if self._once or (self._source.is_poll_due() and not self._is_paused()):
                self._count_new_files()
            if self._once:
                return
            self._source.wait(IDLE_WAIT_S)

    def _restore_state(self) -> None:
        # Without the index every file is read again, and the writer drops the sweeps that it has.
        with suppress(sqlite3.Error), self._writer.connect_to_results() as connection:
            self._source.restore_index(
                source_files.iter_counted_files(connection), sweeps.iter_sweep_ids(connection)
            )
            alert = alerts.get_open_equipment_alerts(connection).get(Component.UPLOADS.value)
            self._was_silent = alert is not None and alert.message.fault_code == FaultCode.MISSING_IMAGES

    def _is_paused(self) -> bool:
        now_s = self._clock.get_time_s()
        return now_s < self._state.paused_until_s and not is_pause_stale(self._state.paused_until_s, now_s)

    def _count_new_files(self) -> None:
        directory_error = None
        try:
            for frame in self._source.acquire_frames():
                self._sweeps.append(self._count_frame(frame))
                self._add_file(frame.file)
        except AcquisitionError as error:
            directory_error = error
        has_batch = bool(self._files)
        self._write_batch()
        if self._stop_event.is_set():
            return
        faults = {
            Component.UPLOADS: directory_error.fault if directory_error else self._check_silence(),
            Component.FILES: next(
                (item.fault for item in self._source.list_rejections() if self._is_urgent(item)), None
            ),
        }
        has_changed = faults != self._faults
        self._faults = faults
        self._run_housekeeping(force_tick=has_batch or has_changed)
        if directory_error and self._once:
            raise directory_error

    def _count_frame(self, frame: FileFrame) -> SweepRecord:
        height_px, width_px = frame.image.shape[:2]
        plan = plan_single_frame(Geometry(width_px, height_px, self._px_per_mm))
        builder = SweepBuilder(plan, self._model_manager, self._image_store)
        fault = None
        if is_black(frame.image):
            fault = DARK_IMAGE_FAULT
        else:
            builder.add_frame(frame, frame.jpeg)
            if self._calibrated_geometry:
                fault = check_calibrated_size(plan.geometry, self._calibrated_geometry)
        run = SweepRun(
            boot_id=NO_BOOT_ID,
            started_uptime_s=0,
            started_s=frame.file.captured_s,
            # Someone has set the other trap's clock.
            clock_source="set",
            duration_s=0,
            fault=fault,
            lamp_s=None,
            rain_s=None,
        )
        sweep = builder.build_sweep(frame.sweep_id, run).record
        if sweep.run.fault:
            log.warning("%s: %s", frame.file.path, sweep.run.fault.text)
        return sweep

    def _add_file(self, file: SourceFile) -> None:
        if not self._files:
            self._batch_deadline_s = time.monotonic() + self._batch_duration_s
        self._files.append(file)
        if len(self._files) >= MAX_BATCH_FILES or time.monotonic() >= self._batch_deadline_s:
            self._write_batch()
            self._run_housekeeping()

    def _write_batch(self) -> None:
        if not self._files:
            return
        started_s = time.monotonic()
        batch = FileBatch(str(uuid4()), self._clock.get_time_s(), tuple(self._files), tuple(self._sweeps))
        self._files.clear()
        self._sweeps.clear()
        self._writer.write_event(batch)
        duration_s = BATCH_TIME_FACTOR * (time.monotonic() - started_s)
        self._batch_duration_s = min(max(duration_s, MIN_BATCH_S), MAX_BATCH_S)
        log.info(
            "Counted %s, up to %s. Files left to read: %d",
            format_count(len(batch.sweeps), "new image"),
            self._schedule.to_local_time(batch.files[-1].captured_s),
            self._source.pending_count,
        )

    def _check_silence(self) -> Fault | None:
        fault = check_silence(
            self._source.latest_capture_s, self._clock.get_time_s(), self._schedule, self._was_silent
        )
        self._was_silent = fault is not None
        return fault

    def _is_urgent(self, rejection: Rejection) -> bool:
        """Return whether `rejection` is new, and is not part of a backlog or of a running upload."""
        age_s = time.time() - rejection.status.changed_ns / 1e9
        if rejection.fault.code is FaultCode.UNREADABLE_FILE and age_s < UPLOAD_TIMEOUT_S:
            return False
        now_s = self._clock.get_time_s()
        night = self._schedule.get_night(rejection.captured_s or now_s)
        return age_s < MAX_REJECTION_AGE_S and is_recent_night(night, self._schedule.get_night(now_s))

    def _run_housekeeping(self, force_tick: bool = False) -> None:
        """Record a tick if one is due, and pick up a model or a review that another process has left."""
        boot = self._clock.update_boot()
        is_night_over = has_window_ended(self._schedule, boot.now_s)
        if force_tick or not self._last_tick or is_tick_due(self._last_tick, boot, is_night_over):
            temperature_c = self._host.get_temperature_c()
            self._last_tick = Tick(boot, is_night_over, None, temperature_c, is_awaiting_clock(boot))
            checks = self._model_manager.check_results | check_faults(self._faults)
            self._health_monitor.record_tick(self._last_tick, checks)
        self._model_manager.reload_if_changed()
        self._writer.drain_inbox()
