"""`trapd fleet set` and `trapd fleet key`, and the signing of states across restarts and restores."""

import json
import stat
import zipfile
from datetime import datetime, timedelta, timezone

import pytest
import tomlkit

from support.fleet import invoke_trapd
from support.office import build_office_config, make_health_payload
from trapd.config.loader import write_config
from trapd.errors import TrapdError
from trapd.mqtt.connection import ReceivedMessage
from trapd.office.db import open_database
from trapd.office.diagnostics import check_fleet
from trapd.office.fleet.keys import KEY_FILE, load_public_key
from trapd.office.fleet.model_store import ModelStore


def write_office_config(directory):
    path = directory / "office.toml"
    write_config(path, build_office_config(directory / "office"), "test")
    return path


@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        ("thresholds.brown=7", {"thresholds": {"planthopper": 100, "brown": 7}}),
        ("alerts.thresholds.brown\uff1d\uff17", {"thresholds": {"planthopper": 100, "brown": 7}}),
        ("thresholds={planthopper = 5}", {"thresholds": {"planthopper": 5}}),
        ("windows=19:00 to 23:00, 02:00 to 04:00", {"windows": ["19:00 to 23:00", "02:00 to 04:00"]}),
        ('schedule.windows=["19:00 to 23:00"]', {"windows": ["19:00 to 23:00"]}),
        ("season=06-01 to 10-31", {"season": "06-01 to 10-31"}),
        ("surge_factor = 2.5", {"surge_factor": 2.5}),
    ],
)
def test_set_signs_settings_for_matching_stations(fleet, argument, expected):
    fleet.add_stations("east-1", "west-1")
    fleet.run("set", "east-*", argument)
    assert fleet.get_station("east-1")["settings_state"] == "pending"
    assert fleet.advance() == ["east-1"]
    assert fleet.states["east-1"].settings == expected
    assert fleet.get_station("east-1")["settings_state"] == "applied"
    assert fleet.advance() == []


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("mqtt.host=example", "cannot set"),
        ("lamp.on_command=x", "cannot set"),
        ("threshold.brown=1", "Did you mean thresholds"),
        ("thresholds.brown=-1", "thresholds"),
        ("thresholds.brown=many", "integer"),
        ("thresholds.brwon=5", "brwon"),
        ("surge_factor=inf", "surge_factor"),
        ("surge_factor=1", "surge_factor"),
        ("season=2027-06-01", "season"),
        ("windows=22:00 to 18:00", "windows"),
        ("windows=sunset to sunrise", "latitude"),
        ("windows=", "0 characters"),
    ],
)
def test_set_rejects_what_a_station_would_and_changes_nothing(fleet, bundle, argument, message):
    ModelStore(fleet.office.config.office.state_dir).import_bundle(bundle.directory, 0)
    fleet.add_stations("a")
    fleet.add_stations("b", model=bundle.id, models=[bundle.id])
    fleet.office.ingest_payloads(make_health_payload("b"))
    with pytest.raises(TrapdError, match=message):
        fleet.run("set", "*", "surge_least=5", argument)
    assert fleet.advance() == []


def test_unset_removes_a_key_or_one_threshold_and_keeps_the_model(fleet, bundle):
    fleet.add_stations("a")
    fleet.run("deploy", bundle.directory)
    fleet.run("set", "a", "surge_least=5", "interval_s=600")
    fleet.advance()
    first = fleet.states["a"]
    fleet.run("set", "a", "--unset", "surge_least", "--unset", "thresholds.brown")
    fleet.advance()
    assert fleet.states["a"].settings == {"interval_s": 600, "thresholds": {"planthopper": 100}}
    assert fleet.states["a"].model == first.model
    assert fleet.states["a"].sequence > first.sequence


def test_set_warns_of_a_season_that_excludes_tonight(fleet):
    fleet.add_stations("a")
    later = datetime.now(timezone.utc) + timedelta(30)
    assert "excludes" in fleet.run("set", "a", f"season={later:%m-%d} to {later:%m-%d}").stderr
    assert "excludes" not in fleet.run("set", "a", "season=01-01 to 12-31").stderr


