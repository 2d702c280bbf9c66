from dataclasses import replace

import numpy as np
import pytest

from support.station_harness import (
    EPOCH_S,
    StationHarness,
    get_timestamp,
    make_insects,
    make_random_insects,
    make_run,
    make_sweep,
)
from trapd.core.clock import Boot
from trapd.core.faults import Fault, FaultCode
from trapd.core.records import Tick

STALL = Fault(FaultCode.STALLED, "X did not reach its position.", "Look for an obstruction.")
RETAINING = {"kind": "retaining"}
each_plate_kind = pytest.mark.parametrize("kind", ["live", "retaining"])


def get_brown_count(message):
    return message["counts"]["brown"]


def test_live_night_counts_peak_sweep_without_earlier_insects(tmp_path):
    station = StationHarness(tmp_path)
    dead = make_insects(6)
    first = station.record_night(
        0, make_random_insects(10, 1), make_random_insects(30, 2), dead + make_random_insects(5, 3), dead
    )
    second = station.record_night(
        1, dead, dead + make_random_insects(12, 4), dead + make_random_insects(9, 5), dead
    )
    third = station.record_night(2, dead)
    assert get_brown_count(first) == 30
    assert get_brown_count(second) == 12
    assert get_brown_count(third) == 0
    assert third["status"] == "complete"
    assert third["ranges"]["brown"][0] == 0


def test_retaining_night_counts_new_tracks_despite_detection_flicker(tmp_path):
    station = StationHarness(tmp_path, plate=RETAINING)
    insects = make_insects(30)
    first = station.record_night(0, insects[:10], insects[1:20] + make_random_insects(2, 1), insects[:20])
    second = station.record_night(1, insects[3:20], insects[2:25], insects)
    assert get_brown_count(first) == 20
    assert get_brown_count(second) == 10


def test_species_outside_reference_sweep_is_in_its_range(tmp_path):
    station = StationHarness(tmp_path)
    night = station.record_night(0, make_random_insects(8, 1, "small_brown"), make_random_insects(20, 2), [])
    assert night["counts"]["small_brown"] == 0
    assert night["ranges"]["small_brown"][1] >= 8
    assert get_brown_count(night) == 20
    assert night["groups"]["planthopper"] == 20


@each_plate_kind
@pytest.mark.parametrize(("count", "rotation_deg"), [(4, 0), (300, 2), (3000, -1)])
def test_displaced_plate_is_not_counted_again(tmp_path, kind, count, rotation_deg):
    station = StationHarness(tmp_path, plate={"kind": kind})
    insects = make_random_insects(count, 0)
    station.record_night(0, insects)
    rotation = np.exp(1j * np.radians(rotation_deg))
    positions = [(complex(x_mm, z_mm) - (200 + 200j)) * rotation + (206 + 196j) for x_mm, z_mm, _ in insects]
    displaced = [(position.real, position.imag, "brown") for position in positions]
    night = station.record_night(1, displaced + make_insects(3, z_mm=-20))
    assert get_brown_count(night) == 3
    assert not night["plate_changed"]


def test_plate_cleaned_during_night_counts_insects_before_and_after(tmp_path):
    station = StationHarness(tmp_path, plate=RETAINING)
    insects = make_insects(30)
    after_cleaning = insects[:2] + make_insects(2, z_mm=90)
    night = station.record_night(0, insects[:20], insects[:20], insects, [], after_cleaning)
    assert get_brown_count(night) == 34
    assert night["plate_changed"]


@each_plate_kind
def test_fogged_night_is_revised_to_missed(tmp_path, kind):
    station = StationHarness(tmp_path, plate={"kind": kind})
    insects = make_random_insects(40, 0)
    for night_index, plate in enumerate([insects, insects, []]):
        station.record_night(night_index, plate)
    assert get_brown_count(station.record_night(3, insects + make_insects(2))) == 2
    fogged = station.get_night_message(2)
    assert fogged["status"] == "missed"
    assert get_brown_count(fogged) is None
    assert fogged["lacks"][0]["code"] == "obscured"


def test_missed_nights_are_null_and_next_night_reports_carry_over(tmp_path):
    station = StationHarness(tmp_path, plate=RETAINING, schedule={"season": "07-01 to 07-04"})
    station.record_night(0, make_insects(5))
    night = station.record_night(3, make_insects(25), make_insects(30))
    station.record_tick(9, 23)
    assert {message["night"]: message["status"] for message in station.list_messages("night")} == {
        "2027-07-01": "complete",
        "2027-07-02": "missed",
        "2027-07-03": "missed",
        "2027-07-04": "complete",
    }
    missed = station.get_night_message(1)
    assert {*missed["counts"].values(), *missed["ranges"].values()} == {None}
    assert get_brown_count(night) == 25
    assert night["carried_over"]["planthopper"] == 20
    assert night["group_ranges"]["planthopper"][0] <= 5


