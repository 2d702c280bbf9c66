"""Scripted nights whose true count is known: carry-over, walking, a wrong plate kind, and reviews."""

from dataclasses import replace

import numpy as np
import pytest

from support.ids import generate_id
from support.station_harness import (
    SWEEPS_PER_NIGHT,
    StationHarness,
    get_timestamp,
    make_correction,
    make_random_insects,
)
from trapd.core.alert_rules import ABOVE_THRESHOLD, PEST_CODES
from trapd.core.faults import Fault, FaultCode
from trapd.core.records import Annotation, Correction, Observation
from trapd.station.db import nights, state

RETAINING = {"kind": "retaining"}
CAMERA_LOST = Fault(FaultCode.CAMERA_LOST, "The camera does not respond.")
each_plate_kind = pytest.mark.parametrize("kind", ["live", "retaining"])


def get_count(night):
    assert sum(night["counts"].values()) == sum(night["groups"].values())
    return night["groups"]["planthopper"]


def assert_accurate(night, true_count):
    lower, upper = night["group_ranges"]["planthopper"]
    assert get_count(night) == pytest.approx(true_count, rel=0.05, abs=2)
    assert lower <= true_count <= (true_count if upper is None else upper)


def list_pest_alerts(station, night):
    messages = station.list_messages("alert")
    return [
        alert["code"]
        for alert in messages
        if alert["code"] in PEST_CODES and alert["night"] == night["night"]
    ]


def list_reasons(night):
    return [reason["code"] for reason in night["lacks"]]


def blow_insects(insects, sigma_mm, rng):
    offsets_mm = rng.normal(0, sigma_mm, (len(insects), 2))
    return [(x + dx, z + dz, label) for (x, z, label), (dx, dz) in zip(insects, offsets_mm, strict=True)]


def move_plate(insects, rotation, shift_mm):
    center_mm = 200 + 200j
    positions = [(complex(x, z) - center_mm) * rotation + center_mm + shift_mm for x, z, _ in insects]
    return [(position.real, position.imag, "brown") for position in positions]


def make_walkers(count, seed, walk_probability=1.0, label="brown"):
    """Return one plate for each sweep after lamp-on. An insect that walks goes anywhere."""
    rng = np.random.default_rng(seed)
    positions_mm = rng.uniform(0, 400, (count, 2))
    plates = []
    for _ in range(SWEEPS_PER_NIGHT - 1):
        is_walking = rng.random(count) < walk_probability
        positions_mm[is_walking] = rng.uniform(0, 400, (is_walking.sum(), 2))
        plates.append([(x_mm, z_mm, label) for x_mm, z_mm in positions_mm])
    return plates


def record_sweeps(station, night_index, plates):
    sweeps = [station.record_sweep(night_index, 18 + index / 2, plate) for index, plate in enumerate(plates)]
    station.record_tick(night_index, 22.2)
    return sweeps


def mark_insect(station, sweep, x_mm, z_mm):
    observation = Observation(x_mm, z_mm, "brown", 1.0, 0, 0, 0, 0, 0, is_manual=True)
    annotation = Annotation(sweep.id, len(sweep.observations), "brown", manual_observation=observation)
    station.writer.write_event(Correction(generate_id(), get_timestamp(0, 23), (annotation,)))


def create_dirty_station(state_dir, dead_count, kind="live"):
    station = StationHarness(state_dir, plate={"kind": kind})
    dead = make_random_insects(dead_count, 100)
    station.record_night(0, [], dead)
    return station, dead


@pytest.mark.parametrize("sigma_mm", [1, 3, 50])
def test_blown_insects_are_not_recounted_and_hide_no_influx(tmp_path, sigma_mm):
    rng = np.random.default_rng(1)
    station, dead = create_dirty_station(tmp_path, 150)
    dead = blow_insects(dead, sigma_mm, rng)
    quiet = station.record_night(1, dead)
    dead = blow_insects(dead, sigma_mm, rng)
    influx = station.record_night(2, dead, *(dead + walkers for walkers in make_walkers(130, 2)))
    assert_accurate(quiet, 0)
    assert list_pest_alerts(station, quiet) == []
    assert_accurate(influx, 130)
    assert ABOVE_THRESHOLD in list_pest_alerts(station, influx)


