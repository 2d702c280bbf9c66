"""Starts the station's threads, and decides what the death of each one means."""

import logging
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial
from threading import Event, Thread

from trapd.utils.backoff import double_delay

log = logging.getLogger(__name__)
MIN_RESTART_DELAY_S = 5.0
MAX_RESTART_DELAY_S = 3600.0


class ThreadSupervisor:
    """Runs daemon threads. Unlike an executor's, a stuck one cannot keep the process alive."""

    def __init__(self, stop_event: Event) -> None:
        self._stop_event = stop_event
        self._tasks: dict[str, Future[None]] = {}

    def start_essential(self, name: str, target: Callable[[], None]) -> None:
        """Start a thread without which the daemon cannot count. `raise_failure` raises its exception."""
        task: Future[None] = Future()
        self._tasks[name] = task
        Thread(target=partial(_run_task, task, target), name=name, daemon=True).start()

    def start_service(self, name: str, target: Callable[[], None]) -> None:
        """Start a thread whose exceptions are logged. It is restarted with exponential backoff."""
        self.start_essential(name, partial(self._run_with_restarts, name, target))

    def wait_for_any(self, names: list[str], timeout_s: float | None = None) -> bool:
        """Return whether one of the threads has ended within `timeout_s`."""
        return bool(wait([self._tasks[name] for name in names], timeout_s, FIRST_COMPLETED).done)

    def join_others(self, excluded_name: str, timeout_s: float) -> None:
        wait([task for name, task in self._tasks.items() if name != excluded_name], timeout_s)

    def raise_failure(self, names: list[str]) -> None:
        """Wait for each of the threads in turn, and raise the exception of the first that died."""
        for name in names:
            self._tasks[name].result()

    def _run_with_restarts(self, name: str, target: Callable[[], None]) -> None:
        delay_s = MIN_RESTART_DELAY_S
        while True:
            try:
                return target()
            except Exception:
                log.exception(
                    "The %s thread failed, and restarts in %g s. Counting continues.", name, delay_s
                )
            if self._stop_event.wait(delay_s):
                return None
            delay_s = double_delay(delay_s, MIN_RESTART_DELAY_S, MAX_RESTART_DELAY_S)


def _run_task(task: Future[None], target: Callable[[], None]) -> None:
    try:
        target()
        task.set_result(None)
    except BaseException as error:
        task.set_exception(error)
