"""Single sweeps of a simulated station by the whole daemon."""

from dataclasses import replace
from threading import Event

import cv2
import numpy as np
import pytest

from support.rigs import get_true_position
from support.stations import PLATE, build_station_config, read_outbox_messages, run_single_sweep
from support.waiting import wait_until
from trapd.sim.station import simulate_station
from trapd.sim.synthetic_plate import SimulatedPlate
from trapd.station.app import StationApp
from trapd.station.db.database import Database
from trapd.utils.filesystem import LockHeldError, lock_state_directory
from trapd.vision.image_io import read_image

INSECT_COUNT = sum(PLATE.true_counts.values())


def sweep_plate(state_dir, plate=PLATE, **overrides):
    """Return the message of one sweep of `plate`."""
    with simulate_station(plate, build_station_config(state_dir, plate, **overrides)) as station:
        (sweep,) = run_single_sweep(station.config)
    return sweep.message


def test_sweep_stores_each_insect_with_its_message(tmp_path):
    sweep_plate(tmp_path)
    (message,) = read_outbox_messages(tmp_path)
    with Database(tmp_path).connect() as connection:
        rows = connection.execute(
            "SELECT label, count(*) FROM insects JOIN sweeps s ON sweep = s.number WHERE id = ? GROUP BY 1",
            [message["id"]],
        )
        stored_counts = dict(rows)
    assert stored_counts == {label: count for label, count in message["counts"].items() if count}
    assert sum(message["counts"].values()) == INSECT_COUNT
    assert sum(message["groups"].values()) == INSECT_COUNT


def test_sweep_through_stream_camera_counts_every_insect(tmp_path):
    message = sweep_plate(tmp_path, camera={"kind": "stream", "stream_delay_s": 0})
    assert sum(message.counts.values()) == INSECT_COUNT


def test_empty_white_plate_counts_zero(tmp_path):
    message = sweep_plate(tmp_path, SimulatedPlate(np.full((600, 1000, 3), 255, np.uint8), px_per_mm=10))
    assert message.complete
    assert set(message.counts.values()) == {0}


def test_sweep_without_frames_counts_null(tmp_path):
    with simulate_station(PLATE, build_station_config(tmp_path, sweep={"patience_s": 0})) as station:
        station.runner.cable_pulled = True
        run_single_sweep(station.config)
    (message,) = read_outbox_messages(tmp_path)
    assert set(message["counts"].values()) == {None}
    assert set(message["groups"].values()) == {None}
    assert message["cause"]["code"] == "plc_link"
    assert message["imaged_share"] == 0


def test_sweep_without_lamp_control_leaves_lamp_output_off(tmp_path):
    config = build_station_config(tmp_path, lamp={"controlled": False})
    with simulate_station(PLATE, config) as station:
        (sweep,) = run_single_sweep(station.config)
        with station.runner.lock_machine() as machine:
            assert not machine.plc.memory.bits[config.wiring.lamp_output.address]
    assert sweep.message.complete


def test_rig_advances_while_frame_is_analyzed(tmp_path):
    frames = []
    with simulate_station(PLATE, build_station_config(tmp_path)) as station:

        def block_until_third_stop(frame):
            if not frames:
                wait_until(lambda: get_true_position(station.runner)["x"] > 124)
            frames.append(frame)

        (sweep,) = run_single_sweep(station.config, block_until_third_stop)
    assert len(frames) == 6
    assert sweep.message.stops_observed == 6


def test_decoupled_carriage_is_reported_as_duplicate_frame(tmp_path):
    single_row_plate = replace(PLATE, image=PLATE.image[:570])
    config = build_station_config(tmp_path, single_row_plate, sweep={"dwell_s": 0.5})
    with simulate_station(single_row_plate, config) as station:

        def break_coupling(_frame):
            with station.runner.lock_machine() as machine:
                machine.axes["x"].backlash_mm = 1000

        (sweep,) = run_single_sweep(station.config, break_coupling)
    assert not sweep.message.complete
    assert sweep.message.cause.code == "picture_unmoved"


def test_persistently_blurred_stop_does_not_block_other_stops(tmp_path):
    image = PLATE.image.copy()
    image[:560, :660] = cv2.GaussianBlur(image[:560, :660], (0, 0), 6)
    message = sweep_plate(tmp_path, replace(PLATE, image=image), sweep={"patience_s": 0.5})
    assert message.stops_observed == 5
    assert message.cause.code == "blurred_frame"


def test_shutdown_stores_partial_sweep(tmp_path):
    stop_event = Event()
    with simulate_station(PLATE, build_station_config(tmp_path)) as station:
        StationApp(station.config, stop_event, on_frame=lambda _: stop_event.set()).run()
    (message,) = read_outbox_messages(tmp_path)
    assert not message["complete"]
    assert message["cause"]["code"] == "stopped"
    assert sum(message["counts"].values()) > 0


def test_thread_exception_ends_daemon_and_releases_lock(tmp_path):
    with simulate_station(PLATE, build_station_config(tmp_path)) as station, pytest.raises(ZeroDivisionError):
        StationApp(station.config, Event(), on_frame=lambda _: 1 / 0).run()
    lock_state_directory(tmp_path).close()


def test_second_daemon_is_rejected(tmp_path):
    with lock_state_directory(tmp_path), pytest.raises(LockHeldError):
        StationApp(build_station_config(tmp_path), Event()).run()


@pytest.mark.parametrize(
    ("image_name", "is_occluded"),
    [("2026-06-04T22-41", True), ("2026-06-04T20-33", False)],
    ids=["cluster", "dense-without-cluster"],
)
def test_only_occlusion_makes_count_lower_bound(tmp_path, data_directory, image_name, is_occluded):
    image = read_image(data_directory / f"bycatch/train/{image_name}.jpg")
    height, width = image.shape[:2]
    plate = SimulatedPlate(image[: height * 2 // 3, width // 4 : width * 7 // 8], px_per_mm=11.8)
    message = sweep_plate(tmp_path, plate)
    assert message.complete
    assert message.is_occluded == is_occluded
    assert message.is_lower_bound == is_occluded
