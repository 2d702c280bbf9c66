"""Fault codes, the component that each is attributed to, and the exceptions that carry a fault."""

from dataclasses import dataclass
from enum import Enum

from trapd.errors import TrapdError


class _StringEnum(str, Enum):
    """An enum whose members format as their values on every supported Python version."""

    def __str__(self) -> str:
        return str(self.value)


class Component(_StringEnum):
    """A monitored part of a station. The value is the `code` of its alert in MQTT payloads."""

    RIG = "rig"
    LAMP = "lamp"
    # Whatever `[lamp] off_command` switches.
    LAMP_RELAY = "lamp_relay"
    CAMERA = "camera"
    # A directory station's image files, and their arrival.
    FILES = "files"
    UPLOADS = "uploads"
    # The plate alerts when clusters of insects occlude each other.
    PLATE = "piled_up"
    # The `[plate] kind` setting.
    PLATE_KIND = "plate_kind"
    DISK = "disk"
    TEMPERATURE = "temperature"
    CLOCK = "clock"
    PLC_BATTERY = "plc_battery"
    DATABASE = "database"
    RUNTIME = "runtime"
    MODEL = "model"


class FaultCode(_StringEnum):
    """Why a sweep or a night is incomplete. The value is `cause.code` or `lacks[].code` in MQTT payloads."""

    # Raised by the bridge, as `RigError.code`.
    PLC_LINK = "plc_link"
    PLC_STOPPED = "plc_stopped"
    PLC_PROGRAM = "plc_program"
    RIG_IN_USE = "rig_in_use"
    NOT_HOMED = "not_homed"
    NO_SETTINGS = "no_settings"
    NO_HEARTBEAT = "no_heartbeat"
    INTERRUPTED = "interrupted"
    SERVO_ALARM = "servo_alarm"
    STALLED = "stalled"
    LIMIT_SWITCH = "limit_switch"
    HOMING_FAILED = "homing_failed"
    PULSE_OUTPUT = "pulse_output"
    MOVE_TIMEOUT = "move_timeout"
    WRONG_POSITION = "wrong_position"
    OUT_OF_RANGE = "out_of_range"
    EMERGENCY_STOP = "emergency_stop"
    MAINTENANCE = "maintenance"
    RAIN = "rain"
    LAMP = "lamp"

    # Raised by a camera, or by the validation of its frames.
    CAMERA_LOST = "camera_lost"
    CAMERA_HUNG = "camera_hung"
    CAMERA_FROZEN = "camera_frozen"
    CAMERA_SIZE = "camera_size"
    CAMERA_CONTROL = "camera_control"
    DARK_FRAME = "dark_frame"
    BRIGHT_FRAME = "bright_frame"
    BLURRED_FRAME = "blurred_frame"
    DUPLICATE_FRAME = "picture_unmoved"
    WRONG_SCALE = "wrong_scale"
    LOW_CONTRAST = "low_contrast"
    UNFAMILIAR_FRAME = "unfamiliar_frame"

    # Raised by a directory station.
    UNDATED_FILE = "undated_file"
    UNREADABLE_FILE = "unreadable_file"
    DIRECTORY_LOST = "directory_lost"
    MISSING_IMAGES = "missing_images"

    # The daemon shut down during the sweep.
    STOPPED = "stopped"

    # These apply to nights only.
    NOT_RUNNING = "not_running"
    OCCLUDED = "piled_up"
    OBSCURED = "obscured"
    CLOCK = "clock"
    UNSCHEDULED = "unscheduled"
    WRONG_PLATE_KIND = "wrong_plate_kind"
    RECORDS_LOST = "records_lost"
    MODEL_CHANGED = "model_changed"

    @property
    def component(self) -> Component | None:
        """The component at fault, or None if there is none, as with rain or a shutdown."""
        return _COMPONENT_BY_CODE[self]

    @property
    def is_jam(self) -> bool:
        """Whether an axis may be obstructed, so that repeating the move could damage the rig."""
        return self in _JAM_CODES

    @property
    def makes_count_unreliable(self) -> bool:
        """Whether a sweep with this fault is incomplete even if it observed every stop."""
        return self in _UNRELIABLE_COUNT_CODES


