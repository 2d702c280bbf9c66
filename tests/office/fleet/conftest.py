import pytest

from support.fleet import open_fleet_harness, write_bundle


@pytest.fixture
def fleet(tmp_path):
    with open_fleet_harness(tmp_path) as fleet:
        yield fleet


@pytest.fixture(scope="session")
def bundle(tmp_path_factory):
    return write_bundle(tmp_path_factory.mktemp("bundles") / "new")
