"""A boot that never learns the true time, with the real clock selection and scheduler."""

import pytest

from support.observed_population import ObservedPopulation
from support.season_simulation import (
    SimulatedEnvironment,
    build_script,
    get_night_index,
    set_attributes,
)
from support.stations import read_outbox_messages


def simulate_undated_boot(state_dir, downtime_hours):
    """Return the true planthopper count of night 1, and each night's latest message by index."""
    population = ObservedPopulation("retaining", seed=0)
    steps = [
        (1, 13, set_attributes(is_powered=False, is_online=False, rtc_error_s=None)),
        (1, 13.1, SimulatedEnvironment.power_on),
        (2, 14, set_attributes(is_powered=False, is_online=True)),
        (2, 14.1 + downtime_hours, SimulatedEnvironment.power_on),
        (6, 13, lambda environment: environment.script.clear()),
    ]
    SimulatedEnvironment(population, lambda _: 12, lambda _: 0, build_script(steps)).run(state_dir)
    messages = read_outbox_messages(state_dir, "night")
    nights = {get_night_index(message["night"]): message for message in messages}
    return population.true_counts[1]["planthopper"], nights


def test_undated_sweeps_are_assigned_when_adjacent_boots_bound_them_to_one_night(tmp_path):
    true_count, nights = simulate_undated_boot(tmp_path, downtime_hours=0)
    assert nights[1]["groups"]["planthopper"] == pytest.approx(true_count, abs=1)
    assert not nights[1]["effort"]["clock_trusted"]


def test_ambiguous_sweeps_stay_undated_and_their_insects_are_carried_over(tmp_path):
    true_count, nights = simulate_undated_boot(tmp_path, downtime_hours=48)
    for night_index in (1, 2, 3):
        assert nights[night_index]["status"] == "missed"
        assert nights[night_index]["lacks"][0]["code"] == "clock"
    assert nights[4]["carried_over"]["planthopper"] == pytest.approx(true_count, abs=1)
    undated_sweeps = [message for message in read_outbox_messages(tmp_path) if message["clock"] == "none"]
    assert {message["night"] for message in undated_sweeps} == {None}


def test_year_set_ahead_is_repaired_although_the_plc_kept_it(tmp_path):
    population = ObservedPopulation("retaining", seed=0)
    steps = [
        (1, 13, set_attributes(is_powered=False, is_online=False)),
        (1, 13.1, SimulatedEnvironment.power_on),
        (1, 14, set_attributes(system_clock_error_s=366 * 86_400)),
        (2, 13, set_attributes(is_powered=False)),
        (2, 13.1, SimulatedEnvironment.power_on),
        (2, 15, set_attributes(system_clock_error_s=0)),
        (3, 13, lambda environment: environment.script.clear()),
    ]
    environment = SimulatedEnvironment(population, lambda _: 12, lambda _: 0, build_script(steps))
    environment.run(tmp_path)
    messages = read_outbox_messages(tmp_path, "night")
    nights = {get_night_index(message["night"]): message for message in messages}
    assert 367 in nights
    assert "missed" not in {message["status"] for message in messages}
    for night_index in range(3):
        true_count = population.true_counts[night_index]["planthopper"]
        assert nights[night_index]["status"] == "complete"
        assert nights[night_index]["groups"]["planthopper"] == pytest.approx(true_count, abs=1)
    assert get_night_index(environment.publisher.retained[-1]["latest_night"]["night"]) == 2
