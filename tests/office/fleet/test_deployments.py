"""`trapd fleet deploy` and `trapd fleet rollback`, and the stages that the collector advances."""

import json
import shutil
from datetime import datetime, timedelta, timezone

import pytest

from support.fleet import OLD_MODEL_ID, write_bundle
from support.office import make_health_payload, make_night_payload
from trapd.core.alerts import COUNTY_ID
from trapd.core.canary import CountChange, compute_canary_count, find_count_jump
from trapd.errors import TrapdError
from trapd.office.fleet.model_store import ModelStore
from trapd.office.fleet.night_evidence import NIGHT_TIMEOUT_S
from trapd.office.fleet.stages import STALL_TIMEOUT_S
from trapd.office.fleet.status import OFFLINE_TIMEOUT_S, PROGRESS_TIMEOUT_S

STATION_IDS = ("a", "b", "c", "d", "e")


@pytest.fixture
def deployed(fleet, bundle):
    """Five stations, of which "a" is the canary and has its desired state."""
    fleet.add_stations(*STATION_IDS)
    fleet.run("deploy", bundle.directory)
    fleet.advance()
    assert fleet.get_target_ids() == {"a": bundle.id}
    return fleet


def list_open_alerts(fleet):
    return fleet.office.database.list_open_alerts(COUNTY_ID, "deploy_stopped")


def add_night(fleet, station_id, days_from_today, count, model_id=OLD_MODEL_ID):
    night = datetime.now(timezone.utc).date() + timedelta(days_from_today)
    fleet.office.ingest_payloads(make_night_payload(station_id, str(night), count) | {"model": model_id})


@pytest.mark.parametrize(("station_count", "expected"), [(1, 1), (3, 1), (6, 2), (12, 3), (1000, 3)])
def test_canary_count_is_at_most_a_third(station_count, expected):
    assert compute_canary_count(station_count, max_count=3) == expected


@pytest.mark.parametrize(
    ("pairs", "expected"),
    [
        ([(0, 141)], (0, 141)),
        ([(90, 30)], (90, 30)),
        ([(100, 150)], None),
        ([(1, 9)], None),
        ([(1, 6), (2, 7), (0, 5)], (3, 18)),
        ([(1000, 1000), (5, 40)], (5, 40)),
    ],
)
def test_count_jump_is_found_at_one_station_or_in_the_sum(pairs, expected):
    changes = [CountChange(str(index), "moth", *pair) for index, pair in enumerate(pairs)]
    jump = find_count_jump([*changes, CountChange("0", "planthopper", 5000, 5000)], max_ratio=1.5)
    assert (jump and (jump.before, jump.after)) == expected


def test_deployment_is_released_after_its_canary_across_a_restart(deployed, bundle):
    deployed.report_progress("a", "downloading", received_bytes=1, total_bytes=2)
    deployed.advance()
    assert deployed.get_deployment()["states"] == {"downloading": 1, "waiting": 4}
    deployed.restart()
    deployed.install_model("a", before=40, after=52)
    deployed.advance()
    assert deployed.get_target_ids() == dict.fromkeys(STATION_IDS, bundle.id)
    assert deployed.get_deployment()["stage"] == "released"
    assert deployed.office.database.fleet.list_referenced_model_ids() == {bundle.id}


def test_rejection_stops_deployment_and_withdraws_it_from_unfinished_canaries(fleet, bundle):
    fleet.add_stations(*STATION_IDS)
    fleet.run("deploy", bundle.directory, "--canary", "b,c")
    fleet.advance()
    fleet.report_progress("b", "rejected", code="wrong_labels", reason="It is worse.\x1b[2J".ljust(1000, "{"))
    fleet.advance()
    assert fleet.get_target_ids() == {"b": bundle.id}
    assert (fleet.get_deployment()["stage"], fleet.get_deployment()["stop_code"]) == ("stopped", "rejected")
    fleet.advance(PROGRESS_TIMEOUT_S * 2)
    assert len(list_open_alerts(fleet)) == 1
    output = fleet.run("status").stdout
    assert "It is worse." in output
    assert "\x1b" not in output + fleet.get_deployment()["stop_reason"]


def test_count_jump_stops_deployment_until_it_is_continued(deployed, bundle):
    deployed.install_model("a", before=12, after=90)
    deployed.advance()
    assert deployed.get_deployment()["stop_code"] == "count_jump"
    assert deployed.get_target_ids() == {"a": bundle.id}
    deployed.run("deploy", "--continue")
    deployed.advance()
    assert deployed.get_target_ids() == dict.fromkeys(STATION_IDS, bundle.id)
    assert list_open_alerts(deployed) == []
    with pytest.raises(TrapdError, match="No deployment"):
        deployed.run("deploy", "--continue")


