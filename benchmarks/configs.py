"""Station and broker configs for the benchmarks."""

from collections.abc import Mapping
from pathlib import Path

from trapd.config.common import MqttConfig
from trapd.config.station import StationConfig
from trapd.sim.station import LOOPBACK_HOST, find_free_port

STATION_ID = "bench"


def build_loopback_mqtt_config() -> MqttConfig:
    """Return the config of a broker on a loopback port that is still free."""
    return MqttConfig(host=LOOPBACK_HOST, port=find_free_port())


def build_scripted_config(state_dir: Path, mqtt: MqttConfig) -> StationConfig:
    """Return a config with the default plate and schedule, every command enabled, and no hardware."""
    return StationConfig.model_validate(
        {
            "station": {"id": STATION_ID, "state_dir": state_dir},
            "mqtt": mqtt,
            "plc": {"address": "unused"},
            "camera": {"source": "unused"},
            "schedule": {"season": "06-01 to 10-31"},
            "commands": {"hardware": True, "corrections": True},
            "web": {"port": find_free_port()},
        }
    )


def override_config(config: StationConfig, **overrides: Mapping[str, object]) -> StationConfig:
    """Return a copy of `config`. Each of `overrides` updates one table, by its TOML keys."""
    tables = config.model_dump(mode="json")
    for name, values in overrides.items():
        tables[name].update(values)
    return StationConfig.model_validate(tables)
