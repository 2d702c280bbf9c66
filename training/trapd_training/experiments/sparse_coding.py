"""Reproduces the experiments of the rig's paper: dictionary learning, sparsity, and truncated insects."""

import math
import pickle
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain, compress
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from trapd.errors import TrapdError
from trapd.utils.arrays import Floats, ImageArray, Mask
from trapd.vision.transforms import rescale_image
from trapd_training.datasets.schema import ImageRecord, LabeledImage
from trapd_training.evaluation.matching import SupportsCounting, evaluate_counter, match_boxes
from trapd_training.evaluation.metrics import divide_or_none
from trapd_training.experiments.baselines import BASELINE_TRAINERS, BLOB_PX_PER_MM, PEST_LABEL, Baseline
from trapd_training.experiments.dataset import (
    CROP_MM,
    InsectCrop,
    InsectSample,
    TrainingSet,
    build_training_set,
    get_set_name,
    sample_insects,
)
from trapd_training.report import Gallery, ReportSection, Table
from trapd_training.sparse.dictionary import (
    BLOCK_PX,
    MAX_RETAINED_FRACTION,
    MIN_RETAINED_FRACTION,
    LearnedDictionary,
    learn_dictionary,
    reconstruct_absorbances,
    sample_blocks,
)
from trapd_training.sparse.samp import TOLERANCE, compute_relative_errors, solve_samp

# Per category and set.
MAX_TRAINING_INSECTS = 300
MAX_VALIDATION_INSECTS = 150
VALIDATION_BLOCK_COUNT = 500
SPARSITY_LEVELS = (0, 1, 2, 4, 8, 12, 16, 24, 32, 48, 64)
# A set whose minority class is a smaller fraction cannot be evaluated on its own.
MIN_MINORITY_FRACTION = 0.2
TIMING_FRAME_HW = (576, 782)
MAX_TIMING_FRAMES = 24

MAX_RECONSTRUCTION_PREVIEWS = 12
RECONSTRUCTION_PREVIEW_PX = 128
ATOM_ZOOM = 4
GRID_LINE_PX = 2
GRID_COLOR = (150, 110, 60)


class PestCounter(NamedTuple):
    counter: SupportsCounting
    # The counter's labels that denote a pest.
    pest_labels: Collection[str]


class _TrainedBaseline(NamedTuple):
    name: str
    model: Baseline
    training_s: float


class _ClassRecalls(NamedTuple):
    """Each is None if its class has no samples."""

    pests: float | None
    others: float | None

    @property
    def balanced_accuracy(self) -> float | None:
        if self.pests is None or self.others is None:
            return None
        return (self.pests + self.others) / 2


def run_experiment(
    train_records: Sequence[ImageRecord],
    validation_records: Sequence[ImageRecord],
    pest_labels: Collection[str],
    counters: Mapping[str, PestCounter],
    seed: int,
) -> list[ReportSection]:
    """Train the dictionary and the baselines, and compare the baselines with `counters`.

    Boxes with a label in `pest_labels` are pests. Other boxes, and insects without a box, are not.
    """
    rng = np.random.default_rng(seed)
    train_by_set = sample_insects(train_records, pest_labels, MAX_TRAINING_INSECTS, rng, include_small=True)
    train_samples = list(chain.from_iterable(train_by_set.values()))
    training_set = build_training_set(train_samples, rng)
    # A separate generator keeps the validation sample independent of the training images.
    validation_rng = np.random.default_rng([seed, 1])
    validation_by_set = sample_insects(
        validation_records, pest_labels, MAX_VALIDATION_INSECTS, validation_rng
    )
    sections = _evaluate_dictionary(
        _get_absorbances(train_samples),
        _get_absorbances(chain.from_iterable(validation_by_set.values())),
        rng,
    )

    baselines = _train_baselines(training_set, seed)
    methods = {baseline.name: PestCounter(baseline.model, [PEST_LABEL]) for baseline in baselines}
    methods.update(counters)
    sections.append(
        f"Each method receives {CROP_MM} mm of plate around each insect: once whole, and once with "
        f"{MIN_RETAINED_FRACTION:.0%} to {MAX_RETAINED_FRACTION:.0%} of its body inside the edge. "
        "It predicts a pest if one of its pest detections matches that insect. The first two columns are "
        "balanced accuracy, for which chance is 0.5. The others are the recall of each class."
    )
    for set_name, samples in merge_imbalanced_sets(validation_by_set).items():
        sections.append(_build_truncation_table(set_name, samples, methods))
    sections.append(_build_baseline_table(baselines, validation_records, pest_labels))
    return sections


