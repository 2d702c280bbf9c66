from datetime import datetime, timezone

import pytest

from trapd.core.clock import SECONDS_PER_DAY, Boot, ClockReadings, select_clock_source
from trapd.core.clock_correction import correct_boots

# The years before and after it have 365 days.
START_S = datetime(2030, 7, 1, tzinfo=timezone.utc).timestamp()


def make_boots(*specs):
    """Return boots of ten days each, from `(source, start_day)` pairs."""
    epochs_s = [START_S + start_day * SECONDS_PER_DAY for _, start_day in specs]
    return [
        Boot(str(index), 10 * SECONDS_PER_DAY, epoch_s, source, epoch_s)
        for index, ((source, _), epoch_s) in enumerate(zip(specs, epochs_s, strict=True))
    ]


@pytest.mark.parametrize(
    ("specs", "expected_days"),
    [
        pytest.param([], [], id="no boots"),
        pytest.param([("plc", 0), ("network", 250)], [0, 250], id="winter"),
        pytest.param([("network", 0), ("network", 375)], [0, 375], id="off for a year"),
        pytest.param([("plc", 0), ("network", 375)], [0, 375], id="off for a year, by the PLC"),
        pytest.param([("network", 0), ("network", -330)], [0, -330], id="wrong time server"),
        pytest.param([("plc", 0), ("set", 375)], [0, 375], id="either may be wrong"),
        pytest.param([("network", 0), ("set", -355)], [0, -355], id="confirmed time stays"),
        pytest.param([("plc", 0), ("set", -40), ("set", 20)], [0, -40, 20], id="wrong month"),
        pytest.param([("network", 0), ("set", 375), ("network", 250)], [0, 10, 250], id="ahead, then winter"),
        pytest.param([("network", 0), ("set", -355), ("set", 250)], [0, 10, 250], id="behind, then winter"),
        pytest.param([("plc", 0), ("set", -355), ("set", 20)], [0, 10, 20], id="wrong correction is undone"),
        pytest.param(
            [("set", 365), ("network", 10), ("network", 400)], [0, 10, 400], id="repair, then storage"
        ),
        pytest.param([("set", 900), ("network", 10)], [None, 10], id="unknown error"),
    ],
)
def test_corrected_start_days(specs, expected_days):
    boots = correct_boots(make_boots(*specs))
    days = [None if boot.source == "none" else (boot.epoch_s - START_S) / SECONDS_PER_DAY for boot in boots]
    assert days == expected_days


@pytest.mark.parametrize(("earlier_source", "expected_source"), [("set", "set"), ("network", "plc")])
def test_year_set_back_before_start_overrides_only_unconfirmed_time(earlier_source, expected_source):
    earlier_boots = make_boots((earlier_source, 365))
    system_s = START_S + 11 * SECONDS_PER_DAY
    readings = ClockReadings(100, system_s, False, plc_s=system_s + 365 * SECONDS_PER_DAY)
    assert (
        select_clock_source(Boot("new", 100, system_s - 100), earlier_boots, readings).source
        == expected_source
    )
