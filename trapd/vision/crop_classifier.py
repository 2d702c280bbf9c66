"""Classifies insects from their crops, with one network or a cascade of two.

Crops are extracted at a fixed scale, which preserves body size as a cue.
"""

import math
from collections.abc import Callable, Sequence

import cv2
import numpy as np

from trapd.bundles.bundle import Bundle
from trapd.bundles.manifest import CropClassifierGraph, SecondStageGraph
from trapd.core.boxes import get_box_centers
from trapd.i18n import LocalizedError
from trapd.utils.arrays import Boxes, Floats, ImageArray, Indices
from trapd.vision.head import Head, LabelGroups
from trapd.vision.runtimes import Runtime
from trapd.vision.transforms import AREA_SAMPLING_BELOW, PADDING_GRAY, extract_square, resize_image

# An insect whose group is less probable than this gets test-time augmentation: two zoomed, flipped crops.
AUGMENT_BELOW = 0.9
AUGMENT_ZOOM = 1.15

# The body angle is estimated from the image moments of a thumbnail, whose coordinates span -0.5 to 0.5.
_THUMBNAIL_PX = 24
_Y, _X = (np.indices((_THUMBNAIL_PX, _THUMBNAIL_PX)).reshape(2, -1) + 0.5) / _THUMBNAIL_PX - 0.5
# Weights the central insect above its neighbors.
_CENTER_WEIGHTS = np.exp(-(_Y**2 + _X**2) / (2 * 0.14**2))
_MOMENT_KERNELS = np.array([np.ones_like(_X), _X, _Y, _X**2 - _Y**2, 2 * _X * _Y]) * _CENTER_WEIGHTS


def create_no_classifier_error() -> LocalizedError:
    return LocalizedError("This model has no identifier, so it can neither learn from reviews nor recount.")


class ClassifierStage:
    """One embedding network and its head. Its methods take normalized images."""

    def __init__(self, bundle: Bundle, graph: CropClassifierGraph, runtime: Runtime) -> None:
        self.graph = graph
        self.head = Head.from_bundle(bundle, graph)
        self._groups = LabelGroups(bundle.manifest.labels)
        self._infer = runtime.load_graph(graph)

    def compute_probabilities(
        self, image: ImageArray, px_per_mm: float, centers_px: Floats, augment: bool
    ) -> Floats:
        """Return a row per center and a column per label."""
        probabilities = np.empty((len(centers_px), len(self.head.bias)))
        for rows in self._split_into_batches(np.arange(len(centers_px))):
            crops = extract_crops(image, px_per_mm, centers_px[rows], self.graph)
            probabilities[rows] = self._classify_crops(crops)
        if augment:
            uncertain = np.flatnonzero(self._groups.sum_by_group(probabilities).max(axis=1) < AUGMENT_BELOW)
            for rows in self._split_into_batches(uncertain):
                views = self._extract_zoomed_crops(image, px_per_mm, centers_px[rows])
                probabilities[rows] += sum(map(self._classify_crops, views))
                probabilities[rows] /= 1 + len(views)
        return probabilities

    def extract_views(self, image: ImageArray, px_per_mm: float, center_px: Floats) -> ImageArray:
        """Return one insect's crops for fitting a head: the plain crop first, then its augmentations."""
        plain = extract_crops(image, px_per_mm, center_px[None], self.graph)
        zoomed = self._extract_zoomed_crops(image, px_per_mm, center_px[None])
        if isinstance(self.graph, SecondStageGraph):
            # A view costs this network about 50 times as much.
            return np.concatenate([plain, zoomed[1]])
        return np.concatenate([plain, plain[:, ::-1], *zoomed])

    def embed_crops(self, crops: ImageArray) -> Floats:
        batches = self._split_into_batches(np.arange(len(crops)))
        return np.concatenate([self._infer(crops[rows])[0] for rows in batches])

    def _extract_zoomed_crops(
        self, image: ImageArray, px_per_mm: float, centers_px: Floats
    ) -> tuple[ImageArray, ImageArray]:
        """Return the zoomed crops flipped vertically, and flipped on both axes."""
        flipped = extract_crops(image, px_per_mm / AUGMENT_ZOOM, centers_px, self.graph)[:, ::-1]
        return flipped, flipped[:, :, ::-1]

    def _classify_crops(self, crops: ImageArray) -> Floats:
        return self.head.compute_probabilities(self._infer(crops)[0])

    def _split_into_batches(self, rows: Indices) -> list[Indices]:
        batch_size = self.graph.batch_limit
        return [rows[start : start + batch_size] for start in range(0, len(rows), batch_size)]


def load_stages(bundle: Bundle, runtime: Runtime, fast: bool = False) -> list[ClassifierStage]:
    """Load the bundle's classifier stages; with `fast`, only the first."""
    graphs = bundle.manifest.classifier_stages
    if not graphs:
        raise create_no_classifier_error()
    if fast:
        graphs = graphs[:1]
    return [ClassifierStage(bundle, graph, runtime) for graph in graphs]


