"""A year that is set wrong, and repaired after a restart."""

from dataclasses import replace
from datetime import timedelta

import pytest

from support.office import open_office_harness
from support.station_harness import (
    FIRST_NOON,
    StationHarness,
    get_timestamp,
    make_random_insects,
    make_run,
    make_sweep,
    query_rows,
)
from trapd.core.clock import SECONDS_PER_DAY, Boot
from trapd.core.records import Tick
from trapd.station.db import nights, state

# From July 2027: the next February has a leap day.
AHEAD_DAYS = 366
BEHIND_DAYS = -365
INSECT_COUNT = 6


def record_boot(station, night_indices, source, error_days=0):
    """Restart, and record complete nights with a clock that is `error_days` ahead."""
    station.restart()
    error_s = error_days * SECONDS_PER_DAY
    true_epoch_s = get_timestamp(night_indices[0], 17)
    epoch_s = true_epoch_s + error_s
    for night_index in night_indices:
        for hour in (18, 20, 22, 22.2):
            uptime_s = get_timestamp(night_index, hour) - true_epoch_s
            boot = Boot(f"boot {night_indices[0]}", uptime_s, epoch_s, source, epoch_s)
            station.health.record_tick(Tick(boot, hour > 22, None, 50))
            if hour <= 22:
                run = replace(
                    make_run(night_index, hour),
                    boot_id=boot.id,
                    started_uptime_s=uptime_s,
                    started_s=boot.now_s,
                    clock_source=source,
                    lamp_s=7200,
                )
                insects = make_random_insects(INSECT_COUNT, seed=night_index) if hour > 18 else []
                station.writer.write_event(make_sweep(run, insects))


def get_night_date(night_index):
    return (FIRST_NOON + timedelta(days=night_index)).date()


@pytest.fixture
def station(tmp_path):
    return StationHarness(tmp_path, sweep={"interval_s": 7200})


def load_nights(station):
    with station.database.connect() as connection:
        messages = nights.list_night_messages(connection)
    return [(message.night, message.status, message.groups["planthopper"]) for message in messages]


@pytest.mark.parametrize(
    "boots",
    [
        pytest.param([("network", 0), ("set", AHEAD_DAYS), ("network", 0)], id="ahead"),
        pytest.param([("network", 0), ("set", BEHIND_DAYS), ("network", 0)], id="behind"),
        pytest.param([("plc", 0), ("set", AHEAD_DAYS), ("set", 0)], id="ahead, offline"),
        pytest.param([("plc", 0), ("set", BEHIND_DAYS), ("set", 0)], id="behind, offline"),
        pytest.param([("network", 0), ("network", AHEAD_DAYS), ("network", 0)], id="wrong time server"),
        pytest.param([("set", AHEAD_DAYS), ("plc", AHEAD_DAYS), ("set", 0)], id="ahead from the start"),
        pytest.param(
            [("set", BEHIND_DAYS), ("plc", BEHIND_DAYS), ("network", 0)], id="behind from the start"
        ),
        pytest.param([("network", 0), ("set", 3653), ("network", 0)], id="ten years ahead"),
    ],
)
def test_repair_moves_sweeps_to_true_nights(station, boots):
    for night_index, (source, error_days) in enumerate(boots):
        record_boot(station, [night_index], source, error_days)
    expected = [(get_night_date(index), "complete", INSECT_COUNT) for index in range(3)]
    assert load_nights(station) == expected
    for index in range(3):
        published = station.get_night_message(index)
        assert (published["status"], published["groups"]["planthopper"]) == ("complete", INSECT_COUNT)
    assert station.publisher.retained[-1]["latest_night"]["night"] == get_night_date(2).isoformat()
    assert "missed" not in {message["status"] for message in station.list_messages("night")}


def test_real_downtime_around_wrong_year_is_reported_as_missed(station):
    record_boot(station, [0], "network")
    record_boot(station, [2], "set", AHEAD_DAYS)
    record_boot(station, [4], "network")
    assert [status for _, status, _ in load_nights(station)] == ["complete", "missed"] * 2 + ["complete"]


def test_sweeps_with_unknown_date_are_kept_undated(station):
    record_boot(station, [0], "set", 500)
    record_boot(station, [1], "network")
    assert [(night, status) for night, status, _ in load_nights(station)] == [(get_night_date(1), "complete")]
    assert query_rows(station.state_dir, "SELECT count(*) FROM sweeps WHERE night LIKE '~%'") == [(3,)]


def test_wrong_year_and_day_leave_only_real_nights(station):
    for night_index, (source, error_days) in enumerate([("network", 0), ("set", 400), ("network", 0)]):
        record_boot(station, [night_index], source, error_days)
    assert [night for night, _, _ in load_nights(station)] == [get_night_date(index) for index in range(3)]
    assert query_rows(station.state_dir, "SELECT count(*) FROM sweeps") == [(9,)]


def test_year_behind_without_time_server_leaves_no_missed_nights(station):
    record_boot(station, [0], "set", BEHIND_DAYS)
    record_boot(station, [1], "set")
    assert [status for _, status, _ in load_nights(station)] == ["complete"] * 2


def test_sweeps_dated_in_previous_season_leave_it_unchanged_after_repair(tmp_path):
    station = StationHarness(tmp_path, sweep={"interval_s": 7200}, schedule={"season": "06-30 to 07-02"})
    record_boot(station, [0], "network")
    record_boot(station, [AHEAD_DAYS - 1], "network")
    expected = load_nights(station)
    record_boot(station, [AHEAD_DAYS], "set", -AHEAD_DAYS)
    record_boot(station, [AHEAD_DAYS + 1], "network")
    new_nights = [(get_night_date(AHEAD_DAYS + index), "complete", INSECT_COUNT) for index in range(2)]
    assert load_nights(station) == expected + new_nights


@pytest.mark.parametrize("error_days", [AHEAD_DAYS, BEHIND_DAYS])
def test_moved_night_repeats_no_pest_alert(tmp_path, error_days):
    station = StationHarness(tmp_path, sweep={"interval_s": 7200}, alerts={"thresholds": {"planthopper": 2}})
    record_boot(station, [0], "set", error_days)
    record_boot(station, [1], "network")
    assert station.list_alert_states().count(("above_threshold", "raised")) == 2
    assert ("above_threshold", "cleared") not in station.list_alert_states()


@pytest.mark.parametrize("error_days", [AHEAD_DAYS, BEHIND_DAYS])
def test_office_keeps_only_true_nights(station, tmp_path_factory, error_days):
    with open_office_harness(tmp_path_factory.mktemp("office")) as office:
        for night_index, clock in enumerate([("network", 0), ("set", error_days), ("network", 0)]):
            record_boot(station, [night_index], *clock)
            now_s = get_timestamp(night_index, 23)
            office.ingest_payloads(*station.list_messages("night"), now_s=now_s)
            with station.database.transaction() as connection:
                connection.execute("DELETE FROM outbox")
            health = station.health.report_health(now_s + clock[1] * SECONDS_PER_DAY)
            office.reconcile_station(health.to_dict(), now_s)
        rows = office.run_query("SELECT night FROM nights ORDER BY night")
    assert rows == [(get_night_date(index).isoformat(),) for index in range(3)]


def test_pause_from_wrong_year_ends_at_repair(station):
    record_boot(station, [0], "set", AHEAD_DAYS)
    with station.database.transaction() as connection:
        state.save_paused_until_s(connection, get_timestamp(AHEAD_DAYS + 1, 12))
    record_boot(station, [1], "network")
    assert station.publisher.retained[-1]["paused_until"] is None
