"""The station daemon: builds each service once, and runs and supervises the threads."""

import logging
import sqlite3
from contextlib import ExitStack, suppress
from datetime import datetime
from functools import partial
from threading import Event

from trapd.config.station import StationConfig
from trapd.core.records import ModelMetadata
from trapd.core.schedule import Schedule
from trapd.errors import TrapdError
from trapd.station.analysis import FrameCallback, SweepCallback
from trapd.station.clock import Host, StationClock
from trapd.station.command_dispatcher import CommandDispatcher
from trapd.station.command_handlers import CommandHandlers
from trapd.station.db.database import Database
from trapd.station.db.image_store import ImageStore
from trapd.station.db.state import load_paused_until_s
from trapd.station.fleet.live_config import LiveConfig
from trapd.station.fleet.receiver import FleetReceiver
from trapd.station.health import HealthMonitor, StationProfile
from trapd.station.model_adaptation import ModelAdapter
from trapd.station.model_manager import create_model_manager, create_registry, detect_gpu_crash
from trapd.station.outbox_drain import wait_for_empty_outbox
from trapd.station.pipelines import ANALYSIS_THREAD, CountingServices, create_pipeline
from trapd.station.power import PowerManager
from trapd.station.publisher import Publisher
from trapd.station.recent_log import capture_recent_log
from trapd.station.recount import Recounter
from trapd.station.remote_diagnostics import RemoteDiagnostics
from trapd.station.results.message_factory import MessageFactory
from trapd.station.results.queries import ResultQueries
from trapd.station.results.service import ResultService
from trapd.station.results.writer import DurableWriter
from trapd.station.review.crops import CropProvider
from trapd.station.review.labels import LabelService
from trapd.station.review.office_reviews import OfficeReviewService
from trapd.station.review.queries import ReviewQueries
from trapd.station.review.sample_builder import SampleBuilder
from trapd.station.review.sample_sender import SampleSender
from trapd.station.review.service import ReviewService
from trapd.station.scheduler import SchedulerState
from trapd.station.sensors import SensorMonitor
from trapd.station.supervisor import ThreadSupervisor
from trapd.station.temperature_log import TemperatureLog
from trapd.utils.filesystem import lock_state_directory
from trapd.utils.systemd import Watchdog, notify_systemd

log = logging.getLogger(__name__)
PUBLISHER_THREAD = "publisher"
WATCHDOG_INTERVAL_S = 1.0
# Enough to stop the rig. If analysis has died, the scheduler may block on the work queue forever.
THREAD_JOIN_TIMEOUT_S = 3.0


