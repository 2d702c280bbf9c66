"""`trapd model install` and `install_candidate`, on a station's database and images."""

import shutil
from threading import Event

import numpy as np
import pytest

from support.bundle_variants import STARTER, write_bundle, write_with_head
from support.review_harness import ReviewHarness
from support.station_harness import make_insects
from support.stations import build_station_config, run_trapd
from trapd.adaptation.errors import ModelRejectedError
from trapd.adaptation.frame_comparison import ScaledImage
from trapd.config.loader import write_config
from trapd.errors import TrapdError
from trapd.station import comparison_frames, model_gate
from trapd.station.comparison_frames import MAX_NIGHT_COUNT, iter_recent_frames
from trapd.station.model_gate import evaluate_candidate, install_candidate
from trapd.station.model_manager import create_registry, install_bundle


def test_install_refuses_worse_model_unless_forced(tmp_path):
    config = build_station_config(tmp_path / "state")
    write_config(tmp_path / "trapd.toml", config, "test")
    registry = create_registry(config)
    directory = write_with_head(tmp_path / "worse", bias_offsets={"other_insect": -50})

    process = run_trapd("model", "install", directory, cwd=tmp_path)
    assert process.returncode == 1
    assert "--force" in process.stderr
    assert list(registry.directory.iterdir()) == []

    run_trapd("model", "install", directory, "--force", cwd=tmp_path, check=True)
    assert registry.open_active_bundle().manifest.name == "worse"


def test_candidate_is_compared_under_a_threshold_that_the_active_model_lacks(tmp_path):
    config = build_station_config(tmp_path, alerts={"thresholds": {"moth": 5}}, model={"mode": "fast"})
    labels = tuple(label.model_copy(update={"group": "moth"}) for label in STARTER.manifest.labels)
    with pytest.raises(ModelRejectedError) as raised:
        evaluate_candidate(config, write_bundle(tmp_path / "moths", labels=labels))
    assert raised.value.code == "missing_group"


def test_candidate_is_compared_on_stored_reviews_and_frames(tmp_path):
    harness = ReviewHarness(tmp_path, model={"mode": "fast"})
    sweep = harness.record_imaged_sweep(0, 18)
    view = harness.load_night_view()
    items = [view.get_item(row) for row in view.get_review_order()[-20:]]
    harness.review_service.submit_annotations({item.key: item.model_label for item in items})
    for path in sorted(tmp_path.glob("pictures/*/*.jpg"))[2:]:
        path.unlink()

    summary = evaluate_candidate(harness.config, write_bundle(tmp_path / "equal"))
    assert len(sweep.frames) > summary.frame_counts.frame_count == 2
    assert summary.frame_counts.before == summary.frame_counts.after
    assert summary.review_count == len(items)


@pytest.mark.parametrize(("expected_code", "cpu_time_s"), [("invalid", 600), ("too_slow", 0.01)])
def test_child_process_failure_is_rejection(tmp_path, monkeypatch, expected_code, cpu_time_s):
    monkeypatch.setattr(
        model_gate, "PROCESS_LIMITS", model_gate.PROCESS_LIMITS._replace(cpu_time_s=cpu_time_s)
    )
    config = build_station_config(tmp_path)
    with pytest.raises(ModelRejectedError) as raised:
        install_candidate(config, write_bundle(tmp_path / "broken", {"identifier.onnx": b"no graph"}))
    assert raised.value.code == expected_code
    assert create_registry(config).open_active_bundle().id == STARTER.id


def test_stopped_comparison_is_no_rejection(tmp_path):
    config = build_station_config(tmp_path)
    stop_event = Event()
    stop_event.set()
    with pytest.raises(TrapdError) as raised:
        install_candidate(config, write_bundle(tmp_path / "new"), stop_event)
    assert not isinstance(raised.value, ModelRejectedError)
    assert list(create_registry(config).directory.iterdir()) == []


def test_active_model_is_not_installed_twice(tmp_path):
    config = build_station_config(tmp_path)
    directory = write_bundle(tmp_path / "new")
    installed = install_bundle(create_registry(config), directory)
    assert install_candidate(config, directory).bundle.directory == installed.directory


def test_recent_frames_are_bounded_and_skip_evicted_nights(tmp_path):
    harness = ReviewHarness(tmp_path)
    for night_index in range(MAX_NIGHT_COUNT + 1):
        for hour in (18, 19):
            harness.record_framed_sweep(night_index, hour, make_insects(2))
    assert len(list(iter_recent_frames(harness.database, is_plate_emptied=False))) == MAX_NIGHT_COUNT
    assert len(list(iter_recent_frames(harness.database, is_plate_emptied=True))) == 2 * MAX_NIGHT_COUNT
    for directory in sorted(tmp_path.glob("pictures/*"))[:-1]:
        shutil.rmtree(directory)
    assert len(list(iter_recent_frames(harness.database, is_plate_emptied=False))) == 1


def test_large_frame_is_split_without_loss():
    tiles = comparison_frames._split_into_tiles(ScaledImage(np.zeros((301, 400, 3), np.uint8), px_per_mm=1))
    assert max(max(tile.image.shape) for tile in tiles) <= comparison_frames.MAX_TILE_SIDE_MM
    assert sum(tile.image.size for tile in tiles) == 301 * 400 * 3
