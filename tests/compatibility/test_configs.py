"""The configs of 0.1.0, and the signature of the PLC program that was loaded for each."""

import re
import shutil

import pytest
import tomlkit

from compatibility.release import FIXTURES, assert_contains, read_json, run_trapd
from trapd.config.loader import load_any_config, load_config, write_config

PATH_KEYS = {"state_dir", "folder", "ca_file", "cert_file", "key_file", "password_file"}


@pytest.mark.parametrize("name", ["station_init", "station_full", "office_init", "office_full"])
def test_config_round_trip_keeps_every_key(tmp_path, name):
    path = shutil.copyfile(FIXTURES / f"configs/{name}.toml", tmp_path / "release.toml")
    expected = tomlkit.parse(path.read_bytes()).unwrap()
    # Loading resolves relative paths against the config's directory.
    for table in expected.values():
        table.update({key: str(tmp_path / table[key]) for key in PATH_KEYS if table.get(key)})
    write_config(tmp_path / "current.toml", load_any_config(path), "Round trip")
    assert_contains(tomlkit.parse((tmp_path / "current.toml").read_bytes()).unwrap(), expected)


@pytest.mark.parametrize(("name", "stop_count"), [("station_init", 64), ("station_full", 25)])
def test_config_plans_same_stop_count(name, stop_count):
    assert len(load_config(FIXTURES / f"configs/{name}.toml").build_sweep_plan().stops) == stop_count


@pytest.mark.parametrize(("name", "expected"), read_json(FIXTURES / "plc_signatures.json").items())
def test_plc_signature_is_unchanged(name, expected):
    """The daemon rejects a PLC whose program has a different signature."""
    program = run_trapd("rig", "program", "--config", FIXTURES / "configs" / name)
    assert re.findall(rf"^MOV +K(\d+) {expected['register']}\b", program, re.MULTILINE) == [
        str(expected["signature"])
    ]
