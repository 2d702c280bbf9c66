"""Trains a counter on plates with boxes: a detector and its classifier stages, or an anchor detector."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from trapd.bundles.bundle import open_bundle
from trapd.bundles.manifest import (
    CROP_CLASSIFIER_ROLE,
    DEFAULT_FLAT_FIELD,
    DETECTOR_ROLE,
    LATEST_FORMAT_VERSION,
    SECOND_STAGE_ROLE,
    CounterManifest,
    CropClassifierGraph,
    DetectorGraph,
    Label,
    LargeBoxLimits,
    SecondStageGraph,
)
from trapd.core.labels import OTHER_GROUP, OTHER_LABEL
from trapd.errors import TrapdError
from trapd.utils.arrays import Floats
from trapd_models.center_point import SIZE_MULTIPLE_PX
from trapd_models.crop_classifier import SmallCropClassifier
from trapd_models.faster_rcnn import TwoStageDetector
from trapd_models.ssd import SingleShotDetector
from trapd_training.datasets.schema import Dataset, ImageRecord, compute_box_lengths_mm
from trapd_training.engine.trainer import TrainingSpec
from trapd_training.recipes import (
    FINE_TUNE_RECIPE,
    ClassifierRecipe,
    CounterRecipe,
    CutoutMethod,
    DetectorRecipe,
    PlateRecipe,
    Recipe,
    SetSettings,
)
from trapd_training.runs import TrainingRequest, TrainingRun, list_pest_labels
from trapd_training.sampling import Sampler
from trapd_training.sampling.crops import CropSampler
from trapd_training.sampling.detection import sample_anchor_patch, sample_center_point_patch
from trapd_training.sampling.instance_pool import InstancePool
from trapd_training.sampling.source_images import load_source_images
from trapd_training.tasks.anchors import cluster_aspect_ratios, compute_detector_scale
from trapd_training.tasks.base import (
    HEAD_FILE,
    TrainingData,
    add_crop_samples,
    create_spec,
)
from trapd_training.tasks.counter_networks import create_network as create_network
from trapd_training.tasks.counter_networks import (
    create_trainable_network,
    get_counter_manifest,
    load_mining_stage,
    starts_from_bundle,
)
from trapd_training.tasks.label_groups import (
    add_group_names,
    assign_label_groups,
    describe_groups,
    measure_pest_lengths_mm,
)

log = logging.getLogger(__name__)
StageT = TypeVar("StageT", bound=CropClassifierGraph)
MAX_VALIDATION_IMAGES = 12
MIN_NON_PESTS = 20
DEFAULT_PASTE_PROBABILITY = 0.6
SECOND_STAGE_HEAD_LR_MULTIPLIER = 15
# A graph has no variants until it is exported.
_UNEXPORTED: dict[str, Any] = {"runtimes": ("onnxruntime",), "variants": {}}
# The graphs and preprocessing of a counter that inherits no bundle's.
BASE_MANIFEST = CounterManifest(
    format_version=LATEST_FORMAT_VERSION,
    name="",
    labels=(Label(name=OTHER_LABEL, group=OTHER_GROUP),),
    flat_field=DEFAULT_FLAT_FIELD,
    detector=DetectorGraph(
        file="finder.onnx",
        batch_limit=1,
        px_per_mm=9,
        size_multiple_px=SIZE_MULTIPLE_PX,
        min_score=0.42,
        nms_iou_threshold=0.38,
        large=LargeBoxLimits(min_length_mm=8, min_score=0.45, nms_iou_threshold=0.1),
    ),
    crop_classifier=CropClassifierGraph(
        file="identifier.onnx",
        head_file=HEAD_FILE,
        batch_limit=32,
        px_per_mm=16,
        crop_wh_px=(96, 48),
        blur_sigma_mm=0.05,
        alignment="contrast",
    ),
    second_stage=SecondStageGraph(
        file="second_stage.onnx",
        head_file="second_stage_head.npz",
        batch_limit=16,
        px_per_mm=20,
        crop_wh_px=(112, 112),
        alignment="none",
        skip_above=0.95,
        weight=0.55,
    ),
)


def plan_bundle(
    request: TrainingRequest, dataset: Dataset, train_records: Sequence[ImageRecord]
) -> tuple[TrainingRequest, CounterManifest]:
    lengths_mm = compute_box_lengths_mm(train_records)
    if not len(lengths_mm):
        raise TrapdError("The training images have no boxes.")
    if not any(record.labels and not record.is_crop for record in train_records):
        raise TrapdError(
            f"Recipe {request.recipe_name} needs whole images with boxes, and the training images are crops. "
            f"Pass --recipe {FINE_TUNE_RECIPE}."
        )
    box_labels = [label for record in train_records for label in record.labels]
    known = open_bundle(request.initial_bundle).manifest.taxonomy if request.initial_bundle else {}
    known |= request.taxonomy
    labels = assign_label_groups(sorted(set(box_labels)), request.pest_labels, request.pest_group, known)
    if isinstance(request.recipe, DetectorRecipe):
        request, manifest = _plan_anchor_detector(request, request.recipe, train_records, labels)
    else:
        manifest = _plan_counter(request, labels, box_labels, lengths_mm)
    return request, add_group_names(manifest, known)


def _plan_anchor_detector(
    request: TrainingRequest, recipe: DetectorRecipe, records: Sequence[ImageRecord], labels: Sequence[Label]
) -> tuple[TrainingRequest, CounterManifest]:
    if request.initial_bundle:
        raise TrapdError(
            f"--from does not apply to recipe {request.recipe_name}, which trains an anchor detector."
        )
    if recipe.anchor_ratios == "clustered":
        ratios = cluster_aspect_ratios(np.vstack([record.boxes_px for record in records]))
        request = request.model_copy(update={"recipe": recipe.model_copy(update={"anchor_ratios": ratios})})
    network_class = SingleShotDetector if recipe.network == "ssd" else TwoStageDetector
    detector = DetectorGraph(
        file=BASE_MANIFEST.detector.file,
        batch_limit=1,
        px_per_mm=compute_detector_scale(recipe, records),
        size_multiple_px=network_class.size_multiple_px,
        min_score=recipe.min_score,
        nms_iou_threshold=recipe.nms_iou_threshold,
    )
    return request, CounterManifest(name=request.name, labels=tuple(labels), detector=detector)


def _plan_counter(
    request: TrainingRequest, labels: list[Label], box_labels: Sequence[str], lengths_mm: Floats
) -> CounterManifest:
    """Return the manifest of a counter. `box_labels` and `lengths_mm` describe each training box."""
    recipe = request.recipe
    if OTHER_LABEL not in box_labels:
        labels = [*labels, Label(name=OTHER_LABEL, group=OTHER_GROUP)]
    # A station assigns debris to the first label that is not a pest.
    labels = sorted(labels, key=lambda label: (label.group == OTHER_GROUP, label.name != OTHER_LABEL))
    template = _load_template_manifest(request)
    short_mm, long_mm = measure_pest_lengths_mm(labels, box_labels, lengths_mm)
    # Crops must fit 90% of the insects that have a label other than `OTHER_LABEL`.
    crop_length_mm = float(np.quantile(lengths_mm[np.array(box_labels) != OTHER_LABEL], 0.9))
    second_stage = None
    if isinstance(recipe, CounterRecipe) and recipe.second_stage_steps:
        assert BASE_MANIFEST.second_stage
        second_stage = _widen_crop(BASE_MANIFEST.second_stage, crop_length_mm)
    return CounterManifest(
        format_version=LATEST_FORMAT_VERSION,
        name=request.name,
        labels=tuple(labels),
        flat_field=template.flat_field,
        pest_length_mm=(round(0.8 * short_mm, 1), round(1.05 * long_mm, 1)),
        detector=template.detector.model_copy(update=_UNEXPORTED),
        crop_classifier=_plan_first_stage(recipe, template, crop_length_mm),
        second_stage=second_stage,
    )


def _load_template_manifest(request: TrainingRequest) -> CounterManifest:
    """Return the manifest whose graphs and preprocessing a new counter inherits."""
    recipe = request.recipe
    if isinstance(recipe, CounterRecipe) and recipe.initial_weights == "imagenet":
        if request.initial_bundle:
            raise TrapdError(
                f"--from does not apply to recipe {request.recipe_name} with initial_weights=imagenet."
            )
        return BASE_MANIFEST
    manifest = open_bundle(request.initial_bundle).manifest
    if isinstance(recipe, CounterRecipe) and not recipe.inherit_manifest:
        return BASE_MANIFEST
    return manifest


def _plan_first_stage(recipe: Recipe, template: CounterManifest, length_mm: float) -> CropClassifierGraph:
    graph = template.crop_classifier or BASE_MANIFEST.crop_classifier
    assert graph
    graph = graph.model_copy(update=_UNEXPORTED | {"head_file": HEAD_FILE})
    if not isinstance(recipe, ClassifierRecipe):
        return _widen_crop(graph, length_mm)
    if recipe.frozen:
        raise TrapdError("frozen=true applies to whole images, not to boxes. Add --set frozen=false.")
    px_per_mm = round(recipe.size_px / length_mm / 1.1, 1)
    return graph.model_copy(update={"crop_wh_px": (recipe.size_px, recipe.size_px), "px_per_mm": px_per_mm})


def _widen_crop(graph: StageT, length_mm: float) -> StageT:
    """Lower the graph's px/mm, if needed, so that its crop spans `length_mm`."""
    px_per_mm = min(graph.px_per_mm, graph.crop_wh_px[0] / length_mm)
    return graph.model_copy(update={"px_per_mm": round(px_per_mm, 1)})


