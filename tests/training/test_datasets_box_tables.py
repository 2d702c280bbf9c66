import pytest
from openpyxl import Workbook

from support.dataset_writers import (
    BOX,
    BOXES,
    get_labeled_boxes,
    load_paths,
    write_random_image,
    write_text,
    write_voc,
)
from trapd.errors import TrapdError

HEADER = "file,label,xmin,ymin,xmax,ymax\n"


@pytest.fixture
def table_path(tmp_path):
    for name in ("a.jpg", "b.jpg"):
        write_random_image(tmp_path / name)
    return tmp_path / "boxes.csv"


def load_table(path, text, **options):
    return load_paths(write_text(path, text).parent, **options)


@pytest.mark.parametrize(
    "text",
    [
        pytest.param("Survey,,,,,\n\n" + HEADER + "a.jpg,brown,10,20,30,50\nTotal,1\n", id="title_and_total"),
        pytest.param(HEADER + "a.jpg,brown,10,20,30,50\n" + HEADER, id="repeated_header"),
        pytest.param("file;label;xmin;ymin;xmax;ymax\na.jpg;brown;10,0;20,000;30;50", id="decimal_comma"),
        pytest.param(HEADER + ",,px,px,px,px\na.jpg,brown,10.000,20.000,30.000,50.000", id="units_row"),
        pytest.param("brown,10,20,20,30,a.jpg,80,60", id="makesense_without_header"),
        pytest.param("image_id,class,class_name,x1,y1,x2,y2\na,3,brown,10,20,30,50", id="name_over_id"),
        pytest.param(
            "file,xmin,ymin,xmax,ymax,confidence,class,name\na.jpg,10,20,30,50,0.9,3,brown", id="ultralytics"
        ),
        pytest.param("file\tlabel\txyxy\na.jpg\tbrown\t10,20,30,50", id="packed_cell_without_quotes"),
        pytest.param(
            "file,label,x1,y1,x2,y2,x3,y3,x4,y4\na.jpg,brown,20,20,30,35,20,50,10,35", id="quadrilateral"
        ),
        pytest.param(
            "file,label,left,top,width,height,angle\na.jpg,brown,10,20,20,30,0", id="corner_and_size"
        ),
        pytest.param("file,label,width,height,cx,cy,w,h\na.jpg,brown,160,120,40,70,40,60", id="resized"),
        pytest.param(
            "file,label,left (%),top (%),w (%),h (%)\na.jpg,brown,12.5,33.33333333,25,50", id="percent"
        ),
        pytest.param(
            "file,label,xmin_norm,ymin_norm,xmax_norm,ymax_norm,xmin,ymin,xmax,ymax\n"
            "a.jpg,brown,0.1,0.3,0.4,0.8,10,20,30,50",
            id="pixels_over_normalized",
        ),
        pytest.param(
            "文件名,虫名,左上横坐标,左上纵坐标,框宽,框高\na.jpg,brown,\uff11\uff10,20,20,30", id="full_width"
        ),
    ],
)
def test_table_spellings_give_same_box(table_path, text):
    assert [get_labeled_boxes(record) for record in load_table(table_path, text).records] == [BOXES]


@pytest.mark.parametrize("cells", ["无,,,,", ",,,,", "none,0,0,0,0", "NA,NA,NA,NA,NA"])
def test_row_without_box_marks_image_as_empty(table_path, cells):
    dataset = load_table(table_path, f"{HEADER}a.jpg,brown,10,20,30,50\nb.jpg,{cells}")
    assert [get_labeled_boxes(record) for record in dataset.records] == [BOXES, []]
    assert dataset.warnings == ()


@pytest.mark.parametrize("cells", ["1.010;20,125;1.030,0", "1,010;20.125;1,030.0", "1\xa0010;20,125;1 030,0"])
def test_thousands_separator_follows_decimal_mark_of_table(tmp_path, cells):
    write_random_image(tmp_path / "a.jpg", (1100, 60))
    (record,) = load_table(tmp_path / "a.csv", f"{HEADER.replace(',', ';')}a.jpg;brown;{cells};50").records
    assert get_labeled_boxes(record) == [("brown", (1010, 20.125, 1030, 50))]


def test_plain_x_and_y_in_pixels_are_top_left_corner_with_warning(table_path):
    dataset = load_table(table_path, "file,label,x,y,w,h\na.jpg,brown,10,20,20,30\nb.jpg,,,,,")
    assert get_labeled_boxes(dataset.records[0]) == BOXES
    (warning,) = dataset.warnings
    assert "x_center" in warning


