"""Loads the office's migration peaks and temperatures, and forecasts from each peak."""

from collections.abc import Iterable, Sequence
from datetime import date, timedelta
from pathlib import Path
from typing import NamedTuple

from trapd.config.office import OfficeConfig
from trapd.core.air_temperature import DailyTemperature
from trapd.core.forecast import Forecast, forecast_development, get_forecast_horizon
from trapd.core.peaks import Peak, StationPeak
from trapd.core.periods import Period
from trapd.core.temperature_sources import (
    MAX_GAP_DAYS,
    TemperatureMatrix,
    TemperaturesByDay,
    combine_temperatures,
)
from trapd.office.analysis import list_station_peaks
from trapd.office.db import OfficeDatabase
from trapd.office.temperature_table import read_temperature_table


class PeakForecast(NamedTuple):
    station_id: str
    subject: str
    peak: Peak
    # None if the species has no constants.
    forecast: Forecast | None


def load_forecasts(
    database: OfficeDatabase,
    config: OfficeConfig,
    first: date,
    last: date,
    station_ids: Sequence[str] | None = None,
    subjects: Sequence[str] | None = None,
    temperature_path: Path | None = None,
    today: date | None = None,
) -> list[PeakForecast]:
    """Forecast from each peak that overlaps `first` through `last`, the latest first."""
    peaks = list_station_peaks(database, config.office, first, last, station_ids, subjects, today)
    return forecast_peaks(database, config, peaks, temperature_path)


def forecast_peaks(
    database: OfficeDatabase,
    config: OfficeConfig,
    peaks: Sequence[StationPeak],
    temperature_path: Path | None = None,
) -> list[PeakForecast]:
    """Forecast from each of `peaks`. `temperature_path` replaces `[forecast] temperatures`."""
    if temperature_path is None and config.forecast.temperatures:
        temperature_path = Path(config.forecast.temperatures)
    table = read_temperature_table(temperature_path) if temperature_path else {}
    models = config.development.build_models()
    modeled_peaks = [item for item in peaks if item.subject in models]
    forecasts: dict[StationPeak, Forecast] = {}
    if modeled_peaks:
        first = min(item.peak.start for item in modeled_peaks) - timedelta(days=MAX_GAP_DAYS)
        last = max(item.peak.end for item in modeled_peaks) + max(map(get_forecast_horizon, models.values()))
        station_ids = list({item.station_id for item in modeled_peaks})
        temperatures = _load_temperatures(
            database, station_ids, Period(first, last), table, config.forecast.normals_c
        )
        row_indices = {station_id: index for index, station_id in enumerate(station_ids)}
        for subject in {item.subject for item in modeled_peaks}:
            items = [item for item in modeled_peaks if item.subject == subject]
            rows = [row_indices[item.station_id] for item in items]
            results = forecast_development([item.peak for item in items], rows, models[subject], temperatures)
            forecasts.update(zip(items, results, strict=True))
    return [PeakForecast(*item, forecasts.get(item)) for item in peaks]


def _load_temperatures(
    database: OfficeDatabase,
    station_ids: Sequence[str],
    days: Period,
    table: TemperaturesByDay,
    normals_c: Sequence[float],
) -> TemperatureMatrix:
    stations = [database.temperatures.get_ranges(station_id, *days) for station_id in station_ids]
    county = _index_days(database.temperatures.list_county_days(*days))
    return combine_temperatures(days, table, stations, county, normals_c)


def _index_days(days: Iterable[DailyTemperature]) -> TemperaturesByDay:
    return {item.day: (item.min_c, item.max_c) for item in days}
