"""Reads the configured sensors. A sensor that fails gives None, and never stops the station."""

import logging
import math
import re
from collections.abc import Iterator
from datetime import date
from glob import glob
from typing import NamedTuple

from trapd.config.sensors import SensorConfig, SensorsConfig
from trapd.core.air_temperature import DailyTemperature
from trapd.core.clock import Boot
from trapd.core.schedule import Schedule
from trapd.errors import TrapdError
from trapd.mqtt.validation import SENSOR_RANGES
from trapd.station.temperature_log import TemperatureLog
from trapd.utils.subprocesses import run_command

log = logging.getLogger(__name__)
READ_INTERVAL_S = 300.0
READ_TIMEOUT_S = 5.0
MAX_QUOTED_LENGTH = 60
# A number that is not part of a name such as "temp1" or "wlan0".
_NUMBER_PATTERN = re.compile(r"(?<![\w.-])[-+]?\d+(?:\.\d+)?(?:[eE][-+]?\d+)?", re.ASCII)
# The kernel's 1-Wire thermometer format: two lines of bytes, with the checksum's verdict and the value.
_ONE_WIRE_PATTERN = re.compile(r"crc=\w\w YES\n.* t=(-?\d+)")


class SensorReadings(NamedTuple):
    air_temperature_c: float | None = None
    supply_voltage_v: float | None = None
    signal_dbm: float | None = None


class Sensor(NamedTuple):
    # The key in [sensors].
    name: str
    # The field of `SensorReadings` and of the health message.
    field_name: str
    unit: str
    config: SensorConfig

    def read_value(self) -> float:
        """Return the scaled reading, or raise TrapdError."""
        limits = SENSOR_RANGES[self.field_name]
        try:
            value = _parse_number(_read_text(self.config)) * self.config.scale
        except TrapdError as error:
            raise TrapdError(f"[sensors.{self.name}]: {error}") from None
        if not limits.minimum <= value <= limits.maximum:
            raise TrapdError(
                f"[sensors.{self.name}]: {value:g} {self.unit} is outside {limits.minimum} to "
                f"{limits.maximum}. Check the sensor, and scale, which is {self.config.scale:g}."
            )
        return round(value, 2)


def list_sensors(config: SensorsConfig) -> Iterator[Sensor]:
    """Yield the sensors that are configured."""
    sensors = (
        Sensor("air_temperature", "air_temperature_c", "°C", config.air_temperature),
        Sensor("supply_voltage", "supply_voltage_v", "V", config.supply_voltage),
        Sensor("signal", "signal_dbm", "dBm", config.signal),
    )
    return (sensor for sensor in sensors if sensor.config.is_configured)


class SensorMonitor:
    """Reads the sensors every `READ_INTERVAL_S`, and logs the air temperature."""

    def __init__(self, config: SensorsConfig, schedule: Schedule, temperature_log: TemperatureLog) -> None:
        self.readings = SensorReadings()
        self._sensors = list(list_sensors(config))
        self._schedule = schedule
        self._temperature_log = temperature_log
        self._failing_names: set[str] = set()
        self._next_read_uptime_s = -math.inf

    def read_if_due(self, boot: Boot) -> None:
        if boot.uptime_s < self._next_read_uptime_s:
            return
        self._next_read_uptime_s = boot.uptime_s + READ_INTERVAL_S
        self.readings = SensorReadings(
            **{sensor.field_name: self._try_reading(sensor) for sensor in self._sensors}
        )
        if boot.source != "none" and self.readings.air_temperature_c is not None:
            local_time = self._schedule.to_local_time(boot.now_s)
            self._temperature_log.add_reading(local_time, self.readings.air_temperature_c)

    def list_temperatures(self, today: date) -> list[DailyTemperature]:
        return self._temperature_log.list_days(today)

    def _try_reading(self, sensor: Sensor) -> float | None:
        try:
            value = sensor.read_value()
        except TrapdError as error:
            if sensor.name not in self._failing_names:
                log.warning("%s", error)
            self._failing_names.add(sensor.name)
            return None
        self._failing_names.discard(sensor.name)
        return value


def _read_text(config: SensorConfig) -> str:
    if config.command:
        return run_command(config.command, READ_TIMEOUT_S)
    paths = glob(config.file)  # noqa: PTH207
    if len(paths) != 1:
        raise TrapdError(f"file {config.file} matches {len(paths)} files; expected 1.")
    # In a subprocess, because a read from a stuck bus can block indefinitely.
    return run_command(["head", "-c", "4096", paths[0]], READ_TIMEOUT_S)


def _parse_number(text: str) -> float:
    numbers = _ONE_WIRE_PATTERN.findall(text) or _NUMBER_PATTERN.findall(text.replace("\u2212", "-"))
    if len(numbers) != 1:
        raise TrapdError(f"expected one number, but read {text.strip()[:MAX_QUOTED_LENGTH]!r}.")
    return float(numbers[0])
