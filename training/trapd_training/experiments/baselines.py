"""The three baselines of the paper that describes the rig.

Each segments insects by Otsu's threshold, and classifies them as pest or other. All features are grayscale,
because color would identify the lamp rather than the insect.
"""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import cv2
import numpy as np
from scipy.special import expit
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.svm import SVC

from trapd.core.detections import Detections
from trapd.utils.arrays import Boxes, Floats, ImageArray, Mask
from trapd.vision.transforms import rescale_image, resize_image
from trapd_training.datasets.cutouts import MIN_INSECT_LENGTH_MM, compute_otsu_threshold
from trapd_training.sparse.ksvd import fit_ksvd, normalize_rows, sample_atoms
from trapd_training.sparse.samp import compute_relative_errors, solve_samp

PEST_LABEL = "pest"
NON_PEST_LABEL = "other"

BLOB_PX_PER_MM = 10.0
# The side of the median filter that estimates the plate's brightness.
BACKGROUND_WINDOW_MM = 25

GLCM_LEVELS = 8
GRAY_THRESHOLD = 148
# An empty plate is scaled to this gray level, that of a working trap, before `GRAY_THRESHOLD` is applied.
PLATE_GRAY = 165
ALIGNED_PATCH_WH = (24, 12)
ALIGNED_PATCH_PX_PER_MM = 4.0

SIGMOID_SLOPE = 0.5
HIDDEN_UNITS = 10
SVM_C = 100
SVM_GAMMA = 0.07
SAMP_TOLERANCE = 0.1
MAX_SPARSITY = 12
ATOMS_PER_CLASS = 128
KSVD_ITERATIONS = 5


@dataclass(frozen=True)
class Blob:
    """A connected component. `absorbance` and `mask` are at `BLOB_PX_PER_MM`; `box_px` is in image pixels."""

    absorbance: Floats
    mask: Mask
    box_px: Boxes


FeatureExtractor = Callable[[Blob], Floats]


@dataclass(frozen=True)
class Baseline:
    extract_features: FeatureExtractor
    # Maps rows of features to margins, which are positive for a pest.
    decision_function: Callable[[Floats], Floats]

    def count_insects(self, image: ImageArray, px_per_mm: float) -> Detections:
        blobs = segment_blobs(image, px_per_mm)
        margins = (
            self.decision_function(_stack_features(self.extract_features, blobs)) if blobs else np.empty(0)
        )
        labels = tuple(PEST_LABEL if margin > 0 else NON_PEST_LABEL for margin in margins)
        return Detections(get_blob_boxes(blobs), labels, expit(np.abs(margins)))


def segment_blobs(image: ImageArray, px_per_mm: float) -> list[Blob]:
    """Return the connected components above one global Otsu threshold, without dust."""
    gray = rescale_image(cv2.cvtColor(image, cv2.COLOR_BGR2GRAY), BLOB_PX_PER_MM / px_per_mm)
    size_wh = (gray.shape[1], gray.shape[0])
    one_px_per_mm = rescale_image(gray, 1 / BLOB_PX_PER_MM)
    background = resize_image(cv2.medianBlur(one_px_per_mm, BACKGROUND_WINDOW_MM), size_wh)
    absorbance = cv2.divide(cv2.subtract(background, gray), background, scale=255).astype(np.float32) / 255
    smoothed = np.asarray(cv2.GaussianBlur(absorbance, (3, 3), 0), np.float32)
    foreground = (smoothed > compute_otsu_threshold(smoothed)).astype(np.uint8)
    _, components, stats, _ = cv2.connectedComponentsWithStats(
        cv2.morphologyEx(foreground, cv2.MORPH_CLOSE, np.ones((3, 3), np.uint8))
    )
    box_scale = np.tile(np.divide(image.shape[1::-1], size_wh), 2)
    # Component 0 is the background.
    is_insect_sized = stats[1:, 2:4].max(axis=1) >= MIN_INSECT_LENGTH_MM * BLOB_PX_PER_MM
    blobs = []
    for component in 1 + np.flatnonzero(is_insect_sized):
        x, y, width, height = stats[component, :4]
        window = np.s_[y : y + height, x : x + width]
        mask = components[window] == component
        blobs.append(Blob(absorbance[window] * mask, mask, box_scale * [x, y, x + width, y + height]))
    return blobs


