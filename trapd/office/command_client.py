"""Sends one command to a station, and waits for its reply."""

import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime, timezone
from queue import Empty, SimpleQueue
from uuid import uuid4

from pydantic import ValidationError
from pydantic_core import to_json

from trapd.config.common import MqttConfig, validate_station_id
from trapd.errors import TrapdError, format_validation_error
from trapd.mqtt.commands import MAX_COMMAND_BYTES, MAX_LOG_LINES, parse_command
from trapd.mqtt.connection import BlockingClient, ReceivedMessage
from trapd.mqtt.messages import ReplyMessage, build_topic
from trapd.utils.diagnostics import to_printable_line


class NoReplyError(TrapdError):
    """The station sent no reply before the timeout."""


def send_command(
    config: MqttConfig, station_id: str, command: Mapping[str, object], timeout_s: float
) -> ReplyMessage:
    """Send `command`, which has the JSON keys of a command except `id` and `expires`, and return the reply.

    The command expires after `timeout_s`, so that a station does not execute it once the sender has left.
    """
    command_id = str(uuid4())
    expires = datetime.fromtimestamp(time.time() + timeout_s, timezone.utc)
    payload = to_json({"id": command_id, "expires": expires, **command})
    _validate_request(station_id, payload)
    with BlockingClient(config) as client:
        replies = client.subscribe(build_topic(station_id, "reply"))
        deadline_s = time.monotonic() + timeout_s
        topic = build_topic(station_id, "command")
        reason = client.publish(topic, payload)
        if reason is not None and reason.is_failure:
            raise TrapdError(f"The broker rejected a message on {topic} ({reason}). Check its ACL.")
        reply = _wait_for_reply(replies, command_id, deadline_s)
    if reply is None:
        raise NoReplyError(
            f"{station_id} sent no reply within {timeout_s:g} s. `trapd watch --once` shows if it is offline."
        )
    return reply


def get_reply_lines(reply: ReplyMessage) -> list[str]:
    """Return the text of a `doctor` or `log` reply, bounded and with no control characters."""
    lines = reply.result.get("lines")
    return (
        [to_printable_line(str(line)) for line in lines[-MAX_LOG_LINES:]] if isinstance(lines, list) else []
    )


def is_unsupported(reply: ReplyMessage) -> bool:
    """Return whether the station's version of trapd lacks the command. The text is pydantic's."""
    return reply.outcome == "malformed" and "expected tags" in reply.text


def _validate_request(station_id: str, payload: bytes) -> None:
    try:
        parse_command(payload)
    except ValidationError as error:
        raise TrapdError(f"{format_validation_error(error)}.") from None
    try:
        validate_station_id(station_id)
    except ValueError:
        raise TrapdError(
            f"{station_id!r} is not a valid station id. `trapd watch --once` lists them."
        ) from None
    if len(payload) > MAX_COMMAND_BYTES:
        raise TrapdError(
            f"The command has {len(payload)} bytes, but the limit is {MAX_COMMAND_BYTES}. Send it in parts."
        )


def _wait_for_reply(
    replies: "SimpleQueue[ReceivedMessage]", command_id: str, deadline_s: float
) -> ReplyMessage | None:
    with suppress(Empty):
        while True:
            received = replies.get(timeout=max(deadline_s - time.monotonic(), 0))
            with suppress(ValidationError):
                reply = ReplyMessage.from_json(received.payload)
                if reply.command_id == command_id:
                    return reply
    return None
