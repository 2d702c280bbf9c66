"""Resolves the image that an annotation refers to, even after the files were moved."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from urllib.parse import unquote

from trapd.errors import TrapdError
from trapd.vision.image_io import IMAGE_SUFFIXES
from trapd_training.datasets.discovery import (
    find_innermost_split,
    find_split_in_filename,
    is_role_directory,
    normalize_name,
    parse_split,
)
from trapd_training.datasets.schema import Split, WarningLog, format_items

PathParts = tuple[str, ...]
MISSING_IMAGE_WARNING = "Skipped annotations whose image is missing"
# A URL, or one of Label Studio's own paths. For its local storage, the file is in the parameter `d`.
URL_PATTERN = re.compile(r".*/data/local-files/?\?d=([^&]*).*|(?:\w+://|/data/upload/)([^?]*).*", re.DOTALL)
# Label Studio adds eight hexadecimal digits to the name of an upload. A date is more likely the user's own.
UPLOAD_PREFIX_PATTERN = re.compile(r"(?P<date>(?=20\d\d[01]\d[0-3]\d))?[0-9a-f]{8}(?:-|__)(?P<name>.+)")


def parse_path_parts(path_text: str) -> PathParts:
    """Split a Windows or POSIX path into its names, without `.` and `..`."""
    return tuple(name for name in re.split(r"[\\/]", path_text.strip()) if name not in ("", ".", ".."))


def is_image_reference(text: str) -> bool:
    """Return whether `text` is the name, path or URL of an image."""
    return _decode_url(text).strip().lower().endswith(IMAGE_SUFFIXES)


class ImageIndex:
    def __init__(self, image_paths: Iterable[Path], get_split: Callable[[Path], Split | None]) -> None:
        self._get_split = get_split
        self._path_by_text = {str(path): path for path in image_paths}
        self._splits = set(map(get_split, self._path_by_text.values()))
        # By directory key, then by normalized file name or stem.
        self._paths_by_directory: dict[PathParts, dict[str, list[Path]]] = defaultdict(
            lambda: defaultdict(list)
        )
        self._paths_by_ancestor: dict[PathParts, list[Path]] = defaultdict(list)
        self._suffix_indexes: dict[PathParts, _SuffixIndex] = {}
        for path in self._path_by_text.values():
            paths_by_name = self._paths_by_directory[_get_directory_key(path.parts[:-1])]
            for name in (path.name, path.stem):
                paths_by_name[normalize_name(name)].append(path)
            for depth in range(len(path.parts)):
                self._paths_by_ancestor[path.parts[:depth]].append(path)

    @property
    def paths(self) -> Iterable[Path]:
        return self._path_by_text.values()

    def find_by_stem(self, annotation_path: Path, stem: str, declared_path: str = "") -> Path | None:
        """Return the image of a per-image annotation file. `declared_path` only breaks a tie."""
        split = self._get_split(annotation_path)
        paths_by_name = self._paths_by_directory.get(_get_directory_key(annotation_path.parts[:-1]))
        if paths_by_name is None:
            candidates = self._search_nearby((stem,), annotation_path, split)
        else:
            candidates = paths_by_name.get(normalize_name(stem), [])
            # A stray image beside `Annotations` must not hide the images in a sibling directory.
            if not candidates and is_role_directory(annotation_path.parent.name):
                nearby_paths = self._search_nearby((stem,), annotation_path, split)
                candidates = [
                    path for path in nearby_paths if path.is_relative_to(annotation_path.parents[1])
                ]
        candidates = candidates or self._search_upload_names(stem)
        declared_parts = parse_path_parts(declared_path)
        declared_name = declared_parts[-1] if declared_parts else ""
        return _select_unique(candidates, annotation_path, stem, declared_name)

    def find_by_reference(self, reference: str, annotation_path: Path) -> Path | None:
        """Return the image that the file at `annotation_path` lists as `reference`."""
        for path_text in dict.fromkeys((_decode_url(reference), reference)):
            if image_path := self._find_by_path_text(path_text, annotation_path):
                return image_path
        *_, name = parse_path_parts(_decode_url(reference)) or ("",)
        candidates = self._search_upload_names(name, is_upload="/upload/" in reference)
        return _select_unique(candidates, annotation_path, reference, name)

    def find_or_warn(self, reference: str, annotation_path: Path, warnings: WarningLog) -> Path | None:
        image_path = self.find_by_reference(reference, annotation_path)
        if not image_path:
            warnings.add_warning(MISSING_IMAGE_WARNING, f"{reference!r} in {annotation_path}")
        return image_path

    def _search_upload_names(self, name: str, is_upload: bool = False) -> list[Path]:
        """Return the images that Label Studio could have renamed to `name`, which may be a stem."""
        match = UPLOAD_PREFIX_PATTERN.fullmatch(name)
        if match and (is_upload or match["date"] is None):
            return self._paths_by_upload_name.get(_sanitize_upload_name(match["name"]), [])
        return self._paths_by_upload_name.get(_sanitize_upload_name(name), []) if is_upload else []

    @cached_property
    def _paths_by_upload_name(self) -> dict[str, list[Path]]:
        paths_by_name = defaultdict(list)
        for path in self.paths:
            for name in (path.name, path.stem):
                paths_by_name[_sanitize_upload_name(name)].append(path)
        return paths_by_name

    def _find_by_path_text(self, reference: str, annotation_path: Path) -> Path | None:
        parts = parse_path_parts(reference)
        if not parts:
            return None
        literal_path = os.path.normpath(annotation_path.parent / reference.strip().replace("\\", "/"))
        if literal_path in self._path_by_text:
            return self._path_by_text[literal_path]
        directory_key = _get_directory_key(annotation_path.parts[:-1] + parts[:-1])
        candidates = self._paths_by_directory.get(directory_key, {}).get(normalize_name(parts[-1]))
        if not candidates:
            annotation_split = find_split_in_filename(annotation_path) or self._get_split(annotation_path)
            reference_split = find_innermost_split(parts[:-1])
            candidates = self._search_nearby(parts, annotation_path, annotation_split)
            if reference_split and not annotation_split:
                candidates = [path for path in candidates if self._get_split(path) in (None, reference_split)]
        return _select_unique(candidates, annotation_path, reference, parts[-1])

    def _search_nearby(self, parts: PathParts, annotation_path: Path, split: Split | None) -> list[Path]:
        """Search the nearest ancestor directory that has images; only within `split` if that has images."""
        ancestor = annotation_path.parts[:-1]
        while ancestor and ancestor not in self._paths_by_ancestor:
            ancestor = ancestor[:-1]
        if ancestor not in self._suffix_indexes:
            self._suffix_indexes[ancestor] = _SuffixIndex(self._paths_by_ancestor[ancestor], len(ancestor))
        candidates = self._suffix_indexes[ancestor].match_longest_suffix(parts)
        if split and split in self._splits:
            return [path for path in candidates if self._get_split(path) == split]
        return candidates


class _SuffixIndex:
    """The images under one directory, indexed by every trailing sequence of their path parts."""

    def __init__(self, image_paths: Iterable[Path], root_depth: int) -> None:
        self._paths_by_suffix: dict[PathParts, list[Path]] = defaultdict(list)
        self._directory_names: set[str] = set()
        for path in image_paths:
            directory_key = _get_directory_key(path.parts[root_depth:-1])
            self._directory_names.update(directory_key)
            for name in (normalize_name(path.name), normalize_name(path.stem)):
                for start in range(len(directory_key) + 1):
                    self._paths_by_suffix[(*directory_key[start:], name)].append(path)

    def match_longest_suffix(self, parts: PathParts) -> list[Path]:
        directory_key = _get_directory_key(parts[:-1])
        full_key = (*directory_key, normalize_name(parts[-1]))
        suffixes = [full_key[start:] for start in range(len(full_key))]
        if directory_key and directory_key[-1] in self._directory_names:
            # If `monday` exists, `monday/1.jpg` must not match `tuesday/1.jpg` by its file name alone.
            suffixes.pop()
        return next(filter(None, map(self._paths_by_suffix.get, suffixes)), [])


def _decode_url(reference: str) -> str:
    """Return the path in a URL, and any other `reference` as it is."""
    match = URL_PATTERN.fullmatch(reference.strip())
    return unquote(match[1] or match[2] or "") if match else reference


def _sanitize_upload_name(name: str) -> str:
    """Label Studio replaces the spaces in the name of an upload, and removes its punctuation."""
    return re.sub(r"[^-\w.]", "", normalize_name(name).replace(" ", "_"))


@lru_cache(4096)
def _get_directory_key(directory_names: PathParts) -> PathParts:
    """Return a key that is equal for `train/images`, `labels/train` and `train`."""
    return tuple(
        parse_split(name) or normalize_name(name) for name in directory_names if not is_role_directory(name)
    )


def _select_unique(
    candidates: Sequence[Path], annotation_path: Path, reference: str, file_name: str
) -> Path | None:
    """Return the only candidate, preferring an exact match of `file_name` and then of the stem."""
    if len(candidates) > 1:
        name_matches = [path for path in candidates if path.name == file_name]
        stem_matches = [path for path in candidates if path.stem == reference]
        candidates = name_matches or stem_matches or candidates
    if len(candidates) > 1:
        raise TrapdError(
            f"{annotation_path}: {reference!r} is ambiguous; it matches {format_items(candidates)}. "
            "Give each image a unique name."
        )
    return candidates[0] if candidates else None
