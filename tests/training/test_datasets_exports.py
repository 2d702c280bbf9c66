"""The exports of CVAT, Label Studio, CreateML and VIA, and what all formats have in common."""

import random
import re
from contextlib import suppress

import pytest

from support.dataset_writers import (
    BOX,
    BOXES,
    get_labeled_boxes,
    load_paths,
    write_coco,
    write_labelme,
    write_random_image,
    write_text,
    write_voc,
    write_yolo,
)
from support.export_writers import (
    EXPORT_WRITERS,
    create_annotation,
    create_region,
    write_cvat,
    write_json,
    write_label_studio,
)
from trapd.errors import TrapdError

IMAGE_NAMES = ("a.jpg", "稻田 1.JPG", "c.png")
LABELS = ("brown", "褐飞虱（长翅）", 'a & "b", c', "7")
TEXT_FORMATS = [name for name in EXPORT_WRITERS if name != "workbook"]
CVAT_BOX = 'xtl="10" ytl="20" xbr="30" ybr="50"'
REGION = create_region("brown", BOX)
ORIGINAL_SIZE = {"original_width": 80, "original_height": 60}


@pytest.fixture
def directory(tmp_path):
    for name in IMAGE_NAMES:
        write_random_image(tmp_path / name)
    return tmp_path


def load_boxes_by_name(path):
    return {record.path.name: get_labeled_boxes(record) for record in load_paths(path).records}


def generate_boxes(generator, min_count):
    boxes = []
    for _ in range(generator.randint(min_count, 3)):
        left, right = sorted(generator.sample(range(12, 4 * 80), 2))
        top, bottom = sorted(generator.sample(range(12, 4 * 60), 2))
        boxes.append((generator.choice(LABELS), (left / 4, top / 4, right / 4, bottom / 4)))
    return boxes


def generate_dataset(generator):
    """Return the boxes by image name. The second image always has one."""
    return {name: generate_boxes(generator, min_count=index % 2) for index, name in enumerate(IMAGE_NAMES)}


@pytest.mark.parametrize("format_name", EXPORT_WRITERS)
def test_random_dataset_round_trips(directory, format_name):
    generator = random.Random(format_name)
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "gbk", "gb18030"):
        expected = generate_dataset(generator)
        path = EXPORT_WRITERS[format_name](directory, expected)
        if format_name in TEXT_FORMATS:
            path.write_bytes(path.read_text("utf-8").encode(encoding))
        dataset = load_paths(directory)
        assert dataset.kind == "boxes"
        assert {record.path.name: get_labeled_boxes(record) for record in dataset.records} == expected
        assert dataset.warnings == ()


@pytest.mark.parametrize("format_name", TEXT_FORMATS)
def test_invalid_number_gives_error_or_unchanged_boxes(directory, format_name):
    generator = random.Random(format_name)
    expected = generate_dataset(generator)
    path = EXPORT_WRITERS[format_name](directory, expected)
    text = path.read_text("utf-8")
    numbers = list(re.finditer(r"\d+\.\d+", text))
    error_count = 0
    for replacement in 2 * ("", "x", "NaN", "null", "1e999", "-Infinity", "[]", "1.2.3"):
        number = generator.choice(numbers)
        write_text(path, text[: number.start()] + replacement + text[number.end() :])
        try:
            boxes_by_name = load_boxes_by_name(directory)
        except TrapdError as error:
            error_count += path.name in str(error)
        else:
            assert boxes_by_name == expected
    assert error_count >= 4


@pytest.mark.parametrize("format_name", EXPORT_WRITERS)
@pytest.mark.parametrize("mutation_count", [10, pytest.param(400, marks=pytest.mark.long)])
def test_corrupt_file_gives_error_or_boxes(directory, format_name, mutation_count):
    generator = random.Random(format_name)
    path = EXPORT_WRITERS[format_name](directory, generate_dataset(generator))
    content = path.read_bytes()
    tokens = list(re.finditer(rb'[\w.]+|"[^"]*"|\[[^][]*]|\{[^{}]*}|\W', content))
    for _ in range(mutation_count):
        token = generator.choice(tokens)
        replacement = generator.choice(
            [b"", b"0", b"-1e308", b"null", b"[]", b"{}", b'""', b",", b"\xff", b"\n"]
        )
        suffix = content[token.end() :] if generator.random() < 0.9 else b""
        path.write_bytes(content[: token.start()] + replacement + suffix)
        with suppress(TrapdError):
            assert load_paths(directory).kind == "boxes"


