import pytest

from support.office import open_office_harness


@pytest.fixture
def office(tmp_path):
    with open_office_harness(tmp_path) as office:
        yield office
