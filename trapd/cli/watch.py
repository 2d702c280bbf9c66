"""`trapd watch`"""

import time
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Annotated

import typer
from rich.console import Console
from rich.live import Live
from rich.text import Text

from trapd.cli.broker_options import BrokerOption, resolve_office_config
from trapd.cli.options import DEFAULT_OFFICE_CONFIG_PATH, OfficeConfigOption
from trapd.cli.signals import install_stop_handlers
from trapd.mqtt.connection import BlockingClient, ReceivedMessage
from trapd.mqtt.messages import build_topic
from trapd.mqtt.validation import InvalidMessageError, parse_message
from trapd.office.status_table import StatusTable

# After this long without a retained message, the broker is assumed to have sent them all.
REFRESH_INTERVAL_S = 1.0
PIPE_WIDTH = 200
# Terminal rows that are not available for stations.
RESERVED_ROW_COUNT = 3


def watch_stations(
    config_path: OfficeConfigOption = DEFAULT_OFFICE_CONFIG_PATH,
    broker_address: BrokerOption = None,
    once: Annotated[bool, typer.Option("--once", help="Print the entire table once, and exit.")] = False,
) -> None:
    stop_event = install_stop_handlers()
    config = resolve_office_config(config_path, broker_address)
    console = Console()
    status_table = StatusTable(config.office.offline_timeout_s)
    with BlockingClient(config.mqtt) as client:
        messages = client.subscribe(build_topic("+", "status"), build_topic("+", "health"))
        _receive_messages(messages, status_table)
        if once or not console.is_terminal:
            width = console.width if console.is_terminal else PIPE_WIDTH
            Console(width=width).print(status_table.build_table(time.time()))
            return
        with Live(console=console, auto_refresh=False) as live:
            while not stop_event.is_set():
                if client.is_connected:
                    max_rows = max(console.height - RESERVED_ROW_COUNT, 1)
                    live.update(status_table.build_table(time.time(), max_rows), refresh=True)
                else:
                    live.update(Text("The broker does not respond. Reconnecting.", "red"), refresh=True)
                _receive_messages(messages, status_table)


def _receive_messages(messages: SimpleQueue[ReceivedMessage], status_table: StatusTable) -> None:
    """Add messages to `status_table` for `REFRESH_INTERVAL_S`. A retained message restarts that interval."""
    deadline_s = time.monotonic() + REFRESH_INTERVAL_S
    while True:
        try:
            received = messages.get(timeout=max(deadline_s - time.monotonic(), 0))
        except Empty:
            return
        if received.is_retained:
            deadline_s = time.monotonic() + REFRESH_INTERVAL_S
        with suppress(InvalidMessageError):
            message = parse_message(received.topic, received.payload)
            status_table.add_message(message, received.is_retained, time.time())