def test_restarts_during_night_change_no_result(tmp_path):
    station = StationHarness(tmp_path, plate=RETAINING)
    for index in range(9):
        station.record_sweep(0, 18 + index / 2, make_insects(20 * index))
        station.restart()
    station.record_tick(0, 22.2)
    night = station.get_night_message(0)
    assert get_brown_count(night) == 160
    assert night["status"] == "complete"
    assert [message["revision"] for message in station.list_messages("night")] == list(range(1, 11))
    assert station.list_alert_states() == [("first_arrival", "raised"), ("above_threshold", "raised")]


def test_partial_sweep_alerts_immediately_and_gives_lower_bound(tmp_path):
    station = StationHarness(tmp_path)
    station.record_sweep(0, 18, make_insects(101), STALL, stops_observed=20)
    assert ("above_threshold", "raised") in station.list_alert_states()
    station.record_tick(0, 22.2)
    night = station.get_night_message(0)
    assert night["at_least"]
    assert night["ranges"]["brown"][1] is None
    assert [reason["code"] for reason in night["lacks"]] == ["stalled", "not_running"]
    assert night["lacks"][0]["text"] == STALL.text


@pytest.mark.parametrize(
    "defect",
    [{"is_occluded": True}, {"fault": STALL, "stops_observed": 63}, {"fault": STALL, "stops_observed": 20}],
)
def test_live_count_does_not_decay_without_complete_sweeps(tmp_path, defect):
    station = StationHarness(tmp_path)
    for index in range(45):
        # Each night starts with an empty plate, so that all its insects are new.
        insects = make_random_insects(300, index) if index % 9 else []
        station.record_sweep(index // 9, 18 + index % 9 / 2, insects, **defect)
    assert get_brown_count(station.get_night_message(4)) == pytest.approx(300, rel=0.05)


@pytest.mark.parametrize(
    "visible_slices", [[slice(60), slice(60), slice(0)], [slice(60), slice(50, 110), slice(200, 260)]]
)
def test_gradual_fogging_does_not_recount_old_insects(tmp_path, visible_slices):
    station = StationHarness(tmp_path, plate=RETAINING)
    insects = make_random_insects(400, 0)
    station.record_night(0, insects)
    night = station.record_night(1, insects, *(insects[visible] for visible in visible_slices), insects)
    assert get_brown_count(night) == 0
    assert not night["plate_changed"]


def test_insects_remaining_after_rain_are_not_recounted(tmp_path):
    station = StationHarness(tmp_path, plate=RETAINING)
    insects = make_random_insects(400, 0)
    station.record_night(0, insects)
    night = station.record_night(1, insects, insects[:40] + make_insects(6, z_mm=-20))
    assert get_brown_count(night) == 6


def test_clock_set_a_month_ahead_does_not_affect_later_nights(tmp_path):
    station = StationHarness(tmp_path)
    station.record_night(0, [])
    wrong_epoch_s = EPOCH_S + 30 * 86_400
    boot = Boot("boot", get_timestamp(1, 13) - EPOCH_S, wrong_epoch_s, "set", wrong_epoch_s)
    station.health.record_tick(Tick(boot, False, None, 50))
    message_count = len(station.list_messages("night"))
    station.record_sweep(1, 18, make_insects(2))
    assert len(station.list_messages("night")) == message_count + 1
    assert get_brown_count(station.get_night_message(1)) == 2


def test_undated_boot_inherits_tracker_state_of_previous_boot(tmp_path):
    station = StationHarness(tmp_path, plate=RETAINING)
    # The ids are in reverse alphabetical order.
    for boot_id in ("z", "a"):
        station.health.record_tick(Tick(Boot(boot_id, 200, 0, "none", get_timestamp(1, 13)), False, None, 50))
        run = replace(make_run(1, 13), boot_id=boot_id, started_uptime_s=200, clock_source="none")
        station.writer.write_event(make_sweep(run, make_insects(150)))
    assert station.list_alert_states().count(("above_threshold", "raised")) == 1


def test_emptied_plate_sums_sweeps_including_that_at_lamp_on(tmp_path):
    station = StationHarness(tmp_path, plate={"kind": "emptied"})
    for night_index in range(2):
        night = station.record_night(night_index, make_insects(20), make_insects(10))
        assert (night["status"], night["counts"]["brown"]) == ("complete", 100)
