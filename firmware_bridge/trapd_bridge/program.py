"""Generates the Delta instruction list for a station's config from the symbolic source, rig_program.il."""

import re
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import fields
from importlib import resources

from trapd_bridge import registers
from trapd_bridge.config import PlcConfig, RigConfig, WiringConfig
from trapd_bridge.devices import FACTORY_START_FREQUENCY_HZ, FIRST_SCAN, PULSE_CHANNELS, RUNNING, Device
from trapd_bridge.errors import RigError
from trapd_bridge.plc_ports import BAUD_CODES, PLC_PORTS, UNIT_ID_REGISTER, encode_port_format
from trapd_bridge.registers import CHANNELS, Action, Flag, Result, repeat_per_channel

# Increment this when the meaning of the register block changes, so that trapd rejects an older program.
PROTOCOL_VERSION = 2

# The first 16 relays are the bits of the `flags` register. The internal relays follow, in this order.
_FLAG_RELAY_COUNT = 16
_INTERNAL_RELAYS = [
    "configured",
    "new_command",
    "new_move",
    "clearing_alarms",
    "homing",
    "halt",
    "homing_start",
    "backed_off",
    *repeat_per_channel(in_use=1, driving=1, goal_reached=1, phase_start=1),
    *repeat_per_channel(pulsing=1, at_rest=1, awaiting_pulse=1),
]
_TIMERS = [
    "heartbeat_timer",
    "alarm_reset_timer",
    "lamp_off_timer",
    "lamp_on_timer",
    "rain_timer",
    *repeat_per_channel(stall_timer=1, back_off_timer=1),
]
# These count hundredths of a second; the others count tenths.
_FAST_TIMERS = ["still_timer", *repeat_per_channel(rest_timer=1)]
_FIRST_FAST_TIMER = Device("T", 200)
_CLOCK_MARK = 1953653104
# Latched register pairs, so far apart that the two blocks of [wiring] cannot cover all three.
_CLOCK_MARK_REGISTERS = (Device("D", 998), Device("D", 3998), Device("D", 8998))
_PER_CHANNEL_RESULTS = (
    Result.OUT_OF_RANGE,
    Result.HOMING_FAILED,
    Result.STALLED,
    Result.SERVO_ALARM,
    Result.LIMIT_SWITCH,
    Result.PULSE_OUTPUT,
)


def compute_register_digest(text: str) -> int:
    """Return a hash of `text` that fits one register and is never 0, the value of a cleared register."""
    return zlib.crc32(text.encode()) % registers.MAX_SEQUENCE_NUMBER + 1


def compute_signature(wiring: WiringConfig) -> int:
    """Return the value by which the host identifies the program before writing to the PLC."""
    wiring_items = sorted(wiring.model_dump(mode="json", by_alias=True).items())
    return compute_register_digest(f"{PROTOCOL_VERSION} {wiring_items}")


def generate_instruction_list(config: RigConfig) -> str:
    source = resources.files(__package__).joinpath("rig_program.il").read_text(encoding="utf-8")
    source = source.replace("{rtu_mnemonic}", "SET" if config.plc.protocol == "rtu" else "RST")
    symbols = _build_device_symbols(config.wiring) | _build_constant_symbols(config.wiring)
    symbols |= _build_port_symbols(config.plc)
    # A section is repeated for each item of its directive.
    channels_by_directive: dict[str, Sequence[int | None]] = {
        "each": CHANNELS,
        "serial": [] if config.plc.protocol == "tcp" else [None],
        "end": [None],
    }
    parts = ["end", *re.split(r"^@(\w+)\n", source, flags=re.MULTILINE)]
    lines: list[str] = []
    for directive, section in zip(parts[::2], parts[1::2], strict=True):
        source_lines = [line for line in section.splitlines() if not line.startswith("#")]
        for channel in channels_by_directive[directive]:
            lines.extend(_resolve_line(line, symbols, channel) for line in source_lines)
    return "\n".join(lines) + "\n"


