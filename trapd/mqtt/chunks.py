"""A station's request for a part of a bundle's file, and the office's response."""

import hashlib
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import Field, ValidationError

from trapd.errors import format_validation_error
from trapd.mqtt.broker_limits import BrokerLimits
from trapd.mqtt.desired_state import BundleFile, Digest, build_fleet_topic
from trapd.mqtt.payload import Payload
from trapd.mqtt.validation import InvalidMessageError

MAX_CHUNK_BYTES = 256 * 1024
MAX_REQUEST_BYTES = 1000
MAX_OFFSET = 2**40
# The file's SHA-256 digest and the offset. The data follows.
_HEADER = struct.Struct(">32sQ")


class ChunkRequest(Payload):
    sha256: Digest = Field(description="The file's digest, as in the desired state.")
    offset: int = Field(ge=0, le=MAX_OFFSET, description="The index of the first byte.")
    length_bytes: Annotated[int, Field(alias="length")] = Field(
        ge=1, le=MAX_CHUNK_BYTES, description="The maximum number of bytes."
    )


class Chunk(NamedTuple):
    sha256: str
    offset: int
    data: bytes

    def to_bytes(self) -> bytes:
        return _HEADER.pack(bytes.fromhex(self.sha256), self.offset) + self.data


def describe_files(files: Mapping[str, bytes]) -> dict[str, BundleFile]:
    """Return the value of `ModelTarget.files` for a bundle's contents, which are by file name."""
    return {
        name: BundleFile(size_bytes=len(content), sha256=hashlib.sha256(content).hexdigest())
        for name, content in files.items()
    }


def parse_chunk_request(payload: bytes) -> ChunkRequest:
    """Raise InvalidMessageError if `payload` is malformed."""
    if len(payload) > MAX_REQUEST_BYTES:
        raise InvalidMessageError(f"the request exceeds {MAX_REQUEST_BYTES} bytes")
    try:
        return ChunkRequest.from_json(payload)
    except ValidationError as error:
        raise InvalidMessageError(format_validation_error(error)[:200]) from None


def parse_chunk(payload: bytes) -> Chunk:
    """Raise InvalidMessageError if `payload` is malformed."""
    if not _HEADER.size < len(payload) <= _HEADER.size + MAX_CHUNK_BYTES:
        raise InvalidMessageError(f"a chunk must have 1 to {MAX_CHUNK_BYTES} bytes of data")
    digest, offset = _HEADER.unpack_from(payload)
    return Chunk(digest.hex(), offset, payload[_HEADER.size :])


def read_chunk(path: Path, request: ChunkRequest, station_id: str, limits: BrokerLimits) -> Chunk:
    """Return the requested part of the file at `path`, shortened to what the broker accepts."""
    max_data_bytes = limits.get_max_payload_bytes(build_fleet_topic(station_id, "chunk")) - _HEADER.size
    with path.open("rb") as file:
        file.seek(request.offset)
        data = file.read(max(min(request.length_bytes, max_data_bytes), 0))
    return Chunk(request.sha256, request.offset, data)
