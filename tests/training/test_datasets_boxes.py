import json
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image

from support.dataset_writers import (
    BOX,
    BOXES,
    get_labeled_boxes,
    load_paths,
    save_image,
    write_coco,
    write_coco_file,
    write_labelme,
    write_random_image,
    write_text,
    write_voc,
    write_yolo,
)
from trapd.errors import TrapdError
from trapd.vision.image_io import read_image
from trapd_training.datasets.exif import read_header
from trapd_training.datasets.schema import DatasetSpec

WRITERS = [write_voc, write_coco, write_yolo, write_labelme]
SIZE_DECLARING_WRITERS = [write_voc, write_coco, write_labelme]
# The EXIF orientation that rotates an image by 90 degrees.
ROTATED = 6


def load_boxes(*paths, **options):
    return [get_labeled_boxes(record) for record in load_paths(*paths, **options).records]


def get_image_names(dataset):
    return [record.path.name for record in dataset.records]


@st.composite
def generate_box(draw):
    """Draw a box on a quarter-pixel grid, within an image of the default size."""
    left, right = sorted(draw(st.sets(st.integers(5, 4 * 80), min_size=2, max_size=2)))
    top, bottom = sorted(draw(st.sets(st.integers(5, 4 * 60), min_size=2, max_size=2)))
    return left / 4, top / 4, right / 4, bottom / 4


@settings(max_examples=20)
@given(st.lists(st.tuples(st.sampled_from(["brown", "褐飞虱", "a & b", "7"]), generate_box()), max_size=5))
def test_boxes_round_trip_through_every_format(tmp_path_factory, boxes):
    for write_annotation in WRITERS:
        directory = tmp_path_factory.mktemp("set")
        write_annotation(write_random_image(directory / "稻田 1.JPG"), boxes)
        dataset = load_paths(directory)
        assert [get_labeled_boxes(record) for record in dataset.records] == [boxes]
        assert dataset.labels == tuple(sorted({label for label, _ in boxes}))
        assert dataset.warnings == ()


@pytest.mark.parametrize("write_annotation", WRITERS)
@pytest.mark.parametrize(
    ("written", "expected"),
    [
        pytest.param([("brown\t", BOX)], BOXES, id="whitespace"),
        pytest.param([("brown", (30, 50, 10, 20))], BOXES, id="inverted"),
        pytest.param([("brown", (-5, 20, 90, 70))], [("brown", (0, 20, 80, 60))], id="clipped"),
        pytest.param([*BOXES, ("brown", (90, 5, 95, 9)), ("brown", (5, 5, 5, 9))], BOXES, id="no_area"),
        pytest.param([*BOXES * 2, ("Brown", BOX)], BOXES * 3, id="case"),
    ],
)
def test_loader_repairs_boxes_and_labels(tmp_path, write_annotation, written, expected):
    write_annotation(write_random_image(tmp_path / "a.jpg"), written)
    assert load_boxes(tmp_path) == [expected]


@pytest.mark.parametrize("write_annotation", SIZE_DECLARING_WRITERS)
@pytest.mark.parametrize(("declared_wh", "expected_box"), [((0, 0), BOX), ((160, 120), (5, 10, 15, 25))])
def test_declared_size_scales_boxes_unless_zero(tmp_path, write_annotation, declared_wh, expected_box):
    write_annotation(write_random_image(tmp_path / "a.jpg"), BOXES, declared_wh)
    assert load_boxes(tmp_path) == [[("brown", expected_box)]]


@pytest.mark.parametrize("declared_wh", [(60, 80), (100, 60)])
def test_declared_size_with_other_aspect_ratio_is_rejected(tmp_path, declared_wh):
    write_voc(write_random_image(tmp_path / "a.jpg"), BOXES, declared_wh)
    with pytest.raises(TrapdError, match=rf"a\.xml.*{declared_wh[0]} × {declared_wh[1]}.*a\.jpg.*80 × 60"):
        load_paths(tmp_path)


