"""A sweep that is neither stored nor published, so that test insects reach no night and no office."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from trapd.acquisition.source import AcquisitionSource
from trapd.core.detections import Detections
from trapd.core.faults import Fault
from trapd.core.geometry import PointMm
from trapd.core.night_coverage import OCCLUDED_FAULT
from trapd.core.reliability import FrameEvidence, find_warnings
from trapd.core.sweep_plan import SweepPlan
from trapd.core.sweep_result import SweepResult, build_sweep_result
from trapd.utils.arrays import Floats, ImageArray
from trapd.vision.drawing import Mosaic
from trapd.vision.frame_quality import find_occlusion_points
from trapd.vision.runtime_selection import FailSafeCounter


class TrialSweep(NamedTuple):
    result: SweepResult
    # Why the count is unreliable.
    warnings: list[Fault]
    mosaic: Mosaic


class _FrameResult(NamedTuple):
    detections: Detections
    evidence: FrameEvidence
    cluster_points_px: Floats


def run_trial_sweep(source: AcquisitionSource, counter: FailSafeCounter, plan: SweepPlan) -> TrialSweep:
    """Acquire and count one sweep. Raise `AcquisitionError` if it ends early."""
    mosaic = Mosaic(plan)
    futures: dict[PointMm, Future[_FrameResult]] = {}
    # Inference runs in another thread, so that it cannot delay the rig's heartbeat.
    with ThreadPoolExecutor(max_workers=1) as executor:
        for frame in source.acquire_frames():
            futures[frame.stop_mm] = executor.submit(
                _analyze_frame, counter, frame.image, plan.geometry.px_per_mm
            )
            mosaic.add_frame(frame.stop_mm, frame.image)

    frames = {stop_mm: future.result() for stop_mm, future in futures.items()}
    result = build_sweep_result(
        plan,
        {stop_mm: frame.detections for stop_mm, frame in frames.items()},
        {stop_mm: frame.cluster_points_px for stop_mm, frame in frames.items()},
    )
    warnings = find_warnings([frame.evidence for frame in frames.values()])
    if result.is_occluded:
        warnings.append(OCCLUDED_FAULT)
    return TrialSweep(result, warnings, mosaic)


def _analyze_frame(counter: FailSafeCounter, image: ImageArray, px_per_mm: float) -> _FrameResult:
    detections, evidence = counter.count_with_evidence(image, px_per_mm)
    return _FrameResult(detections, evidence, find_occlusion_points(image, px_per_mm, detections.boxes_px))