@pytest.mark.parametrize("write_annotation", [write_voc, write_coco, write_yolo, write_labelme])
@pytest.mark.parametrize("encoding", ["gbk", "utf-16"])
def test_chinese_encoding_is_read_in_every_text_file(tmp_path, write_annotation, encoding):
    boxes = [("褐飞虱", BOX)]
    image_path = write_random_image(tmp_path / "稻田.jpg")
    write_annotation(image_path, boxes)
    write_text(tmp_path / "data.yaml", "names: [褐飞虱]\nval: 名单.txt")
    write_text(tmp_path / "名单.txt", "./稻田.jpg")
    tags_path = write_text(tmp_path / "tags.csv", "文件名,站点\n稻田.jpg,东村")
    for path in set(tmp_path.iterdir()) - {image_path}:
        text = re.sub(r"\\u(\w{4})", lambda match: chr(int(match[1], 16)), path.read_text("utf-8"))
        declaration = '<?xml version="1.0" encoding="GB2312"?>' if path.suffix == ".xml" else ""
        path.write_text(declaration + text, encoding)
    (record,) = load_paths(tmp_path, tags_path=tags_path).records
    assert get_labeled_boxes(record) == boxes
    assert record.split == "val"
    assert record.tags["站点"] == "东村"


def test_yolo_yaml_lists_images_of_each_split(tmp_path):
    for name in ("a", "b", "c"):
        write_random_image(tmp_path / f"images/{name}.jpg")
        write_yolo(tmp_path / f"labels/{name}")
    write_text(tmp_path / "data.yaml", "names: [brown]\ntrain: [images/a.jpg, b.jpg]\nval: 'D:\\x\\c.jpg'")
    assert [record.split for record in load_paths(tmp_path).records] == ["train", "train", "val"]


@pytest.mark.parametrize(
    ("shapes", "expected_box"),
    [
        (
            f'<box label="brown" {CVAT_BOX} rotation="90"><attribute name="a">b</attribute></box>',
            (5, 25, 35, 45),
        ),
        ('<ellipse label="brown" cx="20" cy="35" rx="15" ry="10" rotation="270"/><tag label="rain"/>', BOX),
        ('<mask label="brown" rle="0, 600" left="10" top="20" width="20" height="30"/>', BOX),
        (
            '<polygon label="brown" points="10,20;15,20;12,30" group_id="1"/>'
            '<polygon label="brown" points="30,50;25,40;22,45" group_id="1"/>',
            BOX,
        ),
    ],
)
def test_cvat_shape_gives_bounding_box(directory, shapes, expected_box):
    write_text(directory / "export.xml", f'<annotations><image name="a.jpg">{shapes}</image></annotations>')
    assert load_boxes_by_name(directory) == {"a.jpg": [("brown", expected_box)]}


def test_cvat_project_subsets_select_images_and_splits(tmp_path):
    images = ""
    for subset in ("Train", "Validation", "default"):
        write_random_image(tmp_path / "images" / subset / "a.jpg")
        images += f'<image name="a.jpg" subset="{subset}"><box label="{subset}" {CVAT_BOX}/></image>'
    write_text(tmp_path / "annotations.xml", f"<annotations>{images}</annotations>")
    assert [(item.path.parent.name, *item.labels, item.split) for item in load_paths(tmp_path).records] == [
        ("Train", "Train", "train"),
        ("Validation", "Validation", "val"),
        ("default", "default", None),
    ]


def write_cvat_video(directory, outside_by_frame):
    for number in range(0, 10, 2):
        write_random_image(directory / f"images/frame_{number:06d}.PNG")
    shapes = "".join(
        f'<box frame="{number}" outside="{outside}" {CVAT_BOX}/>'
        for number, outside in outside_by_frame.items()
    )
    task = "<start_frame>0</start_frame><stop_frame>6</stop_frame><frame_filter>step=2</frame_filter>"
    track = f'<track id="0" label="brown">{shapes}</track>'
    write_text(directory / "a.xml", f"<annotations><meta><task>{task}</task></meta>{track}</annotations>")


