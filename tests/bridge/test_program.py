"""The PLC program, scan by scan in simulated time, at a real rig's speeds."""

from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.fake_host import SHORT_AXIS, FakeHost
from trapd_bridge.config import RigConfig
from trapd_bridge.program import generate_instruction_list
from trapd_bridge.registers import COMMAND, LAMP, Action, Flag, Result


@pytest.fixture
def host():
    host = FakeHost()
    yield host
    assert not host.machine.hazards


@pytest.fixture
def homed_host(host):
    assert host.execute_command(Action.HOME) == Result.DONE
    return host


@pytest.fixture
def moving_host(homed_host):
    homed_host.start_command(Action.MOVE, x=100)
    homed_host.run_for(0.5)
    assert 10 < homed_host.x_axis.carriage_mm < 40
    return homed_host


@pytest.fixture
def warm_lamp_host(host):
    host.write_values(LAMP, lamp_request=1)
    host.run_for(2.8)
    assert host.has_flag(Flag.LAMP_ON)
    assert not host.has_flag(Flag.LAMP_WARM)
    host.run_for(0.4)
    assert host.has_flag(Flag.LAMP_WARM)
    return host


def test_shipped_listing_matches_program_for_default_wiring():
    shipped_path = Path(__file__).parents[2] / "firmware_bridge/trapd_rig.il"
    default_config = RigConfig.model_validate({"plc": {"address": "none"}})
    assert shipped_path.read_text() == generate_instruction_list(default_config), "run `make plc-program`"


@pytest.mark.parametrize("start_mm", [-8, -3, 0, 55, 104])
def test_homing_ends_at_zero_from_any_position(host, start_mm):
    host.x_axis.motor_mm = start_mm
    host.x_axis.carriage_mm = start_mm
    assert host.execute_command(Action.HOME) == Result.DONE
    assert host.read_status("reported_position_0") == 0
    assert host.x_axis.carriage_mm == pytest.approx(0, abs=0.05)


def test_program_supports_other_devices_channels_and_directions():
    host = FakeHost(
        wiring={
            "host_registers": "D5000",
            "work_registers": "D0",
            "relays": "M100",
            "emergency_clear": "X27",
        },
        axes={
            "x": SHORT_AXIS | {"channel": 2, "reversed": True, "pulses_per_mm": 333.3},
            "z": SHORT_AXIS | {"channel": 0},
            "y": {"channel": 1, "motorised": True},
        },
    )
    assert host.execute_command(Action.HOME) == Result.DONE
    assert host.execute_command(Action.MOVE, x=30, z=60, y=10) == Result.DONE
    assert [axis.carriage_mm for axis in host.machine.axes.values()] == pytest.approx([30, 60, 10], abs=0.05)


def test_move_before_homing_is_rejected(host):
    start_mm = host.x_axis.carriage_mm
    assert host.execute_command(Action.MOVE, x=10) == Result.NOT_HOMED
    assert host.x_axis.carriage_mm == start_mm


@pytest.mark.parametrize("z_mm", [-0.01, 100.01])
def test_target_beyond_travel_moves_no_axis(homed_host, z_mm):
    assert homed_host.execute_command(Action.MOVE, x=50, z=z_mm) == Result.OUT_OF_RANGE + 1
    assert homed_host.x_axis.carriage_mm == pytest.approx(0, abs=0.05)
    assert homed_host.has_flag(Flag.HOMED)


def test_repeated_sequence_number_starts_no_command(moving_host):
    sequence_number = moving_host.read_status("accepted_sequence")
    moving_host.write_values(COMMAND, sequence=sequence_number, action=Action.MOVE, target_0=5000)
    assert moving_host.wait_for_result() == Result.DONE
    assert moving_host.x_axis.carriage_mm == pytest.approx(100, abs=0.05)


def test_heartbeat_timeout_stops_move_permanently():
    host = FakeHost(axes={"x": {}, "z": SHORT_AXIS})
    host.execute_command(Action.HOME)
    host.start_command(Action.MOVE, x=400)
    host.machine.run_for(2.3)
    stopped_mm = host.x_axis.carriage_mm
    assert stopped_mm < 110
    host.run_for(2)
    assert host.x_axis.carriage_mm == stopped_mm
    assert host.read_status("result") == Result.NO_HEARTBEAT


@pytest.mark.parametrize(
    ("target", "attribute", "expected_result"),
    [
        ("machine", "maintenance", Result.MAINTENANCE),
        ("machine", "emergency_pressed", Result.EMERGENCY_STOP),
        ("x_axis", "far_wire_cut", Result.LIMIT_SWITCH),
        ("x_axis", "home_wire_cut", Result.LIMIT_SWITCH),
        ("x_axis", "jammed", Result.SERVO_ALARM),
    ],
)
def test_fault_stops_move_and_unhomes_rig(moving_host, target, attribute, expected_result):
    setattr(getattr(moving_host, target), attribute, True)
    assert moving_host.wait_for_result() == expected_result
    assert moving_host.x_axis.carriage_mm < 45
    assert not moving_host.has_flag(Flag.HOMED)
    assert moving_host.execute_command(Action.HOME) > Result.NO_SETTINGS


def test_jam_below_drive_alarm_threshold_reports_stall(homed_host):
    homed_host.x_axis.jammed = True
    assert homed_host.execute_command(Action.MOVE, x=2) == Result.STALLED


