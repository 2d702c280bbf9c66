"""Assigns images to splits or folds, keeping duplicates and groups together."""

import random
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import chain, filterfalse
from typing import NamedTuple

from trapd.errors import TrapdError
from trapd_training.datasets.duplicates import (
    find_connected_components,
    find_duplicate_pairs,
    pair_equal_keys,
)
from trapd_training.datasets.reviews import is_exported, select_held_out
from trapd_training.datasets.schema import SPLITS, Dataset, DatasetSpec, ImageRecord, Split, format_items

TRAIN_INDEX = 0
VALIDATION_INDEX = 1
# Images without labels are stratified as if they had this one.
NO_LABEL = ""


class _SplitPriority(NamedTuple):
    """The criteria for assigning a group to a split, most important first. The largest tuple wins."""

    adds_label_to_train: bool
    # The number of the group's labels that the split lacks and that no later group has.
    last_chance_label_count: int
    # Negated Sainte-Laguë quotient, which keeps the rarest label's distribution near the split fractions.
    label_deficit: float
    size_deficit: float


def split_dataset(dataset: Dataset, spec: DatasetSpec) -> dict[Split, list[ImageRecord]]:
    """Return the splits that the files define, with validation images drawn from the sets that have none."""
    splits: dict[Split, list[ImageRecord]] = {split: [] for split in SPLITS}
    for record in dataset.records:
        splits[record.split or "train"].append(record)
    sets_with_validation = {record.tags.get("set") for record in splits["val"]}
    candidates = splits["train"]
    if sets_with_validation:
        candidates = [
            record
            for record in candidates
            if not record.split and record.tags.get("set") not in sets_with_validation
        ]
    if not candidates or not spec.validation_fraction:
        _validate_group_tag(dataset.records, spec.group_by)
        return splits

    if not spec.group_by and any(record.is_crop for record in candidates):
        selected = select_held_out(list(filter(is_exported, candidates)), spec.validation_fraction)
        selected += _draw_validation(list(filterfalse(is_exported, candidates)), spec, is_required=False)
    else:
        selected = _draw_validation(candidates, spec, is_required=not sets_with_validation)
    selected_set = set(selected)
    splits["train"] = [record for record in splits["train"] if record not in selected_set]
    splits["val"] += selected
    return splits


def assign_folds(records: Sequence[ImageRecord], fold_count: int, spec: DatasetSpec) -> list[int]:
    """Return the fold index of each record."""
    groups = _group_records(records, spec.group_by)
    if not 2 <= fold_count <= len(groups):
        raise TrapdError(
            f"Cannot make {fold_count} folds from {len(groups)} distinct images or groups. "
            "There must be at least 2 folds, and at least one group per fold."
        )
    fold_fractions = [1 / fold_count] * fold_count
    return _assign_groups_to_splits(
        records, groups, fold_fractions, spec.seed, require_all_labels_in_train=False
    )


def find_cross_split_duplicates(
    splits: Mapping[Split, Sequence[ImageRecord]],
) -> list[tuple[ImageRecord, ImageRecord]]:
    """Return (original, duplicate) for each image that has a duplicate in an earlier split."""
    records = [record for split in SPLITS for record in splits.get(split, ())]
    record_splits = [split for split in SPLITS for _ in splits.get(split, ())]
    if len(set(record_splits)) < 2:
        return []
    return [
        (records[original], records[duplicate])
        for original, *duplicates in find_connected_components(len(records), find_duplicate_pairs(records))
        for duplicate in duplicates
        if record_splits[duplicate] != record_splits[original]
    ]


