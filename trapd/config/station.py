"""The station's config: one class for each table of `trapd.toml`."""

from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from pydantic import AfterValidator, Field, field_validator, model_validator

from trapd.bundles.manifest import RuntimeChoice
from trapd.config.camera_url import parse_camera_url
from trapd.config.common import (
    AllowSingleString,
    CommandLine,
    ConfigSection,
    MqttConfig,
    SeasonString,
    StationName,
    TimezoneName,
    WebConfig,
    get_timezone,
    validate_station_id,
)
from trapd.config.fleet import FleetConfig
from trapd.config.sensors import PowerConfig, SensorsConfig
from trapd.core.detections import MAX_PX_PER_MM, MIN_PX_PER_MM
from trapd.core.geometry import Geometry
from trapd.core.schedule import Schedule, Season, Window
from trapd.core.sweep_plan import SweepPlan, plan_single_frame, plan_sweep
from trapd.core.tracking import PlateKind
from trapd.errors import TrapdError
from trapd_bridge.config import AxesConfig, LampConfig, PlcConfig, RigConfig, WiringConfig

# An audit's list alone takes 30 kB.
MIN_SAMPLE_KB = 50
# The keys that determine each axis's targets, for error messages.
_TARGET_KEYS_BY_AXIS = {
    "x": "[plate] x_mm and width_mm",
    "z": "[plate] z_mm and height_mm",
    "y": "[camera] focus_mm",
}


def _validate_window(text: str) -> str:
    Window.from_string(text)
    return text


class StationSection(ConfigSection):
    """This station."""

    id: Annotated[str, AfterValidator(validate_station_id)] = Field(
        description="The station's id in MQTT topics. It must be unique on the broker."
    )
    name: StationName = Field(
        default="", description="The name that the office shows, in any script. Empty shows the id."
    )
    state_dir: Path = Field(
        default=Path("state"),
        strict=False,
        description="The directory for the database and images. A relative path starts at this file.",
    )

    @property
    def engine_directory(self) -> Path:
        """The cache of TensorRT engines."""
        return self.state_dir / "engines"


class CameraConfig(ConfigSection):
    """The camera. `trapd calibrate` measures px_per_mm, rotation_deg, mirrored and focus_mm."""

    source: str = Field(
        min_length=1,
        description='A device under /dev/v4l/by-id, a URL, for "genicam" the vendor\'s .cti file, or for '
        '"directory" a directory. A relative directory starts at this file.',
    )
    kind: Literal["v4l2", "stream", "snapshot", "genicam", "directory"] = Field(
        default="v4l2",
        description='"v4l2" for a USB camera, "stream" for video over RTSP or HTTP, "snapshot" for a URL '
        'that returns one image, "genicam" for an industrial camera, or "directory" for the images that '
        "another trap uploads.",
    )
    serial_number: str = Field(default="", description='For "genicam": selects one of several cameras.')
    width_px: int = Field(default=782, ge=64, le=16384, description="The frame's width.")
    height_px: int = Field(default=576, ge=64, le=16384, description="The frame's height.")
    px_per_mm: float = Field(
        default=10.0, ge=MIN_PX_PER_MM, le=MAX_PX_PER_MM, description="Pixels per millimeter of plate."
    )
    rotation_deg: float = Field(
        default=0.0, ge=-360, le=360, description="The clockwise rotation of the plate's X axis in the image."
    )
    mirrored: bool = Field(default=False, description="True if Z points up in the image when X points right.")
    focus_mm: float = Field(
        default=0.0, ge=0, description="The position of the Y axis during a sweep, if Y is motorized."
    )
    exposure: int = Field(
        default=0,
        ge=0,
        description='For "v4l2": the exposure in driver units, usually 0.1 ms. 0 leaves it to the camera.',
    )
    lens_focus: int = Field(
        default=-1,
        ge=-1,
        description='For "v4l2" with a motorized lens: the focus position, or -1 to leave it unchanged. '
        "Autofocus is always disabled.",
    )
    stream_delay_s: float = Field(
        default=0.5, ge=0, le=10, description='For "stream": the maximum latency of the video.'
    )
    timeout_s: float = Field(
        default=10.0,
        ge=0.5,
        le=120,
        description="The camera is reopened if it delivers no new frame within this time.",
    )

    @property
    def geometry(self) -> Geometry:
        return Geometry(self.width_px, self.height_px, self.px_per_mm, self.rotation_deg, self.mirrored)

    @model_validator(mode="after")
    def _validate_source_matches_kind(self) -> "CameraConfig":
        scheme = "" if self.kind == "directory" else parse_camera_url(self.source).scheme
        if self.kind == "snapshot" and scheme not in ("http", "https"):
            raise ValueError('kind "snapshot" requires a source that starts with http:// or https://')
        if self.kind == "stream" and not scheme:
            raise ValueError('kind "stream" requires a URL as source, such as rtsp://192.168.1.9/main')
        if self.kind == "directory" and "://" in self.source:
            raise ValueError('kind "directory" requires a local path as source; mount a network share first')
        if self.kind == "directory" and "px_per_mm" not in self.model_fields_set:
            raise ValueError('kind "directory" requires px_per_mm; `trapd calibrate` measures it')
        if self.kind in ("v4l2", "genicam") and scheme:
            raise ValueError(
                f'source is a URL, but kind is "{self.kind}"; set kind to "stream" or "snapshot"'
            )
        return self