@pytest.mark.parametrize(
    ("text", "expected_detail"),
    [
        ("file,label,x,y,w,h\na.jpg,brown,0.2,0.3,0.1,0.1", "x and y are ambiguous"),
        ("file,label,x,y,w,h\na.jpg,brown,70,30,20,10", r"x and y are ambiguous.*a\.jpg"),
        ('file,label,bbox\na.jpg,brown,"[10, 20, 30, 50]"', "'bbox' is ambiguous.*xywh"),
        ("file,label,x,y\na.jpg,brown,10,20", "--column.*x, y"),
        ("文件名,类别,中心点x坐标,中心点y坐标\na.jpg,brown,10,20", "中心点x坐标"),
        ("file,label,width,height,cx,cy\na.jpg,brown,80,60,20,35", r"width and height .*a\.jpg"),
        ("file,label,width,height,xmin,ymin,xmax\na.jpg,brown,80,60,1,2,9", "xmin, ymin, xmax"),
        ("file,label,links,oben,rechts,unten\na.jpg,brown,10,20,30,50", "--column.*links"),
        ("file,label\na.jpg,\"{'x': 10, 'y': 20, 'w': 5, 'h': 5}\"", "--column"),
        ("file,label,,,,\na.jpg,brown,10,20,30,50", "--column"),
        ("file,where\na.jpg,10 20 30 50", "--column.*where"),
        ("file,label,xmin,left,ymin,xmax,ymax\na.jpg,brown,1,2,3,9,9", "'xmin' and 'left'"),
        ("file,label,cx,cy,w,h,angle\na.jpg,brown,20,35,20,30,0.5", "row 2.*angle '0.5'"),
        ("file,label,cx,cy,w,h\na.jpg,brown,20,35,-20,30", "row 2.*w '-20'"),
        ("file,xmin,ymin,xmax,ymax\na.jpg,10,20,30,50", "--column"),
        ("a.jpg,30,20,10,10,brown", "row 1.*header"),
        ("a.jpg,0,10,20,30,50", "header"),
        (HEADER + "a.jpg,brown,10,20,30,50\nb.jpg,brown,0.1,0.2,0.3,0.5", "row 2.*normalized"),
        (HEADER + "a.jpg,brown,10,20,30,50\n,brown,1,2,9,9", "row 3"),
        (HEADER + 'a.jpg,brown,10,20,"1,030",50', "row 2: xmax is '1,030'"),
        (HEADER + "a.jpg,brown,10,20,1.030,50", "row 2: xmax is '1.030'.*thousands"),
        (HEADER + 'a.jpg,brown,10.5,"20,5",30.125,50', "'10.5' and '20,5'"),
        ("file,label,left (mm),top (mm),w (mm),h (mm)\na.jpg,brown,1,2,3,4", r"'left \(mm\)'"),
        (HEADER + "\na.jpg,brown,,,,", "row 3.*xmin ''"),
        (HEADER + "a.jpg,#N/A,10,20,30,50", "row 2.*'#N/A'"),
    ],
)
def test_ambiguous_box_table_is_rejected_with_cause(table_path, text, expected_detail):
    with pytest.raises(TrapdError, match=rf"boxes\.csv.*{expected_detail}"):
        load_table(table_path, text)


def test_column_option_selects_label_of_boxes_and_other_columns_become_tags(table_path):
    text = "file,id,insect,night,split,xmin,ymin,xmax,ymax\n" + "".join(
        f"a.jpg,{index},brown,3,valid,10,20,30,50\n" for index in range(2)
    )
    (record,) = load_table(table_path, text, label_columns=["Insect"]).records
    assert get_labeled_boxes(record) == BOXES * 2
    assert record.split == "val"
    assert record.tags.keys() == {"set", "folder", "night"}


def test_every_sheet_with_boxes_is_read_with_its_split(table_path):
    workbook = Workbook()
    workbook.active.append(["file", "label"])
    workbook.active.append(["a.jpg", "moth"])
    for title, name in (("train", "a.jpg"), ("val", "b.jpg")):
        sheet = workbook.create_sheet(title)
        sheet.append(HEADER.strip().split(","))
        sheet.append([name, "brown", *BOX])
    workbook.save(table_path.with_suffix(".xlsx"))
    records = load_paths(table_path.parent).records
    assert [(record.split, get_labeled_boxes(record)) for record in records] == [
        ("train", BOXES),
        ("val", BOXES),
    ]


def test_unreadable_table_is_fatal_only_if_labels_come_from_tables(table_path):
    write_voc(table_path.with_name("a.jpg"))
    write_text(table_path.with_name("notes.csv"), 'a,"b')
    assert "notes.csv" in load_paths(table_path.parent).warnings[0]
    with pytest.raises(TrapdError, match=r"notes\.csv"):
        load_table(table_path, HEADER + "b.jpg,brown,10,20,30,50")


@pytest.mark.parametrize(
    ("text", "label_columns"),
    [("file,label,x,y\na.jpg,rust,117.2,31.8", ["label"]), ("file,label,a,b,c,d\na.jpg,rust,0,1,1,0", [])],
)
def test_class_table_keeps_numeric_tags(table_path, text, label_columns):
    dataset = load_table(table_path, text, label_columns=label_columns)
    assert (dataset.kind, dataset.labels) == ("classes", ("rust",))


def test_table_of_locations_does_not_replace_annotation_files(table_path):
    write_voc(table_path.with_name("a.jpg"))
    (record,) = load_table(table_path, "file,trap,x,y\na.jpg,east,117.2,31.8").records
    assert get_labeled_boxes(record) == BOXES
