"""The files of one bundle: finds those that the station has, and stores the chunks of the others."""

import hashlib
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from trapd.bundles.archive import ALLOWED_SUFFIXES
from trapd.bundles.bundle import MAX_BUNDLE_BYTES, get_max_file_bytes
from trapd.bundles.manifest import MANIFEST_FILE
from trapd.errors import TrapdError
from trapd.mqtt.chunks import Chunk, ChunkRequest
from trapd.mqtt.desired_state import BundleFile
from trapd.utils.filesystem import create_temp_directory
from trapd.utils.size_limits import check_file_size

_READ_SIZE_BYTES = 2**20
_PARTIAL_SUFFIX = ".part"


class CorruptFileError(TrapdError):
    """A received file does not match its signed digest. It was deleted."""


def validate_files(files: Mapping[str, BundleFile]) -> None:
    """Raise TrapdError if `files` cannot be a bundle, so that none of them is transferred."""
    if MANIFEST_FILE not in files:
        raise TrapdError(f"The bundle has no {MANIFEST_FILE}.")
    for name, file in files.items():
        if Path(name).suffix.lower() not in ALLOWED_SUFFIXES:
            raise TrapdError(f"The bundle has {name}; allowed file types: {', '.join(ALLOWED_SUFFIXES)}.")
        check_file_size(name, file.size_bytes, get_max_file_bytes(name))
    check_file_size("The bundle", sum(file.size_bytes for file in files.values()), MAX_BUNDLE_BYTES)


class BundleDownload:
    """Each file in `directory` is named by its digest. Its size is the offset at which it resumes."""

    def __init__(
        self, directory: Path, files: Mapping[str, BundleFile], bundle_directories: Iterable[Path]
    ) -> None:
        """Delete what `files` does not include. A file in `bundle_directories` is used where it is."""
        self._directory = directory
        self._files = files
        distinct_files = list(dict.fromkeys(files.values()))
        self._delete_unneeded_files()
        bundle_paths = [path for parent in bundle_directories for path in parent.iterdir()]
        self._paths = _find_files(distinct_files, bundle_paths)
        self.total_bytes = sum(file.size_bytes for file in distinct_files if file not in self._paths)
        for file in distinct_files:
            if file not in self._paths:
                self._adopt_earlier_download(file)
        self._missing_files = [file for file in distinct_files if file not in self._paths]

    @property
    def is_complete(self) -> bool:
        return not self._missing_files

    @property
    def remaining_bytes(self) -> int:
        return sum(file.size_bytes - self._get_offset(file) for file in self._missing_files)

    def build_request(self, max_length_bytes: int) -> ChunkRequest:
        file = self._missing_files[0]
        offset = self._get_offset(file)
        return ChunkRequest(
            sha256=file.sha256, offset=offset, length_bytes=min(max_length_bytes, file.size_bytes - offset)
        )

    def add_chunk(self, chunk: Chunk) -> bool:
        """Store `chunk` and return True if it is the next one. Raise CorruptFileError or OSError."""
        if self.is_complete:
            return False
        file = self._missing_files[0]
        end_offset = chunk.offset + len(chunk.data)
        if (chunk.sha256, chunk.offset) != (
            file.sha256,
            self._get_offset(file),
        ) or end_offset > file.size_bytes:
            return False
        with self._get_partial_path(file).open("ab") as output:
            output.write(chunk.data)
            output.flush()
            os.fsync(output.fileno())
        if end_offset == file.size_bytes:
            if not self._finish_file(file):
                name = next(name for name, candidate in self._files.items() if candidate == file)
                raise CorruptFileError(f"{name} does not match its signed digest")
            self._missing_files.pop(0)
        return True

    @contextmanager
    def assemble_bundle(self) -> Iterator[Path]:
        """Yield a temporary directory with a link to each file, under its name in the bundle."""
        with create_temp_directory(self._directory.parent) as bundle_directory:
            for name, file in self._files.items():
                (bundle_directory / name).symlink_to(self._paths[file].absolute())
            yield bundle_directory

    def _delete_unneeded_files(self) -> None:
        self._directory.mkdir(parents=True, exist_ok=True)
        digests = {file.sha256 for file in self._files.values()}
        for path in self._directory.iterdir():
            if path.stem not in digests:
                path.unlink()

    def _adopt_earlier_download(self, file: BundleFile) -> None:
        """Verify a file that has its full size. An empty one has that without a transfer."""
        path = self._directory / file.sha256
        if _has_content(path, file):
            self._paths[file] = path
            return
        path.unlink(missing_ok=True)
        self._get_partial_path(file).touch()
        if self._get_offset(file) >= file.size_bytes and not self._finish_file(file) and not file.size_bytes:
            raise CorruptFileError("an empty file does not match its signed digest")

    def _finish_file(self, file: BundleFile) -> bool:
        """Keep the received file and return True if it matches its digest, and otherwise delete it."""
        partial_path = self._get_partial_path(file)
        if not _has_content(partial_path, file):
            partial_path.unlink()
            return False
        self._paths[file] = partial_path.replace(self._directory / file.sha256)
        return True

    def _get_partial_path(self, file: BundleFile) -> Path:
        return self._directory / f"{file.sha256}{_PARTIAL_SUFFIX}"

    def _get_offset(self, file: BundleFile) -> int:
        try:
            return self._get_partial_path(file).stat().st_size
        except FileNotFoundError:
            return 0


def delete_downloads(directory: Path) -> None:
    shutil.rmtree(directory, ignore_errors=True)


def _find_files(files: Iterable[BundleFile], candidate_paths: list[Path]) -> dict[BundleFile, Path]:
    """Return a path for each of `files` whose content is at one, under whatever name."""
    paths = {}
    for file in files:
        if path := next((path for path in candidate_paths if _has_content(path, file)), None):
            paths[file] = path
    return paths


def _has_content(path: Path, file: BundleFile) -> bool:
    with suppress(OSError):
        if path.is_file() and path.stat().st_size == file.size_bytes:
            digest = hashlib.sha256()
            with path.open("rb") as source:
                while block := source.read(_READ_SIZE_BYTES):
                    digest.update(block)
            return digest.hexdigest() == file.sha256
    return False
