"""A station with a name, sensors and a power-down command, as the office sees it."""

import configparser
import shutil
import subprocess
import time
from datetime import date, datetime, timedelta, timezone
from pathlib import Path

import pytest

from support.mosquitto import RecordingSubscriber
from support.office import build_office_config, run_office_in_background
from support.stations import build_idle_schedule, run_station_in_background
from support.waiting import wait_until
from trapd.config.station import StationConfig
from trapd.office.db import open_database
from trapd.sim.station import find_free_port
from trapd.station.diagnostics import CheckWarning, check_broker, check_power, check_sensors
from trapd.station.temperature_log import TemperatureLog

UNIT_DIRECTORY = Path(__file__).parents[2] / "systemd"


def build_solar_config(tmp_path, mqtt, down_command):
    (tmp_path / "temp1_input").write_text("26500\n")
    tables = {
        "station": {"id": "test", "name": "东湖 1 号", "state_dir": tmp_path / "state"},
        "mqtt": mqtt,
        "web": {"enabled": False},
        "schedule": build_idle_schedule() | {"latitude": 28.2, "longitude": 112.9},
        "camera": {"kind": "snapshot", "source": f"http://127.0.0.1:{find_free_port()}/unused.jpg"},
        "model": {"mode": "fast"},
        "sensors": {
            "air_temperature": {"file": str(tmp_path / "temp1_input"), "scale": 0.001},
            "supply_voltage": {"command": "echo 12.6 V"},
        },
        "power": {"down_command": down_command, "idle_s": 1.0},
    }
    return StationConfig.model_validate(tables)


def test_office_receives_profile_temperatures_and_sleep(tmp_path, mosquitto):
    wake_path = tmp_path / "wake-time"
    # The command that docs/install/service.md gives.
    config = build_solar_config(tmp_path, mosquitto.config, f"touch --date=+{{sleep_s}}sec {wake_path}")
    config.station.state_dir.mkdir()
    temperature_log = TemperatureLog(config.station.state_dir)
    first_hour = datetime.now(timezone.utc).replace(hour=0) - timedelta(days=20)
    for hour in range(48):
        temperature_log.add_reading(first_hour + timedelta(hours=hour), 24.0)
    office_config = build_office_config(tmp_path / "office", mosquitto.config)

    with run_office_in_background(office_config) as office:
        with run_station_in_background(config):
            wait_until(wake_path.exists, 90)
        office.wait_until_stored()

    with open_database(office_config.office.state_dir) as database:
        profile = database.profiles.get("test")
        health = database.profiles.get_health("test")
        days = database.temperatures.list_days("test", date.min, date.max)
    assert (profile.name, profile.latitude, profile.longitude) == ("东湖 1 号", 28.2, 112.9)
    assert (health.air_temperature_c, health.supply_voltage_v, health.signal_dbm) == (26.5, 12.6, None)
    assert [(day.day, day.mean_c) for day in days] == [
        (first_hour.date() + timedelta(index), 24) for index in (0, 1)
    ]
    assert (profile.is_online, profile.offline_reason) == (False, "sleeping")
    window_start = datetime.fromtimestamp(profile.sleeping_until_s + config.power.wake_lead_s, timezone.utc)
    assert config.schedule.windows[0].startswith(f"{window_start:%H:%M}")
    assert profile.sleeping_until_s > time.time()
    assert wake_path.stat().st_mtime == pytest.approx(profile.sleeping_until_s, abs=10)


@pytest.mark.parametrize("down_command", ["false", "true"], ids=["fails", "has_no_effect"])
def test_station_goes_online_again_if_it_stays_on(tmp_path, mosquitto, monkeypatch, caplog, down_command):
    monkeypatch.setattr("trapd.station.power.POWER_DOWN_TIMEOUT_S", 1)
    with RecordingSubscriber(mosquitto.config.port) as subscriber:

        def list_reasons():
            return [message.get("reason") for message in subscriber.get_messages("status")]

        with run_station_in_background(build_solar_config(tmp_path, mosquitto.config, down_command)):
            wait_until(lambda: list_reasons()[-2:] == ["sleeping", None], 90)
        wait_until(lambda: list_reasons()[-1] == "stopped")
    assert "down_command" in caplog.text


def test_doctor_reports_sensors_privileged_command_and_missing_retain(tmp_path, mosquitto):
    mosquitto.restart(extra_config="retain_available false")
    poweroff_path = shutil.copy(shutil.which("true"), tmp_path / "poweroff")
    config = build_solar_config(tmp_path, mosquitto.config, str(poweroff_path))
    assert "26.5 °C, 12.6 V" in check_sensors(config)
    with pytest.raises(CheckWarning, match=r"trapd-power-down\.path"):
        check_power(config)
    with pytest.raises(CheckWarning, match="retain_available"):
        check_broker(config)


def test_power_down_units_watch_daemon_runtime_directory():
    unit_paths = sorted(UNIT_DIRECTORY.glob("trapd-power-down.*"))
    process = subprocess.run(["systemd-analyze", "verify", *unit_paths], capture_output=True, text=True)
    assert process.returncode == 0
    assert [line for line in process.stderr.splitlines() if "trapd-power-down" in line] == []
    parser = configparser.ConfigParser()
    parser.read([UNIT_DIRECTORY / "trapd.service", UNIT_DIRECTORY / "trapd-power-down.path"])
    assert Path(parser["Path"]["PathChanged"]).parent == Path("/run", parser["Service"]["RuntimeDirectory"])
