"""What the station's and the office's `trapd doctor` share."""

import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeVar

from trapd.errors import TrapdError

MIN_FREE_MB = 200
MAX_LINE_LENGTH = 600

ConfigT = TypeVar("ConfigT")
DiagnosticStatus = Literal["ok", "warning", "failed"]


class CheckWarning(Exception):
    """The daemon can run, but needs attention."""


@dataclass(frozen=True)
class Diagnostic:
    component: str
    status: DiagnosticStatus
    message: str

    def format_line(self) -> str:
        return f"{self.status:<8}{self.component:<8} {self.message}"


def to_printable_line(text: str) -> str:
    """Truncate `text` to `MAX_LINE_LENGTH`, and replace its control characters with spaces."""
    return "".join(character if character.isprintable() else " " for character in text[:MAX_LINE_LENGTH])


def run_checks(
    checks: Mapping[str, Callable[[ConfigT], str]],
    config: ConfigT,
    error_types: tuple[type[Exception], ...] = (TrapdError,),
) -> Iterator[Diagnostic]:
    """Run each check, which returns a description, or raises CheckWarning or one of `error_types`."""
    for component, check in checks.items():
        try:
            yield Diagnostic(component, "ok", check(config))
        except CheckWarning as warning:
            yield Diagnostic(component, "warning", str(warning))
        except error_types as error:
            yield Diagnostic(component, "failed", str(error))


def check_state_directory(state_dir: Path, config_table: str) -> str:
    """Check that `[config_table] state_dir` is writable, and has free space."""
    try:
        state_dir.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=state_dir) as file:
            file.write(b"trapd")
    except OSError as error:
        raise TrapdError(
            f"Cannot write to {state_dir}: {error.strerror}. Check [{config_table}] state_dir."
        ) from None
    free_mb = shutil.disk_usage(state_dir).free // 10**6
    if free_mb < MIN_FREE_MB:
        raise TrapdError(f"Only {free_mb} MB are free in {state_dir}. Free at least {MIN_FREE_MB} MB.")
    return f"{free_mb / 1000:.1f} GB are free in {state_dir}."
