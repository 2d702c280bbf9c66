"""Exceptions raised by the rig driver."""


class RigError(Exception):
    """A rig fault: `code` is a stable identifier, `cause` says what failed, and `action` how to fix it."""

    def __init__(self, code: str, cause: str, action: str) -> None:
        super().__init__(f"{cause} {action}")
        self.code = code
        self.cause = cause
        self.action = action


class ShutdownRequested(Exception):
    """The stop event was set during a wait for the rig."""
