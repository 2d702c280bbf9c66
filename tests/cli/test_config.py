import pytest

from support.stations import run_trapd
from trapd.cli.config import create_config
from trapd.config.loader import load_config, load_uncalibrated_config
from trapd.errors import TrapdError


def test_init_writes_usable_config(tmp_path):
    run_trapd("init", cwd=tmp_path, check=True)
    assert load_config(tmp_path / "trapd.toml").sweep.dwell_s == 5
    assert "DDRVA" in run_trapd("rig", "program", cwd=tmp_path, check=True).stdout


def test_init_does_not_overwrite_config(tmp_path):
    (tmp_path / "trapd.toml").write_text("[station]")
    process = run_trapd("init", cwd=tmp_path)
    assert process.returncode == 1
    assert "trapd.toml" in process.stderr
    assert (tmp_path / "trapd.toml").read_text() == "[station]"


@pytest.mark.parametrize(
    ("source", "expected_kind"),
    [
        ("/dev/v4l/by-id/usb-camera-video-index0", "v4l2"),
        ("http://viewer:Rice#27@127.0.0.1/snapshot.jpg", "snapshot"),
        ("http://127.0.0.1/video.MJPG", "stream"),
        ("rtsp://127.0.0.1/main", "stream"),
        ("/opt/vendor/producer.cti", "genicam"),
    ],
)
def test_init_writes_fixed_camera_config_from_dusk_to_dawn(tmp_path, source, expected_kind):
    create_config(tmp_path / "trapd.toml", station_kind="fixed", source=source, latitude=28.2, longitude=113)
    config = load_config(tmp_path / "trapd.toml")
    assert config.plc is None
    assert (config.camera.source, config.camera.kind) == (source, expected_kind)
    assert config.schedule.windows == ["sunset to sunrise"]


def test_init_rejects_invalid_source_and_writes_nothing(tmp_path):
    with pytest.raises(TrapdError, match=r"\[camera\]"):
        create_config(tmp_path / "trapd.toml", station_kind="directory", source="ftp://127.0.0.1/images")
    assert not (tmp_path / "trapd.toml").exists()


def test_init_leaves_scale_and_plate_kind_of_directory_unset(tmp_path):
    create_config(tmp_path / "trapd.toml", station_kind="directory", source=str(tmp_path))
    with pytest.raises(TrapdError, match="px_per_mm"):
        load_config(tmp_path / "trapd.toml")
    assert load_uncalibrated_config(tmp_path / "trapd.toml").is_plate_kind_assumed
