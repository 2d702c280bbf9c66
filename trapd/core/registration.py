"""Point matching, and rigid registration of the plate between two sweeps with its insects as landmarks."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trapd.utils.arrays import Floats, Indices

MAX_DISPLACEMENT_MM = 20.0
CANDIDATE_ROTATIONS_RAD = np.radians(np.arange(-3, 3.01, 0.25))
INLIER_RADIUS_MM = 0.7
MAX_LANDMARKS = 200
# The accepted probability that walking insects align by chance, and are mistaken for a moved plate.
SIGNIFICANCE_LEVEL = 1e-3
# The Hough search is skipped if the identity transform already matches this fraction of the landmarks.
IDENTITY_INLIER_FRACTION = 0.7
# Regularizes the fitted rotation, so that a few landmarks close together cannot rotate the whole plate.
ROTATION_PRIOR_MM2 = 50**2
# A plate that was taken out may come back turned by these angles, or shifted by about these offsets.
QUARTER_TURNS = (-1, 1j, -1j)
COARSE_SHIFTS_MM = (30, -30, 30j, -30j, 25 + 25j, 25 - 25j, -25 + 25j, -25 - 25j)
# Per axis of the Hough accumulator.
_HOUGH_BIN_COUNT = 2 * round(MAX_DISPLACEMENT_MM / INLIER_RADIUS_MM)
# The hash of a grid cell is `column * CELL_HASH_STRIDE + row`.
CELL_HASH_STRIDE = 1 << 24


class PointPairs(NamedTuple):
    first_indices: Indices
    second_indices: Indices
    distances: Floats


class Matches(NamedTuple):
    first_indices: Indices
    second_indices: Indices


@dataclass(frozen=True)
class RigidTransform:
    """A rotation followed by a translation, as complex numbers in the plane x + iz."""

    rotation: complex = 1
    translation_mm: complex = 0

    def transform_points(self, xz_mm: Floats) -> Floats:
        transformed = _to_complex(xz_mm) * self.rotation + self.translation_mm
        return np.column_stack([transformed.real, transformed.imag])


class Registration(NamedTuple):
    transform: RigidTransform
    # The fraction of the landmarks that match a point after the transform.
    inlier_fraction: float


def find_pairs_within_radius(first: Floats, second: Floats, radius: float) -> PointPairs:
    """Return all pairs of points at most `radius` apart, by spatial hashing on a grid of that cell size."""
    first_cells = _hash_cells(first, radius)
    second_cells = _hash_cells(second, radius)
    second_order = np.argsort(second_cells)
    sorted_cells = second_cells[second_order]

    # A point's 3 × 3 neighborhood is three runs of `sorted_cells`, one for each column.
    column_offsets = (-CELL_HASH_STRIDE, 0, CELL_HASH_STRIDE)
    run_centers = (first_cells[:, None] + column_offsets).ravel()
    run_starts = np.searchsorted(sorted_cells, run_centers - 1)
    run_ends = np.searchsorted(sorted_cells, run_centers + 2)
    run_lengths = run_ends - run_starts
    run_offsets = np.repeat(run_ends - np.cumsum(run_lengths), run_lengths)
    first_indices = np.repeat(np.arange(len(run_centers)) // len(column_offsets), run_lengths)
    second_indices = second_order[np.arange(run_lengths.sum()) + run_offsets]

    distances = np.linalg.norm(first[first_indices] - second[second_indices], axis=1)
    is_close = distances <= radius
    return PointPairs(first_indices[is_close], second_indices[is_close], distances[is_close])


def match_nearest(first: Floats, second: Floats, radii: Floats | float) -> Matches:
    """Match points one to one, greedily by distance. `radii` is one limit, or one for each of `first`."""
    radii = np.broadcast_to(radii, len(first))
    pairs = find_pairs_within_radius(first, second, float(radii.max(initial=0.1)))
    order = np.argsort(pairs.distances, kind="stable")
    order = order[pairs.distances[order] <= radii[pairs.first_indices[order]]]
    candidates = zip(pairs.first_indices[order].tolist(), pairs.second_indices[order].tolist(), strict=True)
    matches: dict[int, int] = {}
    matched_second = set()
    for first_index, second_index in candidates:
        if first_index not in matches and second_index not in matched_second:
            matches[first_index] = second_index
            matched_second.add(second_index)
    return Matches(np.fromiter(matches, np.intp), np.fromiter(matches.values(), np.intp))


def estimate_rigid_transform(landmarks_mm: Floats, points_mm: Floats) -> Registration:
    """Register `landmarks_mm` onto `points_mm`: a Hough search, refined by iterative closest point (ICP).

    The result is the identity unless a transform has significantly more inliers than chance would give.
    """
    landmarks_mm = landmarks_mm[:: len(landmarks_mm) // MAX_LANDMARKS + 1]
    best_transform = RigidTransform()
    best_inlier_count = _count_inliers(landmarks_mm, points_mm)
    pairs = find_pairs_within_radius(landmarks_mm, points_mm, MAX_DISPLACEMENT_MM)
    pair_count = len(pairs.distances)
    min_inlier_count = _compute_min_inlier_count(pair_count * (INLIER_RADIUS_MM / MAX_DISPLACEMENT_MM) ** 2)

    candidates = []
    if best_inlier_count >= min_inlier_count:
        candidates.append(best_transform)
    if best_inlier_count < IDENTITY_INLIER_FRACTION * len(landmarks_mm) and pair_count >= min_inlier_count:
        sources_mm = landmarks_mm[pairs.first_indices]
        candidates.append(_search_by_hough_voting(sources_mm, points_mm[pairs.second_indices]))

    for candidate in candidates:
        transform = _refine_by_icp(candidate, landmarks_mm, points_mm)
        inlier_count = _count_inliers(transform.transform_points(landmarks_mm), points_mm)
        if inlier_count >= max(best_inlier_count, min_inlier_count):
            best_transform = transform
            best_inlier_count = inlier_count
    return Registration(best_transform, best_inlier_count / max(len(landmarks_mm), 1))


def search_replaced_plate(
    landmarks_mm: Floats, points_mm: Floats, min_inlier_fraction: float
) -> Registration | None:
    """Register a plate that was put back beyond the reach of `estimate_rigid_transform`, or return None."""
    source_center = _compute_extent_center(landmarks_mm)
    target_center = _compute_extent_center(points_mm)
    turns = [RigidTransform(turn, target_center - source_center * turn) for turn in QUARTER_TURNS]
    shifts = [RigidTransform(1, shift_mm) for shift_mm in COARSE_SHIFTS_MM]
    for coarse in turns + shifts:
        fine, inlier_fraction = estimate_rigid_transform(coarse.transform_points(landmarks_mm), points_mm)
        if inlier_fraction > min_inlier_fraction:
            translation_mm = coarse.translation_mm * fine.rotation + fine.translation_mm
            return Registration(
                RigidTransform(coarse.rotation * fine.rotation, translation_mm), inlier_fraction
            )
    return None


def _compute_extent_center(xz_mm: Floats) -> complex:
    return complex(*(xz_mm.min(axis=0) + xz_mm.max(axis=0)) / 2)


def _count_inliers(landmarks_mm: Floats, points_mm: Floats) -> int:
    return len(match_nearest(landmarks_mm, points_mm, INLIER_RADIUS_MM).first_indices)


def _compute_min_inlier_count(expected_by_chance: float) -> int:
    """Return the smallest significant inlier count: a Poisson test, Bonferroni-corrected over the search."""
    hypothesis_count = len(CANDIDATE_ROTATIONS_RAD) * _HOUGH_BIN_COUNT**2 / 4
    max_log_probability = math.log(SIGNIFICANCE_LEVEL / hypothesis_count)
    log_rate = math.log(max(expected_by_chance, 1e-9))
    count = 2 + int(expected_by_chance)
    while count * log_rate - expected_by_chance - math.lgamma(count + 1) > max_log_probability:
        count += 1
    return count


def _search_by_hough_voting(sources_mm: Floats, targets_mm: Floats) -> RigidTransform:
    """Return the transform that most (source, target) pairs vote for. Ties go to the smallest rotation."""
    sources = _to_complex(sources_mm)
    targets = _to_complex(targets_mm)
    centroid = sources.mean()
    best_transform = RigidTransform()
    max_votes = 0
    angles_rad = CANDIDATE_ROTATIONS_RAD[np.argsort(np.abs(CANDIDATE_ROTATIONS_RAD))]
    for rotation in np.exp(1j * angles_rad):
        votes = _accumulate_votes(targets - ((sources - centroid) * rotation + centroid))
        if votes.max() > max_votes:
            max_votes = int(votes.max())
            peak = np.unravel_index(votes.argmax(), votes.shape)
            translation_mm = complex(*(np.array(peak) + 1 - _HOUGH_BIN_COUNT // 2)) * INLIER_RADIUS_MM
            best_transform = RigidTransform(rotation, translation_mm + centroid * (1 - rotation))
    return best_transform


def _accumulate_votes(translations_mm: NDArray[np.complex128]) -> Indices:
    """Return a histogram of translations, summed over 2 × 2 windows so that no bin edge splits a peak."""
    bin_count = _HOUGH_BIN_COUNT
    xz_mm = np.array([translations_mm.real, translations_mm.imag])
    bins = np.floor(xz_mm / INLIER_RADIUS_MM).astype(int) + bin_count // 2
    is_in_range = ((bins >= 0) & (bins < bin_count)).all(axis=0)
    flat_bins = (bin_count, 1) @ bins[:, is_in_range]
    votes = np.bincount(flat_bins, minlength=bin_count**2).reshape(bin_count, bin_count)
    return votes[1:, 1:] + votes[:-1, 1:] + votes[1:, :-1] + votes[:-1, :-1]


def _refine_by_icp(transform: RigidTransform, landmarks_mm: Floats, points_mm: Floats) -> RigidTransform:
    """Run two ICP iterations, each a regularized least-squares (Procrustes) fit to the current matches."""
    for radius_mm in (2 * INLIER_RADIUS_MM, INLIER_RADIUS_MM):
        matches = match_nearest(transform.transform_points(landmarks_mm), points_mm, radius_mm)
        if not len(matches.first_indices):
            continue
        sources = _to_complex(landmarks_mm[matches.first_indices])
        targets = _to_complex(points_mm[matches.second_indices])
        covariance = np.sum((targets - targets.mean()) * np.conj(sources - sources.mean()))
        rotation = covariance + ROTATION_PRIOR_MM2 * transform.rotation
        rotation /= abs(rotation)
        transform = RigidTransform(rotation, targets.mean() - sources.mean() * rotation)
    return transform


def _hash_cells(points: Floats, cell_size: float) -> NDArray[np.int64]:
    hashes: NDArray[np.int64] = np.floor(points / cell_size).astype(np.int64) @ (CELL_HASH_STRIDE, 1)
    return hashes


def _to_complex(xz_mm: Floats) -> NDArray[np.complex128]:
    return np.asarray(xz_mm[:, 0] + 1j * xz_mm[:, 1], np.complex128)
