"""Acquires the images that another trap puts in a directory. Files are only ever read."""

import hashlib
import logging
import math
import os
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime, tzinfo
from pathlib import Path
from threading import Event
from typing import NamedTuple
from uuid import NAMESPACE_URL, uuid5

import numpy as np

from trapd.acquisition.directory import create_directory_error, format_path, read_capture_time
from trapd.acquisition.directory_scanner import DirectoryScanner, FileStatus, is_recent_change
from trapd.acquisition.source import Frame, LampControl, RealTimeClock
from trapd.core.clock import SECONDS_PER_DAY
from trapd.core.faults import Fault, FaultCode
from trapd.core.records import SourceFile
from trapd.core.sweep_plan import FIXED_STOP_MM
from trapd.utils.arrays import ImageArray
from trapd.vision.image_io import DecodedImage, FileAccessError, ImageDecodeError, read_image_file

log = logging.getLogger(__name__)
# A file that changed more recently than this may still be growing.
SETTLE_TIME_S = 2.0
MIN_POLL_INTERVAL_S = 2.0
# With many subdirectories, polls are spaced so that they use at most this fraction of a core.
MAX_POLL_LOAD = 0.002
# A trap in another time zone may seem this far ahead.
MAX_CLOCK_LEAD_S = SECONDS_PER_DAY
# The latest rejections that are kept for the alert. The log names every one.
MAX_REJECTION_COUNT = 100
UNDATED_ACTION = (
    "Set the trap's clock, or put the date and time in the file's name, as in 2026-06-08T22-09.jpg."
)


@dataclass(frozen=True)
class FileFrame(Frame):
    """The only frame of a sweep."""

    sweep_id: str
    file: SourceFile
    # The file's content, if it can be stored as it is.
    jpeg: bytes | None


class Rejection(NamedTuple):
    status: FileStatus
    fault: Fault
    # None if the file has no usable time.
    captured_s: float | None = None


