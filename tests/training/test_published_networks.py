"""Each published network trains for a few steps on synthetic images, is exported, and runs without torch."""

import csv
import json
import platform
from pathlib import Path

import numpy as np
import onnx
import pytest

from support.stations import build_station_config, read_outbox_messages
from support.training import (
    format_overrides,
    generate_leaf,
    run_trapd_train,
    run_trapd_without_torch,
    write_plate_dataset,
)
from trapd.bundles.manifest import CROP_CLASSIFIER_ROLE, DETECTOR_ROLE
from trapd.config.loader import write_config
from trapd.sim.station import simulate_station
from trapd.sim.synthetic_plate import generate_plate
from trapd.vision.head import Head
from trapd.vision.image_io import read_image, write_image
from trapd.vision.runtimes.engine_cache import build_engine
from trapd.vision.transforms import resize_image
from trapd_models.deformable_vgg import DeformableConvolution
from trapd_training.model_loader import load_model, load_run_model
from trapd_training.runs import TrainingRun
from trapd_training.tasks.registry import load_networks

# Two stops by one.
PLATE = generate_plate(seed=3, size_mm=(90, 45))
LEAF_IMAGE, _ = generate_leaf(999)
RUN = Path("run")
BUNDLE = RUN / "bundle"
IS_X86 = platform.machine() == "x86_64"


def fit_from_scratch(dataset, recipe, run_directory=RUN, **settings):
    overrides = format_overrides(**settings)
    run_trapd_train("fit", dataset, "--recipe", recipe, "--out", run_directory, "--no-pretrained", *overrides)


def assert_loss_decreased(run_directory=RUN):
    (curve_path,) = run_directory.glob("*.csv")
    losses = [float(row["loss"]) for row in csv.DictReader(curve_path.read_text().splitlines())]
    assert losses[-1] < 0.95 * losses[0], losses


def export_bundle():
    stdout = run_trapd_train("export", RUN)
    bundle = load_model(BUNDLE).bundle
    assert bundle.id in stdout
    return bundle


def infer_outputs(model, role, image):
    return model.runtime.load_graph(model.bundle.manifest.graphs[role])(image[None])


def infer_in_torch_and_onnx(role, image):
    torch_outputs = infer_outputs(load_run_model(RUN, use_gpu=False), role, image)
    return torch_outputs, infer_outputs(load_model(BUNDLE), role, image)


def assert_embeddings_match(role, size_px):
    (expected,), (actual,) = infer_in_torch_and_onnx(role, resize_image(LEAF_IMAGE, (size_px, size_px)))
    assert actual == pytest.approx(expected, abs=1e-3 * np.abs(expected).max().item())


def assert_tensorrt_parses(model_bytes):
    """Assert that the graph needs no plugin, and casts its input first, as TensorRT 10 requires."""
    nodes = onnx.load_from_string(model_bytes).graph.node
    assert {node.domain for node in nodes} == {""}
    assert {node.op_type for node in nodes if "pixels" in node.input} - {"Shape"} == {"Cast"}
    if IS_X86:
        # Installed only on x86.
        import tensorrt_rtx_bindings as tensorrt

        logger = tensorrt.Logger(tensorrt.Logger.ERROR)
        builder = tensorrt.Builder(logger)
        network = builder.create_network()
        parser = tensorrt.OnnxParser(network, logger)
        assert parser.parse(model_bytes), parser.get_error(0).desc()
        assert not [layer for layer in network if "PLUGIN" in layer.type.name]


def count_without_torch(directory, image_path):
    result = run_trapd_without_torch(
        directory, "count", image_path, "--px-per-mm", 10, "--model", BUNDLE, "--json"
    )
    return json.loads(result.stdout)["insects"]


@pytest.mark.parametrize("recipe", ["ssd", "faster-rcnn"])
def test_detector_trains_exports_and_runs_sweep(recipe, counter, tmp_path, real_builder):
    dataset = write_plate_dataset(tmp_path / "plates", counter, count=4, size_mm=(60, 40))
    small = {"insect_px": 16, "anchor_sizes_px": [12, 20], "patch_px": 64, "width": 16, "batch_size": 2}
    # At the recipe's learning rate, so few steps would teach only that most of a plate is background.
    short = {"steps": 8, "learning_rate": 2e-5, "min_score": 0.02, "max_overlap": 0.01}
    fit_from_scratch(dataset, recipe, cutouts="otsu", **small, **short)
    assert_loss_decreased()
    bundle = export_bundle()

    torch_outputs, onnx_outputs = infer_in_torch_and_onnx(DETECTOR_ROLE, PLATE.image[:96, :160])
    expected_boxes, expected_scores = (output[0] for output in torch_outputs)
    actual_boxes, actual_scores = (output[0] for output in onnx_outputs)
    best_index = expected_scores.sum(axis=1).argmax()
    best_scores = actual_scores[actual_scores.sum(axis=1).argmax()]
    assert best_scores == pytest.approx(expected_scores[best_index], abs=1e-3)
    assert np.abs(actual_boxes - expected_boxes[best_index]).max(axis=1).min() < 0.05

    assert ("tensorrt-fp16" in bundle.manifest.runtimes) == (recipe == "ssd")
    if recipe == "ssd" and IS_X86:
        graph = bundle.manifest.detector
        assert build_engine(
            bundle.read_graph(graph, "tensorrt-fp16"), graph.shape_profile, tmp_path / "engine"
        )

    assert count_without_torch(tmp_path, dataset / "0.png")
    config = build_station_config(tmp_path, PLATE, model={"folder": str(tmp_path / BUNDLE)})
    with simulate_station(PLATE, config) as station:
        write_config(tmp_path / "trapd.toml", station.config, "test")
        assert run_trapd_without_torch(tmp_path, "run", "--once").returncode == 0
    (sweep,) = read_outbox_messages(tmp_path)
    assert sweep["model"] == bundle.id
    assert sum(sweep["counts"].values()) > 0


