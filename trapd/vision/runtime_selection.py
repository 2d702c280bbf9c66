"""Selects a runtime, verifies a GPU against the CPU, and falls back to the CPU if the GPU fails."""

import logging
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import TypeVar

import numpy as np

from trapd.bundles.bundle import Bundle
from trapd.bundles.manifest import FULL_PRECISION, INT8_FALLBACKS, RuntimeChoice, RuntimeName, requires_gpu
from trapd.core.boxes import compute_iou
from trapd.core.detections import Detections
from trapd.core.reliability import FrameEvidence
from trapd.errors import TrapdError
from trapd.utils.arrays import ImageArray
from trapd.vision.counter import InsectCounter
from trapd.vision.evidence import count_with_evidence
from trapd.vision.image_io import decode_image
from trapd.vision.runtimes import GpuError
from trapd.vision.runtimes.cpu import CpuRuntime

log = logging.getLogger(__name__)
T = TypeVar("T")

# The tolerances against FP32 on the CPU.
MIN_BOX_IOU = 0.6
# Of the detector's scores near its threshold, which decide whether faint insects are found.
MAX_MEAN_SCORE_ERROR = 0.04
# The total variation distance between label probabilities: its mean, and that of any one insect.
MAX_MEAN_LABEL_DISTANCE = 0.05
MAX_LABEL_DISTANCE = 0.3


def list_installed_runtimes(bundle: Bundle) -> list[RuntimeName]:
    """Return the bundle's runtimes whose library is installed, fastest first.

    Where TensorRT is installed, a GPU is expected, and its absence is reported as an error.
    """
    return [name for name in bundle.manifest.runtimes if not requires_gpu(name) or _is_tensorrt_installed()]


def list_candidate_runtimes(bundle: Bundle, choice: RuntimeChoice) -> list[RuntimeName]:
    """Return the runtimes to try for `choice`, in order."""
    if choice == "auto":
        return list_installed_runtimes(bundle) or [bundle.cpu_runtime]
    # A bundle that INT8 would make less accurate has no INT8 graphs, and runs at the next precision.
    supported = bundle.manifest.runtimes
    if choice not in supported and INT8_FALLBACKS.get(choice) in supported:
        return [INT8_FALLBACKS[choice]]
    return [choice]


def may_use_gpu(choice: RuntimeChoice) -> bool:
    return _is_tensorrt_installed() if choice == "auto" else requires_gpu(choice)


def _is_tensorrt_installed() -> bool:
    return find_spec("tensorrt") is not None


def create_verified_counter(
    bundle: Bundle, runtime_name: RuntimeName, engine_directory: Path, fast: bool = False
) -> InsectCounter:
    """Return a counter on `runtime_name`. Raise `GpuError` if a GPU fails or disagrees with the CPU."""
    supported = bundle.manifest.runtimes
    if runtime_name not in supported:
        raise TrapdError(
            f"{bundle.id} has no graphs for {runtime_name}. It runs on {', '.join(supported) or 'nothing'}."
        )
    if not requires_gpu(runtime_name):
        return InsectCounter(bundle, CpuRuntime(bundle, runtime_name), fast)
    try:
        # TensorRT is an optional extra.
        from trapd.vision.runtimes.gpu import GpuRuntime

        counter = InsectCounter(bundle, GpuRuntime(bundle, runtime_name, engine_directory), fast)
        mismatch = find_reference_mismatch(counter)
        if mismatch:
            raise GpuError(mismatch)
    # A broken driver or installation raises errors of any type.
    except Exception as error:
        raise GpuError(f"{runtime_name} cannot be used: {str(error).rstrip('.')}.") from error
    return counter


def load_reference_image(bundle: Bundle) -> tuple[ImageArray, float]:
    """Return the bundle's reference image and its scale in px/mm."""
    reference = bundle.manifest.reference
    if reference is None:
        raise TrapdError(f"{bundle.directory} has no reference image. Export it again.")
    return decode_image(bundle.read_file(reference.file)), reference.px_per_mm


