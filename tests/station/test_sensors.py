from datetime import date, datetime, timedelta, timezone

import pytest

from trapd.config.sensors import SensorsConfig
from trapd.core.air_temperature import DailyTemperature
from trapd.errors import TrapdError
from trapd.mqtt.temperature_history import HISTORY_DAY_COUNT, TemperatureHistory
from trapd.station.sensors import list_sensors
from trapd.station.temperature_log import LOG_FILE, TemperatureLog

ONE_WIRE_TEXT = "72 01 4b 46 7f ff 0e 10 57 : crc=57 {}\n72 01 4b 46 7f ff 0e 10 57 t=23125\n"
FIRST_DAY = date(2027, 7, 1)


def read_sensor(name, **keys):
    (sensor,) = list_sensors(SensorsConfig.model_validate({name: keys}))
    return sensor.read_value()


def add_day(log, day_index, hours=range(24)):
    """Add a reading of 20 °C plus half the hour, for each of `hours`."""
    for hour in hours:
        log.add_reading(datetime(2027, 7, 1, hour, tzinfo=timezone.utc) + timedelta(day_index), 20 + hour / 2)


@pytest.mark.parametrize(
    ("name", "text", "scale", "expected_value"),
    [
        ("air_temperature", "26500\n", 0.001, 26.5),
        ("air_temperature", "-3.5", 1, -3.5),
        ("air_temperature", "0\n", 1, 0),
        ("air_temperature", "temp1: +26.5°C\r\n", 1, 26.5),
        ("air_temperature", ONE_WIRE_TEXT.format("YES"), 0.001, 23.12),
        ("air_temperature", "温度26.5℃", 1, 26.5),
        ("supply_voltage", "12610000\n", 1e-6, 12.61),
        ("signal", "wlan0 signal: -71 dBm", 1, -71),
    ],
)
def test_sensor_file_gives_scaled_value(tmp_path, name, text, scale, expected_value):
    (tmp_path / "hwmon3").write_text(text)
    assert read_sensor(name, file=f"{tmp_path}/hwmon*", scale=scale) == expected_value


@pytest.mark.parametrize(
    "text", ["", "nan", "26,5", "26500", "85", "-127", "26.5 61", ONE_WIRE_TEXT.format("NO")]
)
def test_ambiguous_or_implausible_reading_is_rejected(text):
    with pytest.raises(TrapdError, match=r"\[sensors.air_temperature\]"):
        read_sensor("air_temperature", command=["printf", "%s", text])


@pytest.mark.parametrize("file_count", [0, 2])
def test_sensor_pattern_must_match_one_file(tmp_path, file_count):
    for index in range(file_count):
        (tmp_path / str(index)).write_text("20")
    with pytest.raises(TrapdError, match=f"matches {file_count}"):
        read_sensor("air_temperature", file=f"{tmp_path}/*")


def test_temperature_log_survives_restart_and_omits_partial_days(tmp_path):
    add_day(TemperatureLog(tmp_path), 0, range(12))
    log = TemperatureLog(tmp_path)
    add_day(log, 0, range(12, 24))
    assert log.list_days(FIRST_DAY) == []
    add_day(log, 1, [*range(7), *range(18, 24)])
    add_day(log, 2)
    days = TemperatureLog(tmp_path).list_days(date(2027, 7, 4))
    assert days == [DailyTemperature(day, 20, 25.8, 31.5) for day in (FIRST_DAY, date(2027, 7, 3))]
    history = TemperatureHistory.from_json(TemperatureHistory.from_days(days).to_json())
    assert history.mean_c == [25.8, None, 25.8]
    assert history.list_days() == days


def test_daily_mean_weights_hours_equally(tmp_path):
    log = TemperatureLog(tmp_path)
    add_day(log, 0, [*range(24), *[23] * 30])
    assert log.list_days(date(2027, 7, 2))[0].mean_c == 25.8


def test_temperature_log_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: None)
    log = TemperatureLog(tmp_path)
    for day_index in range(HISTORY_DAY_COUNT + 30):
        add_day(log, day_index)
    days = log.list_days(FIRST_DAY + timedelta(HISTORY_DAY_COUNT + 30))
    assert len(days) == HISTORY_DAY_COUNT
    assert len(TemperatureHistory.from_days(days).to_json()) < 1000
    assert (tmp_path / LOG_FILE).stat().st_size < 2500


def test_corrupt_temperature_log_starts_again(tmp_path):
    (tmp_path / LOG_FILE).write_bytes(b"\0\xff")
    add_day(TemperatureLog(tmp_path), 0)
    assert len(TemperatureLog(tmp_path).list_days(date(2027, 7, 2))) == 1
