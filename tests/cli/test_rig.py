import re

import numpy as np
import pytest

from support.cli_station import serve_station
from support.rigs import get_true_position
from support.stations import run_trapd
from trapd.core.night_coverage import OCCLUDED_FAULT
from trapd.sim.synthetic_plate import SimulatedPlate, generate_plate
from trapd.utils.filesystem import lock_state_directory
from trapd.vision.image_io import read_image
from trapd_bridge.listing import parse_instructions

MINIMAL_CONFIG = """
station = { id = "test" }
plc = { address = "unused", protocol = "rtu" }
camera = { source = "/dev/video0" }
"""


def test_rig_commands_home_move_and_jog(tmp_path):
    with serve_station(tmp_path, protocol="ascii") as station:
        unhomed_jog = run_trapd("rig", "jog", "--x", 5, cwd=tmp_path)
        assert unhomed_jog.returncode == 1
        assert "trapd rig home" in unhomed_jog.stderr

        assert "X 0.00 mm, Z 0.00 mm" in run_trapd("rig", "home", cwd=tmp_path, check=True).stdout
        run_trapd("rig", "move", "--x", 40, "--z", 30, cwd=tmp_path, check=True)
        jog = run_trapd("rig", "jog", "--x", -2.5, "--slow", cwd=tmp_path, check=True)
        assert "X 37.50 mm, Z 30.00 mm" in jog.stdout

        out_of_range_jog = run_trapd("rig", "jog", "--z", 500, cwd=tmp_path)
        assert out_of_range_jog.returncode == 1
        assert "530" in out_of_range_jog.stderr
        assert get_true_position(station.runner) == pytest.approx({"x": 37.5, "z": 30}, abs=0.25)


def test_lamp_command_illuminates_snapshot(tmp_path):
    with serve_station(tmp_path, protocol="ascii"):
        run_trapd("rig", "lamp", "on", cwd=tmp_path, check=True)
        run_trapd("rig", "snapshot", "frame.jpg", cwd=tmp_path, check=True)
        assert read_image(tmp_path / "frame.jpg").mean() > 150
        assert "lamp is on" in run_trapd("rig", "status", cwd=tmp_path, check=True).stdout


def test_program_formats_hold_same_instructions(tmp_path):
    (tmp_path / "trapd.toml").write_text(MINIMAL_CONFIG)
    commented, plain, csv = (
        run_trapd("rig", "program", *options, cwd=tmp_path, check=True).stdout.splitlines()
        for options in ([], ["--format", "plain"], ["--format", "csv"])
    )
    assert "SET M1143" in plain
    assert [line.split() for line in plain] == parse_instructions("\n".join(commented))
    assert [line.split() for line in plain] == [row.split(",")[1:] for row in csv]


def test_move_without_axis_is_usage_error(tmp_path):
    assert run_trapd("rig", "move", cwd=tmp_path).returncode == 2


def test_rig_commands_fail_while_daemon_holds_lock(tmp_path):
    with serve_station(tmp_path) as station, lock_state_directory(tmp_path / "state"):
        for command in (["rig", "home"], ["rig", "lamp", "on"], ["calibrate"]):
            process = run_trapd(*command, cwd=tmp_path)
            assert process.returncode == 1
            assert str(tmp_path / "state") in process.stderr
        with station.runner.lock_machine() as machine:
            assert machine.plc.memory.words[station.config.wiring.host_registers.address] == 0


def test_trial_sweep_counts_plate_and_stores_nothing(tmp_path):
    plate = generate_plate(0, (100, 100))
    with serve_station(tmp_path, plate):
        process = run_trapd("rig", "sweep", "plate.jpg", cwd=tmp_path, check=True)
    assert re.search(rf"^total +{sum(plate.true_counts.values())}$", process.stdout, re.MULTILINE)
    assert process.stderr == ""
    assert read_image(tmp_path / "plate.jpg").shape[1] == plate.image.shape[1]
    assert not list((tmp_path / "state").iterdir())


def test_trial_sweep_warns_of_occlusion(tmp_path):
    plate = generate_plate(0, (60, 45))
    # Dark, textured and 25 mm wide, like a mass of insects that the detector cannot separate.
    texture = np.random.default_rng(0).integers(10, 120, (25, 25, 1), np.uint8)
    image = plate.image.copy()
    image[100:350, 100:350] = texture.repeat(10, axis=0).repeat(10, axis=1)
    with serve_station(tmp_path, SimulatedPlate(image, plate.px_per_mm)):
        process = run_trapd("rig", "sweep", cwd=tmp_path, check=True)
    assert OCCLUDED_FAULT.text in process.stderr
