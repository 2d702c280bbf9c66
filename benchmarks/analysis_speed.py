"""Times the period sums, peaks, forecast and regional alert of 1,000 stations with five seasons.

python benchmarks/analysis_speed.py

The counts are simulated, and are stored as an import. The times are CPU time, the best of three.
"""

import tempfile
import time
import timeit
from datetime import date, datetime, timedelta
from pathlib import Path

import numpy as np

from trapd.config.office import OfficeConfig
from trapd.core.air_temperature import DailyTemperature
from trapd.core.periods import PeriodKind, list_periods
from trapd.office.alerts import OfficeAlertService
from trapd.office.analysis import list_station_peaks, load_period_table
from trapd.office.db import OfficeDatabase, initialize_database, open_database
from trapd.office.forecast import load_forecasts
from trapd.office.regional_alert import RegionalRiseMonitor

STATION_COUNT = 1000
YEARS = range(2022, 2027)
NIGHT_COUNT = 150
FIRST_NIGHT = date(YEARS[-1], 5, 1)
LAST_NIGHT = FIRST_NIGHT + timedelta(days=NIGHT_COUNT - 1)
WAVE_INDICES = np.array([30, 65, 100, 135])


def fill_database(database: OfficeDatabase) -> None:
    generator = np.random.default_rng(0)
    offsets = np.arange(NIGHT_COUNT)[:, None] - WAVE_INDICES
    means = 3 + 500 * np.exp(-0.5 * (offsets / 1.5) ** 2).sum(axis=1)
    days = [
        DailyTemperature(FIRST_NIGHT + timedelta(days=offset), 22, 27, 32) for offset in range(NIGHT_COUNT)
    ]
    with database.transaction():
        for index in range(STATION_COUNT):
            nights = {
                FIRST_NIGHT.replace(year=year) + timedelta(days=offset): {
                    "brown": count,
                    "white_backed": count,
                }
                for year in YEARS
                for offset, count in enumerate(generator.poisson(means).tolist())
                if generator.random() >= 0.1
            }
            database.counts.save_imported_counts(f"paddy-{index}", nights)
            database.temperatures.save_days(f"paddy-{index}", days)


def print_durations(database: OfficeDatabase, config: OfficeConfig) -> None:
    def sum_periods(kind: PeriodKind) -> object:
        periods = list_periods(kind, FIRST_NIGHT, LAST_NIGHT)
        return load_period_table(database, config.office, "brown", periods).get_county_row()

    monitor = RegionalRiseMonitor(database, OfficeAlertService(database, {}), config)
    now_s = datetime.combine(LAST_NIGHT, config.office.report_time, config.office.zone).timestamp()
    jobs = {
        "pentad sums of a season": lambda: sum_periods("pentad"),
        "night sums of a season": lambda: sum_periods("night"),
        "peaks of a season": lambda: list_station_peaks(database, config.office, FIRST_NIGHT, LAST_NIGHT),
        "forecasts of a season": lambda: load_forecasts(database, config, FIRST_NIGHT, LAST_NIGHT),
        "regional alert check": lambda: monitor.check_stations(now_s),
    }
    for name, job in jobs.items():
        print(f"{name}: {min(timeit.repeat(job, timer=time.process_time, repeat=3, number=1)):.3f} s")


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        state_dir = Path(directory)
        config = OfficeConfig.model_validate({"forecast": {"normals_c": [25] * 12}})
        initialize_database(state_dir)
        with open_database(state_dir) as database:
            fill_database(database)
            print_durations(database, config)


if __name__ == "__main__":
    main()
