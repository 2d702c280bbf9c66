import json

import numpy as np
import pytest

from support.dataset_writers import load_paths, save_image
from support.stations import PLATE, run_trapd
from trapd.cli.coco_output import prepare_coco_path
from trapd.errors import TrapdError


def test_coco_file_has_printed_boxes_and_loads_from_another_directory(tmp_path):
    image = PLATE.image[:500, :700, ::-1]
    save_image(tmp_path / "plates/a.jpg", image)
    save_image(tmp_path / "plates/七月/a.jpg", np.rot90(image), orientation=6)
    save_image(tmp_path / "plates/bare.png", np.full((90, 120, 3), 200))
    (tmp_path / "plates/corrupt.jpg").write_bytes(b"x")
    options = ["--px-per-mm", 10, "--fast", "--json", "--coco", "labels/new.json"]
    process = run_trapd("count", "plates", *options, cwd=tmp_path)
    assert process.returncode == 1

    coco_path = tmp_path / "labels/new.json"
    coco = json.loads(coco_path.read_text("ascii"))
    assert [(item["file_name"], item["width"], item["height"]) for item in coco["images"]] == [
        ("a.jpg", 700, 500),
        ("bare.png", 120, 90),
        ("七月/a.jpg", 700, 500),
    ]
    assert coco["categories"][0].items() >= {"id": 1, "name": "brown", "supercategory": "planthopper"}.items()
    assert coco["annotations"]
    results = list(map(json.loads, process.stdout.splitlines()))
    for record, result in zip(load_paths(coco_path).records, results, strict=True):
        assert record.path == tmp_path / result["image"]
        assert record.px_per_mm == 10
        assert list(record.labels) == [insect["label"] for insect in result["insects"]]
        printed_boxes = np.reshape([insect["box"] for insect in result["insects"]], (-1, 4))
        assert record.boxes_px == pytest.approx(printed_boxes.clip(0, record.size_wh * 2), abs=0.6)
    assert prepare_coco_path(coco_path) == coco_path


@pytest.mark.parametrize("name", ["annotations.json", ".", "a.jpg"])
def test_coco_path_of_another_program_is_rejected(tmp_path, name):
    for file_name in ("annotations.json", "a.jpg"):
        (tmp_path / file_name).write_text('{"info": {}, "images": []}')
    with pytest.raises(TrapdError, match="--coco"):
        prepare_coco_path(tmp_path / name)
