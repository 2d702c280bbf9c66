"""The hardware-in-the-loop suite: on the mock PLC over each protocol, or with --rig-config on a real one."""

import time
from contextlib import closing

import pytest

from support.rigs import PROTOCOLS, build_fast_config, run_mock_rig
from trapd.config.loader import load_config
from trapd.utils.filesystem import lock_state_directory
from trapd_bridge.errors import RigError
from trapd_bridge.registers import COMMAND, MAX_SEQUENCE_NUMBER, Action, Flag, Result
from trapd_bridge.rig import Rig
from trapd_bridge.session import Session, increment_sequence_number


def pytest_generate_tests(metafunc):
    connections = ["real"] if metafunc.config.getoption("--rig-config") else PROTOCOLS
    metafunc.parametrize("config", connections, indirect=True, scope="module")


@pytest.fixture(scope="module")
def config(request):
    if request.param == "real":
        station_config = load_config(request.config.getoption("--rig-config"))
        with lock_state_directory(station_config.station.state_dir):
            yield station_config.build_rig_config()
    else:
        with run_mock_rig(build_fast_config(request.param, heartbeat_timeout_s=1)) as (rig_config, _):
            yield rig_config


@pytest.fixture
def rig(config):
    with Rig(config) as rig:
        rig.home_axes()
        yield rig


@pytest.fixture
def session(config):
    """A session with a homed rig, for commands that `Rig` would never send."""
    with Rig(config) as rig:
        rig.home_axes()
    with closing(Session(config)) as session:
        yield session


def send_command(session, action, sequence_number=None, **values):
    sequence_number = sequence_number or increment_sequence_number(session.poll_status().accepted_sequence)
    session.write_values(COMMAND, {"sequence": sequence_number, "action": action} | values)


def send_move(session, axis, target_mm):
    send_command(session, Action.MOVE, **{f"target_{axis.channel}": axis.convert_to_pulses(target_mm)})


def test_move_ends_at_target(rig, config):
    assert set(rig.poll_status().position_mm.values()) == {0}
    for fraction in (0.5, 0.25, 0.25, 0):
        target_mm = {axis_name: fraction * axis.travel_mm for axis_name, axis in config.axes.enabled.items()}
        rig.move_to(target_mm)
        assert rig.poll_status().position_mm == pytest.approx(target_mm, abs=0.06)


def test_dwell_lasts_at_least_dwell_time(rig, config):
    started_s = time.monotonic()
    rig.move_to({"x": 20})
    rig.wait_for_dwell(0.7)
    assert time.monotonic() - started_s >= 20 / config.axes.x.speed_mm_s + 0.7


@pytest.mark.parametrize("x_mm", [-1, 5001, float("nan")])
def test_host_rejects_target_beyond_travel(config, x_mm):
    with Rig(config) as rig, pytest.raises(RigError, match=r"\[axes\.x\] travel_mm") as raised:
        rig.move_to({"x": x_mm})
    assert raised.value.code == "out_of_range"


def test_plc_rejects_target_beyond_travel(session, config):
    axis = config.axes.x
    send_move(session, axis, axis.travel_mm + 1)
    status = session.poll_status()
    assert status.result == Result.OUT_OF_RANGE + axis.channel
    assert status.position_mm["x"] == 0


def test_stop_during_move_unhomes_rig(session, config):
    send_move(session, config.axes.x, 0.9 * config.axes.x.travel_mm)
    send_command(session, Action.STOP)
    session.close()
    with Rig(config) as rig, pytest.raises(RigError) as raised:
        rig.move_to({"x": 1})
    assert raised.value.code == "not_homed"


def test_new_host_ignores_previous_done_when_sequence_number_wraps(session, config):
    session.poll_status()
    send_command(session, Action.STOP, MAX_SEQUENCE_NUMBER)
    assert session.poll_status().result == Result.DONE
    session.close()
    with Rig(config) as rig:
        rig.move_to({"x": 30})
        status = rig.poll_status()
    assert status.accepted_sequence == 1
    assert status.position_mm["x"] == pytest.approx(30, abs=0.06)


def test_lamp_stays_on_across_host_restart(config):
    if not config.lamp.controlled:
        pytest.skip("[lamp] controlled is false")
    with Rig(config) as rig:
        rig.warm_up_lamp()
    with Rig(config) as rig:
        assert Flag.LAMP_WARM in rig.poll_status().flags
        assert Flag.LAMP_ON not in rig.switch_lamp(False).flags
