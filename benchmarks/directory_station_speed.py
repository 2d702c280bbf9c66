"""Compares a directory station with `trapd count`, and measures what a large idle directory costs.

python benchmarks/directory_station_speed.py backlog [--count 10000] [--kind live] [--per-night 20]
python benchmarks/directory_station_speed.py idle [--count 100000] [--duration-s 1000]

A backlog's images are 782 x 576 synthetic frames, counted in fast mode, in which overhead weighs most.
The idle station has first read its files, which are 1,000 copies each of small images. The default duration
includes a full scan.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from datetime import datetime, timedelta
from pathlib import Path
from typing import NamedTuple

import numpy as np

from processes import DAEMON_WARM_UP_S, TRAPD_EXECUTABLE, run_command, start_process
from trapd.sim.station import LOOPBACK_HOST, find_free_port
from trapd.sim.synthetic_plate import generate_plate
from trapd.vision.image_io import encode_jpeg

FRAME_SIZE_MM = (78, 58)
DISTINCT_IMAGE_COUNT = 100
FIRST_DUSK = datetime(2024, 5, 1, 19)  # noqa: DTZ001
NIGHT_LENGTH = timedelta(hours=10)
IDLE_COPY_COUNT = 1000


class Usage(NamedTuple):
    wall_s: float
    cpu_s: float
    peak_mb: float


def write_config(directory: Path, plate_kind: str) -> None:
    (directory / "trapd.toml").write_text(f"""
        station = {{id = "benchmark"}}
        camera = {{kind = "directory", source = "images", px_per_mm = 10}}
        plate = {{kind = "{plate_kind}"}}
        model = {{mode = "fast"}}
        mqtt = {{host = "{LOOPBACK_HOST}", port = {find_free_port()}}}
        web = {{port = {find_free_port()}}}
    """)
    (directory / "images").mkdir()


def format_name(index: int, images_per_night: int) -> str:
    night_index, image_index = divmod(index, images_per_night)
    capture_time = FIRST_DUSK + timedelta(days=night_index) + NIGHT_LENGTH * image_index / images_per_night
    return f"{capture_time:%Y%m%d%H%M%S}"


def measure_command(command_line: str, directory: Path) -> Usage:
    started_s = time.perf_counter()
    command = [str(TRAPD_EXECUTABLE), *command_line.split()]
    with subprocess.Popen(
        command, cwd=directory, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"`trapd {command_line}` ended with wait status {status}.")
    return Usage(time.perf_counter() - started_s, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000)


def measure_backlog(directory: Path, image_count: int, images_per_night: int) -> None:
    images = [encode_jpeg(generate_plate(seed, FRAME_SIZE_MM).image) for seed in range(DISTINCT_IMAGE_COUNT)]
    for index in range(image_count):
        path = directory / "images" / f"{format_name(index, images_per_night)}.jpg"
        path.write_bytes(images[index % len(images)])
    count = measure_command("count --fast --px-per-mm 10 images", directory)
    station = measure_command("run --once", directory)
    for name, usage in (("trapd count", count), ("trapd run --once", station)):
        print(f"{name:17} {usage.wall_s:7.1f} s, {usage.cpu_s:7.1f} s of CPU, peak {usage.peak_mb:.0f} MB")
    print(
        f"Ratio: {station.wall_s / count.wall_s:.2f} in time, {station.cpu_s / count.cpu_s:.2f} in CPU time"
    )


def read_cpu_s(pid: int) -> float:
    user_ticks, system_ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user_ticks) + int(system_ticks)) / os.sysconf("SC_CLK_TCK")


def measure_idle(directory: Path, file_count: int, duration_s: float) -> None:
    image = encode_jpeg(np.full((64, 64, 3), 180, np.uint8))
    for index in range(file_count):
        name = f"{format_name(index // IDLE_COPY_COUNT, images_per_night=1)} copy {index}.jpg"
        (directory / "images" / name).write_bytes(image)
    run_command("trapd run --once", directory)
    with start_process(TRAPD_EXECUTABLE, "run", "--config", directory / "trapd.toml") as process:
        time.sleep(4 * DAEMON_WARM_UP_S)
        started_cpu_s = read_cpu_s(process.pid)
        time.sleep(duration_s)
        load = (read_cpu_s(process.pid) - started_cpu_s) / duration_s
    print(f"{file_count} files, idle for {duration_s:.0f} s: {load:.2%} of a core")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("measurement", choices=["backlog", "idle"])
    parser.add_argument("--count", type=int)
    parser.add_argument("--kind", default="live", choices=["live", "retaining", "emptied"])
    parser.add_argument("--per-night", type=int, default=20)
    parser.add_argument("--duration-s", type=float, default=1000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        write_config(Path(name), arguments.kind)
        if arguments.measurement == "backlog":
            measure_backlog(Path(name), arguments.count or 10_000, arguments.per_night)
        else:
            measure_idle(Path(name), arguments.count or 100_000, arguments.duration_s)


if __name__ == "__main__":
    main()
