"""Exports of reviews as training data."""

import json

import pytest

from support.review_exports import write_export
from trapd.core.labels import SubjectInfo
from trapd_training.datasets.loader import load_dataset
from trapd_training.datasets.reviews import collect_taxonomy
from trapd_training.datasets.schema import DatasetSpec
from trapd_training.datasets.splits import split_dataset

NIGHTS = [f"2027-07-0{day}" for day in range(1, 9)]


def split_exports(*paths):
    spec = DatasetSpec(paths=paths)
    return split_dataset(load_dataset(spec), spec)


def collect_tag(records, tag):
    return {record.tags[tag] for record in records}


def test_every_crop_loads_with_its_scale_and_taxonomy(tmp_path):
    taxonomy = {"roller": SubjectInfo("moth", "稻纵卷叶螟", "Cnaphalocrocis medinalis")}
    write_export(tmp_path / "export", ["brown", "roller", None], taxonomy=taxonomy)
    dataset = load_dataset(DatasetSpec(paths=(tmp_path / "export",)))
    assert not dataset.warnings
    assert [(record.labels, record.px_per_mm, record.is_crop) for record in dataset.records] == [
        (("brown",), 10, True),
        (("roller",), 10, True),
        ((), 10, True),
    ]
    assert collect_taxonomy(dataset.records)["roller"] == taxonomy["roller"]


@pytest.mark.parametrize("earlier_name", ["a", "z"])
def test_insect_in_two_exports_has_label_of_later_one(tmp_path, earlier_name):
    path = write_export(tmp_path / "exports" / earlier_name, ["brown", "brown"]) / "annotations.json"
    coco = json.loads(path.read_text())
    coco["info"]["date_created"] = "2020-01-01T00:00:00+00:00"
    path.write_text(json.dumps(coco))
    write_export(tmp_path / "exports/later", ["white_backed"])
    records = load_dataset(DatasetSpec(paths=(tmp_path / "exports",))).records
    assert sorted(record.labels for record in records) == [("brown",), ("white_backed",)]


def test_split_holds_out_whole_station_and_latest_night(tmp_path):
    splits = split_exports(write_export(tmp_path / "export", ["brown"], "abcd", NIGHTS))
    assert collect_tag(splits["train"], "station") == set("bcd")
    assert collect_tag(splits["train"], "night") == set(NIGHTS[:-1])
    assert len(splits["train"]) == 3 * 7


def test_split_keeps_night_with_most_of_label_in_training(tmp_path):
    earlier = write_export(tmp_path / "earlier", ["brown"] * 2, nights=NIGHTS[:-1])
    latest = write_export(tmp_path / "latest", ["white_backed"] * 5, nights=NIGHTS[-1:])
    assert collect_tag(split_exports(earlier, latest)["val"], "night") == set(NIGHTS[-3:-1])


def test_split_of_one_night_holds_out_nothing(tmp_path):
    assert not split_exports(write_export(tmp_path / "export", ["brown"] * 10))["val"]
