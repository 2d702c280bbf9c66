import os
import shutil
import zipfile

import numpy as np
import pytest

from compatibility.release import FIXTURES
from support.archives import add_oversized_member
from trapd.bundles.archive import read_bundle_files
from trapd.bundles.bundle import MAX_DATA_FILE_BYTES, open_bundle, serialize_manifest
from trapd.bundles.manifest import MANIFEST_FILE, MODEL_CARD_FILE
from trapd.errors import TrapdError


@pytest.fixture
def bundle_directory(tmp_path):
    return shutil.copytree(FIXTURES / "bundle", tmp_path / "bundle")


@pytest.mark.parametrize("name", [MANIFEST_FILE, MODEL_CARD_FILE, "head.npz", "finder.onnx"])
def test_oversized_file_in_directory_is_rejected(bundle_directory, tmp_path, name):
    (bundle_directory / name).touch()
    os.truncate(bundle_directory / name, 5 * 10**9)
    with pytest.raises(TrapdError, match=r"5,000,000,000|5\.00 GB"):
        read_bundle_files(bundle_directory, tmp_path)


@pytest.mark.parametrize("size_bytes", [10**9, 5 * 10**9])
def test_oversized_manifest_in_zip_is_rejected(tmp_path, size_bytes):
    add_oversized_member(tmp_path / "bundle.zip", MANIFEST_FILE, size_bytes)
    with pytest.raises(TrapdError, match=f"{MANIFEST_FILE}.*{size_bytes:,}"):
        read_bundle_files(tmp_path / "bundle.zip", tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["bundle.zip"]


def test_head_with_oversized_content_is_rejected(bundle_directory, tmp_path):
    manifest = open_bundle(bundle_directory).manifest
    np.savez_compressed(bundle_directory / "head.npz", weight=np.zeros(MAX_DATA_FILE_BYTES, np.uint8))
    files = {name: (bundle_directory / name).read_bytes() for name in manifest.files}
    (bundle_directory / MANIFEST_FILE).write_bytes(serialize_manifest(manifest, files))
    with pytest.raises(TrapdError, match=f"head.npz.*{MAX_DATA_FILE_BYTES:,}"):
        read_bundle_files(bundle_directory, tmp_path)


def test_unbounded_compression_method_is_rejected(tmp_path):
    with zipfile.ZipFile(tmp_path / "bundle.zip", "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr(MANIFEST_FILE, "{}")
    with pytest.raises(TrapdError, match="Deflate"):
        read_bundle_files(tmp_path / "bundle.zip", tmp_path)