def get_blob_boxes(blobs: Sequence[Blob]) -> Boxes:
    return np.array([blob.box_px for blob in blobs]).reshape(-1, 4)


def extract_handcrafted_features(blob: Blob) -> Floats:
    """Return 20 features: 11 of shape, 4 of intensity and 5 of texture."""
    return np.array([*_measure_shape(blob), *_measure_intensity(blob), *_measure_texture(blob)])


def extract_aligned_patch(blob: Blob) -> Floats:
    """Return the pixels darker than `GRAY_THRESHOLD` as a flat patch at a fixed physical scale.

    The blob's principal axis is horizontal, with its heavier end to the left.
    """
    dark_absorbance = np.where(PLATE_GRAY * (1 - blob.absorbance) < GRAY_THRESHOLD, blob.absorbance, 0)
    rows, columns = np.nonzero(blob.mask)
    points = np.column_stack([columns, rows])
    weights = blob.absorbance[blob.mask] + 1e-6
    centroid = weights @ points / weights.sum()
    offsets = points - centroid
    _, eigenvectors = np.linalg.eigh(offsets.T * weights @ offsets)
    principal_axes = eigenvectors.T[::-1]
    # The sign of the third moment fixes the direction of each axis.
    third_moments = weights @ (offsets @ principal_axes.T) ** 3
    principal_axes[third_moments < 0] *= -1
    width, height = (round(side * BLOB_PX_PER_MM / ALIGNED_PATCH_PX_PER_MM) for side in ALIGNED_PATCH_WH)
    translation = np.array([width - 1, height - 1]) / 2 - principal_axes @ centroid
    aligned = cv2.warpAffine(dark_absorbance, np.column_stack([principal_axes, translation]), (width, height))
    return np.asarray(cv2.resize(aligned, ALIGNED_PATCH_WH, interpolation=cv2.INTER_AREA), np.float64).ravel()


def train_mlp(blobs: Sequence[Blob], is_pest: Mask, seed: int) -> Baseline:
    """Train the paper's backpropagation (BP) network."""
    # The paper's zero initialization would keep all hidden units identical, so this one is random.
    classifier = MLPClassifier(
        (HIDDEN_UNITS,), "logistic", solver="sgd", learning_rate_init=0.3, max_iter=300, random_state=seed
    )
    # scikit-learn's sigmoid has slope 1; scaling its input gives the hidden layer the paper's slope.
    apply_slope = FunctionTransformer(partial(np.multiply, SIGMOID_SLOPE))
    pipeline = make_pipeline(StandardScaler(), apply_slope, classifier)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        pipeline.fit(
            _stack_features(extract_handcrafted_features, blobs), np.column_stack([~is_pest, is_pest])
        )
    return Baseline(extract_handcrafted_features, partial(_compute_probability_margins, pipeline))


def train_svm(blobs: Sequence[Blob], is_pest: Mask, seed: int) -> Baseline:
    pipeline = make_pipeline(StandardScaler(), SVC(C=SVM_C, gamma=SVM_GAMMA, random_state=seed))
    pipeline.fit(_stack_features(extract_handcrafted_features, blobs), is_pest)
    return Baseline(extract_handcrafted_features, pipeline.decision_function)


def train_sparse_classifier(blobs: Sequence[Blob], is_pest: Mask, seed: int) -> Baseline:
    """Learn a dictionary per class. A blob gets the class with the lower reconstruction error."""
    rng = np.random.default_rng(seed)
    patches = normalize_rows(_stack_features(extract_aligned_patch, blobs))
    is_nonzero = patches.any(axis=1)
    other_patches = patches[is_nonzero & ~is_pest]
    pest_patches = patches[is_nonzero & is_pest]
    # The dictionaries have the same size, because a larger one would reconstruct any patch better.
    atom_count = min(ATOMS_PER_CLASS, len(other_patches), len(pest_patches))
    other_atoms, pest_atoms = (
        fit_ksvd(
            signals, sample_atoms(signals, atom_count, rng), KSVD_ITERATIONS, SAMP_TOLERANCE, MAX_SPARSITY
        )
        for signals in (other_patches, pest_patches)
    )
    return Baseline(extract_aligned_patch, partial(_compute_reconstruction_margins, other_atoms, pest_atoms))


