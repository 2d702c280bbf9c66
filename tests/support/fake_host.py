"""A host that drives the PLC program scan by scan, in simulated time."""

from trapd_bridge.config import RigConfig
from trapd_bridge.mock.machine import Machine
from trapd_bridge.mock.variants import DEFAULT_VARIANT
from trapd_bridge.parameters import build_plc_parameters
from trapd_bridge.registers import COMMAND, HEARTBEAT, PARAMETERS, STATUS, Result
from trapd_bridge.session import increment_sequence_number

SHORT_AXIS = {"travel_mm": 100}
DEFAULT_TABLES = {
    "plc": {"address": "none"},
    "axes": {"x": SHORT_AXIS, "z": SHORT_AXIS},
    "lamp": {"warm_up_s": 3, "cool_down_s": 6, "silence_timeout_s": 8, "rain_sensor": True},
}


class FakeHost:
    """Writes directly to the mock PLC's registers, without the real host's checks."""

    def __init__(self, variant=DEFAULT_VARIANT, **tables):
        self.config = RigConfig.model_validate(DEFAULT_TABLES | tables)
        self.machine = Machine(self.config, variant=variant)
        self.x_axis = self.machine.axes["x"]
        self.send_parameters()

    def send_parameters(self):
        self.run_for(0.1)
        self.write_values(PARAMETERS, **build_plc_parameters(self.config))
        self.run_for(0.1)

    def get_addresses(self, layout):
        start = (self.config.wiring.host_registers + layout.offset).address
        return slice(start, start + layout.size)

    def write_values(self, layout, **values):
        self.machine.plc.memory.words[self.get_addresses(layout)] = layout.pack_values(values)

    def read_status(self, name):
        return STATUS.unpack_words(self.machine.plc.memory.words[self.get_addresses(STATUS)])[name]

    def has_flag(self, flag):
        return bool(self.read_status("flags") & flag)

    def run_for(self, duration_s):
        """Run the machine, with a heartbeat every 0.1 s."""
        for _ in range(round(duration_s * 10)):
            self.write_values(
                HEARTBEAT, heartbeat=increment_sequence_number(self.read_status("heartbeat_echo"))
            )
            self.machine.run_for(0.1)

    def start_command(self, action, **targets_mm):
        targets = {}
        for axis_name, target_mm in targets_mm.items():
            axis = self.config.axes.enabled[axis_name]
            targets[f"target_{axis.channel}"] = axis.convert_to_pulses(target_mm)
        sequence_number = increment_sequence_number(self.read_status("accepted_sequence"))
        self.write_values(COMMAND, sequence=sequence_number, action=action, **targets)
        self.run_for(0.1)

    def wait_for_result(self):
        for _ in range(600):
            if self.read_status("result") != Result.BUSY:
                break
            self.run_for(0.1)
        self.run_for(0.3)
        return self.read_status("result")

    def execute_command(self, action, **targets_mm):
        self.start_command(action, **targets_mm)
        return self.wait_for_result()

    def cycle_power(self):
        for powered in (False, True):
            self.machine.plc.powered = powered
            self.machine.run_for(0.5)

    def pulse_input(self, target, attribute, duration_s):
        """Turn an attribute of the machine or an axis on and then off, for `duration_s` each."""
        for value in (True, False):
            setattr(target, attribute, value)
            self.run_for(duration_s)

    def press_reset(self):
        self.pulse_input(self.machine, "reset_pressed", 0.1)
