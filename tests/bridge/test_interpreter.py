from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trapd_bridge.devices import Device
from trapd_bridge.mock.interpreter import ProgramError
from trapd_bridge.mock.plc import SCAN_MS, MockPlc

VALID_LINES = [
    "LD X0",
    "LDI M1",
    "LDF M1",
    "AND M2",
    "OR< D0 K1",
    "ANB",
    "ORB",
    "OUT M1",
    "TMR T1 D0",
    "INC D0",
    "ZRST D3 D0",
]


def create_plc(program):
    """Return a PLC that runs `program`, whose instructions are separated by " / "."""
    return MockPlc(program.replace(" / ", "\n") + "\nEND")


def get_address(name):
    return Device.parse(name).address


@given(st.lists(st.booleans(), min_size=4, max_size=4))
def test_blocks_combine_as_ladder_logic(inputs):
    plc = create_plc(
        "LD X0 / ORI X1 / LD X2 / OR X3 / ANB / OUT M0 / ANI X0 / OUT M1 / LD X0 / LDI X3 / ORB / OUT M2"
    )
    plc.memory.bits[get_address("X0") : get_address("X4")] = inputs
    plc.run_scan()
    x0, x1, x2, x3 = inputs
    m0 = (x0 or not x1) and (x2 or x3)
    assert plc.memory.bits[get_address("M0") : get_address("M3")] == [m0, m0 and not x0, x0 or not x3]


def test_32_bit_arithmetic_carries_between_words():
    plc = create_plc("LD M1000 / DMOV K65535 D0 / DADD D0 K2 D2 / DSUB K0 D2 D4 / DLD< D4 K-65536 / OUT M0")
    plc.run_scan()
    assert plc.memory.words[get_address("D2") : get_address("D6")] == [1, 1, 0xFFFF, 0xFFFE]
    assert plc.memory.bits[get_address("M0")]


def test_relay_group_reads_as_signed_word():
    plc = create_plc("LD M1000 / OUT M15 / LD< K4M0 K0 / OUT M20")
    plc.run_scan()
    assert plc.memory.bits[get_address("M20")]


@pytest.mark.parametrize(("timer", "delay_ms"), [("T0", 300), ("T200", 30)])
def test_timer_contact_closes_after_preset(timer, delay_ms):
    plc = create_plc(f"LD M1000 / TMR {timer} K3")
    contact_states = []
    for _ in range(100):
        plc.run_scan()
        contact_states.append(plc.memory.bits[get_address(timer)])
    assert contact_states.index(True) * SCAN_MS == delay_ms


def test_power_cut_retains_only_latched_registers():
    plc = create_plc("LD M1002 / INC D199 / INC D200")
    for powered in (True, False, True):
        plc.powered = powered
        plc.run_scan()
    assert plc.memory.words[get_address("D199") : get_address("D201")] == [1, 2]


@pytest.mark.parametrize(
    ("program", "line_number", "expected_detail"),
    [
        ("LD X0 / DZRN K1 K1 X1 Y0", 2, "implement"),
        ("LD X0 / MOV K1", 2, "implement"),
        ("LD X0 / OUT X1", 2, "X1"),
        ("LD X0 / MOV K40000 D0", 2, "16 bits"),
        ("LD X0 / LD X1 / OUT M0", 3, "has 2"),
        ("LD X0 / ANB", 2, "has 1"),
        ("AND X0", 1, "LD"),
        ("LD X0 / DDRVA K1 K1 Y1 Y2", 2, "pulse channel"),
        ("LD X0 / ZRST D3 D0", 2, "D0 .* D3"),
        ("LD X0 / DMOV K1 D4095", 2, "address block"),
        ("LD X0 / TRD D11995", 2, "D12001"),
        ("LD X0 / MOV C200 D0", 2, "C200"),
        ("LD X0 / DMOV T0 D0", 2, "T0"),
        ("LD X0 / OUT M0 / LD X1", 4, "no output"),
        ("LD X0 / OUT M0 / END / OUT M1", 4, "END"),
    ],
)
def test_compiler_rejects_invalid_or_unimplemented_instruction(program, line_number, expected_detail):
    with pytest.raises(ProgramError, match=f"Line {line_number}, `.*`: .*{expected_detail}"):
        create_plc(program)


def test_compiler_rejects_program_without_end():
    with pytest.raises(ProgramError, match="END"):
        MockPlc("LD X0\nOUT Y0")


@given(st.lists(st.sampled_from(VALID_LINES) | st.text("LDMOVK4X1 =", max_size=12), max_size=8))
def test_arbitrary_program_is_rejected_or_runs(lines):
    with suppress(ProgramError):
        assert create_plc("\n".join(lines)).run_scan() == [0, 0, 0]
