"""The mock PLC's processor: power, RUN and STOP, and the scan cycle."""

from datetime import timedelta

from trapd_bridge.devices import FIRST_SCAN, PULSE_CHANNELS, RUNNING, Device
from trapd_bridge.mock.interpreter import Interpreter
from trapd_bridge.mock.memory import Memory
from trapd_bridge.mock.pulse_output import PulseOutput
from trapd_bridge.mock.variants import DEFAULT_VARIANT, PlcVariant
from trapd_bridge.plc_ports import FACTORY_FORMAT_WORD, PLC_PORTS, UNIT_ID_REGISTER

SCAN_MS = 5
_SCAN_DURATION = timedelta(milliseconds=SCAN_MS)
_OUTPUT_ADDRESSES = slice(Device("Y", 0).address, Device("Y", 255).address + 1)


class MockPlc:
    def __init__(self, program: str, variant: PlcVariant = DEFAULT_VARIANT) -> None:
        self._program = program
        self.variant = variant
        self.powered = True
        self.switched_to_run = True
        self._was_powered = True
        self._reset()

    def run_scan(self) -> list[int]:
        """Run one scan, and return the signed number of pulses that each channel emitted during it."""
        self.memory.rtc_time += _SCAN_DURATION
        if self._was_powered and not self.powered:
            previous_memory = self.memory
            self._reset()
            self.memory.restore_latched(previous_memory)
        self._was_powered = self.powered
        bits = self.memory.bits
        is_running = self.powered and self.switched_to_run
        bits[FIRST_SCAN.address] = is_running and not bits[RUNNING.address]
        bits[RUNNING.address] = is_running
        if is_running:
            self._interpreter.run_scan()
        else:
            # Registers keep their values in STOP. That is the worst case for a host, as they look current.
            bits[_OUTPUT_ADDRESSES] = [False] * (_OUTPUT_ADDRESSES.stop - _OUTPUT_ADDRESSES.start)
            for output in self._pulse_outputs:
                output.stop_immediately()
        return [output.emit_pulses(SCAN_MS / 1000) for output in self._pulse_outputs]

    @property
    def unit_id(self) -> int:
        return self.memory.read(UNIT_ID_REGISTER.address)

    def accepts_format(self, port_name: str, protocol: str, format_word: int | None) -> bool:
        """Return whether the port can decode requests in `protocol` and the format of `format_word`."""
        port = PLC_PORTS[port_name]
        bits = self.memory.bits
        if not bits[port.keep_format.address]:
            return protocol == "ascii" and format_word == FACTORY_FORMAT_WORD
        port_protocol = "rtu" if bits[port.rtu_mode.address] else "ascii"
        return protocol == port_protocol and format_word == self.memory.read(port.format.address)

    def _reset(self) -> None:
        memory = Memory()
        self.memory = memory
        for name, value in self.variant.initial_devices.items():
            device = Device.parse(name)
            if device.kind == "D":
                memory.write(device.address, value)
            else:
                memory.bits[device.address] = bool(value)
        self._pulse_outputs = [PulseOutput(channel, memory, self.variant) for channel in PULSE_CHANNELS]
        self._interpreter = Interpreter(
            self._program, memory, self._pulse_outputs, SCAN_MS, self.variant.has_late_timers
        )
