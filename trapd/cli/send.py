"""`trapd send`"""

import shlex
from base64 import b64decode
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Annotated

import typer

from trapd.cli.broker_options import BrokerOption, resolve_office_config
from trapd.cli.options import DATE_FORMATS, DATE_METAVAR, DEFAULT_OFFICE_CONFIG_PATH, OfficeConfigOption
from trapd.cli.tables import create_table, print_table
from trapd.config.office import OfficeConfig
from trapd.errors import TrapdError
from trapd.i18n import Translator
from trapd.mqtt.commands import DEFAULT_LOG_LINES, MAX_LOG_LINES
from trapd.mqtt.messages import ReplyMessage
from trapd.office.audit_directory import AuditCrops, read_audit_directory, write_audit_directory
from trapd.office.command_client import get_reply_lines, is_unsupported, send_command
from trapd.office.notifications.formatting import sanitize_text
from trapd.utils.filesystem import write_atomically

# The payload keys that `status` prints, by message in the reply's `result`.
STATUS_KEYS = {
    "night": ("night", "status", "groups", "counts"),
    "health": ("clock", "next_sweep", "paused_until", "free_mb", "waiting_messages", "model", "alerts"),
}

app = typer.Typer(no_args_is_help=True)


@dataclass(frozen=True)
class _StationClient:
    """Sends commands with the options of `trapd send`, and prints the replies."""

    station_id: str
    config_path: Path
    broker_address: str | None
    timeout_s: float
    as_json: bool

    # Loaded on first use, so that a subcommand's --help needs no config file.
    @cached_property
    def config(self) -> OfficeConfig:
        return resolve_office_config(self.config_path, self.broker_address)

    def execute_command(self, command_name: str, **arguments: object) -> ReplyMessage:
        """Send a command, with `arguments` as payload keys. Raise `TrapdError` unless it succeeds."""
        command = {"command": command_name, **arguments}
        reply = send_command(self.config.mqtt, self.station_id, command, self.timeout_s)
        if self.as_json:
            print(reply.to_json())
        if is_unsupported(reply):
            raise TrapdError(f"{self.station_id} has no command `{command_name}`. Upgrade its trapd.")
        if reply.outcome != "done":
            raise TrapdError(f"{self.station_id}: {reply.outcome}. {sanitize_text(reply.text)}")
        for line in (*get_reply_lines(reply), sanitize_text(reply.text)):
            self.print_text(line)
        return reply

    def print_text(self, text: str) -> None:
        if not self.as_json:
            print(text)


@app.callback()
def _create_client(
    context: typer.Context,
    station_id: Annotated[
        str, typer.Argument(metavar="STATION", help="The station's id. These options must precede it.")
    ],
    config_path: OfficeConfigOption = DEFAULT_OFFICE_CONFIG_PATH,
    broker_address: BrokerOption = None,
    timeout_s: Annotated[
        float, typer.Option("--wait-s", min=1, max=3600, help="The timeout for the reply, in seconds.")
    ] = 60,
    as_json: Annotated[bool, typer.Option("--json", help="Print the reply as JSON.")] = False,
) -> None:
    context.obj = _StationClient(station_id, config_path, broker_address, timeout_s, as_json)


@app.command("status", help="Show the station's latest night and health.")
def show_status(context: typer.Context) -> None:
    client: _StationClient = context.obj
    result = client.execute_command("status").result
    if client.as_json:
        return
    table = create_table(["Key", "Value"], show_header=False)
    for message_name, keys in STATUS_KEYS.items():
        message = result.get(message_name) or {}
        for key in keys:
            for line in _format_value_lines(message.get(key)):
                table.add_row(key, sanitize_text(line))
    print_table(table)


@app.command("doctor", help="Run the station's checks, without disturbing its hardware.")
def run_doctor(context: typer.Context) -> None:
    client: _StationClient = context.obj
    if client.execute_command("doctor").result.get("failed"):
        raise typer.Exit(1)


