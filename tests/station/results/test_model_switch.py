"""A night in which a new model detects insects that the previous one missed."""

from dataclasses import replace

import pytest

from support.ids import generate_id
from support.station_harness import (
    MODEL,
    SWEEPS_PER_NIGHT,
    StationHarness,
    make_random_insects,
    make_run,
    make_sweep,
)
from trapd.core.records import Prediction, Recount

NEW_MODEL = replace(MODEL, id="new-00000000")
EARLIER_INSECTS = make_random_insects(200, seed=1)
ARRIVALS = make_random_insects(SWEEPS_PER_NIGHT - 1, seed=2)
DETECTED_COUNT = 50


def record_switch_night(harness, switch_index, revealed_count):
    """Record a night with one arrival between each two sweeps, and return its sweeps."""
    sweeps = []
    for index in range(SWEEPS_PER_NIGHT):
        hour = 18 + index / 2
        is_switched = index >= switch_index
        earlier_count = DETECTED_COUNT + revealed_count if is_switched else DETECTED_COUNT
        sweep = make_sweep(make_run(1, hour), EARLIER_INSECTS[:earlier_count] + ARRIVALS[:index])
        sweeps.append(sweep)
        harness.record_tick(1, hour)
        harness.writer.write_event(replace(sweep, model=NEW_MODEL) if is_switched else sweep)
    harness.record_tick(1, 22.2)
    return sweeps


@pytest.mark.parametrize("kind", ["retaining", "live"])
@pytest.mark.parametrize(("revealed_count", "expected_carried_count"), [(150, 151), (0, 0)])
def test_insects_revealed_in_mid_night_are_carried_over(
    tmp_path, kind, revealed_count, expected_carried_count
):
    harness = StationHarness(tmp_path, plate={"kind": kind})
    harness.record_night(0, [], EARLIER_INSECTS[:DETECTED_COUNT])
    record_switch_night(harness, 4, revealed_count)
    night = harness.get_night_message(1)
    assert night["groups"]["planthopper"] == revealed_count + len(ARRIVALS)
    assert night["carried_over"]["planthopper"] == expected_carried_count


def test_insects_revealed_with_no_sweep_at_lamp_on_are_carried_over(tmp_path):
    harness = StationHarness(tmp_path, plate={"kind": "retaining"})
    harness.record_night(0, [], EARLIER_INSECTS[:DETECTED_COUNT])
    harness.record_tick(1, 20)
    harness.writer.write_event(replace(make_sweep(make_run(1, 20), EARLIER_INSECTS), model=NEW_MODEL))
    assert (
        harness.get_night_message(1)["carried_over"]["planthopper"] == len(EARLIER_INSECTS) - DETECTED_COUNT
    )


def test_recount_keeps_revealed_insects_carried_over(tmp_path):
    harness = StationHarness(tmp_path, plate={"kind": "retaining"})
    harness.record_night(0, [], EARLIER_INSECTS[:DETECTED_COUNT])
    sweeps = record_switch_night(harness, 4, revealed_count=150)
    predictions = {sweep.id: (Prediction("white_backed", 0.8),) * len(sweep.observations) for sweep in sweeps}
    harness.writer.write_review(
        Recount(generate_id(), sweeps[-1].run.started_s + 3600, NEW_MODEL, predictions)
    )
    night = harness.get_night_message(1)
    assert (night["counts"]["white_backed"], night["carried_over"]["planthopper"]) == (158, 151)
