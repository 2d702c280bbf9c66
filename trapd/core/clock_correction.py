"""Finds the boots whose year was set wrong, from the order of boots and the clocks that came after them.

The result depends only on the recorded boots, so a later boot undoes a correction that a wrong clock caused.
"""

from collections.abc import Sequence
from dataclasses import replace
from datetime import date, datetime, timezone
from itertools import pairwise

from trapd.core.clock import (
    MAX_OVERLAP_S,
    MIN_YEAR_ERROR_S,
    YEAR_S,
    Boot,
    is_whole_years,
)

# Consecutive dated boots whose times follow each other.
Segment = Sequence[Boot]


def correct_boots(boots: Sequence[Boot]) -> list[Boot]:
    """Return `boots`, with those in a wrong year shifted to the true one, or undated if that is unknown."""
    segments = _split_segments(boots)
    corrected: dict[str, Boot] = {}
    later = segments[-1] if segments else []
    is_later_confirmed = _is_confirmed(later)
    for index in reversed(range(len(segments) - 1)):
        segment = segments[index]
        offset_s: float | None = 0.0
        if is_later_confirmed or not _is_confirmed(segment):
            earlier = segments[index - 1] if index else []
            is_earlier_credible = earlier and (_is_confirmed(earlier) or not _is_confirmed(segment))
            earlier_end_s = earlier[-1].now_s if is_earlier_credible else None
            offset_s = _find_offset_s(segment, earlier_end_s, later[0].epoch_s, is_later_confirmed)
        if offset_s is None:
            corrected |= {boot.id: replace(boot, source="none") for boot in segment}
            continue
        later = [replace(boot, epoch_s=boot.epoch_s + offset_s) for boot in segment]
        corrected |= {boot.id: boot for boot in later}
        is_later_confirmed = is_later_confirmed or _is_confirmed(segment)
    return [corrected.get(boot.id, boot) for boot in boots]


def has_discontinuity(boots: Sequence[Boot]) -> bool:
    """Return whether the time went back between two dated boots, or forward by most of a year."""
    return len(_split_segments(boots)) > 1


def find_continuous_start_s(boots: Sequence[Boot]) -> float:
    """Return the epoch of the first dated boot since the time last went back or jumped by whole years."""
    segments = _split_segments(boots)
    for earlier, later in reversed(list(pairwise(segments))):
        gap_s = later[0].epoch_s - earlier[-1].now_s
        if gap_s < 0 or is_whole_years(gap_s):
            return later[0].epoch_s
    return segments[0][0].epoch_s


def _split_segments(boots: Sequence[Boot]) -> list[list[Boot]]:
    segments: list[list[Boot]] = []
    for boot in boots:
        if boot.source == "none":
            continue
        if segments and -MAX_OVERLAP_S < boot.epoch_s - segments[-1][-1].now_s < MIN_YEAR_ERROR_S:
            segments[-1].append(boot)
        else:
            segments.append([boot])
    return segments


def _is_confirmed(segment: Segment) -> bool:
    return any(boot.source == "network" for boot in segment)


def _find_offset_s(
    segment: Segment, earlier_end_s: float | None, later_start_s: float, is_later_confirmed: bool
) -> float | None:
    """Return what to add to the segment's times, or None if they are wrong by an unknown amount."""
    start_s = segment[0].epoch_s
    gap_s = later_start_s - segment[-1].now_s
    # The latest shift that ends before the later segment, and the one before it.
    years = (gap_s + MAX_OVERLAP_S) // YEAR_S
    offsets_s = [_get_year_offset_s(start_s, int(years) + step) for step in (1, 0, -1, -2)]
    offset_s, previous_offset_s, *_ = [value for value in offsets_s if value <= gap_s + MAX_OVERLAP_S]

    if earlier_end_s is not None and earlier_end_s <= later_start_s + MAX_OVERLAP_S:
        # The neighbors agree with each other, so the segment lies between them.
        min_offset_s = earlier_end_s - start_s - MAX_OVERLAP_S
        if min_offset_s <= 0 <= gap_s + MAX_OVERLAP_S:
            return 0.0
        if previous_offset_s < min_offset_s <= offset_s:
            return offset_s
        if abs(gap_s) >= MIN_YEAR_ERROR_S and not is_whole_years(gap_s):
            return None
    if gap_s > 0:
        # The station may have been off for a year, or the later clock may be the wrong one.
        is_manual = not _is_confirmed(segment) and any(boot.source != "plc" for boot in segment)
        is_behind = is_whole_years(gap_s) and is_later_confirmed and is_manual
        return offset_s if is_behind else 0.0
    if is_whole_years(gap_s):
        return offset_s
    return None if -gap_s >= MIN_YEAR_ERROR_S and not _is_confirmed(segment) else 0.0


def _get_year_offset_s(time_s: float, years: int) -> float:
    """Return by how much a change of the year alone moves `time_s`, leap days included."""
    month = datetime.fromtimestamp(time_s, timezone.utc).date().replace(day=1)
    return (date(month.year + years, month.month, 1) - month).total_seconds()
