"""Chooses an anchor-based detector's scale and anchor shapes from labeled boxes."""

from collections.abc import Sequence

import numpy as np

from trapd.bundles.manifest import MAX_DETECTOR_PX_PER_MM
from trapd.core.boxes import get_box_sizes
from trapd.core.detections import MIN_PX_PER_MM
from trapd.utils.arrays import Boxes, Floats
from trapd_training.datasets.schema import ImageRecord, compute_box_lengths_mm
from trapd_training.recipes import DetectorRecipe
from trapd_training.report import Table

STOCK_RATIOS = (0.5, 1.0, 2.0)
MAX_ITERATIONS = 300
POSITIVE_IOU = 0.7


def compute_detector_scale(recipe: DetectorRecipe, records: Sequence[ImageRecord]) -> float:
    """Return the px/mm at which the median insect is `recipe.insect_px` long, within the supported range."""
    px_per_mm = recipe.insect_px / np.median(compute_box_lengths_mm(records))
    return round(float(np.clip(px_per_mm, MIN_PX_PER_MM, MAX_DETECTOR_PX_PER_MM)), 1)


def build_anchor_table(records: Sequence[ImageRecord], recipe: DetectorRecipe, ratio_count: int) -> Table:
    """Compare how well clustered and stock anchors fit the boxes of `records`."""
    px_per_mm = compute_detector_scale(recipe, records)
    boxes = np.vstack([record.boxes_px * (px_per_mm / record.require_px_per_mm()) for record in records])
    recipe_sizes_px = recipe.anchor_sizes_px
    candidates = {
        "clustered": (recipe_sizes_px, cluster_aspect_ratios(boxes, ratio_count)),
        "stock": ((*recipe_sizes_px, 2 * recipe_sizes_px[-1]), STOCK_RATIOS),
    }
    rows = []
    for name, (sizes_px, ratios) in candidates.items():
        ious = compute_best_ious(boxes, sizes_px, ratios)
        positive_fraction = (ious > POSITIVE_IOU).mean()
        rows.append(
            [name, _format_numbers(sizes_px), _format_numbers(ratios), ious.mean(), positive_fraction]
        )
    header = ["", "Sizes, px", "Height to width", "Mean best IoU", f"Above {POSITIVE_IOU}"]
    return Table(f"Anchors for {len(boxes)} boxes, at {px_per_mm:g} px/mm", header, rows)


def cluster_aspect_ratios(boxes: Boxes, count: int = 3) -> tuple[float, ...]:
    """Return `count` ratios of height to width, by fuzzy c-means with a fuzzifier of 2.

    The ratios are clustered as logarithms, so that wide and tall boxes have equal weight.
    """
    widths, heights = get_box_sizes(boxes).T
    log_ratios = np.log(heights / widths)[:, None]
    centroids = np.quantile(log_ratios, (np.arange(count) + 0.5) / count)
    for _ in range(MAX_ITERATIONS):
        inverse_distances = 1 / (np.square(log_ratios - centroids) + 1e-12)
        memberships = inverse_distances / inverse_distances.sum(axis=1, keepdims=True)
        weights = np.square(memberships)
        previous_centroids = centroids
        centroids = (weights * log_ratios).sum(axis=0) / weights.sum(axis=0)
        if np.abs(centroids - previous_centroids).max() < 1e-6:
            break
    return tuple(np.exp(np.sort(centroids)).round(3).tolist())


def compute_best_ious(boxes: Boxes, sizes_px: Sequence[float], ratios: Sequence[float]) -> Floats:
    """Return each box's highest IoU with a concentric anchor."""
    anchors_wh = np.array([[size / ratio**0.5, size * ratio**0.5] for size in sizes_px for ratio in ratios])
    boxes_wh = get_box_sizes(boxes)[:, None]
    intersections = np.minimum(boxes_wh, anchors_wh).prod(axis=2)
    unions = boxes_wh.prod(axis=2) + anchors_wh.prod(axis=1) - intersections
    ious: Floats = (intersections / unions).max(axis=1)
    return ious


def _format_numbers(values: Sequence[float]) -> str:
    return ", ".join(f"{value:g}" for value in values)
