"""A simulated station for tests that run `trapd` commands against it."""

from contextlib import contextmanager

from support.stations import PLATE, build_station_config
from trapd.config.loader import write_config
from trapd.sim.station import simulate_station


@contextmanager
def serve_station(directory, plate=PLATE, optics=None, backlash_mm=0, **overrides):
    """Simulate a station, and write its config to the default path for commands run in `directory`."""
    config = build_station_config(directory / "state", plate, **overrides)
    with simulate_station(plate, config, optics, backlash_mm) as station:
        write_config(directory / "trapd.toml", station.config, "A test station")
        yield station
