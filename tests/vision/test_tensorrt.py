"""TensorRT without a GPU: NVIDIA's builder on each shipped graph, and the real commands on a fake GPU."""

import ast
import json
import os
import platform
import re
import shutil
import signal
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import onnx
import pytest

from compatibility.release import FIXTURES
from support.stations import PLATE, build_station_config, read_outbox_messages, run_trapd
from trapd.bundles.bundle import open_bundle
from trapd.bundles.manifest import requires_gpu
from trapd.config.loader import write_config
from trapd.sim.station import simulate_station
from trapd.vision.image_io import write_image
from trapd.vision.runtime_selection import create_verified_counter
from trapd.vision.runtimes import GpuError
from trapd.vision.runtimes.engine_cache import build_engine

FAKE_GPU_DIRECTORY = Path(__file__).parents[1] / "support/fake_gpu"
BUNDLE = open_bundle()
GPU_RUNTIMES = [name for name in BUNDLE.manifest.runtimes if requires_gpu(name)]
GRAPH_BY_GPU_FILE = {
    graph.get_file(runtime): graph for graph in BUNDLE.manifest.graphs.values() for runtime in GPU_RUNTIMES
}
INSECT_COUNT = sum(PLATE.true_counts.values())
# Fast mode uses the detector and the first stage.
FAST_ENGINE_COUNT = 2
requires_rtx = pytest.mark.skipif(
    platform.machine() != "x86_64", reason="TensorRT-RTX exists only for x86-64"
)


class CountOutcome(NamedTuple):
    runtime: str
    build_count: int
    stderr: str


class FakeGpu:
    """Runs trapd commands with `support/fake_gpu` as TensorRT, and one engine cache."""

    def __init__(self, directory):
        self._directory = directory
        self._build_log = directory / "builds"
        write_image(directory / "plate.jpg", PLATE.image)

    @property
    def build_count(self):
        """How many engines the last command built."""
        return len(self._build_log.read_text().split())

    def run_command(self, *arguments, **settings):
        """Each setting (`fault`, `name` or `version`) becomes a FAKE_GPU_ environment variable."""
        self._build_log.write_text("")
        environment = {
            **os.environ,
            **{f"FAKE_GPU_{name.upper()}": value for name, value in settings.items()},
            "FAKE_GPU_BUILD_LOG": str(self._build_log),
            "PYTHONPATH": str(FAKE_GPU_DIRECTORY),
            "XDG_CACHE_HOME": str(self._directory),
            "CUDA_VISIBLE_DEVICES": "",
        }
        return run_trapd(*arguments, cwd=self._directory, env=environment)

    def count_plate(self, **settings):
        """Count in fast mode, and check the count. `trapd model optimize` covers the second stage."""
        process = self.run_command("count", "plate.jpg", "--px-per-mm", 10, "--json", "--fast", **settings)
        assert process.returncode == 0
        result = json.loads(process.stdout)
        assert len(result["insects"]) == INSECT_COUNT
        assert result["model"] == BUNDLE.id
        return CountOutcome(result["runtime"], self.build_count, process.stderr)


@pytest.fixture
def fake_gpu(tmp_path):
    return FakeGpu(tmp_path)


@pytest.fixture
def simulated_station(tmp_path):
    with simulate_station(PLATE, build_station_config(tmp_path)) as station:
        write_config(tmp_path / "trapd.toml", station.config, "test")
        yield


@requires_rtx
@pytest.mark.parametrize("file_name", GRAPH_BY_GPU_FILE)
def test_real_builder_builds_shipped_graph(real_builder, tmp_path, file_name):
    shape_profile = GRAPH_BY_GPU_FILE[file_name].shape_profile
    assert len(build_engine(BUNDLE.read_file(file_name), shape_profile, tmp_path / "engine")) > 100_000


@requires_rtx
def test_real_builder_reports_reason_for_unsupported_graph(real_builder, tmp_path):
    # This detector has the CPU's INT8 operators.
    bundle = open_bundle(FIXTURES / "bundle")
    graph = bundle.manifest.detector
    with pytest.raises(GpuError, match=r"status 1\) .*[a-z]+"):
        build_engine(bundle.read_graph(graph, "onnxruntime-int8"), graph.shape_profile, tmp_path / "engine")


@pytest.mark.parametrize("file_name", GRAPH_BY_GPU_FILE)
def test_shipped_graph_casts_uint8_input_first_as_tensorrt_10_requires(file_name):
    model = onnx.load_from_string(BUNDLE.read_file(file_name))
    onnx.checker.check_model(model, full_check=True)
    assert {node.op_type for node in model.graph.node if "pixels" in node.input} - {"Shape"} == {"Cast"}


@requires_rtx
def test_fake_tensorrt_matches_real_names_and_signatures():
    # This package is installed only on x86-64.
    import tensorrt_rtx_bindings as real_module

    checked_count = 0
    for statement in ast.parse((FAKE_GPU_DIRECTORY / "tensorrt.py").read_text()).body:
        if isinstance(statement, ast.Assign) and "IntEnum" in ast.unparse(statement.value):
            enum_name, member_names = (argument.value for argument in statement.value.args)
            assert set(member_names.split()) <= getattr(real_module, enum_name).__members__.keys()
        elif isinstance(statement, ast.ClassDef):
            checked_count += check_class_members(statement, getattr(real_module, statement.name))
    assert checked_count > 25


