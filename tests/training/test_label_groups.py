import numpy as np
import pytest
from openpyxl import Workbook

from trapd.bundles.bundle import open_bundle
from trapd.bundles.manifest import CounterManifest, Label
from trapd.core.labels import SubjectInfo
from trapd.errors import TrapdError
from trapd_training.cli.options import parse_pests
from trapd_training.tasks.label_groups import add_group_names, assign_label_groups, measure_pest_lengths_mm
from trapd_training.tasks.label_table import read_label_table

NAMES = ["borer", "brown", "other_insect", "roller", "thrips"]
TABLE_ROWS = [
    ["label", "group", "chinese_name", "scientific_name"],
    ["roller", "moth", "稻纵卷叶螟", "Cnaphalocrocis medinalis"],
    ["thrips", "other", "", ""],
    ["", "moth", "螟蛾类", ""],
]
TAXONOMY = {
    "roller": SubjectInfo("moth", "稻纵卷叶螟", "Cnaphalocrocis medinalis"),
    "thrips": SubjectInfo("other"),
    "moth": SubjectInfo("moth", "螟蛾类"),
}


def assign_pests(names, values, pest_group="", known=None):
    labels = assign_label_groups(names, parse_pests(values), pest_group, known or {})
    return [(label.name, label.group) for label in labels if label.group != "other"]


@pytest.mark.parametrize(
    ("values", "pest_group", "expected"),
    [
        (["roller,borer"], "moth", [("borer", "moth"), ("roller", "moth")]),
        (["brown,roller"], "moth", [("roller", "moth")]),
        (
            ["moth = roller\uff0cborer", "thrips"],
            "",
            [("borer", "moth"), ("roller", "moth"), ("thrips", "thrips")],
        ),
        (["moth=all", "other=thrips"], "", [("borer", "moth"), ("roller", "moth")]),
        (["roller"], "", [("roller", "roller")]),
        (["roller"], "planthopper", [("roller", "planthopper")]),
        (["Planthoppers=roller", "Other=thrips"], "", [("roller", "planthopper")]),
    ],
)
def test_planthoppers_keep_their_group_beside_other_pests(values, pest_group, expected):
    assert assign_pests(NAMES, values, pest_group) == [("brown", "planthopper"), *expected]


@pytest.mark.parametrize(
    ("names", "groups"),
    [
        (["WBPH", "褐飞虱", "二化螟"], ["planthopper", "planthopper", "二化螟"]),
        (["insect"], ["planthopper"]),
        (["BPH_nymph", "White-backed", "borer"], ["planthopper", "planthopper", "borer"]),
    ],
)
def test_default_group_follows_label_names(names, groups):
    assert assign_pests(names, ["all"]) == list(zip(names, groups, strict=True))


def test_wildcard_keeps_planthoppers_out_of_other_pests():
    assert assign_pests(["二化螟", "褐飞虱"], ["all"], "moth") == [
        ("褐飞虱", "planthopper"),
        ("二化螟", "moth"),
    ]
    assert assign_pests(["BPH", "WBPH"], ["all"], "hopper") == [("BPH", "hopper"), ("WBPH", "hopper")]


@pytest.mark.parametrize(
    "values",
    [["moth=brown"], ["moth=roller", "fly=roller"], ["roller=borer"], ["white_backed=roller"], ["moth="]],
)
def test_conflicting_groups_are_rejected(values):
    with pytest.raises(TrapdError):
        assign_pests(NAMES, values)


def test_known_labels_keep_their_groups_and_names():
    labels = assign_label_groups(["brown", "roller", "thrips"], [], "", TAXONOMY)
    manifest = open_bundle().manifest.model_copy(update={"labels": tuple(labels), "format_version": 1})
    stored = CounterManifest.model_validate_json(add_group_names(manifest, TAXONOMY).model_dump_json())
    assert stored.format_version == 2
    assert stored.taxonomy.items() >= TAXONOMY.items()
    assert assign_pests(["roller", "thrips"], ["roller"], known=TAXONOMY) == [("roller", "moth")]


def test_pest_length_range_includes_a_rare_group():
    labels = assign_label_groups(["brown", "roller", "thrips"], [], "", TAXONOMY)
    box_labels = ["brown", "thrips", *["roller"] * 98]
    assert measure_pest_lengths_mm(labels, box_labels, np.array([4.0, 1, *[12] * 98])) == (4, 12)


def test_manifest_rejects_label_named_after_another_group():
    labels = [Label(name="roller", group="moth"), Label(name="moth", group="other")]
    with pytest.raises(ValueError, match="moth"):
        CounterManifest.model_validate(dict(open_bundle().manifest) | {"labels": labels})


@pytest.mark.parametrize(("encoding", "delimiter"), [("utf-8-sig", ","), ("gb18030", ";"), ("utf-16", "\t")])
def test_label_table_reads_csv_as_spreadsheets_save_it(tmp_path, encoding, delimiter):
    rows = [["标签", "类群", "中文名", " 学名"], *TABLE_ROWS[1:], [""] * 4]
    (tmp_path / "labels.csv").write_bytes("\r\n".join(map(delimiter.join, rows)).encode(encoding))
    assert read_label_table(tmp_path / "labels.csv") == TAXONOMY


def test_label_table_unifies_spellings_of_groups(tmp_path):
    text = "label,group\nroller,moth\nborer,Moth\n瓢虫,其他\nthrips,Other\nbrown,稻飞虱"
    (tmp_path / "labels.csv").write_text(text, "utf-8")
    groups = [info.group for info in read_label_table(tmp_path / "labels.csv").values()]
    assert groups == ["moth", "moth", "other", "other", "planthopper"]


def test_label_table_reads_workbook_with_title(tmp_path):
    workbook = Workbook()
    for row in (["Our pests"], *TABLE_ROWS):
        workbook.active.append(row)
    workbook.save(tmp_path / "labels.xlsx")
    assert read_label_table(tmp_path / "labels.xlsx") == TAXONOMY


@pytest.mark.parametrize(
    ("text", "pattern"),
    [
        ("label,chinese_name\nroller,螟", "group"),
        ("label,group\nroller,", "row 2"),
        ("label,group\nbrown,moth", "row 2.*planthopper"),
        ("label,group\nroller,moth\nroller,other", "row 3"),
    ],
)
def test_label_table_error_names_its_row(tmp_path, text, pattern):
    (tmp_path / "labels.csv").write_text(text, "utf-8")
    with pytest.raises(TrapdError, match=pattern):
        read_label_table(tmp_path / "labels.csv")
