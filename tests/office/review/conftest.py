import pytest

from support.office import open_office_harness
from support.remote_review import RemoteReview


@pytest.fixture
def remote(tmp_path):
    (tmp_path / "office").mkdir()
    with open_office_harness(tmp_path / "office") as office:
        yield RemoteReview(tmp_path / "station", office)
