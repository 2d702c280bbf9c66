"""Runs a camera on its own thread, so that a hung driver cannot block the rig's heartbeat."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import closing
from queue import SimpleQueue
from threading import Event, Thread
from typing import NamedTuple

import numpy as np

from trapd.acquisition.cameras import Camera, open_camera
from trapd.config.station import CameraConfig
from trapd.core.faults import CameraError, FaultCode
from trapd.utils.arrays import ImageArray

# Waits for an event with a timeout in seconds, and returns whether it was set.
WaitFunction = Callable[[float, Event], bool]
FREEZE_POLL_INTERVAL_S = 0.03
JOIN_TIMEOUT_S = 0.5


class _CaptureRequest(NamedTuple):
    not_before_s: float
    result: Future[ImageArray]


class _CameraThread(Thread):
    """Opens the camera and serves `requests` until it receives None."""

    def __init__(self, config: CameraConfig) -> None:
        super().__init__(name="camera", daemon=True)
        self._config = config
        self.requests: SimpleQueue[_CaptureRequest | None] = SimpleQueue()

    def run(self) -> None:
        requests = iter(self.requests.get, None)
        try:
            camera = open_camera(self._config)
        except Exception as error:
            for request in requests:
                request.result.set_exception(error)
            return
        with closing(camera):
            for request in requests:
                try:
                    image = _read_live_image(camera, request.not_before_s, self._config.timeout_s)
                    request.result.set_result(image)
                except Exception as error:
                    request.result.set_exception(error)


def _wait_for_event(timeout_s: float, event: Event) -> bool:
    return event.wait(timeout_s)


class CameraWorker:
    """Opens the camera on demand, and reopens it after any `CameraError`."""

    def __init__(self, config: CameraConfig, wait: WaitFunction = _wait_for_event) -> None:
        self._config = config
        self._wait = wait
        self._thread: _CameraThread | None = None

    def __enter__(self) -> "CameraWorker":
        self._ensure_thread()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_thread()

    def capture_image(self) -> ImageArray:
        """Return an image of the configured size that was exposed after this call began."""
        image = self.capture_image_of_any_size()
        try:
            _check_image_size(image, self._config)
        except CameraError:
            self._stop_thread()
            raise
        return image

    def capture_image_of_any_size(self) -> ImageArray:
        result: Future[ImageArray] = Future()
        done_event = Event()
        result.add_done_callback(lambda _: done_event.set())
        self._ensure_thread().requests.put(_CaptureRequest(time.monotonic(), result))
        # The driver's own timeouts, to open and to read, expire first and give a more specific error.
        timeout_s = 2 * self._config.timeout_s + self._config.stream_delay_s
        try:
            if not self._wait(timeout_s, done_event):
                raise CameraError(
                    FaultCode.CAMERA_HUNG,
                    f"Frame capture timed out after {timeout_s:g} s.",
                    "Reconnect the camera, or increase [camera] timeout_s.",
                )
            return result.result()
        except CameraError:
            self._stop_thread()
            raise

    def _ensure_thread(self) -> _CameraThread:
        if self._thread is None:
            self._thread = _CameraThread(self._config)
            self._thread.start()
        return self._thread

    def _stop_thread(self) -> None:
        """Stop the thread. A hung one is abandoned, and closes its camera if it ever resumes."""
        if self._thread is not None:
            self._thread.requests.put(None)
            self._thread.join(JOIN_TIMEOUT_S)
            self._thread = None


def _read_live_image(camera: Camera, not_before_s: float, timeout_s: float) -> ImageArray:
    """Return the first image that differs from the initial one.

    Sensor noise never repeats, so a difference proves that the image is neither frozen nor cached.
    """
    with closing(camera.read_images(not_before_s)) as images:
        first_image = next(images)
        deadline_s = time.monotonic() + timeout_s
        image = next(images)
        while np.array_equal(image, first_image) and not _is_fully_clipped(first_image):
            if time.monotonic() > deadline_s:
                raise CameraError(
                    FaultCode.CAMERA_FROZEN,
                    f"The camera's image has not changed for {timeout_s:g} s.",
                    "Switch the camera off and on.",
                )
            time.sleep(FREEZE_POLL_INTERVAL_S)
            image = next(images)
        return image


def _is_fully_clipped(image: ImageArray) -> bool:
    """Return whether `image` is all black or all white. That has no noise, and `check_frame` reports it."""
    return bool(image.max() == 0 or image.min() == 255)


def _check_image_size(image: ImageArray, config: CameraConfig) -> None:
    height_px, width_px = image.shape[:2]
    if (width_px, height_px) != (config.width_px, config.height_px):
        raise CameraError(
            FaultCode.CAMERA_SIZE,
            f"The camera's frames are {width_px}×{height_px} px; "
            f"expected {config.width_px}×{config.height_px}.",
            "Set [camera] width_px and height_px to match, then run `trapd calibrate`.",
        )