def test_rejected_settings_are_shown(fleet):
    fleet.add_stations("a")
    fleet.run("set", "a", "thresholds.moth=5")
    fleet.advance()
    fleet.send_report("a", office_settings={}, settings_state="rejected", settings_reason="No moth.")
    status = fleet.get_station("a")
    assert (status["settings_state"], status["settings_reason"]) == ("rejected", "No moth.")
    assert fleet.advance() == []


def test_state_is_sent_again_after_a_restart_and_for_a_new_nonce(fleet):
    fleet.add_stations("a")
    fleet.set_online("a", False)
    fleet.run("set", "a", "surge_least=5")
    assert [fleet.advance(), fleet.advance()] == [["a"], []]
    fleet.restart()
    fleet.set_online("a", True)
    assert [fleet.advance(), fleet.advance()] == [["a"], []]
    fleet.send_report("a", nonce="restored", sequence=0, office_settings={})
    assert fleet.advance() == ["a"]
    assert (fleet.states["a"].nonce, fleet.states["a"].settings) == ("restored", {"surge_least": 5})


@pytest.mark.parametrize("receipt_source", ["none", "other_station", "altered"])
def test_report_cannot_make_the_office_sign_its_settings(fleet, receipt_source):
    fleet.add_stations("a", "b")
    fleet.run("set", "b", "interval_s=1")
    fleet.advance()
    other = fleet.states["b"]
    receipts = {
        "none": "",
        "other_station": other.receipt,
        "altered": other.receipt.replace('"b\\"', '"a\\"'),
    }
    assert len(set(receipts.values())) == len(receipts)
    fleet.restart()
    fleet.send_report(
        "a", sequence=other.sequence, receipt=receipts[receipt_source], office_settings=other.settings
    )
    fleet.sync.store_reports([ReceivedMessage("trapd/a/deployment", b"{", False, 1, 1, 1)], fleet.now_s)
    fleet.run("set", "a", "surge_least=5")
    fleet.advance()
    assert fleet.states["a"].settings == {"surge_least": 5}


def test_restored_office_adopts_a_state_that_its_station_accepts_later(fleet):
    fleet.add_stations("a")
    backup_station = fleet.office.database.fleet.get_station("a")
    fleet.set_online("a", False)
    fleet.run("set", "a", "surge_least=9")
    fleet.advance()
    with fleet.office.database.transaction():
        fleet.office.database.fleet.save_stations([backup_station])
    fleet.restart()
    fleet.store_reports("a")
    state = fleet.states["a"]
    fleet.send_report("a", sequence=state.sequence, receipt=state.receipt, office_settings=state.settings)
    status = fleet.get_station("a")
    assert (status["desired_settings"], status["settings_state"]) == ({"surge_least": 9}, "applied")


def test_deeply_nested_report_cannot_break_other_stations(fleet):
    fleet.add_stations("a", "b")
    for depth in range(190, 202):
        nested = json.loads("[" * depth + "]" * depth)
        fleet.restart()
        fleet.send_report(
            "a", sequence=depth, settings={"windows": nested}, office_settings={"windows": nested}
        )
        fleet.advance()
    fleet.run("set", "b", "surge_least=5")
    assert fleet.advance() == ["b"]


def test_station_that_stopped_reporting_is_not_managed(fleet):
    fleet.add_stations("a", time="2026-07-01T08:00:00+08:00")
    fleet.office.ingest_payloads(make_health_payload("a", time="2026-07-01T00:30:00Z"))
    assert fleet.get_station("a")["state"] == "idle"
    fleet.office.ingest_payloads(make_health_payload("a", time="2026-07-01T10:00:00+08:00"))
    assert (fleet.get_station("a")["state"], fleet.get_station("a")["model"]) == ("unmanaged", "test-model")