def test_gust_during_night_adds_no_insects(tmp_path):
    station, dead = create_dirty_station(tmp_path, 150)
    night = station.record_night(1, dead, dead, blow_insects(dead, 3, np.random.default_rng(1)))
    assert_accurate(night, 0)
    assert list_pest_alerts(station, night) == []


@pytest.mark.parametrize(
    ("kind", "hidden_count", "sigma_mm", "wipe_sweep"),
    [("live", 210, 0, 0), ("live", 210, 2, 4), ("live", 270, 2, 0), ("retaining", 210, 0, 4)],
)
def test_wiped_lens_recounts_no_insects(tmp_path, kind, hidden_count, sigma_mm, wipe_sweep):
    station, dead = create_dirty_station(tmp_path, 300, kind)
    visible = dead[hidden_count:]
    for night_index in (1, 2, 3):
        station.record_night(night_index, visible)
    revealed = blow_insects(dead[:hidden_count], sigma_mm, np.random.default_rng(1))
    night = station.record_night(4, *[visible] * wipe_sweep, visible + revealed)
    assert_accurate(night, 0)
    assert list_pest_alerts(station, night) == []
    hazy = station.get_night_message(2)
    assert (hazy["status"], list_reasons(hazy), get_count(hazy)) == ("partial", ["obscured"], 0)


@each_plate_kind
@pytest.mark.parametrize(
    ("rotation", "shift_mm", "sweep_index"), [(-1, 0, 0), (1, 25, 0), (1j, 5, 3), (1, 40j, 3)]
)
def test_replaced_plate_is_not_recounted(tmp_path, kind, rotation, shift_mm, sweep_index):
    station, dead = create_dirty_station(tmp_path, 150, kind)
    moved = move_plate(dead, rotation, shift_mm)
    night = station.record_night(1, *[dead] * sweep_index, moved, moved + make_random_insects(7, 1))
    assert get_count(night) == 7
    assert list_pest_alerts(station, night) == []


def test_departed_insects_absorb_no_newcomers(tmp_path):
    station = StationHarness(tmp_path)
    crowd = make_random_insects(20_000, 0)
    for hour in (21, 21.5, 22):
        station.record_sweep(0, hour, crowd)
    newcomers = make_random_insects(1000, 1)
    assert_accurate(station.record_night(1, [], newcomers[:300], newcomers[:600], newcomers), 1000)


def test_dead_insects_that_vanish_hide_no_influx(tmp_path):
    station, dead = create_dirty_station(tmp_path, 160)
    plates = [
        dead[20 * index :] + walkers[: 20 * index] for index, walkers in enumerate(make_walkers(140, 1))
    ]
    night = station.record_night(1, *plates)
    assert_accurate(night, 140)
    assert ABOVE_THRESHOLD in list_pest_alerts(station, night)


def test_survivors_of_earlier_night_are_not_counted(tmp_path):
    station = StationHarness(tmp_path)
    station.record_night(0, [], *make_walkers(400, 0))
    night = station.record_night(1, make_random_insects(150, 1), *make_walkers(150, 2))
    lower, upper = night["group_ranges"]["planthopper"]
    assert get_count(night) <= 7
    assert lower == 0
    assert upper >= 150
    assert list_pest_alerts(station, night) == []


def test_influx_before_late_first_sweep_is_counted_as_possible_carry_over(tmp_path):
    station, _ = create_dirty_station(tmp_path, 150)
    station.record_sweep(1, 18, [], CAMERA_LOST, stops_observed=0)
    for index, walkers in enumerate(make_walkers(140, 1), 1):
        station.record_sweep(1, 18 + index / 2, walkers)
    station.record_tick(1, 22.2)
    night = station.get_night_message(1)
    assert_accurate(night, 140)
    assert night["carried_over"]["planthopper"] == pytest.approx(140, abs=2)
    assert night["group_ranges"]["planthopper"] == [0, None]
    assert ABOVE_THRESHOLD in list_pest_alerts(station, night)


