"""The Modbus client on lines that echo, add noise, and lose or delay frames."""

import struct
from contextlib import closing, contextmanager, suppress
from itertools import count

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from support.serial_lines import Exchange, run_scripted_line
from trapd_bridge.devices import RUNNING, Device
from trapd_bridge.modbus import InvalidResponseError, ModbusError, NoResponseError
from trapd_bridge.modbus_client import ModbusClient
from trapd_bridge.serial_frames import ResponseShape, encode_frame, find_response

on_each_protocol = pytest.mark.parametrize("protocol", ["ascii", "rtu"])
on_each_medium = pytest.mark.parametrize("medium", ["pty", "socket"])
FIRST_REGISTER = Device("D", 100)
# Random bytes, and fragments that resemble the start or end of a frame.
FRAGMENTS = [
    b"\0" * 13,
    b"\xff",
    b":",
    b":01",
    b":0103",
    b"\r\n",
    b"\x01",
    b"\x01\x03",
    b"\x01\x83",
    b"\x01\x10",
]
NOISE = st.lists(st.binary(max_size=8) | st.sampled_from(FRAGMENTS), max_size=3).map(b"".join)
WORDS = st.lists(st.integers(0, 0xFFFF), min_size=1, max_size=20)


def build_exchanges(*outcomes):
    return st.builds(Exchange, NOISE, NOISE, NOISE, st.sampled_from(outcomes), st.sampled_from([1, 7, 1024]))


@contextmanager
def open_client(protocol, medium="pty", reply_timeout_s=0.05):
    with (
        run_scripted_line(protocol, medium, reply_timeout_s) as (config, line),
        closing(ModbusClient(config)) as client,
    ):
        yield client, line


def compute_response_crc(first_device, word_count):
    return encode_frame("rtu", struct.pack(">BBHH", 1, 16, first_device.address, word_count))[-2:]


def get_words(line, first_device, word_count):
    return line.memory.words[first_device.address : first_device.address + word_count]


@on_each_protocol
@on_each_medium
def test_every_request_succeeds_despite_echo_and_noise(protocol, medium):
    with open_client(protocol, medium, reply_timeout_s=10) as (client, line):

        @settings(max_examples=30)
        @given(st.booleans(), build_exchanges("delivered"), WORDS, st.booleans())
        # A valid RTU frame stays valid when zeros follow, and this read's echo has its response's header.
        @example(True, Exchange(noise_before_response=b"\0" * 13), [7] * 8, True)
        def check_round_trip(has_echo, exchange, words, bit):
            line.has_echo = has_echo
            line.default_exchange = exchange
            line.memory.bits[RUNNING.address] = bit
            assert client.read_bit(RUNNING) == bit
            client.write_registers(FIRST_REGISTER, words)
            assert get_words(line, FIRST_REGISTER, len(words)) == words
            assert client.read_registers(FIRST_REGISTER, len(words)) == words

        check_round_trip()


@on_each_protocol
@on_each_medium
def test_stale_or_echoed_frame_is_never_taken_for_response(protocol, medium, monkeypatch):
    # pyserial sleeps 0.3 s on closing a socket.
    monkeypatch.setattr("serial.urlhandler.protocol_socket.time", type("Time", (), {"sleep": lambda _: None}))
    values = count(1)
    successes = []
    with open_client(protocol, medium) as (client, line):
        exchanges = build_exchanges("delivered", "late", "lost", "corrupt")

        @settings(max_examples=12)
        @given(st.booleans(), st.lists(st.tuples(st.booleans(), exchanges), min_size=3, max_size=6))
        @example(False, [(False, Exchange(outcome="late")), (False, Exchange()), (False, Exchange())])
        @example(True, [(True, Exchange(outcome="late")), (True, Exchange(outcome="lost"))])
        @example(True, [(True, Exchange(outcome="lost")), (True, Exchange())])
        def check_operations(has_echo, operations):
            line.has_echo = has_echo
            line.script.clear()
            line.script.extend(exchange for _, exchange in operations)
            for is_write, _ in operations:
                value = next(values)
                with suppress(ModbusError):
                    if is_write:
                        client.write_registers(FIRST_REGISTER, [value])
                        assert get_words(line, FIRST_REGISTER, 1) == [value]
                    else:
                        line.memory.words[(FIRST_REGISTER + 1).address] = value
                        assert client.read_registers(FIRST_REGISTER + 1, 1) == [value]
                    successes.append(value)

        check_operations()
    assert successes


@pytest.mark.parametrize("has_echo", [False, True])
def test_rtu_write_that_starts_with_its_own_response_is_confirmed_only_by_plc(has_echo):
    candidates = ((Device("D", number), word_count) for number in range(4000) for word_count in range(1, 17))
    # The request's byte count and first data byte equal the response's CRC.
    device, word_count = next(each for each in candidates if compute_response_crc(*each)[0] == 2 * each[1])
    words = [compute_response_crc(device, word_count)[1] << 8] * word_count
    with open_client("rtu", reply_timeout_s=0.5) as (client, line):
        line.has_echo = has_echo
        line.default_exchange = Exchange(chunk_size=1)
        client.read_bit(RUNNING)
        client.write_registers(device, words)
        assert get_words(line, device, word_count) == words
        line.script.append(Exchange(outcome="lost", chunk_size=1))
        with pytest.raises(ModbusError):
            client.write_registers(device, words)


@pytest.mark.parametrize(
    ("protocol", "medium", "has_echo"),
    [("ascii", "pty", False), ("ascii", "pty", True), ("rtu", "socket", True), ("tcp", "socket", False)],
)
@pytest.mark.parametrize(
    ("noise", "expected_error"), [(b"", NoResponseError), (b"\xf8" * 9, InvalidResponseError)]
)
def test_silence_and_garbage_raise_different_errors(protocol, medium, has_echo, noise, expected_error):
    with open_client(protocol, medium, reply_timeout_s=0.3) as (client, line):
        line.has_echo = has_echo
        line.default_exchange = Exchange(noise_before_response=noise, outcome="lost")
        with pytest.raises(expected_error):
            client.write_registers(FIRST_REGISTER, [1])


def test_long_write_is_split_and_ends_with_its_first_register():
    with open_client("rtu", reply_timeout_s=10) as (client, line):
        client.write_registers(FIRST_REGISTER, range(60))
    spans = [struct.unpack_from(">HH", pdu, 1) for pdu in line.requests]
    assert spans == [(FIRST_REGISTER.address + offset, min(16, 60 - offset)) for offset in (48, 32, 16, 0)]


@on_each_protocol
@given(st.binary(min_size=2, max_size=2), st.integers(0, 200), NOISE)
def test_response_with_flipped_bit_is_not_found(protocol, data, bit_index, noise):
    shape = ResponseShape(bytes([1, 3, 2]), data_size=2)
    request_frame = encode_frame(protocol, bytes.fromhex("01 03 1064 0001"))
    frame = bytearray(encode_frame(protocol, shape.header + data))
    assert find_response(protocol, noise + frame, request_frame, shape) == shape.header + data
    frame[bit_index // 8 % len(frame)] ^= 1 << bit_index % 8
    assert find_response(protocol, request_frame + frame, request_frame, shape) is None
