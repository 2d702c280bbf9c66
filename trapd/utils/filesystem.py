"""Atomic file writes, temporary directories, directory locks and file name sanitizing."""

import fcntl
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from trapd.errors import TrapdError

MAX_FILENAME_LENGTH = 60
TEMP_DIRECTORY_PREFIX = ".trapd-temp-"


class LockHeldError(TrapdError):
    """Another process holds the lock on a state directory."""


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which is synced and renamed to `path` when the block succeeds.

    A power loss leaves either the old file or the new one, never a partial write.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temp_path = path.with_name(f".{path.name}.part")
    temp_path.unlink(missing_ok=True)
    try:
        yield temp_path
        rename_durably(temp_path, path)
    finally:
        temp_path.unlink(missing_ok=True)


def rename_durably(source: Path, target: Path) -> None:
    _fsync_path(source)
    source.replace(target)
    _fsync_path(target.parent)


def write_atomically(path: Path, content: bytes) -> None:
    with replace_atomically(path) as temp_path:
        temp_path.write_bytes(content)


@contextmanager
def create_temp_directory(parent: Path) -> Iterator[Path]:
    """Yield a new directory in `parent`. If the process is killed, the next call deletes it."""
    parent.mkdir(parents=True, exist_ok=True)
    delete_stale_temp_directories(parent)
    with tempfile.TemporaryDirectory(prefix=TEMP_DIRECTORY_PREFIX, dir=parent) as name, ExitStack() as stack:
        # Some network file systems cannot lock a directory. Nothing counts as stale there.
        with suppress(OSError):
            stack.enter_context(_lock_existing_directory(Path(name)))
        yield Path(name)


def delete_stale_temp_directories(parent: Path) -> None:
    """Delete the directories of `create_temp_directory` that no live process has locked."""
    for path in parent.glob(f"{TEMP_DIRECTORY_PREFIX}*"):
        with suppress(OSError), _lock_existing_directory(path):
            shutil.rmtree(path)


def sanitize_filename(text: str) -> str:
    """Truncate `text`, and replace the characters that are special in a Linux or Windows file name."""
    return re.sub(r'[<>:"/\\|?*\x00-\x1f]|^[. ]|[. ]$', "_", text[:MAX_FILENAME_LENGTH])


def lock_directory(path: Path, held_error: Exception) -> ExitStack:
    """Create and lock `path`, and return a context manager that unlocks it. Raise `held_error` if locked.

    The lock is on the directory itself, because a lock file cannot be created on a full or read-only disk.
    """
    path.mkdir(parents=True, exist_ok=True)
    try:
        return _lock_existing_directory(path)
    except BlockingIOError:
        raise held_error from None


def lock_state_directory(state_dir: Path, config_table: str = "station") -> ExitStack:
    """Lock `[config_table] state_dir`, so that one process at a time uses the state and the hardware."""
    held_error = LockHeldError(f"Another trapd is using this {config_table} ({state_dir}). Stop it first.")
    try:
        return lock_directory(state_dir, held_error)
    except OSError as error:
        raise TrapdError(
            f"Cannot write to {state_dir}: {error.strerror}. Check [{config_table}] state_dir."
        ) from None


def _lock_existing_directory(path: Path) -> ExitStack:
    with ExitStack() as stack:
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        stack.callback(os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return stack.pop_all()


def _fsync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
