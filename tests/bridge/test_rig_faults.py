"""`Rig` and its session, under faults that can be injected only into the mock PLC."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import datetime
from threading import Event, Timer

import pytest

from support.rigs import FAST_AXIS, PROTOCOLS, build_fast_config, get_true_position, run_mock_rig
from trapd_bridge.config import WiringConfig
from trapd_bridge.devices import PULSE_CHANNELS, Device
from trapd_bridge.errors import RigError, ShutdownRequested
from trapd_bridge.mock import modbus_server
from trapd_bridge.mock.memory import Memory
from trapd_bridge.mock.plc import MockPlc
from trapd_bridge.modbus import FunctionCode, ModbusError
from trapd_bridge.registers import PARAMETERS
from trapd_bridge.rig import Rig

FOREIGN_PROGRAM = "LD X0\nOUT Y7\nEND"


def raises_rig_error(code):
    return pytest.raises(RigError, check=lambda error: error.code == code)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_status_is_fresh_despite_late_lost_and_corrupt_responses(protocol):
    with (
        run_mock_rig(build_fast_config(protocol, reply_timeout_s=0.05)) as (config, runner),
        Rig(config) as rig,
    ):
        runner.late_reply_probability = 0.2
        runner.lost_reply_probability = 0.05
        runner.corrupt_reply_probability = 0.05
        pulse_count = 0
        status_count = 0
        while status_count < 12:
            pulse_count += 1
            with runner.lock_machine() as machine:
                machine.plc.memory.write(PULSE_CHANNELS[0].position.address, pulse_count, 2)
            with suppress(RigError):
                assert config.axes.x.convert_to_pulses(rig.poll_status().position_mm["x"]) == pulse_count
                status_count += 1


def test_replayed_status_is_rejected(monkeypatch):
    handle_request = modbus_server.handle_request
    responses = []

    def replay_previous_status(memory, pdu, *_):
        if pdu[0] != FunctionCode.READ_HOLDING_REGISTERS:
            return handle_request(memory, pdu)
        responses.append(handle_request(memory, pdu))
        return responses[-2]

    with (
        run_mock_rig(build_fast_config("ascii", reply_timeout_s=0.2)) as (config, runner),
        Rig(config) as rig,
    ):
        rig.poll_status()
        with runner.lock_machine() as machine:
            responses.append(handle_request(machine.plc.memory, bytes.fromhex("03 106E 000E")))
        monkeypatch.setattr(modbus_server, "handle_request", replay_previous_status)
        with pytest.raises(ModbusError, match="stale"):
            rig.poll_status()


def test_plc_in_stop_is_detected_although_result_register_is_done():
    with run_mock_rig(build_fast_config()) as (config, runner), Rig(config) as rig:
        rig.home_axes()
        with runner.lock_machine() as machine:
            machine.plc.switched_to_run = False
        with raises_rig_error("plc_stopped"):
            rig.move_to({"x": 0})


def test_restarted_plc_must_be_homed_before_move():
    with run_mock_rig(build_fast_config()) as (config, runner), Rig(config) as rig:
        rig.home_axes()
        rig.move_to({"x": 40})
        for powered in (False, True):
            with runner.lock_machine() as machine:
                machine.plc.powered = powered
                machine.run_scan()
        with pytest.raises(RigError) as raised:
            rig.move_to({"x": 50})
        # The code depends on whether the command or a status poll reaches the restarted PLC first.
        assert raised.value.code in ("no_settings", "not_homed")
        assert get_true_position(runner)["x"] == pytest.approx(40, abs=0.2)
        rig.home_axes()
        rig.move_to({"x": 50})
        assert get_true_position(runner)["x"] == pytest.approx(50, abs=0.2)


def test_foreign_program_is_never_written_to():
    with run_mock_rig(build_fast_config()) as (config, runner), Rig(config) as rig:
        with runner.lock_machine() as machine:
            machine.plc = MockPlc(FOREIGN_PROGRAM)
        with raises_rig_error("plc_program"):
            rig.home_axes()
    assert machine.plc.memory.words == Memory().words


def test_program_replaced_during_stop_is_never_written_to():
    with run_mock_rig(build_fast_config()) as (config, runner), Rig(config) as rig:
        rig.poll_status()
        with runner.lock_machine() as machine:
            machine.plc.switched_to_run = False
        with raises_rig_error("plc_stopped"):
            rig.poll_status()
        with runner.lock_machine() as machine:
            machine.plc = MockPlc(FOREIGN_PROGRAM)
        with raises_rig_error("plc_program"):
            rig.poll_status()
    assert machine.plc.memory.words == Memory().words


def test_program_for_other_wiring_is_rejected():
    with run_mock_rig(build_fast_config()) as (config, _):
        rewired_config = config.model_copy(
            update={"wiring": WiringConfig.model_validate({"lamp_output": "Y12"})}
        )
        with Rig(rewired_config) as rig, raises_rig_error("plc_program"):
            rig.poll_status()


def test_second_host_is_rejected_while_first_sends_heartbeats():
    wake_event = Event()
    with (
        run_mock_rig(build_fast_config()) as (config, _),
        Rig(config) as first_rig,
        Rig(config) as second_rig,
        ThreadPoolExecutor() as executor,
    ):
        first_rig.poll_status()
        wait_result = executor.submit(first_rig.wait, 20, wake_event)
        with raises_rig_error("rig_in_use"):
            second_rig.home_axes()
        wake_event.set()
        assert wait_result.result() is True


def test_wait_ignores_rig_error_and_calls_on_tick():
    tick_times_s = []
    with (
        run_mock_rig(build_fast_config()) as (config, runner),
        Rig(config, on_tick=lambda: tick_times_s.append(time.monotonic())) as rig,
    ):
        with runner.lock_machine() as machine:
            machine.plc.switched_to_run = False
        assert rig.wait(1) is False
    assert len(tick_times_s) >= 2


def test_move_timeout_stops_motion():
    with run_mock_rig(build_fast_config()) as (config, runner), Rig(config) as rig:
        rig.home_axes()
        speed_register = config.wiring.host_registers + PARAMETERS.offsets["speed_0"]
        with runner.lock_machine() as machine:
            machine.plc.memory.write(speed_register.address, 200, 2)
        with raises_rig_error("move_timeout") as raised:
            rig.move_to({"x": 100})
        assert "0.3 s" in raised.value.cause
        assert not rig.is_homed


def test_stop_event_aborts_move():
    slow_axes = {"x": FAST_AXIS | {"speed_mm_s": 20}, "z": FAST_AXIS}
    stop_event = Event()
    with run_mock_rig(build_fast_config(axes=slow_axes)) as (config, runner):
        with Rig(config, stop_event) as rig:
            rig.home_axes()
            Timer(0.3, stop_event.set).start()
            with pytest.raises(ShutdownRequested):
                rig.move_to({"x": 200})
        with runner.lock_machine() as machine:
            machine.run_for(5)
            assert 0 < machine.axes["x"].carriage_mm < 30


def test_startup_verifies_program_and_sends_no_redundant_request(monkeypatch):
    handle_request = modbus_server.handle_request
    requested_addresses = []

    def record_request(memory, pdu, *_):
        requested_addresses.append(int.from_bytes(pdu[1:3], "big"))
        return handle_request(memory, pdu)

    monkeypatch.setattr(modbus_server, "handle_request", record_request)
    # This keeps a status recent, however heavily the machine is loaded.
    monkeypatch.setattr("trapd_bridge.rig.HEARTBEAT_INTERVAL_S", 60)
    with run_mock_rig(build_fast_config(reply_timeout_s=10)) as (config, _), Rig(config) as rig:
        rig.read_clock()
        rig.set_clock(datetime.now)
        rig.switch_lamp(True)
    expected_devices = "M1000 D110 D178 D162 D146 D130 D130 D146 D162 D178 D100 D110 D190 D101 D100 D110"
    assert requested_addresses == [Device.parse(name).address for name in expected_devices.split()]
