"""Runs inside the guest of `test_v4l2_vivid.py`, and prints what trapd observes of the vivid driver."""

import fcntl
import json
import struct
import time
from pathlib import Path
from threading import Event

import cv2

from trapd.acquisition.cameras.worker import CameraWorker
from trapd.acquisition.fixed_source import FixedCameraSource
from trapd.config.station import CameraConfig, StationLampConfig, SweepConfig
from trapd.core.faults import CameraError

DEVICE_PATH = Path("/dev/video0")
VIDIOC_S_CTRL = 0xC008561C
# vivid's private controls, and their values.
TEST_PATTERN_CONTROL = 0x00F0F000
OVERLAY_TEXT_CONTROL = 0x00F0F001
DISCONNECT_CONTROL = 0x00F0F041
COLOR_BARS_PATTERN = 0
PATTERNS_BY_BGR_CHANNEL = (9, 8, 7)
ALL_TEXT = 0
NO_TEXT = 2
SCENE_CHANGE_COUNT = 12


def set_control(control_id, value):
    with DEVICE_PATH.open("rb", buffering=0) as device:
        fcntl.ioctl(device, VIDIOC_S_CTRL, struct.pack("Ii", control_id, value))


def build_config(**overrides):
    return CameraConfig(**{"source": str(DEVICE_PATH), "width_px": 320, "height_px": 180} | overrides)


def count_stale_images(capture_image):
    """Change the scene's color before each capture, and count the images that show an earlier one."""
    capture_image()
    stale_count = 0
    for index in range(SCENE_CHANGE_COUNT):
        channel = index % 3
        time.sleep(0.3)
        set_control(TEST_PATTERN_CONTROL, PATTERNS_BY_BGR_CHANNEL[channel])
        if capture_image()[-1, -1].argmax() != channel:
            stale_count += 1
    return stale_count


def get_fault_code(camera):
    try:
        camera.capture_image()
    except CameraError as error:
        return error.fault.code
    return None


def observe_fault(**overrides):
    with CameraWorker(build_config(**overrides)) as camera:
        return get_fault_code(camera)


def observe_camera():
    capture = cv2.VideoCapture(str(DEVICE_PATH), cv2.CAP_V4L2)
    yield "opencv_stale_count", count_stale_images(lambda: capture.read()[1])
    capture.release()
    with CameraWorker(build_config()) as camera:
        yield "trapd_stale_count", count_stale_images(camera.capture_image)
    set_control(TEST_PATTERN_CONTROL, COLOR_BARS_PATTERN)
    config = build_config(width_px=640, height_px=480, px_per_mm=4)
    with FixedCameraSource(config, StationLampConfig(), SweepConfig(), Event()) as source:
        yield "fixed_camera_shapes", [frame.image.shape for frame in source.acquire_frames()]
    yield "unsupported_size", observe_fault(width_px=782, height_px=576)
    yield "unsupported_exposure", observe_fault(exposure=100)
    yield "unsupported_focus", observe_fault(lens_focus=10)
    # The overlay's timestamp is all that changes between frames.
    set_control(OVERLAY_TEXT_CONTROL, NO_TEXT)
    yield "frozen", observe_fault(timeout_s=4)
    set_control(OVERLAY_TEXT_CONTROL, ALL_TEXT)
    with CameraWorker(build_config()) as camera:
        yield "reopened", get_fault_code(camera)
        set_control(DISCONNECT_CONTROL, 1)
        yield "disconnected", get_fault_code(camera)


if __name__ == "__main__":
    for observation in observe_camera():
        print("OBSERVED", json.dumps(observation), flush=True)
