"""The base class of user-facing errors."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError


class TrapdError(Exception):
    """An error that the user can fix. Its message names the cause and, where there is one, the fix."""


def format_validation_error(error: "ValidationError") -> str:
    """Return the first error as `location: message`. For config files, see `trapd.config.diagnostics`."""
    first_error = error.errors()[0]
    location = ".".join(map(str, first_error["loc"]))
    return f"{location}: {first_error['msg']}" if location else first_error["msg"]
