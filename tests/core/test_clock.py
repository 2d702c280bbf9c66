from dataclasses import replace

import pytest

from trapd.core.clock import (
    MAX_PLAUSIBLE_TIME_S,
    MIN_PLAUSIBLE_TIME_S,
    Boot,
    ClockReadings,
    compute_epoch_bounds,
    is_plausible_time,
    select_clock_source,
)

DAY_S = 86_400
UPTIME_S = 100
SHUTDOWN_S = MIN_PLAUSIBLE_TIME_S + 200 * DAY_S
EARLIER_BOOTS = [Boot("earlier", DAY_S, SHUTDOWN_S - DAY_S, "network", SHUTDOWN_S - DAY_S)]
# The station was off for three days.
TRUE_S = SHUTDOWN_S + 3 * DAY_S + UPTIME_S
# The time on a system clock that resumed from the shutdown.
RESUMED_S = SHUTDOWN_S + UPTIME_S


def update_boot(system_s, plc_s, is_synchronized=False, boot=None, earlier_boots=EARLIER_BOOTS):
    boot = boot or Boot("current", UPTIME_S, system_s - UPTIME_S)
    return select_clock_source(boot, earlier_boots, ClockReadings(UPTIME_S, system_s, is_synchronized, plc_s))


@pytest.mark.parametrize(
    ("time_s", "expected"),
    [
        (0, False),
        (MIN_PLAUSIBLE_TIME_S - 1, False),
        (MIN_PLAUSIBLE_TIME_S, True),
        (MAX_PLAUSIBLE_TIME_S - 1, True),
        (MAX_PLAUSIBLE_TIME_S, False),
    ],
)
def test_plausible_time_range(time_s, expected):
    assert is_plausible_time(time_s) is expected


@pytest.mark.parametrize(
    ("system_s", "plc_s", "is_synchronized", "expected_source"),
    [
        (TRUE_S, TRUE_S + 500, True, "network"),
        (100, TRUE_S, False, "plc"),
        (RESUMED_S, TRUE_S, False, "plc"),
        (TRUE_S, None, False, "system"),
        (100, None, False, "none"),
        (100, None, True, "none"),
        (RESUMED_S, None, False, "none"),
        (100, SHUTDOWN_S - 30 * DAY_S, False, "none"),
        (100, 946_684_800, False, "none"),
    ],
)
def test_boot_trusts_only_clock_that_ran_during_downtime(system_s, plc_s, is_synchronized, expected_source):
    boot = update_boot(system_s, plc_s, is_synchronized)
    assert boot.source == expected_source
    assert boot.now_s == (RESUMED_S if expected_source == "none" else TRUE_S)


def test_first_boot_trusts_plausible_system_clock():
    assert update_boot(TRUE_S, None, earlier_boots=[]).source == "system"


@pytest.mark.parametrize(
    ("initial_source", "stepped_to_s", "expected_source", "expected_now_s"),
    [
        ("none", TRUE_S + 900, "set", TRUE_S + 900),
        ("plc", TRUE_S + 900, "set", TRUE_S + 900),
        ("plc", RESUMED_S, "plc", TRUE_S),
        ("plc", 5000, "plc", TRUE_S),
        ("network", TRUE_S + 900, "network", TRUE_S),
    ],
)
def test_clock_step_applies_unless_source_is_more_trusted(
    initial_source, stepped_to_s, expected_source, expected_now_s
):
    initial_boot = replace(update_boot(100, TRUE_S), source=initial_source)
    boot = update_boot(stepped_to_s, None, boot=initial_boot)
    assert boot.source == expected_source
    assert boot.now_s == expected_now_s


def make_dated_boot(epoch_s):
    return Boot(f"dated-{epoch_s}", uptime_s=1000, system_epoch_s=0, source="network", epoch_s=epoch_s)


UNDATED_A = Boot("a", uptime_s=2000, system_epoch_s=0)
UNDATED_B = Boot("b", uptime_s=3000, system_epoch_s=0)


@pytest.mark.parametrize(
    ("boots", "expected"),
    [
        pytest.param([], {}, id="no boots"),
        pytest.param([UNDATED_A, make_dated_boot(10_000)], {}, id="no earlier dated boot"),
        pytest.param([make_dated_boot(0), UNDATED_A], {}, id="no later dated boot"),
        pytest.param([make_dated_boot(0), UNDATED_A, make_dated_boot(10_000)], {"a": (1000, 8000)}, id="one"),
        pytest.param(
            [make_dated_boot(0), UNDATED_A, UNDATED_B, make_dated_boot(10_000)],
            {"a": (1000, 5000), "b": (3000, 7000)},
            id="two share the downtime",
        ),
        pytest.param(
            [make_dated_boot(0), UNDATED_A, make_dated_boot(4000), UNDATED_B, make_dated_boot(10_000)],
            {"a": (1000, 2000), "b": (5000, 7000)},
            id="separate gaps",
        ),
        pytest.param(
            [make_dated_boot(0), UNDATED_A, make_dated_boot(2401)],
            {"a": (1000, 1000)},
            id="overlap within drift",
        ),
        pytest.param([make_dated_boot(0), UNDATED_A, make_dated_boot(2400)], {}, id="overlap beyond drift"),
    ],
)
def test_epoch_bounds(boots, expected):
    assert compute_epoch_bounds(boots) == expected
