"""Reads an untrusted bundle from a directory or a zip file, with limits on its size and file types."""

import shutil
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path, PurePosixPath

from trapd.bundles.bundle import MAX_BUNDLE_BYTES, get_max_file_bytes, open_bundle, read_bounded_file
from trapd.bundles.manifest import MANIFEST_FILE, MODEL_CARD_FILE
from trapd.errors import TrapdError
from trapd.utils.filesystem import create_temp_directory
from trapd.utils.size_limits import check_file_size, check_member_sizes

MAX_ARCHIVE_FILES = 1000
ALLOWED_SUFFIXES = (".onnx", ".npz", ".json", ".jpg", ".jpeg", ".png", ".md")


def read_bundle_files(source: Path, temp_parent: Path) -> dict[str, bytes]:
    """Return the manifest, the model card and the files that the manifest lists. Nothing is executed.

    `source` is a bundle's directory, its manifest, or a zip file, which is extracted under `temp_parent`.
    """
    if source.is_dir():
        return _read_directory(source)
    if source.name == MANIFEST_FILE:
        return _read_directory(source.parent)
    with create_temp_directory(temp_parent) as temp_directory:
        _extract_bundle(source, temp_directory)
        try:
            return _read_directory(temp_directory)
        except TrapdError as error:
            raise TrapdError(str(error).replace(str(temp_directory), str(source))) from None


def _read_directory(directory: Path) -> dict[str, bytes]:
    bundle = open_bundle(directory)
    names = bundle.manifest.sha256
    for name in names:
        if Path(name).suffix.lower() not in ALLOWED_SUFFIXES:
            raise TrapdError(
                f"The manifest of {directory} lists {name}; "
                f"a bundle may hold only these file types: {', '.join(ALLOWED_SUFFIXES)}."
            )
    _check_size(directory, sum(path.stat().st_size for path in directory.iterdir() if path.name in names))
    files = {name: bundle.read_file(name) for name in names}
    for name in (MANIFEST_FILE, MODEL_CARD_FILE):
        if (directory / name).is_file():
            files[name] = read_bounded_file(directory / name)
    for name in names:
        if name.lower().endswith(".npz"):
            _check_array_sizes(directory / name)
    return files


def _check_array_sizes(path: Path) -> None:
    """Check the decompressed size of an NPZ file, which is a zip file. Loading it reports other defects."""
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        size_bytes = sum(member.file_size for member in archive.infolist())
        check_file_size(f"The content of {path}", size_bytes, get_max_file_bytes(path.name))


def _extract_bundle(zip_path: Path, output_directory: Path) -> None:
    """Extract the data files beside the manifest, which most zip programs put in a subdirectory."""
    try:
        with zipfile.ZipFile(zip_path) as archive:
            members = {
                PurePosixPath(member.filename.replace("\\", "/")): member
                for member in archive.infolist()
                if not member.is_dir()
            }
            if len(members) > MAX_ARCHIVE_FILES:
                raise TrapdError(f"{zip_path} has {len(members)} files; the limit is {MAX_ARCHIVE_FILES}.")
            manifest_paths = [path for path in members if path.name == MANIFEST_FILE]
            if len(manifest_paths) != 1:
                raise TrapdError(
                    f"{zip_path} has {len(manifest_paths)} files named {MANIFEST_FILE}; expected 1."
                )
            members = {
                path: member
                for path, member in members.items()
                if path.parent == manifest_paths[0].parent and path.suffix.lower() in ALLOWED_SUFFIXES
            }
            check_member_sizes(zip_path, members.values(), get_max_file_bytes)
            _check_size(zip_path, sum(member.file_size for member in archive.infolist()))
            for path, member in members.items():
                with archive.open(member) as source, (output_directory / path.name).open("wb") as target:
                    shutil.copyfileobj(source, target)
    except (zipfile.BadZipFile, zlib.error, RuntimeError, EOFError):
        raise TrapdError(
            f"{zip_path} is corrupt, encrypted, or neither a directory nor a zip file."
        ) from None


def _check_size(source: Path, size_bytes: int) -> None:
    if size_bytes > MAX_BUNDLE_BYTES:
        raise TrapdError(
            f"{source} holds {size_bytes / 10**9:.2f} GB; the limit is {MAX_BUNDLE_BYTES // 10**9} GB."
        )