def test_normalized_coordinates_in_pixel_format_are_rejected(tmp_path):
    write_voc(write_random_image(tmp_path / "a.jpg"), [("brown", (0.1, 0.2, 0.5, 0.75))])
    with pytest.raises(TrapdError, match=r"a\.xml.*a\.jpg.*0\.75"):
        load_paths(tmp_path)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_box_in_raw_coordinates_is_oriented_with_image(tmp_path, orientation, suffix):
    raw_image = np.zeros((60, 80, 3))
    raw_image[20:50, 10:30] = 255
    write_voc(save_image(tmp_path / f"a{suffix}", raw_image, orientation))
    write_voc(write_random_image(tmp_path / "b.jpg", orientation=ROTATED))
    record = load_paths(tmp_path).records[0]
    oriented_image = read_image(record.path)[..., 0]
    rows, columns = np.nonzero(oriented_image > 128)
    assert record.size_wh == oriented_image.shape[::-1]
    assert get_labeled_boxes(record) == [
        ("brown", (columns.min(), rows.min(), columns.max() + 1, rows.max() + 1))
    ]


@pytest.mark.parametrize("write_annotation", WRITERS)
def test_box_in_oriented_coordinates_is_unchanged(tmp_path, write_annotation):
    write_annotation(write_random_image(tmp_path / "a.jpg", orientation=ROTATED), BOXES, (60, 80))
    assert load_boxes(tmp_path) == [BOXES]


@pytest.mark.parametrize("declared_wh", [(0, 0), (80, 60)])
def test_box_that_fits_only_oriented_image_is_unchanged(tmp_path, declared_wh):
    boxes = [("brown", (5, 70, 15, 78))]
    write_voc(write_random_image(tmp_path / "a.jpg", orientation=ROTATED), boxes, declared_wh)
    assert load_boxes(tmp_path) == [boxes]


def test_one_box_outside_declared_size_marks_whole_set_as_oriented(tmp_path):
    outside_boxes = [("brown", (5, 70, 15, 78))]
    ambiguous_boxes = [("brown", (5, 10, 15, 18))]
    write_voc(write_random_image(tmp_path / "a.jpg", orientation=ROTATED), outside_boxes)
    write_voc(write_random_image(tmp_path / "b.jpg", orientation=ROTATED), ambiguous_boxes)
    assert load_boxes(tmp_path) == [outside_boxes, ambiguous_boxes]


@pytest.mark.parametrize(
    ("database", "box"), [("The VOC2007 Database", (11, 21, 30, 50)), ("roboflow.ai", (11, 21, 31, 51))]
)
def test_voc_one_based_coordinates_become_zero_based(tmp_path, database, box):
    write_voc(write_random_image(tmp_path / "a.jpg"), [("brown", box)], database=database)
    assert load_boxes(tmp_path) == [BOXES]


def test_voc_filename_does_not_override_stem(tmp_path):
    write_voc(write_random_image(tmp_path / "a.jpg"), filename="b.jpg")
    unlabeled_path = write_random_image(tmp_path / "b.jpg")
    dataset = load_paths(tmp_path)
    assert get_image_names(dataset) == ["a.jpg"]
    (warning,) = dataset.warnings
    assert str(unlabeled_path) in warning
    assert "--others" in warning


def test_voc_filename_selects_among_images_with_same_stem(tmp_path):
    write_random_image(tmp_path / "a.png")
    write_voc(write_random_image(tmp_path / "a.jpg"), filename="C:\\x\\a.png")
    assert get_image_names(load_paths(tmp_path)) == ["a.png"]


def test_ambiguous_stem_is_rejected(tmp_path):
    write_random_image(tmp_path / "a.png")
    write_voc(write_random_image(tmp_path / "a.jpg"))
    with pytest.raises(TrapdError, match=r"a\.xml.*a\.jpg, .*a\.png"):
        load_paths(tmp_path)


