import pytest

from compatibility.release import copy_station


@pytest.fixture
def station_directory(tmp_path, monkeypatch):
    """A copy of the 0.1.0 station, which is also the working directory."""
    directory = copy_station(tmp_path / "station")
    monkeypatch.chdir(directory)
    return directory
