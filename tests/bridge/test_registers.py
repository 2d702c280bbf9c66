import re
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from trapd_bridge.config import WiringConfig
from trapd_bridge.registers import COMMAND, HOST_LAYOUTS

DOCS_DIRECTORY = Path(__file__).parents[2] / "docs"


@given(st.integers(-(2**31), 2**31 - 1))
def test_layout_packs_32_bit_value_low_word_first(value):
    words = COMMAND.pack_values({"target_0": value})
    assert words[2:4] == [value & 0xFFFF, (value >> 16) & 0xFFFF]
    assert COMMAND.unpack_words(words)["target_0"] == value


def test_documented_register_map_matches_layouts():
    (page_path,) = DOCS_DIRECTORY.rglob("plc.md")
    rows = re.findall(r"^\| D(\d+) \| `(\w+)`", page_path.read_text(), re.MULTILINE)
    first_register = WiringConfig().host_registers.number
    expected = {
        name: first_register + offset
        for layout in HOST_LAYOUTS
        for name, offset in layout.offsets.items()
        if not name.endswith(("_1", "_2"))
    }
    assert {name: int(number) for number, name in rows} == expected
