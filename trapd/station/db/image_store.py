"""Frame images on disk, one directory per sweep. They are the only data ever deleted to free space."""

import shutil
import zlib
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from threading import RLock

from trapd.config.station import StorageConfig
from trapd.station.db.database import DATABASE_FILE
from trapd.utils.filesystem import write_atomically

IMAGE_DIRECTORY = "pictures"
BYTES_PER_MB = 10**6


def get_free_mb(state_dir: Path) -> float:
    return shutil.disk_usage(state_dir).free / BYTES_PER_MB


class ImageStore:
    """Evicts the oldest sweep first. Directories are numbered, because the clock may be wrong."""

    def __init__(self, state_dir: Path, config: StorageConfig) -> None:
        self.min_free_mb = config.min_free_mb
        self._state_dir = state_dir
        self._max_images_mb = config.max_images_mb
        self._directory_number: int | None = None
        self._lock = RLock()

    def save_frame(self, frame_index: int, jpeg: bytes) -> str | None:
        """Return the saved file's path relative to the state directory, or None if it was not saved.

        No disk error is raised, so that a failure here cannot lose a count.
        """
        size_mb = len(jpeg) / BYTES_PER_MB
        with self._lock, suppress(OSError):
            if self._directory_number is None or frame_index == 0:
                self._directory_number = max(self._sizes_mb, default=0) + 1
            number = self._directory_number
            if self.reclaim_space(size_mb):
                # Numbers restart once all directories are evicted. With the checksum in the name, an old
                # sweep's stored path never resolves to a new frame.
                path = self._get_directory(number) / f"{frame_index}-{zlib.crc32(jpeg):08x}.jpg"
                write_atomically(path, jpeg)
                self._sizes_mb[number] = self._sizes_mb.get(number, 0) + size_mb
                return str(path.relative_to(self._state_dir))
        return None

    def reclaim_space(self, requested_mb: float = 0) -> bool:
        """Evict images until `requested_mb` and the next database backup fit. Return whether they do."""
        database_path = self._state_dir / DATABASE_FILE
        backup_mb = database_path.stat().st_size / BYTES_PER_MB if database_path.exists() else 0
        required_free_mb = self.min_free_mb + requested_mb + backup_mb
        with self._lock:
            while (
                sum(self._sizes_mb.values()) + requested_mb > self._max_images_mb
                or get_free_mb(self._state_dir) < required_free_mb
            ):
                if not self._sizes_mb:
                    return False
                oldest_number = min(self._sizes_mb)
                # A directory that cannot be deleted must not block the eviction of the others.
                shutil.rmtree(self._get_directory(oldest_number), ignore_errors=True)
                del self._sizes_mb[oldest_number]
        return True

    @cached_property
    def _sizes_mb(self) -> dict[int, float]:
        """The size of each sweep's directory, by number."""
        return {
            int(directory.name): sum(path.stat().st_size for path in directory.iterdir()) / BYTES_PER_MB
            for directory in (self._state_dir / IMAGE_DIRECTORY).glob("*/")
            if directory.name.isdecimal()
        }

    def _get_directory(self, number: int) -> Path:
        return self._state_dir / IMAGE_DIRECTORY / f"{number:08d}"