def test_voc_filename_matches_only_image_without_own_annotation(tmp_path):
    write_voc(write_random_image(tmp_path / "a.jpg"), [])
    write_random_image(tmp_path / "b.jpg")
    write_voc(tmp_path / "deleted", filename="a.jpg")
    write_voc(tmp_path / "renamed", filename="b.jpg")
    assert load_boxes(tmp_path) == [[], BOXES]


def test_yolo_image_without_file_is_background_only_in_labeled_directory(tmp_path):
    write_yolo(write_random_image(tmp_path / "train/a.jpg"))
    write_random_image(tmp_path / "train/b.jpg")
    write_random_image(tmp_path / "test/c.jpg")
    dataset = load_paths(tmp_path)
    assert [get_labeled_boxes(record) for record in dataset.records] == [BOXES, []]
    assert "b.jpg" in dataset.warnings[0]
    assert "c.jpg" in dataset.warnings[1]


def test_yolo_class_ids_are_per_directory(tmp_path):
    for label in ("moth", "brown"):
        write_yolo(write_random_image(tmp_path / label / "a.jpg"), [(label, BOX)])
    assert [record.labels for record in load_paths(tmp_path).records] == [("brown",), ("moth",)]


@pytest.mark.parametrize(
    "line",
    [
        pytest.param("0 0.25 0.5 0.5 0.25 0.75 0.75", id="polygon"),
        pytest.param("0 0.5 0.5 0.5 0.5 0.9", id="confidence"),
    ],
)
def test_yolo_line_gives_bounding_box(tmp_path, line):
    write_text(write_random_image(tmp_path / "a.jpg").with_suffix(".txt"), f"{line}\n")
    assert load_boxes(tmp_path) == [[("class 0", (20, 15, 60, 45))]]


def test_labelme_circles_and_grouped_polygons_give_bounding_boxes(tmp_path):
    shapes = [
        {"label": "a", "shape_type": "circle", "points": [[20, 20], [23, 24]]},
        {"label": "b", "shape_type": "polygon", "points": [[1, 2], [9, 4], [5, 8]], "group_id": 0},
        {"label": "b", "shape_type": "polygon", "points": [[11, 2], [19, 4], [15, 9]], "group_id": 0},
    ]
    write_labelme(write_random_image(tmp_path / "a.jpg"), [], shapes=shapes)
    assert load_boxes(tmp_path) == [[("a", (15, 15, 25, 25)), ("b", (1, 2, 19, 9))]]


def test_loader_combines_formats_in_one_directory(tmp_path):
    write_labelme(write_random_image(tmp_path / "a.jpg"))
    write_yolo(write_random_image(tmp_path / "b.jpg"), BOXES * 2)
    assert load_boxes(tmp_path) == [BOXES, BOXES * 2]


def test_coco_image_with_crowd_is_skipped_with_warning(tmp_path):
    boxes_by_name = {write_random_image(tmp_path / name).name: BOXES for name in ("a.jpg", "b.jpg")}
    crowd = {"image_id": "1", "category_id": 1, "bbox": [1, 1, 9, 9], "iscrowd": 1}
    write_coco_file(tmp_path / "coco.json", boxes_by_name, annotations=[crowd])
    dataset = load_paths(tmp_path)
    assert get_image_names(dataset) == ["a.jpg"]
    assert "iscrowd" in dataset.warnings[0]
    assert "b.jpg" in dataset.warnings[0]


@pytest.mark.parametrize(
    ("info", "expected_px"), [({"unlabelled_below_px": 25}, 25), ("a string", 0), (None, 0)]
)
def test_coco_info_sets_unlabeled_below_px(tmp_path, info, expected_px):
    write_random_image(tmp_path / "a.jpg")
    write_coco_file(tmp_path / "coco.json", {"a.jpg": BOXES}, info=info)
    assert load_paths(tmp_path).records[0].unlabeled_below_px == expected_px