def _resolve_line(line: str, symbols: Mapping[str, Device | str], channel: int | None) -> str:
    """Replace each lowercase operand with its device or constant, and list the symbols in a comment."""
    if not line or line.startswith(";"):
        return line.format(channel=channel)
    mnemonic, *operands = line.split()
    symbol_names = [operand for operand in operands if operand.islower()]
    for index, operand in enumerate(operands):
        if operand in symbol_names:
            operands[index] = str(symbols.get(f"{operand}_{channel}") or symbols[operand])
    instruction = f"{mnemonic:<7}{' '.join(operands)}"
    if not symbol_names:
        return instruction.rstrip()
    return f"{instruction:<27}; {', '.join(symbol_names)}"


def _build_device_symbols(wiring: WiringConfig) -> dict[str, Device | str]:
    symbols: dict[str, Device | str] = {
        "running": RUNNING,
        "first_scan": FIRST_SCAN,
        "first_host_register": wiring.host_registers,
        "last_host_register": wiring.host_registers + (registers.BLOCK_SIZE - 1),
        "first_work_register": wiring.work_registers,
        "last_work_register": wiring.work_registers + (registers.WORK.size - 1),
        "first_relay": wiring.relays,
        "last_relay": wiring.relays + (registers.RELAY_COUNT - 1),
        "flag_relays": f"K4{wiring.relays}",
        "emergency_latch": wiring.latched_relays,
        "lamp_hot": wiring.latched_relays + 1,
        "clock_mark_register": _select_clock_mark_register(wiring),
    }
    for key, value in wiring:
        if isinstance(value, tuple):
            symbols |= {f"{key}_{channel}": value[channel] for channel in CHANNELS}
        else:
            symbols[key] = value
    for channel, devices in enumerate(PULSE_CHANNELS):
        symbols |= {f"{field.name}_{channel}": getattr(devices, field.name) for field in fields(devices)}
    for layout in registers.HOST_LAYOUTS:
        symbols |= {name: wiring.host_registers + offset for name, offset in layout.offsets.items()}
    symbols |= {name: wiring.work_registers + offset for name, offset in registers.WORK.offsets.items()}
    for name, flag in Flag.__members__.items():
        symbols[name.lower()] = wiring.relays + (flag.bit_length() - 1)
    for offset, name in enumerate(_INTERNAL_RELAYS, _FLAG_RELAY_COUNT):
        symbols[name] = wiring.relays + offset
    symbols |= {name: Device("T", index) for index, name in enumerate(_TIMERS)}
    symbols |= {name: _FIRST_FAST_TIMER + index for index, name in enumerate(_FAST_TIMERS)}
    return symbols


def _select_clock_mark_register(wiring: WiringConfig) -> Device:
    used_registers = {wiring.host_registers + offset for offset in range(registers.BLOCK_SIZE)}
    used_registers |= {wiring.work_registers + offset for offset in range(registers.WORK.size)}
    return next(first for first in _CLOCK_MARK_REGISTERS if not {first, first + 1} & used_registers)


def _build_port_symbols(plc: PlcConfig) -> dict[str, Device | str]:
    symbols: dict[str, Device | str] = {"unit_id": f"K{plc.unit_id}", "unit_id_register": UNIT_ID_REGISTER}
    if plc.protocol == "tcp":
        return symbols
    format_word = encode_port_format(plc.baud, plc.character_format)
    if format_word is None:
        raise RigError(
            "plc_program",
            f"The PLC's ports cannot run at [plc] baud = {plc.baud}.",
            f"Set it to one of {', '.join(map(str, BAUD_CODES))}.",
        )
    symbols["port_format"] = f"H{format_word:X}"
    for port_name, port in PLC_PORTS.items():
        symbols |= {f"{port_name}.{name}": device for name, device in port._asdict().items()}
    return symbols


def _build_constant_symbols(wiring: WiringConfig) -> dict[str, str]:
    constants = {
        "program_signature": compute_signature(wiring),
        "clock_mark": _CLOCK_MARK,
        "start_rate": FACTORY_START_FREQUENCY_HZ,
    }
    constants |= {f"action.{action.name.lower()}": action.value for action in Action}
    constants |= {f"result.{result.name.lower()}": result.value for result in Result}
    for result in _PER_CHANNEL_RESULTS:
        constants |= {f"result.{result.name.lower()}_{channel}": result + channel for channel in CHANNELS}
    return {name: f"K{value}" for name, value in constants.items()}
