"""Selects a station's source of frames, together with the threads that count them."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from queue import Queue
from threading import Event
from typing import Protocol

from trapd.acquisition.fixed_source import FixedCameraSource
from trapd.acquisition.rig_source import RigSource
from trapd.acquisition.source import AcquisitionSource, RealTimeClock
from trapd.config.station import StationConfig
from trapd.core.schedule import Schedule
from trapd.core.sweep_plan import SweepPlan
from trapd.station.analysis import AnalysisWorker, FrameCallback, SweepCallback
from trapd.station.clock import Host, StationClock
from trapd.station.db.image_store import ImageStore
from trapd.station.directory_worker import DirectoryWorker
from trapd.station.health import HealthMonitor
from trapd.station.model_manager import ModelManager
from trapd.station.results.message_factory import MessageFactory
from trapd.station.results.writer import DurableWriter
from trapd.station.scheduler import SchedulerState, SweepScheduler, WorkItem
from trapd.utils.systemd import Watchdog
from trapd_bridge.rig import Rig

WORK_QUEUE_SIZE = 4
# Every pipeline has this thread. It stores the results, and ends last.
ANALYSIS_THREAD = "analysis"
SCHEDULER_THREAD = "scheduler"


@dataclass(frozen=True, kw_only=True)
class CountingServices:
    """What the counting threads use."""

    clock: StationClock
    host: Host
    schedule: Schedule
    state: SchedulerState
    model_manager: ModelManager
    image_store: ImageStore
    writer: DurableWriter
    health_monitor: HealthMonitor
    message_factory: MessageFactory
    once: bool
    on_frame: FrameCallback | None
    on_sweep: SweepCallback | None


class CountingPipeline(Protocol):
    @property
    def rtc(self) -> RealTimeClock | None: ...

    def has_queued_work(self) -> bool: ...

    def create_threads(self, services: CountingServices) -> dict[str, Callable[[], None]]:
        """Return each thread's function, by name. Each thread is registered with the watchdog."""


def create_pipeline(
    config: StationConfig, plan: SweepPlan, watchdog: Watchdog, stop_event: Event
) -> CountingPipeline:
    if config.is_directory:
        return DirectoryPipeline(config, watchdog, stop_event)
    on_heartbeat = watchdog.register_thread(SCHEDULER_THREAD)
    if config.plc:
        rig_config = config.build_rig_config()
        rig = Rig(rig_config, stop_event, on_heartbeat)
        source = RigSource(rig, rig_config, config.camera, config.sweep, plan)
        return CameraPipeline(source, rig, plan, watchdog, stop_event)
    camera = FixedCameraSource(config.camera, config.lamp, config.sweep, stop_event, on_heartbeat)
    return CameraPipeline(camera, camera, plan, watchdog, stop_event)


class CameraPipeline:
    """A scheduler thread that captures frames, and an analysis thread that counts them meanwhile."""

    def __init__(
        self,
        source: AcquisitionSource,
        hardware: AbstractContextManager[object],
        plan: SweepPlan,
        watchdog: Watchdog,
        stop_event: Event,
    ) -> None:
        """The scheduler's thread enters `hardware`, and leaves it in a safe state."""
        self.rtc = source.rtc
        self._source = source
        self._hardware = hardware
        self._plan = plan
        self._watchdog = watchdog
        self._stop_event = stop_event
        # None ends the analysis thread.
        self._work_queue: Queue[WorkItem | None] = Queue(WORK_QUEUE_SIZE)

    def has_queued_work(self) -> bool:
        return not self._work_queue.empty()

    def create_threads(self, services: CountingServices) -> dict[str, Callable[[], None]]:
        worker = AnalysisWorker(
            plan=self._plan,
            model_manager=services.model_manager,
            image_store=services.image_store,
            writer=services.writer,
            health_monitor=services.health_monitor,
            message_factory=services.message_factory,
            on_heartbeat=self._watchdog.register_thread(ANALYSIS_THREAD),
            on_frame=services.on_frame,
            on_sweep=services.on_sweep,
        )
        scheduler = SweepScheduler(
            source=self._source,
            clock=services.clock,
            host=services.host,
            schedule=services.schedule,
            work_queue=self._work_queue,
            watchdog=self._watchdog,
            state=services.state,
            stop_event=self._stop_event,
        )
        return {
            ANALYSIS_THREAD: partial(worker.run, self._work_queue),
            SCHEDULER_THREAD: partial(self._run_scheduler, scheduler, services.once),
        }

    def _run_scheduler(self, scheduler: SweepScheduler, once: bool) -> None:
        try:
            with self._hardware:
                scheduler.run(once)
        finally:
            self._work_queue.put(None)


class DirectoryPipeline:
    """One thread, which reads and counts the files."""

    rtc = None

    def __init__(self, config: StationConfig, watchdog: Watchdog, stop_event: Event) -> None:
        self._config = config
        self._watchdog = watchdog
        self._stop_event = stop_event

    def has_queued_work(self) -> bool:
        return False

    def create_threads(self, services: CountingServices) -> dict[str, Callable[[], None]]:
        worker = DirectoryWorker(
            config=self._config,
            schedule=services.schedule,
            clock=services.clock,
            host=services.host,
            state=services.state,
            model_manager=services.model_manager,
            image_store=services.image_store,
            writer=services.writer,
            health_monitor=services.health_monitor,
            on_heartbeat=self._watchdog.register_thread(ANALYSIS_THREAD),
            stop_event=self._stop_event,
            once=services.once,
        )
        return {ANALYSIS_THREAD: worker.run}
