"""The capture times of a directory station's files, and a summary of them for `trapd doctor`."""

import heapq
import math
import os
from datetime import datetime, tzinfo
from pathlib import Path
from typing import NamedTuple

from trapd.acquisition.directory_scanner import DirectoryScanner
from trapd.acquisition.source import AcquisitionError
from trapd.config.common import get_timezone
from trapd.config.station import StationConfig
from trapd.core.capture_time import select_capture_time
from trapd.core.faults import Fault, FaultCode
from trapd.vision.image_io import read_exif_times

SUMMARIZED_FILE_COUNT = 200


class DirectorySummary(NamedTuple):
    image_count: int
    # These two cover only the `SUMMARIZED_FILE_COUNT` newest files.
    latest_time: datetime | None
    undated_names: list[str]


def read_capture_time(root: Path, path: str, zone: tzinfo, max_time_s: float = math.inf) -> datetime | None:
    """Return the capture time of the file at `path`, under `root`, or None if it has none."""
    return select_capture_time(Path(path).relative_to(root), read_exif_times(Path(path)), zone, max_time_s)


def format_path(path: str) -> str:
    """Escape the bytes that are not UTF-8, as in a name that FTP delivered in GBK."""
    return os.fsencode(path).decode(errors="backslashreplace")


def create_directory_error(root: Path, error: OSError) -> AcquisitionError:
    cause = f"The image directory {root} cannot be read: {error.strerror}."
    return AcquisitionError(Fault(FaultCode.DIRECTORY_LOST, cause, "Mount it, or correct [camera] source."))


def summarize_directory(config: StationConfig) -> DirectorySummary:
    """Raise TrapdError if `[camera] source` cannot be listed."""
    root = Path(config.camera.source)
    zone = get_timezone(config.schedule.timezone)
    scanner = DirectoryScanner(root, config.station.state_dir)
    try:
        files = list(scanner.scan_directories(scanner.find_changed_directories()))
    except OSError as error:
        raise create_directory_error(root, error) from None
    times_by_name = {
        format_path(os.path.relpath(file.path, root)): read_capture_time(root, file.path, zone)
        for file in heapq.nlargest(SUMMARIZED_FILE_COUNT, files)
    }
    return DirectorySummary(
        image_count=len(files),
        latest_time=max(filter(None, times_by_name.values()), default=None),
        undated_names=sorted(name for name, capture_time in times_by_name.items() if not capture_time),
    )
