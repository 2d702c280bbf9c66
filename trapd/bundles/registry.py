"""The bundles that were installed or adapted on a station, and the history that selects the active one."""

import logging
import re
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Annotated, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from trapd.bundles.bundle import Bundle, open_bundle
from trapd.bundles.manifest import FileName
from trapd.errors import TrapdError
from trapd.i18n import LocalizedError
from trapd.utils.filesystem import lock_directory, write_atomically

log = logging.getLogger(__name__)
T = TypeVar("T")
# The registry's directory within a station's state directory.
MODELS_DIRECTORY = "models"
HISTORY_FILE = "history.json"
MAX_INSTALLED_BUNDLES = 10
_STAGING_DIRECTORY = ".trial"
_MAX_DIRECTORY_NAME_LENGTH = 60


class _History(BaseModel):
    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    # The name of the default bundle's directory. The history is void once another one is configured.
    default_name: Annotated[str, Field(alias="configured")]
    # Oldest first. The last one is active.
    directory_names: Annotated[tuple[FileName, ...], Field(alias="folders")]


class ModelRegistry:
    """A stack of installed bundles, on top of a default one."""

    def __init__(
        self, directory: Path, validate: Callable[[Bundle], None], default_directory: Path | None = None
    ) -> None:
        """`validate` raises `TrapdError` for a bundle that must not become active.

        Without `default_directory`, the default bundle is the starter.
        """
        self.directory = directory
        self.default_directory = default_directory
        self._validate = validate
        self._default_name = default_directory.name if default_directory else ""

    def list_directories(self) -> list[Path | None]:
        """Return the bundles' directories, from the active one to the default. None is the starter."""
        return [*self._list_installed_directories(), self.default_directory]

    def list_readable_bundles(self) -> list[Bundle]:
        bundles = []
        for directory in self.list_directories():
            with suppress(TrapdError):
                bundles.append(open_bundle(directory))
        return bundles

    def open_active_bundle(self) -> Bundle:
        return open_bundle(self.list_directories()[0])

    def load_with_fallback(self, load: Callable[[Bundle], T]) -> tuple[T, str | None]:
        """Call `load` on each bundle, from the active one on, until it succeeds.

        Return its result, and the message of the first error. An error of the default bundle is raised.
        """
        first_error = None
        try:
            directories = self._list_installed_directories()
        except TrapdError as error:
            directories = []
            first_error = str(error)
        for directory in directories:
            try:
                return load(open_bundle(directory)), first_error
            except TrapdError as error:
                first_error = first_error or str(error)
                log.error("%s", error)
        return load(open_bundle(self.default_directory)), first_error

    def acquire_lock(self) -> ExitStack:
        """Return a context in which no other thread or process changes the registry."""
        held_error = LocalizedError("The model is being changed already. Try again in a minute.")
        return lock_directory(self.directory, held_error)

    def install_files(self, files: Mapping[str, bytes]) -> Bundle:
        """Validate the bundle in a staging directory, then activate it. The caller must hold the lock."""
        with self.stage_files(files) as bundle:
            self._validate(bundle)
            return self.activate_staged(bundle)

    @contextmanager
    def stage_files(self, files: Mapping[str, bytes]) -> Iterator[Bundle]:
        """Yield the bundle in a staging directory, deleted afterwards. The caller must hold the lock."""
        staging_directory = self.directory / _STAGING_DIRECTORY
        shutil.rmtree(staging_directory, ignore_errors=True)
        try:
            for name, content in files.items():
                write_atomically(staging_directory / name, content)
            yield open_bundle(staging_directory)
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)

    def activate_staged(self, bundle: Bundle) -> Bundle:
        """Activate a bundle from `stage_files`, which the caller has validated."""
        directory = bundle.directory.rename(self._choose_new_directory(bundle.id))
        self._save_history([directory, *self._list_installed_directories()][:MAX_INSTALLED_BUNDLES])
        return open_bundle(directory)

    def roll_back(self) -> Bundle:
        """Activate and return the most recent earlier bundle that is valid."""
        with self.acquire_lock():
            installed = self._list_installed_directories()
            if not installed:
                raise LocalizedError("The station counts with its first model. There is none to go back to.")
            for index in range(1, len(installed)):
                with suppress(TrapdError):
                    return self._restore_bundle(installed[index], installed[index:])
            return self._restore_bundle(self.default_directory, [])

    def roll_back_to(self, bundle_id: str) -> Bundle | None:
        """Activate and return the bundle `bundle_id`, or return None if the history has no valid copy."""
        with self.acquire_lock():
            installed = self._list_installed_directories()
            for index, directory in enumerate([*installed, self.default_directory]):
                with suppress(TrapdError):
                    if open_bundle(directory).id == bundle_id:
                        return self._restore_bundle(directory, installed[index:])
        return None

    def _restore_bundle(self, directory: Path | None, remaining_directories: Sequence[Path]) -> Bundle:
        bundle = open_bundle(directory)
        self._validate(bundle)
        self._save_history(remaining_directories)
        return bundle

    def _list_installed_directories(self) -> list[Path]:
        """Return them newest first."""
        path = self.directory / HISTORY_FILE
        try:
            history = _History.model_validate_json(path.read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            return []
        except (OSError, ValidationError):
            raise TrapdError(f"{path} cannot be read. Remove it, and install the model again.") from None
        if history.default_name != self._default_name:
            return []
        return [self.directory / name for name in reversed(history.directory_names)]

    def _choose_new_directory(self, bundle_id: str) -> Path:
        """Return a path with a new sequence number: a corrupt copy of the same bundle may be in use."""
        prefixes = [path.name.partition("-")[0] for path in self.directory.iterdir()]
        sequence_number = max((int(prefix) for prefix in prefixes if prefix.isdecimal()), default=0) + 1
        name = re.sub(r"[^\w.-]", "_", f"{sequence_number}-{bundle_id}")
        return self.directory / name[:_MAX_DIRECTORY_NAME_LENGTH]

    def _save_history(self, directories: Sequence[Path]) -> None:
        """Record `directories`, which are newest first, and delete the other installed bundles."""
        # The bundle that was active stays until the next change, because a sweep may be using it.
        previous_directory = self.list_directories()[0]
        retained_names = {path.name for path in [*directories, previous_directory] if path}
        history = _History(
            default_name=self._default_name,
            directory_names=tuple(path.name for path in reversed(directories)),
        )
        write_atomically(self.directory / HISTORY_FILE, history.model_dump_json().encode())
        for path in self.directory.iterdir():
            if path.is_dir() and path.name not in retained_names:
                shutil.rmtree(path, ignore_errors=True)
