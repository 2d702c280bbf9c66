"""The office's config: one class for each table of `office.toml`."""

import re
from datetime import time
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated
from zoneinfo import ZoneInfo

from pydantic import AfterValidator, Field, model_validator

from trapd.config.common import (
    AllowSingleString,
    ConfigSection,
    HostName,
    MqttConfig,
    SeasonString,
    TimezoneName,
    WebServerConfig,
    get_timezone,
    validate_station_id,
)
from trapd.config.forecast import DevelopmentConfig, ForecastSection
from trapd.core.alerts import Severity
from trapd.core.peaks import DEFAULT_MIN_COUNT
from trapd.core.schedule import Season, parse_time_of_day
from trapd.i18n import Language


def _validate_time_of_day(text: str) -> str:
    parse_time_of_day(text)
    return text


def _validate_station_pattern(pattern: str) -> str:
    """Reject a glob pattern that can match no id, because it would silently suppress all notifications."""
    try:
        validate_station_id(re.sub(r"[*?]|\[.+?]", "x", pattern))
    except ValueError:
        raise ValueError(
            f'{pattern!r} cannot match a station id; write a list such as ["east-*", "paddy-7"]'
        ) from None
    return pattern


StationPattern = Annotated[str, AfterValidator(_validate_station_pattern)]


class OfficeSection(ConfigSection):
    """The office daemon, `trapd collect`."""

    state_dir: Path = Field(
        default=Path("office"),
        strict=False,
        description="The directory for the database and reports. A relative path starts at this file.",
    )
    timezone: TimezoneName = Field(
        default="", description='An IANA time zone, such as "Asia/Shanghai". Empty uses the system\'s.'
    )
    season: SeasonString = Field(
        default="01-01 to 12-31",
        description="The season's first and last night, month first. Needed only if it spans the new year.",
    )
    offline_timeout_min: Annotated[float, Field(alias="silent_after_min")] = Field(
        default=60.0,
        gt=0,
        le=100_000,
        description="A station that sends nothing for this many minutes is reported as silent. A healthy "
        "station sends a message every 15 minutes.",
    )
    report_at: Annotated[str, AfterValidator(_validate_time_of_day)] = Field(
        default="07:00",
        description="The time of day at which the morning report is written to `reports` in state_dir.",
    )
    language: Language = Field(default="en", description='The language of that report: "en" or "zh".')
    peak_min_count: int = Field(
        default=DEFAULT_MIN_COUNT,
        ge=1,
        description="A migration peak, or a station's rise, needs a night with at least this count.",
    )
    rise_min_stations: int = Field(
        default=3, ge=2, description="An alert is raised when this many stations rise together."
    )
    max_samples_mb: int = Field(
        default=2000,
        ge=10,
        description="The space for the stations' crops and plate images. The oldest are deleted first, and "
        "can be requested again. Crops that were reviewed here are always kept.",
    )
    home_assistant: bool = Field(
        default=False,
        description="True publishes each station's sensors for Home Assistant's MQTT discovery.",
    )

    @property
    def zone(self) -> ZoneInfo:
        return get_timezone(self.timezone)

    @property
    def season_range(self) -> Season:
        return Season.from_string(self.season)

    @property
    def offline_timeout_s(self) -> float:
        return 60 * self.offline_timeout_min

    @property
    def report_time(self) -> time:
        return parse_time_of_day(self.report_at)


class DashboardConfig(WebServerConfig):
    """The dashboard. Create its logins with `trapd user add`."""

    enabled: bool = Field(default=True, description="Whether to serve the dashboard.")
    host: HostName = Field(
        default="127.0.0.1",
        description='The address to listen on. "0.0.0.0" opens the dashboard to the network. Every address '
        "but loopback is served over TLS, and only to those who log in.",
    )
    port: int = Field(default=8760, ge=1, le=65535, description="The TCP port to listen on.")
    tls_proxy: bool = Field(
        default=False,
        description="Whether browsers connect through a proxy that terminates TLS. If true, the dashboard "
        "serves plain HTTP on any address, and only to those who log in.",
    )


class DeployConfig(ConfigSection):
    """The deployment of models, by `trapd fleet deploy`."""

    canary_count: int = Field(
        default=3,
        ge=1,
        le=100,
        description="How many stations get a model first; at most a third of those that it is deployed to.",
    )
    max_count_ratio: float = Field(
        default=1.5,
        gt=1,
        le=1000,
        description="A deployment stops if, on the same frames, the new model counts more than this many "
        "times the old one's pests, or the old one this many times the new one's.",
    )
    max_kb_per_s: int = Field(
        default=1000,
        ge=1,
        le=1_000_000,
        description="The rate at which models are sent, to all stations together. Keep it well below the "
        "upload rate of the office's link.",
    )


class RecipientConfig(ConfigSection):
    """A recipient of notifications. Write one such table for each, with a name of your choice."""

    url: str = Field(
        default="", description='An Apprise URL, such as "wecombot://KEY" or "dingtalk://TOKEN".'
    )
    url_env: str = Field(
        default="", description="An environment variable that contains the URL, instead of url."
    )
    language: Language = Field(default="en", description='The language of notifications: "en" or "zh".')
    stations: Annotated[list[StationPattern], AllowSingleString] = Field(
        default=["*"], min_length=1, description="The ids of the stations to report on. * matches any text."
    )
    severity: Severity = Field(
        default="notice",
        description='The minimum severity to send: "notice", which includes first arrivals, "warning" or '
        '"critical".',
    )
    batch_window_s: Annotated[float, Field(alias="gather_s")] = Field(
        default=10.0,
        ge=0,
        le=3600,
        description="Alerts that follow each other within this time are sent as one digest.",
    )
    morning_report: bool = Field(
        default=False,
        description="True also sends last night's counts each morning, with the workbook if the service "
        "supports attachments.",
    )

    def matches_station(self, station_id: str) -> bool:
        return any(fnmatchcase(station_id, pattern) for pattern in self.stations)

    @model_validator(mode="after")
    def _require_one_url(self) -> "RecipientConfig":
        if bool(self.url) == bool(self.url_env):
            raise ValueError("set either url or url_env")
        return self


class OfficeConfig(ConfigSection):
    """The tables of `office.toml`, in the order in which they are written."""

    office: OfficeSection = OfficeSection()
    mqtt: MqttConfig = MqttConfig()
    web: DashboardConfig = DashboardConfig()
    deploy: DeployConfig = DeployConfig()
    forecast: ForecastSection = ForecastSection()
    development: DevelopmentConfig = DevelopmentConfig()
    notify: dict[str, RecipientConfig] = Field(default={}, description="The recipients, by name.")