@pytest.mark.parametrize(
    ("is_recommended", "confirmed_groups", "stage"),
    [(True, ["planthopper"], "released"), (True, ["moth"], "stopped"), (None, ["planthopper"], "stopped")],
)
def test_count_jump_passes_if_office_and_reviews_confirm_it(
    fleet, bundle, is_recommended, confirmed_groups, stage
):
    store = ModelStore(fleet.office.config.office.state_dir)
    store.save_record(
        store.import_bundle(bundle.directory, 0).model_copy(update={"is_recommended": is_recommended})
    )
    fleet.add_stations("a", "b")
    fleet.run("deploy", bundle.id)
    fleet.advance()
    fleet.install_model("a", before=8, after=90, confirmed_groups=confirmed_groups)
    fleet.advance()
    assert fleet.get_deployment()["stage"] == stage


def test_canaries_are_online_managed_stations_with_the_most_pests(fleet, bundle):
    fleet.add_stations("quiet", "busy", "offline")
    fleet.add_stations("foreign", public_key="ed25519:other")
    fleet.office.ingest_payloads(make_health_payload("old"))
    for station_id, count in {"quiet": 1, "busy": 50, "offline": 99, "foreign": 99, "old": 99}.items():
        add_night(fleet, station_id, -1, count)
    fleet.set_online("offline", False)
    fleet.run("deploy", bundle.directory)
    assert fleet.advance() == ["busy"]
    fleet.install_model("busy")
    assert sorted(fleet.advance()) == ["offline", "quiet"]
    assert fleet.get_deployment()["states"] == {"installed": 1, "pending": 2, "wrong_key": 1, "unmanaged": 1}
    assert fleet.get_station("old")["model"] == "test-model"

    fleet.add_stations("old")
    assert fleet.advance() == ["old"]
    assert fleet.get_target_ids()["old"] == bundle.id


@pytest.mark.parametrize(("is_online", "timeout_s"), [(False, OFFLINE_TIMEOUT_S), (True, PROGRESS_TIMEOUT_S)])
def test_stalled_canary_is_replaced_after_its_timeout(deployed, is_online, timeout_s):
    deployed.set_online("a", is_online)
    assert deployed.advance(timeout_s - 10) == []
    assert deployed.advance(20) == ["b"]
    deployed.install_model("b")
    deployed.advance()
    assert deployed.get_deployment()["stage"] == "released"


def test_model_that_takes_its_canaries_offline_is_stopped(deployed):
    for station_id in "abc":
        assert station_id in deployed.get_target_ids()
        deployed.set_online(station_id, False)
        deployed.advance(OFFLINE_TIMEOUT_S + 1)
    assert deployed.get_deployment()["stop_code"] == "unresponsive"
    assert deployed.get_target_ids() == {}


def test_deployment_waits_for_first_station_to_come_online(fleet, bundle):
    fleet.add_stations("a", "b")
    for station_id in "ab":
        fleet.set_online(station_id, False)
    fleet.run("deploy", bundle.directory)
    assert fleet.advance() == []
    fleet.set_online("b", True)
    assert fleet.advance() == ["b"]


@pytest.mark.parametrize(
    ("canary_count", "control_count", "stage"),
    [
        (25, 20, "released"),
        (400, 20, "stopped"),
        (400, 350, "released"),
        (20, 350, "stopped"),
        (0, 20, "stopped"),
    ],
)
def test_canary_without_frames_is_judged_by_its_night_against_the_others(
    fleet, bundle, canary_count, control_count, stage
):
    fleet.add_stations("a", "b", "c")
    for station_id in "abc":
        add_night(fleet, station_id, -1, 20)
    fleet.run("deploy", bundle.directory)
    fleet.advance()
    fleet.install_model("a", before=None)
    fleet.advance()
    assert fleet.get_deployment()["stage"] == "canary"
    add_night(fleet, "b", 1, control_count)
    add_night(fleet, "a", 1, canary_count, bundle.id)
    fleet.advance()
    assert fleet.get_deployment()["stage"] == stage


def test_canary_with_no_frames_and_no_nights_does_not_block_deployment(deployed):
    deployed.install_model("a", before=None)
    deployed.advance()
    assert deployed.get_deployment()["stage"] == "released"


def test_canary_whose_nights_end_with_the_new_model_stops_deployment(deployed):
    add_night(deployed, "a", -1, 20)
    deployed.install_model("a", before=None)
    deployed.advance(NIGHT_TIMEOUT_S + 1)
    assert deployed.get_deployment()["stop_code"] == "no_night"


@pytest.mark.parametrize(("reason", "timeout_s"), [("No space.", PROGRESS_TIMEOUT_S), ("", STALL_TIMEOUT_S)])
def test_stalled_canary_with_no_replacement_stops_deployment(fleet, bundle, reason, timeout_s):
    fleet.add_stations("a")
    fleet.run("deploy", bundle.directory)
    fleet.advance()
    fleet.report_progress("a", "downloading", reason=reason)
    fleet.advance(timeout_s - 10)
    assert fleet.get_deployment()["stage"] == "canary"
    fleet.advance(20)
    assert fleet.get_deployment()["stop_code"] == "unresponsive"


def test_deployment_is_not_released_when_no_station_is_managed(deployed):
    for station_id in STATION_IDS:
        deployed.send_report(station_id, public_key="ed25519:other")
    deployed.advance()
    assert deployed.get_deployment()["stage"] == "canary"


