import os
import random
import shutil
from io import BytesIO

import pytest
from PIL import Image

from support.directory_station import DirectoryStation, render_image
from support.station_harness import fail_journal_writes, make_correction, overwrite_bytes, query_rows
from trapd.acquisition.source import AcquisitionError
from trapd.core.faults import FaultCode
from trapd.core.records import KEYS_PER_SWEEP
from trapd.station import directory_worker
from trapd.station.db import sweeps
from trapd.station.review.crops import CropProvider
from trapd.vision.image_io import decode_image


@pytest.fixture
def station(tmp_path):
    return DirectoryStation(tmp_path)


def test_emptied_night_is_sum_of_images_from_noon_to_noon(station):
    # Insects lie at the same positions in successive images, and are different ones all the same.
    station.write_file("2026/06/2026-06-04T15-58.jpg", range(1))
    station.write_file("2026/06/IMG_20260604_220900.JPG", range(20))
    station.write_file("20260605115959.jpeg", range(20))
    station.write_file("20260606120000.png", render_image(range(3), "PNG", width_px=400))
    station.write_file("DSC_1.jpg", render_image(range(4), exif_time="2026:06:06 23:00:00"))
    station.write_file("DSC_2.tif", render_image(range(5), "TIFF", "2026:06:07 13:00:00", "+14:00"))
    station.run_once()
    assert station.get_results() == {
        "2026-06-04": (41, "complete"),
        "2026-06-05": (None, "missing_images"),
        "2026-06-06": (12, "complete"),
    }
    night = station.list_nights()[0]
    assert night.method == "retaining"
    assert not any(night.carried_over.values())
    assert 0 < night.group_intervals["planthopper"][0] <= 41 <= night.group_intervals["planthopper"][1]


@pytest.mark.parametrize("plate_kind", ["live", "retaining"])
def test_first_image_of_night_is_counted_except_for_insects_that_stayed(tmp_path, plate_kind):
    station = DirectoryStation(tmp_path, plate_kind, schedule={"windows": "21:55 to 22:05"})
    station.write_file("2026-06-04T22-00.jpg", range(20))
    station.write_file("2026-06-05T22-00.jpg", range(27))
    station.write_file("2026-06-06T22-00.jpg", range(100, 130))
    station.run_once()
    assert list(station.get_results().values()) == [(20, "complete"), (7, "complete"), (30, "complete")]


@pytest.mark.parametrize("plate_kind", ["live", "retaining", "emptied"])
def test_nights_do_not_depend_on_order_or_repetition_of_files(tmp_path, plate_kind):
    files = {
        f"2026-06-{day:02d}T{hour}-00.jpg": render_image(range(6 * day + hour - 20))
        for day in (1, 2, 3, 5, 6, 7, 8, 9)
        for hour in (20, 23)
    }
    ordered = DirectoryStation(tmp_path / "ordered", plate_kind)
    for name, content in files.items():
        ordered.write_file(name, content)
    ordered.run_once()

    shuffled = DirectoryStation(tmp_path / "shuffled", plate_kind)
    names = random.Random(0).sample([*files, *files], 2 * len(files))
    for index, name in enumerate(names):
        shuffled.write_file(f"{index % 3}/{name}", files[name])
        if index % 8 == 7:
            shuffled.run_once()

    ignored_fields = {"id", "time", "revision", "database_id"}
    assert [night.model_dump(exclude=ignored_fields) for night in shuffled.list_nights()] == [
        night.model_dump(exclude=ignored_fields) for night in ordered.list_nights()
    ]
    assert shuffled.counter.frame_count == len(files)


def test_copies_count_once_and_different_images_of_one_second_both_count(station):
    station.write_file("20260608220937.jpg", range(5))
    station.write_file("2026-06-08T22-09 (1).jpg", range(5))
    station.write_file("DSC_1.jpg", render_image(range(5), exif_time="2026:06:08 22:09:37"))
    station.write_file("20260608220937_2.jpg", range(10, 17))
    station.run_once()
    assert station.get_results() == {"2026-06-08": (12, "complete")}


def test_replaced_file_counts_again_only_with_another_capture_time(station):
    for insect_count, exif_time in [(5, "22:00:00"), (6, "22:00:00"), (30, "23:00:00")]:
        station.write_file(
            "latest.jpg", render_image(range(insect_count), exif_time=f"2026:06:08 {exif_time}")
        )
        station.run_once()
    assert station.get_results() == {"2026-06-08": (35, "complete")}


