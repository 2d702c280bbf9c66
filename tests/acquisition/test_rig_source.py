import math
from dataclasses import replace
from unittest.mock import create_autospec

import numpy as np
import pytest

from support.stations import PLATE, build_station_config
from trapd.acquisition.calibration import estimate_translation_px
from trapd.acquisition.rig_source import RigSource
from trapd.acquisition.source import SHUTDOWN_FAULT, AcquisitionError, LampUsage
from trapd.core.faults import FaultCode
from trapd.sim.camera import Optics, SimulatedCamera
from trapd.sim.station import simulate_station
from trapd_bridge.errors import RigError, ShutdownRequested
from trapd_bridge.rig import Rig


def build_source(rig, config):
    return RigSource(rig, config.build_rig_config(), config.camera, config.sweep, config.build_sweep_plan())


def run_failing_sweep(source):
    with pytest.raises(AcquisitionError) as raised:
        list(source.acquire_frames())
    return raised.value.fault


@pytest.fixture
def mock_rig():
    rig = create_autospec(Rig, instance=True)
    rig.last_maintenance_s = -math.inf
    return rig


def test_dwell_ends_early_only_once_image_is_steady(tmp_path):
    plate = replace(PLATE, image=PLATE.image[:500, :700])
    config = build_station_config(tmp_path, plate, sweep={"dwell_s": 60, "end_dwell_when_steady": True})
    optics = Optics(config.camera.geometry, swing_mm=2, swing_decay_s=0.5)
    with simulate_station(plate, config, optics) as station, Rig(station.config.build_rig_config()) as rig:
        (frame,) = build_source(rig, station.config).acquire_frames()
        with station.runner.lock_machine() as machine:
            stationary_s = machine.time_s - machine.last_moved_s
        rigid_camera = SimulatedCamera(plate, Optics(config.camera.geometry), station.runner, seed=0)
        image_at_rest = rigid_camera.render_image()
    assert 1 < stationary_s < 30
    assert np.abs(estimate_translation_px(image_at_rest, frame.image)).max() < 1.5


def test_jam_gets_three_retries_and_then_one_attempt_per_sweep(tmp_path, mock_rig):
    mock_rig.home_axes.side_effect = RigError("stalled", "X has stalled.", "Clear the axis.")
    source = build_source(mock_rig, build_station_config(tmp_path))
    assert run_failing_sweep(source).code == FaultCode.STALLED
    assert mock_rig.home_axes.call_count == 4
    run_failing_sweep(source)
    assert mock_rig.home_axes.call_count == 5


def test_shutdown_stops_motion_and_ends_sweep(tmp_path, mock_rig):
    mock_rig.home_axes.side_effect = ShutdownRequested
    assert run_failing_sweep(build_source(mock_rig, build_station_config(tmp_path))) == SHUTDOWN_FAULT
    mock_rig.stop_motion.assert_called_once()


def test_source_has_no_lamp_unless_plc_controls_it(tmp_path, mock_rig):
    assert build_source(mock_rig, build_station_config(tmp_path, lamp={"controlled": False})).lamp is None


@pytest.mark.parametrize(("has_rain_sensor", "expected_rain_s"), [(True, 5), (False, None)])
def test_lamp_usage_is_reported_once(tmp_path, mock_rig, has_rain_sensor, expected_rain_s):
    mock_rig.lamp_on_s = 60
    mock_rig.rain_s = 5
    lamp = build_source(mock_rig, build_station_config(tmp_path, lamp={"rain_sensor": has_rain_sensor})).lamp
    assert lamp.consume_usage() == LampUsage(60, expected_rain_s)
    assert lamp.consume_usage().lamp_s == 0
