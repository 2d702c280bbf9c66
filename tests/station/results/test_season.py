"""150 nights through the real scheduler, clock and write path. TRAPD_SEASON_SEEDS=5 runs more seeds."""

import json
import os
from pathlib import Path

import jsonschema
import numpy as np
import pytest

from support.observed_population import DetectorErrors, ObservedPopulation, get_model_confusion_matrix
from support.season_simulation import (
    NIGHT_COUNT,
    SimulatedEnvironment,
    build_script,
    get_night_index,
    move_plate,
    remove_insects,
    set_attributes,
)
from support.station_harness import MODEL
from support.stations import read_outbox_messages
from trapd.core.faults import Fault, FaultCode
from trapd.station.db.database import DATABASE_FILE

SEEDS = range(int(os.environ.get("TRAPD_SEASON_SEEDS", 1)))
SCHEMA_DIRECTORY = Path(__file__).parents[3] / "docs/schemas"
STALL = Fault(FaultCode.STALLED, "X did not reach its position.", "Look for an obstruction.")
DARK_FRAME = Fault(FaultCode.DARK_FRAME, "The frame is black.", "Check the lamp.")
CAMERA_LOST = Fault(FaultCode.CAMERA_LOST, "The camera does not respond.", "Check its cable.")
EMERGENCY_STOP = Fault(FaultCode.EMERGENCY_STOP, "The emergency stop was pressed.", "Release it.")
# The mean number of planthopper arrivals, by night index.
OUTBREAKS = {20: 40, 60: 70, 61: 320, 62: 260, 100: 700, 119: 300}
# The status and reason of each night that is not complete.
INCOMPLETE_NIGHTS = {
    **dict.fromkeys((10, 11, 12), ("missed", "not_running")),
    30: ("partial", "stalled"),
    31: ("partial", "stalled"),
    50: ("missed", "dark_frame"),
    70: ("partial", "camera_lost"),
    71: ("partial", "camera_lost"),
    80: ("partial", "rain"),
    90: ("partial", "piled_up"),
    100: ("partial", "emergency_stop"),
    105: ("partial", "not_running"),
    130: ("missed", "obscured"),
}
# These nights also count insects that arrived unobserved in the previous night.
CARRY_OVER_NIGHTS = {31, 101, 131}
# Night index (None while the time is unknown), code and state.
EXPECTED_ALERTS = [
    (20, "first_arrival", "raised"),
    (20, "surge", "raised"),
    (30, "rig", "raised"),
    (31, "rig", "cleared"),
    (50, "lamp", "raised"),
    (51, "lamp", "cleared"),
    (60, "surge", "raised"),
    (61, "surge", "raised"),
    (61, "above_threshold", "raised"),
    (62, "surge", "raised"),
    (62, "above_threshold", "raised"),
    (70, "camera", "raised"),
    (72, "camera", "cleared"),
    (90, "piled_up", "raised"),
    (91, "piled_up", "cleared"),
    (95, "temperature", "raised"),
    (96, "temperature", "cleared"),
    (100, "surge", "raised"),
    (100, "above_threshold", "raised"),
    (100, "rig", "raised"),
    (101, "surge", "raised"),
    (101, "above_threshold", "raised"),
    (101, "rig", "cleared"),
    (None, "clock", "raised"),
    (None, "surge", "raised"),
    (None, "above_threshold", "raised"),
    (121, "clock", "cleared"),
    (140, "database", "raised"),
    (141, "database", "cleared"),
]


def build_fault_script(state_dir, received_messages):
    def corrupt_database(_):
        received_messages.extend(read_outbox_messages(state_dir, "%"))
        with (state_dir / DATABASE_FILE).open("r+b") as file:
            file.write(bytes(20_000))

    power_on = SimulatedEnvironment.power_on
    camera_hours = [(night, hour) for night in (70, 71) for hour in (18, 19, 20, 21)]
    steps = [
        *((night, 34, remove_insects(1)) for night in range(6, NIGHT_COUNT, 7)),
        *((night, 15, remove_insects(0.6)) for night in (24, 64, 87)),
        *((night, 20.3, move_plate(4 - 3j, 0.8)) for night in (25, 62)),
        (45, 14, move_plate(-7 + 5j, -1.5)),
        (10, 13, set_attributes(is_powered=False)),
        (13, 13, power_on),
        (30, 18.9, set_attributes(fault=STALL)),
        (30, 20.2, set_attributes(is_restart_requested=True)),
        (31, 18.7, set_attributes(fault=None)),
        # The host boots offline in 1970, during a window, and the RTC has the time.
        (40, 18.8, set_attributes(is_powered=False, is_online=False)),
        (40, 18.85, power_on),
        (43, 15, set_attributes(is_online=True)),
        (50, 13, set_attributes(fault=DARK_FRAME, is_lamp_dead=True)),
        (51, 13, set_attributes(fault=None, is_lamp_dead=False)),
        *((night, hour + 0.4, set_attributes(fault=CAMERA_LOST)) for night, hour in camera_hours),
        *((night, hour + 0.9, set_attributes(fault=None)) for night, hour in camera_hours),
        (80, 19.2, set_attributes(is_raining=True)),
        (80, 19.3, remove_insects(0.7)),
        (80, 20.4, set_attributes(is_raining=False)),
        (90, 19.9, set_attributes(is_occluded=True)),
        (91, 13, set_attributes(is_occluded=False)),
        *((95, hour, set_attributes(temperature_c=(88, 80, 88, 70)[hour % 4])) for hour in range(12, 28)),
        (100, 20.7, set_attributes(fault=EMERGENCY_STOP)),
        (101, 13, set_attributes(fault=None)),
        (105, 21.6, set_attributes(is_powered=False)),
        (105, 30.5, power_on),
        # The clock is set three hours wrong while no time server is reachable.
        (110, 14, set_attributes(is_online=False, system_clock_error_s=-3 * 3600)),
        (112, 14, set_attributes(is_online=True)),
        # The host boots offline in 1970, and the RTC's battery is empty.
        (118, 13, set_attributes(is_powered=False, is_online=False, rtc_error_s=None)),
        (118, 13.47, power_on),
        (121, 15, set_attributes(is_online=True)),
        (130, 13, set_attributes(is_fogged=True)),
        (131, 13, set_attributes(is_fogged=False)),
        (140, 20.3, corrupt_database),
        (NIGHT_COUNT + 3, 13, set_attributes()),
    ]
    return build_script(steps)


