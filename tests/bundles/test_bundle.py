import json
import math
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from compatibility.release import FIXTURES
from support.stations import PLATE
from trapd.bundles.bundle import open_bundle, serialize_manifest
from trapd.bundles.manifest import DETECTOR_ROLE, MANIFEST_FILE
from trapd.errors import TrapdError
from trapd.vision.counter import InsectCounter
from trapd.vision.runtime_selection import find_reference_mismatch
from trapd.vision.runtimes.cpu import CpuRuntime

STARTER = open_bundle()


@pytest.fixture
def bundle_directory(tmp_path):
    return shutil.copytree(STARTER.directory, tmp_path / "bundle")


def read_starter_manifest():
    return json.loads((STARTER.directory / MANIFEST_FILE).read_bytes())


def write_manifest(directory, manifest):
    (directory / MANIFEST_FILE).write_text(json.dumps(manifest))


def find_numbers(container):
    """Yield the container and the key of each number in a JSON value."""
    items = container.items() if isinstance(container, dict) else enumerate(container)
    for key, value in items:
        if isinstance(value, dict | list):
            yield from find_numbers(value)
        elif isinstance(value, int | float):
            yield container, key


def test_starter_is_under_60_mb():
    assert sum(path.stat().st_size for path in STARTER.directory.iterdir()) < 60e6


def test_starter_model_card_has_its_id():
    assert STARTER.id in (STARTER.directory / "MODEL_CARD.md").read_text()


@pytest.mark.parametrize("runtime", STARTER.manifest.runtimes)
def test_starter_precision_matches_fp32(runtime):
    assert find_reference_mismatch(InsectCounter(STARTER, CpuRuntime(STARTER, runtime))) is None


@pytest.mark.parametrize("directory", [STARTER.directory, FIXTURES / "bundle"], ids=["starter", "0.1.0"])
def test_serialize_manifest_reproduces_stored_file(directory):
    bundle = open_bundle(directory)
    files = {name: bundle.read_file(name) for name in bundle.manifest.files}
    assert serialize_manifest(bundle.manifest, files) == (directory / MANIFEST_FILE).read_bytes()


def test_manifest_graphs_are_keyed_and_replaced_by_stored_role():
    assert list(STARTER.manifest.graphs) == ["finder", "identifier", "second_stage"]
    detector = STARTER.manifest.detector.model_copy(update={"min_score": 0.9})
    assert STARTER.manifest.replace_graphs({DETECTOR_ROLE: detector}).detector == detector


@pytest.mark.parametrize(
    "name", ["finder.onnx", "identifier.onnx", "head.npz", "second_stage.onnx", "verifier_head.npz"]
)
def test_bundle_rejects_modified_file(bundle_directory, name):
    path = bundle_directory / name
    path.write_bytes(path.read_bytes()[:-1])
    bundle = open_bundle(bundle_directory)
    with pytest.raises(TrapdError, match=f"{name}.*checksum"):
        InsectCounter(bundle, CpuRuntime(bundle, "onnxruntime-fp32"))


@pytest.mark.parametrize(
    ("modify", "expected_pattern"),
    [
        (lambda manifest: manifest.update(format_version=3, novelty=1), "format_version 3"),
        (lambda manifest: manifest.update(detector=manifest.pop("finder")), "finder|detector"),
        (lambda manifest: manifest["finder"].update(file="../x.onnx"), "finder.file"),
        (lambda manifest: manifest["labels"][0].update(name="other_insect"), 'labels.*"other_insect"'),
        (lambda manifest: manifest.pop("reference"), "reference.*TensorRT"),
        (lambda manifest: manifest["labels"][0].update(name="?"), r'"\?"'),
        (lambda manifest: manifest["finder"].update(px_per_mm=0.5), "finder.px_per_mm"),
        (lambda manifest: manifest["identifier"].update(px_per_mm=True), "identifier.px_per_mm"),
        (lambda manifest: manifest["errors"]["specimens"].pop("brown"), "specimens.brown"),
        (lambda manifest: manifest["errors"]["named_as"]["brown"].update(brown=51), "named_as.brown"),
        (lambda manifest: manifest["second_stage"].update(crop_wh_px=[48, 96]), r"crop_wh_px.*48, 96"),
        (lambda manifest: manifest.pop("identifier"), "second_stage.*identifier"),
    ],
)
def test_open_bundle_rejects_invalid_manifest(tmp_path_factory, modify, expected_pattern):
    directory = tmp_path_factory.mktemp("bundle")
    manifest = read_starter_manifest()
    modify(manifest)
    write_manifest(directory, manifest)
    with pytest.raises(TrapdError, match=expected_pattern):
        open_bundle(directory)


@pytest.mark.parametrize(
    ("modify", "expected_pattern"),
    [
        (lambda manifest: manifest["finder"].update(runtimes=["tensorrt"]), "finder.onnx.*onnxruntime-fp32"),
        (lambda manifest: manifest["labels"].pop(), "5 labels.* 4"),
        (lambda manifest: manifest["finder"].update(file="head.npz", variants={}), "head.npz.*PROTOBUF"),
        (lambda manifest: manifest["identifier"].update(head_file="finder.onnx"), r"finder.onnx.*\.npz"),
        (lambda manifest: manifest["identifier"].update(crop_wh_px=[48, 96]), "identifier.onnx.*INVALID_ARG"),
    ],
)
def test_counter_rejects_manifest_that_does_not_match_files(bundle_directory, modify, expected_pattern):
    manifest = read_starter_manifest()
    modify(manifest)
    write_manifest(bundle_directory, manifest)
    with pytest.raises(TrapdError, match=expected_pattern):
        InsectCounter(open_bundle(bundle_directory), fast=True).count_insects(PLATE.image, 10)


@given(data=st.data(), invalid_value=st.sampled_from([True, "1", None, [], -1, math.inf, math.nan]))
def test_open_bundle_does_not_coerce_numbers(tmp_path_factory, data, invalid_value):
    directory = tmp_path_factory.mktemp("bundle")
    manifest = read_starter_manifest()
    container, key = data.draw(st.sampled_from(list(find_numbers(manifest))))
    container[key] = invalid_value
    write_manifest(directory, manifest)
    with pytest.raises(TrapdError, match=MANIFEST_FILE):
        open_bundle(directory)


def test_bundle_without_optional_fields_counts(bundle_directory):
    manifest = read_starter_manifest()
    for key in ("reference", "errors", "second_stage", "pest_length_mm"):
        del manifest[key]
    for role in ("finder", "identifier"):
        del manifest[role]["variants"]
        del manifest[role]["runtimes"]
    write_manifest(bundle_directory, manifest)
    counter = InsectCounter(open_bundle(bundle_directory))
    assert counter.runtime_name == "onnxruntime-fp32"
    assert len(counter.count_insects(PLATE.image, 10).labels) == sum(PLATE.true_counts.values())


def test_open_bundle_on_run_directory_suggests_its_bundle(tmp_path):
    (tmp_path / "bundle").mkdir()
    with pytest.raises(TrapdError, match=str(tmp_path / "bundle")):
        open_bundle(tmp_path)
