import cv2
import numpy as np
import pytest

from support.fixed_station import SMALL_PLATE
from trapd.acquisition.length_calibration import Segment, compute_scale, find_target
from trapd.errors import TrapdError


def draw_card(image, center_px, size_px, angle_deg, level):
    """Return `image` with a slightly blurred rectangle on it."""
    corners = cv2.boxPoints((center_px, size_px, angle_deg))
    oversampled_mask = np.zeros(np.multiply(image.shape[:2], 4), np.uint8)
    cv2.fillPoly(oversampled_mask, [np.round(corners * 4).astype(np.int32)], 255)
    mask = cv2.resize(oversampled_mask, image.shape[1::-1], interpolation=cv2.INTER_AREA)
    alpha = cv2.GaussianBlur(mask, (0, 0), 1.2)[..., None] / np.float32(255)
    return (image * (1 - alpha) + level * alpha).astype(np.uint8)


@pytest.mark.parametrize("angle_deg", [0, 17, 90])
@pytest.mark.parametrize(("plate_gain", "card_level"), [(1, 30), (0.3, 220)])
def test_card_is_measured_among_insects(angle_deg, plate_gain, card_level):
    image = draw_card(SMALL_PLATE.image * plate_gain, (400, 300), (428, 270), angle_deg, card_level)
    assert compute_scale(image, find_target(image), 42.8) == pytest.approx(10, rel=0.007)


def test_card_is_measured_in_large_image_of_round_tray():
    image = np.full((600, 800, 3), 10, np.uint8)
    cv2.circle(image, (400, 300), 280, (210, 210, 210), cv2.FILLED)
    image = cv2.resize(draw_card(image, (380, 310), (300, 60), 40, 110), None, fx=4, fy=4)
    assert find_target(image).length_px == pytest.approx(1200, rel=0.007)


def test_card_on_rectangular_tray_is_ambiguous():
    image = draw_card(np.full((600, 800, 3), 10), (400, 300), (700, 500), 0, 210)
    with pytest.raises(TrapdError, match=r"2 rectangles.*--from 50,300 --to 750,300"):
        find_target(draw_card(image, (400, 300), (300, 100), 10, 40))


@pytest.mark.parametrize("center_px", [(100, 300), (2000, 300)], ids=["partly in view", "absent"])
def test_card_must_be_wholly_in_view(center_px):
    with pytest.raises(TrapdError, match="--from"):
        find_target(draw_card(SMALL_PLATE.image, center_px, (428, 270), 0, 30))


@pytest.mark.parametrize(
    ("end_px", "length_mm", "expected_detail"),
    [
        ((900, 0), 90, "outside"),
        ((np.nan, 0), 90, "outside"),
        ((30, 40), 5, "50 px"),
        ((600, 0), 0.06, "--length-mm"),
    ],
)
def test_implausible_length_is_rejected(end_px, length_mm, expected_detail):
    with pytest.raises(TrapdError, match=expected_detail):
        compute_scale(SMALL_PLATE.image, Segment((0, 0), end_px), length_mm)
