"""The mock PLC's Modbus server, byte by byte and against an independent client."""

import re
import socket
import subprocess
from contextlib import closing

import pytest

from support.rigs import build_fast_config, get_true_position, run_mock_rig
from trapd_bridge.devices import Device
from trapd_bridge.mock.machine import Machine
from trapd_bridge.mock.memory import Memory
from trapd_bridge.mock.modbus_server import handle_request
from trapd_bridge.mock.runner import MachineRunner, serve_on_socket
from trapd_bridge.rig import Rig


@pytest.mark.parametrize(
    ("request_hex", "response_hex"),
    [
        ("02 0408 0002", "02 01 00"),
        ("01 0408 0002", "81 02"),
        ("04 1000 0001", "84 01"),
        ("17 1000 0001", "97 01"),
        ("03 1000 0065", "83 03"),
        ("03 1FFF 0002", "83 02"),
        ("03 9000 0001", "03 02 0000"),
        ("05 0400 FF00", "85 02"),
        ("05 0800 1234", "85 03"),
        ("10 1000 0002 04 0001", "90 07"),
    ],
)
def test_server_responds_like_delta_plc(request_hex, response_hex):
    assert handle_request(Memory(), bytes.fromhex(request_hex)) == bytes.fromhex(response_hex)


def test_written_coils_read_back():
    memory = Memory()
    handle_request(memory, bytes.fromhex("0F 0800 000A 02 A5 02"))
    handle_request(memory, bytes.fromhex("05 0801 FF00"))
    assert handle_request(memory, bytes.fromhex("01 0800 000A")) == bytes.fromhex("01 02 A7 02")


def test_bad_checksum_gets_exception_7():
    runner = MachineRunner(Machine(build_fast_config("ascii")))
    with serve_on_socket(runner) as address, closing(socket.create_connection(address.split(":"))) as client:
        client.sendall(b":010310000001FF\r\n")
        assert client.recv(100) == b":01830775\r\n"


@pytest.mark.parametrize("protocol", ["tcp", "rtu"])
def test_mbpoll_reads_position_registers(protocol):
    with run_mock_rig(build_fast_config(protocol)) as (config, runner):
        with Rig(config) as rig:
            rig.home_axes()
            rig.move_to({"x": 180.5, "z": 170.25})
        host, _, port = config.plc.address.partition(":")
        link_options = ["-p", port] if protocol == "tcp" else ["-m", "rtu", "-b", "115200", "-P", "none"]
        read_options = ["-0", "-1", "-t", "4:int", "-r", str(Device.parse("D110").address), "-c", "2"]
        process = subprocess.run(
            ["mbpoll", *link_options, *read_options, host], capture_output=True, text=True, check=True
        )
        assert re.findall(r"\]:\s+(-?\d+)", process.stdout) == ["36100", "-34050"]
        assert get_true_position(runner) == pytest.approx({"x": 180.5, "z": 170.25, "y": 0}, abs=0.2)
