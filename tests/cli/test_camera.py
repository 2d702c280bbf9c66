import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from tempfile import mkdtemp

import numpy as np
import pytest

from support.cli_station import serve_station
from support.fixed_station import SMALL_PLATE, serve_fixed_station
from support.stations import PLATE, build_station_config, read_outbox_messages, run_single_sweep, run_trapd
from trapd.config.loader import load_config, update_config
from trapd.core.geometry import Geometry
from trapd.errors import TrapdError
from trapd.sim.camera import Optics
from trapd.sim.station import simulate_station
from trapd.sim.synthetic_plate import SimulatedPlate
from trapd.vision.image_io import read_image, write_image

MISALIGNED_GEOMETRY = Geometry(782, 576, 11, rotation_deg=3, mirrored=True)
BACKLASH_MM = 0.3


def test_calibrate_finds_focus_scale_rotation_and_mirroring(tmp_path):
    y_axis = build_station_config(tmp_path).axes.y.model_dump() | {"motorised": True}
    optics = Optics(MISALIGNED_GEOMETRY, focus_mm=12.3)
    with serve_station(tmp_path, optics=optics, backlash_mm=BACKLASH_MM, axes={"y": y_axis}):
        run_trapd("calibrate", cwd=tmp_path, check=True)
    config = load_config(tmp_path / "trapd.toml")
    assert config.camera.px_per_mm == pytest.approx(11, rel=0.005)
    assert config.camera.rotation_deg == pytest.approx(3, abs=0.2)
    assert config.camera.mirrored
    assert config.camera.focus_mm == pytest.approx(12.3, abs=0.6)
    overlap_mm = MISALIGNED_GEOMETRY.compute_margin_mm((config.sweep.step_x_mm, config.sweep.step_z_mm))
    assert 7 <= overlap_mm.min() < 8


def test_calibrate_on_empty_plate_fails_and_keeps_config(tmp_path):
    with serve_station(tmp_path, replace(PLATE, image=np.full_like(PLATE.image, 180))):
        original_config = (tmp_path / "trapd.toml").read_text()
        process = run_trapd("calibrate", cwd=tmp_path)
    assert process.returncode == 1
    assert "printed page" in process.stderr
    assert (tmp_path / "trapd.toml").read_text() == original_config


def test_calibrated_misaligned_rig_counts_synthetic_plate_exactly(tmp_path):
    with serve_station(tmp_path, PLATE, Optics(MISALIGNED_GEOMETRY), BACKLASH_MM):
        run_trapd("calibrate", cwd=tmp_path, check=True)
        run_trapd("run", "--once", cwd=tmp_path, check=True)
    (sweep,) = read_outbox_messages(tmp_path / "state")
    assert sweep["complete"]
    assert sum(sweep["counts"].values()) == sum(PLATE.true_counts.values())


@pytest.mark.long
@pytest.mark.timeout(600)
def test_calibrated_misaligned_rig_counts_like_ideal_rig(tmp_path, data_directory):
    """Uses every plate at three offsets, because an offset of a few pixels changes the total by 0.7%."""
    images = [read_image(path) for path in sorted((data_directory / "mixed-plates/val").glob("*.jpg"))]
    plates = [
        SimulatedPlate(np.roll(image, offset, (0, 1)), 11.8) for offset in (0, 13, 26) for image in images
    ]
    optics = Optics(MISALIGNED_GEOMETRY)
    with serve_station(tmp_path, plates[6], optics, BACKLASH_MM):
        run_trapd("calibrate", cwd=tmp_path, check=True)
    calibrated_tables = load_config(tmp_path / "trapd.toml").model_dump(include={"camera", "sweep"})

    def count_planthoppers(plate, optics=None, backlash_mm=0, **overrides):
        config = build_station_config(Path(mkdtemp(dir=tmp_path)), plate, **overrides)
        with simulate_station(plate, config, optics, backlash_mm) as station:
            (sweep,) = run_single_sweep(station.config)
        assert sweep.message.complete
        return sweep.message.groups["planthopper"]

    with ThreadPoolExecutor(3) as executor:
        ideal_counts = list(executor.map(count_planthoppers, plates))
        misaligned_counts = list(
            executor.map(
                lambda plate: count_planthoppers(plate, optics, BACKLASH_MM, **calibrated_tables), plates
            )
        )
    print(f"Planthoppers per plate: ideal rig {ideal_counts}, misaligned rig {misaligned_counts}")
    assert sum(misaligned_counts) == pytest.approx(sum(ideal_counts), rel=0.01)


def test_calibrate_measures_card_under_fixed_camera_and_adopts_frame_size(tmp_path):
    image = SMALL_PLATE.image.copy()
    image[200:400, 100:700] = 40
    with serve_fixed_station(tmp_path, SimulatedPlate(image, 10)) as station:
        update_config(
            tmp_path / "trapd.toml", {"camera": {"px_per_mm": 4, "width_px": 782, "height_px": 576}}
        )
        run_trapd("calibrate", "--length-mm", 60, cwd=tmp_path, check=True)
    camera = load_config(tmp_path / "trapd.toml").camera
    assert camera.px_per_mm == pytest.approx(10, rel=0.005)
    assert (camera.width_px, camera.height_px) == (800, 600)
    assert read_image(tmp_path / "state/calibration.marked.jpg").shape == image.shape
    assert not station.mount.lamp_path.exists()


def test_new_directory_station_needs_calibration_from_two_points(tmp_path):
    write_image(tmp_path / "uploads/20260608220900.jpg", SMALL_PLATE.image)
    run_trapd("init", "--station", "directory", "--source", "uploads", cwd=tmp_path, check=True)
    with pytest.raises(TrapdError, match="trapd calibrate"):
        load_config(tmp_path / "trapd.toml")
    options = ["--length-mm", 40, "--from", "100,100", "--to", "400\N{FULLWIDTH COMMA}500"]
    run_trapd("calibrate", "uploads/20260608220900.jpg", *options, cwd=tmp_path, check=True)
    config = load_config(tmp_path / "trapd.toml")
    assert config.camera.px_per_mm == 12.5
    assert not config.has_windows


def test_trial_sweep_counts_under_fixed_camera(tmp_path):
    with serve_fixed_station(tmp_path):
        process = run_trapd("rig", "sweep", "plate.jpg", cwd=tmp_path, check=True)
    assert re.search(rf"total\W+{sum(SMALL_PLATE.true_counts.values())}\b", process.stdout)
    assert read_image(tmp_path / "plate.jpg").size > 0
