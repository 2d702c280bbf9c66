"""The rules for the nights of a directory station, whose images another trap takes at times of its own."""

import math
from collections.abc import Iterable, Sequence
from datetime import date, timedelta
from itertools import pairwise, product
from statistics import median_low
from typing import NamedTuple

from trapd.core.faults import Fault, FaultCode
from trapd.core.geometry import Geometry
from trapd.core.records import SweepRecord
from trapd.core.schedule import DAY, Schedule, Span

# An older night is history: it raises no new alert.
MAX_ALERT_AGE = timedelta(days=7)
# A longer period without images lies between two seasons, and its nights are not reported as missed.
MAX_GAP = timedelta(days=30)
# Without windows, a night is expected to have this fraction of the median image count of earlier nights.
REFERENCE_NIGHT_COUNT = 5
MIN_IMAGE_FRACTION = 0.85
# With windows, the longest part of one that may have no image: in intervals, and at least in seconds.
MAX_GAP_INTERVALS = 1.5
MIN_GAP_S = 120.0
# The images of a night may arrive until this long after its last window, before it is ended.
UPLOAD_GRACE_PERIOD_S = 1800.0
# A trap that takes one image a day, and uploads it within 12 hours, stays below this.
MAX_SILENCE_S = 36 * 3600.0
# Two image sizes are different resolutions of one view if their scale factor differs from 1 by more than
# this, and their aspect ratios by less.
SIZE_TOLERANCE = 0.05
SIZE_ACTION = "Remove any thumbnails. Restore the trap's resolution, or run `trapd calibrate` again."
UPLOAD_ACTION = "Check the trap, and the program that uploads its images."


class FileEvidence(NamedTuple):
    # The number of observed sweeps in each of the preceding nights that have any.
    reference_counts: Sequence[int]
    # The night's files that could not be decoded, and of which no other copy was counted.
    unreadable_paths: Sequence[str]
    # The distinct geometries of the faultless sweeps in this night and in those preceding nights.
    geometries: Sequence[Geometry]


def is_recent_night(night: date, tonight: date) -> bool:
    """Return whether `night` may raise alerts. One far ahead of `tonight` means a wrong clock."""
    return -DAY <= tonight - night <= MAX_ALERT_AGE


def list_gap_nights(observed_nights: Iterable[date]) -> list[date]:
    """Return the nights between `observed_nights`, except in gaps that are longer than `MAX_GAP`."""
    return [
        earlier + DAY * offset
        for earlier, later in pairwise(sorted(observed_nights))
        if later - earlier <= MAX_GAP + DAY
        for offset in range(1, (later - earlier).days)
    ]


def is_scheduled_time(time_s: float, spans_s: Sequence[Span], interval_s: float) -> bool:
    """Return whether `time_s` is within one interval of a window. Without windows, any time is."""
    return not spans_s or any(
        start_s - interval_s < time_s < end_s + interval_s for start_s, end_s in spans_s
    )


def has_window_ended(schedule: Schedule, now_s: float) -> bool:
    """Return whether the current night has had its last image. Without windows, it lasts until noon."""
    spans_s = schedule.get_spans(schedule.get_night(now_s))
    return bool(spans_s) and now_s > spans_s[-1][1] + UPLOAD_GRACE_PERIOD_S


def check_silence(
    latest_capture_s: float | None, now_s: float, schedule: Schedule, was_silent: bool
) -> Fault | None:
    """Return a fault if images have stopped in the season. A backlog that ended long ago starts none."""
    if latest_capture_s is None or now_s - latest_capture_s < MAX_SILENCE_S:
        return None
    tonight = schedule.get_night(now_s)
    is_current = was_silent or is_recent_night(schedule.get_night(latest_capture_s), tonight)
    if not is_current or not schedule.season.contains_night(tonight - DAY):
        return None
    cause = f"The latest image was taken at {schedule.to_local_time(latest_capture_s):%Y-%m-%d %H:%M}."
    return Fault(FaultCode.MISSING_IMAGES, cause, UPLOAD_ACTION)