@pytest.mark.parametrize(("recipe", "size_px"), [("res2net-4", 32), ("seven-layer", 76)])
def test_classifier_trains_and_exports(recipe, size_px, class_dataset, tmp_path):
    fit_from_scratch(class_dataset, recipe, augment=[], size_px=size_px, steps=24, batch_size=8)
    assert_loss_decreased()
    model_bytes = export_bundle().read_file("classifier.onnx")
    assert_embeddings_match("classifier", size_px)
    assert_tensorrt_parses(model_bytes)
    assert "BatchNormalization" not in {
        node.op_type for node in onnx.load_from_string(model_bytes).graph.node
    }

    result = run_trapd_without_torch(
        tmp_path, "classify", class_dataset / "rust", "--model", BUNDLE, "--top", 2, "--json"
    )
    rankings = [json.loads(line)["labels"] for line in result.stdout.splitlines()]
    assert len(rankings) == 8
    assert all(first["score"] >= second["score"] for first, second in rankings)


def test_frozen_backbone_is_unchanged_and_its_embedding_resumes(class_dataset):
    def train_head():
        overrides = format_overrides(frozen="true", size_px=76, steps=60, batch_size=8, learning_rate=0.01)
        run_trapd_train("fit", class_dataset, "--recipe", "seven-layer", "--out", RUN, *overrides)
        return Head.from_bytes(load_run_model(RUN, use_gpu=False).bundle.read_file("head.npz"))

    expected_head = train_head()
    (embeddings_path,) = RUN.glob("embeddings-*.npy")
    embeddings = np.load(embeddings_path)
    interrupted = embeddings.copy()
    interrupted[5:] = 0
    np.save(embeddings_path, interrupted)
    (RUN / "classifier.pt").unlink()
    assert train_head().weight == pytest.approx(expected_head.weight)

    first_image = resize_image(read_image(TrainingRun.load(RUN).train_paths[0]), (76, 76))
    (actual,) = infer_outputs(load_run_model(RUN, use_gpu=False), "classifier", first_image)
    assert actual[0] == pytest.approx(embeddings[0], abs=1e-4)
    assert_loss_decreased()


def test_dvgg_16_loss_decreases(class_dataset):
    # From random weights, it separates colors much sooner than planthopper species.
    fit_from_scratch(class_dataset, "dvgg-16", size_px=32, steps=16, batch_size=8, augment=[])
    assert_loss_decreased()


def test_dvgg_16_learns_offsets_and_serves_as_crop_classifier(box_dataset, tmp_path):
    fit_from_scratch(box_dataset, "dvgg-16", size_px=32, steps=4, batch_size=4)
    network = load_networks(TrainingRun.load(RUN), RUN)[CROP_CLASSIFIER_ROLE]
    deformable_layers = [layer for layer in network.modules() if isinstance(layer, DeformableConvolution)]
    assert [bool(layer.offsets.weight.any()) for layer in deformable_layers] == [True] * 4

    bundle = export_bundle()
    assert_embeddings_match(CROP_CLASSIFIER_ROLE, 32)
    assert_tensorrt_parses(bundle.read_graph(bundle.manifest.crop_classifier, "tensorrt-fp16"))
    write_image(tmp_path / "plate.png", PLATE.image)
    assert len(count_without_torch(tmp_path, "plate.png")) == sum(PLATE.true_counts.values())

    run_trapd_train("features", RUN, "plate.png")
    assert Path("features.html").read_text().count(", deformable") == 4


@pytest.mark.parametrize(
    "recipe",
    ["atrous-resnet", *(pytest.param(name, marks=pytest.mark.long) for name in ("deeplabv3plus", "linknet"))],
)
def test_segmenter_trains_and_exports(recipe, mask_dataset, tmp_path):
    small = {"batch_size": 2, "patch_px": 64, "longest_px": 64, "width": 16}
    fit_from_scratch(mask_dataset, recipe, steps=12, learning_rate=2e-3, **small)
    assert_loss_decreased()
    bundle = export_bundle()
    (expected,), (actual,) = infer_in_torch_and_onnx("segmenter", LEAF_IMAGE)
    assert actual == pytest.approx(expected, abs=1e-3)
    assert_tensorrt_parses(bundle.read_file("segmenter.onnx"))

    result = run_trapd_without_torch(
        tmp_path, "segment", mask_dataset / "images/0.png", "--model", BUNDLE, "--json", "--draw", "."
    )
    output = json.loads(result.stdout)
    areas_px = output["areas_px"]
    assert sum(areas_px.values()) == 96 * 128
    lesion_fraction = areas_px["lesion"] / (areas_px["lesion"] + areas_px["leaf"])
    assert output["shares"]["lesion"] == pytest.approx(lesion_fraction, abs=1e-4)
    assert read_image(tmp_path / "0.marked.jpg").shape == (96, 128, 3)
