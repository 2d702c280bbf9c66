"""An interpreter for the subset of Delta's instruction list that the rig program uses.

Each instruction is compiled to a closure once, so that a scan runs faster than real time.
"""

import operator
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from trapd_bridge.devices import BIT_KINDS, Device
from trapd_bridge.mock.memory import RTC_FIELDS, Memory
from trapd_bridge.mock.pulse_output import PulseOutput

Step = Callable[[], object]
Condition = Callable[[], bool]
# An output instruction. Its argument is whether its rung is energized.
Output = Callable[[bool], object]


class _Contact(NamedTuple):
    # LD, LDI or LDF starts a block. The keys of `_CHANGEABLE_STATES` extend one.
    connection: str
    condition: Condition


class _Arithmetic(NamedTuple):
    source_count: int
    function: Callable[..., int]


_COMPARISONS = {
    "=": operator.eq,
    "<>": operator.ne,
    "<": operator.lt,
    ">": operator.gt,
    "<=": operator.le,
    ">=": operator.ge,
}
# The state of the block that each contact can change. In the other state, the contact is not evaluated.
_CHANGEABLE_STATES = {"AND": True, "ANI": True, "OR": False, "ORI": False}
# The other outputs do nothing while their rung is off.
_CONTINUOUS_OUTPUTS = ("OUT", "TMR", "DDRVA")
_BLOCK_OPERATORS = {"ANB": operator.and_, "ORB": operator.or_}
_ARITHMETIC = {
    "MOV": _Arithmetic(1, operator.pos),
    "ADD": _Arithmetic(2, operator.add),
    "SUB": _Arithmetic(2, operator.sub),
}
_COIL_KINDS = "SYM"
_FIRST_FAST_TIMER = 200


class ProgramError(ValueError):
    """The instruction list is invalid, or uses something that the mock PLC does not implement."""


