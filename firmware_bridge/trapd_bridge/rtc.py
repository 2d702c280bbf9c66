"""Converts the PLC's real-time clock registers. They hold UTC, so daylight saving does not affect them."""

from collections.abc import Mapping
from datetime import datetime, timezone

BASE_YEAR = 2000


def encode_rtc_time(time: datetime) -> dict[str, int]:
    """Return the register values for `time`, in register order."""
    utc_time = time.astimezone(timezone.utc)
    return {
        "year": utc_time.year % 100,
        "weekday": utc_time.isoweekday(),
        "month": utc_time.month,
        "day": utc_time.day,
        "hour": utc_time.hour,
        "minute": utc_time.minute,
        "second": utc_time.second,
    }


def decode_rtc_time(values: Mapping[str, int]) -> datetime | None:
    """Return the time in the register `values`, or None if they are not a valid date and time."""
    # The year has four digits while M1016 is on.
    year = values["year"] + BASE_YEAR if values["year"] < 100 else values["year"]
    try:
        return datetime(
            year,
            values["month"],
            values["day"],
            values["hour"],
            values["minute"],
            values["second"],
            tzinfo=timezone.utc,
        )
    except ValueError:
        return None
