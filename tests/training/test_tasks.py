import numpy as np
import pytest
import timm
import torch

from support.stations import PLATE
from trapd.bundles.bundle import open_bundle
from trapd.bundles.manifest import CROP_CLASSIFIER_ROLE, DETECTOR_ROLE, SECOND_STAGE_ROLE
from trapd.errors import TrapdError
from trapd.vision.crop_classifier import load_stages
from trapd.vision.runtimes.cpu import CpuRuntime
from trapd_models.backbone import MOBILENET
from trapd_models.center_point import CenterPointDetector
from trapd_models.crop_classifier import DINO_V2_SMALL, SmallCropClassifier
from trapd_training.datasets.loader import load_dataset
from trapd_training.datasets.schema import DatasetSpec
from trapd_training.export.torch_runtime import extract_head, run_in_torch
from trapd_training.pipeline import plan_run
from trapd_training.recipes import load_recipe
from trapd_training.runs import TrainingRequest
from trapd_training.starter import cross_validation
from trapd_training.tasks.anchors import cluster_aspect_ratios, compute_best_ious
from trapd_training.tasks.counter_networks import load_mining_stage
from trapd_training.tasks.detection import BASE_MANIFEST, create_pool_specs, load_pool
from trapd_training.tasks.label_groups import assign_label_groups
from trapd_training.tasks.onnx_weights import load_graph_weights, unfold_batch_norms

IMAGENET = "initial_weights=imagenet"
TWO_STAGES = "second_stage_steps=1"


@pytest.fixture
def downloads(monkeypatch):
    """Replace each download by a model whose first parameter is 0.125, and list the names."""
    create_model = timm.create_model
    names = []

    def create_marked_model(name, pretrained=False, **options):
        model = create_model(name, pretrained=False, **options)
        if pretrained:
            names.append(name)
            torch.nn.init.constant_(next(model.parameters()), 0.125)
        return model

    monkeypatch.setattr(timm, "create_model", create_marked_model)
    return names


def plan_counter(dataset_directory, *overrides, **request_fields):
    """Return a run of the `counter` recipe on one image, and that image's records."""
    spec = DatasetSpec(paths=(dataset_directory,))
    recipe = load_recipe("counter", overrides)
    request = TrainingRequest(
        name="test", recipe_name="counter", recipe=recipe, dataset_spec=spec, **request_fields
    )
    dataset = load_dataset(spec)
    return plan_run(request, dataset, dataset.records[:1], ()), dataset.records[:1]


def test_clustering_recovers_aspect_ratios():
    rng = np.random.default_rng(0)
    heights = 40 * np.repeat([0.4, 1.1, 2.5], [200, 500, 100]) * rng.lognormal(0, 0.05, 800)
    boxes = np.column_stack([np.zeros((800, 2)), np.full(800, 40), heights])
    assert cluster_aspect_ratios(boxes) == pytest.approx((0.4, 1.1, 2.5), rel=0.02)
    assert cluster_aspect_ratios(boxes[:1]) == pytest.approx([heights[0] / 40] * 3, abs=1e-3)


def test_best_iou_uses_closest_concentric_anchor():
    boxes = np.array([[5.0, 5, 15, 45], [0, 0, 10, 10]])
    assert compute_best_ious(boxes, sizes_px=[20], ratios=[1, 4]) == pytest.approx([1, 0.25])


@pytest.mark.parametrize(
    ("pest_labels", "expected"),
    [
        (
            ["thrips"],
            [("brown", "planthopper"), ("thrips", "pest"), ("other_insect", "other"), ("moth", "other")],
        ),
        (
            ["all"],
            [("brown", "planthopper"), ("moth", "pest"), ("thrips", "pest"), ("other_insect", "other")],
        ),
    ],
)
def test_label_groups_keep_starter_groups_and_list_pests_first(pest_labels, expected):
    labels = assign_label_groups(["brown", "moth", "other_insect", "thrips"], pest_labels, "pest")
    assert [(label.name, label.group) for label in labels] == expected


@pytest.mark.parametrize(
    ("names", "pest_labels", "pattern"),
    [
        (["brown", "moth", "thrips"], [], "--pests.*moth, thrips"),
        (["brown"], ["mite"], "--pests.*mite"),
        (["other_insect"], [], "--pests"),
        (["brown", "?"], ["all"], r"label \?"),
        (["moth", "pest"], ["all"], "--pest-group"),
    ],
)
def test_label_groups_reject_ambiguous_labels(names, pest_labels, pattern):
    with pytest.raises(TrapdError, match=pattern):
        assign_label_groups(names, pest_labels, "pest")


