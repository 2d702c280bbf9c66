import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.count_matrices import FIRST_NIGHT, build_matrix, get_night
from trapd.core.peaks import Peak, find_peaks

BACKGROUND = [2] * 10
SEASON_NIGHT_COUNT = 150
# Each returns a wave's relative height, by the nights since its peak and a width from 0 to 1.
WAVE_SHAPES = {
    "triangle": lambda nights, width: np.maximum(1 - abs(nights) / (2 + 3 * width), 0),
    "laplace": lambda nights, width: np.exp(-abs(nights) / (0.7 + 1.3 * width)),
    "gumbel": lambda nights, width: np.exp(1 - nights / (1 + width) - np.exp(-nights / (1 + width))),
    "slow_rise": lambda nights, width: np.exp(-0.5 * (nights / np.where(nights < 0, 1.5 + width, 1)) ** 2),
    "raised_cosine": lambda nights, width: (
        np.cos(np.pi / 2 * np.minimum(abs(nights) / (3 + 3 * width), 1)) ** 2
    ),
}


def find_station_peaks(counts, **options):
    return find_peaks(build_matrix(counts, **options))["s0"]


def simulate_season(generator, shape, noise):
    """Return counts with lognormal and Poisson noise and 10% missed nights, and the waves' peak indices."""
    background = generator.uniform(0.5, 20)
    indices = np.arange(SEASON_NIGHT_COUNT)
    means = background * (1 + 0.4 * np.sin(indices / 25 + generator.uniform(0, 7)))
    peak_indices = np.cumsum(generator.integers(11, 40, size=12))
    peak_indices = peak_indices[peak_indices < SEASON_NIGHT_COUNT - 6]
    for peak_index in peak_indices:
        height = max(10 * background, 50) * 30 ** generator.random()
        means = means + height * shape(indices - peak_index, generator.random())
    counts = generator.poisson(means * generator.lognormal(0, noise, len(means))).astype(float)
    counts[generator.random(len(means)) < 0.1] = np.nan
    return counts, peak_indices


def measure_accuracy(shape, noise, season_count=400):
    """Return the fraction of waves found within one night, and that of reported peaks that are not."""
    generator = np.random.default_rng(20_270_720)
    rows, planted = zip(*(simulate_season(generator, shape, noise) for _ in range(season_count)), strict=True)
    found_count = 0
    reported_count = 0
    for peak_indices, peaks in zip(planted, find_peaks(build_matrix(*rows)).values(), strict=True):
        reported = [(peak.peak_night - FIRST_NIGHT).days for peak in peaks]
        found_count += sum(any(abs(index - expected) <= 1 for index in reported) for expected in peak_indices)
        reported_count += len(reported)
    return found_count / sum(map(len, planted)), 1 - found_count / reported_count


@pytest.mark.parametrize("shape_name", WAVE_SHAPES)
def test_planted_waves_are_found_within_one_night(shape_name):
    found_fraction, false_fraction = measure_accuracy(WAVE_SHAPES[shape_name], noise=0.3)
    assert found_fraction >= 0.95
    assert false_fraction < 0.05


def test_peak_has_dates_and_total():
    assert find_station_peaks([*BACKGROUND, 30, 120, 400, 300, 150, 20, *BACKGROUND]) == [
        Peak(
            start=get_night(10),
            peak_night=get_night(12),
            end=get_night(15),
            total=1020,
            peak_count=400,
            main_start=get_night(12),
            main_end=get_night(13),
            is_lower_bound=False,
            is_ongoing=False,
        )
    ]


def test_waves_of_different_sizes_are_separate_peaks():
    counts = [*BACKGROUND, 40, 90, 30, 3, 2, 2, 9000, 85_000, 4000, 50, 10, 20, 300, 700, 200, *BACKGROUND]
    assert [peak.peak_count for peak in find_station_peaks(counts)] == [90, 85_000, 700]


def test_sudden_peak_with_long_tail_is_at_its_highest_night():
    (peak,) = find_station_peaks([*BACKGROUND, 400, 370, 330, 280, 200, 120, 60, *BACKGROUND])
    assert peak.peak_night == get_night(10)


def test_single_night_is_peak():
    (peak,) = find_station_peaks([*BACKGROUND, 500, *BACKGROUND])
    assert (peak.start, peak.end, peak.total) == (get_night(10), get_night(10), 500)


@pytest.mark.parametrize(
    ("count", "partial_indices", "expected_total"),
    [(None, [], 900), (5, [12, 13], 910)],
    ids=["missed", "partial"],
)
def test_incomplete_nights_do_not_split_peak(count, partial_indices, expected_total):
    counts = [*BACKGROUND, 100, 400, count, count, 300, 100, *BACKGROUND]
    (peak,) = find_station_peaks(counts, partial_indices=partial_indices)
    assert (peak.total, peak.status) == (expected_total, "partial")


def test_peak_at_latest_night_is_ongoing():
    (peak,) = find_station_peaks([*BACKGROUND, 50, 400, None])
    assert (peak.peak_night, peak.status) == (get_night(11), "running")


def test_peak_before_long_silence_is_lower_bound():
    (peak,) = find_station_peaks([*BACKGROUND, 50, 400, *[None] * 10])
    assert peak.status == "partial"


@pytest.mark.parametrize(
    "counts",
    [
        [],
        [900],
        [None] * 9,
        [0] * 30,
        [500] * 30,
        [0] * 10 + [19] + [0] * 10,
        [100] * 10 + [None] * 9 + [100] * 10,
    ],
    ids=["empty", "one_night", "unobserved", "zero", "constant", "below_min_count", "gap"],
)
def test_counts_without_wave_have_no_peak(counts):
    assert find_station_peaks(counts) == []


@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    st.lists(st.sampled_from([None, 0, 0, 0, 1, 5, 20, 100, 100, 5000]), min_size=3, max_size=40), st.data()
)
def test_peaks_are_disjoint_and_sum_their_nights(counts, data):
    partial_indices = data.draw(st.sets(st.integers(0, len(counts) - 1), max_size=4))
    previous_end = get_night(-1)
    for peak in find_station_peaks(counts, partial_indices=partial_indices):
        assert previous_end < peak.start <= peak.main_start <= peak.peak_night <= peak.main_end <= peak.end
        nights = [
            count or 0 for index, count in enumerate(counts) if peak.start <= get_night(index) <= peak.end
        ]
        assert peak.total == sum(nights)
        assert max(nights) >= 20
        previous_end = peak.end
