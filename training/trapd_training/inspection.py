"""The report of `trapd-train inspect`: counts, sizes, unreadable files, duplicates and examples."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np

from trapd.core.boxes import get_box_sizes
from trapd.errors import TrapdError
from trapd.vision.image_io import read_image
from trapd_training.datasets.masks import read_mask
from trapd_training.datasets.schema import SPLITS, Dataset, ImageRecord, Split, format_items
from trapd_training.datasets.splits import find_cross_split_duplicates
from trapd_training.report import Gallery, ReportSection, Table
from trapd_training.visualization import EXAMPLE_PX, build_contact_sheet, format_caption, resize_longer_side

Splits = Mapping[Split, Sequence[ImageRecord]]
# For each readable image, its number of boxes, images or mask pixels with each label.
LabelCounts = Mapping[ImageRecord, Mapping[str, int]]

MAX_TABLE_ROWS = 100
MAX_IMAGE_SIZE_ROWS = 5
MAX_DUPLICATE_PREVIEWS = 12
BOX_LENGTH_PERCENTILES = {"least": 0, "5%": 5, "median": 50, "95%": 95, "most": 100}
UNIT_BY_KIND = {"boxes": "Boxes", "classes": "Pictures", "masks": "Pixels"}


def inspect_dataset(dataset: Dataset, splits: Splits) -> list[ReportSection]:
    label_counts = {}
    decode_errors = {}
    for record in dataset.records:
        try:
            label_counts[record] = _decode_and_count_labels(record, dataset.labels)
        except TrapdError as error:
            decode_errors[record] = str(error)
    sections: list[ReportSection] = [
        _build_image_count_table(dataset, splits),
        *_build_label_count_sections(dataset, splits, label_counts),
        _build_image_size_table(dataset.records),
        *_build_box_length_tables(dataset),
        *dataset.warnings,
    ]
    if decode_errors:
        error_rows = [[message] for message in decode_errors.values()]
        sections.append(
            _build_truncated_table("Files that cannot be decoded", ["mend or remove"], error_rows)
        )
    sections += _build_duplicate_sections(splits, decode_errors)
    sections += build_contact_sheet(dataset, list(label_counts))
    return sections


def _decode_and_count_labels(record: ImageRecord, labels: Sequence[str]) -> Mapping[str, int]:
    """Decode the image and its mask as training does, and return the count of each label."""
    width, height = read_image(record.path).shape[1::-1]
    if (width, height) != record.size_wh:
        raise TrapdError(
            f"{record.path} decodes to {width} × {height} px, but its header and EXIF orientation give "
            f"{record.size_wh[0]} × {record.size_wh[1]} px. Save it again without EXIF."
        )
    if not record.mask_path:
        return Counter(record.labels)
    areas_px = np.bincount(read_mask(record, len(labels)).ravel()).tolist()
    return dict(zip(labels, areas_px, strict=False))


def _build_image_count_table(dataset: Dataset, splits: Splits) -> Table:
    rows = [["all", *(len(splits[split]) for split in SPLITS)]]
    set_names = sorted({record.tags["set"] for record in dataset.records})
    if len(set_names) > 1:
        set_counts = [Counter(record.tags["set"] for record in splits[split]) for split in SPLITS]
        rows += [[name, *(counts[name] for counts in set_counts)] for name in set_names]
    if dataset.kind == "boxes":
        rows.append(
            ["with no box", *(sum(not record.labels for record in splits[split]) for split in SPLITS)]
        )
    return Table("Pictures", ["", *SPLITS], rows)


def _build_label_count_sections(
    dataset: Dataset, splits: Splits, label_counts: LabelCounts
) -> Iterator[ReportSection]:
    totals: dict[Split, Counter[str]] = {split: Counter() for split in SPLITS}
    for split in SPLITS:
        for record in splits[split]:
            totals[split].update(label_counts.get(record, record.labels))
    rows = [[label, *(totals[split][label] for split in SPLITS)] for label in dataset.labels]
    yield Table(f"{UNIT_BY_KIND[dataset.kind]} by label", ["label", *SPLITS], rows)
    required_splits: tuple[Split, ...] = ("train", "val")
    for split in required_splits:
        if not splits[split]:
            yield f"There are no {split} images."
        elif missing_labels := [label for label in dataset.labels if not totals[split][label]]:
            yield f"Labels with no example in {split}: {format_items(missing_labels)}."


def _build_image_size_table(records: Sequence[ImageRecord]) -> Table:
    size_counts = Counter((record.size_wh, record.px_per_mm) for record in records).most_common()
    rows = [
        [f"{width} × {height}", f"{px_per_mm:g}" if px_per_mm else None, count]
        for ((width, height), px_per_mm), count in size_counts[:MAX_IMAGE_SIZE_ROWS]
    ]
    if remaining := size_counts[MAX_IMAGE_SIZE_ROWS:]:
        rows.append([f"{len(remaining)} more", None, sum(count for _, count in remaining)])
    return Table("Picture sizes", ["px", "px/mm", "pictures"], rows)


def _build_box_length_tables(dataset: Dataset) -> Iterator[Table]:
    lengths_px: dict[str, list[float]] = defaultdict(list)
    lengths_mm: dict[str, list[float]] = defaultdict(list)
    for record in dataset.records:
        longer_sides_px = get_box_sizes(record.boxes_px).max(axis=1).tolist()
        for label, length_px in zip(record.labels, longer_sides_px, strict=False):
            lengths_px[label].append(length_px)
            if record.px_per_mm:
                lengths_mm[label].append(length_px / record.px_per_mm)
    percentiles = list(BOX_LENGTH_PERCENTILES.values())
    for unit, lengths_by_label in (("px", lengths_px), ("mm", lengths_mm)):
        rows = [
            [label, *(f"{length:.1f}" for length in np.percentile(lengths_by_label[label], percentiles))]
            for label in dataset.labels
            if label in lengths_by_label
        ]
        if rows:
            yield Table(f"Longer side of boxes, {unit}", ["label", *BOX_LENGTH_PERCENTILES], rows)


def _build_truncated_table(title: str, header: Sequence[str], rows: Sequence[Sequence[object]]) -> Table:
    row_count = f"first {MAX_TABLE_ROWS} of {len(rows):,}" if len(rows) > MAX_TABLE_ROWS else len(rows)
    return Table(f"{title} ({row_count})", header, rows[:MAX_TABLE_ROWS])


def _build_duplicate_sections(
    splits: Splits, unreadable_records: Collection[ImageRecord]
) -> list[ReportSection]:
    pairs = find_cross_split_duplicates(splits)
    if not pairs:
        return ["No duplicates cross splits."]
    split_by_record = {record: split for split in SPLITS for record in splits[split]}
    rows = [
        [original.path, split_by_record[original], duplicate.path, split_by_record[duplicate]]
        for original, duplicate in pairs
    ]
    readable_pairs = [pair for pair in pairs if not any(record in unreadable_records for record in pair)]
    previews = [
        (
            resize_longer_side(read_image(record.path), 2 * EXAMPLE_PX),
            f"{split_by_record[record]}: {format_caption(record)}",
        )
        for pair in readable_pairs[:MAX_DUPLICATE_PREVIEWS]
        for record in pair
    ]
    return [
        _build_truncated_table("Duplicates that cross splits", ["picture", "split", "copy", "split"], rows),
        "Duplicates across splits inflate the metrics. Remove one image of each pair.",
        Gallery("Duplicates, pair by pair", previews),
    ]
