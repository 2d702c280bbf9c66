"""Finds the new and changed image files under a directory, by polling.

Change notifications would miss what another computer writes to a network share. So each poll compares the
change times of the subdirectories, and lists only those that have changed.
"""

import heapq
import math
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from trapd.vision.image_io import is_image_name

# Writing to an existing file does not change its directory. So the newest files are checked at each poll,
# and all others at each full scan.
WATCHED_FILE_COUNT = 200
FULL_SCAN_INTERVAL_S = 900.0
# FAT stores times in steps of 2 s, so a directory that changed this recently may change again unnoticed.
TIMESTAMP_RESOLUTION_S = 2.0
# Thumbnails and deleted files, as NAS systems and Windows keep them.
_IGNORED_DIRECTORY_NAMES = {
    "@eaDir",
    "@Recycle",
    "#recycle",
    "$RECYCLE.BIN",
    "System Volume Information",
    "lost+found",
}


class FileStatus(NamedTuple):
    # Unlike the modification time, which an uploader may set, this is when the file last changed here.
    changed_ns: int
    path: str
    size: int
    modified_ns: int

    @classmethod
    def from_path(cls, path: str) -> "FileStatus":
        status = os.stat(path)  # noqa: PTH116
        return cls(status.st_ctime_ns, path, status.st_size, status.st_mtime_ns)

    def is_current(self) -> bool:
        try:
            return self == FileStatus.from_path(self.path)
        except OSError:
            return False


class _DirectoryStatus(NamedTuple):
    device: int
    inode: int
    changed_ns: int
    modified_ns: int


def is_recent_change(changed_ns: int, period_s: float) -> bool:
    """Return whether `changed_ns` is within `period_s` of now. A file server's clock may be ahead."""
    return abs(time.time() - changed_ns / 1e9) < period_s


class DirectoryScanner:
    """Paths are strings, since a `Path` for each of 100,000 files would take longer than the scan."""

    def __init__(
        self, root: Path, excluded_directory: Path, on_heartbeat: Callable[[], None] = lambda: None
    ) -> None:
        # The error of each subdirectory that could not be listed, by path.
        self.directory_errors: dict[str, OSError] = {}
        self._root = str(root)
        self._excluded_directory = str(excluded_directory)
        self._on_heartbeat = on_heartbeat
        # None for one that must be listed again.
        self._directories: dict[str, _DirectoryStatus | None] = {}
        self._watched_files: list[FileStatus] = []
        self._next_full_scan_s = -math.inf

    @property
    def is_full_scan_due(self) -> bool:
        return time.monotonic() >= self._next_full_scan_s

    def request_full_scan(self) -> None:
        self._next_full_scan_s = -math.inf

    def invalidate_file(self, path: str) -> None:
        """Make the next scan yield the file at `path` again."""
        self._directories[_get_parent(path)] = None

    def find_changed_directories(self) -> list[str]:
        """Return the directories that the next scan must list."""
        if self.is_full_scan_due:
            self._next_full_scan_s = time.monotonic() + FULL_SCAN_INTERVAL_S
            self._directories = {self._root: None}
            self._watched_files.clear()
            self.directory_errors.clear()
        for file in self._watched_files:
            if not file.is_current():
                self.invalidate_file(file.path)
        return [
            path for path, status in self._directories.items() if not status or status != _read_status(path)
        ]

    def scan_directories(self, paths: list[str]) -> Iterator[FileStatus]:
        """Yield the image files in `paths` and in their new subdirectories.

        Raise OSError if the root cannot be listed.
        """
        for path in paths:
            del self._directories[path]
        self._watched_files = [
            file for file in self._watched_files if _get_parent(file.path) in self._directories
        ]
        heapq.heapify(self._watched_files)
        # A symbolic link may lead to a directory that is known under another path.
        statuses = [_read_status(self._excluded_directory), *self._directories.values()]
        visited_ids = {(status.device, status.inode) for status in statuses if status}
        pending_paths = sorted(paths, reverse=True)
        while pending_paths:
            path = pending_paths.pop()
            self.directory_errors.pop(path, None)
            status = _read_status(path)
            if path != self._root and (not status or (status.device, status.inode) in visited_ids):
                continue
            if status:
                visited_ids.add((status.device, status.inode))
            is_settled = status and not is_recent_change(status.changed_ns, TIMESTAMP_RESOLUTION_S)
            self._directories[path] = status if is_settled else None
            try:
                yield from self._list_directory(path, pending_paths)
            except OSError as error:
                if path == self._root:
                    self.request_full_scan()
                    raise
                self.directory_errors[path] = error

    def _list_directory(self, path: str, pending_paths: list[str]) -> Iterator[FileStatus]:
        """Yield the image files in `path`, and append its unknown subdirectories to `pending_paths`."""
        with os.scandir(path) as entries:
            for entry in entries:
                self._on_heartbeat()
                try:
                    if is_image_name(entry.name) and entry.is_file():
                        yield self._watch_file(FileStatus.from_path(entry.path))
                    elif self._is_new_directory(entry):
                        pending_paths.append(entry.path)
                # An uploader renames its temporary files.
                except FileNotFoundError:
                    continue
                except OSError as error:
                    self.directory_errors[path] = error

    def _is_new_directory(self, entry: os.DirEntry[str]) -> bool:
        is_ignored = entry.name.startswith(".") or entry.name in _IGNORED_DIRECTORY_NAMES
        return not is_ignored and entry.path not in self._directories and entry.is_dir()

    def _watch_file(self, file: FileStatus) -> FileStatus:
        heapq.heappush(self._watched_files, file)
        if len(self._watched_files) > WATCHED_FILE_COUNT:
            heapq.heappop(self._watched_files)
        return file


def _get_parent(path: str) -> str:
    return os.path.dirname(path)  # noqa: PTH120


def _read_status(path: str) -> _DirectoryStatus | None:
    try:
        status = os.stat(path)  # noqa: PTH116
    except OSError:
        return None
    return _DirectoryStatus(status.st_dev, status.st_ino, status.st_ctime_ns, status.st_mtime_ns)
