import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from trapd.core.boxes import compute_clearance
from trapd.core.geometry import Geometry
from trapd.core.sweep_plan import MAX_INSECT_LENGTH_MM, MAX_STOPS, compute_max_step_mm, plan_sweep
from trapd.errors import TrapdError

# Its frames are 78.2 × 57.6 mm.
GEOMETRY = Geometry(782, 576, 10)
GEOMETRIES = st.builds(
    Geometry, st.just(782), st.just(576), st.floats(6, 20), st.floats(-180, 180), st.booleans()
)


def make_plate(width_mm, height_mm):
    return np.array([0.0, 0, width_mm, height_mm])


def test_plan_has_one_stop_for_plate_smaller_than_frame():
    assert plan_sweep(GEOMETRY, make_plate(30, 20), (50, 50)).stops == ((15, 10),)


def test_plan_is_serpentine():
    stops = plan_sweep(GEOMETRY, make_plate(170, 100), (50, 50)).stops
    assert stops == ((35, 25), (85, 25), (135, 25), (135, 75), (85, 75), (35, 75))


def test_plan_rejects_gaps_and_suggests_steps():
    with pytest.raises(TrapdError, match=r"step_x_mm = 71.*step_z_mm = 50.*sampling = true"):
        plan_sweep(GEOMETRY, make_plate(400, 400), (100, 100))


def test_plan_with_sampling_covers_fraction_of_plate():
    plan = plan_sweep(GEOMETRY, make_plate(400, 400), (100, 100), sampling=True)
    assert plan.compute_coverage(plan.stops) == pytest.approx(78.2 * 57.6 / 100**2, abs=0.02)


def test_plan_with_sampling_rejects_gap_shorter_than_insect():
    with pytest.raises(TrapdError, match=r"2\.4 mm"):
        plan_sweep(GEOMETRY, make_plate(400, 400), (100, 60), sampling=True)


def test_plan_rejects_too_many_stops():
    with pytest.raises(TrapdError, match=str(MAX_STOPS)):
        plan_sweep(GEOMETRY, make_plate(5000, 5000), (1, 1))


def test_max_step_rejects_frame_smaller_than_insect():
    with pytest.raises(TrapdError, match="px_per_mm"):
        compute_max_step_mm(Geometry(782, 576, 100))


@given(GEOMETRIES, st.floats(10, 300), st.floats(10, 300))
def test_max_step_covers_plate_and_truncates_no_insect(geometry, width_mm, height_mm):
    plan = plan_sweep(geometry, make_plate(width_mm, height_mm), compute_max_step_mm(geometry))
    assert plan.compute_coverage(plan.stops) == 1

    stops_mm = np.array(plan.stops)
    points_mm = np.random.default_rng(0).uniform(stops_mm.min(axis=0), stops_mm.max(axis=0), (200, 2))
    bounds_mm = np.array([geometry.get_frame_bounds(stop_mm) for stop_mm in plan.stops])
    clearance_mm = compute_clearance(np.tile(geometry.to_aligned(points_mm), 2)[:, None], bounds_mm)
    assert clearance_mm.max(axis=1).min() >= MAX_INSECT_LENGTH_MM / 2 - 0.01
