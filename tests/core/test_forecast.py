from datetime import date, timedelta

import numpy as np
import pytest

from trapd.config.forecast import DevelopmentConfig
from trapd.core.forecast import StageDates, compute_degree_days, forecast_development
from trapd.core.peaks import Peak
from trapd.core.periods import Period
from trapd.core.temperature_sources import combine_temperatures

MODELS = DevelopmentConfig().build_models()
NIGHT = date(2026, 7, 1)
DAYS = Period(NIGHT, NIGHT + timedelta(days=130))
PEAK = Peak(NIGHT, NIGHT, NIGHT, 500, 500, NIGHT, NIGHT, is_lower_bound=False, is_ongoing=False)
# The shortest and longest observed days at 25 °C: until laying, as an egg, and as a nymph.
OBSERVED_DAYS = {"white_backed": [(4, 5), (6, 7), (12, 13)], "brown": [(4, 4), (9, 9), (14, 14)]}


def build_days(means_c):
    return {
        NIGHT + timedelta(days=index): (mean_c, mean_c)
        for index, mean_c in enumerate(means_c)
        if mean_c is not None
    }


def forecast_from_means(means_c, label="white_backed", peak=PEAK):
    temperatures = combine_temperatures(DAYS, build_days(means_c), [{}], {}, [])
    return forecast_development([peak], [0], MODELS[label], temperatures)[0]


@pytest.mark.parametrize("label", OBSERVED_DAYS)
def test_durations_at_25_c_agree_with_observations(label):
    forecast = forecast_from_means([25] * 60, label)
    durations = [(forecast.laying.peak - NIGHT).days, forecast.egg_days, forecast.nymph_days]
    for duration, (shortest, longest) in zip(durations, OBSERVED_DAYS[label], strict=True):
        assert shortest - 1.5 <= duration <= longest + 1.5
    assert forecast.young_nymphs.first <= NIGHT + timedelta(days=14) <= forecast.young_nymphs.last


def test_varying_temperatures_match_worked_example():
    """The example in docs/operate/forecast.md."""
    forecast = forecast_from_means([20] * 4 + [24, 26, 28, 33, 31, 27, 22, 25] + [28] * 30)
    # 6.9 + 15.8 + 17.8 + 19.8 + 19.8 + 16.8 + 11.8 = 108.7, which leaves 13.3 of the next day's 14.8.
    assert forecast.egg_days == pytest.approx(6.5 + 13.3 / 14.8)
    assert forecast.hatching == StageDates(date(2026, 7, 12), date(2026, 7, 12), date(2026, 7, 13))
    assert forecast.young_nymphs.last == date(2026, 7, 19)


def test_ranges_span_main_flight():
    peak = PEAK._replace(peak_night=date(2026, 7, 2), main_end=date(2026, 7, 4))
    forecast = forecast_from_means([25] * 60, "brown", peak)
    assert forecast.hatching == StageDates(date(2026, 7, 14), date(2026, 7, 15), date(2026, 7, 17))


def test_development_is_no_faster_above_upper_limit():
    assert forecast_from_means([36] * 60).adults == forecast_from_means([30] * 60).adults


@pytest.mark.parametrize(
    ("min_c", "max_c"), [(20, 30), (24, 36), (5, 18), (4, 38), (2, 9), (31, 39), (25, 25)]
)
def test_single_sine_matches_numerical_integration(min_c, max_c):
    stage = MODELS["white_backed"].egg
    temperatures = (min_c + max_c) / 2 + (max_c - min_c) / 2 * np.sin(np.arange(10_000) * np.pi / 5000)
    expected = np.mean(np.clip(temperatures, stage.threshold_c, stage.upper_limit_c) - stage.threshold_c)
    assert compute_degree_days(np.array([min_c]), np.array([max_c]), stage) == pytest.approx(
        [expected], abs=1e-4
    )


def test_forecast_ends_at_first_unknown_temperature():
    forecast = forecast_from_means([25] * 15)
    assert forecast.hatching.last == date(2026, 7, 14)
    assert forecast.young_nymphs.last is None
    assert forecast.missing_date == date(2026, 7, 16)


def test_cold_gives_no_dates():
    forecast = forecast_from_means([8] * 200)
    assert (forecast.hatching, forecast.missing_date) == (StageDates(None, None, None), None)


def test_small_brown_has_no_model():
    assert set(MODELS) == {"brown", "white_backed"}


def test_cold_spell_delays_development():
    forecast = forecast_from_means([25] * 6 + [5] * 10 + [25] * 60, "brown")
    assert forecast.egg_days == pytest.approx(19)


def test_each_station_uses_its_own_temperatures():
    stations = [build_days(means_c) for means_c in ([8] * 200, [25] * 60, [], [30] * 60)]
    temperatures = combine_temperatures(DAYS, {}, stations, {}, [])
    forecasts = forecast_development([PEAK] * 4, [3, 2, 1, 0], MODELS["brown"], temperatures)
    assert [forecast.egg_days for forecast in forecasts] == pytest.approx([115.2 / 17.8, None, 9, None])
    assert [forecast.missing_date for forecast in forecasts] == [None, date(2026, 7, 5), None, None]


def test_sources_apply_in_order_and_short_gap_is_interpolated():
    station = build_days([99, None, 24, None, None, None, None, None, 30])
    temperatures = combine_temperatures(DAYS, build_days([20]), [station], build_days([99, None, 99, 27]), [])
    np.testing.assert_array_equal(temperatures.max_c[0, :5], [20, 22, 24, 27, np.nan])
    assert temperatures.source_indices[0, :5].tolist() == [0, 3, 1, 2, -1]


@pytest.mark.parametrize(
    ("day", "expected_c"),
    [(date(2026, 6, 15), 6), (date(2026, 6, 30), 6.5), (date(2027, 1, 1), 12 - 11 * 17 / 31)],
)
def test_normals_are_interpolated_between_midmonths(day, expected_c):
    temperatures = combine_temperatures(Period(day, day), {}, [{}], {}, range(1, 13))
    assert temperatures.max_c[0, 0] == pytest.approx(expected_c)
