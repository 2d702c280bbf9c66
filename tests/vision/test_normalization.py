import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from trapd.bundles.manifest import DEFAULT_FLAT_FIELD
from trapd.sim.synthetic_plate import generate_plate
from trapd.vision.normalization import PLATE_LEVEL, normalize_image

FRAME = generate_plate(size_mm=(78, 58)).image


def normalize_to_int(image):
    return normalize_image(image, 10, DEFAULT_FLAT_FIELD).astype(int)


def test_normalization_without_flat_field_returns_input():
    assert normalize_image(FRAME, 10, None) is FRAME


@given(st.tuples(*[st.floats(0.25, 1.3)] * 3))
def test_normalization_cancels_channel_gains(gains):
    difference = np.abs(normalize_to_int(cv2.transform(FRAME, np.diag(gains))) - normalize_to_int(FRAME))
    assert difference.mean() < 1.5
    assert difference.max() < 24


def test_normalization_cancels_gradient():
    shaded = (FRAME * np.linspace(0.6, 1.2, FRAME.shape[1])[:, None]).astype(np.uint8)
    difference = np.abs(normalize_to_int(shaded) - normalize_to_int(FRAME))
    assert np.quantile(difference[:, 200:-200], 0.99) <= 2
    # Within half a window of an edge, the median sees only one side of the gradient.
    assert np.quantile(difference, 0.99) <= 8


@given(st.integers(1, 90), st.integers(1, 90), st.tuples(*[st.integers(0, 255)] * 3), st.floats(2, 500))
def test_normalization_maps_uniform_plate_to_plate_level(height, width, color, px_per_mm):
    normalized = normalize_image(np.full((height, width, 3), color, np.uint8), px_per_mm, DEFAULT_FLAT_FIELD)
    assert normalized.shape == (height, width, 3)
    assert (normalized == PLATE_LEVEL).all()


def test_normalization_preserves_pale_markings_on_dark_plate():
    image = np.full((400, 400, 3), 25, np.uint8)
    image[200:210, 200:230] = np.repeat([90, 160, 240], 10)[:, None]
    levels = normalize_to_int(image)[205, [205, 215, 225], 1]
    assert PLATE_LEVEL + 50 < levels[0] < levels[1] - 8 < levels[2] - 16


@pytest.mark.parametrize("corner_px", [(0, 0), (280, 190)])
def test_plate_estimate_ignores_moth(corner_px):
    image = np.full((576, 782, 3), 180, np.uint8)
    left, top = corner_px
    image[top : top + 100, left : left + 300] = 60
    assert normalize_to_int(image)[top + 50, left + 20, 1] < 80
