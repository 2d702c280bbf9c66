import numpy as np
import pytest

from trapd.core.association import match_drifted, match_if_correlated


def generate_points(seed, count):
    return np.random.default_rng(seed).uniform(0, 400, (count, 2))


@pytest.mark.parametrize("sigma_mm", [1, 3])
def test_drifted_tracks_are_matched_among_new_points(sigma_mm):
    tracks_mm = generate_points(0, 150)
    drifted_mm = tracks_mm + np.random.default_rng(1).normal(0, sigma_mm, tracks_mm.shape)
    matches = match_drifted(tracks_mm, np.concatenate([drifted_mm, generate_points(2, 50)]))
    assert len(matches.first_indices) >= 140
    assert np.mean(matches.first_indices == matches.second_indices) > 0.7


@pytest.mark.parametrize("track_count", [10, 300, 20_000])
def test_unrelated_points_are_not_matched_as_drifted(track_count):
    assert len(match_drifted(generate_points(0, track_count), generate_points(1, 300)).first_indices) == 0


def test_dense_tracks_match_only_their_own_points():
    tracks_mm = generate_points(0, 20_000)
    assert len(match_if_correlated(1, 1, tracks_mm, generate_points(1, 1000)).first_indices) == 0
    assert len(match_if_correlated(1, 1, tracks_mm, tracks_mm[:5000]).first_indices) == 5000
