import errno
import os
from pathlib import Path
from threading import Event

import pytest

from support.directory_station import render_image
from support.station_harness import ZONE
from trapd.acquisition import directory_scanner
from trapd.acquisition.directory_source import DirectorySource
from trapd.acquisition.source import AcquisitionError

NAME = "2026-06-08T22-09.jpg"


@pytest.fixture(autouse=True)
def exact_timestamps(monkeypatch):
    """Make a directory count as unchanged at once, so that no test passes by a needless scan."""
    monkeypatch.setattr(directory_scanner, "TIMESTAMP_RESOLUTION_S", 0)


def create_source(root, settle_time_s=0):
    return DirectorySource(
        root=root,
        state_dir=root / "state",
        station_id="test",
        zone=ZONE,
        get_time_s=lambda: None,
        on_skipped=lambda _: None,
        on_heartbeat=lambda: None,
        stop_event=Event(),
        settle_time_s=settle_time_s,
    )


def acquire_names(source):
    return [frame.file.path for frame in source.acquire_frames()]


def test_frames_come_oldest_first_and_once(tmp_path):
    names = ["b/20260608210000.jpg", NAME, "a/20260608230000.jpg"]
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(render_image([]))
    source = create_source(tmp_path)
    assert acquire_names(source) == names
    source.request_full_scan()
    assert acquire_names(source) == []


def test_idle_poll_lists_only_changed_directories(tmp_path, monkeypatch):
    for name in ("a", "b"):
        (tmp_path / name).mkdir()
        os.utime(tmp_path / name, (0, 0))
    source = create_source(tmp_path)
    acquire_names(source)
    listed_paths = []
    scandir = os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: listed_paths.append(path) or scandir(path))
    assert acquire_names(source) == []
    (tmp_path / "b/new").mkdir()
    (tmp_path / "b/new" / NAME).write_bytes(render_image([]))
    assert acquire_names(source) == [f"b/new/{NAME}"]
    assert listed_paths == [str(tmp_path / "b"), str(tmp_path / "b/new")]


def test_growing_file_is_read_when_complete(tmp_path):
    source = create_source(tmp_path)
    content = render_image(range(9), exif_time="2026:06:08 22:09:00")
    for size in (0, 30, len(content) - 200):
        (tmp_path / "IMG_1.jpg").write_bytes(content[:size])
        assert acquire_names(source) == []
    (tmp_path / "IMG_1.jpg").write_bytes(content)
    assert acquire_names(source) == ["IMG_1.jpg"]
    assert source.list_rejections() == []


def test_overwritten_file_is_noticed_without_full_scan(tmp_path):
    source = create_source(tmp_path)
    for minute in (1, 2):
        (tmp_path / "latest.jpg").write_bytes(
            render_image(range(minute), exif_time=f"2026:06:08 22:0{minute}:00")
        )
        assert acquire_names(source) == ["latest.jpg"]


def test_file_that_has_just_changed_is_neither_read_nor_rejected(tmp_path):
    (tmp_path / NAME).write_bytes(b"")
    source = create_source(tmp_path, settle_time_s=3600)
    assert acquire_names(source) == []
    assert source.list_rejections() == []


def test_files_are_read_after_directory_vanishes_during_backlog(tmp_path):
    root = tmp_path / "images"
    root.mkdir()
    for name in ("20260608210000.jpg", NAME):
        (root / name).write_bytes(render_image([]))
    source = create_source(root)
    frames = source.acquire_frames()
    next(frames)
    root.rename(tmp_path / "moved")
    assert list(frames) == []
    with pytest.raises(AcquisitionError):
        acquire_names(source)
    (tmp_path / "moved").rename(root)
    assert acquire_names(source) == [NAME]


def test_file_is_read_again_at_full_scan_after_input_error(tmp_path, monkeypatch):
    (tmp_path / NAME).write_bytes(render_image([]))
    source = create_source(tmp_path)

    def raise_input_error(_):
        raise OSError(errno.EIO, "Input/output error")

    with monkeypatch.context() as patch:
        patch.setattr(Path, "read_bytes", raise_input_error)
        assert acquire_names(source) == []
    source.request_full_scan()
    assert acquire_names(source) == [NAME]
    assert source.list_rejections() == []