@pytest.mark.parametrize("role", [DETECTOR_ROLE, CROP_CLASSIFIER_ROLE])
def test_starter_weights_load_into_torch_and_survive_batch_statistics(role):
    bundle = open_bundle()
    images = np.stack([PLATE.image[top : top + 96, 200:392] for top in range(0, 800, 100)])
    if role == DETECTOR_ROLE:
        network = CenterPointDetector(pretrained=False)
        images = images[:1]
    else:
        network = SmallCropClassifier(5, pretrained=False)
        images = np.ascontiguousarray(images[:, :48, :96])
    expected = CpuRuntime(bundle, "onnxruntime-fp32").load_graph(bundle.manifest.graphs[role])(images)[-1]

    load_graph_weights(network, bundle, role)
    assert run_in_torch(network.eval(), images)[-1] == pytest.approx(expected, abs=2e-3)
    unfold_batch_norms(network, torch.tensor(images))
    assert run_in_torch(network.eval(), images)[-1] == pytest.approx(expected, abs=2e-3)
    assert np.corrcoef(run_in_torch(network.train(), images)[-1].ravel(), expected.ravel())[0, 1] > 0.99


def test_graph_of_another_architecture_is_rejected():
    with pytest.raises(TrapdError, match=CROP_CLASSIFIER_ROLE):
        load_graph_weights(CenterPointDetector(pretrained=False), open_bundle(), CROP_CLASSIFIER_ROLE)


@pytest.mark.parametrize(
    ("overrides", "pretrained", "expected"),
    [([], True, "bundle"), ([IMAGENET], True, "imagenet"), ([IMAGENET], False, "random")],
)
def test_weight_source_follows_recipe_and_pretrained_flag(box_dataset, overrides, pretrained, expected):
    run, _ = plan_counter(box_dataset, *overrides, pretrained=pretrained)
    assert run.request.weight_source == expected


def test_second_stage_continues_from_bundle_without_download(box_dataset, tmp_path, downloads):
    run, records = plan_counter(box_dataset, TWO_STAGES)
    spec = create_pool_specs(run, load_pool(run, records, tmp_path, with_cutouts=False))[SECOND_STAGE_ROLE]
    network = spec.create_network().eval()
    # On a bare plate, patches tie in contrast, and the runtimes select different ones.
    crops = np.random.default_rng(0).integers(96, 160, (3, 112, 112, 3), np.uint8)
    bundle = open_bundle()
    stage = load_stages(bundle, CpuRuntime(bundle, "onnxruntime-fp32"))[1]
    assert run_in_torch(network, crops)[0] == pytest.approx(stage.embed_crops(crops), abs=2e-3)
    for label, weights in zip(run.manifest.label_names, extract_head(network).weight, strict=True):
        assert weights == pytest.approx(stage.head.weight[bundle.manifest.label_names.index(label)])
    assert not downloads


def test_fold_does_not_inherit_second_stage_that_saw_its_specimens(box_dataset, tmp_path, downloads):
    run, records = plan_counter(box_dataset, TWO_STAGES, "second_stage_batch_size=2")
    pool = load_pool(run, records, tmp_path, with_cutouts=False)
    network = cross_validation._train_fold(run, pool, tmp_path / "fold")
    assert downloads == [DINO_V2_SMALL]
    assert (next(network.backbone.parameters()) == 0.125).all()


def test_hard_negatives_are_mined_only_with_same_labels(box_dataset):
    run, _ = plan_counter(box_dataset, TWO_STAGES)
    labels = open_bundle().manifest.labels
    for run_labels, expected in [(labels, True), (labels[1:], False)]:
        manifest = run.manifest.model_copy(update={"labels": run_labels})
        assert bool(load_mining_stage(run.model_copy(update={"manifest": manifest}))) == expected


def test_imagenet_counter_starts_from_published_backbone_and_default_manifest(
    box_dataset, tmp_path, downloads
):
    run, records = plan_counter(box_dataset, IMAGENET)
    assert run.manifest.detector == BASE_MANIFEST.detector
    specs = create_pool_specs(run, load_pool(run, records, tmp_path, with_cutouts=False))
    for spec in specs.values():
        layers = list(spec.create_network().modules())
        stem = next(layer for layer in layers if isinstance(layer, torch.nn.Conv2d))
        batch_norm = next(layer for layer in layers if isinstance(layer, torch.nn.BatchNorm2d))
        assert (stem.weight == 0.125).all()
        # Only a bundle's weights need unfolding, and only they are good enough to freeze early.
        assert not batch_norm.running_mean.any()
        assert spec.get_early_layers is None
    assert downloads == [MOBILENET, MOBILENET]


def test_imagenet_counter_rejects_initial_bundle(box_dataset):
    with pytest.raises(TrapdError, match=f"--from.*{IMAGENET}"):
        plan_counter(box_dataset, IMAGENET, initial_bundle=open_bundle().directory)