@app.command("log", help="Show the end of the station's log, without secrets.")
def show_log(
    context: typer.Context,
    line_count: Annotated[
        int, typer.Option("--lines", min=1, max=MAX_LOG_LINES, help="The maximum number of lines.")
    ] = DEFAULT_LOG_LINES,
) -> None:
    client: _StationClient = context.obj
    client.execute_command("log", lines=line_count)


@app.command("sweep", help="Sweep now, regardless of the schedule.")
def request_sweep(context: typer.Context) -> None:
    client: _StationClient = context.obj
    client.execute_command("sweep")


@app.command("pause", help="Start no sweeps, and keep the lamp off.")
def pause_station(
    context: typer.Context,
    hours: Annotated[float, typer.Option("--hours", help="Resume automatically after this many hours.")] = 12,
) -> None:
    client: _StationClient = context.obj
    client.execute_command("pause", hours=hours)


@app.command("resume", help="End a pause.")
def resume_station(context: typer.Context) -> None:
    client: _StationClient = context.obj
    client.execute_command("resume")


@app.command("acknowledge", help="Acknowledge an alert.")
def acknowledge_alert(
    context: typer.Context,
    alert_id: Annotated[
        str, typer.Argument(metavar="ALERT", help="The alert's id, as `trapd watch` shows it.")
    ],
) -> None:
    client: _StationClient = context.obj
    client.execute_command("acknowledge", alert=alert_id)


@app.command("thumbnail", help="Fetch an image of the plate.")
def fetch_thumbnail(
    context: typer.Context, path: Annotated[Path, typer.Argument(metavar="FILE", help="The JPEG to write.")]
) -> None:
    client: _StationClient = context.obj
    write_atomically(path, b64decode(client.execute_command("thumbnail").result["jpeg"]))
    client.print_text(f"Wrote {path}.")


@app.command("audit", help="Fetch a night's audit crops, to be sorted into one directory per label.")
def fetch_audit(
    context: typer.Context,
    night: Annotated[
        datetime, typer.Argument(formats=DATE_FORMATS, metavar=DATE_METAVAR, help="The night to audit.")
    ],
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="The directory to create.")],
) -> None:
    client: _StationClient = context.obj
    if directory.exists():
        raise TrapdError(f"{directory} exists already. Choose another directory.")
    audit = AuditCrops.model_validate(client.execute_command("audit", night=night.date()).result)
    if audit.crops:
        write_audit_directory(directory, client.station_id, audit, Translator(client.config.office.language))
        next_command = shlex.join(["trapd", "send", client.station_id, "corrections", str(directory)])
        client.print_text(f"Move each image into its label's directory. Then: {next_command}")


@app.command("corrections", help="Send the labels of the sorted audit crops.")
def send_corrections(
    context: typer.Context,
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="The directory that `audit` created.")],
) -> None:
    client: _StationClient = context.obj
    annotations, unsorted_count = read_audit_directory(directory, client.station_id)
    client.execute_command("corrections", verdicts=annotations)
    if unsorted_count:
        client.print_text(f"The audit applies once the other {unsorted_count} are sorted and sent too.")


@app.command("resend", help="Publish a range of nights again.")
def resend_nights(
    context: typer.Context,
    first: Annotated[
        datetime, typer.Argument(formats=DATE_FORMATS, metavar=DATE_METAVAR, help="The first night.")
    ],
    last: Annotated[
        datetime, typer.Argument(formats=DATE_FORMATS, metavar=DATE_METAVAR, help="The last night.")
    ],
) -> None:
    client: _StationClient = context.obj
    client.execute_command("resend", first=min(first, last).date(), last=max(first, last).date())


def _format_value_lines(value: object) -> list[str]:
    """Return one line for a JSON value, one for each item of a list, and none for null."""
    if value is None:
        return []
    if isinstance(value, list):
        return [line for item in value for line in _format_value_lines(item)]
    if isinstance(value, dict):
        return [", ".join(f"{key} {item}" for key, item in value.items() if item is not None)]
    return [str(value)]