def check_class_members(class_node, real_class):
    """Assert that `real_class` has each public member of the fake, and return how many there are."""
    checked_count = 0
    for member in class_node.body:
        is_method = isinstance(member, ast.FunctionDef)
        name = member.name if is_method else member.targets[0].id
        if name.startswith("_") and name != "__init__":
            continue
        real_member = getattr(real_class, name)
        checked_count += 1
        if is_method and not member.decorator_list and not member.args.vararg:
            # pybind11 writes the signature into the docstring.
            parameters = ": [^:]+, ".join(argument.arg for argument in member.args.args)
            assert re.search(rf"{name}\({parameters}: ", real_member.__doc__), (class_node.name, name)
    return checked_count


def test_engine_cache_rebuilds_only_stale_or_corrupt_engines(fake_gpu, tmp_path):
    assert fake_gpu.run_command("model", "optimize").returncode == 0
    assert fake_gpu.build_count == len(GRAPH_BY_GPU_FILE)
    assert fake_gpu.count_plate() == CountOutcome(GPU_RUNTIMES[0], build_count=0, stderr="")

    for platform_change in ({"version": "11.4.1"}, {"name": "Thor"}):
        outcome = fake_gpu.count_plate(**platform_change)
        assert outcome.runtime == GPU_RUNTIMES[0]
        assert outcome.build_count == FAST_ENGINE_COUNT

    for path in tmp_path.glob("trapd/engines/*.engine"):
        path.write_bytes(path.read_bytes()[:-1])
    outcome = fake_gpu.count_plate()
    assert outcome.runtime == GPU_RUNTIMES[0]
    assert outcome.build_count == FAST_ENGINE_COUNT


def test_bench_times_every_runtime(fake_gpu):
    output = fake_gpu.run_command("bench", "--fast").stdout
    assert re.findall(r"^\W*([a-z]+-\w+)\W+\d+\W+[\d.]+ ms", output, re.MULTILINE) == BUNDLE.manifest.runtimes


def test_engine_cache_rebuilds_engine_that_tensorrt_rejects(fake_gpu):
    outcome = fake_gpu.count_plate(fault="rejected-engine")
    assert outcome.runtime == BUNDLE.cpu_runtime
    assert outcome.build_count == len(GPU_RUNTIMES)

    outcome = fake_gpu.count_plate()
    assert outcome.runtime == GPU_RUNTIMES[0]
    assert outcome.build_count == FAST_ENGINE_COUNT


def test_build_failure_selects_next_precision_until_optimize_retries(fake_gpu):
    assert fake_gpu.count_plate(fault="int8-build-failure").runtime == "tensorrt-fp16"
    assert fake_gpu.count_plate().runtime == "tensorrt-fp16"
    assert fake_gpu.run_command("model", "optimize").returncode == 0
    assert fake_gpu.count_plate() == CountOutcome(GPU_RUNTIMES[0], build_count=0, stderr="")


@pytest.mark.parametrize(
    ("fault", "expected_detail"),
    [
        ("builder-crash", "status -9"),
        ("false-negatives", "0 insects"),
        ("low-scores", "detector score error"),
        ("wrong-labels", "label probability error"),
        ("overflow", "NaN"),
    ],
)
def test_count_falls_back_to_cpu_when_gpu_is_faulty(fake_gpu, fault, expected_detail):
    outcome = fake_gpu.count_plate(fault=fault)
    assert outcome.runtime == BUNDLE.cpu_runtime
    assert expected_detail in outcome.stderr


@requires_rtx
def test_optimize_reports_cuda_error_without_gpu(real_builder):
    process = run_trapd("model", "optimize")
    assert process.returncode == 1
    assert re.search(r"cudaGetDeviceProperties \w+ cudaError", process.stderr)


def test_station_counts_on_cpu_and_alerts_after_driver_crash(fake_gpu, simulated_station, tmp_path):
    assert fake_gpu.run_command("run", "--once", fault="driver-crash").returncode == -signal.SIGKILL
    assert fake_gpu.run_command("run", "--once", fault="driver-crash").returncode == 0
    assert [sweep["runtime"] for sweep in read_outbox_messages(tmp_path)] == [BUNDLE.cpu_runtime]
    alert = read_outbox_messages(tmp_path, "alert")[0]
    assert alert["code"] == "runtime"
    assert "crashed" in alert["cause"]


def test_station_keeps_count_and_alerts_while_gpu_fails(fake_gpu, simulated_station, tmp_path):
    for fault in ("late-failure", "wrong-labels", ""):
        assert fake_gpu.run_command("run", "--once", fault=fault).returncode == 0
    sweeps = read_outbox_messages(tmp_path)
    assert [sweep["runtime"] for sweep in sweeps] == [BUNDLE.cpu_runtime, BUNDLE.cpu_runtime, GPU_RUNTIMES[0]]
    assert {sum(sweep["counts"].values()) for sweep in sweeps} == {INSECT_COUNT}
    alerts = [alert for alert in read_outbox_messages(tmp_path, "alert") if alert["code"] == "runtime"]
    assert [alert["state"] for alert in alerts] == ["raised", "cleared"]
    assert f"{GPU_RUNTIMES[0]} failed" in alerts[0]["cause"]


@pytest.mark.skipif(
    not (find_spec("tensorrt") and shutil.which("nvidia-smi")), reason="needs TensorRT and a GPU"
)
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("runtime", GPU_RUNTIMES)
def test_real_gpu_counts_synthetic_plate(tmp_path, runtime):
    counter = create_verified_counter(BUNDLE, runtime, tmp_path)
    assert len(counter.count_insects(PLATE.image, 10).labels) == INSECT_COUNT
