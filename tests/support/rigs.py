"""Mock rigs for tests."""

from contextlib import contextmanager
from pathlib import Path

from trapd_bridge.config import RigConfig
from trapd_bridge.mock.machine import Machine
from trapd_bridge.mock.runner import MachineRunner, serve_mock_plc
from trapd_bridge.mock.variants import DEFAULT_VARIANT

PROTOCOLS = ("tcp", "rtu", "ascii")
FAST_AXIS = {
    "pulses_per_mm": 200,
    "speed_mm_s": 400,
    "homing_speed_mm_s": 150,
    "ramp_s": 0.03,
    "travel_mm": 200,
}


def build_fast_config(protocol="tcp", axes=None, **plc_overrides):
    plc = {"address": "127.0.0.1", "protocol": protocol, "serial_format": "8N1", "baud": 115200}
    default_axes = {"x": FAST_AXIS, "z": FAST_AXIS | {"reversed": True}, "y": FAST_AXIS | {"motorised": True}}
    return RigConfig.model_validate(
        {
            "plc": plc | plc_overrides,
            "axes": axes or default_axes,
            "lamp": {"warm_up_s": 0.3, "cool_down_s": 0.5},
        }
    )


def load_release_listing(config_name):
    """Return the program that release 0.1.0 printed for one of its fixture configs."""
    return (Path(__file__).parents[1] / f"fixtures/release_0_1_0/plc_programs/{config_name}.il").read_text()


def replace_address(config, address):
    return config.model_copy(update={"plc": config.plc.model_copy(update={"address": address})})


@contextmanager
def run_mock_rig(config, variant=DEFAULT_VARIANT):
    """Yield a config with the mock PLC's address, and its runner. On exit, assert that it had no hazard."""
    runner = MachineRunner(Machine(config, variant=variant))
    with serve_mock_plc(runner) as address:
        yield replace_address(config, address), runner
    with runner.lock_machine() as machine:
        assert not machine.hazards


def get_true_position(runner):
    """Return each carriage's physical position in mm, regardless of the PLC's pulse count."""
    with runner.lock_machine() as machine:
        return {axis_name: axis.carriage_mm for axis_name, axis in machine.axes.items()}
