"""Simulated stations with no PLC, for tests."""

from contextlib import contextmanager

from trapd.config.common import MqttConfig
from trapd.config.loader import write_config
from trapd.config.station import StationConfig
from trapd.sim.fixed_station import build_fixed_sim_config, simulate_fixed_station
from trapd.sim.station import LOOPBACK_HOST, find_free_port
from trapd.sim.synthetic_plate import generate_plate

SMALL_PLATE = generate_plate(seed=2, size_mm=(80, 60))


@contextmanager
def serve_fixed_station(directory, plate=SMALL_PLATE, **overrides):
    """Simulate a fixed camera, and write its config to `directory`. Each override updates one TOML table."""
    mqtt = MqttConfig(host=LOOPBACK_HOST, port=find_free_port())
    tables = build_fixed_sim_config(plate, "test", directory, mqtt).model_dump(mode="json")
    tables["model"]["mode"] = "fast"
    for table_name, values in overrides.items():
        tables[table_name] |= values
    with simulate_fixed_station(plate, StationConfig.model_validate(tables)) as station:
        write_config(directory / "trapd.toml", station.config, "A test station")
        yield station
