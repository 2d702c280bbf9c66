import json
import signal

import pytest

from support.fixed_station import SMALL_PLATE
from support.stations import TRAPD_EXECUTABLE, run_trapd, start_process
from support.waiting import wait_until
from trapd.config.loader import load_config, update_config
from trapd.mqtt.connection import open_subscription
from trapd.vision.image_io import write_image


def receive_json(messages, timeout_s):
    return json.loads(messages.get(timeout=timeout_s).payload)


def test_daemon_sweeps_simulator_repeatedly_until_signaled(tmp_path):
    config_path = tmp_path / "sim.toml"
    with start_process(TRAPD_EXECUTABLE, "sim", "--write-config", config_path) as simulator:
        wait_until(config_path.exists, 60)
        update_config(config_path, {"model": {"mode": "fast"}})
        config = load_config(config_path)
        with (
            open_subscription(config.mqtt, "trapd/sim/sweep") as messages,
            start_process(TRAPD_EXECUTABLE, "run", "--config", config_path) as daemon,
        ):
            first_sweep = receive_json(messages, 120)
            second_sweep = receive_json(messages, 120)
            blocked_command = run_trapd("rig", "home", "--config", config_path)
            daemon.send_signal(signal.SIGTERM)
            assert daemon.wait(30) == 0
        simulator.send_signal(signal.SIGINT)
        assert simulator.wait(30) == 0
    assert first_sweep["id"] != second_sweep["id"]
    assert sum(first_sweep["counts"].values()) == 100
    assert sum(second_sweep["counts"].values()) == 100
    assert blocked_command.returncode == 1
    assert str(config.station.state_dir) in blocked_command.stderr


def test_killed_daemon_is_published_as_offline(tmp_path, mosquitto):
    config_path = tmp_path / "sim.toml"
    options = ["--write-config", config_path, "--broker", mosquitto.address]
    with start_process(TRAPD_EXECUTABLE, "sim", *options) as simulator:
        wait_until(config_path.exists, 60)
        with open_subscription(mosquitto.config, "trapd/sim/status") as messages:
            with start_process(TRAPD_EXECUTABLE, "run", "--config", config_path):
                assert receive_json(messages, 60)["state"] == "online"
            assert receive_json(messages, 60)["state"] == "offline"
        simulator.terminate()
        simulator.wait(30)


def test_simulator_does_not_overwrite_station_config(tmp_path):
    (tmp_path / "trapd.toml").write_text("[station]")
    assert run_trapd("sim", "--write-config", tmp_path / "trapd.toml").returncode == 1
    assert (tmp_path / "trapd.toml").read_text() == "[station]"


@pytest.mark.parametrize("station_kind", ["fixed", "directory"])
def test_daemon_counts_simulated_station_without_plc(tmp_path, mosquitto, station_kind):
    write_image(tmp_path / "plate.jpg", SMALL_PLATE.image)
    config_path = tmp_path / "sim.toml"
    options = ["--station", station_kind, "--plate", tmp_path / "plate.jpg", "--px-per-mm", 10]
    with (
        start_process(
            TRAPD_EXECUTABLE, "sim", "--write-config", config_path, "--broker", mosquitto.address, *options
        ) as simulator,
        open_subscription(mosquitto.config, "trapd/sim/sweep") as messages,
    ):
        wait_until(config_path.exists, 60)
        update_config(config_path, {"model": {"mode": "fast"}})
        with start_process(TRAPD_EXECUTABLE, "run", "--config", config_path):
            sweep = receive_json(messages, 120)
        simulator.terminate()
        assert simulator.wait(30) == 0
    assert sweep["complete"]
    assert sum(sweep["counts"].values()) == sum(SMALL_PLATE.true_counts.values())
