import signal
import sqlite3
import subprocess
import sys
import zipfile
from contextlib import closing
from pathlib import Path

import pytest

from support.archives import add_oversized_member
from support.station_harness import (
    StationHarness,
    build_scripted_config,
    make_insects,
    overwrite_bytes,
    query_rows,
    read_observation_tables,
)
from support.stations import run_trapd
from trapd.config.loader import write_config
from trapd.errors import TrapdError
from trapd.station.backup import ARCHIVE_FORMAT, restore_backup, write_backup
from trapd.station.db import state
from trapd.station.db.database import DATABASE_FILE, Database
from trapd.utils.backup_archive import read_archived_config


@pytest.fixture
def station(tmp_path):
    """A station with one night and one image. Its config file has a relative `state_dir`."""
    state_dir = tmp_path / "old board/state"
    state_dir.mkdir(parents=True)
    harness = StationHarness(state_dir)
    harness.record_night(0, make_insects(5))
    harness.image_store.save_frame(0, b"image")
    write_config(state_dir.with_name("trapd.toml"), build_scripted_config(Path("state")), "test")
    return harness


@pytest.fixture
def backup_path(tmp_path, station):
    path = tmp_path / "backup.zip"
    write_backup(path, station.config, station.state_dir.with_name("trapd.toml"), include_images=False)
    return path


def test_station_restored_on_new_board_continues_counting(tmp_path, station):
    path = tmp_path / "备份.zip"
    new_directory = tmp_path / "new board"
    new_directory.mkdir()
    run_trapd("backup", path, "--pictures", cwd=station.state_dir.parent, check=True)
    result = run_trapd("restore", path, cwd=new_directory, check=True)

    state_dir = new_directory / "state"
    assert "9 sweeps" in result.stdout
    assert path.stat().st_mode & 0o77 == 0
    assert read_observation_tables(state_dir) == read_observation_tables(station.state_dir)
    assert next(state_dir.glob("pictures/00000001/0-*.jpg")).read_bytes() == b"image"

    restored = StationHarness(state_dir)
    night = restored.record_night(1, make_insects(7))
    assert night["counts"]["brown"] == 2
    assert night["revision"] > 1000
    assert restored.list_alert_states() == [("first_arrival", "raised")]


def test_restored_station_backs_up_at_first_tick(tmp_path, station, backup_path):
    state_dir = tmp_path / "restored"
    restore_backup(backup_path, build_scripted_config(state_dir), replace=False)
    StationHarness(state_dir).record_tick(0, 23)
    overwrite_bytes(state_dir / DATABASE_FILE)
    StationHarness(state_dir)
    assert read_observation_tables(state_dir) == read_observation_tables(station.state_dir)


def test_backup_command_does_not_overwrite_file(station, backup_path):
    backup_path.write_bytes(b"original")
    result = run_trapd("backup", backup_path, cwd=station.state_dir.parent)
    assert result.returncode == 1
    assert backup_path.read_bytes() == b"original"


def test_restore_requires_replace_and_keeps_existing_state(station, backup_path):
    station.record_night(1, [])
    with pytest.raises(TrapdError, match="--replace"):
        restore_backup(backup_path, station.config, replace=False)
    run_trapd("restore", backup_path, "--replace", cwd=station.state_dir.parent, check=True)
    assert query_rows(station.state_dir, "SELECT count(*) FROM sweeps") == [(9,)]
    assert query_rows(station.state_dir / "replaced-1", "SELECT count(*) FROM sweeps") == [(18,)]


@pytest.mark.parametrize("defect", ["truncated", "corrupt", "unrelated zip"])
def test_invalid_backup_changes_nothing(station, backup_path, defect):
    expected_tables = read_observation_tables(station.state_dir)
    content = backup_path.read_bytes()
    if defect == "truncated":
        backup_path.write_bytes(content[:2000])
    elif defect == "corrupt":
        backup_path.write_bytes(content[:500] + bytes(50) + content[550:])
    else:
        zipfile.ZipFile(backup_path, "w").close()
    with pytest.raises(TrapdError, match="`trapd backup`"):
        restore_backup(backup_path, station.config, replace=True)
    assert read_observation_tables(station.state_dir) == expected_tables