def _draw_validation(
    candidates: Sequence[ImageRecord], spec: DatasetSpec, is_required: bool
) -> list[ImageRecord]:
    if not candidates:
        return []
    groups = _group_records(candidates, spec.group_by)
    if spec.group_by and len(groups) == 1 and is_required:
        raise TrapdError(
            f"--group-by {spec.group_by} puts all {len(candidates)} images in one group, "
            "so none is left for validation."
        )
    split_fractions = (1 - spec.validation_fraction, spec.validation_fraction)
    split_indices = _assign_groups_to_splits(
        candidates, groups, split_fractions, spec.seed, require_all_labels_in_train=True
    )
    return [
        record for record, index in zip(candidates, split_indices, strict=True) if index == VALIDATION_INDEX
    ]


def _validate_group_tag(records: Sequence[ImageRecord], tag: str | None) -> None:
    if not tag:
        return
    if untagged_paths := [record.path for record in records if not record.tags.get(tag)]:
        known_tags = sorted({name for record in records for name in record.tags})
        raise TrapdError(
            f"--group-by: the tag {tag!r} is missing for {format_items(untagged_paths)}. "
            f"Add it with --tags. Tags: {', '.join(known_tags)}."
        )


def _group_records(records: Sequence[ImageRecord], tag: str | None) -> list[list[int]]:
    """Return the groups of record indices that are duplicates or have the same value of `tag`."""
    _validate_group_tag(records, tag)
    tag_values = [record.tags[tag] for record in records] if tag else []
    edges = chain(pair_equal_keys(tag_values), find_duplicate_pairs(records))
    return find_connected_components(len(records), edges)


def _assign_groups_to_splits(
    records: Sequence[ImageRecord],
    groups: list[list[int]],
    split_fractions: Sequence[float],
    seed: int,
    *,
    require_all_labels_in_train: bool,
) -> list[int]:
    """Return each record's index into `split_fractions`, by greedy iterative stratification of the groups.

    scikit-learn's splitters accept one label per image, and a plate has several.
    """
    # For each group, the number of its images with each label.
    group_label_counts = [
        Counter(label for index in group for label in set(records[index].labels) or {NO_LABEL})
        for group in groups
    ]
    # For each label, the number of groups with it.
    frequencies = Counter(label for label_counts in group_label_counts for label in label_counts)
    rarest_labels = [
        min(label_counts, key=lambda label: (frequencies[label], label))
        for label_counts in group_label_counts
    ]
    # Groups too large for the smallest split go first, so that the small ones can restore the balance.
    capacity = max(min(split_fractions) * len(records), 1)
    group_order = random.Random(seed).sample(range(len(groups)), len(groups))
    group_order.sort(
        key=lambda index: (-max(len(groups[index]), capacity), frequencies[rarest_labels[index]])
    )

    remaining_frequencies = frequencies.copy()
    split_label_counts: list[Counter[str]] = [Counter() for _ in split_fractions]
    split_sizes = [0] * len(split_fractions)

    def compute_priority(split_index: int, group_index: int) -> _SplitPriority:
        label_counts = group_label_counts[group_index]
        rarest_label = rarest_labels[group_index]
        assigned_counts = split_label_counts[split_index]
        fraction = split_fractions[split_index]
        new_labels = [label for label in label_counts if not assigned_counts[label]]
        return _SplitPriority(
            adds_label_to_train=require_all_labels_in_train
            and split_index == TRAIN_INDEX
            and bool(new_labels),
            last_chance_label_count=sum(remaining_frequencies[label] == 0 for label in new_labels),
            label_deficit=-(assigned_counts[rarest_label] + label_counts[rarest_label] / 2) / fraction,
            size_deficit=-split_sizes[split_index] / fraction,
        )

    split_indices = [0] * len(records)
    for group_index in group_order:
        remaining_frequencies.subtract(group_label_counts[group_index].keys())
        priorities = [compute_priority(index, group_index) for index in range(len(split_fractions))]
        split_index = priorities.index(max(priorities))
        split_label_counts[split_index].update(group_label_counts[group_index])
        split_sizes[split_index] += len(groups[group_index])
        for record_index in groups[group_index]:
            split_indices[record_index] = split_index
    return split_indices
