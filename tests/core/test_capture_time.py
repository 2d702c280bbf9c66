from datetime import datetime
from pathlib import PurePath
from zoneinfo import ZoneInfo

import pytest

from trapd.core.capture_time import ExifTimes, select_capture_time

ZONE = ZoneInfo("Asia/Shanghai")


def select_local_time(name, original="", modified=""):
    capture_time = select_capture_time(PurePath(name), ExifTimes(original, modified), ZONE)
    return capture_time and capture_time.astimezone(ZONE).replace(tzinfo=None)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("2026-06-08T22-09.jpg", "2026-06-08 22:09"),
        ("20260608220900.jpg", "2026-06-08 22:09"),
        ("202606082209.jpg", "2026-06-08 22:09"),
        ("IMG_20260608_220937.JPG", "2026-06-08 22:09:37"),
        ("IMG_20260608_220937_1.jpg", "2026-06-08 22:09:37"),
        ("PXL_20260608_220937123.jpg", "2026-06-08 22:09:37"),
        ("20260608T220937.jpg", "2026-06-08 22:09:37"),
        ("2026-06-08 22:09:37.250.jpg", "2026-06-08 22:09:37"),
        ("2026-06-08_22-09-37-512000.jpg", "2026-06-08 22:09:37"),
        ("2026_06_08__22_09_37_HDR0.jpg", "2026-06-08 22:09:37"),
        ("2026.06.08 22.09.37.jpg", "2026-06-08 22:09:37"),
        ("2026-06-08_22h09m37s.jpg", "2026-06-08 22:09:37"),
        ("2026-6-8 2-9-7.jpg", "2026-06-08 02:09:07"),
        ("2026-6-8 2-09.jpg", "2026-06-08 02:09"),
        ("2026年6月8日22时09分37秒.jpg", "2026-06-08 22:09:37"),
        ("2026-06-08 22\uff1a09.jpg", "2026-06-08 22:09"),
        ("Photo 2026-06-08 at 10.09.37 PM.jpg", "2026-06-08 22:09:37"),
        ("2026-06-08 12.09.37 am.jpg", "2026-06-08 00:09:37"),
        ("192.168.1.64_01_20260608220937123_TIMING.jpg", "2026-06-08 22:09:37"),
        ("860123456789012-20260608220937-snapshot.jpg", "2026-06-08 22:09:37"),
        ("trap2026_2026-06-08T22-09.jpg", "2026-06-08 22:09"),
        ("2026-06-08T22-09 (1).jpg", "2026-06-08 22:09"),
        ("2026-06-08T22-09_01.jpg", "2026-06-08 22:09"),
        ("20260608_220937-0100.jpg", "2026-06-08 22:09:37"),
        ("2026-06-08T14-09-37Z.jpg", "2026-06-08 22:09:37"),
        ("20260608_140937_UTC.jpg", "2026-06-08 22:09:37"),
        ("2026-06-08T19-39-37+0530.jpg", "2026-06-08 22:09:37"),
        ("2026-06-08T09:09:37-05:00.jpg", "2026-06-08 22:09:37"),
        ("2026/06/08/22-09-37.jpg", "2026-06-08 22:09:37"),
        ("2026-06-08/22.09.37.jpg", "2026-06-08 22:09:37"),
        ("2026-06-07/2026-06-08T02-09.jpg", "2026-06-08 02:09"),
    ],
)
def test_name_gives_capture_time(name, expected):
    assert select_local_time(name) == datetime.fromisoformat(expected)


@pytest.mark.parametrize(
    "name",
    [
        "IMG_0001.jpg",
        "2026-06-08.jpg",
        "20260608.jpg",
        "2026-06-08_12.jpg",
        "2026-06-08_123.jpg",
        "2026-06-08-1-2.jpg",
        "IMG-20260608-WA0001.jpg",
        "08-06-2026 22-09.jpg",
        "2026-13-08T22-09.jpg",
        "2026-02-30T22-09.jpg",
        "20260608_256100.jpg",
        "20000101_000312.jpg",
        "1780956540.jpg",
        "9920260608220900.jpg",
        "2026-06-08/000001.jpg",
        "backup_2026-06-10_12-00/IMG_1.jpg",
        "20260608_220900_to_20260609_040000.jpg",
    ],
)
def test_name_without_one_time_gives_none(name):
    assert select_local_time(name) is None


@pytest.mark.parametrize(
    ("name", "original", "modified", "expected"),
    [
        ("IMG_1.jpg", "2026:06:08 22:09:37", "2026:07:01 09:00:00", "2026-06-08 22:09:37"),
        ("IMG_1.jpg", "2026:06:08 09:09:37-05:00", "", "2026-06-08 22:09:37"),
        ("IMG_1.jpg", "", "2026:06:08 22:09:37", "2026-06-08 22:09:37"),
        ("20260611080000.jpg", "2026:06:08 22:09:37", "", "2026-06-08 22:09:37"),
        ("20260608220900.jpg", "", "2026:07:01 09:00:00", "2026-06-08 22:09"),
        ("20260608220900.jpg", "2015:01:01 00:03:12", "", "2026-06-08 22:09"),
        ("20260608220900.jpg", "0000:00:00 00:00:00", "", "2026-06-08 22:09"),
        ("IMG_1.jpg", "1970:01:01 00:03:12", "2000:01:01 00:03:12", None),
    ],
)
def test_exif_time_takes_precedence_unless_its_clock_was_reset(name, original, modified, expected):
    assert select_local_time(name, original, modified) == (expected and datetime.fromisoformat(expected))


def test_name_overrides_exif_time_in_future():
    exif = ExifTimes("2099:01:01 00:00:00")
    capture_time = select_capture_time(PurePath("20260608220900.jpg"), exif, ZONE, max_time_s=1.8e9)
    assert capture_time == datetime(2026, 6, 8, 22, 9, tzinfo=ZONE)
