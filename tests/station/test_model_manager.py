"""Installing, adapting, recounting and rolling back a station's model."""

import io
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event

import numpy as np
import pytest

from support.bundle_variants import STARTER, write_bundle, write_with_detector
from support.review_harness import PLATE_SIZE_MM, ReviewHarness
from support.stations import PLATE, build_station_config, read_outbox_messages, run_trapd
from trapd.adaptation.pipeline import MIN_GROUP_SAMPLES, MIN_SAMPLES
from trapd.bundles.bundle import open_bundle
from trapd.config.loader import write_config
from trapd.core.records import WITHDRAWN
from trapd.errors import TrapdError
from trapd.i18n import LocalizedError, Translator
from trapd.i18n.display_names import get_label_name
from trapd.sim.station import simulate_station
from trapd.sim.synthetic_plate import generate_plate
from trapd.station import model_manager
from trapd.station.app import StationApp
from trapd.station.model_adaptation import ModelAdapter
from trapd.station.model_manager import create_registry, install_bundle
from trapd.vision.head import Head
from trapd.vision.runtime_selection import FailSafeCounter

SWAPPED_LABELS = {"white_backed": "small_brown", "small_brown": "white_backed"}
FIRST_NIGHT = "2027-07-01"
SECOND_NIGHT = "2027-07-02"
pytestmark = pytest.mark.usefixtures("cached_embeddings")


@pytest.fixture(scope="module")
def base_bundle(tmp_path_factory):
    """The starter without its second stage. `test_starter_upgrade.py` adapts both stages."""
    return open_bundle(write_bundle(tmp_path_factory.mktemp("base") / "starter"))


@pytest.fixture
def harness(tmp_path, base_bundle):
    """A station with one sweep in its first night, and its config file in `tmp_path`."""
    (tmp_path / "state").mkdir()
    harness = ReviewHarness(tmp_path / "state", model={"folder": str(base_bundle.directory), "mode": "fast"})
    harness.model = base_bundle.metadata
    write_config(tmp_path / "trapd.toml", harness.config, "test")
    harness.record_imaged_sweep(0, 18)
    return harness


@pytest.fixture
def registry(harness):
    return create_registry(harness.config)


@pytest.fixture
def adapter(harness, registry):
    return ModelAdapter(registry, harness.database, harness.config.model.is_fast)


@pytest.fixture
def run_command(tmp_path):
    return lambda *arguments: run_trapd(*arguments, cwd=tmp_path, check=True).stdout


@pytest.fixture
def recount_from(run_command):
    """Returns the numbers of nights that were recounted, skipped as audited, and skipped as incomplete."""

    def run_recount(first_night):
        summary = run_command("model", "recount", "--from", first_night).splitlines()[-1]
        return tuple(map(int, re.findall(r"\d+", summary)))

    return run_recount


def review_night(harness, relabeling, only_labels=None, night=FIRST_NIGHT):
    """Confirm each confident prediction, or change it as `relabeling` says.

    Uncertain predictions are left out: they vary between library versions, and would add only noise.
    """
    view = harness.load_night_view(night)
    annotations = {
        item.key: relabeling.get(item.model_label, item.model_label)
        for item in map(view.get_item, view.get_review_order())
        if item.confidence > 0.5 and (only_labels is None or item.label in only_labels)
    }
    harness.review_service.submit_annotations(annotations)


def test_adapt_recount_and_rollback_round_trip(harness, base_bundle, registry, run_command, recount_from):
    review_night(harness, SWAPPED_LABELS)
    harness.record_sweep(1, 18, [])
    harness.record_imaged_sweep(1, 18.5, seed=1)
    original_counts = harness.get_night_message(1)["counts"]

    run_command("model", "adapt")
    adapted_id = registry.open_active_bundle().id
    assert adapted_id.startswith("starter-site-")

    assert recount_from(SECOND_NIGHT) == (1, 0, 0)
    recounted = harness.get_night_message(1)
    assert recounted["model"] == adapted_id
    expected_count = generate_plate(1, PLATE_SIZE_MM).true_counts["white_backed"]
    assert recounted["counts"]["small_brown"] == pytest.approx(expected_count, abs=3)

    assert base_bundle.id in run_command("model", "rollback")
    # The starter's original predictions are stored, so restoring them needs no frames.
    shutil.rmtree(harness.state_dir / "pictures/00000001")
    assert recount_from(FIRST_NIGHT) == (1, 0, 0)
    restored = harness.get_night_message(1)
    assert restored["counts"] == original_counts
    assert restored["model"] == base_bundle.id


