"""Seasons with randomly drawn insect behavior, fog and plate handling, through the real write path."""

from statistics import mean, median
from typing import NamedTuple

import numpy as np
import pytest

from support.observed_population import DetectorErrors, ObservedPopulation, get_model_confusion_matrix
from support.station_harness import MODEL, SWEEPS_PER_NIGHT, StationHarness
from trapd.sim.population import Behavior

# For each night.
FOG_PROBABILITY = 0.03
REPOSITION_PROBABILITY = 0.03
DEFAULT_THRESHOLD = 100


class NightOutcome(NamedTuple):
    true_count: int
    count: int
    lower: int
    # None if the night is not complete.
    upper: int | None
    has_threshold_alert: bool

    @property
    def is_covered(self):
        return self.lower <= self.true_count and (self.upper is None or self.true_count <= self.upper)


def simulate_season(state_dir, seed, night_count):
    """Return the outcome of each night in which insects were seen."""
    rng = np.random.default_rng([seed, 1])
    kind = "retaining" if seed % 4 == 3 else "live"
    errors = DetectorErrors(get_model_confusion_matrix(), MODEL.error_rates.miss_rate)
    population = ObservedPopulation(kind, seed, Behavior.sample(rng), errors)
    state_dir.mkdir()
    harness = StationHarness(state_dir, plate={"kind": kind})
    cleaning_period = rng.integers(3, 15)
    # The fraction of a night's insects that arrive before each sweep. The first is at lamp-on.
    arrival_fractions = np.append(0.02, 0.98 * rng.dirichlet(np.full(SWEEPS_PER_NIGHT - 1, 3)))
    fog_end_night = 0
    for night_index in range(night_count):
        if night_index % cleaning_period == 0:
            population.remove_insects(1)
        if rng.random() < REPOSITION_PROBABILITY:
            population.move_plate(complex(*rng.uniform(-15, 15, 2)), rng.choice([0, 180]) + rng.normal())
        if night_index >= fog_end_night:
            population.hidden_fraction = 0
            if rng.random() < FOG_PROBABILITY:
                population.hidden_fraction = rng.uniform(0.3, 0.9)
                fog_end_night = night_index + rng.integers(1, 4)
        pest_mean, bycatch_mean = rng.lognormal(np.log([100, 40]), 0.8)
        for sweep_index, fraction in enumerate(arrival_fractions):
            population.add_arrivals(night_index, fraction * pest_mean, fraction * bycatch_mean)
            population.advance_interval(night_index)
            harness.record_sweep(night_index, 18 + sweep_index / 2, population.detect_insects())
        harness.record_tick(night_index, 22.2)
        population.advance_day()
    return collect_outcomes(harness, population)


def collect_outcomes(harness, population):
    revisions = sorted(harness.list_messages("night"), key=lambda message: message["revision"])
    messages = {message["night"]: message for message in revisions}
    alerted_nights = {
        alert["night"] for alert in harness.list_messages("alert") if alert["code"] == "above_threshold"
    }
    return [
        NightOutcome(
            population.true_counts[night_index]["planthopper"],
            message["groups"]["planthopper"],
            *message["group_ranges"]["planthopper"],
            has_threshold_alert=night in alerted_nights,
        )
        for night_index, (night, message) in enumerate(sorted(messages.items()))
        if message["status"] != "missed"
    ]


@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
    ("season_count", "night_count", "coverage_bounds", "max_width"),
    [
        # The bounds of so small a sample allow for its noise.
        (4, 6, (0.75, 1), 0.3),
        pytest.param(20, 30, (0.85, 0.97), 0.25, marks=pytest.mark.long),
    ],
)
def test_intervals_are_calibrated_and_narrow(tmp_path, season_count, night_count, coverage_bounds, max_width):
    outcomes = []
    for seed in range(season_count):
        outcomes += simulate_season(tmp_path / str(seed), seed, night_count)
    complete = [outcome for outcome in outcomes if outcome.upper is not None]
    coverage = mean(outcome.is_covered for outcome in outcomes)
    width = median((outcome.upper - outcome.lower) / max(outcome.count, 1) for outcome in complete)
    print(f"{len(outcomes)} nights, {len(complete)} complete: coverage {coverage:.1%}, width {width:.1%}")

    assert len(complete) > 0.8 * season_count * night_count
    assert coverage_bounds[0] <= coverage <= coverage_bounds[1]
    assert width < max_width
    alerted_counts = [outcome.true_count for outcome in outcomes if outcome.has_threshold_alert]
    assert min(alerted_counts) > 0.8 * DEFAULT_THRESHOLD
