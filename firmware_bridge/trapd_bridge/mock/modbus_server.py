"""The mock PLC's Modbus server: ASCII, RTU and TCP framing, and a Delta DVP's functions and exceptions."""

import struct
from dataclasses import dataclass

from pymodbus.framer import FramerAscii

from trapd_bridge import serial_frames
from trapd_bridge.devices import ADDRESS_BLOCKS, BIT_KINDS, WORD_KINDS
from trapd_bridge.mock.memory import Memory
from trapd_bridge.modbus import EXCEPTION_BIT, ExceptionCode, FunctionCode

MAX_BIT_COUNT = 256
MAX_WORD_COUNT = 100
_COIL_KINDS = "SYTMC"
_COIL_ON = 0xFF00
# The device kinds that each function can access. Inputs are read only by function 2, and there is no 4.
_DEVICE_KINDS: dict[int, str] = {
    FunctionCode.READ_COILS: _COIL_KINDS,
    FunctionCode.READ_DISCRETE_INPUTS: BIT_KINDS,
    FunctionCode.READ_HOLDING_REGISTERS: WORD_KINDS,
    FunctionCode.WRITE_COIL: _COIL_KINDS,
    FunctionCode.WRITE_REGISTER: WORD_KINDS,
    FunctionCode.WRITE_COILS: _COIL_KINDS,
    FunctionCode.WRITE_REGISTERS: WORD_KINDS,
}
_SINGLE_WRITES = (FunctionCode.WRITE_COIL, FunctionCode.WRITE_REGISTER)
_MULTIPLE_WRITES = (FunctionCode.WRITE_COILS, FunctionCode.WRITE_REGISTERS)


@dataclass(frozen=True)
class Request:
    unit_id: int
    # The protocol data unit: the function code and its data.
    pdu: bytes
    is_checksum_valid: bool = True
    transaction_id: bytes = b""


def get_frame_size(protocol: str, buffer: bytes) -> int | None:
    """Return the size of the first request frame in `buffer`, or None if it is incomplete."""
    if protocol == "ascii":
        return buffer.find(b"\n") + 1 or None
    if protocol == "tcp":
        size = 6 + int.from_bytes(buffer[4:6], "big")
    elif len(buffer) > 1 and buffer[1] in _MULTIPLE_WRITES:
        size = 9 + int.from_bytes(buffer[6:7], "big")
    else:
        size = 8
    return size if len(buffer) >= size else None


def decode_frame(protocol: str, frame: bytes) -> Request | None:
    """Return the request in `frame`, or None for line noise, to which a PLC does not respond."""
    if protocol == "tcp":
        return Request(frame[6], frame[7:], transaction_id=frame[:2]) if len(frame) > 7 else None
    if protocol == "rtu":
        message = frame[:-2]
        is_checksum_valid = frame == serial_frames.encode_frame(protocol, message)
    else:
        try:
            content = bytes.fromhex(frame.rpartition(b":")[2].decode("ascii"))
        except ValueError:
            return None
        message = content[:-1]
        is_checksum_valid = content[-1:] == bytes([FramerAscii.compute_LRC(message)])
    return Request(message[0], message[1:], is_checksum_valid) if len(message) > 1 else None


def encode_frame(protocol: str, request: Request, response_pdu: bytes) -> bytes:
    """Return the frame that carries the response to `request`."""
    message = bytes([request.unit_id]) + response_pdu
    if protocol == "tcp":
        return request.transaction_id + len(message).to_bytes(4, "big") + message
    return serial_frames.encode_frame(protocol, message)


def encode_exception(function_code: int, exception_code: ExceptionCode) -> bytes:
    return bytes([function_code | EXCEPTION_BIT, exception_code])


def handle_request(memory: Memory, pdu: bytes, max_word_count: int = MAX_WORD_COUNT) -> bytes:
    """Execute the request `pdu` on `memory`, and return the response's PDU."""
    function_code = pdu[0]
    exception_code = _validate_request(pdu, max_word_count)
    if exception_code is not None:
        return encode_exception(function_code, exception_code)
    # The second field is the count, or for a single write, the value.
    address, count = struct.unpack_from(">HH", pdu, 1)
    span = slice(address, address + count)
    match function_code:
        case FunctionCode.READ_COILS | FunctionCode.READ_DISCRETE_INPUTS:
            byte_count = (count + 7) // 8
            packed_bits = sum(1 << index for index, bit in enumerate(memory.bits[span]) if bit)
            return bytes([function_code, byte_count]) + packed_bits.to_bytes(byte_count, "little")
        case FunctionCode.READ_HOLDING_REGISTERS:
            return struct.pack(f">BB{count}H", function_code, 2 * count, *memory.words[span])
        case FunctionCode.WRITE_COIL | FunctionCode.WRITE_REGISTER:
            value = int.from_bytes(pdu[3:5], "big")
            if function_code == FunctionCode.WRITE_REGISTER:
                memory.words[address] = value
            elif value in (0, _COIL_ON):
                memory.bits[address] = value == _COIL_ON
            else:
                return encode_exception(function_code, ExceptionCode.ILLEGAL_VALUE)
        case FunctionCode.WRITE_COILS:
            packed_bits = int.from_bytes(pdu[6:], "little")
            memory.bits[span] = [bool((packed_bits >> index) & 1) for index in range(count)]
        case FunctionCode.WRITE_REGISTERS:
            memory.words[span] = struct.unpack_from(f">{count}H", pdu, 6)
    # The response to a write echoes the request's header.
    return pdu[:5]


def _validate_request(pdu: bytes, max_word_count: int) -> ExceptionCode | None:
    function_code = pdu[0]
    if function_code not in _DEVICE_KINDS:
        return ExceptionCode.ILLEGAL_FUNCTION
    if len(pdu) < 5:
        return ExceptionCode.CORRUPT_REQUEST
    address, count = struct.unpack_from(">HH", pdu, 1)
    if function_code in _SINGLE_WRITES:
        count = 1
    device_kinds = _DEVICE_KINDS[function_code]
    is_word_access = device_kinds == WORD_KINDS
    max_count = max_word_count if is_word_access else MAX_BIT_COUNT
    if not 1 <= count <= max_count:
        return ExceptionCode.ILLEGAL_VALUE
    byte_count = 2 * count if is_word_access else (count + 7) // 8
    expected_size = 6 + byte_count if function_code in _MULTIPLE_WRITES else 5
    if len(pdu) != expected_size:
        return ExceptionCode.CORRUPT_REQUEST
    blocks = (block for kind in device_kinds for block in ADDRESS_BLOCKS[kind])
    if not any(0 <= address - block.first_address <= block.size - count for block in blocks):
        return ExceptionCode.ILLEGAL_ADDRESS
    return None