class PlateConfig(ConfigSection):
    """The plate. With a rig, insects outside its bounds are not counted; without, it is the whole image."""

    kind: PlateKind = Field(
        default="live",
        description='"live" if insects land, walk and leave; "retaining" if they stick or are killed; '
        '"emptied" if the plate is cleared after each sweep.',
    )
    x_mm: float = Field(
        default=0.0,
        description="The X position at which the plate's edge nearest to home is in the center of the image; "
        "negative if it is beyond home.",
    )
    z_mm: float = Field(default=0.0, description="The Z position, defined like x_mm.")
    width_mm: float = Field(default=400.0, gt=0, le=10_000, description="The plate's length along X.")
    height_mm: float = Field(default=400.0, gt=0, le=10_000, description="The plate's length along Z.")


class SweepConfig(ConfigSection):
    """The grid of stops, and the timing of sweeps."""

    step_x_mm: float = Field(default=50.0, ge=1, description="The distance between stops in a row.")
    step_z_mm: float = Field(default=50.0, ge=1, description="The distance between rows.")
    sampling: bool = Field(
        default=False,
        description="True allows steps that leave gaps between frames. Counts cover only the imaged area.",
    )
    dwell_s: float = Field(
        default=5.0, ge=0, le=300, description="How long the rig stands still before each frame."
    )
    end_dwell_when_steady: bool = Field(
        default=False, description="True ends the dwell as soon as the image stops shaking."
    )
    interval_s: float = Field(
        default=1800.0, ge=0, le=86_400, description="The time between the starts of consecutive sweeps."
    )
    retry_timeout_s: Annotated[float, Field(alias="patience_s")] = Field(
        default=120.0,
        ge=0,
        le=86_400,
        description="The total time to wait for a fault to clear before the sweep ends as partial.",
    )


class ScheduleConfig(ConfigSection):
    """When the lamp is on and the plate is swept."""

    windows: Annotated[list[Annotated[str, AfterValidator(_validate_window)]], AllowSingleString] = Field(
        default=["18:00 to 22:00"],
        min_length=1,
        max_length=24,
        description='Time windows such as "18:00 to 22:00" or "sunset+30min to sunrise-60min". '
        '"12:00 to 12:00" is continuous.',
    )
    season: SeasonString = Field(
        default="01-01 to 12-31",
        description='The season\'s first and last night, month first, such as "06-01 to 10-31".',
    )
    timezone: TimezoneName = Field(
        default="", description='An IANA time zone, such as "Asia/Shanghai". Empty uses the system\'s.'
    )
    latitude: float = Field(
        default=0.0, ge=-90, le=90, description="Degrees north, for sunset, sunrise and the office's map."
    )
    longitude: float = Field(
        default=0.0, ge=-180, le=180, description="Degrees east, for sunset, sunrise and the office's map."
    )

    @model_validator(mode="after")
    def _require_location_for_sun_events(self) -> "ScheduleConfig":
        windows = map(Window.from_string, self.windows)
        uses_sun_events = any(window.start.sun_event or window.end.sun_event for window in windows)
        if uses_sun_events and not (self.latitude and self.longitude):
            raise ValueError("windows with sunset or sunrise require latitude and longitude")
        return self


