"""The program and the host on each way in which a real PLC may differ from the assumed one."""

from dataclasses import replace
from datetime import datetime, timezone

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.fake_host import SHORT_AXIS, FakeHost
from support.rigs import FAST_AXIS, build_fast_config, load_release_listing, run_mock_rig
from trapd.acquisition.rig_source import RigClock
from trapd_bridge.devices import Device
from trapd_bridge.errors import RigError
from trapd_bridge.mock import modbus_server
from trapd_bridge.mock.plc import MockPlc
from trapd_bridge.mock.variants import PLC_VARIANTS
from trapd_bridge.modbus import NoResponseError
from trapd_bridge.parameters import build_plc_parameters
from trapd_bridge.registers import PARAMETERS, Action, Flag, Result
from trapd_bridge.rig import Rig

# The variants on which homing is impossible.
FAULTY_VARIANTS = {"wrong-position-register", "position-registers-swapped", "no-pulse-output"}
RTC_TIME = datetime(2027, 6, 8, 22, 9, tzinfo=timezone.utc)


def home_from(host, *start_positions_mm):
    for axis, start_mm in zip(host.machine.axes.values(), start_positions_mm, strict=True):
        axis.motor_mm = start_mm
        axis.carriage_mm = start_mm
    return host.execute_command(Action.HOME)


def get_positions_mm(host):
    return [axis.carriage_mm for axis in host.machine.axes.values()]


def assert_homed_or_stopped(host, result):
    positions_mm = get_positions_mm(host)
    host.run_for(0.3)
    assert not host.machine.hazards
    assert get_positions_mm(host) == pytest.approx(positions_mm, abs=1e-9)
    assert host.has_flag(Flag.HOMED) == (result == Result.DONE)
    if result == Result.DONE:
        assert positions_mm == pytest.approx([0] * len(positions_mm), abs=0.1)
    else:
        assert result - result % 10 in (Result.PULSE_OUTPUT, Result.HOMING_FAILED)


@pytest.mark.parametrize("variant_name", PLC_VARIANTS)
def test_homing_ends_at_zero_or_stops_with_fault(variant_name):
    host = FakeHost(PLC_VARIANTS[variant_name])
    result = home_from(host, 5, 18)
    assert_homed_or_stopped(host, result)
    assert (result != Result.DONE) == (variant_name in FAULTY_VARIANTS)


def check_combined_variants(data):
    names = data.draw(st.lists(st.sampled_from(sorted(PLC_VARIANTS)), min_size=1, max_size=3))
    variants = [PLC_VARIANTS[name] for name in names]
    variant = replace(
        variants[0],
        initial_devices=dict(item for each in variants for item in each.initial_devices.items()),
        relocated_devices=dict(item for each in variants for item in each.relocated_devices.items()),
        has_late_timers=data.draw(st.booleans()),
    )
    axis_tables = st.sampled_from([SHORT_AXIS, FAST_AXIS, SHORT_AXIS | {"pulses_per_mm": 80, "ramp_s": 0.3}])
    axes = {name: data.draw(axis_tables) | {"reversed": data.draw(st.booleans())} for name in "xz"}
    host = FakeHost(variant, axes=axes)
    for _ in range(2):
        result = home_from(host, data.draw(st.floats(-8, 40)), data.draw(st.floats(-8, 40)))
        assert_homed_or_stopped(host, result)
        assert result == Result.DONE or FAULTY_VARIANTS & set(names)


def test_homing_is_safe_on_combined_variants():
    settings(max_examples=8)(given(st.data())(check_combined_variants))()


@pytest.mark.long
def test_homing_is_safe_on_many_combined_variants():
    settings(max_examples=150)(given(st.data())(check_combined_variants))()


@pytest.mark.parametrize(
    ("variant_name", "min_error_mm"),
    [("late-timers", 9), ("busy-relays-never-on", 15), ("inherited-braking-time", 15)],
)
def test_variant_defeats_release_program(variant_name, min_error_mm):
    host = FakeHost()
    host.machine.plc = MockPlc(load_release_listing("station_init"), PLC_VARIANTS[variant_name])
    host.send_parameters()
    host.start_command(Action.HOME)
    host.run_for(5)
    assert abs(host.x_axis.carriage_mm) > min_error_mm


