"""Detects the format of each path of a `DatasetSpec`, and loads them as one dataset."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from trapd.errors import TrapdError
from trapd.vision.image_io import UNSUPPORTED_SUFFIXES
from trapd_training.datasets.annotations import COORDINATE_TOLERANCE_PX, convert_annotations
from trapd_training.datasets.discovery import FileIndex, is_role_directory, unify_spellings
from trapd_training.datasets.exif import read_header_or_warn
from trapd_training.datasets.formats.classification import (
    infer_directory_classes,
    read_class_directories,
    read_label_tables,
)
from trapd_training.datasets.formats.detection import has_boxes, read_box_annotations
from trapd_training.datasets.formats.segmentation import infer_mask_labels, pair_masks, read_mask_dataset
from trapd_training.datasets.formats.split_lists import read_split_lists
from trapd_training.datasets.image_index import ImageIndex
from trapd_training.datasets.reviews import drop_superseded_crops
from trapd_training.datasets.schema import (
    SPLITS,
    Dataset,
    DatasetSpec,
    ImageRecord,
    LabeledImage,
    Split,
    WarningLog,
)
from trapd_training.datasets.tables import TABLE_SUFFIXES, ImageTable, read_tables

SKIPPED_SUFFIXES = (*UNSUPPORTED_SUFFIXES, ".xls", ".ods")


class _Tables(NamedTuple):
    with_boxes: list[ImageTable]
    with_classes: list[ImageTable]
    unrelated_paths: list[Path]
    # These are fatal only if the labels come from tables.
    errors: list[TrapdError]


def load_dataset(spec: DatasetSpec) -> Dataset:
    """Read the annotations and image headers of all paths in `spec`. The records are sorted by path."""
    warnings = WarningLog()
    subsets = {path: _load_subset(FileIndex(path), spec, warnings) for path in spec.paths}
    reference = _select_reference_subset(subsets)
    if spec.mask_labels and reference.kind != "masks":
        raise TrapdError(f"--mask-labels requires masks, but {spec.paths[0]} contains {reference.kind}.")
    if spec.negative_directories and reference.kind != "boxes":
        raise TrapdError(f"--others requires boxes, but {spec.paths[0]} contains {reference.kind}.")

    records = [record for subset in subsets.values() for record in subset.records]
    for directory in spec.negative_directories:
        records += _load_negative_records(FileIndex(directory), warnings)
    records = _rename_labels(records, spec.label_renames, warnings)
    records = drop_superseded_crops(_merge_repeated_records(records, warnings), warnings)
    if spec.px_per_mm:
        records = _apply_scale(records, spec.px_per_mm, warnings)
    if spec.tags_path:
        records = _apply_tags(records, spec.tags_path, warnings)

    if reference.kind == "masks":
        labels = reference.labels or infer_mask_labels(records)
    else:
        labels = tuple(sorted({label for record in records for label in record.labels}))
    return Dataset(reference.kind, labels, tuple(records), reference.attributes, warnings.format_warnings())


def load_labeled_images(directory: Path) -> list[LabeledImage]:
    """Decode every image of a small dataset that declares its scale."""
    dataset = load_dataset(DatasetSpec(paths=(directory,)))
    return [record.load_labeled_image() for record in dataset.records]


def _load_subset(files: FileIndex, spec: DatasetSpec, warnings: WarningLog) -> Dataset:
    """Load one path. An image may occur twice in the result, and `labels` is set only for masks."""
    no_images_error = TrapdError(
        f"{files.directory} contains no JPEG, PNG, TIFF, BMP or WebP images. Extract any archives."
    )
    # The COCO file of `trapd count` may refer to images in another directory.
    if not files.image_paths and not files.list_annotation_files(".json"):
        raise no_images_error
    warnings.add_warning(
        "Skipped files in unsupported formats", *files.list_annotation_files(*SKIPPED_SUFFIXES)
    )
    image_paths, image_by_mask = pair_masks(files)
    if files.is_single_file or spec.label_columns:
        image_by_mask = {}
    images = ImageIndex(image_paths, files.get_split)
    subset = _read_annotations(files, images, image_by_mask, spec, warnings)
    if not subset.records and not files.image_paths:
        raise no_images_error
    if not subset.records:
        explanations = warnings.format_warnings() or (
            "Provide annotation files, a table, class directories or masks.",
            "Pass trap images that contain no pest with --others.",
        )
        raise TrapdError(
            f"{files.path} contains no labeled images. {' '.join(explanations)} See docs/train/datasets.md."
        )
    if not files.is_single_file:
        _warn_about_unlabeled_images(image_paths, subset, spec.negative_directories, warnings)

    listed_splits = read_split_lists(files, images, subset.kind, warnings)
    records = tuple(
        replace(
            record,
            split=_resolve_split(record, listed_splits, files),
            tags={**_get_path_tags(files, record.path), **record.tags},
        )
        for record in subset.records
    )
    return replace(subset, records=records)


def _read_annotations(
    files: FileIndex,
    images: ImageIndex,
    image_by_mask: Mapping[Path, Path | None],
    spec: DatasetSpec,
    warnings: WarningLog,
) -> Dataset:
    """Read boxes, else masks, else tables, else class directories, unless `spec` selects masks or tables."""
    if image_by_mask and spec.mask_labels:
        return read_mask_dataset(files, image_by_mask, spec.mask_labels, warnings)
    tables = _read_table_files(files, spec.tags_path, warnings)
    # With --column, a table of classes takes precedence over annotation files.
    if tables.with_boxes or not (spec.label_columns and (tables.with_classes or tables.errors)):
        annotations = read_box_annotations(files, tables.with_boxes, spec.label_columns, images, warnings)
        if annotations is not None:
            warnings.add_warning("Skipped tables that cannot be read", *tables.errors)
            if image_by_mask:
                warnings.add_warning(
                    "Read the boxes; to read the masks instead, pass --mask-labels", files.path
                )
            return Dataset("boxes", (), tuple(convert_annotations(annotations, warnings)))
    if image_by_mask:
        return read_mask_dataset(files, image_by_mask, spec.mask_labels, warnings)
    if tables.errors:
        raise tables.errors[0]
    warnings.add_warning("Skipped tables that refer to no images", *tables.unrelated_paths)
    return _read_classes(files, tables.with_classes, images, spec, warnings)


def _read_table_files(files: FileIndex, tags_path: Path | None, warnings: WarningLog) -> _Tables:
    """Read every sheet that has boxes, and of a file with none, the first that refers to images."""
    tables = _Tables([], [], [], [])
    for path in files.list_annotation_files(*TABLE_SUFFIXES):
        if path == tags_path:
            continue
        try:
            sheets = read_tables(path, warnings)
        except TrapdError as error:
            tables.errors.append(error)
            continue
        if box_tables := list(filter(has_boxes, sheets)):
            tables.with_boxes.extend(box_tables)
        elif sheets:
            tables.with_classes.append(sheets[0])
        else:
            tables.unrelated_paths.append(path)
    if tables.with_boxes and tables.errors:
        raise tables.errors[0]
    return tables


def _read_classes(
    files: FileIndex,
    tables: Sequence[ImageTable],
    images: ImageIndex,
    spec: DatasetSpec,
    warnings: WarningLog,
) -> Dataset:
    if tables:
        if not spec.label_columns and len(set(infer_directory_classes(files).values())) > 1:
            warnings.add_warning(
                "Read classes from a table, not from directories; if it contains tags, use --tags",
                tables[0].path,
            )
        return read_label_tables(tables, spec.label_columns, images, warnings)
    if spec.label_columns:
        raise TrapdError(f"--column requires a table that refers to images, and {files.path} contains none.")
    records = () if files.is_single_file else tuple(read_class_directories(files, warnings))
    return Dataset("classes", (), records)


def _warn_about_unlabeled_images(
    image_paths: Sequence[Path], subset: Dataset, negative_directories: Sequence[Path], warnings: WarningLog
) -> None:
    labeled_paths = {record.path for record in subset.records}
    unlabeled_paths = [
        path
        for path in image_paths
        if path not in labeled_paths and not any(map(path.is_relative_to, negative_directories))
    ]
    message = "Skipped images with no usable labels"
    if subset.kind == "boxes":
        message += " (for those with no pest, see --others)"
    warnings.add_warning(message, *unlabeled_paths)


def _resolve_split(
    record: ImageRecord, listed_splits: Mapping[Path, Split], files: FileIndex
) -> Split | None:
    """Return the split from the annotation, else from a split list, else from the directory names."""
    if record.split:
        return record.split
    if listed_splits:
        for path in (record.path, *record.path.parents):
            if path in listed_splits:
                return listed_splits[path]
    return files.get_split(record.path) or files.get_split(record.annotation_path or record.path)


def _get_path_tags(files: FileIndex, image_path: Path) -> dict[str, str]:
    directory = "/".join(
        name for name in files.get_directory_names(image_path) if not is_role_directory(name)
    )
    return {"set": files.root.name, "folder": directory or files.root.name}


def _load_negative_records(files: FileIndex, warnings: WarningLog) -> list[ImageRecord]:
    """Return a record without boxes for each image."""
    if files.is_single_file or not files.image_paths:
        raise TrapdError(f"--others requires a directory of images, and {files.path} is not one.")
    return [
        ImageRecord(
            path,
            header.oriented_wh,
            split=files.get_split(path),
            tags=_get_path_tags(files, path),
            annotation_path=files.path,
        )
        for path in files.image_paths
        if (header := read_header_or_warn(path, warnings))
    ]


def _select_reference_subset(subsets: Mapping[Path, Dataset]) -> Dataset:
    """Return the first subset that names its mask labels, else the first. All must be compatible with it."""
    reference_path = max(subsets, key=lambda path: bool(subsets[path].labels))
    reference = subsets[reference_path]
    for path, subset in subsets.items():
        if subset.kind != reference.kind:
            raise TrapdError(
                f"{reference_path} contains {reference.kind}, but {path} contains {subset.kind}. "
                "Pass datasets of one kind."
            )
        if subset.labels and subset.labels != reference.labels:
            raise TrapdError(
                f"The mask labels of {reference_path} ({', '.join(reference.labels)}) differ from those of "
                f"{path} ({', '.join(subset.labels)}). Use the same labels in the same order."
            )
    return reference


def _rename_labels(
    records: Sequence[ImageRecord], label_renames: Mapping[str, str], warnings: WarningLog
) -> list[ImageRecord]:
    """Unify the spellings of the labels, and then apply `label_renames`."""
    spellings = unify_spellings((label for record in records for label in record.labels), warnings)
    new_names = {label: label_renames.get(canonical, canonical) for label, canonical in spellings.items()}
    return [replace(record, labels=tuple(new_names[label] for label in record.labels)) for record in records]


def _merge_repeated_records(records: Iterable[ImageRecord], warnings: WarningLog) -> list[ImageRecord]:
    """Return one record per image, sorted by path. Repeated records must have the same annotations."""
    record_by_path: dict[Path, ImageRecord] = {}
    for record in records:
        first = record_by_path.setdefault(record.path, record)
        if first is record:
            continue
        if not _have_same_annotations(first, record):
            annotation_paths = dict.fromkeys((first.annotation_path, record.annotation_path))
            raise TrapdError(
                f"{record.path} has conflicting annotations in {' and '.join(map(str, annotation_paths))}. "
                "Remove one."
            )
        warnings.add_warning("Merged repeated annotations of the same image", record.path)
        # The earlier split wins, because a training image must not be evaluated.
        split = next((split for split in SPLITS if split in (first.split, record.split)), None)
        record_by_path[record.path] = replace(first, split=split)
    return sorted(record_by_path.values(), key=lambda record: record.path.parts)


def _have_same_annotations(first: ImageRecord, second: ImageRecord) -> bool:
    if sorted(first.labels) != sorted(second.labels) or first.mask_path != second.mask_path:
        return False
    for label, box in zip(first.labels, first.boxes_px, strict=False):
        is_close = np.abs(second.boxes_px - box).max(axis=1) <= COORDINATE_TOLERANCE_PX
        if not any(second.labels[index] == label for index in np.flatnonzero(is_close)):
            return False
    return True


def _apply_scale(records: Sequence[ImageRecord], px_per_mm: float, warnings: WarningLog) -> list[ImageRecord]:
    """Set `px_per_mm` on the records that declare no scale, or on all records if all declare one."""
    differing_paths = [
        record.annotation_path for record in records if record.px_per_mm not in (None, px_per_mm)
    ]
    if all(record.px_per_mm for record in records):
        warnings.add_warning("Used --px-per-mm instead of the scale declared in", *differing_paths)
        return [replace(record, px_per_mm=px_per_mm) for record in records]
    warnings.add_warning("Ignored --px-per-mm for the images whose scale is declared in", *differing_paths)
    return [replace(record, px_per_mm=record.px_per_mm or px_per_mm) for record in records]


def _apply_tags(records: Sequence[ImageRecord], tags_path: Path, warnings: WarningLog) -> list[ImageRecord]:
    """Add the columns of the table at `tags_path`, such as a night or a trap, to the records' tags."""
    tables = read_tables(tags_path, warnings)
    if not tables or not tables[0].columns:
        raise TrapdError(f"{tags_path} needs an image column and a column per tag, such as 'file,night'.")
    table = tables[0].clean_cells()
    split_by_path = {record.path: record.split for record in records}
    tags_by_path: dict[Path, dict[str, str]] = {}
    for image_path, tags in table.resolve_images(ImageIndex(split_by_path, split_by_path.get), warnings):
        if tags_by_path.setdefault(image_path, tags) != tags:
            raise TrapdError(f"{tags_path} has two different rows for {image_path}. Remove one.")
    if not tags_by_path:
        raise TrapdError(f"{tags_path} refers to none of the images, such as {records[0].path.name}.")
    untagged_paths = [path for path in split_by_path if path not in tags_by_path]
    warnings.add_warning(f"Left tags empty for images with no row in {tags_path}", *untagged_paths)
    empty_tags = dict.fromkeys(table.columns, "")
    return [
        replace(record, tags={**empty_tags, **record.tags, **tags_by_path.get(record.path, {})})
        for record in records
    ]