def test_cvat_track_has_box_in_each_frame_until_outside(tmp_path):
    write_cvat_video(tmp_path, {0: 0, 2: 0, 4: 1})
    assert list(load_boxes_by_name(tmp_path).values()) == [BOXES, BOXES, [], []]


def test_cvat_track_with_only_keyframes_is_rejected(tmp_path):
    write_cvat_video(tmp_path, {0: 0, 6: 0})
    with pytest.raises(TrapdError, match=r"a\.xml.*frame 2\b"):
        load_paths(tmp_path)


@pytest.mark.parametrize(
    ("elements", "expected_detail"),
    [
        ('<image name="a.jpg"><points label="x" points="1,2"/></image>', "<points>"),
        ('<image name="a.jpg"><polygon label="x" points="1,2;3"/></image>', "'1,2;3'"),
        ('<image name="a.jpg"><tag label="x"/></image>', "ImageNet"),
        (f'<track label="x"><box frame="0" {CVAT_BOX}/></track>', "frame_000000"),
    ],
)
def test_cvat_file_without_usable_boxes_is_rejected(directory, elements, expected_detail):
    write_text(directory / "export.xml", f"<annotations>{elements}</annotations>")
    with pytest.raises(TrapdError, match=rf"export\.xml.*{expected_detail}"):
        load_paths(directory)


def write_task(directory, annotations, reference="a.jpg", **fields):
    write_json(
        directory / "tasks.json", [{"data": {"photo": reference}, "annotations": annotations, **fields}]
    )


@pytest.mark.parametrize(
    "region",
    [
        pytest.param(create_region("brown", (30, 20, 60, 40)) | {"rotation": 90}, id="rotated"),
        pytest.param({key: value for key, value in REGION.items() if key not in ORIGINAL_SIZE}, id="no_size"),
        pytest.param(REGION | {"original_width": 1, "original_height": 1}, id="image_not_loaded"),
        pytest.param(REGION | {"original_width": 800, "original_height": 600}, id="resized"),
        pytest.param(
            {"points": [[12.5, 100 / 3], [37.5, 50], [20, 250 / 3]], "polygonlabels": ["brown"]}, id="polygon"
        ),
        pytest.param(
            {"x": 25, "y": 175 / 3, "radiusX": 12.5, "radiusY": 25, "ellipselabels": ["brown"]}, id="ellipse"
        ),
    ],
)
def test_label_studio_region_gives_bounding_box(directory, region):
    write_task(directory, [create_annotation([region, {"choices": ["rain"]}])])
    assert load_boxes_by_name(directory) == {"a.jpg": BOXES}


def test_label_studio_rectangle_and_labels_controls_give_one_box(directory):
    geometry = {key: REGION[key] for key in ("x", "y", "width", "height")}
    results = [
        {"type": "rectangle", "value": geometry},
        {"type": "labels", "value": geometry | {"labels": ["brown"]}},
        {"type": "choices", "value": geometry | {"choices": ["female"]}},
        {"type": "relation", "from_id": "a", "to_id": "b"},
    ]
    write_task(directory, [{"result": results}])
    assert load_boxes_by_name(directory) == {"a.jpg": BOXES}


@pytest.mark.parametrize(
    ("expected_fields", "other_fields"),
    [
        ({}, {"was_cancelled": True}),
        ({"updated_at": "2027-07-02T10:00:00Z"}, {"updated_at": "2027-07-01T10:00:00Z"}),
        ({"ground_truth": True}, {"updated_at": "2027-07-01T10:00:00Z"}),
    ],
)
def test_label_studio_selects_ground_truth_or_latest_annotation(directory, expected_fields, other_fields):
    other = create_annotation([create_region("moth", BOX)], **other_fields)
    write_task(directory, [create_annotation([REGION], **expected_fields), other], predictions=[other])
    assert load_boxes_by_name(directory) == {"a.jpg": BOXES}


