"""The analysis thread: counts each frame while the rig moves to the next stop, and stores the results."""

import logging
from collections.abc import Callable
from functools import partial
from queue import Empty, Queue
from uuid import uuid4

from trapd.acquisition.source import Frame
from trapd.core.records import SweepRun, Tick
from trapd.core.sweep_plan import SweepPlan
from trapd.core.sweep_result import SweepResult
from trapd.mqtt.messages import SweepMessage
from trapd.station.db.image_store import ImageStore
from trapd.station.health import HealthMonitor
from trapd.station.model_manager import ModelManager
from trapd.station.results.message_factory import MessageFactory
from trapd.station.results.writer import DurableWriter
from trapd.station.scheduler import WorkItem
from trapd.station.sweep_builder import SweepBuilder

log = logging.getLogger(__name__)
IDLE_POLL_INTERVAL_S = 1.0

FrameCallback = Callable[[Frame], object]
SweepCallback = Callable[[SweepResult, SweepMessage], object]


class AnalysisWorker:
    def __init__(
        self,
        *,
        plan: SweepPlan,
        model_manager: ModelManager,
        image_store: ImageStore,
        writer: DurableWriter,
        health_monitor: HealthMonitor,
        message_factory: MessageFactory,
        on_heartbeat: Callable[[], None],
        on_frame: FrameCallback | None,
        on_sweep: SweepCallback | None,
    ) -> None:
        self._create_builder = partial(SweepBuilder, plan, model_manager, image_store)
        self._model_manager = model_manager
        self._writer = writer
        self._health_monitor = health_monitor
        self._message_factory = message_factory
        self._on_heartbeat = on_heartbeat
        self._on_frame = on_frame
        self._on_sweep = on_sweep
        self._builder = self._create_builder()

    def run(self, work_queue: Queue[WorkItem | None]) -> None:
        """Process `work_queue` until it yields None."""
        while True:
            self._on_heartbeat()
            try:
                item = work_queue.get(timeout=IDLE_POLL_INTERVAL_S)
            except Empty:
                self._apply_external_changes()
                continue
            if item is None:
                return
            self._apply_external_changes()
            self._process_item(item)

    def _apply_external_changes(self) -> None:
        """Pick up a model or a review that another process has left in the state directory."""
        # The model changes only between sweeps, so that one model counts all frames of a sweep.
        if not self._builder.has_frames:
            self._model_manager.reload_if_changed()
        self._writer.drain_inbox()

    def _process_item(self, item: WorkItem) -> None:
        match item:
            case Frame():
                self._builder.add_frame(item)
                if self._on_frame:
                    self._on_frame(item)
            case SweepRun():
                self._finish_sweep(item)
            case Tick():
                self._health_monitor.record_tick(item, self._model_manager.check_results)

    def _finish_sweep(self, run: SweepRun) -> None:
        sweep, result = self._builder.build_sweep(str(uuid4()), run)
        self._builder = self._create_builder()
        self._writer.write_event(sweep, self._model_manager.check_results)
        message = self._message_factory.build_sweep_message(sweep)
        _log_sweep(message)
        if self._on_sweep:
            self._on_sweep(result, message)


def _log_sweep(message: SweepMessage) -> None:
    counts = ", ".join(f"{label} {count}" for label, count in message.counts.items() if count is not None)
    if message.cause is None:
        log.info("Sweep complete in %.0f s: %s", message.duration_s, counts)
        return
    log.warning(
        "Sweep ended after %d of %d stops. %s%s",
        message.stops_observed,
        message.stops_planned,
        message.cause.text,
        f" At least: {counts}" if counts else "",
    )
