"""Serves the dashboard from a child process.

In the collector's process, a page and the ingest would wait for each other's hold on the interpreter lock.
"""

import logging
import multiprocessing
import os
from collections.abc import Callable
from threading import Event, Thread

from trapd.config.office import OfficeConfig

log = logging.getLogger(__name__)
POLL_INTERVAL_S = 1.0
RESTART_DELAY_S = 10.0
STOP_TIMEOUT_S = 5.0
# Where both want one core, the ingest gets five sixths of it.
NICENESS = 7
# A module-level function that sets up the child's logging and signals, and returns its stop event.
ProcessInitializer = Callable[[], Event]


def supervise_dashboard(config: OfficeConfig, initialize: ProcessInitializer, stop_event: Event) -> None:
    """Keep the dashboard's process running until `stop_event` is set."""
    while not stop_event.is_set():
        try:
            exit_status = _run_process(config, initialize, stop_event)
        except OSError as error:
            log.error("Cannot start the dashboard's process: %s", error)
        else:
            if not stop_event.wait(POLL_INTERVAL_S):
                log.error("The dashboard's process exited with status %s, and will restart", exit_status)
        stop_event.wait(RESTART_DELAY_S)


def _run_process(config: OfficeConfig, initialize: ProcessInitializer, stop_event: Event) -> int | None:
    """Run the process until it exits or `stop_event` is set, and return its exit status."""
    # A fork would copy the collector's threads' locks, and its lock on the state directory.
    process = multiprocessing.get_context("spawn").Process(target=_serve_pages, args=(config, initialize))
    process.start()
    while process.is_alive() and not stop_event.is_set():
        stop_event.wait(POLL_INTERVAL_S)
    process.terminate()
    process.join(STOP_TIMEOUT_S)
    process.kill()
    process.join()
    return process.exitcode


def _serve_pages(config: OfficeConfig, initialize: ProcessInitializer) -> None:
    stop_event = initialize()
    Thread(target=_stop_with_parent, args=(stop_event,), daemon=True).start()
    # Only the child pays for Flask and OpenCV.
    from trapd.office.views import DashboardContext, serve_dashboard

    os.nice(NICENESS)
    serve_dashboard(DashboardContext(config), stop_event)


def _stop_with_parent(stop_event: Event) -> None:
    """Set `stop_event` when the collector exits, so that a killed one leaves its port free."""
    if parent := multiprocessing.parent_process():
        parent.join()
        stop_event.set()