def test_rollback_after_cancel_leaves_the_earlier_deployment_in_place(deployed, bundle, tmp_path):
    deployed.install_model("a")
    deployed.advance()
    deployed.install_model("b")
    deployed.run("deploy", write_bundle(tmp_path / "newer").directory, "--stations", "a,b")
    deployed.advance()
    deployed.install_model("a", before=0, after=141)
    deployed.run("deploy", "--cancel")
    assert deployed.get_deployment()["states"] == {"installed": 1, "idle": 1}
    deployed.run("rollback", "a,b")
    deployed.advance()
    assert [deployed.get_target_ids()[station_id] for station_id in "ab"] == [bundle.id] * 2


@pytest.mark.parametrize("is_adapted", [True, False], ids=["adapted", "rolled-back"])
def test_rollback_undoes_deployment_after_a_change_at_the_station(deployed, bundle, is_adapted):
    deployed.install_model("a")
    newer_ids = ["adapted-00000000", bundle.id] if is_adapted else []
    deployed.send_report("a", models=[*newer_ids, OLD_MODEL_ID, "first-00000000"])
    deployed.run("rollback", "a")
    deployed.advance()
    assert deployed.get_target_ids() == {"a": OLD_MODEL_ID}


def test_rollback_of_all_after_a_stop_changes_only_the_canary(deployed):
    deployed.install_model("a", before=0, after=141)
    deployed.advance()
    for _ in range(2):
        deployed.run("rollback", "*")
        deployed.advance()
        assert deployed.get_target_ids() == {"a": OLD_MODEL_ID}
        assert deployed.states["a"].model.is_rollback
    assert list_open_alerts(deployed) == []


def test_second_rollback_goes_back_further_once_the_first_is_done(deployed):
    deployed.install_model("a")
    for expected_id in (OLD_MODEL_ID, "first-00000000"):
        deployed.run("rollback", "a")
        deployed.advance()
        assert deployed.get_target_ids() == {"a": expected_id}
        deployed.install_model("a")


def test_rollback_of_canary_cancels_its_deployment(deployed):
    deployed.run("rollback", "a")
    deployed.advance(PROGRESS_TIMEOUT_S * 2)
    assert deployed.get_target_ids() == {"a": OLD_MODEL_ID}
    assert deployed.get_deployment()["stage"] == "canceled"


def test_rollback_after_release_takes_only_matching_stations(deployed, bundle):
    deployed.install_model("a")
    deployed.advance()
    deployed.install_model("b")
    deployed.set_online("c", False)
    deployed.run("rollback", "[bc]")
    deployed.advance()
    assert deployed.get_target_ids() == dict.fromkeys(STATION_IDS, bundle.id) | dict.fromkeys(
        "bc", OLD_MODEL_ID
    )
    deployed.run("rollback", "a", "--to", "first-00000000")
    deployed.advance()
    assert deployed.get_target_ids()["a"] == "first-00000000"
    with pytest.raises(TrapdError, match="unknown"):
        deployed.run("rollback", "*", "--to", "unknown")


def test_rollback_to_unknown_model_leaves_other_stations_deployment(deployed, bundle):
    deployed.install_model("a")
    deployed.advance()
    deployed.send_report("a", models=[bundle.id, "only-here"])
    deployed.run("rollback", "*", "--to", "only-here")
    deployed.advance()
    assert deployed.get_target_ids() == dict.fromkeys(STATION_IDS, bundle.id) | {"a": "only-here"}


def test_cancel_withdraws_model_from_stations_that_lack_it(deployed, bundle):
    deployed.install_model("a")
    deployed.advance()
    deployed.run("deploy", "--cancel")
    deployed.advance()
    assert deployed.get_target_ids() == {"a": bundle.id}


def test_new_deployment_from_zip_file_withdraws_an_unreleased_one(fleet, bundle, tmp_path):
    fleet.add_stations(*STATION_IDS)
    fleet.run("deploy", bundle.directory, "--canary", "e")
    fleet.advance()
    newer = write_bundle(tmp_path / "新模型")
    zip_path = shutil.make_archive(tmp_path / "newer", "zip", tmp_path, "新模型")
    (deployment,) = json.loads(fleet.run("deploy", zip_path, "--json").stdout)["deployments"]
    fleet.advance()
    assert (deployment["model"], deployment["canaries"]) == (newer.id, ["a"])
    assert fleet.get_target_ids() == {"a": newer.id}


@pytest.mark.parametrize(
    "arguments",
    [
        ("status", "a", "x*"),
        ("rollback", "x*"),
        ("set", "x*", "surge_least=5"),
        ("deploy", "starter", "--stations", "x*"),
    ],
)
def test_pattern_that_matches_nothing_is_an_error(fleet, arguments):
    fleet.add_stations("a")
    with pytest.raises(TrapdError, match=r"'x\*'"):
        fleet.run(*arguments)
    assert fleet.advance() == []


def test_deploy_with_no_managed_station_is_an_error(fleet, bundle):
    fleet.office.ingest_payloads(make_health_payload("old"))
    with pytest.raises(TrapdError, match="public_key"):
        fleet.run("deploy", bundle.directory)
