"""Imports ONNX Runtime, unless that would abort the process.

On ARM, the releases for Python 3.10 abort while CPU cores are offline, as in a Jetson's low-power modes.
"""

import platform
import signal
import subprocess
import sys
from functools import cache
from importlib import import_module
from pathlib import Path
from types import ModuleType

from trapd.vision.runtimes import RuntimeUnavailableError

CPU_DIRECTORY = Path("/sys/devices/system/cpu")
# Some releases abort on import, and others at their first session.
_PROBE_SCRIPT = """
import resource
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
import onnxruntime
from onnxruntime.datasets import get_example
onnxruntime.InferenceSession(get_example("sigmoid.onnx"), providers=["CPUExecutionProvider"])
"""


@cache
def load_onnxruntime() -> ModuleType:
    """Return the onnxruntime module. With cores offline, a child process tries it first."""
    if _has_offline_cores() and _aborts_in_child_process():
        raise RuntimeUnavailableError(
            "This ONNX Runtime release aborts while CPU cores are offline; the online ones are "
            f"{_read_core_list('online')}. On a Jetson, select a power mode that uses every core with "
            "`sudo nvpmodel -m MODE`; /etc/nvpmodel.conf lists the modes. See docs/install/runtimes.md."
        )
    return import_module("onnxruntime")


def _has_offline_cores() -> bool:
    # On a PC, `possible` includes empty sockets. On ARM, trapd.service masks `present`.
    list_name = "possible" if platform.machine() == "aarch64" else "present"
    try:
        return _read_core_list(list_name) != _read_core_list("online")
    except OSError:
        return False


def _read_core_list(name: str) -> str:
    return (CPU_DIRECTORY / name).read_text().strip()


def _aborts_in_child_process() -> bool:
    process = subprocess.run([sys.executable, "-c", _PROBE_SCRIPT], capture_output=True, cwd="/")
    return process.returncode == -signal.SIGABRT
