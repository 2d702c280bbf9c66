"""Captures a valid image at the rig's current stop, after the dwell."""

import time
from contextlib import suppress

from trapd.acquisition.cameras.worker import CameraWorker
from trapd.config.station import SweepConfig
from trapd.core.faults import InvalidFrameError
from trapd.utils.arrays import ImageArray
from trapd.vision.frame_quality import check_frame, is_steady
from trapd_bridge.rig import Rig

RECAPTURE_COUNT = 2
RECAPTURE_DELAY_S = 0.2
# Unequal intervals, so that a periodic oscillation cannot be sampled at the same phase each time.
STEADINESS_INTERVALS_S = (0.07, 0.12)


def capture_valid_image(rig: Rig, camera: CameraWorker, config: SweepConfig, px_per_mm: float) -> ImageArray:
    """Return an image that passes `check_frame`. The last attempt always waits for the full dwell."""

    def capture_and_check(dwell_s: float) -> ImageArray:
        image = capture_after_dwell(rig, camera, dwell_s)
        check_frame(image, px_per_mm)
        return image

    initial_dwell_s = config.dwell_s
    if config.end_dwell_when_steady and _wait_until_steady(rig, camera, config.dwell_s):
        initial_dwell_s = 0
    for _ in range(RECAPTURE_COUNT):
        with suppress(InvalidFrameError):
            return capture_and_check(initial_dwell_s)
        rig.wait(RECAPTURE_DELAY_S)
    return capture_and_check(config.dwell_s)


def capture_after_dwell(rig: Rig, camera: CameraWorker, dwell_s: float) -> ImageArray:
    rig.wait_for_dwell(dwell_s)
    image = camera.capture_image()
    # The rig was polled during a slow capture. Verify that it is still in position with the lamp on.
    rig.wait_for_dwell(0)
    return image


def _wait_until_steady(rig: Rig, camera: CameraWorker, timeout_s: float) -> bool:
    """Return whether the image was steady over all of `STEADINESS_INTERVALS_S` within `timeout_s`."""
    deadline_s = time.monotonic() + timeout_s
    previous_image = camera.capture_image()
    steady_count = 0
    while steady_count < len(STEADINESS_INTERVALS_S) and time.monotonic() < deadline_s:
        rig.wait(STEADINESS_INTERVALS_S[steady_count])
        image = camera.capture_image()
        steady_count = steady_count + 1 if is_steady(previous_image, image) else 0
        previous_image = image
    return steady_count == len(STEADINESS_INTERVALS_S)
