"""The command thread: validates each command, passes it to its handler, and sends the reply."""

import logging
import sqlite3
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, Full, Queue
from threading import Event

from pydantic import ValidationError

from trapd.config.station import CommandsConfig
from trapd.errors import TrapdError, format_validation_error
from trapd.mqtt.commands import (
    MAX_COMMAND_BYTES,
    MAX_COMMAND_TTL_S,
    Command,
    CorrectionsCommand,
    DoctorCommand,
    LogCommand,
    PauseCommand,
    ResendCommand,
    ResumeCommand,
    ReviewCommand,
    SampleCommand,
    SendReviewsCommand,
    StatusCommand,
    SweepCommand,
    parse_command,
    parse_command_id,
)
from trapd.mqtt.connection import ReceivedMessage
from trapd.mqtt.messages import Message, Outcome, ReplyMessage
from trapd.station.clock import StationClock
from trapd.station.command_handlers import CommandHandlers, CommandResult
from trapd.station.db.database import Database
from trapd.station.db.state import register_command
from trapd.station.results.message_factory import MessageFactory
from trapd.utils.rate_limit import RateLimiter

log = logging.getLogger(__name__)
MAX_COMMANDS_PER_MINUTE = 60
# How far the sender's clock may be ahead of the station's.
MAX_CLOCK_SKEW_S = 300
MAX_ERROR_LENGTH = 300
STOP_POLL_INTERVAL_S = 0.5
# Safe to replay, so these run even if the station cannot check their expiry or store their ids.
IdempotentCommand = (
    StatusCommand
    | ResendCommand
    | ReviewCommand
    | SampleCommand
    | SendReviewsCommand
    | DoctorCommand
    | LogCommand
)
HardwareCommand = SweepCommand | PauseCommand | ResumeCommand


class CommandRejectedError(Exception):
    def __init__(self, outcome: Outcome, text: str) -> None:
        super().__init__(text)
        self.outcome = outcome


