"""Measures `trapd import`, the office's queries and its backup, on simulated counts.

Usage: python benchmarks/import_speed.py [STATION_COUNT]
"""

import random
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import date, timedelta
from pathlib import Path
from threading import Event

from trapd.office.backup import write_backup_if_due
from trapd.office.db import initialize_database, open_database
from trapd.office.imports.parser import ImportOptions
from trapd.office.imports.service import read_counts, store_counts

YEARS = range(2021, 2026)
SEASON_NIGHT_COUNT = 184
TODAY = date(2025, 10, 31)


@contextmanager
def measure_cpu_time(name: str) -> Iterator[None]:
    start_s = time.process_time()
    yield
    print(f"{name:<44}{time.process_time() - start_s:8.3f} s of CPU")


def write_table(path: Path, station_count: int) -> None:
    generator = random.Random(0)
    nights = [date(year, 5, 1) + timedelta(offset) for year in YEARS for offset in range(SEASON_NIGHT_COUNT)]
    with path.open("w", encoding="gbk") as file:
        file.write("站点,日期,褐飞虱,白背飞虱\n")
        for index in range(station_count):
            for night in nights:
                file.write(f"东村{index},{night},{generator.randrange(500)},{generator.randrange(500)}\n")


def run_benchmark(state_dir: Path, station_count: int) -> None:
    path = state_dir / "counts.csv"
    write_table(path, station_count)
    initialize_database(state_dir)
    with open_database(state_dir) as database:
        with measure_cpu_time(f"Read {station_count * len(YEARS) * SEASON_NIGHT_COUNT:,} rows"):
            parsed = read_counts(database, path, ImportOptions(TODAY))
        with measure_cpu_time("Store them"):
            store_counts(database, parsed, is_removal=False)
        del parsed
        with measure_cpu_time("One species, all stations, five seasons"):
            database.counts.load_matrix("brown", date(YEARS[0], 1, 1), TODAY)
        with measure_cpu_time("One species, all stations, 14 nights"):
            database.counts.load_matrix("brown", TODAY - timedelta(13), TODAY)
        with measure_cpu_time("Each station's latest night"):
            database.counts.get_latest_nights(TODAY)
        with measure_cpu_time("The first and the latest night"):
            database.counts.get_date_range(TODAY)
        with measure_cpu_time("One station's nights, five seasons"):
            database.counts.list_nights("东村0", date.min, TODAY)
    with measure_cpu_time("The daily backup"):
        write_backup_if_due(state_dir, time.time(), Event())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        run_benchmark(Path(directory), int(sys.argv[1]) if len(sys.argv) > 1 else 1000)