def check_image_coverage(
    sweeps: Sequence[SweepRecord], spans_s: Sequence[Span], interval_s: float, expected_count: int
) -> Fault | None:
    """Return a fault if `sweeps` leave a gap in `spans_s`, or without any are short of `expected_count`."""
    if not sweeps:
        cause = "No image of this night has been counted."
    elif spans_s:
        gap_s = _find_longest_gap_s([sweep.run.started_s for sweep in sweeps], spans_s)
        if gap_s <= max(MAX_GAP_INTERVALS * interval_s, MIN_GAP_S):
            return None
        cause = (
            f"{gap_s / 60:.0f} minutes of [schedule] windows have no image, "
            f"but [sweep] interval_s is {interval_s:g}."
        )
    elif len(sweeps) < MIN_IMAGE_FRACTION * expected_count:
        cause = (
            f"The night's image count is {len(sweeps)}, and that of the nights before it is {expected_count}."
        )
    else:
        return None
    return Fault(FaultCode.MISSING_IMAGES, cause, UPLOAD_ACTION)


def check_skipped_images(times_s: Sequence[float]) -> Fault | None:
    """Return a fault if the ascending capture times have a gap in their own cadence."""
    intervals_s = [later_s - earlier_s for earlier_s, later_s in pairwise(times_s)]
    usual_s = median_low(intervals_s or [0])
    gap_s = max(intervals_s, default=0)
    if gap_s <= max(MAX_GAP_INTERVALS * usual_s, MIN_GAP_S):
        return None
    cause = f"{gap_s / 60:.0f} minutes have no image, but the usual interval is {usual_s / 60:.0f} minutes."
    return Fault(FaultCode.MISSING_IMAGES, cause, UPLOAD_ACTION)


def check_calibrated_size(geometry: Geometry, calibrated: Geometry) -> Fault | None:
    """Return a fault if an image's size, in either orientation, is not that for which the scale holds."""
    sides_px = zip(_sort_sides_px(geometry), _sort_sides_px(calibrated), strict=True)
    if all(math.isclose(side_px, expected_px, rel_tol=SIZE_TOLERANCE) for side_px, expected_px in sides_px):
        return None
    return _build_size_fault(geometry, calibrated)


def check_downscaled_images(sweeps: Sequence[SweepRecord], evidence: FileEvidence) -> Fault | None:
    """Return a fault if a sweep has a lower resolution than another, but was counted at the same scale."""
    geometries = dict.fromkeys(sweep.geometry for sweep in sweeps if sweep.is_complete)
    for geometry, other in product(geometries, evidence.geometries):
        if geometry.px_per_mm == other.px_per_mm and _is_downscaled(geometry, other):
            return _build_size_fault(geometry, other)
    return None


def estimate_image_count(evidence: FileEvidence) -> int:
    return median_low(evidence.reference_counts or [0])


def check_unreadable_files(evidence: FileEvidence) -> Fault | None:
    if not evidence.unreadable_paths:
        return None
    first_path, *other_paths = evidence.unreadable_paths
    suffix = f" The same holds for {len(other_paths)} more." if other_paths else ""
    cause = f"{first_path} is truncated or unreadable, so it is not counted.{suffix}"
    return Fault(FaultCode.UNREADABLE_FILE, cause, "Upload the file again.")


def _sort_sides_px(geometry: Geometry) -> list[int]:
    return sorted([geometry.width_px, geometry.height_px])


def _is_downscaled(geometry: Geometry, original: Geometry) -> bool:
    short_px, long_px = _sort_sides_px(geometry)
    original_short_px, original_long_px = _sort_sides_px(original)
    factor = long_px / original_long_px
    return factor < 1 - SIZE_TOLERANCE and math.isclose(
        factor, short_px / original_short_px, rel_tol=SIZE_TOLERANCE
    )


def _build_size_fault(geometry: Geometry, expected: Geometry) -> Fault:
    cause = (
        f"An image has {geometry.width_px}×{geometry.height_px} px; expected "
        f"{expected.width_px}×{expected.height_px}, so [camera] px_per_mm may not hold for it."
    )
    return Fault(FaultCode.WRONG_SCALE, cause, SIZE_ACTION)


def _find_longest_gap_s(times_s: Sequence[float], spans_s: Sequence[Span]) -> float:
    return max(
        later_s - earlier_s
        for start_s, end_s in spans_s
        for earlier_s, later_s in pairwise([start_s, *(t for t in times_s if start_s < t < end_s), end_s])
    )