def test_restored_office_keeps_later_changes_and_is_accepted(fleet, bundle, tmp_path):
    fleet.add_stations("a", "b", "c")
    fleet.run("set", "a", "surge_least=5")
    fleet.run("deploy", bundle.directory)
    fleet.advance()
    invoke_trapd(fleet.config_path, "backup", tmp_path / "backup.zip", "--key")
    fleet.run("set", "a", "surge_least=9")
    fleet.run("rollback", "a")
    # The old office's clock was ahead.
    fleet.advance(10**6)
    fleet.now_s -= 10**6
    accepted_sequence = fleet.reports["a"]["sequence"]

    fleet.config_path = write_office_config(tmp_path / "restored")
    state_dir = tmp_path / "restored/office"
    invoke_trapd(fleet.config_path, "restore", tmp_path / "backup.zip")
    assert stat.S_IMODE((state_dir / KEY_FILE).stat().st_mode) == 0o600
    assert ModelStore(state_dir).find_bundle(bundle.id).id == bundle.id
    fleet.run("set", "a", "interval_s=600")
    with open_database(state_dir) as fleet.office.database:
        fleet.office.config = build_office_config(state_dir)
        fleet.restart()
        fleet.store_reports("a", "b", "c")
        assert fleet.advance(3000) == ["a"]
    state = fleet.states["a"]
    assert (state.settings, state.model) == ({"surge_least": 9, "interval_s": 600}, None)
    assert state.sequence > accepted_sequence


def test_key_is_created_once_and_only_its_public_half_is_printed(tmp_path):
    config_path = write_office_config(tmp_path)
    first = invoke_trapd(config_path, "fleet", "key")
    key_path = tmp_path / "office" / KEY_FILE
    assert stat.S_IMODE(key_path.stat().st_mode) == 0o600
    assert tomlkit.parse(first.stdout) == {"fleet": {"public_key": load_public_key(key_path.parent)}}
    assert key_path.read_text().splitlines()[1] not in first.output
    assert invoke_trapd(config_path, "fleet", "key").stdout == first.stdout
    with pytest.raises(TrapdError, match="exists"):
        invoke_trapd(config_path, "fleet", "key", "--new")


def test_backup_omits_key_and_its_loss_is_reported(fleet, tmp_path):
    fleet.add_stations("a")
    invoke_trapd(fleet.config_path, "backup", tmp_path / "backup.zip")
    with zipfile.ZipFile(tmp_path / "backup.zip") as archive:
        assert sorted(archive.namelist()) == ["office.sqlite", "office.toml"]
    config_path = write_office_config(tmp_path / "restored")
    assert KEY_FILE in invoke_trapd(config_path, "restore", tmp_path / "backup.zip").stdout
    for arguments in (["key"], ["set", "a", "surge_least=5"]):
        with pytest.raises(TrapdError, match=KEY_FILE):
            invoke_trapd(config_path, "fleet", *arguments)
    with pytest.raises(TrapdError, match=KEY_FILE):
        check_fleet(build_office_config(tmp_path / "restored/office"))
    assert fleet.public_key not in invoke_trapd(config_path, "fleet", "key", "--new").stdout


def test_restore_never_discards_another_key(fleet, tmp_path):
    invoke_trapd(fleet.config_path, "backup", tmp_path / "backup.zip", "--key")
    config_path = write_office_config(tmp_path / "other")
    invoke_trapd(config_path, "fleet", "key")
    state_dir = tmp_path / "other/office"
    other_key = load_public_key(state_dir)
    with pytest.raises(TrapdError, match="--replace"):
        invoke_trapd(config_path, "restore", tmp_path / "backup.zip")
    invoke_trapd(config_path, "restore", tmp_path / "backup.zip", "--replace")
    assert load_public_key(state_dir) == fleet.public_key
    assert load_public_key(state_dir / "replaced-1") == other_key


def test_exposed_or_corrupt_key_fails_doctor_and_not_the_collector(fleet):
    key_path = fleet.office.config.office.state_dir / KEY_FILE
    key_path.chmod(0o644)
    with pytest.raises(TrapdError, match="chmod 600"):
        check_fleet(fleet.office.config)
    key_path.write_text("secret")
    with pytest.raises(TrapdError, match="PEM") as error:
        check_fleet(fleet.office.config)
    assert "secret" not in str(error.value)
    assert fleet.advance() == []
