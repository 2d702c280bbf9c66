"""Decides whether a station is silent, and when it may sleep. Times are POSIX seconds."""

import math
from typing import Literal

from trapd.core.schedule import DAY, Schedule

StationState = Literal["online", "offline", "sleeping", "silent"]
# Many RTC alarms reach only 24 hours ahead. Out of season, the station thus also reports once a day.
MAX_SLEEP_S = 23 * 3600
# A command that is repeated all day must not drain the battery that the next night needs.
MAX_POWER_DOWN_DELAY_S = 3600.0


def get_station_state(
    last_seen_s: float, is_online: bool, sleeping_until_s: float | None, now_s: float, timeout_s: float
) -> StationState:
    """Return the station's state. It is silent `timeout_s` after its last message, or after its wake time."""
    expected_s = last_seen_s
    if sleeping_until_s is not None and not is_online:
        # A wrong clock at the station must not suppress the alert indefinitely.
        expected_s = min(max(sleeping_until_s, last_seen_s), last_seen_s + DAY.total_seconds())
    if now_s > expected_s + timeout_s:
        return "silent"
    if is_online:
        return "online"
    return "offline" if sleeping_until_s is None else "sleeping"


def find_next_window_s(schedule: Schedule, now_s: float) -> float:
    """Return the start of the current or next window, or infinity if this night and the next have none."""
    tonight = schedule.get_night(now_s)
    nights = filter(schedule.season.contains_night, (tonight, tonight + DAY))
    spans = (span for night in nights for span in schedule.get_spans(night))
    return next((start_s for start_s, end_s in spans if end_s > now_s), math.inf)


def plan_wake_time_s(
    schedule: Schedule, now_s: float, next_sweep_s: float | None, wake_lead_s: float, min_sleep_s: float
) -> float | None:
    """Return when a station that powers down at `now_s` must wake, or None if it must stay on.

    `next_sweep_s` may be outside the windows: a closing sweep can start late.
    """
    needed_s = min(find_next_window_s(schedule, now_s), next_sweep_s or math.inf)
    wake_s = min(needed_s - wake_lead_s, now_s + MAX_SLEEP_S)
    return wake_s if wake_s - now_s >= min_sleep_s else None


def is_power_down_due(work_idle_s: float, link_idle_s: float, is_delivering: bool, min_idle_s: float) -> bool:
    """Return whether a station that may sleep has been idle for `min_idle_s`.

    `work_idle_s` is the time since it last had work, and `link_idle_s` since its last command or delivery.
    The link delays the power-down by at most `MAX_POWER_DOWN_DELAY_S`.
    """
    if work_idle_s >= min_idle_s + MAX_POWER_DOWN_DELAY_S:
        return True
    return min(work_idle_s, link_idle_s) >= min_idle_s and not is_delivering
