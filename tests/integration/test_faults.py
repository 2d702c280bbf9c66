"""Injects each fault at a seeded moment of a sweep by the whole daemon. TRAPD_FAULT_SEEDS=5 tries more."""

import os
import random
import time
from concurrent.futures import ThreadPoolExecutor
from threading import Event, Semaphore

import numpy as np
import pytest

from support.rigs import PROTOCOLS
from support.stations import PLATE, build_station_config, read_outbox_messages, run_single_sweep
from trapd.core.boxes import compute_clearance, get_box_centers
from trapd.sim.faults import InjectedFault, inject_fault
from trapd.sim.station import simulate_station

SEEDS = range(int(os.environ.get("TRAPD_FAULT_SEEDS", 1)))
EXPECTED_CODES = {
    InjectedFault.LOST_REPLIES: {"plc_link"},
    InjectedFault.LATE_REPLIES: {"plc_link"},
    InjectedFault.CORRUPT_REPLIES: {"plc_link"},
    InjectedFault.CABLE_PULLED: {"plc_link"},
    InjectedFault.PLC_POWER_CUT: {"plc_link"},
    InjectedFault.PLC_STOP: {"plc_stopped"},
    InjectedFault.STALLED_AXIS: {"servo_alarm", "stalled"},
    InjectedFault.FAR_LIMIT: {"limit_switch"},
    InjectedFault.HOME_LIMIT: {"limit_switch", "homing_failed"},
    InjectedFault.EMERGENCY_STOP: {"emergency_stop"},
    InjectedFault.MAINTENANCE: {"maintenance"},
    InjectedFault.RAIN: {"rain"},
    InjectedFault.DEAD_LAMP: {"dark_frame"},
    InjectedFault.CAMERA_HANGS: {"camera_lost", "camera_hung"},
    InjectedFault.CAMERA_DISCONNECT: {"camera_lost"},
    InjectedFault.CAMERA_FREEZES: {"camera_frozen"},
    InjectedFault.BLACK_FRAMES: {"dark_frame"},
    InjectedFault.OVEREXPOSED_FRAMES: {"bright_frame"},
    InjectedFault.BLURRED_FRAMES: {"blurred_frame"},
}


@pytest.fixture(scope="module")
def true_positions_mm(counter):
    detections = counter.count_insects(PLATE.image, PLATE.px_per_mm)
    positions_mm = get_box_centers(detections.boxes_px) / PLATE.px_per_mm
    assert len(positions_mm) == sum(PLATE.true_counts.values())
    return positions_mm


def sweep_with_fault(state_dir, fault, seed, is_permanent):
    """Return the finished sweeps, and the bounds of the observed frames.

    The fault begins at a random point of the move, dwell and capture that follow the first or second frame.
    """
    rng = random.Random(f"{fault.value} {seed} {is_permanent}")
    preceding_frame_count = rng.randint(1, 2)
    delay_s = rng.uniform(0, 0.25)
    duration_s = rng.uniform(0.6, 2.5)
    protocol_index = list(InjectedFault).index(fault) + seed + int(is_permanent)
    config = build_station_config(
        state_dir,
        protocol=PROTOCOLS[protocol_index % len(PROTOCOLS)],
        sweep={"patience_s": 1 if is_permanent else 20},
        camera={"timeout_s": 1},
    )
    frame_semaphore = Semaphore(0)
    sweep_end_event = Event()
    frame_bounds_mm = []

    def inject_after_frames(station):
        for _ in range(preceding_frame_count):
            assert frame_semaphore.acquire(timeout=60)
        time.sleep(delay_s)
        with inject_fault(fault, station):
            if is_permanent:
                sweep_end_event.wait()
            else:
                time.sleep(duration_s)

    def record_frame(frame):
        frame_bounds_mm.append(config.camera.geometry.get_frame_bounds(frame.stop_mm))
        frame_semaphore.release()

    with simulate_station(PLATE, config, seed=seed) as station, ThreadPoolExecutor() as executor:
        injection = executor.submit(inject_after_frames, station)
        try:
            sweeps = run_single_sweep(station.config, record_frame)
        finally:
            sweep_end_event.set()
        injection.result()
        with station.runner.lock_machine() as machine:
            assert not machine.hazards
    outbox_ids = [message["id"] for message in read_outbox_messages(state_dir)]
    assert outbox_ids == [sweep.message.id for sweep in sweeps]
    return sweeps, np.array(frame_bounds_mm)


def assert_matches_distinct_insects(positions_mm, true_positions_mm):
    distances_mm = np.linalg.norm(positions_mm[:, None] - true_positions_mm, axis=2)
    # An insect that the edge of a partial sweep truncates is detected slightly off its true center.
    assert distances_mm.min(axis=1).max() < 2.5
    assert len(set(distances_mm.argmin(axis=1))) == len(positions_mm)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("fault", EXPECTED_CODES, ids=lambda fault: fault.value)
def test_transient_fault_ends_in_complete_sweep(fault, seed, tmp_path, true_positions_mm):
    sweeps, _ = sweep_with_fault(tmp_path, fault, seed, is_permanent=False)
    *aborted_sweeps, (result, message) = sweeps
    expected_abort_codes = ["maintenance"] if fault is InjectedFault.MAINTENANCE else []
    assert [sweep.message.cause.code for sweep in aborted_sweeps] == expected_abort_codes
    assert message.cause is None
    assert message.complete
    assert message.coverage == 1
    assert sum(message.counts.values()) == len(true_positions_mm)
    assert message.counts["other_insect"] == pytest.approx(PLATE.true_counts["other_insect"], abs=1)
    assert_matches_distinct_insects(result.plate_xz_mm, true_positions_mm)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("fault", EXPECTED_CODES, ids=lambda fault: fault.value)
def test_permanent_fault_ends_in_partial_sweep_with_its_code(fault, seed, tmp_path, true_positions_mm):
    sweeps, frame_bounds_mm = sweep_with_fault(tmp_path, fault, seed, is_permanent=True)
    (result, message), *later_sweeps = sweeps
    assert not message.complete
    assert message.cause.code in EXPECTED_CODES[fault]
    assert message.stops_observed == len(frame_bounds_mm)
    assert 0 < message.stops_observed < message.stops_planned
    point_boxes_mm = np.tile(true_positions_mm, 2)
    clearance_mm = compute_clearance(point_boxes_mm[:, None], frame_bounds_mm).max(axis=1)
    assert (clearance_mm > 1).sum() <= sum(message.counts.values()) <= (clearance_mm > -3).sum()
    assert_matches_distinct_insects(result.plate_xz_mm, true_positions_mm)
    for sweep in later_sweeps:
        assert set(sweep.message.counts.values()) == {None}
