"""Installs a candidate model, unless it is worse than the active one at this station."""

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from threading import Event
from typing import NamedTuple

import cv2
import numpy as np

from trapd.adaptation.errors import ModelRejectedError
from trapd.adaptation.frame_comparison import ScaledImage
from trapd.adaptation.model_comparison import ComparisonSummary, FrameCounts, TimeLimits, compare_models
from trapd.adaptation.pipeline import LabeledCrop
from trapd.bundles.archive import read_bundle_files
from trapd.bundles.bundle import Bundle, open_bundle
from trapd.bundles.manifest import MANIFEST_FILE, requires_gpu
from trapd.bundles.registry import ModelRegistry
from trapd.config.station import StationConfig
from trapd.errors import TrapdError
from trapd.station.comparison_frames import iter_recent_frames
from trapd.station.db.database import Database, open_database
from trapd.station.model_adaptation import load_samples
from trapd.station.model_manager import MAX_COUNT_S_PER_MEGAPIXEL, create_registry, validate_bundle
from trapd.utils.limited_process import (
    CpuLimitError,
    ProcessCrashError,
    ProcessLimits,
    call_in_process,
    get_physical_memory_bytes,
)
from trapd.vision.counter import InsectCounter
from trapd.vision.runtime_selection import list_candidate_runtimes
from trapd.vision.runtimes.cpu import CpuRuntime, get_default_thread_count

MAX_REVIEW_COUNT = 200
# The wall time includes building TensorRT engines, which other processes do.
PROCESS_LIMITS = ProcessLimits(
    cpu_time_s=1200, wall_time_s=7200, memory_bytes=get_physical_memory_bytes() // 2
)
# A frame may take this long even if sweeps follow each other without a pause.
MIN_FRAME_TIME_LIMIT_S = 10.0


class Installation(NamedTuple):
    bundle: Bundle
    # What was compared, and the result, in English.
    summary: str
    # None if no frames were compared.
    frame_counts: FrameCounts | None = None


def install_candidate(config: StationConfig, source: Path, stop_event: Event | None = None) -> Installation:
    """Activate the bundle in `source`, a directory or a zip file, or raise `ModelRejectedError`.

    Any other error is transient. The candidate runs only in a child process, so it cannot stop a daemon.
    """
    registry = create_registry(config)
    with registry.acquire_lock():
        try:
            files = read_bundle_files(source, temp_parent=registry.directory)
        except TrapdError as error:
            raise ModelRejectedError("invalid", str(error)) from None
        if installed := _find_installed_copy(registry, files):
            return Installation(installed, "It was the active model already.")
        with registry.stage_files(files) as candidate:
            comparison = _evaluate_in_process(config, candidate.directory, stop_event or Event())
            bundle = registry.activate_staged(candidate)
    if comparison is None:
        return Installation(bundle, "There was no other working model to compare it with.")
    return Installation(bundle, comparison.format_text(), comparison.frame_counts)


def evaluate_candidate(config: StationConfig, directory: Path) -> ComparisonSummary | None:
    """Self-test the bundle in `directory`, and compare it with the model that counts, if there is another."""
    bundle = open_bundle(directory)
    try:
        validate_bundle(config, bundle)
    except TrapdError as error:
        raise ModelRejectedError("invalid", str(error)) from None
    try:
        active, _ = create_registry(config).load_with_fallback(partial(_load_counter, config))
    except TrapdError:
        return None
    if active.bundle.id == bundle.id:
        return None

    samples: list[LabeledCrop] = []
    load_frames: Callable[[], Iterable[ScaledImage]] = list
    if Database(config.station.state_dir).path.exists():
        database = open_database(config.station.state_dir)
        with database.read_snapshot() as connection:
            debris_label = active.bundle.metadata.debris_label or bundle.metadata.debris_label
            samples = load_samples(connection, debris_label, MAX_REVIEW_COUNT)
        load_frames = partial(iter_recent_frames, database, config.plate.kind == "emptied")
    time_limits = _get_time_limits(config, bundle)
    try:
        return compare_models(active, _load_counter(config, bundle), samples, load_frames, time_limits)
    except ModelRejectedError as error:
        raise ModelRejectedError(
            error.code, f"{bundle.id} is worse than {active.bundle.id}. {error}"
        ) from None
    except (TrapdError, ValueError) as error:
        raise ModelRejectedError("invalid", f"{bundle.id} fails on this station's images: {error}") from None


def _evaluate_in_process(
    config: StationConfig, directory: Path, stop_event: Event
) -> ComparisonSummary | None:
    try:
        return call_in_process(
            partial(_evaluate_on_one_thread, config, directory), PROCESS_LIMITS, stop_event
        )
    except (CpuLimitError, ProcessCrashError) as error:
        reason = f"{open_bundle(directory).id} cannot be tested: {error}."
        raise ModelRejectedError(
            "too_slow" if isinstance(error, CpuLimitError) else "invalid", reason
        ) from None


def _evaluate_on_one_thread(config: StationConfig, directory: Path) -> ComparisonSummary | None:
    # The other cores remain for sweeps.
    cv2.setNumThreads(1)
    return evaluate_candidate(config, directory)


def _find_installed_copy(registry: ModelRegistry, files: Mapping[str, bytes]) -> Bundle | None:
    """Return the active bundle, if it is an installed and intact copy of `files`."""
    with suppress(TrapdError):
        active = registry.open_active_bundle()
        is_installed = active.directory.parent == registry.directory
        if is_installed and (active.directory / MANIFEST_FILE).read_bytes() == files[MANIFEST_FILE]:
            for name in active.manifest.files:
                active.read_file(name)
            return active
    return None


def _load_counter(config: StationConfig, bundle: Bundle) -> InsectCounter:
    """Load `bundle` on one CPU thread, and run it once, since a graph's first run is slower.

    The thresholds are not checked: they may name a label that only the candidate has.
    """
    counter = InsectCounter(bundle, CpuRuntime(bundle, bundle.cpu_runtime, 1), config.model.is_fast)
    counter.count_insects(np.full((64, 64, 3), 180, np.uint8), px_per_mm=10)
    return counter


def _get_time_limits(config: StationConfig, bundle: Bundle) -> TimeLimits:
    """Return the CPU time within which a sweep is counted before the next one. A GPU's time is unknown."""
    if requires_gpu(list_candidate_runtimes(bundle, config.model.runtime)[0]):
        return TimeLimits(math.inf, math.inf)
    frame_limit_s = max(
        config.sweep.interval_s / len(config.build_sweep_plan().stops), MIN_FRAME_TIME_LIMIT_S
    )
    width_mm, height_mm = config.camera.geometry.frame_size_mm
    thread_count = get_default_thread_count()
    return TimeLimits(
        per_megapixel_s=thread_count * MAX_COUNT_S_PER_MEGAPIXEL,
        per_mm2_s=thread_count * frame_limit_s / (width_mm * height_mm),
    )
