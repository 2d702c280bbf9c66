import time
from contextlib import closing

import pytest

from support.rigs import build_fast_config, replace_address, run_mock_rig
from trapd_bridge.devices import RUNNING
from trapd_bridge.mock import modbus_server
from trapd_bridge.mock.machine import Machine
from trapd_bridge.mock.runner import MachineRunner, serve_on_socket
from trapd_bridge.modbus import ModbusError
from trapd_bridge.modbus_client import ModbusClient
from trapd_bridge.rig import Rig


def test_client_communicates_in_factory_serial_format():
    config = build_fast_config("ascii", baud=9600, serial_format="auto")
    assert config.plc.character_format == (7, "E", 1)
    # A pty does not support 7E1, but pyserial's socket:// ports accept it.
    with (
        serve_on_socket(MachineRunner(Machine(config))) as address,
        Rig(replace_address(config, f"socket://{address}")) as rig,
    ):
        assert not rig.is_homed


def test_response_timeout_ignores_wall_clock_step(monkeypatch):
    with run_mock_rig(build_fast_config("ascii", reply_timeout_s=0.05)) as (config, runner):
        runner.lost_reply_probability = 1
        started_s = time.monotonic()

        def get_stepped_time():
            now_s = time.monotonic()
            return now_s - 20 if now_s > started_s + 0.03 else now_s

        with closing(ModbusClient(config.plc)) as client, monkeypatch.context() as patch:
            patch.setattr(time, "time", get_stepped_time)
            with pytest.raises(ModbusError, match="serial_format"):
                client.read_bit(RUNNING)
        assert time.monotonic() - started_s < 10


def test_response_without_bits_raises_modbus_error(monkeypatch):
    monkeypatch.setattr(modbus_server, "handle_request", lambda *_: bytes.fromhex("02 00"))
    with (
        run_mock_rig(build_fast_config(reply_timeout_s=0.1)) as (config, _),
        closing(ModbusClient(config.plc)) as client,
        pytest.raises(ModbusError),
    ):
        client.read_bit(RUNNING)
