"""The input and output images of `trapd count`, `trapd classify` and `trapd segment`."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from trapd.cli.output import print_error
from trapd.utils.arrays import ImageArray
from trapd.vision.frame_quality import is_black
from trapd.vision.image_io import (
    ANNOTATED_SUFFIX,
    ImageDecodeError,
    is_image_name,
    read_image,
    write_image,
)


class ImageBatch:
    """Reads image files and directories. An error in one file is printed, and does not stop the others."""

    def __init__(self, paths: Sequence[Path], output_directory: Path | None = None) -> None:
        self.exit_status = 0
        self._image_paths = self._find_images(paths)
        self._output_directory = output_directory
        self._used_stems: set[str] = set()
        if output_directory:
            output_directory.mkdir(parents=True, exist_ok=True)

    def read_images(self) -> Iterator[tuple[Path, ImageArray]]:
        for path in self._image_paths:
            try:
                with _suppress_native_stderr():
                    image = read_image(path)
            except ImageDecodeError as error:
                self._report_error(str(error))
                continue
            if is_black(image):
                self._report_error(f"{path}: too dark to count")
            else:
                yield path, image

    def write_annotated(self, source_path: Path, image: ImageArray) -> None:
        """Write `image` to the output directory, under a name that overwrites no input or other output."""
        if self._output_directory is None:
            return
        output_path = self._output_directory / (self._allocate_stem(source_path) + ANNOTATED_SUFFIX)
        try:
            write_image(output_path, image)
        except (OSError, ValueError) as error:
            self._report_error(f"{output_path} was not written: {error}")

    def _allocate_stem(self, source_path: Path) -> str:
        stem = source_path.stem
        duplicate_count = 1
        while stem.casefold() in self._used_stems:
            duplicate_count += 1
            stem = f"{source_path.stem}-{duplicate_count}"
        self._used_stems.add(stem.casefold())
        return stem

    def _find_images(self, paths: Sequence[Path]) -> list[Path]:
        """Expand the directories in `paths`, and drop the paths that resolve to an earlier one."""
        paths_by_real_path: dict[str, Path] = {}
        for path in paths:
            # `Path.is_dir` raises if the name is too long or access is denied.
            image_paths = self._list_directory(path) if os.path.isdir(path) else [path]  # noqa: PTH112
            for image_path in image_paths:
                paths_by_real_path.setdefault(os.path.realpath(image_path), image_path)
        return list(paths_by_real_path.values())

    def _list_directory(self, directory: Path) -> list[Path]:
        errors: list[OSError] = []
        image_paths = list(_walk_images(directory, errors))
        for error in errors:
            self._report_error(f"{error.filename}: {error.strerror}")
        if not image_paths and not errors:
            self._report_error(f"{directory}: no images in this directory")
        return image_paths

    def _report_error(self, message: str) -> None:
        print_error(message)
        self.exit_status = 1


def _walk_images(root: Path, errors: list[OSError]) -> Iterator[Path]:
    """Yield the images under `root`, except in hidden directories."""
    visited_directories = set()
    for directory, subdirectories, names in os.walk(root, onerror=errors.append, followlinks=True):
        real_path = os.path.realpath(directory)
        if real_path in visited_directories:
            subdirectories.clear()
            continue
        visited_directories.add(real_path)
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith("."))
        for name in sorted(names):
            if is_image_name(name):
                yield Path(directory, name)


@contextmanager
def _suppress_native_stderr() -> Iterator[None]:
    """Redirect the stderr descriptor, to which libpng and libjpeg write messages that name no file."""
    saved_descriptor = os.dup(sys.stderr.fileno())
    with Path(os.devnull).open("wb") as null_file:
        os.dup2(null_file.fileno(), sys.stderr.fileno())
    try:
        yield
    finally:
        os.dup2(saved_descriptor, sys.stderr.fileno())
        os.close(saved_descriptor)