def test_late_timers_do_not_block_homing_after_drive_alarm():
    host = FakeHost(PLC_VARIANTS["late-timers"])
    host.x_axis.alarm = True
    host.run_for(2.5)
    assert home_from(host, 0, 0) == Result.DONE


def test_pause_relay_during_move_stops_rig_with_fault():
    host = FakeHost()
    home_from(host, 0, 0)
    host.start_command(Action.MOVE, x=100)
    host.machine.plc.memory.bits[Device("M", 1334).address] = True
    assert host.wait_for_result() == Result.PULSE_OUTPUT
    assert not host.has_flag(Flag.HOMED)


def test_missing_pulse_output_raises_error_that_names_axis():
    with (
        run_mock_rig(build_fast_config(), PLC_VARIANTS["no-pulse-output"]) as (config, _),
        Rig(config) as rig,
        pytest.raises(RigError, match="for Z ", check=lambda error: error.code == "pulse_output"),
    ):
        rig.home_axes()


@pytest.mark.parametrize(
    "variant_name", ["inherited-clock-mark", "four-digit-year", "short-requests", "inherited-unit-id"]
)
def test_clock_is_valid_only_once_set(variant_name):
    with (
        run_mock_rig(build_fast_config(), PLC_VARIANTS[variant_name]) as (config, runner),
        Rig(config) as rig,
    ):
        assert rig.read_clock() is None
        rig.set_clock(lambda: RTC_TIME)
        rig.poll_status()
        with runner.lock_machine() as machine:
            for powered in (False, True):
                machine.plc.powered = powered
                machine.run_scan()
        assert 0 <= (rig.read_clock() - RTC_TIME).total_seconds() < 60


def test_faulty_clock_is_ignored():
    with run_mock_rig(build_fast_config(), PLC_VARIANTS["clock-fault"]) as (config, _), Rig(config) as rig:
        rig.set_clock(lambda: RTC_TIME)
        assert rig.read_clock() is None
        assert len(rig.list_warnings()) == 1


@pytest.mark.parametrize(("variant_name", "is_low"), [("default", False), ("low-battery", True)])
def test_low_battery_is_reported(variant_name, is_low):
    with run_mock_rig(build_fast_config(), PLC_VARIANTS[variant_name]) as (config, _), Rig(config) as rig:
        clock = RigClock(rig)
        clock.read_time()
        assert clock.is_battery_low == is_low
        assert len(rig.list_warnings()) == int(is_low)


@pytest.mark.parametrize(("protocol", "port_name"), [("rtu", "com1"), ("ascii", "com2")])
def test_plc_responds_only_in_format_that_its_program_sets(protocol, port_name):
    rig_config = build_fast_config(protocol, baud=57600, station=9, reply_timeout_s=0.2)
    with run_mock_rig(rig_config) as (config, runner):
        runner.port_name = port_name
        with Rig(config) as rig:
            assert not rig.is_homed
        other_baud_config = config.model_copy(update={"plc": config.plc.model_copy(update={"baud": 38400})})
        with Rig(other_baud_config) as rig, pytest.raises(NoResponseError):
            rig.poll_status()


def test_restart_between_parameter_writes_leaves_no_partial_parameters(monkeypatch):
    handle_request = modbus_server.handle_request
    config = build_fast_config()
    first_address = (config.wiring.host_registers + PARAMETERS.offset).address
    span = slice(first_address, first_address + PARAMETERS.size)
    restart_addresses = [first_address]

    def clear_registers_once(memory, pdu, *arguments):
        if int.from_bytes(pdu[1:3], "big") in restart_addresses:
            restart_addresses.clear()
            memory.words[span] = [0] * PARAMETERS.size
        return handle_request(memory, pdu, *arguments)

    monkeypatch.setattr(modbus_server, "handle_request", clear_registers_once)
    with run_mock_rig(config) as (config, runner), Rig(config) as rig:
        rig.poll_status()
    with runner.lock_machine() as machine:
        assert machine.plc.memory.words[span] == PARAMETERS.pack_values(build_plc_parameters(config))
    assert not restart_addresses
