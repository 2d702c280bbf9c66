"""Tables and validators that station and office configs share, and password loading."""

import os
import shlex
import unicodedata
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path
from typing import Annotated, Literal
from zoneinfo import ZoneInfo

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, model_validator
from tzlocal import get_localzone

from trapd.core.schedule import Season
from trapd.errors import TrapdError
from trapd_bridge.config import Section, parse_host_port

MQTT_PORT = 1883
MQTT_TLS_PORT = 8883
MAX_STATION_ID_LENGTH = 64
# MQTT allows 65,535 bytes, and a UTF-8 character has up to 4.
MAX_PASSWORD_LENGTH = 65_535 // 4
MIN_WEB_PASSWORD_LENGTH = 8
MAX_STATION_NAME_LENGTH = 100
_SHELL_OPERATORS = frozenset(("|", "||", "&", "&&", ";", "<", ">", ">>", "2>&1"))


class ConfigSection(Section):
    """A table of a config file.

    The class docstring and each field's description are the comments in the file that `trapd init` writes.
    Where a field has an alias, the alias is the TOML key. Python code uses the field name; an alias goes
    inside `Annotated` so that type checkers expect that name too.
    """

    model_config = ConfigDict(validate_by_name=True)


def validate_station_id(station_id: str) -> str:
    """Return `station_id` if it is safe as one level of an MQTT topic, or raise ValueError."""
    has_valid_characters = all(character.isalnum() or character in "-_." for character in station_id)
    if not has_valid_characters or not 0 < len(station_id) <= MAX_STATION_ID_LENGTH:
        raise ValueError(
            f"use 1 to {MAX_STATION_ID_LENGTH} letters, digits, dots, - or _, "
            "because the id is part of MQTT topics"
        )
    if not unicodedata.is_normalized("NFKC", station_id):
        raise ValueError("use no full-width letters or digits; they look like ASCII but make a different id")
    return station_id


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ip_address(host).is_loopback
    return host.lower() == "localhost"


def get_timezone(name: str) -> ZoneInfo:
    """Return the IANA time zone `name`, or the system's time zone if `name` is empty."""
    return ZoneInfo(name) if name else get_localzone()


def _validate_host(host: str) -> str:
    is_ipv6 = host.count(":") > 1
    with suppress(ValueError):
        if parse_host_port(f"[{host}]" if is_ipv6 else host, 0) == (host.lower(), 0):
            return host
    # The value is omitted, because a URL may contain a password.
    raise ValueError('expected only a host name or IP address, such as "192.168.1.5"; set port separately')


def _validate_season(text: str) -> str:
    Season.from_string(text)
    return text


def _validate_timezone(name: str) -> str:
    if not name:
        return name
    try:
        return ZoneInfo(name).key
    except (KeyError, ValueError, OSError):
        raise ValueError(f'{name!r} is not an IANA time zone, such as "Asia/Shanghai"') from None


def _wrap_string_in_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _convert_bool_to_switch(value: object) -> object:
    if isinstance(value, bool):
        return "on" if value else "off"
    return value


def _split_command(value: object) -> object:
    """Split a command that is typed as one string into its arguments, by the shell's quoting rules."""
    if not isinstance(value, str):
        return value
    try:
        arguments = shlex.split(value)
    except ValueError:
        raise ValueError("the command has an unclosed quote, or ends with a backslash") from None
    for argument in arguments:
        if argument in _SHELL_OPERATORS or argument.startswith((">/", "2>/")):
            raise ValueError(f"commands run without a shell, so {argument} has no effect; put it in a script")
    return arguments


def _validate_command(arguments: list[str]) -> list[str]:
    if arguments and (not arguments[0] or any("\0" in argument for argument in arguments)):
        raise ValueError("the command must start with a program, and contain no NUL character")
    return arguments


def _validate_station_name(name: str) -> str:
    if any(unicodedata.category(character) == "Cc" for character in name):
        raise ValueError("use one line, with no control characters")
    return name.strip()


# A program and its arguments, for `run_command`. Empty means that none is configured.
CommandLine = Annotated[list[str], BeforeValidator(_split_command), AfterValidator(_validate_command)]
StationName = Annotated[
    str, Field(max_length=MAX_STATION_NAME_LENGTH), AfterValidator(_validate_station_name)
]
AllowSingleString = BeforeValidator(_wrap_string_in_list)
HostName = Annotated[str, AfterValidator(_validate_host)]
SeasonString = Annotated[str, AfterValidator(_validate_season)]
TimezoneName = Annotated[str, AfterValidator(_validate_timezone)]