def test_identical_annotations_in_several_formats_are_merged(tmp_path):
    for write_annotation in WRITERS:
        write_annotation(write_random_image(tmp_path / "a.jpg"))
    assert load_boxes(tmp_path) == [BOXES]


def test_conflicting_annotations_are_rejected_unless_one_file_is_selected(tmp_path):
    write_coco(write_random_image(tmp_path / "a.jpg"))
    write_voc(tmp_path / "a.jpg", [("brown", (15, 20, 30, 50))])
    with pytest.raises(TrapdError, match=r"a\.jpg.*a\.xml.*coco\.json"):
        load_paths(tmp_path)
    assert load_boxes(tmp_path / "coco.json") == [BOXES]


@pytest.mark.parametrize(
    ("name", "text", "expected_detail"),
    [
        ("a.xml", "<annotation>", "XML"),
        ("a.xml", "<annotation><object><name>x</name></object></annotation>", "<bndbox>"),
        ("a.xml", "<annotation><object><bndbox><xmin>1,5</xmin></bndbox></object></annotation>", "'1,5'"),
        ("a.json", "{", "JSON"),
        ("a.json", '{"shapes": [{"label": "x", "shape_type": "point", "points": [[1, 2]]}]}', "'point'"),
        ("a.json", '{"images": [{"id": 1}], "annotations": []}', "images.0.file_name"),
        ("a.json", '{"images": [], "annotations": [{"image_id": 4, "category_id": 1}]}', "image_id 4"),
        ("a.txt", "\n0 40 30 10 10", "line 2.*'0 40 30 10 10'"),
        ("a.txt", "0 0.5 nan 0.1 0.1", "line 1"),
        ("a.txt", "1 0.5 0.5 0.1 0.1", "line 1.*class 1"),
    ],
)
def test_invalid_file_error_names_file_and_value(tmp_path, name, text, expected_detail):
    write_random_image(tmp_path / "a.jpg")
    write_text(tmp_path / "classes.txt", "brown")
    write_text(tmp_path / name, text)
    with pytest.raises(TrapdError, match=f"{name}.*{expected_detail}"):
        load_paths(tmp_path)


class Layout(NamedTuple):
    """Templates that are formatted with a split's name and index."""

    image_path: str
    annotation_path: str
    metadata_path: str
    metadata_text: str


LAYOUTS = {
    "voc": Layout(
        "JPEGImages/{split}1.jpg", "Annotations/{split}1", "ImageSets/Main/{split}.txt", "{split}1\r\n"
    ),
    "ultralytics": Layout("images/{split}/1.jpg", "labels/{split}/1", "data.yaml", "names: {{0: brown}}"),
    "roboflow": Layout(
        "{split}/images/1.jpg", "{split}/labels/1", "data.yaml", "val: ../val/images\nnames: [brown]"
    ),
    "darknet": Layout("obj/{split}1.jpg", "obj/{split}1", "{split}.txt", "data/obj/{split}1.jpg"),
    "yaml": Layout("{index}/1.jpg", "{index}/1", "data.yaml", "train: D:\\x\\0\nval: [/x/1]\nnames: [brown]"),
    "coco": Layout("{split}2017/1.jpg", "annotations/instances_{split}2017.json", "README.txt", "Hello"),
}


def write_split(root, layout_name, split, index, boxes):
    layout = Layout(*(template.format(split=split, index=index) for template in LAYOUTS[layout_name]))
    write_random_image(root / layout.image_path)
    if layout_name == "coco":
        write_coco_file(root / layout.annotation_path, {"1.jpg": boxes})
    elif layout_name == "voc":
        write_voc(root / layout.annotation_path, boxes)
    else:
        write_yolo(root / layout.annotation_path, boxes)
    write_text(root / layout.metadata_path, layout.metadata_text)
    return layout