def create_specs(run: TrainingRun, data: TrainingData) -> list[TrainingSpec[Any]]:
    # A crop's other insects have no box, so it trains only the classifier stages.
    plate_records = [record for record in data.train_records if not record.is_crop]
    pool = load_training_pool(run, plate_records, data.cache_directory)
    # A label that occurs only in validation has no target.
    labels = set(run.manifest.label_names)
    validation_records = [
        record
        for record in data.subsample_validation(MAX_VALIDATION_IMAGES)
        if labels.issuperset(record.labels) and not record.is_crop
    ]
    validation_pool = None
    if any(record.labels for record in validation_records):
        validation_pool = load_pool(run, validation_records, data.cache_directory, with_cutouts=False)
    specs = create_pool_specs(run, pool, validation_pool).values()
    return [add_crop_samples(spec, get_counter_manifest(run), data.train_records) for spec in specs]


def load_training_pool(
    run: TrainingRun, records: Sequence[ImageRecord], cache_directory: Path
) -> InstancePool:
    """Return the pool with cutouts. Log its label groups, and warn if it has too few negatives."""
    manifest = get_counter_manifest(run)
    log.info("%s", describe_groups(manifest.labels))
    pool = load_pool(run, records, cache_directory, with_cutouts=True)
    if manifest.crop_classifier and pool.count_non_pests() < MIN_NON_PESTS:
        log.warning(
            "The images show only %d insects that are not pests (at least %d are advised), so the model will "
            "count other insects as pests. Add images of a trap's bycatch with --others; they need no boxes.",
            pool.count_non_pests(),
            MIN_NON_PESTS,
        )
    return pool


