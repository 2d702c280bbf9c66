"""Background jobs, for work that takes longer than a request."""

import logging
from collections.abc import Iterator
from threading import Lock, Thread

from trapd.i18n import LazyMessage, LocalizedError

log = logging.getLogger(__name__)


class JobRunner:
    """Runs one job at a time on a thread. A job is an iterator of progress messages."""

    def __init__(self) -> None:
        self._running_lock = Lock()
        self.latest_message: LazyMessage | None = None

    @property
    def is_running(self) -> bool:
        return self._running_lock.locked()

    def start_job(self, job: Iterator[LazyMessage]) -> None:
        """Start consuming `job`, or raise LocalizedError if another job is running."""
        if not self._running_lock.acquire(blocking=False):
            raise LocalizedError("The model is being changed already. Try again in a minute.")
        self.latest_message = lambda _: _("Working…")
        Thread(target=self._run_job, args=[job], name="web-job", daemon=True).start()

    def _run_job(self, job: Iterator[LazyMessage]) -> None:
        try:
            for message in job:
                self.latest_message = message
        except LocalizedError as error:
            self.latest_message = error.translate
        # No failure of a job may stop the station from counting.
        except Exception as error:
            reason = str(error)
            log.error("Web UI job failed: %s", reason)
            self.latest_message = lambda _: _("That failed: {reason}", reason=reason)
        finally:
            self._running_lock.release()