class CropClassifier:
    """A cascade of stages, of which the last uses test-time augmentation."""

    def __init__(self, stages: Sequence[ClassifierStage]) -> None:
        self.stages = stages

    def compute_probabilities(self, image: ImageArray, px_per_mm: float, boxes_px: Boxes) -> Floats:
        """Return a row per box and a column per label. `image` is normalized."""
        centers_px = get_box_centers(boxes_px)

        def run_stage(index: int, rows: Indices) -> Floats:
            is_last = index == len(self.stages) - 1
            return self.stages[index].compute_probabilities(
                image, px_per_mm, centers_px[rows], augment=is_last
            )

        return run_cascade([stage.graph for stage in self.stages], len(centers_px), run_stage)


def run_cascade(
    graphs: Sequence[CropClassifierGraph], insect_count: int, run_stage: Callable[[int, Indices], Floats]
) -> Floats:
    """Return the cascade's probabilities. `run_stage(index, rows)` returns those of one stage."""
    probabilities = run_stage(0, np.arange(insect_count))
    last_graph = graphs[-1]
    if isinstance(last_graph, SecondStageGraph):
        rows = np.flatnonzero(probabilities.max(axis=1) < last_graph.skip_above)
        probabilities[rows] += last_graph.weight * (run_stage(1, rows) - probabilities[rows])
    return probabilities


def extract_crops(
    image: ImageArray, px_per_mm: float, centers_px: Floats, graph: CropClassifierGraph
) -> ImageArray:
    """Return the graph's input for each of one or more centers."""
    if graph.alignment == "none":
        side_px = max(graph.crop_wh_px[0] * px_per_mm / graph.px_per_mm, 1)
        crops = [
            resize_image(extract_square(image, center, side_px), graph.crop_wh_px) for center in centers_px
        ]
    else:
        crops = _extract_aligned_crops(image, px_per_mm, centers_px, graph)
    sigma_px = graph.blur_sigma_mm * graph.px_per_mm
    if sigma_px > 0:
        crops = [cv2.GaussianBlur(crop, (0, 0), sigma_px) for crop in crops]
    return np.array(crops)


def _extract_aligned_crops(
    image: ImageArray, px_per_mm: float, centers_px: Floats, graph: CropClassifierGraph
) -> list[ImageArray]:
    """Return crops that are rotated so that each insect's body is horizontal."""
    width, height = graph.crop_wh_px
    diagonal_px = math.ceil(math.hypot(width, height))
    side_px = round(diagonal_px * px_per_mm / graph.px_per_mm)
    squares = [extract_square(image, center, side_px) for center in centers_px]
    zoom = graph.px_per_mm / px_per_mm
    if zoom < AREA_SAMPLING_BELOW:
        squares = [resize_image(square, (diagonal_px, diagonal_px)) for square in squares]
        zoom = 1

    crops: list[ImageArray] = []
    pivot_px = (len(squares[0]) - 1) / 2
    for square, angle_deg in zip(squares, _estimate_body_angles_deg(squares, graph).tolist(), strict=True):
        transform: ImageArray = cv2.getRotationMatrix2D((pivot_px, pivot_px), angle_deg, zoom)
        transform[:, 2] += ((width - 1) / 2 - pivot_px, (height - 1) / 2 - pivot_px)
        crops.append(cv2.warpAffine(square, transform, (width, height), borderValue=[PADDING_GRAY] * 3))
    return crops


def _estimate_body_angles_deg(squares: list[ImageArray], graph: CropClassifierGraph) -> Floats:
    """Return the principal axis of each square's contrast, directed from its high-contrast end."""
    green = np.array(
        [cv2.resize(square, (_THUMBNAIL_PX, _THUMBNAIL_PX))[..., 1].ravel() for square in squares], float
    )
    if graph.alignment == "contrast":
        contrast = np.abs(green - np.median(green, axis=1, keepdims=True))
    else:
        plate_levels = np.sort(green, axis=1)[:, [green.shape[1] * 2 // 3]]
        contrast = plate_levels - green
    mass, *moments = np.einsum("np,mp->mn", np.maximum(contrast, 1e-3), _MOMENT_KERNELS)
    # The centroid, and the means of x² - y² and of 2xy.
    x, y, mean_square_difference, mean_double_product = np.array(moments) / mass
    angles = np.arctan2(mean_double_product - 2 * x * y, mean_square_difference - x**2 + y**2) / 2
    points_at_centroid = x * np.cos(angles) + y * np.sin(angles) > 0
    angles_deg: Floats = np.degrees(np.where(points_at_centroid, angles + np.pi, angles))
    return angles_deg
