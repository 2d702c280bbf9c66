"""Parses an image's capture time from its name and its EXIF fields. No time is ever guessed."""

import math
import re
import unicodedata
from datetime import datetime, timedelta, timezone, tzinfo
from pathlib import PurePath
from typing import NamedTuple

# A camera whose clock was reset reports 1970, 1980, 2000 or 2001.
MIN_YEAR = 2002
MAX_YEAR = 2099
# A name's time may be that of a delayed upload. An EXIF time that is older still is from a reset clock.
MAX_UPLOAD_DELAY = timedelta(days=300)

# A field may lack its leading zero only between separators.
_FIELD = r"(?:\d\d|(?<!\d)\d(?!\d))"
_DATE = rf"(?P<year>20\d\d)[-_.:/年]?(?![2-9]\d)(?P<month>{_FIELD})[-_.:/月]?(?P<day>{_FIELD})日?"
_TIME = rf"""
    (?P<hour>{_FIELD}) (?: (?P<separator>[-_.:]?) | [h时点] ) (?P<minute>\d\d|(?<!\d)\d(?=[-_.:m分])) [m分]?
    (?: (?(separator)(?P=separator)) (?P<second>{_FIELD}) [s秒]? (?: \d{{3}}(?:\d{{3}})? | \.\d+ )? )? (?!\d)
    (?: [ _]? (?P<meridiem>[ap]m) (?![a-z]) )?
"""
# Unless a T marks the time as ISO 8601, digits after a hyphen are a sequence number.
_OFFSET = r"(?P<offset> z(?![a-z]) | [ _]?utc(?![-+]) | (?(iso)[-+]|\+) [01]\d :? (?:00|30|45) (?!\d) )?"
_TIMESTAMP_PATTERN = re.compile(
    rf"(?<!\d) {_DATE} (?: (?P<iso>t) | \ at\  | [-_./ ]{{0,3}} ) {_TIME} {_OFFSET}",
    re.VERBOSE | re.IGNORECASE,
)
# In a directory that is named by date, six plain digits may be a sequence number.
_TIME_OF_DAY_PATTERN = re.compile(r"\d\d[-_.:]\d\d[-_.:]\d\d(?!\d)")


class ExifTimes(NamedTuple):
    """Each is a date and time as EXIF spells it, followed by its UTC offset if it has one."""

    original: str = ""
    # An editor overwrites this one.
    modified: str = ""


def select_capture_time(
    path: PurePath, exif: ExifTimes, zone: tzinfo, max_time_s: float = math.inf
) -> datetime | None:
    """Return the time of the image at the relative `path`, or None. A time with no offset is in `zone`.

    The name's time overrides an EXIF time that is far earlier, or after `max_time_s`.
    """
    name_time = parse_path_time(path, zone)
    exif_time = _parse_exif_time(exif.original, zone)
    if name_time and exif_time:
        is_clock_wrong = name_time - exif_time > MAX_UPLOAD_DELAY or exif_time.timestamp() > max_time_s
        return name_time if is_clock_wrong else exif_time
    return exif_time or name_time or _parse_exif_time(exif.modified, zone)


def parse_path_time(path: PurePath, zone: tzinfo) -> datetime | None:
    """Return the time in the name, or the time of day in the name on the date in its directories."""
    is_time_of_day = _TIME_OF_DAY_PATTERN.match(path.stem)
    name_time = parse_timestamp(path.stem, zone)
    if name_time or not is_time_of_day:
        return name_time
    return parse_timestamp(str(path.parent / path.stem), zone)


def parse_timestamp(text: str, zone: tzinfo) -> datetime | None:
    """Return the year-first date and time in `text`. Return None if it has none, or several that differ."""
    matches = _TIMESTAMP_PATTERN.finditer(unicodedata.normalize("NFKC", text))
    times = {_build_time(match, zone) for match in matches} - {None}
    return times.pop() if len(times) == 1 else None


def _parse_exif_time(text: str, zone: tzinfo) -> datetime | None:
    return parse_timestamp(text.replace(" ", "T", 1), zone)


def _build_time(match: re.Match[str], zone: tzinfo) -> datetime | None:
    year, month, day, hour, minute = map(int, match.group("year", "month", "day", "hour", "minute"))
    if not MIN_YEAR <= year <= MAX_YEAR:
        return None
    if match["meridiem"] and hour <= 12:
        hour = hour % 12 + (12 if match["meridiem"].lower() == "pm" else 0)
    if match["offset"]:
        zone = _parse_offset(match["offset"])
    try:
        return datetime(year, month, day, hour, minute, int(match["second"] or 0), tzinfo=zone)
    except ValueError:
        return None


def _parse_offset(text: str) -> timezone:
    if text[0] not in "+-":
        return timezone.utc
    offset = timedelta(hours=int(text[1:3]), minutes=int(text[-2:]))
    return timezone(-offset if text[0] == "-" else offset)