class DirectorySource:
    """An `AcquisitionSource` whose frames are each a sweep of their own, and which has no lamp or RTC.

    It remembers each file by a hash of its path, size and time, so that years of files take a few megabytes.
    """

    lamp: LampControl | None = None
    rtc: RealTimeClock | None = None
    max_frame_interval_s = math.inf

    def __init__(
        self,
        *,
        root: Path,
        state_dir: Path,
        station_id: str,
        zone: tzinfo,
        get_time_s: Callable[[], float | None],
        on_skipped: Callable[[SourceFile], None],
        on_heartbeat: Callable[[], None],
        stop_event: Event,
        settle_time_s: float = SETTLE_TIME_S,
    ) -> None:
        """`get_time_s` returns None while the time is unknown.

        `on_skipped` gets each dated file that gives no frame, because it is a copy or is unreadable.
        """
        self.latest_capture_s: float | None = None
        self.pending_count = 0
        self._root = root
        self._root_prefix = os.path.join(root, "")  # noqa: PTH118
        self._station_id = station_id
        self._zone = zone
        self._get_time_s = get_time_s
        self._on_skipped = on_skipped
        self._on_heartbeat = on_heartbeat
        self._stop_event = stop_event
        self._settle_time_s = settle_time_s
        self._scanner = DirectoryScanner(root, state_dir, on_heartbeat)
        self._next_poll_s = -math.inf
        # Hashes of sweep ids, and of the keys that `_mark_counted` and `_reject_file` build.
        self._known_hashes: set[int] = set()
        # Those of rejections that may end with no change to the file. Each full scan retries them.
        self._retry_hashes: set[int] = set()
        self._rejections: dict[str, Rejection] = {}

    def restore_index(self, counted_files: Iterable[SourceFile], sweep_ids: Iterable[str]) -> None:
        for file in counted_files:
            self._mark_counted(file)
        self._known_hashes.update(map(hash, sweep_ids))

    def request_full_scan(self) -> None:
        self._scanner.request_full_scan()
        self._next_poll_s = -math.inf

    def is_poll_due(self) -> bool:
        return time.monotonic() >= self._next_poll_s

    def list_rejections(self) -> list[Rejection]:
        """Return the subdirectories that cannot be listed, and the latest files that remain rejected."""
        rejections = []
        for path, error in self._scanner.directory_errors.items():
            cause = f"{self._get_name(path)} cannot be listed: {error.strerror}."
            fault = Fault(FaultCode.DIRECTORY_LOST, cause, "Give trapd permission to read it.")
            rejections.append(Rejection(FileStatus(time.time_ns(), path, 0, 0), fault))
        return rejections + list(self._rejections.values())

    def acquire_frames(self) -> Iterator[FileFrame]:
        """Yield each new image, oldest first. Raise `AcquisitionError` if the root is unreadable."""
        dated_files = self._date_files(self._find_new_files())
        while dated_files and not self._stop_event.is_set():
            self._on_heartbeat()
            captured_s, status = dated_files.pop()
            self.pending_count = len(dated_files)
            if frame := self._read_frame(status, captured_s):
                yield frame

    def wait(self, duration_s: float) -> None:
        self._on_heartbeat()
        self._stop_event.wait(duration_s)

    def _find_new_files(self) -> list[FileStatus]:
        if self._scanner.is_full_scan_due:
            self._retry_hashes.clear()
        started_s = time.thread_time()
        for path, rejection in list(self._rejections.items()):
            if not rejection.status.is_current():
                del self._rejections[path]
                self._scanner.invalidate_file(path)
        directories = self._scanner.find_changed_directories()
        poll_interval_s = max(MIN_POLL_INTERVAL_S, (time.thread_time() - started_s) / MAX_POLL_LOAD)
        self._next_poll_s = time.monotonic() + poll_interval_s
        if not directories:
            return []
        try:
            return [status for status in self._scanner.scan_directories(directories) if self._is_new(status)]
        except OSError as error:
            raise create_directory_error(self._root, error) from None

    def _is_new(self, status: FileStatus) -> bool:
        if hash((self._get_name(status.path), status.size, status.modified_ns)) in self._known_hashes:
            return False
        return hash(status) not in self._known_hashes and hash(status) not in self._retry_hashes

    def _date_files(self, statuses: list[FileStatus]) -> list[tuple[float, FileStatus]]:
        """Return the capture time of each file that is ready and has one, latest first."""
        dated_files = []
        max_time_s = (self._get_time_s() or math.inf) + MAX_CLOCK_LEAD_S
        for status in statuses:
            self._on_heartbeat()
            if self._stop_event.is_set():
                break
            if is_recent_change(status.changed_ns, self._settle_time_s):
                self._scanner.invalidate_file(status.path)
                continue
            capture_time = read_capture_time(self._root, status.path, self._zone, max_time_s)
            if capture_time is None:
                self._reject_undated_file(status)
            elif capture_time.timestamp() > max_time_s:
                self._reject_future_file(status, capture_time)
            else:
                dated_files.append((capture_time.timestamp(), status))
        return sorted(dated_files, reverse=True)

    def _read_frame(self, status: FileStatus, captured_s: float) -> FileFrame | None:
        file = SourceFile(self._get_name(status.path), captured_s, status.size, status.modified_ns)
        if hash((file.path, captured_s)) in self._known_hashes:
            log.info("%s has changed since it was counted. It keeps its first count.", file.path)
            self._skip_copy(file)
            return None
        decoded = self._read_image(status, file)
        if decoded is None:
            return None
        self._rejections.pop(status.path, None)
        sweep_id = self._derive_sweep_id(decoded.image, captured_s)
        if hash(sweep_id) in self._known_hashes:
            self._skip_copy(file)
            return None
        self._known_hashes.add(hash(sweep_id))
        self._mark_counted(file)
        return FileFrame(FIXED_STOP_MM, decoded.image, time.monotonic(), sweep_id, file, decoded.jpeg)

    def _read_image(self, status: FileStatus, file: SourceFile | None) -> DecodedImage | None:
        """Return None if the file is unreadable, which rejects it, or has changed since it was listed."""
        decoded = None
        try:
            decoded = read_image_file(Path(status.path))
        except ImageDecodeError as error:
            if status.is_current():
                self._reject_unreadable_file(status, file, error)
        if status.is_current():
            return decoded
        self._scanner.invalidate_file(status.path)
        return None

    def _derive_sweep_id(self, image: ImageArray, captured_s: float) -> str:
        """Return an id that is the same for each copy of an image, in a name with or without the seconds."""
        digest = hashlib.sha256(np.ascontiguousarray(image).data).hexdigest()
        return str(uuid5(NAMESPACE_URL, f"trapd/{self._station_id}/{int(captured_s // 60)}/{digest}"))

    def _skip_copy(self, file: SourceFile) -> None:
        self._mark_counted(file)
        self._on_skipped(file)

    def _mark_counted(self, file: SourceFile) -> None:
        self._known_hashes.add(hash((file.path, file.size, file.modified_ns)))
        self._known_hashes.add(hash((file.path, file.captured_s)))
        self.latest_capture_s = max(self.latest_capture_s or 0, file.captured_s)

    def _reject_unreadable_file(
        self, status: FileStatus, file: SourceFile | None, error: ImageDecodeError
    ) -> None:
        reason = format_path(str(error).removeprefix(f"{status.path}: "))
        cause = f"{self._get_name(status.path)} is not counted: {reason}."
        fault = Fault(FaultCode.UNREADABLE_FILE, cause, "Upload the file again.")
        hashes = self._retry_hashes if isinstance(error, FileAccessError) else self._known_hashes
        self._reject_file(Rejection(status, fault, file.captured_s if file else None), hashes)
        if file:
            self._on_skipped(file._replace(error=reason))

    def _reject_undated_file(self, status: FileStatus) -> None:
        # A file that is half written may lack only its EXIF data.
        if self._read_image(status, file=None) is not None:
            name = self._get_name(status.path)
            cause = f"{name} is not counted: neither its EXIF data nor its name has a capture time."
            self._reject_file(
                Rejection(status, Fault(FaultCode.UNDATED_FILE, cause, UNDATED_ACTION)), self._known_hashes
            )

    def _reject_future_file(self, status: FileStatus, capture_time: datetime) -> None:
        name = self._get_name(status.path)
        cause = f"{name} is not counted: its capture time, {capture_time:%Y-%m-%d %H:%M}, is in the future."
        fault = Fault(FaultCode.UNDATED_FILE, cause, "Check the clocks of the trap and of this computer.")
        self._reject_file(Rejection(status, fault), self._retry_hashes)

    def _reject_file(self, rejection: Rejection, hashes: set[int]) -> None:
        log.warning("%s", rejection.fault.text)
        hashes.add(hash(rejection.status))
        self._rejections[rejection.status.path] = rejection
        if len(self._rejections) > MAX_REJECTION_COUNT:
            del self._rejections[next(iter(self._rejections))]

    def _get_name(self, path: str) -> str:
        return format_path(path.removeprefix(self._root_prefix))
