"""Creates a counter's networks, with the weights that their training starts from."""

import numpy as np
import torch
from torch import nn

from trapd.bundles.bundle import open_bundle
from trapd.bundles.manifest import (
    CROP_CLASSIFIER_ROLE,
    DETECTOR_ROLE,
    FULL_PRECISION,
    SECOND_STAGE_ROLE,
    CounterManifest,
)
from trapd.errors import TrapdError
from trapd.vision.crop_classifier import ClassifierStage, load_stages
from trapd.vision.runtimes.cpu import CpuRuntime
from trapd_models.center_point import CenterPointDetector
from trapd_models.crop_classifier import LargeCropClassifier, SmallCropClassifier
from trapd_models.faster_rcnn import TwoStageDetector
from trapd_models.ssd import SingleShotDetector
from trapd_training.recipes import (
    ClassifierRecipe,
    DetectorRecipe,
)
from trapd_training.runs import TrainingRun
from trapd_training.sampling import Sampler
from trapd_training.tasks.base import (
    create_classifier,
)
from trapd_training.tasks.onnx_weights import (
    load_graph_weights,
    load_head_weights,
    load_second_stage_weights,
    unfold_batch_norms,
)

BATCH_NORM_SAMPLES = 64


def create_network(run: TrainingRun, role: str, pretrained: bool) -> nn.Module:
    recipe = run.request.recipe
    label_count = len(run.manifest.labels)
    if isinstance(recipe, DetectorRecipe):
        return _create_anchor_detector(recipe, label_count, pretrained)
    if role == SECOND_STAGE_ROLE:
        return create_second_stage(run, pretrained, use_bundle=pretrained and starts_from_bundle(run, role))
    if isinstance(recipe, ClassifierRecipe):
        if role == DETECTOR_ROLE:
            return _load_inherited_detector(run)
        return create_classifier(recipe, label_count, pretrained)
    if pretrained and starts_from_bundle(run, role):
        return _load_initial_network(run, role)
    if role == DETECTOR_ROLE:
        return CenterPointDetector(pretrained)
    return SmallCropClassifier(label_count, pretrained)


def starts_from_bundle(run: TrainingRun, role: str) -> bool:
    if run.request.weight_source != "bundle":
        return False
    return role != SECOND_STAGE_ROLE or role in open_bundle(run.request.initial_bundle).manifest.graphs


def create_second_stage(run: TrainingRun, pretrained: bool, use_bundle: bool) -> LargeCropClassifier:
    """With `use_bundle`, the weights are the initial bundle's, and nothing is downloaded."""
    graph = get_counter_manifest(run).second_stage
    assert graph
    network = LargeCropClassifier(
        len(run.manifest.labels), pretrained and not use_bundle, graph.crop_wh_px[0]
    )
    if use_bundle:
        bundle = open_bundle(run.request.initial_bundle)
        load_second_stage_weights(network, bundle)
        load_head_weights(network, run.manifest.label_names, bundle, SECOND_STAGE_ROLE)
    if run.request.pretrained:
        network.freeze_early_blocks()
    return network


def load_mining_stage(run: TrainingRun) -> ClassifierStage | None:
    """Return the initial bundle's first stage, if it has this run's labels and normalization."""
    if not starts_from_bundle(run, CROP_CLASSIFIER_ROLE):
        return None
    bundle = open_bundle(run.request.initial_bundle)
    manifest = get_counter_manifest(run)
    if (bundle.manifest.label_names, bundle.manifest.flat_field) != (
        manifest.label_names,
        manifest.flat_field,
    ):
        return None
    # A thread pool would not survive the fork of a data loader's workers.
    return load_stages(bundle, CpuRuntime(bundle, FULL_PRECISION, thread_count=1), fast=True)[0]


def _create_anchor_detector(recipe: DetectorRecipe, label_count: int, pretrained: bool) -> nn.Module:
    assert recipe.anchor_ratios != "clustered"
    arguments = (label_count, pretrained, recipe.anchor_sizes_px, recipe.anchor_ratios, recipe.width)
    if recipe.network == "ssd":
        return SingleShotDetector(*arguments)
    return TwoStageDetector(*arguments, recipe.max_proposals, recipe.boxes_per_patch, recipe.dropout)


def _load_inherited_detector(run: TrainingRun) -> nn.Module:
    """Return the initial bundle's detector, which a classifier recipe does not train."""
    bundle = open_bundle(run.request.initial_bundle)
    if bundle.manifest.flat_field != get_counter_manifest(run).flat_field:
        raise TrapdError(
            f"This run uses the detector of its initial bundle, which has been replaced by {bundle.id} "
            "with a different flat_field. Train it again."
        )
    return _load_initial_network(run, DETECTOR_ROLE)


def _load_initial_network(run: TrainingRun, role: str) -> nn.Module:
    """Return the detector or the first classifier stage, with the initial bundle's weights."""
    bundle = open_bundle(run.request.initial_bundle)
    if role == DETECTOR_ROLE:
        detector = CenterPointDetector(pretrained=False)
        load_graph_weights(detector, bundle, role)
        return detector
    classifier = SmallCropClassifier(len(run.manifest.labels), pretrained=False)
    load_graph_weights(classifier, bundle, role)
    load_head_weights(classifier, run.manifest.label_names, bundle, role)
    return classifier


def create_trainable_network(run: TrainingRun, role: str, sampler: Sampler) -> nn.Module:
    network = create_network(run, role, run.request.pretrained)
    if role != SECOND_STAGE_ROLE and starts_from_bundle(run, role):
        rng = np.random.default_rng(run.request.dataset_spec.seed)
        images = np.array([sampler(rng)[0] for _ in range(BATCH_NORM_SAMPLES)])
        unfold_batch_norms(network, torch.from_numpy(images))
    return network


def get_counter_manifest(run: TrainingRun) -> CounterManifest:
    assert isinstance(run.manifest, CounterManifest)
    return run.manifest
