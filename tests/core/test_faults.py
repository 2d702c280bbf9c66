import pytest

from trapd.core.faults import CameraError, Component, Fault, FaultCode


def test_every_fault_code_is_classified():
    expected = {None, Component.RIG, Component.LAMP, Component.CAMERA, Component.CLOCK}
    expected |= {Component.PLATE, Component.PLATE_KIND, Component.FILES, Component.UPLOADS}
    assert {code.component for code in FaultCode} == expected


def test_enums_format_as_payload_values():
    assert f"{FaultCode.DUPLICATE_FRAME}" == "picture_unmoved"
    assert str(Component.PLATE) == "piled_up"


@pytest.mark.parametrize(("action", "expected"), [("", "Cause."), ("Action.", "Cause. Action.")])
def test_fault_text_joins_cause_and_action(action, expected):
    assert Fault(FaultCode.LAMP, "Cause.", action).text == expected


def test_camera_error_carries_fault():
    error = CameraError(FaultCode.CAMERA_LOST, "Cause.", "Action.")
    assert error.fault == Fault(FaultCode.CAMERA_LOST, "Cause.", "Action.")
    assert str(error) == error.fault.text
