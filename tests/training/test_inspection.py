import shutil

import pytest

from support.dataset_writers import BOXES, load_paths, write_random_image, write_voc
from trapd_training.datasets.schema import DatasetSpec
from trapd_training.datasets.splits import split_dataset
from trapd_training.inspection import inspect_dataset
from trapd_training.report import Gallery, Table


@pytest.fixture
def sections(tmp_path):
    """The report on a dataset with one corrupt image and one cross-split duplicate."""
    original_path = write_random_image(tmp_path / "train/a.jpg")
    corrupt_path = write_random_image(tmp_path / "val/truncated.jpg", seed=1)
    corrupt_path.write_bytes(corrupt_path.read_bytes()[:-400])
    write_voc(original_path, BOXES * 2)
    write_voc(corrupt_path, [])
    write_voc(shutil.copy(original_path, tmp_path / "val/copy.jpg"))
    dataset = load_paths(tmp_path, px_per_mm=10)
    return inspect_dataset(dataset, split_dataset(dataset, DatasetSpec(paths=[tmp_path])))


@pytest.fixture
def rows_by_title(sections):
    return {section.title: section.rows for section in sections if isinstance(section, Table)}


def test_inspection_counts_images_and_boxes_by_split(rows_by_title):
    assert rows_by_title["Pictures"] == [["all", 1, 2, 0], ["with no box", 0, 1, 0]]
    assert rows_by_title["Boxes by label"] == [["brown", 2, 1, 0]]


def test_inspection_measures_images_and_boxes(rows_by_title):
    assert rows_by_title["Picture sizes"] == [["80 × 60", "10", 3]]
    assert rows_by_title["Longer side of boxes, px"] == [["brown", *["30.0"] * 5]]
    assert rows_by_title["Longer side of boxes, mm"] == [["brown", *["3.0"] * 5]]


def test_inspection_lists_corrupt_images(rows_by_title):
    assert "truncated.jpg" in rows_by_title["Files that cannot be decoded (1)"][0][0]


def test_inspection_lists_cross_split_duplicates(tmp_path, rows_by_title):
    assert rows_by_title["Duplicates that cross splits (1)"] == [
        [tmp_path / "train/a.jpg", "train", tmp_path / "val/copy.jpg", "val"]
    ]


def test_inspection_galleries_show_only_readable_images(sections):
    captions = {
        section.title: [caption for _, caption in section.images]
        for section in sections
        if isinstance(section, Gallery)
    }
    assert captions == {
        "Duplicates, pair by pair": ["train: train/a.jpg", "val: val/copy.jpg"],
        "Pictures: brown in red": ["train/a.jpg", "val/copy.jpg"],
        "brown": ["train/a.jpg", "train/a.jpg", "val/copy.jpg"],
    }