# By their row names in the report.
BASELINE_TRAINERS = {
    "BP network": train_mlp,
    "SVM": train_svm,
    "Sparse representation": train_sparse_classifier,
}


def _stack_features(extract_features: FeatureExtractor, blobs: Sequence[Blob]) -> Floats:
    return np.array([extract_features(blob) for blob in blobs])


def _compute_probability_margins(pipeline: Pipeline, features: Floats) -> Floats:
    probabilities: Floats = pipeline.predict_proba(features)
    return probabilities[:, 1] - probabilities[:, 0]


def _compute_reconstruction_margins(other_atoms: Floats, pest_atoms: Floats, patches: Floats) -> Floats:
    other_errors, pest_errors = (
        compute_relative_errors(patches, solve_samp(patches, atoms, SAMP_TOLERANCE, MAX_SPARSITY) @ atoms)
        for atoms in (other_atoms, pest_atoms)
    )
    return other_errors - pest_errors


def _measure_shape(blob: Blob) -> list[float]:
    """Return log length, width, area and compactness; aspect ratio, extent, solidity; 4 log Hu moments."""
    mask = blob.mask.astype(np.uint8)
    contours, _ = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)
    contour = contours[0]
    width, length = sorted(side + 1 for side in cv2.minAreaRect(contour)[1])
    area = float(mask.sum())
    perimeter = cv2.arcLength(contour, closed=True)
    solidity = (cv2.contourArea(contour) + 1) / (cv2.contourArea(cv2.convexHull(contour)) + 1)
    hu_moments = cv2.HuMoments(cv2.moments(mask, binaryImage=True))[:4, 0]
    return [
        *np.log([length, width, area, perimeter**2 / area]),
        width / length,
        area / (width * length),
        solidity,
        *np.log(hu_moments + 1e-7),
    ]


def _measure_intensity(blob: Blob) -> list[float]:
    values = blob.absorbance[blob.mask]
    mean = float(values.mean())
    standard_deviation = float(values.std())
    skewness = float(np.mean((values - mean) ** 3)) / (standard_deviation + 1e-3) ** 3
    return [mean, standard_deviation, skewness, float(values.max())]


def _measure_texture(blob: Blob) -> list[float]:
    """Return Haralick features of the symmetric gray-level co-occurrence matrix (GLCM)."""
    levels = (blob.absorbance * (GLCM_LEVELS / (blob.absorbance.max() + 1e-3))).astype(int)
    horizontal_pairs = (levels[:, 1:] * GLCM_LEVELS + levels[:, :-1])[blob.mask[:, 1:] & blob.mask[:, :-1]]
    vertical_pairs = (levels[1:] * GLCM_LEVELS + levels[:-1])[blob.mask[1:] & blob.mask[:-1]]
    pairs = np.concatenate([horizontal_pairs, vertical_pairs])
    counts = np.bincount(pairs, minlength=GLCM_LEVELS**2).reshape(GLCM_LEVELS, GLCM_LEVELS)
    glcm = (counts + counts.T) / max(2 * int(counts.sum()), 1)
    marginal = glcm.sum(axis=0)
    level_values = np.arange(GLCM_LEVELS)
    squared_differences = (level_values[:, None] - level_values) ** 2
    deviations = level_values - marginal @ level_values

    contrast = np.sum(glcm * squared_differences)
    homogeneity = np.sum(glcm / (1 + squared_differences))
    energy = np.sum(glcm**2)
    entropy = -np.sum(glcm * np.log(glcm + 1e-12))
    correlation = deviations @ glcm @ deviations / (marginal @ deviations**2 + 1e-6)
    return [contrast, homogeneity, energy, entropy, correlation]
