import pytest
from openpyxl import Workbook

from support.dataset_writers import load_paths, write_random_image, write_text, write_voc
from trapd.errors import TrapdError

LEAF_LABELS = {"1.jpg": "rust", "叶.PNG": "miner"}


@pytest.fixture
def leaf_directory(tmp_path):
    for name in LEAF_LABELS:
        write_random_image(tmp_path / name)
    return tmp_path


def load_labels(directory):
    return [(record.path.name, *record.labels) for record in load_paths(directory).records]


@pytest.mark.parametrize(
    "directory", ["{label}", "pests/train/{label}", "{label}/val", "images/{label}/night 1"]
)
def test_class_is_directory_name(tmp_path, directory):
    for label in ("moth", "褐飞虱"):
        write_random_image(tmp_path / directory.format(label=label) / "1.JPEG")
    write_random_image(tmp_path / ".thumbnails/1.jpg")
    assert load_labels(tmp_path) == [("1.JPEG", "moth"), ("1.JPEG", "褐飞虱")]


@pytest.mark.parametrize(
    "text",
    [
        "file,disease\n1.jpg,rust\n叶.PNG,miner\n",
        "\ufeffsep=;\r\nLeaves, 2026\r\n\r\nfile;disease;\r\n1.jpg;rust\t;\r\n;;\r\n叶.png; miner;\r\n",
        "Label\tnight\tphoto\nrust\t1\tC:\\leaves\\1.jpg\nminer\t2\t./叶.PNG\nrust\t1\t1.jpg",
        "id,class\n1,rust\n叶,miner\n",
        ",file,disease\n0,1.jpg,rust\n1,叶.PNG,miner\n",
    ],
)
def test_csv_dialects_give_same_labels(leaf_directory, text):
    write_text(leaf_directory / "labels.csv", text)
    assert load_labels(leaf_directory) == list(LEAF_LABELS.items())


def test_workbook_label_columns_are_joined_and_others_become_tags(leaf_directory):
    workbook = Workbook()
    workbook.active.append(["file", "disease", "severity", "farm", "split"])
    workbook.active.append(["1.jpg", "rust", 0, "east", "valid"])
    workbook.active.append(["叶.PNG", "miner", None, "west"])
    workbook.save(leaf_directory / "labels.xlsx")
    dataset = load_paths(leaf_directory, label_columns=("Disease", "severity"))
    (record,) = dataset.records
    assert dataset.attributes == ("disease", "severity")
    assert record.labels == ("rust / 0",)
    assert record.split == "val"
    assert record.tags["farm"] == "east"
    assert "叶.PNG" in dataset.warnings[0]


def test_workbook_cover_sheet_and_hidden_sheet_are_skipped(leaf_directory):
    workbook = Workbook()
    workbook.active.append(["Survey of 2026"])
    for label in ("miner", "rust"):
        sheet = workbook.create_sheet(label)
        sheet.append(["file", "disease"])
        sheet.append(["1.jpg", label])
    workbook["miner"].sheet_state = "hidden"
    workbook.save(leaf_directory / "labels.xlsx")
    assert load_labels(leaf_directory) == [("1.jpg", "rust")]


def test_roboflow_one_hot_columns_give_one_class(leaf_directory):
    write_text(leaf_directory / "_classes.csv", "filename, miner, rust\n1.jpg, 0, 1\n叶.PNG, 1, 0\n")
    assert load_labels(leaf_directory) == list(LEAF_LABELS.items())


@pytest.mark.parametrize(
    ("content", "expected_detail"),
    [
        pytest.param(b"file,disease,severity\n1.jpg,rust,1", "--column.*disease, severity", id="two_columns"),
        pytest.param(b"file,label\n1.jpg,\xff", "UTF-8", id="encoding"),
        pytest.param(b"1.jpg,rust", "'file,label'", id="no_header"),
        pytest.param(b"file,label\n1.jpg,rust\n1.jpg,miner", r"1\.jpg.*labels\.csv", id="conflict"),
        pytest.param(b"file,label\n1.jpg,rust, mild", "'mild'.* 3 .* 2", id="extra_cell"),
        pytest.param(b'file,label\n1.jpg,"rust\n2.jpg,miner', "CSV", id="unclosed_quote"),
        pytest.param(b"filename,class,xmin\n1.jpg,rust,3", r"labels\.csv.*VOC", id="box_table"),
        pytest.param(b"file,label\n9.jpg,rust", r"'9\.jpg'", id="missing_image"),
    ],
)
def test_ambiguous_table_is_rejected(leaf_directory, content, expected_detail):
    (leaf_directory / "labels.csv").write_bytes(content)
    with pytest.raises(TrapdError, match=expected_detail) as error:
        load_paths(leaf_directory)
    assert "labels.csv" in str(error.value)


def test_directory_without_labels_is_rejected(tmp_path):
    write_random_image(tmp_path / "moth/1.jpg")
    with pytest.raises(TrapdError, match=r"moth .*--others"):
        load_paths(tmp_path / "moth")


def test_datasets_of_different_kinds_are_rejected(tmp_path):
    write_random_image(tmp_path / "pests/moth/1.jpg")
    write_voc(write_random_image(tmp_path / "plates/1.jpg"))
    with pytest.raises(TrapdError, match=r"pests .*classes.*plates .*boxes"):
        load_paths(tmp_path / "pests", tmp_path / "plates")


@pytest.mark.parametrize("spelling", ["2.0", "\uff12", "2\u200b"])
def test_equivalent_numeric_labels_are_merged(leaf_directory, spelling):
    write_text(leaf_directory / "labels.csv", f"file,severity\n1.jpg,2\n叶.PNG,{spelling}")
    assert load_paths(leaf_directory).labels == ("2",)


@pytest.mark.parametrize("missing_value", ["#N/A", "#DIV/0!", "NA", "nan"])
def test_row_with_missing_value_is_skipped_with_warning(leaf_directory, missing_value):
    write_text(leaf_directory / "labels.csv", f"file,disease\n1.jpg,none\n叶.PNG,{missing_value}")
    dataset = load_paths(leaf_directory)
    assert dataset.labels == ("none",)
    assert "叶.PNG" in dataset.warnings[0]