_CODES_BY_COMPONENT: dict[Component | None, tuple[FaultCode, ...]] = {
    Component.RIG: (
        FaultCode.PLC_LINK,
        FaultCode.PLC_STOPPED,
        FaultCode.PLC_PROGRAM,
        FaultCode.RIG_IN_USE,
        FaultCode.NOT_HOMED,
        FaultCode.NO_SETTINGS,
        FaultCode.NO_HEARTBEAT,
        FaultCode.INTERRUPTED,
        FaultCode.SERVO_ALARM,
        FaultCode.STALLED,
        FaultCode.LIMIT_SWITCH,
        FaultCode.HOMING_FAILED,
        FaultCode.PULSE_OUTPUT,
        FaultCode.MOVE_TIMEOUT,
        FaultCode.WRONG_POSITION,
        FaultCode.OUT_OF_RANGE,
        FaultCode.EMERGENCY_STOP,
        FaultCode.MAINTENANCE,
    ),
    Component.LAMP: (FaultCode.LAMP, FaultCode.DARK_FRAME),
    Component.CAMERA: (
        FaultCode.CAMERA_LOST,
        FaultCode.CAMERA_HUNG,
        FaultCode.CAMERA_FROZEN,
        FaultCode.CAMERA_SIZE,
        FaultCode.CAMERA_CONTROL,
        FaultCode.BRIGHT_FRAME,
        FaultCode.BLURRED_FRAME,
        FaultCode.DUPLICATE_FRAME,
        FaultCode.WRONG_SCALE,
        FaultCode.LOW_CONTRAST,
        FaultCode.UNFAMILIAR_FRAME,
    ),
    Component.FILES: (FaultCode.UNDATED_FILE, FaultCode.UNREADABLE_FILE),
    Component.UPLOADS: (FaultCode.DIRECTORY_LOST, FaultCode.MISSING_IMAGES),
    Component.PLATE: (FaultCode.OCCLUDED,),
    Component.PLATE_KIND: (FaultCode.WRONG_PLATE_KIND,),
    Component.CLOCK: (FaultCode.CLOCK,),
    None: (
        FaultCode.RAIN,
        FaultCode.STOPPED,
        FaultCode.NOT_RUNNING,
        FaultCode.OBSCURED,
        FaultCode.UNSCHEDULED,
        FaultCode.RECORDS_LOST,
        FaultCode.MODEL_CHANGED,
    ),
}
_COMPONENT_BY_CODE = {code: component for component, codes in _CODES_BY_COMPONENT.items() for code in codes}
_JAM_CODES = {FaultCode.SERVO_ALARM, FaultCode.STALLED, FaultCode.HOMING_FAILED, FaultCode.PULSE_OUTPUT}
# The codes that `trapd.core.reliability` reports.
_UNRELIABLE_COUNT_CODES = {
    FaultCode.DARK_FRAME,
    FaultCode.WRONG_SCALE,
    FaultCode.LOW_CONTRAST,
    FaultCode.BLURRED_FRAME,
    FaultCode.UNFAMILIAR_FRAME,
}


@dataclass(frozen=True)
class Fault:
    """What went wrong (`cause`) and how to fix it (`action`), each in complete sentences."""

    code: FaultCode
    cause: str
    action: str = ""

    @property
    def text(self) -> str:
        """The cause followed by the action, as stored in the database and published."""
        return f"{self.cause} {self.action}" if self.action else self.cause


class CameraError(TrapdError):
    """The camera delivered no usable frame."""

    def __init__(self, code: FaultCode, cause: str, action: str = "") -> None:
        self.fault = Fault(code, cause, action)
        super().__init__(self.fault.text)


class InvalidFrameError(CameraError):
    """The camera delivered a frame in which insects could be missed."""
