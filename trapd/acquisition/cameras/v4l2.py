"""USB and other V4L2 cameras, through OpenCV."""

import math
import os
from pathlib import Path

import cv2

from trapd.acquisition.cameras.video import VideoCamera, get_frame_size_px
from trapd.config.station import CameraConfig
from trapd.core.faults import CameraError, FaultCode

V4L2_EXPOSURE_MANUAL = 1
# Drivers round a control to its step size, and clamp it to its range without an error.
CONTROL_RELATIVE_TOLERANCE = 0.1
CONTROL_ABSOLUTE_TOLERANCE = 2


def open_v4l2_camera(config: CameraConfig) -> VideoCamera:
    # Resolved on every open, since a stable name points to another device once the camera is reconnected.
    capture = _open_v4l2_device(Path(config.source).resolve())
    try:
        _set_frame_size(capture, config.width_px, config.height_px)
        _set_controls(capture, config)
    except CameraError:
        capture.release()
        raise
    return VideoCamera(capture, config.timeout_s, stream_delay_s=0)


def _open_v4l2_device(device_path: Path) -> cv2.VideoCapture:
    if not device_path.exists():
        raise CameraError(
            FaultCode.CAMERA_LOST,
            "The camera's device file does not exist.",
            "Check its cable and [camera] source.",
        )
    if not os.access(device_path, os.R_OK | os.W_OK):
        raise CameraError(
            FaultCode.CAMERA_LOST,
            "This user has no permission to open the camera.",
            "Add the user to the video group.",
        )
    capture = cv2.VideoCapture(str(device_path), cv2.CAP_V4L2)
    if not capture.isOpened():
        raise CameraError(
            FaultCode.CAMERA_LOST,
            "The camera cannot be opened.",
            "Check that it is a V4L2 video device, and that no other program is using it.",
        )
    return capture


def _set_frame_size(capture: cv2.VideoCapture, width_px: int, height_px: int) -> None:
    def request_size() -> bool:
        capture.set(cv2.CAP_PROP_FRAME_WIDTH, width_px)
        capture.set(cv2.CAP_PROP_FRAME_HEIGHT, height_px)
        return get_frame_size_px(capture) == (width_px, height_px)

    # OpenCV prefers uncompressed video, in which many cameras do not offer their larger sizes.
    if not request_size():
        capture.set(cv2.CAP_PROP_FOURCC, cv2.VideoWriter.fourcc(*"MJPG"))
        request_size()


def _set_controls(capture: cv2.VideoCapture, config: CameraConfig) -> None:
    """Set the controls that a camera resets when it loses power. It may have no automatic modes."""
    capture.set(cv2.CAP_PROP_AUTOFOCUS, 0)
    if config.lens_focus >= 0:
        _set_control(capture, cv2.CAP_PROP_FOCUS, "lens_focus", config.lens_focus, unset_value=-1)
    if config.exposure:
        capture.set(cv2.CAP_PROP_AUTO_EXPOSURE, V4L2_EXPOSURE_MANUAL)
        # OpenCV returns -1 for a control that the camera lacks.
        if capture.get(cv2.CAP_PROP_AUTO_EXPOSURE) not in (-1, V4L2_EXPOSURE_MANUAL):
            raise _create_control_error("exposure", config.exposure, "its exposure stays automatic", 0)
        _set_control(capture, cv2.CAP_PROP_EXPOSURE, "exposure", config.exposure, unset_value=0)


def _set_control(capture: cv2.VideoCapture, property_id: int, key: str, value: int, unset_value: int) -> None:
    if not capture.set(property_id, value):
        raise _create_control_error(key, value, "it lacks that control or that value", unset_value)
    actual_value = capture.get(property_id)
    if not math.isclose(
        actual_value, value, rel_tol=CONTROL_RELATIVE_TOLERANCE, abs_tol=CONTROL_ABSOLUTE_TOLERANCE
    ):
        raise _create_control_error(key, value, f"it uses {actual_value:g} instead", unset_value)


def _create_control_error(key: str, value: int, reason: str, unset_value: int) -> CameraError:
    return CameraError(
        FaultCode.CAMERA_CONTROL,
        f"The camera rejects [camera] {key} = {value}: {reason}.",
        f"Choose a value that `v4l2-ctl --list-ctrls` allows, or {unset_value} to leave it to the camera.",
    )
