"""Evaluates a segmenter at each image's own resolution."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from trapd.bundles.bundle import GenericBundle
from trapd.bundles.manifest import SegmenterManifest
from trapd.utils.arrays import ImageArray, Indices
from trapd.vision.drawing import draw_mask
from trapd.vision.image_io import read_image
from trapd.vision.runtimes import Runtime
from trapd.vision.segmenter import segment_image
from trapd_training.datasets.masks import IGNORE_INDEX, read_mask
from trapd_training.datasets.schema import ImageRecord
from trapd_training.evaluation.metrics import (
    MAX_ERROR_EXAMPLES,
    ConfusionMatrix,
    compute_median_latency_ms,
    compute_nan_mean,
    format_interval,
    group_by_tag,
)
from trapd_training.report import Gallery, ReportSection, Table, track_progress
from trapd_training.visualization import format_caption, resize_longer_side

MaskPredictor = Callable[[ImageArray], ImageArray]

ERROR_EXAMPLE_PX = 480
BOOTSTRAP_SAMPLE_COUNT = 400


@dataclass(frozen=True)
class _MaskResult:
    record: ImageRecord
    confusion: ConfusionMatrix
    duration_s: float


def compute_mask_confusion(
    true_mask: ImageArray, predicted_mask: ImageArray, label_count: int
) -> ConfusionMatrix:
    is_labeled = true_mask != IGNORE_INDEX
    return ConfusionMatrix.from_indices(
        true_mask[is_labeled].astype(np.intp), predicted_mask[is_labeled].astype(np.intp), label_count
    )


def compute_mean_pixel_accuracy(confusion: ConfusionMatrix) -> float | None:
    """Return the mean recall of the labels, excluding the background."""
    return compute_nan_mean(confusion.recalls[1:])


def compute_mean_iou(confusion: ConfusionMatrix) -> float | None:
    """Return the mean intersection over union of the labels, including the background."""
    return compute_nan_mean(confusion.ious)


def evaluate_segmenter(
    bundle: GenericBundle[SegmenterManifest], runtime: Runtime, records: Sequence[ImageRecord], tag: str
) -> list[ReportSection]:
    """Return the report, with a summary row for each value of `tag`."""
    graph = bundle.manifest.segmenter
    labels = bundle.manifest.label_names
    predict_mask = partial(segment_image, graph=graph, infer=runtime.load_graph(graph))
    results = [
        _evaluate_record(record, predict_mask, len(labels))
        for record in track_progress(records, "Segmenting")
    ]

    confusion = ConfusionMatrix(np.sum([result.confusion.counts for result in results], axis=0))
    summaries = {name: _summarize_group(group) for name, group in group_by_tag(results, tag).items()}
    label_rows = list(zip(labels, confusion.true_counts, confusion.recalls, confusion.ious, strict=True))
    worst_results = sorted(results, key=lambda result: compute_mean_iou(result.confusion) or 0)
    # Predicting these few again avoids keeping every mask in memory.
    examples = [
        (_draw_comparison(result.record, predict_mask, len(labels)), format_caption(result.record))
        for result in worst_results[:MAX_ERROR_EXAMPLES]
    ]
    return [
        Table.from_named_rows("Segmenting", summaries),
        Table("Labels", ["", "Pixels", "Pixel accuracy", "IoU"], label_rows),
        confusion.build_section(labels),
        Gallery("Images with the lowest MIoU: the true mask above the predicted one", examples),
    ]


def _evaluate_record(record: ImageRecord, predict_mask: MaskPredictor, label_count: int) -> _MaskResult:
    image = read_image(record.path)
    started_s = time.perf_counter()
    predicted_mask = predict_mask(image)
    duration_s = time.perf_counter() - started_s
    confusion = compute_mask_confusion(read_mask(record, label_count), predicted_mask, label_count)
    return _MaskResult(record, confusion, duration_s)


def _draw_comparison(record: ImageRecord, predict_mask: MaskPredictor, label_count: int) -> ImageArray:
    image = read_image(record.path)
    true_mask = read_mask(record, label_count)
    masks = (np.where(true_mask == IGNORE_INDEX, 0, true_mask), predict_mask(image))
    return np.vstack([resize_longer_side(draw_mask(image, mask), ERROR_EXAMPLE_PX) for mask in masks])


def _summarize_group(results: Sequence[_MaskResult]) -> dict[str, object]:
    counts_by_image = np.array([result.confusion.counts for result in results])
    confusion = ConfusionMatrix(counts_by_image.sum(axis=0))
    return {
        "Pictures": len(results),
        "MPA": compute_mean_pixel_accuracy(confusion),
        "MIoU": compute_mean_iou(confusion),
        "95% range": format_interval(*_bootstrap_mean_iou(counts_by_image)),
        "Commonest label's MIoU": _compute_majority_mean_iou(confusion),
        "ms": compute_median_latency_ms(results),
    }


def _bootstrap_mean_iou(counts_by_image: Indices) -> tuple[float, float]:
    """Return a 95% bootstrap interval. It resamples images, because errors within one are correlated."""
    image_count = len(counts_by_image)
    rng = np.random.default_rng(0)
    weights = rng.multinomial(image_count, [1 / image_count] * image_count, BOOTSTRAP_SAMPLE_COUNT)
    samples = [
        compute_mean_iou(ConfusionMatrix(counts)) or 0 for counts in np.tensordot(weights, counts_by_image, 1)
    ]
    lower, upper = np.quantile(samples, [0.025, 0.975])
    return lower, upper


def _compute_majority_mean_iou(confusion: ConfusionMatrix) -> float | None:
    """Return the mean IoU of predicting the most frequent label for every pixel."""
    counts = np.zeros_like(confusion.counts)
    counts[:, confusion.true_counts.argmax()] = confusion.true_counts
    return compute_mean_iou(ConfusionMatrix(counts))
