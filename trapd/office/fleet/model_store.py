"""The office's models: a directory for each bundle, with a record of its origin and its evaluations."""

import hashlib
import os
import re
import shutil
from collections.abc import Collection, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from trapd.bundles.archive import read_bundle_files
from trapd.bundles.bundle import Bundle, open_bundle
from trapd.core.model_evaluation import Evaluation
from trapd.errors import TrapdError
from trapd.i18n import LocalizedError
from trapd.utils.filesystem import create_temp_directory, lock_directory, write_atomically

MODELS_DIRECTORY = "models"
STARTER_NAME = "starter"
MAX_UNUSED_REFITS = 10
# No manifest can name this file, since it starts with a dot.
_RECORD_FILE = ".record.json"
_MAX_NAME_LENGTH = 60


class ModelRecord(BaseModel):
    model_config = ConfigDict(frozen=True)

    id: str
    created_s: float
    origin: Literal["refit", "imported"] = "imported"
    # The model whose heads were refitted.
    parent_id: str | None = None
    # How many reviews, of how many stations, the heads were fitted to.
    review_count: int | None = None
    station_count: int | None = None
    # The model that it was compared with.
    baseline_id: str | None = None
    evaluated_s: float | None = None
    evaluations: tuple[Evaluation, ...] = ()
    # None if it was not evaluated.
    is_recommended: bool | None = None


class ModelStore:
    """Several processes may use one store: a bundle appears whole, by a rename."""

    def __init__(self, state_dir: Path) -> None:
        self.directory = state_dir / MODELS_DIRECTORY

    def add_bundle(self, files: Mapping[str, bytes], now_s: float) -> ModelRecord:
        """Store a bundle's `files`, its manifest included. If its id is known, only corrupt files change."""
        with create_temp_directory(self.directory) as temp_directory:
            staging_directory = temp_directory / "bundle"
            staging_directory.mkdir()
            known_paths = self._index_files()
            for name, content in files.items():
                _link_or_write(staging_directory / name, content, known_paths)
            record = ModelRecord(id=open_bundle(staging_directory).id, created_s=now_s)
            record = self.find_record(record.id) or record
            write_atomically(staging_directory / _RECORD_FILE, record.model_dump_json().encode())
            directory = self._get_directory(record.id)
            if directory.exists():
                for path in staging_directory.iterdir():
                    path.replace(directory / path.name)
            else:
                staging_directory.rename(directory)
        return record

    def import_bundle(self, source: Path, now_s: float) -> ModelRecord:
        """Store the bundle in the directory or zip file `source`."""
        return self.add_bundle(read_bundle_files(source, self.directory), now_s)

    def save_record(self, record: ModelRecord) -> None:
        write_atomically(self._get_directory(record.id) / _RECORD_FILE, record.model_dump_json().encode())

    def find_record(self, model_id: str) -> ModelRecord | None:
        return _read_record(self._get_directory(model_id) / _RECORD_FILE)

    def list_records(self) -> list[ModelRecord]:
        """Return the records, the newest first."""
        records = filter(None, map(_read_record, self.directory.glob(f"*/{_RECORD_FILE}")))
        return sorted(records, key=lambda record: record.created_s, reverse=True)

    def find_bundle(self, model_id: str) -> Bundle | None:
        """Return a stored bundle, or the starter if it has this id."""
        if self.find_record(model_id):
            return open_bundle(self._get_directory(model_id))
        starter = open_bundle()
        return starter if starter.id == model_id else None

    def find_recommended_record(self) -> ModelRecord | None:
        """Return the latest evaluation's model, if it was recommended. An earlier one may be outdated."""
        latest = max(self.list_records(), key=lambda record: record.evaluated_s or 0, default=None)
        return latest if latest and latest.is_recommended else None

    def resolve_bundle(self, text: str | None, now_s: float) -> Bundle:
        """Return the stored bundle that `text` names: an id, a path, "starter", or None for the recommended.

        A bundle that is not in the store is added.
        """
        if text is None:
            record = self.find_recommended_record()
            if record is None:
                raise TrapdError("No model is recommended. Run `trapd fleet adapt`, or name a model.")
        elif not (record := self.find_record(text)):
            record = self.import_bundle(self._resolve_source(text), now_s)
        return open_bundle(self._get_directory(record.id))

    def acquire_lock(self) -> ExitStack:
        """Return a context in which no other thread or process refits or evaluates a model."""
        held_error = LocalizedError("The model is being changed already. Try again in a minute.")
        return lock_directory(self.directory, held_error)

    def delete_unused_refits(self, used_ids: Collection[str]) -> None:
        """Delete the refits that are not in `used_ids`, but for the latest and the recommended one."""
        recommended = self.find_recommended_record()
        unused = [
            record
            for record in self.list_records()
            if record.origin == "refit" and record.id not in used_ids and record != recommended
        ]
        for record in unused[MAX_UNUSED_REFITS:]:
            directory = self._get_directory(record.id)
            (directory / _RECORD_FILE).unlink()
            shutil.rmtree(directory, ignore_errors=True)

    def _resolve_source(self, text: str) -> Path:
        path = Path(text).expanduser()
        if text and path.exists():
            return path
        starter = open_bundle()
        if text in (STARTER_NAME, starter.id):
            return starter.directory
        known_ids = ", ".join([STARTER_NAME, *(record.id for record in self.list_records()[:5])])
        raise TrapdError(
            f'"{text}" is neither a bundle\'s path nor a model of this office. It has: {known_ids}.'
        )

    def _get_directory(self, model_id: str) -> Path:
        """An id ends with its digest, and may start with any text."""
        return self.directory / re.sub(r"[^A-Za-z0-9_-]", "_", model_id[-_MAX_NAME_LENGTH:])

    def _index_files(self) -> dict[str, Path]:
        """Return the path of a stored file for each checksum."""
        paths: dict[str, Path] = {}
        for record in self.list_records():
            with suppress(TrapdError):
                bundle = open_bundle(self._get_directory(record.id))
                paths |= {
                    checksum: bundle.directory / name for name, checksum in bundle.manifest.sha256.items()
                }
        return paths


def _link_or_write(path: Path, content: bytes, known_paths: Mapping[str, Path]) -> None:
    """Refits share their networks, which are most of a bundle's size, through hard links."""
    known_path = known_paths.get(hashlib.sha256(content).hexdigest())
    with suppress(OSError):
        if known_path and known_path.read_bytes() == content:
            os.link(known_path, path)
            return
    write_atomically(path, content)


def _read_record(path: Path) -> ModelRecord | None:
    try:
        return ModelRecord.model_validate_json(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValidationError):
        return None
