"""The `--broker` option."""

from pathlib import Path
from typing import Annotated

import typer

from trapd.config.common import MQTT_PORT, MqttConfig
from trapd.config.loader import load_any_config, load_office_config
from trapd.config.office import OfficeConfig
from trapd_bridge.config import parse_host_port

BrokerOption = Annotated[
    str | None,
    typer.Option("--broker", metavar="HOST:PORT", help="A broker with no login, in place of a config file."),
]


def parse_broker_address(address: str) -> MqttConfig:
    try:
        host, port = parse_host_port(address, MQTT_PORT)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--broker") from None
    return MqttConfig(host=host, port=port)


def resolve_office_config(config_path: Path, broker_address: str | None) -> OfficeConfig:
    """Return an office config for `broker_address`, or else from `config_path`, which may be a station's."""
    if broker_address:
        return OfficeConfig(mqtt=parse_broker_address(broker_address))
    # For a missing file, the error of `load_office_config` explains how to create an office's config.
    config = load_any_config(config_path) if config_path.exists() else load_office_config(config_path)
    return config if isinstance(config, OfficeConfig) else OfficeConfig(mqtt=config.mqtt)
