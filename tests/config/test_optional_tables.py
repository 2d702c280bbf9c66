import pytest
from pydantic import ValidationError

from trapd.config.new_schedule import build_new_schedule
from trapd.config.sensors import PowerConfig, SensorConfig
from trapd.config.station import ScheduleConfig
from trapd.errors import TrapdError


@pytest.mark.parametrize("command", ["relay 'lamp 1' on", ["relay", "lamp 1", "on"]])
def test_command_is_string_or_list(command):
    assert SensorConfig(command=command).command == ["relay", "lamp 1", "on"]


@pytest.mark.parametrize(
    "keys",
    [
        {"command": "mmcli | grep rssi"},
        {"command": "echo 1 >/sys/value"},
        {"command": "relay 'on"},
        {"command": [""]},
        {"command": "relay", "file": "/sys/value"},
        {"file": "value"},
        {"file": "/sys/value", "scale": 0.0},
    ],
)
def test_invalid_sensor_is_rejected(keys):
    with pytest.raises(ValidationError):
        SensorConfig(**keys)


def test_unknown_placeholder_is_rejected():
    with pytest.raises(ValidationError, match="seconds"):
        PowerConfig(down_command="rtcwake -s {seconds}")


def test_new_schedule_runs_to_dawn_and_existing_default_stays():
    assert ScheduleConfig(**build_new_schedule("UTC", None, None)).windows == ["18:00 to 06:30"]
    assert ScheduleConfig(**build_new_schedule("UTC", 28.2, 112.9)).windows == ["sunset to sunrise"]
    assert ScheduleConfig().windows == ["18:00 to 22:00"]
    with pytest.raises(TrapdError):
        build_new_schedule("UTC", 28.2, None)
