import pytest

from trapd.acquisition.retry import RetryPolicy, is_hardware_error
from trapd.core.faults import CameraError, FaultCode, InvalidFrameError
from trapd_bridge.errors import RigError

LINK_ERROR = RigError("plc_link", "No response.", "Check the cable.")
JAM_ERROR = RigError("stalled", "X has stalled.", "Clear the axis.")
CAMERA_ERROR = CameraError(FaultCode.CAMERA_LOST, "No response.")
INVALID_FRAME_ERROR = InvalidFrameError(FaultCode.DARK_FRAME, "The frame is dark.")


def build_failing_operation(errors):
    remaining_errors = list(errors)

    def run():
        if remaining_errors:
            raise remaining_errors.pop(0)
        return "result"

    return run


@pytest.mark.parametrize(
    ("error", "retry_timeout_s", "expected_delays_s"),
    [
        (LINK_ERROR, 0, []),
        (LINK_ERROR, 0.1, []),
        (LINK_ERROR, 0.2, [0.2]),
        (LINK_ERROR, 5, [0.25, 0.5, 1, 2, 1.25]),
        (CAMERA_ERROR, 1.8, [0.25, 0.5, 1]),
        (JAM_ERROR, 70, [10, 20, 40]),
        (INVALID_FRAME_ERROR, 5, []),
        (ZeroDivisionError(), 5, []),
    ],
)
def test_retry_raises_persistent_error_after_backoff(error, retry_timeout_s, expected_delays_s):
    delays_s = []
    policy = RetryPolicy(retry_timeout_s, delays_s.append)
    with pytest.raises(type(error)) as raised:
        policy.call_with_retry(build_failing_operation([error] * 20), is_hardware_error)
    assert raised.value is error
    assert delays_s == pytest.approx(expected_delays_s)


def test_retry_delay_keeps_doubling_after_jam():
    delays_s = []
    operation = build_failing_operation([LINK_ERROR, JAM_ERROR, LINK_ERROR])
    assert RetryPolicy(70, delays_s.append).call_with_retry(operation, is_hardware_error) == "result"
    assert delays_s == pytest.approx([0.25, 10, 20])


def test_retry_timeout_restarts_with_each_call():
    delays_s = []
    policy = RetryPolicy(0.75, delays_s.append)
    for _ in range(2):
        policy.call_with_retry(build_failing_operation([LINK_ERROR] * 2), is_hardware_error)
    assert delays_s == [0.25, 0.5, 0.25, 0.5]
