"""A station that adapted the starter of 0.1.0 moves to the current starter."""

from dataclasses import replace

import numpy as np
import pytest

from compatibility.release import FIXTURES
from support.review_harness import ReviewHarness
from support.stations import PLATE, build_station_config, read_outbox_messages, run_single_sweep
from trapd.adaptation import starter_upgrade
from trapd.adaptation.embeddings import CropEmbeddings, load_original_heads
from trapd.adaptation.pipeline import create_adapted_bundle
from trapd.bundles.bundle import open_bundle, serialize_manifest
from trapd.sim.station import simulate_station
from trapd.station.model_adaptation import ModelAdapter
from trapd.station.model_manager import create_registry, install_bundle
from trapd.vision.head import Head

STARTER = open_bundle()
pytestmark = pytest.mark.usefixtures("cached_embeddings")


def install_adapted_old_starter(registry):
    """Install the networks of the 0.1.0 fixture, under the name that an adapted starter has."""
    fixture = open_bundle(FIXTURES / "bundle")
    parent = replace(fixture, manifest=fixture.manifest.model_copy(update={"name": "starter"}))
    manifest, files = create_adapted_bundle(
        parent, parent.manifest.labels, load_original_heads(parent), [], None
    )
    with registry.acquire_lock():
        return registry.install_files(files | {"manifest.json": serialize_manifest(manifest, files)})


def uses_current_networks(registry):
    return registry.open_active_bundle().read_file("finder.onnx") == STARTER.read_file("finder.onnx")


@pytest.fixture
def harness(tmp_path):
    """A station with 30 reviews, some of which use a site label."""
    harness = ReviewHarness(tmp_path, model={"mode": "fast"})
    harness.record_imaged_sweep(0, 18)
    view = harness.load_night_view()
    relabeling = {"white_backed": harness.label_service.add_label("leafhopper", "other")}
    all_items = [view.get_item(row) for row in view.get_review_order()]
    items = [
        item
        for label in STARTER.manifest.label_names
        for item in [item for item in all_items if item.model_label == label][-6:]
    ]
    harness.review_service.submit_annotations(
        {item.key: relabeling.get(item.model_label, item.model_label) for item in items}
    )
    return harness


@pytest.fixture
def registry(harness):
    return create_registry(harness.config)


@pytest.fixture
def adapter(harness, registry):
    return ModelAdapter(registry, harness.database, fast=False)


def test_upgrade_refits_reviews_keeps_site_label_and_respects_rollback(registry, adapter):
    """Adapts both stages of the real starter."""
    old_bundle = install_adapted_old_starter(registry)
    adapter.upgrade_adapted_starter()
    upgraded = registry.open_active_bundle()
    assert uses_current_networks(registry)
    assert upgraded.manifest.label_names == [*STARTER.manifest.label_names, "leafhopper"]
    for name in ("head.npz", "second_stage_head.npz"):
        assert len(Head.from_file(upgraded, name).bias) == len(upgraded.manifest.labels)
    assert STARTER.id in (upgraded.directory / "MODEL_CARD.md").read_text()

    assert registry.roll_back().id == old_bundle.id
    adapter.upgrade_adapted_starter()
    assert registry.open_active_bundle().id == old_bundle.id

    adapter.adapt_model()
    assert uses_current_networks(registry)


def test_upgrade_keeps_model_that_is_better_on_its_reviews(registry, adapter, monkeypatch):
    class MisclassifyingEmbeddings(CropEmbeddings):
        def predict_labels(self, heads, labels, rows):
            return np.zeros(len(rows), np.intp)

    # The active model is cross-validated by another module, which is not patched.
    monkeypatch.setattr(starter_upgrade, "CropEmbeddings", MisclassifyingEmbeddings)
    old_bundle = install_adapted_old_starter(registry)
    adapter.upgrade_adapted_starter()
    assert registry.open_active_bundle().id == old_bundle.id


def test_upgrade_skips_networks_that_user_installed(tmp_path):
    registry = create_registry(build_station_config(tmp_path))
    install_bundle(registry, FIXTURES / "bundle")
    install_adapted_old_starter(registry)
    assert not starter_upgrade.uses_outdated_starter(registry)


def test_daemon_upgrades_at_start_even_without_reviews(tmp_path):
    with simulate_station(PLATE, build_station_config(tmp_path)) as station:
        registry = create_registry(station.config)
        run_single_sweep(station.config)
        old_bundle = install_adapted_old_starter(registry)
        run_single_sweep(station.config)
    assert uses_current_networks(registry)
    assert read_outbox_messages(tmp_path)[-1]["model"] == registry.open_active_bundle().id != old_bundle.id
