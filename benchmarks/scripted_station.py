"""Fills a station's database with synthetic nights on a live plate, through the daemon's write path."""

from collections.abc import Iterator
from datetime import date, timedelta
from typing import NamedTuple
from uuid import uuid4

import numpy as np

from trapd.bundles.bundle import open_bundle
from trapd.config.station import StationConfig
from trapd.core.clock import Boot
from trapd.core.records import FrameRecord, Observation, SweepRecord, SweepRun, Tick
from trapd.sim.synthetic_plate import generate_plate
from trapd.station.db.database import Database
from trapd.station.db.image_store import ImageStore
from trapd.station.health import HealthMonitor
from trapd.station.results.message_factory import MessageFactory
from trapd.station.results.service import ResultService
from trapd.station.results.sink import MessageSink, NullSink
from trapd.station.results.writer import DurableWriter
from trapd.utils.arrays import ImageArray
from trapd.vision.image_io import encode_jpeg

# Last year, so that every night of the season is in the past.
SEASON_YEAR = date.today().year - 1  # noqa: DTZ011
NIGHTS_PER_SEASON = 153
SWEEPS_PER_NIGHT = 9
SWEEP_INTERVAL_S = 1800
SWEEP_DURATION_S = 400
# The probability that an insect is still at its position in the next sweep.
STAY_PROBABILITY = 0.6
STOPS_PER_ROW = 8
STOP_COUNT = STOPS_PER_ROW**2
STOP_SPACING_MM = 50
BOX_SIDE_PX = 40
BOOT_ID = "boot"
RUNTIME_NAME = "onnxruntime-int8"


class Workload(NamedTuple):
    night_count: int
    # On the plate at the end of each earlier night, and of the last night.
    insect_count: int
    last_insect_count: int


WORKLOADS = {
    "week": Workload(7, 20, 100),
    "seasons": Workload(5 * NIGHTS_PER_SEASON, 150, 3000),
    "tenfold": Workload(NIGHTS_PER_SEASON, 1500, 10_000),
}