def test_recount_skips_night_with_missing_frame(harness, registry, recount_from, tmp_path):
    install_bundle(registry, write_bundle(tmp_path / "new"))
    next(harness.state_dir.glob("pictures/*/5-*.jpg")).unlink()
    assert recount_from(FIRST_NIGHT) == (0, 0, 1)
    assert harness.get_night_message(0)["model"] == harness.model.id


def test_adapt_requires_minimum_sample_count(adapter):
    with pytest.raises(LocalizedError) as raised:
        adapter.adapt_model()
    assert raised.value.values == {"least": MIN_SAMPLES, "count": 0}


def test_adapt_rejects_head_fitted_to_confirmations(harness, registry, adapter):
    review_night(harness, {})
    assert adapter.adapt_model().manifest is None
    assert registry.open_active_bundle().id == harness.model.id


def test_adapt_rejects_head_fitted_to_random_labels(harness, registry, adapter):
    rng = np.random.default_rng(0)
    tracks = harness.load_night_view().tracks
    annotations = {int(key): str(rng.choice(tracks.labels)) for key in tracks.origin_keys}
    harness.review_service.submit_annotations(annotations)
    assert adapter.adapt_model().manifest is None
    assert registry.open_active_bundle().id == harness.model.id


def test_adapt_requires_samples_of_each_group(harness, adapter):
    review_night(harness, SWAPPED_LABELS, only_labels=SWAPPED_LABELS)
    with pytest.raises(LocalizedError) as raised:
        adapter.adapt_model()
    assert raised.value.values["least"] == MIN_GROUP_SAMPLES
    assert get_label_name("other", Translator()) in str(raised.value)


def test_adapt_rejects_reviews_of_mistakes_only(harness, adapter):
    relabeling = SWAPPED_LABELS | {"brown": "other_insect"}
    review_night(harness, relabeling, only_labels=relabeling)
    with pytest.raises(LocalizedError, match="audit"):
        adapter.adapt_model()


def test_adapt_drops_site_label_after_its_reviews_are_withdrawn(harness, adapter):
    review_night(harness, {"white_backed": harness.label_service.add_label("leafhopper", "other")})
    assert adapter.adapt_model().manifest.labels[-1].name == "leafhopper"

    reviewed_keys = harness.load_night_view().tracks.origin_keys.tolist()
    harness.review_service.submit_annotations(dict.fromkeys(reviewed_keys, WITHDRAWN))
    harness.record_sweep(1, 18, [])
    harness.record_imaged_sweep(1, 18.5, seed=1)
    review_night(harness, {}, night=SECOND_NIGHT)
    assert adapter.adapt_model().manifest.labels == STARTER.manifest.labels


def test_adapt_ignores_label_of_earlier_model(harness, registry, adapter, tmp_path):
    review_night(harness, SWAPPED_LABELS)
    labels = tuple(
        label.model_copy(update={"name": "WBPH"}) if label.name == "white_backed" else label
        for label in STARTER.manifest.labels
    )
    install_bundle(registry, write_bundle(tmp_path / "renamed", labels=labels, errors=None))
    assert list(adapter.adapt_model().validation.labels) == [label.name for label in labels]


def test_adapted_model_and_its_fitted_samples_survive_restore(harness, registry, adapter, run_command):
    review_night(harness, SWAPPED_LABELS)
    adapter.adapt_model()
    adapted_id = registry.open_active_bundle().id
    run_command("backup", "b.zip")
    shutil.rmtree(harness.state_dir)
    run_command("restore", "b.zip")

    assert re.findall(r" (starter-\S+)", run_command("model", "history")) == [adapted_id, harness.model.id]
    # Every review was already fitted, so none is left to validate on.
    with pytest.raises(LocalizedError) as raised:
        adapter.adapt_model()
    assert raised.value.values == {"least": MIN_SAMPLES, "count": 0}
    assert "has not learned" in raised.value.msgid


def test_install_from_zip_copies_only_listed_files(registry, run_command, tmp_path):
    directory = write_bundle(tmp_path / "二号", {"setup.py": b"raise SystemExit", "notes.json": b"{}"})
    zip_path = shutil.make_archive(tmp_path / "new", "zip", tmp_path, directory.name)
    assert open_bundle(directory).id in run_command("model", "install", zip_path)
    installed_names = {path.name for path in registry.open_active_bundle().directory.iterdir()}
    assert installed_names == {"manifest.json", *open_bundle(directory).manifest.files}


