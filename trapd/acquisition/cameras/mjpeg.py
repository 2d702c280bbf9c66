"""Reads MJPEG over HTTP. Each frame is decoded on its own, and so has its true size."""

import math
import re
import time
from collections.abc import Iterable, Iterator
from itertools import takewhile

import requests

from trapd.acquisition.cameras.http_client import check_image_bytes, read_chunks
from trapd.core.faults import CameraError
from trapd.utils.arrays import ImageArray
from trapd.vision.image_io import ImageDecodeError, decode_image

START_OF_IMAGE = 0xD8
END_OF_IMAGE = 0xD9
# Any marker but a stuffed byte, a restart marker or fill, all of which occur inside the compressed data.
_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd8-\xfe]")
# A marker and the length of its segment.
_SEGMENT_HEADER_BYTES = 4


class MjpegReader:
    """A `VideoReader` for the body of `response`, which it closes."""

    def __init__(self, response: requests.Response, timeout_s: float) -> None:
        self._response = response
        self._timeout_s = timeout_s
        self._deadline_s = math.inf
        # A stream that sends data but no JPEG must end too.
        chunks = takewhile(lambda _: time.monotonic() < self._deadline_s, read_chunks(response))
        self._jpegs = split_jpegs(chunks)
        self._jpeg = b""

    def grab(self) -> bool:
        self._deadline_s = time.monotonic() + self._timeout_s
        try:
            self._jpeg = next(self._jpegs)
        except (StopIteration, CameraError):
            return False
        return True

    def retrieve(self) -> tuple[bool, ImageArray | None]:
        try:
            return True, decode_image(self._jpeg)
        except ImageDecodeError:
            return False, None

    def release(self) -> None:
        self._response.close()


def split_jpegs(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Yield each JPEG in a byte stream as soon as it ends, and skip any that is cut short.

    It follows the JPEGs' own markers, since cameras get multipart boundaries and lengths wrong.
    """
    buffer = bytearray()
    position = 0
    # Whether `buffer` begins with the start of a JPEG.
    is_in_image = False
    for chunk in chunks:
        buffer += chunk
        check_image_bytes(len(buffer))
        while match := _MARKER.search(buffer, position):
            start, position = match.span()
            marker = buffer[start + 1]
            if marker == START_OF_IMAGE:
                del buffer[:start]
                position = 2
                is_in_image = True
            elif is_in_image and marker == END_OF_IMAGE:
                yield bytes(buffer[:position])
                is_in_image = False
            elif is_in_image:
                if len(buffer) < start + _SEGMENT_HEADER_BYTES:
                    position = start
                    break
                # A segment may hold a thumbnail, with markers of its own.
                position += int.from_bytes(buffer[position : position + 2], "big")
        else:
            # The last byte may be the first half of a marker.
            position = max(position, len(buffer) - 1)
