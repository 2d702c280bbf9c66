"""Merging and occlusion, with an ideal detector that sees exactly what each frame shows."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from trapd.core.boxes import get_box_areas, intersect_boxes, translate_boxes
from trapd.core.detections import Detections
from trapd.core.geometry import Geometry
from trapd.core.sweep_plan import compute_max_step_mm, plan_sweep
from trapd.core.sweep_result import build_sweep_result, detect_occlusion

GEOMETRY = Geometry(782, 576, 10)
PLATE_MM = np.array([0.0, 0, 120, 100])
# Its stops are at x = 35 and 85, z = 25 and 75.
PLAN = plan_sweep(GEOMETRY, PLATE_MM, (50, 50))
NO_OVERLAP_PLAN = plan_sweep(GEOMETRY, PLATE_MM, (78.2, 57.6))


def detect_frame(plan, stop_mm, insects, error_mm=(0, 0)):
    """Return the detections of `insects`, rows of (x, z, width, height), labeled by their truncation."""
    insects = np.array(insects, float).reshape(-1, 4)
    centers_mm = plan.geometry.to_aligned(insects[:, :2] + error_mm)
    bounds_mm = plan.geometry.get_frame_bounds(stop_mm)
    boxes_mm = np.hstack([centers_mm - insects[:, 2:] / 2, centers_mm + insects[:, 2:] / 2])
    visible_mm = intersect_boxes(boxes_mm, bounds_mm)
    fractions = get_box_areas(visible_mm) / get_box_areas(boxes_mm)
    boxes_px = translate_boxes(visible_mm, -bounds_mm[:2]) * plan.geometry.px_per_mm
    labels = tuple("intact" if fraction > 0.999 else "truncated" for fraction in fractions)
    return Detections(boxes_px, labels, fractions).select_rows(fractions > 0.1)


def sweep_plate(insects, plan=PLAN):
    return build_sweep_result(plan, {stop_mm: detect_frame(plan, stop_mm, insects) for stop_mm in plan.stops})


def test_sweep_without_frames_has_no_coverage():
    result = build_sweep_result(PLAN, {})
    assert result.labels == ()
    assert result.stops_observed == 0
    assert result.coverage == 0


def test_sweep_of_empty_plate_has_full_coverage():
    result = sweep_plate([])
    assert result.labels == ()
    assert result.stops_observed == 4
    assert result.coverage == 1


def test_merge_counts_insect_on_four_frame_seam_once():
    assert sweep_plate([60, 50, 4, 2]).plate_xz_mm.tolist() == [[60, 50]]


def test_merge_takes_label_from_untruncated_view():
    assert sweep_plate([[74, 20, 4, 2], [46, 80, 4, 2]]).labels == ("intact", "intact")


@pytest.mark.parametrize(("plan", "size_mm"), [(PLAN, 40), (NO_OVERLAP_PLAN, 4)])
def test_merge_joins_boxes_of_insect_truncated_in_every_frame(plan, size_mm):
    result = sweep_plate([60.5, 50.3, size_mm, size_mm], plan)
    assert result.labels == ("truncated",)
    assert get_box_areas(result.aligned_boxes_mm)[0] == pytest.approx(size_mm**2)


def test_merge_keeps_touching_insects_in_overlap_separate():
    insects = [[60, 50, 4, 4], [60.8, 50.8, 4, 4], [59, 51, 1.3, 4], [61, 49, 30, 30]]
    assert len(sweep_plate(insects).labels) == 4


def test_merge_counts_insect_that_walks_within_overlap_once():
    left, right = PLAN.stops[:2]
    frames = {
        left: detect_frame(PLAN, left, [52, 10, 4, 2]),
        right: detect_frame(PLAN, right, [54, 18, 4, 2]),
    }
    assert len(build_sweep_result(PLAN, frames).labels) == 1


def test_merge_keeps_insect_whose_nearest_frame_is_missing():
    left = PLAN.stops[0]
    result = build_sweep_result(PLAN, {left: detect_frame(PLAN, left, [70, 20, 4, 2])})
    assert len(result.labels) == 1
    assert result.coverage == pytest.approx(74.1 * 53.8 / 12000, abs=0.01)


def test_sweep_ignores_detection_outside_plate():
    assert sweep_plate([-2, 20, 3, 3]).labels == ()


@given(st.integers(0, 10**6), st.floats(-180, 180), st.booleans())
def test_merge_counts_each_insect_once_for_any_mounting_with_backlash(seed, rotation_deg, mirrored):
    rng = np.random.default_rng(seed)
    geometry = Geometry(782, 576, 11, rotation_deg, mirrored)
    plan = plan_sweep(geometry, np.array([0.0, 0, 150, 120]), compute_max_step_mm(geometry))
    positions_mm = np.indices((28, 22)).reshape(2, -1).T * 5 + 6 + rng.uniform(-1.3, 1.3, (28 * 22, 2))
    insects = np.hstack([positions_mm, rng.uniform(1.3, 5, positions_mm.shape)])
    frames = {
        stop_mm: detect_frame(plan, stop_mm, insects, rng.uniform(-0.15, 0.15, 2)) for stop_mm in plan.stops
    }
    actual_mm = build_sweep_result(plan, frames).plate_xz_mm
    assert len(actual_mm) == len(positions_mm)
    assert np.linalg.norm(positions_mm[:, None] - actual_mm, axis=2).min(axis=1).max() < 1


@pytest.mark.parametrize(
    ("insect_count", "insect_size_mm", "area_side_mm", "cluster_cell_count", "expected"),
    [
        pytest.param(0, 3, 400, 0, False, id="empty plate"),
        pytest.param(3000, 3, 400, 0, False, id="full plate"),
        pytest.param(1, 40, 400, 0, False, id="large moth"),
        pytest.param(600, 3, 50, 0, True, id="dense boxes"),
        pytest.param(10, 3, 400, 24, False, id="cluster under the minimum area"),
        pytest.param(10, 3, 400, 25, True, id="cluster"),
        pytest.param(300, 3, 400, 25, False, id="cluster that hides under 10%"),
    ],
)
def test_occlusion_detection(insect_count, insect_size_mm, area_side_mm, cluster_cell_count, expected):
    corners_mm = np.random.default_rng(0).uniform(-20, area_side_mm, (insect_count, 2))
    boxes_mm = np.hstack([corners_mm, corners_mm + insect_size_mm])
    cluster_points_mm = np.arange(cluster_cell_count)[:, None] * [2.0, 0]
    assert detect_occlusion(boxes_mm, cluster_points_mm) is expected
