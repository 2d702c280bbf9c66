"""Modbus ASCII and RTU frames, and the search for a response among echoes, noise and stale frames."""

import re
from typing import NamedTuple

from pymodbus.framer import FramerAscii, FramerRTU

from trapd_bridge.modbus import EXCEPTION_BIT


class ResponseShape(NamedTuple):
    """What a request determines of its response."""

    # The unit id, the function code, and the fields that follow from the request.
    header: bytes
    data_size: int


def encode_frame(protocol: str, message: bytes) -> bytes:
    """Return the frame for `message`, which is a unit id and a PDU."""
    if protocol == "rtu":
        return message + FramerRTU.compute_CRC(message).to_bytes(2, "big")
    return f":{message.hex()}{FramerAscii.compute_LRC(message):02x}\r\n".upper().encode()


def find_response(protocol: str, received: bytes, request_frame: bytes, shape: ResponseShape) -> bytes | None:
    """Return the first message in `received` that has `shape`, or is an exception response, or None."""
    unit_id, function_code = shape.header[:2]
    exception_shape = ResponseShape(bytes([unit_id, function_code | EXCEPTION_BIT]), data_size=1)
    frame_pattern = b"|".join(_build_frame_pattern(protocol, each) for each in (shape, exception_shape))
    # An echo is consumed whole. The lookahead lets a valid frame overlap a corrupt one.
    pattern = b"%b|(?=(%b))" % (re.escape(request_frame), frame_pattern)
    for match in re.finditer(pattern, received, re.DOTALL):
        if frame := match[1]:
            message = frame[:-2] if protocol == "rtu" else bytes.fromhex(frame[1:-4].decode())
            if encode_frame(protocol, message) == frame:
                return message
    return None


def _build_frame_pattern(protocol: str, shape: ResponseShape) -> bytes:
    if protocol == "rtu":
        return b"%b.{%d}" % (re.escape(shape.header), shape.data_size + 2)
    return b":%b[0-9A-F]{%d}\r\n" % (shape.header.hex().upper().encode(), 2 * shape.data_size + 2)