class StationApp:
    """Sweeps, counts and publishes until `stop_event` is set.

    With `once`, it runs a single sweep or counts the files in its directory, and serves neither commands nor
    the web UI. The office's settings are applied over `file_config`.

    `on_frame` and `on_sweep` are called on the analysis thread, for a camera's sweeps.
    """

    def __init__(
        self,
        file_config: StationConfig,
        stop_event: Event,
        once: bool = False,
        on_frame: FrameCallback | None = None,
        on_sweep: SweepCallback | None = None,
    ) -> None:
        # Only for what the office cannot change. `_live_config` has the rest.
        self._config = file_config
        self._stop_event = stop_event
        self._once = once
        self._on_frame = on_frame
        self._on_sweep = on_sweep
        self._host = Host()
        self._database = Database(file_config.station.state_dir)
        self._watchdog = Watchdog()
        self._supervisor = ThreadSupervisor(stop_event)
        self._fleet_receiver: FleetReceiver | None = None

    def run(self) -> None:
        """Run until stopped. If an essential thread dies, stop the others and raise its exception."""
        self.start()
        try:
            # The scheduler's end reaches the analysis thread through the work queue.
            while not self._supervisor.wait_for_any([PUBLISHER_THREAD, ANALYSIS_THREAD], WATCHDOG_INTERVAL_S):
                if self._model_manager.is_counting():
                    self._watchdog.record_heartbeat(ANALYSIS_THREAD)
                self._watchdog.ping_if_healthy()
            if self._once and self._config.is_directory:
                wait_for_empty_outbox(self._database, self._publisher, self._stop_event)
                self._sample_sender.send_due_samples(self._stop_event)
                if self._fleet_receiver:
                    self._fleet_receiver.synchronize()
        finally:
            self.stop()

    def start(self) -> None:
        self._plan = self._config.build_sweep_plan()
        with ExitStack() as resources:
            resources.enter_context(lock_state_directory(self._config.station.state_dir))
            self._recent_log = resources.enter_context(capture_recent_log(self._config))
            self._live_config = LiveConfig(self._config, self._apply_config)
            self._schedule = self._live_config.schedule
            self._init_model(resources)
            self._pipeline = create_pipeline(self._config, self._plan, self._watchdog, self._stop_event)
            self._clock = StationClock(self._host, self._pipeline.rtc)
            self._init_publisher()
            self._init_results()
            self._init_scheduler_state()
            self._init_review()
            self._init_commands()
            self._init_fleet_receiver()
            self._start_essential_threads()
            if not self._once:
                self._start_service_threads()
            self._resources = resources.pop_all()
        notify_systemd("READY=1")

    def stop(self) -> None:
        """Store what was acquired, flush the publisher, and raise the exception of any thread that died."""
        with self._resources:
            self._stop_event.set()
            notify_systemd("STOPPING=1")
            self._supervisor.wait_for_any([ANALYSIS_THREAD])
            self._supervisor.join_others(PUBLISHER_THREAD, THREAD_JOIN_TIMEOUT_S)
            self._publisher.stop()
            self._supervisor.raise_failure(self._essential_thread_names)

    def _init_model(self, resources: ExitStack) -> None:
        config = self._config
        get_config = self._live_config.get_model_config
        gpu_error = resources.enter_context(
            detect_gpu_crash(config.station.state_dir, config.model.runtime, self._host.get_boot_id())
        )
        self._model_registry = create_registry(config, get_config)
        self._model_adapter = ModelAdapter(self._model_registry, self._database, config.model.is_fast)
        if self._once:
            # A single sweep would end before an upgrade on a background thread did.
            self._upgrade_model()
        try:
            self._model_manager = create_model_manager(config, gpu_error, get_config)
        except TrapdError:
            # The only model with the labels of the office's thresholds may be corrupt.
            if not self._live_config.ignore_stored_thresholds():
                raise
            self._model_manager = create_model_manager(config, gpu_error, get_config)

    def _init_publisher(self) -> None:
        self._publisher = Publisher(
            self._config.mqtt,
            self._config.station.id,
            self._database,
            get_time=self._get_local_time,
            on_heartbeat=self._watchdog.register_thread(PUBLISHER_THREAD),
        )

    def _init_results(self) -> None:
        config = self._live_config.get_config()
        self._image_store = ImageStore(config.station.state_dir, config.storage)
        self._message_factory = MessageFactory(config.station.id, self._schedule)
        self._result_service = ResultService(
            self._message_factory,
            self._schedule,
            config.plate.kind,
            config.alerts,
            self._get_model,
            config.is_directory,
            config.is_plate_kind_assumed,
        )
        self._writer = DurableWriter(
            self._database, self._result_service, self._message_factory, self._image_store, self._publisher
        )
        self._health_monitor = HealthMonitor(
            self._database,
            self._writer,
            self._image_store,
            self._message_factory,
            self._schedule,
            self._publisher,
            self._get_model,
            self._get_runtime_name,
            StationProfile.from_config(config),
            SensorMonitor(config.sensors, self._schedule, TemperatureLog(config.station.state_dir)),
        )
        self._result_queries = ResultQueries(self._database, self._schedule)
        stored_boots = self._writer.open()
        self._clock.restore_boots(stored_boots)

    def _init_scheduler_state(self) -> None:
        self._scheduler_state = SchedulerState(stops_planned=len(self._plan.stops))
        # The station must sweep even if its database is unreadable.
        with suppress(sqlite3.Error), self._database.connect() as connection:
            self._scheduler_state.paused_until_s = load_paused_until_s(connection)

    def _init_review(self) -> None:
        self._crop_provider = CropProvider(self._database, self._config.camera.geometry)
        self._review_queries = ReviewQueries(self._database, self._config.plate.kind, self._get_model)
        self._review_service = ReviewService(
            self._database, self._writer, self._review_queries, self._crop_provider, self._clock.get_time_s
        )
        self._label_service = LabelService(
            self._database,
            self._writer,
            self._review_queries,
            self._model_registry,
            self._live_config.get_config().alerts.thresholds,
            self._clock.get_time_s,
        )
        self._sample_sender = SampleSender(
            config=self._config.samples,
            mqtt_config=self._config.mqtt,
            station_id=self._config.station.id,
            database=self._database,
            builder=SampleBuilder(self._database, self._review_queries, self._crop_provider),
            get_time=self._get_local_time,
            is_online=self._publisher.is_online,
            get_health=lambda: self._health_monitor.latest_message,
        )

    def _init_commands(self) -> None:
        office_review_service = OfficeReviewService(
            self._database, self._writer, self._review_queries, self._review_service, self._clock.get_time_s
        )
        handlers = CommandHandlers(
            plan=self._plan,
            schedule=self._schedule,
            clock=self._clock,
            scheduler_state=self._scheduler_state,
            database=self._database,
            health_monitor=self._health_monitor,
            result_queries=self._result_queries,
            review_queries=self._review_queries,
            review_service=self._review_service,
            office_review_service=office_review_service,
            crop_provider=self._crop_provider,
            enqueue_sample=self._sample_sender.enqueue_request,
            diagnostics=RemoteDiagnostics(
                self._live_config.get_config, lambda: self._health_monitor.latest_message, self._recent_log
            ),
        )
        self._command_dispatcher = CommandDispatcher(
            config=self._config.commands,
            handlers=handlers,
            database=self._database,
            clock=self._clock,
            message_factory=self._message_factory,
            send_reply=self._publisher.send_unsaved,
        )
        if not self._once:
            self._publisher.subscribe_to_commands(self._command_dispatcher.enqueue_request)

    def _init_fleet_receiver(self) -> None:
        if self._config.fleet.public_key:
            self._fleet_receiver = FleetReceiver(
                live_config=self._live_config,
                publisher=self._publisher,
                registry=self._model_registry,
                clock=self._clock,
                get_model_id=self._get_reported_model_id,
                stop_event=self._stop_event,
            )

    def _get_reported_model_id(self) -> str:
        if self._once:
            # The analysis thread has ended, so the next run's model is loaded here.
            self._model_manager.reload_if_changed()
        return self._get_model().id

    def _apply_config(self, config: StationConfig, schedule: Schedule) -> None:
        """Pass the office's settings to the services, between two writes. A sweep in progress continues."""
        with self._writer.lock:
            self._schedule.copy_from(schedule)
            self._result_service.set_alerts_config(config.alerts)
            self._label_service.threshold_names = config.alerts.thresholds
        self._scheduler_state.tick_requested = True
        self._model_manager.retry_failed_load()

    def _start_essential_threads(self) -> None:
        services = CountingServices(
            clock=self._clock,
            host=self._host,
            schedule=self._schedule,
            state=self._scheduler_state,
            model_manager=self._model_manager,
            image_store=self._image_store,
            writer=self._writer,
            health_monitor=self._health_monitor,
            message_factory=self._message_factory,
            once=self._once,
            on_frame=self._on_frame,
            on_sweep=self._on_sweep,
        )
        threads = {PUBLISHER_THREAD: self._publisher.run, **self._pipeline.create_threads(services)}
        self._essential_thread_names = list(threads)
        for name, target in threads.items():
            self._supervisor.start_essential(name, target)

    def _start_service_threads(self) -> None:
        start_service = self._supervisor.start_service
        if self._config.web.enabled:
            start_service("web", self._serve_web_ui)
        start_service("commands", partial(self._command_dispatcher.run, self._stop_event))
        start_service("samples", partial(self._sample_sender.run, self._stop_event))
        if self._fleet_receiver:
            start_service("fleet", self._fleet_receiver.run)
        start_service("model-upgrade", self._upgrade_model)
        start_service("power", self._run_power_manager)

    def _run_power_manager(self) -> None:
        PowerManager(
            self._config.power,
            self._schedule,
            self._publisher,
            self._health_monitor,
            self._clock.get_time_s,
            self._is_busy,
            is_deploying=lambda: self._fleet_receiver is not None and self._fleet_receiver.is_busy(),
        ).run(self._stop_event)

    def _is_busy(self) -> bool:
        """Return whether powering down would lose a sweep, or results that exist only in memory."""
        is_sweeping = self._scheduler_state.get_progress() is not None
        has_work = is_sweeping or self._pipeline.has_queued_work() or self._sample_sender.is_busy()
        return has_work or self._writer.is_disk_failing

    def _serve_web_ui(self) -> None:
        # Imported on the web thread, so that loading Flask does not delay the first sweep.
        from trapd.station.views import StationContext, create_station_app
        from trapd.web.server import serve_web_ui

        recounter = Recounter(
            self._model_registry,
            self._database,
            self._review_queries,
            self._crop_provider,
            self._config.model.is_fast,
        )
        context = StationContext(
            station_id=self._config.station.id,
            schedule=self._schedule,
            result_queries=self._result_queries,
            review_queries=self._review_queries,
            review_service=self._review_service,
            label_service=self._label_service,
            crop_provider=self._crop_provider,
            writer=self._writer,
            health_monitor=self._health_monitor,
            model_registry=self._model_registry,
            model_adapter=self._model_adapter,
            recounter=recounter,
            get_model=self._get_model,
            get_time_s=self._clock.get_time_s,
            get_progress=self._scheduler_state.get_progress,
            is_directory=self._config.is_directory,
            is_broker_connected=self._publisher.is_online,
        )
        create_app = partial(create_station_app, context)
        serve_web_ui(create_app, self._config.web, self._stop_event, self._config.station.state_dir)

    def _upgrade_model(self) -> None:
        """Rebase an adapted model on a new starter. The current model counts meanwhile, and if this fails."""
        try:
            self._model_adapter.upgrade_adapted_starter()
        except (TrapdError, OSError, sqlite3.Error) as error:
            log.warning("The adapted model was not moved to the new starter: %s", error)

    def _get_local_time(self) -> datetime:
        return self._schedule.to_local_time(self._clock.get_time_s())

    def _get_model(self) -> ModelMetadata:
        return self._model_manager.metadata

    def _get_runtime_name(self) -> str:
        return self._model_manager.runtime_name
