"""Builds the starter bundle: trains the `starter` recipe, cross-validates, exports and evaluates."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from torch import nn

from trapd.bundles.manifest import (
    FULL_PRECISION,
    MODEL_CARD_FILE,
    SECOND_STAGE_ROLE,
    CounterManifest,
    Reference,
)
from trapd.core.labels import OTHER_LABEL
from trapd.sim.synthetic_plate import generate_plate
from trapd.utils.arrays import ImageArray
from trapd.vision.counter import InsectCounter
from trapd.vision.image_io import encode_jpeg
from trapd.vision.runtimes.cpu import CpuRuntime
from trapd_training.datasets.loader import load_dataset
from trapd_training.datasets.schema import DatasetSpec, ImageRecord
from trapd_training.export.onnx_export import export_graph, requires_calibration, write_bundle
from trapd_training.export.reference_frame import REFERENCE_FILE
from trapd_training.export.variants import add_variants, prune_int8_variants
from trapd_training.pipeline import open_run_directory, plan_run, train_networks
from trapd_training.recipes import CounterRecipe, load_recipe
from trapd_training.runs import TrainingRequest, TrainingRun, list_pest_labels
from trapd_training.sampling import Sampler
from trapd_training.starter import model_card, verifier
from trapd_training.starter.cross_validation import SPECIES_SETS, Confusions, cross_validate_species
from trapd_training.starter.error_rates import build_error_rates
from trapd_training.starter.evaluation import ValidationSets
from trapd_training.tasks.counter_networks import get_counter_manifest
from trapd_training.tasks.detection import (
    create_pool_specs,
    load_pool,
    load_training_pool,
)
from trapd_training.tasks.registry import load_networks

log = logging.getLogger(__name__)
RECIPE_NAME = "starter"
STEP_SETTINGS = ("steps", "classifier_steps", "second_stage_steps")
CALIBRATION_SAMPLE_COUNT = 160
REFERENCE = Reference(file=REFERENCE_FILE, px_per_mm=10)


def create_request(
    data_directory: Path,
    step_count: int | None = None,
    pretrained: bool = True,
    initial_bundle: Path | None = None,
) -> TrainingRequest:
    """Return the starter's request, which uses only the `train` split of each set that its recipe names."""
    overrides = [f"{name}={step_count}" for name in STEP_SETTINGS] if step_count else []
    recipe = load_recipe(RECIPE_NAME, overrides)
    assert isinstance(recipe, CounterRecipe)
    paths = tuple(data_directory / name / "train" for name in recipe.sets)
    return TrainingRequest(
        name=RECIPE_NAME,
        recipe_name=RECIPE_NAME,
        recipe=recipe,
        dataset_spec=DatasetSpec(paths=paths, label_renames={"insect": OTHER_LABEL}, validation_fraction=0),
        pretrained=pretrained,
        initial_bundle=initial_bundle,
    )


def train_starter(
    request: TrainingRequest,
    data_directory: Path,
    run_directory: Path,
    output_directory: Path,
    fold_count: int,
) -> None:
    """Train or resume the starter, and write its bundle and model card to `output_directory`."""
    dataset = load_dataset(request.dataset_spec)
    run = plan_run(request, dataset, dataset.records, ())
    with open_run_directory(run, run_directory):
        pool = load_training_pool(run, dataset.records, run_directory)
        specs = create_pool_specs(run, pool)
        train_networks(specs.values(), run_directory)
    networks = load_networks(run, run_directory)
    species = list_pest_labels(run.manifest.labels)

    log.info("Cross-validating the species")
    validation_paths = tuple(data_directory / name / "val" for name in SPECIES_SETS.values())
    validation_records = load_dataset(DatasetSpec(paths=validation_paths)).records
    validation_pool = load_pool(run, validation_records, run_directory, with_cutouts=True)
    species_results = cross_validate_species(
        run, pool, validation_pool.sources, networks[SECOND_STAGE_ROLE], run_directory, fold_count
    )
    confusions = Confusions(
        np.concatenate([result.composite.by_group for result in species_results.values()])
    )

    log.info("Exporting the networks")
    manifest = get_counter_manifest(run).model_copy(update={"reference": REFERENCE})
    manifest = add_variants(manifest, networks, include_int8=True)
    files = _export_networks(manifest, networks, {role: spec.train_sampler for role, spec in specs.items()})
    trial_directory = run_directory / "trial"
    manifest = _add_verifier(run, manifest, files, dataset.records, trial_directory)

    log.info("Validating the INT8 variants, and evaluating the bundle")
    validation = ValidationSets.from_directory(data_directory, species)
    manifest, trials = prune_int8_variants(
        manifest, files, trial_directory, validation.compute_quantization_metrics
    )
    results = validation.evaluate_all_sets(InsectCounter(write_bundle(manifest, files, trial_directory)))
    error_rates = build_error_rates(species, confusions.total, results.group_errors)
    bundle = write_bundle(manifest.model_copy(update={"errors": error_rates}), files, output_directory)
    card = model_card.render_card(
        bundle,
        model_card.format_counting(species, results.metrics, results.fast_metrics),
        model_card.format_species(species, species_results, fold_count),
        model_card.format_intervals(species, confusions, results.group_errors),
        model_card.format_training(run, run_directory, trials),
    )
    (output_directory / MODEL_CARD_FILE).write_text(card, encoding="utf-8")


def render_reference_frame() -> ImageArray:
    """Return a synthetic frame of the default camera's size. Data set images may not be redistributed."""
    return generate_plate(size_mm=(79, 58)).image[:576, :782]


def _export_networks(
    manifest: CounterManifest, networks: Mapping[str, nn.Module], samplers: Mapping[str, Sampler]
) -> dict[str, bytes]:
    """Return the bundle's files. INT8 is calibrated on training samples, which span all trained lighting."""
    files = {REFERENCE_FILE: encode_jpeg(render_reference_frame())}
    for role, graph in manifest.graphs.items():
        batches = []
        if requires_calibration(graph):
            rng = np.random.default_rng(0)
            batches = [np.array(samplers[role](rng)[0])[None] for _ in range(CALIBRATION_SAMPLE_COUNT)]
        files |= export_graph(graph, networks[role], batches)
    return files


def _add_verifier(
    run: TrainingRun,
    manifest: CounterManifest,
    files: dict[str, bytes],
    records: Sequence[ImageRecord],
    trial_directory: Path,
) -> CounterManifest:
    """Fit the verifier, add its head to `files`, and return the manifest that lists it."""
    log.info("Fitting the verifier")
    recipe = run.request.recipe
    assert isinstance(recipe, CounterRecipe)
    assert manifest.second_stage
    bundle = write_bundle(manifest, files, trial_directory)
    counter = InsectCounter(bundle, CpuRuntime(bundle, FULL_PRECISION))
    head = verifier.fit_verifier(counter, records, recipe.sets)
    if head is None:
        return manifest
    files[verifier.SETTINGS.head_file] = head.to_bytes()
    second_stage = manifest.second_stage.model_copy(update={"verifier": verifier.SETTINGS})
    return manifest.model_copy(update={"second_stage": second_stage})