class ScriptedStation:
    def __init__(self, config: StationConfig, sink: MessageSink | None = None) -> None:
        sink = sink or NullSink()
        model = open_bundle().metadata
        self._model = model
        self._geometry = config.camera.geometry
        self._rng = np.random.default_rng(0)
        self._schedule = config.build_schedule()
        self._image_store = ImageStore(config.station.state_dir, config.storage)
        database = Database(config.station.state_dir)
        message_factory = MessageFactory(config.station.id, self._schedule)
        service = ResultService(
            message_factory, self._schedule, config.plate.kind, config.alerts, lambda: model
        )
        self._writer = DurableWriter(database, service, message_factory, self._image_store, sink)
        self._health_monitor = HealthMonitor(
            database,
            self._writer,
            self._image_store,
            message_factory,
            self._schedule,
            sink,
            lambda: model,
            lambda: RUNTIME_NAME,
        )
        self._writer.open()

    def record_night(self, night: date, insect_count: int, frame_image: ImageArray | None = None) -> None:
        """Record the night's sweeps, and a tick that ends it."""
        end_times_s = list(self.record_sweeps(night, insect_count, frame_image))
        self.record_tick(end_times_s[-1] + 900, is_night_over=True)

    def record_sweeps(
        self, night: date, insect_count: int, frame_image: ImageArray | None = None
    ) -> Iterator[float]:
        """Record the night's sweeps one at a time, and yield the time at which each ended.

        The number of insects grows by 2% of `insect_count` per sweep, and reaches it in the last. Every
        stop's frame is `frame_image`; without one, the sweeps have no frames.
        """
        window_start_s = self._schedule.get_spans(night)[0][0]
        observations: list[Observation] = []
        for sweep_index in range(SWEEPS_PER_NIGHT):
            remaining_sweep_count = SWEEPS_PER_NIGHT - 1 - sweep_index
            target_count = insect_count - remaining_sweep_count * insect_count // 50
            observations = [insect for insect in observations if self._rng.random() < STAY_PROBABILITY]
            observations += [self._generate_observation() for _ in range(target_count - len(observations))]
            frames = [] if frame_image is None else self._save_frames(frame_image)
            started_s = window_start_s + SWEEP_INTERVAL_S * sweep_index
            self._write_sweep(started_s, observations, frames)
            yield started_s + SWEEP_DURATION_S

    def record_tick(self, time_s: float, is_night_over: bool) -> None:
        boot = Boot(BOOT_ID, uptime_s=time_s, system_epoch_s=0, source="network", epoch_s=0)
        tick = Tick(boot, is_night_over, next_sweep_s=None, temperature_c=50, is_awaiting_clock=True)
        self._health_monitor.record_tick(tick)

    def _write_sweep(
        self, started_s: float, observations: list[Observation], frames: list[FrameRecord]
    ) -> None:
        run = SweepRun(
            boot_id=BOOT_ID,
            started_uptime_s=started_s,
            started_s=started_s,
            clock_source="network",
            duration_s=SWEEP_DURATION_S,
            fault=None,
            lamp_s=1600,
            rain_s=0,
        )
        sweep = SweepRecord(
            id=str(uuid4()),
            run=run,
            stops_planned=STOP_COUNT,
            stops_observed=STOP_COUNT,
            coverage=1,
            is_occluded=False,
            model=self._model,
            runtime=RUNTIME_NAME,
            geometry=self._geometry,
            observations=tuple(observations),
            frames=tuple(frames),
        )
        self._writer.write_event(sweep)

    def _save_frames(self, image: ImageArray) -> list[FrameRecord]:
        jpeg = encode_jpeg(image)
        frames = []
        for index in range(STOP_COUNT):
            row, column = divmod(index, STOPS_PER_ROW)
            x_mm = (column + 0.5) * STOP_SPACING_MM
            z_mm = (row + 0.5) * STOP_SPACING_MM
            frames.append(FrameRecord(x_mm, z_mm, self._image_store.save_frame(index, jpeg)))
        return frames

    def _generate_observation(self) -> Observation:
        """Return an insect with a random position, label and score."""
        x_mm, z_mm = self._rng.uniform(0, STOPS_PER_ROW * STOP_SPACING_MM, 2).round(2).tolist()
        labels = list(self._model.groups)
        label = labels[self._rng.integers(len(labels))]
        score = round(self._rng.uniform(0.3, 1), 3)
        column, offset_x_mm = divmod(x_mm, STOP_SPACING_MM)
        row, offset_z_mm = divmod(z_mm, STOP_SPACING_MM)
        frame_index = min(int(row * STOPS_PER_ROW + column), STOP_COUNT - 1)
        left_px = self._locate_box_px(offset_x_mm, self._geometry.width_px)
        top_px = self._locate_box_px(offset_z_mm, self._geometry.height_px)
        box_px = (left_px, top_px, left_px + BOX_SIDE_PX, top_px + BOX_SIDE_PX)
        return Observation(x_mm, z_mm, label, score, frame_index, *box_px)

    def _locate_box_px(self, offset_mm: float, frame_side_px: int) -> int:
        """Return the near edge of a box whose center is `offset_mm` into its stop's cell, along one axis."""
        center_px = frame_side_px / 2 + (offset_mm - STOP_SPACING_MM / 2) * self._geometry.px_per_mm
        return round(center_px - BOX_SIDE_PX / 2)


def populate_database(config: StationConfig, workload: Workload) -> date:
    """Record nights up to the end of last year's season. Return the last night, which alone has frames."""
    nights = []
    for nights_ago in reversed(range(workload.night_count)):
        seasons_ago, days_before_end = divmod(nights_ago, NIGHTS_PER_SEASON)
        nights.append(date(SEASON_YEAR - seasons_ago, 10, 31) - timedelta(days_before_end))
    station = ScriptedStation(config)
    for night in nights[:-1]:
        station.record_night(night, workload.insect_count)
    geometry = config.camera.geometry
    frame_image = generate_plate().image[: geometry.height_px, : geometry.width_px]
    station.record_night(nights[-1], workload.last_insect_count, frame_image)
    return nights[-1]
