"""Wall-clock timing."""

import os
import platform
import statistics
import time
from collections.abc import Callable, Sequence

from trapd.utils.arrays import ImageArray


def measure_duration_s(function: Callable[[], object]) -> float:
    started_s = time.perf_counter()
    function()
    return time.perf_counter() - started_s


def measure_median_s(function: Callable[[], object], repeat_count: int) -> float:
    return statistics.median(measure_duration_s(function) for _ in range(repeat_count))


def measure_ms_per_image(
    process_image: Callable[[ImageArray], object], images: Sequence[ImageArray]
) -> float:
    """Return the mean duration of `process_image` over one pass through `images`."""
    started_s = time.perf_counter()
    for image in images:
        process_image(image)
    return (time.perf_counter() - started_s) * 1000 / len(images)


def describe_host(thread_count: int) -> str:
    return f"{platform.machine()}, {thread_count} threads, load {os.getloadavg()[0]:.1f}"