def load_pool(
    run: TrainingRun, records: Sequence[ImageRecord], cache_directory: Path, with_cutouts: bool
) -> InstancePool:
    manifest = get_counter_manifest(run)
    recipe = run.request.recipe
    scales = [graph.px_per_mm for graph in manifest.classifier_stages]
    sets: dict[str, SetSettings] = {}
    cutout_method: CutoutMethod | None = "outline"
    if isinstance(recipe, PlateRecipe):
        scales.append(manifest.detector.px_per_mm * max(recipe.scales))
        sets = recipe.sets
        cutout_method = recipe.cutout_method if recipe.paste_probability > 0 else None
    if not with_cutouts:
        cutout_method = None
    seed = run.request.dataset_spec.seed
    sources = load_source_images(records, sets, max(scales), cutout_method, cache_directory, seed)
    return InstancePool(sources, sets, set(list_pest_labels(manifest.labels)))


def create_pool_specs(
    run: TrainingRun, pool: InstancePool, validation_pool: InstancePool | None = None
) -> dict[str, TrainingSpec[Any]]:
    """Return the spec of each network to train, keyed by role, in training order."""
    manifest = get_counter_manifest(run)
    recipe = run.request.recipe

    def create_role_spec(role: str, create_sampler: Callable[[InstancePool], Sampler]) -> TrainingSpec[Any]:
        train_sampler = create_sampler(pool)
        validation_sampler = create_sampler(validation_pool) if validation_pool else None
        factory = partial(create_trainable_network, run, role, train_sampler)
        return create_spec(run, role, factory, train_sampler, validation_sampler)

    if isinstance(recipe, DetectorRecipe):
        return {
            DETECTOR_ROLE: create_role_spec(
                DETECTOR_ROLE, lambda source: partial(sample_anchor_patch, source, recipe, manifest)
            )
        }

    paste_probability = DEFAULT_PASTE_PROBABILITY
    is_varied = False
    if isinstance(recipe, CounterRecipe):
        paste_probability = recipe.paste_probability
        is_varied = "plates" in recipe.augmentations

    def create_stage_spec(role: str, graph: CropClassifierGraph) -> TrainingSpec[Any]:
        # Mining costs more than a step of the first stage, and a tenth of a step of the second.
        mining_stage = load_mining_stage(run) if role == SECOND_STAGE_ROLE else None
        return create_role_spec(
            role,
            lambda source: CropSampler(source, manifest, graph, paste_probability, is_varied, mining_stage),
        )

    assert manifest.crop_classifier
    first_stage = create_stage_spec(CROP_CLASSIFIER_ROLE, manifest.crop_classifier)
    if not isinstance(recipe, CounterRecipe):
        return {CROP_CLASSIFIER_ROLE: first_stage}

    detector = create_role_spec(
        DETECTOR_ROLE, lambda source: partial(sample_center_point_patch, source, recipe, manifest)
    )
    specs = {DETECTOR_ROLE: replace(detector, network_size="small")}
    if manifest.second_stage:
        specs[SECOND_STAGE_ROLE] = replace(
            create_stage_spec(SECOND_STAGE_ROLE, manifest.second_stage),
            step_count=recipe.second_stage_steps,
            batch_size=recipe.second_stage_batch_size,
            learning_rate=recipe.second_stage_learning_rate,
            head_lr_multiplier=SECOND_STAGE_HEAD_LR_MULTIPLIER,
            network_size="small",
        )
    is_fine_tuned = starts_from_bundle(run, CROP_CLASSIFIER_ROLE)
    specs[CROP_CLASSIFIER_ROLE] = replace(
        first_stage,
        step_count=recipe.classifier_steps or first_stage.step_count,
        batch_size=recipe.classifier_batch_size or 2 * recipe.batch_size,
        get_early_layers=SmallCropClassifier.get_early_layers if is_fine_tuned else None,
        network_size="small",
    )
    return specs
