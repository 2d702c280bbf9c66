"""Cameras with an HTTP URL that returns one image for each request."""

import time
from collections.abc import Generator

from trapd.acquisition.cameras.http_client import (
    CameraHttpClient,
    check_image_bytes,
    get_content_type,
    read_chunks,
)
from trapd.config.camera_url import parse_camera_url
from trapd.config.station import CameraConfig
from trapd.core.faults import CameraError, FaultCode
from trapd.utils.arrays import ImageArray
from trapd.vision.image_io import ImageDecodeError, decode_image


class SnapshotCamera:
    def __init__(self, config: CameraConfig) -> None:
        self._client = CameraHttpClient(parse_camera_url(config.source), config.timeout_s)
        self._timeout_s = config.timeout_s

    def read_images(self, not_before_s: float) -> Generator[ImageArray, None, None]:
        while True:
            try:
                yield decode_image(self._fetch_snapshot())
            except ImageDecodeError:
                raise CameraError(
                    FaultCode.CAMERA_LOST,
                    "The camera's response is not a complete image.",
                    "Open the URL in [camera] source in a browser to check it.",
                ) from None

    def close(self) -> None:
        self._client.close()

    def _fetch_snapshot(self) -> bytes:
        with self._client.open_response() as response:
            content_type = get_content_type(response)
            if content_type.startswith(("multipart/", "video/")):
                raise CameraError(
                    FaultCode.CAMERA_LOST,
                    f"The camera's URL returns {content_type}; expected an image.",
                    'Set [camera] kind = "stream".',
                )
            deadline_s = time.monotonic() + self._timeout_s
            content = bytearray()
            for chunk in read_chunks(response):
                content += chunk
                check_image_bytes(len(content))
                if time.monotonic() > deadline_s:
                    raise CameraError(
                        FaultCode.CAMERA_HUNG,
                        f"The camera sent only {len(content)} bytes of its image in {self._timeout_s:g} s.",
                        "Check its network, or increase [camera] timeout_s.",
                    )
            return bytes(content)
