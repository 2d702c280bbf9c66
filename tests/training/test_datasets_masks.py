import numpy as np
import pytest
from PIL import Image

from support.dataset_writers import load_paths, save_image, write_random_image, write_text, write_voc
from trapd.errors import TrapdError
from trapd_training.datasets.masks import IGNORE_INDEX, read_mask

INDICES = np.array([[0, 1, 2], [2, 2, 0]], np.uint8)
BINARY = np.minimum(INDICES, 1)
SIZE_WH = (3, 2)
COLORS = np.array([(0, 0, 0), (0, 255, 0), (200, 9, 9)], np.uint8)
VOC_COLORS = np.array([(0, 0, 0), (128, 0, 0), (0, 128, 0)], np.uint8)
# EXIF orientations.
ROTATED_90 = 6
ROTATED_180 = 3


def create_palette_image(indices, colors):
    image = Image.fromarray(indices)
    image.putpalette(np.ravel(colors).tolist())
    return image


def write_pair(directory, mask, orientation=None, stem="a"):
    write_random_image(directory / f"images/{stem}.jpg", SIZE_WH, orientation)
    (directory / "masks").mkdir(exist_ok=True)
    mask_image = mask if isinstance(mask, Image.Image) else Image.fromarray(mask)
    mask_image.save(directory / f"masks/{stem}.png")
    return directory


def read_first_mask(dataset):
    return read_mask(dataset.records[0], len(dataset.labels)).tolist()


@pytest.mark.parametrize(
    "mask",
    [
        INDICES,
        INDICES.astype(np.uint16),
        np.dstack([INDICES] * 3),
        VOC_COLORS[INDICES],
        np.dstack([VOC_COLORS[INDICES], 255 * BINARY]),
        create_palette_image(INDICES, COLORS),
        create_palette_image(2 - INDICES, [[2] * 3, [1] * 3, [0] * 3]),
    ],
)
def test_mask_encodings_give_same_indices(tmp_path, mask):
    dataset = load_paths(write_pair(tmp_path, mask))
    assert dataset.labels == ("background", "class 1", "class 2")
    assert read_first_mask(dataset) == INDICES.tolist()


@pytest.mark.parametrize(
    "mask",
    [
        BINARY,
        BINARY * 255,
        BINARY > 0,
        np.dstack([BINARY * 255] * 3),
        create_palette_image(1 - BINARY, [[255] * 3, [0] * 3]),
    ],
)
def test_white_is_foreground_of_binary_mask(tmp_path, mask):
    dataset = load_paths(write_pair(tmp_path, mask))
    assert dataset.labels == ("background", "class 1")
    assert read_first_mask(dataset) == BINARY.tolist()


def test_255_is_ignore_index_with_several_classes(tmp_path):
    dataset = load_paths(write_pair(tmp_path, BINARY * 255), mask_labels=("soil", "leaf", "lesion"))
    assert read_first_mask(dataset) == (BINARY * IGNORE_INDEX).tolist()


def test_label_map_defines_labels_and_colors(tmp_path):
    write_text(
        tmp_path / "labelmap.txt", "# label:color_rgb\nsoil:0,0,0::\nleaf:0,255,0::\nlesion:200,9,9::\n"
    )
    dataset = load_paths(write_pair(tmp_path, COLORS[INDICES]))
    assert dataset.labels == ("soil", "leaf", "lesion")
    assert read_first_mask(dataset) == INDICES.tolist()


def test_dataset_directory_named_masks_is_loaded(tmp_path):
    dataset = load_paths(write_pair(tmp_path / "masks", INDICES))
    assert [record.path for record in dataset.records] == [tmp_path / "masks/images/a.jpg"]
    assert read_first_mask(dataset) == INDICES.tolist()


def test_mask_of_raw_size_is_oriented_with_image(tmp_path):
    dataset = load_paths(write_pair(tmp_path, INDICES, ROTATED_90))
    assert read_first_mask(dataset) == np.rot90(INDICES, -1).tolist()


def test_mask_with_ambiguous_orientation_is_unchanged_with_warning(tmp_path):
    dataset = load_paths(write_pair(tmp_path, INDICES, ROTATED_180))
    assert read_first_mask(dataset) == INDICES.tolist()
    assert "EXIF" in dataset.warnings[0]
    assert "a.jpg" in dataset.warnings[0]


def test_mask_with_ambiguous_orientation_follows_other_masks(tmp_path):
    write_pair(tmp_path, INDICES, ROTATED_180)
    write_pair(tmp_path, INDICES, ROTATED_90, stem="b")
    assert read_first_mask(load_paths(tmp_path)) == np.rot90(INDICES, 2).tolist()


def test_roboflow_masks_are_paired_by_suffix(tmp_path):
    write_random_image(tmp_path / "valid/a.jpg", SIZE_WH)
    mask_path = save_image(tmp_path / "valid/a_mask.png", BINARY)
    write_text(tmp_path / "valid/_classes.csv", "Pixel Value, Class\n0, background\n1, leaf\n")
    dataset = load_paths(tmp_path)
    assert dataset.labels == ("background", "leaf")
    assert [record.mask_path for record in dataset.records] == [mask_path]


@pytest.mark.parametrize(
    ("mask", "mask_labels", "expected_detail"),
    [
        (COLORS[INDICES], (), r"\(0, 255, 0\).*labelmap\.txt"),
        (np.dstack([0 * BINARY, 255 * BINARY]), (), "transparency"),
        (INDICES * 100, (), "value 100"),
        (INDICES, ("leaf", "lesion"), "value 2.*--mask-labels"),
        (INDICES[:, :2], (), "2 × 2 px.*3 × 2 px"),
    ],
)
def test_ambiguous_mask_is_rejected(tmp_path, mask, mask_labels, expected_detail):
    write_pair(tmp_path, mask)
    with pytest.raises(TrapdError, match=rf"a\.png.*{expected_detail}"):
        read_first_mask(load_paths(tmp_path, mask_labels=mask_labels))


@pytest.mark.parametrize(
    ("mask_labels", "expected_kind", "expected_split"),
    [((), "boxes", "train"), (("soil", "leaf"), "masks", "val")],
)
def test_mask_labels_select_task_of_voc_dataset(tmp_path, mask_labels, expected_kind, expected_split):
    write_random_image(tmp_path / "JPEGImages/a.jpg")
    write_voc(tmp_path / "Annotations/a")
    for directory in ("SegmentationClass", "SegmentationObject"):
        save_image(tmp_path / directory / "a.png", np.zeros((60, 80)))
    write_text(tmp_path / "ImageSets/Main/train.txt", "a")
    write_text(tmp_path / "ImageSets/Segmentation/val.txt", "a")
    dataset = load_paths(tmp_path, mask_labels=mask_labels)
    assert dataset.kind == expected_kind
    assert [record.split for record in dataset.records] == [expected_split]
