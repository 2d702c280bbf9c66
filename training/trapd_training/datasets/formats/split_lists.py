"""Reads splits that are defined apart from the annotations: VOC's ImageSets and YOLO's data.yaml."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from trapd_training.datasets.discovery import FileIndex, parse_split, read_text
from trapd_training.datasets.formats.yolo import read_data_yamls
from trapd_training.datasets.image_index import ImageIndex, is_image_reference, parse_path_parts
from trapd_training.datasets.schema import SPLITS, DatasetKind, Split, WarningLog


class _SplitSource(NamedTuple):
    split: Split
    # An image, a directory of images, or a text file with one image per line.
    path: Path


def read_split_lists(
    files: FileIndex, images: ImageIndex, kind: DatasetKind, warnings: WarningLog
) -> dict[Path, Split]:
    """Return the split of each listed image and directory. Of two splits, the earlier in `SPLITS` wins."""
    sources = {*_find_list_files(files, kind), *_find_yaml_sources(files, images, warnings)}
    split_by_path: dict[Path, Split] = {}
    for source in sorted(sources, key=lambda source: (SPLITS.index(source.split), source.path)):
        for path in _list_members(source.path, images):
            first_split = split_by_path.setdefault(path, source.split)
            if first_split != source.split:
                warnings.add_warning(f"Kept in {first_split} what is also listed for {source.split}", path)
    return split_by_path


def _find_list_files(files: FileIndex, kind: DatasetKind) -> list[_SplitSource]:
    sources = []
    for path in files.list_metadata_files(".txt"):
        if split := parse_split(path.stem):
            sources.append(_SplitSource(split, path))
    # VOC defines separate splits for each task.
    task_directory = "Segmentation" if kind == "masks" else "Main"
    return [source for source in sources if source.path.parent.name == task_directory] or sources


def _find_yaml_sources(files: FileIndex, images: ImageIndex, warnings: WarningLog) -> Iterator[_SplitSource]:
    for yaml_path, data_yaml in read_data_yamls(files).items():
        for split in SPLITS:
            for reference in data_yaml.get_split_references(split):
                if is_image_reference(reference):
                    path = images.find_by_reference(reference, yaml_path)
                else:
                    path = _resolve_yaml_reference(reference, yaml_path, files)
                if path:
                    yield _SplitSource(split, path)
                elif split != "test" and reference != "null":
                    warnings.add_warning(f"Did not find paths that {yaml_path} lists", reference)


def _resolve_yaml_reference(reference: str, yaml_path: Path, files: FileIndex) -> Path | None:
    """Return the longest trailing part of `reference` that exists beside `yaml_path`.

    The reference is often a path on another computer, or Roboflow's `../train/images`.
    """
    parts = parse_path_parts(reference)
    candidates = (yaml_path.parent.joinpath(*parts[start:]) for start in range(len(parts)))
    path = next((candidate for candidate in candidates if candidate.exists()), None)
    # `valid/images` must not resolve to an `images` directory that is in no split.
    if path and any(map(parse_split, parts)) and not files.get_split(path / "_"):
        return None
    return path


def _list_members(path: Path, images: ImageIndex) -> list[Path]:
    if path.is_dir() or is_image_reference(path.name):
        return [path]
    image_paths = (images.find_by_reference(line, path) for line in read_text(path).splitlines())
    return list(filter(None, image_paths))