def test_first_sweep_after_lost_history_is_not_counted(tmp_path):
    station = StationHarness(tmp_path, plate=RETAINING)
    with station.database.transaction() as connection:
        state.mark_history_lost(connection)
    insects = make_random_insects(240, 0)
    night = station.record_night(0, insects[:180], insects)
    assert get_count(night) == 60
    assert list_reasons(night) == ["records_lost"]
    assert ABOVE_THRESHOLD not in list_pest_alerts(station, night)


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_walking_noise_is_smoothed_and_raises_no_alert(tmp_path, seed):
    station = StationHarness(tmp_path)
    # An insect that walks between stops is imaged a random number of times.
    sweep_counts = np.random.default_rng(seed).binomial(2 * 95, 0.5, SWEEPS_PER_NIGHT - 1)
    plates = [make_random_insects(count, 10 * seed + index) for index, count in enumerate(sweep_counts)]
    night = station.record_night(0, [], *plates)
    assert max(sweep_counts) > 100
    assert_accurate(night, 95)
    assert ABOVE_THRESHOLD not in list_pest_alerts(station, night)


def test_count_just_above_threshold_alerts_once_it_is_settled(tmp_path):
    station = StationHarness(tmp_path)
    insects = make_random_insects(101, 0)
    station.record_sweep(0, 18, insects)
    assert (ABOVE_THRESHOLD, "raised") not in station.list_alert_states()
    station.record_sweep(0, 18.5, insects)
    assert (ABOVE_THRESHOLD, "raised") in station.list_alert_states()


def test_sticky_plate_configured_as_live_is_flagged_until_reconfigured(tmp_path):
    station = StationHarness(tmp_path)
    insects = make_random_insects(160, 0)
    plates = [insects[: 20 * index] for index in range(5)] + [
        insects[80 : 20 * index] for index in range(5, 9)
    ]
    night = station.record_night(0, *plates)
    assert_accurate(night, 160)
    assert (night["status"], night["method"]) == ("partial", "retaining")
    assert list_reasons(night) == ["wrong_plate_kind"]
    assert station.list_alert_states()[-1] == ("plate_kind", "raised")

    station = StationHarness(tmp_path, plate=RETAINING)
    assert station.record_night(1, [], make_random_insects(9, 1))["status"] == "complete"
    assert station.list_alert_states()[-1] == ("plate_kind", "cleared")


@pytest.mark.parametrize("walk_probability", [0.15, 0.5, 1])
def test_walking_insects_configured_as_retaining_are_flagged(tmp_path, walk_probability):
    station = StationHarness(tmp_path, plate=RETAINING)
    night = station.record_night(0, [], *make_walkers(60, 0, walk_probability))
    assert_accurate(night, 60)
    assert (night["method"], list_reasons(night)) == ("live", ["wrong_plate_kind"])
    assert station.list_alert_states() == [("first_arrival", "raised"), ("plate_kind", "raised")]


@pytest.mark.parametrize("sweep_index", [1, 4, 8])
def test_correcting_one_whole_sweep_corrects_night(tmp_path, sweep_index):
    station = StationHarness(tmp_path)
    sweep = record_sweeps(station, 0, [[], *make_walkers(120, 0)])[sweep_index]
    station.writer.write_event(
        make_correction(get_timestamp(0, 23), sweep, dict.fromkeys(range(120), "other_insect"))
    )
    night = station.get_night_message(0)
    assert night["groups"] == {"planthopper": 0, "other": 120}
    assert night["group_ranges"]["planthopper"][1] <= 2
    assert (ABOVE_THRESHOLD, "cleared") in station.list_alert_states()


def test_walking_insect_corrected_in_every_sweep_is_subtracted_once(tmp_path):
    station = StationHarness(tmp_path)
    for sweep in record_sweeps(station, 0, [[], *make_walkers(20, 0)])[1:]:
        station.writer.write_event(make_correction(get_timestamp(0, 23), sweep, {0: "other_insect"}))
        assert station.get_night_message(0)["groups"] == {"planthopper": 19, "other": 1}


@pytest.mark.parametrize(
    ("walk_probability", "step_mm", "expected_counts"),
    [(1, 30, [31, 31, 31]), (0, 0.5, [31, 31, 31]), (0, 30, [31, 32, 33])],
)
@pytest.mark.parametrize("sweep_indices", [(0, 4, 8), (7, 2, 5)])
def test_marked_insect_counts_once(tmp_path, sweep_indices, walk_probability, step_mm, expected_counts):
    station = StationHarness(tmp_path)
    sweeps = record_sweeps(station, 0, [[], *make_walkers(30, 0, walk_probability)])
    counts = []
    for step, sweep_index in enumerate(sweep_indices):
        mark_insect(station, sweeps[sweep_index], 100 + step * step_mm, -10)
        counts.append(get_count(station.get_night_message(0)))
    assert counts == expected_counts


