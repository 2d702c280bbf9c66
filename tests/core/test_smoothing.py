import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from trapd.core.smoothing import estimate_peak

COUNTS = st.lists(st.integers(0, 20_000), max_size=6)


@given(COUNTS, COUNTS)
def test_peak_of_unimodal_series_is_its_maximum(rise, fall):
    counts = np.array([0, *sorted(rise), *sorted(fall, reverse=True)], float)
    assert estimate_peak(counts, max_variance=counts.max()).level == pytest.approx(counts.max())


def test_peak_of_resting_insects_is_maximum_despite_dips():
    assert estimate_peak(np.array([50.0, 47, 52, 46, 51]), max_variance=0).level == 52


def test_peak_of_noisy_plateau_is_unbiased():
    series = np.random.default_rng(0).binomial(2 * 95, 0.5, (300, 9)).astype(float)
    levels = np.array([estimate_peak(counts, counts.max()).level for counts in series])
    assert series.max(axis=1).mean() > 104
    assert levels.mean() == pytest.approx(95, abs=1)
    assert np.mean(abs(levels - 95) <= 0.05 * 95) >= 0.85


def test_noisy_rise_is_not_flattened():
    counts = np.array([0.0, 9, 6, 12, 11, 17, 16, 22, 24])
    assert estimate_peak(counts, max_variance=10).level >= 19


def test_peak_of_thousands_of_sweeps_is_their_plateau():
    counts = np.random.default_rng(0).poisson(np.repeat([20, 100, 20], 3000)).astype(float)
    peak = estimate_peak(counts, max_variance=100)
    assert peak.level == pytest.approx(100, abs=2)
    assert 3000 <= peak.plateau.start < peak.plateau.stop <= 6010
