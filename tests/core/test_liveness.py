from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from trapd.config.sensors import PowerConfig
from trapd.core.clock import MIN_PLAUSIBLE_TIME_S, Boot, ClockReadings, select_clock_source
from trapd.core.liveness import MAX_SLEEP_S, get_station_state, is_power_down_due, plan_wake_time_s
from trapd.core.schedule import Schedule, Season, Window

ZONE = ZoneInfo("Asia/Shanghai")
HOUR_S = 3600


def make_schedule(*windows, season="06-01 to 10-31"):
    return Schedule(
        tuple(map(Window.from_string, windows)), Season.from_string(season), 7200, ZONE, 28.2, 112.9
    )


def parse_time_s(text):
    return datetime.fromisoformat(f"2027-{text}").replace(tzinfo=ZONE).timestamp()


@pytest.mark.parametrize(
    ("is_online", "sleeping_until_h", "now_h", "expected_state"),
    [
        (True, None, 1, "online"),
        (True, None, 1.1, "silent"),
        (False, None, 1, "offline"),
        (False, None, 1.1, "silent"),
        (False, 11, 12, "sleeping"),
        (False, 11, 12.1, "silent"),
        (False, -5, 1, "sleeping"),
        (False, 9999, 25.1, "silent"),
    ],
)
def test_station_state_follows_last_message_and_wake_time(is_online, sleeping_until_h, now_h, expected_state):
    sleeping_until_s = sleeping_until_h and sleeping_until_h * HOUR_S
    assert get_station_state(0, is_online, sleeping_until_s, now_h * HOUR_S, HOUR_S) == expected_state


@pytest.mark.parametrize(
    ("now", "next_sweep", "expected_wake"),
    [
        ("07-01T07:00", None, "07-01T17:50"),
        ("07-01T13:00", "07-01T18:00", "07-01T17:50"),
        ("07-01T17:30", "07-01T18:00", None),
        ("07-01T18:05", "07-01T20:00", None),
        ("07-01T22:01", "07-01T22:00", None),
        ("07-01T22:10", "07-02T04:00", "07-02T03:50"),
        ("06-01T07:00", None, "06-01T17:50"),
    ],
    ids=["morning", "afternoon", "too_short", "lamp_on", "closing_sweep", "between_windows", "first_night"],
)
def test_wake_time_precedes_next_window(now, next_sweep, expected_wake):
    schedule = make_schedule("18:00 to 22:00", "04:00 to 06:00")
    wake_s = plan_wake_time_s(schedule, parse_time_s(now), next_sweep and parse_time_s(next_sweep), 600, 1800)
    assert wake_s == (expected_wake and parse_time_s(expected_wake))


def test_wake_time_is_daily_out_of_season():
    now_s = parse_time_s("01-10T19:00")
    assert plan_wake_time_s(make_schedule("18:00 to 22:00"), now_s, None, 600, 1800) == now_s + MAX_SLEEP_S


@pytest.mark.parametrize(
    "window", ["sunset to sunrise", "18:00 to 06:30", "12:00 to 12:00", "11:00 to 11:30"]
)
def test_sleep_overlaps_no_window(window):
    schedule = make_schedule(window)
    start_s = parse_time_s("05-29T00:00")
    nights = [schedule.get_night(start_s + day * 24 * HOUR_S) for day in range(10)]
    spans = [
        span for night in filter(schedule.season.contains_night, nights) for span in schedule.get_spans(night)
    ]
    for now_s in range(int(start_s), int(start_s) + 6 * 24 * HOUR_S, 1000):
        wake_s = plan_wake_time_s(schedule, now_s, None, 600, 1800)
        assert wake_s is None or all(end_s <= now_s or wake_s + 600 <= first_s for first_s, end_s in spans)


@pytest.mark.parametrize(
    ("work_idle_s", "link_idle_s", "is_delivering", "min_idle_s", "expected"),
    [
        (600, 600, False, 600, True),
        (599, 600, False, 600, False),
        (4199, 60, False, 600, False),
        (4200, 60, True, 600, True),
        (10, 10, True, 0, False),
        (10, 10, False, 0, True),
    ],
)
def test_link_delays_power_down_by_one_hour_at_most(
    work_idle_s, link_idle_s, is_delivering, min_idle_s, expected
):
    assert is_power_down_due(work_idle_s, link_idle_s, is_delivering, min_idle_s) == expected


def test_clock_is_trusted_offline_after_shortest_default_sleep():
    start_s = MIN_PLAUSIBLE_TIME_S
    previous_boot = Boot("first", 1000, start_s, "system", start_s)
    # The shutdown takes two minutes of the sleep.
    wake_s = previous_boot.now_s + PowerConfig().min_sleep_s - 120
    readings = ClockReadings(uptime_s=30, system_s=wake_s + 30, is_synchronized=False, plc_s=None)
    assert select_clock_source(Boot("second", 30, wake_s), [previous_boot], readings).source == "system"
