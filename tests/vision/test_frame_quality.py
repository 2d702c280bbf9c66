import cv2
import numpy as np
import pytest

from trapd.core.detections import Detections
from trapd.core.faults import FaultCode, InvalidFrameError
from trapd.sim.synthetic_plate import generate_plate
from trapd.vision.frame_quality import check_frame, is_duplicate_frame, is_steady
from trapd.vision.image_io import read_image

FRAME = generate_plate(size_mm=(78, 58)).image
VALID_FRAMES = {
    "bare": np.full_like(FRAME, 180),
    "plain": FRAME,
    "dim": FRAME // 3,
    "dark plate": FRAME // 6,
    "rim": cv2.line(np.full_like(FRAME, 180), (0, 40), (780, 70), (30, 30, 30), 12),
}
INVALID_FRAMES = {
    "black": (FRAME // 10, FaultCode.DARK_FRAME),
    "overexposed": (cv2.convertScaleAbs(FRAME, alpha=2), FaultCode.BRIGHT_FRAME),
    "out of focus": (cv2.GaussianBlur(FRAME, (0, 0), 4), FaultCode.BLURRED_FRAME),
    "motion blur": (cv2.blur(FRAME, (1, 20)), FaultCode.BLURRED_FRAME),
    "out of focus with dead pixels": (
        cv2.rectangle(cv2.GaussianBlur(FRAME, (0, 0), 6), (9, 9), (10, 10), (0, 0, 0)),
        FaultCode.BLURRED_FRAME,
    ),
}


def make_detections(*left_edges_px):
    boxes_px = np.array([[left, 0, left + 40, 40] for left in left_edges_px], float).reshape(-1, 4)
    return Detections(boxes_px, ("brown",) * len(boxes_px), np.ones(len(boxes_px)))


@pytest.mark.parametrize("name", VALID_FRAMES)
def test_check_frame_accepts_countable_frame(name):
    check_frame(VALID_FRAMES[name], 10)


@pytest.mark.parametrize("name", INVALID_FRAMES)
def test_check_frame_rejects_frame_that_could_hide_insects(name):
    image, expected_code = INVALID_FRAMES[name]
    with pytest.raises(InvalidFrameError) as raised:
        check_frame(image, 10)
    assert raised.value.fault.code == expected_code


@pytest.mark.parametrize(
    ("name", "px_per_mm"), [("bycatch", 11.8), ("mixed-plates", 11.8), ("sticky-cards", 10)]
)
def test_check_frame_accepts_real_frames_from_bare_to_occluded(data_directory, name, px_per_mm):
    paths = sorted((data_directory / name / "val").glob("*.jpg"))[:8]
    assert paths
    for image in map(read_image, paths):
        for top in (100, 900):
            check_frame(image[top : top + 576, 700:1482], px_per_mm)


def test_is_steady_tolerates_local_motion_but_not_translation():
    image = generate_plate().image
    locally_moved = image.copy()
    locally_moved[:250, :250] = image[4:254, :250]
    assert not np.array_equal(locally_moved, image)
    assert is_steady(image, locally_moved)
    assert not is_steady(image, np.roll(image, 1, axis=1))


@pytest.mark.parametrize(
    ("previous", "current", "expected"),
    [
        ((), (), False),
        ((0, 100, 200, 300), (2, 100, 200, 300), True),
        ((0, 100, 200, 300), (0, 100, 200, 400), True),
        ((0, 100, 200, 300), (0, 100), False),
        ((0, 100, 200, 300), (10, 110, 210, 310), False),
    ],
)
def test_duplicate_frame_requires_most_boxes_to_coincide(previous, current, expected):
    assert is_duplicate_frame(make_detections(*previous), make_detections(*current)) == expected