class Interpreter:
    def __init__(
        self,
        program: str,
        memory: Memory,
        pulse_outputs: Sequence[PulseOutput],
        scan_ms: int,
        has_late_timers: bool,
    ) -> None:
        self._memory = memory
        self._pulse_outputs = pulse_outputs
        self._scan_ms = scan_ms
        self._has_late_timers = has_late_timers
        # The updates that take effect at END.
        self._deferred_steps: list[Step] = []
        # The logic stack. Its top is the state of the current block.
        self._stack: list[bool] = []
        self._steps: list[Step] = []
        # Compiler state: the number of blocks not yet joined, and whether the last instruction was an output.
        self._open_block_count = 0
        self._is_after_output = False
        self._compile_program(program)

    def run_scan(self) -> None:
        self._stack.clear()
        for step in self._steps:
            step()
        while self._deferred_steps:
            self._deferred_steps.pop()()

    def _compile_program(self, program: str) -> None:
        has_ended = False
        for line_number, line in enumerate(program.splitlines(), 1):
            tokens = line.partition(";")[0].upper().split()
            if not tokens:
                continue
            try:
                if has_ended:
                    raise ValueError("the instruction follows END")
                has_ended = tokens == ["END"]
                if not has_ended:
                    self._steps.append(self._compile_instruction(tokens[0], tokens[1:]))
                elif self._steps and not self._is_after_output:
                    raise ValueError("the last rung has no output")
            except ValueError as error:
                raise ProgramError(f"Line {line_number}, `{' '.join(tokens)}`: {error}.") from None
        if not has_ended:
            raise ProgramError("The program has no END.")

    def _compile_instruction(self, mnemonic: str, operands: list[str]) -> Step:
        stack = self._stack
        if mnemonic in _BLOCK_OPERATORS and not operands:
            if self._open_block_count < 2:
                raise ValueError(f"{mnemonic} needs two blocks to join, but has {self._open_block_count}")
            self._open_block_count -= 1
            join_blocks = _BLOCK_OPERATORS[mnemonic]
            return lambda: stack.append(join_blocks(stack.pop(), stack.pop()))
        contact = self._compile_contact(mnemonic, operands)
        if contact is not None:
            return self._connect_contact(contact)
        output = self._compile_output(mnemonic, operands)
        if self._open_block_count != 1:
            raise ValueError(
                f"an output needs exactly one block of contacts, but has {self._open_block_count}"
            )
        self._is_after_output = True
        if mnemonic in _CONTINUOUS_OUTPUTS:
            return lambda: output(stack[-1])
        return lambda: stack[-1] and output(True)

    def _connect_contact(self, contact: _Contact) -> Step:
        stack = self._stack
        condition = contact.condition
        was_after_output = self._is_after_output
        self._is_after_output = False
        if contact.connection in _CHANGEABLE_STATES:
            if self._open_block_count == 0:
                raise ValueError("a rung must start with LD")
            changeable_state = _CHANGEABLE_STATES[contact.connection]

            def extend_block() -> None:
                if stack[-1] == changeable_state:
                    stack[-1] = condition()

            return extend_block
        # A load after an output starts a new rung.
        self._open_block_count = 1 if was_after_output else self._open_block_count + 1
        return lambda: stack.append(condition())

    def _compile_contact(self, mnemonic: str, operands: list[str]) -> _Contact | None:
        """Return None if the instruction is not a contact."""
        match = re.fullmatch(r"(D?)(LD|AND|OR)(=|<>|<=?|>=?)", mnemonic)
        if match and len(operands) == 2:
            prefix, connection, comparison = match.groups()
            word_count = 2 if prefix == "D" else 1
            read_left = _compile_source(self._memory, operands[0], word_count)
            read_right = _compile_source(self._memory, operands[1], word_count)
            compare = _COMPARISONS[comparison]
            return _Contact(connection, lambda: compare(read_left(), read_right()))
        if mnemonic not in ("LD", "LDI", "LDF", *_CHANGEABLE_STATES) or len(operands) != 1:
            return None
        address = _parse_device(operands[0], BIT_KINDS).address
        if mnemonic == "LDF":
            return _Contact(mnemonic, self._compile_falling_edge(address))
        bits = self._memory.bits
        conducting_state = not mnemonic.endswith("I")
        return _Contact(mnemonic, lambda: bits[address] == conducting_state)

    def _compile_falling_edge(self, address: int) -> Condition:
        was_on = False

        def detect_falling_edge() -> bool:
            nonlocal was_on
            is_on = self._memory.bits[address]
            has_fallen = was_on and not is_on
            was_on = is_on
            return has_fallen

        return detect_falling_edge

    def _compile_output(self, mnemonic: str, operands: list[str]) -> Output:
        memory = self._memory
        match mnemonic, operands:
            case "OUT", [coil]:
                address = _parse_device(coil, _COIL_KINDS).address
                return lambda on: operator.setitem(memory.bits, address, on)
            case "SET" | "RST", [coil]:
                address = _parse_device(coil, _COIL_KINDS).address
                value = mnemonic == "SET"
                return lambda _: operator.setitem(memory.bits, address, value)
            case "ZRST", [first, last]:
                return self._compile_range_reset(first, last)
            case "TMR", [timer, preset]:
                return self._compile_timer(timer, preset)
            case "DDRVA", [goal, rate, pulse, direction]:
                return self._compile_absolute_move(goal, rate, pulse, direction)
            case "TRD" | "TWR", [register]:
                address = _parse_register_address(register, len(RTC_FIELDS))
                transfer = memory.copy_rtc_to_registers if mnemonic == "TRD" else memory.copy_registers_to_rtc
                return lambda _: transfer(address)
            case "INC", [register]:
                return self._compile_arithmetic("ADD", [register, "K1", register])
        return self._compile_arithmetic(mnemonic, operands)

    def _compile_arithmetic(self, mnemonic: str, operands: list[str]) -> Output:
        arithmetic = _ARITHMETIC.get(mnemonic.removeprefix("D"))
        if arithmetic is None or arithmetic.source_count != len(operands) - 1:
            raise ValueError("the mock PLC does not implement this instruction with these operands")
        word_count = 2 if mnemonic.startswith("D") else 1
        sources = [_compile_source(self._memory, operand, word_count) for operand in operands[:-1]]
        address = _parse_register_address(operands[-1], word_count)

        def store_result(_: bool) -> None:
            self._memory.write(address, arithmetic.function(*[read() for read in sources]), word_count)

        return store_result

    def _compile_range_reset(self, first_operand: str, last_operand: str) -> Output:
        first = _parse_device(first_operand, "MD")
        last = _parse_device(last_operand, first.kind)
        if last.number < first.number:
            raise ValueError(f"{last} comes before {first}")
        addresses = [(first + offset).address for offset in range(last.number - first.number + 1)]
        storage = self._memory.bits if first.kind == "M" else self._memory.words

        def reset_range(_: bool) -> None:
            for address in addresses:
                storage[address] = False

        return reset_range

    def _compile_timer(self, timer_operand: str, preset_operand: str) -> Output:
        timer = _parse_device(timer_operand, "T")
        read_preset = _compile_source(self._memory, preset_operand, 1)
        address = timer.address
        tick_ms = 10 if timer.number >= _FIRST_FAST_TIMER else 100
        was_on = False
        elapsed_ms = 0

        def update_timer(on: bool) -> None:
            nonlocal was_on, elapsed_ms
            elapsed_ms = elapsed_ms + self._scan_ms if on and was_on else 0
            was_on = on
            preset = read_preset()
            ticks = min(elapsed_ms // tick_ms, preset)
            self._memory.words[address] = ticks
            self._memory.bits[address] = on and ticks >= preset

        if self._has_late_timers:
            return lambda on: self._deferred_steps.append(partial(update_timer, on))
        return update_timer

    def _compile_absolute_move(self, goal: str, rate: str, pulse: str, direction: str) -> Output:
        read_goal = _compile_source(self._memory, goal, 2)
        read_rate = _compile_source(self._memory, rate, 2)
        devices = (_parse_device(pulse, "Y"), _parse_device(direction, "Y"))
        for output in self._pulse_outputs:
            if (output.channel.pulse_output, output.channel.direction_output) == devices:
                return lambda on: output.drive_to(on, read_goal(), read_rate())
        raise ValueError(f"{pulse} and {direction} are not a pulse channel")


def _parse_device(operand: str, allowed_kinds: str) -> Device:
    device = Device.parse(operand)
    if device.kind not in allowed_kinds:
        raise ValueError(f"{operand} is not allowed here; expected one of {', '.join(allowed_kinds)}")
    return device


def _parse_register_address(operand: str, count: int, allowed_kinds: str = "D") -> int:
    """Return the address of `operand`, which must start `count` registers at consecutive addresses."""
    first = _parse_device(operand, allowed_kinds)
    last = first + (count - 1)
    if last.address != first.address + count - 1:
        raise ValueError(f"the {count} registers from {operand} are not in one address block")
    return first.address


def _compile_source(memory: Memory, operand: str, word_count: int) -> Callable[[], int]:
    """Return a reader for a constant (K12 or H0C), a register, or 16 relays as one word (K4M10)."""
    if re.fullmatch(r"K-?[0-9]{1,10}|H[0-9A-F]{1,8}", operand):
        value = int(operand[1:], 16 if operand.startswith("H") else 10)
        limit = 1 << (16 * word_count - 1)
        if not -limit <= value < limit:
            raise ValueError(f"{operand} does not fit {16 * word_count} bits")
        return lambda: value
    if operand.startswith("K4M"):
        first_relay = _parse_device(operand[2:], "M")
        weights = {(first_relay + bit).address: 1 << bit for bit in range(16)}
        if word_count == 1:
            # The last relay is the sign bit.
            weights[(first_relay + 15).address] = -0x8000
        return lambda: sum(weight for address, weight in weights.items() if memory.bits[address])
    address = _parse_register_address(operand, word_count, "TD" if word_count == 1 else "D")
    if word_count == 1:
        words = memory.words
        return lambda: (words[address] ^ 0x8000) - 0x8000
    return partial(memory.read, address, word_count)