@pytest.mark.parametrize("layout_name", LAYOUTS)
def test_standard_layout_defines_splits(tmp_path, layout_name):
    root = tmp_path / "traps"
    write_split(root, layout_name, "train", 0, BOXES)
    write_split(root, layout_name, "val", 1, BOXES * 2)
    write_text(root / "__MACOSX/1.xml", "\0")
    write_text(root / "._1.json", "\0")
    dataset = load_paths(root)
    assert [record.split for record in dataset.records] == ["train", "val"]
    assert [record.tags["set"] for record in dataset.records] == ["traps", "traps"]
    assert [get_labeled_boxes(record) for record in dataset.records] == [BOXES, BOXES * 2]
    assert dataset.warnings == ()


@pytest.mark.parametrize("layout_name", LAYOUTS)
def test_annotation_directory_of_standard_layout_finds_its_images(tmp_path, layout_name):
    root = tmp_path / "traps"
    write_split(root, layout_name, "train", 0, BOXES)
    layout = write_split(root, layout_name, "val", 1, BOXES * 2)
    record = load_paths((root / layout.annotation_path).parent).records[-1]
    assert record.path == root / layout.image_path
    assert get_labeled_boxes(record) == BOXES * 2


def test_missing_image_does_not_match_same_name_in_other_directory(tmp_path):
    for night in ("monday", "tuesday"):
        write_coco_file(tmp_path / night / "coco.json", {"1.jpg": BOXES, "2.jpg": [(night, BOX)]})
        write_random_image(tmp_path / night / "1.jpg")
    write_random_image(tmp_path / "monday/2.jpg")
    dataset = load_paths(tmp_path)
    assert dataset.labels == ("brown", "monday")
    assert f"2.jpg in {tmp_path / 'tuesday/coco.json'}" in dataset.warnings[0]


def test_stray_image_beside_annotations_does_not_hide_image_directory(tmp_path):
    write_random_image(tmp_path / "preview.png")
    write_random_image(tmp_path / "shots/a.jpg")
    write_voc(tmp_path / "Annotations/a.xml")
    assert load_boxes(tmp_path) == [BOXES]


@pytest.fixture
def overlapping_paths(tmp_path):
    for name, boxes in (("plates/val", BOXES), ("bycatch", [])):
        write_random_image(tmp_path / name / "a.jpg")
        write_coco_file(tmp_path / name / "coco.json", {"a.jpg": boxes}, info={"px_per_mm": 12})
    return tmp_path / "plates/val", tmp_path / "bycatch", tmp_path / "plates"


def test_several_paths_keep_splits_scales_and_tags(tmp_path, overlapping_paths):
    tags_path = write_text(tmp_path / "tags.csv", "file,night\nplates\\val\\a.jpg,3\n")
    records = load_paths(*overlapping_paths, tags_path=tags_path).records
    assert [(record.split, record.px_per_mm, record.tags) for record in records] == [
        (None, 12, {"set": "bycatch", "folder": "bycatch", "night": ""}),
        ("val", 12, {"set": "plates", "folder": "val", "night": "3"}),
    ]


def test_px_per_mm_overrides_scales_if_all_images_declare_one(overlapping_paths):
    assert [record.px_per_mm for record in load_paths(*overlapping_paths, px_per_mm=5).records] == [5, 5]


def test_px_per_mm_applies_only_to_images_without_scale(tmp_path):
    write_random_image(tmp_path / "lab/a.jpg")
    write_coco_file(tmp_path / "lab/coco.json", {"a.jpg": BOXES}, info={"px_per_mm": 42})
    write_voc(write_random_image(tmp_path / "site/b.jpg"))
    dataset = load_paths(tmp_path / "lab", tmp_path / "site", px_per_mm=12)
    assert [record.px_per_mm for record in dataset.records] == [42, 12]


