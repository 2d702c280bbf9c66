"""The `[sensors]` and `[power]` tables of a station's config."""

import re
from typing import Annotated

from pydantic import AfterValidator, Field, model_validator

from trapd.config.common import CommandLine, ConfigSection
from trapd.core.clock import MAX_RESUME_GAP_S

POWER_DOWN_PLACEHOLDERS = ("{sleep_s}", "{wake_time_s}")


def _validate_placeholders(arguments: list[str]) -> list[str]:
    for placeholder in re.findall(r"(?<!\$)\{\w+\}", " ".join(arguments)):
        if placeholder not in POWER_DOWN_PLACEHOLDERS:
            raise ValueError(f"{placeholder} is unknown; use {' or '.join(POWER_DOWN_PLACEHOLDERS)}")
    return arguments


class SensorConfig(ConfigSection):
    """An optional sensor: a file or a command that gives one number."""

    file: str = Field(
        default="", description="The file's absolute path, usually under /sys. It may contain *."
    )
    command: CommandLine = Field(
        default=[], description="A command, instead of a file. It runs without a shell."
    )
    scale: float = Field(
        default=1.0, description="The factor to °C, V or dBm, such as 0.001 for millidegrees or millivolts."
    )

    @property
    def is_configured(self) -> bool:
        return bool(self.file or self.command)

    @model_validator(mode="after")
    def _validate_source(self) -> "SensorConfig":
        if self.file and self.command:
            raise ValueError("set file or command, not both")
        if self.file and not self.file.startswith("/"):
            raise ValueError(f"file {self.file!r} must be an absolute path")
        if not self.scale:
            raise ValueError("scale must not be 0")
        return self


class SensorsConfig(ConfigSection):
    """The readings in the health message."""

    air_temperature: SensorConfig = SensorConfig()
    supply_voltage: SensorConfig = SensorConfig()
    signal: SensorConfig = SensorConfig()


class PowerConfig(ConfigSection):
    """Powering down between windows, for a solar station. See docs/install/service.md."""

    down_command: Annotated[CommandLine, AfterValidator(_validate_placeholders)] = Field(
        default=[],
        description="A command that sets a wake-up timer and powers down. {sleep_s} is replaced by the "
        "seconds until the wake-up, and {wake_time_s} by its POSIX time. Empty keeps the station on.",
    )
    idle_s: float = Field(
        default=600.0,
        ge=0,
        le=86_400,
        description="How long the station stays on after its start, its last sweep and its last command.",
    )
    wake_lead_s: float = Field(
        default=600.0, ge=0, le=7200, description="How long before a window the station wakes."
    )
    min_sleep_s: float = Field(
        default=MAX_RESUME_GAP_S + 600,
        ge=1,
        le=43_200,
        description="The station stays on if it would sleep for less. After under an hour off, it does not "
        "trust the computer's clock until a time server or the PLC confirms it.",
    )
