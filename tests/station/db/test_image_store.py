import pytest

from support.station_harness import StationHarness, build_scripted_config, make_insects
from trapd.station.db import image_store
from trapd.station.db.image_store import ImageStore


@pytest.mark.parametrize(("max_images_mb", "disk_mb"), [(1, 1000), (1000, 11)])
def test_oldest_sweep_is_evicted_first_across_restarts(tmp_path, monkeypatch, max_images_mb, disk_mb):
    """Either limit leaves 1 MB, which fits three sweeps of 0.32 MB."""

    def get_free_mb(_):
        return disk_mb - 0.16 * len(list(tmp_path.rglob("*.jpg")))

    monkeypatch.setattr(image_store, "get_free_mb", get_free_mb)
    config = build_scripted_config(tmp_path, storage={"pictures_mb": max_images_mb, "keep_free_mb": 10})
    saved_paths = []
    for _ in range(12):
        store = ImageStore(tmp_path, config.storage)
        saved_paths += [store.save_frame(frame_index, bytes(160_000)) for frame_index in range(2)]
    assert sorted(str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*.jpg")) == saved_paths[-6:]


def test_undeletable_directory_does_not_block_eviction(tmp_path):
    (tmp_path / "target").mkdir()
    (tmp_path / "pictures/00000002").mkdir(parents=True)
    # rmtree rejects a symbolic link.
    (tmp_path / "pictures/00000001").symlink_to(tmp_path / "target")
    for directory in (tmp_path / "pictures").iterdir():
        (directory / "0.jpg").write_bytes(b"image")
    station = StationHarness(tmp_path, storage={"pictures_mb": 0})
    assert station.record_night(0, make_insects(2))["counts"]["brown"] == 2
    assert not (tmp_path / "pictures/00000002").exists()


def test_low_disk_stores_counts_without_images_and_alerts(tmp_path):
    station = StationHarness(tmp_path, storage={"keep_free_mb": 10**9})
    assert station.image_store.save_frame(0, b"image") is None
    assert station.record_night(0, make_insects(2))["counts"]["brown"] == 2
    assert station.list_alert_states() == [("disk", "raised")]
