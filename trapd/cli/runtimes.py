"""`trapd model optimize` and `trapd bench`"""

import os
import time
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
import typer

from trapd.bundles.bundle import Bundle, open_bundle
from trapd.bundles.manifest import requires_gpu
from trapd.cli.options import FastOption, ModelOption, get_user_engine_directory, validate_scale
from trapd.cli.output import print_error, start_logging
from trapd.cli.tables import create_table, print_table
from trapd.config.loader import load_config
from trapd.errors import TrapdError
from trapd.station.model_manager import create_registry
from trapd.utils.arrays import ImageArray
from trapd.vision.counter import InsectCounter
from trapd.vision.image_io import read_image
from trapd.vision.runtime_selection import (
    create_verified_counter,
    list_installed_runtimes,
    load_reference_image,
)
from trapd.vision.runtimes import GpuError
from trapd.vision.runtimes.engine_cache import clear_build_failures

MIN_BENCHMARK_DURATION_S = 2.0
MIN_BENCHMARK_RUNS = 5

OptionalConfigOption = Annotated[
    Path | None, typer.Option("--config", metavar="FILE", help="Use this station's model and engine cache.")
]


class Timing(NamedTuple):
    insect_count: int
    median_ms: float
    p95_ms: float


def build_engines(config_path: OptionalConfigOption = None, model_directory: ModelOption = None) -> None:
    bundle, engine_directory = _resolve_model(config_path, model_directory)
    runtime_names = [name for name in bundle.manifest.runtimes if requires_gpu(name)]
    if not runtime_names:
        raise TrapdError(f"{bundle.id} has no graphs for TensorRT.")
    start_logging()
    clear_build_failures(engine_directory)
    exit_status = 0
    for runtime_name in runtime_names:
        try:
            create_verified_counter(bundle, runtime_name, engine_directory)
        except GpuError as error:
            print_error(f"{error} See docs/install/runtimes.md.")
            exit_status = 1
        else:
            print(f"{runtime_name} agrees with the CPU. Its engines are in {engine_directory}.")
    raise typer.Exit(exit_status)


def benchmark_runtimes(
    image_path: Annotated[
        Path | None,
        typer.Argument(metavar="[IMAGE]", help="An image to use in place of the bundle's reference image."),
    ] = None,
    px_per_mm: Annotated[
        float | None, typer.Option("--px-per-mm", callback=validate_scale, help="The scale of IMAGE.")
    ] = None,
    config_path: OptionalConfigOption = None,
    model_directory: ModelOption = None,
    fast: FastOption = False,
) -> None:
    bundle, engine_directory = _resolve_model(config_path, model_directory)
    if image_path is None and px_per_mm is None:
        image, px_per_mm = load_reference_image(bundle)
    elif image_path is None or px_per_mm is None:
        raise TrapdError("IMAGE and --px-per-mm must be used together.")
    else:
        image = read_image(image_path)
    start_logging()
    print(
        f"{bundle.id} on {image.shape[1]}×{image.shape[0]} pixels; load {os.getloadavg()[0]:.1f}", flush=True
    )

    table = create_table(["Runtime"], ["Insects", "Median", "95th percentile", "Images/s"])
    exit_status = 0
    for runtime_name in list_installed_runtimes(bundle):
        try:
            timing = measure_latency(
                create_verified_counter(bundle, runtime_name, engine_directory, fast), image, px_per_mm
            )
        except GpuError as error:
            print_error(error)
            exit_status = 1
        else:
            latencies = (f"{timing.median_ms:.1f} ms", f"{timing.p95_ms:.1f} ms")
            table.add_row(
                runtime_name, str(timing.insect_count), *latencies, f"{1000 / timing.median_ms:.1f}"
            )
    print_table(table)
    raise typer.Exit(exit_status)


def measure_latency(counter: InsectCounter, image: ImageArray, px_per_mm: float) -> Timing:
    """Time repeated counts of `image`, after one warm-up run."""
    insect_count = len(counter.count_insects(image, px_per_mm).labels)
    durations_s: list[float] = []
    while len(durations_s) < MIN_BENCHMARK_RUNS or sum(durations_s) < MIN_BENCHMARK_DURATION_S:
        started_s = time.perf_counter()
        counter.count_insects(image, px_per_mm)
        durations_s.append(time.perf_counter() - started_s)
    median_ms, p95_ms = (1000 * np.percentile(durations_s, (50, 95))).tolist()
    return Timing(insect_count, median_ms, p95_ms)


def _resolve_model(config_path: Path | None, model_directory: Path | None) -> tuple[Bundle, Path]:
    """Return the bundle and the engine cache directory that the options select."""
    if config_path is None:
        return open_bundle(model_directory), get_user_engine_directory()
    config = load_config(config_path)
    bundle = open_bundle(model_directory) if model_directory else create_registry(config).open_active_bundle()
    return bundle, config.station.engine_directory
