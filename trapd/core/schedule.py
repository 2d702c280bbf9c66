"""The sweep schedule, and parsers for its windows and season.

Times are POSIX seconds. A night runs from noon to noon, and is named by the date of its dusk.
"""

import re
import unicodedata
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta, timezone
from functools import lru_cache, partial
from zoneinfo import ZoneInfo

from apscheduler.triggers.cron import CronTrigger
from apscheduler.triggers.interval import IntervalTrigger
from astral import Observer, sun

# A start and an end time.
Span = tuple[float, float]
DAY = timedelta(days=1)
NOON_MIN = 12 * 60
DAY_MIN = 24 * 60
# A window's closing sweep may start this late, if the previous sweep overran.
MAX_CLOSING_DELAY_S = 900.0
# A sweep that starts this close to a window's end, at most, is its closing sweep.
MAX_CLOSING_LEAD_S = 60
# A window that runs to noon ends this much earlier, so that its closing sweep belongs to the same night.
NOON_MARGIN_S = 5.0

# Its groups are the hour, minute, sun event and offset.
_EDGE_PATTERN = r"(?:(\d{1,2})[:.](\d\d)|(sunset|sunrise)(?:([+-]\d{1,3})min)?)"
_SEPARATOR_PATTERN = r"(?:to|-|~|至)"
_MONTH_DAY_PATTERN = r"(\d{1,2})-(\d{1,2})"
_LEAP_YEAR = 2028


@dataclass(frozen=True)
class WindowEdge:
    # After local midnight, or after `sun_event`.
    minutes: int
    # "sunset" or "sunrise".
    sun_event: str | None = None


@dataclass(frozen=True)
class Window:
    """A period of each night in which the lamp is on and sweeps run."""

    start: WindowEdge
    end: WindowEdge

    @classmethod
    def from_string(cls, text: str) -> "Window":
        match = re.fullmatch(_EDGE_PATTERN + _SEPARATOR_PATTERN + _EDGE_PATTERN, _normalize_text(text))
        if not match:
            raise ValueError(f'{text!r} must look like "18:00 to 22:00" or "sunset+30min to sunrise-60min"')
        start = _parse_edge(*match.groups()[:4])
        end = _parse_edge(*match.groups()[4:])
        if _is_reversed(start, end):
            raise ValueError(f"{text!r} must end after it starts, and by noon, when the next night begins")
        return cls(start, end)


@dataclass(frozen=True)
class Season:
    """The first and last night of each year's monitoring, as (month, day). It may span the new year."""

    first: tuple[int, int]
    last: tuple[int, int]

    @classmethod
    def from_string(cls, text: str) -> "Season":
        pattern = _MONTH_DAY_PATTERN + _SEPARATOR_PATTERN + _MONTH_DAY_PATTERN
        match = re.fullmatch(pattern, _normalize_text(text))
        if match:
            first_month, first_day, last_month, last_day = map(int, match.groups())
            with suppress(ValueError):
                first = date(_LEAP_YEAR, first_month, first_day)
                last = date(_LEAP_YEAR, last_month, last_day)
                return cls((first.month, first.day), (last.month, last.day))
        raise ValueError(f'{text!r} must look like "06-01 to 10-31", month first')

    def contains_night(self, night: date) -> bool:
        month_day = (night.month, night.day)
        if self.first <= self.last:
            return self.first <= month_day <= self.last
        return month_day >= self.first or month_day <= self.last

    def get_start_year(self, night: date) -> int:
        """Return the year in which the latest season up to `night` began."""
        return night.year if (night.month, night.day) >= self.first else night.year - 1


@dataclass(frozen=True)
class ScheduledSweep:
    start_s: float
    # The lamp is on from this time until the sweep ends.
    window_start_s: float


@dataclass(frozen=True)
class ScheduleChange:
    """What was scheduled in a night before its schedule was changed. That part of its plan stands."""

    time_s: float
    earlier_spans_s: tuple[Span, ...]
    earlier_interval_s: float


