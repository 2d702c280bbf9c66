"""trapd as users install it. The `release` tests need a package index; `make release-check` runs them."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder

from support.stations import PLATE
from trapd.vision.image_io import write_image

ROOT = Path(__file__).parents[1]
WHEEL_DIRECTORIES = {
    "trapd": "trapd",
    "firmware_bridge/trapd_bridge": "trapd_bridge",
    "models/trapd_models": "trapd_models",
    "training/trapd_training": "trapd_training",
    "systemd": "share/trapd/systemd",
    "examples/mosquitto": "share/trapd/mosquitto",
}
# The Python version and the glibc minor version of each JetPack release.
JETPACKS = {"6": ("3.10", 35), "7": ("3.12", 39)}


def run_command(*command, cwd=ROOT):
    return subprocess.run(
        list(map(str, command)), cwd=cwd, stdout=subprocess.PIPE, text=True, check=True
    ).stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    (wheel_path,) = WheelBuilder(str(ROOT)).build(
        directory=str(tmp_path_factory.mktemp("dist")), versions=["standard"]
    )
    return wheel_path


def test_wheel_contains_every_package_and_service_file(wheel):
    expected_names = {
        f"{wheel_directory}/{path.relative_to(ROOT / directory)}"
        for directory, wheel_directory in WHEEL_DIRECTORIES.items()
        for path in (ROOT / directory).rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    with zipfile.ZipFile(wheel) as archive:
        actual_names = {
            name.split(".data/data/")[-1] for name in archive.namelist() if ".dist-info/" not in name
        }
    assert actual_names == expected_names


@pytest.mark.release
@pytest.mark.timeout(900)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_install_outside_checkout_sweeps_and_counts(wheel, tmp_path, source):
    venv = tmp_path / "虫情 测报"
    run_command(sys.executable, "-m", "venv", venv)
    run_command(
        venv / "bin/pip", "install", wheel if source == "wheel" else f"git+{ROOT.as_uri()}", cwd=tmp_path
    )
    write_image(tmp_path / "plate.jpg", PLATE.image)

    def run_trapd(*arguments):
        return run_command(venv / "bin/trapd", *arguments, cwd=tmp_path)

    assert json.loads(run_trapd("demo", "--json"))["complete"]
    result = json.loads(run_trapd("count", "plate.jpg", "--px-per-mm", 10, "--json"))
    assert len(result["insects"]) == sum(PLATE.true_counts.values())
    run_trapd("init")
    assert run_trapd("rig", "program") == (ROOT / "firmware_bridge/trapd_rig.il").read_text()
    assert (venv / "share/trapd/systemd/trapd.service").exists()


@pytest.mark.release
@pytest.mark.timeout(900)
@pytest.mark.parametrize("jetpack", JETPACKS)
def test_every_dependency_has_jetson_wheel(wheel, tmp_path, jetpack):
    python, glibc = JETPACKS[jetpack]
    platforms = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, glibc + 1))]
    run_command(
        *(sys.executable, "-m", "pip", "download", "--only-binary=:all:", "--dest", tmp_path),
        *(f"--platform={platform}_aarch64" for platform in platforms),
        *("--python-version", python, f"{wheel}[genicam,office]"),
    )
    assert any(tmp_path.glob("onnxruntime-*aarch64.whl"))