def test_homing_clears_drive_alarm(homed_host):
    homed_host.x_axis.alarm = True
    assert homed_host.execute_command(Action.HOME) == Result.DONE


def test_home_switch_glitch_fails_homing(homed_host):
    homed_host.execute_command(Action.MOVE, x=90)
    homed_host.start_command(Action.HOME)
    homed_host.run_for(1)
    homed_host.pulse_input(homed_host.x_axis, "home_wire_cut", 0.2)
    assert homed_host.wait_for_result() == Result.HOMING_FAILED


def test_homing_in_wrong_direction_stops_at_far_switch(host):
    host.x_axis.config = host.x_axis.config.model_copy(update={"reversed": True})
    assert host.execute_command(Action.HOME) == Result.LIMIT_SWITCH


def test_emergency_stop_stays_latched_through_power_cut_until_reset(moving_host):
    moving_host.machine.emergency_pressed = True
    moving_host.press_reset()
    moving_host.machine.emergency_pressed = False
    moving_host.cycle_power()
    moving_host.send_parameters()
    assert moving_host.execute_command(Action.HOME) == Result.EMERGENCY_STOP
    moving_host.press_reset()
    assert moving_host.execute_command(Action.HOME) == Result.DONE


def test_stuck_reset_button_does_not_clear_emergency_stop(homed_host):
    homed_host.machine.reset_pressed = True
    homed_host.pulse_input(homed_host.machine, "emergency_pressed", 0.2)
    homed_host.cycle_power()
    homed_host.send_parameters()
    assert homed_host.execute_command(Action.HOME) == Result.EMERGENCY_STOP


def test_command_written_in_stop_is_discarded(homed_host):
    homed_host.machine.plc.switched_to_run = False
    homed_host.start_command(Action.MOVE, x=50)
    homed_host.machine.plc.switched_to_run = True
    homed_host.send_parameters()
    homed_host.run_for(1)
    assert homed_host.read_status("accepted_sequence") == 0
    assert not homed_host.has_flag(Flag.HOMED)
    assert homed_host.x_axis.carriage_mm == pytest.approx(0, abs=0.05)


def test_lamp_stays_on_through_host_restart(warm_lamp_host):
    warm_lamp_host.machine.run_for(7.5)
    warm_lamp_host.send_parameters()
    assert warm_lamp_host.has_flag(Flag.LAMP_WARM)


def test_lamp_stays_off_after_heartbeat_timeout(warm_lamp_host):
    warm_lamp_host.machine.run_for(8.5)
    warm_lamp_host.run_for(7)
    assert not warm_lamp_host.has_flag(Flag.LAMP_ON)


@pytest.mark.parametrize("cause", ["command", "rain", "power cut"])
def test_hot_lamp_cools_down_before_turning_on(warm_lamp_host, cause):
    host = warm_lamp_host
    host.machine.raining = cause == "rain"
    host.run_for(0.5)
    if cause == "command":
        host.write_values(LAMP, lamp_request=0)
    if cause == "power cut":
        host.cycle_power()
    host.send_parameters()
    host.machine.raining = False
    host.write_values(LAMP, lamp_request=1)
    host.run_for(5)
    assert not host.has_flag(Flag.LAMP_ON)
    host.run_for(1.2)
    assert host.has_flag(Flag.LAMP_ON)


def test_rain_input_is_debounced(warm_lamp_host):
    warm_lamp_host.pulse_input(warm_lamp_host.machine, "raining", 0.1)
    assert warm_lamp_host.has_flag(Flag.LAMP_WARM)


def test_rain_input_is_ignored_without_rain_sensor():
    host = FakeHost(lamp={})
    host.machine.raining = True
    host.write_values(LAMP, lamp_request=1)
    host.run_for(1)
    assert host.has_flag(Flag.LAMP_ON)


EVENTS = st.one_of(
    st.tuples(st.just("move"), st.floats(-20, 130)),
    st.tuples(st.sampled_from(["home", "home", "reset", "power", "lamp"]), st.booleans()),
    st.tuples(st.sampled_from(["emergency_pressed", "maintenance", "raining", "jammed"]), st.booleans()),
)


def apply_event(host, event, value):
    match event:
        case "move":
            host.start_command(Action.MOVE, x=value)
        case "home":
            host.start_command(Action.HOME)
        case "reset":
            host.press_reset()
        case "power":
            host.cycle_power()
            host.send_parameters()
        case "lamp":
            host.write_values(LAMP, lamp_request=value)
        case "jammed":
            host.x_axis.jammed = value
        case _:
            setattr(host.machine, event, value)


@settings(max_examples=25)
@given(st.lists(st.tuples(EVENTS, st.floats(0.1, 2.5)), min_size=4, max_size=10))
def test_any_event_sequence_is_safe_and_keeps_position_accurate(events):
    host = FakeHost()
    host.execute_command(Action.HOME)
    for (event, value), delay_s in events:
        apply_event(host, event, value)
        host.run_for(delay_s)
        assert not host.machine.hazards
        if host.has_flag(Flag.HOMED) and host.read_status("still_time"):
            reported_mm = host.config.axes.x.convert_to_mm(host.read_status("reported_position_0"))
            assert host.x_axis.carriage_mm == pytest.approx(reported_mm, abs=0.1)
