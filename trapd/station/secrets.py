"""Lists the secrets in a station's config, so that text can be redacted before it leaves the station."""

import re
from base64 import b64encode
from collections.abc import Iterator, Sequence
from contextlib import suppress

from trapd.config.camera_url import parse_camera_url
from trapd.config.common import MqttConfig, WebConfig, read_password
from trapd.config.station import StationConfig
from trapd.errors import TrapdError
from trapd.station.sensors import list_sensors
from trapd.utils.redaction import TextRedactor, find_url_secrets

# A shorter argument of a command is an option's value such as "on" or "17", which ordinary text contains.
MIN_ARGUMENT_LENGTH = 4
# A part of a URL's path or query that is this long may be a token, whatever its name.
MIN_URL_PART_LENGTH = 8
_OPTION_PATTERN = re.compile(r"--[a-z-]+|-[a-zA-Z]")


def create_redactor(config: StationConfig) -> TextRedactor:
    secrets = [
        *_list_password_secrets(config.mqtt, "mqtt"),
        *_list_password_secrets(config.web, "web"),
        *_list_url_secrets(config.camera.source),
    ]
    commands = [config.lamp.on_command, config.lamp.off_command, config.power.down_command]
    commands += [sensor.config.command for sensor in list_sensors(config.sensors)]
    for command in commands:
        secrets += _list_command_secrets(command)
    return TextRedactor(secrets)


def _list_password_secrets(config: MqttConfig | WebConfig, table_name: str) -> list[str]:
    try:
        password = read_password(config, table_name)
    except TrapdError:
        # The password itself may have been typed as the name of its file or variable.
        return [config.password_file, config.password_env]
    return [password.strip()] if password else []


def _list_url_secrets(text: str) -> Iterator[str]:
    if "://" not in text:
        return
    yield from find_url_secrets(text)
    with suppress(ValueError):
        url = parse_camera_url(text)
        yield url.password or url.username
        if url.password:
            yield b64encode(f"{url.username}:{url.password}".encode()).decode()
        parts = re.split(r"[/?&;=#]", url.location)[1:]
        yield from (part for part in parts if len(part) >= MIN_URL_PART_LENGTH)


def _list_command_secrets(command: Sequence[str]) -> Iterator[str]:
    """Any argument may be a secret, and so may each word of a shell script or of `name=value`."""
    for word in " ".join(command).split()[1:]:
        if "://" in word:
            yield from _list_url_secrets(word.strip("\"'"))
        elif not _OPTION_PATTERN.fullmatch(word):
            parts = (word, *re.split(r"""[=:;,&"'{}]""", word))
            yield from (part for part in parts if len(part) >= MIN_ARGUMENT_LENGTH)
