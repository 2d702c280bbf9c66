"""The cause and the action of each fault code, for technicians."""

from typing import NamedTuple

from trapd.core.faults import FaultCode
from trapd.i18n import Translator, gettext_noop


class FaultText(NamedTuple):
    cause: str
    action: str


_FAULT_TEXTS: dict[str, FaultText] = {
    FaultCode.PLC_LINK: FaultText(
        gettext_noop("The PLC does not answer, or its responses are corrupt."),
        gettext_noop("Check the PLC's power and cable, and run trapd doctor, which names the cause."),
    ),
    FaultCode.PLC_STOPPED: FaultText(
        gettext_noop("The PLC is in STOP."), gettext_noop("Set its switch to RUN.")
    ),
    FaultCode.PLC_PROGRAM: FaultText(
        gettext_noop("The PLC does not hold trapd's program for this wiring."),
        gettext_noop("Load the output of trapd rig program into the PLC."),
    ),
    FaultCode.RIG_IN_USE: FaultText(
        gettext_noop("Another program is driving the rig."), gettext_noop("Stop that program.")
    ),
    FaultCode.NOT_HOMED: FaultText(
        gettext_noop("The rig has lost its home position."),
        gettext_noop("Check the PLC's power supply, and run trapd rig home."),
    ),
    FaultCode.NO_SETTINGS: FaultText(
        gettext_noop("The PLC restarted and lost its settings."),
        gettext_noop("Check the PLC's power supply."),
    ),
    FaultCode.NO_HEARTBEAT: FaultText(
        gettext_noop("The PLC lost contact with the computer, and stopped the rig."),
        gettext_noop("Check the cable between the computer and the PLC."),
    ),
    FaultCode.INTERRUPTED: FaultText(
        gettext_noop("A move of the rig was interrupted."),
        gettext_noop("Check the PLC's cable, and that no other program sends it commands."),
    ),
    FaultCode.SERVO_ALARM: FaultText(
        gettext_noop("A motor drive has an alarm or no power."),
        gettext_noop("Read its display, and look for a jam."),
    ),
    FaultCode.STALLED: FaultText(
        gettext_noop("The carriage did not reach its position."),
        gettext_noop("Remove whatever blocks the rails."),
    ),
    FaultCode.LIMIT_SWITCH: FaultText(
        gettext_noop("A limit switch is open."),
        gettext_noop("With the drives off, move the carriage clear of it, and check its wire."),
    ),
    FaultCode.HOMING_FAILED: FaultText(
        gettext_noop("The carriage did not find its home switch."),
        gettext_noop("Free the rails, and check the home switch."),
    ),
    FaultCode.PULSE_OUTPUT: FaultText(
        gettext_noop("The PLC does not count the pulses that it should send to a drive."),
        gettext_noop("Check the PLC's pulse outputs and position registers against its manual."),
    ),
    FaultCode.MOVE_TIMEOUT: FaultText(
        gettext_noop("A move of the rig took too long."),
        gettext_noop("Check the PLC's pulse registers and the axis speeds."),
    ),
    FaultCode.WRONG_POSITION: FaultText(
        gettext_noop("The carriage stopped at the wrong position."),
        gettext_noop("Home the rig again, and check the PLC's pulse registers."),
    ),
    FaultCode.OUT_OF_RANGE: FaultText(
        gettext_noop("A stop lies beyond the rig's travel."),
        gettext_noop("Check [plate] and travel_mm in the config."),
    ),
    FaultCode.EMERGENCY_STOP: FaultText(
        gettext_noop("The emergency stop was pressed."),
        gettext_noop("When it is safe, release it and press reset."),
    ),
    FaultCode.MAINTENANCE: FaultText(
        gettext_noop("The maintenance switch is on."), gettext_noop("Turn it back when the work is done.")
    ),
    FaultCode.RAIN: FaultText(
        gettext_noop("The lamp was off because of rain."),
        gettext_noop("If it is dry, check the rain sensor."),
    ),
    FaultCode.LAMP: FaultText(
        gettext_noop("The lamp went off, or did not come on."),
        gettext_noop("Check the lamp's power, and the PLC or the command that switches it."),
    ),
    FaultCode.CAMERA_LOST: FaultText(
        gettext_noop("The camera cannot be reached."),
        gettext_noop("Check the camera's power and cable, and [camera] source."),
    ),
    FaultCode.CAMERA_HUNG: FaultText(
        gettext_noop("The camera did not deliver a picture in time."),
        gettext_noop("Reconnect the camera, or increase [camera] timeout_s."),
    ),
    FaultCode.CAMERA_FROZEN: FaultText(
        gettext_noop("The camera's picture does not change."), gettext_noop("Switch the camera off and on.")
    ),
    FaultCode.CAMERA_SIZE: FaultText(
        gettext_noop("The pictures are not of the configured size."),
        gettext_noop("Set [camera] width_px and height_px to match, then run trapd calibrate."),
    ),
    FaultCode.CAMERA_CONTROL: FaultText(
        gettext_noop("The camera rejects its exposure or focus setting."),
        gettext_noop("Correct exposure or lens_focus under [camera]."),
    ),
    FaultCode.DARK_FRAME: FaultText(
        gettext_noop("The pictures are too dark."),
        gettext_noop("Check the lamp, its contactor and the lens."),
    ),
    FaultCode.BRIGHT_FRAME: FaultText(
        gettext_noop("The pictures are too bright."), gettext_noop("Shorten the exposure or close the iris.")
    ),
    FaultCode.BLURRED_FRAME: FaultText(
        gettext_noop("The pictures are blurred."), gettext_noop("Clean and focus the lens.")
    ),
    FaultCode.DUPLICATE_FRAME: FaultText(
        gettext_noop("Different stops show the same picture."),
        gettext_noop("Check that the carriage moves, and that the camera's picture is live."),
    ),
    FaultCode.WRONG_SCALE: FaultText(
        gettext_noop("The insects' size does not match the scale."),
        gettext_noop("Check the scale with a ruler, or run trapd calibrate."),
    ),
    FaultCode.LOW_CONTRAST: FaultText(
        gettext_noop("The insects are too faint to count reliably."),
        gettext_noop("Clean and dry the lens and its window."),
    ),
    FaultCode.UNFAMILIAR_FRAME: FaultText(
        gettext_noop("The model does not recognize what it sees."),
        gettext_noop("Check the plate, the lamp and the lens, and look at the pictures."),
    ),
    FaultCode.UNDATED_FILE: FaultText(
        gettext_noop("An image has no usable capture time, so it is not counted."),
        gettext_noop("Set the trap's clock, or put the date and time in the file's name."),
    ),
    FaultCode.UNREADABLE_FILE: FaultText(
        gettext_noop("An image file is truncated or unreadable, so it is not counted."),
        gettext_noop("Upload the file again."),
    ),
    FaultCode.DIRECTORY_LOST: FaultText(
        gettext_noop("The image directory cannot be read."),
        gettext_noop("Mount it, or correct [camera] source."),
    ),
    FaultCode.MISSING_IMAGES: FaultText(
        gettext_noop("Images are missing."),
        gettext_noop("Check the trap, and the program that uploads its images."),
    ),
    FaultCode.STOPPED: FaultText(
        gettext_noop("trapd was stopped during the sweep."),
        gettext_noop("If nobody stopped it, check the station's power."),
    ),
    FaultCode.NOT_RUNNING: FaultText(
        gettext_noop("The station was off, or trapd was not running."),
        gettext_noop("Check the station's power, and that the trapd service starts."),
    ),
    FaultCode.OCCLUDED: FaultText(
        gettext_noop("Insects lie in piles, so the counts are too low."), gettext_noop("Clean the plate.")
    ),
    FaultCode.OBSCURED: FaultText(
        gettext_noop("The plate was missing, or hidden by mist or dirt on the lens."),
        gettext_noop("Wipe the lens, and check that the plate is fitted."),
    ),
    FaultCode.CLOCK: FaultText(
        gettext_noop("The station had no good clock, so its sweeps have no date."),
        gettext_noop("Restore its network, or set its clock."),
    ),
    FaultCode.UNSCHEDULED: FaultText(
        gettext_noop("The schedule has no window in this night."),
        gettext_noop("Check [schedule] in the config."),
    ),
    FaultCode.RECORDS_LOST: FaultText(
        gettext_noop("Earlier records were lost, so the insects of the first sweep cannot be dated."),
        gettext_noop("Restore a backup, or use the office's result for this night."),
    ),
    FaultCode.MODEL_CHANGED: FaultText(
        gettext_noop("The model changed, so a pest group was counted for only part of the night."),
        gettext_noop("Recount the night on the station's Model page."),
    ),
    FaultCode.WRONG_PLATE_KIND: FaultText(
        gettext_noop("The insects on the plate do not behave as [plate] kind says."),
        gettext_noop(
            "Set [plate] kind to retaining for a sticky plate, live if insects walk on it, "
            "or emptied if it is cleared after each image."
        ),
    ),
}


def explain_fault(code: str, _: Translator) -> FaultText | None:
    """Return the translated texts of the fault `code`, or None if it is unknown, as from a newer station."""
    text = _FAULT_TEXTS.get(code)
    return FaultText(_(text.cause), _(text.action)) if text else None
