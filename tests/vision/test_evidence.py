"""A count is within 10% or flagged, and a valid image is not flagged."""

from dataclasses import replace

import cv2
import numpy as np
import pytest

from compatibility.release import FIXTURES
from support.stations import PLATE, build_station_config, run_single_sweep
from trapd.bundles.bundle import open_bundle
from trapd.sim.station import simulate_station
from trapd.vision.counter import InsectCounter
from trapd.vision.evidence import count_with_evidence, find_image_warnings
from trapd.vision.image_io import read_image


def count_image(counter, image, px_per_mm):
    detections, evidence = count_with_evidence(counter, image, px_per_mm)
    codes = [warning.code for warning in find_image_warnings(image, detections, evidence)]
    return int(counter.select_pests(detections).sum()), codes


def add_fog(image, contrast):
    return cv2.convertScaleAbs(image, alpha=contrast, beta=(1 - contrast) * 180)


@pytest.fixture(scope="module")
def live_plate(data_directory):
    return read_image(data_directory / "live-plates/val/plate-6.jpg")[:1000, :1000]


@pytest.mark.parametrize(
    "image",
    [
        PLATE.image,
        PLATE.image // 4,
        np.random.default_rng(0).normal(170, 3, (576, 782, 3)).astype(np.uint8),
    ],
    ids=["plain", "dim", "bare"],
)
def test_valid_image_has_no_warning(fast_counter, image):
    assert count_image(fast_counter, image, 10)[1] == []


@pytest.mark.parametrize(
    ("perturb", "px_per_mm", "expected_code"),
    [
        (lambda image: add_fog(image, 0.2), 11.8, "low_contrast"),
        (lambda image: add_fog(image, 0.08), 11.8, "low_contrast"),
        (lambda image: cv2.GaussianBlur(image, (0, 0), 4), 11.8, "blurred_frame"),
        (lambda image: cv2.GaussianBlur(image, (0, 0), 11.8), 11.8, "blurred_frame"),
        (lambda image: image, 118, "wrong_scale"),
        (lambda image: image, 23.6, "wrong_scale"),
        (lambda image: image, 4, "wrong_scale"),
    ],
)
def test_unreliable_image_has_warning(fast_counter, live_plate, perturb, px_per_mm, expected_code):
    assert expected_code in count_image(fast_counter, perturb(live_plate), px_per_mm)[1]


@pytest.mark.parametrize("gains", [(0.95, 1.2, 0.75), (0.25, 1.1, 1.3), (1.3, 0.25, 0.8)])
def test_lamp_color_changes_neither_count_nor_warnings(fast_counter, live_plate, gains):
    expected_count, _ = count_image(fast_counter, live_plate, 11.8)
    count, codes = count_image(fast_counter, cv2.transform(live_plate, np.diag(gains)), 11.8)
    assert count == pytest.approx(expected_count, rel=0.06)
    # This corner is at the density limit for occlusion, under any lamp.
    assert set(codes) <= {"piled_up"}


def test_non_plate_scene_is_flagged_unfamiliar(fast_counter):
    colors = np.random.default_rng(0).integers(0, 256, (12, 16, 3), np.uint8)
    image = cv2.resize(colors, (782, 576), interpolation=cv2.INTER_NEAREST)
    assert "unfamiliar_frame" in count_image(fast_counter, image, 10)[1]


def test_dim_plate_is_flagged_for_bundle_without_normalization():
    counter = InsectCounter(open_bundle(FIXTURES / "bundle"))
    assert "dark_frame" in count_image(counter, PLATE.image // 5, 10)[1]


def test_fogged_sweep_is_published_as_lower_bound_with_its_fault(tmp_path):
    plate = replace(PLATE, image=add_fog(PLATE.image, 0.15))
    with simulate_station(plate, build_station_config(tmp_path)) as station:
        ((_, message),) = run_single_sweep(station.config)
    assert not message.complete
    assert message.is_lower_bound
    assert message.cause.code == "low_contrast"
    assert message.stops_observed == message.stops_planned
