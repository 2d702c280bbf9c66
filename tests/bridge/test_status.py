import pytest

from trapd.core.faults import Component, FaultCode
from trapd_bridge.config import AxesConfig
from trapd_bridge.registers import Result
from trapd_bridge.status import create_rig_error


@pytest.mark.parametrize("result", [result for result in Result if result > Result.DONE])
def test_failed_result_has_rig_fault_code(result):
    error = create_rig_error(result, AxesConfig())
    assert error.code == result.name.lower()
    assert FaultCode(error.code).component == Component.RIG
    assert str(error) == f"{error.cause} {error.action}"


@pytest.mark.parametrize(("channel", "axis_name"), [(0, "X"), (1, "Z"), (2, "?")])
def test_error_names_axis_of_channel(channel, axis_name):
    assert create_rig_error(Result.STALLED + channel, AxesConfig()).cause.split()[0] == axis_name


def test_unknown_result_is_program_error():
    error = create_rig_error(990, AxesConfig())
    assert error.code == "plc_program"
    assert "990" in error.cause
