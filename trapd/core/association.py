"""Point matching that is tested against chance, so that a new insect does not inherit a departed one's track.

The chance level is the density of pairs in a ring that is wider than any true displacement.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from trapd.core.registration import INLIER_RADIUS_MM, Matches, find_pairs_within_radius, match_nearest
from trapd.utils.arrays import Floats, Mask

CONTROL_RING_MM = (20.0, 40.0)
MAX_SAMPLED_TRACKS = 200
# Fewer tracks cover too little of a plate for chance matches to matter.
MIN_TESTED_TRACKS = 100
DRIFT_RADII_MM = (2.0, 4.0, 8.0, 16.0)
DRIFT_SIGNIFICANCE_LEVEL = 0.005
NO_MATCHES = Matches(np.empty(0, np.intp), np.empty(0, np.intp))


class Assignment:
    """A one-to-one matching of tracks to observations, built in passes."""

    def __init__(self, tracks_mm: Floats, points_mm: Floats) -> None:
        self._tracks_mm = tracks_mm
        self._points_mm = points_mm
        self._targets = np.full(len(tracks_mm), -1)
        self._is_free = np.ones(len(points_mm), bool)

    def get_matches(self) -> Matches:
        return Matches(np.flatnonzero(self._targets >= 0), self._targets[self._targets >= 0])

    def match_remaining(
        self,
        match: Callable[[Floats, Floats], Matches],
        track_mask: Mask | bool = True,
        point_mask: Mask | bool = True,
    ) -> None:
        """Apply `match` to the selected tracks and observations that are still unmatched."""
        track_indices = np.flatnonzero(track_mask & (self._targets < 0))
        point_indices = np.flatnonzero(point_mask & self._is_free)
        if len(track_indices) and len(point_indices):
            matches = match(self._tracks_mm[track_indices], self._points_mm[point_indices])
            self._targets[track_indices[matches.first_indices]] = point_indices[matches.second_indices]
            self._is_free[point_indices[matches.second_indices]] = False


def match_if_correlated(
    radius_mm: float, chance_radius_mm: float, tracks_mm: Floats, points_mm: Floats
) -> Matches:
    """Match within `radius_mm`, unless chance pairs within `chance_radius_mm` outnumber the true ones."""
    if _is_correlated(tracks_mm, points_mm, chance_radius_mm):
        return match_nearest(tracks_mm, points_mm, radius_mm)
    return NO_MATCHES


def _is_correlated(tracks_mm: Floats, points_mm: Floats, chance_radius_mm: float) -> bool:
    if len(tracks_mm) < MIN_TESTED_TRACKS:
        return True
    # The tracks that remain may be a small fraction, so the close pairs are not sampled.
    observed = len(find_pairs_within_radius(tracks_mm, points_mm, INLIER_RADIUS_MM).distances)
    if not observed:
        return True
    pairs_per_mm2 = _estimate_pair_density(tracks_mm, points_mm)
    return observed >= pairs_per_mm2 * math.pi * (INLIER_RADIUS_MM**2 + chance_radius_mm**2)


def match_drifted(tracks_mm: Floats, points_mm: Floats) -> Matches:
    """Match tracks that the wind has moved, at each of `DRIFT_RADII_MM` where chance cannot explain it."""
    assignment = Assignment(tracks_mm, points_mm)
    for radius_mm in DRIFT_RADII_MM:
        assignment.match_remaining(partial(_match_if_significant, radius_mm))
    return assignment.get_matches()


def _match_if_significant(radius_mm: float, tracks_mm: Floats, points_mm: Floats) -> Matches:
    if _is_significant(tracks_mm, points_mm, radius_mm):
        return match_nearest(tracks_mm, points_mm, radius_mm)
    return NO_MATCHES


def _is_significant(tracks_mm: Floats, points_mm: Floats, radius_mm: float) -> bool:
    """Return whether the pairs within `radius_mm` are twice the chance level, and pass a Poisson test."""
    sample_mm = _sample_tracks(tracks_mm)
    observed = len(find_pairs_within_radius(sample_mm, points_mm, radius_mm).distances)
    if not observed:
        return False
    expected = _estimate_pair_density(sample_mm, points_mm) * math.pi * radius_mm**2
    log_probability = observed * math.log(expected) - expected - math.lgamma(observed + 1)
    return observed >= 2 * expected and log_probability < math.log(DRIFT_SIGNIFICANCE_LEVEL)


def _estimate_pair_density(tracks_mm: Floats, points_mm: Floats) -> float:
    """Return the number of chance pairs per mm² of displacement. One pseudocount keeps it positive."""
    inner_mm, outer_mm = CONTROL_RING_MM
    sample_mm = _sample_tracks(tracks_mm)
    distances = find_pairs_within_radius(sample_mm, points_mm, outer_mm).distances
    pair_count = (int((distances > inner_mm).sum()) + 1) * len(tracks_mm) / len(sample_mm)
    return pair_count / (math.pi * (outer_mm**2 - inner_mm**2))


def _sample_tracks(tracks_mm: Floats) -> Floats:
    return tracks_mm[:: len(tracks_mm) // MAX_SAMPLED_TRACKS + 1]