def merge_imbalanced_sets(
    samples_by_set: Mapping[str, Sequence[InsectSample]],
) -> dict[str, list[InsectSample]]:
    """Merge the sets that contain almost only one class into one set."""
    imbalanced_names = []
    for name, samples in samples_by_set.items():
        pest_fraction = float(np.mean([sample.is_pest for sample in samples]))
        if min(pest_fraction, 1 - pest_fraction) < MIN_MINORITY_FRACTION:
            imbalanced_names.append(name)
    merged_name = " + ".join(imbalanced_names)
    merged_sets: dict[str, list[InsectSample]] = defaultdict(list)
    for name, samples in samples_by_set.items():
        merged_sets[merged_name if name in imbalanced_names else name] += samples
    return dict(merged_sets)


def _get_absorbances(samples: Iterable[InsectSample]) -> list[Floats]:
    return [sample.cutout.absorbance for sample in samples if sample.cutout]


def _evaluate_dictionary(
    train_absorbances: Sequence[Floats], validation_absorbances: Sequence[Floats], rng: Generator
) -> list[ReportSection]:
    blocks = sample_blocks(validation_absorbances, VALIDATION_BLOCK_COUNT, rng)
    if not len(blocks):
        raise TrapdError(
            "Otsu's threshold isolates no insect in the validation images. "
            "Add some with whole insects that are darker than their plate."
        )
    dictionary = learn_dictionary(train_absorbances, rng)
    initial_sparsity = np.count_nonzero(solve_samp(blocks, dictionary.initial_atoms), axis=1).mean()
    final_sparsity = np.count_nonzero(solve_samp(blocks, dictionary.atoms), axis=1).mean()
    atom_grids = [
        (_draw_atoms(dictionary.initial_atoms), "Before: random blocks"),
        (_draw_atoms(dictionary.atoms), "After K-SVD"),
    ]
    originals = validation_absorbances[:: len(validation_absorbances) // MAX_RECONSTRUCTION_PREVIEWS + 1]
    reconstructions = reconstruct_absorbances(originals, dictionary.atoms)
    previews = [(_draw_reconstruction(*pair), "") for pair in zip(originals, reconstructions, strict=True)]
    return [
        Gallery(
            f"The dictionary: {len(dictionary.atoms)} atoms from {len(train_absorbances)} insects", atom_grids
        ),
        Gallery("Validation insects, each beside its reconstruction", previews),
        _build_sparsity_table(blocks, dictionary),
        f"To reach a relative error of {TOLERANCE}, SAMP needs a mean of {initial_sparsity:.1f} atoms before "
        f"K-SVD and {final_sparsity:.1f} after.",
    ]


def _build_sparsity_table(blocks: Floats, dictionary: LearnedDictionary) -> Table:
    def compute_errors(atoms: Floats, sparsity: int) -> Floats:
        weights = solve_samp(blocks, atoms, tolerance=0, max_sparsity=sparsity)
        return compute_relative_errors(blocks, weights @ atoms)

    rows = []
    for sparsity in SPARSITY_LEVELS:
        initial_errors = compute_errors(dictionary.initial_atoms, sparsity)
        final_errors = compute_errors(dictionary.atoms, sparsity)
        rows.append(
            [sparsity, initial_errors.mean(), final_errors.mean(), np.mean(final_errors <= TOLERANCE)]
        )
    header = ["K", "Error before K-SVD", "Error after", f"Blocks within {TOLERANCE}"]
    return Table(f"Mean relative error against sparsity, on {len(blocks)} held-out blocks", header, rows)


def _draw_atoms(atoms: Floats) -> ImageArray:
    """Return a grid with a tile per atom, at full contrast. Insects are dark, as on the plate."""
    column_count = math.ceil(math.sqrt(len(atoms)))
    tile_px = BLOCK_PX * ATOM_ZOOM
    stride_px = tile_px + GRID_LINE_PX
    grid_px = column_count * stride_px + GRID_LINE_PX
    grid = np.full((grid_px, grid_px, 3), GRID_COLOR, np.uint8)
    for index, atom in enumerate(atoms):
        # An atom's sign is arbitrary.
        absorbance = -atom if atom.sum() < 0 else atom
        absorbance = absorbance - min(absorbance.min(), 0)
        tile = 255 * (1 - absorbance / absorbance.max()).reshape(BLOCK_PX, BLOCK_PX)
        row, column = divmod(index, column_count)
        top = row * stride_px + GRID_LINE_PX
        left = column * stride_px + GRID_LINE_PX
        grid[top : top + tile_px, left : left + tile_px] = np.kron(tile, np.ones((ATOM_ZOOM, ATOM_ZOOM)))[
            ..., None
        ]
    return grid


def _draw_reconstruction(original: Floats, reconstruction: Floats) -> ImageArray:
    ratio = RECONSTRUCTION_PREVIEW_PX / max(original.shape[:2])
    side_by_side = np.hstack([rescale_image(original, ratio), rescale_image(reconstruction, ratio)])
    return np.asarray(255 * (1 - side_by_side), np.uint8)


def _train_baselines(training_set: TrainingSet, seed: int) -> list[_TrainedBaseline]:
    baselines = []
    for name, train_baseline in BASELINE_TRAINERS.items():
        started_s = time.perf_counter()
        model = train_baseline(training_set.blobs, training_set.is_pest, seed)
        baselines.append(_TrainedBaseline(name, model, time.perf_counter() - started_s))
    return baselines


def _predict_is_pest(method: PestCounter, crop: InsectCrop) -> bool:
    detections = method.counter.count_insects(crop.image, crop.px_per_mm)
    pests = detections.select_rows([label in method.pest_labels for label in detections.labels])
    return bool(match_boxes(pests.boxes_px, crop.box_px[None]))


def _measure_recalls(method: PestCounter, crops: Sequence[InsectCrop], is_pest: Mask) -> _ClassRecalls:
    is_correct = np.array([_predict_is_pest(method, crop) for crop in crops]) == is_pest
    return _ClassRecalls(
        pests=divide_or_none(int(is_correct[is_pest].sum()), int(is_pest.sum())),
        others=divide_or_none(int(is_correct[~is_pest].sum()), int((~is_pest).sum())),
    )


def _build_truncation_table(
    set_name: str, samples: Sequence[InsectSample], methods: Mapping[str, PestCounter]
) -> Table:
    is_pest = np.array([sample.is_pest for sample in samples])
    rows = {}
    for name, method in methods.items():
        whole = _measure_recalls(method, [sample.whole for sample in samples], is_pest)
        truncated = _measure_recalls(method, [sample.truncated for sample in samples], is_pest)
        rows[name] = {
            "Whole": whole.balanced_accuracy,
            "Incomplete": truncated.balanced_accuracy,
            "Pests, whole": whole.pests,
            "Pests, incomplete": truncated.pests,
            "Others, whole": whole.others,
            "Others, incomplete": truncated.others,
        }
    title = f"Pest or not, on {set_name}: {is_pest.sum()} pests, {(~is_pest).sum()} others"
    return Table.from_named_rows(title, rows, name_column="Method")


def _build_baseline_table(
    baselines: Sequence[_TrainedBaseline], records: Sequence[ImageRecord], pest_labels: Collection[str]
) -> Table:
    """Return each baseline's detection quality on whole images, its latency, size and training time."""
    records_by_set = defaultdict(list)
    for record in records:
        records_by_set[get_set_name(record)].append(record)
    timing_records = records[:: len(records) // MAX_TIMING_FRAMES + 1]
    timing_frames = [_create_timing_frame(record.load_labeled_image()) for record in timing_records]
    frame_height, frame_width = TIMING_FRAME_HW

    rows = {}
    for baseline in baselines:
        cells: dict[str, object] = {}
        for set_name, set_records in records_by_set.items():
            labeled_images = (_load_with_pest_boxes(record, pest_labels) for record in set_records)
            metrics = evaluate_counter(baseline.model, labeled_images, [PEST_LABEL])
            if metrics.true_count:
                cells[f"F1, {set_name}"] = metrics.f1
            else:
                cells[f"False pests, {set_name}"] = metrics.false_positive_count
        latency_ms = _measure_latency_ms(baseline.model, timing_frames)
        cells[f"ms per {frame_width}×{frame_height} frame"] = f"{latency_ms:.1f}"
        cells["KiB"] = round(len(pickle.dumps(baseline.model)) / 1024)
        cells["Training, s"] = f"{baseline.training_s:.1f}"
        rows[baseline.name] = cells
    return Table.from_named_rows("The baselines as whole methods", rows, name_column="Method")


def _measure_latency_ms(model: Baseline, frames: Sequence[ImageArray]) -> float:
    started_s = time.perf_counter()
    for frame in frames:
        model.count_insects(frame, BLOB_PX_PER_MM)
    return (time.perf_counter() - started_s) * 1000 / len(frames)


def _load_with_pest_boxes(record: ImageRecord, pest_labels: Collection[str]) -> LabeledImage:
    is_pest = np.array([label in pest_labels for label in record.labels], bool)
    return replace(
        record.load_labeled_image(),
        boxes_px=record.boxes_px[is_pest],
        labels=tuple(compress(record.labels, is_pest.flat)),
    )


def _create_timing_frame(labeled_image: LabeledImage) -> ImageArray:
    """Return a center crop of `TIMING_FRAME_HW`, tiling the image if it is smaller."""
    image = rescale_image(labeled_image.image, BLOB_PX_PER_MM / labeled_image.px_per_mm)
    for axis, side_px in enumerate(TIMING_FRAME_HW):
        start_px = (image.shape[axis] - side_px) // 2
        image = image.take(np.arange(start_px, start_px + side_px), axis, mode="wrap")
    return image
