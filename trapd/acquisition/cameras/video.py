"""Captures fresh images from a video, whose frames may have waited in a buffer."""

import math
import time
from collections import deque
from collections.abc import Generator
from itertools import pairwise
from queue import Empty, SimpleQueue
from statistics import median
from threading import Event, Thread
from typing import Protocol

import cv2

from trapd.core.faults import CameraError, FaultCode
from trapd.utils.arrays import ImageArray

# A stream may start with a burst of old frames, and auto-exposure needs time to converge.
WARM_UP_S = 1.0
WINDOW_INTERVAL_COUNT = 5
# Both are in frame periods: a lower mean interval is a burst, and a longer single interval is a stall.
MIN_MEAN_INTERVAL_PERIODS = 0.7
MAX_INTERVAL_PERIODS = 3.4
MAX_READER_CPU_FRACTION = 0.8


class ExposureTimeEstimator:
    """Computes a lower bound on each video frame's exposure time from the frames' arrival times.

    Drivers, networks and decoders all buffer frames, and none reports its latency. But a draining buffer
    delivers faster than the frame rate, a filling one leaves a long interval, and a reader that cannot keep
    up is never idle.
    """

    def __init__(self, opened_s: float) -> None:
        self._warm_up_end_s = opened_s + WARM_UP_S
        self._first_arrival_s = math.nan
        self._frame_count = 0
        self._arrivals_s: deque[float] = deque(maxlen=WINDOW_INTERVAL_COUNT + 1)
        self._cpu_times_s: deque[float] = deque(maxlen=WINDOW_INTERVAL_COUNT + 1)

    def add_frame(self, arrival_s: float, cpu_time_s: float) -> float:
        """Record a frame, and return the earliest time at which it can have been exposed, or -inf if unknown.

        `cpu_time_s` is the reader thread's CPU clock.
        """
        if arrival_s < self._warm_up_end_s:
            return -math.inf
        if self._frame_count == 0:
            self._first_arrival_s = arrival_s
        self._frame_count += 1
        self._arrivals_s.append(arrival_s)
        self._cpu_times_s.append(cpu_time_s)
        if self._frame_count <= WINDOW_INTERVAL_COUNT:
            return -math.inf
        period_s = (arrival_s - self._first_arrival_s) / (self._frame_count - 1)
        intervals_s = [later - earlier for earlier, later in pairwise(self._arrivals_s)]
        if self._has_backlog(intervals_s, period_s):
            return -math.inf
        # The most delayed frame in the window bounds the latency of the newest.
        step_s = min(period_s, median(intervals_s))
        latency_s = max(
            arrival_s - earlier_s - age * step_s for age, earlier_s in enumerate(reversed(self._arrivals_s))
        )
        # One period for the exposure, and one for the transfer.
        return arrival_s - latency_s - 2 * period_s

    def _has_backlog(self, intervals_s: list[float], period_s: float) -> bool:
        window_s = sum(intervals_s)
        is_burst = window_s < MIN_MEAN_INTERVAL_PERIODS * WINDOW_INTERVAL_COUNT * period_s
        is_stalled = max(intervals_s) > MAX_INTERVAL_PERIODS * period_s
        is_saturated = self._cpu_times_s[-1] - self._cpu_times_s[0] > MAX_READER_CPU_FRACTION * window_s
        return is_burst or is_stalled or is_saturated


class VideoReader(Protocol):
    """The part of `cv2.VideoCapture` that `VideoCamera` uses."""

    def grab(self) -> bool: ...
    def retrieve(self) -> tuple[bool, ImageArray | None]: ...
    def release(self) -> None: ...


class VideoCamera:
    """Grabs frames continuously on a thread, so that no buffer fills, and decodes only the requested ones.

    `stream_delay_s` is the constant latency, which arrival times cannot reveal.
    """

    def __init__(self, reader: VideoReader, timeout_s: float, stream_delay_s: float) -> None:
        self._reader = reader
        self._timeout_s = timeout_s
        self._stream_delay_s = stream_delay_s
        # The earliest exposure time of the requested frame, or None if none is requested.
        self._requested_not_before_s: float | None = None
        # None marks the end of the video.
        self._images: SimpleQueue[ImageArray | None] = SimpleQueue()
        self._close_event = Event()
        self._thread = Thread(target=self._read_continuously, name="camera-reader", daemon=True)
        self._thread.start()

    def read_images(self, not_before_s: float) -> Generator[ImageArray, None, None]:
        yield self._request_image(not_before_s + self._stream_delay_s, self._timeout_s + self._stream_delay_s)
        # Frames arrive in order, so any that follows a fresh one is fresh.
        while True:
            yield self._request_image(-math.inf, self._timeout_s)

    def close(self) -> None:
        self._close_event.set()
        self._thread.join()

    def _request_image(self, not_before_s: float, timeout_s: float) -> ImageArray:
        self._requested_not_before_s = not_before_s
        try:
            image = self._images.get(timeout=timeout_s)
        except Empty:
            raise CameraError(
                FaultCode.CAMERA_HUNG,
                f"The camera delivered no fresh frame within {timeout_s:g} s.",
                "Check its cable, or lower its frame rate or frame size.",
            ) from None
        if image is None:
            raise CameraError(
                FaultCode.CAMERA_LOST, "The camera's video ended.", "Check its power and its cable."
            )
        return image

    def _read_continuously(self) -> None:
        estimator = ExposureTimeEstimator(opened_s=time.monotonic())
        try:
            while not self._close_event.is_set() and self._reader.grab():
                earliest_exposure_s = estimator.add_frame(time.monotonic(), time.thread_time())
                not_before_s = self._requested_not_before_s
                if not_before_s is not None and earliest_exposure_s >= not_before_s:
                    is_decoded, image = self._reader.retrieve()
                    if is_decoded:
                        self._requested_not_before_s = None
                        self._images.put(image)
        finally:
            self._reader.release()
            self._images.put(None)


def get_frame_size_px(capture: cv2.VideoCapture) -> tuple[int, int]:
    return round(capture.get(cv2.CAP_PROP_FRAME_WIDTH)), round(capture.get(cv2.CAP_PROP_FRAME_HEIGHT))
