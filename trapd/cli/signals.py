"""Graceful shutdown on SIGINT and SIGTERM."""

import signal
from threading import Event, Thread

_stop_event = Event()


def install_stop_handlers() -> Event:
    """Return the process-wide event that SIGINT and SIGTERM now set, in place of ending the process.

    This lets a command stop the rig and store its results before it exits.
    """
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        # The handler runs in the main thread, which may hold the event's lock, so another thread sets it.
        signal.signal(signal_number, lambda *_: Thread(target=_stop_event.set).start())
    return _stop_event
