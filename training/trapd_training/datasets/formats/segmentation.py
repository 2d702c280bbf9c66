"""Pairs images with masks, and reads the labels of the mask values."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from trapd.errors import TrapdError
from trapd_training.datasets.discovery import (
    LABEL_DIRECTORIES,
    MASK_DIRECTORIES,
    FileIndex,
    clean_label,
    normalize_name,
    read_text,
)
from trapd_training.datasets.exif import ImageHeader, read_header, read_header_or_warn
from trapd_training.datasets.image_index import MISSING_IMAGE_WARNING, ImageIndex
from trapd_training.datasets.masks import IGNORE_INDEX, read_mask
from trapd_training.datasets.schema import Color, Dataset, ImageRecord, WarningLog

LABEL_MAP_NAMES = ("labelmap.txt", "classes.txt", "class_names.txt", "labels.txt", "_classes.csv")
# Without a label map, larger mask values are more likely gray levels than classes.
MAX_INFERRED_LABELS = 32
# The directories in which VOC and LabelMe store other renderings of the same masks.
RENDERING_PREFIXES = ("segmentationobject", "segmentationvisualization", "segmentationclassvisualization")
MASK_SUFFIX_PATTERN = re.compile(r"[_-](mask|label|gt|seg)$", re.IGNORECASE)
# CVAT's format: "leaf:0,255,0::".
COLORED_LABEL_PATTERN = re.compile(r"(.+?) ?: ?(\d+), ?(\d+), ?(\d+)")


class MaskPairing(NamedTuple):
    # The image files that are not masks.
    image_paths: list[Path]
    # None for a mask whose image is missing.
    image_by_mask: dict[Path, Path | None]


class _LabelMap(NamedTuple):
    labels: tuple[str, ...] = ()
    colors: tuple[Color, ...] = ()


def pair_masks(files: FileIndex) -> MaskPairing:
    """Separate the masks from the images. If no apparent mask has an image, all files are images."""
    if not files.image_paths:
        return MaskPairing([], {})
    # A directory that contains every file, such as a dataset named `masks`, does not identify masks.
    common_depth = len(Path(os.path.commonpath([path.parent for path in files.image_paths])).parts)
    mask_paths = []
    image_paths = []
    for path in files.image_paths:
        directory_names = set(map(normalize_name, path.parts[common_depth:-1]))
        if directory_names & (MASK_DIRECTORIES | LABEL_DIRECTORIES) or MASK_SUFFIX_PATTERN.search(path.stem):
            mask_paths.append(path)
        elif not any(name.startswith(RENDERING_PREFIXES) for name in directory_names):
            image_paths.append(path)
    if mask_paths:
        images = ImageIndex(image_paths, files.get_split)
        image_by_mask = {
            path: images.find_by_stem(path, path.stem)
            or images.find_by_stem(path, MASK_SUFFIX_PATTERN.sub("", path.stem))
            for path in mask_paths
        }
        if any(image_by_mask.values()):
            return MaskPairing(image_paths, image_by_mask)
    return MaskPairing(files.image_paths, {})


def read_mask_dataset(
    files: FileIndex,
    image_by_mask: Mapping[Path, Path | None],
    requested_labels: Sequence[str],
    warnings: WarningLog,
) -> Dataset:
    """Read a record for each mask. `labels` is empty unless `requested_labels` or a label map names them."""
    label_map = _find_label_map(files)
    headers = {}
    for mask_path, image_path in image_by_mask.items():
        if not image_path:
            warnings.add_warning(MISSING_IMAGE_WARNING, mask_path)
        elif header := read_header_or_warn(image_path, warnings):
            record = ImageRecord(
                image_path,
                header.oriented_wh,
                mask_path=mask_path,
                annotation_path=mask_path,
                mask_colors=label_map.colors,
            )
            headers[record] = header
    labels = tuple(map(clean_label, requested_labels)) or label_map.labels
    if labels and not (2 <= len(set(labels)) == len(labels) <= IGNORE_INDEX and all(labels)):
        raise TrapdError(
            f"The masks of {files.path} need 2 to {IGNORE_INDEX} distinct labels, background first, "
            f"but have: {', '.join(labels)}. Name them with --mask-labels."
        )
    return Dataset("masks", labels, tuple(_infer_mask_orientations(headers, warnings)))


def infer_mask_labels(records: Sequence[ImageRecord]) -> tuple[str, ...]:
    """Return numbered labels, up to the largest value in any mask."""
    max_value = 1
    for record in records:
        mask = read_mask(record, MAX_INFERRED_LABELS)
        max_value = max(max_value, int(mask.max(initial=0, where=mask != IGNORE_INDEX)))
    return ("background", *(f"class {value}" for value in range(1, max_value + 1)))


def _infer_mask_orientations(
    image_headers: Mapping[ImageRecord, ImageHeader], warnings: WarningLog
) -> Iterator[ImageRecord]:
    """Set `mask_ignores_orientation` where a mask's size gives no evidence, as with a 180-degree rotation.

    As for boxes, the masks whose size does give evidence decide for the others.
    """
    has_raw_size = []
    ambiguous_records = set()
    for record, image_header in image_headers.items():
        if not record.mask_path or not image_header.has_orientation:
            continue
        mask_header = read_header(record.mask_path)
        if image_header.raw_wh != image_header.oriented_wh:
            has_raw_size.append(mask_header.oriented_wh == image_header.raw_wh)
        elif not mask_header.has_orientation:
            ambiguous_records.add(record)
    tool_ignores_exif = bool(has_raw_size) and all(has_raw_size)
    for record in image_headers:
        is_ambiguous = record in ambiguous_records
        if is_ambiguous and not tool_ignores_exif:
            warnings.add_warning(
                "Assumed that masks were drawn with the image's EXIF orientation applied; check them",
                record.path,
            )
        yield replace(record, mask_ignores_orientation=is_ambiguous and tool_ignores_exif)


def _find_label_map(files: FileIndex) -> _LabelMap:
    """Return the dataset's label map, preferring one with colors. All must have the same labels."""
    paths = [
        path
        for path in files.list_metadata_files(".txt", ".csv")
        if normalize_name(path.name) in LABEL_MAP_NAMES
    ]
    label_maps = [_read_label_map(path) for path in paths]
    for path, label_map in zip(paths, label_maps, strict=True):
        if label_map.labels != label_maps[0].labels:
            raise TrapdError(f"{paths[0]} and {path} define different labels. Remove one.")
    return max(label_maps, key=lambda label_map: len(label_map.colors), default=_LabelMap())


def _read_label_map(path: Path) -> _LabelMap:
    lines = [clean_label(line) for line in read_text(path).splitlines()]
    lines = [line for line in lines if line and not line.startswith("#") and line != "__ignore__"]
    if path.suffix.lower() == ".csv":
        # Roboflow's format, under the header "Pixel Value, Class".
        rows = [line.partition(",") for line in lines[1:]]
        if [value.strip() for value, _, _ in rows] != list(map(str, range(len(rows)))):
            raise TrapdError(f"{path} must list the pixel values 0, 1, 2 and so on, each with its class.")
        return _LabelMap(tuple(label.strip() for _, _, label in rows))
    matches = list(filter(None, map(COLORED_LABEL_PATTERN.match, lines)))
    if not matches:
        return _LabelMap(tuple(lines))
    if len(matches) < len(lines):
        raise TrapdError(
            f"{path} has a color for {len(matches)} of its {len(lines)} labels. "
            "Write every line like 'leaf:0,255,0'."
        )
    labels = tuple(match[1] for match in matches)
    colors = tuple((int(match[2]), int(match[3]), int(match[4])) for match in matches)
    return _LabelMap(labels, colors)