@pytest.mark.parametrize("completed_name", ["2026-06-08T23-00.jpg", "again/20260608230012.jpg"])
def test_truncated_file_makes_night_partial_until_it_is_completed(station, completed_name):
    station.write_file("2026-06-08T22-00.jpg", range(5))
    station.write_file("2026-06-08T23-00.jpg", render_image(range(9))[:-300])
    station.run_once()
    assert station.get_results() == {"2026-06-08": (5, "unreadable_file")}
    station.write_file(completed_name, range(9))
    station.run_once()
    assert station.get_results() == {"2026-06-08": (14, "complete")}


def test_temporary_hidden_and_thumbnail_files_are_ignored(station, caplog):
    for name in [
        "{}.jpg.part",
        ".{}.jpg.Ab12Cd",
        "._{}.jpg",
        ".trash/{}.jpg",
        "@eaDir/{}.jpg",
        "{}.marked.jpg",
    ]:
        station.write_file(name.format("2026-06-08T22-00"), range(5))
    os.mkfifo(station.root / "2026-06-08T23-00.jpg")
    (station.root / "loop").symlink_to(station.root)
    (station.root / "state").symlink_to(station.state_dir)
    station.write_file("2026-06-08T21-00.jpg", range(2))
    station.run_once()
    station.run_once()
    assert station.get_results() == {"2026-06-08": (2, "complete")}
    assert not caplog.records


def test_name_that_is_not_utf8_counts_once(station):
    station.write_file(os.fsdecode("灯诱_20260608220000.jpg".encode("gbk")), range(5))
    station.run_once()
    station.run_once()
    assert station.get_results() == {"2026-06-08": (5, "complete")}


@pytest.mark.parametrize("name", ["IMG_0001.jpg", "2037-06-08T22-00.jpg"])
def test_file_without_usable_time_is_reported_until_it_is_renamed(station, caplog, name):
    path = station.write_file(name, range(1))
    station.run_once()
    assert station.get_results() == {}
    assert name in caplog.text
    path.rename(path.with_name("2026-06-08T22-00.jpg"))
    station.run_once()
    assert station.count_sweeps() == 1
    assert station.list_alerts() == [("files", "raised"), ("files", "cleared")]


def test_stalled_upload_alerts_only_for_a_recent_night(station, monkeypatch):
    monkeypatch.setattr(directory_worker, "UPLOAD_TIMEOUT_S", 0)
    station.write_file("2026-06-08T22-00.jpg", b"")
    station.run_once()
    assert station.list_alerts() == []
    station.write_file("2027-07-09T22-00.jpg", b"")
    station.run_once()
    assert station.list_alerts() == [("files", "raised")]


def test_dark_image_is_not_counted_as_zero(station):
    buffer = BytesIO()
    Image.new("RGB", (320, 320)).save(buffer, "JPEG")
    station.write_file("2026-06-08T22-00.jpg", buffer.getvalue())
    station.run_once()
    assert station.get_results() == {"2026-06-08": (None, "dark_frame")}


def test_night_with_fewer_images_than_earlier_ones_is_partial(station):
    for name in ["04T20", "04T21", "04T22", "05T20"]:
        station.write_file(f"2026-06-{name}-00.jpg", range(2))
    station.run_once()
    assert station.get_results() == {"2026-06-04": (6, "complete"), "2026-06-05": (2, "missing_images")}


def test_stated_windows_decide_completeness_and_end_of_night(tmp_path):
    station = DirectoryStation(tmp_path, schedule={"windows": "20:00 to 22:00"}, sweep={"interval_s": 3600})
    for name in ["08T20", "08T22", "09T20", "09T21", "09T22"]:
        station.write_file(f"2027-07-{name}-02.jpg", range(1))
    station.run_once("2027-07-09 22:10")
    assert station.get_results() == {"2027-07-08": (2, "missing_images"), "2027-07-09": (3, "running")}
    station.run_once("2027-07-09 23:00")
    assert station.get_results()["2027-07-09"] == (3, "complete")


def test_backlog_raises_no_alerts_and_no_second_first_arrival(station):
    for day in ["2024-07-01", "2026-07-01", "2027-05-01"]:
        station.write_file(f"{day}T22-00.jpg", range(150))
    station.run_once()
    assert list(station.get_results().values()) == [(150, "complete")] * 3
    assert station.list_alerts() == []
    station.write_file("2027-07-09T22-00.jpg", range(150))
    station.run_once()
    assert station.list_alerts() == [("above_threshold", "raised")]


