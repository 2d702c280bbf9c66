"""Logging setup and error reporting for the command line."""

import logging
import os
import sys

import typer

from trapd.errors import TrapdError
from trapd.utils.sqlite import is_corruption_error
from trapd_bridge.errors import RigError


def print_error(message: object) -> None:
    print(message, file=sys.stderr, flush=True)


def start_logging(package: str = "trapd", level: int = logging.INFO) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logger = logging.getLogger(package)
    logger.addHandler(handler)
    logger.setLevel(level)


def run_app(app: typer.Typer) -> None:
    """Run `app`, and report any exception as one message with exit status 1.

    With `TRAPD_DEBUG=1`, tracebacks and the logs of libraries are printed.
    """
    # File names may contain bytes that are invalid in the output encoding.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    if os.environ.get("TRAPD_DEBUG"):
        logging.basicConfig()
        app()
        return
    # Without a root handler, Python's last-resort handler would print the warnings of libraries.
    logging.getLogger().addHandler(logging.NullHandler())
    try:
        app()
    except Exception as error:
        print_error(_format_error(error))
        sys.exit(1)


def _format_error(error: Exception) -> str:
    if isinstance(error, TrapdError | RigError):
        return str(error)
    if isinstance(error, OSError):
        return f"{error.filename}: {error.strerror}" if error.filename else str(error)
    if is_corruption_error(error):
        return (
            f"The database is corrupt: {error}. On a station, `trapd run` recovers it. "
            "In an office, run `trapd doctor`, which names the backup to restore."
        )
    return f"trapd failed: {type(error).__name__}: {error}. Run it with TRAPD_DEBUG=1 for details."
