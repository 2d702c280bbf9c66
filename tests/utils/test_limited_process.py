import os
import signal
import time
from functools import partial
from threading import Event

import pytest

from trapd.errors import TrapdError
from trapd.utils.limited_process import CpuLimitError, ProcessCrashError, ProcessLimits, call_in_process

LIMITS = ProcessLimits(cpu_time_s=60, wall_time_s=120, memory_bytes=10**10)
SLEEP = partial(time.sleep, 600)


def test_call_returns_result_of_another_process():
    assert call_in_process(os.getppid, LIMITS, Event()) == os.getpid()


@pytest.mark.parametrize(
    ("function", "limits", "expected_type"),
    [
        (partial(int, "x"), LIMITS, ValueError),
        (partial(sum, range(10**13)), LIMITS._replace(cpu_time_s=0.1), CpuLimitError),
        (SLEEP, LIMITS._replace(memory_bytes=1000), ProcessCrashError),
        (SLEEP, LIMITS._replace(wall_time_s=0), TrapdError),
        (partial(signal.raise_signal, signal.SIGKILL), LIMITS, TrapdError),
    ],
)
def test_call_raises_error_of_its_cause(function, limits, expected_type):
    with pytest.raises(expected_type) as raised:
        call_in_process(function, limits, Event())
    assert type(raised.value) is expected_type


def test_stop_event_ends_call():
    stop_event = Event()
    stop_event.set()
    with pytest.raises(TrapdError, match="stopped"):
        call_in_process(SLEEP, LIMITS, stop_event)
