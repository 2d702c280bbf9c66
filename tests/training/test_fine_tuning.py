"""`trapd-train fit --from` on reviewed crops."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from support.review_exports import draw_crop, write_export
from support.training import format_overrides, run_trapd_train
from trapd.adaptation.pipeline import select_unlearned
from trapd.adaptation.pooled import PoolSample
from trapd.bundles.bundle import open_bundle
from trapd.core.labels import SubjectInfo
from trapd.errors import TrapdError
from trapd.vision.counter import InsectCounter
from trapd.vision.runtime_selection import find_reference_mismatch
from trapd_training.datasets.loader import load_dataset
from trapd_training.datasets.schema import DatasetSpec
from trapd_training.pipeline import plan_run
from trapd_training.recipes import load_recipe
from trapd_training.runs import TrainingRequest
from trapd_training.sampling.reviewed_crops import ReviewedCropSampler, TrainingCrop
from trapd_training.tasks import detection
from trapd_training.tasks.base import TrainingData
from trapd_training.tasks.fine_tuning import compute_noisy_label_loss

SHORT_RUN = format_overrides(steps=3, batch_size=8, learning_rate=1e-4)


def test_fit_on_crops_writes_bundle_that_keeps_labels_and_detector(tmp_path):
    starter = open_bundle()
    taxonomy = {"roller": SubjectInfo("moth", "稻纵卷叶螟", "Cnaphalocrocis medinalis")}
    write_export(tmp_path / "export", ["brown", "roller", "roller", None], "abcd", taxonomy=taxonomy)
    stdout = run_trapd_train("fit", "--from", starter.directory, "export", *SHORT_RUN)

    bundle = open_bundle(Path("runs/fine-tune/bundle"))
    manifest = bundle.manifest
    assert manifest.labels[:-1] == starter.manifest.labels
    assert manifest.taxonomy["roller"] == taxonomy["roller"]
    changed_files = {
        name for name in manifest.files if manifest.sha256[name] != starter.manifest.sha256.get(name)
    }
    assert changed_files == {
        "identifier.onnx",
        "identifier.tensorrt-fp16.onnx",
        "head.npz",
        "second_stage_head.npz",
        "learned.json",
    }
    samples = [
        PoolSample("a", "2027-07-01", f"2027-07-01:{index}", label, crop=None)
        for index, label in [(0, "brown"), (3, "other_insect"), (4, "brown")]
    ]
    assert select_unlearned(bundle, samples).tolist() == [False, False, True]
    assert manifest.errors.support["roller"] == 2
    assert manifest.runtimes == starter.manifest.runtimes
    assert find_reference_mismatch(InsectCounter(bundle, fast=True)) is None
    assert starter.id in stdout

    tables = json.loads(run_trapd_train("evaluate", "runs/fine-tune", "--json"))
    assert tables["Crops of export"][bundle.id]["Crops"] == 4


@pytest.mark.parametrize(
    ("labels", "options", "expected_text"),
    [
        (["brown"] * 4, [], "other"),
        (["other_insect"] * 4, [], "planthopper"),
        (["brown", None] * 4, ["--recipe", "counter"], "fine-tune"),
        (["brown", None] * 4, ["--no-pretrained"], "--no-pretrained"),
    ],
)
def test_fit_rejects_unusable_crops_before_training(tmp_path, labels, options, expected_text):
    write_export(tmp_path / "export", labels)
    with pytest.raises(TrapdError, match=expected_text):
        run_trapd_train("fit", "export", *options)
    assert not Path("runs").exists()


def test_crop_sampler_balances_groups():
    manifest = open_bundle().manifest
    crops = [TrainingCrop(draw_crop(label), label) for label in ["brown"] + ["other_insect"] * 30]
    sampler = ReviewedCropSampler(crops, manifest, manifest.crop_classifier)
    rng = np.random.default_rng(0)
    targets = np.array([sampler.sample_crop(rng)[1] for _ in range(100)])
    assert targets.sum(axis=1) == pytest.approx(1)
    assert targets[:, manifest.label_names.index("other_insect")].mean() == pytest.approx(0.5, abs=0.15)


def test_counter_recipe_samples_label_that_only_crops_have(tmp_path, box_dataset):
    spec = DatasetSpec(paths=(box_dataset, write_export(tmp_path / "export", ["leafhopper"] * 40)))
    dataset = load_dataset(spec)
    request = TrainingRequest(
        name="mixed",
        recipe_name="counter",
        recipe=load_recipe("counter"),
        dataset_spec=spec,
        pest_labels=("all",),
    )
    run = plan_run(request, dataset, dataset.records, [])
    _, classifier_spec = detection.create_specs(run, TrainingData(dataset.records, [], tmp_path))
    rng = np.random.default_rng(0)
    label_indices = {classifier_spec.train_sampler(rng)[1].argmax() for _ in range(20)}
    assert run.manifest.label_names.index("leafhopper") in label_indices


def test_wrong_label_has_bounded_loss_and_vanishing_gradient():
    logits = torch.tensor([[20.0, 0, 0]], requires_grad=True)
    network = SimpleNamespace(compute_logits=lambda _: logits)
    wrong_target = torch.tensor([[0.0, 1, 0]])
    assert compute_noisy_label_loss(0, network, None, wrong_target).item() == pytest.approx(20)
    loss = compute_noisy_label_loss(0.3, network, None, wrong_target)
    loss.backward()
    assert loss.item() == pytest.approx(-np.log(0.15))
    assert logits.grad.abs().max() < 1e-6