def find_reference_mismatch(counter: InsectCounter) -> str | None:
    """Describe how `counter` differs from FP32 on the reference image, if by more than rounding."""
    bundle = counter.bundle
    baseline = InsectCounter(bundle, CpuRuntime(bundle, FULL_PRECISION), counter.fast)
    image, px_per_mm = load_reference_image(bundle)
    image = counter.normalize_image(image, px_per_mm)

    expected_boxes, expected_scores = baseline.detector.detect_insects(image, px_per_mm)
    actual_boxes, actual_scores = counter.detector.detect_insects(image, px_per_mm)
    if len(actual_boxes) != len(expected_boxes) or len(expected_boxes) == 0:
        return (
            f"it detects {len(actual_boxes)} insects in the reference image, "
            f"and FP32 on the CPU detects {len(expected_boxes)}"
        )
    ious = compute_iou(actual_boxes[:, None], expected_boxes)
    min_iou = float(ious.max(axis=0).min())
    if min_iou < MIN_BOX_IOU:
        return _describe_mismatch("box IoU", min_iou, MIN_BOX_IOU)

    score_error = _measure_score_error(counter, baseline, image, px_per_mm)
    if score_error > MAX_MEAN_SCORE_ERROR:
        return _describe_mismatch("mean detector score error", score_error, MAX_MEAN_SCORE_ERROR)

    matched_scores = actual_scores[ious.argmax(axis=0)]
    actual = counter.compute_probabilities(image, px_per_mm, expected_boxes, matched_scores)
    expected = baseline.compute_probabilities(image, px_per_mm, expected_boxes, expected_scores)
    distances = np.abs(actual - expected).sum(axis=1) / 2
    mean_distance = float(distances.mean())
    max_distance = float(distances.max())
    # These comparisons are negated so that NaN fails them.
    if not mean_distance <= MAX_MEAN_LABEL_DISTANCE:
        return _describe_mismatch("mean label probability error", mean_distance, MAX_MEAN_LABEL_DISTANCE)
    if not max_distance <= MAX_LABEL_DISTANCE:
        return _describe_mismatch("largest label probability error", max_distance, MAX_LABEL_DISTANCE)
    return None


def _measure_score_error(
    counter: InsectCounter, baseline: InsectCounter, image: ImageArray, px_per_mm: float
) -> float:
    """Return the mean absolute score difference, over the cells that either scores near the threshold."""
    expected = baseline.detector.compute_candidates(image, px_per_mm)[1].sum(axis=1)
    actual = counter.detector.compute_candidates(image, px_per_mm)[1].sum(axis=1)
    is_relevant = np.maximum(expected, actual) > counter.bundle.manifest.detector.min_score / 2
    return float(np.abs(expected - actual)[is_relevant].mean())


def _describe_mismatch(metric: str, value: float, limit: float) -> str:
    return f"its {metric} against FP32 on the reference image is {value:.3f}, and the limit is {limit:g}"


class FailSafeCounter:
    """A counter on the fastest working runtime. If the GPU fails, it repeats the count on the CPU."""

    def __init__(
        self,
        bundle: Bundle,
        choice: RuntimeChoice,
        engine_directory: Path,
        gpu_error: str | None = None,
        fast: bool = False,
    ) -> None:
        """With `gpu_error`, which describes an earlier failure, the GPU is not tried."""
        self.bundle = bundle
        self.labels = bundle.manifest.label_names
        # The reason why the GPU is not used, if it should be.
        self.gpu_error: str | None = None
        self._fast = fast
        runtime_names = list_candidate_runtimes(bundle, choice)
        gpu_runtime_names = [name for name in runtime_names if requires_gpu(name)]
        if not gpu_runtime_names:
            self._counter = create_verified_counter(bundle, runtime_names[0], engine_directory, fast)
        elif gpu_error:
            self._counter = self._fall_back_to_cpu(gpu_error)
        else:
            self._counter = self._try_gpu_runtimes(gpu_runtime_names, engine_directory)

    @property
    def runtime_name(self) -> str:
        return self._counter.runtime_name

    def count_insects(self, image: ImageArray, px_per_mm: float) -> Detections:
        return self._run_with_fallback(lambda counter: counter.count_insects(image, px_per_mm))

    def count_with_evidence(self, image: ImageArray, px_per_mm: float) -> tuple[Detections, FrameEvidence]:
        return self._run_with_fallback(lambda counter: count_with_evidence(counter, image, px_per_mm))

    def _try_gpu_runtimes(self, runtime_names: list[RuntimeName], engine_directory: Path) -> InsectCounter:
        last_error = ""
        for runtime_name in runtime_names:
            try:
                counter = create_verified_counter(self.bundle, runtime_name, engine_directory, self._fast)
            except GpuError as error:
                last_error = str(error)
                continue
            if last_error:
                log.warning("%s Counting on %s.", last_error, runtime_name)
            return counter
        return self._fall_back_to_cpu(last_error)

    def _run_with_fallback(self, operation: Callable[[InsectCounter], T]) -> T:
        try:
            return operation(self._counter)
        except GpuError as error:
            self._counter = self._fall_back_to_cpu(f"{self.runtime_name} failed: {error}.")
            return operation(self._counter)

    def _fall_back_to_cpu(self, gpu_error: str) -> InsectCounter:
        counter = InsectCounter(self.bundle, fast=self._fast)
        self.gpu_error = gpu_error
        log.warning("%s Counting on the CPU.", gpu_error)
        return counter
