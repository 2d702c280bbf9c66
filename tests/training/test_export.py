from dataclasses import astuple

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from trapd.bundles.bundle import open_bundle
from trapd.bundles.manifest import CROP_CLASSIFIER_ROLE, DETECTOR_ROLE, SECOND_STAGE_ROLE
from trapd.vision.runtimes.cpu import create_session
from trapd_models.center_point import CenterPointDetector
from trapd_models.crop_classifier import SmallCropClassifier
from trapd_training.export import variants
from trapd_training.export.onnx_export import OPSET_VERSION, requires_calibration
from trapd_training.export.quantization import compress_weights
from trapd_training.tasks.detection import BASE_MANIFEST


@pytest.fixture(scope="module")
def int8_manifest():
    networks = {
        DETECTOR_ROLE: CenterPointDetector(pretrained=False),
        CROP_CLASSIFIER_ROLE: SmallCropClassifier(2, pretrained=False),
        SECOND_STAGE_ROLE: None,
    }
    return variants.add_variants(BASE_MANIFEST, networks, include_int8=True)


def test_only_small_networks_require_calibration(int8_manifest):
    actual = {role: requires_calibration(graph) for role, graph in int8_manifest.graphs.items()}
    assert actual == {DETECTOR_ROLE: True, CROP_CLASSIFIER_ROLE: True, SECOND_STAGE_ROLE: False}
    assert set(int8_manifest.second_stage.variants.values()) == {"second_stage.onnx"}


def test_int8_graphs_revert_from_last_to_first_until_metrics_hold(int8_manifest, tmp_path, monkeypatch):
    monkeypatch.setattr(variants, "write_bundle", lambda *_: open_bundle())
    monkeypatch.setattr(variants, "CpuRuntime", lambda *_: None)
    monkeypatch.setattr(variants, "InsectCounter", lambda *_, **__: None)
    monkeypatch.setattr(variants, "find_reference_mismatch", lambda _: None)
    first_runtime, second_runtime = variants.INT8_FALLBACKS
    # FP32, then two trials for each INT8 runtime.
    scores = iter([1, 0.5, 1, 0.5, 0.75])
    manifest, trials = variants.prune_int8_variants(int8_manifest, {}, tmp_path, lambda _: [next(scores)])

    both_roles = (DETECTOR_ROLE, CROP_CLASSIFIER_ROLE)
    assert [astuple(trial) for trial in trials] == [
        (first_runtime, both_roles, 0.5, True),
        (first_runtime, (DETECTOR_ROLE,), 0, True),
        (second_runtime, both_roles, 0.5, True),
        (second_runtime, (DETECTOR_ROLE,), 0.25, True),
    ]
    assert manifest.detector.get_file(first_runtime) == f"finder.{first_runtime}.onnx"
    fallback_file = manifest.crop_classifier.get_file(variants.INT8_FALLBACKS[first_runtime])
    assert manifest.crop_classifier.get_file(first_runtime) == fallback_file
    assert second_runtime not in manifest.runtimes


def test_compressed_weights_are_quarter_size_and_within_rounding_error():
    weights = np.random.default_rng(0).normal(size=(256, 64)).astype(np.float32)
    graph = helper.make_graph(
        [helper.make_node("MatMul", ["pixels", "weights"], ["embeddings"])],
        "product",
        [helper.make_tensor_value_info("pixels", TensorProto.FLOAT, [256, 256])],
        [helper.make_tensor_value_info("embeddings", TensorProto.FLOAT, [256, 64])],
        [numpy_helper.from_array(weights, "weights")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET_VERSION)], ir_version=10)
    compressed = compress_weights(model).SerializeToString()
    assert len(compressed) < 0.26 * model.ByteSize()
    (restored,) = create_session(compressed, 1, dequantize_weights=True)(np.eye(256, dtype=np.float32))
    assert restored == pytest.approx(weights, abs=np.abs(weights).max().item() / 254)
