"""Formats an instruction list for entry into WPLSoft."""

import re

# The program steps of the basic instructions that take other than one.
_BASIC_STEP_COUNTS = {"LDF": 3, "TMR": 4}
_ONE_STEP_MNEMONICS = {"LD", "LDI", "AND", "ANI", "OR", "ORI", "ANB", "ORB", "OUT", "SET", "RST", "END"}
_DOUBLE_WORD_PATTERN = r"D(MOV|ADD|SUB|DRVA|LD\W+|AND\W+|OR\W+)"


def parse_instructions(listing: str) -> list[list[str]]:
    """Return the mnemonic and operands of each instruction, without comments."""
    token_lists = (line.partition(";")[0].split() for line in listing.splitlines())
    return [tokens for tokens in token_lists if tokens]


def format_plain(listing: str) -> str:
    return "".join(" ".join(tokens) + "\n" for tokens in parse_instructions(listing))


def format_csv(listing: str) -> str:
    """Return a row of step, mnemonic and operands for each instruction, as WPLSoft exports them."""
    rows = []
    step = 0
    for mnemonic, *operands in parse_instructions(listing):
        rows.append(",".join([str(step), mnemonic, *operands]) + "\r\n")
        step += _count_steps(mnemonic, len(operands))
    return "".join(rows)


def _count_steps(mnemonic: str, operand_count: int) -> int:
    if mnemonic in _ONE_STEP_MNEMONICS:
        return 1
    steps_per_operand = 4 if re.fullmatch(_DOUBLE_WORD_PATTERN, mnemonic) else 2
    return _BASIC_STEP_COUNTS.get(mnemonic, 1 + steps_per_operand * operand_count)