class AlertsConfig(ConfigSection):
    """Pest alerts. The defaults are trapd's own, not an official standard: set your office's values."""

    thresholds: dict[str, Annotated[int, Field(ge=0)]] = Field(
        default={"planthopper": 100},
        description="Each label or group to monitor, with the nightly count above which an alert is raised.",
    )
    surge_factor: float = Field(
        default=3.0,
        gt=1,
        description="A night with this many times the typical count of recent nights is a surge.",
    )
    surge_min_count: Annotated[int, Field(alias="surge_least")] = Field(
        default=20, ge=1, description="The minimum count of a surge."
    )


class StorageConfig(ConfigSection):
    """Disk space. Only images are deleted, oldest first."""

    min_free_mb: Annotated[int, Field(alias="keep_free_mb")] = Field(
        default=1000,
        ge=1,
        description="Images are deleted to keep this much space free. Below half of it, an alert is raised.",
    )
    max_images_mb: Annotated[int, Field(alias="pictures_mb")] = Field(
        default=20_000, ge=0, description="The maximum total size of stored images."
    )


class ModelConfig(ConfigSection):
    """The trained model."""

    directory: Annotated[str, Field(alias="folder")] = Field(
        default="",
        description="A bundle's directory. Empty uses the starter bundle. A model from `trapd model install` "
        "or `trapd model adapt` takes precedence.",
    )
    runtime: RuntimeChoice = Field(
        default="auto",
        description='"auto" for the fastest, or a name that `trapd bench` lists, such as "onnxruntime-fp32".',
    )
    mode: Literal["accurate", "fast"] = Field(
        default="accurate",
        description='"fast" classifies with the small network alone, which saves power but misclassifies '
        'more insects than "accurate".',
    )

    @property
    def bundle_directory(self) -> Path | None:
        """The configured bundle, or None for the starter."""
        return Path(self.directory) if self.directory else None

    @property
    def is_fast(self) -> bool:
        return self.mode == "fast"


class CommandsConfig(ConfigSection):
    """The MQTT commands that the office may send, besides requesting results and acknowledging alerts."""

    hardware: bool = Field(
        default=False,
        description="True allows sweep, pause and resume. Any client that may publish to the station's "
        "command topic can then move the rig.",
    )
    corrections: bool = Field(
        default=False,
        description="True allows corrections, and the reviews and audits of the office's dashboard. "
        "They change counts.",
    )


class SamplesConfig(ConfigSection):
    """The audit's crops and the marked plate, which the station sends to the office after each night."""

    max_kb: int = Field(
        default=500,
        ge=0,
        le=5000,
        description="The most that one night's sample may use of the link. With 0, a sample is sent only on "
        "request.",
    )

    @field_validator("max_kb")
    @classmethod
    def _validate_max_kb(cls, max_kb: int) -> int:
        if 0 < max_kb < MIN_SAMPLE_KB:
            raise ValueError(f"{max_kb} kB cannot hold a sample; write 0, or at least {MIN_SAMPLE_KB}")
        return max_kb


class StationLampConfig(LampConfig):
    """The lamp. The default times suit a high-pressure mercury lamp; check them against yours."""

    on_command: CommandLine = Field(
        default=[],
        description="With no [plc]: the command that turns the lamp on. Empty leaves the lamp uncontrolled.",
    )
    off_command: CommandLine = Field(
        default=[], description="With no [plc]: the command that turns the lamp off."
    )

    @model_validator(mode="after")
    def _require_both_commands(self) -> "StationLampConfig":
        if bool(self.on_command) != bool(self.off_command):
            raise ValueError("set both on_command and off_command, or neither")
        return self


