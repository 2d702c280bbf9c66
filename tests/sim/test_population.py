import numpy as np
import pytest

from support.stations import PLATE, build_station_config, run_single_sweep
from trapd.sim.faults import InjectedFault, inject_fault
from trapd.sim.moving_plate import MovingPlate
from trapd.sim.population import STICKY_PLATE, Behavior, Population
from trapd.sim.station import simulate_station

SIZE_MM = np.array([400.0, 300.0])


def create_population(behavior):
    population = Population(["brown"], SIZE_MM, behavior, np.random.default_rng(0))
    population.add_arrivals(np.array([2000]))
    return population


def test_walking_insects_stay_on_plate():
    population = create_population(Behavior(walk_probability=1, leave_probability=0, walk_std_mm=500))
    population.advance_interval()
    paths_mm = population.sample_paths_mm(64, 1)
    assert paths_mm.min() >= 0
    assert (paths_mm <= SIZE_MM).all()
    assert population.insects["is_walking"].mean() == pytest.approx(0.95, abs=0.02)


def test_wind_moves_dead_insects_by_its_standard_deviation():
    population = create_population(Behavior(leave_probability=0, death_probability=1, wind_std_mm=3))
    population.advance_interval()
    positions_mm = population.insects["position_mm"].copy()
    population.advance_day()
    assert (population.insects["position_mm"] - positions_mm).std() == pytest.approx(3, rel=0.05)
    assert population.count_new_insects() == {}


def test_sticky_plate_keeps_every_insect_in_place():
    population = create_population(STICKY_PLATE)
    positions_mm = population.insects["position_mm"].copy()
    population.advance_interval()
    population.advance_day()
    assert population.insects["position_mm"] == pytest.approx(positions_mm)


def test_moving_plate_shows_its_true_insects(fast_counter):
    moving_plate = MovingPlate(seed=0)
    for _ in range(3):
        moving_plate.advance_interval()
    plate = moving_plate.render_plate()
    true_count = sum(plate.true_counts.values())
    assert true_count > 15
    detections = fast_counter.count_insects(plate.image, plate.px_per_mm)
    assert len(detections.labels) == pytest.approx(true_count, abs=2)


def test_fogged_lens_flags_sweep(tmp_path):
    with (
        simulate_station(PLATE, build_station_config(tmp_path)) as station,
        inject_fault(InjectedFault.FOGGED_LENS, station),
    ):
        (sweep,) = run_single_sweep(station.config)
    assert sweep.message.cause.code == "low_contrast"