def write_truncated_file(directory):
    (write_bundle(directory) / "finder.tensorrt-int8.onnx").write_bytes(b"half")
    return directory


def write_pickled_head(directory):
    content = io.BytesIO()
    np.savez(content, weight=np.array([Path]), bias=np.zeros(5))
    return write_bundle(directory, {"head.npz": content.getvalue()})


def write_nan_head(directory):
    weight = Head.from_file(STARTER, "head.npz").weight * np.nan
    return write_bundle(directory, {"head.npz": Head(weight, np.zeros(5)).to_bytes()})


def write_misshapen_head(directory):
    return write_bundle(directory, {"head.npz": Head(np.ones((5, 96)), np.zeros(5)).to_bytes()})


def write_invalid_graph(directory):
    return write_bundle(directory, {"identifier.onnx": b"no graph"})


def write_unreachable_threshold(directory):
    return write_with_detector(directory, min_score=0.9999)


def write_without_alert_group(directory):
    labels = tuple(label.model_copy(update={"group": "moth"}) for label in STARTER.manifest.labels)
    return write_bundle(directory, labels=labels)


def write_non_zip_file(directory):
    return write_bundle(directory) / "finder.onnx"


@pytest.mark.parametrize(
    ("write_source", "expected_pattern"),
    [
        (write_truncated_file, "finder.tensorrt-int8.onnx.*checksum"),
        (write_pickled_head, r"head\.npz.*weight"),
        (write_nan_head, "self-test.*NaN"),
        (write_misshapen_head, "self-test: operands"),
        (write_invalid_graph, "self-test.*protobuf"),
        (write_unreachable_threshold, "self-test.* 0 insects"),
        (write_without_alert_group, "thresholds.*planthopper"),
        (write_non_zip_file, "finder.onnx.*zip"),
    ],
)
def test_install_rejects_invalid_bundle_and_leaves_no_files(tmp_path, write_source, expected_pattern):
    registry = create_registry(build_station_config(tmp_path / "state"))
    with pytest.raises(TrapdError, match=expected_pattern):
        install_bundle(registry, write_source(tmp_path / "invalid"))
    assert registry.open_active_bundle().id == STARTER.id
    assert list(registry.directory.iterdir()) == []


def test_configured_directory_overrides_installed_bundle(tmp_path):
    install_bundle(create_registry(build_station_config(tmp_path)), write_bundle(tmp_path / "installed"))
    config = build_station_config(tmp_path, model={"folder": str(write_bundle(tmp_path / "configured"))})
    assert create_registry(config).open_active_bundle().manifest.name == "configured"


def test_daemon_switches_models_between_sweeps_and_survives_corrupt_one(tmp_path):
    stop_event = Event()
    frames = []
    messages = []
    config = build_station_config(tmp_path, sweep={"interval_s": 0})
    registry = create_registry(config)

    def install_during_sweep(frame):
        # A sweep has 6 frames.
        frames.append(frame)
        if len(frames) == 2:
            install_bundle(registry, write_bundle(tmp_path / "valid"))
        elif len(frames) == 8:
            bundle = install_bundle(registry, write_bundle(tmp_path / "corrupt"))
            (bundle.directory / "head.npz").write_bytes(b"")

    def stop_after_third_sweep(_result, message):
        messages.append(message)
        if len(messages) == 3:
            stop_event.set()

    with simulate_station(PLATE, config) as station, ThreadPoolExecutor(1) as executor:
        app = StationApp(
            station.config, stop_event, on_frame=install_during_sweep, on_sweep=stop_after_third_sweep
        )
        executor.submit(app.run).result()

    assert [message.model.rpartition("-")[0] for message in messages[:3]] == ["starter", "valid", "valid"]
    assert all(message.complete for message in messages[:3])
    model_alerts = [alert for alert in read_outbox_messages(tmp_path, "alert") if alert["code"] == "model"]
    assert "head.npz" in model_alerts[0]["cause"]
    assert registry.roll_back().manifest.name == "valid"


def test_manager_is_counting_until_frame_ends_or_is_overdue(tmp_path, monkeypatch):
    manager = model_manager.create_model_manager(build_station_config(tmp_path), gpu_error=None)
    monkeypatch.setattr(FailSafeCounter, "count_with_evidence", lambda *_: manager.is_counting())
    assert manager.count_with_evidence(PLATE.image, PLATE.px_per_mm)
    assert not manager.is_counting()
    monkeypatch.setattr(model_manager, "MAX_COUNT_S_PER_MEGAPIXEL", 0)
    assert not manager.count_with_evidence(PLATE.image, PLATE.px_per_mm)
