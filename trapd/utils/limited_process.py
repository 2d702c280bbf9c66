"""Calls a function in a child process, with limits on its time and memory."""

import multiprocessing
import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from threading import Event
from typing import NamedTuple, TypeVar, cast

from trapd.errors import TrapdError

T = TypeVar("T")
POLL_INTERVAL_S = 0.1
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_CRASH_SIGNALS = (signal.SIGSEGV, signal.SIGABRT, signal.SIGFPE, signal.SIGILL)


class ProcessLimits(NamedTuple):
    cpu_time_s: float
    # This also ends a process that is blocked.
    wall_time_s: float
    memory_bytes: int


class CpuLimitError(TrapdError):
    """The process exceeded its CPU time."""


class ProcessCrashError(TrapdError):
    """The process crashed, or exceeded its memory."""


def get_physical_memory_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * _PAGE_BYTES


def call_in_process(function: Callable[[], T], limits: ProcessLimits, stop_event: Event) -> T:
    """Return the result of `function`, or raise its exception. All three must be picklable.

    Raise a plain `TrapdError` if the call is interrupted: by `stop_event`, a signal, or the wall time limit.
    """
    # A fork would copy the caller's threads' locks, and its file locks.
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_send_result, args=(function, limits.cpu_time_s, sender), daemon=True)
    with receiver:
        with sender:
            process.start()
        try:
            _wait_for_result(receiver, cast(int, process.pid), limits, stop_event)
            result, error = receiver.recv()
        except EOFError:
            process.join()
            raise _create_exit_error(process.exitcode or 0, limits) from None
        finally:
            process.kill()
            process.join()
    if error:
        raise error
    return cast(T, result)


def _send_result(function: Callable[[], object], cpu_time_s: float, sender: Connection) -> None:
    # On Ctrl-C, the parent ends this process.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # SIGPROF's default action ends the process, even inside a native library.
    signal.setitimer(signal.ITIMER_PROF, cpu_time_s)
    # If memory runs out, the kernel ends this process instead of its parent.
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000", encoding="ascii")
    try:
        outcome: tuple[object, Exception | None] = (function(), None)
    except Exception as error:
        outcome = (None, error)
    with suppress(BrokenPipeError):
        sender.send(outcome)


def _wait_for_result(receiver: Connection, process_id: int, limits: ProcessLimits, stop_event: Event) -> None:
    deadline_s = time.monotonic() + limits.wall_time_s
    while not receiver.poll(POLL_INTERVAL_S):
        if stop_event.is_set():
            raise TrapdError("The child process was stopped.")
        if time.monotonic() > deadline_s:
            raise TrapdError(f"The child process timed out after {limits.wall_time_s:g} s.")
        if _get_resident_bytes(process_id) > limits.memory_bytes:
            raise ProcessCrashError(f"it uses more than {limits.memory_bytes // 10**6} MB of memory")


def _get_resident_bytes(process_id: int) -> int:
    return int(Path(f"/proc/{process_id}/statm").read_bytes().split()[1]) * _PAGE_BYTES


def _create_exit_error(exit_status: int, limits: ProcessLimits) -> TrapdError:
    if exit_status == -signal.SIGPROF:
        return CpuLimitError(f"it uses more than {limits.cpu_time_s:g} s of CPU time")
    if -exit_status in _CRASH_SIGNALS:
        return ProcessCrashError(f"it crashes with {signal.Signals(-exit_status).name}")
    return TrapdError(f"The child process exited with status {exit_status}.")
