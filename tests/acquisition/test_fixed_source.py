import time
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest

from support.fixed_station import SMALL_PLATE, serve_fixed_station
from support.stations import read_outbox_messages, run_single_sweep, run_trapd
from support.waiting import wait_until
from trapd.acquisition import command_lamp
from trapd.acquisition.command_lamp import CommandLamp
from trapd.acquisition.fixed_source import FixedCameraSource
from trapd.acquisition.source import SHUTDOWN_FAULT, AcquisitionError
from trapd.config.station import StationLampConfig
from trapd.core.faults import FaultCode
from trapd.sim.faults import InjectedFault, inject_fixed_station_fault
from trapd.sim.synthetic_plate import generate_plate

UNCONTROLLED_LAMP = {"on_command": [], "off_command": []}


def open_source(config, stop_event=None, on_heartbeat=lambda: None):
    return FixedCameraSource(config.camera, config.lamp, config.sweep, stop_event or Event(), on_heartbeat)


def acquire_expecting_fault(source):
    with pytest.raises(AcquisitionError) as raised:
        list(source.acquire_frames())
    return raised.value.fault


def build_logging_lamp(log_path, **settings):
    """Each command appends its name to `log_path`, and fails while a file with the suffix .fail exists."""
    commands = {
        f"{name}_command": ["sh", "-c", f'echo {name} >> "$0"; ! test -e "$0.fail"', str(log_path)]
        for name in ("on", "off")
    }
    return CommandLamp(StationLampConfig(**commands, **settings))


def test_daemon_counts_whole_frame_and_leaves_lamp_off(tmp_path):
    with serve_fixed_station(tmp_path) as station:
        (sweep,) = run_single_sweep(station.config)
    assert sweep.message.complete
    assert sum(sweep.message.counts.values()) == sum(SMALL_PLATE.true_counts.values())
    assert not station.mount.lamp_path.exists()


def test_uncontrolled_lamp_has_no_usage_and_no_warm_up(tmp_path):
    with serve_fixed_station(tmp_path, lamp=UNCONTROLLED_LAMP | {"warm_up_s": 3000}) as station:
        source = open_source(station.config)
        (frame,) = source.acquire_frames()
    assert source.lamp is None
    assert frame.image.shape == SMALL_PLATE.image.shape


def test_frame_is_captured_after_warm_up(tmp_path):
    with (
        serve_fixed_station(tmp_path, lamp={"warm_up_s": 0.6}) as station,
        open_source(station.config) as source,
    ):
        started_s = time.monotonic()
        (frame,) = source.acquire_frames()
        assert frame.captured_at_s >= started_s + 0.6
        assert 0.6 <= source.lamp.consume_usage().lamp_s <= time.monotonic() - started_s


@pytest.mark.parametrize(
    ("fault", "expected_code"),
    [
        (InjectedFault.DEAD_LAMP, FaultCode.DARK_FRAME),
        (InjectedFault.CAMERA_DISCONNECT, FaultCode.CAMERA_LOST),
        (InjectedFault.OVEREXPOSED_FRAMES, FaultCode.BRIGHT_FRAME),
        (InjectedFault.BLURRED_FRAMES, FaultCode.BLURRED_FRAME),
    ],
)
def test_fault_ends_sweep_and_next_sweep_recovers(tmp_path, fault, expected_code):
    with (
        serve_fixed_station(tmp_path, sweep={"patience_s": 0}) as station,
        open_source(station.config) as source,
    ):
        with inject_fixed_station_fault(fault, station):
            assert acquire_expecting_fault(source).code == expected_code
        assert len(list(source.acquire_frames())) == 1


def test_lamp_is_switched_on_again_after_relay_reset(tmp_path):
    with (
        serve_fixed_station(tmp_path, sweep={"patience_s": 0}) as station,
        open_source(station.config) as source,
    ):
        source.warm_up_lamp()
        station.mount.lamp_path.unlink()
        assert len(list(source.acquire_frames())) == 1


def test_failed_on_command_ends_sweep_with_lamp_fault(tmp_path):
    lamp = {"on_command": ["false", "secret"]}
    with serve_fixed_station(tmp_path, lamp=lamp, sweep={"patience_s": 0}) as station:
        fault = acquire_expecting_fault(open_source(station.config))
    assert fault.code == FaultCode.LAMP
    assert "secret" not in fault.text


@pytest.mark.parametrize("warm_up_s", [0, 3000], ids=["hung camera", "warm-up"])
def test_blocked_sweep_sends_heartbeats_and_ends_on_shutdown(tmp_path, warm_up_s):
    stop_event = Event()
    heartbeats = []
    with (
        serve_fixed_station(tmp_path, lamp={"warm_up_s": warm_up_s}, camera={"timeout_s": 120}) as station,
        open_source(station.config, stop_event, lambda: heartbeats.append(None)) as source,
        ThreadPoolExecutor(1) as executor,
    ):
        station.camera.is_hung = True
        task = executor.submit(acquire_expecting_fault, source)
        wait_until(lambda: len(heartbeats) > 6)
        stop_event.set()
        assert task.result(30) == SHUTDOWN_FAULT
    assert not station.mount.lamp_path.exists()


def test_lamp_command_runs_only_on_change_and_not_during_cool_down(tmp_path):
    lamp = build_logging_lamp(tmp_path / "log", cool_down_s=600)
    for is_on in (False, False, True, True, False, True):
        lamp.request_state(is_on)
    lamp.turn_off()
    assert (tmp_path / "log").read_text().split() == ["off", "on", "off"]


def test_failed_lamp_command_is_retried_until_it_succeeds(tmp_path, monkeypatch):
    monkeypatch.setattr(command_lamp, "RETRY_INTERVAL_S", 0)
    lamp = build_logging_lamp(tmp_path / "log")
    (tmp_path / "log.fail").touch()
    lamp.request_state(True)
    assert lamp.fault.code == FaultCode.LAMP
    assert lamp.consume_usage().lamp_s == 0
    (tmp_path / "log.fail").unlink()
    for _ in range(2):
        lamp.request_state(True)
    assert lamp.fault is None
    assert (tmp_path / "log").read_text().split() == ["on", "on"]


@pytest.mark.long
def test_daemon_counts_50_megapixel_frame(tmp_path):
    plate = generate_plate(seed=3, size_mm=(816, 614))
    with serve_fixed_station(tmp_path, plate, camera={"timeout_s": 60}):
        run_trapd("run", "--once", cwd=tmp_path, check=True)
    (sweep,) = read_outbox_messages(tmp_path / "state")
    print(sweep["counts"], plate.true_counts)
    assert sweep["complete"]
    assert sum(sweep["counts"].values()) == pytest.approx(sum(plate.true_counts.values()), rel=0.01)
