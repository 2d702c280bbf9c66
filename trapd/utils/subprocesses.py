"""Runs the commands that a config names, with a timeout and without a shell."""

import os
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from typing import IO

from trapd.errors import TrapdError

MAX_OUTPUT_BYTES = 65_536
MAX_ERROR_LENGTH = 200
# A process in uninterruptible sleep, as on a stuck I2C bus, survives SIGKILL.
KILL_TIMEOUT_S = 1.0


class CommandError(TrapdError):
    """A command could not be started, timed out, or exited with an error."""


def run_command(arguments: Sequence[str], timeout_s: float) -> str:
    """Run `arguments`, and return the first `MAX_OUTPUT_BYTES` of its stdout, or raise CommandError.

    On timeout its whole process group is killed. Errors name only the program: an argument may be a secret.
    """
    program = arguments[0]
    try:
        # Unlike a pipe, a file does not make the reader wait for a child that stays in the background.
        with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
            process = subprocess.Popen(
                arguments, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr, start_new_session=True
            )
            exit_status = _wait_for_exit(process, timeout_s)
            output = _read_output(stdout)
            error_output = " ".join(_read_output(stderr).split())[:MAX_ERROR_LENGTH]
    except OSError as error:
        raise CommandError(f"Cannot run {program}: {error.strerror}.") from None
    if exit_status is None:
        raise CommandError(f"{program} timed out after {timeout_s:g} s.")
    if exit_status:
        detail = f" ({error_output})" if error_output else ""
        raise CommandError(f"{program} exited with status {exit_status}{detail}.")
    return output


def _wait_for_exit(process: "subprocess.Popen[bytes]", timeout_s: float) -> int | None:
    """Return the exit status, or kill the process group and return None after `timeout_s`."""
    with suppress(subprocess.TimeoutExpired):
        return process.wait(timeout_s)
    with suppress(OSError, subprocess.TimeoutExpired):
        os.killpg(process.pid, signal.SIGKILL)
        process.wait(KILL_TIMEOUT_S)
    return None


def _read_output(file: IO[bytes]) -> str:
    file.seek(0)
    return file.read(MAX_OUTPUT_BYTES).decode(errors="replace")
