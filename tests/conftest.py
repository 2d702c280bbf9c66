import os
from pathlib import Path

import pytest
from hypothesis import settings

from support.ids import ID_RNG
from support.mosquitto import Mosquitto
from trapd.bundles.bundle import open_bundle
from trapd.vision.counter import InsectCounter

pytest.register_assert_rewrite("compatibility.release")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--rig-config",
        type=Path,
        help="Run tests/bridge/test_rig.py on the real PLC of this trapd.toml. THE RIG WILL MOVE.",
    )


@pytest.fixture(autouse=True)
def seeded_ids(request):
    ID_RNG.seed(request.node.nodeid)


@pytest.fixture(scope="session")
def data_directory():
    directory = Path(os.environ.get("TRAPD_DATA", Path(__file__).parents[2] / "shared/data"))
    if not directory.is_dir():
        message = f"the data sets are not at {directory}; set TRAPD_DATA"
        if os.environ.get("CI"):
            pytest.fail(message)
        pytest.skip(message)
    return directory


@pytest.fixture(scope="session")
def counter():
    return InsectCounter(open_bundle())


@pytest.fixture(scope="session")
def fast_counter(counter):
    return counter.create_fast_view()


@pytest.fixture
def mosquitto():
    with Mosquitto() as broker:
        yield broker


@pytest.fixture
def real_builder(monkeypatch, tmp_path):
    """Make subprocesses import NVIDIA's TensorRT-RTX as `tensorrt`, with no GPU visible."""
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent / "support/real_builder"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
