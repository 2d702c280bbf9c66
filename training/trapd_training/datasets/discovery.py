"""Lists the files of a dataset, and interprets the conventional names of directories, splits and labels."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path

from pydantic import ValidationError

from trapd.errors import TrapdError, format_validation_error
from trapd.utils.text_files import decode_text
from trapd.vision.image_io import IMAGE_SUFFIXES
from trapd_training.datasets.schema import SPLITS, Split, WarningLog

MAX_ANNOTATION_FILE_BYTES = 10**9
YAML_SUFFIXES = (".yaml", ".yml")
# Hidden files, Excel's lock files, and the metadata of macOS, Synology and Windows.
IGNORED_PREFIXES = (".", "~$", "__MACOSX", "@eaDir", "$RECYCLE.BIN")

IMAGE_DIRECTORIES = {"images", "image", "imgs", "img", "jpegimages", "pictures", "photos", "img_dir"}
LABEL_DIRECTORIES = {"labels", "label", "annotations", "annotation", "ann", "ann_dir", "xml", "xmls"}
MASK_DIRECTORIES = {"masks", "mask", "gt", "segmentationclass", "segmentationclasspng"}
# A role directory is named after the type of its files, and so is neither a class nor a dataset name.
ROLE_DIRECTORIES = IMAGE_DIRECTORIES | LABEL_DIRECTORIES | MASK_DIRECTORIES | {"imagesets"}

_SPLIT_PATTERN = re.compile(
    r"(?:(?P<train>train(?:ing)?|训练)|(?P<val>val(?:id(?:ation)?)?|验证)|(?P<test>test(?:ing)?|测试))"
    r"[ _-]?(?:20\d\d|set|data|images|labels|masks|集)?"
)


def normalize_name(name: str) -> str:
    """Return a comparison key for a name. Windows ignores case, and macOS decomposes accented letters."""
    return " ".join(unicodedata.normalize("NFC", name).split()).casefold()


@lru_cache(4096)
def parse_split(name: str) -> Split | None:
    """Return the split that a name such as `valid` or `train2017` denotes."""
    match = _SPLIT_PATTERN.fullmatch(normalize_name(name))
    if not match:
        return None
    return next(split for split in SPLITS if match[split])


def find_innermost_split(directory_names: Sequence[str]) -> Split | None:
    return next(filter(None, map(parse_split, reversed(directory_names))), None)


def find_split_in_filename(path: Path) -> Split | None:
    """Return the split in a name like `instances_train2017.json`, or None for several: `train_val.csv`."""
    splits = set(filter(None, map(parse_split, re.split(r"[\W_]+", path.stem))))
    return splits.pop() if len(splits) == 1 else None


def is_role_directory(name: str) -> bool:
    return normalize_name(name) in ROLE_DIRECTORIES


def is_layout_directory(name: str) -> bool:
    """Return whether a directory is named after a role or a split."""
    return is_role_directory(name) or parse_split(name) is not None


@lru_cache(4096)
def clean_label(label: str) -> str:
    """Remove invisible characters, and collapse whitespace."""
    visible = re.sub("[\0\u200b\ufeff]", "", unicodedata.normalize("NFC", label))
    return " ".join(visible.split())


def unify_spellings(labels: Iterable[str], warnings: WarningLog) -> dict[str, str]:
    """Map each label to the most frequent one that differs from it only in case or whitespace."""
    counts = Counter(labels)
    canonical_by_key: dict[str, str] = {}
    spellings = {}
    for label in sorted(counts, key=lambda label: (-counts[label], label)):
        key = unicodedata.normalize("NFKC", label).casefold().replace(" ", "")
        canonical = canonical_by_key.setdefault(key, label)
        spellings[label] = canonical
        if canonical != label:
            warnings.add_warning(
                "Merged labels that differ only in case or whitespace", f"{label!r} into {canonical!r}"
            )
    return spellings


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    """Check the size of `path`, and turn errors in reading it into a `TrapdError` that names it."""
    try:
        size_bytes = path.stat().st_size
        if size_bytes > MAX_ANNOTATION_FILE_BYTES:
            raise TrapdError(
                f"{path} has {size_bytes:,} bytes; the limit is {MAX_ANNOTATION_FILE_BYTES:,}. "
                "Export it in parts."
            )
        yield
    except OSError as error:
        raise TrapdError(f"{path}: {error.strerror or error}.") from None
    except ValidationError as error:
        raise TrapdError(f"{path}: {format_validation_error(error)}. Fix it, or export it again.") from None


def read_text(path: Path) -> str:
    with translate_read_errors(path):
        text = decode_text(path.read_bytes())
    if text is None:
        raise TrapdError(f"{path} is not UTF-8, UTF-16 or GBK text. Save it as UTF-8.")
    return text


class FileIndex:
    """The files under a directory, or a single annotation file and the images near it."""

    def __init__(self, path: Path) -> None:
        if not path.exists():
            raise TrapdError(f"{path} does not exist.")
        self.path = path
        self.directory = path if path.is_dir() else path.parent
        self.is_single_file = path != self.directory and path.suffix.lower() not in YAML_SUFFIXES
        # The dataset's own directory: above `val`, `images/train` or `Annotations`.
        self.root = next(
            directory
            for directory in (self.directory, *self.directory.parents)
            if not is_layout_directory(directory.name)
        )
        self._layout_names = self.directory.relative_to(self.root).parts
        paths = self._collect_files()
        self.image_paths = [path for path in paths if _is_image(path)]
        self._non_image_paths = [path for path in paths if not _is_image(path)]

    def list_annotation_files(self, *suffixes: str) -> list[Path]:
        paths = [self.path] if self.is_single_file else self._non_image_paths
        return [path for path in paths if path.suffix.lower() in suffixes]

    def list_metadata_files(self, *suffixes: str) -> list[Path]:
        """Return the files that may define labels or splits, also from above `directory` up to `root`."""
        ancestors = self.directory.parents[: len(self._layout_names)]
        ancestor_paths = [Path(entry) for ancestor in ancestors for entry in _list_directory(ancestor)]
        return [path for path in (*self._non_image_paths, *ancestor_paths) if path.suffix.lower() in suffixes]

    def get_directory_names(self, path: Path) -> tuple[str, ...]:
        """Return the names of the directories between `root` and the file at `path`, if it is inside."""
        depth = len(self.root.parts)
        return path.parts[depth:-1] if path.parts[:depth] == self.root.parts else ()

    def get_split(self, path: Path) -> Split | None:
        return find_innermost_split(self.get_directory_names(path))

    def _collect_files(self) -> list[Path]:
        visited: set[Path] = set()
        paths: list[Path] = []
        for directory in (self.directory, *self._find_counterpart_directories()):
            paths += _walk_files(directory, visited)
        if (
            self._layout_names
            and is_role_directory(self._layout_names[-1])
            and not any(map(_is_image, paths))
        ):
            # COCO's own layout has `train2017` beside `annotations`.
            for sibling in _list_directory(self.directory.parent):
                if parse_split(sibling.name) and Path(sibling).is_dir():
                    paths += _walk_files(Path(sibling), visited)
        return paths

    def _find_counterpart_directories(self) -> Iterator[Path]:
        """Yield `labels/train` for `images/train`, and `JPEGImages` for `Annotations`."""
        for depth, name in enumerate(self._layout_names):
            if not is_role_directory(name):
                continue
            if normalize_name(name) in IMAGE_DIRECTORIES:
                counterpart_names = ROLE_DIRECTORIES - IMAGE_DIRECTORIES
            else:
                counterpart_names = IMAGE_DIRECTORIES | {"imagesets"}
            for sibling in _list_directory(self.root.joinpath(*self._layout_names[:depth])):
                counterpart = Path(sibling, *self._layout_names[depth + 1 :])
                if normalize_name(sibling.name) in counterpart_names and counterpart.is_dir():
                    yield counterpart


def _list_directory(directory: Path) -> list[os.DirEntry[str]]:
    with translate_read_errors(directory), os.scandir(directory) as entries:
        visible_entries = [entry for entry in entries if not entry.name.startswith(IGNORED_PREFIXES)]
    return sorted(visible_entries, key=lambda entry: entry.name)


def _walk_files(directory: Path, visited: set[Path]) -> Iterator[Path]:
    """Yield the files under `directory`. Follows symlinks, and enters each real directory once."""
    real_directory = directory.resolve()
    if real_directory in visited:
        return
    visited.add(real_directory)
    for entry in _list_directory(directory):
        if entry.is_dir():
            yield from _walk_files(directory / entry.name, visited)
        else:
            yield directory / entry.name


def _is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES
