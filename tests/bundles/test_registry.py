import json
import shutil

import pytest

from compatibility.release import FIXTURES
from trapd.bundles.bundle import open_bundle, serialize_manifest
from trapd.bundles.manifest import MANIFEST_FILE
from trapd.bundles.registry import HISTORY_FILE, MAX_INSTALLED_BUNDLES, ModelRegistry
from trapd.errors import TrapdError
from trapd.i18n import LocalizedError

MANIFEST = open_bundle(FIXTURES / "bundle").manifest


def verify_checksums(bundle):
    for name in bundle.manifest.files:
        bundle.read_file(name)


def install_stub(registry, name):
    files = dict.fromkeys(MANIFEST.files, b"stub")
    files[MANIFEST_FILE] = serialize_manifest(MANIFEST.model_copy(update={"name": name}), files)
    with registry.acquire_lock():
        return registry.install_files(files)


@pytest.fixture
def registry(tmp_path):
    return ModelRegistry(tmp_path / "models", verify_checksums, default_directory=FIXTURES / "bundle")


def test_history_file_has_stored_keys(registry):
    bundle = install_stub(registry, "first")
    history = json.loads((registry.directory / HISTORY_FILE).read_bytes())
    assert history == {"configured": "bundle", "folders": [f"1-{bundle.id}"]}


def test_install_prunes_oldest_bundles(registry):
    bundles = [install_stub(registry, f"model{index}") for index in range(MAX_INSTALLED_BUNDLES + 1)]
    assert registry.list_directories()[:-1] == [bundle.directory for bundle in reversed(bundles[1:])]
    assert not bundles[0].directory.exists()


def test_rollback_skips_invalid_bundle_and_retains_previously_active_one(registry):
    first, second, third = (install_stub(registry, name) for name in ("first", "second", "third"))
    (second.directory / "head.npz").write_bytes(b"")
    assert registry.roll_back().id == first.id
    assert third.directory.exists()
    assert not second.directory.exists()


def test_rollback_stops_at_default_bundle(registry):
    install_stub(registry, "first")
    assert registry.roll_back().directory == FIXTURES / "bundle"
    with pytest.raises(LocalizedError):
        registry.roll_back()


def test_load_falls_back_to_earlier_bundle_and_returns_error(registry):
    first = install_stub(registry, "first")
    second = install_stub(registry, "second")
    shutil.rmtree(second.directory)
    bundle_id, error_message = registry.load_with_fallback(lambda bundle: bundle.id)
    assert bundle_id == first.id
    assert second.directory.name in error_message


def test_registry_ignores_history_of_another_default_bundle(registry):
    install_stub(registry, "first")
    assert ModelRegistry(registry.directory, verify_checksums).list_directories() == [None]


def test_lock_rejects_concurrent_change(registry):
    with registry.acquire_lock(), pytest.raises(TrapdError):
        install_stub(registry, "first")


def test_rollback_to_id_activates_only_valid_bundle_of_history(registry):
    first, second, third = (install_stub(registry, name) for name in ("first", "second", "third"))
    (second.directory / "head.npz").write_bytes(b"")
    assert registry.roll_back_to("unknown") is None
    assert registry.roll_back_to(second.id) is None
    assert registry.open_active_bundle().id == third.id
    assert registry.roll_back_to(first.id).id == first.id
    assert registry.list_directories() == [first.directory, FIXTURES / "bundle"]
    registry.roll_back_to(open_bundle(FIXTURES / "bundle").id)
    assert registry.list_directories() == [FIXTURES / "bundle"]
