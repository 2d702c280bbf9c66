"""Counts the frames of one sweep, stores their images, and builds the sweep's record."""

from dataclasses import replace
from typing import NamedTuple

from trapd.acquisition.source import Frame
from trapd.core.detections import Detections
from trapd.core.faults import Fault
from trapd.core.geometry import PointMm
from trapd.core.records import FrameRecord, SweepRecord, SweepRun
from trapd.core.reliability import FrameEvidence, find_warnings
from trapd.core.sweep_plan import SweepPlan
from trapd.core.sweep_result import SweepResult, build_sweep_result
from trapd.station.db.image_store import ImageStore
from trapd.station.model_manager import ModelManager
from trapd.utils.arrays import Floats
from trapd.vision.frame_quality import DUPLICATE_FRAME_FAULT, find_occlusion_points, is_duplicate_frame
from trapd.vision.image_io import encode_jpeg


class BuiltSweep(NamedTuple):
    record: SweepRecord
    result: SweepResult


class SweepBuilder:
    def __init__(self, plan: SweepPlan, model_manager: ModelManager, image_store: ImageStore) -> None:
        self._plan = plan
        self._model_manager = model_manager
        self._image_store = image_store
        # In capture order.
        self._detections_by_stop: dict[PointMm, Detections] = {}
        self._cluster_points_by_stop: dict[PointMm, Floats] = {}
        self._evidence: list[FrameEvidence] = []
        self._frames: list[FrameRecord] = []
        self._has_duplicate_frame = False

    @property
    def has_frames(self) -> bool:
        return bool(self._frames)

    def add_frame(self, frame: Frame, jpeg: bytes | None = None) -> None:
        """`jpeg` is the frame's image, if it is encoded already."""
        px_per_mm = self._plan.geometry.px_per_mm
        detections, evidence = self._model_manager.count_with_evidence(frame.image, px_per_mm)
        if self._is_duplicate(detections):
            self._has_duplicate_frame = True
            return
        cluster_points_px = find_occlusion_points(frame.image, px_per_mm, detections.boxes_px)
        image_path = self._image_store.save_frame(len(self._frames), jpeg or encode_jpeg(frame.image))
        self._detections_by_stop[frame.stop_mm] = detections
        self._cluster_points_by_stop[frame.stop_mm] = cluster_points_px
        self._evidence.append(evidence)
        self._frames.append(FrameRecord(*frame.stop_mm, image_path))

    def build_sweep(self, sweep_id: str, run: SweepRun) -> BuiltSweep:
        result = build_sweep_result(self._plan, self._detections_by_stop, self._cluster_points_by_stop)
        record = SweepRecord(
            id=sweep_id,
            run=replace(run, fault=run.fault or self._find_fault()),
            stops_planned=result.stops_planned,
            stops_observed=result.stops_observed,
            coverage=result.coverage,
            is_occluded=result.is_occluded,
            model=self._model_manager.metadata,
            runtime=self._model_manager.runtime_name,
            geometry=self._plan.geometry,
            observations=result.observations,
            frames=tuple(self._frames),
        )
        return BuiltSweep(record, result)

    def _is_duplicate(self, detections: Detections) -> bool:
        """Return whether `detections` repeat the previous frame's, as when the carriage has not moved."""
        previous_detections = next(reversed(self._detections_by_stop.values()), None)
        return previous_detections is not None and is_duplicate_frame(previous_detections, detections)

    def _find_fault(self) -> Fault | None:
        """Return why the frames' count is unreliable, if it is."""
        if self._has_duplicate_frame:
            return DUPLICATE_FRAME_FAULT
        return next(iter(find_warnings(self._evidence)), None)