@dataclass
class Schedule:
    """A daemon's services share one instance, which `copy_from` updates when the office changes it."""

    windows: tuple[Window, ...]
    season: Season
    interval_s: float
    zone: ZoneInfo
    latitude: float
    longitude: float
    change: ScheduleChange | None = None

    def copy_from(self, other: "Schedule") -> None:
        vars(self).update(vars(other))

    def record_change(self, time_s: float) -> ScheduleChange:
        """Return the `change` of a schedule that replaces this one at `time_s`."""
        night = self.get_night(time_s)
        spans_s = self.get_spans(night) if self.season.contains_night(night) else ()
        earlier_spans_s = tuple(
            (start_s, min(end_s, time_s)) for start_s, end_s in spans_s if start_s < time_s
        )
        return ScheduleChange(
            time_s, earlier_spans_s, self.get_max_interval_s(night) if earlier_spans_s else 0
        )

    def to_local_time(self, time_s: float) -> datetime:
        return datetime.fromtimestamp(int(time_s), self.zone)

    def get_night(self, time_s: float) -> date:
        local_time = self.to_local_time(time_s)
        return local_time.date() if local_time.hour >= 12 else local_time.date() - DAY

    def get_noon_s(self, night: date) -> float:
        """Return the time at which `night` begins."""
        return datetime.combine(night, time(12), self.zone).timestamp()

    def get_spans(self, night: date) -> tuple[Span, ...]:
        """Return the night's windows as times, sorted, with overlapping or adjacent ones merged."""
        spans_s = _compute_spans(self.windows, self.zone, self.latitude, self.longitude, night)
        change = self._get_change(night)
        if change is None:
            return spans_s
        later_spans_s = [
            (max(start_s, change.time_s), end_s)
            for start_s, end_s in spans_s
            if end_s > change.time_s and self.season.contains_night(night)
        ]
        return _merge_spans([*change.earlier_spans_s, *later_spans_s])

    def get_max_interval_s(self, night: date | None) -> float:
        """Return the longest interval that was in effect during `night`."""
        change = self._get_change(night)
        return max(self.interval_s, change.earlier_interval_s) if change else self.interval_s

    def _get_change(self, night: date | None) -> ScheduleChange | None:
        change = self.change
        return change if change and self.get_night(change.time_s) == night else None

    def find_next_sweep(self, now_s: float, last_started_s: float | None) -> ScheduledSweep | None:
        """Return the current night's next sweep, which may be overdue, or None if it has no more.

        A window has a sweep at its start, after each `interval_s`, and at its end. Missed ones are skipped.
        """
        night = self.get_night(now_s)
        # A window that a new season cuts short still has its closing sweep.
        if not self.season.contains_night(night) and self._get_change(night) is None:
            return None
        closing_lead_s = min(MAX_CLOSING_LEAD_S, self.interval_s / 4)
        for start_s, end_s in self.get_spans(night):
            if last_started_s is None or last_started_s < start_s:
                if now_s < end_s:
                    return ScheduledSweep(start_s, window_start_s=start_s)
            elif last_started_s < end_s - closing_lead_s and now_s < end_s + MAX_CLOSING_DELAY_S:
                next_start_s = self._find_next_interval_s(start_s, last_started_s)
                return ScheduledSweep(min(next_start_s, end_s), window_start_s=start_s)
        return None

    def _find_next_interval_s(self, window_start_s: float, last_started_s: float) -> float:
        trigger = IntervalTrigger(seconds=self.interval_s or 1e-3, start_date=_to_utc(window_start_s))
        # A sweep that started off schedule, as after a boot, is not followed immediately by another.
        earliest_s = last_started_s + self.interval_s / 4 + 1e-3
        return float(trigger.get_next_fire_time(None, _to_utc(earliest_s)).timestamp())


def parse_time_of_day(text: str) -> time:
    match = re.fullmatch(_EDGE_PATTERN, _normalize_text(text))
    edge = _parse_edge(*match.groups()) if match else None
    if edge is None or edge.sun_event:
        raise ValueError(f'{text!r} must look like "07:00"')
    return time(*divmod(edge.minutes, 60))


