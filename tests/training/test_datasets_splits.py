from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.dataset_writers import load_paths, save_image, write_random_image, write_voc
from trapd.errors import TrapdError
from trapd_training.datasets.schema import SPLITS, Dataset, DatasetSpec, ImageRecord
from trapd_training.datasets.splits import assign_folds, find_cross_split_duplicates, split_dataset


def create_record(path, *labels, split=None, **tags):
    return ImageRecord(Path(str(path)), (80, 60), labels, split=split, tags=tags)


def create_spec(**options):
    return DatasetSpec(paths=["traps"], **options)


def split_records(records, **options):
    return split_dataset(Dataset("boxes", (), tuple(records)), create_spec(**options))


def get_labels(records):
    return {label for record in records for label in record.labels}


def get_nights(records):
    return {record.tags["night"] for record in records}


@settings(max_examples=30)
@given(st.lists(st.tuples(st.sets(st.sampled_from("abcd")), st.integers(2, 9))), st.integers(0, 99))
def test_split_keeps_groups_together_and_all_labels_in_train(labels_and_nights, seed):
    labels_and_nights = [(set(), 0), (set(), 1), *labels_and_nights]
    records = [
        create_record(index, *labels, night=str(night))
        for index, (labels, night) in enumerate(labels_and_nights)
    ]
    splits = split_records(records, group_by="night", seed=seed)
    assert sorted(splits["train"] + splits["val"] + splits["test"], key=records.index) == records
    assert get_nights(splits["train"]).isdisjoint(get_nights(splits["val"]))
    assert get_labels(splits["val"]) <= get_labels(splits["train"])
    assert splits["val"]


def test_split_is_stratified_by_label():
    records = [create_record(index, label) for index, label in enumerate("a" * 50 + "b" * 10 + "cc" + "d")]
    assert "".join(record.labels[0] for record in split_records(records)["val"]) == "a" * 10 + "bbc"


@pytest.mark.parametrize(("seed", "expected_indices"), [(0, [3, 6, 15, 16]), (1, [2, 6, 13, 17])])
def test_split_is_reproducible_from_seed(seed, expected_indices):
    """A saved run can be resumed only if its seed still selects the same images."""
    records = [create_record(index, "ab"[index % 2]) for index in range(20)]
    assert split_records(records, seed=seed)["val"] == [records[index] for index in expected_indices]


@pytest.mark.parametrize("seed", range(4))
def test_split_assigns_dominant_group_to_train(seed):
    records = [create_record(index, "a", night=night) for index, night in enumerate("1" * 16 + "2233")]
    assert get_nights(split_records(records, group_by="night", seed=seed)["val"]) == {"2", "3"}


@pytest.mark.parametrize(
    ("declared_splits", "expected_sizes"),
    [(["val"] * 3, [0, 3, 0]), (["train", None, "val"], [2, 1, 0]), (["train"] * 5 + ["test"], [4, 1, 1])],
)
def test_split_preserves_declared_splits(declared_splits, expected_sizes):
    splits = split_records(
        create_record(index, "a", split=split) for index, split in enumerate(declared_splits)
    )
    assert [len(splits[split]) for split in SPLITS] == expected_sizes


def test_split_draws_validation_from_each_set_that_has_none(tmp_path):
    names = [
        *(f"site/{index}.png" for index in range(5)),
        "lab/train/5.png",
        "lab/train/6.png",
        "lab/val/7.png",
    ]
    for seed, name in enumerate(names):
        write_voc(write_random_image(tmp_path / name, seed=seed))
    dataset = load_paths(tmp_path / "site", tmp_path / "lab")
    assert [record.tags["set"] for record in split_dataset(dataset, create_spec())["val"]] == ["lab", "site"]


def test_unknown_group_tag_error_lists_known_tags():
    with pytest.raises(TrapdError, match=r"--group-by.*'nigth'.*night"):
        split_records([create_record(1, night="1")], group_by="nigth")


@pytest.fixture
def roboflow_records():
    """Twelve source images, each with two augmented copies."""
    return [create_record(f"{index // 2}_jpg.rf.{index}.jpg", "ab"[index // 12]) for index in range(24)]


def test_folds_are_balanced_and_keep_roboflow_copies_together(roboflow_records):
    folds = assign_folds(roboflow_records, 3, create_spec())
    assert folds[::2] == folds[1::2]
    assert sorted(folds[:12]) == sorted(folds[12:]) == [0] * 4 + [1] * 4 + [2] * 4


def test_more_folds_than_groups_are_rejected(roboflow_records):
    with pytest.raises(TrapdError, match=r"13 folds.* 12 "):
        assign_folds(roboflow_records, 13, create_spec())


def test_resized_copy_is_duplicate_but_same_plate_with_other_insect_is_not(tmp_path):
    empty_plate = np.tile(np.linspace(170, 230, 1200), (900, 1)).astype(np.uint8)
    first_plate = empty_plate.copy()
    first_plate[100:112, 100:124] = 60
    second_plate = empty_plate.copy()
    second_plate[500:512, 700:724] = 60
    resized_plate = cv2.resize(first_plate, (444, 333), interpolation=cv2.INTER_AREA)
    original = create_record(save_image(tmp_path / "first.jpg", first_plate))
    duplicate = create_record(save_image(tmp_path / "copy.png", resized_plate))
    distinct_records = [
        create_record(save_image(tmp_path / "second.jpg", second_plate)),
        create_record(save_image(tmp_path / "empty.jpg", empty_plate)),
    ]
    splits = {"train": [original], "val": [*distinct_records, duplicate]}
    assert find_cross_split_duplicates(splits) == [(original, duplicate)]
    folds = assign_folds([original, *distinct_records, duplicate], 3, create_spec())
    assert folds[0] == folds[3]
