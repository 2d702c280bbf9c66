"""On PYTHONPATH, advances a process's wall clock and uptime by the seconds in the file CLOCK_OFFSET_FILE."""

import os
import time
from pathlib import Path

from trapd.station.clock import Host

_OFFSET_PATH = Path(os.environ["CLOCK_OFFSET_FILE"])
_real_time = time.time
_real_clock_gettime = time.clock_gettime


def _get_offset_time():
    return _real_time() + float(_OFFSET_PATH.read_text())


def _get_offset_clock_time(clock_id):
    if clock_id == time.CLOCK_BOOTTIME:
        return _real_clock_gettime(clock_id) + float(_OFFSET_PATH.read_text())
    return _real_clock_gettime(clock_id)


time.time = _get_offset_time
time.clock_gettime = _get_offset_clock_time
# Report NTP synchronization. Otherwise the station would use the mock PLC's clock, which has no offset.
Host.is_synchronized = lambda _: True