class MqttConfig(ConfigSection):
    """The MQTT broker."""

    host: HostName = Field(default="localhost", description="The broker's host name or IP address.")
    port: int = Field(default=MQTT_PORT, ge=1, le=65535, description="The broker's TCP port.")
    protocol: Literal["5", "3.1.1"] = Field(
        default="5",
        description='The MQTT version. Use "3.1.1" only if the broker lacks "5": it cannot report a rejected '
        "message, which is then lost.",
    )
    tls: Annotated[Literal["auto", "on", "off"], BeforeValidator(_convert_bool_to_switch)] = Field(
        default="auto",
        description='Whether to use TLS: "on", "off", or "auto", which is on for port 8883 or if ca_file or '
        "cert_file is set.",
    )
    ca_file: str = Field(
        default="",
        description="The CA certificate that signed the broker's certificate. Empty uses the system's store.",
    )
    cert_file: str = Field(default="", description="The client certificate, if the broker requires one.")
    key_file: str = Field(default="", description="The client's private key, unless cert_file contains it.")
    username: str = Field(
        default="",
        description="The user name, if the broker requires a login. With the example ACL, a station's user "
        "name is its id.",
    )
    password_file: str = Field(default="", description="A file that contains only the password.")
    password_env: str = Field(
        default="", description="An environment variable that contains the password, instead of a file."
    )
    keepalive_s: int = Field(
        default=60,
        ge=1,
        le=3600,
        description="The keepalive interval. A dead connection is reopened within twice this time.",
    )

    @property
    def address(self) -> str:
        return f"{self.host}:{self.port}"

    @property
    def uses_tls(self) -> bool:
        if self.tls == "auto":
            return self.port == MQTT_TLS_PORT or bool(self.ca_file or self.cert_file)
        return self.tls == "on"

    @model_validator(mode="after")
    def _validate_credentials(self) -> "MqttConfig":
        has_password = _has_password(self)
        if has_password and not self.username:
            raise ValueError("a password requires a username")
        if self.key_file and not self.cert_file:
            raise ValueError("key_file requires a cert_file")
        if has_password and self.tls == "auto" and not self.uses_tls and not is_loopback(self.host):
            raise ValueError(
                f'the password would be sent to {self.host} unencrypted; set tls = "on", or "off" to allow it'
            )
        return self


class WebServerConfig(ConfigSection):
    """Where and how a web UI listens."""

    enabled: bool = Field(default=True, description="Whether to serve the web UI.")
    host: HostName = Field(
        default="127.0.0.1",
        description='The address to listen on. "0.0.0.0" opens the web UI to phones on the station\'s '
        "network, and requires a password. Every address but loopback is served over TLS.",
    )
    port: int = Field(default=8750, ge=1, le=65535, description="The TCP port to listen on.")
    cert_file: str = Field(
        default="",
        description="A PEM certificate, followed by its chain. It turns TLS on for loopback too. Empty uses "
        "a self-signed certificate, generated in the state directory.",
    )
    key_file: str = Field(
        default="", description="The certificate's private key, unless cert_file contains it."
    )
    tls_proxy: bool = Field(
        default=False,
        description="Whether browsers connect through a proxy that terminates TLS. If true, the web UI "
        "serves plain HTTP on any address, and requires a password.",
    )

    @property
    def uses_tls(self) -> bool:
        return not self.tls_proxy and (bool(self.cert_file) or not is_loopback(self.host))

    @property
    def url(self) -> str:
        return self.format_url(self.host)

    def format_url(self, host: str) -> str:
        """Return the web UI's URL at `host`, which is one of this computer's names or addresses."""
        scheme = "https" if self.uses_tls else "http"
        return f"{scheme}://[{host}]:{self.port}" if ":" in host else f"{scheme}://{host}:{self.port}"

    @model_validator(mode="after")
    def _validate_tls(self) -> "WebServerConfig":
        if self.key_file and not self.cert_file:
            raise ValueError("key_file requires a cert_file")
        if self.tls_proxy and self.cert_file:
            raise ValueError("set cert_file or tls_proxy, not both; the proxy holds the certificate")
        return self


class WebConfig(WebServerConfig):
    """The web UI for technicians."""

    password_file: str = Field(
        default="", description="A file that contains only the password, of at least 8 characters."
    )
    password_env: str = Field(
        default="", description="An environment variable that contains the password, instead of a file."
    )

    @model_validator(mode="after")
    def _require_password_unless_loopback(self) -> "WebConfig":
        if not (_has_password(self) or is_loopback(self.host)):
            raise ValueError(f"anyone who can reach {self.host} could change the counts; set password_file")
        return self

    @model_validator(mode="after")
    def _require_password_behind_proxy(self) -> "WebConfig":
        if self.tls_proxy and not _has_password(self):
            raise ValueError("anyone who can reach the proxy could change the counts; set password_file")
        return self


def _has_password(config: MqttConfig | WebConfig) -> bool:
    if config.password_file and config.password_env:
        raise ValueError("set password_file or password_env, not both")
    return bool(config.password_file or config.password_env)


def read_web_password(config: WebConfig) -> str | None:
    """Return the web UI's password without surrounding whitespace, which users would not type."""
    password = read_password(config, "web")
    if password is None:
        return None
    password = password.strip()
    if len(password) < MIN_WEB_PASSWORD_LENGTH:
        raise TrapdError(f"The [web] password must have at least {MIN_WEB_PASSWORD_LENGTH} characters.")
    return password


def read_password(config: MqttConfig | WebConfig, table_name: str) -> str | None:
    """Return the password from `password_env` or `password_file`, or None if neither is set.

    An error about a missing variable or file omits the key's value, which may be the password itself.
    """
    if config.password_env:
        password = os.environ.get(config.password_env)
        if not password:
            raise TrapdError(f"The environment variable named by [{table_name}] password_env is not set.")
        return password
    if not config.password_file:
        return None
    try:
        with Path(config.password_file).open(encoding="utf-8-sig") as file:
            text = file.read(MAX_PASSWORD_LENGTH)
    except OSError as error:
        raise TrapdError(
            f"Cannot open the file named by [{table_name}] password_file: {error.strerror}."
        ) from None
    except UnicodeError:
        raise TrapdError(f"{config.password_file} is not UTF-8 text. Save it again as UTF-8.") from None
    lines = [line for line in text.split("\n") if line.strip()]
    if len(lines) != 1:
        raise TrapdError(
            f"{config.password_file} must contain only the password, on one line; it has {len(lines)} lines."
        )
    return lines[0]
