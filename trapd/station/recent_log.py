"""The end of the daemon's log, which the office can fetch. It is saved, so that it survives a restart."""

import logging
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Event, Thread

from trapd.config.station import StationConfig
from trapd.mqtt.commands import MAX_LOG_LINES
from trapd.station.secrets import create_redactor
from trapd.utils.diagnostics import MAX_LINE_LENGTH, to_printable_line
from trapd.utils.filesystem import write_atomically

LOG_FILE = "recent.log"
MAX_RECORD_LENGTH = 8000
SAVE_INTERVAL_S = 60.0
_LOGGER_NAME = "trapd"


class RecentLog(logging.Handler):
    """Holds the lines in memory, so that no thread that logs waits for the disk, or fails with it."""

    def __init__(self, path: Path, redact: Callable[[str], str]) -> None:
        super().__init__(logging.INFO)
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S%z"))
        self._path = path
        self._redact = redact
        self._lines: deque[str] = deque(maxlen=MAX_LOG_LINES)
        with suppress(OSError), path.open(encoding="utf-8", errors="replace") as file:
            self._lines.extend(file.read(MAX_LOG_LINES * (MAX_LINE_LENGTH + 1)).splitlines())
        self._saved_lines = self.get_lines()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            text = self._redact(self.format(record)[:MAX_RECORD_LENGTH])
        except Exception:
            self.handleError(record)
        else:
            self._lines.extend(map(to_printable_line, text.splitlines()))

    def get_lines(self) -> list[str]:
        """Return the lines, oldest first."""
        return list(self._lines.copy())

    def save_lines(self) -> None:
        lines = self.get_lines()
        if lines != self._saved_lines:
            with suppress(OSError):
                write_atomically(self._path, "\n".join(lines).encode())
                self._saved_lines = lines


@contextmanager
def capture_recent_log(config: StationConfig) -> Iterator[RecentLog]:
    """Record trapd's log during the block, and the exception that ends it."""
    recent_log = RecentLog(config.station.state_dir / LOG_FILE, create_redactor(config).redact_text)
    stop_event = Event()

    def save_periodically() -> None:
        while not stop_event.wait(SAVE_INTERVAL_S):
            recent_log.save_lines()

    thread = Thread(target=save_periodically, name="recent-log", daemon=True)
    thread.start()
    logger = logging.getLogger(_LOGGER_NAME)
    logger.addHandler(recent_log)
    try:
        yield recent_log
    except Exception as error:
        # The command line prints the error, so the other handlers do not get this record.
        message = f"trapd stopped: {type(error).__name__}: {error}"
        recent_log.handle(logging.makeLogRecord({"levelname": "ERROR", "msg": message}))
        raise
    finally:
        logger.removeHandler(recent_log)
        stop_event.set()
        thread.join()
        recent_log.save_lines()
