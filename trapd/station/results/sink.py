"""Where the write path sends messages."""

from typing import Protocol

from trapd.mqtt.messages import Message


class MessageSink(Protocol):
    """The publisher's interface to the write path."""

    def notify_outbox(self) -> None:
        """Signal that the outbox may have new messages."""

    def send_unsaved(self, message: Message) -> None:
        """Publish `message` from memory, bypassing the outbox."""

    def is_unsaved(self, message_id: str) -> bool:
        """Return whether a message from `send_unsaved` still awaits the broker's acknowledgment."""

    def publish_retained(self, message: Message) -> None:
        """Publish `message` as retained, replacing any unsent one on its topic."""


class NullSink:
    """A sink for a process that has no publisher. Messages stay in the outbox for the daemon."""

    def notify_outbox(self) -> None: ...
    def send_unsaved(self, message: Message) -> None: ...
    def publish_retained(self, message: Message) -> None: ...

    def is_unsaved(self, message_id: str) -> bool:
        return True