class CommandDispatcher:
    def __init__(
        self,
        *,
        config: CommandsConfig,
        handlers: CommandHandlers,
        database: Database,
        clock: StationClock,
        message_factory: MessageFactory,
        send_reply: Callable[[Message], None],
    ) -> None:
        self._config = config
        self._handlers = handlers
        self._database = database
        self._clock = clock
        self._message_factory = message_factory
        self._send_reply = send_reply
        self._requests: Queue[ReceivedMessage] = Queue(2 * MAX_COMMANDS_PER_MINUTE)
        self._command_limiter = RateLimiter(MAX_COMMANDS_PER_MINUTE)
        self._busy_reply_limiter = RateLimiter(1)
        # Detects duplicates while the database is not writable.
        max_unexpired_count = MAX_COMMANDS_PER_MINUTE * (MAX_COMMAND_TTL_S + MAX_CLOCK_SKEW_S) // 60
        self._recent_ids: deque[str] = deque(maxlen=max_unexpired_count)

    def enqueue_request(self, request: ReceivedMessage) -> None:
        """Queue `request` from paho's thread. An empty payload only clears a retained command."""
        if request.payload:
            # One byte over the limit is enough to reject the command as oversized.
            truncated_request = request._replace(payload=request.payload[: MAX_COMMAND_BYTES + 1])
            with suppress(Full):
                self._requests.put_nowait(truncated_request)

    def run(self, stop_event: Event) -> None:
        while not stop_event.is_set():
            try:
                request = self._requests.get(timeout=STOP_POLL_INTERVAL_S)
            except Empty:
                continue
            self._handle_request(request)

    def _handle_request(self, request: ReceivedMessage) -> None:
        if not self._command_limiter.is_limit_reached():
            self._command_limiter.record_event()
            outcome, result = self._execute_request(request)
            self._publish_reply(request, outcome, result)
        # Replies cost mobile data too, so a flood gets one a minute.
        elif not self._busy_reply_limiter.is_limit_reached():
            self._busy_reply_limiter.record_event()
            text = f"The station accepts at most {MAX_COMMANDS_PER_MINUTE} commands a minute."
            self._publish_reply(request, "busy", CommandResult(text))

    def _execute_request(self, request: ReceivedMessage) -> tuple[Outcome, CommandResult]:
        try:
            command = _parse_request(request)
            self._check_expiry(command)
            self._check_permission(command)
            self._check_unique_id(command)
            return "done", self._handlers.execute_command(command)
        except CommandRejectedError as error:
            return error.outcome, CommandResult(str(error))
        except TrapdError as error:
            return "failed", CommandResult(str(error)[:MAX_ERROR_LENGTH])
        # No error in a command may stop the counting.
        except Exception as error:
            log.exception("A command failed")
            return "failed", CommandResult(f"{type(error).__name__}: {error}"[:MAX_ERROR_LENGTH])

    def _publish_reply(self, request: ReceivedMessage, outcome: Outcome, result: CommandResult) -> None:
        command_id = parse_command_id(request.payload)
        log.info("Command %s: %s. %r", command_id, outcome, result.text)
        reply = ReplyMessage(
            **self._message_factory.build_envelope(self._clock.get_time_s()),
            command_id=command_id,
            outcome=outcome,
            text=result.text,
            result=result.data,
        )
        self._send_reply(reply)

    def _check_expiry(self, command: Command) -> None:
        if not self._clock.is_time_known():
            if isinstance(command, IdempotentCommand):
                return
            raise CommandRejectedError(
                "expired", "The station does not know the time, so it cannot check `expires`."
            )
        ttl_s = command.expires.timestamp() - self._clock.get_time_s()
        if ttl_s < 0:
            raise CommandRejectedError(
                "expired", f"The command expired {-ttl_s:.0f} s ago, by the station's clock."
            )
        if ttl_s > MAX_COMMAND_TTL_S + MAX_CLOCK_SKEW_S:
            raise CommandRejectedError(
                "malformed",
                f"`expires` is {ttl_s:.0f} s after the station's time; the limit is {MAX_COMMAND_TTL_S} s.",
            )

    def _check_permission(self, command: Command) -> None:
        if isinstance(command, HardwareCommand) and not self._config.hardware:
            config_key = "hardware"
        elif isinstance(command, CorrectionsCommand | ReviewCommand) and not self._config.corrections:
            config_key = "corrections"
        else:
            return
        raise CommandRejectedError(
            "forbidden", f"This station's config does not set [commands] {config_key} = true."
        )

    def _check_unique_id(self, command: Command) -> None:
        """Record the command's id, and reject the command if the id is already known."""
        is_duplicate = command.id in self._recent_ids
        self._recent_ids.append(command.id)
        expires_s = command.expires.timestamp()
        try:
            with self._database.transaction() as connection:
                if not register_command(connection, command.id, expires_s, self._clock.get_time_s()):
                    is_duplicate = True
        except sqlite3.Error as error:
            if not isinstance(command, IdempotentCommand):
                raise CommandRejectedError(
                    "failed", f"The station cannot write to its disk ({error})."
                ) from error
        if is_duplicate:
            raise CommandRejectedError("repeated", "A command with this id was already received.")


def _parse_request(request: ReceivedMessage) -> Command:
    if len(request.payload) > MAX_COMMAND_BYTES:
        raise CommandRejectedError("oversized", f"The command exceeds {MAX_COMMAND_BYTES} bytes.")
    if request.is_retained:
        raise CommandRejectedError(
            "retained", "A retained command is never executed. Clear it, and send it without the retain flag."
        )
    try:
        return parse_command(request.payload)
    except ValidationError as error:
        text = f"{format_validation_error(error)[:MAX_ERROR_LENGTH]}."
        raise CommandRejectedError("malformed", text) from None
