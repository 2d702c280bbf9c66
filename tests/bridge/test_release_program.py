"""Compatibility with PLCs that hold the program of release 0.1.0."""

import json
from contextlib import closing, nullcontext
from pathlib import Path

import pytest
import tomlkit

from support.rigs import (
    build_fast_config,
    get_true_position,
    load_release_listing,
    replace_address,
    run_mock_rig,
)
from trapd_bridge.config import RigConfig
from trapd_bridge.devices import RUNNING
from trapd_bridge.mock.machine import Machine
from trapd_bridge.mock.plc import MockPlc
from trapd_bridge.mock.runner import MachineRunner, serve_on_socket
from trapd_bridge.modbus import NoResponseError
from trapd_bridge.modbus_client import ModbusClient
from trapd_bridge.parameters import build_plc_parameters
from trapd_bridge.registers import PARAMETERS
from trapd_bridge.rig import Rig

FIXTURES = Path(__file__).parents[1] / "fixtures/release_0_1_0"
pytestmark = pytest.mark.parametrize("config_name", ["station_init", "station_full"])


def load_rig_config(config_name):
    tables = tomlkit.parse((FIXTURES / f"configs/{config_name}.toml").read_text()).unwrap()
    return RigConfig.model_validate({name: tables[name] for name in RigConfig.model_fields})


def test_parameter_words_equal_release_words(config_name):
    """They include the geometry id, a change of which would unhome the rig."""
    expected_words = json.loads((FIXTURES / f"plc_programs/{config_name}_parameters.json").read_text())
    assert PARAMETERS.pack_values(build_plc_parameters(load_rig_config(config_name))) == expected_words


def test_rig_drives_plc_that_runs_release_program(config_name):
    rewired_config = build_fast_config().model_copy(update={"wiring": load_rig_config(config_name).wiring})
    with run_mock_rig(rewired_config) as (config, runner), Rig(config) as rig:
        with runner.lock_machine() as machine:
            machine.plc = MockPlc(load_release_listing(config_name))
        rig.home_axes()
        rig.move_to({"x": 30, "z": 20})
        assert get_true_position(runner) == pytest.approx({"x": 30, "z": 20, "y": 0}, abs=0.2)
        (warning,) = rig.list_warnings()
        assert "trapd rig program" in warning


@pytest.mark.parametrize(("protocol", "is_reachable"), [("ascii", True), ("rtu", False)])
def test_release_program_responds_only_in_factory_format(config_name, protocol, is_reachable):
    config = build_fast_config(
        protocol, baud=9600, serial_format="auto", reply_timeout_s=5 if is_reachable else 0.05
    )
    machine = Machine(config)
    machine.plc = MockPlc(load_release_listing(config_name))
    with (
        serve_on_socket(MachineRunner(machine)) as address,
        closing(ModbusClient(replace_address(config, f"socket://{address}").plc)) as client,
        nullcontext() if is_reachable else pytest.raises(NoResponseError),
    ):
        assert client.read_bit(RUNNING)