def test_recent_night_raises_first_arrival(station):
    station.write_file("2026-07-01T22-00.jpg", range(50))
    station.write_file("2027-07-10T12-30.jpg", range(50))
    station.run_once()
    assert station.list_alerts() == [("first_arrival", "raised")]


def test_backlog_survives_correction_of_stations_year(station):
    station.write_file("2024-07-01T22-00.jpg", range(3))
    station.write_file("2024-07-03T22-00.jpg", range(4))
    station.run_once("2028-07-10 13:00")
    expected = station.get_results()
    station.run_once("2027-07-10 13:05")
    assert station.get_results() == expected
    assert list(expected) == ["2024-07-01", "2024-07-02", "2024-07-03"]


def test_silent_uploader_gives_missed_nights_and_one_alert_until_it_catches_up(station):
    station.write_file("2027-07-09T22-00.jpg", [])
    for now in ["2027-07-10 13:00", "2027-07-11 13:00", "2027-07-20 13:00"]:
        station.run_once(now)
    assert [night.status for night in station.list_nights()] == ["complete"] + ["missed"] * 10
    assert station.list_alerts() == [("uploads", "raised")]
    station.write_file("2027-07-12T22-00.jpg", range(1))
    station.write_file("2027-07-19T22-00.jpg", [])
    station.run_once()
    assert station.get_results()["2027-07-12"] == (1, "complete")
    assert station.list_alerts() == [("uploads", "raised"), ("uploads", "cleared")]


def test_unmounted_directory_alerts_and_loses_nothing(station):
    station.write_file("2026-06-08T22-00.jpg", range(5))
    station.run_once()
    moved_root = station.root.rename(station.root.with_name("moved"))
    with pytest.raises(AcquisitionError) as error:
        station.run_once()
    assert error.value.fault.code is FaultCode.DIRECTORY_LOST
    shutil.copytree(moved_root, station.root, copy_function=shutil.copyfile)
    station.run_once()
    assert station.get_results() == {"2026-06-08": (5, "complete")}
    assert station.list_alerts() == [("uploads", "raised"), ("uploads", "cleared")]


def test_review_changes_emptied_night_in_every_sweep(station):
    station.write_file("2026-06-08T22-00.jpg", range(5))
    station.write_file("2026-06-08T23-00.jpg", range(5))
    station.run_once()
    for number in (1, 2):
        with station.database.read_snapshot() as connection:
            sweep = sweeps.load_sweep(connection, number)
        station.writer.write_review(make_correction(sweep.run.started_s, sweep, {0: None, 1: "white_backed"}))
    counts = station.list_nights()[0].counts
    assert (counts["brown"], counts["white_backed"]) == (6, 2)


def test_corrupt_database_is_rebuilt_from_journal_without_counting_again(station):
    station.write_file("2026-06-08T22-00.jpg", range(5))
    station.run_once()
    overwrite_bytes(station.database.path)
    station.run_once()
    assert station.get_results() == {"2026-06-08": (5, "complete")}
    assert station.counter.frame_count == 1


def test_files_of_failed_write_are_published_and_counted_after_restart(station):
    station.run_once()
    station.write_file("2026-06-08T22-00.jpg", range(5))
    with fail_journal_writes():
        station.run_once()
    assert [
        item["counts"]["brown"]
        for item in station.publisher.unsaved
        if "revision" in item and "counts" in item
    ] == [5]
    assert query_rows(station.state_dir, "SELECT * FROM source_files") == []
    station.run_once()
    assert station.get_results() == {"2026-06-08": (5, "complete")}


@pytest.mark.parametrize("image_format", ["JPEG", "PNG"])
def test_crop_outlasts_its_source_file(station, image_format):
    content = render_image(range(1), image_format)
    path = station.write_file(f"2026-06-08T22-00.{image_format}", content)
    station.run_once()
    assert path.read_bytes() == content
    path.unlink()
    crop = CropProvider(station.database, station.config.camera.geometry).get_crop(KEYS_PER_SWEEP)
    image = decode_image(crop.jpeg)
    assert image[len(image) // 2, len(image) // 2].max() < 100 < image[0, 0].min()