def test_label_studio_task_without_submission_is_not_background(directory):
    tasks = [
        {"data": {"image": "a.jpg"}, "annotations": [create_annotation([], was_cancelled=True)]},
        {"data": {"image": "c.png"}, "annotations": [], "predictions": [create_annotation([REGION])]},
    ]
    write_json(directory / "tasks.json", tasks)
    records = [{"img": "a.jpg", "annotation_id": None}, {"img": IMAGE_NAMES[1], "label": [REGION]}]
    write_json(directory / "min.json", records)
    assert load_boxes_by_name(directory) == {IMAGE_NAMES[1]: BOXES}


@pytest.mark.parametrize(
    "reference",
    [
        "/data/upload/12/20270701-%E7%A8%BB_1_2.jpg",
        "/data/upload/12/稻_1_2.jpg",
        "images/8f2c1a3b__稻_1_2.jpg",
        "http://localhost:8080/data/local-files/?d=traps%5Cjuly%5C%E7%A8%BB%201%20(2).jpg",
        "s3://bucket/july/稻 1 (2).jpg",
        "https://example.com/july/%E7%A8%BB%201%20%282%29.jpg?signature=a/b",
    ],
)
def test_label_studio_reference_finds_original_image(directory, reference):
    write_random_image(directory / "july/稻 1 (2).jpg")
    write_task(directory, [create_annotation([REGION])], reference)
    assert load_boxes_by_name(directory) == {"稻 1 (2).jpg": BOXES}


def test_date_prefix_of_missing_image_is_not_an_upload_prefix(directory):
    write_cvat(directory, {"20270701-a.jpg": BOXES, "c.png": BOXES})
    assert load_boxes_by_name(directory) == {"c.png": BOXES}


def test_yolo_file_with_upload_prefix_finds_original_image(tmp_path):
    write_random_image(tmp_path / "images/plate 1.jpg")
    write_yolo(tmp_path / "labels/8f2c1a3b-plate_1")
    assert load_boxes_by_name(tmp_path) == {"plate 1.jpg": BOXES}


@pytest.mark.parametrize(
    ("region", "expected_detail"),
    [
        ({"choices": ["brown"]}, "CSV"),
        ({"x": 5, "y": 5, "width": 0.5, "keypointlabels": ["brown"]}, r"a\.jpg"),
        (REGION | {"rectanglelabels": ["brown", "moth"]}, "brown, moth"),
    ],
)
def test_label_studio_result_without_one_labeled_box_is_rejected(directory, region, expected_detail):
    write_task(directory, [create_annotation([region])])
    with pytest.raises(TrapdError, match=rf"tasks\.json.*{expected_detail}"):
        load_paths(directory)


@pytest.mark.parametrize("write_export", [write_cvat, write_label_studio])
def test_export_of_exif_rotated_image_keeps_displayed_box(tmp_path, write_export):
    write_random_image(tmp_path / "a.jpg", orientation=6)
    write_export(tmp_path, {"a.jpg": BOXES}, (60, 80))
    assert load_boxes_by_name(tmp_path) == {"a.jpg": BOXES}


def test_createml_accepts_keys_of_apple_app(directory):
    annotation = {"label": "brown", "coordinates": {"x": 20, "y": 35, "width": 20, "height": 30}}
    write_json(directory / "annotations.json", [{"imagefilename": "a.jpg", "annotation": [annotation]}])
    assert load_boxes_by_name(directory) == {"a.jpg": BOXES}


def test_via_project_reads_shapes_and_selected_attribute(directory):
    shapes = [
        {"name": "polygon", "all_points_x": [10, 30, 20], "all_points_y": [20, 30, 50]},
        {"name": "ellipse", "cx": 20, "cy": 35, "rx": 10, "ry": 15},
        {"name": "circle", "cx": 20, "cy": 35, "r": 5},
    ]
    attributes = {"insect": {"brown": True}, "sex": "female"}
    regions = {
        index: {"shape_attributes": item, "region_attributes": attributes}
        for index, item in enumerate(shapes)
    }
    write_json(
        directory / "via.json", {"_via_img_metadata": {"a": {"filename": "a.jpg", "regions": regions}}}
    )
    with pytest.raises(TrapdError, match="--column: insect, sex"):
        load_paths(directory)
    (record,) = load_paths(directory, label_columns=["insect"]).records
    assert get_labeled_boxes(record) == [*BOXES * 2, ("brown", (15, 30, 25, 40))]