def _normalize_text(text: str) -> str:
    """Fold full-width characters (Chinese keyboards) and long dashes to ASCII, and remove whitespace."""
    text = unicodedata.normalize("NFKC", text)
    text = re.sub("[–—\u2212]", "-", text)
    return re.sub(r"\s", "", text).lower()


def _parse_edge(hour: str | None, minute: str, sun_event: str | None, offset: str | None) -> WindowEdge:
    if hour is None:
        return WindowEdge(int(offset or 0), sun_event)
    minutes = 60 * int(hour) + int(minute)
    if int(minute) > 59 or minutes > DAY_MIN:
        raise ValueError(f"{hour}:{minute} is not a time of day")
    return WindowEdge(minutes % DAY_MIN)


def _is_reversed(start: WindowEdge, end: WindowEdge) -> bool:
    """Return whether `end` precedes `start` in every night. A mix of clock and sun depends on the date."""
    if start.sun_event is None and end.sun_event is None:
        return (start.minutes - NOON_MIN) % DAY_MIN > (end.minutes - NOON_MIN - 1) % DAY_MIN
    if start.sun_event == end.sun_event:
        return start.minutes >= end.minutes
    return start.sun_event == "sunrise" and end.sun_event == "sunset"


@lru_cache(maxsize=8)
def _compute_spans(
    windows: tuple[Window, ...], zone: ZoneInfo, latitude: float, longitude: float, night: date
) -> tuple[Span, ...]:
    schedule = Schedule(windows, Season.from_string("01-01 to 12-31"), 0, zone, latitude, longitude)
    night_start_s = schedule.get_noon_s(night)
    night_end_s = schedule.get_noon_s(night + DAY) - NOON_MARGIN_S
    spans = []
    for window in schedule.windows:
        # astral raises ValueError near the poles, where the sun may neither set nor rise.
        with suppress(ValueError):
            start_s = max(_find_next_occurrence_s(schedule, window.start, night_start_s), night_start_s)
            end_s = min(_find_next_occurrence_s(schedule, window.end, night_start_s + 1), night_end_s)
            if start_s < end_s:
                spans.append((start_s, end_s))
    return _merge_spans(spans)


def _merge_spans(spans: list[Span]) -> tuple[Span, ...]:
    merged: list[Span] = []
    for start_s, end_s in sorted(spans):
        if merged and start_s <= merged[-1][1]:
            previous_start_s, previous_end_s = merged[-1]
            merged[-1] = (previous_start_s, max(end_s, previous_end_s))
        else:
            merged.append((start_s, end_s))
    return tuple(merged)


def _find_next_occurrence_s(schedule: Schedule, edge: WindowEdge, after_s: float) -> float:
    """Return the first occurrence only, so that the hour repeated by DST does not open a second window."""
    after = schedule.to_local_time(after_s)
    if edge.sun_event is None:
        trigger = CronTrigger(hour=edge.minutes // 60, minute=edge.minutes % 60, timezone=schedule.zone)
        return float(trigger.get_next_fire_time(None, after).timestamp())
    days = (after.date() + DAY * offset for offset in range(3))
    event_times_s = (_compute_sun_event_s(schedule, edge.sun_event, day) for day in days)
    return round(next(time_s for time_s in event_times_s if time_s >= after_s)) + 60 * edge.minutes


def _compute_sun_event_s(schedule: Schedule, sun_event: str, day: date) -> float:
    observer = Observer(schedule.latitude, schedule.longitude)
    compute_event = partial(
        sun.sunset if sun_event == "sunset" else sun.sunrise, observer, tzinfo=schedule.zone
    )
    try:
        return compute_event(day).timestamp()
    except ValueError:
        # astral finds one event per UTC day, so it misses the sunrise that crosses 00:00 UTC, as in India.
        return (compute_event(day - DAY).timestamp() + compute_event(day + DAY).timestamp()) / 2


def _to_utc(time_s: float) -> datetime:
    return datetime.fromtimestamp(time_s, timezone.utc)
