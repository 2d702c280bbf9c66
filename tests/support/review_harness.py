"""A station whose sweeps have images: frames of a synthetic plate, counted by the starter model."""

from dataclasses import replace
from functools import cache

import numpy as np

from support.ids import generate_id
from support.station_harness import StationHarness, build_scripted_config, get_timestamp, make_run, make_sweep
from trapd.bundles.bundle import open_bundle
from trapd.core.records import FrameRecord, Prediction, Recount, SweepRecord
from trapd.core.sweep_result import build_sweep_result
from trapd.sim.synthetic_plate import generate_plate
from trapd.station.model_manager import create_registry
from trapd.station.results.queries import ResultQueries
from trapd.station.review.crops import CropProvider
from trapd.station.review.labels import LabelService
from trapd.station.review.queries import ReviewQueries
from trapd.station.review.service import ReviewService
from trapd.vision.counter import InsectCounter
from trapd.vision.image_io import encode_jpeg

PLATE_SIZE_MM = (200, 150)
PLATE_TABLE = {"width_mm": PLATE_SIZE_MM[0], "height_mm": PLATE_SIZE_MM[1]}
PX_PER_MM = 10
PADDING_PX = 400
# The stop of a scripted sweep's only frame, which shows the plate from the origin to (78.2, 57.6) mm.
SCRIPTED_STOP_MM = (39.1, 28.8)


@cache
def _count_plate(seed, fast):
    """Return the observations of one sweep of a plate, and each stop's JPEG."""
    padding = ((PADDING_PX, PADDING_PX), (PADDING_PX, PADDING_PX), (0, 0))
    image = np.pad(generate_plate(seed, PLATE_SIZE_MM).image, padding, mode="edge")
    plan = build_scripted_config("unused", plate=PLATE_TABLE).build_sweep_plan()
    geometry = plan.geometry
    counter = InsectCounter(open_bundle(), fast=fast)
    detections_by_stop = {}
    jpegs_by_stop = {}
    for stop in plan.stops:
        left, top = np.round(geometry.get_frame_bounds(stop)[:2] * PX_PER_MM + PADDING_PX).astype(int)
        frame = image[top : top + geometry.height_px, left : left + geometry.width_px]
        detections_by_stop[stop] = counter.count_insects(frame, PX_PER_MM)
        jpegs_by_stop[stop] = encode_jpeg(frame)
    return build_sweep_result(plan, detections_by_stop).observations, jpegs_by_stop


class ReviewHarness(StationHarness):
    def __init__(self, state_dir, kind="live", **tables):
        self.now_s = get_timestamp(0, 19)
        super().__init__(state_dir, plate=PLATE_TABLE | {"kind": kind}, **tables)

    def restart(self):
        super().restart()
        self.result_queries = ResultQueries(self.database, self.schedule)
        self.crop_provider = CropProvider(self.database, self.config.camera.geometry)
        self.review_queries = ReviewQueries(self.database, self.config.plate.kind, self.get_model)
        self.review_service = ReviewService(
            self.database, self.writer, self.review_queries, self.crop_provider, lambda: self.now_s
        )
        self.label_service = LabelService(
            self.database,
            self.writer,
            self.review_queries,
            create_registry(self.config),
            self.config.alerts.thresholds,
            lambda: self.now_s,
        )

    def record_imaged_sweep(self, night_index, hour, seed=0, missed_indices=()):
        """Record a sweep of the plate for `seed`, without the observations at `missed_indices`."""
        observations, jpegs_by_stop = _count_plate(seed, self.config.model.is_fast)
        self.record_tick(night_index, hour)
        self.now_s = get_timestamp(night_index, hour)
        frames = tuple(
            FrameRecord(*stop, self.image_store.save_frame(index, jpeg))
            for index, (stop, jpeg) in enumerate(jpegs_by_stop.items())
        )
        sweep = SweepRecord(
            id=generate_id(),
            run=make_run(night_index, hour),
            stops_planned=len(frames),
            stops_observed=len(frames),
            coverage=1,
            is_occluded=False,
            model=self.model,
            runtime="scripted",
            geometry=self.config.camera.geometry,
            observations=tuple(
                observation for index, observation in enumerate(observations) if index not in missed_indices
            ),
            frames=frames,
        )
        self.writer.write_event(sweep)
        return sweep

    def record_framed_sweep(self, night_index, hour, insects, noise_sigma=0):
        """Record scripted insects, each with a 4 by 1.6 mm box in one gray frame. No model runs."""
        self.record_tick(night_index, hour)
        self.now_s = get_timestamp(night_index, hour)
        sweep = make_sweep(make_run(night_index, hour), insects)
        observations = []
        for insect in sweep.observations:
            x_px = round(insect.x_mm * PX_PER_MM)
            y_px = round(insect.z_mm * PX_PER_MM)
            observations.append(
                insect._replace(left_px=x_px - 20, top_px=y_px - 8, right_px=x_px + 20, bottom_px=y_px + 8)
            )
        shape = (sweep.geometry.height_px, sweep.geometry.width_px, 3)
        image = (
            np.random.default_rng(0).normal(200, noise_sigma, shape) if noise_sigma else np.full(shape, 200)
        )
        jpeg = encode_jpeg(image.clip(0, 255).astype(np.uint8))
        frame = FrameRecord(*SCRIPTED_STOP_MM, self.image_store.save_frame(0, jpeg))
        sweep = replace(sweep, model=self.model, observations=tuple(observations), frames=(frame,))
        self.writer.write_event(sweep)
        return sweep

    def record_recount(self, sweeps, model, label):
        """Record a recount in which `model` predicts `label` for every observation of `sweeps`."""
        predictions = {sweep.id: (Prediction(label, 0.8),) * len(sweep.observations) for sweep in sweeps}
        self.writer.write_review(Recount(generate_id(), self.now_s, model, predictions))

    def get_night_content(self, night_index=0):
        """Return the night's latest message, without the fields that every revision changes."""
        message = self.get_night_message(night_index)
        return {
            name: value
            for name, value in message.items()
            if name not in {"id", "time", "revision", "inherits", "database"}
        }

    def load_night_view(self, night="2027-07-01"):
        return self.review_queries.load_night_view(night)
