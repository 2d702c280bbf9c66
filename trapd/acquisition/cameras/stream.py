"""Network streams: MJPEG over HTTP, and anything else that OpenCV's FFmpeg can read."""

import os
from collections.abc import Generator
from contextlib import closing
from itertools import chain

import cv2

from trapd.acquisition.cameras.http_client import CameraHttpClient, get_content_type
from trapd.acquisition.cameras.mjpeg import MjpegReader
from trapd.acquisition.cameras.video import VideoCamera, get_frame_size_px
from trapd.config.camera_url import CameraUrl, parse_camera_url
from trapd.config.station import CameraConfig
from trapd.core.faults import CameraError, FaultCode
from trapd.utils.arrays import ImageArray


class FfmpegCamera:
    """Reconnects after each capture, to confirm the frames' size.

    OpenCV rescales every frame to the size at which the stream opened, which would hide a change of scale.
    """

    def __init__(self, url: CameraUrl, config: CameraConfig) -> None:
        self._url = url
        self._config = config
        _bypass_proxy(url.host)
        self._size_px = self._connect()

    def read_images(self, not_before_s: float) -> Generator[ImageArray, None, None]:
        try:
            yield from self._video.read_images(not_before_s)
        except GeneratorExit:
            self._confirm_size()
            raise

    def close(self) -> None:
        self._video.close()

    def _confirm_size(self) -> None:
        self._video.close()
        width_px, height_px = self._connect()
        if (width_px, height_px) != self._size_px:
            raise CameraError(
                FaultCode.CAMERA_SIZE,
                f"The camera's stream changed from {self._size_px[0]}×{self._size_px[1]} px "
                f"to {width_px}×{height_px}.",
                "Fix the frame size in the camera's settings.",
            )

    def _connect(self) -> tuple[int, int]:
        """Open the stream, and return its frame size."""
        timeout_ms = round(self._config.timeout_s * 1000)
        properties = {
            cv2.CAP_PROP_OPEN_TIMEOUT_MSEC: timeout_ms,
            cv2.CAP_PROP_READ_TIMEOUT_MSEC: timeout_ms,
            # Each additional decoder thread adds one frame of latency.
            cv2.CAP_PROP_N_THREADS: 1,
        }
        capture = cv2.VideoCapture(
            self._url.format_with_credentials(), cv2.CAP_FFMPEG, list(chain.from_iterable(properties.items()))
        )
        if not capture.isOpened():
            raise CameraError(
                FaultCode.CAMERA_LOST,
                "The camera's stream cannot be opened.",
                "Check the camera's power, and the address and login in [camera] source.",
            )
        size_px = get_frame_size_px(capture)
        self._video = VideoCamera(capture, self._config.timeout_s, self._config.stream_delay_s)
        return size_px


def open_stream_camera(config: CameraConfig) -> VideoCamera | FfmpegCamera:
    url = parse_camera_url(config.source)
    if url.scheme in ("http", "https"):
        with closing(CameraHttpClient(url, config.timeout_s)) as client:
            response = client.open_response()
        content_type = get_content_type(response)
        if content_type.startswith("multipart/") or content_type.endswith(("jpeg", "jpg")):
            reader = MjpegReader(response, config.timeout_s)
            return VideoCamera(reader, config.timeout_s, config.stream_delay_s)
        response.close()
    return FfmpegCamera(url, config)


def _bypass_proxy(host: str) -> None:
    """Add `host` to `no_proxy`, which FFmpeg reads at each connection. Other hosts keep their proxy."""
    excluded_hosts = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or host
    if excluded_hosts != "*" and host not in excluded_hosts.split(","):
        excluded_hosts += f",{host}"
    os.environ["no_proxy"] = excluded_hosts
