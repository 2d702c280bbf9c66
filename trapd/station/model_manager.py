"""Builds a station's model registry and counter from its config, and reloads the active model."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from trapd.bundles.archive import read_bundle_files
from trapd.bundles.bundle import Bundle
from trapd.bundles.manifest import RuntimeChoice
from trapd.bundles.registry import MODELS_DIRECTORY, ModelRegistry
from trapd.config.station import CameraConfig, StationConfig
from trapd.core.alert_rules import CheckResults, check_model, check_runtime
from trapd.core.detections import Detections
from trapd.core.records import ModelMetadata
from trapd.core.reliability import FrameEvidence
from trapd.errors import TrapdError
from trapd.station.results.alerts import validate_thresholds
from trapd.utils.arrays import ImageArray
from trapd.vision.counter import InsectCounter
from trapd.vision.runtime_selection import (
    FailSafeCounter,
    create_verified_counter,
    list_candidate_runtimes,
    load_reference_image,
    may_use_gpu,
)

log = logging.getLogger(__name__)
# Holds the boot id while the daemon may be using the GPU.
GPU_MARKER_FILE = "gpu-in-use"
# A frame that takes longer than this has hung. A crowded one of 50 MP may outlast systemd's watchdog.
MAX_COUNT_S_PER_MEGAPIXEL = 60.0


class ModelManager:
    """Owns the daemon's counter, and replaces it when the registry's active bundle changes."""

    def __init__(self, registry: ModelRegistry, load_counter: Callable[[Bundle], FailSafeCounter]) -> None:
        self._registry = registry
        self._load_counter = load_counter
        self._count_deadline_s = -math.inf
        self._directories = self._list_directories()
        self._counter, self._load_error = registry.load_with_fallback(load_counter)

    @property
    def metadata(self) -> ModelMetadata:
        return self._counter.bundle.metadata

    @property
    def runtime_name(self) -> str:
        return self._counter.runtime_name

    @property
    def check_results(self) -> CheckResults:
        return check_runtime(self._counter.gpu_error) | check_model(self._load_error)

    def count_with_evidence(self, image: ImageArray, px_per_mm: float) -> tuple[Detections, FrameEvidence]:
        megapixel_count = image.shape[0] * image.shape[1] / 1e6
        self._count_deadline_s = time.monotonic() + MAX_COUNT_S_PER_MEGAPIXEL * megapixel_count
        try:
            return self._counter.count_with_evidence(image, px_per_mm)
        finally:
            self._count_deadline_s = -math.inf

    def is_counting(self) -> bool:
        """Return whether a frame is being counted, and is not overdue. Any thread may call this."""
        return time.monotonic() < self._count_deadline_s

    def reload_if_changed(self) -> bool:
        """Return whether the counter was replaced. If no bundle loads, the current counter stays."""
        directories = self._list_directories()
        if directories == self._directories:
            return False
        self._directories = directories
        try:
            self._counter, self._load_error = self._registry.load_with_fallback(self._load_counter)
        except TrapdError as error:
            self._load_error = str(error)
            return False
        log.info("Counting with %s", self.metadata.id)
        return True

    def retry_failed_load(self) -> None:
        """Make the next `reload_if_changed` retry a model that did not load. Any thread may call this."""
        if self._load_error:
            self._directories = []

    def _list_directories(self) -> list[Path | None] | None:
        """Return None if the registry's history is unreadable."""
        try:
            return self._registry.list_directories()
        except TrapdError:
            return None


def create_registry(
    config: StationConfig, get_config: Callable[[], StationConfig] | None = None
) -> ModelRegistry:
    """A daemon passes `get_config`, since the office may change its thresholds."""
    return ModelRegistry(
        config.station.state_dir / MODELS_DIRECTORY,
        validate=lambda bundle: validate_bundle(get_config() if get_config else config, bundle),
        default_directory=config.model.bundle_directory,
    )


def create_counter(
    config: StationConfig, bundle: Bundle | None = None, gpu_error: str | None = None
) -> FailSafeCounter:
    """Return the configured counter for `bundle`, or by default for the active bundle."""
    bundle = bundle or create_registry(config).open_active_bundle()
    validate_thresholds(config.alerts.thresholds, bundle.metadata)
    return FailSafeCounter(
        bundle, config.model.runtime, config.station.engine_directory, gpu_error, config.model.is_fast
    )


def create_model_manager(
    config: StationConfig, gpu_error: str | None, get_config: Callable[[], StationConfig] | None = None
) -> ModelManager:
    """With `gpu_error`, which `detect_gpu_crash` yields, every model runs on the CPU."""
    return ModelManager(
        create_registry(config, get_config),
        lambda bundle: create_counter(get_config() if get_config else config, bundle, gpu_error),
    )


def install_bundle(registry: ModelRegistry, source: Path) -> Bundle:
    """Validate and activate the bundle in `source`, which is a directory or a zip file."""
    with registry.acquire_lock():
        return registry.install_files(read_bundle_files(source, temp_parent=registry.directory))


@contextmanager
def detect_gpu_crash(state_directory: Path, runtime: RuntimeChoice, boot_id: str) -> Iterator[str | None]:
    """Hold a marker file while the GPU may be in use. Yield an error message if the last process left it.

    A crash or hang inside the GPU driver cannot be caught. A marker from an earlier boot is ignored,
    because a power cut leaves one too.
    """
    marker_path = state_directory / GPU_MARKER_FILE
    gpu_error = None
    if may_use_gpu(runtime):
        with suppress(OSError):
            if marker_path.read_bytes() == boot_id.encode():
                gpu_error = "trapd crashed, hung or was killed while it used the GPU."
        with suppress(OSError):
            marker_path.write_bytes(boot_id.encode())
    try:
        yield gpu_error
    finally:
        with suppress(OSError):
            marker_path.unlink()


def validate_bundle(config: StationConfig, bundle: Bundle) -> None:
    """Check the bundle's labels and checksums, and run it on each runtime that the station may use.

    On a GPU this also builds its engines, so that the daemon need not pause for that.
    """
    validate_thresholds(config.alerts.thresholds, bundle.metadata)
    for name in bundle.manifest.files:
        bundle.read_file(name)
    preferred_runtime = list_candidate_runtimes(bundle, config.model.runtime)[0]
    try:
        # The CPU is always tested, because it takes over whenever a GPU fails.
        for runtime_name in dict.fromkeys([bundle.cpu_runtime, preferred_runtime]):
            counter = create_verified_counter(
                bundle, runtime_name, config.station.engine_directory, config.model.is_fast
            )
            _run_self_test(counter, config.camera)
    # Each library has its own exception types for a graph or an array that does not fit.
    except Exception as error:
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise TrapdError(f"{bundle.id} fails its self-test: {reason}. Nothing was changed.") from error


def _run_self_test(counter: InsectCounter, camera: CameraConfig) -> None:
    bare_frame = np.full((camera.height_px, camera.width_px, 3), 180, np.uint8)
    counter.count_insects(bare_frame, camera.px_per_mm)
    boxes_px = np.array([[0.0, 0, 40, 40]])
    detector_scores = np.ones((1, len(counter.labels)))
    probabilities = counter.compute_probabilities(bare_frame, camera.px_per_mm, boxes_px, detector_scores)
    if not np.isfinite(probabilities).all():
        raise TrapdError(f"classifier output contains NaN or infinity on runtime {counter.runtime_name}")
    if counter.bundle.manifest.reference:
        detections = counter.count_insects(*load_reference_image(counter.bundle))
        if not detections.labels:
            raise TrapdError(f"it detects 0 insects in its reference image on runtime {counter.runtime_name}")