def test_night_of_earlier_method_keeps_its_result_until_it_is_corrected(tmp_path):
    station = StationHarness(tmp_path)
    first_sweeps = record_sweeps(station, 0, [[], *make_walkers(10, 0)])
    second_sweeps = record_sweeps(station, 1, [[], *make_walkers(20, 1)])
    with station.database.transaction() as connection:
        stored = nights.load_night(connection, "2027-07-02")
        message = stored.message.model_copy(update={"groups": {"planthopper": 25, "other": 0}})
        outdated = replace(stored, plan=replace(stored.plan, method_version=1), message=message)
        nights.save_night(connection, outdated, nights.load_tracker_state(connection, stored.night))

    mark_insect(station, first_sweeps[-1], 100, -10)
    station.record_sweep(0, 21.7, [])
    assert station.get_night_message(1)["revision"] == message.revision
    station.writer.write_event(make_correction(get_timestamp(1, 23), second_sweeps[1], {0: None}))
    assert get_count(station.get_night_message(1)) == 19


@pytest.mark.parametrize(("hidden_count", "is_alerted"), [(70, False), (250, True)])
def test_catch_revealed_after_haze_is_judged_apart_from_new_insects(tmp_path, hidden_count, is_alerted):
    station, dead = create_dirty_station(tmp_path, 60, "retaining")
    station.record_night(1, dead[40:])
    revealed = dead + make_random_insects(hidden_count, 1)
    night = station.record_night(2, revealed, revealed + make_random_insects(70, 2))
    assert night["carried_over"]["planthopper"] == pytest.approx(hidden_count, abs=2)
    assert night["group_ranges"]["planthopper"][0] <= 70
    assert (ABOVE_THRESHOLD in list_pest_alerts(station, night)) == is_alerted


def test_confirmations_in_another_sweep_erase_no_corrections(tmp_path):
    station = StationHarness(tmp_path)
    sweeps = record_sweeps(station, 0, [[], *make_walkers(120, 0)])
    for sweep, labels in ((sweeps[1], ["other_insect"] * 50), (sweeps[5], ["brown"] * 55)):
        station.writer.write_event(make_correction(get_timestamp(0, 23), sweep, dict(enumerate(labels))))
        assert get_count(station.get_night_message(0)) == pytest.approx(70, abs=2)


def test_night_after_partial_night_with_closing_sweep_is_judged_whole(tmp_path):
    station = StationHarness(tmp_path)
    station.record_sweep(0, 22, [])
    insects = make_random_insects(150, 1)
    night = station.record_night(1, insects[:60], insects)
    assert ABOVE_THRESHOLD in list_pest_alerts(station, night)


def test_baseline_takes_no_pests_for_vanished_insects_of_another_group(tmp_path):
    station = StationHarness(tmp_path)
    station.record_night(0, [], make_random_insects(300, 0, "other_insect"))
    night = station.record_night(1, make_random_insects(150, 1))
    assert_accurate(night, 150)
    assert ABOVE_THRESHOLD in list_pest_alerts(station, night)


@pytest.mark.parametrize(("has_day_sweep", "stops_observed"), [(True, 64), (False, 63)])
def test_baseline_is_the_sweep_at_lamp_on(tmp_path, has_day_sweep, stops_observed):
    station, dead = create_dirty_station(tmp_path, 150)
    moved = make_random_insects(150, 1)
    if has_day_sweep:
        station.record_sweep(1, 14, dead)
    station.record_sweep(1, 18, moved, stops_observed=stops_observed)
    station.record_sweep(1, 18.5, moved)
    station.record_tick(1, 22.2)
    night = station.get_night_message(1)
    assert_accurate(night, 0)
    assert list_pest_alerts(station, night) == []


def test_replaced_sticky_sheet_counts_insects_present_at_lamp_on(tmp_path):
    station = StationHarness(tmp_path, plate=RETAINING)
    station.record_night(0, [], make_random_insects(300, seed=0))
    assert get_count(station.record_night(1, make_random_insects(250, seed=1))) == 250