def get_pest_mean(night_index):
    return OUTBREAKS.get(night_index, 9 if night_index > 20 else 0)


def select_unique_messages(messages, kind):
    """Deduplicate by id, as the office does."""
    by_id = {message["id"]: message for message in messages if message["schema"] == f"trapd/{kind}/1"}
    return list(by_id.values())


def get_alert_night_index(alert):
    if alert["time"] < "2027-06" or 118 <= get_night_index(alert["time"][:10]) <= 120:
        return None
    return get_night_index(alert["night"] or alert["time"][:10])


def assert_count_matches(night_index, message, true_count):
    if message["status"] == "missed":
        assert {*message["counts"].values(), *message["groups"].values()} == {None}
        return
    count = message["groups"]["planthopper"]
    lower, upper = message["group_ranges"]["planthopper"]
    # The count is a smoothed peak, so it can be below a true peak that lasted for one sweep.
    if upper is not None and lower <= true_count <= upper:
        assert count == pytest.approx(true_count, rel=0.1, abs=3), night_index
        return
    tolerance = max(2, 0.05 * true_count)
    if night_index in CARRY_OVER_NIGHTS:
        assert lower <= true_count + tolerance, night_index
    else:
        assert count <= true_count + tolerance, night_index
    if not message["at_least"]:
        assert count >= true_count - tolerance, night_index


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", ["live", pytest.param("retaining", marks=pytest.mark.long)])
def test_season_with_every_fault_reports_true_counts_and_alerts(tmp_path, kind, seed):
    # With instantaneous sweeps and correct groups, each count can be held to its truth.
    population = ObservedPopulation(
        kind, seed, errors=DetectorErrors(np.eye(len(MODEL.groups)), sweep_fraction=0)
    )
    messages = []
    script = build_fault_script(tmp_path, messages)
    environment = SimulatedEnvironment(population, get_pest_mean, lambda _: 15, script)
    environment.run(tmp_path)
    messages += read_outbox_messages(tmp_path, "%")

    revisions = sorted(select_unique_messages(messages, "night"), key=lambda message: message["revision"])
    nights = {get_night_index(message["night"]): message for message in revisions}
    assert sorted(nights) == list(range(NIGHT_COUNT))
    for index, message in nights.items():
        reason_codes = [reason["code"] for reason in message["lacks"]]
        assert (message["status"], *reason_codes) == INCOMPLETE_NIGHTS.get(index, ("complete",)), index
        assert_count_matches(index, message, population.true_counts[index]["planthopper"])
    untrusted_indices = [index for index, message in nights.items() if not message["effort"]["clock_trusted"]]
    assert untrusted_indices == [118, 119, 120, 121]
    assert nights[63]["plate_changed"]
    assert nights[1]["effort"]["sweeps"] == 9
    assert nights[143]["effort"]["lamp_minutes"] == 247

    expected_alerts = list(EXPECTED_ALERTS)
    if kind == "live":
        # Only a retaining plate keeps the insects that arrived after the emergency stop.
        expected_alerts.remove((101, "surge", "raised"))
        expected_alerts.remove((101, "above_threshold", "raised"))
    alerts = select_unique_messages(messages, "alert")
    actual_alerts = [(get_alert_night_index(alert), alert["code"], alert["state"]) for alert in alerts]
    assert actual_alerts == expected_alerts

    for message_kind in ("sweep", "night", "alert", "health"):
        schema = json.loads((SCHEMA_DIRECTORY / f"{message_kind}.json").read_text())
        validator = jsonschema.Draft202012Validator(schema)
        for message in select_unique_messages(messages + environment.publisher.retained, message_kind)[::7]:
            validator.validate(message)


def get_bycatch_mean(night_index):
    return 1500 if night_index % 36 == 35 else (3, 30, 100, 10)[night_index % 4]


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("kind", "night_count"),
    [
        ("retaining", 38),
        pytest.param("retaining", NIGHT_COUNT, marks=pytest.mark.long),
        pytest.param("live", NIGHT_COUNT, marks=pytest.mark.long),
    ],
)
def test_season_of_bycatch_raises_no_pest_alert(tmp_path, kind, night_count):
    population = ObservedPopulation(kind, 0, errors=DetectorErrors(get_model_confusion_matrix()))
    cleanings = build_script((night, 34, remove_insects(1)) for night in range(1, night_count, 2))
    SimulatedEnvironment(population, lambda _: 0, get_bycatch_mean, cleanings).run(tmp_path)
    assert max(night["groups"]["planthopper"] for night in read_outbox_messages(tmp_path, "night")) > 3
    assert read_outbox_messages(tmp_path, "alert") == []
