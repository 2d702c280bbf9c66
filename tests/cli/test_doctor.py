import pytest

from support.cli_station import serve_station
from support.fixed_station import SMALL_PLATE, serve_fixed_station
from support.mosquitto import ExampleBroker
from support.rigs import get_true_position
from support.stations import build_station_config, run_trapd
from trapd.config.station import StationConfig
from trapd.errors import TrapdError
from trapd.station.diagnostics import CheckWarning, Diagnostic, check_broker, check_images, run_diagnostics
from trapd.utils.filesystem import lock_state_directory
from trapd.vision.image_io import write_image


def parse_diagnostics(output):
    """Return the diagnostics that `trapd doctor` printed, by component."""
    rows = [line.split(maxsplit=2) for line in output.splitlines()]
    return {component: Diagnostic(component, status, message) for status, component, message in rows}


def test_doctor_passes_healthy_station_without_moving_it(tmp_path, mosquitto):
    # On a busy machine, the mock PLC responds late.
    tables = {"lamp": {"controlled": False}, "plc": {"reply_timeout_s": 3}}
    with serve_station(tmp_path, mqtt=mosquitto.config, **tables) as station:
        initial_position = get_true_position(station.runner)
        process = run_trapd("doctor", cwd=tmp_path, check=True)
        assert get_true_position(station.runner) == initial_position
    statuses = {name: diagnostic.status for name, diagnostic in parse_diagnostics(process.stdout).items()}
    assert statuses.pop("clock") in ("ok", "warning")
    assert statuses.pop("schedule") in ("ok", "warning")
    assert statuses == dict.fromkeys(
        ["PLC", "camera", "sweep", "model", "broker", "page", "disk", "sensors", "power"], "ok"
    )


def test_doctor_reports_each_failure_with_its_fix(tmp_path):
    with serve_station(tmp_path, model={"folder": "absent"}, sweep={"step_z_mm": 70}) as station:
        station.camera.is_disconnected = True
        with station.runner.lock_machine() as machine:
            machine.emergency_pressed = True
        process = run_trapd("doctor", cwd=tmp_path)
    assert process.returncode == 1
    diagnostics = parse_diagnostics(process.stdout)
    expected_details = {
        "PLC": "reset",
        "camera": "[camera] source",
        "sweep": "step_z_mm = 50",
        "model": "absent/manifest.json",
        "broker": f"127.0.0.1:{station.config.mqtt.port}",
    }
    for component, detail in expected_details.items():
        assert diagnostics[component].status == "failed"
        assert detail in diagnostics[component].message


def test_doctor_skips_hardware_while_daemon_holds_lock(tmp_path):
    with serve_station(tmp_path) as station, lock_state_directory(tmp_path / "state"):
        diagnostics = parse_diagnostics(run_trapd("doctor", cwd=tmp_path).stdout)
        with station.runner.lock_machine() as machine:
            assert machine.plc.memory.words[station.config.wiring.host_registers.address] == 0
    assert diagnostics["PLC"].status == "warning"


def test_broker_check_rejects_login_of_another_station(tmp_path):
    with ExampleBroker("paddy-7") as broker:
        login = broker.make_login_config("paddy-7")
        assert check_broker(build_station_config(tmp_path, mqtt=login, station={"id": "paddy-7"}))
        with pytest.raises(TrapdError, match=r"\[mqtt\] username"):
            check_broker(build_station_config(tmp_path, mqtt=login, station={"id": "paddy-8"}))


def test_doctor_checks_fixed_camera_without_switching_lamp(tmp_path):
    with serve_fixed_station(tmp_path, lamp={"off_command": ["absent-program"]}) as station:
        diagnostics = {diagnostic.component: diagnostic for diagnostic in run_diagnostics(station.config)}
    assert not {"PLC", "sweep", "images"} & diagnostics.keys()
    assert diagnostics["camera"].status == "warning", "the frame is dark"
    assert diagnostics["lamp"].status == "failed"
    assert "off_command" in diagnostics["lamp"].message


def test_images_check_reports_missing_empty_and_undated_files(tmp_path):
    camera = {"kind": "directory", "source": str(tmp_path / "uploads"), "px_per_mm": 10}
    config = StationConfig.model_validate(
        {"station": {"id": "test", "state_dir": tmp_path / "state"}, "camera": camera}
    )
    with pytest.raises(TrapdError, match="uploads"):
        check_images(config)
    (tmp_path / "uploads").mkdir()
    with pytest.raises(CheckWarning, match="0 images"):
        check_images(config)
    write_image(tmp_path / "uploads/20260608220900.jpg", SMALL_PLATE.image)
    assert "2026-06-08 22:09" in check_images(config)
    write_image(tmp_path / "uploads/tray.jpg", SMALL_PLATE.image)
    with pytest.raises(CheckWarning, match=r"tray\.jpg"):
        check_images(config)
