import pytest

from support.rigs import build_fast_config
from trapd_bridge.config import RigConfig
from trapd_bridge.errors import RigError
from trapd_bridge.listing import format_csv, format_plain, parse_instructions
from trapd_bridge.program import generate_instruction_list

LISTING = """; Start

LD     M1002 ; first_scan
MOV    K1 D0
DLD<>  D2 D4
DDRVA  D6 D8 Y0 Y1
TMR    T0 K2
END
"""


def test_plain_listing_has_only_instructions():
    assert format_plain(LISTING) == "LD M1002\nMOV K1 D0\nDLD<> D2 D4\nDDRVA D6 D8 Y0 Y1\nTMR T0 K2\nEND\n"


def test_csv_listing_numbers_program_steps():
    assert format_csv(LISTING).split("\r\n") == [
        "0,LD,M1002",
        "1,MOV,K1,D0",
        "6,DLD<>,D2,D4",
        "15,DDRVA,D6,D8,Y0,Y1",
        "32,TMR,T0,K2",
        "36,END",
        "",
    ]


@pytest.mark.parametrize(
    ("protocol", "serial_format", "format_word", "mode_mnemonic"),
    [
        ("ascii", "auto", "H86", "RST"),
        ("rtu", "auto", "H87", "SET"),
        ("rtu", "8n1", "H81", "SET"),
        ("ascii", "7N2", "H88", "RST"),
    ],
)
def test_program_sets_both_ports_to_configured_format(protocol, serial_format, format_word, mode_mnemonic):
    config = build_fast_config(protocol, baud=9600, serial_format=serial_format, station=5)
    lines = set(format_plain(generate_instruction_list(config)).splitlines())
    assert {f"MOV {format_word} D1120", "SET M1120", f"{mode_mnemonic} M1143", "MOV K5 D1121"} <= lines
    assert {f"MOV {format_word} D1036", "SET M1138", f"{mode_mnemonic} M1139"} <= lines


def test_program_for_tcp_leaves_ports_unchanged():
    instructions = parse_instructions(generate_instruction_list(build_fast_config("tcp", baud=14400)))
    assert not {"D1120", "D1036"} & {tokens[-1] for tokens in instructions}


def test_program_for_unsupported_baud_is_rejected():
    with pytest.raises(RigError, match="14400"):
        generate_instruction_list(build_fast_config("rtu", baud=14400))


def test_clock_mark_avoids_configured_registers():
    wiring = {"host_registers": "D902", "work_registers": "D3985"}
    config = RigConfig.model_validate({"plc": {"address": "none"}, "wiring": wiring})
    comparisons = [
        tokens for tokens in parse_instructions(generate_instruction_list(config)) if tokens[0] == "DAND="
    ]
    assert [tokens[1] for tokens in comparisons] == ["D8998"]
