"""Fault injection for a simulated station."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum
from typing import TYPE_CHECKING, NamedTuple

# The CLI imports this module to list the fault names, which must not load NumPy and OpenCV.
if TYPE_CHECKING:
    from trapd.sim.camera import SimulatedCamera
    from trapd.sim.fixed_station import SimulatedFixedStation
    from trapd.sim.station import SimulatedStation
    from trapd_bridge.mock.machine import Machine
    from trapd_bridge.mock.runner import MachineRunner

BUTTON_PRESS_S = 0.1


class InjectedFault(str, Enum):
    """The values are the names that `trapd sim --fault` accepts."""

    LOST_REPLIES = "lost-replies"
    LATE_REPLIES = "late-replies"
    CORRUPT_REPLIES = "corrupt-replies"
    CABLE_PULLED = "cable-pulled"
    PLC_POWER_CUT = "plc-power-cut"
    PLC_STOP = "plc-stop"
    STALLED_AXIS = "stalled-axis"
    FAR_LIMIT = "far-limit"
    HOME_LIMIT = "home-limit"
    EMERGENCY_STOP = "emergency-stop"
    MAINTENANCE = "maintenance"
    RAIN = "rain"
    DEAD_LAMP = "dead-lamp"
    CAMERA_HANGS = "camera-hangs"
    CAMERA_DISCONNECT = "camera-vanishes"
    CAMERA_FREEZES = "camera-freezes"
    BLACK_FRAMES = "black-frames"
    OVEREXPOSED_FRAMES = "blown-out-frames"
    BLURRED_FRAMES = "blurred-frames"
    FOGGED_LENS = "fogged-lens"


class _AttributePatch(NamedTuple):
    target: object
    attribute: str
    value: object


# The attribute of `SimulatedCamera` that each of its faults sets.
_CAMERA_ATTRIBUTES = {
    InjectedFault.CAMERA_HANGS: "is_hung",
    InjectedFault.CAMERA_DISCONNECT: "is_disconnected",
    InjectedFault.CAMERA_FREEZES: "is_frozen",
    InjectedFault.BLACK_FRAMES: "is_covered",
    InjectedFault.OVEREXPOSED_FRAMES: "is_overexposed",
    InjectedFault.BLURRED_FRAMES: "is_blurred",
    InjectedFault.FOGGED_LENS: "is_fogged",
}
FAULTS_WITHOUT_PLC = (InjectedFault.DEAD_LAMP, *_CAMERA_ATTRIBUTES)


@contextmanager
def inject_fault(fault: InjectedFault, station: "SimulatedStation") -> Iterator[None]:
    """Apply `fault` for the duration of the block, then repair it as a technician would."""
    runner = station.runner
    with runner.lock_machine() as machine:
        patch = (_build_rig_patches(runner, machine) | _build_camera_patches(station.camera))[fault]
        undo_patch = _apply_patch(patch)
    try:
        yield
    finally:
        with runner.lock_machine():
            _apply_patch(undo_patch)
        if fault is InjectedFault.EMERGENCY_STOP:
            _press_reset_button(runner)


@contextmanager
def inject_fixed_station_fault(fault: InjectedFault, station: "SimulatedFixedStation") -> Iterator[None]:
    """Apply one of `FAULTS_WITHOUT_PLC` for the duration of the block."""
    patches = _build_camera_patches(station.camera)
    patches[InjectedFault.DEAD_LAMP] = _AttributePatch(station.mount, "is_lamp_dead", True)
    undo_patch = _apply_patch(patches[fault])
    try:
        yield
    finally:
        _apply_patch(undo_patch)


def _apply_patch(patch: _AttributePatch) -> _AttributePatch:
    """Apply `patch`, and return the patch that undoes it."""
    undo_patch = patch._replace(value=getattr(patch.target, patch.attribute))
    setattr(patch.target, patch.attribute, patch.value)
    return undo_patch


def _build_camera_patches(camera: "SimulatedCamera") -> dict[InjectedFault, _AttributePatch]:
    return {fault: _AttributePatch(camera, name, True) for fault, name in _CAMERA_ATTRIBUTES.items()}


def _build_rig_patches(runner: "MachineRunner", machine: "Machine") -> dict[InjectedFault, _AttributePatch]:
    return {
        InjectedFault.LOST_REPLIES: _AttributePatch(runner, "lost_reply_probability", 1.0),
        InjectedFault.LATE_REPLIES: _AttributePatch(runner, "late_reply_probability", 1.0),
        InjectedFault.CORRUPT_REPLIES: _AttributePatch(runner, "corrupt_reply_probability", 1.0),
        InjectedFault.CABLE_PULLED: _AttributePatch(runner, "cable_pulled", True),
        InjectedFault.PLC_POWER_CUT: _AttributePatch(machine.plc, "powered", False),
        InjectedFault.PLC_STOP: _AttributePatch(machine.plc, "switched_to_run", False),
        InjectedFault.STALLED_AXIS: _AttributePatch(machine.axes["x"], "jammed", True),
        InjectedFault.FAR_LIMIT: _AttributePatch(machine.axes["z"], "far_wire_cut", True),
        InjectedFault.HOME_LIMIT: _AttributePatch(machine.axes["x"], "home_wire_cut", True),
        InjectedFault.EMERGENCY_STOP: _AttributePatch(machine, "emergency_pressed", True),
        InjectedFault.MAINTENANCE: _AttributePatch(machine, "maintenance", True),
        InjectedFault.RAIN: _AttributePatch(machine, "raining", True),
        InjectedFault.DEAD_LAMP: _AttributePatch(machine, "lamp_dead", True),
    }


def _press_reset_button(runner: "MachineRunner") -> None:
    for is_pressed in (True, False):
        time.sleep(BUTTON_PRESS_S)
        with runner.lock_machine() as machine:
            machine.reset_pressed = is_pressed
