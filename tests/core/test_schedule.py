import re
from datetime import date, datetime, time, timedelta
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.station_harness import build_scripted_config
from trapd.core.schedule import Season, Window, parse_time_of_day

BERLIN = {"timezone": "Europe/Berlin"}
NANJING = {"latitude": 32.06, "longitude": 118.8}


def build_schedule(interval_s=3600, **settings):
    return build_scripted_config(Path(), schedule=settings, sweep={"interval_s": interval_s}).build_schedule()


def simulate_start_times(schedule, boot_time, sweep_duration_s=400):
    """Return the local start times of the sweeps from `boot_time` to the end of its night."""
    now_s = datetime.fromisoformat(boot_time).replace(tzinfo=schedule.zone).timestamp()
    night = schedule.get_night(now_s)
    last_started_s = None
    start_times = []
    while schedule.get_night(now_s) == night:
        sweep = schedule.find_next_sweep(now_s, last_started_s)
        if sweep is None:
            break
        last_started_s = max(now_s, sweep.start_s)
        start_times.append(f"{schedule.to_local_time(last_started_s):%H:%M}")
        now_s = last_started_s + sweep_duration_s
    return " ".join(start_times)


@pytest.mark.parametrize(
    ("settings", "boot_time", "expected"),
    [
        ({}, "2027-07-01 13:00", "18:00 19:00 20:00 21:00 22:00"),
        ({}, "2027-07-01 19:20", "19:20 20:00 21:00 22:00"),
        ({}, "2027-07-01 19:55", "19:55 21:00 22:00"),
        ({}, "2027-07-01 22:01", ""),
        ({"season": "07-02 to 10-31"}, "2027-07-01 13:00", ""),
        ({"season": "11-01 to 02-29", "windows": "23:00 to 01:30"}, "2028-03-01 00:10", "00:10 01:00 01:30"),
        (
            {"windows": ["04:00-05:00", "19:00-20:00", "19:30-21:00"]},
            "2027-07-01 13:00",
            "19:00 20:00 21:00 04:00 05:00",
        ),
        (BERLIN | {"windows": "01:00 to 04:00"}, "2027-03-27 13:00", "01:00 03:00 04:00"),
        (BERLIN | {"windows": "01:00 to 04:00"}, "2027-10-30 13:00", "01:00 02:00 02:00 03:00 04:00"),
        (BERLIN | {"windows": "02:10 to 02:40"}, "2027-10-30 13:00", "02:10 02:40"),
        (NANJING | {"windows": "sunset+30min to 21:00"}, "2027-06-21 13:00", "19:43 20:43 21:00"),
        (NANJING | {"windows": "sunrise-60min to sunrise"}, "2027-06-21 13:00", "03:59 04:59"),
        (NANJING | {"windows": "sunset to 18:00"}, "2027-06-21 13:00", ""),
        ({"latitude": 80.0, "longitude": 118.0, "windows": "sunset to sunrise"}, "2027-06-21 13:00", ""),
        ({"windows": "12:00 to 12:00"}, "2027-07-01 09:30", "09:30 10:00 11:00 11:59"),
    ],
)
def test_sweep_start_times(settings, boot_time, expected):
    assert simulate_start_times(build_schedule(**settings), boot_time) == expected


def test_sweeps_longer_than_interval_run_consecutively_without_catch_up():
    schedule = build_schedule(interval_s=600)
    assert simulate_start_times(schedule, "2027-07-01 20:00", sweep_duration_s=3000) == "20:00 20:50 21:40"


@pytest.mark.parametrize(
    ("zone", "latitude", "longitude"), [("Asia/Dhaka", 24.0, 90.0), ("Asia/Kolkata", 23.0, 80.0)]
)
def test_spans_exist_every_night_where_sunrise_crosses_midnight_utc(zone, latitude, longitude):
    schedule = build_schedule(
        timezone=zone, latitude=latitude, longitude=longitude, windows="sunset to sunrise"
    )
    nights = [date(2027, 1, 1) + timedelta(days) for days in range(365)]
    end_times_s = [end_s for night in nights for _, end_s in schedule.get_spans(night)]
    assert np.diff(end_times_s).tolist() == pytest.approx([86_400] * 364, abs=90)


@given(
    st.dates(date(2027, 1, 1), date(2030, 1, 1)),
    st.sampled_from(["Asia/Shanghai", "Europe/Berlin", "America/Santiago", "Australia/Lord_Howe"]),
    st.sampled_from(["18:00 to 06:00", "12:00 to 12:00", "00:00 to 02:30", "22:00 to 24:00"]),
)
def test_span_lies_within_its_night(night, zone, window):
    schedule = build_schedule(timezone=zone, windows=window)
    ((start_s, end_s),) = schedule.get_spans(night)
    assert schedule.get_night(start_s) == night
    assert schedule.get_night(end_s) == night


@pytest.mark.parametrize(
    "text", ["18:00-22:00", "18:00 – 22:00", " 18\uff1a00\uff5e22\uff1a00", "18:00至22:00", "18.00 TO 22.00"]
)
def test_window_parser_accepts_typing_variants(text):
    assert Window.from_string(text) == Window.from_string("18:00 to 22:00")


@pytest.mark.parametrize(
    "text", ["evening", "22:00 to 18:00", "08:00 to 13:00", "sunrise to sunset", "sunset+30min to sunset"]
)
def test_window_parser_rejects_invalid_or_reversed_window(text):
    with pytest.raises(ValueError, match=re.escape(text)):
        Window.from_string(text)


@pytest.mark.parametrize("text", ["June", "31-10 to 01-06", "02-30 to 10-31"])
def test_season_parser_rejects_invalid_dates(text):
    with pytest.raises(ValueError, match=text):
        Season.from_string(text)


@pytest.mark.parametrize("night", [date(2027, 11, 1), date(2028, 3, 31)])
def test_season_across_new_year_has_one_start_year(night):
    assert Season.from_string("11-01 to 03-31").get_start_year(night) == 2027


def test_time_of_day_parser_accepts_clock_time():
    assert parse_time_of_day("7.05") == time(7, 5)


@pytest.mark.parametrize("text", ["sunrise", "25:00", "07:60"])
def test_time_of_day_parser_rejects_other_text(text):
    with pytest.raises(ValueError, match=text):
        parse_time_of_day(text)
