import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from trapd.core.registration import (
    RigidTransform,
    estimate_rigid_transform,
    find_pairs_within_radius,
    match_nearest,
)

SEEDS = st.integers(0, 10**6)
POINT_COUNTS = st.integers(0, 400)


def generate_points(seed, count, side_mm=400):
    return np.random.default_rng(seed).uniform(-20, side_mm, (count, 2))


@given(SEEDS, POINT_COUNTS, POINT_COUNTS, st.floats(0.1, 30))
def test_radius_search_equals_brute_force(seed, first_count, second_count, radius):
    first = generate_points(seed, first_count, side_mm=60)
    second = generate_points(seed + 1, second_count, side_mm=60)
    expected = np.argwhere(np.linalg.norm(first[:, None] - second, axis=2) <= radius).tolist()
    pairs = find_pairs_within_radius(first, second, radius)
    assert sorted(np.column_stack([pairs.first_indices, pairs.second_indices]).tolist()) == expected


def test_matching_is_one_to_one_and_nearest_first():
    matches = match_nearest(np.array([[0.0, 0], [1, 0]]), np.array([[0.8, 0], [9, 0]]), radii=1)
    assert matches.first_indices.tolist() == [1]
    assert matches.second_indices.tolist() == [0]


@given(SEEDS, POINT_COUNTS, POINT_COUNTS)
def test_registration_of_unrelated_points_is_identity(seed, landmark_count, point_count):
    landmarks_mm = generate_points(seed, landmark_count)
    points_mm = generate_points(seed + 1, point_count)
    assert estimate_rigid_transform(landmarks_mm, points_mm).transform == RigidTransform()


def test_registration_recovers_rotation_and_translation():
    landmarks_mm = generate_points(0, 100)
    points_mm = RigidTransform(np.exp(1j * np.radians(1.1)), 6 - 4j).transform_points(landmarks_mm)
    registration = estimate_rigid_transform(landmarks_mm, points_mm)
    assert registration.inlier_fraction == 1
    assert registration.transform.transform_points(landmarks_mm) == pytest.approx(points_mm, abs=0.01)