def test_each_restore_has_own_identity(tmp_path, station, backup_path):
    identities = []
    for state_dir in (station.state_dir, tmp_path / "first", tmp_path / "second"):
        if not state_dir.exists():
            restore_backup(backup_path, build_scripted_config(state_dir), replace=False)
        with Database(state_dir).read_snapshot() as connection:
            identities.append(state.load_database_identity(connection))
    original, *restored = identities
    assert len({identity.id for identity in identities}) == 3
    assert {(identity.origin, identity.parent_id) for identity in restored} == {("restored", original.id)}


def test_backup_of_database_with_changed_value_is_refused(tmp_path, station):
    with closing(sqlite3.connect(station.database.path)) as connection, connection:
        connection.execute("UPDATE insects SET label = 'white_backed'")
    (tmp_path / "empty.toml").touch()
    with pytest.raises(TrapdError, match="checksum"):
        write_backup(tmp_path / "out/b.zip", station.config, tmp_path / "empty.toml", include_images=False)
    assert not list((tmp_path / "out").iterdir())


def test_backup_omits_camera_password_and_restore_names_its_key(tmp_path, station):
    config_path = station.state_dir.with_name("trapd.toml")
    camera = {"kind": "stream", "source": "rtsp://admin:hunter2@127.0.0.1/1"}
    config = build_scripted_config(Path("state"), camera=camera)
    write_config(config_path, config, "test")
    write_backup(tmp_path / "backup.zip", station.config, config_path, include_images=False)
    with zipfile.ZipFile(tmp_path / "backup.zip") as archive:
        assert not [name for name in archive.namelist() if b"hunter2" in archive.read(name)]
    result = run_trapd("restore", "backup.zip", cwd=tmp_path, check=True)
    assert "[camera] source" in result.stdout
    assert (tmp_path / "trapd.toml").read_text() == config_path.read_text().replace("hunter2", "REDACTED")


@pytest.mark.parametrize(
    "name", ["models/1-a/manifest.json", "model/finder.onnx", "pictures/1/0.jpg", "trapd.toml", "other"]
)
def test_oversized_member_is_rejected(tmp_path, backup_path, name):
    add_oversized_member(backup_path, name, 5 * 10**9)
    with pytest.raises(TrapdError, match=f"{name}.*5,000,000,000"):
        restore_backup(backup_path, build_scripted_config(tmp_path / "restored"), replace=False)
    assert not list((tmp_path / "restored").iterdir())


def test_database_larger_than_its_header_is_rejected(station, backup_path):
    add_oversized_member(backup_path, DATABASE_FILE, 5 * 10**9, station.database.path.read_bytes())
    with pytest.raises(TrapdError, match="`trapd backup`"):
        read_archived_config(backup_path, ARCHIVE_FORMAT)


def run_interrupted(signal_number, *arguments, cwd):
    """Run `trapd`, which sends itself the signal when it checks its temporary copy of the database."""
    script = (
        "import os; from trapd.cli.main import main; from trapd.station.db import integrity\n"
        f"integrity.read_schema = lambda _: os.kill(os.getpid(), {int(signal_number)}); main()"
    )
    assert subprocess.run([sys.executable, "-c", script, *arguments], cwd=cwd, timeout=120).returncode


def list_hidden_names(directory):
    return [path.name for path in directory.glob(".*")]


def test_terminated_backup_leaves_nothing(tmp_path, station):
    run_interrupted(signal.SIGTERM, "backup", tmp_path / "out/first.zip", cwd=station.state_dir.parent)
    assert not list((tmp_path / "out").iterdir())


def test_next_backup_deletes_directory_of_killed_one(tmp_path, station):
    run_interrupted(signal.SIGKILL, "backup", tmp_path / "out/first.zip", cwd=station.state_dir.parent)
    assert list_hidden_names(tmp_path / "out")
    write_backup(tmp_path / "out/b.zip", station.config, station.state_dir.with_name("trapd.toml"), False)
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["b.zip"]


def test_startup_deletes_directory_of_killed_restore(station, backup_path):
    run_interrupted(signal.SIGKILL, "restore", backup_path, "--replace", cwd=station.state_dir.parent)
    assert list_hidden_names(station.state_dir)
    station.restart()
    assert not list_hidden_names(station.state_dir)
    assert query_rows(station.state_dir, "SELECT count(*) FROM sweeps") == [(9,)]