@pytest.mark.parametrize("reference", ["train/1.jpg", "monday/2.jpg"])
def test_tags_of_missing_image_do_not_match_same_name(tmp_path, reference):
    for name in ("val/monday/1.jpg", "val/tuesday/2.jpg"):
        write_voc(write_random_image(tmp_path / "traps" / name))
    tags_path = write_text(tmp_path / "tags.csv", f"file,trap\n{reference},east")
    with pytest.raises(TrapdError, match=r"tags\.csv"):
        load_paths(tmp_path / "traps", tags_path=tags_path)


@pytest.mark.parametrize("directory", ["midges", "plates/midges"])
def test_negative_directory_needs_no_annotations(tmp_path, directory):
    write_voc(write_random_image(tmp_path / "plates/a.jpg"))
    write_random_image(tmp_path / directory / "b.jpg")
    dataset = load_paths(tmp_path / "plates", negative_directories=[tmp_path / directory])
    assert {record.path.name: get_labeled_boxes(record) for record in dataset.records} == {
        "a.jpg": BOXES,
        "b.jpg": [],
    }
    assert dataset.warnings == ()


def test_negative_directory_with_boxed_image_is_rejected(tmp_path):
    write_voc(write_random_image(tmp_path / "plates/a.jpg"))
    with pytest.raises(TrapdError, match=r"a\.jpg.*a\.xml"):
        load_paths(tmp_path / "plates", negative_directories=[tmp_path / "plates"])


def test_unreviewed_insects_of_station_export_are_inpainted(tmp_path):
    expected_image = np.full((60, 80, 3), 200)
    expected_image[20:50, 10:30] = 0
    exported_image = expected_image.copy()
    exported_image[10:30, 50:70] = 0
    save_image(tmp_path / "a.png", exported_image)
    images = [{"id": 0, "file_name": "a.png", "px_per_mm": 9, "night": "2027-07-01"}]
    boxes = [*BOXES, ("unreviewed_insect", (50, 10, 70, 30))]
    write_coco_file(tmp_path / "a.json", {"a.png": boxes}, images=images)
    (record,) = load_paths(tmp_path).records
    assert get_labeled_boxes(record) == BOXES
    assert record.px_per_mm == 9
    assert record.tags["night"] == "2027-07-01"
    assert np.abs(record.load_labeled_image().image - expected_image).max() < 10


def test_spec_paths_are_independent_of_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    serialized = DatasetSpec(paths=["traps"]).model_dump_json()
    monkeypatch.undo()
    assert DatasetSpec.model_validate_json(serialized).paths == (tmp_path / "traps",)


def test_spec_round_trips_run_json_keys(tmp_path):
    stored = {
        "paths": [str(tmp_path / "plates")],
        "others": [str(tmp_path / "bycatch")],
        "renames": {"bph": "brown"},
        "px_per_mm": 10.0,
        "columns": ["disease"],
        "mask_labels": ["soil", "leaf"],
        "tags": str(tmp_path / "tags.csv"),
        "group_by": "night",
        "val_share": 0.4,
        "seed": 3,
    }
    assert json.loads(DatasetSpec.model_validate(stored).model_dump_json()) == stored


def test_header_applies_png_exif_after_pixel_data(tmp_path):
    path = write_random_image(tmp_path / "late.png", orientation=ROTATED)
    content = path.read_bytes()
    # A chunk's type follows its 4-byte length, and the final IEND chunk has 12 bytes.
    exif_start = content.index(b"eXIf") - 4
    exif_end = content.index(b"IDAT") - 4
    path.write_bytes(
        content[:exif_start] + content[exif_end:-12] + content[exif_start:exif_end] + content[-12:]
    )
    assert read_header(path).oriented_wh == read_image(path).shape[1::-1]


def test_header_ignores_xmp_orientation(tmp_path):
    path = tmp_path / "xmp.jpg"
    exif = Image.Exif()
    exif[ExifTags.Base.Make] = "maker"
    Image.new("RGB", (80, 60)).save(path, exif=exif, xmp=b'<a tiff:Orientation="6"/>')
    assert read_header(path).oriented_wh == read_image(path).shape[1::-1] == (80, 60)