class StationConfig(ConfigSection):
    """The tables of `trapd.toml`, in the order in which they are written."""

    station: StationSection
    mqtt: MqttConfig = MqttConfig()
    web: WebConfig = WebConfig()
    commands: CommandsConfig = CommandsConfig()
    fleet: FleetConfig = FleetConfig()
    samples: SamplesConfig = SamplesConfig()
    schedule: ScheduleConfig = ScheduleConfig()
    alerts: AlertsConfig = AlertsConfig()
    # None for a station with no rig: a fixed camera, or a directory.
    plc: PlcConfig | None = None
    camera: CameraConfig
    plate: PlateConfig = PlateConfig()
    sweep: SweepConfig = SweepConfig()
    axes: AxesConfig = AxesConfig()
    lamp: StationLampConfig = StationLampConfig()
    model: ModelConfig = ModelConfig()
    storage: StorageConfig = StorageConfig()
    sensors: SensorsConfig = SensorsConfig()
    power: PowerConfig = PowerConfig()
    wiring: WiringConfig = WiringConfig()

    @model_validator(mode="after")
    def _reject_conflicting_tables(self) -> "StationConfig":
        if self.is_directory and self.plc:
            raise ValueError('[camera] kind is "directory", which uses no rig; delete the [plc] table')
        if self.is_directory and self.power.down_command:
            raise ValueError('[power] down_command cannot be used with [camera] kind "directory"')
        if self.lamp.on_command and (self.plc or self.is_directory):
            raise ValueError("[lamp] on_command and off_command apply only to a fixed camera with no [plc]")
        return self

    @property
    def is_directory(self) -> bool:
        """Whether the station counts the image files in `camera.source`."""
        return self.camera.kind == "directory"

    @property
    def focus_position_mm(self) -> dict[str, float]:
        """The Y coordinate of every stop, or nothing if Y is not motorized."""
        return {"y": self.camera.focus_mm} if self.axes.y.motorized else {}

    @property
    def has_windows(self) -> bool:
        """Whether the windows apply. A directory's trap follows them only if the config states them."""
        return not self.is_directory or "windows" in self.schedule.model_fields_set

    @property
    def is_plate_kind_assumed(self) -> bool:
        """Whether `[plate] kind` is left at its default, which describes the rig's plate, without a rig."""
        return self.plc is None and "kind" not in self.plate.model_fields_set

    def build_rig_config(self) -> RigConfig:
        """Raise TrapdError if the station has no rig."""
        if self.plc is None:
            raise TrapdError("This command requires a rig, but the config has no [plc] table.")
        return RigConfig(plc=self.plc, axes=self.axes, lamp=self.lamp, wiring=self.wiring)

    def build_schedule(self) -> Schedule:
        return Schedule(
            tuple(map(Window.from_string, self.schedule.windows if self.has_windows else [])),
            Season.from_string(self.schedule.season),
            self.sweep.interval_s,
            get_timezone(self.schedule.timezone),
            self.schedule.latitude,
            self.schedule.longitude,
        )

    def build_sweep_plan(self) -> SweepPlan:
        """Plan the stops, and raise TrapdError if the rig cannot reach one.

        Loading does not check this, so that `trapd calibrate` can fix a config whose plan is invalid.
        """
        if self.plc is None:
            return plan_single_frame(self.camera.geometry)
        plate = self.plate
        plate_bounds_mm = np.array(
            [plate.x_mm, plate.z_mm, plate.x_mm + plate.width_mm, plate.z_mm + plate.height_mm]
        )
        step_mm = (self.sweep.step_x_mm, self.sweep.step_z_mm)
        plan = plan_sweep(self.camera.geometry, plate_bounds_mm, step_mm, self.sweep.sampling)
        self._validate_travel(plan)
        return plan

    def _validate_travel(self, plan: SweepPlan) -> None:
        x_targets_mm, z_targets_mm = zip(*plan.stops, strict=True)
        targets_by_axis = {"x": x_targets_mm, "z": z_targets_mm, "y": (self.camera.focus_mm,)}
        for axis_name, axis in self.axes.enabled.items():
            targets_mm = targets_by_axis[axis_name]
            for target_mm in (min(targets_mm), max(targets_mm)):
                if not 0 <= target_mm <= axis.travel_mm:
                    raise TrapdError(
                        f"{axis_name.upper()} target {target_mm:.1f} mm is outside its travel, 0 to "
                        f"{axis.travel_mm:g} mm. Check {_TARGET_KEYS_BY_AXIS[axis_name]}, "
                        f"and [axes.{axis_name}] travel_mm."
                    )
