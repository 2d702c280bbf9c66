import pytest

from support.station_harness import (
    StationHarness,
    get_timestamp,
    make_correction,
    make_insects,
    make_random_insects,
)
from trapd.core.faults import Fault, FaultCode
from trapd.errors import TrapdError

STALL = Fault(FaultCode.STALLED, "X did not reach its position.", "Look for an obstruction.")


def test_first_arrival_requires_confirmation_of_single_insect(tmp_path):
    station = StationHarness(tmp_path)
    sweep = station.record_sweep(0, 18, make_insects(1))
    assert station.list_alert_states() == []
    station.writer.write_event(make_correction(get_timestamp(0, 19), sweep, {0: "white_backed"}))
    assert station.list_alert_states() == [("first_arrival", "raised")]
    assert station.get_night_message(0)["counts"]["white_backed"] == 1


@pytest.mark.parametrize("is_corrected_late", [False, True])
def test_correction_moves_first_arrival_to_later_night(tmp_path, is_corrected_late):
    station = StationHarness(tmp_path)
    sweep = station.record_sweep(0, 18, make_insects(6))
    labels = dict.fromkeys(range(5), "other_insect") | {5: None}
    correction = make_correction(get_timestamp(1, 23), sweep, labels)
    if is_corrected_late:
        station.record_night(1, make_random_insects(9, 1))
        station.writer.write_event(correction)
    else:
        station.writer.write_event(correction)
        station.record_night(1, make_random_insects(9, 1))
    alerts = [(message["state"], message["night"]) for message in station.list_messages("alert")]
    assert alerts == [("raised", "2027-07-01"), ("cleared", "2027-07-01"), ("raised", "2027-07-02")]
    assert station.get_night_message(0)["groups"] == {"planthopper": 0, "other": 5}


def test_first_arrival_is_raised_once_per_season(tmp_path):
    station = StationHarness(tmp_path, schedule={"season": "07-01 to 07-03"})
    for night_index in (0, 1, 366):
        station.record_sweep(night_index, 18, [])
        station.record_sweep(night_index, 18.5, make_random_insects(9, night_index))
    assert [message["night"] for message in station.list_messages("alert")] == ["2027-07-01", "2028-07-01"]


def test_first_arrival_from_refuted_detections_is_revoked(tmp_path):
    station = StationHarness(tmp_path, plate={"kind": "retaining"})
    night = station.record_night(0, [], make_random_insects(3, 0), [])
    station.record_night(1, make_random_insects(15, 1))
    assert night["counts"]["brown"] == 0
    assert [state for _, state in station.list_alert_states()] == ["raised", "cleared", "raised"]


def test_first_arrival_moves_to_earlier_night_once_confirmed(tmp_path):
    station = StationHarness(tmp_path)
    sweep = station.record_sweep(0, 18, make_insects(1))
    station.record_night(1, [], make_random_insects(15, 1))
    station.writer.write_event(make_correction(get_timestamp(1, 23), sweep, {0: "brown"}))
    station.record_night(2, [], make_random_insects(15, 2))
    alerts = [(message["state"], message["night"]) for message in station.list_messages("alert")]
    assert alerts == [("raised", "2027-07-02"), ("cleared", "2027-07-02"), ("raised", "2027-07-01")]


def test_surge_baseline_includes_partial_nights(tmp_path):
    station = StationHarness(tmp_path)
    for index in range(27):
        insects = make_random_insects(5, index)
        station.record_sweep(index // 9, 18 + index % 9 / 2, insects, STALL, stops_observed=63)
    station.record_sweep(3, 18, make_random_insects(90, 99))
    assert ("surge", "raised") in station.list_alert_states()


def test_threshold_alert_is_raised_as_uncertain_when_model_errors_could_explain_it(tmp_path):
    station = StationHarness(tmp_path, alerts={"thresholds": {"brown": 20}})
    station.record_sweep(0, 18, make_insects(25) + make_random_insects(900, 0, "other_planthopper"))
    station.record_tick(0, 22.2)
    (alert,) = station.list_messages("alert")
    assert alert["code"] == "above_threshold"
    assert alert["doubtful"]


def test_intermittent_fault_alert_does_not_flap(tmp_path):
    station = StationHarness(tmp_path)
    for index in range(120):
        defect = {"fault": STALL, "stops_observed": 0} if index % 6 < 2 else {}
        station.record_sweep(index // 9, 18 + index % 9 / 2, [], **defect)
    assert station.list_alert_states() == [("rig", "raised"), ("rig", "cleared"), ("rig", "raised")]
    raised, cleared, _ = station.list_messages("alert")
    assert cleared["alert"] == raised["id"]
    assert raised["cause"] == STALL.cause
    assert raised["action"] == STALL.action


def test_threshold_for_unknown_label_is_rejected(tmp_path):
    with pytest.raises(TrapdError, match=r"thresholds.* bown\b.*planthopper, other, brown"):
        StationHarness(tmp_path, alerts={"thresholds": {"bown": 5}})
